"""The second half of a step, which runs the user's optax chain on each replica."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import lax
from jax.sharding import Mesh

from jaxdist._analysis.kernel_calls import CHAIN
from jaxdist._common.traits import swap_variables, traits_in
from jaxdist._common.trees import (
    PyTree,
    floats,
    is_inexact,
    with_floats,
)
from jaxdist._execution.replicas import (
    PER_REPLICA,
    SHARED,
    is_per_replica,
    manual_axes_for_chain,
    over_replicas,
    over_replicas_by_vmap,
)
from jaxdist._passes.branch_first import with_branch_first
from jaxdist._passes.owners import Setting, with_owners
from jaxdist._passes.streaming import streamed
from jaxdist._passes.workarounds import with_unshared_scalars
from jaxdist._plans.mesh import DATA
from jaxdist._training.inputs import UpdateKeywords
from jaxdist._training.state import TrainState, replica_specs
from jaxdist._training.wrapped_chain import Chain

APPLY = "jaxdist_apply"  # the name of the scope in which the updates are added to the parameters


class StoredSpecs(NamedTuple):
    trained: list[jax.P]  # of the leaves of the parameters and of the optimizer's state
    grads: list[jax.P]


def apply_chain(
    tx: Chain,
    mesh: Mesh,
    state: TrainState,
    grads: list[jax.Array],
    shared: UpdateKeywords,
    own: UpdateKeywords,
    variables: dict[str, jax.Array],
    *,
    is_reduced: bool,
    has_constraints: bool,
    stored_specs: StoredSpecs | None,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """Applies the chain on each replica.

    Args:
        grads: Each replica's gradients, stacked along a first dim, and padded as the parameters are.
        shared: The keywords of `tx.update` that are the same for all replicas.
        own: The keywords that have a first dim of replicas.
        variables: The model's variables that a round should average, each with a first dim of replicas.
        is_reduced: Whether `grads` holds only the gradient of the whole batch, which all replicas then share.
        has_constraints: Whether the chain has sharding constraints, which can name only axes that are not manual.
        stored_specs: If given, each large matrix of the chain gets an owner.

    Returns:
        The new state, and `variables` as the chain has left them.
    """
    specs = replica_specs(state)
    trained_specs = specs.params, specs.opt_state

    # XLA cannot update a buffer in place if it fuses the update with dropping and adding the dim of replicas.
    barrier = lax.optimization_barrier if state.per_replica else lambda tree: tree

    def update(trained: Any, grads: list[jax.Array], own: UpdateKeywords, variables: dict[str, jax.Array]) -> Any:
        params, opt_state = trained
        grads = floats(state.padding.removed({"params": with_floats(params, grads)}))
        params, opt_state = _with_state_paths(state.padding.removed, params, opt_state)
        if variables:
            opt_state, _ = swap_variables(opt_state, variables)
        params, opt_state = apply_update(tx, params, opt_state, grads, shared | own)
        if variables:
            opt_state, variables = swap_variables(opt_state, None)
        return _with_state_paths(state.padding.added, params, opt_state), variables

    def replica(trained: Any, *others: Any) -> Any:
        trained, variables = streamed(update, barrier(trained), *others)
        return barrier(trained), variables

    def owned(fn: Callable[..., Any]) -> Callable[..., Any]:
        if stored_specs is None:
            return fn
        return with_owners(fn, _for_owners(mesh, state, stored_specs, own, variables, is_one_replica=not is_reduced))

    in_specs, out_specs = (trained_specs, PER_REPLICA, PER_REPLICA, PER_REPLICA), (trained_specs, PER_REPLICA)
    manual = {DATA} if has_constraints else manual_axes_for_chain(mesh)
    if is_reduced:
        grads, in_specs = [g[0] for g in grads], (trained_specs, SHARED, PER_REPLICA, PER_REPLICA)
    if is_reduced or state.replicas:
        mapped = owned(over_replicas_by_vmap(replica, state.replicas or mesh.shape[DATA], in_specs, out_specs))
        mapped = mapped if is_reduced else with_branch_first(mapped)
    else:
        needs_tpu_workaround = manual == {DATA} and _is_tpu(mesh)
        fn = with_unshared_scalars(owned(replica)) if needs_tpu_workaround else owned(replica)
        mapped = over_replicas(fn, mesh, manual, in_specs, out_specs)
    with jax.named_scope(CHAIN):
        (params, opt_state), variables = mapped((state.params, state.opt_state), grads, own, variables)
    return dataclasses.replace(state, params=params, opt_state=opt_state), variables


def _for_owners(
    mesh: Mesh, state: TrainState, specs: StoredSpecs, own: PyTree, variables: PyTree, *, is_one_replica: bool
) -> Setting:
    """The setting for a function from `(params, opt_state), grads, own, variables` to the first and the last of those.

    It runs either on one replica, or on arrays that have a first dim of replicas wherever those differ.
    """
    is_stacked = list(map(is_per_replica, specs.trained))
    trained = [
        jax.P(*spec[1:]) if flag and is_one_replica else spec
        for spec, flag in zip(specs.trained, is_stacked, strict=True)
    ]
    others, changed = ([None] * len(jax.tree.leaves(tree)) for tree in ((own, variables), variables))
    differs = [flag and is_one_replica for flag in is_stacked + [True] * (len(specs.grads) + len(others))]
    sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    # Whoever compresses the gradients has a slow link between the replicas, which whole updates must not cross.
    if any(traits.is_lossy for traits in traits_in(state.opt_state)):
        sizes.pop(DATA, None)
    return Setting(sizes, differs, [*trained, *specs.grads, *others, *trained, *changed])


def _with_state_paths(
    fn: Callable[[PyTree], PyTree], params: ArrayTree, opt_state: optax.OptState
) -> tuple[PyTree, PyTree]:
    """Applies `fn` to a tree in which the leaves of both have the same paths as in a `TrainState`."""
    fields = fn({"params": params, "opt_state": opt_state})
    return fields["params"], fields["opt_state"]


def _is_tpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "tpu"


def apply_update(
    tx: Chain, params: ArrayTree, opt_state: optax.OptState, grads: list[jax.Array], keywords: UpdateKeywords
) -> tuple[PyTree, optax.OptState]:
    """The parameters and the chain's state after one update, on one replica."""
    # The chain expects a gradient for every leaf, so those that have none get zeros.
    all_grads = with_floats(jax.tree.map(lambda x: x if is_inexact(x) else jnp.zeros_like(x), params), grads)
    updates, new_state = tx.update(all_grads, opt_state, params, **keywords)
    with jax.named_scope(APPLY):
        params = jax.tree.map(lambda p, u: optax.apply_updates(p, u) if is_inexact(p) else p, params, updates)
    # A state that changed its dtypes could not reuse its buffers, and the step would compile again.
    return params, jax.tree.map(_with_dtype_of, new_state, opt_state)


def _with_dtype_of(new: Any, old: jax.Array) -> jax.Array:
    is_same = isinstance(new, jax.Array) and new.dtype == old.dtype and not jax.typeof(new).weak_type
    return new if is_same else jnp.asarray(new).astype(old.dtype)
