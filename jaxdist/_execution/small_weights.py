"""Gathers the small vectors that `fsdp` splits, such as biases and gains, in a few collectives before the loss runs.

Left to the compiler, each is gathered on its own, in both passes, and each time all devices wait for the slowest.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.mean import SMALL_LEAF, buckets
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._plans.mesh import FSDP


def with_whole_vectors(weights: ArrayTree, specs: Sequence[jax.P], fsdp: int) -> PyTree:
    """`weights`, whose leaves have these `specs`, with the small vectors whole on each of the `fsdp` devices."""
    leaves = jax.tree.leaves(weights)
    small = [i for i, x in enumerate(leaves) if x.ndim == 1 and x.size < SMALL_LEAF and specs[i] == jax.P(FSDP)]
    for bucket in buckets([leaves[i] for i in small]):
        members = [small[position] for position in bucket]
        # A row is one device's shards, so it can pack them without a word to the others.
        shards = [leaves[i].reshape(fsdp, -1) for i in members]
        packed = lax.with_sharding_constraint(jnp.concatenate(shards, axis=1), jax.P(FSDP))
        whole = lax.with_sharding_constraint(packed, jax.P())
        ends = np.cumsum([x.shape[1] for x in shards])
        for i, part in zip(members, jnp.split(whole, ends[:-1], axis=1), strict=True):
            leaves[i] = lax.with_sharding_constraint(part.ravel(), jax.P())
    return with_leaves(weights, leaves)
