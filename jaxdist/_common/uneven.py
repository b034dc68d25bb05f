"""A batch whose leaves differ in length, or that has no leaves.

The trainer lays out and splits rows, so it takes such a batch apart. The longest leaves count as its rows, and the
others travel with the context, which every microbatch gets whole. The batch is put together again just before the
user's function is called.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdist._common.trees import PyTree, named_leaves


class UnevenContext(NamedTuple):
    """The user's context, and the batch with None in place of the leaves that count as its rows."""

    given: PyTree
    others: PyTree

    @property
    def has_leaves(self) -> bool:
        """Whether the user's batch has any. If not, the rows are stand-ins."""
        return bool(jax.tree.leaves(self.others))


def lengths_of(batch: PyTree) -> dict[str, int]:
    """The length of each leaf, by a name that is fit for a message."""
    return {name: x.shape[0] for name, x in named_leaves({"batch": batch})}


def describe_lengths(batch: PyTree) -> str:
    return ", ".join(f"{name} has {length}" for name, length in lengths_of(batch).items())


def is_uneven(batch: PyTree) -> bool:
    return len({x.shape[0] for x in jax.tree.leaves(batch)}) != 1


def taken_apart(batch: PyTree, context: PyTree, rows: int) -> tuple[PyTree, UnevenContext]:
    """The leaves that have this many `rows`, and a context with the others. Without any leaves, stand-ins for rows."""
    if not jax.tree.leaves(batch):
        return np.zeros(rows, bool), UnevenContext(context, batch)
    others = jax.tree.map(lambda x: None if x.shape[0] == rows else x, batch)
    return jax.tree.map(lambda x: x if x.shape[0] == rows else None, batch), UnevenContext(context, others)


def as_given(rows: PyTree, context: Any) -> tuple[PyTree, PyTree]:
    """The user's batch and context, whether or not they were taken apart."""
    if not isinstance(context, UnevenContext):
        return rows, context
    if not context.has_leaves:
        return context.others, context.given
    batch = jax.tree.map(lambda x, other: other if x is None else x, rows, context.others, is_leaf=lambda x: x is None)
    return batch, context.given
