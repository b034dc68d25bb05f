"""The memory that a device holds in a compiled step, and what an out-of-memory error says about it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax.stages import Compiled

from jaxdist._common.trees import PyTree, named_leaves
from jaxdist._plans.mesh import HOST_MEMORY


def shard_bytes(x: jax.ShapeDtypeStruct) -> int:
    return math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize


def offloaded_bytes(state: PyTree) -> int:
    return sum(shard_bytes(x) for x in jax.tree.leaves(state) if x.sharding.memory_kind == HOST_MEMORY)


def state_memory(state: PyTree) -> dict[str, int]:
    """The bytes that a device holds of each field of the state. `state` has shapes with shardings."""
    memory = dict.fromkeys(("params", "opt_state", "variables", "frozen", "inputs"), 0)
    for name, x in named_leaves(state):
        field = name.partition("/")[0]
        memory[field if field in memory else "inputs"] += shard_bytes(x) * (x.sharding.memory_kind != HOST_MEMORY)
    return memory


def read_memory(
    compiled: Compiled, state: PyTree, inputs: Sequence[jax.ShapeDtypeStruct], constants: int
) -> Mapping[str, int]:
    """The bytes that a device holds during a step, by part, as in `Report.memory`."""
    stats, memory = compiled.memory_analysis(), state_memory(state)
    if stats is None:
        raise NotImplementedError(f"The {jax.default_backend()} back end does not describe its compiled programs.")
    memory["inputs"] += sum(map(shard_bytes, inputs))
    # Host devices have no separate host memory, so their statistics include what is offloaded.
    is_on_host = state.step.sharding.mesh.devices.flat[0].platform == "cpu"
    arguments = stats.argument_size_in_bytes - offloaded_bytes(state) * is_on_host
    memory["constants"] = constants
    padding = max(arguments - sum(memory.values()), 0)
    # The new state takes the place of the donated one, so only the other outputs need room.
    temporaries = stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return memory | {"padding": padding, "temporaries": temporaries}


_SIZE = r"([\d.]+[BKMGT])"
_MESSAGE_PATTERNS = (rf"\({_SIZE}\) exceeds available HBM \({_SIZE}\)", rf"Used {_SIZE} of {_SIZE} hbm")


class OutOfMemory(NamedTuple):
    """A compiler's out-of-memory error.

    Both sizes are infinite if the message gives none, or if it is about a kernel's on-chip memory.
    """

    needed: float
    capacity: float
    message: str


def read_out_of_memory(error: Exception) -> OutOfMemory | None:
    """What a compiler's error says about memory, or None if it is about something else."""
    if "RESOURCE_EXHAUSTED" not in str(error):
        return None
    message = str(error).splitlines()[0].partition(" :: ")[0]
    for pattern in _MESSAGE_PATTERNS:
        if match := re.search(pattern, str(error)):
            return OutOfMemory(_bytes(match[1]), _bytes(match[2]), message)
    return OutOfMemory(math.inf, math.inf, message)


def _bytes(size: str) -> float:
    return float(size[:-1]) * 1024 ** "BKMGT".index(size[-1])
