"""Attention in plain JAX, for a block of queries at a time, so that its memory is linear in the length.

The backward pass computes each block's scores again (Rabe and Staats, 2021, https://arxiv.org/abs/2112.05682).

With the weights `p = exp(scores - normalizer)` of the whole softmax, the gradient of the scores is
`p * (cotangent . value - cotangent . mixed)`, which needs no other keys (Dao et al., 2022, arxiv.org/abs/2205.14135).
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._common.trees import PyTree
from jaxdist._kernels.operands import (
    UNSEEN,
    Operands,
    Options,
    Partial,
    pad_to,
    round_up,
    visible,
    wide_product,
    wide_type,
)
from jaxdist._kernels.residuals import Arrays

BLOCK = 128  # queries
_CAUSAL_SPANS = 4  # Each is a loop to compile. With four, a causal mask leaves five eighths of the work.


def attend(x: Operands, options: Options) -> jax.Array:
    if x.query.shape[1] <= BLOCK:
        return at_once(x, options)
    return jax.checkpoint(functools.partial(_in_blocks, options=options), prevent_cse=False)(x)


def at_once(
    x: Operands, options: Options, first_query: jax.Array | int = 0, first_key: jax.Array | int = 0
) -> jax.Array:
    """The formula itself, for queries and keys that begin at these positions."""
    (examples, queries, heads, _), (_, keys, key_heads, _) = x.query.shape, x.key.shape
    weights = jax.nn.softmax(scores_of(x, options, first_query, first_key))
    if x.seeds is not None:
        weights = _dropped(weights, x.seeds, options.dropout_rate, first_query)
    weights = weights.astype(x.value.dtype).reshape(examples, key_heads, -1, queries, keys)
    mixed = jnp.einsum("bkgqs,bskf->bqkgf", weights, x.value, precision=options.precision)
    return mixed.reshape(examples, queries, heads, -1)


def scores_of(x: Operands, options: Options, first_query: jax.Array | int, first_key: jax.Array | int) -> jax.Array:
    """`[examples, heads, queries, keys]`, in at least float32."""
    (examples, queries, heads, _), (_, keys, key_heads, _) = x.query.shape, x.key.shape
    grouped = x.query.reshape(examples, queries, key_heads, heads // key_heads, -1)
    scores = wide_product("bqkgf,bskf->bkgqs", grouped, x.key, options.precision)
    scores = options.scale * scores.reshape(examples, heads, queries, keys)
    if x.bias is not None:
        scores += x.bias.astype(scores.dtype)
    if (seen := visible(x, options, first_query + jnp.arange(queries), first_key + jnp.arange(keys))) is not None:
        scores = jnp.where(seen, scores, UNSEEN)
    return scores


def _dropped(weights: jax.Array, seeds: jax.Array, rate: float, first_query: jax.Array | int) -> jax.Array:
    def kept(seed: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), first_query)
        return jax.random.bernoulli(key, 1 - rate, weights.shape[2:])

    return jnp.where(jax.vmap(jax.vmap(kept))(seeds), weights / (1 - rate), 0)


def _in_blocks(x: Operands, options: Options) -> jax.Array:
    results = [_span(x, options, blocks, reach) for blocks, reach in spans(x, options)]
    return jnp.concatenate(results, axis=1)[:, : x.query.shape[1]]


def spans(x: Operands, options: Options) -> list[tuple[range, int]]:
    """Runs of blocks of queries, each with the number of keys in a row that one of its blocks needs."""
    queries, keys = x.lengths
    blocks = round_up(queries, BLOCK) // BLOCK
    # Keys are left out only where every query sees itself. A mask or a bias may leave it nothing, and
    # it then takes a mean over the keys that are hidden.
    if x.mask is not None or x.bias is not None or queries != keys or options.after is None:
        return [(range(blocks), keys)]
    if options.before is not None:
        return [(range(blocks), min(keys, options.before + BLOCK + options.after))]
    bounds = np.linspace(0, blocks, min(blocks, _CAUSAL_SPANS) + 1).astype(int).tolist()
    return [(range(start, stop), min(keys, stop * BLOCK + options.after)) for start, stop in itertools.pairwise(bounds)]


def _span(x: Operands, options: Options, blocks: range, reach: int) -> jax.Array:
    """The results for some blocks of queries, each of which needs only `reach` keys in a row."""
    keys, dtype = x.key.shape[1], x.key.dtype
    # Every block adds to the gradients of the keys and values, and a sum in a half type would stall.
    wide_key, wide_value = (array.astype(wide_type(array)) for array in (x.key, x.value))

    def by_block(array: jax.Array | None, dim: int) -> jax.Array | None:
        if array is None or array.shape[dim] == 1:
            return None
        padded = pad_to(array, dim, round_up(array.shape[dim], BLOCK))
        own = lax.slice_in_dim(padded, blocks.start * BLOCK, blocks.stop * BLOCK, axis=dim)
        return jnp.moveaxis(own.reshape(*own.shape[:dim], len(blocks), BLOCK, *own.shape[dim + 1 :]), dim, 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(first_query: jax.Array, query: jax.Array, bias: jax.Array | None, mask: jax.Array | None) -> jax.Array:
        first_key = 0 if options.before is None else jnp.clip(first_query - options.before, 0, keys - reach)

        def in_reach(array: jax.Array, dim: int) -> jax.Array:
            is_whole = reach == keys or array.shape[dim] == 1
            return array if is_whole else lax.dynamic_slice_in_dim(array, first_key, reach, dim)

        key, value = (in_reach(array, 1).astype(dtype) for array in (wide_key, wide_value))
        bias, mask = x.bias if bias is None else bias, x.mask if mask is None else mask
        bias = None if bias is None else in_reach(bias, 3)
        own = x._replace(query=query, key=key, value=value, bias=bias, mask=mask)
        return at_once(own, options, first_query, first_key)

    stacked = BLOCK * jnp.asarray(blocks), by_block(x.query, 1), by_block(x.bias, 2), by_block(x.mask, 2)
    results = lax.map(lambda operands: block(*operands), stacked)
    return lax.collapse(jnp.moveaxis(results, 0, 1), 1, 3)


def attend_partly(x: Operands, options: Options) -> Partial:
    def block(own: Operands, scores: jax.Array) -> tuple[Partial, Arrays]:
        largest = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - largest)
        total = weights.sum(-1, keepdims=True)
        mixed = _product("bkgqs,bskf->bkgqf", weights, own.value, options) / total
        return Partial(_by_token(mixed), _by_token(largest + jnp.log(total))[..., 0]), ()

    return _over_blocks(block, x, options, (), ())[0]


def gradients(x: Operands, options: Options, whole: Partial, cotangent: jax.Array) -> Arrays:
    def block(own: Operands, scores: jax.Array, *rows: jax.Array) -> tuple[jax.Array, Arrays]:
        query, cotangent, normalizer, mean = (_by_head(array, x.key.shape[2]) for array in (own.query, *rows))
        weights = jnp.exp(scores - normalizer)
        d_weights = _product("bkgqf,bskf->bkgqs", cotangent, own.value, options)
        d_scores = options.scale * weights * (d_weights - mean)
        d_query = _product("bkgqs,bskf->bkgqf", d_scores, own.key, options)
        d_key = _product("bkgqs,bkgqf->bskf", d_scores, query, options)
        return _by_token(d_query), (d_key, _product("bkgqs,bkgqf->bskf", weights, cotangent, options))

    wide = wide_type(x.query)
    mean = (cotangent.astype(wide) * whole.mixed.astype(wide)).sum(-1, keepdims=True)
    zeros = jnp.zeros(x.key.shape, wide), jnp.zeros(x.value.shape, wide)
    d_query, (d_key, d_value) = _over_blocks(block, x, options, (cotangent, whole.normalizer[..., None], mean), zeros)
    return d_query, d_key, d_value


def _over_blocks(
    block: Callable[..., tuple[PyTree, Arrays]], x: Operands, options: Options, rows: Arrays, totals: Arrays
) -> tuple[Any, Arrays]:
    """Calls `block(operands, scores, *rows)` for each block of queries and the keys in its reach.

    Its first result has a row for each query, and these are joined. Its second has one for each key, and is added to
    `totals`. The scores are `[examples, key heads, group, queries, keys]`.
    """
    (queries, keys), (examples, _, key_heads, _) = x.lengths, x.key.shape
    size = min(BLOCK, queries)
    padded = [pad_to(array, 1, round_up(queries, size)) for array in (x.query, *rows)]

    def one(reach: int, totals: Arrays, first_query: jax.Array | int) -> tuple[Arrays, PyTree]:
        first_key = 0 if options.before is None else jnp.clip(first_query - options.before, 0, keys - reach)

        def in_reach(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, first_key, reach, 1)

        query, *own_rows = (lax.dynamic_slice_in_dim(array, first_query, size, 1) for array in padded)
        own = x._replace(query=query, key=in_reach(x.key), value=in_reach(x.value))
        scores = scores_of(own, options, first_query, first_key).reshape(examples, key_heads, -1, size, reach)
        by_query, by_key = block(own, scores, *own_rows)
        pairs = zip(totals, by_key, strict=True)
        return tuple(lax.dynamic_update_slice_in_dim(a, in_reach(a) + b, first_key, 1) for a, b in pairs), by_query

    results = []
    for blocks, reach in spans(x, options):
        if len(blocks) == 1:
            totals, result = one(reach, totals, size * blocks.start)
        else:
            totals, stacked = lax.scan(functools.partial(one, reach), totals, size * jnp.asarray(blocks))
            result = jax.tree.map(lambda array: lax.collapse(array.swapaxes(0, 1), 1, 3), stacked)
        results.append(result)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1)[:, :queries], *results), totals


def _product(subscripts: str, left: jax.Array, right: jax.Array, options: Options) -> jax.Array:
    """In the type of `right`, with a wide result."""
    return wide_product(subscripts, left.astype(right.dtype), right, options.precision)


def _by_head(array: jax.Array, key_heads: int) -> jax.Array:
    """From `[examples, queries, heads, features]` to `[examples, key heads, group, queries, features]`."""
    return jnp.moveaxis(array.reshape(*array.shape[:2], key_heads, -1, array.shape[-1]), 1, 3)


def _by_token(array: jax.Array) -> jax.Array:
    return lax.collapse(jnp.moveaxis(array, 3, 1), 2, 4)
