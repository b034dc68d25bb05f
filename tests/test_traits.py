"""Strategies written outside the package get the trainer, checkpoints and `verify` through their traits alone."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from tests.checkpoints.states import reopen
from tests.models import assert_close, plan_of, train

SGD, X = optax.sgd(1.0), np.float32([1, 3])


class MeetState(NamedTuple):
    calls: jax.Array
    examples: jax.Array
    mean_update: jax.Array
    met: jax.Array
    variables: Any = None

    def distributed_traits(self):
        return jd.Traits(
            replicas_differ=True,
            variables_field="variables",
            weighted_by={"mean_update": "examples"},
            additive=("examples",),
            metrics={"met": self.met, "examples": self.examples},
            cleared=("met",),
        )


def meet_every(period):
    """Local SGD, which also keeps each worker's mean update over all its examples."""

    def init(params):
        return MeetState(jnp.zeros((), int), jnp.zeros(()), jnp.zeros(()), jnp.zeros((), bool))

    def update(updates, state, params, *, batch_weight, **_):
        calls, examples = state.calls + 1, state.examples + batch_weight
        mean_update = state.mean_update + (updates - state.mean_update) * batch_weight / examples
        own, is_due = (params + updates, state.variables), calls % period == 0
        new, variables = lax.cond(is_due, lambda: lax.pmean(own, "data"), lambda: own)
        return new - params, MeetState(calls, examples, mean_update, is_due, variables)

    return optax.GradientTransformationExtraArgs(init, update)


def loss_fn(w, x, variables):
    return jd.Loss(w * x, x, variables=variables + jnp.average(x, weights=x))


def trainer_for(tx, **options):
    return jd.distribute(loss_fn, tx, plan_of(**{"data": 2} | options))


@pytest.mark.parametrize("options", [{}, {"model": 2}], ids=str)
def test_the_trainer_lets_replicas_differ_passes_variables_and_reports_metrics(options):
    state, history = train(trainer_for(optax.chain(SGD, meet_every(2)), **options), 0.0, [X] * 3, variables=0.0)
    assert_close((state.params, state.variables), (-4 - X, 4 + X))
    assert [(bool(m["met"]), float(m["examples"])) for m in history] == [(False, 2), (True, 4), (False, 6)]
    assert state.opt_state[1].variables is None


def test_what_tells_of_one_step_is_cleared_within_a_window():
    _, history = train(trainer_for(jd.accumulate(optax.chain(SGD, meet_every(1)), 2)), 0.0, [X] * 3, variables=0.0)
    assert [bool(metrics["met"]) for metrics in history] == [False, True, False]


def test_a_checkpoint_merges_its_fields_as_it_declares(tmp_path):
    tx = optax.chain(SGD, meet_every(2))
    state, _ = train(trainer_for(tx), 0.0, [X], variables=0.0)
    assert reopen(tmp_path, state, trainer_for(tx).init(0.0, variables=0.0)).params.tolist() == [-1, -3]
    with pytest.warns(UserWarning, match="were merged"):
        merged = reopen(tmp_path, state, trainer_for(tx, data=4).init(0.0, variables=0.0)).opt_state[1]
    assert_close((merged.examples, merged.mean_update), (np.full(4, 4 / 4), np.full(4, -(1 + 9) / 4)))


def test_verify_holds_it_to_its_rounds():
    assert (
        "the replicas agree after a round"
        in jd.verify(trainer_for(optax.chain(SGD, meet_every(3))), 1.0, X, variables=0.0).errors
    )
    with pytest.raises(AssertionError, match="differ after a round"):
        jd.verify(trainer_for(optax.chain(meet_every(3), SGD)), 1.0, X, variables=0.0)


def declaring(update=lambda grads: grads, **traits):
    """A transformation whose state is a dataclass without arrays."""

    @jax.tree_util.register_static
    @dataclasses.dataclass(frozen=True)
    class State:
        def distributed_traits(self):
            return jd.Traits(**traits)

    return optax.GradientTransformation(lambda params: State(), lambda grads, state, params: (update(grads), state))


def vote(grads):
    return lax.pmean(jnp.sign(grads), "data")


def total(grads):
    return lax.psum(grads, "data")


@pytest.mark.parametrize(("update", "trait"), [(vote, "is_lossy"), (total, "scales_with_workers")])
def test_verify_allows_only_what_is_declared(update, trait):
    def verify(**traits):
        tx = optax.chain(declaring(update, **traits), SGD)
        return jd.verify(jd.distribute(jnp.multiply, tx, plan_of(data=2)), 1.0, np.float32([-1, 3]))

    assert len(verify(**{trait: True}).notes) == 1
    with pytest.raises(AssertionError, match="differ from those of one device"):
        verify()


def test_a_fixed_loss_scale_replaces_the_dynamic_one():
    tx = optax.chain(jd.all_reduce(), declaring(lambda grads: grads / 8, loss_scale=8.0), SGD)
    state, (metrics,) = train(jd.distribute(jnp.multiply, tx, plan_of(data=2), precision="float16"), 0.0, [X])
    assert (state.params, list(metrics)) == (-2, ["loss", "weight"])


@pytest.mark.parametrize(
    ("traits", "message"),
    [({"cleared": ("count",)}, "traits of State name 'count'"), ({"metrics": {"loss": 1.0}}, "metric 'loss'")],
)
def test_errors(traits, message):
    with pytest.raises(ValueError, match=message):
        train(jd.distribute(jnp.multiply, optax.chain(jd.all_reduce(), declaring(**traits))), 0.0, [np.ones(8)])
