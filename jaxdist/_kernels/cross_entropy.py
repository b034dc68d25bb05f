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
    can_split_by_hand,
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
    wide_product,
    wide_type,
)
from jaxdist._plans.mesh import MODEL, SEQUENCE, STAGE

# A pass holds about three arrays of a chunk's size, which keeps it under a quarter of the logits.
_CHUNKS = 16
FEW_LOGITS = 2**18  # a MiB, which is not worth a loop
NEVER = -1e30  # the logit of a word that only pads; finite, since a device may have no other


class Head(NamedTuple):
    """The output layer, or some of its words."""

    table: jax.Array  # [words, features]
    bias: jax.Array | None  # [words]
    is_word: jax.Array | None = None  # [words]: false for one that only pads

    def padded(self, words: int) -> "Head":
        if words == len(self.table):
            return self
        is_word = jnp.ones(len(self.table), bool) if self.is_word is None else self.is_word
        return jax.tree.map(lambda x: pad_to(x, 0, words), self._replace(is_word=is_word))


_Operands = tuple[jax.Array, Head, jax.Array]  # the hidden states, the head and the labels


class Arithmetic(NamedTuple):
    precision: Any  # what the products ask for, or None
    rounds_logits: bool  # whether the product has a half result, as all do under the trainer's `precision`
    soft_cap: float | None
    on_label: float  # the target distribution: this much on the label, and `on_each` more on every word
    on_each: float
    z_loss: float


class Summary(NamedTuple):
    """For each token."""

    normalizer: jax.Array  # the logsumexp of the logits
    target: jax.Array  # these words' share of the mean logit under the target distribution

    def losses(self, z_loss: float) -> jax.Array:
        losses = self.normalizer - self.target
        return losses + z_loss * self.normalizer**2 if z_loss else losses

    def combined(self) -> "Summary":
        """The summary of several parts of the vocabulary, which are stacked on a first dim."""
        return Summary(jax.nn.logsumexp(self.normalizer, axis=0), self.target.sum(0))


def summarize(hidden: jax.Array, head: Head, labels: jax.Array, arithmetic: Arithmetic) -> Summary:
    words = len(head.table)
    if labels.size * words <= FEW_LOGITS:
        return at_once(hidden, head, labels, arithmetic)
    # Accelerators multiply in tiles of 128, where that costs little padding.
    width = round_up(words, _CHUNKS) // _CHUNKS
    width = round_up(width, 128) if width >= 1024 else width
    chunks = jax.tree.map(lambda x: x.reshape(-1, width, *x.shape[1:]), head.padded(round_up(words, width)))
    # Another device's label must not be taken for a word that pads these.
    return _in_chunks(hidden, chunks, jnp.where(labels < words, labels, -1), arithmetic)


def at_once(hidden: jax.Array, head: Head, labels: jax.Array, arithmetic: Arithmetic) -> Summary:
    logits = _logits(hidden, head, arithmetic)
    return Summary(jax.nn.logsumexp(logits, axis=-1), _target(logits, head, labels, arithmetic))


def _logits(hidden: jax.Array, head: Head, arithmetic: Arithmetic) -> jax.Array:
    if arithmetic.rounds_logits:
        logits = _product(hidden, head.table, arithmetic)
    else:
        logits = wide_product("...f,wf->...w", hidden, head.table, arithmetic.precision)
    return _finished(logits, head.bias, head.is_word, arithmetic)


def _product(hidden: jax.Array, table: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    return jnp.inner(hidden, table, precision=arithmetic.precision).astype(wide_type(hidden))


def _finished(
    logits: jax.Array, bias: jax.Array | None, is_word: jax.Array | None, arithmetic: Arithmetic
) -> jax.Array:
    if bias is not None:
        logits += jnp.broadcast_to(bias, logits.shape)
    if cap := arithmetic.soft_cap:
        logits = cap * jnp.tanh(logits / cap)
    return logits if is_word is None else jnp.where(jnp.broadcast_to(is_word, logits.shape), logits, NEVER)


def _target(logits: jax.Array, head: Head, labels: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    # A select fuses with its neighbours in both passes. The gradient of a gather would be a scatter, which does not.
    is_label = lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim) == labels[..., None]
    at_label = jnp.where(is_label, logits, 0).sum(-1)
    if not arithmetic.on_each:
        return at_label
    is_word = None if head.is_word is None else jnp.broadcast_to(head.is_word, logits.shape)
    return arithmetic.on_label * at_label + arithmetic.on_each * logits.sum(-1, where=is_word)


def _first_words(chunks: Head) -> jax.Array:
    count, width, _ = chunks.table.shape
    return width * jnp.arange(count, dtype=jnp.int32)


@functools.partial(jax.custom_jvp, nondiff_argnums=[3])
def _in_chunks(hidden: jax.Array, chunks: Head, labels: jax.Array, arithmetic: Arithmetic) -> Summary:
    def add(so_far: Summary, scanned: tuple[Head, jax.Array]) -> tuple[Summary, None]:
        chunk, first_word = scanned
        logits = _logits(hidden, chunk, arithmetic)
        shift = jnp.maximum(so_far.normalizer, logits.max(-1))
        total = jnp.exp(so_far.normalizer - shift) + jnp.exp(logits - shift[..., None]).sum(-1)
        target = _target(logits, chunk, labels - first_word, arithmetic)
        return Summary(shift + jnp.log(total), so_far.target + target), None

    zeros = jnp.zeros_like(labels, wide_type(hidden))
    return lax.scan(add, Summary(zeros + NEVER, zeros), (chunks, _first_words(chunks)))[0]


@_in_chunks.defjvp
def _(arithmetic: Arithmetic, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Summary, Summary]:
    """The normalizer changes by the mean change of the logits under their softmax.

    JAX transposes this into the backward pass, which computes each chunk's logits again. As the normalizer is known by
    then, one sweep over them gives their cotangent. A `custom_vjp` would make a gradient of the table for each example
    under a `vmap`.
    """
    (hidden, chunks, labels), (d_hidden, d_chunks, _) = primals, tangents
    summary = _in_chunks(hidden, chunks, labels, arithmetic)
    wide_d_hidden = d_hidden.astype(wide_type(hidden))  # so that the chunks' cotangents are not summed in a half type

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(chunk: Head, d_chunk: Head, first_word: jax.Array) -> Summary:
        product = functools.partial(_product, arithmetic=arithmetic)
        _, d_product = jax.jvp(product, (hidden, chunk.table), (wide_d_hidden.astype(hidden.dtype), d_chunk.table))
        finish = functools.partial(_finished, is_word=chunk.is_word, arithmetic=arithmetic)
        raw = _logits(hidden, Head(chunk.table, None), arithmetic._replace(soft_cap=None))
        logits, d_logits = jax.jvp(finish, (raw, chunk.bias), (d_product, d_chunk.bias))
        probabilities = jnp.exp(logits - summary.normalizer[..., None])
        return Summary((probabilities * d_logits).sum(-1), _target(d_logits, chunk, labels - first_word, arithmetic))

    changes = lax.map(lambda operands: one(*operands), (chunks, d_chunks._replace(is_word=None), _first_words(chunks)))
    return summary, jax.tree.map(lambda x: x.sum(0), changes)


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
    splits the vocabulary, whatever its size.

    Args:
        hidden: `[..., features]`.
        table: `[words, features]`: an embedding table, or the transposed kernel of an output layer.
        labels: Integers, `[...]`. A negative one is ignored, with a loss of 0. That of one beyond the words is NaN.
        bias: `[words]`, which is added to the logits.
        soft_cap: Turns the logits, with their bias, into `soft_cap * tanh(logits / soft_cap)`.
        label_smoothing: The share of the target that is spread evenly over all words, as by `optax.smooth_labels`.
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
    # If a bias of -inf banned all of one device's words, their logsumexp would have no gradient.
    head = Head(table, None if bias is None else jnp.maximum(bias.astype(wide_type(table)), NEVER))
    labels = labels.astype(jnp.int32)
    targets = 1 - float(label_smoothing), float(label_smoothing) / len(table)
    arithmetic = Arithmetic(precision, half is not None, checked_cap(soft_cap), *targets, float(z_loss))
    losses = run_cross_entropy((hidden, head, labels), arithmetic)
    return jnp.where(labels < 0, 0, jnp.where(labels < len(table), losses, jnp.nan))


def _check(hidden: jax.Array, table: jax.Array, labels: jax.Array, bias: jax.Array | None) -> None:
    if table.ndim != 2 or hidden.shape[-1:] != table.shape[1:] or not len(table):
        raise ValueError(
            f"table has shape {table.shape} and hidden {hidden.shape}, but they must be [words, features] and "
            "[..., features]. For the kernel of a Dense layer, pass kernel.T."
        )
    if labels.shape != hidden.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"labels is {labels.dtype}{list(labels.shape)}, but must be integers of shape {hidden.shape[:-1]}: one "
            "word for each token. For next-token prediction, pass hidden[:, :-1] and tokens[:, 1:]."
        )
    if bias is not None and bias.shape != table.shape[:1]:
        raise ValueError(f"bias has shape {bias.shape}, but must have one entry for each of the {len(table)} words.")


@functools.partial(jax.jit, static_argnums=1)
def run_cross_entropy(operands: _Operands, arithmetic: Arithmetic) -> jax.Array:
    if kernel_calls.is_reading():
        return kernel_calls.kernel_call(kernel_calls.CROSS_ENTROPY, run_cross_entropy, _formula, operands, arithmetic)

    def on_all_devices(x: _Operands) -> jax.Array:
        return _on_all_devices(*x, arithmetic).losses(arithmetic.z_loss)

    return in_any_mesh(on_all_devices, operands, result_dims=operands[2].ndim)


def _formula(operands: _Operands, arithmetic: Arithmetic) -> jax.Array:
    return at_once(*operands, arithmetic._replace(rounds_logits=True)).losses(arithmetic.z_loss)


def _on_all_devices(hidden: jax.Array, head: Head, labels: jax.Array, arithmetic: Arithmetic) -> Summary:
    """Each device summarizes its own words for its own tokens. Of the logits, only those summaries cross a link."""
    # Where the compiler splits the stages, all of them run the head, so they may as well share it.
    word_axes, by_token = free_axes(MODEL, STAGE), token_axes(labels.shape)
    if not (word_axes or by_token) or not can_split_by_hand():
        return summarize(hidden, head, labels, arithmetic)

    # Shifting the labels leaves one token fewer than `sequence` divides. Tokens do not mix here, so padding is exact.
    real = tuple(map(slice, labels.shape))
    for dim, axes in enumerate(by_token):
        hidden, labels = (pad_to(x, dim, round_up(x.shape[dim], device_count(axes))) for x in (hidden, labels))

    (words, features), devices = head.table.shape, device_count(word_axes)
    head = head.padded(round_up(words, devices))
    # A table whose words do not divide is stored by features. The devices then trade pieces, and none has all of it.
    is_by_features = kernel_calls.is_split_by_features((words, features), devices)
    table_spec = jax.P(None, word_axes) if is_by_features else jax.P(word_axes)

    def on_device(hidden: jax.Array, head: Head, labels: jax.Array) -> Summary:
        if is_by_features:
            head = head._replace(table=lax.all_to_all(head.table, word_axes, 0, 1, tiled=True))
        first_word = lax.axis_index(word_axes) * len(head.table) if word_axes else 0
        return jax.tree.map(lambda x: x[None], summarize(hidden, head, labels - first_word, arithmetic))

    head_specs = jax.tree.map(lambda _: jax.P(word_axes), head)._replace(table=table_spec)
    in_specs = jax.P(*by_token), head_specs, jax.P(*by_token)
    summary = on_shards(on_device, in_specs, jax.P(word_axes, *by_token))(hidden, head, labels).combined()
    return jax.tree.map(lambda x: x[real], summary) if free_axes(SEQUENCE) else summary
