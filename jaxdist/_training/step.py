"""A step and an evaluation, as pure functions to compile."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist._loss import Tally
from jaxdist._plans.plan import Plan
from jaxdist._training.chain import Options, apply_chain, chain_for
from jaxdist._training.gradients import Pass
from jaxdist._training.state import TrainState, differs, merge, merged
from jaxdist._transforms.loss_scaling import LossScaleState, loss_scale, without_skip
from jaxdist._trees import PyTree, named_leaves, nodes_of, select, with_leaves

Metrics = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of `distribute`."""

    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformation
    plan: Plan
    eval_fn: Callable[..., Any]
    accumulate: int
    precision: str | None


class Inputs(NamedTuple):
    batch: PyTree
    context: Any
    tx_args: Options
    per_replica: Options


def step(recipe: Recipe, grad_specs: list[jax.P], state: TrainState, inputs: Inputs) -> tuple[TrainState, Metrics]:
    mesh, settings = recipe.plan.mesh, (recipe.plan, recipe.accumulate, recipe.precision)
    run = Pass(recipe.loss_fn, *settings, state, inputs.batch, inputs.context, training=True)
    is_scaled = bool(nodes_of(LossScaleState, state.opt_state))
    scale = jnp.broadcast_to(loss_scale(state.opt_state), mesh.shape["data"]) if is_scaled else None
    grads, tallies, variables = run.differentiate(scale, grad_specs)

    if is_scaled:  # within a window of `accumulate`, the chain would leave the last skip standing
        state = dataclasses.replace(state, opt_state=without_skip(state.opt_state))
    shared, each = dict(inputs.tx_args), dict(inputs.per_replica)
    if "batch_weight" not in shared | each:
        if run.survey.weight is None:
            each["batch_weight"] = tallies.weight
        else:  # a constant spares the chain a collective
            shared["batch_weight"] = run.survey.weight * run.cut.rounds * run.cut.microbatches
    new = apply_chain(chain_for(recipe.tx, recipe.precision, run.shapes.params), mesh, state, grads, shared, each)

    present = jnp.asarray((shared | each).get("participating", True), bool)
    tallies = select(present, tallies, jax.tree.map(jnp.zeros_like, tallies))
    metrics, skipped = _pooled(tallies), jnp.zeros((), bool)
    if is_scaled:
        (scaling,) = nodes_of(LossScaleState, new.opt_state)
        skipped = scaling.skipped.any()
        metrics |= {"loss_scale": scaling.scale.min(), "skipped": skipped}
    if variables is not None:
        new = dataclasses.replace(new, variables=_new_variables(state, variables, run.survey.changes, tallies, skipped))
    return dataclasses.replace(new, step=state.step + 1), metrics


def _new_variables(
    state: TrainState, stacked: PyTree, changes: frozenset[str], tallies: Tally, skipped: jax.Array
) -> PyTree:
    """Replicas that share their parameters share their variables too, as the mean by weight. Others keep their own."""

    def one(name: str, old: jax.Array, stack: jax.Array, is_own: bool) -> jax.Array:
        if is_own:
            return select(skipped, old, stack)
        return (
            select(skipped | (tallies.weight.sum() == 0), old, merge(stack, tallies.weight)) if name in changes else old
        )

    leaves = zip(named_leaves(state.variables), *map(jax.tree.leaves, (stacked, differs(state).variables)), strict=True)
    return with_leaves(state.variables, [one(*named, *rest) for named, *rest in leaves])


def evaluate(recipe: Recipe, state: TrainState, inputs: Inputs) -> Metrics:
    settings = recipe.plan, recipe.accumulate, recipe.precision
    return _pooled(
        Pass(recipe.eval_fn, *settings, merged(state), inputs.batch, inputs.context, training=False).evaluate()
    )


def _pooled(tallies: Tally) -> Metrics:
    return jax.tree.map(lambda x: x.sum(0), tallies).metrics()
