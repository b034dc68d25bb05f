"""Ring attention, as one device runs it (Liu et al., 2023, https://arxiv.org/abs/2310.01889).

Each device keeps its queries, while the keys and values travel from device to device along `sequence`. The backward
pass sends them round again, so a device saves only its own. Every query must see some key: the ring supports causality,
windows and segments, but no other mask.

Both passes take the same route. In the backward pass the keys' gradients travel with the keys, and end on the device
where those began. No transfer depends on the work of its own step, so the compiler can overlap the two.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._common.trees import PyTree, is_inexact, with_leaves
from jaxdist._kernels.operands import AttentionOperands, AttentionOptions, PartialAttention, platform, wide_type
from jaxdist._kernels.residuals import Arrays
from jaxdist._plans.mesh import SEQUENCE


def pass_to_next(tree: PyTree) -> PyTree:
    """Sends `tree` to the next device of the ring, and returns the previous device's.

    All its arrays must begin with the same dims of examples and tokens.
    """
    leaves = jax.tree.leaves(tree)
    # On a GPU, XLA overlaps only one transfer with compute, and merges several only if they are small.
    is_packed = platform() == "gpu" and len(leaves) > 1
    return with_leaves(tree, _as_one_message(leaves)) if is_packed else _hop(tree)


def _hop(tree: PyTree) -> PyTree:
    devices = lax.axis_size(SEQUENCE)
    return lax.ppermute(tree, SEQUENCE, [(device, (device + 1) % devices) for device in range(devices)])


@jax.custom_jvp
def _as_one_message(arrays: list[jax.Array]) -> list[jax.Array]:
    """Sends several arrays in a single `ppermute`, by concatenating their bits."""
    bits = [x.reshape(*x.shape[:2], -1).view(jnp.uint16) for x in arrays]
    ends = list(itertools.accumulate(x.shape[-1] for x in bits))
    received = jnp.split(_hop(jnp.concatenate(bits, axis=-1)), ends[:-1], axis=-1)
    return [own.view(x.dtype).reshape(x.shape) for own, x in zip(received, arrays, strict=True)]


@_as_one_message.defjvp
def _(primals: tuple[list[jax.Array]], tangents: tuple[list[jax.Array]]) -> tuple[list[jax.Array], list[jax.Array]]:
    # Bits have no derivative, so a gradient of a gradient would silently lose these terms.
    return _as_one_message(*primals), [_hop(x) if is_inexact(x) else x for x in tangents[0]]


_NO_NEGATIVE_INDICES = {"allow_negative_indices": False}  # which saves arithmetic on every index


class TokenRange(NamedTuple):
    """A range of a device's tokens. Its methods read and write that range in the second dim of each array of a tree."""

    start: jax.Array | int
    size: int

    def of(self, tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, self.start, self.size, 1, **_NO_NEGATIVE_INDICES), tree
        )

    def set(self, tree: PyTree, new: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, self.start, 1, **_NO_NEGATIVE_INDICES), tree, new
        )

    def add(self, tree: PyTree, more: PyTree) -> PyTree:
        return self.set(tree, jax.tree.map(lambda x, y: x + y.astype(x.dtype), self.of(tree), more))


class Tile(NamedTuple):
    """The scores of some queries against some keys, which one call of a kernel computes."""

    queries: TokenRange
    keys: TokenRange
    options: AttentionOptions  # with positions counted from the starts of the two ranges
    exists: jax.Array | None = None  # whether this device computes the tile; None if all devices do


class Accumulators(NamedTuple):
    """The running results that each tile adds to: the output in the forward pass, and gradients in the backward."""

    by_query: PyTree  # stays on its device
    by_key: PyTree  # travels with the keys


# `add_tile(sums, keys, tile)` returns the accumulators with one more tile in them.
AddTile: TypeAlias = Callable[[Accumulators, Any, Tile], Accumulators]


def run_ring(
    add_tile: AddTile, sums: Accumulators, keys: PyTree, lengths: tuple[int, int], options: AttentionOptions
) -> Accumulators:
    """Passes the keys round, and calls `add_tile` for every tile in which a query of this device can see a key."""
    if options.before is not None:
        return _from_neighbours(add_tile, sums, keys, lengths[0], options)

    def visit(sums: Accumulators, keys: PyTree, step: jax.Array | int) -> Accumulators:
        if is_zigzag(options):
            return _add_zigzag_tiles(add_tile, sums, keys, step, lengths[0], options)
        return add_tile(sums, keys, full_tile)

    def add_to_arriving(arriving: PyTree, sums: Accumulators, keys: PyTree, step: jax.Array | int) -> Accumulators:
        """Accumulates this step from zero, and adds the sums that arrive, so the work need not wait for them."""
        new = visit(Accumulators(sums.by_query, jax.tree.map(jnp.zeros_like, sums.by_key)), keys, step)
        return Accumulators(new.by_query, jax.tree.map(jnp.add, arriving, new.by_key))

    def middle_step(carry: tuple[Accumulators, PyTree], step: jax.Array) -> tuple[tuple[Accumulators, PyTree], None]:
        sums, keys = carry
        arriving, next_keys = pass_to_next((sums.by_key, keys))
        return (add_to_arriving(arriving, sums, keys, step), next_keys), None

    devices, full_tile = lax.axis_size(SEQUENCE), Tile(TokenRange(0, lengths[0]), TokenRange(0, lengths[1]), options)
    sums, keys = add_tile(sums, keys, full_tile), pass_to_next(keys)
    if devices > 2:
        (sums, keys), _ = lax.scan(middle_step, (sums, keys), jnp.arange(1, devices - 1))
    sums = add_to_arriving(pass_to_next(sums.by_key), sums, keys, devices - 1)
    return sums._replace(by_key=pass_to_next(sums.by_key))


def _add_zigzag_tiles(
    add_tile: AddTile, sums: Accumulators, keys: PyTree, step: jax.Array | int, length: int, options: AttentionOptions
) -> Accumulators:
    """One step of causal attention, against the keys of another device.

    Both devices hold an early and a late half. Of the four pairs of halves, two are fully visible and two are fully
    masked. Our late queries always see the other's early keys. If the other device comes before ours, our early queries
    see its early keys too. Otherwise our late queries see its late keys.
    """
    half, unmasked = length // 2, options._replace(after=None)
    second_start = jnp.where(lax.axis_index(SEQUENCE) >= step, 0, half)

    def one(sums: Accumulators, starts: jax.Array) -> tuple[Accumulators, None]:
        return add_tile(sums, keys, Tile(TokenRange(starts[0], half), TokenRange(starts[1], half), unmasked)), None

    return lax.scan(one, sums, jnp.array([[half, 0], [second_start, second_start]]))[0]


def _from_neighbours(
    add_tile: AddTile, sums: Accumulators, keys: PyTree, length: int, options: AttentionOptions
) -> Accumulators:
    """Under a window, only the keys within its reach are sent, straight to the devices that see them."""
    devices, own = lax.axis_size(SEQUENCE), TokenRange(0, length)
    sums = add_tile(sums, keys, Tile(own, own, options))
    for shift, tile in _window_tiles(length, options):
        pairs = [(sender, sender + shift) for sender in range(devices) if 0 <= sender + shift < devices]
        sender = lax.axis_index(SEQUENCE) - shift
        received = lax.ppermute(tile.keys.of(keys), SEQUENCE, pairs)
        zeros = jax.tree.map(jnp.zeros_like, tile.keys.of(sums.by_key))
        here = tile._replace(keys=TokenRange(0, tile.keys.size), exists=(sender >= 0) & (sender < devices))
        new = add_tile(Accumulators(sums.by_query, zeros), received, here)
        returned = lax.ppermute(new.by_key, SEQUENCE, [pair[::-1] for pair in pairs])
        sums = Accumulators(new.by_query, tile.keys.add(sums.by_key, returned))
    return sums


def _window_tiles(length: int, options: AttentionOptions) -> Iterator[tuple[int, Tile]]:
    """For each other device within the window: how many places its keys move, and the visible corner of the scores."""
    unmasked = options._replace(before=None, after=None)
    for side, direction in ("before", 1), ("after", -1):
        for hops in range(1, lax.axis_size(SEQUENCE)):
            reach = getattr(options, side) - (hops - 1) * length  # into that device's tokens
            if (size := min(reach, length)) <= 0:
                break
            first, last = TokenRange(0, size), TokenRange(length - size, size)
            is_seen_in_full = reach - size >= size - 1
            own = unmasked if is_seen_in_full else unmasked._replace(**{side: reach - size})
            yield direction * hops, Tile(first, last, own) if direction > 0 else Tile(last, first, own)


def is_zigzag(options: AttentionOptions) -> bool:
    """Whether attention is causal without a window, so that the tokens are reordered by `to_zigzag`."""
    return (options.before, options.after) == (None, 0)


def to_zigzag(x: jax.Array) -> jax.Array:
    """Reorders the tokens so that all devices have the same amount of causal work.

    Of `2n` equal pieces, device `i` starts with `2i` and `2i + 1`. It ends with the early piece `i` and the late piece
    `2n - 1 - i`.
    """
    halves = jnp.split(x, 2, axis=1)
    even, odd = (lax.ppermute(half, SEQUENCE, _zigzag_pairs(parity)) for parity, half in enumerate(halves))
    return jnp.concatenate(_swapped_on_odd_devices(even, odd), axis=1)


def from_zigzag(x: jax.Array) -> jax.Array:
    pieces = enumerate(_swapped_on_odd_devices(*jnp.split(x, 2, axis=1)))
    halves = [lax.ppermute(piece, SEQUENCE, [pair[::-1] for pair in _zigzag_pairs(parity)]) for parity, piece in pieces]
    return jnp.concatenate(halves, axis=1)


def _zigzag_pairs(parity: int) -> list[tuple[int, int]]:
    """The senders and receivers of the even or the odd pieces. Every device has one of each, before and after."""
    pieces = 2 * lax.axis_size(SEQUENCE)
    return [(piece // 2, min(piece, pieces - 1 - piece)) for piece in range(parity, pieces, 2)]


def _swapped_on_odd_devices(first: jax.Array, second: jax.Array) -> list[jax.Array]:
    is_odd = lax.axis_index(SEQUENCE) % 2 == 1
    return [jnp.where(is_odd, second, first), jnp.where(is_odd, first, second)]


class PartialKernel(NamedTuple):
    """A back end's forward and backward pass over some of the keys.

    `gradients` also gets the attention over all the keys, and the cotangent of its output.
    """

    attend: Callable[[AttentionOperands, AttentionOptions], PartialAttention]
    gradients: Callable[[AttentionOperands, AttentionOptions, PartialAttention, jax.Array], Arrays]


KernelFor: TypeAlias = Callable[[AttentionOperands, AttentionOptions], PartialKernel]


def attend(kernel_for: KernelFor, x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    if is_zigzag(options):
        reordered = jax.tree.map(to_zigzag, x._replace(sinks=None))._replace(sinks=x.sinks)
        return from_zigzag(_attend(kernel_for, options, reordered))
    return _attend(kernel_for, options, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0, 1])
def _attend(kernel_for: KernelFor, options: AttentionOptions, x: AttentionOperands) -> jax.Array:
    return _forward(kernel_for, options, x)[0]


def _forward(
    kernel_for: KernelFor, options: AttentionOptions, x: AttentionOperands
) -> tuple[jax.Array, tuple[AttentionOperands, PartialAttention]]:
    def add(sums: Accumulators, own: AttentionOperands, tile: Tile) -> Accumulators:
        new = kernel_for(own, tile.options).attend(own, tile.options)
        return Accumulators(tile.queries.set(sums.by_query, tile.queries.of(sums.by_query).merged(new)), ())

    # In a scan over layers, JAX would hoist the masks of all tiles out of the loop and store them. This prevents that.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def over_tiles(x: AttentionOperands) -> PartialAttention:
        return _over_tiles(add, Accumulators(PartialAttention.of_no_keys(x), ()), x, options).by_query

    output, logsumexp = over_tiles(x)
    output = output.astype(x.value.dtype)
    return output, (x, PartialAttention(output, logsumexp))


def _backward(
    kernel_for: KernelFor,
    options: AttentionOptions,
    saved: tuple[AttentionOperands, PartialAttention],
    cotangent: jax.Array,
) -> tuple[AttentionOperands]:
    x, final = saved

    def add(sums: Accumulators, own: AttentionOperands, tile: Tile) -> Accumulators:
        kernel = kernel_for(own, tile.options)
        d_query, *d_keys = kernel.gradients(own, tile.options, *tile.queries.of((final, cotangent)))
        return Accumulators(tile.queries.add(sums.by_query, d_query), tile.keys.add(sums.by_key, d_keys))

    # Every device adds to these, and a sum in a half type would stall.
    d_query, *d_keys = (jnp.zeros(array.shape, wide_type(array)) for array in (x.query, x.key, x.value))
    d_query, d_keys = _over_tiles(add, Accumulators(d_query, d_keys), x, options)
    d_query, d_key, d_value = (array.astype(x.query.dtype) for array in (d_query, *d_keys))
    d_sinks = None if x.sinks is None else final.sink_gradient(x.sinks, cotangent)
    return (AttentionOperands(d_query, d_key, d_value, None, None, None, None, sinks=d_sinks),)


_attend.defvjp(_forward, _backward)


def _over_tiles(
    add: Callable[[Accumulators, AttentionOperands, Tile], Accumulators],
    start: Accumulators,
    x: AttentionOperands,
    options: AttentionOptions,
) -> Accumulators:
    """Runs the ring with `add(sums, operands, tile)`, and skips tiles whose queries and keys share no segment."""

    def add_unless_masked(sums: Accumulators, keys: Arrays, tile: Tile) -> Accumulators:
        (query, query_ids), (key, value, key_ids) = tile.queries.of((x.query, x.segment_ids)), tile.keys.of(keys)
        own = AttentionOperands(query, key, value, None, None, query_ids, None, key_ids)
        conditions = [] if tile.exists is None else [tile.exists]
        conditions += [] if query_ids is None else [_may_share_a_segment(query_ids, key_ids)]
        if not conditions:
            return add(sums, own, tile)
        # Devices may take different branches, since neither branch communicates.
        return lax.cond(jnp.all(jnp.stack(conditions)), lambda sums: add(sums, own, tile), lambda sums: sums, sums)

    return run_ring(add_unless_masked, start, (x.key, x.value, x.key_ids), x.lengths, options)


def _may_share_a_segment(query_ids: jax.Array, key_ids: jax.Array) -> jax.Array:
    """Whether the ranges of the ids overlap in any example. Packed rows number their segments in order."""
    return _anywhere((query_ids.min(1) <= key_ids.max(1)) & (key_ids.min(1) <= query_ids.max(1)))


@jax.custom_batching.custom_vmap
def _anywhere(flags: jax.Array) -> jax.Array:
    """`flags.any()`, also over the dims of any `vmap`, which would otherwise run both sides of a branch."""
    return flags.any()


@_anywhere.def_vmap
def _(size: int, is_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _anywhere(flags), False
