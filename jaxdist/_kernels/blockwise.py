"""Attention in plain JAX, for a block of queries at a time, so that its memory is linear in the length.

The backward pass computes each block's scores again (Rabe and Staats, 2021, https://arxiv.org/abs/2112.05682).
`attend` leaves that pass to JAX, and so takes every argument and every derivative. `attend_partly` and `gradients`
are the two passes written out, as a vendor's kernel has them, which spares most of the sweeps over the scores.

With the weights `p = exp(scores - normalizer)` of the whole softmax, the gradient of the scores is
`p * (cotangent . value - cotangent . mixed)`, which needs no other keys (Dao et al., 2022, arxiv.org/abs/2205.14135).
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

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


class _Block(NamedTuple):
    """Some queries and the keys in their reach, which begin at these positions.

    Its arrays have the heads first, as the products take them: `[examples, key heads, tokens, features]`. Queries
    that share a key head follow each other along the tokens, so that they are one matrix.
    """

    x: Operands
    options: Options
    group: int
    first_query: jax.Array | int
    first_key: jax.Array | int

    def product(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        """In the type of the queries, with a wide result."""
        left, right = (array.astype(self.x.query.dtype) for array in (left, right))
        return wide_product(subscripts, left, right, self.options.precision)

    def raw_scores(self) -> jax.Array:
        return _capped(self.product("bkqf,bksf->bkqs", self.x.query, self.x.key), self.options)

    def masked(self, scores: jax.Array) -> jax.Array:
        by_head = _masked(self.by_head(scores), self.x, self.options, self.first_query, self.first_key)
        return by_head.reshape(scores.shape)

    def by_head(self, scores: jax.Array) -> jax.Array:
        return scores.reshape(len(scores), scores.shape[1] * self.group, -1, scores.shape[-1])


def at_once(x: Operands, options: Options) -> jax.Array:
    """The formula itself."""
    (examples, queries, heads, _), (_, keys, key_heads, _) = x.query.shape, x.key.shape
    grouped = x.query.reshape(examples, queries, key_heads, heads // key_heads, -1)
    products = wide_product("bqkgf,bskf->bkgqs", grouped, x.key, options.precision)
    scores = _masked(_capped(products.reshape(examples, heads, queries, keys), options), x, options, 0, 0)
    weights = _weights(scores, x, options, 0).astype(x.value.dtype).reshape(examples, key_heads, -1, queries, keys)
    mixed = jnp.einsum("bkgqs,bskf->bqkgf", weights, x.value, precision=options.precision)
    return mixed.reshape(examples, queries, heads, -1)


def _capped(products: jax.Array, options: Options) -> jax.Array:
    cap = options.soft_cap
    return options.scale * products if cap is None else cap * jnp.tanh(options.scale / cap * products)


def _masked(
    scores: jax.Array, x: Operands, options: Options, first_query: jax.Array | int, first_key: jax.Array | int
) -> jax.Array:
    """`scores` is `[examples, heads, queries, keys]`, in at least float32."""
    if x.bias is not None:
        scores += x.bias.astype(scores.dtype)
    seen = visible(x, options, first_query + jnp.arange(scores.shape[2]), first_key + jnp.arange(scores.shape[3]))
    return scores if seen is None else jnp.where(seen, scores, UNSEEN)


def _weights(scores: jax.Array, x: Operands, options: Options, first_query: jax.Array | int) -> jax.Array:
    weights, rate = jax.nn.softmax(scores), options.dropout_rate
    if x.sinks is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - x.sinks[..., None, None])
    if x.seeds is None:
        return weights

    def kept(seed: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), first_query)
        return jax.random.bernoulli(key, 1 - rate, weights.shape[2:])

    return jnp.where(jax.vmap(jax.vmap(kept))(x.seeds), weights / (1 - rate), 0)


def attend(x: Operands, options: Options) -> jax.Array:
    def one(block: _Block) -> tuple[jax.Array, Arrays]:
        scores = block.masked(block.raw_scores())
        weights = _weights(block.by_head(scores), block.x, options, block.first_query).reshape(scores.shape)
        return block.product("bkqs,bksf->bkqf", weights, block.x.value).astype(block.x.query.dtype), ()

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def in_blocks(x: Operands) -> jax.Array:
        # Every block adds to the gradients of the keys and values, and a sum in a half type would stall.
        wide = x._replace(key=x.key.astype(wide_type(x.key)), value=x.value.astype(wide_type(x.value)))
        # A mask or a bias may leave a query nothing, and it then takes a mean over the keys that are hidden.
        return _over_blocks(one, wide, options, skips=x.mask is None and x.bias is None)[0]

    return at_once(x, options) if x.query.shape[1] <= BLOCK else in_blocks(x)


def attend_partly(x: Operands, options: Options) -> Partial:
    def one(block: _Block) -> tuple[Partial, Arrays]:
        scores = block.masked(block.raw_scores())
        largest = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - largest)
        total = weights.sum(-1, keepdims=True)
        return Partial(block.product("bkqs,bksf->bkqf", weights, block.x.value) / total, largest + jnp.log(total)), ()

    mixed, normalizer = _over_blocks(one, x, options)[0]
    return Partial(mixed, normalizer[..., 0])


def gradients(x: Operands, options: Options, whole: Partial, cotangent: jax.Array) -> Arrays:
    def one(block: _Block, cotangent: jax.Array, normalizer: jax.Array, mean: jax.Array) -> tuple[jax.Array, Arrays]:
        scores = block.raw_scores()
        weights = jnp.exp(block.masked(scores) - normalizer)
        slope = options.scale * (1 if options.soft_cap is None else 1 - (scores / options.soft_cap) ** 2)
        d_scores = slope * weights * (block.product("bkqf,bksf->bkqs", cotangent, block.x.value) - mean)
        # With the features first, the product transposes a block of queries and not one of scores.
        d_key = block.product("bkfq,bkqs->bkfs", block.x.query.mT, d_scores)
        d_value = block.product("bkfq,bkqs->bkfs", cotangent.mT, weights)
        return block.product("bkqs,bksf->bkqf", d_scores, block.x.key), (d_key, d_value)

    wide = wide_type(x.query)
    mean = (cotangent.astype(wide) * whole.mixed.astype(wide)).sum(-1, keepdims=True)
    zeros = tuple(jnp.moveaxis(jnp.zeros_like(array, wide), 1, 3) for array in (x.key, x.value))
    d_query, d_keys = _over_blocks(one, x, options, (cotangent, whole.normalizer[..., None], mean), zeros)
    return d_query, *(jnp.moveaxis(array, 3, 1) for array in d_keys)


def _spans(x: Operands, options: Options, *, skips: bool) -> list[tuple[range, int]]:
    """Runs of blocks of queries, each with the number of keys in a row that one of its blocks needs."""
    queries, keys = x.lengths
    blocks = round_up(queries, BLOCK) // BLOCK
    if not skips or queries != keys or options.after is None:
        return [(range(blocks), keys)]
    if options.before is not None:
        return [(range(blocks), min(keys, options.before + BLOCK + options.after))]
    bounds = np.linspace(0, blocks, min(blocks, _CAUSAL_SPANS) + 1).astype(int).tolist()
    return [(range(start, stop), min(keys, stop * BLOCK + options.after)) for start, stop in itertools.pairwise(bounds)]


def _over_blocks(
    fn: Callable[..., tuple[PyTree, Arrays]],
    x: Operands,
    options: Options,
    rows: Arrays = (),
    totals: Arrays = (),
    *,
    skips: bool = True,
) -> tuple[Any, Arrays]:
    """Calls `fn(block, *rows)` for each block of queries. If it `skips`, that has only the keys that they can see.

    The first result of `fn` has a row for each query, and these are joined. Its second has the keys on its last dim,
    and is added to `totals`.
    """
    (examples, queries, heads, _), (_, keys, key_heads, _) = x.query.shape, x.key.shape
    size, group = min(BLOCK, queries), heads // key_heads
    padded = round_up(queries, size)

    def by_block(array: jax.Array) -> jax.Array:
        parted = pad_to(array, 1, padded).reshape(examples, padded // size, size, key_heads, group, -1)
        return lax.collapse(parted.transpose(1, 0, 3, 4, 2, 5), 3, 5)

    def by_token(stack: jax.Array) -> jax.Array:
        parted = stack.reshape(len(stack), examples, key_heads, group, size, -1).transpose(1, 0, 4, 2, 3, 5)
        return parted.reshape(examples, padded, heads, -1)[:, :queries]

    def rows_by_block(array: jax.Array | None) -> jax.Array | None:
        """Of a bias or a mask, unless all queries share one."""
        if array is None or array.shape[2] == 1:
            return None
        return jnp.moveaxis(pad_to(array, 2, padded).reshape(*array.shape[:2], -1, size, array.shape[3]), 2, 0)

    def one(reach: int, totals: Arrays, scanned: Any) -> tuple[Arrays, PyTree]:
        first_query, (query, *own_rows), bias, mask = scanned
        first_key = 0 if options.before is None else jnp.clip(first_query - options.before, 0, keys - reach)

        def in_reach(array: Any, dim: int) -> Any:
            is_whole = array is None or array.shape[dim] in (1, reach)
            return array if is_whole else lax.dynamic_slice_in_dim(array, first_key, reach, dim)

        bias, mask = in_reach(x.bias if bias is None else bias, 3), in_reach(x.mask if mask is None else mask, 3)
        own = x._replace(query=query, key=in_reach(key, 2), value=in_reach(value, 2), bias=bias, mask=mask)
        by_query, by_key = fn(_Block(own, options, group, first_query, first_key), *own_rows)
        pairs = zip(totals, by_key, strict=True)
        return tuple(lax.dynamic_update_slice_in_dim(a, in_reach(a, 3) + b, first_key, 3) for a, b in pairs), by_query

    key, value = x.key.swapaxes(1, 2), x.value.swapaxes(1, 2)
    starts = jnp.arange(0, padded, size)
    stacks = starts, [by_block(array) for array in (x.query, *rows)], rows_by_block(x.bias), rows_by_block(x.mask)
    results = []
    for blocks, reach in _spans(x, options, skips=skips):
        scanned = jax.tree.map(lambda stack, blocks=blocks: stack[blocks.start : blocks.stop], stacks)
        totals, result = lax.scan(jax.checkpoint(functools.partial(one, reach), prevent_cse=False), totals, scanned)
        results.append(result)
    return jax.tree.map(lambda *parts: by_token(jnp.concatenate(parts)), *results), totals
