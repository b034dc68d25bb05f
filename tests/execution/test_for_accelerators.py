"""The rewrites that only accelerators get, run here on host devices. `tests/gpu` checks what they gain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from jaxdist._passes import wide_results
from tests.accelerated import as_on_accelerators
from tests.models import (
    assert_close,
    assert_matches_one_device,
    mlp_batches,
    optimized,
    plan_of,
    random_like,
    synced,
    token_batches,
    transformer,
    transformer_params,
)

SGD = optax.sgd(0.1, 0.9)


@pytest.fixture(autouse=True)
def accelerated():
    with as_on_accelerators():
        yield


def scanned(params, batch, reverse=False):
    """One stack is stored with its layers last, and one has a penalty, so not all of its gradient is from the loop."""

    def layer(x, own):
        return x + jnp.tanh(x @ own[0] + own[1]) @ own[2], None

    stacks = params["up"], params["bias"], jnp.moveaxis(params["down"], -1, 0)
    x, _ = lax.scan(layer, batch["x"] @ params["in"], stacks, reverse=reverse)
    return jd.Loss(((x - batch["y"]) ** 2).mean(-1) + (params["bias"] ** 2).sum(), batch.get("weight"))


PARAMS = random_like(
    {"in": np.empty((8, 8)), "up": np.empty((3, 8, 16)), "bias": np.empty((3, 16)), "down": np.empty((16, 8, 3))}, 0.2
)


def averages_in_a_loop(trainer, state, batch, **keywords):
    report = trainer.report(state, batch, **keywords)
    return any("data" in x.axes and x.kind == "all-reduce" and x.trips == 3 for x in report.collectives)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("sizes", "rows", "reverse"),
    [optimized({"data": 4}, 16, False), ({"data": 8}, 5, True), optimized({"data": 2, "fsdp": 2}, 7, False),
     ({"data": 2, "fsdp": 2, "model": 2}, 16, True)],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("is_weighted", [False, True])
def test_scanned_layers_are_averaged_in_the_loop_with_the_numbers_of_one_device(sizes, rows, reverse, is_weighted):
    weights = {"weight": np.float32(np.arange(rows) // 4)} if is_weighted else {}  # The first replica may have none.
    batches = [batch | weights for batch in mlp_batches(2, rows)]
    trainer = jd.distribute(functools.partial(scanned, reverse=reverse), synced(SGD), plan_of(**sizes))
    state = assert_matches_one_device(trainer, SGD, PARAMS, batches)
    assert averages_in_a_loop(trainer, state, batches[0])


def with_other_weights():
    sync = jd.all_reduce()
    return optax.GradientTransformationExtraArgs(
        sync.init, lambda grads, state, params, **_: sync.update(grads, state, batch_weight=lax.axis_index("data") + 1)
    )


def keeping_own_gradient():
    return optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("tx", "keywords", "is_early"),
    [
        (synced(optax.clip_by_global_norm(0.1), optax.adam(0.01)), {}, True),
        (optax.chain(jd.reduce_to_root(root=1), SGD, jd.broadcast(root=1)), {}, True),
        (optax.chain(keeping_own_gradient(), jd.all_reduce(), SGD), {}, False),
        (optax.chain(with_other_weights(), SGD), {}, False),
        (optax.chain(jd.all_reduce(compress=jd.compression.top_k(0.5)), SGD), {}, False),
        (jd.accumulate(synced(SGD), 2), {}, False),
        (optax.chain(SGD, jd.average_parameters(every=2)), {}, False),
        (synced(SGD), {"per_replica": {"participating": np.array([True, False])}}, False),
    ],
    ids=["adam", "server", "own gradient", "own weights", "compressed", "accumulated", "rounds", "sitting out"],
)
def test_only_a_first_and_exact_mean_moves_into_the_loop(tx, keywords, is_early):
    def run(**options):
        trainer = jd.distribute(scanned, tx, plan_of(data=2), **options)
        state = trainer.init(PARAMS)
        for batch in mlp_batches(2):
            state, _ = trainer.step(state, batch, **keywords)
        return (state.params, state.opt_state), averages_in_a_loop(trainer, state, batch, **keywords)

    (found, is_in_loop), (expected, _) = run(), run(skip_passes=["constrain"])
    assert_close(found, expected)
    assert is_in_loop == is_early


def test_a_replica_without_weight_adds_no_nan_in_the_loop():
    def loss(params, batch):
        losses = scanned(params, {"x": batch["x"], "y": batch["y"]}).value
        return jd.Loss((losses * batch["weight"]).sum() / batch["weight"].sum(), batch["weight"].sum())

    batch = mlp_batches(1, 8)[0] | {"weight": np.float32(np.arange(8) >= 4)}
    trainer = jd.distribute(loss, synced(SGD), plan_of(data=2), independent_microbatches=True)
    assert averages_in_a_loop(trainer, assert_matches_one_device(trainer, SGD, PARAMS, [batch]), batch)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("sizes", "options", "tolerance"),
    [
        optimized({"model": 2}, {}, 1e-5),
        ({"data": 2, "fsdp": 2, "model": 2}, {"accumulate": 2}, 1e-5),
        optimized({"data": 2, "model": 2}, {"precision": "bfloat16"}, 2e-2),
    ],
    ids=str,
)
def test_tokens_are_sharded_between_tensor_parallel_matmuls(sizes, options, tolerance):
    trainer, batches = jd.distribute(transformer, synced(SGD), plan_of(**sizes), **options), token_batches(1)
    state = assert_matches_one_device(trainer, SGD, transformer_params(), batches, tolerance=tolerance)
    gathers = [
        x for x in trainer.report(state, batches[0]).collectives if (x.kind, x.axes) == ("all-gather", ("model",))
    ]
    assert sum(x.trips for x in gathers) >= 4 * 2  # in each of two layers, two forward and two backward


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_the_gradient_of_picked_entries_is_a_select(mode):
    def loss(w, batch):
        logits = jnp.tanh(batch["x"][:, None, :, None] * w)
        first = jnp.take_along_axis(logits, batch["ids"], 2, mode=mode, fill_value=0.0)
        return (first**2).sum() + jnp.take_along_axis(
            logits, batch["ids"][..., :1].repeat(8, 2), 3, mode=mode, fill_value=0.0
        ).sum()

    ids = np.random.default_rng(0).integers(-10, 10, (4, 3, 1, 5), np.int32)  # Some are out of bounds.
    w, batch = random_like(np.empty((3, 8, 5))), {"x": mlp_batches(1, 4)[0]["x"], "ids": ids}
    with jax.numpy_rank_promotion("allow"):
        trainer = jd.distribute(loss, synced(SGD), plan_of(data=2))
        state = assert_matches_one_device(trainer, SGD, w, [batch])
        assert "scatter" not in trainer.lower(state, batch).as_text()


def test_a_matmul_that_only_makes_a_gradient_gives_it_unrounded(monkeypatch):
    monkeypatch.setattr(wide_results, "platform", lambda: "gpu")
    x, y = jnp.full((1, 8), 1 + 2**-7, jnp.bfloat16), jnp.full((1, 4), 1 + 2**-7, jnp.bfloat16)

    def gradients():
        read_again = x.T @ y
        return [(x.T @ y).T.astype(jnp.float32).astype(jnp.bfloat16), read_again, None], 2 * read_again

    (wide, rounded, _), _ = wide_results.with_wide_results(gradients)
    np.testing.assert_array_equal(wide, np.full((4, 8), (1 + 2**-7) ** 2, np.float32), strict=True)
    assert rounded.dtype == jnp.bfloat16
