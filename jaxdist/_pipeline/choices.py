"""The decisions made before a pipeline is traced, and the warnings and the summary that a user gets of them."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxdist._analysis.jaxprs import source_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.trace import Trace
from jaxdist._common.trees import nbytes
from jaxdist._execution.batch_layout import BatchLayout
from jaxdist._execution.batching import Batching
from jaxdist._execution.mapping import Execution
from jaxdist._execution.replicas import manual_axes_for_model
from jaxdist._passes.options import PassOptions, Recompute
from jaxdist._passes.shard_maps import vmap_can_split
from jaxdist._pipeline.ends import Ends, find_end_weights
from jaxdist._pipeline.layers.graph import NoPartitionError
from jaxdist._pipeline.layers.partition import Activation, Partition
from jaxdist._pipeline.layers.rows import Weight
from jaxdist._pipeline.layers.weights import Layers, bytes_of, layer_names, other_layers
from jaxdist._pipeline.partitioned_loss import PartitionedLoss
from jaxdist._pipeline.placement import LayerPlacement
from jaxdist._pipeline.run import Pipeline
from jaxdist._pipeline.stages import Stages
from jaxdist._plans.mesh import EXPERT, MODEL, SEQUENCE, STAGE, WEIGHT_AXES, devices_on
from jaxdist._plans.plan import Plan
from jaxdist._plans.schedule import DEFAULT_SCHEDULE, Schedule, splits_backward

# The fraction of a device's memory that a stage's gathered weights and gradients may take. Adam's state stays sharded,
# and takes less.
_ROOM_FOR_GATHERED_STAGES = 1 / 3


def pipeline_for(
    loss: PartitionedLoss, plan: Plan, layout: BatchLayout, passes: PassOptions, *, is_differentiated: bool
) -> Pipeline:
    """The runner that takes microbatches of this layout through the stages of `loss`."""
    trace = loss.trace
    for eqn in trace.equations:
        if eqn.primitive.name == "sharding_constraint" and not isinstance(eqn.params["sharding"], jax.NamedSharding):
            raise ValueError(
                f"The constraint at {source_of(eqn)} asks for {eqn.params['sharding']}, but under stages each layer "
                "runs on devices of its own. Remove it, or give it a PartitionSpec."
            )
    names_axis = all(vmap_can_split(eqn, STAGE) for eqn in trace.shard_maps)
    stages = Stages(plan.mesh.shape[STAGE], names_axis, layout.pipelines)
    ends = Ends(find_end_weights(loss), stages, plan.mesh, trace.head_table_shapes)
    schedule = Schedule(plan.schedule, stages.total, layout.pipelined, plan.chunks)
    microbatches = layout.accumulate * layout.pipelined
    shards_vocabulary = ends.sharding_sends_less(microbatches) and _suits_vmap(trace) and not splits_backward(schedule)
    needs_compiler = shards_vocabulary or trace.places_arrays(differentiated=is_differentiated)
    runs_own_stage = bool(manual_axes_for_model(plan.mesh, needs_compiler, layout.pipelines))
    if splits_backward(schedule) and not runs_own_stage:
        schedule = Schedule(DEFAULT_SCHEDULE, stages.total, layout.pipelined)
    # A pipeline recomputes either whole layers or none of their matmuls.
    asked = passes.recompute or Recompute()
    recomputes_layers = bool(plan.recompute or asked.matmuls)
    passes = passes._replace(recompute=Recompute(asked.repeats))
    placement = LayerPlacement(loss, stages.total, plan.chunks, plan.pad_layers)
    if runs_own_stage and plan.chunks == 1 and not asked.repeats:  # Otherwise it gains nothing, or memory is short.
        placement = placement.balanced(microbatches)
    return Pipeline(placement, ends, schedule, stages, recomputes_layers, passes, needs_compiler=shards_vocabulary)


def side_by_side(batching: Batching, plan: Plan, memory: float) -> Batching:
    """`batching` with a pipeline of its own for each device along `fsdp`, if a stage's gathered weights fit `memory`.

    The weights are then gathered, and their gradients reduced, once in a step and not for every microbatch. Without
    stages, each such pipeline is one device that accumulates its own gradients.
    """
    layout, trace = batching.batch_layout, batching.trace
    if batching.split is None or layout.devices == 1 or layout.rows % layout.devices or layout.per_replica == 1:
        return batching
    if EXPERT in plan.mesh.shape:  # The tokens of one microbatch must reach all the experts.
        return batching
    places_arrays = trace.places_arrays(differentiated=batching.split.is_differentiated)
    distributes_itself = places_arrays or bool(trace.uses_collectives)
    can_be_mapped = devices_on((SEQUENCE, MODEL), plan.mesh.shape) == 1 or _suits_vmap(trace)
    params, frozen = (sum(map(nbytes, jax.tree.leaves(x))) for x in (trace.inputs.params, trace.inputs.frozen))
    stage_bytes = (2 * params + frozen) / (plan.mesh.shape[STAGE] * plan.mesh.shape[MODEL])
    if distributes_itself or not can_be_mapped or stage_bytes > _ROOM_FOR_GATHERED_STAGES * memory:
        return batching
    rows = layout.rows // layout.devices
    return batching.with_layout(dataclasses.replace(layout, rows=rows, devices=1, pipelines=layout.devices))


def warnings_of(execution: Execution, plan: Plan) -> dict[str, str | None]:
    """The warnings about what makes a pipeline slow although its results are right, by topic."""
    if not isinstance(pipeline := execution.runner, Pipeline):
        return {}
    is_gathered_first = execution.batch_layout.pipelines > 1 and not execution.manual_axes
    axes = (STAGE, MODEL) if is_gathered_first or plan.zero_stage < 3 else WEIGHT_AXES
    costs = () if pipeline.loss.is_by_hand else costs_of(pipeline.loss.partition)
    return {message: message for message in costs} | {
        "idle stages": _idle_stages(execution.batch_layout, plan),
        "other schedule": _other_schedule(pipeline.schedule, plan),
        "moving layers": pipeline.placement.warning(execution.trace.inputs, devices_on(axes, plan.mesh.shape)),
    }


def _other_schedule(schedule: Schedule, plan: Plan) -> str | None:
    if schedule.name == plan.schedule:
        return None
    return (
        f"schedule={plan.schedule!r} has stages run different passes at once, but here the compiler shards one program "
        f"over all the stages. So the step runs as {schedule.name!r}, with the same results. For that schedule, use "
        "only data, stage and fsdp, and a loss without sharding constraints of its own."
    )


def _idle_stages(layout: BatchLayout, plan: Plan) -> str | None:
    """A warning if the default number of microbatches, which must divide the batch, is too small for the stages."""
    stages, rows = plan.mesh.shape[STAGE], layout.rows * layout.pipelined
    if plan.microbatches is not None or layout.pipelined >= min(stages, rows // layout.devices):
        return None
    multiple = stages * layout.devices * layout.pipelines * layout.replicas * layout.accumulate
    return (
        f"A batch of {layout.examples} examples divides into only {layout.pipelined} microbatches for each pipeline, "
        f"so its {stages} stages mostly wait for each other. Use a multiple of {multiple} examples, or give the plan "
        f"microbatches={stages}, which pads the batch if the loss is per example."
    )


def _suits_vmap(trace: Trace) -> bool:
    """Whether the loss runs well under `vmap`, which runs both sides of a branch and refuses some operations."""
    kinds = Kind.UNKNOWN, Kind.COND, Kind.WHILE, Kind.PALLAS
    names = "conv_general_dilated", "ragged_dot_general", "custom_partitioning"
    return not any(eqn.effects or describe(eqn).kind in kinds or eqn.primitive.name in names for eqn in trace.equations)


_LARGE_WEIGHTS = 2**20  # bytes of weights that are worth a warning if they travel with each microbatch


class PartitionSummary(NamedTuple):
    """How an ordinary loss has been partitioned into stages.

    Attributes:
        layers: The names of the layers, in the order in which they run.
        stages: For each stage, the numbers of its layers.
        layer_bytes: The size of one layer's weights.
        shared_bytes: The size of the weights outside the layers, which the first and the last part share.
        activations: The type, the origin and the bytes of each array that a microbatch takes from stage to stage.
        unspread: A sentence for each further set of repeated layers, which a single stage has to run.
    """

    layers: tuple[str, ...]
    stages: tuple[tuple[int, ...], ...]
    layer_bytes: int
    shared_bytes: int
    activations: tuple[tuple[str, str, int], ...]
    unspread: tuple[str, ...] = ()


def summarize(partition: Partition, layer_table: np.ndarray) -> PartitionSummary:
    """The summary for the report. `layer_table` has the layers of each stage, with -1 for an empty place."""

    def described(activation: Activation) -> tuple[str, str, int]:
        value = activation.from_first
        origin = "the layer before" if activation.is_carried else "each layer, for the last part"
        if activation.from_block is activation.into_block:
            origin = partition.trace.graph.origin(value)
        return f"{value.aval.dtype}{list(value.aval.shape)}", origin, nbytes(value.aval)

    return PartitionSummary(
        tuple(partition.layer_names),
        tuple(tuple(int(layer) for layer in stage.ravel() if layer >= 0) for stage in layer_table),
        sum(bytes_of(partition.trace, weight) for weight in partition.layers[0]),
        sum(bytes_of(partition.trace, weight) for weight in _outside(partition)),
        tuple(sorted(map(described, partition.activations), key=lambda entry: -entry[2])),
        tuple(_unspread(partition, least=_bytes_of(partition, partition.layers[:1]) // 4)),
    )


def _bytes_of(partition: Partition, layers: Layers) -> int:
    return sum(bytes_of(partition.trace, weight) for layer in layers for weight in layer)


def _unspread(partition: Partition, least: int) -> list[str]:
    """A sentence for each set of repeated layers outside the partition that has at least `least` bytes."""
    spread, sentences = partition.layer_names, []
    for layers in other_layers(partition.trace, partition.layers):
        if (size := _bytes_of(partition, layers)) >= least:
            names = layer_names(partition.trace, layers)
            sentences.append(
                f"Only {spread[0]} to {spread[-1]} are spread over the stages. {names[0]} to {names[-1]} are "
                "layers too, but not like those, and all stages must run the same operations. So one stage runs them "
                f"all, with their {size:,} bytes of weights."
            )
    return sentences


def costs_of(partition: Partition) -> Iterator[str]:
    """A warning for each way in which the partition, though right, defeats the purpose of a pipeline."""
    span = f"{partition.layer_names[0]} to {partition.layer_names[-1]}"
    # Less than a layer's worth is not worth a warning: the outermost layers are often special, as in an MLP.
    if left_out := _unspread(partition, least=_bytes_of(partition, partition.layers[:1])):
        yield f"{left_out[0]} The results are right. To spread their work too, use fsdp in place of stage."
    for activation in partition.activations:
        graph, value = partition.trace.graph, activation.from_first
        size = nbytes(value.aval)
        is_weights = activation.from_block is value and "params" in graph.fields[value] and graph.is_of_weights(value)
        if is_weights and size >= _LARGE_WEIGHTS:
            yield (
                f"All of the layers {span} use {graph.origin(value)}, so its {size:,} bytes travel with "
                "every microbatch, and its gradient travels back. The results are right. If it need not train, pass "
                "it as frozen=."
            )


def sends_little(partition: Partition) -> bool:
    """Whether the stages send little besides each layer's output. A key-value cache of all layers would be too much."""
    total = sum(nbytes(activation.from_first.aval) for activation in partition.activations)
    carried = sum(nbytes(activation.from_first.aval) for activation in partition.activations if activation.is_carried)
    return total <= 4 * carried


def refusal(error: NoPartitionError, stages: int) -> NoPartitionError:
    return NoPartitionError(
        f"The plan has stage={stages}, but the loss cannot be cut into stages: {error}. Use a plan without stages, or "
        "say where the layers are:\n"
        "    loss_fn = jaxdist.staged_loss(\n"
        "        lambda params, batch: ...,               # the embedding: gives the activations\n"
        "        lambda layer_params, activations: ...,   # one of params['blocks']: gives the next ones\n"
        "        lambda params, activations, batch: ...,  # the head: gives the loss\n"
        "    )"
    )


def _outside(partition: Partition) -> list[Weight]:
    inside = {weight.argument for layer in partition.layers for weight in layer}
    return [weight for weight in partition.trace.weights if weight.row is None and weight.argument not in inside]
