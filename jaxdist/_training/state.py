"""`TrainState`, and its conversions between the form in which it is stored and the forms that others see.

As stored, a leaf that differs between replicas has an extra first dim, and under `pad_layers` a stack of layers is
padded to a length that the stages divide. The loss, the optax chain and the user see neither.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental import multihost_utils

from jaxdist._collectives.mean import safe_divide, scaled
from jaxdist._collectives.trimmed import MEDIAN, trimmed_mean_of
from jaxdist._common.trees import (
    PyTree,
    is_concrete_array,
    is_inexact,
    is_key,
    named_leaves,
    on_device,
    shapes_of,
    upcast,
    weight_dtype,
    with_leaves,
)
from jaxdist._execution.replicas import PER_REPLICA, SHARED
from jaxdist._plans.layers import Padding, resized
from jaxdist._plans.mesh import DATA, axis_of_replicas
from jaxdist._plans.specs import dims_of, spec_of, without_stage_on_layers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """All that a run needs to continue: a plain pytree, in your own shapes unless the plan has `pad_layers`.

    Attributes:
        step: The number of steps taken.
        params: The parameters. For a copy that outlives the next step, call `trainer.params`.
        opt_state: The state of the optax chain.
        variables: What the model updates itself, such as batch statistics.
        frozen: The weights that do not train.
        key: The root of every step's random keys.
        per_replica: The `/`-joined paths of the leaves that differ between replicas. Each has an extra first dim, with
            one entry per replica; all others are stored once.
        padding: Under `pad_layers`, which leaves are padded (`names`), from how many `layers` to how many `slots`.
        replicas: Their number, if the plan has more than devices on `data`.
        is_robust: Whether the replicas' one model is their median, as under a robust strategy, or else their mean.
    """

    step: jax.Array
    params: PyTree
    opt_state: optax.OptState
    variables: PyTree
    frozen: PyTree
    key: jax.Array
    per_replica: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    padding: Padding = dataclasses.field(default=Padding(), metadata={"static": True})
    replicas: int | None = dataclasses.field(default=None, metadata={"static": True})
    is_robust: bool = dataclasses.field(default=False, metadata={"static": True})

    def replace(self, **fields: Any) -> "TrainState":
        """A state with these fields in place of its own, as in `state.replace(frozen=state.params)`."""
        require_own_shapes(self, fields.get("frozen"), but_in=("frozen",))
        return dataclasses.replace(self, **fields)

    def __repr__(self) -> str:
        step = "donated" if is_concrete_array(self.step) and self.step.is_deleted() else f"step {self.step}"
        parts = {name: jax.tree.leaves(getattr(self, name)) for name in ("params", "opt_state", "variables", "frozen")}
        sizes = {name: sum(getattr(x, "size", 1) for x in leaves) for name, leaves in parts.items() if leaves}
        summary = [f"{name}: {size:,} numbers" for name, size in sizes.items()]
        summary += [f"{len(self.per_replica)} of its arrays differ by replica"] if self.per_replica else []
        return f"<TrainState: {'; '.join([step, *summary])}>"


def require_own_shapes(state: TrainState, tree: PyTree, but_in: tuple[str, ...] = ()) -> None:
    """Raises if `tree` holds a leaf of `state` that is not stored in the shape which the loss expects."""
    given = set(map(id, jax.tree.leaves(tree)))
    reshaped = state.per_replica.union(state.padding.names) if given else ()
    for name, x in named_leaves(state) if reshaped else ():
        if name in reshaped and id(x) in given and not name.startswith(but_in):
            why = "has an entry for each replica" if name in state.per_replica else "has padded layers"
            raise ValueError(
                f"The state's {name} {why}, so the loss would get the shape {x.shape}. Use trainer.params(state) in "
                "place of state.params."
            )


def per_replica_flags(state: TrainState) -> TrainState:
    """For each leaf, whether it is stored per replica."""
    return with_leaves(state, [name in state.per_replica for name, _ in named_leaves(state)])


def replica_specs(state: TrainState) -> TrainState:
    """For each leaf, its spec for a `shard_map` over the replicas."""
    return jax.tree.map(lambda flag: PER_REPLICA if flag else SHARED, per_replica_flags(state))


def with_per_replica(state: TrainState, names: frozenset[str], change: Callable[[Any], Any]) -> TrainState:
    """`state` with exactly the leaves in `names` per replica. `change` adds or drops the first dim where needed."""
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
    """`state` without the padding of its layers. Use it on shapes, on the host, or within a jitted program."""
    return dataclasses.replace(state.padding.removed(state, state.per_replica), padding=Padding())


def stored_like(state: TrainState, shardings: TrainState) -> TrainState:
    """`state` with the padding and the dims of replicas that a layout's `shardings` have."""
    replicas = shardings.replicas or shardings.step.mesh.shape[DATA]  # type: ignore[attr-defined]
    state = copied_to_replicas(unpadded(state), shardings.per_replica, replicas)
    state = shardings.padding.added(state, state.per_replica)
    return dataclasses.replace(state, padding=shardings.padding, replicas=shardings.replicas)


def is_stored_like(state: TrainState, shardings: TrainState) -> bool:
    """Whether `state` has the padding and the dims of replicas that `shardings` has.

    The arrays are checked too, since the user may have put unpadded weights into a padded state.
    """
    padding = shardings.padding
    if (state.per_replica, state.padding, state.replicas) != (shardings.per_replica, padding, shardings.replicas):
        return False
    padded = [(name, x) for name, x in named_leaves(state) if name in padding.names] if padding else []
    return all(x.shape[name in state.per_replica] == padding.slots for name, x in padded)


def replica_shapes(state: TrainState) -> TrainState:
    """The shapes that one replica's loss and chain see."""
    return with_per_replica(unpadded(shapes_of(state)), frozenset(), lambda x: x.update(shape=x.shape[1:]))


def with_one_model(state: TrainState) -> TrainState:
    """`state` with the mean of the replicas' parameters and variables, in the user's shapes."""
    kept = frozenset(name for name in state.per_replica if name.startswith("opt_state"))
    return with_per_replica(unpadded(state), kept, lambda x: one_of_replicas(x, state.is_robust))


def one_of_replicas(stack: jax.Array, is_robust: bool) -> jax.Array:
    """The mean or the median over the first dim. For integers and keys, the first entry."""
    if is_robust and stack.dtype == bool:
        return 2 * stack.sum(0) > len(stack)
    if is_robust and is_inexact(stack):
        return trimmed_mean_of(stack, MEDIAN).astype(stack.dtype)
    return mean_of_replicas(stack, jnp.ones(len(stack)))


def mean_of_replicas(stack: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted mean over the first dim. For integers and keys, the entry with the largest weight."""
    heaviest = stack[jnp.argmax(weights)]
    if not is_inexact(stack):
        return heaviest
    # Averaging the offsets from one entry is exact wherever all entries agree, even if they are infinite.
    offsets = jnp.where(stack != heaviest[None], upcast(stack) - heaviest[None], 0)
    weights = weights.astype(weight_dtype(stack))
    shares = jnp.expand_dims(safe_divide(weights, weights.sum()), range(1, stack.ndim))
    return (heaviest + scaled(offsets, shares).sum(0)).astype(stack.dtype)


def one_model_on_host(state: TrainState, field: str) -> PyTree:
    """The parameters or the variables of `state`. Where replicas differ, their mean."""

    def one_leaf(x: jax.Array, is_per_replica: bool) -> Any:
        return fetch(_one_of_replicas(x, state.is_robust) if is_per_replica else x)

    stored = jax.tree.map(one_leaf, getattr(state, field), getattr(per_replica_flags(state), field))
    return state.padding.removed({field: stored})[field]


def fetch(tree: PyTree) -> PyTree:
    """A NumPy copy of all of `tree`, in this process. Random keys stay JAX arrays, as NumPy has no type for them.

    A `TrainState` comes without its padding.
    """

    def one(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        if is_key(x):
            return jax.random.wrap_key_data(one(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        return np.array(x if x.is_fully_addressable else multihost_utils.process_allgather(on_device(x), tiled=True))

    copy = jax.tree.map(one, tree)
    return unpadded(copy) if isinstance(copy, TrainState) else copy


_one_of_replicas = jax.jit(one_of_replicas, static_argnums=1)


def handed_out(state: TrainState, fields: Collection[str] = ("params", "opt_state", "frozen")) -> TrainState:
    """`state` without padding, on the devices. The stages do not divide such stacks, so they shard another dim.

    Args:
        fields: The fields whose values are needed. Of the other padded leaves, only shapes and shardings come back.
    """
    if not (padding := state.padding):
        return state

    def one(name: str, x: Any) -> Any:
        dim = int(name in state.per_replica)
        shape = resized(jax.ShapeDtypeStruct(x.shape, x.dtype), padding.layers, dim)
        if not isinstance(getattr(x, "sharding", None), jax.NamedSharding):  # It is on the host, or being traced.
            return resized(x, padding.layers, dim)
        dims = dims_of(x.sharding.spec, x.ndim)
        moved = without_stage_on_layers(spec_of(dims[dim:]), shape.shape[dim:], x.sharding.mesh.shape)
        sharding = x.sharding.update(spec=spec_of(dims[:dim] + dims_of(moved, x.ndim - dim)))
        if not isinstance(x, jax.Array) or name.partition("/")[0] not in fields:
            return shape.update(sharding=sharding)
        return _moved(x, padding.layers, dim, sharding, sharding)

    leaves = [one(name, x) if name in padding.names else x for name, x in named_leaves(state)]
    return dataclasses.replace(with_leaves(state, leaves), padding=Padding())


def taken_back(state: TrainState, like: TrainState) -> TrainState:
    """The inverse of `handed_out`: `state`, padded and sharded as `like` is. Its unpadded stacks are deleted."""
    if not (padding := like.padding):
        return state

    def one(name: str, x: jax.Array, stored: Any) -> jax.Array:
        # Either of the two may have a dim of replicas that the other lacks.
        dim, stored_dim = int(name in state.per_replica), int(name in like.per_replica)
        replicas = dims_of(jax.P(axis_of_replicas(stored.sharding.mesh.shape, len(x))), 1) * dim
        dims = replicas + dims_of(stored.sharding.spec, stored.ndim)[stored_dim:]
        padded = _moved(x, padding.slots, dim, x.sharding, stored.sharding.update(spec=spec_of(dims)))
        x.delete()
        return padded

    pairs = zip(named_leaves(state), jax.tree.leaves(like), strict=True)
    leaves = [one(name, x, stored) if name in padding.names else x for (name, x), stored in pairs]
    return dataclasses.replace(with_leaves(state, leaves), padding=padding)


def _moved(x: jax.Array, length: int, dim: int, across: Any, final: Any) -> jax.Array:
    with jax.set_mesh(None):  # The caller's mesh need not be the state's.
        on_devices = (sharding.update(memory_kind=None) for sharding in (across, final))
        return jax.device_put(_resize_and_reshard(on_device(x), length, dim, *on_devices), final)


@jax.jit(static_argnums=(1, 2, 3, 4))
def _resize_and_reshard(x: jax.Array, length: int, dim: int, across: Any, final: Any) -> jax.Array:
    """Resizes `dim` under the sharding `across`, which leaves that dim unsharded, and then reshards to `final`."""
    x = resized(lax.with_sharding_constraint(x, across), length, dim)
    return lax.with_sharding_constraint(lax.with_sharding_constraint(x, across), final)
