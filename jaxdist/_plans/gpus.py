"""What an NVIDIA GPU can do, and how much of its own and the host's memory JAX may take.

JAX reads the environment variables in this file when it starts, and has no function that gives their effect.
"""

import os
import re
from typing import Any

import jax

PINNED_POOL_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # the present name, and the old one


def generation_of(device: Any) -> int | None:
    """The major compute capability, such as 9 for an H100, or None if the device is not an NVIDIA GPU."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else None


def lacks_bfloat16(device: Any) -> bool:
    """Whether `device` is a GPU from before Ampere, such as a T4, on which XLA runs bfloat16 matmuls in float32."""
    return (generation_of(device) or 8) < 8


def has_float8(device: Any) -> bool:
    """Whether `device` has units for float8 matmuls: an NVIDIA GPU from Ada on, a TPU from v7 on, or AMD's MI350."""
    if generation_of(device):
        return float(device.compute_capability) >= 8.9
    return re.search(r"TPU ?v?[7-9]|MI3[5-9]", device.device_kind) is not None


def fraction_variable() -> str:
    """The variable to set for another `pool_fraction`. JAX refuses to start if both of its names are set."""
    return next(filter(os.environ.get, _FRACTION_VARIABLES), _FRACTION_VARIABLES[0])


def pool_fraction() -> float:
    """The fraction of a GPU's memory that JAX's allocator may take, and reports as its `bytes_limit`."""
    if given := os.environ.get(fraction_variable()):
        return float(given)
    is_preallocated = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    is_default = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower() in ("default", "bfc")
    can_grow = jax.__version_info__ >= (0, 12) and is_preallocated and is_default
    return 1.0 if can_grow else 0.75


def pinned_pool_bytes() -> int:
    """The most pinned host memory that XLA allocates for one GPU. Offloaded arrays are kept in it."""
    given = os.environ.get(PINNED_POOL_VARIABLE, "").strip()
    return (int(given) if given.isdigit() else 64) * 2**30
