"""Searches for the memory settings under which a step fits its limit, and builds the error if there are none.

Options are chosen by their estimated memory, and confirmed by compiling. Each measurement corrects the estimates.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxdist._common.trees import PyTree, is_offloaded
from jaxdist._passes.recompute_to_fit import Repeats
from jaxdist._plans import gpus
from jaxdist._plans.mesh import DATA, FSDP, memory_of_a_device
from jaxdist._report.figures import Fit
from jaxdist._report.formatting import in_bytes
from jaxdist._report.memory import offloaded_bytes
from jaxdist._training.inputs import TrainerSettings
from jaxdist._training.memory_options import MemoryOption

# The fraction of the free memory that a step aims for. The rest allows for fragmentation, since the temporaries must
# be one block, and for the next batch and the last metrics.
ROOM = 0.95
# What a GPU needs outside JAX's allocator. Both are generous guesses, so they make a step save memory but refuse none.
_FOR_CUDA = 2**30  # the context, the libraries' kernels and the CUDA graphs
_FOR_NCCL = 2 * 2**30  # its buffers, if the plan has several devices
_LARGE_FRACTION = 0.9  # of a GPU's memory, which an error advises giving to JAX
_TRIES = 3  # compilations, besides that of the plain step
# For each try, the fraction of the room for temporaries that an estimate may take. The margin is there because an
# option that is just too large costs a compilation. After two misses, only the smallest option is left.
_AIMS = 0.98, 0.9, -math.inf

Memory = Mapping[str, float]


class Limit(NamedTuple):
    """Bytes per device.

    Attributes:
        aim: Above it, a step tries to save memory.
        free: What the program's other arrays and a GPU's libraries leave. Above it, a step may run out of memory.
        most: Above it, a step is refused.
    """

    aim: float
    free: float
    most: float

    @classmethod
    def of(cls, settings: TrainerSettings, arguments: PyTree = None) -> "Limit":
        """The limit for a trainer's step. `arguments` are as for `by_default`."""
        if settings.memory_limit is not None:
            return cls(settings.memory_limit, settings.memory_limit, settings.memory_limit)
        return cls.by_default(list(settings.plan.mesh.devices.flat), arguments)

    @classmethod
    def by_default(cls, devices: Sequence[Any], arguments: PyTree = None) -> "Limit":
        """The limit that the devices themselves set.

        Args:
            arguments: The step's state and batch. With them, all else that the devices hold now is taken to stay.
        """
        free = capacity = memory_of_a_device(devices)
        if math.isfinite(capacity):
            if devices[0].platform == "gpu" and (fraction := gpus.pool_fraction()) <= 1:  # More is unified memory.
                free = min(capacity, capacity / fraction - _FOR_CUDA - _FOR_NCCL * (len(devices) > 1))
            free = max(0, free - _held_beside(arguments, devices))
        return cls(ROOM * free, free, capacity)


def _held_beside(arguments: PyTree, devices: Sequence[Any]) -> int:
    """The most bytes that any of this process's devices holds beside `arguments`, such as for a second model.

    It is 0 if the arguments are only shapes, since the arrays that they stand for may be among what is held.
    """
    leaves = jax.tree.leaves(arguments)
    if not leaves or any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in leaves):
        return 0
    arrays = [x for x in leaves if isinstance(x, jax.Array)]
    if any(x.is_deleted() for x in arrays):  # A later state has taken this one's place.
        return 0
    jax.block_until_ready(arrays)  # A step that is still running holds its temporaries.
    local = [device for device in devices if device.process_index == jax.process_index()]
    held = {device: (device.memory_stats() or {}).get("bytes_in_use", 0) for device in local}
    for x in (x for x in arrays if not is_offloaded(x)):
        for device in x.sharding.device_set & held.keys():
            held[device] -= math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
    return max([0, *held.values()])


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
        f"The largest parts are {parts}. {_remedies(settings, memory, limit)}{larger_pool_advice(settings, limit)}"
    )


def larger_pool_advice(settings: TrainerSettings, capacity: float) -> str:
    """A sentence on how to give JAX more of a GPU than `capacity`, or "" if that would not raise the limit."""
    is_pool = settings.memory_limit is None and _is_on_gpus(settings)
    if not is_pool or (fraction := gpus.pool_fraction()) >= _LARGE_FRACTION:
        return ""
    larger = capacity / fraction * _LARGE_FRACTION
    return (
        f" JAX may use only {fraction:.0%} of this GPU's memory. For {in_bytes(larger)}, "
        f"set {gpus.fraction_variable()}={_LARGE_FRACTION} before JAX starts."
    )


def crowding_warning(needed: float, limit: Limit) -> str:
    """The warning for a step that fits a device, but not beside what else is on it."""
    return (
        f"The step may run out of memory. It needs {in_bytes(needed)} of a device's {in_bytes(limit.most)}, and about "
        f"{in_bytes(limit.most - limit.free)} of those go to your other arrays and, on a GPU, to CUDA and NCCL. Delete "
        "the arrays that you no longer need, such as the weights that you gave to init, or use a smaller batch."
    )


def require_pinned_memory(settings: TrainerSettings, state: PyTree) -> None:
    """Refuses to offload more than XLA keeps on the host for a GPU. `state` has shapes with shardings."""
    if settings.offload and (setting := _larger_pinned_pool(settings, needed := offloaded_bytes(state))):
        raise DoesNotFitError(
            f"offload=True keeps {in_bytes(needed)} on the host for each GPU, but XLA pins at most "
            f"{in_bytes(gpus.pinned_pool_bytes())} for one. If the host has that memory, set {setting} before JAX "
            "starts. Otherwise shard the state over more devices, with fsdp."
        )


def _larger_pinned_pool(settings: TrainerSettings, offloaded: float) -> str | None:
    """The setting under which a GPU can offload this many bytes, or None if it can as things are."""
    if not _is_on_gpus(settings) or offloaded <= gpus.pinned_pool_bytes():
        return None
    # The pool also stages all transfers, and takes memory only as it is needed, so twice the size costs nothing.
    return f"{gpus.PINNED_POOL_VARIABLE}={math.ceil(2 * offloaded / 2**30)}"


def _is_on_gpus(settings: TrainerSettings) -> bool:
    return settings.plan.mesh.devices.flat[0].platform == "gpu"


def _remedies(settings: TrainerSettings, memory: Memory, limit: float) -> str:
    """Advice on settings under which the step should fit. Only more devices are assumed to shrink the temporaries."""
    sizes, needed = settings.plan.mesh.shape, sum(memory.values())
    devices = sizes[DATA] * sizes[FSDP]
    weights, moments = memory["params"] + memory["frozen"], memory["opt_state"]
    # What a device would hold of each if `fsdp` sharded them over all the devices that share the batch.
    sharded_weights = weights / (sizes[DATA] if settings.plan.zero_stage == 3 else devices)
    sharded_moments = moments / (sizes[DATA] if settings.plan.zero_stage else devices)
    sharding = f"fsdp={devices} with shard='all'" if settings.plan.zero_stage < 3 else f"fsdp={devices}"

    def offloading(size: float) -> str:
        pool = _larger_pinned_pool(settings, size)
        return f"offload=True and {pool} in the environment" if pool else "offload=True"

    savings = {offloading(moments): moments, sharding: weights + moments - sharded_weights - sharded_moments}
    fitting = [setting for setting, saved in savings.items() if needed - saved <= limit]
    if not fitting and needed - moments - weights + sharded_weights <= limit:
        fitting = [f"{sharding} together with {offloading(sharded_moments)}"]
    factor = 2 ** math.ceil(math.log2(max(2, (needed - savings[sharding]) / limit)))
    fitting.append(f"about {factor * settings.plan.mesh.size} devices, with the new ones on fsdp or sequence")

    half = "float16" if gpus.lacks_bfloat16(settings.plan.mesh.devices.flat[0]) else "bfloat16"
    would_help = {
        f"precision='{half}'": settings.precision is None,
        "fuse=True": not settings.fuse,
        "recompute=None": settings.plan.recompute is False,
        "a larger accumulate=": not settings.may_accumulate or settings.independent_microbatches,
        "a smaller batch": True,
    }
    hints = " or ".join(hint for hint, helps in would_help.items() if helps)
    smaller = f" For fewer temporaries, try {hints}." if "temporaries" in memory else ""
    return f"It should fit with {', or with '.join(fitting)}.{smaller}"
