"""Attention on a TPU: JAX's splash attention, a Pallas kernel that skips the blocks which its mask rules out."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdist._common.compiler import CompilerOptions
from jaxdist._kernels import residuals
from jaxdist._kernels.operands import AttentionOperands, AttentionOptions, PartialAttention, pad_to, round_up

NAME, PLATFORM = "splash attention", "tpu"
_LANES = 128  # Every block is a multiple of this.
_BLOCKS = 512, 256, _LANES


def unsupported(x: AttentionOperands, options: AttentionOptions) -> str | None:
    """The feature of this call that splash attention does not support, or None if it can run the call."""
    queries, keys = x.lengths
    if x.query.manual_axis_type.varying:  # type: ignore[attr-defined]
        return "a shard_map with check_vma"
    if x.query.dtype not in (jnp.bfloat16, jnp.float32):
        return f"{x.query.dtype} operands"
    if x.mask is not None:
        return "a mask"
    if min(queries, keys) < _LANES:
        return f"fewer than {_LANES} tokens"
    if queries != keys and (options.before, options.after) != (None, None):
        return "a window or is_causal between unequal lengths"
    if (features := max(x.query.shape[-1], x.value.shape[-1])) > 256:
        return f"heads of size {features}"
    return None


def refusal(
    x: AttentionOperands, options: AttentionOptions, compiler_options: CompilerOptions, *, is_backward: bool
) -> str | None:
    """None, since this kernel is part of JAX, and needs no library that could refuse a supported call."""
    return None


def attend_partly(x: AttentionOperands, options: AttentionOptions, *, interpret: bool = False) -> PartialAttention:
    kernel, operands = _kernel(x, options, interpret), _operands(options.scale, x.query, x.key, x.value)
    return PartialAttention(*(_tokens_first(array, x) for array in residuals.forward(kernel, operands)))


def gradients(
    x: AttentionOperands,
    options: AttentionOptions,
    final: PartialAttention,
    cotangent: jax.Array,
    *,
    interpret: bool = False,
) -> residuals.Arrays:
    operands, pullback = jax.vjp(functools.partial(_operands, options.scale), x.query, x.key, x.value)
    given = (_heads_first(array) for array in (*final, cotangent))
    return pullback(residuals.backward(_kernel(x, options, interpret), operands, *given))


def _kernel(x: AttentionOperands, options: AttentionOptions, interpret: bool) -> Callable[..., jax.Array]:
    """The splash attention call, as a function of what `_operands` returns."""
    # Pallas takes a while to import, and only a TPU needs it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    (query_block, queries), (key_block, keys) = map(_block_and_padded_length, x.lengths)
    if (options.before, options.after) == (None, None):
        mask: splash.Mask = splash.FullMask((queries, keys))
    elif (options.before, options.after) == (None, 0):
        mask = splash.CausalMask((queries, keys))
    else:
        mask = splash.LocalMask((queries, keys), (options.before, options.after), offset=0)
    sizes = splash.BlockSizes(
        block_q=query_block,
        block_kv=key_block,
        block_q_dkv=query_block,
        block_kv_dkv=key_block,
        block_q_dq=query_block,
        block_kv_dq=key_block,
    )
    masks = splash.MultiHeadMask([mask] * x.query.shape[2])
    kernel = splash.make_splash_mha_single_device(
        masks, block_sizes=sizes, attn_logits_soft_cap=options.soft_cap, interpret=interpret
    )
    ids = _segment_ids(x, options, queries, keys)
    return lambda *operands: jax.vmap(kernel)(*operands, ids and splash.SegmentIds(*ids))


def _operands(scale: float, query: jax.Array, key: jax.Array, value: jax.Array) -> residuals.Arrays:
    return _heads_first(scale * query), _heads_first(key), _heads_first(value)  # The kernel has no scale of its own.


def _heads_first(array: jax.Array) -> jax.Array:
    """Puts the heads before the tokens, as the kernel takes them, and pads the tokens to whole blocks."""
    _, padded = _block_and_padded_length(array.shape[1])
    return pad_to(array, 1, padded).swapaxes(1, 2)


def _tokens_first(result: jax.Array, x: AttentionOperands) -> jax.Array:
    return result.swapaxes(1, 2)[:, : x.query.shape[1]]


def _block_and_padded_length(length: int) -> tuple[int, int]:
    """The block size and the padded length. The block is the largest that lengthens the tokens by at most an eighth."""
    block = next(size for size in _BLOCKS if round_up(length, size) <= 1.125 * round_up(length, _LANES))
    return block, round_up(length, block)


def _segment_ids(
    x: AttentionOperands, options: AttentionOptions, queries: int, keys: int
) -> tuple[jax.Array, jax.Array] | None:
    """The ids of the padded queries and keys. Padding gets an id of its own, unless no real query can see it."""
    if x.segment_ids is None and (keys == x.key.shape[1] or options.after == 0):
        return None
    if x.segment_ids is None:
        query_ids, key_ids = (jnp.zeros(array.shape[:2], jnp.int32) for array in (x.query, x.key))
    else:
        query_ids = key_ids = x.segment_ids.astype(jnp.int32)
    unused = key_ids.min() - 1
    if x.key_segment_ids is not None:
        key_ids = x.key_segment_ids.astype(jnp.int32)
        unused = jnp.minimum(unused, key_ids.min() - 1)
    return pad_to(query_ids, 1, queries, unused), pad_to(key_ids, 1, keys, unused)
