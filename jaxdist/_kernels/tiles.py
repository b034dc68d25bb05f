"""FlashAttention in plain JAX: a hand-written forward and backward pass, for one tile of the scores at a time.

One loop runs over the tiles that are not masked out (Dao et al., 2022, https://arxiv.org/abs/2205.14135). With the
softmax weights `p = exp(scores - logsumexp)`, the gradient of the scores is `p * (cotangent . value - cotangent .
output)`, which needs no keys from other tiles.

In this file, arrays have their heads first, as the matmuls take them: `[examples, key heads, tokens, features]`. The
queries of all the heads that share a key head are concatenated along the tokens, so that they form one matrix.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._common.trees import PyTree
from jaxdist._kernels.blockwise import BLOCK, capped, masked
from jaxdist._kernels.operands import (
    MASKED_SCORE,
    AttentionOperands,
    AttentionOptions,
    PartialAttention,
    pad_to,
    round_up,
    wide_einsum,
    wide_type,
)
from jaxdist._kernels.residuals import Arrays

T = TypeVar("T")


def attend_partly(x: AttentionOperands, options: AttentionOptions) -> PartialAttention:
    """The forward pass. For each query, it keeps a running output, sum of weights and largest score."""
    grid, wide = _Grid(x, options), wide_type(x.query)
    queries, keys, values = grid.by_queries(x.query), grid.by_keys(x.key), grid.by_keys(x.value)

    def add(sums: Arrays, row: jax.Array, column: jax.Array) -> Arrays:
        output, total, largest = _entry(sums, row)
        scores = grid.masked(grid.scores(_entry(queries, row), _entry(keys, column)), row, column)
        new_largest = jnp.maximum(largest, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
        output = rescale * output + grid.matmul("bkqs,bksf->bkqf", weights, _entry(values, column))
        return _with_entry(sums, row, (output, rescale * total + weights.sum(-1, keepdims=True), new_largest))

    zeros = jnp.zeros_like(queries[..., :1], wide)
    start: Arrays = zeros.repeat(x.value.shape[-1], -1), zeros, zeros + MASKED_SCORE
    output, total, largest = grid.fold(add, start)
    return PartialAttention(grid.by_token(output / total), grid.by_token(largest + jnp.log(total))[..., 0])


def gradients(x: AttentionOperands, options: AttentionOptions, final: PartialAttention, cotangent: jax.Array) -> Arrays:
    """The gradients of the query, the key and the value. `final` is the attention over all the keys."""
    grid, wide = _Grid(x, options), wide_type(x.query)
    mean = (cotangent.astype(wide) * final.output.astype(wide)).sum(-1, keepdims=True)
    rows = [grid.by_queries(array) for array in (x.query, cotangent, final.logsumexp[..., None], mean)]
    columns = [grid.by_keys(array) for array in (x.key, x.value)]

    def add(sums: tuple[jax.Array, Arrays], row: jax.Array, column: jax.Array) -> tuple[jax.Array, Arrays]:
        (query, cotangent, logsumexp, mean), (key, value) = _entry(rows, row), _entry(columns, column)
        scores = grid.scores(query, key)
        weights = jnp.exp(grid.masked(scores, row, column) - logsumexp)
        slope = options.scale * (1 if options.soft_cap is None else 1 - (scores / options.soft_cap) ** 2)
        d_scores = slope * weights * (grid.matmul("bkqf,bksf->bkqs", cotangent, value) - mean)
        d_query = grid.matmul("bkqs,bksf->bkqf", d_scores, key)
        # The gradients of the key and the value have their features first. The matmuls then transpose a tile of
        # queries, and not the larger tile of scores.
        d_keys = tuple(grid.matmul("bkfq,bkqs->bkfs", x.mT, y) for x, y in [(query, d_scores), (cotangent, weights)])
        return _added(sums[0], row, d_query), _added(sums[1], column, d_keys)

    zeros = jnp.zeros_like(rows[0], wide), tuple(jnp.zeros_like(array.mT, wide) for array in columns)
    d_query, d_keys = grid.fold(add, zeros)
    keys = x.key.shape[1]
    return grid.by_token(d_query), *(lax.collapse(d.transpose(1, 0, 4, 2, 3), 1, 3)[:, :keys] for d in d_keys)


class _Grid(NamedTuple):
    """The tiles of one call. A row of tiles shares its queries, and a column shares its keys."""

    x: AttentionOperands
    options: AttentionOptions

    @property
    def sides(self) -> tuple[int, int]:
        """The height and the width of a tile.

        Its area grows in proportion to the length, so memory is linear in the length. A narrow window gets narrow
        tiles.
        """

        def side(length: int) -> int:
            longest = min(math.sqrt(64 * length), max(BLOCK, self.options.before or length))
            count = math.ceil(length / longest) if length > BLOCK else 1
            return round_up(math.ceil(length / count), BLOCK if length >= 8 * BLOCK else 1)

        return side(self.x.lengths[0]), side(self.x.lengths[1])

    def fold(self, add: Callable[[T, jax.Array, jax.Array], T], start: T) -> T:
        """Calls `add(sums, row, column)` for each tile in which a query can see a key, and at least once per row."""
        height, width = self.sides
        before, after = (math.inf if n is None else n for n in (self.options.before, self.options.after))
        rows, columns = (range(math.ceil(n / side)) for n, side in zip(self.x.lengths, self.sides, strict=True))

        def is_seen(row: int, column: int) -> bool:
            first_query, last_query = row * height, (row + 1) * height - 1
            first_key, last_key = column * width, (column + 1) * width - 1
            is_too_early = first_query - last_key > before and column != columns[-1]
            return not is_too_early and first_key - last_query <= after

        tiles = np.array([tile for tile in itertools.product(rows, columns) if is_seen(*tile)], np.int32)
        body = jax.checkpoint(lambda sums, tile: (add(sums, *tile), None), prevent_cse=False)
        return lax.scan(body, start, tuple(tiles.T))[0]

    def by_queries(self, array: jax.Array) -> jax.Array:
        """From `[examples, queries, heads, features]` to a stack with one entry for each row of tiles."""
        (examples, queries, heads, features), height, key_heads = array.shape, self.sides[0], self.x.key.shape[2]
        padded = pad_to(array, 1, round_up(queries, height))
        unflattened = padded.reshape(examples, -1, height, key_heads, heads // key_heads, features)
        return lax.collapse(unflattened.transpose(1, 0, 3, 4, 2, 5), 3, 5)

    def by_token(self, stack: jax.Array) -> jax.Array:
        """The inverse of `by_queries`."""
        unflattened = stack.reshape(*stack.shape[:3], -1, self.sides[0], stack.shape[-1]).transpose(1, 0, 4, 2, 3, 5)
        return lax.collapse(lax.collapse(unflattened, 3, 5), 1, 3)[:, : self.x.lengths[0]]

    def by_keys(self, array: jax.Array) -> jax.Array:
        """From `[examples, keys, key heads, features]` to a stack with one entry for each column of tiles."""
        padded = pad_to(array, 1, round_up(array.shape[1], self.sides[1]))
        return padded.reshape(len(array), -1, self.sides[1], *array.shape[2:]).transpose(1, 0, 3, 2, 4)

    def matmul(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        """An `einsum` with operands in the type of the queries, and a result in at least float32."""
        left, right = (array.astype(self.x.query.dtype) for array in (left, right))
        return wide_einsum(subscripts, left, right, self.options.precision)

    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        return capped(self.matmul("bkqf,bksf->bkqs", query, key), self.options)

    def masked(self, scores: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        """Masks the scores of one tile, including the keys that only pad the last column."""
        (height, width), mask, keys = self.sides, self.x.mask, self.x.lengths[1]
        for dim, first, side in (2, row * height, height), (3, column * width, width):
            if mask is not None and mask.shape[dim] > 1:
                mask = jnp.take(mask, first + jnp.arange(side), dim, mode="clip")
        if keys % width:
            is_key = (column * width + jnp.arange(width) < keys)[None, None, None]
            mask = is_key if mask is None else mask & is_key
        by_head = scores.reshape(len(scores), -1, height, width)
        by_head = masked(by_head, self.x._replace(mask=mask), self.options, row * height, column * width)
        return by_head.reshape(scores.shape)


def _entry(stacks: PyTree, index: jax.Array) -> PyTree:
    take = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(take, stacks)


def _with_entry(stacks: PyTree, index: jax.Array, new: PyTree) -> PyTree:
    put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(put, stacks, new)


def _added(stacks: PyTree, index: jax.Array, more: PyTree) -> PyTree:
    return _with_entry(stacks, index, jax.tree.map(jnp.add, _entry(stacks, index), more))
