"""Replicas that differ."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist import averaging, compression
from tests.models import (
    assert_close,
    assert_matches_one_device,
    mlp,
    mlp_batches,
    mlp_params,
    one_device,
    optimized,
    plan_of,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)

X = np.float32([1, 2, 3, 6])


def linear(w, x):
    return w * x


def local(strategy=averaging.arithmetic(), optimizer=optax.sgd(1.0), **options):
    return optax.chain(optimizer, jd.average_parameters(strategy, **options))


def test_the_state_tells_the_truth_and_readers_get_one_model():
    trainer = jd.distribute(
        linear, local(optimizer=optax.sgd(1.0, 0.0), every=2), plan_of(data=4), eval_fn=lambda w, x: w**2 + 0 * x
    )
    state, _ = train(trainer, 0.0, [X])
    assert_close((state.params, state.opt_state[0][0].trace, state.opt_state[1].global_params), (-X, X, 0))
    assert (trainer.params(state), trainer.evaluate(state, X)["loss"]) == (-3, 9)
    assert_close(trainer.step(state, X)[0].params, np.full(4, -6))


def test_no_sync_trains_an_ensemble():
    trainer, batches = jd.distribute(mlp, optax.chain(jd.no_sync(), optax.adam(0.1)), plan_of(data=4)), mlp_batches()
    third, _ = one_device(mlp, optax.adam(0.1), mlp_params(), jax.tree.map(lambda x: x[8:12], batches))
    assert_close(jax.tree.map(lambda x: x[2], train(trainer, mlp_params(), batches)[0].params), third)


def test_averaging_at_every_step_is_all_reduce_training():
    trainer = jd.distribute(mlp, local(optimizer=optax.sgd(0.1)))
    assert_matches_one_device(trainer, optax.sgd(0.1), mlp_params(), mlp_batches())


def test_a_replica_without_weight_is_not_poisoned():
    def loss_fn(w, mask, variables):
        return jd.Loss((w * mask).sum() / mask.sum(), mask.sum(), variables=mask.sum() / mask.sum())

    trainer = jd.distribute(loss_fn, local(optimizer=optax.adam(1.0), every=2), plan_of(data=4))
    state, history = train(trainer, 0.0, [np.float32([0, 1, 1, 1])], variables=5.0)
    assert_close(
        (state.params, state.variables, history[0]["loss"]), (np.array([0, -1, -1, -1]), np.array([5, 1, 1, 1]), 0)
    )


def test_statistics_are_merged_by_weight_each_step_or_kept_and_read_as_their_mean():
    def loss_fn(w, x, variables):
        mean = jnp.average(x, weights=x)
        return jd.Loss(w * x, x, variables={"mean": variables["mean"] / 2 + mean, "steps": variables["steps"] + 1})

    for tx, stored, read in (synced(optax.sgd(1.0)), 1.5 * 50 / 12, 1.5 * 50 / 12), (local(every=3), 1.5 * X, 4.5):
        trainer = jd.distribute(loss_fn, tx, plan_of(data=4))
        state, _ = train(trainer, 0.0, [X, X], variables={"mean": 0.0, "steps": 0})
        assert_close((state.variables["mean"], trainer.variables(state)), (stored, {"mean": read, "steps": 2}))


def test_per_replica_keywords():
    trainer = jd.distribute(linear, local(averaging.weighted_by_time()), plan_of(data=4))
    state = trainer.init(0.0)
    with pytest.raises(ValueError, match="per_replica"):
        trainer.step(state, X)
    keywords = {"compute_time": [3.0, 1.0, 1.0, 9.0], "participating": [True, True, False, False]}
    state, metrics = trainer.step(state, np.float32([1, 5, np.nan, 100]), per_replica=keywords)
    assert_close((trainer.params(state), metrics), (-2, {"loss": 0, "weight": 2}))


def test_the_accumulate_transformation_equals_the_big_batch():
    trainer, (big,) = jd.distribute(transformer, jd.accumulate(synced(optax.sgd(0.1)), 2)), token_batches(1)
    state, _ = train(trainer, transformer_params(), [jax.tree.map(lambda x, i=i: x[i::2], big) for i in (0, 1)])
    assert_close(state.params, one_device(transformer, optax.sgd(0.1), transformer_params(), [big])[0])


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(
    ("tx", "options"),
    [
        optimized(local(averaging.diloco(), optax.adam(0.01), every=2), {"fsdp": 4}),
        (local(averaging.momentum(), optax.sgd(0.1), every=2, fragments=2), {"fsdp": 2, "model": 2}),
        (local(averaging.outer(optax.yogi(0.1)), optax.sgd(0.1), every=2), {"fsdp": 2, "shard": "optimizer"}),
        (local(averaging.federated([1, 2], fraction=0.5), optax.sgd(0.1), every=2), {"model": 4}),
        (local(averaging.ema(), optax.sgd(0.1), every=2, compress=compression.bfloat16()), {"fsdp": 2, "model": 2}),
        (optax.chain(jd.all_reduce(compress=compression.power_sgd(1)), optax.sgd(0.1)), {"fsdp": 2, "model": 2}),
    ],
)
def test_sharded_islands_equal_plain_replicas(tx, options):
    plain, sharded = (jd.distribute(mlp, tx, plan_of(data=2, **more), accumulate=2) for more in ({}, options))
    assert_close(*(t.params(train(t, mlp_params(), mlp_batches(5))[0]) for t in (sharded, plain)))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    "compress",
    [optimized(compression.int8()), compression.quantized(2), compression.top_k(0.25)],
    ids=["int8", "2 bits", "top_k"],
)
def test_compressed_shards_lose_nothing_and_are_not_gathered(compress):
    tx, batches = optax.chain(jd.all_reduce(compress=compress), optax.sgd(1.0)), mlp_batches(1)
    trainer = jd.distribute(mlp, tx, plan_of(data=2, fsdp=2, model=2))
    state, _ = train(trainer, mlp_params(), batches)
    exact = jax.tree.map(lambda p, owed: p - owed.mean(0), state.params, state.opt_state[0].residual)
    assert_close(exact, one_device(mlp, optax.sgd(1.0), mlp_params(), batches)[0])
    assert state.opt_state[0].residual["w1"].addressable_shards[0].data.size == 8 * 16 / 4
