"""`attention`: checks its arguments, which may be written as for JAX or for Flax, and chooses a back end."""

import functools
import math
import numbers
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxdist._analysis import kernel_calls
from jaxdist._collectives.axes import compiler_axes
from jaxdist._common.checks import check_count, check_number
from jaxdist._kernels import blockwise, cudnn, fused, sequence, splash, tiles
from jaxdist._kernels.operands import (
    AttentionOperands,
    AttentionOptions,
    asked_precision,
    checked_cap,
    device_count,
    free_axes,
    half_type,
    in_any_mesh,
    platform,
    varying_alike,
    wide_type,
)
from jaxdist._kernels.ring import PartialKernel
from jaxdist._kernels.sequence import shard_over_devices, warn_of_gathering
from jaxdist._plans.mesh import MODEL, STAGE


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    segment_ids: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> jax.Array:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, without holding all the scores.

    It computes what `jax.nn.dot_product_attention` does, with cuDNN on a GPU, splash attention on a TPU, and otherwise
    in blocks of queries. In a loss, it runs in the trainer's `precision` and is sharded as the plan says. It also
    serves as the `attention_fn` of Flax's attention layers. A query that sees no key gets the mean of the values,
    or 0 with `sinks`.

    Args:
        query: `[..., queries, heads, features]`.
        key, value: `[..., keys, key_heads, features]`. Each of their heads serves `heads / key_heads` of the query's.
        bias: Is added to the scores. It must broadcast to `[..., heads, queries, keys]`.
        mask: Must broadcast to the same shape. A query sees a key where it is true or positive. An additive mask is
            refused, or under `jit` gives NaN.
        scale: By default `1 / sqrt(features)`.
        is_causal: Whether query `i` sees only the keys up to `i`. With a cache of more keys, give a mask.
        segment_ids: Integers, `[..., tokens]`. A token sees only those with its own id.
        local_window_size: How many tokens a query sees before and after its own: a pair, or one number for both.
        soft_cap: Turns the scaled scores into `soft_cap * tanh(scores / soft_cap)`, before any bias or mask.
        sinks: `[heads]`: one more logit for each head, which takes weight and gives no value. They have a gradient.
        dropout_rate, dropout_rng, broadcast_dropout, deterministic: Dropout of the weights, as in Flax.
        dtype: The type to compute in. By default that of the operands.
        precision: As for `jnp.matmul`. With one, the trainer's `precision` does not round this call.
        module, qk_attn_weights_einsum, attn_weights_value_einsum: Flax's. They need all the scores, so must be None.

    Returns:
        An array like `query`, with the features of `value`.

    Example:
        >>> query, value = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 9.0]).reshape(1, 3, 1, 1)
        >>> [round(x) for x in jd.attention(query, query, value, is_causal=True).ravel().tolist()]
        [2, 3, 5]
    """
    if any(given is not None for given in (module, qk_attn_weights_einsum, attn_weights_value_einsum)):
        raise ValueError(
            "jaxdist.attention never holds all the attention weights, so it can neither sow them nor pass them to an "
            "einsum of yours. Leave attention_fn at Flax's default for this layer."
        )
    query, key, value = map(jnp.asarray, (query, key, value))
    _check_shapes(query, key, value)
    *leading, queries, heads, features = query.shape
    result_type = dtype or jnp.result_type(query, key, value, float)

    scale = features**-0.5 if scale is None else scale
    if not isinstance(scale, numbers.Real):  # The back ends take only a static scale.
        query, scale = query * _broadcastable("scale", scale, ()), 1.0
    query, key, value = (_with_one_leading_dim(x, leading, 3) for x in (query, key, value))

    scores_shape = *leading, heads, queries, key.shape[1]
    if bias is not None:
        bias = _with_one_leading_dim(_broadcastable("bias", bias, scores_shape), leading, 3)
    if mask is not None:
        _refuse_additive(mask)
        mask = _with_one_leading_dim(_broadcastable("mask", mask, scores_shape), leading, 3)
        if mask.dtype != bool:  # A traced additive mask cannot raise an error, so it gives NaN.
            value = jnp.where((mask < 0).any((1, 2, 3), keepdims=True), jnp.nan, value)
        mask = mask.astype(bool)
    if segment_ids is not None:
        segment_ids = _segment_ids(jnp.asarray(segment_ids), leading, queries, key.shape[1])
    if sinks is not None:
        sinks = _sinks(jnp.asarray(sinks), heads)
    rate = 0.0 if deterministic else dropout_rate
    seeds = _seeds(rate, dropout_rng, (1, 1) if broadcast_dropout else (len(query), heads))

    before, after = _window(local_window_size)
    if queries < key.shape[1] and (is_causal or local_window_size is not None):
        raise ValueError(
            f"is_causal and local_window_size need to know where the {queries} queries stand among the {key.shape[1]} "
            "keys. With a cache, give mask=positions[:, None] >= jnp.arange(keys) in their place."
        )
    options = AttentionOptions(float(scale), before, 0 if is_causal else after, rate, precision, checked_cap(soft_cap))
    output = attend(
        AttentionOperands(query, key, value, bias, mask, segment_ids, seeds, sinks=sinks), options, result_type
    )
    return output.reshape(*leading, *output.shape[1:])


def attend(x: AttentionOperands, options: AttentionOptions, dtype: DTypeLike) -> jax.Array:
    """Attention for operands that have been checked. It runs in the trainer's precision, or else in `dtype`."""
    if jax.sharding.get_abstract_mesh().shape.get(STAGE, 1) > 1:
        # In a pipeline, one call serves all the layers. Their scales may differ, so the scale cannot be static.
        x, options = x._replace(query=x.query * jnp.asarray(options.scale)), options._replace(scale=1.0)
    precision = asked_precision(options.precision)
    working_type = jnp.dtype(dtype if (half := half_type(precision)) is None else half)
    if working_type.itemsize < 4:  # A higher precision does nothing for half-precision operands.
        precision = None
    if x.sinks is not None:
        x = x._replace(sinks=x.sinks.astype(jnp.promote_types(working_type, jnp.float32)))
    x = varying_alike(x)
    query, key, value = (array.astype(working_type) for array in (x.query, x.key, x.value))
    x = x._replace(query=query, key=key, value=value)
    return run_attention(x, options._replace(precision=precision)).astype(dtype)


def _check_shapes(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    has_right_ranks = query.ndim == key.ndim >= 3 and key.shape[:-1] == value.shape[:-1]
    if not has_right_ranks or query.shape[:-3] != key.shape[:-3] or query.shape[-1] != key.shape[-1] or not key.size:
        raise ValueError(
            f"The shapes of {shapes} do not go together. Each must be [..., tokens, heads, features], with the same "
            "leading dims. Key and value share their tokens and heads, and query and key their features."
        )
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"The {query.shape[-2]} heads of the query are no multiple of the key's {key.shape[-2]}, in {shapes}. "
            "The heads come after the tokens: use swapaxes(-2, -3) if yours come first."
        )


def _broadcastable(name: str, array: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """`array`, reshaped to as many dims as `shape`. Raises if it does not broadcast to `shape`."""
    array = jnp.asarray(array)
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    if len(padded) > len(shape) or any(size not in (1, full) for size, full in zip(padded, shape, strict=True)):
        layout = "[..., heads, queries, keys]. For one row per example, use [:, None, None, :]" if shape else "a scalar"
        raise ValueError(f"{name} has shape {array.shape}, but must broadcast to {shape}, which is {layout}.")
    return array.reshape(padded)


def _refuse_additive(mask: Any) -> None:
    """Read as booleans, an additive mask of 0 and -1e9 would show exactly the keys that it is meant to hide."""
    if not isinstance(mask, jax.core.Tracer) and (least := np.min(np.asarray(mask))) < 0:
        raise ValueError(
            f"mask holds {least}, but must be true or 1 where a key is seen. Give an additive one as bias=."
        )


def _with_one_leading_dim(array: jax.Array, leading: list[int], trailing: int) -> jax.Array:
    """Flattens the `leading` dims into one dim of examples, which stays 1 if `array` is shared by all of them."""
    own = array.shape[array.ndim - trailing :]
    if math.prod(array.shape[: array.ndim - trailing]) == 1:
        return array.reshape(1, *own)
    return jnp.broadcast_to(array, (*leading, *own)).reshape(math.prod(leading), *own)


def _segment_ids(ids: jax.Array, leading: list[int], queries: int, keys: int) -> jax.Array:
    is_integer = jnp.issubdtype(ids.dtype, jnp.integer) or ids.dtype == bool
    if not is_integer or ids.shape != (*leading, queries) or queries != keys:
        raise ValueError(
            f"segment_ids is {ids.dtype}{list(ids.shape)} for {queries} queries and {keys} keys, but must be integers "
            f"of shape {(*leading, queries)}, with as many keys as queries. Between two sequences, use mask=."
        )
    return ids.reshape(-1, queries)


def _sinks(sinks: jax.Array, heads: int) -> jax.Array:
    if sinks.shape != (heads,):
        raise ValueError(f"sinks has shape {sinks.shape}, but must have one logit for each of the {heads} heads.")
    return sinks[None]


def _seeds(rate: float, rng: jax.Array | None, shape: tuple[int, int]) -> jax.Array | None:
    """A dropout seed for each example and head, so that the dropped weights do not depend on the sharding."""
    check_number("dropout_rate", rate, lambda x: 0 <= x < 1, "at least 0 and below 1")
    if rate and rng is None:
        raise ValueError(f"dropout_rate={rate} needs a key. Pass dropout_rng=, or deterministic=True.")
    return jax.random.bits(rng, (*shape, 2), jnp.uint32) if rate and rng is not None else None


def _window(size: Any) -> tuple[int | None, int | None]:
    """How many tokens a query sees before and after its own."""
    if size is None:
        return None, None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size={size!r} must be one number, or a pair such as (127, 0).")
    for side in sides:
        check_count("local_window_size", side, least=0)
    return int(sides[0]), int(sides[1])


_FUSED: dict[str, fused.Kernel] = {"gpu": cudnn, "tpu": splash}


@functools.partial(jax.jit, static_argnums=1)
def run_attention(x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    """Shards attention over the devices. While the trainer analyses a loss, it traces to the plain formula."""
    if kernel_calls.uses_placeholders():
        return kernel_calls.kernel_call(kernel_calls.ATTENTION, run_attention, _formula, x, options)
    warn_of_gathering(x, options)
    on_one_device = functools.partial(_on_one_device, options=options)
    if method := sequence.method_for(x, options):
        split = functools.partial(sequence.shard_tokens, method, _on_one_device, _back_end_for_ring, options=options)
        return in_any_mesh(fused.named(method.value)(split), x, result_dims=3)
    split_by = functools.partial(shard_over_devices, on_one_device, needs_shards=platform() in _FUSED)
    return in_any_mesh(split_by, x, result_dims=3)


def kernels_named_in(program: str) -> tuple[str, ...]:
    """How the attention calls in the text of a compiled program run, such as "with cuDNN"."""
    return tuple(sorted(set(re.findall(r"\battention<([^>]*)>", program))))


def _on_one_device(x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    kernel, scope = _back_end(x, options)
    if kernel or (x.query.shape[1] > blockwise.BLOCK and not _why_autodiff(x)):
        return scope(fused.attend)(kernel, x, options)
    return scope(blockwise.attend)(x, options)


def _back_end_for_ring(x: AttentionOperands, options: AttentionOptions) -> PartialKernel:
    """The forward and backward pass for one tile of ring attention."""
    kernel, scope = _back_end(x, options)
    if kernel:
        return PartialKernel(functools.partial(fused.attend_partly, kernel), functools.partial(fused.gradients, kernel))
    return PartialKernel(scope(tiles.attend_partly), scope(tiles.gradients))


def _back_end(x: AttentionOperands, options: AttentionOptions) -> tuple[fused.Kernel | None, Any]:
    """The platform's kernel, or None if it does not support this call.

    The second result wraps a function in a named scope, from which the report reads why the call runs in blocks.
    """
    if (kernel := _FUSED.get(platform())) is None:
        return None, fused.named("in blocks")
    reason = _why_autodiff(x) or (None if options.precision is None else "a precision of its own")
    reason = reason or kernel.unsupported(jax.tree.map(jax.typeof, x), options)
    return (None, fused.in_blocks_for(kernel, reason)) if reason else (kernel, lambda fn: fn)


def _why_autodiff(x: AttentionOperands) -> str | None:
    """The feature of this call that no hand-written backward pass supports, if any. JAX must then derive one."""
    if x.bias is not None:  # cuDNN would round it, and under jax 0.10 gives most shapes of bias no gradient.
        return "a bias"
    if x.seeds is not None:
        return "dropout"
    return "arrays that the compiler splits" if compiler_axes() else None


def _formula(x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    """Attention written out in full, for the analyses of the loss to read."""
    heads, key_heads, devices = x.query.shape[2], x.key.shape[2], device_count(free_axes(MODEL))
    if heads > key_heads and key_heads % devices and devices % key_heads:
        # The devices along `model` do not line up with the groups of heads. Giving each query head its own copy of its
        # key head still lets the query heads be sharded.
        key_head_of = np.arange(heads) // (heads // key_heads)
        x = x._replace(key=jnp.take(x.key, key_head_of, axis=2), value=jnp.take(x.value, key_head_of, axis=2))
    # A half-precision matmul has a custom derivative, inside which the analyses would not see this formula's scope.
    query, key = (array.astype(wide_type(array)) for array in (x.query, x.key))
    # A custom softmax is avoided too: if only the values differ between examples, its operands could not be split.
    with jax.softmax_custom_jvp(False):
        return blockwise.at_once(x._replace(query=query, key=key), options)
