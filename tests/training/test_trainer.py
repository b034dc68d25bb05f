"""The trainer's contract: keywords, buffers, compilation and errors."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._runtime import progress
from tests.models import (
    assert_close,
    mlp,
    mlp_batches,
    mlp_params,
    on_8_devices,
    plan_of,
    synced,
    train,
)

X = np.arange(8, dtype=np.float32)
TX = synced(optax.sgd(1.0))


def linear(w, x):
    return (w * x).mean()


@pytest.fixture
def compilations():
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("sizes", [{"data": 8}, {"data": 2, "fsdp": 2, "model": 2}], ids=str)
def test_the_step_compiles_once_and_donates(sizes, compilations):
    plan = plan_of(**sizes)
    tx = optax.chain(optax.inject_hyperparams(optax.adam)(0.1), jd.average_parameters(jd.averaging.diloco(), every=2))
    trainer, params = jd.distribute(mlp, tx, plan), plan.shard(mlp_params())
    first, batches = trainer.init(params), mlp_batches()
    state, _ = trainer.step(first, batches[0], context=0.5)
    kept, count = trainer.params(state), len(compilations)
    for batch in batches[1], plan.shard_batch(batches[2]):
        state, _ = trainer.step(state, batch, context=0.25)
    assert len(compilations) == count
    assert all(x.is_deleted() for x in jax.tree.leaves(first))
    assert not any(x.is_deleted() for x in jax.tree.leaves((params, kept)))


def test_a_thousand_steps_without_waiting():
    trainer = jd.distribute(linear, TX)
    assert train(trainer, 0.0, [X] * 1000)[0].params == -3500


@pytest.mark.cpu_only
def test_a_program_that_fails_stops_its_own_loop_and_no_other():
    def fail():
        raise jax.errors.JaxRuntimeError("a peer has gone")

    failed = types.SimpleNamespace(ndim=1, is_deleted=lambda: False, block_until_ready=fail)
    trainer = jd.distribute(linear, TX)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a peer has gone"):
        for _ in range(20):
            progress.throttle(failed, trainer.plan.mesh)
    assert train(trainer, 0.0, [X] * 20)[0].params == -70


@pytest.mark.devices(8)
def test_the_step_is_pure_enough_to_scan():
    trainer = jd.distribute(linear, optax.chain(optax.sgd(1.0), jd.average_parameters(every=2)))
    state, metrics = jax.jit(lambda s: jax.lax.scan(trainer.step, s, np.stack([X, X])))(trainer.init(0.0))
    assert_close((trainer.params(state), metrics["loss"]), (-7, np.array([0, -(X**2).mean()])))


def test_an_edited_state_is_placed_again():
    trainer = jd.distribute(linear, TX)
    state = dataclasses.replace(trainer.init(0.0), params=jax.device_put(jnp.float32(10), jax.devices()[3]))
    assert trainer.step(state, X)[0].params == 6.5


def test_context_holds_numbers_and_constants():
    def loss_fn(w, x, *, context):
        return linear(w, x) * context["scale"].sum() * (2 if context["mode"] == "double" and context["on"] else 1)

    trainer = jd.distribute(loss_fn, TX, plan_of(data=2, model=2))
    state, _ = trainer.step(trainer.init(0.0, batch=X), X, context={"scale": np.ones(3), "mode": "double", "on": True})
    assert state.params == -21
    assert trainer.evaluate(state, X, context={"scale": -1.0, "mode": "plain", "on": False})["loss"] == 73.5


def test_keywords_go_by_name_through_jit_and_partial():
    def loss_fn(variables, x, key, frozen=1.0, context=5.0):
        return linear(variables, x) * frozen * context + 0 * jax.random.uniform(key)

    for fn, expected in (jax.jit(loss_fn), -17.5), (functools.partial(loss_fn, frozen=2.0), -35):
        assert train(jd.distribute(fn, TX), 0.0, [X])[0].params == expected


@pytest.mark.devices(8)
def test_tx_args_reach_a_chain_that_needs_them():
    def update(updates, state, params, *, rate, **_):
        return -rate * updates, state + updates

    own = optax.GradientTransformationExtraArgs(jnp.zeros_like, update)
    trainer = jd.distribute(linear, optax.chain(own, jd.all_reduce()))
    state, _ = trainer.step(trainer.init(0.0), X, tx_args={"rate": 2.0})
    assert_close((state.params, state.opt_state[0]), (-7, X))
    state, _ = trainer.step(state, X, per_replica={"rate": [0.0] * 7 + [8.0]})
    assert state.params == -14
    assert trainer.init(0.0, tx_args={"rate": 2.0}).per_replica == state.per_replica


@pytest.mark.devices(2)
def test_shapes_suffice_to_lower():
    trainer, shapes = jd.distribute(mlp, TX), jax.eval_shape(lambda: (mlp_params(), mlp_batches(1)[0]))
    assert "all_reduce" in trainer.lower(trainer.init(shapes[0]), shapes[1]).as_text()


def test_one_replica_needs_no_sync():
    assert train(jd.distribute(linear, optax.sgd(1.0), jd.fully_sharded()), 0.0, [X])[0].params == -3.5


@pytest.mark.parametrize(
    ("loss_fn", "batch", "error", "message"),
    [
        (linear, {"a": X, "b": X[:4]}, TypeError, "batch/a has 8, batch/b has 4"),
        (linear, X[:0], ValueError, "empty"),
        (linear, {"a": X, "rate": 0.1}, ValueError, "batch/rate is 0.1.*context="),
        (lambda w, x: (w * x, {}), X, TypeError, "tuple.*jaxdist.Loss"),
        (lambda w, x: w * x[:, None], X, ValueError, r"shape \(8, 1\)"),
        (lambda w, x: jd.Loss(w * x, metrics={"loss": x}), X, ValueError, "own names"),
        (lambda w, x: jd.Loss(w * x, variables={"mean": x}), X, ValueError, "'mean'.*variables="),
    ],
)
def test_a_refused_step_loses_nothing(loss_fn, batch, error, message):
    trainer = jd.distribute(loss_fn, TX)
    state = trainer.init(1.0)
    with pytest.raises(error, match=message):
        trainer.step(state, batch)
    assert state.params == 1


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        on_8_devices(lambda: jd.distribute(linear, optax.adam(0.1)).init(0.0), ValueError, r"all_reduce\(\)"),
        on_8_devices(
            lambda: jd.distribute(linear, optax.masked(TX, [True, False])).init([0.0, 0.0]), ValueError, "params/1"
        ),
        on_8_devices(
            lambda: jd.distribute(linear, jd.all_reduce("batch")).init(0.0), NameError, "'batch' is not bound.*'data'"
        ),
        on_8_devices(lambda: jd.distribute(linear, jd.broadcast(root=8)).init(0.0), ValueError, "root=8"),
        (lambda: jd.distribute(linear, optax.adam), TypeError, "tx="),
        (lambda: jd.distribute(linear, TX, jd.data_parallel), TypeError, "plan="),
        (lambda: jd.distribute(linear, TX, accumulate=0), ValueError, "accumulate=0"),
        (lambda: jd.distribute(linear, TX, precision="int8"), ValueError, "'bfloat16', 'float16'"),
        (lambda: jd.distribute(linear, TX).init(0.0, key=0), TypeError, "key=0"),
        (lambda: jd.distribute(linear, TX).init([0.0, jax.random.key(0)]), ValueError, "variables=rest"),
        (lambda: jd.distribute(linear, TX).init({"name": "gpt"}), TypeError, "params/name is 'gpt'"),
        (lambda: jd.distribute(linear, TX).step({}, X), TypeError, "trainer.init"),
        on_8_devices(
            lambda: jd.distribute(linear, TX).step({}, X, per_replica={"compute_time": [1]}),
            ValueError,
            "each of the 8",
        ),
    ],
)
def test_errors(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda w, x: (w * x).mean(), "the scalar 'loss'"),
        (lambda w, x: w * (x - x.mean()), r"where the examples meet, at \S+test_trainer.py"),
        (lambda w, x, variables: jd.Loss(w * x, variables={"mean": x.mean()}), "count in 'mean'"),
        (lambda w, x: jd.Loss(w * x, metrics={"rows": jd.Sum(len(x))}), "count in 'rows'"),
    ],
)
def test_padding_that_a_replica_of_its_own_would_count_is_refused(loss_fn, message):
    trainer = jd.distribute(loss_fn, optax.chain(optax.sgd(1.0), jd.average_parameters(every=2)), plan_of(data=2))
    with pytest.raises(ValueError, match=f"7 examples does not divide by data=2.*{message}.*a batch of 8"):
        trainer.step(trainer.init(0.0, variables={"mean": 0.0}), X[:7])
