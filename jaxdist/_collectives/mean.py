"""The weighted mean over workers, exact or through a compressor with error feedback.

A weight of 0 leaves a value out, even a NaN. A weight that is negative or NaN makes the mean NaN.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.axes import (
    Axes,
    any_worker,
    axes_that_shard_model,
    compiler_axes,
    mapped_axes,
    psum,
    vary_like,
    varying_axes,
    worker_count,
)
from jaxdist._collectives.early import current_deadline, early_sums, sending_early, sent_after
from jaxdist._common.checks import check_number
from jaxdist._common.traits import Traits
from jaxdist._common.trees import all_finite, dtype_of, is_inexact, upcast, weight_dtype, with_leaves


def checked_weight(weight: jax.Array) -> jax.Array:
    """`weight`, or NaN where it is negative. A compiled step cannot raise, and must not drop the value in silence."""
    return jnp.where(weight >= 0, weight, jnp.nan)


@jax.jit  # It is applied leaf by leaf, and is then traced only once for each shape.
def scaled(x: Any, weight: Any) -> jax.Array:
    """`weight * x` in at least float32. A weight of 0 gives 0, even if `x` is NaN."""
    x = upcast(x)
    return jnp.where(weight != 0, x, 0) * jnp.asarray(weight, weight_dtype(x))


def safe_divide(x: Any, total: Any) -> jax.Array:
    """`x / total`, for an `x` that is 0 if the total is."""
    return x / jnp.where(total != 0, total, 1)


def worker_weight(batch_weight: Any = None, participating: Any = None) -> Any:
    """The per-worker keywords of `update` as one weight. Constants stay constants, and need no collective."""
    for name, value in {"batch_weight": batch_weight, "participating": participating}.items():
        if value is not None and jnp.shape(value):
            raise ValueError(f"{name} has shape {jnp.shape(value)}, but must be a scalar: this worker's own value.")
    weight = 1.0 if batch_weight is None else batch_weight
    is_present = True if participating is None else participating
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if isinstance(weight, jax.core.Tracer) or isinstance(is_present, jax.core.Tracer):
        return jnp.where(is_present, checked_weight(jnp.asarray(weight, dtype)), 0)
    check_number("batch_weight", float(weight), lambda w: 0 <= w < np.inf, "a finite count that is not negative")
    return dtype.type(weight if is_present else 0)


SMALL_LEAF = 2**15  # elements; for a larger leaf, packing and unpacking cost more than its own all-reduce
MAX_BUCKET_SIZE = 2**23  # elements; bounds the extra memory that packing takes
MAX_BUCKET_LEAVES = 64  # The time to compile a concatenation grows faster than the number of its operands.
MAX_EARLY_MESSAGE = 10**9  # elements; a bucket stays below twice its limit, and its positions must fit 32 bits


def buckets(
    leaves: Sequence[jax.Array],
    alone_from: int = MAX_BUCKET_SIZE,
    max_size: int = MAX_BUCKET_SIZE,
    max_leaves: int = MAX_BUCKET_LEAVES,
) -> Iterator[list[int]]:
    """Groups the indices of `leaves` into buckets of bounded size. A leaf of `alone_from` elements is its own.

    Leaves share a bucket only if they have one dtype and vary over the same axes, since packing would change either.
    """
    filling: dict[Any, tuple[list[int], int]] = {}  # for each kind of leaf, the open bucket and its size
    for index, leaf in enumerate(leaves):
        if leaf.size >= alone_from:
            yield [index]
            continue
        kind = leaf.dtype, varying_axes(leaf)
        members, size = filling.pop(kind, ([], 0))
        members.append(index)
        if size + leaf.size >= max_size or len(members) == max_leaves:
            yield members
        else:
            filling[kind] = members, size + leaf.size
    yield from (members for members, _ in filling.values())


def pad_to(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, (0, -x.size % multiple)) if x.size % multiple else x


def pack(leaves: Sequence[jax.Array], align: int = 1) -> jax.Array:
    """One vector in which each leaf starts at a multiple of `align`."""
    return jnp.concatenate([pad_to(leaf.ravel(), align) for leaf in leaves])


def unpack(flat: jax.Array, like: Sequence[jax.Array], align: int = 1) -> list[jax.Array]:
    """The leaves that `pack(like, align)` has put into `flat`."""
    starts = list(np.cumsum([0, *(x.size + -x.size % align for x in like[:-1])], dtype=np.int32))
    # XLA fuses each slice into what reads it. On CPUs, it then compiles a kernel for each offset that it knows, but
    # only one for all the leaves of a shape if the offsets are hidden from it.
    starts = lax.platform_dependent(starts, cpu=lax.optimization_barrier, default=lambda starts: starts)
    slices = (
        lax.dynamic_slice(flat, [at], [x.size], allow_negative_indices=False)
        for at, x in zip(starts, like, strict=True)
    )
    return [part.reshape(x.shape) for part, x in zip(slices, like, strict=True)]


def sum_leaves(leaves: Sequence[jax.Array], axes: Axes) -> list[jax.Array]:
    """Each leaf summed over the workers. Small leaves are packed into buckets, each of which is one all-reduce."""
    if not axes:
        return list(leaves)
    # Flattening a sharded leaf would gather it, and if the workers share one device, nothing is sent anyway.
    devices = worker_count(tuple(set(axes) & set(mapped_axes())))
    should_pack = devices > 1 and not compiler_axes()
    sums: dict[int, jax.Array] = {}
    for bucket in buckets(leaves, alone_from=SMALL_LEAF if should_pack else 0):
        members = [leaves[index] for index in bucket]
        summed = unpack(psum(pack(members), axes), members) if len(members) > 1 else [psum(members[0], axes)]
        sums.update(zip(bucket, summed, strict=True))
    return [sums[index] for index in range(len(leaves))]


MeansAndLost = tuple[list[jax.Array], list[jax.Array]]


def per_bucket(fn: Callable[[list[jax.Array]], MeansAndLost], leaves: Sequence[jax.Array], axes: Axes) -> MeansAndLost:
    """Applies `fn`, which may flatten its leaves and returns two lists shaped like them, bucket by bucket.

    Where the compiler shards arrays, each device gets its own shard of every leaf, so none is gathered or sent twice.
    """
    sharded = compiler_axes() if axes and set(axes) <= set(mapped_axes()) else {}
    specs = [_spec_over(leaf.shape, sharded) for leaf in leaves]
    # A leaf that is replicated over an axis must not share a message with one that is sharded over it.
    kinds = [frozenset(jax.tree.leaves(tuple(spec))) for spec in specs]
    results: dict[int, tuple[jax.Array, jax.Array]] = {}
    deadline = current_deadline()
    limits = () if deadline is None else (MAX_EARLY_MESSAGE, MAX_EARLY_MESSAGE, len(leaves))

    def on_bucket(bucket: list[jax.Array], deadline: jax.Array | None) -> MeansAndLost:
        with sending_early(deadline):  # It is an argument, since a `shard_map` gives it another type.
            return fn(bucket)

    for kind in dict.fromkeys(kinds):
        alike = [index for index, other in enumerate(kinds) if other == kind]
        for bucket in buckets([leaves[index] for index in alike], *limits):
            members = [alike[position] for position in bucket]
            run = on_bucket
            if sharded:
                spec = [specs[index] for index in members]
                rest = set(jax.sharding.get_abstract_mesh().axis_names) - set(mapped_axes())
                check = any(varying_axes(leaves[index]) for index in members)
                in_specs, out_specs = (spec, jax.P()), (spec, spec)
                run = jax.shard_map(run, in_specs=in_specs, out_specs=out_specs, axis_names=rest, check_vma=check)
            means, lost = run([leaves[index] for index in members], deadline)
            results.update(zip(members, zip(means, lost, strict=True), strict=True))
    return [results[i][0] for i in range(len(leaves))], [results[i][1] for i in range(len(leaves))]


def _spec_over(shape: tuple[int, ...], axes: dict[str, int]) -> jax.P:
    """A spec that shards an array over `axes`, each along the longest dim that it still divides."""
    taken: list[tuple[str, ...]] = [() for _ in shape]
    for axis, size in axes.items():
        left = [length // math.prod(axes[name] for name in names) for length, names in zip(shape, taken, strict=True)]
        if dims := [dim for dim, length in enumerate(left) if length % size == 0]:
            taken[max(reversed(dims), key=left.__getitem__)] += (axis,)
    return jax.P(*(names or None for names in taken))


Leaves = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Compressor:
    """A lossy mean over workers. Weights, overflows and error feedback are handled around it.

    Attributes:
        mean: `mean(leaves, memory, axes)` takes this worker's real arrays, in at least float32, and returns
            `(means, lost, memory)`. The means must be the same on all workers. `lost` is, for each leaf, what this
            worker failed to get across: the exact mean is `means + pmean(lost)`.
        init: `init(leaf)` gives the one array that is remembered for a leaf; `memory` is the list of them.
        error_feedback: Whether what was lost is added to the next message.
    """

    mean: Callable[[Leaves, Leaves, Axes], tuple[Leaves, Leaves, Leaves]]
    init: Callable[[jax.Array], jax.Array] | None = None
    error_feedback: bool = True


class MeanState(NamedTuple):
    residual: ArrayTree = None  # what this worker's compressed messages have lost so far
    memory: ArrayTree = None  # what the compressor keeps between calls

    def distributed_traits(self) -> Traits:
        return Traits(is_lossy=self.residual is not None or self.memory is not None)


def init_mean(tree: ArrayTree, compress: Compressor | None) -> MeanState:
    if compress is None:
        return MeanState()
    zeros = jax.tree.map(lambda x: jnp.zeros_like(upcast(x)) if _is_real(x) else None, tree)
    return MeanState(
        zeros if compress.error_feedback else None, jax.tree.map(compress.init, zeros) if compress.init else ()
    )


def weighted_mean(
    tree: ArrayTree, weight: Any, axes: Axes, compress: Compressor | None = None, state: MeanState = MeanState()
) -> tuple[ArrayTree, MeanState]:
    """The mean of `tree` over the workers, in the dtypes of `tree`; zero if every weight is.

    A worker of weight 0 adds nothing, not even a NaN. Integer leaves are returned as they are.
    """
    leaves, treedef = jax.tree.flatten(tree)
    workers, share = worker_count(axes), safe_divide(weight, psum(weight, axes))
    inexact = [i for i, x in enumerate(leaves) if is_inexact(x)]
    lossy = [i for i in inexact if _is_real(leaves[i])] if compress else []
    exact = sorted(set(inexact) - set(lossy))

    means: dict[int, jax.Array] = {}
    if compress is not None:
        messages = [scaled(leaves[i], share) * workers for i in lossy]
        received, state = _compressed_mean(messages, weight != 0, axes, compress, state)
        means.update(zip(lossy, received, strict=True))
    means.update(zip(exact, exact_mean([leaves[i] for i in exact], weight, share, axes), strict=True))
    results = [means[i].astype(dtype_of(x)) if i in means else _passed_through(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(treedef, results), state


def exact_mean(leaves: Leaves, weight: Any, share: Any, axes: Axes) -> Leaves:
    """The mean in at least float32, for a worker with this `weight`, which is this `share` of all the weights."""
    # Scaling by the share before summing keeps every partial sum within the range of the inputs. But with equal
    # weights, a leaf of 32 bits or more is summed first: scaling it afterwards fuses into the optimizer.
    are_equal = not isinstance(weight, jax.core.Tracer) and weight > 0
    if are_equal and not axes:
        return list(map(jnp.asarray, leaves))
    is_scaled_later = [are_equal and jnp.finfo(dtype_of(x)).bits >= 32 for x in leaves]
    sent = [jnp.asarray(x) if later else scaled(x, share) for x, later in zip(leaves, is_scaled_later, strict=True)]
    with early_sums():
        sums = zip(sum_leaves(sent, axes), is_scaled_later, strict=True)
    share_as = functools.cache(lambda dtype: jnp.asarray(share, dtype))
    return [x * share_as(weight_dtype(x)) if later else x for x, later in sums]


def _compressed_mean(
    messages: Leaves, is_present: Any, axes: Axes, compress: Compressor, state: MeanState
) -> tuple[Leaves, MeanState]:
    """The plain mean of the workers' `messages`, through the compressor and with error feedback."""
    residuals, treedef = jax.tree.flatten(state.residual)
    if compress.error_feedback:  # A worker that sits out keeps its residual for a later message.
        messages = [x + jnp.where(is_present, residual, 0) for x, residual in zip(messages, residuals, strict=True)]
    # A compressor may drop the very entry that overflowed, and loss scaling must see it all the same.
    overflow = any_worker(~all_finite(messages), (*axes, *axes_that_shard_model(messages, axes)))

    means, lost, memory = messages, list(map(jnp.zeros_like, messages)), jax.tree.leaves(state.memory)
    if worker_count(axes) > 1:  # Otherwise nothing is sent, and so nothing need be rounded.
        means, lost, memory = compress.mean(sent_after(overflow, messages), memory, axes)
    if compress.error_feedback:
        residuals = [x + jnp.where(is_present, 0, residual) for x, residual in zip(lost, residuals, strict=True)]
    new_state = MeanState(jax.tree.unflatten(treedef, residuals), with_leaves(state.memory, memory))

    means = [jnp.where(overflow, jnp.nan, x) for x in means]
    return means, vary_like(optax.tree.where(overflow, state, new_state), state)


def _is_real(x: Any) -> bool:
    return is_inexact(x) and jnp.issubdtype(dtype_of(x), jnp.floating)


def _passed_through(x: Any) -> Any:
    # A fresh empty leaf is typed as the same on all workers, like the means around it.
    return jnp.zeros(x.shape, x.dtype) if jnp.issubdtype(dtype_of(x), jnp.number) and not jnp.size(x) else x
