"""Moving arrays between a pipeline's stages.

The schedule's code runs in two settings. If `stage` is a manual axis of a `shard_map`, each device runs its own stage.
Otherwise the code runs all stages under a `vmap`, and the compiler shards it. What differs between stages then has a
first dim of stages. `Stages` hides the difference.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxdist._collectives.axes import mapped_axes
from jaxdist._common.trees import PyTree
from jaxdist._plans.layers import slots_for
from jaxdist._plans.mesh import STAGE

FIRST, LAST = 0, -1
Pair = tuple[PyTree, PyTree]


class Stages(NamedTuple):
    """The stages that this code runs: the device's own, or all of them.

    Attributes:
        total: The number of stages in the pipeline.
        names_axis: Whether the `vmap` may put `stage` into the specs of the model's own `shard_map`s and constraints.
        pipelines: How many such pipelines run side by side along `fsdp`.
    """

    total: int
    names_axis: bool
    pipelines: int

    @property
    def is_manual(self) -> bool:
        return STAGE in mapped_axes()

    @property
    def ids(self) -> jax.Array:
        return lax.axis_index(STAGE) if self.is_manual else jnp.arange(self.total)

    def zeros(self, shapes: PyTree) -> PyTree:
        """For each stage, zeros in these shapes."""
        return jax.tree.map(lambda x: jnp.zeros((*self.ids.shape, *x.shape), x.dtype), shapes)

    def each(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Calls `fn` for each stage."""
        if self.is_manual:  # Without a `vmap`, a branch that is not taken costs nothing.
            return fn(*args)
        try:
            if self.names_axis:
                # With an axis name, JAX may fail on a `check_vma` `shard_map` that has a `vmap` of its own. Any other
                # error is raised again below.
                with contextlib.suppress(ValueError):
                    return on_stages(jax.vmap(fn, spmd_axis_name=STAGE)(*args))
            return on_stages(jax.vmap(fn)(*args))
        except NotImplementedError as error:
            raise ValueError(
                f"Under this plan the stages are mapped by vmap, which fails on a layer: {error}. Call that operation "
                "as a plain function or in a jax.shard_map, or use a plan with only data and stage."
            ) from error

    def when(self, is_busy: jax.Array, fn: Callable[[], Pair], x: PyTree, buffers: PyTree) -> Pair:
        """A branch within `each`: `fn()` if `is_busy`, and otherwise `(x, buffers)`.

        `fn` returns a new `x`, and `buffers` with a row updated. Under the `vmap` it runs in any case. Only `x` is then
        selected, since selecting the buffers would copy them, so `fn` must leave nothing harmful in them.
        """
        if self.is_manual:
            return lax.cond(is_busy, fn, lambda: (x, buffers))
        new, buffers = fn()
        return optax.tree.where(is_busy, new, x), buffers

    def shift(self, tree: PyTree, by: int, *, wraps_around: bool) -> PyTree:
        """Sends each stage's entry to the stage `by` further on. A stage with no sender gets values it must ignore."""
        if not self.is_manual:
            return on_stages(jax.tree.map(lambda x: jnp.roll(x, by, 0), tree))
        senders = [stage for stage in range(self.total) if wraps_around or 0 <= stage + by < self.total]
        return lax.ppermute(tree, STAGE, [(stage, (stage + by) % self.total) for stage in senders])

    def at(self, end: int, tree: PyTree) -> PyTree:
        """What the `FIRST` or the `LAST` stage has of `tree`, for use in a branch that only that stage takes."""

        def one(x: jax.Array) -> jax.Array:
            # A sum is one all-reduce. For an index, the compiler would gather the entries of all stages.
            is_summed = x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.inexact)
            return jnp.where(_is_stage(x, end), x, 0).sum(0, x.dtype) if is_summed else x[end]

        return tree if self.is_manual else jax.tree.map(one, tree)

    def set(self, end: int, tree: PyTree, new: PyTree) -> PyTree:
        """`tree` with `new` at the `FIRST` or `LAST` stage. A select moves no rows, as an indexed update would."""
        if self.is_manual:
            return new
        return jax.tree.map(lambda x, y: jnp.where(_is_stage(x, end), jnp.broadcast_to(y, x.shape), x), tree, new)

    def constrain(self, tree: PyTree, spec: jax.P) -> PyTree:
        return tree if self.is_manual else lax.with_sharding_constraint(tree, spec)

    def sum(self, tree: PyTree) -> PyTree:
        """The sum over the stages of what the first and the last have accumulated."""
        return lax.psum(tree, STAGE) if self.is_manual else tree


def _is_stage(x: jax.Array, stage: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, 0) == stage % len(x)


def on_stages(tree: PyTree) -> PyTree:
    """Shards the first dim of each leaf over `stage`, and leaves the others to the compiler."""
    return jax.tree.map(lambda x: lax.with_sharding_constraint(x, first_dim(STAGE, x)), tree)


def first_dim(axis: str | None, x: jax.Array) -> jax.P:
    """A spec that shards the first dim of `x` over `axis`, and leaves the others unconstrained."""
    return jax.P(axis, *[jax.P.UNCONSTRAINED] * (x.ndim - 1))


def entry(tree: PyTree, index: jax.Array) -> PyTree:
    """A row of each leaf. With no arithmetic on the index, XLA sees when a row is updated in place."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False), tree)


def with_entry(tree: PyTree, index: jax.Array, new: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0, allow_negative_indices=False), tree, new
    )


def assign_layers(depth: int, stages: int, chunks: int, extra: int = 0, lead: int = 0) -> np.ndarray:
    """`[stages, chunks, length]`: the index of the layer at each place, or -1 where the place is empty.

    Stages in lockstep wait for the fullest, so it costs no time to fill the early ones first. That matches the order of
    a padded stack, and leaves room for the output head on the last stage. Each chunk has `extra` more places than it
    needs, and the first `lead` places stay empty.
    """
    if depth < stages * chunks:
        parts = f"stage={stages}" + (f" x chunks={chunks}" if chunks > 1 else "")
        raise ValueError(f"{parts} needs at least {stages * chunks} layers, but the model has {depth}. Use fewer.")
    layers = np.arange(slots_for(depth, stages * chunks) + extra * stages * chunks) - lead
    return np.where((layers >= 0) & (layers < depth), layers, -1).reshape(chunks, stages, -1).swapaxes(0, 1)
