"""A step and an evaluation, as pure functions to compile."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist._execution.gradients import ReplicaResults, replica_gradients, replica_totals
from jaxdist._execution.mapping import Execution, StoredModel
from jaxdist._loss import with_changes
from jaxdist._training import variables
from jaxdist._training.chain import Chain, apply_chain
from jaxdist._training.inputs import Inputs, UpdateKeywords
from jaxdist._training.state import TrainState, per_replica_flags, with_one_model
from jaxdist._traits import cleared, declared_loss_scale, traits_in

Metrics = dict[str, Any]


class Training(NamedTuple):
    """All that a step is compiled for, apart from the shapes of its arguments."""

    execution: Execution
    tx: Chain
    grad_specs: list[jax.P]


def step(training: Training, state: TrainState, inputs: Inputs) -> tuple[TrainState, Metrics]:
    execution, replicas = training.execution, training.execution.cut.replicas
    state = dataclasses.replace(state, opt_state=cleared(state.opt_state))
    keywords, scale = inputs.tx_args | inputs.per_replica, declared_loss_scale(state.opt_state)
    participating = jnp.broadcast_to(jnp.asarray(keywords.get("participating", True), bool), replicas)

    results = replica_gradients(
        execution,
        _model(state),
        inputs.batch,
        _key(state),
        inputs.context,
        loss_scale=None if scale is None else jnp.broadcast_to(scale, replicas),
        participating=participating,
        specs=training.grad_specs,
    )
    shared, own = _with_batch_weight(inputs, results, execution)
    updated = variables.own_variables(state, results.variables, results.totals.weight)
    travelling = variables.for_a_round(state, updated, execution.merges)
    new, averaged = apply_chain(training.tx, execution.mesh, state, results.grads, shared, own, travelling)

    totals = optax.tree.where(participating, results.totals, optax.tree.zeros_like(results.totals))
    metrics = _with_chain_metrics(totals.summed().metrics(), new.opt_state)
    if updated:
        # Weights that the caller gives count for the variables as they do for the gradients.
        given = inputs.per_replica.get("batch_weight")
        shares = (totals.weight, execution.cut.examples_by_replica()) if given is None else (given, given)
        present = variables.Shares(*(jnp.where(participating, share, 0) for share in shares))
        skipped = metrics.get("skipped", False)
        changes = variables.merged_variables(state, updated | averaged, execution.merges, present, skipped)
        new = dataclasses.replace(new, variables=with_changes(state.variables, changes))
    return dataclasses.replace(new, step=state.step + 1), metrics


def evaluate(execution: Execution, state: TrainState, inputs: Inputs) -> Metrics:
    totals = replica_totals(execution, _model(with_one_model(state)), inputs.batch, _key(state), inputs.context)
    return totals.summed().metrics()


def _model(state: TrainState) -> StoredModel:
    flags = per_replica_flags(state)
    return StoredModel((state.params, state.variables, state.frozen), (flags.params, flags.variables, flags.frozen))


def _key(state: TrainState) -> jax.Array:
    return jax.random.fold_in(state.key, state.step)


def _with_batch_weight(
    inputs: Inputs, results: ReplicaResults, execution: Execution
) -> tuple[UpdateKeywords, UpdateKeywords]:
    """The chain's shared keywords and each replica's own, with the loss's weight unless the caller gives one."""
    shared, own, cut = inputs.tx_args, inputs.per_replica, execution.cut
    if "batch_weight" in shared | own:
        return shared, own
    weight = execution.analysis.constant_weight
    if weight is None or cut.is_padded:
        return shared, own | {"batch_weight": results.weight}
    return shared | {"batch_weight": weight * cut.per_replica / cut.copies}, own  # A constant spares a collective.


def _with_chain_metrics(metrics: Metrics, opt_state: optax.OptState) -> Metrics:
    for traits in traits_in(opt_state):
        for name, x in traits.metrics.items():
            if name in metrics:
                raise ValueError(f"The chain offers the metric {name!r}, but there already is one. Rename one of them.")
            if jnp.ndim(x):  # It has an entry for each replica.
                x = x.any(0) if x.dtype == bool else x.mean(0)
            metrics = metrics | {name: x}
    return metrics
