"""A step, an evaluation and a prediction, as pure functions to compile.

Replicas that share their parameters share their variables too, so these are merged after every step. Replicas that
differ keep their own, which a round of averaging treats as it treats the parameters.

A *group* is a set of rows that the loss treats as one batch. If a group is split into several microbatches, a
`SplitPass` prepares their inputs, and afterwards combines their totals into the *outcome*: the totals of the loss and
its metrics, and the new variables.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdist._analysis.trace import LossInputs
from jaxdist._analysis.variables import Merge
from jaxdist._collectives.mean import safe_divide
from jaxdist._common.loss import PREDICTIONS, Loss, LossFn, PlacedRows, Predictions, with_changes
from jaxdist._common.traits import cleared, declared_loss_scale, has_overlapped_rounds, holds_rounds, traits_in
from jaxdist._common.trees import (
    PyTree,
    cast_like,
    floats,
    is_key,
    is_offloaded,
    named_leaves,
    row,
    upcast,
    with_floats,
    with_leaves,
)
from jaxdist._execution.batch_layout import BatchLayout, Microbatch
from jaxdist._execution.gradients import (
    can_average_early,
    replica_gradients,
    replica_predictions,
    replica_totals,
    with_whole_vectors,
)
from jaxdist._execution.mapping import Execution
from jaxdist._execution.replicas import PER_REPLICA, in_one_shard_map
from jaxdist._execution.runner import StoredModel, Totals
from jaxdist._execution.shared_devices import Drawn
from jaxdist._execution.split_loss import Outcome, PassInputs, SplitPass
from jaxdist._passes.optional import OWNERS
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.layers import LayerNames
from jaxdist._plans.mesh import DATA, STAGE
from jaxdist._plans.specs import without_stage_on_layers
from jaxdist._training.chain import StoredSpecs, apply_chain
from jaxdist._training.chain_facts import ChainFacts
from jaxdist._training.chain_metrics import with_state_metrics
from jaxdist._training.inputs import Inputs, UpdateKeywords
from jaxdist._training.state import (
    TrainState,
    mean_of_replicas,
    per_replica_flags,
    replica_specs,
    unpadded,
    with_one_model,
)
from jaxdist._training.wrapped_chain import IS_AVERAGED, IS_SPARED, REPLICA_LOSS, Chain

Stacks = dict[str, jax.Array]  # variables by name, each with a first dim of replicas


class Shares(NamedTuple):
    """How much each replica counts when variables are merged. Both are 0 for one that is not participating."""

    by_weight: jax.Array
    by_rows: jax.Array


def as_stored(state: TrainState, new: Stacks) -> Stacks:
    """`new` in the dtypes that the state has."""
    old = dict(named_leaves(state.variables))
    return {name: cast_like(x, old[name]) for name, x in new.items()}


def own_variables(state: TrainState, new: Stacks, weights: jax.Array) -> Stacks:
    """The replicas' `new` variables. A replica that has its own copy keeps the old value if its weight is 0."""
    old, is_own = dict(named_leaves(state.variables)), dict(named_leaves(per_replica_flags(state).variables))
    return {name: _where(weights != 0, x, old[name]) if is_own[name] else x for name, x in new.items()}


def for_a_round(state: TrainState, new: Stacks, merges: Mapping[str, Merge]) -> Stacks:
    """The `new` variables that the chain should average in a round. Counts and extremes are merged in every step."""
    if not holds_rounds(state.opt_state):
        return {}
    return {name: x for name, x in new.items() if not is_key(x) and merges[name].is_mean}


def merged_variables(
    state: TrainState, new: Stacks, merges: Mapping[str, Merge], shares: Shares, skipped: jax.Array
) -> dict[str, jax.Array]:
    """The `new` variables as the state stores them. A step that is skipped, or has no weight, changes none."""
    old, is_own = dict(named_leaves(state.variables)), dict(named_leaves(per_replica_flags(state).variables))
    is_void = skipped | (shares.by_weight.sum() == 0)

    def stored(name: str, stack: jax.Array) -> jax.Array:
        if is_own[name] and merges[name].is_mean:
            return jnp.where(skipped, old[name], stack)
        merged = jnp.broadcast_to(_merged(merges[name], old[name], stack, shares), old[name].shape)
        return jnp.where(is_void, old[name], merged)

    return {name: stored(name, stack) for name, stack in new.items()}


def _merged(merge: Merge, old: jax.Array, stack: jax.Array, shares: Shares) -> jax.Array:
    is_present = shares.by_rows != 0
    if len(stack) == 1:
        return stack[0]
    if merge is Merge.SUM:
        exact = upcast if jnp.issubdtype(old.dtype, jnp.inexact) else jnp.asarray
        increments = exact(stack) - jnp.broadcast_to(exact(old), stack.shape)
        added = _where(is_present, increments, jnp.zeros_like(exact(stack)))
        return (old + jnp.broadcast_to(added.sum(0), old.shape)).astype(old.dtype)
    if merge in (Merge.MAX, Merge.MIN):
        present = _where(is_present, stack, stack[jnp.argmax(is_present)][None])
        return present.max(0) if merge is Merge.MAX else present.min(0)
    return mean_of_replicas(stack, shares.by_weight if merge is Merge.WEIGHTED_MEAN else shares.by_rows)


def _where(by_replica: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(by_replica, range(1, chosen.ndim)), chosen, other)


Metrics = dict[str, Any]
_WEIGHT_KEYWORDS = "batch_weight", "participating"


class Training(NamedTuple):
    """All that a step is compiled for, apart from the shapes of its arguments."""

    execution: Execution
    tx: Chain
    param_specs: list[jax.P]
    opt_state_specs: list[jax.P]
    grad_specs: list[jax.P]
    chain: ChainFacts


class _ForReplicas(NamedTuple):
    """What each replica is given for a step. Every array has a first dim of replicas."""

    microbatches: Microbatch
    keywords: UpdateKeywords
    loss_scale: jax.Array | None
    participating: jax.Array
    drawn: Drawn | None


def step(training: Training, state: TrainState, inputs: Inputs) -> tuple[TrainState, Metrics]:
    """One optimizer step: the gradients, the optax chain, and then the variables and the metrics."""
    execution, layout = training.execution, training.execution.batch_layout
    state = dataclasses.replace(state, opt_state=cleared(state.opt_state))
    scale = _loss_scales(state.opt_state, layout.replicas)
    participating, drawn = _participating(inputs, layout.replicas), _drawn(training, state)
    participating = participating & drawn.flags if drawn else participating
    # Weights that the caller gives count for the variables as they do for the gradients.
    weights = inputs.per_replica.get("batch_weight")
    has_own_weights = weights is not None or "batch_weight" in inputs.tx_args
    (microbatches, context), split_pass = microbatches_of(
        execution, state, inputs, participating, keeps_counts=has_own_weights
    )

    if split_pass and layout.groups == 1:
        _refuse_sums_of_short_arrays(split_pass, inputs)

    first_outcome = None
    if split_pass and split_pass.loss.takes_two_passes:
        first_totals = replica_totals(execution, stored_model(state), microbatches, context)
        microbatches, first_outcome = split_pass.second_pass(microbatches, first_totals, scale)

    def outcome_of(of_microbatches: Outcome) -> Outcome:
        if split_pass is None:
            return of_microbatches
        totals, changes = first_outcome or _combined(split_pass, of_microbatches.totals, participating, weights)
        return Outcome(totals, as_stored(state, changes))

    # A round of averaging includes the variables, so each replica's outcome must be known before the chain runs. If
    # all replicas are parts of one group, there is only one outcome, and it is computed afterwards.
    is_outcome_per_replica = split_pass is None or layout.groups > 1
    update: Callable[..., Any] = functools.partial(
        _update, training, context, inputs.tx_args, outcome_of if is_outcome_per_replica else None
    )
    if not (split_pass and is_outcome_per_replica) and not training.chain.has_constraints:
        specs = replica_specs(state)
        in_specs, out_specs = (specs, PER_REPLICA), (specs.params, specs.opt_state, PER_REPLICA)
        update = in_one_shard_map(update, execution.mesh, execution.manual_axes, in_specs, out_specs)
    for_replicas = _ForReplicas(microbatches, inputs.per_replica, scale, participating, drawn)
    params, opt_state, outcome = update(state, for_replicas)

    if has_overlapped_rounds(opt_state):
        # The metrics cross the same link as the round, which could not start before them if they came first.
        opt_state, outcome = lax.optimization_barrier((opt_state, outcome))
    outcome = outcome if is_outcome_per_replica else outcome_of(outcome)
    totals = _with_rows_in_order(outcome.totals, layout, inputs)
    if is_outcome_per_replica:
        totals = totals.only(participating)
        shares = _shares(layout, totals, participating, weights)
    else:
        shares = Shares(totals.weight, jnp.ones(1))
    metrics = _with_chain_metrics(totals.summed().metrics(), opt_state)
    changes = merged_variables(state, outcome.variables, execution.merges, shares, metrics.get("skipped", False))
    variables = with_changes(state.variables, changes)
    state = dataclasses.replace(state, step=state.step + 1, params=params, opt_state=opt_state, variables=variables)
    return state, with_state_metrics(metrics, unpadded(state), jnp.broadcast_to(participating, execution.replicas))


def _drawn(training: Training, state: TrainState) -> Drawn | None:
    """The replicas whose gradients the next round will use, if the others need not run."""
    execution = training.execution
    if not (training.chain.needs_only_drawn and execution.replicas_stand_alone):
        return None
    if PlacedRows in execution.trace.kinds.values():  # Those rows are wanted of every replica.
        return None
    if execution.merges:  # A round does not overwrite all variables, and none if nobody takes part in it.
        return None
    return next(Drawn(x.drawn(execution.replicas), x.drawn_share) for x in traits_in(state.opt_state) if x.drawn)


def _with_rows_in_order(totals: Totals, layout: BatchLayout, inputs: Inputs) -> Totals:
    """The rows that an uneven batch gives need not be those of its layout, but they have no padding either."""
    return totals.with_rows_joined((lambda rows: rows) if inputs.is_uneven else layout.from_groups)


def _loss_scales(opt_state: optax.OptState, replicas: int) -> jax.Array | None:
    """Each replica's loss scale, if the chain has one."""
    scale = declared_loss_scale(opt_state)
    return None if scale is None else jnp.broadcast_to(jnp.ravel(scale)[:replicas], replicas)


def _participating(inputs: Inputs, replicas: int) -> jax.Array:
    """For each replica, whether it takes part in this step. All do, unless the caller says otherwise."""
    flags = (inputs.tx_args | inputs.per_replica).get("participating")
    return jnp.broadcast_to(jnp.asarray(True if flags is None else flags, bool), replicas)


def _refuse_sums_of_short_arrays(split_pass: SplitPass, inputs: Inputs) -> None:
    """Where a replica sits out, such a sum would be scaled down as if it counted the rows."""
    may_sit_out = "participating" in inputs.tx_args | inputs.per_replica
    if may_sit_out and inputs.is_uneven and (names := split_pass.loss.row_counts):
        raise ValueError(
            f"The metric {names[0].removesuffix('/value')!r} is a Sum that does not add up the longest arrays of the "
            "batch, but `participating` leaves out only rows of those. Return it without jaxdist.Sum."
        )


def _combined(split_pass: SplitPass, totals: Totals, participating: jax.Array, weights: jax.Array | None) -> Outcome:
    """The outcome of a split loss, from the totals of its microbatches. A replica of weight 0 changes no variable."""
    if not split_pass.loss.is_reweighted:
        return split_pass.outcome(totals)
    outcome = split_pass.outcome_of_some(totals, participating)
    if weights is None:
        return outcome
    return outcome._replace(variables=split_pass.outcome_of_some(totals, participating & (weights != 0)).variables)


def _shares(layout: BatchLayout, totals: Totals, participating: jax.Array, weights: jax.Array | None) -> Shares:
    examples = layout.real_rows.reshape(layout.replicas, -1).sum(1)
    shares = (totals.weight, examples) if weights is None else (weights, weights)
    return Shares(*(jnp.where(participating, share, 0) for share in shares))


def _update(
    training: Training,
    context: PyTree,
    shared: UpdateKeywords,
    outcome_of: Callable[[Outcome], Outcome] | None,
    state: TrainState,
    for_replicas: _ForReplicas,
) -> tuple[PyTree, optax.OptState, Outcome]:
    """Computes each replica's gradient, and runs the chain.

    `shared` has the keywords for `tx.update` that all replicas share. Without `outcome_of`, the returned outcome has
    only the totals of the microbatches.
    """
    execution, own = training.execution, for_replicas.keywords
    sets_weight = "batch_weight" not in shared | own
    loss_weights = None
    shares_params = not any(jax.tree.leaves(per_replica_flags(state).params))
    if execution.is_coupled and shares_params and (own.keys() & _WEIGHT_KEYWORDS):
        # A part of each replica's gradient arises on the others. So the caller's weights must start the backward pass,
        # and every replica must then count in the chain.
        loss_weights = own.get("batch_weight")
        own = {name: x for name, x in own.items() if name not in _WEIGHT_KEYWORDS}
        sets_weight = "batch_weight" not in shared
    uses_own_weights = (shared | own).keys().isdisjoint(_WEIGHT_KEYWORDS)
    averages = training.chain.starts_with_mean and uses_own_weights and can_average_early(execution)
    if averages:
        shared = shared | {IS_AVERAGED: True}
    params = with_whole_vectors(state.params, training.param_specs, execution.mesh.shape)
    results = replica_gradients(
        execution,
        stored_model(dataclasses.replace(state, params=params)),
        for_replicas.microbatches,
        context,
        loss_scale=for_replicas.loss_scale,
        participating=for_replicas.participating,
        specs=training.grad_specs,
        sets_weight=sets_weight,
        weights=loss_weights,
        averages=averages,
        drawn=for_replicas.drawn,
    )
    # Divided by the weight that the chain gets, the replicas' losses average as their gradients do.
    loss_weight = results.weight if sets_weight else results.totals.weight
    computed = {REPLICA_LOSS: safe_divide(results.totals.sums["loss"], loss_weight)}
    workers_for_each = execution.replicas // execution.batch_layout.replicas
    if sets_weight and (execution.constant_weight is None or own is not for_replicas.keywords):
        computed["batch_weight"] = results.weight / workers_for_each
    elif sets_weight:  # A constant spares the chain a collective.
        shared = shared | {"batch_weight": (execution.constant_weight or 0) / workers_for_each}
    if for_replicas.drawn:
        computed[IS_SPARED] = ~for_replicas.drawn.flags
    is_reduced = execution.batch_layout.replicas == 1
    if is_reduced:
        shared = shared | row(computed, 0)
    else:
        own = own | computed

    totals, updated = outcome_of(Outcome(results.totals, results.variables)) if outcome_of else (results.totals, {})
    updated = own_variables(state, updated, totals.weight)
    to_average = {} if execution.is_reduced else for_a_round(state, updated, execution.merges)
    new, averaged = apply_chain(
        training.tx,
        execution.mesh,
        state,
        results.grads,
        shared,
        own,
        to_average,
        is_reduced=is_reduced,
        has_constraints=training.chain.has_constraints,
        stored_specs=_specs_for_owners(training, state),
    )
    return new.params, new.opt_state, Outcome(totals, updated | averaged)


def _specs_for_owners(training: Training, state: TrainState) -> StoredSpecs | None:
    """None if the chain's matrices get no owners. Those need all the matrices at once, which would undo offloading."""
    has_matrices = any(jnp.ndim(x) > 1 for x in jax.tree.leaves(state.params))
    is_offloading = any(map(is_offloaded, jax.tree.leaves(state.opt_state)))
    if OWNERS in training.execution.skipped or is_offloading or training.execution.shares_devices or not has_matrices:
        return None
    return StoredSpecs(training.param_specs + training.opt_state_specs, training.grad_specs)


def evaluate(execution: Execution, state: TrainState, inputs: Inputs) -> tuple[Metrics, Totals]:
    state = with_one_model(state)
    pass_inputs, split_pass = microbatches_of(execution, state, inputs)
    totals = replica_totals(execution, stored_model(state), *pass_inputs)
    totals = split_pass.outcome(totals).totals if split_pass else totals
    totals = _with_rows_in_order(totals, execution.batch_layout, inputs).summed()
    return totals.metrics(), totals


def run_as_written(execution: Execution, state: TrainState, inputs: Inputs) -> None:
    """Runs the loss, and its gradient if the execution takes that, one operation at a time."""
    state = unpadded(with_one_model(state))
    groups = execution.batch_layout.grouped(
        jax.tree.map(jnp.asarray, inputs.batch), jax.random.fold_in(state.key, state.step)
    )

    def run(group: Microbatch) -> Any:
        def loss(weights: list[jax.Array]) -> jax.Array:
            params = with_floats(state.params, weights)
            loss_inputs = LossInputs(params, state.frozen, state.variables, group.meta, group.batch, inputs.context)
            return execution.trace.fn(loss_inputs).results["loss"]

        return (jax.grad(loss) if execution.is_differentiated else loss)(floats(state.params))

    with jax.set_mesh(execution.mesh):
        if execution.batch_layout.groups == 1:
            run(row(groups, 0))
        else:
            jax.vmap(run, axis_name=DATA)(groups)


def microbatches_of(
    execution: Execution,
    state: TrainState,
    inputs: Inputs,
    participating: jax.Array | None = None,
    *,
    keeps_counts: bool = False,
) -> tuple[PassInputs, SplitPass | None]:
    """The microbatches with their context, and the `SplitPass` that combines their results if the loss is split."""
    groups = execution.batch_layout.grouped(inputs.batch, jax.random.fold_in(state.key, state.step))
    if execution.split is None:
        return PassInputs(execution.batch_layout.microbatches(groups), inputs.context), None
    split_pass = SplitPass(execution.split, stored_model(unpadded(state)), groups, inputs.context)
    return split_pass.microbatches(participating, keeps_counts=keeps_counts), split_pass


def stored_model(state: TrainState) -> StoredModel:
    flags = per_replica_flags(state)
    return StoredModel((state.params, state.variables, state.frozen), (flags.params, flags.variables, flags.frozen))


def _with_chain_metrics(metrics: Metrics, opt_state: optax.OptState) -> Metrics:
    for traits in traits_in(opt_state):
        for name, x in traits.metrics.items():
            if name in metrics:
                raise ValueError(f"The chain offers the metric {name!r}, but there already is one. Rename one of them.")
            if jnp.ndim(x):  # It has an entry for each replica.
                x = x.any(0) if x.dtype == bool else x.mean(0)
            metrics = metrics | {name: x}
    return metrics


def as_loss(fn: Callable[..., PyTree]) -> LossFn:
    """A loss of zeros that carries what `fn` returns, so that it is analysed and split as any loss is."""
    if isinstance(fn, StagedLoss):
        return dataclasses.replace(fn, last=as_loss(fn.last))
    if isinstance(fn, functools.partial):  # A keyword that it has bound must stay bound.
        return functools.partial(as_loss(fn.func), *fn.args, **fn.keywords)

    @functools.wraps(fn, updated=())  # It declares the same keywords.
    def loss(*args: PyTree, **keywords: Any) -> Loss:
        rows = max(map(len, jax.tree.leaves(args[-1])), default=1)
        return Loss(jnp.zeros(rows), metrics={PREDICTIONS: Predictions(fn(*args, **keywords))})

    return loss


def predict(execution: Execution, moved: dict[str, jax.P], state: TrainState, inputs: Inputs) -> PyTree:
    """The predictions, with a row for each of the batch's. The leaves named in `moved` are first given those specs."""
    state = with_one_model(state)
    leaves = (lax.with_sharding_constraint(x, moved[name]) if name in moved else x for name, x in named_leaves(state))
    state = with_leaves(state, leaves)
    pass_inputs, _ = microbatches_of(execution, state, inputs)
    stacked = replica_predictions(execution, stored_model(state), *pass_inputs)
    if inputs.is_uneven:  # It is a single microbatch.
        return jax.tree.map(lambda x: x[0, 0, 0], stacked)
    rows = execution.batch_layout.in_order(stacked)
    return execution.split.predictions(rows) if execution.split else rows


def specs_without_a_pipeline(execution: Execution, state: TrainState, layers: LayerNames | None) -> dict[str, jax.P]:
    """New specs for the stacked `layers`, if they are sharded by stage but the function is not pipelined.

    A scan over them would gather every layer at once. Sharded along another dim, they are gathered one at a time.
    """
    if execution.runner.runs_stages or layers is None:
        return {}
    specs = {}
    for name, x in named_leaves(state):
        spec, shape = tuple(getattr(getattr(x, "sharding", None), "spec", ())), x.shape
        if spec[:1] == (DATA,):
            spec, shape = spec[1:], shape[1:]
        if name in layers.stacks and STAGE in jax.tree.leaves(spec[:1]):
            specs[name] = without_stage_on_layers(jax.P(*spec), shape, execution.mesh.shape)
    return specs
