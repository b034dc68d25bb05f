"""Loops as researchers write them: many steps in a scan, a target network, and a notebook's cell that runs again."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests import mixture
from tests.models import (
    assert_close,
    one_device,
    plan_of,
    random_like,
    synced,
    token_batches,
    transformer,
    transformer_params,
)

SGD = optax.sgd(0.1)
W, X = random_like((np.empty((4, 4)), np.empty((8, 4))))
PLANS = [{"data": 2}, {"fsdp": 2}, {"model": 2}, {"stage": 2}, {"sequence": 2}]


@pytest.mark.sweep(every=3)
@pytest.mark.filterwarnings("ignore:The sequence is gathered")
@pytest.mark.parametrize("sizes", [*PLANS, {"data": 2, "fsdp": 2, "model": 2}], ids=str)
def test_a_scan_over_the_step_is_as_many_steps(sizes):
    params, batches = transformer_params(), token_batches(3)
    trainer = jd.distribute(transformer, synced(SGD), plan_of(**sizes))
    run = jax.jit(lambda state, stack: jax.lax.scan(trainer.step, state, stack), donate_argnums=0)
    state, metrics = run(trainer.init(params, batch=batches[0]), jax.tree.map(lambda *x: np.stack(x), *batches))
    expected, history = one_device(transformer, SGD, params, batches)
    assert_close((trainer.params(state), list(metrics["loss"])), (expected, [step["loss"] for step in history]))


def test_a_scan_over_the_step_of_a_mixture():
    loss_fn, params, batches = mixture.loss_with(), mixture.params(layers=1), mixture.batches()
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(expert=2))
    state, _ = jax.lax.scan(trainer.step, trainer.init(params, batch=batches[0]), np.stack(batches))
    assert_close(trainer.params(state), one_device(mixture.loss_with(mixture.dense), SGD, params, batches)[0], 1e-4)


def towards(w, x, target):
    return ((jnp.tanh(x @ w) - 1 - x @ target / 2) ** 2).mean()


def by_frozen(w, x, frozen):
    return towards(w, x, frozen)


def by_context(w, x, context):
    return towards(w, x, context)


@pytest.mark.parametrize("sizes", [{"data": 2}, {"fsdp": 2}], ids=str)
def test_the_states_own_weights_may_be_its_target(sizes):
    expected = W
    first, second = (jd.distribute(fn, synced(SGD), plan_of(**sizes)) for fn in (by_frozen, by_context))
    with_frozen, with_context = first.init(W, frozen=W), second.init(W)
    for _ in range(3):
        with_frozen, _ = first.step(with_frozen.replace(frozen=with_frozen.params), X)
        with_context, _ = second.step(with_context, X, context=with_context.params)
        expected = expected - 0.1 * jax.grad(towards)(expected, X, expected)
    assert_close([with_frozen.params, with_context.params], [expected, expected])


def test_weights_that_differ_by_replica_are_no_target():
    trainer = jd.distribute(by_context, optax.chain(SGD, jd.average_parameters(every=2)), plan_of(data=2))
    state, _ = trainer.step(trainer.init(W), X, context=W)
    for misuse in lambda: state.replace(frozen=state.params), lambda: trainer.step(state, X, context=state.params):
        with pytest.raises(ValueError, match=r"entry for each replica.*\(2, 4, 4\).*trainer\.params\(state\)"):
            misuse()
    assert trainer.step(state, X, context=trainer.params(state))[0].step == 2


def test_a_donated_state_gets_an_error_with_the_fix_and_prints_as_such(tmp_path):
    trainer = jd.distribute(by_frozen, synced(optax.adam(0.1)), plan_of(fsdp=2))
    old = trainer.init(W, frozen=W)
    new, _ = trainer.step(old, X)
    assert repr(new) == "<TrainState: step 1; params: 16 numbers; opt_state: 33 numbers; frozen: 16 numbers>"
    assert repr(old).startswith("<TrainState: donated; ")
    uses = trainer.step, trainer.evaluate, lambda s, x: trainer.predict(jnp.dot, s, x), lambda s, x: trainer.params(s)
    for use in *uses, lambda s, x: jd.Checkpointer(tmp_path).save(s):
        with pytest.raises(ValueError, match=r"has been donated to a step.*notebook's cell"):
            use(old, X)
    assert trainer.step(new, X)[0].step == 2
