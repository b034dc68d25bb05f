"""Fits a step into its memory limit: chooses means by estimate, and confirms them by compiling."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxdist._passes.recompute_to_fit import Repeats
from jaxdist._plans.mesh import DATA, FSDP, memory_of_a_device
from jaxdist._report.display import Fit, in_bytes
from jaxdist._training.inputs import TrainerSettings
from jaxdist._training.memory_options import MemoryOption

# Of a device's memory, the share that a step aims for. The temporaries must be one block, which fragments may prevent,
# and the next batch and the last metrics lie beside the step.
ROOM = 0.95
_TRIES = 3  # besides the step without any means
# The share of the room for temporaries that a guess may take, since one that is just too large costs a compilation.
# After two misses, only the smallest option is left.
_AIMS = 0.98, 0.9, -math.inf

Memory = Mapping[str, float]


class Limit(NamedTuple):
    """Bytes per device: means are taken above `aim`, and a step is refused above `most`."""

    aim: float
    most: float

    @classmethod
    def of(cls, settings: TrainerSettings) -> "Limit":
        if settings.memory_limit is not None:
            return cls(settings.memory_limit, settings.memory_limit)
        capacity = memory_of_a_device(settings.plan.mesh.devices.flat)
        return cls(ROOM * capacity, capacity)


def search(options: list[MemoryOption], measure: Callable[[MemoryOption], Memory], plain: Memory, limit: float) -> int:
    """The index of the first option that is found to fit, or else of the smallest. `plain` is without any."""
    room = limit - sum(size for part, size in plain.items() if part != "temporaries")
    smallest = min(range(len(options)), key=lambda i: (not _is_by_formula(options[i]), options[i].temporaries))
    measured: dict[int, float] = {}

    while True:
        fitting = min((i for i, size in measured.items() if size <= room), default=len(options))
        too_large = max((i for i in measured if i < fitting), default=-1)
        # Once one fits, a cheaper one is worth a try even if it is only just expected to.
        aim = room if fitting < len(options) else abs(room) * _AIMS[min(len(measured), 2)]
        hopeful = (i for i in range(too_large + 1, fitting) if _expected(options, measured, i) <= min(aim, room))
        index = next(hopeful, None) if len(measured) < _TRIES else None
        if index is None and (fitting < len(options) or smallest in measured):
            return fitting if fitting < len(options) else min(measured, key=measured.__getitem__)
        index = smallest if index is None else index
        measured[index] = measure(options[index])["temporaries"]


def _is_by_formula(option: MemoryOption) -> bool:
    """The guess for gathering again is made from a measurement instead, and says nothing of the others."""
    return option.memory_settings.recompute.repeats is Repeats.CHEAP


def _expected(options: list[MemoryOption], measured: Mapping[int, float], index: int) -> float:
    """An option's guess, corrected by the measured options whose guesses are nearest to it."""
    guess = options[index].temporaries
    known = {options[i].temporaries: x for i, x in measured.items() if _is_by_formula(options[i]) and math.isfinite(x)}
    if not known or not _is_by_formula(options[index]):
        return guess
    nearest, *others = sorted(known, key=lambda other: abs(other - guess))
    slopes = [(known[other] - known[nearest]) / (other - nearest) for other in others]
    slope = next((slope for slope in slopes if slope > 0), min(1.0, known[nearest] / nearest))
    return known[nearest] + slope * (guess - nearest)


def fit_of(option: MemoryOption, limit: float, own_accumulate: int) -> Fit:
    accumulate, (repeats, _) = option.memory_settings
    chosen = 1 if accumulate == own_accumulate else accumulate
    return Fit(limit, option.gathers_again, repeats is Repeats.CHEAP, chosen, option.matmuls, option.operations)


class DoesNotFitError(ValueError):
    """A step, or its state alone, needs more memory than a device has."""


def refusal(settings: TrainerSettings, memory: Memory, limit: float, fit: Fit | None = None) -> DoesNotFitError:
    """`memory` has the parts of the smallest step, or only those of the state."""
    largest = sorted(memory, key=memory.__getitem__, reverse=True)[:3]
    parts = ", ".join(f"{name} {in_bytes(memory[name])}" for name in largest if memory[name])
    what, source = "step" if "temporaries" in memory else "state alone", "memory_limit is"
    if settings.memory_limit is None:
        source = "a device has"
    tried = f", even if it {fit.describe()}" if fit else ""
    return DoesNotFitError(
        f"The {what} needs {in_bytes(sum(memory.values()))} on each device, but {source} {in_bytes(limit)}{tried}. "
        f"The largest parts are {parts}. {_remedies(settings, memory, limit)}"
    )


def _remedies(settings: TrainerSettings, memory: Memory, limit: float) -> str:
    """The settings under which it would fit by arithmetic. Only more devices are taken to shrink the temporaries."""
    sizes, needed = settings.plan.mesh.shape, sum(memory.values())
    devices = sizes[DATA] * sizes[FSDP]
    weights, moments = memory["params"] + memory["frozen"], memory["opt_state"]
    # What would be left of the two on a device if `fsdp` split them over all the devices that split the batch.
    split_weights = weights / (sizes[DATA] if settings.plan.zero_stage == 3 else devices)
    split_moments = moments / (sizes[DATA] if settings.plan.zero_stage else devices)
    sharding = f"fsdp={devices}" + " with shard='all'" * (settings.plan.zero_stage < 3)
    savings = {"offload=True": moments, sharding: weights + moments - split_weights - split_moments}
    fitting = [setting for setting, saved in savings.items() if needed - saved <= limit]
    if not fitting and needed - moments - weights + split_weights <= limit:
        fitting = [f"{sharding} together with offload=True"]
    factor = 2 ** math.ceil(math.log2(max(2, (needed - savings[sharding]) / limit)))
    fitting.append(f"about {factor * settings.plan.mesh.size} devices, with the new ones on fsdp or sequence")

    hints = ["precision='bfloat16'"] * (settings.precision is None) + ["fuse=True"] * (not settings.fuse)
    hints += ["recompute=None"] * (settings.plan.recompute is False)
    hints += ["a larger accumulate="] * (not settings.may_accumulate or settings.independent_microbatches)
    smaller = f" For fewer temporaries, try {' or '.join([*hints, 'a smaller batch'])}." * ("temporaries" in memory)
    return f"It should fit with {', or with '.join(fitting)}.{smaller}"
