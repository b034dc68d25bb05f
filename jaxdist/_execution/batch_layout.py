"""Lays the rows of a global batch out as microbatches for the replicas, with padding where they do not divide.

A *group* is a set of rows that the loss treats as one batch: its means and statistics are taken over them. Usually the
whole batch is one group. Each replica is a group if the replicas have models of their own or the loss names `data`, and
each microbatch is one under `independent_microbatches`. A *part* is one microbatch of one replica.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxdist._common.trees import PyTree, is_threefry
from jaxdist._execution.group_loss import Group
from jaxdist._plans.mesh import DATA, FSDP, STAGE, describe_sizes, shard_axes, shards_of_a_replica
from jaxdist._plans.plan import Plan

ROWS_DIM = 2  # the dim of rows, in a replica's stack of microbatches
_PER_STAGE = 4  # microbatches by default, which leave a fifth of a pipeline's slots idle


class Microbatch(NamedTuple):
    """The examples for one call of the loss, and their `meta` data, such as the key. The arrays may be stacked."""

    batch: PyTree
    meta: PyTree


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """The global batch as `replicas x accumulate x pipelines x pipelined x rows`, in that order, filled with padding.

    Attributes:
        is_real: For each row of the batch as it is given, whether it is an example or a feed's padding.
        replicas: The plan's number of replicas, or 1 if the compiler shards the rows over `data`.
        accumulate: How many stacks of microbatches a replica runs one after another.
        pipelined: The microbatches in a stack, which pass through the pipeline together.
        rows: The rows of a microbatch.
        devices: The devices that share those rows.
        groups: The number of groups: 1, `replicas` or `parts`.
        pipelines: How many pipelines run side by side along `fsdp`. With several, `devices` is 1.
        spare: Extra rows of padding in each microbatch, so that a `shard_map` in the loss can divide the rows.
        keeps_padding: Whether a single group keeps its padding, for the same reason.
        axes: The mesh axes over which a replica shards its rows.
        pads_each_replica: Whether each replica must get an equal slice of the batch. Otherwise padding comes last.
    """

    is_real: tuple[bool, ...]
    replicas: int
    accumulate: int
    pipelined: int
    rows: int
    devices: int
    groups: int = 1
    pipelines: int = 1
    spare: int = 0
    keeps_padding: bool = False
    axes: tuple[str, ...] = (FSDP,)
    pads_each_replica: bool = False

    @property
    def examples(self) -> int:
        return sum(self.is_real)

    @property
    def per_replica(self) -> int:
        """The number of microbatches of one replica."""
        return self.accumulate * self.pipelines * self.pipelined

    @property
    def parts(self) -> int:
        """The number of microbatches of all replicas together."""
        return self.replicas * self.per_replica

    @property
    def is_padded(self) -> bool:
        return self.parts * (self.rows + self.spare) > self.examples

    @property
    def is_compact(self) -> bool:
        """Whether the groups hold no padding. They must be of one length, so those that differ keep theirs."""
        if self.keeps_padding or self.groups == 1:
            return not self.keeps_padding
        return self.groups == self.replicas and len(set((self._sources.reshape(self.groups, -1) >= 0).sum(1))) == 1

    @property
    def group_rows(self) -> int:
        return (self.examples if self.is_compact else self.parts * self.rows) // self.groups

    def describe(self) -> str:
        sizes = {DATA: self.replicas, " x ".join(self.axes): self.pipelines * self.devices}
        return describe_sizes(sizes | {"accumulate": self.accumulate, "microbatches": self.pipelined})

    def whole(self, devices: int) -> "BatchLayout":
        """The layout with one microbatch for each group. A single group is sharded over all these `devices`."""
        whole = dataclasses.replace(self, accumulate=1, pipelined=1, rows=self.group_rows)
        return dataclasses.replace(whole, replicas=1, devices=devices) if self.groups == 1 else whole

    @functools.cached_property
    def real_rows(self) -> np.ndarray:
        """`[parts, rows + spare]`: which rows of the microbatches are examples."""
        return np.pad(self._sources.reshape(self.parts, self.rows) >= 0, [(0, 0), (0, self.spare)])

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """`[parts, rows + spare]`: the index of each row of the microbatches within its group."""
        ranks = np.maximum(np.cumsum(self._sources >= 0) - 1, 0)
        positions = (ranks if self.is_compact else np.arange(len(ranks))) % self.group_rows
        return np.pad(positions.reshape(self.parts, self.rows), [(0, 0), (0, self.spare)], "edge")

    def grouped(self, batch: ArrayTree, key: jax.Array) -> Microbatch:
        """The groups, stacked on a first dim. Padding repeats an example, since zeros could give NaN."""
        per_replica, index = max(1, self.groups // self.replicas), np.arange(self.groups)
        # A mapped `unsafe_rbg` would give all groups the first one's key.
        fold_in = jax.vmap(jax.random.fold_in if is_threefry(key) else sequential_vmap(jax.random.fold_in))
        group = Group(fold_in(fold_in(jnp.broadcast_to(key, index.shape), index // per_replica), index % per_replica))
        group = group._replace(number=None if self.groups == 1 and self.is_compact else jnp.asarray(index))
        if self.is_compact:
            sources = np.flatnonzero(self.is_real).reshape(self.groups, -1)
        else:
            by_group = self._sources.reshape(self.groups, -1)
            is_real, latest = by_group >= 0, by_group.max(1, keepdims=True)
            sources = np.where(is_real, by_group, np.where(latest >= 0, latest, by_group.max()))
            is_partly_padded = (is_real.any(1) != is_real.all(1)).any()
            group = group._replace(is_real=jnp.asarray(is_real) if is_partly_padded else None)
        return Microbatch(jax.tree.map(lambda x: _taken(x, sources), batch), group)

    def microbatches(self, groups: Microbatch) -> Microbatch:
        """The microbatches for a loss that is not split, where each group is one microbatch."""
        has_examples = self.real_rows.any(1)
        meta = groups.meta._replace(has_examples=None if has_examples.all() else jnp.asarray(has_examples))
        return Microbatch(self.by_row(groups.batch), self.by_part(meta))

    def by_row(self, grouped: ArrayTree) -> PyTree:
        """From `[groups, rows, ...]` to the microbatches: `replicas x accumulate x (pipelines x pipelined) x rows`."""
        group = np.arange(self.parts)[:, None] // (self.parts // self.groups)
        members = (group * self.group_rows + self.positions).reshape(*self._stack, -1)
        return jax.tree.map(
            lambda x: lax.with_sharding_constraint(_taken(lax.collapse(x, 0, 2), members), self._spec), grouped
        )

    def by_part(self, stacked: ArrayTree) -> PyTree:
        """Arrays with an entry for each group or each part, repeated and reshaped to one for each microbatch."""

        def for_each_part(x: Any) -> jax.Array:
            repeated = lax.broadcast_in_dim(x, (len(x), self.parts // len(x), *x.shape[1:]), [0, *range(2, x.ndim + 1)])
            return repeated.reshape(*self._stack, *x.shape[1:])

        return jax.tree.map(for_each_part, stacked)

    def in_order(self, stacked: ArrayTree) -> PyTree:
        """Takes results that are stacked like the microbatches back to the batch's order, with one row for each."""
        return jax.tree.map(lambda x: self._examples_among(lax.collapse(x, 0, 4), self.real_rows), stacked)

    def from_groups(self, rows: jax.Array) -> jax.Array:
        """Takes the rows of all the groups, end to end, back to the batch's order."""
        return self._examples_among(rows, np.ones(self.examples) if self.is_compact else self._sources >= 0)

    def _examples_among(self, rows: jax.Array, is_example: np.ndarray) -> jax.Array:
        slots = np.zeros(len(self.is_real), int)
        slots[np.flatnonzero(self.is_real)] = np.flatnonzero(is_example)
        return _taken(rows, slots)

    def row_axes(self, mesh: jax.sharding.Mesh) -> tuple[str, ...]:
        """The mesh axes over which the rows of a microbatch are sharded."""
        return (DATA, *self.axes) if self.replicas < mesh.shape[DATA] else self.axes

    @property
    def _stack(self) -> tuple[int, int, int]:
        return self.replicas, self.accumulate, self.pipelines * self.pipelined

    @property
    def _spec(self) -> jax.P:
        if self.pipelines > 1:
            return jax.P(DATA, None, FSDP)
        return jax.P(DATA, None, None, self.axes) if self.replicas > 1 else jax.P(None, None, None, (DATA, *self.axes))

    @functools.cached_property
    def _sources(self) -> np.ndarray:
        """For each row of the microbatches without their spare ones, its row in the batch, or -1 for padding."""
        slots = self.parts * self.rows
        if slots == self.examples:
            return np.flatnonzero(self.is_real)
        sources = np.where(self.is_real, np.arange(len(self.is_real)), -1)
        slices = self.replicas if self.pads_each_replica else 1
        by_slice = np.pad(sources, (0, -len(sources) % slices), constant_values=-1).reshape(slices, -1)
        return np.pad(by_slice, [(0, 0), (0, slots // slices - by_slice.shape[1])], constant_values=-1).ravel()


def _taken(x: jax.Array, rows: np.ndarray) -> jax.Array:
    """`x[rows]`, which moves nothing if those are its first rows in order."""
    if np.array_equal(rows.ravel(), np.arange(rows.size)):
        return jnp.reshape(x[: rows.size], rows.shape + x.shape[1:])
    return jnp.take(x, rows, axis=0, mode="clip")


def lay_out_batch(
    is_real: tuple[bool, ...], plan: Plan, accumulate: int, *, pipelined: bool, training: bool
) -> BatchLayout:
    """The layout that the settings ask for. Evaluation splits only to save memory, so it takes counts that divide."""
    replicas, fsdp = plan.replicas, shards_of_a_replica(plan.mesh.shape)
    replica_rows = math.ceil(len(is_real) / (replicas * fsdp)) * fsdp
    stacks = accumulate if training else math.gcd(accumulate, replica_rows)
    stack_rows = math.ceil(replica_rows / stacks)
    if not pipelined:
        microbatches = 1
    elif plan.microbatches is None:
        microbatches = _default_microbatches(stack_rows, fsdp, plan.mesh.shape[STAGE])
    else:
        microbatches = plan.microbatches if training else math.gcd(plan.microbatches, stack_rows)
    rows = math.ceil(stack_rows / microbatches)
    return BatchLayout(is_real, replicas, stacks, microbatches, rows, fsdp, axes=shard_axes(plan.mesh.shape))


def _default_microbatches(rows: int, fsdp: int, stages: int) -> int:
    def fits(count: int) -> bool:
        needs_no_padding = rows % count == 0
        keeps_devices_even = max(1, rows // fsdp) % count == 0
        return needs_no_padding and keeps_devices_even

    return max(filter(fits, range(1, _PER_STAGE * stages + 1)))
