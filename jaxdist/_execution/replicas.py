"""How a function of one replica is mapped over `data`. That choice is made here and nowhere else.

It is mapped either by `shard_map`, whose axes are "manual", or by `vmap`, whose result the compiler shards.

Within a replica, pipelines may run side by side along `fsdp`. If those devices shared each microbatch, the compiler
would gather a layer's weights and reduce their gradients for every one. With microbatches of their own, that happens
once in a step.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh

from jaxdist._collectives.axes import mapped_axes
from jaxdist._common.trees import PyTree
from jaxdist._execution.batch_layout import BatchLayout, Microbatch
from jaxdist._execution.packing import shard_map_over_replicas
from jaxdist._execution.runner import Totals
from jaxdist._plans.mesh import COMPILER_AXES, DATA, FSDP, devices_on

# The spec of an argument or a result that all replicas share, and of one that has a first dim of replicas.
SHARED, PER_REPLICA = jax.P(), jax.P(DATA)


def manual_axes_for_model(mesh: Mesh, needs_compiler: bool, pipelines: int) -> set[str]:
    """All axes or none, because XLA aborts on a real model under a partly manual `shard_map`.

    The compiler has nothing to shard if the only devices on its axes are those of `pipelines` side by side.
    """
    return set() if needs_compiler or devices_on(COMPILER_AXES, mesh.shape) > pipelines else set(mesh.axis_names)


def manual_axes_for_chain(mesh: Mesh) -> set[str]:
    """The manual axes around the optax chain: `data`, so that it runs its own collectives but sees unsharded shapes."""
    return set(mesh.axis_names) if mesh.shape[DATA] == mesh.size else {DATA}


def over_replicas(
    fn: Callable[..., Any], mesh: Mesh, manual: set[str], in_specs: tuple[PyTree, ...], out_specs: PyTree
) -> Callable[..., Any]:
    """`fn` for each replica, with `data` bound. Where a spec starts with `data`, `fn` does not see that first dim."""
    if DATA in mapped_axes():  # The caller is already inside `in_one_shard_map`.
        return on_a_stack_of_one(fn, in_specs, out_specs)
    if manual:
        # Checking is off, so that a scan which starts from zeros runs as it does on one device.
        specs = {"in_specs": in_specs, "out_specs": out_specs}
        return jax.shard_map(on_a_stack_of_one(fn, **specs), mesh=mesh, axis_names=manual, check_vma=False, **specs)
    return jax.vmap(fn, vmap_axes(in_specs), vmap_axes(out_specs), axis_name=DATA, spmd_axis_name=DATA)


def over_replicas_by_vmap(
    fn: Callable[..., Any], replicas: int, in_specs: tuple[PyTree, ...], out_specs: PyTree
) -> Callable[..., Any]:
    """As `over_replicas`, for any number of them. The compiler sends only what its sharding of the arrays needs."""

    def mapped(*args: PyTree) -> PyTree:
        results = jax.vmap(fn, vmap_axes(in_specs), axis_name=DATA, axis_size=replicas)(*args)
        shared = jax.tree.map(lambda spec: SHARED if is_per_replica(spec) else PER_REPLICA, out_specs)
        return map_per_replica(lambda x: x[0], shared, results)

    return mapped


def on_a_stack_of_one(fn: Callable[..., Any], in_specs: tuple[PyTree, ...], out_specs: PyTree) -> Callable[..., Any]:
    """`fn` for arguments and results whose dim of replicas has a single entry."""

    def stacked(*args: PyTree) -> PyTree:
        results = fn(*map_per_replica(lambda x: lax.squeeze(x, [0]), in_specs, args))
        return map_per_replica(lambda x: lax.expand_dims(x, [0]), out_specs, results)

    return stacked


def in_one_shard_map(
    fn: Callable[..., Any], mesh: Mesh, manual: set[str], in_specs: tuple[PyTree, ...], out_specs: PyTree
) -> Callable[..., Any]:
    """`fn`, whose calls of `over_replicas` share one `shard_map` if the mesh has only replicas and `manual` says so.

    The time to compile a `shard_map` grows with the square of its operands, and this keeps the gradients out of them.
    Between those calls, `fn` must treat each entry along the dim of replicas on its own.
    """
    if not manual or mesh.shape[DATA] != mesh.size or mesh.size == 1:
        return fn
    return shard_map_over_replicas(fn, mesh, in_specs, out_specs)


def for_each_replica(specs: PyTree) -> PyTree:
    """`specs`, for arrays that have a first dim of replicas."""
    return jax.tree.map(lambda spec: jax.P(DATA, *spec), specs)


def is_per_replica(spec: jax.P) -> bool:
    return tuple(spec)[:1] == (DATA,)


def vmap_axes(specs: PyTree) -> PyTree:
    return jax.tree.map(lambda spec: 0 if is_per_replica(spec) else None, specs)


def map_per_replica(fn: Callable[[Any], Any], specs: PyTree, tree: PyTree) -> PyTree:
    """`tree`, with `fn` applied to the leaves that have a first dim of replicas. `specs` is a prefix of `tree`."""
    return jax.tree.map(lambda spec, part: jax.tree.map(fn, part) if is_per_replica(spec) else part, specs, tree)


def in_each_pipeline(fn: Callable[..., Any], layout: BatchLayout) -> Callable[..., Any]:
    """Maps `fn(model, microbatches, ...)` over the pipelines along `fsdp`. `fn` must combine their results itself."""

    def mapped(model: PyTree, microbatches: Microbatch, *others: Any) -> Any:
        if FSDP in mapped_axes():
            return fn(model, microbatches, *others)
        by_pipeline = jax.tree.map(
            lambda x: x.reshape(len(x), layout.pipelines, layout.pipelined, *x.shape[2:]), microbatches
        )
        pipeline = jax.vmap(lambda own: fn(model, own, *others), 1, None, axis_name=FSDP, spmd_axis_name=FSDP)
        return pipeline(by_pipeline)

    return mapped if layout.pipelines > 1 else fn


def gathered_for_pipelines(tree: PyTree) -> PyTree:
    """`tree`, all-gathered along `fsdp`. Unlike a constraint, this need not know how the other axes shard it."""
    return jax.shard_map(lax.optimization_barrier, in_specs=jax.P(), out_specs=jax.P(), axis_names={FSDP})(tree)


def sum_of_pipelines(tree: PyTree, layout: BatchLayout) -> PyTree:
    if layout.pipelines == 1:
        return tree
    return tree.summed_over(FSDP) if isinstance(tree, Totals) else lax.psum(tree, FSDP)


def rows_of_pipelines(stacked: PyTree, layout: BatchLayout) -> PyTree:
    """Each pipeline's results, which are stacked as its microbatches are, joined in the batch's order."""
    return lax.all_gather(stacked, FSDP, axis=1, tiled=True) if layout.pipelines > 1 else stacked
