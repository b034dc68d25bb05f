"""The training state, and which of its leaves are stored once for each replica."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdist._collectives.weights import safe_divide, scaled
from jaxdist._execution.replicas import PER_REPLICA, SHARED
from jaxdist._trees import PyTree, is_inexact, named_leaves, shapes_of, upcast, weight_dtype, with_leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """All that a run needs to go on: a plain pytree, in the user's own shapes under every plan.

    Attributes:
        step: The number of steps taken.
        params: The parameters. For one model that outlives the next step, call `trainer.params`.
        opt_state: The chain's state.
        variables: What the model updates itself.
        frozen: The weights that do not train.
        key: The root of every step's random keys.
        per_replica: The `/`-joined paths of the leaves that differ between replicas. Each has an extra first dim, with
            one entry per replica; all others are stored once.
    """

    step: jax.Array
    params: PyTree
    opt_state: optax.OptState
    variables: PyTree
    frozen: PyTree
    key: jax.Array
    per_replica: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})


def per_replica_flags(state: TrainState) -> TrainState:
    """For each leaf, whether it is stored per replica."""
    return with_leaves(state, [name in state.per_replica for name, _ in named_leaves(state)])


def replica_specs(state: TrainState) -> TrainState:
    """For each leaf, its spec for a `shard_map` over the replicas."""
    return jax.tree.map(lambda flag: PER_REPLICA if flag else SHARED, per_replica_flags(state))


def with_per_replica(state: TrainState, names: frozenset[str], change: Callable[[Any], Any]) -> TrainState:
    """`state` with the leaves `names` per replica. `change` adds or drops the first dim of those where that is new."""
    changed = names ^ state.per_replica
    leaves = (change(x) if name in changed else x for name, x in named_leaves(state))
    return dataclasses.replace(with_leaves(state, leaves), per_replica=names)


def copied_to_replicas(state: TrainState, names: frozenset[str], replicas: int) -> TrainState:
    """`state` with a copy for each replica of those leaves in `names` that it has stored once."""
    return with_per_replica(state, names, lambda x: jnp.broadcast_to(x, (replicas, *x.shape)))


def replica_shapes(state: TrainState) -> TrainState:
    """The shapes that one replica sees."""
    return with_per_replica(shapes_of(state), frozenset(), lambda x: x.update(shape=x.shape[1:]))


def with_one_model(state: TrainState) -> TrainState:
    """`state` with the mean of the replicas' parameters and variables."""
    kept = frozenset(name for name in state.per_replica if name.startswith("opt_state"))
    return with_per_replica(state, kept, lambda x: mean_of_replicas(x, jnp.ones(len(x))))


def mean_of_replicas(stack: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted mean over the first dim. Of integers and keys, the heaviest entry."""
    heaviest = stack[jnp.argmax(weights)]
    if not is_inexact(stack):
        return heaviest
    # Averaging the offsets from one entry is exact wherever all entries agree, even if they are infinite.
    offsets = jnp.where(stack != heaviest[None], upcast(stack) - heaviest[None], 0)
    weights = weights.astype(weight_dtype(stack))
    shares = jnp.expand_dims(safe_divide(weights, weights.sum()), range(1, stack.ndim))
    return (heaviest + scaled(offsets, shares).sum(0)).astype(stack.dtype)
