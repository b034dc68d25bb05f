"""How attention is sharded over the devices: by examples and heads, and along `sequence` by tokens."""

import enum
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._collectives.axes import compiler_axes, mapped_axes, tracked_axes
from jaxdist._common.checks import warn
from jaxdist._kernels import ring
from jaxdist._kernels.operands import (
    AttentionOperands,
    AttentionOptions,
    can_use_shard_map,
    device_count,
    free_axes,
    on_shards,
    pad_to,
    round_up,
    visible,
)
from jaxdist._kernels.ring import is_zigzag
from jaxdist._plans.mesh import BATCH_AXES, MODEL, SEQUENCE


def shard_over_devices(
    attend: Callable[[AttentionOperands], jax.Array],
    x: AttentionOperands,
    token_axis: str | None = None,
    *,
    needs_shards: bool = False,
) -> jax.Array:
    """`attend(x)`, with each device computing its share of the examples and the heads.

    Args:
        token_axis: A mesh axis that shards the tokens too. `attend` must then communicate along it.
        needs_shards: Whether the compiler cannot shard `attend` by itself. On a mesh of the user's own, where nothing
            says what the axes are for, all of them then shard the examples.
    """
    examples, _, heads, _ = x.query.shape
    example_axes, head_axes = free_axes(*BATCH_AXES), free_axes(MODEL)
    is_users_mesh = needs_shards and not can_use_shard_map() and not tracked_axes(mapped_axes())
    if is_users_mesh:
        example_axes, head_axes = tuple(compiler_axes()), ()
    if token_axis and examples % device_count(example_axes):
        example_axes = ()
    # Under a user's `vmap`, this function sees only one example, so only the compiler can shard the examples.
    if not compiler_axes() or not (can_use_shard_map() or is_users_mesh) or examples % device_count(example_axes):
        return attend(x)

    if heads % device_count(head_axes) and examples % device_count(example_axes + head_axes) == 0:
        example_axes, head_axes = example_axes + head_axes, ()
    x = with_divisible_heads(x, device_count(head_axes))

    def spec(array: jax.Array | None, *axes: tuple[str, ...] | str) -> jax.P | None:
        """A dim of 1 is broadcast, so it stays replicated."""
        if array is None:
            return None
        return jax.P(*(entry if size > 1 else None for entry, size in zip(axes, array.shape, strict=False)))

    tokens = (token_axis,) if token_axis else ()
    by_token = jax.P(example_axes, token_axis, head_axes)
    bias, mask = (spec(array, example_axes, head_axes, *tokens) for array in (x.bias, x.mask))
    ids, key_ids = (None if ids is None else jax.P(example_axes, *tokens) for ids in (x.segment_ids, x.key_segment_ids))
    seeds, sinks = (spec(array, example_axes, head_axes) for array in (x.seeds, x.sinks))
    specs = by_token, by_token, by_token, bias, mask, ids, seeds, key_ids, sinks
    return on_shards(attend, (AttentionOperands._make(specs),), by_token)(x)[:, :, :heads]


def with_divisible_heads(x: AttentionOperands, devices: int) -> AttentionOperands:
    """`x` with a number of heads that `devices` divides.

    The key and value heads are repeated until each device has its own. If the query heads do not divide, idle heads are
    added.
    """
    heads, key_heads = x.query.shape[2], x.key.shape[2]
    repeats = heads // key_heads if heads % devices else devices // math.gcd(key_heads, devices)
    key, value = (jnp.repeat(array, repeats, axis=2) if repeats > 1 else array for array in (x.key, x.value))
    if heads % devices == 0:
        return x._replace(key=key, value=value)

    padded = round_up(heads, devices)
    query, key, value = (pad_to(array, 2, padded) for array in (x.query, key, value))
    bias, mask, seeds, sinks = jax.tree.map(
        lambda array: array if array.shape[1] == 1 else pad_to(array, 1, padded), (x.bias, x.mask, x.seeds, x.sinks)
    )
    return x._replace(query=query, key=key, value=value, bias=bias, mask=mask, seeds=seeds, sinks=sinks)


Attend: TypeAlias = Callable[[AttentionOperands, AttentionOptions], jax.Array]

# The first words of every warning about gathered tokens. Users filter on them, so they must not change.
GATHER_WARNING = "The sequence is gathered"


class Method(enum.Enum):
    """The ways to run attention with its tokens sharded along `sequence`. Each value is the report's text for it."""

    RING = "round a ring along sequence"
    ZIGZAG = "round a ring along sequence, with the causal work balanced"
    WINDOW = "on the keys that neighbours along sequence send"
    HEADS = "by heads, after an all-to-all along sequence"
    GATHER = "on keys and values that are gathered along sequence"


def method_for(x: AttentionOperands, options: AttentionOptions) -> Method | None:
    """The method for this call, or None if its tokens are not sharded, as when decoding a single token."""
    devices, (queries, keys) = device_count(free_axes(SEQUENCE)), x.lengths
    # With one query on each device, a mask's rows would look like a dim that is broadcast.
    if devices == 1 or min(queries, keys) <= devices or not can_use_shard_map():
        return None
    if x.seeds is not None:  # Dropout matches one device's only if a device has all the tokens of a head.
        return Method.HEADS
    if _varies_by_query(x.bias) or _varies_by_query(x.mask):  # It is larger than the keys, so it stays sharded.
        return Method.GATHER
    has_band = (options.before, options.after) != (None, None)
    # The ring takes no mask or bias. It also skips masked keys, to which a finite fill may give weight.
    if x.bias is not None or x.mask is not None or options.fill or (has_band and queries != keys):
        return Method.HEADS
    # An all-to-all sends each array once, and a ring sends the keys to every device. A window needs less than either.
    options = _without_full_window(options, keys)
    if options.before is not None:
        return Method.WINDOW
    if x.key.shape[2] % device_count(free_axes(SEQUENCE, MODEL)) == 0:
        return Method.HEADS
    return Method.ZIGZAG if is_zigzag(options) else Method.RING


def warn_of_gathering(x: AttentionOperands, options: AttentionOptions) -> None:
    """Warns if a mask or a bias makes each device gather arrays that grow with the whole length."""
    if not (_varies_by_query(x.bias) or _varies_by_query(x.mask)) or not (method := method_for(x, options)):
        return
    name, array = ("mask", x.mask) if _varies_by_query(x.mask) else ("bias", x.bias)
    assert array is not None
    if method is Method.GATHER or array.shape[1] == 1:
        gathered = (
            "all the keys and values" if method is Method.GATHER else f"the whole {name}, for the sake of dropout"
        )
        warn(
            f"{GATHER_WARNING}: jaxdist.attention has a {name} of shape {array.shape}, so each device gets "
            f"{gathered}. The results are right. To save that memory, use is_causal, segment_ids or local_window_size "
            "in its place."
        )


def shard_tokens(
    method: Method, attend: Attend, kernel_for: ring.KernelFor, x: AttentionOperands, options: AttentionOptions
) -> jax.Array:
    """Attention with the tokens sharded along `sequence`. The lengths need not divide.

    Args:
        attend: Attention on one device.
        kernel_for: Chooses the back end for a tile of the ring.
    """
    devices, lengths = device_count([SEQUENCE]), x.lengths
    if method in (Method.HEADS, Method.GATHER):
        x = _padded(x, devices)
        on_device = functools.partial(_by_heads if method is Method.HEADS else _with_all_keys, attend, options, lengths)
    else:
        options = _without_full_window(options, lengths[1])
        x = _padded_for_ring(x, options, 2 * devices if method is Method.ZIGZAG else devices)
        on_device = functools.partial(ring.attend, kernel_for, options=options)
    return shard_over_devices(on_device, x, SEQUENCE)[:, : lengths[0]]


def _varies_by_query(array: jax.Array | None) -> bool:
    """Whether a bias or a mask differs between queries."""
    return array is not None and array.shape[2] > 1


def _without_full_window(options: AttentionOptions, length: int) -> AttentionOptions:
    """Drops a window that covers the whole sequence, since it hides nothing."""
    if options.before is None or options.after is None or options.before < length - 1:
        return options
    if options.after == 0:
        return options._replace(before=None)
    return options._replace(before=None, after=None) if options.after >= length - 1 else options


def _padded(x: AttentionOperands, multiple: int) -> AttentionOperands:
    """Pads the tokens to a multiple of `multiple`."""

    def pad(array: jax.Array | None, dim: int) -> jax.Array | None:
        if array is None or array.shape[dim] <= 1:  # A dim of 1 is broadcast.
            return array
        return pad_to(array, dim, round_up(array.shape[dim], multiple))

    query, key, value, ids = (pad(array, 1) for array in (x.query, x.key, x.value, x.segment_ids))
    return AttentionOperands._make([query, key, value, pad(x.bias, 2), pad(x.mask, 2), ids, x.seeds, None, x.sinks])


def _padded_for_ring(x: AttentionOperands, options: AttentionOptions, multiple: int) -> AttentionOperands:
    """Pads the tokens, and hides the padding keys in a segment of their own unless causality hides them already."""
    padded, (queries, keys) = _padded(x, multiple), x.lengths
    if x.segment_ids is None and (keys % multiple == 0 or options.after == 0):
        return padded
    ids = jnp.zeros(x.key.shape[:2], jnp.int32) if x.segment_ids is None else x.segment_ids.astype(jnp.int32)
    if keys % multiple:
        ids = pad_to(ids, 1, padded.key.shape[1], ids.max() + 1)
    if queries == keys:
        return padded._replace(segment_ids=ids)
    return padded._replace(segment_ids=jnp.zeros(padded.query.shape[:2], jnp.int32), key_segment_ids=ids)


def _by_heads(attend: Attend, options: AttentionOptions, lengths: tuple[int, int], x: AttentionOperands) -> jax.Array:
    """Ulysses attention (Jacobs et al., 2023, https://arxiv.org/abs/2309.14509).

    An all-to-all turns some tokens of all heads into all tokens of some heads, and another one turns the output back.
    """
    devices, (_, own_queries, heads, _), (queries, keys) = lax.axis_size(SEQUENCE), x.query.shape, lengths
    x = with_divisible_heads(x, devices)

    def to_heads(array: jax.Array, length: int) -> jax.Array:
        return lax.all_to_all(array, SEQUENCE, 2, 1, tiled=True)[:, :length]

    def own_heads(array: jax.Array) -> jax.Array:
        size = array.shape[1] // devices
        return lax.dynamic_slice_in_dim(array, lax.axis_index(SEQUENCE) * size, size, 1) if size else array

    def for_scores(array: jax.Array | None) -> jax.Array | None:
        if array is None or not _varies_by_query(array):
            return None if array is None else own_heads(array)
        if array.shape[1] == 1:
            return _gathered(array, 2, queries)
        return lax.all_to_all(array, SEQUENCE, 1, 2, tiled=True)[:, :, :queries]

    all_tokens = AttentionOperands(
        to_heads(x.query, queries),
        to_heads(x.key, keys),
        to_heads(x.value, keys),
        for_scores(x.bias),
        for_scores(x.mask),
        None if x.segment_ids is None else _gathered(x.segment_ids, 1, keys),
        None if x.seeds is None else own_heads(x.seeds),
        sinks=None if x.sinks is None else own_heads(x.sinks),
    )
    output = pad_to(attend(all_tokens, options), 1, devices * own_queries)
    return lax.all_to_all(output, SEQUENCE, 1, 2, tiled=True)[:, :, :heads]


def _with_all_keys(
    attend: Attend, options: AttentionOptions, lengths: tuple[int, int], x: AttentionOperands
) -> jax.Array:
    """Attention of this device's queries over all-gathered keys and values.

    These queries do not start at position 0, so causality, the window and the segments become part of the mask.
    """
    own_queries, keys = x.query.shape[1], lengths[1]
    ids = None if x.segment_ids is None else _gathered(x.segment_ids, 1, keys)
    positions = lax.axis_index(SEQUENCE) * own_queries + jnp.arange(own_queries)
    seen = visible(x._replace(segment_ids=ids), options, positions, jnp.arange(keys))
    key, value = _gathered(x.key, 1, keys), _gathered(x.value, 1, keys)
    all_tokens = x._replace(key=key, value=value, mask=seen, segment_ids=None)
    return attend(all_tokens, options._replace(before=None, after=None))


def _gathered(array: jax.Array, dim: int, length: int) -> jax.Array:
    return lax.slice_in_dim(lax.all_gather(array, SEQUENCE, axis=dim, tiled=True), 0, length, axis=dim)
