"""The trimmed mean over workers, value by value. The median is the one that trims a half."""

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.axes import Axes, all_gather, all_to_all, worker_count
from jaxdist._collectives.early import early_message
from jaxdist._collectives.mean import Leaves, MeansAndLost, pack, pad_to, per_bucket, unpack
from jaxdist._common.trees import cast_like, floats, upcast, with_floats

MEDIAN = 0.5


def trimmed_mean_of(stack: jax.Array, fraction: float) -> jax.Array:
    """The mean over the first dim, without NaN, and without that `fraction` of the rest at each end.

    At least the middle one or two entries stay. Where there is nothing but NaN, so is the result.
    """
    if jnp.iscomplexobj(stack):
        return lax.complex(trimmed_mean_of(stack.real, fraction), trimmed_mean_of(stack.imag, fraction))
    counts = np.arange(len(stack) + 1)
    # The table is worked out in 64 bits, in which a product such as 0.7 * 10 is rounded as NumPy and SciPy round it.
    cuts = np.minimum((fraction * counts).astype(int), np.maximum(counts - 1, 0) // 2)
    count = (~jnp.isnan(stack)).sum(0, keepdims=True)
    cut, rank = jnp.asarray(cuts)[count], lax.broadcasted_iota(count.dtype, stack.shape, 0)
    terms = jnp.sort(upcast(stack), 0) / (count - 2 * cut).astype(upcast(stack).dtype)  # NaN is sorted last.
    return jnp.where(count[0] > 0, terms.sum(0, where=(cut <= rank) & (rank < count - cut)), jnp.nan)


def trimmed_mean(tree: ArrayTree, is_present: jax.Array, axes: Axes, fraction: float) -> ArrayTree:
    """`trimmed_mean_of` the present workers' values, in the dtypes of `tree`. Integer leaves are returned as they are.

    Each worker sorts one chunk of everyone's values, so nobody's traffic or memory grows with the number of workers.
    """

    def of_a_bucket(leaves: Leaves) -> MeansAndLost:
        chunks = pad_to(pack(leaves), worker_count(axes)).reshape(worker_count(axes), -1)
        own = trimmed_mean_of(early_message(lambda: all_to_all(chunks, axes)), fraction)
        return unpack(all_gather(own, axes).ravel(), leaves), leaves

    sent = [jnp.where(is_present, upcast(x), jnp.nan) for x in floats(tree)]
    means, _ = per_bucket(of_a_bucket, sent, axes)
    return with_floats(tree, cast_like(means, floats(tree)))
