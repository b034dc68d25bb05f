"""Attention on an NVIDIA GPU: cuDNN's fused kernel, by way of `jax.nn.dot_product_attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._kernels import residuals, tiles
from jaxdist._kernels.operands import (
    MASKED_SCORE,
    AttentionOperands,
    AttentionOptions,
    PartialAttention,
    mask_hides_keys,
    pad_to,
    round_up,
    visible,
)

T = TypeVar("T")

NAME, PLATFORM = "cuDNN", "cuda"
_SHORTEST = 16
_LARGEST_MASK = 2**29  # entries, which take 1 GiB as a half-precision bias
_FLOAT16_FILL = -(2.0**15)  # what JAX's wrapper adds to a masked score in that type


def unsupported(x: AttentionOperands, options: AttentionOptions) -> str | None:
    """The feature of this call that cuDNN does not support, or None if it can run the call."""
    features, capability = x.query.shape[-1], compute_capability()
    if capability < 8:
        return "this GPU"
    if x.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"{x.query.dtype} operands"
    if options.soft_cap is not None:
        return "a soft cap"
    if features % 8 or features > (256 if capability == 9 else 128) or features != x.value.shape[-1]:
        return f"heads of size {features}"
    if min(x.lengths) < _SHORTEST:
        return f"fewer than {_SHORTEST} tokens"
    if _needs_mask(x, options) and math.prod(x.query.shape[:3]) * x.key.shape[1] > _LARGEST_MASK:
        return "a mask, segments or a window of this size"
    return None


def compute_capability() -> int:
    """The generation of the local GPU, such as 9 for an H100, or 0 if it is not NVIDIA's."""
    generation = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return int(generation) if generation.isdigit() else 0


def attend_partly(x: AttentionOperands, options: AttentionOptions) -> PartialAttention:
    return _unless_mask_leaks(_attend_partly, tiles.attend_partly, x, options)


def gradients(
    x: AttentionOperands, options: AttentionOptions, final: PartialAttention, cotangent: jax.Array
) -> residuals.Arrays:
    return _unless_mask_leaks(_gradients, tiles.gradients, x, options, final, cotangent)


def _unless_mask_leaks(
    with_cudnn: Callable[..., T],
    in_tiles: Callable[..., T],
    x: AttentionOperands,
    options: AttentionOptions,
    *others: Any,
) -> T:
    """Runs a pass with cuDNN, or in tiles if its mask might be too weak.

    cuDNN takes a mask as an additive bias. In float16, that cannot hide a key whose score is very large.
    """
    if x.query.dtype != jnp.float16 or not _needs_mask(x, options):
        return with_cudnn(x, options, *others)
    kernel = functools.partial(with_cudnn, x, options, *others)

    def fallback() -> T:
        results = in_tiles(x, options, *others)
        return jax.tree.map(lambda array, like: array.astype(like.dtype), results, jax.eval_shape(kernel))

    return lax.cond(mask_hides_keys(_FLOAT16_FILL, x, options), kernel, fallback)


def _attend_partly(x: AttentionOperands, options: AttentionOptions) -> PartialAttention:
    # JAX can return the logsumexp too, but rounds it to the half type, which makes the weights several percent off.
    output, logsumexp = residuals.forward(_kernel(x, options), tuple(map(_pad_to_even, x[:3])))
    return jax.tree.map(lambda array: array[:, : x.query.shape[1]], PartialAttention(output, logsumexp.swapaxes(1, 2)))


def _gradients(
    x: AttentionOperands, options: AttentionOptions, final: PartialAttention, cotangent: jax.Array
) -> residuals.Arrays:
    # With a huge logsumexp, a padding query gives every key a weight of zero.
    logsumexp = _pad_to_even(final.logsumexp, -MASKED_SCORE).swapaxes(1, 2)
    padded = residuals.backward(
        _kernel(x, options),
        tuple(map(_pad_to_even, x[:3])),
        _pad_to_even(final.output),
        logsumexp,
        _pad_to_even(cotangent),
    )
    return tuple(gradient[:, : array.shape[1]] for gradient, array in zip(padded, x[:3], strict=True))


def _kernel(x: AttentionOperands, options: AttentionOptions) -> Callable[..., jax.Array]:
    """The cuDNN call as a function of the query, the key and the value, all padded to even lengths."""
    (examples, queries, heads, _), keys = x.query.shape, x.key.shape[1]
    is_causal = options.after == 0 and queries == keys
    kernel = functools.partial(
        jax.nn.dot_product_attention, scale=options.scale, is_causal=is_causal, implementation="cudnn"
    )
    if not _needs_mask(x, options):
        return functools.partial(kernel, local_window_size=None if options.before is None else (options.before, 0))
    seen = visible(x, options, jnp.arange(queries), jnp.arange(keys))
    seen = jnp.broadcast_to(True if seen is None else seen, (examples, heads, queries, keys))
    return functools.partial(
        kernel, mask=pad_to(pad_to(seen, 3, round_up(keys, 2), False), 2, round_up(queries, 2), True)
    )


def _pad_to_even(array: jax.Array, value: Any = 0) -> jax.Array:
    """JAX refuses to differentiate the kernel for an odd number of tokens."""
    return pad_to(array, 1, round_up(array.shape[1], 2), value)


def _needs_mask(x: AttentionOperands, options: AttentionOptions) -> bool:
    """Whether cuDNN needs an explicit mask.

    Without one, it can only do causal self-attention, with or without a window, or attend to all keys including any
    padding.
    """
    queries, keys = x.lengths
    sees_all = options.before is None and options.after is None and keys % 2 == 0
    is_causal = options.after == 0 and queries == keys
    return x.mask is not None or x.segment_ids is not None or not (sees_all or is_causal)
