"""The two ways to divide a model into fragments that are averaged at different steps."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._common.trees import is_inexact, nbytes, with_leaves


class LeafSlice(NamedTuple):
    """The entries `start:stop` of a leaf along one dim."""

    dim: int
    start: int
    stop: int


class Fragment(NamedTuple):
    """A share of the model that has its own rounds. `slices` has its part of each leaf, or None."""

    slices: list[LeafSlice | None]

    def take(self, tree: ArrayTree) -> ArrayTree:
        """This fragment's part of `tree`, in the same structure, with None for the leaves of other fragments."""
        leaves, treedef = jax.tree.flatten(tree)
        parts = (None if span is None else _sliced(x, span) for x, span in zip(leaves, self.slices, strict=True))
        return jax.tree.unflatten(treedef, parts)

    def replace(self, tree: ArrayTree, part: ArrayTree) -> ArrayTree:
        """`tree`, with `part` in the place from which `take` takes it."""
        leaves, treedef = jax.tree.flatten(tree)
        owned = [(index, span) for index, span in enumerate(self.slices) if span]
        for (index, span), new in zip(owned, jax.tree.leaves(part), strict=True):
            x, new = leaves[index], new.astype(leaves[index].dtype)
            if not _covers_leaf(x, span):
                new = lax.dynamic_update_slice_in_dim(x, new, span.start, span.dim)
            leaves[index] = new
        return jax.tree.unflatten(treedef, leaves)


def divide_into_fragments(tree: ArrayTree, count: int) -> list[Fragment]:
    """Lays the leaves end to end and divides them into `count` runs of equal bytes, rounded to whole rows."""
    leaves = jax.tree.leaves(tree)
    sizes = [nbytes(x) if is_inexact(x) else 0 for x in leaves]
    boundaries = np.linspace(0, sum(sizes), count + 1)
    fragments = [Fragment([]) for _ in range(count)]
    for x, size, start in zip(leaves, sizes, np.cumsum([0, *sizes]), strict=False):
        shape = x.shape or (1,)
        # The first dim holds stacked layers and is seldom sharded, so it is preferred where its rows are fine enough.
        has_small_rows = size <= shape[0] * boundaries[1] / 8  # A row is at most an eighth of a fragment.
        dim = 0 if has_small_rows else int(np.argmax(shape))
        share_before = np.clip((boundaries - start) / size, 0, 1) if size else np.zeros(count + 1)
        rows = np.floor(share_before * shape[dim] + 0.5)  # the row of this leaf at which each boundary falls
        for fragment, first, last in zip(fragments, rows, rows[1:], strict=False):
            fragment.slices.append(LeafSlice(dim, int(first), int(last)) if last > first else None)
    return fragments


def _sliced(x: jax.Array, span: LeafSlice) -> jax.Array:
    return x if _covers_leaf(x, span) else lax.slice_in_dim(x, span.start, span.stop, axis=span.dim)


def _covers_leaf(x: jax.Array, span: LeafSlice) -> bool:
    return not x.ndim or span.stop - span.start == x.shape[span.dim]


@dataclasses.dataclass(frozen=True)
class Stripe:
    """Every `count`-th row of every leaf. All stripes have the same shapes, so which one it is may be traced.

    No branch then surrounds the collective of a round, and the compiler is free to start it early. A sharded leaf's
    stripe lies on all of its devices alike.
    """

    count: int
    places: list[tuple[int, jax.Array] | None]  # for each float leaf, the dim of its rows and the stripe's first row

    @classmethod
    def of(cls, model: ArrayTree, index: jax.Array, count: int) -> Self:
        """The stripe with this `index`. Each leaf goes on where the last one ended, so that short leaves take turns."""
        places: list[tuple[int, jax.Array] | None] = []
        rows_so_far = 0
        for x in jax.tree.leaves(model):
            if not (is_inexact(x) and x.size):
                places.append(None)
                continue
            shape = x.shape or (1,)
            dim = min(range(len(shape)), key=lambda dim: (-shape[dim] % count / shape[dim], -shape[dim]))
            places.append((dim, (index - rows_so_far % count) % count))
            rows_so_far += shape[dim]
        return cls(count, places)

    def take(self, tree: ArrayTree) -> ArrayTree:
        """This stripe of `tree`, with None for the leaves that are not floats, and zeros beyond a leaf's end."""

        def taken(x: jax.Array, dim: int, first: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(self._folded(x, dim), first, dim + 1, keepdims=False)

        pairs = zip(jax.tree.leaves(tree), self.places, strict=True)
        return with_leaves(tree, (taken(x, *place) if place else None for x, place in pairs))

    def replace(self, tree: ArrayTree, part: ArrayTree) -> ArrayTree:
        """`tree`, with `part` in the place from which `take` takes it."""
        supply = iter(jax.tree.leaves(part))

        def replaced(x: jax.Array, dim: int, first: jax.Array) -> jax.Array:
            new = lax.dynamic_update_index_in_dim(self._folded(x, dim), next(supply).astype(x.dtype), first, dim + 1)
            rows = jnp.atleast_1d(x).shape[dim]
            return lax.slice_in_dim(lax.collapse(new, dim, dim + 2), 0, rows, axis=dim).reshape(x.shape)

        pairs = zip(jax.tree.leaves(tree), self.places, strict=True)
        return with_leaves(tree, (replaced(x, *place) if place else x for x, place in pairs))

    def _folded(self, x: jax.Array, dim: int) -> jax.Array:
        """`x`, with `dim` padded and divided into two, of which the second counts the stripes."""
        x = jnp.atleast_1d(x)
        padded = jnp.pad(x, [(0, -size % self.count * (i == dim)) for i, size in enumerate(x.shape)])
        return padded.reshape(*x.shape[:dim], -1, self.count, *x.shape[dim + 1 :])
