"""Both kernels under the trainer."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core

import jaxdist as jd
from jaxdist._report.work import read_work
from tests.kernels import decoder
from tests.models import assert_matches_one_device, one_device, optimized, plan_of, synced, train

SGD = optax.sgd(0.5)


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(
    ("options", "heads", "words", "tokens"),
    [
        ({"data": 4}, (4, 2), 32, 6),
        optimized({"data": 2, "fsdp": 2, "model": 2}, (4, 2), 4099, 130),
        ({"data": 2, "model": 4}, (12, 3), 32, 6),
        ({"fsdp": 2, "model": 4}, (9, 3), 33, 6),
        ({"data": 2, "stage": 2}, (4, 2), 33, 6),
        ({"stage": 2, "fsdp": 2, "model": 2}, (4, 2), 33, 6),
    ],
    ids=str,
)
def test_they_give_the_numbers_of_one_device(options, heads, words, tokens):
    trainer = jd.distribute(decoder.with_kernels, synced(SGD), plan_of(**options))
    params, batch = decoder.params(*heads, words), decoder.batch(8, tokens, words)
    assert_matches_one_device(trainer, SGD, params, [batch], loss_fn=decoder.plain)


def test_with_adam_accumulation_a_ragged_batch_and_layers_written_out():
    adam, unrolled = optax.adam(1e-2), dataclasses.replace(decoder.with_kernels, unroll=True)

    def loss_fn(params, batch):
        return unrolled(params, batch)

    trainer = jd.distribute(loss_fn, synced(adam), plan_of(data=2, model=2), accumulate=2)
    assert_matches_one_device(trainer, adam, decoder.params(), [decoder.batch()] * 2, loss_fn=decoder.plain)


@pytest.mark.exhaustive
def test_a_model_that_is_written_for_one_example():
    def loss_fn(params, batch):
        return jax.vmap(decoder.with_kernels, (None, 0))(params, batch)

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2, fsdp=2, model=2))
    assert_matches_one_device(trainer, SGD, decoder.params(), [decoder.batch(7)], loss_fn=decoder.plain)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("bfloat16", 2**-6)])
def test_they_run_in_a_partly_manual_shard_map_of_the_users(precision, tolerance):
    def losses(table, tokens):
        heads = table[tokens].reshape(*tokens.shape, 4, 4)
        return jd.cross_entropy(jd.attention(heads, heads, heads).reshape(*tokens.shape, 16), table, tokens).mean(-1)

    mapped = jax.shard_map(losses, in_specs=(jax.P(), jax.P("fsdp")), out_specs=jax.P("fsdp"), axis_names={"fsdp"})
    trainer = jd.distribute(mapped, synced(SGD), plan_of(data=2, fsdp=2, model=2), precision=precision)
    table, tokens = decoder.params()["table"], decoder.batch()["x"]
    assert_matches_one_device(trainer, SGD, table, [tokens], loss_fn=losses, tolerance=tolerance)


def product_types(trainer, params, batch):
    program = trainer.lower(trainer.init(params), batch).as_text()
    return re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*\w+>\)", program)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("precision", "tokens", "words", "widened"), [("bfloat16", 6, 32, 4), ("float16", 130, 4099, 7)]
)
def test_they_take_their_half_type_from_the_trainer(precision, tokens, words, widened):
    params, batch = decoder.params(words=words), decoder.batch(4, tokens, words)
    shared = jax.jit(decoder.with_kernels)  # One trace of it must not serve both trainers.
    half, full = (
        jd.distribute(lambda p, b: shared(p, b), synced(SGD), plan_of(model=2), precision=p) for p in (precision, None)
    )
    actual, (expected, _) = (
        half.params(train(half, params, [batch])[0]),
        one_device(decoder.plain, SGD, params, [batch]),
    )
    errors, updates = (jax.tree.leaves(optax.tree.sub(x, expected)) for x in (actual, params))
    for error, update in zip(errors, updates, strict=True):
        assert 0 < np.linalg.norm(error) < 4 * float(jnp.finfo(precision).eps) * np.linalg.norm(update)
    assert set(product_types(full, params, batch)) == {"f32"}
    # On a CPU, the scores come from half operands that are widened again. So they do when they are recomputed.
    # In tiles, that goes for all of attention's matmuls: two forward and five backward.
    assert product_types(half, params, batch).count("f32") <= widened


@pytest.mark.parametrize("how", ["argument", "context"])
def test_a_precision_of_their_own_is_kept(how):
    def loss_fn(w, x):
        value = (w * x).reshape(-1, 1, 1, 1)
        if how == "argument":
            return jd.attention(value, value, value, precision="highest").ravel()
        with jax.default_matmul_precision("highest"):
            hidden = jd.attention(value, value, value).reshape(-1, 1)
            return jd.cross_entropy(hidden, jnp.array([[0.0], [1.0]]), jnp.zeros(len(x), int))

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(), precision="bfloat16")
    assert trainer.step(trainer.init(1.0), np.full(4, 1001.0))[1]["loss"] == 1001


def splits(params, loss_fn, devices):
    specs = plan_of(model=devices).specs(params, forward=lambda params: loss_fn(params, decoder.batch()))
    return {name: tuple(spec).index("model") for name, spec in specs["blocks"].items() if "model" in spec}


@pytest.mark.parametrize(
    ("heads", "expected"),
    [((8, 4), {"q": 2, "k": 2, "v": 2, "o": 1}), ((12, 3), {"q": 2, "o": 1})],
)
def test_tensor_splits_see_through_attention(heads, expected):
    assert splits(decoder.params(*heads), decoder.with_kernels, 4) == expected


def test_tensor_splits_see_through_cudnn():
    def attend(query, key, value, **_):
        if jax.default_backend() == "gpu":
            halves = (jnp.tile(x, 2).astype(jnp.bfloat16) for x in (query, key, value))
            return jax.nn.dot_product_attention(*halves, implementation="cudnn")[..., :4].astype(float)
        return stand_in.bind(query, key, value, jnp.zeros(0), layout=0)[0]

    stand_in = core.Primitive("dot_product_attention_fwd_wrapper")  # JAX makes the real one only beside cuDNN.
    stand_in.multiple_results = True
    stand_in.def_abstract_eval(lambda query, *_, **__: [query])
    loss_fn = dataclasses.replace(decoder.with_kernels, block=lambda *args: decoder.block(attend, *args))
    assert splits(decoder.params(4, 2), loss_fn, 2) == {"q": 2, "k": 2, "v": 2, "o": 1}


@pytest.mark.optimized
@pytest.mark.parametrize(("heads", "rows", "share"), [(8, 2, 1 / 8), (9, 8, 1 / 8), (9, 2, 3 / 9 / 2)])
def test_each_device_computes_its_share_of_attention(heads, rows, share):
    def loss_fn(w, x):
        return jd.attention(w * x, w * x, w * x).mean()

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(fsdp=2, model=4))
    program = trainer.lower(trainer.init(1.0), np.ones((rows, 64, heads, 8), np.float32)).compile().as_text()
    # Two products make the forward pass, and four the backward pass.
    assert read_work(program).flops == pytest.approx(share * 6 * 2 * rows * heads * 64 * 64 * 8)


@pytest.mark.sweep(every=2)
@pytest.mark.optimized
@pytest.mark.parametrize("words", [50256, 50257])
def test_the_vocabulary_is_split_and_nothing_of_its_size_is_gathered(words):
    trainer = jd.distribute(decoder.with_kernels, synced(SGD), plan_of(data=2, model=4))
    params, batch = decoder.params(4, 4, words), decoder.batch(8, 64, words)
    report = trainer.report(trainer.init(jax.eval_shape(lambda: params), batch=batch), batch)
    table, logits = words * decoder.WIDTH * 4, 4 * 64 * words * 4
    assert report.leaves["params/table"].bytes == table / 4
    large = [c for c in report.collectives if "model" in c.axes and max(map(math.prod, c.shapes)) >= words / 4]
    assert {c.kind for c in large} == ({"all-to-all"} if words % 4 else set())
    assert sum(c.bytes_per_step for c in large) < table / 2
    assert report.memory["temporaries"] < logits / 4 / 4 + table


def test_the_report_says_how_attention_runs_and_points_out_an_unfused_one():
    def report(loss_fn):
        trainer = jd.distribute(loss_fn, synced(SGD), plan_of())
        return trainer.report(trainer.init(decoder.params()), decoder.batch())

    ours, plain = report(decoder.with_kernels), report(decoder.plain)
    assert len(ours.attention) == 1 and "jaxdist.attention runs in blocks" in repr(ours) and not ours.unfused_attention
    ((source, scores),) = plain.unfused_attention
    assert "cases.py" in source and math.prod(scores) == 8 * 4 * 6 * 6 and not plain.attention
    assert "is not fused" in repr(plain) and "is not fused" in plain.to_html()


def test_a_router_is_not_taken_for_attention():
    def loss_fn(w, x):
        return jnp.einsum("be,bef->bf", jax.nn.softmax(x @ w[0]), jnp.einsum("bd,edf->bef", x, w)).mean()

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of())
    assert trainer.report(trainer.init(jnp.ones((4, 4, 4))), jnp.ones((2, 4))).unfused_attention == ()
