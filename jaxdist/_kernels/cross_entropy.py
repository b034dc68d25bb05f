"""`cross_entropy`, which holds the logits of only a chunk of the vocabulary at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdist._analysis import kernel_calls
from jaxdist._common.checks import check_number
from jaxdist._kernels.operands import (
    asked_precision,
    can_use_shard_map,
    checked_cap,
    device_count,
    free_axes,
    half_type,
    in_any_mesh,
    on_shards,
    pad_to,
    round_up,
    token_axes,
    varying_alike,
    wide_einsum,
    wide_type,
)
from jaxdist._plans.mesh import MODEL, SEQUENCE, STAGE

# A pass holds about three arrays of a chunk's size, which keeps it under a quarter of the logits.
_CHUNKS = 16
FEW_LOGITS = 2**18  # 1 MiB in float32, which is not worth a loop
_PADDING_LOGIT = -1e30  # finite, since a device's share of the vocabulary may be all padding


class OutputHead(NamedTuple):
    """The weights of the output head, for the whole vocabulary or a part of it."""

    table: jax.Array  # [vocabulary, features]
    bias: jax.Array | None  # [vocabulary]
    is_real: jax.Array | None = None  # [vocabulary]: false for padding

    def padded(self, vocabulary: int) -> "OutputHead":
        if vocabulary == len(self.table):
            return self
        is_real = jnp.ones(len(self.table), bool) if self.is_real is None else self.is_real
        return jax.tree.map(lambda x: pad_to(x, 0, vocabulary), self._replace(is_real=is_real))


_Operands = tuple[jax.Array, OutputHead, jax.Array]  # the hidden states, the head and the labels


class _LossSettings(NamedTuple):
    precision: Any  # the precision that the matmul asks for, or None
    rounds_logits: bool  # whether the matmul's result is in the half type, as under the trainer's `precision`
    soft_cap: float | None
    on_label: float  # the target distribution has this much on the label,
    on_each: float  # plus this much on every entry of the vocabulary, for label smoothing
    z_loss: float


class _LogitSummary(NamedTuple):
    """The two numbers for each token that the loss needs from its logits, over all or part of the vocabulary."""

    logsumexp: jax.Array
    target: jax.Array  # the sum of the logits, weighted by the target distribution

    def losses(self, z_loss: float) -> jax.Array:
        losses = self.logsumexp - self.target
        return losses + z_loss * self.logsumexp**2 if z_loss else losses

    def combined(self) -> "_LogitSummary":
        """The summary of several parts of the vocabulary, which are stacked on a first dim."""
        return _LogitSummary(jax.nn.logsumexp(self.logsumexp, axis=0), self.target.sum(0))


def summarize(hidden: jax.Array, head: OutputHead, labels: jax.Array, settings: _LossSettings) -> _LogitSummary:
    """Summarizes the logits on one device, in chunks of the vocabulary unless they are few."""
    vocabulary = len(head.table)
    if labels.size * vocabulary <= FEW_LOGITS:
        return at_once(hidden, head, labels, settings)
    # Accelerators multiply in tiles of 128, where that costs little padding.
    width = round_up(vocabulary, _CHUNKS) // _CHUNKS
    width = round_up(width, 128) if width >= 1024 else width
    chunks = jax.tree.map(lambda x: x.reshape(-1, width, *x.shape[1:]), head.padded(round_up(vocabulary, width)))
    # A label in another device's share of the vocabulary must not match the padding of this share.
    return _in_chunks(hidden, chunks, jnp.where(labels < vocabulary, labels, -1), settings)


def at_once(hidden: jax.Array, head: OutputHead, labels: jax.Array, settings: _LossSettings) -> _LogitSummary:
    logits = _logits(hidden, head, settings)
    return _LogitSummary(jax.nn.logsumexp(logits, axis=-1), _target(logits, head, labels, settings))


def _logits(hidden: jax.Array, head: OutputHead, settings: _LossSettings) -> jax.Array:
    if settings.rounds_logits:
        logits = _raw_logits(hidden, head.table, settings)
    else:
        logits = wide_einsum("...f,wf->...w", hidden, head.table, settings.precision)
    return _finish_logits(logits, head.bias, head.is_real, settings)


def _raw_logits(hidden: jax.Array, table: jax.Array, settings: _LossSettings) -> jax.Array:
    return jnp.inner(hidden, table, precision=settings.precision).astype(wide_type(hidden))


def _finish_logits(
    logits: jax.Array, bias: jax.Array | None, is_real: jax.Array | None, settings: _LossSettings
) -> jax.Array:
    """Applies the bias and the soft cap, and masks the padding."""
    if bias is not None:
        logits += jnp.broadcast_to(bias, logits.shape)
    if cap := settings.soft_cap:
        logits = cap * jnp.tanh(logits / cap)
    return logits if is_real is None else jnp.where(jnp.broadcast_to(is_real, logits.shape), logits, _PADDING_LOGIT)


def _target(logits: jax.Array, head: OutputHead, labels: jax.Array, settings: _LossSettings) -> jax.Array:
    # A select fuses with its neighbours in both passes. The gradient of a gather would be a scatter, which does not.
    is_label = lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim) == labels[..., None]
    at_label = jnp.where(is_label, logits, 0).sum(-1)
    if not settings.on_each:
        return at_label
    is_real = None if head.is_real is None else jnp.broadcast_to(head.is_real, logits.shape)
    return settings.on_label * at_label + settings.on_each * logits.sum(-1, where=is_real)


def _first_ids(chunks: OutputHead) -> jax.Array:
    """The token id at which each chunk begins."""
    count, width, _ = chunks.table.shape
    return width * jnp.arange(count, dtype=jnp.int32)


@functools.partial(jax.custom_jvp, nondiff_argnums=[3])
def _in_chunks(hidden: jax.Array, chunks: OutputHead, labels: jax.Array, settings: _LossSettings) -> _LogitSummary:
    def add(so_far: _LogitSummary, scanned: tuple[OutputHead, jax.Array]) -> tuple[_LogitSummary, None]:
        chunk, first_id = scanned
        logits = _logits(hidden, chunk, settings)
        shift = jnp.maximum(so_far.logsumexp, logits.max(-1))
        total = jnp.exp(so_far.logsumexp - shift) + jnp.exp(logits - shift[..., None]).sum(-1)
        target = _target(logits, chunk, labels - first_id, settings)
        return _LogitSummary(shift + jnp.log(total), so_far.target + target), None

    zeros = jnp.zeros_like(labels, wide_type(hidden))
    return lax.scan(add, _LogitSummary(zeros + _PADDING_LOGIT, zeros), (chunks, _first_ids(chunks)))[0]


@_in_chunks.defjvp
def _(
    settings: _LossSettings, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[_LogitSummary, _LogitSummary]:
    """The tangent of the logsumexp is the mean of the logits' tangents under their softmax.

    JAX transposes this into the backward pass, which recomputes each chunk's logits. The logsumexp is known by then, so
    one sweep over the chunks gives their cotangents. This is not a `custom_vjp`, because under `vmap` that would make a
    gradient of the table for each example.
    """
    (hidden, chunks, labels), (d_hidden, d_chunks, _) = primals, tangents
    summary = _in_chunks(hidden, chunks, labels, settings)
    wide_d_hidden = d_hidden.astype(wide_type(hidden))  # so that the chunks' cotangents are not summed in a half type

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk_tangent(chunk: OutputHead, d_chunk: OutputHead, first_id: jax.Array) -> _LogitSummary:
        matmul = functools.partial(_raw_logits, settings=settings)
        _, d_raw = jax.jvp(matmul, (hidden, chunk.table), (wide_d_hidden.astype(hidden.dtype), d_chunk.table))
        finish = functools.partial(_finish_logits, is_real=chunk.is_real, settings=settings)
        raw = _logits(hidden, OutputHead(chunk.table, None), settings._replace(soft_cap=None))
        logits, d_logits = jax.jvp(finish, (raw, chunk.bias), (d_raw, d_chunk.bias))
        probabilities = jnp.exp(logits - summary.logsumexp[..., None])
        return _LogitSummary((probabilities * d_logits).sum(-1), _target(d_logits, chunk, labels - first_id, settings))

    scanned = chunks, d_chunks._replace(is_real=None), _first_ids(chunks)
    tangents_by_chunk = lax.map(lambda operands: chunk_tangent(*operands), scanned)
    return summary, jax.tree.map(lambda x: x.sum(0), tangents_by_chunk)


def cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> jax.Array:
    """For each token, the softmax cross-entropy of the logits `hidden @ table.T`, without holding all of them.

    It takes a sixteenth of them at a time. In a loss, it runs in the trainer's `precision`, and the plan's `model` axis
    shards the vocabulary, whatever its size.

    Args:
        hidden: `[..., features]`.
        table: `[vocabulary, features]`: an embedding table, or the transposed weight of an output layer.
        labels: Integers, `[...]`. A negative label has a loss of 0, and one beyond the vocabulary has NaN.
        bias: `[vocabulary]`, which is added to the logits.
        soft_cap: Turns the logits, with their bias, into `soft_cap * tanh(logits / soft_cap)`.
        label_smoothing: The share of the target that is spread over the vocabulary, as by `optax.smooth_labels`.
        z_loss: Adds this times the squared logsumexp of the logits (Chowdhery et al., 2022, arxiv.org/abs/2204.02311).

    Returns:
        The losses in at least float32, in the shape of `labels`.

    Example:
        >>> losses = jd.cross_entropy(jnp.ones((2, 3, 8)), jnp.zeros((100, 8)), jnp.zeros((2, 3), int))
        >>> losses.shape, round(float(jnp.exp(losses.mean())))
        ((2, 3), 100)
    """
    hidden, table, labels = map(jnp.asarray, (hidden, table, labels))
    bias = None if bias is None else jnp.asarray(bias)
    _check(hidden, table, labels, bias)
    check_number("label_smoothing", label_smoothing, lambda x: 0 <= x <= 1, "between 0 and 1")
    check_number("z_loss", z_loss, lambda x: 0 <= x < math.inf, "at least 0, such as 1e-4")
    hidden, table, labels, bias = varying_alike((hidden, table, labels, bias))
    precision = asked_precision()
    half = half_type(precision)
    dtype = jnp.result_type(hidden, table, float) if half is None else half
    hidden, table = hidden.astype(dtype), table.astype(dtype)
    # If a bias of -inf banned all of one device's vocabulary, their logsumexp would have no gradient.
    head = OutputHead(table, None if bias is None else jnp.maximum(bias.astype(wide_type(table)), _PADDING_LOGIT))
    labels = labels.astype(jnp.int32)
    targets = 1 - float(label_smoothing), float(label_smoothing) / len(table)
    settings = _LossSettings(precision, half is not None, checked_cap(soft_cap), *targets, float(z_loss))
    losses = run_cross_entropy((hidden, head, labels), settings)
    return jnp.where(labels < 0, 0, jnp.where(labels < len(table), losses, jnp.nan))


def _check(hidden: jax.Array, table: jax.Array, labels: jax.Array, bias: jax.Array | None) -> None:
    if table.ndim != 2 or hidden.shape[-1:] != table.shape[1:] or not len(table):
        raise ValueError(
            f"table has shape {table.shape} and hidden {hidden.shape}, but they must be [vocabulary, features] and "
            "[..., features]. For the kernel of a Dense layer, pass kernel.T."
        )
    if labels.shape != hidden.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"labels is {labels.dtype}{list(labels.shape)}, but must be integers of shape {hidden.shape[:-1]}: one "
            "id for each token. For next-token prediction, pass hidden[:, :-1] and tokens[:, 1:]."
        )
    if bias is not None and bias.shape != table.shape[:1]:
        raise ValueError(
            f"bias has shape {bias.shape}, but must have an entry for each of the table's {len(table)} rows."
        )


@functools.partial(jax.jit, static_argnums=1)
def run_cross_entropy(operands: _Operands, settings: _LossSettings) -> jax.Array:
    if kernel_calls.uses_placeholders():
        return kernel_calls.kernel_call(kernel_calls.CROSS_ENTROPY, run_cross_entropy, _formula, operands, settings)

    def on_all_devices(x: _Operands) -> jax.Array:
        return _on_all_devices(*x, settings).losses(settings.z_loss)

    return in_any_mesh(on_all_devices, operands, result_dims=operands[2].ndim)


def _formula(operands: _Operands, settings: _LossSettings) -> jax.Array:
    return at_once(*operands, settings._replace(rounds_logits=True)).losses(settings.z_loss)


def _on_all_devices(hidden: jax.Array, head: OutputHead, labels: jax.Array, settings: _LossSettings) -> _LogitSummary:
    """Each device summarizes its share of the vocabulary for its own tokens. Only the summaries cross a link."""
    # If `stage` is not manual, every stage runs the output head anyway, so they may as well share the vocabulary.
    vocabulary_axes, by_token = free_axes(MODEL, STAGE), token_axes(labels.shape)
    if not (vocabulary_axes or by_token) or not can_use_shard_map():
        return summarize(hidden, head, labels, settings)

    # Shifting the labels leaves one token fewer than `sequence` divides. Tokens do not mix here, so padding is exact.
    unpadded = tuple(map(slice, labels.shape))
    for dim, axes in enumerate(by_token):
        hidden, labels = (pad_to(x, dim, round_up(x.shape[dim], device_count(axes))) for x in (hidden, labels))

    (vocabulary, features), devices = head.table.shape, device_count(vocabulary_axes)
    head = head.padded(round_up(vocabulary, devices))
    # If the vocabulary does not divide, the table is stored sharded by features. An all-to-all then reshards it.
    is_by_features = kernel_calls.is_sharded_by_features((vocabulary, features), devices)
    table_spec = jax.P(None, vocabulary_axes) if is_by_features else jax.P(vocabulary_axes)

    def on_device(hidden: jax.Array, head: OutputHead, labels: jax.Array) -> _LogitSummary:
        if is_by_features:
            head = head._replace(table=lax.all_to_all(head.table, vocabulary_axes, 0, 1, tiled=True))
        first_id = lax.axis_index(vocabulary_axes) * len(head.table) if vocabulary_axes else 0
        return jax.tree.map(lambda x: x[None], summarize(hidden, head, labels - first_id, settings))

    head_specs = jax.tree.map(lambda _: jax.P(vocabulary_axes), head)._replace(table=table_spec)
    in_specs = jax.P(*by_token), head_specs, jax.P(*by_token)
    summary = on_shards(on_device, in_specs, jax.P(vocabulary_axes, *by_token))(hidden, head, labels).combined()
    return jax.tree.map(lambda x: x[unpadded], summary) if free_axes(SEQUENCE) else summary
