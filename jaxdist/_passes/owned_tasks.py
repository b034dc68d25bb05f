"""Runs the tasks of one phase of an optimizer's matrix work, each on the one device that owns it.

Alike tasks form a stack, which is dealt out to the devices. Each device then loops over its own entries, with whole
matrices and no collective, and the results go back.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.matrix_work import Cost, cost_of
from jaxdist._collectives.axes import mapped_axes
from jaxdist._collectives.deal import Deal, even_out, pad_first_dim
from jaxdist._common.trees import nbytes
from jaxdist._passes.entries import for_one_entry
from jaxdist._passes.replay import run_with_new_types
from jaxdist._plans.mesh import DATA, EXPERT, FSDP, MODEL, SEQUENCE, STAGE, devices_on
from jaxdist._plans.specs import AxesByDim, spec_of

# A dim that several axes shard has them in the reverse of this order.
DEALING_ORDER = DATA, SEQUENCE, EXPERT, FSDP, STAGE, MODEL

# A task is left alone unless it takes this many FLOPs, as Muon does from about 100 x 100 on, and this many for each
# byte that would travel.
SMALLEST_TASK, FLOPS_PER_BYTE = 2**24, 128
# Matmuls that the compiler shards take this many times their share, since each waits for an all-reduce.
_SHARDED_SLOWDOWN = 3

Arrays = list[jax.Array]


class _Level(NamedTuple):
    """One dim along which a task is a stack of smaller ones, such as the layers or the experts."""

    length: int
    axes: tuple[str, ...]  # those that shard it. Their devices have different matrices already.
    operand_dims: Sequence[int | None]
    result_dims: Sequence[int]


@dataclasses.dataclass(frozen=True)
class TaskKind:
    """What alike tasks share.

    Attributes:
        jaxpr: The work on one matrix.
        operands, results: How that jaxpr's arrays are sharded outside the task.
        levels: The stacks that have been taken apart to get it, from the outermost in.
    """

    jaxpr: Jaxpr
    operands: Sequence[AxesByDim]
    results: Sequence[AxesByDim]
    levels: tuple[_Level, ...] = ()

    def for_one_matrix(self) -> "TaskKind":
        """The same work, with every stack of independent matrices taken apart."""
        lead, aval = max(enumerate(self.jaxpr.in_avals), key=lambda pair: pair[1].size)
        candidates = [dim for dim, length in enumerate(aval.shape) if length > 1]
        for dim in candidates if len(candidates) > 2 else ():
            if entry := for_one_entry(self.jaxpr, lead, dim):
                level = _Level(aval.shape[dim], self.operands[lead][dim], entry.argument_dims, entry.result_dims)
                operands = [_without(*pair, level.axes) for pair in zip(self.operands, level.operand_dims, strict=True)]
                results = [_without(*pair, level.axes) for pair in zip(self.results, level.result_dims, strict=True)]
                return TaskKind(entry.jaxpr, [*operands, []], results, (*self.levels, level)).for_one_matrix()
        return self

    def with_even_shards(self, sizes: Mapping[str, int]) -> "TaskKind":
        """The same, without the axes that do not divide their dims, which a `shard_map` would refuse."""

        def even(dims: AxesByDim, aval: Any) -> AxesByDim:
            return [() if n % devices_on(axes, sizes) else axes for axes, n in zip(dims, aval.shape, strict=True)]

        operands, results = map(even, self.operands, self.jaxpr.in_avals), map(even, self.results, self.jaxpr.out_avals)
        return dataclasses.replace(self, operands=list(operands), results=list(results))

    @functools.cached_property
    def run(self) -> Callable[[Arrays], Arrays]:
        """The work on one matrix, for use in a `shard_map`. All the branches that have it share one trace."""
        return jax.jit(functools.partial(run_with_new_types, self.jaxpr))

    @functools.cached_property
    def cost(self) -> Cost:
        return cost_of(self.jaxpr.eqns)

    @property
    def is_worth_sending(self) -> bool:
        sent = sum(map(nbytes, (*self.jaxpr.in_avals, *self.jaxpr.out_avals)))
        return self.cost.total >= max(SMALLEST_TASK, FLOPS_PER_BYTE * sent)

    def local_lengths(self, sizes: Mapping[str, int]) -> list[int]:
        """For each level, how many entries one device has. A length that does not divide is padded."""
        return [math.ceil(level.length / devices_on(level.axes, sizes)) for level in self.levels]

    def deals(self, tasks: int, sizes: Mapping[str, int]) -> list[Deal]:
        """The ways to deal out the matrices of this many tasks, along the axes whose devices have the same ones."""
        taken = {axis for level in self.levels for axis in level.axes}
        sharing = {axis: size for axis, size in sizes.items() if axis not in taken}
        return Deal.choices(tasks * math.prod(self.local_lengths(sizes)), sharing)

    def cost_without_owner(self, sizes: Mapping[str, int]) -> float:
        """What one matrix costs each device if the compiler shards its work."""
        shards = max(devices_on(jax.tree.leaves(dims), sizes) for dims in (*self.operands, *self.results))
        return min(1, _SHARDED_SLOWDOWN / shards) * self.cost.matmuls + self.cost.decompositions

    def stacked_operands(self, operands: Arrays, sizes: Mapping[str, int]) -> Arrays:
        """A task's operands, with a leading dim for each level."""
        for depth, (level, local) in enumerate(zip(self.levels, self.local_lengths(sizes), strict=True)):
            indices = lax.broadcasted_iota(jnp.int32, (*operands[0].shape[:depth], level.length), depth)
            moved = [
                jnp.repeat(jnp.expand_dims(x, depth), level.length, depth)
                if dim is None
                else jnp.moveaxis(x, depth + dim, depth)
                for x, dim in zip(operands, level.operand_dims, strict=True)
            ]
            padding = [(0, 0)] * depth + [(0, local * devices_on(level.axes, sizes) - level.length)]
            operands = [jnp.pad(x, padding + [(0, 0)] * (x.ndim - depth - 1)) for x in (*moved, indices)]
        return operands

    def unstacked_results(self, results: Arrays) -> Arrays:
        """The reverse of `stacked_operands`, for a task's results."""
        for depth, level in reversed(list(enumerate(self.levels))):
            trimmed = (lax.slice_in_dim(x, 0, level.length, axis=depth) for x in results)
            results = [jnp.moveaxis(x, depth, depth + dim) for x, dim in zip(trimmed, level.result_dims, strict=True)]
        return results

    def specs(self, arrays: Sequence[AxesByDim]) -> list[jax.P]:
        """The specs of the `operands` or the `results` when they are stacked."""
        return [spec_of([*(level.axes for level in self.levels), *dims]) for dims in arrays]


def _without(dims: AxesByDim, dropped: int | None, axes: tuple[str, ...]) -> AxesByDim:
    return [tuple(axis for axis in own if axis not in axes) for dim, own in enumerate(dims) if dim != dropped]


class Assignment:
    """Gives each matrix an owner, so that the busiest device has as little to do as can be found.

    Args:
        kinds: Each kind of task, with the number of tasks of that kind.
        sizes: The axes whose devices all need the same results, with their sizes.
    """

    def __init__(self, kinds: Sequence[tuple[TaskKind, int]], sizes: Mapping[str, int]) -> None:
        self._kinds, self._sizes = [kind for kind, _ in kinds], sizes
        self._axes = [axis for axis in DEALING_ORDER if axis in sizes]
        choices = [kind.deals(tasks, {axis: sizes[axis] for axis in self._axes}) for kind, tasks in kinds]
        self._deals = even_out(choices, [kind.cost.total for kind in self._kinds], self._axes)
        self._loads, self._unowned_load = np.zeros([sizes[axis] for axis in self._axes]), 0.0
        for kind, deal in zip(self._kinds, self._deals, strict=True):
            self._loads += kind.cost.total * deal.counts(self._axes)
            self._unowned_load += deal.entries * kind.cost_without_owner(sizes)

    @property
    def is_faster(self) -> bool:
        """Whether this beats leaving the work to the compiler. It does not if one matrix has most of it."""
        return float(self._loads.max()) < 0.9 * self._unowned_load

    def run(self, operands: Sequence[Sequence[Arrays]]) -> list[list[Arrays]]:
        """For each kind and each of its tasks, the results, given the operands."""
        kinds, sizes = self._kinds, self._sizes
        stacked = [
            [kind.stacked_operands(x, sizes) for x in tasks] for kind, tasks in zip(kinds, operands, strict=True)
        ]
        counts = [len(tasks) for tasks in operands]
        is_bound = {axis: axis in mapped_axes() for axis in self._axes}
        # A `shard_map` within another cannot ask for a device's position, so it is given that.
        positions = {x: lax.axis_index(x)[None] if is_bound[x] else jnp.arange(sizes[x]) for x in self._axes}
        on_device = self._on_device
        if free_axes := set(jax.sharding.get_abstract_mesh().axis_names) - set(mapped_axes()):
            on_device = jax.shard_map(
                on_device,
                in_specs=(
                    [[kind.specs(kind.operands)] * count for kind, count in zip(kinds, counts, strict=True)],
                    {axis: jax.P() if is_bound[axis] else jax.P(axis) for axis in self._axes},
                ),
                out_specs=[[kind.specs(kind.results)] * count for kind, count in zip(kinds, counts, strict=True)],
                axis_names=free_axes,
                check_vma=False,
            )
        results = on_device(stacked, positions)
        return [list(map(kind.unstacked_results, tasks)) for kind, tasks in zip(kinds, results, strict=True)]

    def _on_device(self, operands: list[list[Arrays]], positions: dict[str, jax.Array]) -> list[list[Arrays]]:
        positions = {axis: x[0] for axis, x in positions.items()}
        hands = []
        for kind, deal, tasks in zip(self._kinds, self._deals, operands, strict=True):
            stacks = (lax.collapse(jnp.stack(xs), 0, 1 + len(kind.levels)) for xs in zip(*tasks, strict=True))
            hands.append([deal.hand_out(x, dims, positions) for x, dims in zip(stacks, kind.operands, strict=True)])

        # One branch holds all of a device's work. With a collective between two kinds, each would wait for its slowest.
        counts = np.stack([np.broadcast_to(deal.counts(self._axes), self._loads.shape) for deal in self._deals], -1)
        variants, chosen = np.unique(counts.reshape(-1, len(self._deals)), axis=0, return_inverse=True)
        own = jnp.asarray(chosen.reshape(self._loads.shape), jnp.int32)[tuple(positions[x] for x in self._axes)]
        hands = lax.switch(own, [functools.partial(self._work, variant) for variant in variants.tolist()], hands)

        results = []
        for kind, deal, hand, tasks in zip(self._kinds, self._deals, hands, operands, strict=True):
            lengths = len(tasks), *kind.local_lengths(self._sizes)
            stacks = (deal.collect(x, dims, positions) for x, dims in zip(hand, kind.results, strict=True))
            by_result = [lax.unstack(x.reshape(lengths + x.shape[1:])) for x in stacks]
            results.append(list(map(list, zip(*by_result, strict=True))))
        return results

    def _work(self, counts: Sequence[int], hands: list[Arrays]) -> list[Arrays]:
        """Runs the first `counts` entries of each hand. The others are padding, and give zeros."""

        def of_kind(kind: TaskKind, count: int, hand: Arrays) -> Arrays:
            results: Any = [jnp.zeros((0, *x.shape), x.dtype) for x in kind.jaxpr.out_avals]
            if count:
                results = lax.map(kind.run, [x[:count] for x in hand])
            return [pad_first_dim(x, len(hand[0])) for x in results]

        return list(map(of_kind, self._kinds, counts, hands))
