"""Cutting the global batch into replicas and microbatches."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._loss import Feed
from jaxdist._plans.plan import Plan
from jaxdist._trees import PyTree


class Cut(NamedTuple):
    """The global batch as `replicas x rounds x microbatches x rows`, in that order, with any padding at the end."""

    size: int  # without padding
    replicas: int
    rounds: int  # of accumulation
    microbatches: int  # in the pipeline together
    rows: int
    fsdp: int

    @property
    def pieces(self) -> int:
        return self.replicas * self.rounds * self.microbatches

    @property
    def is_padded(self) -> bool:
        return self.pieces * self.rows > self.size

    def describe(self) -> str:
        sizes = {"data": self.replicas, "fsdp": self.fsdp, "accumulate": self.rounds, "microbatches": self.microbatches}
        return " x ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)

    def feeds(self, batch: PyTree, key: jax.Array) -> Feed:
        shape = self.replicas, self.rounds, self.microbatches

        def cut(x: jax.Array) -> jax.Array:
            return lax.with_sharding_constraint(
                x.reshape(*shape, self.rows, *x.shape[1:]), jax.P("data", None, None, "fsdp")
            )

        def keys(key: jax.Array, count: int) -> jax.Array:
            return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))

        mask, index = None, jnp.arange(self.pieces * self.rows)
        if self.is_padded:  # with real examples, since zeros could give NaN
            batch, mask = jax.tree.map(lambda x: x[index % self.size], batch), cut(index < self.size)
        own = jax.vmap(lambda key: keys(key, self.rounds * self.microbatches))(keys(key, self.replicas))
        return Feed(jax.tree.map(cut, batch), mask, own.reshape(shape))


def cut_batch(size: int, plan: Plan, accumulate: int, *, pipelined: bool, training: bool) -> Cut:
    replicas, fsdp = plan.mesh.shape["data"], plan.mesh.shape["fsdp"]
    share = -(-size // (replicas * fsdp)) * fsdp
    # Evaluation cuts only to save memory, so it settles for whatever divides.
    rounds = accumulate if training else math.gcd(accumulate, share)
    per_round = -(-share // rounds)
    if not pipelined:
        microbatches = 1
    elif plan.microbatches is None:  # four per stage leave a fifth of the slots idle
        most = max(1, per_round // fsdp)
        microbatches = max(m for m in range(1, 4 * plan.mesh.shape["stage"] + 1) if most % m == per_round % m == 0)
    else:
        microbatches = plan.microbatches if training else math.gcd(plan.microbatches, per_round)
    return Cut(size, replicas, rounds, microbatches, -(-per_round // microbatches), fsdp)
