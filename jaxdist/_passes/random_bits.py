"""Draws some rows of an array of random bits, without drawing the others."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import random

from jaxdist._analysis.jaxprs import with_inner
from jaxdist._common.trees import is_threefry

_Words = tuple[jax.Array, jax.Array]  # the high and the low 32 bits of a number


def is_counter_based(key: Any) -> bool:
    """Whether each value that `key` draws depends only on its position, as with JAX's default generator."""
    return is_threefry(key) and jax.config.jax_threefry_partitionable


def draws_whole(eqn: Any) -> bool:
    """Whether the equation draws from a generator that cannot give some of its bits without the others."""
    draws = (inner for inner in with_inner(eqn) if inner.primitive.name == "random_bits")
    return any(not is_counter_based(draw.invars[0].aval) for draw in draws)


def bits_at(key: jax.Array, shape: Sequence[int], width: int, dim: int, positions: jax.Array) -> jax.Array:
    """`jax.random.bits(key, shape)` of this `width`, taken at `positions` along `dim`, for each of an array of keys."""
    own_shape, dtype = (*shape[:dim], len(positions), *shape[dim + 1 :]), jnp.dtype(f"uint{width}")
    indices = [lax.broadcasted_iota(jnp.uint32, own_shape, other) for other in range(len(shape))]
    indices[dim] = lax.broadcast_in_dim(positions.astype(jnp.uint32), own_shape, [dim])

    def draw(key: jax.Array) -> jax.Array:
        high, low = random.threefry2x32_p.bind(*jax.random.key_data(key), *_flat_index(indices, shape))
        return (high.astype(dtype) << 32) | low.astype(dtype) if width == 64 else (high ^ low).astype(dtype)

    for _ in range(key.ndim):
        draw = jax.vmap(draw)
    return draw(key)


def _flat_index(indices: Sequence[jax.Array], shape: Sequence[int]) -> _Words:
    """The generator's 64-bit counter for each entry. A dropout mask may well have more than 2**32 entries."""
    if math.prod(shape) <= 2**32:
        low = sum(index * np.uint32(math.prod(shape[dim + 1 :]) % 2**32) for dim, index in enumerate(indices))
        return jnp.asarray(low & 0), jnp.asarray(low)  # Both halves must be batched alike under a `vmap`.
    high, low = indices[0] & 0, indices[0]
    for index, size in zip(indices[1:], map(np.uint32, shape[1:]), strict=True):
        high, low = high * size + _high_word(low, size), low * size + index
        high += (low < index).astype(jnp.uint32)  # The addition has wrapped around.
    return high, low


def _high_word(x: jax.Array, factor: np.uint32) -> jax.Array:
    """The high 32 bits of `x * factor`, computed from their 16-bit halves."""
    x_high, x_low, factor_high, factor_low = x >> 16, x & 0xFFFF, factor >> 16, factor & 0xFFFF
    middle = x_high * factor_low + (x_low * factor_low >> 16)
    return x_high * factor_high + (middle >> 16) + (x_low * factor_high + (middle & 0xFFFF) >> 16)
