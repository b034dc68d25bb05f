"""Attention on an NVIDIA GPU: cuDNN's fused kernel, by way of `jax.nn.dot_product_attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist._kernels import residuals
from jaxdist._kernels.operands import Operands, Options, Partial, pad_to, round_up, visible

NAME, PLATFORM = "cuDNN", "cuda"
_SHORTEST = 16
_LARGEST_MASK = 2**29  # entries, which are a GiB as a half bias


def lacks(x: Operands, options: Options) -> str | None:
    """What the kernel cannot do of this call."""
    features, capability = x.query.shape[-1], compute_capability()
    if capability < 8:
        return "this GPU"
    if x.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"{x.query.dtype} operands"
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


def attend(x: Operands, options: Options) -> jax.Array:
    if _needs_mask(x, options):
        # The mask is as large as the scores, so the backward pass makes it again, and keeps only the kernel's results.
        return jax.checkpoint(functools.partial(_with_mask, options=options), policy=_is_kernel)(x)
    window = None if options.before is None else (options.before, 0)
    return _with_even_lengths(x, scale=options.scale, is_causal=options.after == 0, local_window_size=window)


def lacks_in_a_ring(x: Operands, options: Options) -> str | None:
    return lacks(x, options) or ("an odd number of tokens" if any(length % 2 for length in x.lengths) else None)


def attend_partly(x: Operands, options: Options) -> Partial:
    # JAX offers the normalizer as a result too, but rounds it to the half type, which is off by several percent.
    mixed, normalizer = residuals.forward(_for_a_ring(x, options), (x.query, x.key, x.value))
    return Partial(mixed, normalizer.swapaxes(1, 2))


def gradients(x: Operands, options: Options, whole: Partial, cotangent: jax.Array) -> residuals.Arrays:
    operands, normalizer = (x.query, x.key, x.value), whole.normalizer.swapaxes(1, 2)
    return residuals.backward(_for_a_ring(x, options), operands, whole.mixed, normalizer, cotangent)


def _for_a_ring(x: Operands, options: Options) -> Callable[..., jax.Array]:
    """The kernel. A query that sees none of these keys sees some on another device, so it needs no care here."""
    (examples, queries, heads, _), keys = x.query.shape, x.key.shape[1]
    kernel = functools.partial(_fused, scale=options.scale, is_causal=options.after == 0)
    if not _needs_mask(x, options):
        return functools.partial(kernel, local_window_size=None if options.before is None else (options.before, 0))
    seen = visible(x, options, jnp.arange(queries), jnp.arange(keys))
    return functools.partial(
        kernel, mask=jnp.broadcast_to(True if seen is None else seen, (examples, heads, queries, keys))
    )


def _needs_mask(x: Operands, options: Options) -> bool:
    """Without a mask, the kernel looks back from each token of one sequence, or sees all keys, padding included."""
    queries, keys = x.lengths
    sees_all = options.before is None and options.after is None and keys % 2 == 0
    looks_back = options.after == 0 and queries == keys
    return x.mask is not None or x.segment_ids is not None or not (sees_all or looks_back)


def _with_mask(x: Operands, options: Options) -> jax.Array:
    (examples, queries, heads, _), keys = x.query.shape, x.key.shape[1]
    seen = visible(x, options, jnp.arange(queries), jnp.arange(keys))
    # Under `vmap`, JAX's wrapper wants the mask in full.
    seen = jnp.broadcast_to(True if seen is None else seen, (examples, heads, queries, keys))
    # For a query that sees no key, the kernel's gradient is wrong. It is shown all of them, and its result replaced.
    is_blind = ~seen.any(-1, keepdims=True)
    mask = pad_to(pad_to(seen | is_blind, 3, round_up(keys, 2), False), 2, round_up(queries, 2), True)
    mixed = _with_even_lengths(x, mask=mask, scale=options.scale, is_causal=options.after == 0 and queries == keys)

    mean_value = jnp.repeat(x.value.mean(1, keepdims=True), heads // x.value.shape[2], axis=2)
    return jnp.where(is_blind.swapaxes(1, 2), mean_value, mixed)


def _with_even_lengths(x: Operands, **keywords: Any) -> jax.Array:
    """JAX refuses to differentiate the kernel for an odd number of tokens."""
    padded = (pad_to(array, 1, round_up(array.shape[1], 2)) for array in (x.query, x.key, x.value))
    return _fused(*padded, **keywords)[:, : x.query.shape[1]]


def _fused(query: jax.Array, key: jax.Array, value: jax.Array, **keywords: Any) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **keywords)


def _is_kernel(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name.startswith("dot_product_attention_fwd")
