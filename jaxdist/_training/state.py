"""The training state, and which of its leaves are stored once for each replica."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdist._collectives.mean import safe_divide, scaled
from jaxdist._common.trees import PyTree, is_inexact, named_leaves, shapes_of, upcast, weight_dtype, with_leaves
from jaxdist._execution.replicas import PER_REPLICA, SHARED
from jaxdist._plans.layers import Padding
from jaxdist._plans.mesh import DATA


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """All that a run needs to go on: a plain pytree, in the user's own shapes unless the plan has `pad_layers`.

    Attributes:
        step: The number of steps taken.
        params: The parameters. For one model that outlives the next step, call `trainer.params`.
        opt_state: The chain's state.
        variables: What the model updates itself.
        frozen: The weights that do not train.
        key: The root of every step's random keys.
        per_replica: The `/`-joined paths of the leaves that differ between replicas. Each has an extra first dim, with
            one entry per replica; all others are stored once.
        padding: Under `pad_layers`, the `names` of the leaves whose `layers` are stored in a longer stack of `slots`.
    """

    step: jax.Array
    params: PyTree
    opt_state: optax.OptState
    variables: PyTree
    frozen: PyTree
    key: jax.Array
    per_replica: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    padding: Padding = dataclasses.field(default=Padding(), metadata={"static": True})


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

    def copied(x: Any) -> Any:
        shape = replicas, *x.shape
        return x.update(shape=shape) if isinstance(x, jax.ShapeDtypeStruct) else jnp.broadcast_to(x, shape)

    return with_per_replica(state, names, copied)


def unpadded(state: TrainState) -> TrainState:
    """`state` with its layers in the user's shapes. It is for shapes, for the host, and for use within a program."""
    return dataclasses.replace(state.padding.removed(state, state.per_replica), padding=Padding())


def stored_like(state: TrainState, shardings: TrainState) -> TrainState:
    """`state` with the padding and the dims of replicas that a layout's `shardings` have."""
    replicas = shardings.step.mesh.shape[DATA]  # type: ignore[attr-defined]
    state = copied_to_replicas(unpadded(state), shardings.per_replica, replicas)
    return dataclasses.replace(shardings.padding.added(state, state.per_replica), padding=shardings.padding)


def is_stored_like(state: TrainState, shardings: TrainState) -> bool:
    """It also looks at the arrays, since the user may have put weights in their own shapes into a padded state."""
    padding = shardings.padding
    if (state.per_replica, state.padding) != (shardings.per_replica, padding):
        return False
    padded = [(name, x) for name, x in named_leaves(state) if name in padding.names] if padding else []
    return all(x.shape[name in state.per_replica] == padding.slots for name, x in padded)


def replica_shapes(state: TrainState) -> TrainState:
    """The shapes that one replica's loss and chain see."""
    return with_per_replica(unpadded(shapes_of(state)), frozenset(), lambda x: x.update(shape=x.shape[1:]))


def with_one_model(state: TrainState) -> TrainState:
    """`state` with the mean of the replicas' parameters and variables, in the user's shapes."""
    kept = frozenset(name for name in state.per_replica if name.startswith("opt_state"))
    return with_per_replica(unpadded(state), kept, lambda x: mean_of_replicas(x, jnp.ones(len(x))))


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
