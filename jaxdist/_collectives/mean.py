"""The weighted mean over workers, exact or through a compressor with error feedback."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import Axes, vary_like, worker_count
from jaxdist._collectives.buckets import sum_leaves
from jaxdist._collectives.primitives import any_worker, psum
from jaxdist._collectives.weights import safe_divide, scaled
from jaxdist._traits import Traits
from jaxdist._trees import all_finite, dtype_of, is_inexact, upcast, weight_dtype, with_leaves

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
    residual: ArrayTree = None  # what this worker has yet to get across
    memory: ArrayTree = None  # the compressor's own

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
    means.update(zip(exact, _exact_mean([leaves[i] for i in exact], weight, share, axes), strict=True))
    results = [means[i].astype(dtype_of(x)) if i in means else _untouched(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(treedef, results), state


def _exact_mean(leaves: Leaves, weight: Any, share: Any, axes: Axes) -> Leaves:
    # Scaling by the share before summing keeps every partial sum within the range of the inputs. But with equal
    # weights a wide leaf goes as it is: scaling it afterwards fuses into the optimizer, and saves a pass.
    are_equal = not isinstance(weight, jax.core.Tracer) and weight > 0
    is_scaled_later = [are_equal and jnp.finfo(dtype_of(x)).bits >= 32 for x in leaves]
    sent = [jnp.asarray(x) if later else scaled(x, share) for x, later in zip(leaves, is_scaled_later, strict=True)]
    sums = zip(sum_leaves(sent, axes), is_scaled_later, strict=True)
    return [x * jnp.asarray(share, weight_dtype(x)) if later else x for x, later in sums]


def _compressed_mean(
    messages: Leaves, is_present: Any, axes: Axes, compress: Compressor, state: MeanState
) -> tuple[Leaves, MeanState]:
    owed, treedef = jax.tree.flatten(state.residual)
    if compress.error_feedback:  # A worker that sits out keeps what it owes for a later message.
        messages = [x + jnp.where(is_present, debt, 0) for x, debt in zip(messages, owed, strict=True)]
    means, lost, memory = compress.mean(messages, jax.tree.leaves(state.memory), axes)
    if compress.error_feedback:
        owed = [x + jnp.where(is_present, 0, debt) for x, debt in zip(lost, owed, strict=True)]
    new_state = MeanState(jax.tree.unflatten(treedef, owed), with_leaves(state.memory, memory))

    # A compressor may drop the very entry that overflowed, and loss scaling must see it all the same.
    overflow = any_worker(~all_finite(messages), axes)
    means = [jnp.where(overflow, jnp.nan, x) for x in means]
    return means, vary_like(optax.tree.where(overflow, state, new_state), state)


def _is_real(x: Any) -> bool:
    return is_inexact(x) and jnp.issubdtype(dtype_of(x), jnp.floating)


def _untouched(x: Any) -> Any:
    # A fresh empty leaf is typed as the same on all workers, like the means around it.
    return jnp.zeros(x.shape, x.dtype) if jnp.issubdtype(dtype_of(x), jnp.number) and not jnp.size(x) else x
