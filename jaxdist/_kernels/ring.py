"""Ring attention on one device's tokens (Liu et al., 2023, https://arxiv.org/abs/2310.01889).

The queries stay, and the keys and values come by. The backward pass sends them round again, so a device keeps only its
own. Every query must see some key: there is no mask here but causality, windows and segments.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._kernels.operands import UNSEEN, Operands, Options, Partial, wide_type
from jaxdist._kernels.residuals import Arrays
from jaxdist._kernels.routes import Sums, Tile, from_zigzag, is_zigzag, to_zigzag, travel


class PartialKernel(NamedTuple):
    """A back end's two passes over some of the keys. `gradients` also gets the result for all, and its cotangent."""

    attend: Callable[[Operands, Options], Partial]
    gradients: Callable[[Operands, Options, Partial, jax.Array], Arrays]


KernelFor: TypeAlias = Callable[[Operands, Options], PartialKernel]


def attend(kernel_for: KernelFor, x: Operands, options: Options) -> jax.Array:
    if is_zigzag(options):
        return from_zigzag(_attend(kernel_for, options, jax.tree.map(to_zigzag, x)))
    return _attend(kernel_for, options, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0, 1])
def _attend(kernel_for: KernelFor, options: Options, x: Operands) -> jax.Array:
    return _forward(kernel_for, options, x)[0]


def _forward(kernel_for: KernelFor, options: Options, x: Operands) -> tuple[jax.Array, tuple[Operands, Partial]]:
    def add(sums: Sums, own: Operands, tile: Tile) -> Sums:
        new = kernel_for(own, tile.options).attend(own, tile.options)
        return Sums(tile.queries.set(sums.by_query, _merged(tile.queries.of(sums.by_query), new)), ())

    rows, wide = x.query.shape[:3], wide_type(x.query)
    nothing = Partial(jnp.zeros((*rows, x.value.shape[-1]), wide), jnp.full(rows, UNSEEN, wide))
    # In a scan over layers, JAX would move the masks of all tiles out of the loop and store them, but not from here.
    over_tiles = jax.checkpoint(lambda x: _over_tiles(add, Sums(nothing, ()), x, options), prevent_cse=False)
    mixed, normalizer = over_tiles(x).by_query
    mixed = mixed.astype(x.value.dtype)
    return mixed, (x, Partial(mixed, normalizer))


def _backward(
    kernel_for: KernelFor, options: Options, saved: tuple[Operands, Partial], cotangent: jax.Array
) -> tuple[Operands]:
    x, whole = saved

    def add(sums: Sums, own: Operands, tile: Tile) -> Sums:
        kernel = kernel_for(own, tile.options)
        d_query, *d_keys = kernel.gradients(own, tile.options, *tile.queries.of((whole, cotangent)))
        return Sums(tile.queries.add(sums.by_query, d_query), tile.keys.add(sums.by_key, d_keys))

    # Every device adds to these, and a sum in a half type would stall.
    d_query, *d_keys = (jnp.zeros(array.shape, wide_type(array)) for array in (x.query, x.key, x.value))
    d_query, d_keys = _over_tiles(add, Sums(d_query, d_keys), x, options)
    d_query, d_key, d_value = (array.astype(x.query.dtype) for array in (d_query, *d_keys))
    return (Operands(d_query, d_key, d_value, None, None, None, None),)


_attend.defvjp(_forward, _backward)


def _over_tiles(add: Callable[[Sums, Operands, Tile], Sums], start: Sums, x: Operands, options: Options) -> Sums:
    """Calls `add(sums, operands, tile)` for each tile, unless its queries and keys share no segment."""

    def meet(sums: Sums, keys: Arrays, tile: Tile) -> Sums:
        (query, query_ids), (key, value, key_ids) = tile.queries.of((x.query, x.segment_ids)), tile.keys.of(keys)
        own = Operands(query, key, value, None, None, query_ids, None, key_ids)
        conditions = [] if tile.exists is None else [tile.exists]
        conditions += [] if query_ids is None else [_may_share_a_segment(query_ids, key_ids)]
        if not conditions:
            return add(sums, own, tile)
        # Devices may differ in this, as no transfer is inside the branch.
        return lax.cond(jnp.all(jnp.stack(conditions)), lambda sums: add(sums, own, tile), lambda sums: sums, sums)

    return travel(meet, start, (x.key, x.value, x.key_ids), x.lengths, options)


def _merged(first: Partial, second: Partial) -> Partial:
    normalizer = jnp.logaddexp(first.normalizer, second.normalizer)

    def weighted(part: Partial) -> jax.Array:
        share = jnp.exp(part.normalizer - normalizer)[..., None]
        # A kernel may give anything for a query that sees none of its keys.
        return jnp.where(share == 0, 0, share * part.mixed.astype(share.dtype))

    return Partial(weighted(first) + weighted(second), normalizer)


def _may_share_a_segment(query_ids: jax.Array, key_ids: jax.Array) -> jax.Array:
    """Whether the ranges of the ids overlap in any example. Packed rows number their segments in order."""
    return _anywhere((query_ids.min(1) <= key_ids.max(1)) & (key_ids.min(1) <= query_ids.max(1)))


@jax.custom_batching.custom_vmap
def _anywhere(flags: jax.Array) -> jax.Array:
    """`flags.any()`, also over the dims of any `vmap`, which would otherwise run both sides of a branch."""
    return flags.any()


@_anywhere.def_vmap
def _(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _anywhere(flags), False
