import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdist as jd
from jaxdist._pipeline import chunks, placement
from jaxdist._training.inputs import checked_call
from tests.models import (
    assert_close,
    assert_matches_one_device,
    mlp_batches,
    optimized,
    plan_of,
    random_like,
    staged_transformer,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)
from tests.pipeline.layered import exhaustive

SGD = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))


def first(params, batch):
    return batch["x"] @ params["in"]


def normalize(layer, h):
    """Zeros, as an idle slot holds, give NaN."""
    h = h @ layer["w"]
    return (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)


def last(params, h, batch):
    return ((h @ params["in"].T - batch["y"]) ** 2).mean(-1)


STAGED = jd.staged_loss(first, normalize, last)


def unrolled(params, batch):
    h = first(params, batch)
    for w in params["blocks"]["w"]:
        h = normalize({"w": w}, h)
    return last(params, h, batch)


def stack(layers):
    noise = random_like({"in": np.empty((8, 8)), "blocks": {"w": np.empty((layers, 8, 8))}}, 0.1)
    return jax.tree.map(lambda x: x + np.eye(8, dtype=np.float32), noise)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("layers", "size", "accumulate", "options"),
    [
        exhaustive(2, 16, 1, {"data": 2}),
        (2, 16, 1, {"stage": 2, "fsdp": 2, "microbatches": 16}),  # too few rows for lanes
        exhaustive(4, 16, 1, {"stage": 4, "microbatches": 2}),
        (4, 16, 1, {"stage": 4, "microbatches": 1, "schedule": "gpipe", "recompute": False}),
        optimized(7, 16, 2, {"stage": 4, "data": 2, "schedule": "gpipe", "pad_layers": True}),
        (8, 12, 1, {"stage": 4, "microbatches": 6, "schedule": "interleaved", "recompute": False}),
        (7, 16, 1, {"stage": 2, "fsdp": 2, "schedule": "interleaved", "chunks": 3}),
        (5, 13, 1, {"stage": 2, "data": 2, "model": 2, "microbatches": 4, "pad_layers": True}),
        exhaustive(4, 16, 2, {"stage": 2, "fsdp": 4, "shard": "optimizer", "schedule": "gpipe"}),
        optimized(7, 32, 1, {"stage": 4, "data": 2, "microbatches": 16, "schedule": "zero-bubble"}),
        (4, 13, 2, {"stage": 2, "fsdp": 2, "microbatches": 2, "schedule": "zero-bubble", "recompute": True}),
        exhaustive(4, 16, 1, {"stage": 4, "microbatches": 1, "schedule": "zero-bubble"}),
    ],
    ids=str,
)
def test_matches_one_device(layers, size, accumulate, options):
    trainer, batches = (
        jd.distribute(STAGED, synced(SGD), plan_of(**options), accumulate=accumulate),
        mlp_batches(2, size),
    )
    state = assert_matches_one_device(trainer, SGD, stack(layers), batches, loss_fn=unrolled)
    assert_close(
        trainer.evaluate(state, batches[0])["loss"],
        jax.jit(unrolled)(trainer.params(state, host=True), batches[0]).mean(),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"stage": 4, "data": 2, "recompute": False}, SGD),
        exhaustive({"stage": 2, "fsdp": 2, "model": 2, "schedule": "interleaved"}, SGD),
        exhaustive({"stage": 2, "data": 2, "model": 2, "schedule": "gpipe"}, optax.adamw(1e-2)),
        ({"stage": 2, "data": 2, "schedule": "zero-bubble"}, SGD),
    ],
    ids=["1f1b", "interleaved", "gpipe", "zero-bubble"],
)
def test_a_transformer_with_a_tied_head_and_microbatches_without_tokens(options, optimizer):
    trainer = jd.distribute(staged_transformer, synced(optimizer), plan_of(**options))
    assert_matches_one_device(
        trainer, optimizer, transformer_params(4), token_batches(), loss_fn=transformer, by_loss=optimizer is not SGD
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, exhaustive({"model": 2})], ids=str)
def test_local_sgd_between_pipelines(options):
    tx = optax.chain(optax.sgd(0.1), jd.average_parameters(jd.averaging.diloco(), every=2))
    trainers = (
        jd.distribute(STAGED, tx, plan_of(data=2, stage=2, **options)),
        jd.distribute(unrolled, tx, plan_of(data=2)),
    )
    assert_close(*(train(trainer, stack(3), mlp_batches())[0].params for trainer in trainers))


@pytest.mark.parametrize(
    "options",
    [{"fsdp": 2}, exhaustive({"model": 2, "recompute": False}), exhaustive({"schedule": "zero-bubble"})],
    ids=str,
)
def test_pytree_activations_frozen_layers_context_and_dropout(options):
    def first(params, batch, key):
        h = batch["x"] * jax.random.uniform(key, (8,))
        return {"h": h, "keep": batch["y"] > 0, "position": jnp.arange(8), "penalty": 0.0}

    def block(layer, x, key, frozen, context):
        h = jnp.tanh(x["h"] @ (frozen["w"] + layer["w"]) + x["position"] / 8) * jax.random.bernoulli(
            key, context, x["h"].shape
        )
        return x | {"h": jnp.where(x["keep"], h, x["h"]), "penalty": x["penalty"] + (h**2).mean()}

    def last(params, x, batch, frozen):
        return jd.Loss(
            ((x["h"] @ (frozen["in"] + params["in"])) ** 2).mean() + x["penalty"], metrics={"penalty": x["penalty"]}
        )

    def run(plan, accumulate):
        trainer = jd.distribute(jd.staged_loss(first, block, last), synced(SGD), plan, accumulate=accumulate)
        state, metrics = trainer.step(trainer.init(stack(4), frozen=stack(4)), mlp_batches(1)[0], context=0.5)
        return state.params, metrics

    # Plain autodiff over the same microbatches draws each mask once; the pipeline must draw it again alike.
    microbatches = 4 // options.get("fsdp", 1)  # of each lane
    assert_close(run(plan_of(stage=2, microbatches=microbatches, **options), 1), run(plan_of(data=1), 4))


@pytest.mark.cpu_only
@pytest.mark.parametrize("recompute", [False, exhaustive(True)])
def test_a_few_large_layers_are_written_out_and_give_the_same_numbers(recompute, monkeypatch):
    def loops(layers):
        return lowered(layers, 4, recompute=recompute).as_text().count("stablehlo.while")

    scanned = loops(8)
    monkeypatch.setattr(chunks, "_LARGE_LAYER", 1)
    assert loops(8) < loops(20) == scanned
    trainer = jd.distribute(STAGED, SGD, plan_of(stage=2, microbatches=2, pad_layers=True, recompute=recompute))
    assert_matches_one_device(trainer, SGD, stack(3), mlp_batches(2), loss_fn=unrolled)


@pytest.mark.sweep(every=3)
@pytest.mark.exhaustive
@pytest.mark.parametrize("is_unrolled", [False, True])
@pytest.mark.parametrize(
    "options", [{"precision": "bfloat16"}, {"precision": "float16"}, {"independent_microbatches": True}], ids=str
)
def test_zero_bubble_gives_what_accumulation_gives(options, is_unrolled, monkeypatch):
    monkeypatch.setattr(chunks, "_LARGE_LAYER", 1 if is_unrolled else 2**30)
    trainers = (
        jd.distribute(transformer, synced(SGD), plan_of(stage=2, microbatches=4, schedule="zero-bubble"), **options),
        jd.distribute(transformer, synced(SGD), plan_of(data=1), accumulate=4, **options),
    )
    params = (train(trainer, transformer_params(4), token_batches(1))[0].params for trainer in trainers)
    assert_close(*params, tolerance=1e-3 if "precision" in options else 1e-5)


def test_zero_bubble_says_that_it_is_1f1b_where_the_compiler_shards_the_stages():
    trainer = jd.distribute(STAGED, SGD, plan_of(stage=2, model=2, microbatches=2, schedule="zero-bubble"))
    with pytest.warns(UserWarning, match="the step runs as '1f1b'"):
        state = assert_matches_one_device(trainer, SGD, stack(2), mlp_batches(1), loss_fn=unrolled)
    assert trainer.report(state, mlp_batches(1)[0]).schedule.name == "1f1b"


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("before", "after", "layers", "options", "expected"),
    [
        (0, 3, 8, {"stage": 2}, (5, 3)),
        (2, 4, 10, {"stage": 4, "pad_layers": True, "schedule": "zero-bubble"}, (2, 4, 4, 0)),
    ],
    ids=str,
)
def test_the_stages_that_run_the_ends_get_fewer_layers(before, after, layers, options, expected, monkeypatch):
    def loss(params, batch):
        """Its ends each cost as much as so many layers."""
        h = jnp.tanh(batch["x"] @ params["in"]).reshape(-1, before, 8).sum(1) if before else batch["x"]
        h, _ = jax.lax.scan(lambda h, w: (normalize({"w": w}, h), None), h, params["blocks"])
        return ((h @ params["out"] - 1) ** 2).mean(-1)

    monkeypatch.setattr(placement, "FLOPS_PER_BYTE", 0)
    ends = random_like({"in": np.empty((8, 8 * max(before, 1))), "out": np.empty((8, 8 * after))}, 0.3)
    trainer, batches = jd.distribute(loss, SGD, plan_of(microbatches=4, **options)), mlp_batches(2)
    state = assert_matches_one_device(trainer, SGD, ends | {"blocks": stack(layers)["blocks"]["w"]}, batches)
    assert tuple(map(len, trainer.report(state, batches[0]).cut.stages)) == expected


def test_each_layer_draws_its_own_key():
    loss_fn = jd.staged_loss(
        lambda p, x: x, lambda w, h, key: h + w * jax.random.uniform(key), lambda p, h, x: h, blocks=""
    )
    state, _ = train(jd.distribute(loss_fn, optax.sgd(1.0), plan_of(stage=2)), np.zeros(4, np.float32), [np.zeros(1)])
    assert len(np.unique(state.params)) == 4


def linen_layers():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            return nn.tanh(nn.Dense(8)(h)), None

    scanned = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)()
    layers = scanned.init(jax.random.key(0), jnp.ones(8), None)
    return (
        layers,
        lambda layer, h: Layer().apply(layer, h, None)[0],
        lambda layers, h: scanned.apply(layers, h, None)[0],
    )


def nnx_layers():
    graphdef, layers = nnx.split(
        nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 4))
    )
    whole = nnx.scan(lambda layer, h: jnp.tanh(layer(h)), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    return (
        layers,
        lambda layer, h: jnp.tanh(nnx.merge(graphdef, layer)(h)),
        lambda layers, h: whole(nnx.merge(graphdef, layers), h),
    )


def listed_layers():
    def whole(layers, h):
        return whole(layers[1:], normalize(layers[0], h)) if layers else h

    return [{"w": w} for w in stack(11)["blocks"]["w"]], normalize, whole


@pytest.mark.parametrize("make", [exhaustive(linen_layers), exhaustive(nnx_layers), listed_layers])
def test_layers_come_back_as_they_were_given(make):
    layers, block, whole = make()
    params = {"in": stack(1)["in"], "trunk": {"layers": layers}}
    trainer = jd.distribute(
        jd.staged_loss(first, block, last, blocks="trunk/layers"), SGD, plan_of(stage=2, schedule="interleaved")
    )
    assert_matches_one_device(
        trainer, SGD, params, mlp_batches(2), loss_fn=lambda p, b: last(p, whole(p["trunk"]["layers"], first(p, b)), b)
    )


def test_each_stage_holds_its_own_layers_and_their_moments():
    state, _ = train(jd.distribute(STAGED, optax.adam(0.1), plan_of(stage=4)), stack(8), mlp_batches(1))
    for leaf in state.params["blocks"]["w"], state.opt_state[0].nu["blocks"]["w"]:
        assert [shard.index[0] for shard in leaf.addressable_shards] == [slice(i, i + 2) for i in (0, 2, 4, 6)]


@pytest.mark.parametrize("recompute", [True, False])
def test_the_embedding_and_the_head_run_once_per_microbatch_and_evaluate_only_forward(recompute):
    calls = []

    def counted(name, fn):
        def run(*args):
            result = fn(*args)
            jax.debug.callback(lambda _: calls.append(name), result)
            return result

        return run

    loss_fn = jd.staged_loss(counted("first", first), counted("block", normalize), counted("last", last))
    plan = plan_of(stage=4, microbatches=2, recompute=recompute)
    trainer = jd.distribute(loss_fn, SGD, plan, independent_microbatches=True)  # Each then has effects of its own.
    state = trainer.init(stack(5))
    for run, expected in (trainer.evaluate, [2, 10, 2]), (trainer.step, [2, 20 if recompute else 10, 2]):
        calls.clear()
        jax.block_until_ready(run(state, mlp_batches(1)[0]))
        jax.effects_barrier()
        assert [calls.count(name) for name in ("first", "block", "last")] == expected


def lowered(layers, microbatches, **options):
    trainer = jd.distribute(STAGED, optax.sgd(0.1), plan_of(stage=4, microbatches=microbatches, **options))
    params, batch = jax.eval_shape(lambda: (stack(layers), mlp_batches(1, 64 * microbatches)[0]))
    return trainer.lower(trainer.init(params), batch)


@pytest.mark.parametrize("options", [{"recompute": False}, exhaustive({"model": 2})], ids=str)
@pytest.mark.optimized
def test_1f1b_memory_does_not_grow_with_microbatches(options):
    few, many = (lowered(4, m, **options).compile().memory_analysis().temp_size_in_bytes for m in (8, 64))
    assert many <= 1.25 * few


@pytest.mark.parametrize("recompute", [True, False])
def test_the_program_does_not_grow_with_microbatches_or_layers(recompute):
    small, large = (lowered(n - 1, n, recompute=recompute, pad_layers=True).as_text().count("\n") for n in (8, 64))
    assert large <= small


@pytest.mark.parametrize(("size", "count"), [(17, 1), (34, 2)])
def test_a_batch_without_a_good_divisor_is_named_and_the_remedy_pipelines_it(size, count):
    def schedule(**options):
        trainer = jd.distribute(STAGED, SGD, plan_of(stage=4, **options))
        call = checked_call(trainer, mlp_batches(1, size)[0])
        return trainer._programs.step_for(trainer.init(stack(4)), call).execution.runner.schedule

    with pytest.warns(UserWarning, match=f"{size} examples divides into only {count} microbatches.*microbatches=4"):
        assert schedule().microbatches == count
    assert schedule(microbatches=4).microbatches == 4


def mutating(layer, h, variables):
    variables["mean"] = h.mean()
    return h


@pytest.mark.filterwarnings("ignore:A batch of 10")
@pytest.mark.parametrize(
    ("loss_fn", "params", "message"),
    [
        (STAGED, stack(3), "stage=4 needs at least 4 layers, but the model has 3"),
        (
            STAGED,
            {"blocks": {"w": np.ones((4, 8, 8)), "b": np.ones((5, 8))}},
            r"blocks/b has shape \(5, 8\) and blocks/w",
        ),
        (STAGED, {"blocks": [np.ones(2)] * 3 + [np.ones(3)]}, r"layer 3 turns float32\[2\] into float32\[3\]"),
        (STAGED, {"layers": np.ones(4)}, r"blocks='blocks' finds no layers.*\['layers'\]"),
        (jd.staged_loss(first, lambda _, h: h[:, :4], last), stack(4), r"turns float32\[10, 8\] into float32\[10, 4\]"),
        (jd.staged_loss(first, lambda _, h: h.astype("float16"), last), stack(4), "into float16"),
        (jd.staged_loss(first, mutating, last), stack(4), r"block updates the variables \['mean'\]"),
    ],
)
def test_errors(loss_fn, params, message):
    with pytest.raises(ValueError, match=message):
        train(
            jd.distribute(loss_fn, SGD, plan_of(stage=4, microbatches=3)),
            params,
            mlp_batches(1, 10),
            variables={"mean": 0.0},
        )


@pytest.mark.parametrize("listed", [False, True])
def test_unrolled_layers_give_what_scanned_ones_do(listed):
    def noisy(layer, x, key, frozen):
        return jnp.tanh(x @ layer + frozen) * jax.random.uniform(key, x.shape)

    def loss(unroll):
        fn = jd.staged_loss(lambda p, x: x, noisy, lambda p, x, batch: x.mean(), unroll=unroll)
        return lambda params: fn(params, jnp.ones((2, 4)), key=jax.random.key(0), frozen={"blocks": jnp.arange(3.0)})

    layers = jax.random.normal(jax.random.key(1), (3, 4, 4))
    params = {"blocks": list(layers) if listed else layers}
    assert_close(jax.value_and_grad(loss(True))(params), jax.value_and_grad(loss(False))(params))
    assert "scan" not in str(jax.make_jaxpr(loss(True))(params))
