"""The means by which a step can save memory, from the cheapest on, each with a guess of what it then holds."""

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
from jaxdist._plans.mesh import MODEL, SEQUENCE, shards_of_a_replica
from jaxdist._report.memory import shard_bytes
from jaxdist._training.inputs import MemorySettings, TrainerSettings
from jaxdist._training.state import TrainState

# Beside what is saved, the backward pass holds the values and the cotangents of the span that it is in.
_WORKING_ARRAYS = 4


class MemoryOption(NamedTuple):
    """Means with their cost.

    Attributes:
        temporaries: A guess of their bytes on a device.
        products: The share of the forward products that is repeated.
        operations: As a multiple of those without any means.
    """

    memory_settings: MemorySettings
    temporaries: float
    gathers_again: bool
    matmuls: float = 0.0
    operations: float = 1.0


def options_for(
    settings: TrainerSettings, state: TrainState, execution_for: Callable[[MemorySettings], Execution], measured: float
) -> list[MemoryOption]:
    """Which there are follows from the trace alone, so every process finds the same.

    Args:
        state: Its shapes, with their shardings.
        measured: The temporaries without any means.
    """
    return list(_MemoryOptions(settings, state, execution_for).in_order(measured))


class _MemoryOptions:
    def __init__(
        self, settings: TrainerSettings, state: TrainState, execution_for: Callable[[MemorySettings], Execution]
    ) -> None:
        self._settings, self._execution_for = settings, execution_for
        self._execution = execution = execution_for(MemorySettings(settings.accumulate))
        self._pipeline = execution.runner if isinstance(execution.runner, Pipeline) else None
        self._gradient = sum(map(shard_bytes, floats(state.params)))
        self._spans = _forward_spans(execution)
        self._forward_flops = max(1, sum(span.flops for span in self._spans.spans))
        self._gathers = (
            shards_of_a_replica(execution.mesh.shape) > 1 and settings.plan.zero_stage == 3 and not self._pipeline
        )

    def in_order(self, measured: float) -> Iterator[MemoryOption]:
        own, (free, *costly) = self._settings.accumulate, self._spans.choices
        if self._gathers and (gathered := self._gathered_bytes()):
            yield MemoryOption(
                MemorySettings(own, Recompute(Repeats.GATHERS)), max(0, measured - gathered), gathers_again=True
            )
        if self._pipeline:
            is_free = self._settings.plan.recompute is None
            costly = [RematChoice(self._forward_flops, self._layer_inputs(self._pipeline))] * is_free
            free = free._replace(saved=self._layer_inputs(self._pipeline)) if self._pipeline.recompute else free
        yield self._option(own, free)

        counts, takes_two_passes = self._accumulations()
        if takes_two_passes or not counts:  # A second pass costs as much as repeating every product.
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
        temporaries = activations * self._settings.accumulate / accumulate + self._gradient * min(accumulate, 2)
        repeated = choice.flops + self._forward_flops * takes_two_passes
        operations = 1 + repeated / max(1, self._execution.trace.flops)
        return MemoryOption(
            memory_settings, temporaries, self._gathers, min(1.0, choice.flops / self._forward_flops), operations
        )

    def _accumulations(self) -> tuple[list[int], bool]:
        """The numbers of microbatches that change no result and need no padding, and whether they take two passes."""
        settings, batch_layout = self._settings, self._execution.batch_layout
        rows = batch_layout.rows // batch_layout.devices
        counts = [count for count in range(2, rows + 1) if rows % count == 0]
        if not (counts and settings.may_accumulate and settings.accumulate == 1) or settings.independent_microbatches:
            return [], False
        try:
            split = self._execution_for(MemorySettings(counts[0])).split
        except ValueError:  # The loss cannot be cut.
            return [], False
        had_two_passes = self._execution.split is not None and self._execution.split.takes_two_passes
        return counts, split is not None and split.takes_two_passes and not had_two_passes

    @functools.cached_property
    def _share_of_a_device(self) -> float:
        """Of what the trace saves for its whole group. `model` splits about half of that."""
        batch_layout, sizes = self._execution.batch_layout, self._execution.mesh.shape
        share = (
            math.ceil(batch_layout.rows / batch_layout.devices)
            / self._execution.trace.inputs.rows
            / sizes.get(SEQUENCE, 1)
        )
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
        """What a pipeline keeps of a whole group if it repeats its layers."""
        of_a_microbatch = sum(map(nbytes, pipeline.loss.activation_shapes))
        return of_a_microbatch * pipeline.depth * self._execution.trace.inputs.rows // self._execution.batch_layout.rows

    def _gathered_bytes(self) -> float:
        """Of the weights that products outside any loop take, in the types in which they do."""
        jaxpr, is_weight = self._spans.jaxpr, self._execution.trace.are("params", "frozen")
        views = views_of(jaxpr, [var for var, flag in zip(jaxpr.invars, is_weight, strict=True) if flag])
        operands = {var for eqn in jaxpr.eqns if describe(eqn).is_matmul for var in variables_in(eqn.invars)}
        return sum(nbytes(var.aval) for var in operands & views) / self._execution.mesh.shape[MODEL]


def _forward_spans(execution: Execution) -> Spans:
    """Those of the trace, as the passes before leave it."""
    trace = execution.trace

    options = execution.passes._replace(differentiated=[trace.position("loss")], recompute=None)
    return trace.setting.run(lambda: spans_of(apply_passes(trace.jaxpr, options))[1])
