"""Decides which way a loss takes over a batch. A cut must be proved harmless, and what is unknown is not cut."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.sharding import Mesh

from jaxdist._analysis.derivatives import rule_with_closure
from jaxdist._analysis.examples import RowAnalysis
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
from jaxdist._analysis.row_rules import ROWS, SHARED
from jaxdist._analysis.trace import LossInputs, Trace, TraceContext, traced
from jaxdist._common.flax_support import LogicalRules
from jaxdist._common.loss import LossFn, Predictions
from jaxdist._common.trees import PyTree
from jaxdist._execution.batch_layout import BatchLayout, Microbatch
from jaxdist._execution.group_loss import GroupLoss, UnmaskableError
from jaxdist._execution.runner import StoredModel
from jaxdist._execution.split_loss import SplitLoss, SplitPass
from jaxdist._passes.fuse import fuse
from jaxdist._passes.precision import RemainingMatmuls, in_precision
from jaxdist._passes.rewrite import rewrite
from jaxdist._passes.split import Goals, Split, split_trace
from jaxdist._plans.batches import batch_shards
from jaxdist._plans.mesh import DATA


class CannotSplitError(ValueError):
    """The settings need the batch in parts, but the loss would then give other numbers."""


class Requirements(NamedTuple):
    """What a trainer asks of a loss.

    Attributes:
        is_independent: Whether each microbatch is to be a batch of its own.
        fuses, splits: Whether to run those optional passes. A cut that a setting forces is not optional.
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
        trace: That of the loss on one group.
        split: What runs on each microbatch, if a group has several.
        reason: In words, which way this is and why.
    """

    batch_layout: BatchLayout
    trace: Trace
    split: SplitLoss | None
    reason: str

    def with_layout(self, batch_layout: BatchLayout) -> "Batching":
        """The same groups, cut into other microbatches."""
        return self._replace(
            batch_layout=batch_layout, split=self.split and dataclasses.replace(self.split, batch_layout=batch_layout)
        )

    def microbatch_trace(self, given: LossInputs) -> Trace:
        """The trace of what runs on each microbatch."""
        if (split := self.split) is None:
            return self.trace

        def microbatches(given: LossInputs) -> Any:
            arrays = given.params, given.variables, given.frozen
            model = StoredModel(arrays, jax.tree.map(lambda _: False, arrays))
            around = SplitPass(split, model, self.batch_layout.grouped(given.batch, given.meta), given.context)
            stack, context = around.microbatches()
            return stack, context._replace(given=None)  # The user's may hold constants, which no trace can return.

        shapes: Any = self.trace.setting._replace(replicas=None).run(lambda: traced(microbatches, given))[1]
        stack, context = shapes
        inputs = _with_one(given, stack, stack_dims=3)._replace(context=context._replace(given=given.context))
        return Trace(split, inputs, self.trace.setting)


def choose_batching(fn: LossFn, given: LossInputs, batch_layout: BatchLayout, requirements: Requirements) -> Batching:
    """The way for `fn`. `given` has the whole batch and the key, and `batch_layout` is the one that the settings ask for."""
    loss = GroupLoss(fn, is_trusted=requirements.is_independent, logical_rules=requirements.logical_rules)
    if requirements.is_independent or (batch_layout.examples == 1 and _forcing(batch_layout, requirements)):
        batch_layout = dataclasses.replace(batch_layout, groups=batch_layout.parts)
    elif requirements.is_local:
        batch_layout = dataclasses.replace(batch_layout, groups=batch_layout.replicas)
    try:
        return _with_any_axis(loss, given, batch_layout, requirements)
    except ValueError as error:
        if isinstance(error, CannotSplitError) or not (batch_layout.is_compact and batch_layout.is_padded):
            raise
        without_padding = error
    # A `shard_map` refuses rows that its axes do not divide, so a loss that has one gets the padding too.
    try:
        padded = _with_any_axis(loss, given, dataclasses.replace(batch_layout, keeps_padding=True), requirements)
    except CannotSplitError:
        raise
    except ValueError:
        padded = None
    if padded is None or not padded.trace.shard_maps:
        raise without_padding
    return padded


def _with_any_axis(
    loss: GroupLoss, given: LossInputs, batch_layout: BatchLayout, requirements: Requirements
) -> Batching:
    """A loss that names `data` is written for one replica. Where they would get padding, there is only one."""
    try:
        return _way(loss, given, batch_layout, requirements)
    except NameError:
        pass  # If the cause was another, it comes again.
    if batch_layout.groups == 1 and batch_layout.replicas > 1 and not batch_layout.is_padded:
        return _way(loss, given, dataclasses.replace(batch_layout, groups=batch_layout.replicas), requirements)
    return _way(dataclasses.replace(loss, binds_axis=True), given, batch_layout, requirements)


def _way(loss: GroupLoss, given: LossInputs, batch_layout: BatchLayout, requirements: Requirements) -> Batching:
    is_one_piece = batch_layout.parts == batch_layout.groups and not (
        batch_layout.is_compact and batch_layout.is_padded
    )
    trace = _trace(loss, given, batch_layout, requirements, is_one_piece)
    trace.places_arrays(
        differentiated=requirements.is_differentiated
    )  # This finds an axis that only a derivative names.
    if batch_layout.groups > 1:
        _require_no_order(trace, _reason_for_groups(batch_layout, requirements))
    if is_one_piece:
        return Batching(batch_layout, trace, None, _reason_for_groups(batch_layout, requirements))

    def whole_batch(reason: str) -> Batching:
        whole = batch_layout.whole(batch_shards(requirements.mesh))
        own_trace = trace if batch_layout.groups == 1 else _trace(loss, given, whole, requirements, True)
        return Batching(whole, own_trace, None, f"the whole batch at once, as {reason}")

    forcing = _forcing(batch_layout, requirements)
    if batch_layout.examples == 1 == batch_layout.groups:
        return whole_batch("it is one example")
    if not forcing and not requirements.splits:
        return whole_batch("the pass that splits it is skipped")
    if ref := _first_ref(trace):
        if forcing:
            raise _refusal(f"it uses a jax.Ref from outside at {users_line(ref)}", forcing, batch_layout, requirements)
        return whole_batch(f"it uses a jax.Ref from outside at {users_line(ref)}")

    split = _split(trace, requirements, must=bool(forcing))
    meeting = _meeting(split)
    is_reweighted = bool(requirements.weighted_by) and batch_layout.groups == 1
    if forcing and not split.adds_up:
        if rule := trace.setting.run(lambda: rule_with_closure(split.after.jaxpr)):
            closure = (
                f"the custom derivative at {users_line(rule)} closes over an array, and must take it as an argument"
            )
            raise _refusal(closure, forcing, batch_layout, requirements)
        if not split.is_late or (requirements.weighted_by and not requirements.is_local):
            raise _refusal(meeting, forcing, batch_layout, requirements)
    # With replicas that sit out, the rest of the loss runs once for the counts and once for the means.
    if is_reweighted and (effect := next(filter(_must_happen_once, equations(split.after.jaxpr)), None)):
        raise _refusal(f"it has an effect at {users_line(effect)}", forcing, batch_layout, requirements)
    saves_memory = not requirements.is_differentiated and batch_layout.per_replica > 1
    is_fast = (split.adds_up or not requirements.is_differentiated) and not split.has_rows_at_border
    if not forcing and not (split.is_late and (is_fast or saves_memory)):
        return whole_batch(meeting)

    batch_layout = dataclasses.replace(batch_layout, spare=-batch_layout.rows % split.multiple)
    has_count = split.count is not None and split.adds_up and batch_layout.groups == 1 < batch_layout.replicas
    by_count = (
        has_count
        and requirements.is_differentiated
        and (trace.constant_weight is None or bool(requirements.weighted_by))
    )
    how = "one pass, as the loss is a sum over them" if split.adds_up else f"two passes, as {meeting}"
    reason = f"{batch_layout.parts // batch_layout.groups} parts of the examples in {how}"
    reason += "" if batch_layout.groups == 1 else f", within {_reason_for_groups(batch_layout, requirements)}"
    return Batching(
        batch_layout,
        trace,
        SplitLoss(trace, split, batch_layout, requirements.is_differentiated, by_count, is_reweighted),
        reason,
    )


def _trace(
    loss: GroupLoss, given: LossInputs, batch_layout: BatchLayout, requirements: Requirements, is_one_piece: bool
) -> Trace:
    replicas = batch_layout.replicas if batch_layout.groups > 1 and batch_layout.replicas > 1 else None
    setting = TraceContext(
        requirements.mesh.abstract_mesh, DATA, replicas, lambda: in_precision(requirements.precision)
    )
    groups = jax.eval_shape(batch_layout.grouped, given.batch, given.meta)
    if is_one_piece and not batch_layout.real_rows.any(1).all():
        groups = groups._replace(
            meta=groups.meta._replace(has_examples=jax.ShapeDtypeStruct((batch_layout.groups,), bool))
        )
    inputs = _with_one(given, groups, stack_dims=1)
    try:
        trace = Trace(loss, inputs, setting)
    except UnmaskableError as error:
        raise _padding_refusal(error, batch_layout) from None
    if batch_layout.groups > 1 and trace.draws_without_its_key:
        trace = Trace(dataclasses.replace(loss, has_own_draws=True), inputs, setting)
    if not requirements.fuses:
        return trace
    shares = batch_layout.parts // batch_layout.groups * batch_layout.devices
    return trace.fused(*setting.run(lambda: fuse(trace.jaxpr, shares)))


def _with_one(given: LossInputs, stack: PyTree, *, stack_dims: int) -> LossInputs:
    """`given` with the shapes of one entry of a stack of groups or microbatches."""
    one: Microbatch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[stack_dims:], x.dtype), stack)
    return given._replace(batch=one.batch, meta=one.meta)


def _split(trace: Trace, requirements: Requirements, *, must: bool) -> Split:
    platform = requirements.mesh.devices.flat[0].platform
    rules = [RemainingMatmuls(requirements.precision, platform, ambient=None)] if requirements.precision else []
    has_rows = [field == "batch" or (field, name) == ("meta", "is_real") for field, name in trace.arguments]
    predictions = [position for position, kind in enumerate(trace.kinds.values()) if kind is Predictions]
    trained = {position for position, is_trained in enumerate(trace.are("params")) if is_trained}
    goals, rows = Goals(trace.position("loss"), trace.position("weight"), predictions, trained), trace.inputs.rows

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
        # The parts get the precision as any loss does, but what lies around them is no part of that program.
        before, after = (piece._replace(jaxpr=rewrite(piece.jaxpr, rules)) for piece in (found.before, found.after))
        return dataclasses.replace(found, before=before, after=after)

    # Noise with a row for each example may never meet the batch, as in a GAN. It may also be as long by chance.
    draws = (eqn.outvars[0] for eqn in trace.equations if eqn.primitive.name == "random_bits")
    if any(shape_of(var)[:1] == (rows,) for var in draws):
        found = trace.setting.run(lambda: split(draws_rows=True))
        if found.adds_up and not found.has_rows_at_border:
            return found
    return trace.setting.run(lambda: split(draws_rows=False))


def _must_happen_once(eqn: core.JaxprEqn) -> bool:
    """Whether it has an effect of its own. Only a print that keeps no order may repeat, where a cut is forced."""
    is_plain_print = eqn.primitive.name == "debug_print" and not is_ordered(eqn)
    return has_effects(eqn) and not is_plain_print and not any(True for _ in core.jaxprs_in_params(eqn.params))


def _meeting(split: Split) -> str:
    """In words, what keeps the parts from simply adding up."""
    if cause := split.cause or next(filter(has_effects, split.after.jaxpr.eqns), None):
        return f"{'it has an effect' if has_effects(cause) else 'its examples meet'} at {users_line(cause)}"
    return "a metric needs all the examples"


def _first_ref(trace: Trace) -> core.JaxprEqn | None:
    """The first use of a `jax.Ref` that the loss has closed over."""
    refs = {var for var in trace.jaxpr.jaxpr.constvars if not is_array_var(var)}
    return (
        next((eqn for eqn in trace.jaxpr.eqns if not refs.isdisjoint(variables_in(eqn.invars))), None) if refs else None
    )


def _require_no_order(trace: Trace, groups: str) -> None:
    if eqn := _first_ref(trace) or next(filter(is_ordered, trace.equations), None):
        raise CannotSplitError(
            f"The loss has an ordered effect, or uses a jax.Ref from outside, at {users_line(eqn)}. But the step takes "
            f"{groups}, and these have no order. Return the value in the loss's metrics or variables instead."
        )


def _forcing(batch_layout: BatchLayout, requirements: Requirements) -> list[str]:
    """The settings that rule out taking a group in one piece. Evaluation can always do so."""
    if not requirements.is_differentiated:
        return []
    settings = [f"accumulate={batch_layout.accumulate}"] * (batch_layout.accumulate > 1)
    settings += [f"stage={requirements.mesh.shape['stage']}"] * (batch_layout.pipelined > 1)
    if batch_layout.groups == 1 < batch_layout.replicas:
        settings += ["the chain's compression"] * requirements.is_compressed
        settings += [requirements.weighted_by] if requirements.weighted_by else []
    return settings


def _reason_for_groups(batch_layout: BatchLayout, requirements: Requirements) -> str:
    if batch_layout.groups == 1:
        return "the whole batch at once, as nothing cuts it"
    if requirements.is_independent or batch_layout.groups > batch_layout.replicas:
        return f"each of {batch_layout.groups} microbatches on its own, as they are independent"
    cause = "the replicas have models of their own" if requirements.is_local else f"the loss names the axis {DATA!r}"
    return f"each of {batch_layout.groups} replicas on its own, as {cause}"


def _refusal(
    meeting: str, forcing: Sequence[str], batch_layout: BatchLayout, requirements: Requirements
) -> CannotSplitError:
    settings = " and ".join(forcing)
    remedies = [f"Do without {settings}, and the loss gets the whole batch"]
    remedies += ["to save memory, use fsdp or jax.checkpoint"] * (batch_layout.per_replica > 1)
    remedies += [f"or name the replicas' axis, as in BatchNorm(axis_name={DATA!r})"] * (batch_layout.per_replica == 1)
    return CannotSplitError(
        f"The batch must be cut for {settings}, but the loss cannot be: {meeting}, or cannot be followed there, and "
        f"the parts would not add up to the numbers of one device. {'; '.join(remedies)}. To make each microbatch a "
        "batch of its own, as in ghost batch norm, pass independent_microbatches=True to distribute."
    )


def _padding_refusal(error: UnmaskableError, batch_layout: BatchLayout) -> CannotSplitError:
    is_fed = not all(batch_layout.is_real)
    size = f"A batch of {batch_layout.examples} examples does not {'fill' if is_fed else 'divide by'} {batch_layout.describe()}"
    other_fix = "drop short batches" if is_fed else f"use a batch of {batch_layout.parts * batch_layout.rows}"
    return CannotSplitError(
        f"{size}, and {error}. Return the loss, its weight and every mean per example or per token, as in "
        f"jaxdist.Loss(losses, weight=mask), or {other_fix}."
    )
