"""A strategy inside optax's wrappers, behind other links, or with nothing to do: right, refused, or named."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxdist as jd
from tests.models import assert_close, plan_of, synced, train

SGD, CLIP = optax.sgd(0.5), optax.clip_by_global_norm(1.0)
WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step % 2 == 1),
    "momentum first": lambda tx: optax.chain(optax.trace(0.9), tx),
    "apply_every first": lambda tx: optax.chain(optax.apply_every(2), tx),
    "masked": lambda tx: optax.masked(tx, True),
    "partition": lambda tx: optax.partition({"all": tx}, "all"),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda scale: optax.chain(tx, optax.scale(scale)))(1.0),
}


def weighted(w, batch):
    return jd.Loss((w - batch["x"]) ** 2, batch["weight"])


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_around_the_sync_keeps_the_weights_even_of_an_empty_batch(name):
    batches = [{"x": np.arange(5.0) ** n, "weight": np.roll([0.0, 1, 2, 7, 3], n) * (n < 4)} for n in (1, 2, 3, 4)]
    state, _ = train(jd.distribute(weighted, WRAPPERS[name](synced(SGD)), plan_of(data=4)), 0.0, batches)
    tx, w = WRAPPERS[name](SGD), jnp.zeros(())
    opt_state = tx.init(w)
    for batch in batches:
        gradient = 2 * (w - batch["x"]) @ batch["weight"] / max(batch["weight"].sum(), 1)
        update, opt_state = tx.update(gradient, opt_state, w)
        w += update
    assert_close(state.params, w)


@pytest.mark.parametrize(
    "tx", [optax.conditionally_transform(synced(SGD), lambda step: step > 1), optax.apply_if_finite(synced(SGD), 3)]
)
def test_the_trainer_refuses_a_sync_that_may_not_run(tx):
    with pytest.raises(ValueError, match=r"optax.chain\(jaxdist.all_reduce\(\), "):
        jd.distribute(weighted, tx, plan_of(data=4)).init(0.0)


def test_rounds_that_weigh_by_data_are_refused_inside_multi_steps():
    def trainer(strategy):
        tx = optax.MultiSteps(optax.chain(SGD, jd.average_parameters(strategy)), 2)
        return jd.distribute(weighted, tx, plan_of(data=2))

    trainer(jd.averaging.diloco()).init(0.0)
    with pytest.raises(ValueError, match=r"without their batch_weight.*jaxdist.accumulate"):
        trainer(jd.averaging.weighted_by_data()).init(0.0)


def own_step(tx, **keywords):
    @jax.shard_map(mesh=plan_of(data=2).mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def step(grads):
        return tx.update(grads, tx.init(grads), grads, **{name: fn(grads) for name, fn in keywords.items()})[0]

    return jax.jit(step)(np.float32([1, 3]))


@pytest.mark.parametrize(
    ("tx", "keywords", "message"),
    [
        (optax.apply_if_finite(synced(SGD), 3), {}, "all_reduce is inside optax.apply_if_finite.*for ever"),
        (optax.apply_if_finite(jd.average_parameters(), 3), {}, "average_parameters is inside"),
        (optax.MultiSteps(synced(SGD), 1, should_skip_update_fn=optax.skip_not_finite), {}, "should_skip_update_fn"),
        (optax.MultiSteps(synced(SGD), 2), {"batch_weight": jnp.sum}, "without their batch_weight"),
        (optax.conditionally_transform(synced(SGD), lambda step, on: on, True), {"on": jnp.any}, "reads keywords"),
    ],
)
def test_in_ones_own_step_a_wrapper_that_would_spoil_the_sync_is_refused(tx, keywords, message):
    with pytest.raises(ValueError, match=f"{message}.*Keep it outside"):
        own_step(tx, **keywords)


def test_in_ones_own_step_the_order_that_is_advised_works():
    for tx in synced(optax.apply_if_finite(SGD, 3)), optax.MultiSteps(synced(SGD), 1):
        assert own_step(tx).tolist() == [-1, -1]


def test_multi_steps_around_a_sync_is_refused_if_the_state_is_shared_and_the_fix_works():
    def second_update(tx):
        @jax.jit
        @jax.shard_map(mesh=plan_of(data=2).mesh, in_specs=(P(), P(), P("data")), out_specs=P())
        def step(w, state, x):
            _, grad = jd.value_and_grad(lambda w: (w * x).mean())(w)
            return tx.update(grad, state, w)

        _, state = step(0.0, tx.init(0.0), np.float32([1, 3]))
        return step(0.0, state, np.float32([5, 7]))[0]

    with pytest.raises(ValueError, match=r"inside optax.MultiSteps.*share one state. Keep it outside"):
        second_update(optax.MultiSteps(synced(SGD), 2))
    assert second_update(synced(optax.MultiSteps(SGD, 2))) == -0.5 * np.mean([1, 3, 5, 7])


@pytest.mark.parametrize("link", [CLIP, optax.adam(0.1)], ids=["clip", "adam"])
def test_what_is_not_linear_before_the_sync_is_refused_unless_it_is_meant(link):
    trainer = jd.distribute(jnp.multiply, optax.chain(link, jd.all_reduce()), plan_of(data=2))
    with pytest.raises(ValueError, match=r"before all_reduce.*sync first.*independent_microbatches=True"):
        trainer.init(0.0)
    dataclasses.replace(trainer, independent_microbatches=True).init(0.0)
    linear = optax.chain(optax.add_decayed_weights(0.1), optax.trace(0.9), jd.all_reduce(), link)
    dataclasses.replace(trainer, tx=jd.loss_scaled(jd.accumulate(linear, 2))).init(0.0)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(jd.all_reduce(compress=jd.compression.int8()), SGD),
        optax.chain(SGD, jd.average_parameters(compress=jd.compression.int8())),
    ],
    ids=["compression", "averaging"],
)
def test_one_replica_rounds_nothing_and_hears_that_nothing_is_saved(tx):
    x = np.random.default_rng(0).normal(size=(4, 300)).astype(np.float32)
    with pytest.warns(UserWarning, match="nothing is saved"):
        state, _ = train(jd.distribute(lambda w, x: x @ w, tx, plan_of(fsdp=4)), np.zeros(300, np.float32), [x])
    assert_close(state.params, -0.5 * x.mean(0), 1e-6)


def test_half_weights_get_masters_and_frozen_ones_stay():
    trainer = jd.distribute(lambda w, x, frozen: x @ w @ frozen, synced(optax.adam(1e-3)), precision="bfloat16")
    ones = jnp.ones((2, 2), jnp.bfloat16)
    state, _ = train(trainer, ones, [np.ones((8, 2), np.float32)] * 50, frozen=ones[0])
    assert_close(state.params, np.full((2, 2), 0.95), 1e-4)
    assert state.frozen.dtype == jnp.bfloat16


@pytest.mark.parametrize("link", [jd.no_sync(), jd.average_parameters(every=2)], ids=["no_sync", "rounds"])
def test_counts_and_extremes_are_the_whole_batchs_where_replicas_differ(link):
    def loss_fn(w, x, variables):
        counts = {"rows": variables["rows"] + len(x), "odd": variables["odd"] + (x % 2).sum()}
        return jd.Loss(
            w * x, variables=counts | {"steps": variables["steps"] + 1, "top": jnp.maximum(variables["top"], x.max())}
        )

    trainer = jd.distribute(loss_fn, optax.chain(SGD, link), plan_of(data=4))
    state, _ = train(trainer, 0.0, [np.arange(8)] * 3, variables={"rows": 0, "odd": 0.0, "steps": 0, "top": 0.0})
    assert trainer.variables(state) == {"rows": 24, "odd": 12, "steps": 3, "top": 7}


@pytest.mark.parametrize("keyword", ["batch_weight", "participating"])
def test_the_callers_weights_count_as_the_losss_own_where_replicas_are_coupled(keyword):
    def loss_fn(w, x):
        return (w * x * lax.pmean((w * x).mean(), "data")).mean()

    x, trainer = np.arange(1.0, 9.0), jd.distribute(loss_fn, synced(optax.sgd(-1.0)), plan_of(data=4))
    state, _ = trainer.step(trainer.init(1.0), x, per_replica={keyword: [True, True, True, False]})
    assert_close(state.params - 1, 2 * x[:6].mean() * x.mean())


@pytest.mark.parametrize(("precision", "sizes"), [("float16", {}), (None, {"stage": 2, "pad_layers": True})], ids=str)
def test_the_recipe_for_an_average_of_the_weights(precision, sizes):
    def keep_average(updates, state, params):
        return updates, {
            "average": optax.incremental_update(optax.apply_updates(params, updates), state["average"], 0.5)
        }

    tx = synced(SGD, optax.GradientTransformation(lambda params: {"average": params}, keep_average))
    loss_fn = jd.staged_loss(lambda p, x: x, lambda w, h: h + w, lambda p, h, x: h.mean() / 8)
    trainer = jd.distribute(loss_fn, tx, plan_of(**sizes), precision=precision)
    state, _ = train(trainer, {"blocks": np.zeros(3, np.float32)}, [np.ones(8)])
    average = trainer.params(dataclasses.replace(state, params=optax.tree.get(state.opt_state, "average")))
    assert_close(average, {"blocks": np.full(3, -1 / 32)})
