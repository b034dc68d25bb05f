"""The axes of a mesh, and how the devices are laid out along them.

A mesh always has `data`, `stage`, `fsdp` and `model`. It has `expert` and `sequence` only if their size is above 1.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxdist._common.checks import check_number
from jaxdist._runtime import require_joined
from jaxdist._runtime.ending import UnusableSizeError

DATA, STAGE, FSDP, EXPERT, SEQUENCE, MODEL = "data", "stage", "fsdp", "expert", "sequence", "model"
HOST_MEMORY = "pinned_host"


class Axis(NamedTuple):
    """What a mesh axis divides, and which part of the library communicates along it."""

    name: str
    splits_batch: bool
    splits_weights: bool
    communicator: Literal["chain", "pipeline", "compiler"]


# From the slowest link to the fastest.
_AXIS_ROLES = (
    Axis(DATA, splits_batch=True, splits_weights=False, communicator="chain"),
    Axis(STAGE, splits_batch=False, splits_weights=True, communicator="pipeline"),
    Axis(FSDP, splits_batch=True, splits_weights=True, communicator="compiler"),
    Axis(EXPERT, splits_batch=True, splits_weights=True, communicator="compiler"),
    Axis(SEQUENCE, splits_batch=False, splits_weights=False, communicator="compiler"),
    Axis(MODEL, splits_batch=False, splits_weights=True, communicator="compiler"),
)

AXES = tuple(axis.name for axis in _AXIS_ROLES)
BATCH_AXES = tuple(axis.name for axis in _AXIS_ROLES if axis.splits_batch)
WEIGHT_AXES = tuple(axis.name for axis in _AXIS_ROLES if axis.splits_weights)
COMPILER_AXES = tuple(axis.name for axis in _AXIS_ROLES if axis.communicator == "compiler")


def devices_on(axes: Iterable[str], sizes: Mapping[str, int]) -> int:
    """How many devices `axes` span together, in a mesh with these `sizes`."""
    return math.prod(sizes.get(axis, 1) for axis in axes)


def shard_axes(sizes: Mapping[str, int]) -> tuple[str, ...]:
    """The axes that shard a replica's rows and weights: `fsdp`, and `expert`, which acts like it outside experts."""
    return (FSDP, EXPERT) if EXPERT in sizes else (FSDP,)


def shards_of_a_replica(sizes: Mapping[str, int]) -> int:
    """Over how many devices a replica's rows are split."""
    return devices_on(shard_axes(sizes), sizes)


def axis_of_replicas(sizes: Mapping[str, int], replicas: int) -> str | None:
    """The axis over which a stored array shards its dim of replicas, if the devices divide them."""
    return None if replicas % sizes.get(DATA, 1) else DATA


def devices_of_a_replica(mesh: Mesh, replicas: int) -> int:
    """How many devices share the work of each of these replicas."""
    return mesh.size // min(replicas, mesh.shape[DATA])


def describe_sizes(sizes: Mapping[str, int]) -> str:
    """The sizes above 1 as a product, such as `data=2 x model=4`."""
    return " x ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any] | None) -> Mesh:
    if devices is not None and not (isinstance(devices, Sequence | np.ndarray) and len(devices) > 0):
        raise ValueError(f"devices={devices!r} must be a list of devices, such as jax.devices()[:4].")
    require_joined()
    chosen = jax.devices() if devices is None else list(np.ravel(np.array(devices, object)))
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"devices={chosen} names a device twice. Each position in a mesh needs its own.")
    resolved = _resolve(sizes, len(chosen), "visible" if devices is None else "given")
    axes = tuple(axis for axis in AXES if axis not in (EXPERT, SEQUENCE) or resolved.get(axis, 1) > 1)
    shape = tuple(resolved[axis] for axis in axes)
    # Under the Explicit axes that JAX makes by default, embeddings, Muon and sharding constraints raise.
    return Mesh(_arrange(shape, chosen), axes, axis_types=(AxisType.Auto,) * len(axes))


def _resolve(sizes: Mapping[str, int], count: int, origin: str) -> dict[str, int]:
    """`sizes` with -1 replaced by what the others leave of `count` devices."""
    for axis, size in sizes.items():
        check_number(axis, size, lambda n: isinstance(n, int) and (n > 0 or n == -1), "a positive integer, or -1")
    rest = [axis for axis, size in sizes.items() if size == -1]
    fixed = math.prod(size for size in sizes.values() if size != -1)
    described = describe_sizes(sizes) or "of size 1"
    if len(rest) > 1:
        raise ValueError(
            f"{' and '.join(rest)} are both -1, but only one axis can take the rest. Give the other a size."
        )
    if rest and count % fixed:
        raise UnusableSizeError(
            f"mesh {described} needs a multiple of {fixed} devices, but {count} are {origin}. "
            f"Choose sizes that divide {count}, or pass devices=."
        )
    if not rest and fixed != count:
        raise UnusableSizeError(
            f"mesh {described} needs {fixed} devices, but {count} are {origin}. "
            "Use data=-1 to take the rest, or pass devices=."
        )
    return {axis: count // fixed if size == -1 else int(size) for axis, size in sizes.items()}


def _arrange(shape: tuple[int, ...], devices: list[Any]) -> np.ndarray:
    """Lays the devices out so that the earliest axes, `data` first, cross the slowest links."""
    if devices[0].platform == "tpu":
        return _arrange_tpus(shape, devices)

    # A scheduler may assign ranks to nodes round-robin, so the order of the ranks says nothing about the links.
    ordered = sorted(devices, key=lambda device: (_node_of(device), device.process_index))
    nodes = collections.Counter(map(_node_of, devices))
    processes = collections.Counter(device.process_index for device in devices)
    if len(set(nodes.values())) > 1 or len(set(processes.values())) > 1:
        return np.array(ordered, object).reshape(shape)
    across_nodes, on_a_node = _factor(shape, len(nodes))
    across_processes, in_a_process = _factor(on_a_node, len(processes) // len(nodes))
    levels = np.array(ordered, object).reshape(*across_nodes, *across_processes, *in_a_process)
    by_axis = np.arange(levels.ndim).reshape(3, len(shape)).T.ravel()
    return levels.transpose(*by_axis).reshape(shape)


def _arrange_tpus(shape: tuple[int, ...], devices: list[Any]) -> np.ndarray:
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slices) == 1 or len(set(slices.values())) > 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across, within = _factor(shape, len(slices))
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def _node_of(device: Any) -> int:
    """The index shared by GPUs with fast links between them. JAX has renamed that attribute, and CPUs have none."""
    return getattr(device, "partition_index", getattr(device, "slice_index", 0))


def _factor(shape: Sequence[int], groups: int) -> tuple[list[int], list[int]]:
    """Factors each axis into a part that crosses `groups` groups of devices, and a part within one group.

    The earliest axes cross the most: over 4 groups, the shape `(2, 8)` gives `[2, 2]` across and `[1, 4]` within.
    """
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, groups // math.prod(across)))
    return across, [size // share for size, share in zip(shape, across, strict=True)]


def memory_of_a_device(devices: Iterable[Any]) -> float:
    """The bytes that JAX may allocate on the smallest of this process's devices. It is infinite for host devices."""

    def capacity(device: Any) -> float:
        try:
            return (device.memory_stats() or {}).get("bytes_limit", math.inf)
        except jax.errors.JaxRuntimeError:  # A device that exists only to compile for has no statistics.
            return math.inf

    return min(
        (capacity(device) for device in devices if device.process_index == jax.process_index()), default=math.inf
    )
