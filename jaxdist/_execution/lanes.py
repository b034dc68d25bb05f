"""Pipelines side by side along `fsdp`, which gather their weights and add up their gradients only once in a step.

If the devices along `fsdp` share each microbatch, the compiler gathers a layer's weights and reduces their gradients
for every one of them. So each device takes microbatches of its own, with fewer rows: its **lane**.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxdist._collectives.axes import mapped_axes
from jaxdist._common.trees import PyTree
from jaxdist._execution.batch_cut import BatchCut, Microbatch
from jaxdist._execution.totals import Totals
from jaxdist._plans.mesh import FSDP


def in_each_lane(fn: Callable[..., Any], cut: BatchCut) -> Callable[..., Any]:
    """`fn(model, microbatches, ...)` on one lane's microbatches, with `fsdp` bound. Its results must be all lanes'."""

    def mapped(model: PyTree, microbatches: Microbatch, *others: Any) -> Any:
        if FSDP in mapped_axes():
            return fn(model, microbatches, *others)
        by_lane = jax.tree.map(lambda x: x.reshape(len(x), cut.pipelines, cut.pipelined, *x.shape[2:]), microbatches)
        lane = jax.vmap(lambda own: fn(model, own, *others), 1, None, axis_name=FSDP, spmd_axis_name=FSDP)
        return lane(by_lane)

    return mapped if cut.pipelines > 1 else fn


def gathered_for_lanes(tree: PyTree) -> PyTree:
    """`tree` whole along `fsdp`. Unlike a constraint, this need not know how the other axes split it."""
    return jax.shard_map(lax.optimization_barrier, in_specs=jax.P(), out_specs=jax.P(), axis_names={FSDP})(tree)


def sum_of_lanes(tree: PyTree, cut: BatchCut) -> PyTree:
    if cut.pipelines == 1:
        return tree
    return tree.summed_over(FSDP) if isinstance(tree, Totals) else lax.psum(tree, FSDP)


def rows_of_lanes(stacked: PyTree, cut: BatchCut) -> PyTree:
    """Each lane's results, which are stacked as its microbatches are, joined in the batch's order."""
    return lax.all_gather(stacked, FSDP, axis=1, tiled=True) if cut.pipelines > 1 else stacked
