"""Runs all replicas over their microbatches, to get their totals, their predictions or their gradients.

Averaging the gradients over the replicas is left to the optax chain, unless the step `can_average_early`. Replicas are
*coupled* if the loss has a collective over `data`, so that one replica's loss depends on the examples of the others.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.axes import compiler_axes, psum
from jaxdist._collectives.mean import SMALL_LEAF, buckets, exact_mean, safe_divide, scaled, worker_weight
from jaxdist._common.trees import PyTree, cast_like, floats, named_leaves, row, with_leaves
from jaxdist._execution.batch_layout import Microbatch
from jaxdist._execution.early_mean import Mean, scans_large_weights
from jaxdist._execution.mapping import Execution, map_over_plan
from jaxdist._execution.replicas import PER_REPLICA, for_each_replica, rows_of_pipelines, sum_of_pipelines
from jaxdist._execution.runner import (
    STATISTICS,
    Backward,
    Gradients,
    Model,
    SharedAndLayers,
    StoredModel,
    Totals,
    add_scaled,
    zero_grads,
)
from jaxdist._execution.shared_devices import Drawn
from jaxdist._plans.mesh import DATA, FSDP, shard_axes, shards_of_a_replica
from jaxdist._plans.specs import spec_of


class ReplicaResults(NamedTuple):
    """The results of a forward and backward pass. Every array has a first dim of replicas."""

    grads: Any  # of the replica's mean loss, for the floats of the parameters
    weight: Any  # the weight of that gradient in the average over replicas
    totals: Any
    variables: Any  # the new values of the variables that the loss updates, by name


def replica_totals(execution: Execution, model: StoredModel, microbatches: Microbatch, context: PyTree) -> Totals:
    """Each replica's totals of the loss and its metrics."""

    def replica(model: Model, microbatches: Microbatch) -> Totals:
        model = execution.runner.gather(model)
        totals = lax.map(lambda stack: execution.runner.evaluate(model, stack, context), microbatches)
        return sum_of_pipelines(totals.summed(), execution.batch_layout)

    return map_over_plan(execution, replica, model, microbatches, out_specs=PER_REPLICA)


def replica_predictions(execution: Execution, model: StoredModel, microbatches: Microbatch, context: PyTree) -> PyTree:
    """The predictions, stacked as the microbatches are."""

    def replica(model: Model, microbatches: Microbatch) -> PyTree:
        model = execution.runner.gather(model)
        rows = lax.map(lambda stack: execution.runner.predict(model, stack, context), microbatches)
        return rows_of_pipelines(rows, execution.batch_layout)

    return map_over_plan(execution, replica, model, microbatches, out_specs=PER_REPLICA)


def can_average_early(execution: Execution) -> bool:
    """Whether the step gains by averaging the gradients during the backward pass, and can do so exactly."""
    layout, trace = execution.batch_layout, execution.trace
    # With several microbatches, the gradients would travel once for each.
    is_one_pass = layout.per_replica == 1 < layout.replicas and not execution.runner.runs_stages
    if not is_one_pass or execution.is_coupled or execution.shares_devices or not execution.is_for_accelerator:
        return False
    return not execution.has_statistics and scans_large_weights(trace)


def replica_gradients(
    execution: Execution,
    model: StoredModel,
    microbatches: Microbatch,
    context: PyTree,
    *,
    loss_scale: jax.Array | None,
    participating: jax.Array,
    specs: list[jax.P],
    sets_weight: bool,
    weights: jax.Array | None,
    averages: bool,
    drawn: Drawn | None,
) -> ReplicaResults:
    """Each replica's gradient of `loss_scale * loss`.

    Args:
        loss_scale, participating: Arrays with an entry for each replica.
        specs: How one replica's gradients are sharded.
        sets_weight: Whether the chain will get the `weight` of the results, and not one that the caller gives.
        weights: For coupled replicas, the caller's `batch_weight`, which replaces the loss's own weight.
        averages: Whether each replica gets the weighted mean of all their gradients, in place of its own.
        drawn: If given, only these replicas run, and the results of the others are zeros.
    """
    runner, layout = execution.runner, execution.batch_layout
    is_coupled = execution.is_coupled
    shares_params = not any(jax.tree.leaves(model.is_per_replica[0]))

    if loss_scale is None and layout.parts > 1 and execution.trace.sees_cotangents:
        loss_scale = jnp.ones(participating.shape)  # With a scale, cotangents are as large as on one device.

    has_one_factor = execution.split is not None or execution.constant_weight is not None
    # Pipelines side by side each hold a whole gradient along `fsdp`, until they add them up.
    own_specs = [_without_fsdp(spec) for spec in specs] if layout.pipelines > 1 else specs

    def replica(
        model: Model,
        microbatches: Microbatch,
        scale: jax.Array | None,
        is_present: jax.Array,
        unit: Any,
        own_weight: Any,
    ) -> ReplicaResults:
        # For a single microbatch, the gradient's factor is the weight, so a constant one cancels.
        is_lone = layout.per_replica == 1 and not runner.runs_stages
        factor_cancels = scale is None and not is_coupled and is_lone and execution.constant_weight

        def of_the_mean_loss(grads: PyTree, factor: jax.Array, weight: jax.Array) -> PyTree:
            ratio = jnp.where(weight != 0, safe_divide(factor, weight), 0)
            return grads if factor_cancels else jax.tree.map(lambda g: scaled(g, ratio), grads)

        def averaging(factor: jax.Array, weight: jax.Array) -> Mean:
            counted = worker_weight(weight if execution.constant_weight is None else execution.constant_weight)
            share = safe_divide(counted, psum(counted, (DATA,)))
            return lambda grads: cast_like(
                exact_mean(of_the_mean_loss(grads, factor, weight), counted, share, (DATA,)), grads
            )

        backward = Backward(
            scale, layout.parts, is_coupled, unit, has_one_factor, averaging=averaging if averages else None
        )
        if is_coupled and shares_params:
            backward = dataclasses.replace(
                backward, is_present=is_present, weight=None if own_weight is None else own_weight / layout.per_replica
            )
        grads, factor, totals, variables = _accumulate(
            execution, runner.gather(model), microbatches, context, backward, own_specs
        )
        grads, totals = runner.reduce(grads), sum_of_pipelines(totals, layout)

        weight = totals.weight
        if is_coupled and shares_params and sets_weight:
            # A part of the others' gradients arises on this replica, and must count even if its own weight is 0.
            weight = lax.pmean(jnp.where(is_present, weight if own_weight is None else own_weight, 0), DATA)
        if not averages:
            grads = of_the_mean_loss(grads, factor, weight)
        grads = sum_of_pipelines(grads, layout)  # With no arithmetic after it, XLA makes this a reduce-scatter.
        if (statistics := totals.sums.pop(STATISTICS, None)) is not None:
            largest = lax.pmax(statistics.value, DATA) if shares_params and layout.replicas > 1 else statistics.value
            grads = grads._replace(shared=[largest.get(i, g) for i, g in enumerate(grads.shared)])
        grads = runner.constrain(grads, specs) if layout.pipelines == 1 else grads

        changed = {
            name: x for name, x in named_leaves(variables.shared) if name in execution.merges and not execution.split
        }
        return ReplicaResults(cast_like(grads, SharedAndLayers(*map(floats, model.params))), weight, totals, changed)

    out_specs = ReplicaResults(for_each_replica(runner.grad_specs()), PER_REPLICA, PER_REPLICA, PER_REPLICA)
    unit = None
    if execution.split and execution.split.shares_differ:
        unit = microbatches.meta.weight[:, 0, 0] * layout.groups / layout.parts
    per_replica = loss_scale, participating, unit, weights
    results = map_over_plan(execution, replica, model, microbatches, *per_replica, out_specs=out_specs, drawn=drawn)
    grads = runner.as_stored(results.grads, model.params_of_a_replica)
    if compiler_axes():
        grads = lax.with_sharding_constraint(
            grads, [jax.P(DATA if layout.replicas > 1 else None, *spec) for spec in specs]
        )
    return results._replace(grads=grads)


def _without_fsdp(spec: jax.P) -> jax.P:
    return spec_of([tuple(axis for axis in jax.tree.leaves(axes) if axis != FSDP) for axes in spec])


def _accumulate(
    execution: Execution,
    model: Model,
    microbatches: Microbatch,
    context: PyTree,
    backward: Backward,
    specs: list[jax.P],
) -> Gradients:
    """Sums gradients over a replica's stacks of microbatches. Each stack sees the variables that the last one left."""
    runner = execution.runner
    if execution.batch_layout.accumulate == 1:
        return runner.differentiate(model, row(microbatches, 0), context, backward)

    def add_stack(
        carry: tuple[SharedAndLayers, SharedAndLayers], stack: Microbatch
    ) -> tuple[tuple[SharedAndLayers, SharedAndLayers], Totals]:
        total, variables = carry
        new = runner.differentiate(model._replace(variables=variables), stack, context, backward)
        return (runner.constrain(add_scaled(total, new.grads, new.factor), specs), new.variables), new.totals

    start = runner.constrain(zero_grads(model), specs), model.variables
    (grads, variables), totals = lax.scan(add_stack, start, microbatches)
    return Gradients(grads, 1.0, totals.summed(), variables)


def with_whole_vectors(weights: ArrayTree, specs: Sequence[jax.P], sizes: Mapping[str, int]) -> PyTree:
    """`weights`, with the small sharded vectors, such as biases, all-gathered in a few buckets.

    The compiler would gather each on its own, in both passes, and each time all devices wait for the slowest. `specs`
    has the spec of each leaf.
    """
    leaves, sharded, fsdp = jax.tree.leaves(weights), spec_of([shard_axes(sizes)]), shards_of_a_replica(sizes)
    small = [i for i, x in enumerate(leaves) if x.ndim == 1 and x.size < SMALL_LEAF and specs[i] == sharded]
    for bucket in buckets([leaves[i] for i in small]):
        members = [small[position] for position in bucket]
        # Each row holds one device's shards, so concatenating them needs no communication.
        shards = [leaves[i].reshape(fsdp, -1) for i in members]
        packed = lax.with_sharding_constraint(jnp.concatenate(shards, axis=1), sharded)
        gathered = lax.with_sharding_constraint(packed, jax.P())
        ends = np.cumsum([x.shape[1] for x in shards])
        for i, part in zip(members, jnp.split(gathered, ends[:-1], axis=1), strict=True):
            leaves[i] = lax.with_sharding_constraint(part.ravel(), jax.P())
    return with_leaves(weights, leaves)
