"""The stages at hand, and their layers.

Arrays carry a first dim of stages. Where `stage` is split by hand it has length 1; otherwise it has all the stages,
and the compiler splits it. The schedule's code is the same for both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._collectives.axes import mapped_axes
from jaxdist._trees import PyTree, select


class Stages(NamedTuple):
    count: int  # type: ignore[assignment]

    @property
    def by_hand(self) -> bool:
        return "stage" in mapped_axes()

    @property
    def ids(self) -> jax.Array:
        return lax.axis_index("stage")[None] if self.by_hand else jnp.arange(self.count)

    def each(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        if self.by_hand:  # without vmap, a branch that is not taken costs nothing
            return jax.tree.map(lambda x: x[None], fn(*row(args, 0)))
        return on_stages(jax.vmap(fn, spmd_axis_name="stage")(*args))

    def when(self, busy: jax.Array, fn: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
        """A branch within `each`."""
        return lax.cond(busy, fn, lambda: otherwise) if self.by_hand else select(busy, fn(), otherwise)

    def shift(self, tree: PyTree, by: int) -> PyTree:
        if self.by_hand:
            return lax.ppermute(tree, "stage", [(s, (s + by) % self.count) for s in range(self.count)])
        return on_stages(jax.tree.map(lambda x: jnp.roll(x, by, 0), tree))

    def constrain(self, tree: PyTree, spec: jax.P) -> PyTree:
        return tree if self.by_hand else lax.with_sharding_constraint(tree, spec)

    def total(self, tree: PyTree) -> PyTree:
        """The sum of what the stages at hand have added up, and what the others have."""
        return lax.psum(tree, "stage") if self.by_hand else tree


def on_stages(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: lax.with_sharding_constraint(x, jax.P("stage", *[jax.P.UNCONSTRAINED] * (x.ndim - 1))), tree
    )


def row(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index % len(x), keepdims=False), tree)


def put(tree: PyTree, index: jax.Array, new: PyTree, dim: int = 0) -> PyTree:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, dim), tree, new)


def with_row(tree: PyTree, index: int, new: PyTree) -> PyTree:
    """`tree` with `new` for one stage. Unlike an indexed update, a select keeps the other stages' rows in place."""

    def one(x: jax.Array, y: jax.Array) -> jax.Array:
        here = lax.broadcasted_iota(jnp.int32, x.shape, 0) == index % len(x)
        return jnp.where(here, jnp.broadcast_to(y, x.shape), x)

    return jax.tree.map(one, tree, new)


def assign_layers(depth: int, stages: int, chunks: int) -> np.ndarray:
    """The layer in each slot of each chunk of each stage, or -1. The last part has the head, so extras go early."""
    if depth < stages * chunks:
        parts = f"stage={stages}" + (f" x chunks={chunks}" if chunks > 1 else "")
        raise ValueError(f"{parts} needs at least {stages * chunks} layers, but the model has {depth}. Use fewer.")
    table = np.full((chunks * stages, -(-depth // (stages * chunks))), -1)
    for slots, layers in zip(table, np.array_split(np.arange(depth), len(table)), strict=True):
        slots[: len(layers)] = layers
    return table.reshape(chunks, stages, -1).swapaxes(0, 1)


def arrange(layers: PyTree, table: np.ndarray) -> PyTree:
    """Stacked layers by stage, in `table`'s order. An empty slot holds a real layer, since zeros could give NaN."""
    stages, chunks, _ = table.shape

    def one(x: jax.Array) -> jax.Array:
        if table.min() < 0:
            parts = [x[slots[0] : slots.max() + 1] for slots in table.reshape(stages * chunks, -1)]
            filled = [jnp.concatenate([part, part[: table.shape[-1] - len(part)]]) for part in parts]
            return jnp.stack(filled).reshape(stages, -1, *x.shape[1:])
        return x.reshape(chunks, stages, -1, *x.shape[1:]).swapaxes(0, 1).reshape(stages, -1, *x.shape[1:])

    return on_stages(jax.tree.map(one, layers))
