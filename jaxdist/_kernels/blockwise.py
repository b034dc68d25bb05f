"""Attention in plain JAX, for a block of queries at a time, so that its memory is linear in the length.

The backward pass recomputes each block's scores (Rabe and Staats, 2021, https://arxiv.org/abs/2112.05682). JAX derives
that pass, so this back end supports every argument and derivatives of any order. `tiles.py` is faster, but supports
less.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._kernels.operands import (
    MASKED_SCORE,
    AttentionOperands,
    AttentionOptions,
    pad_to,
    round_up,
    visible,
    wide_einsum,
    wide_type,
)

BLOCK = 128  # queries
_CAUSAL_GROUPS = 4  # Each group is a loop to compile. With four, causal attention does 5/8 of the full work.


def attend(x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    if x.query.shape[1] <= BLOCK:
        return at_once(x, options)
    return jax.checkpoint(functools.partial(_in_blocks, options=options), prevent_cse=False)(x)


def at_once(
    x: AttentionOperands, options: AttentionOptions, first_query: jax.Array | int = 0, first_key: jax.Array | int = 0
) -> jax.Array:
    """Attention with all its scores in memory, for queries and keys that begin at these positions."""
    (examples, queries, heads, _), (_, keys, key_heads, _) = x.query.shape, x.key.shape
    grouped = x.query.reshape(examples, queries, key_heads, heads // key_heads, -1)
    raw_scores = wide_einsum("bqkgf,bskf->bkgqs", grouped, x.key, options.precision)
    scores = capped(raw_scores.reshape(examples, heads, queries, keys), options)
    scores = masked(scores, x, options, first_query, first_key)
    weights = _weights(scores, x, options, first_query)
    if options.fill and options.fill.is_zeroed:
        seen = _visible(scores, x, options, first_query, first_key)
        weights = weights if seen is None else jnp.where(seen, weights, 0)
    weights = weights.astype(x.value.dtype).reshape(examples, key_heads, -1, queries, keys)
    output = jnp.einsum("bkgqs,bskf->bqkgf", weights, x.value, precision=options.precision)
    return output.reshape(examples, queries, heads, -1)


def capped(raw_scores: jax.Array, options: AttentionOptions) -> jax.Array:
    """Applies the scale and the soft cap to `query @ key.T`."""
    cap = options.soft_cap
    return options.scale * raw_scores if cap is None else cap * jnp.tanh(options.scale / cap * raw_scores)


def masked(
    scores: jax.Array,
    x: AttentionOperands,
    options: AttentionOptions,
    first_query: jax.Array | int,
    first_key: jax.Array | int,
) -> jax.Array:
    """Applies the bias and the masks to `scores`, which is `[examples, heads, queries, keys]` in at least float32."""
    if x.bias is not None:
        scores += x.bias.astype(scores.dtype)
    if (seen := _visible(scores, x, options, first_query, first_key)) is None:
        return scores
    if (fill := options.fill) is None:
        return jnp.where(seen, scores, MASKED_SCORE)
    hidden = (scores + fill.value).astype(fill.dtype).astype(scores.dtype) if fill.is_added else fill.value
    return jnp.where(seen, scores, hidden)


def _visible(
    scores: jax.Array,
    x: AttentionOperands,
    options: AttentionOptions,
    first_query: jax.Array | int,
    first_key: jax.Array | int,
) -> jax.Array | None:
    return visible(x, options, first_query + jnp.arange(scores.shape[2]), first_key + jnp.arange(scores.shape[3]))


def _weights(
    scores: jax.Array, x: AttentionOperands, options: AttentionOptions, first_query: jax.Array | int
) -> jax.Array:
    """The softmax of the scores, with sinks and dropout."""
    weights, rate = jax.nn.softmax(scores), options.dropout_rate
    if x.sinks is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - x.sinks[..., None, None])
    if x.seeds is None:
        return weights

    def kept(seed: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), first_query)
        return jax.random.bernoulli(key, 1 - rate, weights.shape[2:])

    return jnp.where(jax.vmap(jax.vmap(kept))(x.seeds), weights / (1 - rate), 0)


def _in_blocks(x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    results = [_attend_group(x, options, blocks, reach) for blocks, reach in _groups_of_blocks(x, options)]
    return jnp.concatenate(results, axis=1)[:, : x.query.shape[1]]


def _groups_of_blocks(x: AttentionOperands, options: AttentionOptions) -> list[tuple[range, int]]:
    """Groups the blocks of queries, each group with its reach: how many consecutive keys one of its blocks needs.

    A loop needs one static reach for all its blocks. Causal attention has several groups, so that early queries skip
    the late keys.
    """
    queries, keys = x.lengths
    blocks = round_up(queries, BLOCK) // BLOCK
    # Keys can be skipped only if every query sees at least itself. A mask or a bias may hide all keys from a query,
    # which then takes the mean over all the values. Under a finite fill, any masked key may have weight.
    if x.mask is not None or x.bias is not None or options.fill or queries != keys or options.after is None:
        return [(range(blocks), keys)]
    if options.before is not None:
        return [(range(blocks), min(keys, options.before + BLOCK + options.after))]
    bounds = np.linspace(0, blocks, min(blocks, _CAUSAL_GROUPS) + 1).astype(int).tolist()
    return [(range(start, stop), min(keys, stop * BLOCK + options.after)) for start, stop in itertools.pairwise(bounds)]


def _attend_group(x: AttentionOperands, options: AttentionOptions, blocks: range, reach: int) -> jax.Array:
    """The output for some blocks of queries, each of which needs only `reach` consecutive keys."""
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
            takes_all = reach == keys or array.shape[dim] == 1
            return array if takes_all else lax.dynamic_slice_in_dim(array, first_key, reach, dim)

        key, value = (in_reach(array, 1).astype(dtype) for array in (wide_key, wide_value))
        bias, mask = x.bias if bias is None else bias, x.mask if mask is None else mask
        bias = None if bias is None else in_reach(bias, 3)
        own = x._replace(query=query, key=key, value=value, bias=bias, mask=mask)
        return at_once(own, options, first_query, first_key)

    stacked = BLOCK * jnp.asarray(blocks), by_block(x.query, 1), by_block(x.bias, 2), by_block(x.mask, 2)
    results = lax.map(lambda operands: block(*operands), stacked)
    return lax.collapse(jnp.moveaxis(results, 0, 1), 1, 3)
