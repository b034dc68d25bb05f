"""What a pipeline decides before it is traced: whether it runs in lanes, and whether it splits the vocabulary."""

import math
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from jaxdist._common.trees import nbytes
from jaxdist._execution.microbatches import BatchCut
from jaxdist._execution.shard_maps import vmap_can_split
from jaxdist._pipeline.dealing import Deal
from jaxdist._pipeline.end_uses import read_end_uses
from jaxdist._pipeline.ends import Ends
from jaxdist._pipeline.run import Pipeline
from jaxdist._pipeline.schedule import Schedule
from jaxdist._pipeline.staged import LossInParts
from jaxdist._pipeline.stages import Stages
from jaxdist._plans.mesh import MODEL, SEQUENCE, STAGE, devices_on
from jaxdist._plans.plan import Plan
from jaxdist._tracing.analysis import LossAnalysis
from jaxdist._tracing.jaxprs import source_of
from jaxdist._tracing.primitives import Kind, describe

# The share of a device's memory that a stage's whole weights and gradients may take. Adam's state takes less again.
_ROOM_FOR_LANES = 1 / 3


def pipeline_for(loss: LossInParts, plan: Plan, cut: BatchCut, analysis: LossAnalysis) -> Pipeline:
    for eqn in analysis.equations:
        if eqn.primitive.name == "sharding_constraint" and not isinstance(eqn.params["sharding"], jax.NamedSharding):
            raise ValueError(
                f"The constraint at {source_of(eqn)} asks for {eqn.params['sharding']}, but under stages each layer "
                "runs on devices of its own. Remove it, or give it a PartitionSpec."
            )
    shapes, names_axis = analysis.inputs, all(vmap_can_split(eqn, STAGE) for eqn in analysis.shard_maps)
    stages = Stages(plan.mesh.shape[STAGE], names_axis, cut.lanes)
    schedule = Schedule(plan.schedule, stages.total, cut.pipelined, plan.chunks)
    depth = loss.depth(shapes.params, shapes.variables, shapes.frozen)
    ends = Ends(read_end_uses(loss, depth, shapes, plan.mesh), stages, plan.mesh, analysis.output_tables)
    splits_vocabulary = ends.splitting_sends_less(cut.accumulate * cut.pipelined) and _suits_vmap(analysis)
    deal = Deal(loss, depth, stages.total, plan.chunks, plan.pad_layers)
    return Pipeline(deal, ends, schedule, stages, plan.recompute, needs_compiler=splits_vocabulary)


def in_lanes(cut: BatchCut, plan: Plan, analyse: Callable[[int], LossAnalysis]) -> tuple[BatchCut, LossAnalysis] | None:
    """A pipeline's batch cut into a lane for each device along `fsdp`, if that fits and changes no result.

    Args:
        analyse: Gives the analysis of the loss on microbatches of so many rows.
    """
    if cut.fsdp == 1 or cut.rows % cut.fsdp or cut.pipelined == 1:
        return None
    finer = cut._replace(rows=cut.rows // cut.fsdp, fsdp=1, lanes=cut.fsdp)
    try:
        analysis = analyse(finer.rows)
    except Exception:  # A loss that is written for more rows may fail in any way. A real fault comes again.
        return None
    has_own_plan = analysis.places_arrays(differentiated=True) or bool(analysis.uses_collectives)
    can_be_mapped = devices_on((SEQUENCE, MODEL), plan.mesh.shape) == 1 or _suits_vmap(analysis)
    if has_own_plan or not can_be_mapped or analysis.cut_effects(only_replicas=False).findings:
        return None

    params, frozen = (sum(map(nbytes, jax.tree.leaves(x))) for x in (analysis.inputs.params, analysis.inputs.frozen))
    whole = (2 * params + frozen) / (plan.mesh.shape[STAGE] * plan.mesh.shape[MODEL])
    return (finer, analysis) if whole <= _ROOM_FOR_LANES * _memory_of_a_device(plan.mesh) else None


def _suits_vmap(analysis: LossAnalysis) -> bool:
    """Whether a `vmap` leaves the loss as it is: it would run both sides of a branch, and refuses some operations."""
    kinds = Kind.UNKNOWN, Kind.COND, Kind.WHILE, Kind.PALLAS
    names = "conv_general_dilated", "ragged_dot_general", "custom_partitioning"
    return not any(
        eqn.effects or describe(eqn).kind in kinds or eqn.primitive.name in names for eqn in analysis.equations
    )


def _memory_of_a_device(mesh: Mesh) -> float:
    """In bytes. It is rounded down to a GiB, since all processes must come to the same program."""
    try:
        limit = mesh.local_devices[0].memory_stats()["bytes_limit"]
    except (IndexError, KeyError, TypeError, jax.errors.JaxRuntimeError):  # a host, or a device only to compile for
        return math.inf
    return limit // 2**30 * 2**30
