"""Compressors: the `compress=` of `all_reduce` and `average_parameters`.

Each shrinks what really crosses the wire, sums in float32, and gives all workers the same bits. With error feedback
(Karimireddy et al., 2019), what one message loses is added to the next. Complex leaves go uncompressed.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._collectives import rounding
from jaxdist._collectives.axes import Axes, all_gather, all_to_all, worker_count, worker_index
from jaxdist._collectives.early import current_deadline, early_message, early_sums
from jaxdist._collectives.mean import Compressor, Leaves, MeansAndLost, pack, pad_to, per_bucket, sum_leaves, unpack
from jaxdist._common.checks import check_count, check_fraction

__all__ = ["Compressor", "bfloat16", "int8", "power_sgd", "quantized", "top_k"]


def bfloat16(*, error_feedback: bool = False) -> Compressor:
    """Sends 16 bits per value: half the bytes of float32.

    Args:
        error_feedback: Whether what a message loses is added to the next.

    Returns:
        A compressor for `all_reduce` or `average_parameters`.
    """

    # The bits travel as integers, since XLA's CPU back end widens a bfloat16 collective to float32.
    def encode(x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)

    def decode(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)

    return _bucketed(functools.partial(_quantized_mean, encode, decode, 1), error_feedback)


def int8(*, error_feedback: bool = True) -> Compressor:
    """`quantized(8)`: 8 bits per value, and a float32 scale per block of 128, which is 0.26 of the bytes of float32.

    Args:
        error_feedback: Whether what a message loses is added to the next.

    Returns:
        A compressor for `all_reduce` or `average_parameters`.
    """
    return quantized(8, error_feedback=error_feedback)


def quantized(bits: int, *, error_feedback: bool = True) -> Compressor:
    """Sends `bits` per value, and a float32 scale per block of 128: 0.07, 0.13 or 0.26 of the bytes of float32.

    Below 8 bits, a block's largest values are clipped if that loses less, since the levels are few.

    Args:
        bits: 2, 4 or 8.
        error_feedback: Whether what a message loses is added to the next. Clipping is biased without it.

    Returns:
        A compressor for `all_reduce` or `average_parameters`.

    Example:
        >>> tx = jd.all_reduce(compress=jd.compression.quantized(2))
        >>> send = jax.vmap(lambda grad: tx.update(grad, tx.init(grad)), axis_name="data")
        >>> mean, state = send(jnp.array([[8.0, 1.0, -7.0]] * 2))
        >>> mean[0].tolist(), state.residual[0].tolist()
        ([8.0, 0.0, -8.0], [0.0, 1.0, 1.0])
    """
    if bits not in (2, 4, 8):
        raise ValueError(f"bits={bits!r}, but it must be 2, 4 or 8, which fill whole bytes. For 16, use bfloat16().")
    encode, decode = (functools.partial(code, bits=int(bits)) for code in (rounding.encode, rounding.decode))
    return _bucketed(functools.partial(_quantized_mean, encode, decode, rounding.BLOCK), error_feedback)


def top_k(fraction: float, *, error_feedback: bool = True) -> Compressor:
    """Sends the largest `fraction` of each leaf (of each shard, if it is sharded), with their positions.

    Every worker receives every other's entries, so unlike the other compressors its traffic grows with the workers.

    Args:
        fraction: The share of the entries to send; at least one of each leaf.
        error_feedback: Whether what a message loses is added to the next.

    Returns:
        A compressor for `all_reduce` or `average_parameters`.

    Example:
        >>> tx = jd.all_reduce(compress=jd.compression.top_k(0.5))
        >>> send = jax.vmap(lambda grad: tx.update(grad, tx.init(grad)), axis_name="data")
        >>> mean, state = send(jnp.array([[8.0, 1.0]] * 2))
        >>> mean[0].tolist(), state.residual[0].tolist()
        ([8.0, 0.0], [0.0, 1.0])
    """
    check_fraction("fraction", fraction)

    def mean(leaves: Leaves, axes: Axes) -> MeansAndLost:
        flat, positions, start = pack(leaves).astype(jnp.float32), [], 0
        for leaf in leaves:
            positions.append(start + lax.top_k(jnp.abs(leaf).ravel(), max(1, round(fraction * leaf.size)))[1])
            start += leaf.size
        kept = jnp.concatenate(positions)
        sent = jnp.stack([kept, lax.bitcast_convert_type(flat[kept], jnp.int32)])
        messages = early_message(lambda: all_gather(sent, axes))

        def add(total: jax.Array, message: jax.Array) -> jax.Array:
            values = lax.bitcast_convert_type(message[1], jnp.float32) / len(messages)
            return total.at[message[0]].add(values, unique_indices=True)

        # One scatter over all workers adds in no fixed order on a GPU, and replicas would drift.
        means = _sum_in_order(add, jnp.zeros(flat.shape), messages)
        return unpack(means, leaves), unpack(flat.at[kept].set(0), leaves)

    return _bucketed(mean, error_feedback)


def power_sgd(rank: int, *, error_feedback: bool = True) -> Compressor:
    """Sends two thin factors of each matrix, by one warm-started power iteration (Vogels et al., 2019).

    A leaf counts as the squarest matrix that grouping its leading and trailing dims gives. Vectors, and matrices that
    the factors would not halve, go uncompressed.

    Args:
        rank: The number of columns in each factor.
        error_feedback: Whether what a message loses is added to the next.

    Returns:
        A compressor for `all_reduce` or `average_parameters`.
    """
    check_count("rank", rank)

    def first_factor(leaf: jax.Array) -> jax.Array:
        """A random Q of the factorisation `leaf ~ P @ Q.T`, or an empty array if the leaf goes uncompressed."""
        rows_plus_columns = [math.prod(leaf.shape[:dim]) + math.prod(leaf.shape[dim:]) for dim in range(leaf.ndim + 1)]
        row_dims = rows_plus_columns.index(min(rows_plus_columns))
        if 2 * rank * rows_plus_columns[row_dims] > leaf.size:
            return jnp.zeros(0, leaf.dtype)
        return jax.random.normal(jax.random.key(0), (*leaf.shape[row_dims:], rank), leaf.dtype)

    def mean(leaves: Leaves, factors: Leaves, axes: Axes) -> tuple[Leaves, Leaves, Leaves]:
        workers, dot = worker_count(axes), functools.partial(jnp.tensordot, precision="highest")
        low_rank = [index for index, q in enumerate(factors) if q.size]
        # The first all-reduce gives P = mean(leaf @ Q), which is made orthonormal. The second gives mean(leaf.T @ P).
        sent = [dot(x, q, q.ndim - 1) if q.size else x for x, q in zip(leaves, factors, strict=True)]
        shares = [x / workers for x in sent]
        with early_sums():
            means = sum_leaves(shares, axes)
        ps = [jnp.linalg.qr(means[i].reshape(-1, rank))[0].reshape(means[i].shape) for i in low_rank]
        own_qs = [dot(leaves[i], p, 2 * [tuple(range(p.ndim - 1))]) for i, p in zip(low_rank, ps, strict=True)]
        lost, factors = [jnp.zeros_like(x) for x in leaves], list(factors)
        for i, p, q in zip(low_rank, ps, sum_leaves([q / workers for q in own_qs], axes), strict=True):
            means[i] = dot(p, q, (-1, -1))
            lost[i] = leaves[i] - means[i]
            # Unit columns keep the next matmul in range, and a zero gradient must not erase the warm start.
            norm = jnp.linalg.vector_norm(q, axis=tuple(range(q.ndim - 1)), keepdims=True)
            factors[i] = jnp.where((norm > 0) & (norm < jnp.inf), q / norm, factors[i])
        return means, lost, factors

    return Compressor(mean, first_factor, error_feedback)


def _bucketed(mean: Callable[[Leaves, Axes], MeansAndLost], error_feedback: bool) -> Compressor:
    """A compressor without memory, from its mean over one bucket."""

    def over_buckets(leaves: Leaves, memory: Leaves, axes: Axes) -> tuple[Leaves, Leaves, Leaves]:
        return *per_bucket(lambda bucket: mean(bucket, axes), leaves, axes), memory

    return Compressor(over_buckets, error_feedback=error_feedback)


def _sum_in_order(add: Callable[..., jax.Array], zero: jax.Array | int, messages: jax.Array) -> jax.Array:
    """Adds up the workers' messages one by one."""
    first = add(zero, messages[0])
    return lax.scan(lambda total, message: (add(total, message), None), first, messages[1:], unroll=8)[0]


def _quantized_mean(encode: Callable, decode: Callable, block: int, leaves: Leaves, axes: Axes) -> MeansAndLost:
    """Each worker averages one chunk and shares it, so that nobody's traffic grows with the number of workers."""
    workers = worker_count(axes)
    chunks = pad_to(pack(leaves, block), workers * block).reshape(workers, -1)
    sent = encode(chunks)
    # Only one transfer can hide behind a step. Two workers need no second if each averages both chunks.
    averages_all = workers == 2 and current_deadline() is not None
    received = early_message(lambda: all_gather(sent, axes) if averages_all else all_to_all(sent, axes))
    # On CPUs, jax 0.10 takes ten times as long for a plain sum over the decoded messages.
    own = _sum_in_order(lambda total, message: total + decode(message) / workers, 0, received)
    shared = encode(own)
    # The chunk's owner keeps the error of the second rounding, times `workers`, since its residual will be averaged.
    is_own = jnp.arange(workers)[:, None] == worker_index(axes)
    lost = chunks - decode(sent) + jnp.where(is_own, workers * jnp.atleast_2d(own - decode(shared)), 0)
    means = decode(shared if averages_all else all_gather(shared, axes))
    return unpack(means.ravel(), leaves, block), unpack(lost.ravel(), leaves, block)
