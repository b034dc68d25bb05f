"""Splits attention over the devices of a replica: by examples, and by heads. Neither needs any communication."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdist._collectives.axes import compiler_axes
from jaxdist._kernels.operands import Operands, can_split_by_hand, device_count, free_axes, on_shards, pad_to, round_up
from jaxdist._plans.mesh import BATCH_AXES, MODEL


def split_over_devices(
    attend: Callable[[Operands], jax.Array], x: Operands, token_axis: str | None = None
) -> jax.Array:
    """`attend(x)`, of which each device computes its share. With a `token_axis`, `attend` must talk along it."""
    examples, _, heads, _ = x.query.shape
    example_axes, head_axes = free_axes(*BATCH_AXES), free_axes(MODEL)
    if token_axis and examples % device_count(example_axes):
        example_axes = ()
    # Under a `vmap` of the user's, the examples are out of sight. Only the compiler can split them there.
    if not compiler_axes() or not can_split_by_hand() or examples % device_count(example_axes):
        return attend(x)

    if heads % device_count(head_axes) and examples % device_count(example_axes + head_axes) == 0:
        example_axes, head_axes = example_axes + head_axes, ()
    x = with_divisible_heads(x, device_count(head_axes))

    def spec(array: jax.Array | None, *axes: tuple[str, ...] | str) -> jax.P | None:
        """Dims of 1 are broadcast, and stay whole."""
        if array is None:
            return None
        return jax.P(*(entry if size > 1 else None for entry, size in zip(axes, array.shape, strict=False)))

    tokens = (token_axis,) if token_axis else ()
    by_token = jax.P(example_axes, token_axis, head_axes)
    bias, mask = (spec(array, example_axes, head_axes, *tokens) for array in (x.bias, x.mask))
    ids, key_ids = (None if ids is None else jax.P(example_axes, *tokens) for ids in (x.segment_ids, x.key_segment_ids))
    specs = by_token, by_token, by_token, bias, mask, ids, spec(x.seeds, example_axes, head_axes), key_ids
    return on_shards(attend, (Operands._make(specs),), by_token)(x)[:, :, :heads]


def with_divisible_heads(x: Operands, devices: int) -> Operands:
    """Repeats the heads of keys and values until each device has its own. If that is not enough, it adds idle ones."""
    heads, key_heads = x.query.shape[2], x.key.shape[2]
    repeats = heads // key_heads if heads % devices else devices // math.gcd(key_heads, devices)
    key, value = (jnp.repeat(array, repeats, axis=2) if repeats > 1 else array for array in (x.key, x.value))
    if heads % devices == 0:
        return x._replace(key=key, value=value)

    padded = round_up(heads, devices)
    query, key, value = (pad_to(array, 2, padded) for array in (x.query, key, value))
    bias, mask, seeds = jax.tree.map(
        lambda array: array if array.shape[1] == 1 else pad_to(array, 1, padded), (x.bias, x.mask, x.seeds)
    )
    return x._replace(query=query, key=key, value=value, bias=bias, mask=mask, seeds=seeds)
