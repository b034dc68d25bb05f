"""The weighted mean over workers, exact or through a compressor with error feedback."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._checks import check_number
from jaxdist._collectives.axes import Axes, vary_like, worker_count
from jaxdist._collectives.buckets import sum_leaves
from jaxdist._collectives.primitives import any_worker, psum
from jaxdist._trees import PyTree, all_finite, dtype_of, is_inexact, select, widen, with_leaves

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
    residual: PyTree = None  # what this worker has yet to get across
    memory: PyTree = None  # the compressor's own


def worker_weight(batch_weight: Any = None, participating: Any = None) -> Any:
    """The per-worker keywords of `update` as one float32 weight. Constants stay constants, and need no collective."""
    for name, value in {"batch_weight": batch_weight, "participating": participating}.items():
        if value is not None and jnp.shape(value):
            raise ValueError(f"{name} has shape {jnp.shape(value)}, but must be a scalar: this worker's own value.")
    weight = 1.0 if batch_weight is None else batch_weight
    present = True if participating is None else participating
    if isinstance(weight, jax.core.Tracer) or isinstance(present, jax.core.Tracer):
        return jnp.where(jnp.logical_and(present, weight > 0), jnp.asarray(weight, jnp.float32), 0)
    check_number("batch_weight", float(weight), lambda w: 0 <= w < np.inf, "a finite count that is not negative")
    return np.float32(weight if present else 0)


def init_mean(tree: PyTree, compress: Compressor | None) -> MeanState:
    if compress is None:
        return MeanState()
    zeros = jax.tree.map(lambda x: jnp.zeros_like(widen(x)) if _is_real(x) else None, tree)
    return MeanState(
        zeros if compress.error_feedback else None, jax.tree.map(compress.init, zeros) if compress.init else ()
    )


def weighted_mean(
    tree: PyTree, weight: Any, axes: Axes, compress: Compressor | None = None, state: MeanState = MeanState()
) -> tuple[PyTree, MeanState]:
    """The mean of `tree` over the workers, in the dtypes of `tree`; zero if every weight is.

    A worker of weight 0 adds nothing, not even a NaN. Integer leaves are returned as they are.
    """
    leaves, treedef = jax.tree.flatten(tree)
    workers, total = worker_count(axes), psum(weight, axes)
    # Scaling by the share before summing keeps every partial sum within the range of the inputs.
    share = weight / jnp.where(total > 0, total, 1)
    parts = {i: select(weight > 0, widen(x) * share, 0) for i, x in enumerate(leaves) if is_inexact(x)}
    means: dict[int, jax.Array] = {}
    if compress is not None:
        lossy = [i for i in parts if _is_real(leaves[i])]
        messages = [parts.pop(i) * workers for i in lossy]
        received, state = _compressed_mean(messages, weight > 0, axes, compress, state)
        means.update(zip(lossy, received, strict=True))
    # With equal weights, wide leaves go as they are: dividing afterwards fuses into the optimizer, and saves a pass.
    is_equal = not isinstance(weight, jax.core.Tracer) and weight > 0
    plain = {i: jnp.asarray(leaves[i]) for i in parts if is_equal and dtype_of(leaves[i]) == parts[i].dtype}
    for i, summed in zip(parts, sum_leaves(list((parts | plain).values()), axes), strict=True):
        means[i] = summed * share if i in plain else summed
    results = [means[i].astype(dtype_of(x)) if i in means else _untouched(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(treedef, results), state


def _compressed_mean(
    messages: Leaves, present: Any, axes: Axes, compress: Compressor, state: MeanState
) -> tuple[Leaves, MeanState]:
    owed, treedef = jax.tree.flatten(state.residual)
    if compress.error_feedback:
        messages = [x + select(present, e, 0) for x, e in zip(messages, owed, strict=True)]
    means, lost, memory = compress.mean(messages, jax.tree.leaves(state.memory), axes)
    if compress.error_feedback:
        owed = [x + select(present, 0, e) for x, e in zip(lost, owed, strict=True)]
    # A compressor may drop the very entry that overflowed, and loss scaling must see it all the same.
    overflow = any_worker(~all_finite(messages), axes)
    new_state = select(overflow, state, MeanState(jax.tree.unflatten(treedef, owed), with_leaves(state.memory, memory)))
    return [jnp.where(overflow, jnp.nan, x) for x in means], vary_like(new_state, state)


def _is_real(x: Any) -> bool:
    return is_inexact(x) and jnp.issubdtype(dtype_of(x), jnp.floating)


def _untouched(x: Any) -> Any:
    # A fresh empty leaf is typed as the same on all workers, like the means around it.
    return jnp.zeros(x.shape, x.dtype) if jnp.issubdtype(dtype_of(x), jnp.number) and not jnp.size(x) else x
