"""Handing a state out in the user's shapes, and taking it back."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

from jaxdist._common.trees import PyTree, is_key, named_leaves, with_leaves
from jaxdist._plans.layers import Padding, resized
from jaxdist._plans.mesh import DATA
from jaxdist._plans.rules import dims_of, spec_of
from jaxdist._plans.specs import without_stage_on_layers
from jaxdist._training.state import TrainState, mean_of_replicas, per_replica_flags, unpadded


def one_model_on_host(state: TrainState, field: str) -> PyTree:
    """The parameters or the variables of `state`. Where replicas differ, their mean."""

    def one_leaf(x: jax.Array, is_per_replica: bool) -> Any:
        return fetch(_mean(x) if is_per_replica else x)

    stored = jax.tree.map(one_leaf, getattr(state, field), getattr(per_replica_flags(state), field))
    return state.padding.removed({field: stored})[field]


def fetch(tree: PyTree) -> PyTree:
    """A copy of `tree` that this process holds whole. Random keys stay JAX's, since NumPy has no type for them.

    A state comes without its padding.
    """

    def one(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        if is_key(x):
            return jax.random.wrap_key_data(one(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        return np.array(x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True))

    copy = jax.tree.map(one, tree)
    return unpadded(copy) if isinstance(copy, TrainState) else copy


@jax.jit
def _mean(stack: jax.Array) -> jax.Array:
    return mean_of_replicas(stack, jnp.ones(len(stack)))


def handed_out(state: TrainState, fields: Collection[str] = ("params", "opt_state", "frozen")) -> TrainState:
    """`state` in the user's shapes. The stages do not divide those layers, so they split another dim of each stack.

    Args:
        fields: Those whose values are needed. Of the other padded leaves, only shapes and shardings come back.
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
        if x.is_deleted():
            raise ValueError(f"{name} has been donated to a step. Use the state that trainer.step returned.")
        return _moved(x, padding.layers, dim, sharding, sharding)

    leaves = [one(name, x) if name in padding.names else x for name, x in named_leaves(state)]
    return dataclasses.replace(with_leaves(state, leaves), padding=Padding())


def taken_back(state: TrainState, like: TrainState) -> TrainState:
    """`state`, which lies as `handed_out(like)` does, padded and sharded as `like` is. Its stacks are deleted."""
    if not (padding := like.padding):
        return state

    def one(name: str, x: jax.Array, stored: Any) -> jax.Array:
        # Either of the two may have a dim of replicas that the other lacks.
        dim, stored_dim = int(name in state.per_replica), int(name in like.per_replica)
        dims = [(DATA,)] * dim + dims_of(stored.sharding.spec, stored.ndim)[stored_dim:]
        padded = _moved(x, padding.slots, dim, x.sharding, stored.sharding.update(spec=spec_of(dims)))
        x.delete()
        return padded

    pairs = zip(named_leaves(state), jax.tree.leaves(like), strict=True)
    leaves = [one(name, x, stored) if name in padding.names else x for (name, x), stored in pairs]
    return dataclasses.replace(with_leaves(state, leaves), padding=padding)


def _moved(x: jax.Array, length: int, dim: int, across: Any, final: Any) -> jax.Array:
    with jax.set_mesh(None):  # The caller's mesh need not be the state's.
        return _resize_and_reshard(x, length, dim, across, final)


@jax.jit(static_argnums=(1, 2, 3, 4))
def _resize_and_reshard(x: jax.Array, length: int, dim: int, across: Any, final: Any) -> jax.Array:
    """The length changes while the stack lies as `across` says, with all its layers on each device."""
    x = resized(lax.with_sharding_constraint(x, across), length, dim)
    return lax.with_sharding_constraint(lax.with_sharding_constraint(x, across), final)
