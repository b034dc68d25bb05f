"""PyTorch's operators on JAX's arrays, where torchax lacks one, differs from PyTorch, or hides it from the passes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax

from jaxdist._common.trees import upcast

NextKey = Callable[[], jax.Array | None]

OPERATORS: dict[Any, Callable[..., Any]] = {}
RANDOM_OPERATORS: dict[Any, Callable[..., Any]] = {}  # They take a `NextKey` first.


def _replaces(*operators: Any, table: dict[Any, Any] = OPERATORS) -> Callable[[Any], Any]:
    def register(fn: Any) -> Any:
        table.update(dict.fromkeys(operators, fn))
        return fn

    return register


def _dropped(key: jax.Array | None, x: jax.Array, rate: float) -> jax.Array:
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0) if rate < 1 else jnp.zeros_like(x)


@_replaces(F.dropout, torch.dropout, table=RANDOM_OPERATORS)
def _dropout(
    next_key: NextKey,
    input: jax.Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> jax.Array:
    return _dropped(next_key(), input, p) if p and training and train else input


@_replaces(F.scaled_dot_product_attention, table=RANDOM_OPERATORS)
def _attention(
    next_key: NextKey,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attn_mask: jax.Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> jax.Array:
    """The plain formula, in which the fuse pass can read what the mask means."""
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = upcast(jnp.einsum("...qf,...kf->...qk", query, key)) * (
        query.shape[-1] ** -0.5 if scale is None else scale
    )
    is_seen = jnp.tri(query.shape[-2], key.shape[-2], dtype=bool) if is_causal else None
    if attn_mask is not None and attn_mask.dtype == bool:
        is_seen = attn_mask if is_seen is None else attn_mask & is_seen
    elif attn_mask is not None:
        scores += attn_mask
    if is_seen is not None:
        scores = jnp.where(is_seen, scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    weights = weights if is_seen is None else jnp.where(is_seen, weights, 0)  # A query that sees no key gets zeros.
    weights = _dropped(next_key(), weights, dropout_p) if dropout_p else weights
    return jnp.einsum("...qk,...kf->...qf", weights, value)


@_replaces(F.cross_entropy)
def _cross_entropy(
    input: jax.Array,
    target: jax.Array,
    weight: jax.Array | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> jax.Array:
    if size_average is not None or reduce is not None:
        raise NotImplementedError("cross_entropy is called with size_average or reduce. Use its reduction instead.")
    logits = upcast(jnp.moveaxis(input, 1, -1) if input.ndim > 2 else input)
    log_probabilities = jax.nn.log_softmax(logits)
    weighted = log_probabilities if weight is None else log_probabilities * weight
    if jnp.issubdtype(target.dtype, jnp.floating):
        losses = -(weighted * (jnp.moveaxis(target, 1, -1) if input.ndim > 2 else target)).sum(-1)
        counts = is_counted = jnp.ones(losses.shape, bool)
    else:
        is_counted = target != ignore_index
        labels = jnp.where(is_counted, target, 0)
        losses = -jnp.take_along_axis(weighted, labels[..., None], -1)[..., 0]
        counts = is_counted if weight is None else is_counted * weight[labels]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * weighted.mean(-1)
    losses = jnp.where(is_counted, losses, 0)
    total = losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counts.sum()
    return total.astype(input.dtype)


@_replaces(F.embedding)
def _embedding(
    input: jax.Array, weight: jax.Array, padding_idx: int | None = None, max_norm: None = None, *_: Any, **options: Any
) -> jax.Array:
    if max_norm is not None or options.get("scale_grad_by_freq"):
        raise NotImplementedError(
            "An embedding has max_norm or scale_grad_by_freq, which are not supported. Unset them."
        )
    rows = weight[input]
    if padding_idx is None:
        return rows
    return jnp.where((input == padding_idx % len(weight))[..., None], lax.stop_gradient(rows), rows)


@_replaces(F.batch_norm)
def _batch_norm(
    input: jax.Array,
    running_mean: jax.Array | None,
    running_var: jax.Array | None,
    weight: jax.Array | None = None,
    bias: jax.Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> jax.Array:
    if training and running_mean is not None:
        raise NotImplementedError(
            "A BatchNorm is in training mode, but a pure function cannot keep its running statistics. Call .eval() on "
            "it to hold them fixed, as is usual in fine-tuning, or make it with track_running_stats=False."
        )
    x, others = upcast(input), (0, *range(2, input.ndim))
    mean, variance = (x.mean(others), x.var(others)) if training else (running_mean, running_var)

    def by_channel(vector: Any) -> jax.Array:
        return jnp.expand_dims(vector, others)

    x = (x - by_channel(mean)) * lax.rsqrt(by_channel(variance) + eps)
    x = x if weight is None else x * by_channel(weight)
    return (x if bias is None else x + by_channel(bias)).astype(input.dtype)


@_replaces(torch._grouped_mm, F.grouped_mm)
def _grouped_matmul(
    rows: jax.Array, matrices: jax.Array, offs: jax.Array, bias: None = None, out_dtype: None = None
) -> jax.Array:
    if bias is not None or out_dtype is not None or (rows.ndim, matrices.ndim) != (2, 3):
        raise NotImplementedError("Only a grouped_mm of rows with a stack of matrices is supported, without a bias.")
    return lax.ragged_dot(rows, matrices, jnp.diff(offs, prepend=0))


@_replaces(torch.searchsorted)
def _search_sorted(
    sorted_sequence: jax.Array,
    values: jax.Array,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> jax.Array:
    search = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    by_row = jnp.vectorize(search, signature="(n),(m)->(m)")
    return (search if sorted_sequence.ndim == 1 else by_row)(sorted_sequence, values)
