"""Decides whether a loss runs on the whole batch at once, or is split into microbatches.

The batch is split only where the analysis of the trace proves that the results stay those of one device. Otherwise the
loss gets the whole batch and the compiler shards it, or, if a setting such as `accumulate` needs the split, the step is
refused. A *group* is a set of rows that the loss treats as one batch, and a *part* is one microbatch of one replica.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.sharding import Mesh

from jaxdist._analysis.derivatives import rule_with_closure
from jaxdist._analysis.jaxprs import (
    equations,
    has_effects,
    is_array_var,
    is_ordered,
    shape_of,
    users_line,
    variables_in,
)
from jaxdist._analysis.precision import Precision
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_rules import ROWS, SHARED
from jaxdist._analysis.trace import LossInputs, Trace, TraceContext, traced
from jaxdist._common.flax_support import LogicalRules
from jaxdist._common.loss import LossFn, PlacedRows, Predictions
from jaxdist._common.trees import PyTree
from jaxdist._common.uneven import UnevenContext, as_given, describe_lengths, lengths_of
from jaxdist._execution.batch_layout import BatchLayout, Microbatch
from jaxdist._execution.group_loss import GroupLoss, UnmaskableError
from jaxdist._execution.runner import StoredModel
from jaxdist._execution.split_loss import SplitLoss, SplitPass
from jaxdist._passes.float8 import mark_float8
from jaxdist._passes.fuse import fuse
from jaxdist._passes.precision import RemainingMatmuls, in_precision
from jaxdist._passes.rewrite import rewrite
from jaxdist._passes.split import Goals, Split, split_trace
from jaxdist._passes.unflatten import unflatten
from jaxdist._plans.batches import batch_shards
from jaxdist._plans.mesh import DATA, SEQUENCE


class CannotSplitError(ValueError):
    """The settings need the batch in parts, but the loss would then give other numbers."""


class Requirements(NamedTuple):
    """What the trainer's settings require of the way in which a loss is run.

    Attributes:
        is_independent: Whether each microbatch is to be a batch of its own.
        fuses, splits: Whether to run those optional passes. A split that a setting forces happens anyway.
        is_local: Whether the replicas have models of their own, and so each has a batch of its own.
        is_compressed: Whether the chain compresses each replica's gradient.
        weighted_by: The keyword by which the caller weighs or drops replicas, if any.
    """

    mesh: Mesh
    precision: Precision | None
    is_differentiated: bool
    is_independent: bool
    logical_rules: LogicalRules
    fuses: bool = True
    splits: bool = True
    is_local: bool = False
    is_compressed: bool = False
    weighted_by: str | None = None


class Batching(NamedTuple):
    """How one loss runs on batches of one shape.

    Attributes:
        trace: The trace of the loss on one group.
        split: The loss for each part, if a group is split into several.
        reason: A phrase for the report that says how the batch is run and why.
    """

    batch_layout: BatchLayout
    trace: Trace
    split: SplitLoss | None
    reason: str

    def with_layout(self, layout: BatchLayout) -> "Batching":
        """The same groups, split into other microbatches."""
        split = self.split and dataclasses.replace(self.split, batch_layout=layout)
        return self._replace(batch_layout=layout, split=split)

    def microbatch_trace(self, loss_inputs: LossInputs) -> Trace:
        """The trace of what runs on each microbatch."""
        if (split := self.split) is None:
            return self.trace

        def microbatches(loss_inputs: LossInputs) -> Any:
            arrays = loss_inputs.params, loss_inputs.variables, loss_inputs.frozen
            model = StoredModel(arrays, jax.tree.map(lambda _: False, arrays))
            split_pass = SplitPass(
                split, model, self.batch_layout.grouped(loss_inputs.batch, loss_inputs.meta), loss_inputs.context
            )
            stack, context = split_pass.microbatches()
            return stack, context._replace(given=None)  # The user's context may hold constants that are not arrays.

        shapes: Any = self.trace.setting._replace(replicas=None).run(lambda: traced(microbatches, loss_inputs))[1]
        stack, context = shapes
        inputs = _with_one_entry(loss_inputs, stack, stack_dims=3)._replace(
            context=context._replace(given=loss_inputs.context)
        )
        return Trace(split, inputs, self.trace.setting)


def choose_batching(fn: LossFn, loss_inputs: LossInputs, layout: BatchLayout, requirements: Requirements) -> Batching:
    """Decides how `fn` runs.

    Args:
        loss_inputs: The shapes of its arguments, with the whole batch, and the key as `meta`.
        layout: The layout that the settings ask for.
    """
    loss = GroupLoss(fn, is_trusted=requirements.is_independent, logical_rules=requirements.logical_rules)
    layout = dataclasses.replace(layout, pads_each_replica=requirements.is_local or bool(requirements.weighted_by))
    if requirements.is_independent or (layout.examples == 1 and _settings_that_force_a_split(layout, requirements)):
        layout = dataclasses.replace(layout, groups=layout.parts)
    elif requirements.is_local:
        layout = dataclasses.replace(layout, groups=layout.replicas)
    if layout.groups > 1 and isinstance(loss_inputs.context, UnevenContext):
        if not requirements.is_differentiated:
            layout = dataclasses.replace(layout, groups=1)
        elif loss_inputs.context.has_leaves:
            raise _uneven_refusal(loss_inputs, layout, requirements)
    try:
        return _batching_with_data_axis(loss, loss_inputs, layout, requirements)
    except ValueError as error:
        if isinstance(error, CannotSplitError) or not (layout.is_compact and layout.is_padded):
            raise
        without_padding = error
    # A `shard_map` refuses rows that its axes do not divide, so a loss that has one gets the padding too.
    try:
        padded = _batching_with_data_axis(
            loss, loss_inputs, dataclasses.replace(layout, keeps_padding=True), requirements
        )
    except CannotSplitError:
        raise
    except ValueError:
        padded = None
    if padded is None or not padded.trace.shard_maps:
        raise without_padding
    return padded


def _batching_with_data_axis(
    loss: GroupLoss, loss_inputs: LossInputs, layout: BatchLayout, requirements: Requirements
) -> Batching:
    """As `_batching_for`, but tries again with `data` bound if the loss names that axis.

    Such a loss is written for one replica, so each replica becomes a group. If that would need padding, or the
    batch is uneven, the whole batch runs as a single replica.
    """
    try:
        return _batching_for(loss, loss_inputs, layout, requirements)
    except NameError:
        pass  # JAX raises this for an unbound axis. Any other NameError is raised again below.
    divides = not layout.is_padded and not isinstance(loss_inputs.context, UnevenContext)
    if layout.groups == 1 and layout.replicas > 1 and divides:
        return _batching_for(loss, loss_inputs, dataclasses.replace(layout, groups=layout.replicas), requirements)
    return _batching_for(dataclasses.replace(loss, binds_axis=True), loss_inputs, layout, requirements)


def _batching_for(
    loss: GroupLoss, loss_inputs: LossInputs, layout: BatchLayout, requirements: Requirements
) -> Batching:
    """Traces the loss on a group, and splits it into parts if that is forced, or is both exact and worthwhile."""
    needs_padding_added = layout.is_compact and layout.is_padded
    is_one_piece = layout.parts == layout.groups and not needs_padding_added
    trace = _trace(loss, loss_inputs, layout, requirements, is_one_piece)
    # This raises a NameError for an axis that only a custom derivative names.
    trace.places_arrays(differentiated=requirements.is_differentiated)
    if layout.groups > 1:
        _require_no_order(trace, _reason_for_groups(layout, requirements))
    is_uneven = isinstance(loss_inputs.context, UnevenContext)
    if is_one_piece and not (is_uneven and layout.groups == 1):
        return Batching(layout, trace, None, _reason_for_groups(layout, requirements))

    def whole_batch(reason: str) -> Batching:
        whole = layout.whole(batch_shards(requirements.mesh))
        own_trace = trace if layout.groups == 1 else _trace(loss, loss_inputs, whole, requirements, True)
        return Batching(whole, own_trace, None, f"the whole batch at once, as {reason}")

    forcing = _settings_that_force_a_split(layout, requirements)
    if is_uneven and not forcing:
        return whole_batch(_how_leaves_are_sharded(loss_inputs, batch_shards(requirements.mesh)))
    if layout.examples == 1 == layout.groups:
        return whole_batch("it is one example")
    if (
        not forcing
        and layout.groups == 1
        and layout.replicas > requirements.mesh.shape[DATA]
        and layout.per_replica == 1
    ):
        return whole_batch("the replicas share their devices and their model")
    if not forcing and not requirements.splits:
        return whole_batch("the pass that splits it is skipped")
    if ref := _first_ref(trace):
        obstacle = f"it uses a jax.Ref from outside at {users_line(ref)}"
        if forcing:
            raise _refusal(obstacle, forcing, layout)
        return whole_batch(obstacle)

    split = _split(trace, requirements, must=bool(forcing))
    obstacle = _obstacle(split)
    is_reweighted = bool(requirements.weighted_by) and layout.groups == 1
    if forcing and not split.adds_up:
        if rule := trace.setting.run(lambda: rule_with_closure(split.after.jaxpr)):
            closure = (
                f"the custom derivative at {users_line(rule)} closes over an array, and must take it as an argument"
            )
            raise _refusal(closure, forcing, layout)
        if not split.is_late or (requirements.weighted_by and not requirements.is_local):
            raise _refusal(obstacle, forcing, layout)
    # If replicas can be dropped, the end of the loss runs twice: for the counts, and for the means.
    if is_reweighted and (effect := next(filter(_must_happen_once, equations(split.after.jaxpr)), None)):
        raise _refusal(f"it has an effect at {users_line(effect)}", forcing, layout)
    saves_memory = not requirements.is_differentiated and layout.per_replica > 1
    is_fast = (split.adds_up or not requirements.is_differentiated) and not split.has_rows_at_border
    if not forcing and not (split.is_late and (is_fast or saves_memory)):
        return whole_batch(obstacle)

    layout = dataclasses.replace(layout, spare=-layout.rows % split.multiple)
    has_count = split.count is not None and split.adds_up and layout.groups == 1 < layout.replicas
    weight_may_vary = trace.constant_weight is None or bool(requirements.weighted_by)
    by_count = has_count and requirements.is_differentiated and weight_may_vary
    how = "one pass, as the loss is a sum over them" if split.adds_up else f"two passes, as {obstacle}"
    reason = f"{layout.parts // layout.groups} parts of the examples in {how}"
    if layout.groups > 1:
        reason += f", within {_reason_for_groups(layout, requirements)}"
    if is_uneven and (others := lengths_of(loss_inputs.context.others)):
        reason += f", and each part gets all of {', '.join(others)}"
    split_loss = SplitLoss(
        trace, split, requirements.mesh, layout, requirements.is_differentiated, by_count, is_reweighted
    )
    return Batching(layout, trace, split_loss, reason)


def _trace(
    loss: GroupLoss, loss_inputs: LossInputs, layout: BatchLayout, requirements: Requirements, is_one_piece: bool
) -> Trace:
    """The trace of the loss on one group, with fused kernels if the requirements allow them."""
    replicas = layout.replicas if layout.groups > 1 and layout.replicas > 1 else None
    setting = TraceContext(
        requirements.mesh.abstract_mesh, DATA, replicas, lambda: in_precision(requirements.precision)
    )
    groups = jax.eval_shape(layout.grouped, loss_inputs.batch, loss_inputs.meta)
    if is_one_piece and not layout.real_rows.any(1).all():
        groups = groups._replace(meta=groups.meta._replace(has_examples=jax.ShapeDtypeStruct((layout.groups,), bool)))
    inputs = _with_one_entry(loss_inputs, groups, stack_dims=1)
    loss = dataclasses.replace(loss, groups_per_replica=max(1, layout.groups // layout.replicas))
    try:
        trace = Trace(loss, inputs, setting)
    except UnmaskableError as error:
        raise _padding_refusal(error, layout) from None
    if layout.groups > 1 and trace.draws_without_its_key:
        trace = Trace(dataclasses.replace(loss, has_own_draws=True), inputs, setting)
    weights = trace.weight_count
    if requirements.fuses:
        shares = layout.parts // layout.groups * layout.devices
        shards_tokens = requirements.mesh.shape.get(SEQUENCE, 1) > 1
        fused, fusions = setting.run(lambda: fuse(unflatten(trace.jaxpr, weights, shards_tokens=shards_tokens), shares))
        trace = trace.rewritten(fused, fusions=fusions)
    if requirements.precision and requirements.precision.has_float8:
        marked, matmuls = mark_float8(trace.jaxpr, weights, requirements.precision)
        trace = trace.rewritten(marked, matmuls=matmuls)
    return trace


def _with_one_entry(loss_inputs: LossInputs, stack: PyTree, *, stack_dims: int) -> LossInputs:
    """`loss_inputs` with the shapes of one entry of a stack of groups or microbatches."""
    one: Microbatch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[stack_dims:], x.dtype), stack)
    return loss_inputs._replace(batch=one.batch, meta=one.meta)


def _split(trace: Trace, requirements: Requirements, *, must: bool) -> Split:
    """Divides the trace into what each part computes, and what runs once before and after the parts."""
    platform = requirements.mesh.devices.flat[0].platform
    rules = [RemainingMatmuls(requirements.precision, platform, ambient=None)] if requirements.precision else []
    has_rows = [field == "batch" or (field, name) == ("meta", "is_real") for field, name in trace.arguments]
    predictions, per_example = (
        [position for position, kind in enumerate(trace.kinds.values()) if kind is wanted]
        for wanted in (Predictions, PlacedRows)
    )
    trained = {position for position, is_trained in enumerate(trace.are("params")) if is_trained}
    goals = Goals(trace.position("loss"), trace.position("weight"), predictions, per_example, trained)
    rows = trace.inputs.rows

    def split(*, draws_rows: bool) -> Split:
        examples = RowAnalysis(
            rows,
            is_differentiated=requirements.is_differentiated,
            draws_rows=draws_rows,
            trusts_unvmap=must,
            may_repeat=lambda eqn: must and not _must_happen_once(eqn),
        )
        arguments = [ROWS if flag else SHARED for flag in has_rows]
        found = split_trace(trace.jaxpr, arguments, trace.are("params", "frozen"), goals, examples, must=must)
        # The parts get the precision later, as any loss does. What runs before and after them needs it now.
        before, after = (piece._replace(jaxpr=rewrite(piece.jaxpr, rules)) for piece in (found.before, found.after))
        return dataclasses.replace(found, before=before, after=after)

    # Random noise with a row for each example may never meet the batch, as in a GAN. But its length may also match by
    # chance, so it is split only if the loss then adds up.
    draws = (eqn.outvars[0] for eqn in trace.equations if eqn.primitive.name == "random_bits")
    if any(shape_of(var)[:1] == (rows,) for var in draws):
        found = trace.setting.run(lambda: split(draws_rows=True))
        if found.adds_up and not found.has_rows_at_border:
            return found
    return trace.setting.run(lambda: split(draws_rows=False))


def _must_happen_once(eqn: core.JaxprEqn) -> bool:
    """Whether the equation itself has an effect that parts must not repeat. An unordered print may be repeated."""
    is_plain_print = eqn.primitive.name == "debug_print" and not is_ordered(eqn)
    return has_effects(eqn) and not is_plain_print and not any(True for _ in core.jaxprs_in_params(eqn.params))


def _obstacle(split: Split) -> str:
    """A clause for messages that says why the results of the parts do not simply add up."""
    if cause := split.cause or next(filter(has_effects, split.after.jaxpr.eqns), None):
        return f"{'it has an effect' if has_effects(cause) else 'its examples meet'} at {users_line(cause)}"
    return "a metric needs all the examples"


def _first_ref(trace: Trace) -> core.JaxprEqn | None:
    """The first use of a `jax.Ref` that the loss has closed over."""
    refs = {var for var in trace.jaxpr.jaxpr.constvars if not is_array_var(var)}
    if not refs:
        return None
    return next((eqn for eqn in trace.jaxpr.eqns if not refs.isdisjoint(variables_in(eqn.invars))), None)


def _require_no_order(trace: Trace, groups: str) -> None:
    if eqn := _first_ref(trace) or next(filter(is_ordered, trace.equations), None):
        raise CannotSplitError(
            f"The loss has an ordered effect, or uses a jax.Ref from outside, at {users_line(eqn)}. But the step takes "
            f"{groups}, and these have no order. Return the value in the loss's metrics or variables instead."
        )


def _settings_that_force_a_split(layout: BatchLayout, requirements: Requirements) -> list[str]:
    """The names of the settings that rule out running a group at once. In evaluation there are none."""
    if not requirements.is_differentiated:
        return []
    settings = []
    if layout.accumulate > 1:
        settings.append(f"accumulate={layout.accumulate}")
    if layout.pipelined > 1:
        settings.append(f"stage={requirements.mesh.shape['stage']}")
    if layout.groups == 1 and layout.replicas > 1:
        if requirements.is_compressed:
            settings.append("the chain's compression")
        if requirements.weighted_by:
            settings.append(requirements.weighted_by)
    return settings


def _reason_for_groups(layout: BatchLayout, requirements: Requirements) -> str:
    if layout.groups == 1:
        return "the whole batch at once, as nothing cuts it"
    if requirements.is_independent or layout.groups > layout.replicas:
        return f"each of {layout.groups} microbatches on its own, as they are independent"
    cause = "the replicas have models of their own" if requirements.is_local else f"the loss names the axis {DATA!r}"
    return f"each of {layout.groups} replicas on its own, as {cause}"


def _how_leaves_are_sharded(loss_inputs: LossInputs, devices: int) -> str:
    """A clause for the report on an uneven batch."""
    lengths = lengths_of(as_given(loss_inputs.batch, loss_inputs.context)[0])
    if not lengths:
        return "it has no arrays"
    names: dict[str, list[str]] = {f"split over {devices} devices": [], "whole on each device": []}
    for name, length in lengths.items():
        names[list(names)[devices == 1 or length % devices > 0]].append(f"{name} ({length})")
    return "its leaves differ in length; " + "; ".join(f"{how}: {', '.join(x)}" for how, x in names.items() if x)


def _uneven_refusal(loss_inputs: LossInputs, layout: BatchLayout, requirements: Requirements) -> CannotSplitError:
    batch, _ = as_given(loss_inputs.batch, loss_inputs.context)
    return CannotSplitError(
        f"The step takes {_reason_for_groups(layout, requirements)}. But the leaves of the batch differ in length, so "
        f"it cannot tell which rows go together: {describe_lengths(batch)}. Stack {layout.groups} such batches on a "
        "new first dim, and map the loss over that dim with jax.vmap."
    )


def _refusal(obstacle: str, forcing: Sequence[str], layout: BatchLayout) -> CannotSplitError:
    settings = " and ".join(forcing)
    remedies = [f"Do without {settings}, and the loss gets the whole batch"]
    if layout.per_replica > 1:
        remedies.append("to save memory, use fsdp or jax.checkpoint")
    else:
        remedies.append(f"or name the replicas' axis, as in BatchNorm(axis_name={DATA!r})")
    return CannotSplitError(
        f"The batch must be cut for {settings}, but the loss cannot be: {obstacle}, or cannot be followed there, and "
        f"the parts would not add up to the numbers of one device. {'; '.join(remedies)}. To make each microbatch a "
        "batch of its own, as in ghost batch norm, pass independent_microbatches=True to distribute."
    )


def _padding_refusal(error: UnmaskableError, layout: BatchLayout) -> CannotSplitError:
    is_fed = not all(layout.is_real)
    size = f"A batch of {layout.examples} examples does not {'fill' if is_fed else 'divide by'} {layout.describe()}"
    other_fix = "drop short batches" if is_fed else f"use a batch of {layout.parts * layout.rows}"
    return CannotSplitError(
        f"{size}, and {error}. Return the loss, its weight and every mean per example or per token, as in "
        f"jaxdist.Loss(losses, weight=mask), or {other_fix}."
    )
