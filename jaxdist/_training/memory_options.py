"""Lists the memory settings that a step could use, cheapest first, each with an estimate of its temporaries.

A step can gather sharded weights again in the backward pass, recompute activations, and accumulate gradients over
microbatches. The *plain* step does only what the user asked for. A *span* is a stretch of the forward pass that ends
with a matmul.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxdist._analysis.jaxprs import variables_in
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.segments import RematChoice, Spans, views_of
from jaxdist._common.trees import floats, nbytes
from jaxdist._execution.mapping import Execution
from jaxdist._passes.options import Recompute, Repeats
from jaxdist._passes.order import apply_passes
from jaxdist._passes.recompute_to_fit import spans_of
from jaxdist._pipeline.run import Pipeline
from jaxdist._plans.mesh import DATA, MODEL, SEQUENCE, shards_of_a_replica
from jaxdist._report.memory import shard_bytes
from jaxdist._training.inputs import MemorySettings, TrainerSettings
from jaxdist._training.state import TrainState

# Beside what is saved, the backward pass holds the values and the cotangents of the span that it is in.
_WORKING_ARRAYS = 4


class MemoryOption(NamedTuple):
    """Memory settings, with what they save and cost.

    Attributes:
        temporaries: An estimate of the step's temporaries on a device, in bytes.
        gathers_again: Whether the backward pass gathers sharded weights again.
        matmuls: The fraction of the forward pass's matmul FLOPs that is recomputed.
        operations: The step's FLOPs, as a multiple of those of the plain step.
    """

    memory_settings: MemorySettings
    temporaries: float
    gathers_again: bool
    matmuls: float = 0.0
    operations: float = 1.0


def options_for(
    settings: TrainerSettings,
    state: TrainState,
    execution_for: Callable[[MemorySettings], Execution],
    plain_temporaries: float,
) -> list[MemoryOption]:
    """The options, cheapest first. Which ones exist follows from the trace alone, so every process finds the same.

    Args:
        state: The shapes of the state, with their shardings.
        plain_temporaries: The measured temporaries of the plain step, in bytes.
    """
    return list(_MemoryOptions(settings, state, execution_for).in_order(plain_temporaries))


class _MemoryOptions:
    def __init__(
        self, settings: TrainerSettings, state: TrainState, execution_for: Callable[[MemorySettings], Execution]
    ) -> None:
        self._settings, self._execution_for = settings, execution_for
        self._execution = execution = execution_for(MemorySettings(settings.accumulate))
        self._pipeline = execution.runner if isinstance(execution.runner, Pipeline) else None
        self._gradient_bytes = sum(map(shard_bytes, floats(state.params)))
        self._spans = _forward_spans(execution)
        self._forward_flops = max(1, sum(span.flops for span in self._spans.spans))
        self._gathers = (
            shards_of_a_replica(execution.mesh.shape) > 1 and settings.plan.zero_stage == 3 and not self._pipeline
        )

    def in_order(self, plain_temporaries: float) -> Iterator[MemoryOption]:
        own = self._settings.accumulate
        free, *costly = self._spans.choices  # The first choice recomputes no matmul.
        if self._gathers and (gathered := self._gathered_bytes()):
            yield MemoryOption(
                MemorySettings(own, Recompute(Repeats.GATHERS)),
                max(0, plain_temporaries - gathered),
                gathers_again=True,
            )
        if self._pipeline:
            # A pipeline recomputes whole layers or nothing, and only if the plan leaves that open.
            layer_inputs = self._layer_inputs(self._pipeline)
            costly = [RematChoice(self._forward_flops, layer_inputs)] if self._settings.plan.recompute is None else []
            if self._pipeline.recompute:
                free = free._replace(saved=layer_inputs)
        yield self._option(own, free)

        counts, takes_two_passes = self._accumulations()
        if takes_two_passes or not counts:  # A second pass costs as much as recomputing every matmul.
            yield from (self._option(own, choice) for choice in costly)
        yield from (self._option(count, free, takes_two_passes) for count in counts)
        for count in counts[-1:]:
            yield from (self._option(count, choice, takes_two_passes) for choice in costly)

    def _option(self, accumulate: int, choice: RematChoice, takes_two_passes: bool = False) -> MemoryOption:
        share = 1.0 if self._pipeline else self._spans.share_of(choice)
        memory_settings = MemorySettings(
            accumulate, Recompute(Repeats.CHEAP, share if choice.taken or choice.flops else 0.0)
        )
        activations = self._share_of_a_device * (choice.saved + _WORKING_ARRAYS * self._largest_result)
        # A sum of gradients is held beside the one that is being made.
        temporaries = activations * self._settings.accumulate / accumulate + self._gradient_bytes * min(accumulate, 2)
        repeated = choice.flops + self._forward_flops * takes_two_passes
        operations = 1 + repeated / max(1, self._execution.trace.flops)
        return MemoryOption(
            memory_settings, temporaries, self._gathers, min(1.0, choice.flops / self._forward_flops), operations
        )

    def _accumulations(self) -> tuple[list[int], bool]:
        """The numbers of microbatches that change no result and need no padding, and whether they take two passes."""
        settings, layout = self._settings, self._execution.batch_layout
        rows = layout.rows // layout.devices
        counts = [count for count in range(2, rows + 1) if rows % count == 0]
        if not (counts and settings.may_accumulate and settings.accumulate == 1) or settings.independent_microbatches:
            return [], False
        try:
            split = self._execution_for(MemorySettings(counts[0])).split
        except ValueError:  # The batch cannot be split for this loss.
            return [], False
        had_two_passes = self._execution.split is not None and self._execution.split.takes_two_passes
        return counts, split is not None and split.takes_two_passes and not had_two_passes

    @functools.cached_property
    def _share_of_a_device(self) -> float:
        """The fraction of the trace's residuals that one device holds. `model` shards about half of them."""
        layout, sizes = self._execution.batch_layout, self._execution.mesh.shape
        rows_of_a_device = math.ceil(layout.rows / layout.devices) * math.ceil(layout.replicas / sizes[DATA])
        share = rows_of_a_device / self._execution.trace.inputs.rows / sizes.get(SEQUENCE, 1)
        if self._pipeline:
            schedule = self._pipeline.schedule
            share *= schedule.saved_inputs / (schedule.stages * schedule.chunks)
        return share * (1 + 1 / sizes[MODEL]) / 2

    @functools.cached_property
    def _largest_result(self) -> int:
        bodies = self._spans, *self._spans.loops.values()
        matmuls = (eqn for body in bodies for eqn in body.jaxpr.eqns if describe(eqn).is_matmul)
        return max((nbytes(eqn.outvars[0].aval) for eqn in matmuls), default=0)

    def _layer_inputs(self, pipeline: Pipeline) -> int:
        """The bytes of all layers' inputs for the traced batch, which a pipeline keeps if it recomputes its layers."""
        of_a_microbatch = sum(map(nbytes, pipeline.loss.activation_shapes))
        return of_a_microbatch * pipeline.depth * self._execution.trace.inputs.rows // self._execution.batch_layout.rows

    def _gathered_bytes(self) -> float:
        """The bytes of the weights that matmuls outside any loop read, in the dtypes in which they read them."""
        jaxpr, is_weight = self._spans.jaxpr, self._execution.trace.are("params", "frozen")
        views = views_of(jaxpr, [var for var, flag in zip(jaxpr.invars, is_weight, strict=True) if flag])
        operands = {var for eqn in jaxpr.eqns if describe(eqn).is_matmul for var in variables_in(eqn.invars)}
        return sum(nbytes(var.aval) for var in operands & views) / self._execution.mesh.shape[MODEL]


def _forward_spans(execution: Execution) -> Spans:
    """The spans of the forward pass, after the passes that come before recomputation."""
    trace = execution.trace
    options = execution.passes._replace(differentiated=[trace.position("loss")], recompute=None)
    return trace.setting.run(lambda: spans_of(apply_passes(trace.jaxpr, options))[1])
