"""Rounding blocks of values to a few bits each, and packing them into bytes.

A block travels as its codes and one float32, the spacing of its grid. It takes whichever of two grids loses less:

- The *wide* grid holds zero and reaches the block's largest value. It keeps zeros and outliers exact.
- The *clipped* grid is offset from zero by half its spacing, so that it uses every code, and leaves rare
  large values outside. At 2 bits it loses a quarter as much of normally distributed values. A negative spacing
  marks such a block.

The wide grid's error is never larger than the values themselves, and so neither is that of the better grid. Error
feedback needs that to stay bounded.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK = 128

# The best spacing for normal values, in standard deviations (Max, 1960). At 8 bits, clipping gains nothing.
_CLIPPED_SPACING = {2: 0.996, 4: 0.335}


def encode(x: jax.Array, bits: int) -> jax.Array:
    """The bytes of each block along the last dim, whose length is a multiple of `BLOCK`."""
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, BLOCK)
    top_code = 2 ** (bits - 1) - 1
    largest = jnp.abs(blocks).max(-1, keepdims=True)
    spacing = largest / top_code
    codes = jnp.round(blocks / jnp.where(spacing > 0, spacing, 1)).clip(-top_code, top_code)

    if bits in _CLIPPED_SPACING:
        # In units of the largest value, no square overflows or vanishes.
        units = blocks / jnp.where(largest > 0, largest, 1)
        narrow = _CLIPPED_SPACING[bits] * jnp.sqrt(_mean_square(units))
        clipped = jnp.floor(units / jnp.where(narrow > 0, narrow, 1)).clip(-top_code - 1, top_code)
        loses_less = _mean_square(units - (clipped + 0.5) * narrow) < _mean_square(units - codes / top_code)
        codes, spacing = jnp.where(loses_less, clipped, codes), jnp.where(loses_less, -narrow * largest, spacing)

    spacing_bytes = lax.bitcast_convert_type(spacing[..., 0], jnp.int8)
    return jnp.concatenate([_pack(codes.astype(jnp.int8), bits), spacing_bytes], -1)


def decode(message: jax.Array, bits: int) -> jax.Array:
    codes = _unpack(message[..., :-4], bits)
    spacing = lax.bitcast_convert_type(message[..., -4:], jnp.float32)[..., None]
    blocks = codes * spacing
    if bits in _CLIPPED_SPACING:
        blocks = jnp.where(spacing < 0, (codes + 0.5) * -spacing, blocks)
    return blocks.reshape(*message.shape[:-2], -1)


def _mean_square(blocks: jax.Array) -> jax.Array:
    return jnp.square(blocks).mean(-1, keepdims=True)


def _pack(codes: jax.Array, bits: int) -> jax.Array:
    """Packs `8 // bits` codes into each byte. The block is divided into that many runs, and each has its own bits."""
    if bits == 8:
        return codes
    runs = codes.reshape(*codes.shape[:-1], 8 // bits, -1)
    return jnp.bitwise_or.reduce((runs & (2**bits - 1)) << _shifts(bits), axis=-2)


def _unpack(packed: jax.Array, bits: int) -> jax.Array:
    if bits == 8:
        return packed
    # Moving a code to the top of its byte and back down restores its sign.
    runs = (packed[..., None, :] << (8 - bits - _shifts(bits))) >> (8 - bits)
    return runs.reshape(*packed.shape[:-1], BLOCK)


def _shifts(bits: int) -> np.ndarray:
    return np.arange(0, 8, bits, dtype=np.int8)[:, None]
