"""A jitted program, a training step, and the choice of the step that fits the memory limit.

*Memory settings* say how much a step accumulates and recomputes. The *plain* step has only those that the user gave.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.stages import Compiled

from jaxdist._common.checks import warn
from jaxdist._common.trees import PyTree, nbytes
from jaxdist._execution.mapping import Execution
from jaxdist._passes.effects import Effects
from jaxdist._plans.batches import to_devices
from jaxdist._report.figures import Fit
from jaxdist._report.formatting import in_bytes
from jaxdist._report.memory import read_memory, read_out_of_memory, state_memory
from jaxdist._runtime.exchange import exchange
from jaxdist._training.inputs import CheckedCall, MemorySettings, TrainerSettings
from jaxdist._training.layout import StateLayout
from jaxdist._training.memory_limit import (
    DoesNotFitError,
    Limit,
    Memory,
    crowding_warning,
    fit_of,
    refusal,
    require_pinned_memory,
    search,
)
from jaxdist._training.memory_options import MemoryOption, options_for
from jaxdist._training.state import TrainState


class Program(NamedTuple):
    """A jitted step, evaluation or prediction. Calling it sends the inputs to the devices and runs it."""

    run: Any  # a jitted function of the state and of the call's arrays
    run_nested: Any  # the same without the library's compiler options, which JAX refuses under another `jit`
    input_shardings: list[NamedSharding]
    execution: Execution
    effects: Effects

    def __call__(self, state: TrainState, call: CheckedCall) -> Any:
        pairs = zip(call.arrays, self.input_shardings, strict=True)
        arrays = [x if getattr(x, "sharding", None) == to else to_devices(x, to) for x, to in pairs]
        is_nested = isinstance(state.step, jax.core.Tracer) or any(isinstance(x, jax.core.Tracer) for x in arrays)
        return self.effects.call(self.run_nested if is_nested else self.run, state, arrays)


@dataclasses.dataclass(frozen=True)
class Step:
    """A training step with given memory settings, or a prediction, which has no `layout` of its own.

    `state` and `inputs` are the shapes and the shardings of its arguments.
    """

    program: Program
    layout: StateLayout | None
    memory_settings: MemorySettings
    state: TrainState
    inputs: list[jax.ShapeDtypeStruct]

    @property
    def execution(self) -> Execution:
        return self.program.execution

    def lower(self) -> jax.stages.Lowered:
        """Lowers the step. A later call has the same shardings, so JAX reuses this program and its executable."""
        return self.program.run.lower(self.state, self.inputs)

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self.lower().compile()

    @functools.cached_property
    def memory(self) -> Mapping[str, int]:
        constants = sum(nbytes(x.value) for x in self.execution.trace.captured)
        return read_memory(self.compiled, self.state, self.inputs, constants)


class Fitted:
    """The step for arguments of one shape, with the cheapest memory settings under which it fits.

    Args:
        step_with: Builds the step for given memory settings.
        pinned: Memory settings to use whatever the limit is.
        arguments: The step's state and batch. Whatever else the devices hold lowers the default limit.
        tells_progress: Whether to print a line for each option that is compiled.
    """

    def __init__(
        self,
        settings: TrainerSettings,
        step_with: Callable[[MemorySettings], Step],
        pinned: MemorySettings | None,
        arguments: PyTree,
        *,
        tells_progress: bool,
    ) -> None:
        self._settings, self._limit = settings, Limit.of(settings, arguments)
        self._step_with = functools.cache(step_with)
        self._plain = self.step = self._step_with(pinned or MemorySettings(settings.accumulate))
        self._tells_progress = tells_progress and jax.process_index() == 0
        self._index: int | None = None  # of the chosen option, or None for the plain step
        self._is_limited = pinned is None and math.isfinite(self._limit.aim)
        self._is_settled = pinned is not None
        self._measure = functools.cache(self._memory_with)
        self._try = functools.cache(self._measure_and_tell)
        if self._is_limited:
            self._choose()

    @property
    def fit(self) -> Fit | None:
        """What the step does to fit, for the report, or None if it is the plain step."""
        if self._index is None:
            return None
        return fit_of(self._options[self._index], self._limit.aim, self._settings.accumulate)

    def settled(self, arguments: PyTree = None) -> Step:
        """The step to run on `arguments`. All processes take the most saving option that any needs, or all raise."""
        if self._is_settled:
            return self.step
        require_pinned_memory(self._settings, self.step.state)
        # The choice may have been made for a report, when the devices held other arrays than now.
        if self._is_limited and arguments is not None and (limit := Limit.of(self._settings, arguments)) != self._limit:
            self._limit = limit
            self._choose()
        needed = self._needed(self.step.memory_settings) if self._is_limited else 0
        # If the compiler refuses without giving a size, as for a kernel's on-chip memory, its own error is shown.
        is_too_large = self._limit.most < needed < math.inf
        own = 0 if self._index is None else self._index + 1
        with jax.core.eval_context():  # The user may have called the step under a `jit` of their own.
            answers = exchange(self._settings.plan.mesh, [own, is_too_large])
        if is_too_large:
            raise refusal(self._settings, self._measure(self.step.memory_settings), self._limit.most, self.fit)
        if lacking := [process for process, (_, flag) in answers.items() if flag]:
            raise DoesNotFitError(f"The step does not fit on the devices of process {lacking[0]}, which says why.")
        if (strongest := max(index for index, _ in answers.values())) > own:
            self._take(strongest - 1)
        elif self._limit.free < needed < math.inf:
            warn(crowding_warning(needed, self._limit))
        self._is_settled = True
        return self.step

    def _choose(self) -> None:
        """Takes the plain step if it is under the aim, and otherwise the cheapest option that is found to be."""
        self._index, self.step, limit = None, self._plain, self._limit
        if (plain := self._needed(self._plain.memory_settings)) <= limit.aim:
            return
        index = search(self._options, self._try, self._measure(self._plain.memory_settings), limit.aim)
        needed = self._needed(self._options[index].memory_settings)
        # An option that misses the aim is worth its cost only if the plain step would not fit.
        if needed <= limit.aim or plain > limit.most or (plain > limit.free and needed < plain):
            self._take(index)

    def _measure_and_tell(self, option: MemoryOption) -> Memory:
        memory = self._measure(option.memory_settings)
        if self._tells_progress:
            needs = f"needs {in_bytes(needed)}" if math.isfinite(needed := sum(memory.values())) else "is too large"
            limit, how = self._limit.aim, fit_of(option, self._limit.aim, self._settings.accumulate).describe()
            print(f"jaxdist: fitting the step into {in_bytes(limit)}: it {needs} if it {how}.", file=sys.stderr)
        return memory

    def _needed(self, memory_settings: MemorySettings) -> float:
        """The bytes that a device needs for the step with these settings."""
        return sum(self._measure(memory_settings).values())

    def _take(self, index: int) -> None:
        self._index, self.step = index, self._step_with(self._options[index].memory_settings)

    @functools.cached_property
    def _options(self) -> list[MemoryOption]:
        measured = self._measure(self._plain.memory_settings)["temporaries"] if self._is_limited else math.inf
        return options_for(
            self._settings,
            self._plain.state,
            lambda memory_settings: self._step_with(memory_settings).execution,
            measured,
        )

    def _memory_with(self, memory_settings: MemorySettings) -> Memory:
        step = self._step_with(memory_settings)
        try:
            return step.memory
        except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what does not fit.
            if (overflow := read_out_of_memory(error)) is None:
                raise
            held = state_memory(step.state)
            return held | {"temporaries": overflow.needed - sum(held.values())}
