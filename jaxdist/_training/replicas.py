"""How a function of one replica is mapped over `data`. That choice is made here and nowhere else."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxdist._trees import PyTree

SAME, EACH = jax.P(), jax.P("data")


def manual_axes_for_model(mesh: Mesh, needs_compiler: bool) -> set[str]:
    """All axes or none, because XLA aborts on a real model under a partly manual `shard_map`."""
    return set() if needs_compiler or mesh.shape["fsdp"] * mesh.shape["model"] > 1 else set(mesh.axis_names)


def manual_axes_for_chain(mesh: Mesh) -> set[str]:
    """`data`, so that the chain decides what crosses it, yet sees whole arrays. XLA rejects a manual axis of size 1."""
    if mesh.shape["data"] == 1:
        return set()
    return set(mesh.axis_names) if mesh.shape["data"] == mesh.size else {"data"}


def over_replicas(
    fn: Callable[..., Any], mesh: Mesh, manual: set[str], in_specs: tuple[PyTree, ...], out_specs: PyTree
) -> Callable[..., Any]:
    """`fn` for each replica, with `data` bound. Where a spec starts with `data`, `fn` does not see that first dim."""

    def without_first_dim(*args: PyTree) -> PyTree:
        return _where_stacked(lambda x: x[None], out_specs, fn(*_where_stacked(lambda x: x[0], in_specs, args)))

    def alone(*args: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[0], jax.vmap(lambda: without_first_dim(*args), axis_name="data", axis_size=1)())

    if manual:
        # Checking is off, so that a scan which starts from zeros runs as it does on one device.
        specs = {"in_specs": in_specs, "out_specs": out_specs}
        return jax.shard_map(without_first_dim, mesh=mesh, axis_names=manual, check_vma=False, **specs)
    if mesh.shape["data"] == 1:
        return alone
    in_axes, out_axes = jax.tree.map(lambda spec: 0 if _is_stacked(spec) else None, (in_specs, out_specs))
    return jax.vmap(fn, in_axes, out_axes, axis_name="data", spmd_axis_name="data")


def _is_stacked(spec: jax.P) -> bool:
    return tuple(spec)[:1] == ("data",)


def _where_stacked(fn: Callable[[jax.Array], jax.Array], specs: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda spec, part: jax.tree.map(fn, part) if _is_stacked(spec) else part, specs, tree)
