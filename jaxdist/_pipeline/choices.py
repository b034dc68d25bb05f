"""What a pipeline decides before it is traced: whether it runs in lanes, and whether it splits the vocabulary."""

import dataclasses
import math

import jax
from jax.sharding import Mesh

from jaxdist._analysis.jaxprs import source_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.trace import Trace
from jaxdist._common.trees import nbytes
from jaxdist._execution.batch_cut import BatchCut
from jaxdist._execution.mapping import Execution
from jaxdist._execution.ways import Way
from jaxdist._passes.shard_maps import vmap_can_split
from jaxdist._pipeline.cut_loss import CutLoss
from jaxdist._pipeline.dealing import Deal
from jaxdist._pipeline.end_uses import read_end_uses
from jaxdist._pipeline.ends import Ends
from jaxdist._pipeline.run import Pipeline
from jaxdist._pipeline.schedule import Schedule
from jaxdist._pipeline.stages import Stages
from jaxdist._pipeline.summary import costs_of
from jaxdist._plans.mesh import FSDP, MODEL, SEQUENCE, STAGE, devices_on
from jaxdist._plans.plan import Plan

# The share of a device's memory that a stage's whole weights and gradients may take. Adam's state takes less again.
_ROOM_FOR_LANES = 1 / 3


def pipeline_for(loss: CutLoss, plan: Plan, cut: BatchCut) -> Pipeline:
    trace = loss.trace
    for eqn in trace.equations:
        if eqn.primitive.name == "sharding_constraint" and not isinstance(eqn.params["sharding"], jax.NamedSharding):
            raise ValueError(
                f"The constraint at {source_of(eqn)} asks for {eqn.params['sharding']}, but under stages each layer "
                "runs on devices of its own. Remove it, or give it a PartitionSpec."
            )
    names_axis = all(vmap_can_split(eqn, STAGE) for eqn in trace.shard_maps)
    stages = Stages(plan.mesh.shape[STAGE], names_axis, cut.pipelines)
    schedule = Schedule(plan.schedule, stages.total, cut.pipelined, plan.chunks)
    ends = Ends(read_end_uses(loss), stages, plan.mesh, trace.output_tables)
    splits_vocabulary = ends.splitting_sends_less(cut.accumulate * cut.pipelined) and _suits_vmap(trace)
    deal = Deal(loss, stages.total, plan.chunks, plan.pad_layers)
    return Pipeline(deal, ends, schedule, stages, plan.recompute, needs_compiler=splits_vocabulary)


def side_by_side(way: Way, plan: Plan) -> Way:
    """`way` with a pipeline for each device along `fsdp`, if that fits. Weights are then gathered once in a step."""
    cut, trace = way.cut, way.trace
    if way.split is None or cut.devices == 1 or cut.rows % cut.devices or cut.pipelined == 1:
        return way
    has_own_plan = trace.places_arrays(differentiated=way.split.is_differentiated) or bool(trace.uses_collectives)
    can_be_mapped = devices_on((SEQUENCE, MODEL), plan.mesh.shape) == 1 or _suits_vmap(trace)
    params, frozen = (sum(map(nbytes, jax.tree.leaves(x))) for x in (trace.inputs.params, trace.inputs.frozen))
    whole = (2 * params + frozen) / (plan.mesh.shape[STAGE] * plan.mesh.shape[MODEL])
    if has_own_plan or not can_be_mapped or whole > _ROOM_FOR_LANES * _memory_of_a_device(plan.mesh):
        return way
    return way.with_cut(dataclasses.replace(cut, rows=cut.rows // cut.devices, devices=1, pipelines=cut.devices))


def warnings_of(execution: Execution, plan: Plan) -> dict[str, str | None]:
    """By topic, what makes a pipeline slow although its results are right."""
    if not isinstance(pipeline := execution.runner, Pipeline):
        return {}
    is_gathered_first = execution.cut.pipelines > 1 and not execution.manual_axes
    axes = (STAGE, MODEL) if is_gathered_first or plan.zero_stage < 3 else (STAGE, FSDP, MODEL)
    costs = () if pipeline.loss.is_by_hand else costs_of(pipeline.loss.cut, plan.mesh.shape[STAGE])
    return {message: message for message in costs} | {
        "idle stages": _idle_stages(execution.cut, plan),
        "moving layers": pipeline.deal.warning(execution.trace.inputs, devices_on(axes, plan.mesh.shape)),
    }


def _idle_stages(cut: BatchCut, plan: Plan) -> str | None:
    """The default number of microbatches divides the batch, and an unlucky batch has no good divisor."""
    stages, rows = plan.mesh.shape[STAGE], cut.rows * cut.pipelined
    if plan.microbatches is not None or cut.pipelined >= min(stages, rows // cut.devices):
        return None
    multiple = stages * cut.devices * cut.pipelines * cut.replicas * cut.accumulate
    return (
        f"A batch of {cut.examples} examples divides into only {cut.pipelined} microbatches for each pipeline, so its "
        f"{stages} stages mostly wait for each other. Use a multiple of {multiple} examples, or give the plan "
        f"microbatches={stages}, which pads the batch if the loss is per example."
    )


def _suits_vmap(trace: Trace) -> bool:
    """Whether a `vmap` leaves the loss as it is: it would run both sides of a branch, and refuses some operations."""
    kinds = Kind.UNKNOWN, Kind.COND, Kind.WHILE, Kind.PALLAS
    names = "conv_general_dilated", "ragged_dot_general", "custom_partitioning"
    return not any(eqn.effects or describe(eqn).kind in kinds or eqn.primitive.name in names for eqn in trace.equations)


def _memory_of_a_device(mesh: Mesh) -> float:
    """In bytes. It is rounded down to a GiB, since all processes must come to the same program."""
    try:
        limit = mesh.local_devices[0].memory_stats()["bytes_limit"]
    except (IndexError, KeyError, TypeError, jax.errors.JaxRuntimeError):  # a host, or a device only to compile for
        return math.inf
    return limit // 2**30 * 2**30
