"""Every optimizer of optax trains as on one device or is refused by name. A chain gets the keywords that it needs."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxdist as jd
from tests.checkpoints.states import reopen
from tests.models import assert_close, plan_of, random_like, synced, train

PARAMS = random_like(np.empty((4, 4)), scale=0.5)
# The replicas' weights differ from each other and from step to step, so that a mean of means is wrong.
BATCHES = [
    {"x": random_like(np.empty((8, 4)), seed=i + 1), "weight": np.roll(np.float32([1, 0, 2, 1, 3, 5, 4, 7 * i]), 3 * i)}
    for i in range(4)
]


def loss_fn(w, batch):
    return jd.Loss(((batch["x"] @ w - batch["x"]) ** 2).mean(-1), batch["weight"])


@jax.jit
@jax.value_and_grad
def loss_and_grad(w, batch):
    return jnp.average(loss_fn(w, batch).value, weights=batch["weight"])


def one_device(optimizer, batches, *, gives_value=True, params=PARAMS):
    update, state = jax.jit(optax.with_extra_args_support(optimizer).update), optimizer.init(params)
    for batch in batches:
        loss, grad = loss_and_grad(params, batch)
        updates, state = update(grad, state, params, **{"value": loss} if gives_value else {})
        params = params + np.asarray(updates)
    return params


def trained(tx, batches=BATCHES, **options):
    trainer = jd.distribute(loss_fn, tx, plan_of(data=2), **options)
    return trainer.params(train(trainer, PARAMS, batches)[0], host=True)


def sam(**options):
    return contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.05)), **options)


def polyak():
    return optax.polyak_sgd(max_learning_rate=100.0, scaling=0.5)


def plateau():
    return optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(0.5, patience=1, rtol=0.5))


WITH_A_RATE = """
    acprop adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan ademamix adopt amsgrad cocob dadapt_adamw
    dog dowg fromage lamb lars lion madgrad momo momo_adam muon nadam nadamw novograd optimistic_adam optimistic_adam_v2
    optimistic_gradient_descent prodigy radam rmsprop rprop schedule_free_adamw schedule_free_sgd sgd sign_sgd signum
    simplified_ademamix sm3 yogi
"""
OTHERS = {
    "galore": lambda: contrib.galore(0.1, rank=2),
    "lbfgs without a line search": lambda: optax.lbfgs(0.1, linesearch=None),
    "mechanize": lambda: contrib.mechanize(optax.sgd(1.0), s_init=0.1),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "polyak_sgd": polyak,
    "reduce_on_plateau": plateau,
    "sam": sam,
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.1), 0.1),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(0.1)),
}
REFUSED = {
    "differentially_private_aggregate": lambda: contrib.differentially_private_aggregate(1.0, 0.1, 0),
    "dpsgd": lambda: contrib.dpsgd(0.1, 1.0, 0.1, 0),
    "hutchinson_estimator_diag_hessian": contrib.hutchinson_estimator_diag_hessian,
    "lbfgs": optax.lbfgs,
    "line search": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    "lookahead": lambda: optax.lookahead(optax.sgd(0.1), 2, 0.5),
    "opaque_mode": lambda: sam(opaque_mode=True),
    "sophia": lambda: contrib.sophia(0.1),
}


def discovered():
    """The functions of optax's modules of optimizers, apart from the `scale_by_` links of which those are made."""
    found = {}
    for module in optax, contrib:
        for name, x in vars(module).items():
            function = getattr(x, "func", x)  # `nadam` is a partial.
            is_optimizer = module is contrib or getattr(function, "__module__", "").endswith((".alias", ".lookahead"))
            if inspect.isfunction(function) and is_optimizer and not name.startswith(("_", "scale_by_")):
                found[name] = x
    return {name: x for name, x in found.items() if name not in ("normalize", "schedule_free_eval_params")}


@pytest.mark.sweep(every=6)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted({*discovered(), *WITH_A_RATE.split(), *OTHERS, *REFUSED}))
def test_every_optimizer_equals_one_device_or_is_refused_by_name(name):
    if name in REFUSED:
        with pytest.raises(ValueError, match=name):
            trained(synced(REFUSED[name]()))
        return
    assert name in OTHERS or name in WITH_A_RATE.split(), f"{name} is new in optax. Add it to one of the tables."
    optimizer = OTHERS[name]() if name in OTHERS else discovered()[name](0.1)
    expected = one_device(optimizer, BATCHES, gives_value=name != "sam")
    assert (expected != PARAMS).any()
    actual = trained(synced(optimizer))
    assert_close(actual, expected)
    # Some start with steps so small that any result would be close.
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected - PARAMS)


def windows(batches):
    return [jax.tree.map(lambda *xs: np.concatenate(xs), *batches[i : i + 2]) for i in range(0, len(batches), 2)]


@pytest.mark.parametrize("make", [polyak, sam])
def test_keywords_are_right_at_any_depth_and_a_window_has_its_own_loss(make):
    nested = optax.inject_hyperparams(lambda scale: optax.named_chain(("inner", optax.chain(make()))))(1.0)
    tx = jd.loss_scaled(jd.accumulate(synced(nested), 2), initial_scale=64)
    assert_close(trained(tx), one_device(make(), windows(BATCHES), gives_value=make is polyak))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("make", [polyak, sam])
def test_a_sharded_plan_equals_one_device_and_passes_verify(make):
    trainer = jd.distribute(loss_fn, synced(make()), plan_of(data=2, fsdp=2))
    state, _ = train(trainer, PARAMS, BATCHES)
    assert_close(trainer.params(state), one_device(make(), BATCHES, gives_value=make is polyak))
    assert "the updates and the optimizer state match one device" in jd.verify(trainer, PARAMS, BATCHES[1]).errors


def test_a_sync_inside_a_wrapper_that_drops_keywords_is_still_weighted():
    assert_close(trained(contrib.split_real_and_imaginary(synced(optax.sgd(0.1)))), one_device(optax.sgd(0.1), BATCHES))


@pytest.mark.parametrize("make", [polyak, sam])
def test_a_replica_that_sits_out_counts_for_neither_gradient_nor_loss(make):
    trainer, batch = jd.distribute(loss_fn, synced(make()), plan_of(data=2)), BATCHES[1]
    state, _ = trainer.step(trainer.init(PARAMS), batch, per_replica={"participating": [False, True]})
    second_half = jax.tree.map(lambda x: x[4:], batch)
    assert_close(state.params, one_device(make(), [second_half], gives_value=make is polyak))


def seen_value():
    """A link whose state is the last `value` that it got."""
    return optax.GradientTransformationExtraArgs(
        lambda params: jnp.zeros(()), lambda updates, state, params, *, value, **extra: (updates, value)
    )


def test_the_value_is_unscaled_under_float16_and_yields_to_the_users():
    trainer = jd.distribute(lambda w, x: w * x / 64, synced(seen_value()), plan_of(data=2), precision="float16")
    state, _ = trainer.step(trainer.init(2.0), np.float32([1, 3]))
    assert state.opt_state.inner[1] == 2 * 2 / 64
    assert trainer.step(state, np.float32([1, 3]), tx_args={"value": 7.0})[0].opt_state.inner[1] == 7


def test_local_replicas_get_their_own_loss_or_the_global_one_if_they_have_none():
    tx = optax.chain(seen_value(), optax.sgd(0.1), jd.average_parameters(every=2))
    trainer = jd.distribute(lambda w, x: jd.Loss(w * x, x > 0), tx, plan_of(data=3))
    batch = np.float32([1, 3, 8, 0, 0, 0])
    assert trainer.step(trainer.init(1.0), batch)[0].opt_state[0].tolist() == [2, 8, 4]
    local = jd.distribute(loss_fn, optax.chain(polyak(), jd.average_parameters(every=2)), plan_of(data=2))
    assert "the updates match the same replicas on one device" in jd.verify(local, PARAMS, BATCHES[1]).errors


def test_a_jitted_chain_gets_the_weights_of_each_new_shape():
    chain, batches = synced(optax.sgd(0.1)), [BATCHES[0], *windows(BATCHES)]
    tx = optax.GradientTransformation(chain.init, jax.jit(chain.update))
    assert_close(trained(tx, batches), one_device(optax.sgd(0.1), batches))


def test_inside_multi_steps_each_batch_counts_as_on_one_device():
    for optimizer in optax.sgd(0.1), optax.adam(0.1):
        expected = one_device(optax.MultiSteps(optimizer, 2).gradient_transformation(), BATCHES[:2])
        assert_close(trained(optax.MultiSteps(synced(optimizer), 2), BATCHES[:2]), expected)


def test_after_a_sync_the_loss_is_global_even_if_rounds_follow():
    assert_close(trained(synced(polyak(), jd.average_parameters(every=2))), one_device(polyak(), BATCHES))


def test_a_window_keeps_the_loss_only_for_a_chain_that_uses_it():
    def window(optimizer):
        tx = jd.accumulate(jd.loss_scaled(synced(optimizer)), 2)
        return jd.distribute(loss_fn, tx, plan_of(data=2)).init(PARAMS).opt_state.window

    assert window(optax.adam(0.1)).loss is None and window(polyak()).loss is not None


def test_a_window_that_was_saved_without_its_loss_still_opens(tmp_path):
    tx = jd.accumulate(synced(seen_value()), 1)
    trainer = jd.distribute(loss_fn, tx, plan_of(data=2))
    state = trainer.init(PARAMS, tx_args={"value": 0.0})
    assert state.opt_state.window.loss is None
    state = reopen(tmp_path, state, trainer.init(PARAMS))
    with pytest.raises(TypeError, match=r"inside jaxdist.accumulate, whose state was made without the loss"):
        trainer.step(state, BATCHES[0])
    assert trainer.step(state, BATCHES[0], tx_args={"value": 7.0})[0].opt_state.inner[1] == 7


def test_no_keyword_is_dropped_in_silence():
    def own_sync(updates, state, params, **extra):
        weight = extra.get("batch_weight", 1.0)
        return jax.lax.psum(weight * updates, "data") / jax.lax.psum(weight, "data"), state

    advice = r"(?s)unexpected keyword argument.*wrap it as optax.GradientTransformation\(link.init, link.update\)"
    sync, strict = optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), own_sync), sam()
    with pytest.raises(TypeError, match=advice):
        trained(optax.chain(sync, strict))
    wrapped = optax.GradientTransformation(strict.init, strict.update)
    assert_close(trained(optax.chain(sync, wrapped)), one_device(sam(), BATCHES, gives_value=False))

    for reader in contrib.reduce_on_plateau(), seen_value():
        with pytest.raises(TypeError, match=advice):
            trained(synced(strict, reader))
        assert_close(trained(synced(wrapped, reader)), one_device(optax.chain(wrapped, reader), BATCHES))
    trainer = jd.distribute(loss_fn, synced(strict), plan_of(data=2))
    with pytest.raises(TypeError, match="unexpected keyword argument 'temperature'"):
        trainer.step(trainer.init(PARAMS), BATCHES[0], tx_args={"temperature": 1.0})


def test_the_advice_for_lookahead_is_the_same_method():
    optimizer, params = optax.lookahead(optax.sgd(0.1), 2, 0.25), optax.LookaheadParams.init_synced(PARAMS)
    state = optimizer.init(params)
    for batch in BATCHES:
        updates, state = optimizer.update(loss_and_grad(params.fast, batch)[1], state, params)
        params = optax.apply_updates(params, updates)
    assert_close(trained(synced(optax.sgd(0.1), jd.average_parameters(jd.averaging.ema(0.75), every=2))), params.slow)
