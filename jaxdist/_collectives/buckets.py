"""Packing leaves together, so that many small ones travel as one."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._collectives.axes import Axes, compiler_axes, mapped_axes, worker_count
from jaxdist._collectives.primitives import psum

SMALL_LEAF = 2**15  # elements; a larger leaf gains less from company than its two copies cost
BUCKET = 2**23  # elements; bounds the extra memory that packing takes
MEMBERS = 64  # leaves; the time to compile a concatenation grows faster than their number


def buckets(leaves: Sequence[jax.Array], alone_from: int = BUCKET) -> Iterator[list[int]]:
    """Groups the indices of `leaves` by dtype into buckets of bounded size."""
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, leaf in enumerate(leaves):
        if leaf.size >= alone_from:
            yield [index]
            continue
        members, size = filling.pop(leaf.dtype, ([], 0))
        members.append(index)
        if size + leaf.size >= BUCKET or len(members) == MEMBERS:
            yield members
        else:
            filling[leaf.dtype] = members, size + leaf.size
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
    """Each leaf summed over the workers."""
    # Flattening a sharded leaf would gather it, and without a wire there is nothing to gain.
    alone = compiler_axes() or worker_count(tuple(set(axes) & set(mapped_axes()))) == 1
    sums: dict[int, jax.Array] = {}
    for bucket in buckets(leaves, alone_from=0 if alone else SMALL_LEAF):
        members = [leaves[index] for index in bucket]
        summed = unpack(psum(pack(members), axes), members) if len(members) > 1 else [psum(members[0], axes)]
        sums.update(zip(bucket, summed, strict=True))
    return [sums[index] for index in range(len(leaves))]


Pair = tuple[list[jax.Array], list[jax.Array]]


def per_bucket(fn: Callable[[list[jax.Array]], Pair], leaves: Sequence[jax.Array], axes: Axes) -> Pair:
    """Applies `fn`, which may flatten its leaves and returns two lists shaped like them, bucket by bucket.

    Where the compiler shards arrays, each device gets its own part of every leaf, so none is gathered or sent twice.
    """
    sharded = compiler_axes() if axes and set(axes) <= set(mapped_axes()) else {}
    specs = [_spread(leaf.shape, sharded) for leaf in leaves]
    # Leaves that are whole on several devices must not share a message with parts that differ between them.
    kinds = [frozenset(jax.tree.leaves(tuple(spec))) for spec in specs]
    results: dict[int, tuple[jax.Array, jax.Array]] = {}
    for kind in dict.fromkeys(kinds):
        alike = [index for index, other in enumerate(kinds) if other == kind]
        for bucket in buckets([leaves[index] for index in alike]):
            members = [alike[position] for position in bucket]
            run = fn
            if sharded:
                spec = [specs[index] for index in members]
                rest = set(jax.sharding.get_abstract_mesh().axis_names) - set(mapped_axes())
                check = any(jax.typeof(leaves[index]).manual_axis_type.varying for index in members)
                run = jax.shard_map(fn, in_specs=(spec,), out_specs=(spec, spec), axis_names=rest, check_vma=check)
            results.update(zip(members, zip(*run([leaves[index] for index in members]), strict=True), strict=True))
    return [results[i][0] for i in range(len(leaves))], [results[i][1] for i in range(len(leaves))]


def _spread(shape: tuple[int, ...], axes: dict[str, int]) -> jax.P:
    """A spec that gives each axis the longest dim that it still divides."""
    taken: list[tuple[str, ...]] = [() for _ in shape]
    for axis, size in axes.items():
        left = [length // math.prod(axes[name] for name in names) for length, names in zip(shape, taken, strict=True)]
        if dims := [dim for dim, length in enumerate(left) if length % size == 0]:
            taken[max(reversed(dims), key=left.__getitem__)] += (axis,)
    return jax.P(*(names or None for names in taken))
