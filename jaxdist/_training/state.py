"""The training state, and what of it is stored per replica."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdist._trees import PyTree, is_inexact, named_leaves, select, widen, with_leaves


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


def differs(state: TrainState) -> TrainState:
    """For each leaf, whether it is stored per replica."""
    return with_leaves(state, [name in state.per_replica for name, _ in named_leaves(state)])


def restack(state: TrainState, per_replica: frozenset[str], change: Callable[[Any], Any]) -> TrainState:
    """`state` with those leaves per replica, after `change` has added or removed the first dim where it must."""
    leaves = (change(x) if name in per_replica ^ state.per_replica else x for name, x in named_leaves(state))
    return dataclasses.replace(with_leaves(state, leaves), per_replica=per_replica)


def widened(state: TrainState, per_replica: frozenset[str], replicas: int) -> TrainState:
    return restack(state, per_replica, lambda x: jnp.broadcast_to(x, (replicas, *x.shape)))


def one_replica(state: TrainState) -> TrainState:
    """The shapes that one replica sees."""
    return jax.eval_shape(lambda state: restack(state, frozenset(), lambda x: x[0]), state)


def merged(state: TrainState) -> TrainState:
    """`state` with one model in it: the mean of the replicas' parameters and variables."""
    kept = frozenset(name for name in state.per_replica if name.startswith("opt_state"))
    return restack(state, kept, lambda x: merge(x, jnp.ones(len(x))))


def merge(stack: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted mean over the first dim, exact where all agree. Of integers and keys, the heaviest entry."""
    heaviest = stack[jnp.argmax(weights)]
    if not is_inexact(stack):
        return heaviest
    shares = jnp.expand_dims(weights / jnp.where(weights.sum() > 0, weights.sum(), 1), range(1, stack.ndim))
    offsets = select((shares > 0) & (stack != heaviest[None]), widen(stack) - heaviest[None], 0)
    return (heaviest + (shares * offsets).sum(0)).astype(stack.dtype)
