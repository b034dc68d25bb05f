"""Cutting the global batch into a microbatch for each call of the loss."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._common.trees import PyTree
from jaxdist._execution.weighting import Microbatch
from jaxdist._plans.mesh import DATA, FSDP, STAGE, describe_sizes
from jaxdist._plans.plan import Plan

ROWS_DIM = 2  # where a replica's stack of microbatches has the rows of each
_PER_STAGE = 4  # microbatches by default, which leave a fifth of a pipeline's slots idle


class BatchCut(NamedTuple):
    """The global batch as `replicas x accumulate x lanes x pipelined x rows`, in that order, with any padding last.

    Attributes:
        examples: The length of the batch, without padding.
        replicas: The size of the `data` axis.
        accumulate: How many groups of microbatches a replica runs one after another.
        pipelined: The microbatches in a group, which pass through the pipeline together.
        rows: The rows of a microbatch.
        fsdp: The devices that share those rows.
        copies: How many times the loss is given each row. Above 1 only for a `shard_map` that needs more rows.
        is_masked: Whether some of the `examples` are a feed's padding. Which they are is known only at run time.
        lanes: The pipelines that run side by side along `fsdp`, whose devices then share no rows. See `lanes.py`.
    """

    examples: int
    replicas: int
    accumulate: int
    pipelined: int
    rows: int
    fsdp: int
    copies: int = 1
    is_masked: bool = False
    lanes: int = 1

    @property
    def per_replica(self) -> int:
        """The microbatches of one replica."""
        return self.accumulate * self.lanes * self.pipelined

    @property
    def parts(self) -> int:
        """The microbatches of all replicas."""
        return self.replicas * self.per_replica

    @property
    def adds_rows(self) -> bool:
        return self.parts * self.rows > self.examples

    @property
    def is_padded(self) -> bool:
        return self.adds_rows or self.is_masked

    def examples_by_replica(self, is_real: jax.Array | None) -> jax.Array:
        return self.real_rows(is_real).reshape(self.replicas, -1).sum(1)

    def real_rows(self, is_real: Any) -> Any:
        """For each row of all the microbatches, whether it is an example. `is_real` is a feed's mask, or None."""
        is_real = np.ones(self.examples, bool) if is_real is None else is_real
        pad = jnp.pad if isinstance(is_real, jax.Array) else np.pad
        return pad(is_real, (0, self.parts * self.rows - self.examples))

    def describe(self, *, with_fsdp: bool = True) -> str:
        sizes = {DATA: self.replicas, FSDP: self.lanes * (self.fsdp if with_fsdp else 1)}
        return describe_sizes(sizes | {"accumulate": self.accumulate, "microbatches": self.pipelined})

    def microbatches(
        self, batch: ArrayTree, key: jax.Array, is_real: jax.Array | None, filler: jax.Array | int
    ) -> Microbatch:
        """All the microbatches, stacked on the dims `replicas x accumulate x (lanes x pipelined)`.

        Each has a key of its own. All padding repeats the example in row `filler`, since zeros could give NaN.
        """
        stack = self.replicas, self.accumulate, self.lanes * self.pipelined
        spec = jax.P(DATA, None, FSDP) if self.lanes > 1 else jax.P(DATA, None, None, FSDP)

        def stacked(x: jax.Array) -> jax.Array:
            x = x.reshape(*stack, self.rows, *x.shape[1:])
            x = jnp.concatenate([x] * self.copies, len(stack))
            return lax.with_sharding_constraint(x, spec)

        def keys_from(key: jax.Array, count: int) -> jax.Array:
            return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))

        mask = None
        if self.is_padded:
            real_rows = jnp.asarray(self.real_rows(is_real))
            batch, mask = jax.tree.map(functools.partial(_padded, real_rows, filler), batch), stacked(real_rows)
        keys = jax.vmap(lambda key: keys_from(key, self.per_replica))(keys_from(key, self.replicas))
        return Microbatch(jax.tree.map(stacked, batch), mask, keys.reshape(stack))

    def in_order(self, stacked: ArrayTree) -> PyTree:
        """Arrays that are stacked as the microbatches are, with one row for each of the batch's."""
        return jax.tree.map(lambda x: lax.collapse(x[:, :, :, : self.rows], 0, 4)[: self.examples], stacked)


def _padded(real_rows: jax.Array, filler: jax.Array | int, x: jax.Array) -> jax.Array:
    if len(x) < len(real_rows):
        x = x[np.minimum(np.arange(len(real_rows)), len(x) - 1)]
    return jnp.where(jnp.expand_dims(real_rows, range(1, x.ndim)), x, x[filler][None])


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
