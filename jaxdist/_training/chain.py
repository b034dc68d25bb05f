"""The second half of a step: the user's optax chain, and which of its results differ between replicas."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh

from jaxdist._training.replicas import EACH, SAME, manual_axes_for_chain, over_replicas
from jaxdist._training.state import TrainState, differs, restack, widened
from jaxdist._transforms.loss_scaling import LossScaleState, loss_scaled
from jaxdist._trees import PyTree, floats, is_inexact, named_leaves, nodes_of, with_floats

Options = dict[str, Any]  # keywords for `tx.update`


def chain_for(
    tx: optax.GradientTransformation, precision: str | None, params: PyTree
) -> optax.GradientTransformationExtraArgs:
    if precision == "float16" and not nodes_of(LossScaleState, jax.eval_shape(tx.init, params)):
        return loss_scaled(tx)
    return optax.with_extra_args_support(tx)


def apply_chain(
    tx: optax.GradientTransformationExtraArgs,
    mesh: Mesh,
    state: TrainState,
    grads: list[jax.Array],
    shared: Options,
    each: Options,
) -> TrainState:
    """`state` after each replica has applied the chain to its entry of `grads` and `each`."""
    specs = jax.tree.map(lambda flag: EACH if flag else SAME, differs(state))
    trained = specs.params, specs.opt_state

    # A buffer cannot be updated in place if the dropping and adding of its dim of replicas is fused into the update.
    unfused = lax.optimization_barrier if state.per_replica else lambda tree: tree

    def replica(trained: tuple[PyTree, PyTree], grads: list[jax.Array], each: Options) -> tuple[PyTree, PyTree]:
        params, opt_state = unfused(trained)
        return unfused(_update(tx, params, opt_state, grads, shared | each))

    mapped = over_replicas(replica, mesh, manual_axes_for_chain(mesh), (trained, EACH, EACH), trained)
    params, opt_state = mapped((state.params, state.opt_state), grads, each)
    return dataclasses.replace(state, params=params, opt_state=opt_state)


def _update(tx: Any, params: PyTree, opt_state: PyTree, grads: list[jax.Array], options: Options) -> Any:
    grads = with_floats(jax.tree.map(jnp.zeros_like, params), grads)
    updates, new_state = tx.update(grads, opt_state, params, **options)
    params = jax.tree.map(lambda p, u: optax.apply_updates(p, u) if is_inexact(p) else p, params, updates)
    # A state that changed its dtypes could not reuse its buffers, and the step would compile again.
    return params, jax.tree.map(lambda new, old: new.astype(old.dtype), jax.tree.map(jnp.asarray, new_state), opt_state)


def what_differs(tx: Any, state: TrainState, replicas: int, shared: Options, each: Options) -> frozenset[str]:
    """The leaves of `state` that can come to differ between replicas. Call it under a trace; `each` is one replica's.

    `vmap` works this out: a result is batched exactly if a replica's own input reaches it without a collective.
    """
    model, found = restack(state, frozenset(), lambda x: x[0]), state.per_replica
    names = [name for name, _ in named_leaves(model)]
    reached: set[str] = set()

    def replica(own: TrainState, grads: list[jax.Array], each: Options) -> None:
        params, opt_state = _update(tx, own.params, own.opt_state, grads, shared | each)
        flags = _is_batched(jax.tree.leaves(dataclasses.replace(own, params=params, opt_state=opt_state)))
        reached.update(name for name, flag in zip(names, flags, strict=True) if flag and replicas > 1)

    own = jax.tree.map(lambda x: lax.broadcast(x, [replicas]), (floats(model.params), each))
    while True:
        stacked = widened(model, found, replicas)
        axes = jax.tree.map(lambda flag: 0 if flag else None, differs(stacked))
        jax.vmap(replica, (axes, 0, 0), axis_name="data")(stacked, *own)
        if reached <= found:
            break
        found |= reached
    if apart := sorted(name for name in found if name.startswith("params")):
        _require_intent(model.opt_state, apart[0], replicas)
        found |= {name for name in names if name.startswith("variables")}
    return found


def _is_batched(leaves: list[jax.Array]) -> list[bool]:
    flags: list[bool] = []
    probe = jax.custom_batching.custom_vmap(lambda index, leaves: index)

    @probe.def_vmap
    def _(size: int, batched: list[Any], index: jax.Array, leaves: list[jax.Array]) -> tuple[jax.Array, bool]:
        flags[:] = batched[1]
        return index, True

    probe(lax.axis_index("data"), leaves)
    return flags


def _require_intent(opt_state: PyTree, leaf: str, replicas: int) -> None:
    def is_marker(node: Any) -> bool:
        return hasattr(type(node), "lets_replicas_differ")

    if not any(map(is_marker, jax.tree.leaves(opt_state, is_leaf=is_marker))):
        raise ValueError(
            f"The {replicas} replicas would drift apart: the update of {leaf} can differ between them. "
            "Synchronise with optax.chain(jaxdist.all_reduce(), optimizer). If they are meant to differ, "
            "put jaxdist.average_parameters() or jaxdist.no_sync() in the chain."
        )
