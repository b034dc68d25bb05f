"""Decides how a loss runs on a batch, before the step is traced.

The `Planner` chooses how the batch is split, partitions the layers if the plan has stages, and picks the runner. It
also gives the warnings and errors that need a trace of the loss.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdist._analysis.jaxprs import classic_rules, users_line
from jaxdist._analysis.precision import Precision, precision_named
from jaxdist._analysis.token_dims import Tokens, find_tokens
from jaxdist._analysis.trace import LossInputs, Trace
from jaxdist._common.checks import warn
from jaxdist._common.flax_support import is_overwritten
from jaxdist._common.loss import LossFn
from jaxdist._common.signatures import Signature
from jaxdist._common.traits import replicas_may_differ, traits_in
from jaxdist._common.trees import is_inexact, named_leaves, nbytes, shapes_of
from jaxdist._execution.batch_layout import lay_out_batch
from jaxdist._execution.batching import Batching, Requirements, choose_batching
from jaxdist._execution.mapping import Execution
from jaxdist._execution.runner import Runner, SingleStageRunner
from jaxdist._kernels.sequence import GATHER_WARNING
from jaxdist._passes.optional import CONSTRAIN, FLOAT8, FUSE, RECOMPUTE, SPLIT, Skipped, without_failing_passes
from jaxdist._passes.options import PassOptions
from jaxdist._pipeline.choices import pipeline_for, refusal, sends_little, side_by_side, warnings_of
from jaxdist._pipeline.layers.graph import NoPartitionError
from jaxdist._pipeline.partitioned_loss import PartitionedLoss
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.layers import LayerNames, guess_stacks, stacks_at
from jaxdist._plans.mesh import SEQUENCE, STAGE, WEIGHT_AXES, devices_on, memory_of_a_device
from jaxdist._plans.plan import Plan
from jaxdist._training.inputs import Inputs, MemorySettings, TrainerSettings
from jaxdist._training.state import TrainState, replica_shapes


class _PlannedLoss(NamedTuple):
    batching: Batching
    microbatch_trace: Callable[[], Trace]  # It is made only when a program needs it, and then kept.
    partitioned: PartitionedLoss | None  # the loss for a pipeline, if it runs in one
    skipped: Skipped


class Planner:
    """Plans the executions of one trainer. It traces a loss once for each shape, and gives each warning once."""

    def __init__(self, settings: TrainerSettings) -> None:
        self._settings, self._stages = settings, settings.plan.mesh.shape[STAGE]
        # A loss need not be hashable, so it is known by its id, which stays its own while it is held here.
        self._planned_losses: dict[Hashable, tuple[LossFn, _PlannedLoss]] = {}
        self._layers: dict[Signature, LayerNames] = {}
        self._warned_of: set[str] = set()

    def trace(self, state: TrainState, inputs: Inputs) -> Trace:
        """The trace of the training loss."""
        return self._planned(state, inputs, None, self._settings.accumulate).batching.trace

    def layers(self, state: TrainState, inputs: Inputs | None) -> LayerNames | None:
        """Where the layers of the training loss are, if it has any. Without `inputs`, that may be a guess."""
        fn, model = self._settings.loss_fn, replica_shapes(state)
        trees = {"params": model.params, "variables": model.variables, "frozen": model.frozen}
        if isinstance(fn, StagedLoss):
            return LayerNames(fn.depth(**trees), stacks_at(fn.blocks, trees))
        if self._stages == 1:
            return None
        key = Signature.of(trees)
        if inputs is not None:
            partitioned = self._planned(state, inputs, None, self._settings.accumulate).partitioned
            if partitioned:
                self._layers[key] = LayerNames(partitioned.depth, partitioned.stacks)
        return self._layers.get(key) or guess_stacks(trees, self._stages)

    def execution(
        self,
        state: TrainState,
        inputs: Inputs,
        memory_settings: MemorySettings,
        forward: LossFn | None = None,
        skipped: Skipped | None = None,
    ) -> Execution:
        """How to run `forward`, or the training loss if that is None, without the `skipped` passes or any that fail."""
        plan, training = self._settings.plan, forward is None
        planned = self._planned(state, inputs, forward, memory_settings.accumulate, skipped)
        layout, trace, split, reason = planned.batching
        has_blocks = any(fusion.how == "blocks" for fusion in trace.fusions) or bool(trace.head_table_shapes)
        precision = _without_skipped(precision_named(self._settings.precision), planned.skipped)
        passes = PassOptions(precision, planned.skipped, has_blocks, memory_settings.recompute)
        runner, skipped = _runner_for(planned, plan, passes, memory_settings, training=training)
        tokens = tokens_of(trace, plan, training=training)
        execution = Execution(
            plan.mesh, plan.replicas, layout, runner, trace, split, passes, training, tokens, reason, skipped
        )
        self._warn_once(execution)
        return execution

    def _warn_once(self, execution: Execution) -> None:
        warnings = {"gathering": gathering(execution.tokens)}
        if execution.is_differentiated:
            warnings |= {
                "lost updates": _lost_updates_warning(execution.trace.lost_updates),
                "captured": _captured_warning(execution.trace, self._settings),
                **warnings_of(execution, self._settings.plan),
            }
        for topic, message in warnings.items():
            if message and topic not in self._warned_of:
                warn(message)
                self._warned_of.add(topic)

    def _planned(
        self, state: TrainState, inputs: Inputs, forward: LossFn | None, accumulate: int, skipped: Skipped | None = None
    ) -> _PlannedLoss:
        fn = self._settings.loss_fn if forward is None else forward
        model = replica_shapes(state)
        loss_inputs = LossInputs(
            model.params, model.frozen, model.variables, model.key, shapes_of(inputs.batch), inputs.context
        )
        requirements = self._requirements(model, inputs, training=forward is None)
        skipped = skipped or self._settings.skipped
        key = id(fn), Signature.of(loss_inputs), inputs.mask, requirements, accumulate, frozenset(skipped)
        if key not in self._planned_losses:

            def plan_without(skipped: Skipped) -> _PlannedLoss:
                precision = _without_skipped(requirements.precision, skipped)
                allowed = requirements._replace(
                    precision=precision, fuses=FUSE not in skipped, splits=SPLIT not in skipped
                )
                batching, partitioned = self._batching_and_partition(
                    fn, loss_inputs, inputs.is_real, allowed, accumulate
                )
                shapes = Signature.of(loss_inputs).fill(Signature.of(loss_inputs).shapes())
                microbatch_trace = functools.cache(lambda: batching.microbatch_trace(shapes))
                return _PlannedLoss(batching, microbatch_trace, partitioned, skipped)

            with classic_rules():
                self._planned_losses[key] = fn, without_failing_passes(plan_without, skipped)
        return self._planned_losses[key][1]

    def _requirements(self, model: TrainState, inputs: Inputs, *, training: bool) -> Requirements:
        settings = self._settings
        rules = tuple((name, tuple(jax.tree.leaves(axes))) for name, axes in settings.plan.logical_rules or ())
        requirements = Requirements(
            settings.plan.mesh, precision_named(settings.precision), training, settings.independent_microbatches, rules
        )
        if not training or settings.plan.replicas == 1:
            return requirements
        keywords = [name for name in ("participating", "batch_weight") if name in inputs.per_replica]
        return requirements._replace(
            is_local=replicas_may_differ(model.opt_state),
            is_compressed=any(traits.is_lossy for traits in traits_in(model.opt_state)),
            weighted_by=next((f"per_replica[{name!r}]" for name in keywords), None),
        )

    def _batching_and_partition(
        self,
        fn: LossFn,
        loss_inputs: LossInputs,
        is_real: tuple[bool, ...],
        requirements: Requirements,
        accumulate: int,
    ) -> tuple[Batching, PartitionedLoss | None]:
        """Under stages, the training loss must run in a pipeline. Any other function does so if that is worthwhile."""
        settings, training = self._settings, requirements.is_differentiated

        def batching_for(fn: LossFn, *, pipelined: bool) -> Batching:
            layout = lay_out_batch(is_real, settings.plan, accumulate, pipelined=pipelined, training=training)
            return choose_batching(fn, loss_inputs, layout, requirements)

        # Whoever has staged the loss by hand has chosen which functions are pipelined.
        by_hand = fn if isinstance(fn, StagedLoss) else None
        if self._stages > 1 and (by_hand or not isinstance(settings.loss_fn, StagedLoss)):
            batching = batching_for(by_hand.for_stages() if by_hand else fn, pipelined=True)
            batching = side_by_side(batching, settings.plan, rounded_memory(settings))
            try:
                partitioned = self._partitioned(batching.microbatch_trace(loss_inputs), by_hand)
                layout = batching.batch_layout
                is_cheap = fn is settings.loss_fn or by_hand or sends_little(partitioned.partition)
                is_unsplit = layout.replicas < settings.plan.replicas or layout.parts == 1 < len(is_real)
                if training or (is_cheap and not is_unsplit):
                    return batching, partitioned
            except NoPartitionError as error:
                if training and any(x.how == "kernel" for x in batching.trace.fusions):
                    # A fused kernel makes static what may vary from layer to layer, such as a window. Try without it.
                    return self._batching_and_partition(
                        fn, loss_inputs, is_real, requirements._replace(fuses=False), accumulate
                    )
                if training:
                    raise error if by_hand else refusal(error, self._stages) from None
        batching = batching_for(fn, pipelined=False)
        # Where the weights are replicated anyway, a whole gradient may be too, unless the memory limit has chosen this.
        if training and self._stages == 1 and settings.plan.zero_stage < 3 and accumulate == settings.accumulate:
            batching = side_by_side(batching, settings.plan, rounded_memory(settings))
        return batching, None

    def _partitioned(self, trace: Trace, by_hand: StagedLoss | None) -> PartitionedLoss:
        if names := [name for name, _ in named_leaves(trace.inputs.params) if is_overwritten(name)]:
            raise NoPartitionError(f"it keeps float8 statistics in {names[0]}, but a pipeline cannot carry those")
        partitioned, chunks = PartitionedLoss(trace, by_hand), self._settings.plan.chunks
        names = partitioned.partition.layer_names
        if len(names) < self._stages * chunks:
            needed = f"{self._stages * chunks} that chunks={chunks} needs" if chunks > 1 else "stages"
            raise NoPartitionError(
                f"it has {len(names)} like layers, {names[0]} to {names[-1]}, fewer than the {needed}"
            )
        return partitioned


def _without_skipped(precision: Precision | None, skipped: Skipped) -> Precision | None:
    return dataclasses.replace(precision, has_float8=False) if precision and FLOAT8 in skipped else precision


def _runner_for(
    planned: _PlannedLoss, plan: Plan, passes: PassOptions, memory_settings: MemorySettings, *, training: bool
) -> tuple[Runner, Skipped]:
    """The runner for a planned loss, and the passes that it leaves out."""
    batching, trace = planned.batching, planned.batching.trace
    # If the loss is split, its custom derivatives have been checked already.
    closure = trace.rule_with_closure if training and batching.split is None else None
    if planned.partitioned is not None:
        if closure:
            raise ValueError(
                f"The custom derivative at {users_line(closure)} closes over an array, but a pipeline traces the "
                "loss before it differentiates it, as jax.checkpoint does. Pass that array as an argument."
            )
        return pipeline_for(
            planned.partitioned, plan, batching.batch_layout, passes, is_differentiated=training
        ), planned.skipped
    if closure:  # Only the function as it was written can be differentiated, so no pass runs.
        reason = f"the custom derivative at {users_line(closure)} closes over an array of the loss's"
        is_wanted = {FUSE: bool(trace.fusions), RECOMPUTE: bool(passes.precision or memory_settings.recompute.repeats)}
        is_wanted[FLOAT8] = bool(trace.matmuls)
        skipped = {name: reason for name in is_wanted if is_wanted[name]} | dict(planned.skipped)
        return SingleStageRunner(trace, None, trace.merges), skipped
    has_passes = trace.matmuls or not set(planned.skipped).issuperset([FUSE, SPLIT, RECOMPUTE, CONSTRAIN])
    return SingleStageRunner(planned.microbatch_trace(), passes if has_passes else None, trace.merges), planned.skipped


def rounded_memory(settings: TrainerSettings) -> float:
    """The limit, or a device's memory in whole GiB, since all processes must come to the same program."""
    capacity = memory_of_a_device(settings.plan.mesh.devices.flat)
    return settings.memory_limit or (capacity if math.isinf(capacity) else capacity // 2**30 * 2**30)


def _lost_updates_warning(names: list[str]) -> str | None:
    if not names:
        return None
    return (
        f"The loss computes a new value for {' and '.join(map(repr, names[:3]))}, but drops it, so the variable never "
        "changes. jax.jit, jax.checkpoint and nnx.merge(copy=True) update a copy of the model. Return the new values "
        "as jaxdist.Loss(..., variables=...), which under NNX are nnx.state(model, nnx.Not(nnx.Param))."
    )


_LARGE_CONSTANT = 2**22  # bytes


def _captured_warning(trace: Trace, settings: TrainerSettings) -> str | None:
    """The warning of a large array of floats that the loss closes over, where the plan would have sharded it."""
    large = [x for x in trace.captured if is_inexact(x.value) and nbytes(x.value) >= _LARGE_CONSTANT]
    if not large or devices_on(WEIGHT_AXES, settings.plan.mesh.shape) == 1:
        return None
    value, source = max(large, key=lambda x: nbytes(x.value))
    arrays = [
        (name, x) for name, x in named_leaves(_closure_of(settings.loss_fn)) if isinstance(x, np.ndarray | jax.Array)
    ]
    names = (name for name, x in arrays if x.shape == value.shape)
    others = f" So are {len(large) - 1} more." if large[1:] else ""
    return (
        f"The loss closes over {next(names, 'an array')}, {value.dtype}{list(value.shape)} of "
        f"{nbytes(value) / 2**20:.0f} MiB, which is used at {source}. It is copied whole to every device.{others} "
        "To have the plan split it, give it to trainer.init(frozen=...), and declare frozen in the loss."
    )


def _closure_of(fn: LossFn) -> dict[str, Any]:
    found = inspect.getclosurevars(fn) if inspect.isfunction(fn) else None
    return {**found.globals, **found.nonlocals} if found else {}


_MOST_PLACES = 4


def tokens_of(trace: Trace, plan: Plan, *, training: bool) -> Tokens:
    """The tokens that `sequence` shards. The training loss must have some, but other functions may run unsharded."""
    if SEQUENCE not in plan.mesh.shape:
        return Tokens()
    tokens, devices = read_tokens(trace, plan.token_dim), plan.mesh.shape[SEQUENCE]
    if not training:
        return tokens

    leaves = [f"{f'batch/{name}'.rstrip('/')} {x.shape[1:]}" for name, x in named_leaves(trace.inputs.batch)]
    shapes = f"One example has the shapes {', '.join(leaves)}."
    if plan.token_dim is not None and all(x.ndim <= plan.token_dim for x in jax.tree.leaves(trace.inputs.batch)):
        raise ValueError(f"token_dim={plan.token_dim} is a dim of no array in the batch. {shapes} Examples are dim 0.")
    if tokens.rivals:
        options = " or ".join(f"token_dim={dim}" for dim in sorted({dim for _, dim in tokens.rivals}))
        raise ValueError(
            f"sequence={devices} splits tokens, but the loss treats several dims of the batch alike. {shapes} "
            f"Give the plan {options}."
        )
    if not tokens.length:
        raise ValueError(
            f"sequence={devices} splits tokens, but the loss is not seen to have any. {shapes} If a dim counts "
            "tokens, name it in the plan, as in token_dim=1. Otherwise use these devices for data or fsdp."
        )
    if tokens.length < devices:
        raise ValueError(
            f"sequence={devices} needs at least {devices} tokens, but an example has {tokens.length}. "
            f"Use sequence={tokens.length} or less."
        )
    return tokens


def read_tokens(trace: Trace, token_dim: int | None) -> Tokens:
    fields = [field for field, _ in trace.arguments]
    batch = [position for position, field in enumerate(fields) if field == "batch"]
    return find_tokens(trace.jaxpr, fields.count("params") + fields.count("frozen"), batch, SEQUENCE, token_dim)


def gathering(tokens: Tokens) -> str | None:
    """The warning of the places where the sequence does not stay sharded, if there are any."""
    if not tokens.gathers:
        return None
    lines = [f"  {source}: {reason}" for source, reason in tokens.gathers[:_MOST_PLACES]]
    lines += [f"  and {len(rest)} more, which trainer.report lists"] if (rest := tokens.gathers[_MOST_PLACES:]) else []
    advice = "The results are right, but these places take more memory and traffic than their share."
    if any("attention" in reason for _, reason in tokens.gathers):
        advice += " jaxdist.attention keeps the tokens split, also with dropout or a bias that all queries share."
    return "\n".join([f"{GATHER_WARNING} where the loss needs all the tokens at once:", *lines, advice])
