"""What a user must hear before a step runs: above all, where its numbers would not be those of one device."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from jaxdist._common.checks import warn
from jaxdist._common.traits import holds_rounds
from jaxdist._common.trees import named_leaves
from jaxdist._execution.mapping import Execution
from jaxdist._execution.microbatches import BatchCut
from jaxdist._pipeline.run import Pipeline
from jaxdist._plans.mesh import FSDP, MODEL, STAGE, devices_on
from jaxdist._plans.plan import Plan
from jaxdist._tracing.plan_dependence import Fault, Finding, Merge
from jaxdist._training.state import TrainState, per_replica_flags
from jaxdist._training.tokens import gathering
from jaxdist._training.variables import NOT_MEANS

# Users silence these warnings by their first words, so those must not change.
DEPENDS_ON_PLAN = "The result depends on the plan"

_EXPLANATIONS = {
    Fault.MIXES: (
        "combines examples at {source}, as BatchNorm or a contrastive loss does. If the first dim of a leaf of the "
        "batch does not count examples, make the batch batch-major, and pass tables as context=."
    ),
    Fault.EXTREME: "is the largest or smallest value among the examples, but comes out as a mean of the parts' own. "
    "Give a metric as jaxdist.Max(value).",
    Fault.SUM: (
        "is a sum over the examples, but the parts are averaged. Return a mean, or a value for each example, or give a "
        "metric as jaxdist.Sum(value)."
    ),
    Fault.NO_SUM: "is added up over the parts, but is not seen to be a sum over the examples. Give a mean as it is.",
    Fault.NO_MAX: "is maximised over the parts, but is not seen to be a maximum over the examples.",
    Fault.SHRINKS: "is divided by the number of examples once too often. Return a mean, or a value for each example.",
    Fault.UNDECLARED_COUNT: (
        "is a mean over a count, such as that of the tokens, which is not seen to be the loss's weight. "
        "Return jaxdist.Loss(mean, weight=count), and divide the loss and every metric by that very count."
    ),
    Fault.UNWEIGHTED: (
        "is a plain mean over the rows, but the parts are averaged by the loss's weight. "
        "Take it over the same tokens, or with the same weights, as the loss."
    ),
    Fault.ROWS_MIX: "depends on the other rows of its part, or on their number.",
    Fault.NO_MERGE: (
        "is a variable whose update is not seen to be a mean, a sum, a maximum or a minimum over the examples, so it "
        "comes out as the mean of the replicas' own, or as one replica's if it is no float."
    ),
    Fault.PER_MICROBATCH: "is a running mean that is updated after each microbatch, not once in a step.",
    Fault.AVERAGED: "is a count or an extreme, but each replica keeps its own, and a round averages them.",
}


class Cautions:
    """Refuses what cannot be run, and gives each of a trainer's warnings once."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def check(self, execution: Execution, findings: list[Finding], plan: Plan, state: TrainState) -> None:
        cut, analysis = execution.cut, execution.analysis
        if not cut.is_masked:
            refuse_unmasked_padding(execution, None)
        if execution.is_differentiated:
            findings = [*findings, *_variable_findings(execution, state)]
            self._once("lost updates", _lost_updates(analysis.lost_updates))
            self._once("idle stages", _idle_stages(cut, plan))
            self._once("moving layers", _moving_layers(execution, plan))
        else:  # Evaluation keeps no variables.
            findings = [finding for finding in findings if finding.name not in analysis.changed_variables]

        new = [finding for finding in findings if finding not in self._given]
        if new and cut.parts > 1:
            warn(_plan_dependence(new, cut))
            self._given.update(new)
        self._once("repeated rows", _repeated_rows(execution, findings))
        self._once("gathering", gathering(execution.tokens))
        self._once("copies", _copies(cut))
        self._once("random sums", _random_sums(execution))

    def _once(self, topic: str, message: str | None) -> None:
        if message and topic not in self._given:
            warn(message)
            self._given.add(topic)


def refuse_unmasked_padding(execution: Execution, is_real: np.ndarray | None) -> None:
    """A scalar can be left out whole, but not in part. `is_real` is a feed's mask, if the batch has one."""
    cut, scalars = execution.cut, execution.analysis.scalars
    by_microbatch = cut.real_rows(is_real).reshape(cut.parts, cut.rows)
    is_in_part = (by_microbatch.any(1) != by_microbatch.all(1)).any()
    if scalars and (is_in_part if cut.is_masked else cut.is_padded):
        other_fix = "drop short batches" if cut.is_masked else f"use a batch of {cut.parts * cut.rows}"
        raise ValueError(
            f"{_why_padded(cut)}, and padding cannot be masked out of the scalar {_listed(scalars)}. Return the loss, "
            f"its weight and every mean per example or per token, as in jaxdist.Loss(losses, weight=mask), "
            f"or {other_fix}."
        )


def _variable_findings(execution: Execution, state: TrainState) -> Iterator[Finding]:
    is_own = dict(named_leaves(per_replica_flags(state).variables))
    for name, merge in execution.merges.items():
        if merge in (Merge.MEAN, Merge.WEIGHTED_MEAN) and execution.cut.accumulate > 1:
            yield Finding(name, Fault.PER_MICROBATCH)
        if merge in NOT_MEANS and is_own[name] and holds_rounds(state.opt_state):
            yield Finding(name, Fault.AVERAGED)


def _plan_dependence(findings: list[Finding], cut: BatchCut) -> str:
    lines = [f"{DEPENDS_ON_PLAN}: {cut.describe(with_fsdp=False)} cuts the batch into {cut.parts} parts."]
    for fault in dict.fromkeys(finding.fault for finding in findings):
        first, *others = (finding for finding in findings if finding.fault is fault)
        likewise = f" So it is with {_listed(finding.name for finding in others)}." if others else ""
        lines.append(f"{first.name!r} {_EXPLANATIONS[fault].format(source=first.source)}{likewise}")

    remedies = [f'use fsdp={cut.replicas * cut.fsdp}, shard="none" in place of data'] * (cut.replicas > 1)
    remedies += ["do without accumulate"] * (cut.accumulate > 1) + ["do without stages"] * (cut.pipelined > 1)
    lines.append(f"To give the loss the whole batch, as plain jit does, {' and '.join(remedies)}.")
    if cut.per_replica == 1 and any(finding.fault is Fault.MIXES for finding in findings):
        lines.append("Or name the replicas' axis, as in BatchNorm(axis_name='data').")
    return "\n".join(lines)


def _repeated_rows(execution: Execution, findings: list[Finding]) -> str | None:
    """Padding and copies are kept out of the loss's mean, but not out of what the loss does with them itself."""
    cut, analysis = execution.cut, execution.analysis
    affected = []
    if execution.is_differentiated:
        affected += [name for name, merge in execution.merges.items() if merge is Merge.SUM]
    if cut.is_padded and execution.is_differentiated:
        means = Merge.MEAN, Merge.WEIGHTED_MEAN
        affected += [name for name, merge in execution.merges.items() if merge in means]
    mixes = any(finding.fault is Fault.MIXES for finding in findings)
    if mixes or (cut.is_padded and analysis.uses_collectives):
        affected.append("a loss that mixes examples")
    if not affected or not (cut.is_padded or cut.copies > 1):
        return None
    if not cut.is_padded:
        return (
            f"{DEPENDS_ON_PLAN}: each row is repeated for a shard_map, and counts {cut.copies} times in {affected[0]}."
        )
    return (
        f"{_why_padded(cut)}, so some rows repeat an example as padding, and count twice in {affected[0]}. "
        "Drop the last batch."
    )


def _why_padded(cut: BatchCut) -> str:
    if cut.is_masked:
        return f"A batch of the feed is short of the {cut.examples} rows that {cut.describe() or 'it'} takes"
    return f"A batch of {cut.examples} examples does not divide by {cut.describe()}"


def _random_sums(execution: Execution) -> str | None:
    if not execution.cut.is_padded or not execution.analysis.sums or not execution.analysis.random_sums:
        return None
    return (
        f"{_why_padded(execution.cut)}, so it is padded. The sum {_listed(execution.analysis.random_sums)} depends on "
        "random numbers, so the padding's part in it can only be estimated. Take it in evaluation, or drop the batch."
    )


def _copies(cut: BatchCut) -> str | None:
    if cut.copies == 1:
        return None
    return (
        f"A shard_map in the loss cannot split the {cut.rows} rows of a microbatch, so each is repeated {cut.copies} "
        f"times, and the step takes as many times the work. The loss sees one replica's rows: leave 'data' out of the "
        f"specs, as in P('fsdp'), or use a batch of {cut.parts * cut.rows * cut.copies}."
    )


def _lost_updates(names: list[str]) -> str | None:
    if not names:
        return None
    return (
        f"The loss computes a new value for {_listed(names)}, but drops it, so the variable never changes. jax.jit, "
        "jax.checkpoint and nnx.merge(copy=True) update a copy of the model. Return the new values as "
        "jaxdist.Loss(..., variables=...), which under NNX are nnx.state(model, nnx.Not(nnx.Param))."
    )


def _idle_stages(cut: BatchCut, plan: Plan) -> str | None:
    """The default number of microbatches divides the batch, and an unlucky batch has no good divisor."""
    stages, rows = plan.mesh.shape[STAGE], cut.rows * cut.pipelined
    if plan.microbatches is not None or cut.pipelined >= min(stages, rows // cut.fsdp):
        return None
    multiple = stages * cut.fsdp * cut.lanes * cut.replicas * cut.accumulate
    return (
        f"A batch of {cut.examples} examples divides into only {cut.pipelined} microbatches for each pipeline, so its "
        f"{stages} stages mostly wait for each other. Use a multiple of {multiple} examples, or give the plan "
        f"microbatches={stages}, which pads the batch if the loss is per example."
    )


def _moving_layers(execution: Execution, plan: Plan) -> str | None:
    if not isinstance(execution.runner, Pipeline):
        return None
    is_gathered_first = execution.cut.lanes > 1 and not execution.manual_axes
    axes = (STAGE, MODEL) if is_gathered_first or plan.zero_stage < 3 else (STAGE, FSDP, MODEL)
    return execution.runner.deal.warning(execution.analysis.inputs, devices_on(axes, plan.mesh.shape))


def _listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    return " and ".join(quoted) if len(quoted) <= 3 else f"{', '.join(quoted[:3])} and {len(quoted) - 3} more"
