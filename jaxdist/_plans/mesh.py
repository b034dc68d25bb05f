"""Lays the devices out as a mesh."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxdist._checks import check_number
from jaxdist._plans.axes import AXES, describe_sizes
from jaxdist._runtime import require_joined


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any] | None) -> Mesh:
    if devices is not None and not (isinstance(devices, Sequence | np.ndarray) and len(devices) > 0):
        raise ValueError(f"devices={devices!r} must be a list of devices, such as jax.devices()[:4].")
    require_joined()
    chosen = jax.devices() if devices is None else list(np.ravel(np.array(devices, object)))
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"devices={chosen} names a device twice. Each position in a mesh needs its own.")
    shape = _resolve(sizes, len(chosen), "visible" if devices is None else "given")
    # Under the Explicit axes that JAX makes by default, embeddings, Muon and sharding constraints raise.
    return Mesh(_arrange(shape, chosen), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _resolve(sizes: Mapping[str, int], count: int, how: str) -> tuple[int, ...]:
    """`sizes` with -1 replaced by what the others leave of `count` devices."""
    for axis, size in sizes.items():
        check_number(axis, size, lambda n: isinstance(n, int) and (n > 0 or n == -1), "a positive integer, or -1")
    rest = [axis for axis, size in sizes.items() if size == -1]
    fixed = math.prod(size for size in sizes.values() if size != -1)
    product = describe_sizes(sizes) or "of size 1"
    if len(rest) > 1:
        raise ValueError(
            f"{' and '.join(rest)} are both -1, but only one axis can take the rest. Give the other a size."
        )
    if rest and count % fixed:
        raise ValueError(
            f"mesh {product} needs a multiple of {fixed} devices, but {count} are {how}. "
            f"Choose sizes that divide {count}, or pass devices=."
        )
    if not rest and fixed != count:
        raise ValueError(
            f"mesh {product} needs {fixed} devices, but {count} are {how}. "
            "Use data=-1 to take the rest, or pass devices=."
        )
    return tuple(count // fixed if sizes[axis] == -1 else int(sizes[axis]) for axis in AXES)


def _arrange(shape: tuple[int, ...], devices: list[Any]) -> np.ndarray:
    """Lays the devices out so that the earliest axes, `data` first, cross the slow links between hosts or slices."""
    by_process = devices[0].platform != "tpu"
    islands = collections.Counter(d.process_index if by_process else getattr(d, "slice_index", 0) for d in devices)
    if len(islands) == 1 or len(set(islands.values())) > 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, len(islands) // math.prod(across)))
    within = [size // share for size, share in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, process_is_granule=by_process, allow_split_physical_axes=True
    )
