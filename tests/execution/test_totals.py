"""All that follows a sum over the examples sees its true total, and no operation of the user's sees a part's share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p

import jaxdist as jd
from jaxdist._passes.random_bits import bits_at
from tests.execution.test_exact import TX, assert_exact, on_one_device, rows, way_of
from tests.losses import BATCH, TOKENS, W, by_token, hidden, masked, pooled
from tests.models import plan_of


def with_metric(metric):
    return lambda w, b: jd.Loss(by_token(w, b).mean(), metrics={"metric": metric(w, b)})


def histogram(w, b):
    return jax.nn.one_hot(pooled(w, b).argmax(1), 6).sum(0)


def wrong(w, b):
    return (by_token(w, b) > 3).astype("uint8").sum()


def counted_in_a_scan(w, b):
    return lax.scan(lambda total, scale: (total + histogram(scale * w, b), None), jnp.ones(6), jnp.array([1.0, -1]))[0]


AFTER_A_SUM = {
    "a cast": with_metric(lambda w, b: jd.Sum(histogram(w, b).astype(int))),
    "a cast in a jit": with_metric(lambda w, b: jd.Sum((2 * jax.jit(lambda: histogram(w, b) / 2)()).astype(int))),
    "a cast after a scan": with_metric(lambda w, b: jd.Sum(counted_in_a_scan(w, b).astype(int))),
    "a comparison": lambda w, b: jnp.where(histogram(w, b) >= 1, (pooled(w, b) ** 2).sum(0), 0).sum(),
    "an unsigned difference": with_metric(lambda w, b: (b["mask"].size - wrong(w, b)) / b["mask"].size),
    "a sum that wraps": with_metric(lambda w, b: (50 * by_token(w, b)).astype("int32").sum(dtype="int8") / 2),
    "counts times floats": with_metric(lambda w, b: jnp.bincount(pooled(w, b).argmax(1), length=6) @ jnp.arange(6.0)),
    "a gather that fills": with_metric(
        lambda w, b: jd.Sum(jnp.bincount(b["y"], length=6).at[jnp.array([1, 9])].get(mode="fill", fill_value=-1))
    ),
    "a count in bfloat16": with_metric(
        lambda w, b: jnp.ones_like(b["x"], "bfloat16")[:, 0, 0] @ (0 * pooled(w, b)[:, 0] + 37).astype("bfloat16")
    ),
    "a learnt factor": lambda w, b: (by_token(w, b).mean() + 3) * jnp.exp(w[0, 0]),
    "a histogram as long as the batch": with_metric(lambda w, b: jd.Sum(jnp.bincount(b["y"], length=len(b["y"])))),
    "such a histogram after the examples meet": with_metric(
        lambda w, b: jd.Sum(jnp.bincount(jax.nn.standardize(pooled(w, b), 0).argmax(1), length=len(b["y"])))
    ),
}


@pytest.mark.parametrize("name", AFTER_A_SUM)
def test_what_follows_a_sum_sees_the_total(name):
    trainer = jd.distribute(AFTER_A_SUM[name], TX, plan_of(data=3), accumulate=2)
    assert_exact(trainer, W, rows(7))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_replica_that_counts_nothing_keeps_its_other_terms(accumulate):
    def loss_fn(w, b, variables):
        mean = hidden(w, b).astype("float16").mean()
        return jd.Loss(masked(w, b) + mean, b["mask"].sum(), {"mean": mean}, {"mean": mean})

    batch = BATCH | {"mask": BATCH["mask"] & (np.arange(16) >= 4)[:, None]}
    trainer = jd.distribute(loss_fn, TX, plan_of(data=4), accumulate=accumulate)
    state, metrics = trainer.step(trainer.init(W, variables={"mean": np.float16(0)}), batch)
    expected, grad = on_one_device(loss_fn, W, batch, variables=None)
    assert metrics["mean"] == state.variables["mean"] == expected["mean"]
    np.testing.assert_allclose(W - state.params, grad, atol=1e-5)


def test_without_a_replica_counts_are_exact_and_means_are_those_of_the_others():
    def loss_fn(w, b):
        hits = (pooled(w, b).argmax(1) != b["y"]).sum()
        metrics = {"rate": 1 - hits / len(b["y"]), "exp": jnp.exp(pooled(w, b).mean())}
        metrics["histogram"] = jd.Sum(histogram(w, b).astype(int))
        return jd.Loss((by_token(w, b).mean() + 1) * w[0, 0] + (w**2).sum(), metrics=metrics)

    trainer, others = jd.distribute(loss_fn, TX, plan_of(data=4)), jax.tree.map(lambda x: x[4:], BATCH)
    state, metrics = trainer.step(trainer.init(W), BATCH, per_replica={"participating": [False, True, True, True]})
    expected, grad = on_one_device(loss_fn, W, others)
    for name, x in expected.items():
        np.testing.assert_allclose(metrics[name], x, rtol=1e-5, atol=1e-6, err_msg=name)
    np.testing.assert_allclose(W - state.params, grad, atol=1e-5)


def test_a_replica_that_counts_nothing_beside_one_that_sits_out():
    batch = BATCH | {"mask": BATCH["mask"] & (np.arange(16) >= 4)[:, None]}
    trainer = jd.distribute(masked, TX, plan_of(data=4))
    state, metrics = trainer.step(trainer.init(W), batch, per_replica={"participating": [True, True, True, False]})
    expected, grad = on_one_device(masked, W, jax.tree.map(lambda x: x[:12], batch))
    np.testing.assert_allclose(metrics["loss"], expected["loss"], rtol=1e-5)
    np.testing.assert_allclose(W - state.params, grad, atol=1e-5)


def test_cotangents_are_as_large_as_on_one_device():
    """Eight times as large, they would overflow."""

    def loss_fn(w, b):
        return 30_000 * (1e-3 * hidden(w, b)).astype("float16").astype("float32").sum()

    assert_exact(jd.distribute(loss_fn, TX, plan_of(data=4), accumulate=2), W, BATCH)


@pytest.mark.parametrize("sizes", [{"data": 4}, {"fsdp": 4}, {"data": 2, "fsdp": 2}], ids=str)
@pytest.mark.parametrize("row", [0, 9, 15])
def test_a_maximum_over_a_nan_is_nan(sizes, row):
    def loss_fn(w, x):
        return jd.Loss(w * 0, metrics={"top": jd.Max(x.max()), "each": jd.Max(x), "low": x.min()})

    trainer, x = jd.distribute(loss_fn, TX, plan_of(**sizes)), np.where(np.arange(16) == row, np.nan, np.arange(16))
    metrics = trainer.evaluate(trainer.init(1.0), x)
    assert np.isnan([metrics["top"], metrics["each"], metrics["low"]]).all()


DRAWS = {
    "beta": lambda key, shape: jax.random.beta(key, 2, 2, shape),
    "rbg": lambda key, shape: jax.random.uniform(jax.random.key(3, impl="rbg"), shape),
    "rbg for each example": lambda key, shape: jax.vmap(lambda key: jax.random.normal(key, shape[1:]))(
        jax.random.split(jax.random.key(3, impl="unsafe_rbg"), shape[0])
    ),
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("options", [{"data": 4}, {"data": 2, "fsdp": 2}], ids=str)
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_one_device(name, options):
    def loss_fn(w, b, key):
        return (by_token(w, b) * DRAWS[name](key, (len(b["y"]), TOKENS))).mean()

    trainer = jd.distribute(loss_fn, TX, plan_of(**options), accumulate=2)
    assert "one pass" in way_of(trainer)
    assert_exact(trainer, W, BATCH)


def test_some_rows_of_more_than_four_billion_draws():
    key, shape, rows = jax.random.key(1), (2**31 - 1, 777, 5), np.array([0, 1_105_525, 2**31 - 2])
    counters = np.uint64(rows)[:, None, None] * np.uint64(777 * 5) + np.arange(777 * 5, dtype=np.uint64).reshape(777, 5)
    high, low = threefry2x32_p.bind(*jax.random.key_data(key), np.uint32(counters >> 32), np.uint32(counters))
    np.testing.assert_array_equal(bits_at(key, shape, 32, 0, jnp.asarray(rows)), high ^ low)
    np.testing.assert_array_equal((high ^ low)[0], jax.random.bits(key, shape[1:]))


@pytest.mark.parametrize("sizes", [{"data": 4}, {"data": 2, "fsdp": 2}], ids=str)
def test_independent_microbatches_keep_the_largest_input_of_a_float8_layer(sizes):
    model = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    x = np.ones((16, 6), np.float32)
    x[5, 2] = 100
    params = jax.jit(model.init)(jax.random.key(0), x)
    tx = optax.chain(jd.all_reduce(), optax.stateless(lambda new, old: jax.tree.map(jnp.subtract, new, old)))
    options = {"accumulate": 2, "independent_microbatches": True}
    trainer = jd.distribute(lambda p, x: (model.apply(p, x) ** 2).mean(), tx, plan_of(**sizes), **options)
    (statistics,) = trainer.step(trainer.init(params), x)[0].params["_overwrite_with_gradient"].values()
    assert statistics["input_amax_history"].max() == 100
