"""An unchanged GPT's memory, traffic and operations, as XLA compiles it for H200s, held to formulas."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxdist as jd
from benchmarks.absent_gpu import h200s
from jaxdist._report.work import read_work
from tests.gpu.gpt import ADAMW, GPT, weight

MODEL = GPT(layers=8, width=1024, words=8192, rows=16, length=2048)
MESHES = {
    "data": {"data": 8},
    "fsdp": {"fsdp": 8},
    "tensor": {"data": 2, "model": 4},
    "sequence": {"sequence": 8},
    "pipeline": {"data": 2, "stage": 4, "microbatches": 4},
    "recomputing pipeline": {"data": 2, "stage": 4, "microbatches": 4, "recompute": True},
}
# Bytes in float32. What is multiplied is in bfloat16, and so half of that.
MATRICES, TABLE = 4 * 12 * MODEL.layers * MODEL.width**2, 4 * MODEL.words * MODEL.width
STREAM = 4 * MODEL.rows * MODEL.length * MODEL.width  # one activation of the whole batch
SMALL = 2**20  # the scalars, and the few numbers for each token that a split vocabulary exchanges


@functools.cache
def report_of(name):
    report = MODEL.report(MESHES[name])
    assert (report.unread, report.unfused_attention, report.gathers) == ((), (), ())
    assert [x.how for x in report.fusions] == ["kernel", "blocks"] and "with cuDNN" in report.attention
    return report


def sent(name, axis):
    return sum(c.bytes_per_step for c in report_of(name).collectives if c.axes == (axis,))


def share(devices):
    """The part of an array that a device sends to gather it, or to reduce and scatter it. An all-reduce does both."""
    return (devices - 1) / devices


def test_replicas_average_the_gradient_once():
    assert report_of("data").bytes_per_step == pytest.approx(2 * share(8) * (MATRICES + TABLE), abs=SMALL)


def test_fsdp_gathers_twice_and_scatters_once():
    # The layers travel in bfloat16. The table is gathered for the lookup and, in bfloat16, for the head, outside the
    # head's loop. Each of the two scatters its gradient, unless the compiler adds them first.
    least = share(8) * (3 * MATRICES / 2 + TABLE + TABLE / 2 + TABLE)
    assert least <= sent("fsdp", "fsdp") <= least + share(8) * TABLE + SMALL


def test_tensor_splits_reduce_four_activations_in_each_layer_and_no_logits():
    # Each is a reduce-scatter and an all-gather in bfloat16. The head's backward pass reduces one more. The lookup and
    # the head's input together take no more than an all-reduce in float32.
    reduced = 2 * share(4) * (4 * MODEL.layers + 1) * STREAM / 2 / 2
    assert reduced <= sent("tensor", "model") <= reduced + 2 * share(4) * STREAM / 2 + SMALL
    # Each iteration of the backward loop averages the gradients of the one before it, so the first averages zeros.
    averaged = MATRICES + MATRICES / MODEL.layers + TABLE
    assert sent("tensor", "data") == pytest.approx(2 * share(2) * averaged / 4, abs=SMALL)


def test_a_split_sequence_trades_tokens_for_heads():
    # The query, the key, the value and the result, each forward and backward, in bfloat16.
    traded = share(8) * 8 * MODEL.layers * STREAM / 2 / 8
    gradients = 2 * share(8) * (MATRICES / 2 + TABLE)
    assert 0 <= sent("sequence", "sequence") - traded - gradients <= 2 * share(8) * TABLE + SMALL


def test_a_pipeline_passes_one_microbatch_in_each_slot():
    # Each direction has a slot for every microbatch, and three more in which four stages fill or drain. The parts of
    # the table go to the ends, and those of its gradient come back.
    passed = 2 * (4 + 3) * STREAM / 2 / 4
    assert sent("pipeline", "stage") == pytest.approx(passed + 2 * share(4) * TABLE, abs=SMALL)
    assert 0 <= sent("pipeline", "data") - 2 * share(2) * (MATRICES + TABLE) / 4 <= 2 * share(2) * TABLE / 4 + SMALL


@pytest.mark.parametrize("name", MESHES)
def test_the_memory_is_the_state_its_gradient_and_what_the_layers_save(name):
    memory, held = report_of(name).memory, (MATRICES + TABLE) / {"data": 1, "fsdp": 8, "sequence": 1}.get(name, 4)
    assert memory["params"] == held and memory["opt_state"] == pytest.approx(2 * held, abs=64)

    # In widths of bfloat16, a layer saves the input of each norm (2) and its output (1). It also saves the query, the
    # key, the value and their result, and 4 widths on either side of the GELU. `model` splits all but a norm's output.
    whole, split = 2 * 1, 2 * 2 + 4 + 2 * 4
    layer = STREAM / 2 * ((whole + split / 4) / 2 if name == "tensor" else (whole + split) / 8)
    saved = MODEL.layers * layer
    if name == "pipeline":  # Each of four stages has room for seven microbatches in flight.
        saved = MODEL.layers / 4 * 7 * layer
    if name == "recomputing pipeline":  # It saves only its layers' inputs, and the rest for one layer and microbatch.
        saved = MODEL.layers / 4 * STREAM / 2 + layer
    # Beside those are one layer's cotangents, the gradient, the weights in bfloat16, and the whole table with its
    # gradient. Buffers do not pack perfectly.
    assert saved <= memory["temporaries"] <= 1.1 * (saved + layer + 1.5 * held + 2 * TABLE)


@functools.cache
def gpt2_small():
    model = GPT(is_scanned=False)
    trainer = model.trainer()
    return model, trainer.lower(trainer.init(model.params, batch=model.batch), model.batch).compile()


def test_gpt2_small_takes_less_memory_than_under_torch_compile():
    stats = gpt2_small()[1].memory_analysis()
    assert stats.argument_size_in_bytes + stats.temp_size_in_bytes <= 7.7 * 2**30


def test_it_takes_the_operations_of_a_step_with_cudnn_and_casts_by_hand():
    model, ours = gpt2_small()
    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    by_hand = jax.grad(lambda params, batch: model.loss(optax.tree.cast(params, jnp.bfloat16), batch, cudnn))
    mesh, whole = jax.sharding.Mesh(h200s()[:1], "device"), jax.P()
    on_card = jax.shard_map(by_hand, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    theirs = jax.jit(on_card, in_shardings=jax.NamedSharding(mesh, whole)).lower(model.params, model.batch).compile()
    weights = model.width * (12 * model.layers * model.width + model.words)
    assert (
        read_work(ours.as_text()).flops == read_work(theirs.as_text()).flops == 6 * weights * model.rows * model.length
    )


@pytest.mark.parametrize("attention", ["cuDNN", "blocks"])
def test_temporaries_are_linear_in_the_length(attention):
    @dataclasses.dataclass(frozen=True)
    class Capped(GPT):
        def loss(self, params, batch):
            def capped(query, key, value, is_causal):
                scores = 30 * jnp.tanh(jnp.einsum("bqhf,bkhf->bhqk", query, key) / 30)
                weights = jax.nn.softmax(jnp.where(jnp.tri(self.length, dtype=bool), scores, -jnp.inf))
                return jnp.einsum("bhqk,bkhf->bqhf", weights, value)

            return super().loss(params, batch, capped)

    kind = GPT if attention == "cuDNN" else Capped
    short, long = (kind(layers=2, words=1024, rows=4, length=n).report() for n in (2048, 8192))
    assert attention in long.attention[0] and long.memory["temporaries"] <= 4.5 * short.memory["temporaries"]


def test_the_head_holds_under_a_third_of_its_logits():
    model = GPT(layers=0, is_scanned=False)
    assert model.report().memory["temporaries"] <= 0.3 * 4 * model.rows * model.length * model.words


def attending_by(attention):
    @dataclasses.dataclass(frozen=True)
    class Model(GPT):
        def loss(self, params, batch):
            return super().loss(params, batch, attention)

    return Model


def masked_with(fill):
    def attention(query, key, value, is_causal):
        hidden = jnp.where(jnp.tri(query.shape[1], dtype=bool), 0, fill)
        weights = jax.nn.softmax(jnp.einsum("bqhf,bkhf->bhqk", query, key) / 8 + hidden)
        return jnp.einsum("bhqk,bkhf->bqhf", weights, value)

    return attention


def by_bmm(query, key, value, is_causal):
    rows, length, heads, _ = query.shape
    query, key, value = (x.swapaxes(1, 2).reshape(rows * heads, length, -1) for x in (query, key, value))
    scores = jnp.where(jnp.tri(length, dtype=bool), (query @ key.mT / 8).reshape(rows, heads, length, length), -jnp.inf)
    weights = jax.nn.softmax(scores).reshape(-1, length, length)
    return (weights @ value).reshape(rows, heads, length, -1).swapaxes(1, 2)


def test_a_finite_mask_keeps_cudnn_and_its_memory():
    finite, infinite = (
        attending_by(masked_with(fill))(layers=4, is_scanned=False).report() for fill in (-1e4, -jnp.inf)
    )
    assert "with cuDNN" in finite.attention
    assert finite.memory["temporaries"] <= 1.1 * infinite.memory["temporaries"]


def test_examples_and_heads_in_one_dim_get_cudnn_and_send_no_more():
    sizes, small = {"fsdp": 2, "model": 4}, {"layers": 2, "words": 8192}
    merged, apart = attending_by(by_bmm)(**small).report(sizes), GPT(**small).report(sizes)
    assert merged.attention == ("with cuDNN",) and merged.bytes_per_step <= 1.05 * apart.bytes_per_step


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("layer", ["jax", "nnx", "nnx with a mask"])
def test_stock_attention_in_a_half_type_gets_cudnn(dtype, layer):
    graph, params = nnx.split(nnx.MultiHeadAttention(4, 256, dtype=dtype, decode=False, rngs=nnx.Rngs(0)))

    def loss_fn(params, x):
        model = nnx.merge(graph, params)
        if layer == "jax":
            mixed = jax.nn.dot_product_attention(model.query(x), model.key(x), model.value(x), is_causal=True)
        else:
            mixed = model(x, mask=x[:, None, None, :, 0] > 0 if "mask" in layer else None)
        return mixed.astype(jnp.float32).mean()

    trainer, x = jd.distribute(loss_fn, ADAMW, jd.data_parallel(devices=h200s()[:2])), weight(4, 512, 256)
    program = trainer.lower(trainer.init(jax.eval_shape(lambda: params), batch=x), x).compile().as_text()
    assert program.count('custom_call_target="opaque_attention') == 2  # cuDNN's forward and backward pass
