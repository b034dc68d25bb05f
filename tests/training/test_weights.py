"""The weights of examples and replicas: invalid, huge, precise, and zero beside a collective."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, assert_matches_one_device, mlp_batches, mlp_params, plan_of, synced, train

SGD, X = optax.sgd(1.0), np.arange(8, dtype=np.float32)
BY_DATA = jd.averaging.weighted_by_data()
CHAINS = {
    "all_reduce": synced(SGD),
    "compressed": optax.chain(jd.all_reduce(compress=jd.compression.int8()), SGD),
    "accumulate": jd.accumulate(synced(SGD), 1),
    "averaged": optax.chain(SGD, jd.average_parameters()),
}


def per_example(w, batch):
    return jd.Loss(w * batch["x"], batch["weight"])


def scalar(w, batch):
    return jd.Loss(jnp.average(w * batch["x"], weights=batch["weight"]), batch["weight"].sum())


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (per_example, {"data": 4}),
        (scalar, {"data": 4}),
        (scalar, {"data": 2, "fsdp": 2}),
        (
            jd.staged_loss(lambda p, b: b["x"], jnp.multiply, lambda p, h, b: jd.Loss(h, b["weight"]), blocks=""),
            {"stage": 2},
        ),
    ],
)
def test_an_invalid_example_weight_gives_nan(loss_fn, options):
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**options), accumulate=2)
    for bad in np.nan, -100, np.inf:
        batch, state = (
            {"x": X, "weight": np.where(X == 3, bad, 1)},
            trainer.init(np.ones(2 if "stage" in options else ())),
        )
        assert np.isnan(trainer.evaluate(state, batch)["loss"])
        state, metrics = trainer.step(state, batch)
        assert np.isnan(metrics["loss"]) and np.isnan(state.params).all()


@pytest.mark.parametrize("name", CHAINS)
def test_an_invalid_replica_weight_gives_nan_unless_the_replica_sits_out(name):
    trainer = jd.distribute(lambda w, x: w * x, CHAINS[name], plan_of(data=2))

    def stepped(weight, participating):
        keywords = {"batch_weight": [weight, 1.0], "participating": [participating, True]}
        return trainer.params(trainer.step(trainer.init(0.0), np.float32([0, 127]), per_replica=keywords)[0])

    assert np.isnan([stepped(np.nan, True), stepped(-1, True)]).all()
    assert stepped(np.nan, False) == -127


@pytest.mark.parametrize(
    "weights", [[3 * 10**9, 10**9], np.array([3 * 10**9, 10**9], np.uint64)], ids=["list", "array"]
)
def test_counts_beyond_int32(weights):
    trainer = jd.distribute(lambda w, x: -w * x, optax.chain(SGD, jd.average_parameters(BY_DATA)), plan_of(data=2))
    state, _ = trainer.step(trainer.init(0.0), np.float32([0, 8]), per_replica={"batch_weight": weights})
    assert trainer.params(state) == 2


@pytest.mark.parametrize(
    ("tx", "steps"),
    [
        (synced(SGD), 1),
        (jd.accumulate(synced(SGD), 2), 2),
        (optax.chain(SGD, jd.average_parameters(BY_DATA, every=2), optax.scale(1.0)), 2),
    ],
    ids=["all_reduce", "accumulate", "averaged"],
)
def test_x64_keeps_its_precision_on_a_ragged_batch_with_fractional_weights(tx, steps):
    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=13), "weight": rng.uniform(size=13)}
    mean = np.average(batch["x"], weights=batch["weight"])

    def loss_fn(w, batch):
        return per_example(w, batch)._replace(metrics={"positive": batch["x"] > 0})

    with jax.enable_x64():
        trainer = jd.distribute(loss_fn, tx, plan_of(data=4))
        state, history = train(trainer, np.float64(1), [batch] * steps)
        moved = (1 - trainer.params(state)) / (2 if state.per_replica & {"params"} else 1)
        actual = [float(x) for x in (moved, history[0]["loss"], history[0]["positive"])]
    np.testing.assert_allclose(
        actual, [mean, mean, np.average(batch["x"] > 0, weights=batch["weight"])], atol=1e-15, rtol=0
    )


def test_x64_leaves_a_float32_model_in_float32():
    with jax.enable_x64():
        trainer = jd.distribute(
            per_example, jd.accumulate(optax.chain(SGD, jd.average_parameters()), 1), plan_of(data=2)
        )
        state, (metrics,) = train(trainer, np.float32(1), [{"x": X, "weight": X}])
    floats = [x for x in jax.tree.leaves((state.params, state.opt_state, metrics)) if x.dtype.kind == "f"]
    assert {x.dtype.name for x in floats} == {"float32"}


@pytest.mark.parametrize("options", [{"data": 4}, {"data": 2, "fsdp": 2}], ids=str)
def test_a_replica_without_weight_still_shapes_the_gradient_through_a_collective(options):
    def centred(params, batch, mean=lambda x: x):
        h = batch["x"] @ params["w1"]
        return jd.Loss(((h - mean(h.mean(0))) ** 2).mean(1), batch["weight"])

    batches = [batch | {"weight": np.maximum(np.arange(16.0) - 7, 0)} for batch in mlp_batches(1)]
    trainer = jd.distribute(
        lambda p, b: centred(p, b, lambda x: jax.lax.pmean(x, "data")), synced(SGD), plan_of(**options)
    )
    assert_matches_one_device(trainer, SGD, mlp_params(), batches, loss_fn=centred)


def test_a_warm_up_of_the_workers_factor_is_as_precise_as_x64():
    with jax.enable_x64():
        assert_close(float(jd.scale_learning_rate(1.0, 4.0, 2, warmup_steps=7)(jnp.int32(1))), 1 + 3 / 7, 1e-15)


def test_weights_that_the_caller_gives_count_once_beside_a_collective():
    def loss_fn(w, x):
        return jd.Loss(w * x * jax.lax.pmean(x.mean(), "data"), x)

    trainer, x = jd.distribute(loss_fn, synced(SGD), plan_of(data=2)), np.float32([1, 3])
    state, _ = trainer.step(trainer.init(0.0), x, per_replica={"batch_weight": x})
    assert_close(state.params, -2 * (1 + 9) / 4)
