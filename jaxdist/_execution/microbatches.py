"""Cutting the global batch into a microbatch for each call of the loss."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._execution.weighting import Microbatch
from jaxdist._plans.axes import DATA, FSDP, STAGE, describe_sizes
from jaxdist._plans.plan import Plan

ROWS_DIM = 2  # where a replica's stack of microbatches has the rows of each
_PER_STAGE = 4  # microbatches by default, which leave a fifth of a pipeline's slots idle


class BatchCut(NamedTuple):
    """The global batch as `replicas x accumulate x pipelined x rows`, in that order, with any padding at the end.

    Attributes:
        examples: The length of the batch, without padding.
        replicas: The size of the `data` axis.
        accumulate: How many groups of microbatches a replica runs one after another.
        pipelined: The microbatches in a group, which pass through the pipeline together.
        rows: The rows of a microbatch.
        fsdp: The devices that share those rows.
        copies: How many times the loss is given each row. Above 1 only for a `shard_map` that needs more rows.
    """

    examples: int
    replicas: int
    accumulate: int
    pipelined: int
    rows: int
    fsdp: int
    copies: int = 1

    @property
    def per_replica(self) -> int:
        """The microbatches of one replica."""
        return self.accumulate * self.pipelined

    @property
    def parts(self) -> int:
        """The microbatches of all replicas."""
        return self.replicas * self.per_replica

    @property
    def is_padded(self) -> bool:
        return self.parts * self.rows > self.examples

    def examples_by_replica(self) -> np.ndarray:
        share = self.per_replica * self.rows
        return np.clip(self.examples - share * np.arange(self.replicas), 0, share)

    def describe(self, *, with_fsdp: bool = True) -> str:
        sizes = {DATA: self.replicas, FSDP: self.fsdp if with_fsdp else 1}
        return describe_sizes(sizes | {"accumulate": self.accumulate, "microbatches": self.pipelined})

    def microbatches(self, batch: ArrayTree, key: jax.Array) -> Microbatch:
        """All the microbatches, stacked on the dims `replicas x accumulate x pipelined`, each with a key of its own."""
        stack = self.replicas, self.accumulate, self.pipelined

        def stacked(x: jax.Array) -> jax.Array:
            x = x.reshape(*stack, self.rows, *x.shape[1:])
            x = jnp.concatenate([x] * self.copies, len(stack))
            return lax.with_sharding_constraint(x, jax.P(DATA, None, None, FSDP))

        def keys_from(key: jax.Array, count: int) -> jax.Array:
            return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))

        mask = None
        if self.is_padded:  # The padding repeats real examples, since zeros could give NaN.
            index = jnp.arange(self.parts * self.rows)
            batch, mask = jax.tree.map(lambda x: x[index % self.examples], batch), stacked(index < self.examples)
        keys = jax.vmap(lambda key: keys_from(key, self.per_replica))(keys_from(key, self.replicas))
        return Microbatch(jax.tree.map(stacked, batch), mask, keys.reshape(stack))


def cut_batch(examples: int, plan: Plan, accumulate: int, *, pipelined: bool, training: bool) -> BatchCut:
    """How a batch of this many examples is cut. Evaluation cuts only to save memory, so it takes what divides."""
    replicas, fsdp = plan.mesh.shape[DATA], plan.mesh.shape[FSDP]
    replica_rows = math.ceil(examples / (replicas * fsdp)) * fsdp
    groups = accumulate if training else math.gcd(accumulate, replica_rows)
    group_rows = math.ceil(replica_rows / groups)
    if not pipelined:
        microbatches = 1
    elif plan.microbatches is None:
        microbatches = _default_microbatches(group_rows, fsdp, plan.mesh.shape[STAGE])
    else:
        microbatches = plan.microbatches if training else math.gcd(plan.microbatches, group_rows)
    return BatchCut(examples, replicas, groups, microbatches, math.ceil(group_rows / microbatches), fsdp)


def _default_microbatches(rows: int, fsdp: int, stages: int) -> int:
    def fits(count: int) -> bool:
        needs_no_padding = rows % count == 0
        keeps_devices_even = max(1, rows // fsdp) % count == 0
        return needs_no_padding and keeps_devices_even

    return max(filter(fits, range(1, _PER_STAGE * stages + 1)))
