"""Cutting a model into parts of about equal bytes."""

from typing import NamedTuple

import jax
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._trees import is_inexact, nbytes


class Span(NamedTuple):
    dim: int
    start: int
    stop: int


class Fragment(NamedTuple):
    """For each leaf of the model, the span of it that belongs to this fragment, if any."""

    spans: list[Span | None]

    def take(self, tree: ArrayTree) -> ArrayTree:
        """This fragment's part of `tree`, in the same structure, with None for the leaves of other fragments."""
        leaves, treedef = jax.tree.flatten(tree)
        parts = (
            span and (x if _is_whole(x, span) else lax.slice_in_dim(x, span.start, span.stop, axis=span.dim))
            for x, span in zip(leaves, self.spans, strict=True)
        )
        return jax.tree.unflatten(treedef, parts)

    def replace(self, tree: ArrayTree, part: ArrayTree) -> ArrayTree:
        """`tree`, with `part` in the place from which `take` takes it."""
        leaves, treedef = jax.tree.flatten(tree)
        owned = [(index, span) for index, span in enumerate(self.spans) if span]
        for (index, span), new in zip(owned, jax.tree.leaves(part), strict=True):
            x, new = leaves[index], new.astype(leaves[index].dtype)
            leaves[index] = new if _is_whole(x, span) else lax.dynamic_update_slice_in_dim(x, new, span.start, span.dim)
        return jax.tree.unflatten(treedef, leaves)


def cut_into_fragments(tree: ArrayTree, count: int) -> list[Fragment]:
    """Lays the leaves end to end and cuts that line into `count` equal lengths, each at the nearest row."""
    leaves = jax.tree.leaves(tree)
    sizes = [nbytes(x) if is_inexact(x) else 0 for x in leaves]
    cuts, fragments = np.linspace(0, sum(sizes), count + 1), [Fragment([]) for _ in range(count)]
    for x, size, start in zip(leaves, sizes, np.cumsum([0, *sizes]), strict=False):
        shape = x.shape or (1,)
        # The first dim holds stacked layers and is seldom sharded, so it is preferred where its rows are fine enough.
        dim = 0 if size <= shape[0] * cuts[1] / 8 else int(np.argmax(shape))
        rows = np.floor(np.clip((cuts - start) / size, 0, 1) * shape[dim] + 0.5) if size else np.zeros(count + 1)
        for fragment, first, last in zip(fragments, rows, rows[1:], strict=False):
            fragment.spans.append(Span(dim, int(first), int(last)) if last > first else None)
    return fragments


def _is_whole(x: jax.Array, span: Span) -> bool:
    return not x.ndim or span.stop - span.start == x.shape[span.dim]
