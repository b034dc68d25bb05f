"""What becomes of the `variables` that the replicas' losses have updated.

Replicas that share their parameters share their variables too, so these are merged after every step. Replicas that
differ keep their own, which a round of averaging treats as it treats the parameters.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdist._analysis.variables import Merge
from jaxdist._common.traits import holds_rounds
from jaxdist._common.trees import cast_like, is_key, named_leaves, upcast
from jaxdist._training.state import TrainState, mean_of_replicas, per_replica_flags

Stacks = dict[str, jax.Array]  # variables by name, each with a first dim of replicas


class Shares(NamedTuple):
    """How much each replica counts in a merge. Both are 0 for one that sits out."""

    by_weight: jax.Array
    by_rows: jax.Array


def as_stored(state: TrainState, new: Stacks) -> Stacks:
    """`new` in the dtypes that the state has."""
    old = dict(named_leaves(state.variables))
    return {name: cast_like(x, old[name]) for name, x in new.items()}


def own_variables(state: TrainState, new: Stacks, weights: jax.Array) -> Stacks:
    """The replicas' `new` variables, except that one which keeps its own leaves them alone in a step of weight 0."""
    old, is_own = dict(named_leaves(state.variables)), dict(named_leaves(per_replica_flags(state).variables))
    return {name: _where(weights != 0, x, old[name]) if is_own[name] else x for name, x in new.items()}


def for_a_round(state: TrainState, new: Stacks, merges: Mapping[str, Merge]) -> Stacks:
    """Those of the `new` variables that the chain should average. A shared count is added up by the trainer instead."""
    if not holds_rounds(state.opt_state):
        return {}
    is_own = dict(named_leaves(per_replica_flags(state).variables))
    return {name: x for name, x in new.items() if not is_key(x) and (is_own[name] or merges[name].is_mean)}


def merged_variables(
    state: TrainState, new: Stacks, merges: Mapping[str, Merge], shares: Shares, skipped: jax.Array
) -> dict[str, jax.Array]:
    """The `new` variables as the state stores them. A step that is skipped, or has no weight, changes none."""
    old, is_own = dict(named_leaves(state.variables)), dict(named_leaves(per_replica_flags(state).variables))
    is_void = skipped | (shares.by_weight.sum() == 0)

    def stored(name: str, stack: jax.Array) -> jax.Array:
        if is_own[name]:
            return jnp.where(skipped, old[name], stack)
        return jnp.where(is_void, old[name], _merged(merges[name], old[name], stack, shares))

    return {name: stored(name, stack) for name, stack in new.items()}


def _merged(merge: Merge, old: jax.Array, stack: jax.Array, shares: Shares) -> jax.Array:
    is_present = shares.by_rows != 0
    if len(stack) == 1:
        return stack[0]
    if merge is Merge.SUM:
        exact = upcast if jnp.issubdtype(old.dtype, jnp.inexact) else jnp.asarray
        added = _where(is_present, exact(stack) - exact(old)[None], jnp.zeros_like(exact(stack)))
        return (old + added.sum(0)).astype(old.dtype)
    if merge in (Merge.MAX, Merge.MIN):
        present = _where(is_present, stack, stack[jnp.argmax(is_present)][None])
        return present.max(0) if merge is Merge.MAX else present.min(0)
    return mean_of_replicas(stack, shares.by_weight if merge is Merge.WEIGHTED_MEAN else shares.by_rows)


def _where(by_replica: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(by_replica, range(1, chosen.ndim)), chosen, other)
