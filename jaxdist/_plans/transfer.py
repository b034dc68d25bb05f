"""Moving the caller's arrays to the devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxdist._checks import warn
from jaxdist._trees import is_key


def to_devices(x: Any, sharding: NamedSharding) -> jax.Array:
    """`x` as it is now, placed by `sharding`. The caller may change a NumPy array as soon as this returns."""
    if isinstance(x, np.ndarray | np.generic | int):
        _warn_if_truncated(np.asarray(x))
    if isinstance(x, np.ndarray):
        x = x.copy()  # JAX reads the buffer in the background, and on host devices may keep it for good.

    is_local = getattr(x, "is_fully_addressable", True) if not isinstance(x, jax.core.Tracer) else False
    if sharding.is_fully_addressable or not is_local:
        return jax.device_put(x, sharding)
    # Across processes, `device_put` would broadcast the array at every call, to check that all have the same.
    if is_key(x):
        return jax.random.wrap_key_data(to_devices(jax.random.key_data(x), sharding), impl=jax.random.key_impl(x))
    return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)


def from_own_rows(x: Any, sharding: NamedSharding, rows: int) -> jax.Array:
    """An array of `rows` rows, of which `x` holds those of this process."""
    own = np.array(x)
    _warn_if_truncated(own)
    return jax.make_array_from_process_local_data(sharding, own, (rows, *own.shape[1:]))


def _warn_if_truncated(x: np.ndarray) -> None:
    """Unless told to use 64 bits, JAX keeps the low 32 of an integer without a word."""
    kept = jax.dtypes.canonicalize_dtype(x.dtype) if x.dtype.kind in "iu" else x.dtype
    if kept == x.dtype or not x.size:
        return
    lowest, highest = int(x.min()), int(x.max())
    if lowest < np.iinfo(kept).min or highest > np.iinfo(kept).max:
        warn(
            f"An {x.dtype} input of shape {x.shape} holds a number of {max(-lowest, highest).bit_length()} bits, which "
            f"wraps around in JAX's {kept}. Pass it as a float, or set jax_enable_x64."
        )
