"""Takes each token to its experts and back, in static shapes, and drops none.

Rows are sorted into bins: one for each device along `expert`, and on that device one for each expert. A first pass
gives every bin a little more than its even share, and is one all-to-all, or one batched product on the weights as they
lie. Whatever a skewed router leaves over goes through a loop, which runs as often as there is need.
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
from jaxdist._common.trees import cast_like, floats, is_inexact, upcast, with_floats
from jaxdist._kernels.operands import (
    can_split_by_hand,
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

Arrays = list[jax.Array]


class Weights(NamedTuple):
    own: Arrays  # with a first dim of experts
    shared: Arrays


class Expert(NamedTuple):
    """`run(weights, row)` gives an array like `result`, from one expert's weights."""

    run: Callable[[Weights, jax.Array], jax.Array]
    result: jax.ShapeDtypeStruct


def mix(expert: Expert, weights: Weights, tokens: jax.Array, choices: jax.Array, gates: jax.Array) -> jax.Array:
    """For each token, the gated sum of what its experts make of it. A choice that names no expert adds nothing."""
    if not (compiler_axes() and can_split_by_hand()):
        return _on_a_device(expert, (), weights, tokens, choices, gates)
    real, by_token = choices.shape[:-1], token_axes(choices.shape[:-1])
    if not free_axes(SEQUENCE) or (free_axes(*BATCH_AXES) and not any(by_token[:1])):
        tokens, choices, gates = (x.reshape(-1, x.shape[-1]) for x in (tokens, choices, gates))
        by_token = [free_axes(*BATCH_AXES, SEQUENCE)]
    lengths = choices.shape[:-1]
    for dim, axes in enumerate(by_token):
        size = round_up(lengths[dim], device_count(axes))
        tokens, choices, gates = pad_to(tokens, dim, size), pad_to(choices, dim, size, -1), pad_to(gates, dim, size)

    if free_axes(MODEL) and not free_axes(EXPERT):
        mixed = _beside_tensor_splits(expert, weights, by_token[0] if by_token else (), tokens, choices, gates)
    else:
        expert_axes, spec = free_axes(EXPERT, MODEL), jax.P(*by_token)
        # A gradient is summed over each axis that its spec leaves out, and even a sum over one device is a copy.
        idle = tuple(axis for axis, size in jax.sharding.get_abstract_mesh().shape.items() if size == 1)
        of_experts = jax.P((*expert_axes, *(axis for axis in idle if axis not in mapped_axes())))
        in_specs = Weights(of_experts, jax.P()), spec, spec, spec  # type: ignore[arg-type]

        def on_device(*operands: Any) -> jax.Array:
            return _on_a_device(expert, expert_axes, *operands)[None]

        run = on_shards(on_device, in_specs, jax.P(free_axes(MODEL), *by_token))
        mixed = run(weights, tokens, choices, gates).sum(0)
    return mixed[tuple(map(slice, lengths))].reshape(*real, -1)


def _beside_tensor_splits(expert: Expert, weights: Weights, axes: tuple[str, ...], *by_token: jax.Array) -> jax.Array:
    """Only the compiler knows how `model` splits an expert's products, so a `vmap` keeps the devices' tokens apart."""
    shards = (x.reshape(device_count(axes), -1, *x.shape[1:]) for x in by_token)
    run = functools.partial(_on_a_device, expert, (), weights)
    return lax.collapse(jax.vmap(run, spmd_axis_name=axes or None)(*shards), 0, 2)


def _on_a_device(
    expert: Expert, axes: tuple[str, ...], weights: Weights, tokens: jax.Array, choices: jax.Array, gates: jax.Array
) -> jax.Array:
    """`axes` split the experts. The devices along `model` have the same tokens, and each sees to its own experts."""
    rows = tokens.reshape(-1, tokens.shape[-1])
    count, devices, sharers = len(weights.own[0]), *(lax.axis_size(x) if x in axes else 1 for x in (EXPERT, MODEL))
    holders, labels = jnp.divmod(choices.ravel(), count)
    is_ours = (choices.ravel() >= 0) & (holders < devices * sharers)
    is_ours &= holders % sharers == (lax.axis_index(MODEL) if sharers > 1 else 0)
    labels = jnp.where(is_ours, labels, count)

    by_expert = _by_expert(expert, count, choices.size / sharers)
    if devices == 1:
        results = _through(by_expert, weights, rows, labels, labels)
    else:
        by_device = _by_device(by_expert, devices, choices.size / sharers)
        results = _through(by_device, weights, rows, jnp.where(is_ours, holders // sharers, devices), labels)
    results = results.reshape(*choices.shape, -1).astype(wide_type(results))
    return (results * gates[..., None]).sum(-2)


class _Level(NamedTuple):
    """One sorting of rows into bins.

    Attributes:
        capacity, extra: The rows that a bin takes in the first pass, and in each turn of the loop.
        first, later: For those, what becomes of `[bins, rows, features]`, given the weights and the rows' labels.
        is_exchange: Whether the bins are devices, which all take part in each turn. Otherwise a turn is one expert's.
    """

    bins: int
    capacity: int
    extra: int
    first: Callable[[Weights, jax.Array, jax.Array], jax.Array]
    later: Callable[[Weights, jax.Array, jax.Array], jax.Array]
    result: jax.ShapeDtypeStruct
    is_exchange: bool


def _room(rows: float) -> int:
    """Accelerators multiply in tiles, so long runs of rows are rounded up."""
    return max(1, round_up(math.ceil(rows), 8 if rows >= 128 else 1))


def _by_expert(expert: Expert, count: int, rows: float) -> _Level:
    # A CPU is faster on one expert at a time, whose hidden rows then stay in its cache.
    takes_turns = platform() == "cpu" and not compiler_axes()

    def one_expert(shared: Arrays, own: Arrays, rows: jax.Array) -> jax.Array:
        return jax.vmap(expert.run, (None, 0))(Weights(own, shared), rows)

    def first(weights: Weights, packed: jax.Array, labels: jax.Array) -> jax.Array:
        # Only the products' results are saved, and not the float32 insides of the activation between them.
        policy = jax.checkpoint_policies.dots_saveable
        run = functools.partial(jax.checkpoint(one_expert, policy=policy, prevent_cse=not takes_turns), weights.shared)
        return lax.map(lambda x: run(*x), (weights.own, packed)) if takes_turns else jax.vmap(run)(weights.own, packed)

    def later(weights: Weights, packed: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.vmap(one_expert, (None, 0, 0))(weights.shared, weights.own, packed)

    share = rows / count
    capacity, extra = _room(share * 9 / 8), _room(max(share / 4, min(share, 16)))
    return _Level(count, capacity, extra, first, later, expert.result, False)


def _by_device(by_expert: _Level, devices: int, rows: float) -> _Level:
    def run(level: _Level, weights: Weights, packed: jax.Array, labels: jax.Array) -> jax.Array:
        packed, labels = (lax.collapse(lax.all_to_all(x, EXPERT, 0, 0), 0, 2) for x in (packed, labels))
        results = _through(level, weights, packed, labels, labels)
        return lax.all_to_all(results.reshape(devices, -1, results.shape[-1]), EXPERT, 0, 0)

    # What is left over is for few experts, so it would waste a pass over all of them.
    first, later = (functools.partial(run, level) for level in (by_expert, by_expert._replace(capacity=0)))
    share = rows / devices
    spare = min(share / 4, share / 16 + 2 * math.sqrt(share))  # twice the spread under a random router, and a little
    return _Level(devices, _room(share + spare), _room(share / 5), first, later, by_expert.result, True)


class _Sorted(NamedTuple):
    order: jax.Array  # of the rows, by bin
    starts: jax.Array  # of each bin, within that
    counts: jax.Array
    slots: jax.Array  # for each row, its place in the first pass, or one beyond the end

    def members(self, bins: jax.Array, first: Any, size: int) -> jax.Array:
        """`[bins, size]`: the rows of these bins from their `first` on, and then an index beyond the end."""
        ranks = first + jnp.arange(size)[None]
        found = jnp.take(self.order, self.starts[bins, None] + ranks, mode="clip")
        return jnp.where(ranks < self.counts[bins, None], found, len(self.order))

    def packed(self, members: jax.Array, rows: jax.Array, labels: jax.Array, none: int) -> tuple[jax.Array, jax.Array]:
        """Spare room gets a real row, since zeros could give NaN. Without any, it gets distinct positive numbers."""
        real = jnp.where(members < len(self.order), members, self.order[0]) // (len(self.order) // len(rows))
        filler = jnp.linspace(0.25, 0.75, rows.shape[-1]).astype(rows.dtype)
        packed = jnp.where(self.counts.any(), jnp.take(rows, real, axis=0, mode="clip"), filler)
        return packed, jnp.take(labels, members, fill_value=none)

    def unpacked(self, packed: jax.Array) -> jax.Array:
        return _taken(lax.collapse(packed, 0, 2), self.slots)


def _taken(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(x, indices, axis=0, fill_value=0)


def _through(level: _Level, weights: Weights, rows: jax.Array, bins: jax.Array, labels: jax.Array) -> jax.Array:
    """For each entry of `bins`, its row's result, or zeros if the bin is one beyond the last.

    Every row has equally many entries, which follow each other. An entry's label is its expert on its device.
    """
    order = jnp.argsort(bins, stable=True)
    counts = jnp.bincount(bins, length=level.bins + 1)
    starts = jnp.cumsum(counts) - counts
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True) - starts[bins]
    has_room = (bins < level.bins) & (ranks < level.capacity)
    slots = jnp.where(has_room, bins * level.capacity + ranks, level.bins * level.capacity)
    return _both_passes(level, weights, rows, labels, _Sorted(order, starts[:-1], counts[:-1], slots))


def _overflow(level: _Level, found: _Sorted, turn: Callable[[Any, jax.Array, Any], Any], carry: Any) -> Any:
    """The last `carry = turn(carry, members, expert)`. In an exchange, the expert is None."""
    turns = -(jnp.minimum(level.capacity - found.counts, 0) // level.extra)
    ends = jnp.cumsum(turns)

    def body(index: jax.Array, carry: Any) -> Any:
        if level.is_exchange:
            members = found.members(jnp.arange(level.bins), level.capacity + index * level.extra, level.extra)
            return turn(carry, members, None)
        expert = jnp.minimum((ends <= index).sum(), level.bins - 1)
        first = level.capacity + (index - ends[expert] + turns[expert]) * level.extra
        return turn(carry, found.members(expert[None], first, level.extra), expert)

    total = lax.pmax(turns.max(), EXPERT) if level.is_exchange else ends[-1]
    with jax.named_scope(OVERFLOW):
        return lax.fori_loop(0, total, body, carry)


def _of_expert(weights: Weights, expert: jax.Array | None) -> Weights:
    return (
        weights if expert is None else weights._replace(own=[lax.dynamic_index_in_dim(x, expert) for x in weights.own])
    )


def _linearized(run: Callable[..., jax.Array], weights: Weights, packed: jax.Array, labels: jax.Array) -> Any:
    return jax.vjp(lambda trained, packed: run(with_floats(weights, trained), packed, labels), floats(weights), packed)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _both_passes(level: _Level, weights: Weights, rows: jax.Array, labels: jax.Array, found: _Sorted) -> jax.Array:
    return _forward(level, weights, rows, labels, found)[0]


def _forward(level: _Level, weights: Weights, rows: jax.Array, labels: jax.Array, found: _Sorted) -> Any:
    """The first pass keeps its residuals. The loop cannot, so the backward pass runs its turns again."""
    none = len(weights.own[0])
    results, pullback = jnp.zeros_like(rows, level.result.dtype, (len(labels), *level.result.shape)), None
    if level.capacity:
        members = found.members(jnp.arange(level.bins), 0, level.capacity)
        packed, pullback = _linearized(level.first, weights, *found.packed(members, rows, labels, none))
        results = found.unpacked(packed)

    def turn(results: jax.Array, members: jax.Array, expert: jax.Array | None) -> jax.Array:
        packed = level.later(_of_expert(weights, expert), *found.packed(members, rows, labels, none))
        return results.at[members].set(packed, mode="drop")

    return _overflow(level, found, turn, results), (pullback, weights, rows, labels, found)


def _backward(level: _Level, residuals: Any, cotangents: jax.Array) -> Any:
    pullback, weights, rows, labels, found = residuals
    none, owned = len(weights.own[0]), len(floats(weights.own))
    totals, by_row = (
        list(map(jnp.zeros_like, floats(weights))),
        jnp.zeros_like(rows, shape=(len(labels), rows.shape[1])),
    )
    if level.capacity:
        totals, packed = pullback(_taken(cotangents, found.members(jnp.arange(level.bins), 0, level.capacity)))
        by_row = found.unpacked(packed)

    def turn(carry: tuple[Arrays, jax.Array], members: jax.Array, expert: jax.Array | None) -> Any:
        def added(position: int, total: jax.Array, term: jax.Array) -> jax.Array:
            if expert is None or position >= owned:
                return total + term
            return lax.dynamic_update_index_in_dim(total, lax.dynamic_index_in_dim(total, expert) + term, expert, 0)

        _, pullback = _linearized(level.later, _of_expert(weights, expert), *found.packed(members, rows, labels, none))
        (totals, by_row), (terms, packed) = carry, pullback(_taken(cotangents, members))
        return list(map(added, range(len(totals)), totals, terms)), by_row.at[members].set(packed, mode="drop")

    # Many turns may add to one expert's gradient, and a sum in a half type would stall.
    totals, by_row = _overflow(level, found, turn, (list(map(upcast, totals)), by_row))
    by_row = by_row.reshape(len(rows), -1, rows.shape[1]).sum(1)
    grads: Any = iter(cast_like(totals, floats(weights)))
    return jax.tree.map(lambda x: next(grads) if is_inexact(x) else None, weights), by_row, None, None


_both_passes.defvjp(_forward, _backward)
