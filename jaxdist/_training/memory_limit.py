"""Searches for the memory settings under which a step fits its limit, and builds the error if there are none.

Options are chosen by their estimated memory, and confirmed by compiling. Each measurement corrects the estimates.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxdist._passes.recompute_to_fit import Repeats
from jaxdist._plans.mesh import DATA, FSDP, memory_of_a_device
from jaxdist._report.display import Fit, in_bytes
from jaxdist._training.inputs import TrainerSettings
from jaxdist._training.memory_options import MemoryOption

# The fraction of a device's memory that a step aims for. The rest allows for fragmentation, since the temporaries must
# be one block, and for the next batch and the last metrics.
ROOM = 0.95
_TRIES = 3  # compilations, besides that of the plain step
# For each try, the fraction of the room for temporaries that an estimate may take. The margin is there because an
# option that is just too large costs a compilation. After two misses, only the smallest option is left.
_AIMS = 0.98, 0.9, -math.inf

Memory = Mapping[str, float]


class Limit(NamedTuple):
    """Bytes per device. Above `aim` a step tries to save memory, and above `most` it is refused."""

    aim: float
    most: float

    @classmethod
    def of(cls, settings: TrainerSettings) -> "Limit":
        if settings.memory_limit is not None:
            return cls(settings.memory_limit, settings.memory_limit)
        capacity = memory_of_a_device(settings.plan.mesh.devices.flat)
        return cls(ROOM * capacity, capacity)


def search(options: list[MemoryOption], measure: Callable[[MemoryOption], Memory], plain: Memory, limit: float) -> int:
    """The index of the first option found to fit, or else of the smallest. `plain` is the memory without any option."""
    room = limit - sum(size for part, size in plain.items() if part != "temporaries")
    smallest = min(range(len(options)), key=lambda i: (not _is_by_formula(options[i]), options[i].temporaries))
    measured: dict[int, float] = {}

    while True:
        fitting = min((i for i, size in measured.items() if size <= room), default=len(options))
        too_large = max((i for i in measured if i < fitting), default=-1)
        has_fit = fitting < len(options)
        # Once one fits, a cheaper one is worth a try even if it is only just expected to.
        aim = room if has_fit else abs(room) * _AIMS[min(len(measured), 2)]
        promising = (i for i in range(too_large + 1, fitting) if _expected(options, measured, i) <= min(aim, room))
        index = next(promising, None) if len(measured) < _TRIES else None
        if index is None:
            if has_fit:
                return fitting
            if smallest in measured:
                return min(measured, key=measured.__getitem__)
            index = smallest
        measured[index] = measure(options[index])["temporaries"]


def _is_by_formula(option: MemoryOption) -> bool:
    """Whether the estimate comes from the formula. The one for only regathering weights is from a measurement."""
    return option.memory_settings.recompute.repeats is Repeats.CHEAP


def _expected(options: list[MemoryOption], measured: Mapping[int, float], index: int) -> float:
    """An option's estimate, corrected by the measured options whose estimates are nearest to it."""
    estimate = options[index].temporaries
    known = {options[i].temporaries: x for i, x in measured.items() if _is_by_formula(options[i]) and math.isfinite(x)}
    if not known or not _is_by_formula(options[index]):
        return estimate
    nearest, *others = sorted(known, key=lambda other: abs(other - estimate))
    slopes = [(known[other] - known[nearest]) / (other - nearest) for other in others]
    slope = next((slope for slope in slopes if slope > 0), min(1.0, known[nearest] / nearest))
    return known[nearest] + slope * (estimate - nearest)


def fit_of(option: MemoryOption, limit: float, own_accumulate: int) -> Fit:
    accumulate, (repeats, _) = option.memory_settings
    chosen = 1 if accumulate == own_accumulate else accumulate
    return Fit(limit, option.gathers_again, repeats is Repeats.CHEAP, chosen, option.matmuls, option.operations)


class DoesNotFitError(ValueError):
    """A step, or its state alone, needs more memory than a device has."""


def refusal(settings: TrainerSettings, memory: Memory, limit: float, fit: Fit | None = None) -> DoesNotFitError:
    """The error for a step that does not fit. `memory` has the parts of the smallest step, or of the state alone."""
    largest = sorted(memory, key=memory.__getitem__, reverse=True)[:3]
    parts = ", ".join(f"{name} {in_bytes(memory[name])}" for name in largest if memory[name])
    what = "step" if "temporaries" in memory else "state alone"
    source = "a device has" if settings.memory_limit is None else "memory_limit is"
    tried = f", even if it {fit.describe()}" if fit else ""
    return DoesNotFitError(
        f"The {what} needs {in_bytes(sum(memory.values()))} on each device, but {source} {in_bytes(limit)}{tried}. "
        f"The largest parts are {parts}. {_remedies(settings, memory, limit)}"
    )


def _remedies(settings: TrainerSettings, memory: Memory, limit: float) -> str:
    """Advice on settings under which the step should fit. Only more devices are assumed to shrink the temporaries."""
    sizes, needed = settings.plan.mesh.shape, sum(memory.values())
    devices = sizes[DATA] * sizes[FSDP]
    weights, moments = memory["params"] + memory["frozen"], memory["opt_state"]
    # What a device would hold of each if `fsdp` sharded them over all the devices that share the batch.
    sharded_weights = weights / (sizes[DATA] if settings.plan.zero_stage == 3 else devices)
    sharded_moments = moments / (sizes[DATA] if settings.plan.zero_stage else devices)
    sharding = f"fsdp={devices} with shard='all'" if settings.plan.zero_stage < 3 else f"fsdp={devices}"
    savings = {"offload=True": moments, sharding: weights + moments - sharded_weights - sharded_moments}
    fitting = [setting for setting, saved in savings.items() if needed - saved <= limit]
    if not fitting and needed - moments - weights + sharded_weights <= limit:
        fitting = [f"{sharding} together with offload=True"]
    factor = 2 ** math.ceil(math.log2(max(2, (needed - savings[sharding]) / limit)))
    fitting.append(f"about {factor * settings.plan.mesh.size} devices, with the new ones on fsdp or sequence")

    would_help = {
        "precision='bfloat16'": settings.precision is None,
        "fuse=True": not settings.fuse,
        "recompute=None": settings.plan.recompute is False,
        "a larger accumulate=": not settings.may_accumulate or settings.independent_microbatches,
        "a smaller batch": True,
    }
    hints = " or ".join(hint for hint, helps in would_help.items() if helps)
    smaller = f" For fewer temporaries, try {hints}." if "temporaries" in memory else ""
    return f"It should fit with {', or with '.join(fitting)}.{smaller}"
