"""Sends each token to its experts and back, with static shapes and without dropping any.

Each of a token's choices is one row, and the rows are routed into bins at two levels: to a device along `expert`, and
on that device to an expert. Both levels work in the same two phases:

- The first pass has as many blocks as there are bins, each with room for a little more than a bin's even share. Between
  devices it is a single all-to-all. For the experts, `expert_blocks.py` runs it, and saves its residuals.
- The rows that it does not take go through a loop, which runs as often as the router's skew requires.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._analysis.kernel_calls import OVERFLOW
from jaxdist._collectives.axes import compiler_axes, mapped_axes
from jaxdist._common.trees import floats, upcast, with_floats
from jaxdist._kernels import expert_blocks
from jaxdist._kernels.expert_blocks import Arrays, ExpertWeights, add_to_expert, as_cotangents, largest_under_vmap
from jaxdist._kernels.expert_exchange import exchange, exchange_labels
from jaxdist._kernels.operands import (
    can_use_shard_map,
    device_count,
    free_axes,
    on_shards,
    pad_to,
    platform,
    round_up,
    token_axes,
    wide_type,
)
from jaxdist._plans.mesh import BATCH_AXES, EXPERT, MODEL, SEQUENCE


class Expert(NamedTuple):
    """An expert's function. `run(weights, rows)` takes one expert's weights, and gives a `result` for each row."""

    run: Callable[[ExpertWeights, jax.Array], jax.Array]
    result: jax.ShapeDtypeStruct


def dispatch_and_combine(
    expert: Expert, weights: ExpertWeights, tokens: jax.Array, choices: jax.Array, gates: jax.Array
) -> jax.Array:
    """For each token, the sum of its experts' outputs, weighted by the gates. A choice out of range adds nothing."""
    if not (compiler_axes() and can_use_shard_map()):
        return _on_a_device(expert, (), weights, tokens, choices, gates)
    token_shape, axes_by_dim = choices.shape[:-1], token_axes(choices.shape[:-1])
    if not free_axes(SEQUENCE) or (free_axes(*BATCH_AXES) and not any(axes_by_dim[:1])):
        tokens, choices, gates = (x.reshape(-1, x.shape[-1]) for x in (tokens, choices, gates))
        axes_by_dim = [free_axes(*BATCH_AXES, SEQUENCE)]
    lengths = choices.shape[:-1]
    for dim, axes in enumerate(axes_by_dim):
        size = round_up(lengths[dim], device_count(axes))
        tokens, choices, gates = pad_to(tokens, dim, size), pad_to(choices, dim, size, -1), pad_to(gates, dim, size)

    if free_axes(MODEL) and not free_axes(EXPERT):
        output = _with_sharded_matrices(expert, weights, axes_by_dim[0] if axes_by_dim else (), tokens, choices, gates)
    else:
        expert_axes, spec = free_axes(EXPERT, MODEL), jax.P(*axes_by_dim)
        # A gradient is summed over each axis that its spec leaves out, and even a sum over one device is a copy.
        unit_axes = tuple(axis for axis, size in jax.sharding.get_abstract_mesh().shape.items() if size == 1)
        expert_spec = jax.P((*expert_axes, *(axis for axis in unit_axes if axis not in mapped_axes())))
        in_specs = ExpertWeights(expert_spec, jax.P()), spec, spec, spec  # type: ignore[arg-type]

        def on_device(*operands: Any) -> jax.Array:
            return _on_a_device(expert, expert_axes, *operands)[None]

        run = on_shards(on_device, in_specs, jax.P(free_axes(MODEL), *axes_by_dim))
        output = run(weights, tokens, choices, gates).sum(0)
    return output[tuple(map(slice, lengths))].reshape(*token_shape, -1)


def _with_sharded_matrices(
    expert: Expert, weights: ExpertWeights, axes: tuple[str, ...], *per_token: jax.Array
) -> jax.Array:
    """Runs the experts when `model` shards their matrices, which only the compiler can do.

    That rules out a `shard_map`, so a `vmap` keeps each device's tokens apart.
    """
    shards = (x.reshape(device_count(axes), -1, *x.shape[1:]) for x in per_token)
    run = functools.partial(_on_a_device, expert, (), weights)
    return lax.collapse(jax.vmap(run, spmd_axis_name=axes or None)(*shards), 0, 2)


def _on_a_device(
    expert: Expert,
    axes: tuple[str, ...],
    weights: ExpertWeights,
    tokens: jax.Array,
    choices: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    """Routes one device's tokens. The experts are sharded over `axes`.

    The devices along `model` all have the same tokens, so each handles only the choices of its own experts.
    """
    rows = tokens.reshape(-1, tokens.shape[-1])
    count = len(weights.own[0])  # of this device's experts
    devices, model_size = (lax.axis_size(axis) if axis in axes else 1 for axis in (EXPERT, MODEL))
    owners, labels = jnp.divmod(choices.ravel(), count)
    is_ours = (choices.ravel() >= 0) & (owners < devices * model_size)
    is_ours &= owners % model_size == (lax.axis_index(MODEL) if model_size > 1 else 0)
    labels = jnp.where(is_ours, labels, count)

    by_expert = _by_expert(expert, count, choices.size / model_size)
    if devices == 1:
        results = _route(by_expert, weights, rows, labels, labels)
    else:
        by_device = _by_device(by_expert, devices, choices.size / model_size)
        results = _route(by_device, weights, rows, jnp.where(is_ours, owners // model_size, devices), labels)
    results = results.reshape(*choices.shape, -1).astype(wide_type(results))
    return (results * gates[..., None]).sum(-2)


class _RoutingLevel(NamedTuple):
    """One level of routing, whose bins are either devices or experts.

    Attributes:
        capacity: The rows of a block in the first pass.
        loop_capacity: The rows of a block in the overflow loop.
        share_out: Takes the number of rows in each bin, and returns how many blocks of the first pass each bin gets.
        first_pass, in_loop: Compute the results in those two phases. They take the weights, the rows as
            `[blocks, rows, features]`, and each row's label, which is the index of its expert on that expert's device.
        is_exchange: Whether the bins are devices, which all take part in each iteration. Otherwise an iteration serves
            one expert.
    """

    bins: int
    capacity: int
    loop_capacity: int
    share_out: Callable[[jax.Array], jax.Array]
    first_pass: Callable[[ExpertWeights, jax.Array, jax.Array], jax.Array]
    in_loop: Callable[[ExpertWeights, jax.Array, jax.Array], jax.Array]
    result: jax.ShapeDtypeStruct
    is_exchange: bool


def _capacity_for(rows: float) -> int:
    """Room for this many rows. Accelerators multiply in tiles, so a large capacity is rounded up."""
    return max(1, round_up(math.ceil(rows), 8 if rows >= 128 else 1))


def _by_expert(expert: Expert, count: int, rows: float) -> _RoutingLevel:
    """The level that routes about `rows` rows to the `count` experts of one device."""
    share = rows / count
    capacity, loop_capacity = _capacity_for(share * 9 / 8), _capacity_for(max(share / 4, min(share, 16)))
    on_rows = expert.run

    def by_need(counts: jax.Array) -> jax.Array:
        """A block for each `capacity` rows while blocks last. The loop is cheaper for half a block or less."""
        wanted = (counts + (capacity - 1) // 2) // capacity
        return jnp.diff(jnp.minimum(jnp.cumsum(wanted), count), prepend=0)

    def one_each_or_none(counts: jax.Array) -> jax.Array:
        """A batched matmul runs all blocks or none. The loop is cheaper if they would be over two thirds padding."""
        is_worth_it = 3 * jnp.minimum(counts, capacity).sum() >= count * capacity
        return jnp.full_like(counts, is_worth_it)

    def in_loop(weights: ExpertWeights, packed: jax.Array, labels: jax.Array) -> jax.Array:
        return on_rows(weights, packed[0])[None]

    if platform() == "cpu" and not compiler_axes():
        share_out, first_pass = by_need, functools.partial(expert_blocks.in_turn, on_rows)
    else:
        share_out, first_pass = one_each_or_none, functools.partial(expert_blocks.all_at_once, on_rows)
    return _RoutingLevel(count, capacity, loop_capacity, share_out, first_pass, in_loop, expert.result, False)


def _by_device(by_expert: _RoutingLevel, devices: int, rows: float) -> _RoutingLevel:
    """The level that sends about `rows` rows to the devices, each of which then routes them `by_expert`."""

    def run(level: _RoutingLevel, weights: ExpertWeights, packed: jax.Array, labels: jax.Array) -> jax.Array:
        labels, sent, received = exchange_labels(labels, level.bins, round(rows))
        results = _route(level, weights, lax.collapse(exchange(packed, sent, received), 0, 2), labels, labels)
        return exchange(results.reshape(devices, -1, results.shape[-1]), received, sent)

    # The overflow goes to few experts, and saves no residuals, so it has no use for a first pass.
    first_pass, in_loop = (functools.partial(run, level) for level in (by_expert, by_expert._replace(capacity=0)))
    share = rows / devices
    spare = min(share / 4, share / 16 + 2 * math.sqrt(share))  # over two standard deviations of a random router
    # Each iteration has several exchanges, and adds up a gradient of all weights, so few large ones are fastest. But a
    # TPU, whose links are its limit, would send all of their padding.
    capacity, loop_capacity = _capacity_for(share + spare), _capacity_for(share / 5 if platform() == "tpu" else share)
    return _RoutingLevel(devices, capacity, loop_capacity, jnp.ones_like, first_pass, in_loop, by_expert.result, True)


class _SortedRows(NamedTuple):
    """Where each row stands once the rows are sorted by bin."""

    order: jax.Array  # the rows' indices, sorted by bin
    starts: jax.Array  # where each bin begins in `order`
    counts: jax.Array  # how many rows each bin has
    blocks: jax.Array  # how many blocks of the first pass each bin has
    slots: jax.Array  # for each row, its place in the first pass, or one beyond the end

    def in_first_pass(self, capacity: int) -> jax.Array:
        """The `members` of each block of the first pass. The blocks that no bin has come last, and are empty."""
        positions, ends = jnp.arange(len(self.blocks)), jnp.cumsum(self.blocks)
        bins = jnp.minimum((ends <= positions[:, None]).sum(1), len(ends) - 1)
        members = self.members(bins, (positions - (ends - self.blocks)[bins])[:, None] * capacity, capacity)
        return jnp.where(positions[:, None] < ends[-1], members, len(self.order))

    def members(self, bins: jax.Array, start: Any, size: int) -> jax.Array:
        """The indices of `size` rows of each of these bins, from its `start`-th on. Empty places are out of range."""
        ranks = start + jnp.arange(size)[None]
        indices = jnp.take(self.order, self.starts[bins, None] + ranks, mode="clip")
        return jnp.where(ranks < self.counts[bins, None], indices, len(self.order))

    def packed(
        self, members: jax.Array, rows: jax.Array, labels: jax.Array, no_expert: int
    ) -> tuple[jax.Array, jax.Array]:
        """The rows and the labels at the indices `members`.

        Empty places get a copy of a real row, since zeros could give NaN. If there is none, they get distinct positive
        numbers.
        """
        real = jnp.where(members < len(self.order), members, self.order[0]) // (len(self.order) // len(rows))
        filler = jnp.linspace(0.25, 0.75, rows.shape[-1]).astype(rows.dtype)
        packed = jnp.where(self.counts.any(), jnp.take(rows, real, axis=0, mode="clip"), filler)
        return packed, jnp.take(labels, members, fill_value=no_expert)

    def unpacked(self, packed: jax.Array) -> jax.Array:
        """The results of the first pass in the original order, with zeros for the rows that it did not take."""
        return _take_or_zero(lax.collapse(packed, 0, 2), self.slots)


def _take_or_zero(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(x, indices, axis=0, fill_value=0)


def _route(
    level: _RoutingLevel, weights: ExpertWeights, rows: jax.Array, bins: jax.Array, labels: jax.Array
) -> jax.Array:
    """The result for each entry of `bins`, or zeros where the bin is one beyond the last.

    Each of `rows` has the same number of consecutive entries in `bins` and `labels`, one for each of its choices.
    """
    order = jnp.argsort(bins, stable=True)
    counts = jnp.bincount(bins, length=level.bins + 1)
    starts = jnp.cumsum(counts) - counts
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True) - starts[bins]
    blocks = level.share_out(counts[:-1])
    own_bin = jnp.minimum(bins, level.bins - 1)
    has_room = (bins < level.bins) & (ranks < blocks[own_bin] * level.capacity)
    first_slots = (jnp.cumsum(blocks) - blocks) * level.capacity
    slots = jnp.where(has_room, first_slots[own_bin] + ranks, level.bins * level.capacity)
    return _run_level(level, weights, rows, labels, _SortedRows(order, starts[:-1], counts[:-1], blocks, slots))


def _overflow(
    level: _RoutingLevel, routed: _SortedRows, iteration: Callable[[Any, jax.Array, Any], Any], carry: Any
) -> Any:
    """Loops `carry = iteration(carry, members, expert)` over the rows that the first pass had no room for.

    If the bins are devices, `expert` is None.
    """
    taken = routed.blocks * level.capacity
    # For each bin, its overflow divided by the loop's capacity, rounded up.
    iterations = -(jnp.minimum(taken - routed.counts, 0) // level.loop_capacity)
    ends = jnp.cumsum(iterations)

    def body(index: jax.Array, carry: Any) -> Any:
        if level.is_exchange:
            bins, start = jnp.arange(level.bins), level.capacity + index * level.loop_capacity
            return iteration(carry, routed.members(bins, start, level.loop_capacity), None)
        expert = jnp.minimum((ends <= index).sum(), level.bins - 1)
        start = taken[expert] + (index - ends[expert] + iterations[expert]) * level.loop_capacity
        return iteration(carry, routed.members(expert[None], start, level.loop_capacity), expert)

    total = largest_under_vmap(lax.pmax(iterations.max(), EXPERT) if level.is_exchange else ends[-1])
    with jax.named_scope(OVERFLOW):
        return lax.fori_loop(0, total, body, carry)


def _of_expert(weights: ExpertWeights, expert: jax.Array | None) -> ExpertWeights:
    """One expert's weights, or those of all if `expert` is None."""
    return weights if expert is None else expert_blocks.of_expert(weights, expert)


def _linearized(run: Callable[..., jax.Array], weights: ExpertWeights, packed: jax.Array, labels: jax.Array) -> Any:
    """The result of `run`, and its pullback to the floating-point weights and the rows."""
    return jax.vjp(lambda trained, packed: run(with_floats(weights, trained), packed, labels), floats(weights), packed)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _run_level(
    level: _RoutingLevel, weights: ExpertWeights, rows: jax.Array, labels: jax.Array, routed: _SortedRows
) -> jax.Array:
    return _forward(level, weights, rows, labels, routed)[0]


def _forward(
    level: _RoutingLevel, weights: ExpertWeights, rows: jax.Array, labels: jax.Array, routed: _SortedRows
) -> Any:
    """The first pass saves its residuals. The loop has no static length, so the backward pass recomputes it."""
    no_expert = len(weights.own[0])
    results, pullback = jnp.zeros_like(rows, level.result.dtype, (len(labels), *level.result.shape)), None
    if level.capacity:
        members = routed.in_first_pass(level.capacity)
        packed, pullback = _linearized(level.first_pass, weights, *routed.packed(members, rows, labels, no_expert))
        results = routed.unpacked(packed)

    def iteration(results: jax.Array, members: jax.Array, expert: jax.Array | None) -> jax.Array:
        packed = level.in_loop(_of_expert(weights, expert), *routed.packed(members, rows, labels, no_expert))
        return results.at[members].set(packed, mode="drop")

    return _overflow(level, routed, iteration, results), (pullback, weights, rows, labels, routed)


def _backward(level: _RoutingLevel, residuals: Any, cotangents: jax.Array) -> Any:
    pullback, weights, rows, labels, routed = residuals
    no_expert = len(weights.own[0])
    totals = list(map(jnp.zeros_like, floats(weights)))
    by_row = jnp.zeros_like(rows, shape=(len(labels), rows.shape[1]))
    if level.capacity:
        totals, packed = pullback(_take_or_zero(cotangents, routed.in_first_pass(level.capacity)))
        by_row = routed.unpacked(packed)

    def iteration(carry: tuple[Arrays, jax.Array], members: jax.Array, expert: jax.Array | None) -> Any:
        own_weights = _of_expert(weights, expert)
        _, pullback = _linearized(level.in_loop, own_weights, *routed.packed(members, rows, labels, no_expert))
        totals, by_row = carry
        terms, packed = pullback(_take_or_zero(cotangents, members))
        totals = list(map(jnp.add, totals, terms)) if expert is None else add_to_expert(weights, totals, terms, expert)
        return totals, by_row.at[members].set(packed, mode="drop")

    # Many iterations may add to one expert's gradient, and a sum in a half type would stall.
    totals, by_row = _overflow(level, routed, iteration, (list(map(upcast, totals)), by_row))
    by_row = by_row.reshape(len(rows), -1, rows.shape[1]).sum(1)
    return as_cotangents(weights, totals), by_row, None, None


_run_level.defvjp(_forward, _backward)
