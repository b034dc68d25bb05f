"""Arithmetic with the weights of a mean. A weight of 0 leaves a value out, even a NaN. An invalid one gives NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._checks import check_number
from jaxdist._trees import upcast, weight_dtype


def checked_weight(weight: jax.Array) -> jax.Array:
    """`weight`, or NaN where it is negative. A compiled step cannot raise, and must not drop the value in silence."""
    return jnp.where(weight >= 0, weight, jnp.nan)


@jax.jit  # It is applied leaf by leaf, and is then traced only once for each shape.
def scaled(x: Any, weight: Any) -> jax.Array:
    """`weight * x` in at least float32, and 0 where the weight is."""
    x = upcast(x)
    return jnp.where(weight != 0, x, 0) * jnp.asarray(weight, weight_dtype(x))


def safe_divide(x: Any, total: Any) -> jax.Array:
    """`x / total`, for an `x` that is 0 if the total is."""
    return x / jnp.where(total != 0, total, 1)


def worker_weight(batch_weight: Any = None, participating: Any = None) -> Any:
    """The per-worker keywords of `update` as one weight. Constants stay constants, and need no collective."""
    for name, value in {"batch_weight": batch_weight, "participating": participating}.items():
        if value is not None and jnp.shape(value):
            raise ValueError(f"{name} has shape {jnp.shape(value)}, but must be a scalar: this worker's own value.")
    weight = 1.0 if batch_weight is None else batch_weight
    is_present = True if participating is None else participating
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if isinstance(weight, jax.core.Tracer) or isinstance(is_present, jax.core.Tracer):
        return jnp.where(is_present, checked_weight(jnp.asarray(weight, dtype)), 0)
    check_number("batch_weight", float(weight), lambda w: 0 <= w < np.inf, "a finite count that is not negative")
    return dtype.type(weight if is_present else 0)
