"""What a pipeline decides before it is traced, and what a user hears of its cut."""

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
from jaxdist._passes.options import PassOptions, Recompute
from jaxdist._passes.shard_maps import vmap_can_split
from jaxdist._pipeline.ends import Ends, find_end_weights
from jaxdist._pipeline.layers.graph import NoPartitionError
from jaxdist._pipeline.layers.parts import Activation, Partition
from jaxdist._pipeline.layers.rows import Weight
from jaxdist._pipeline.layers.weights import Layers, bytes_of, layer_names, other_layers
from jaxdist._pipeline.partitioned_loss import PartitionedLoss
from jaxdist._pipeline.run import LayerPlacement, Pipeline
from jaxdist._pipeline.stages import Stages
from jaxdist._plans.mesh import EXPERT, MODEL, SEQUENCE, STAGE, WEIGHT_AXES, devices_on
from jaxdist._plans.plan import Plan
from jaxdist._plans.schedule import Schedule

# The share of a device's memory that a stage's whole weights and gradients may take. Adam's state takes less again.
_ROOM_FOR_WHOLE_STAGES = 1 / 3


def pipeline_for(loss: PartitionedLoss, plan: Plan, batch_layout: BatchLayout, passes: PassOptions) -> Pipeline:
    trace = loss.trace
    for eqn in trace.equations:
        if eqn.primitive.name == "sharding_constraint" and not isinstance(eqn.params["sharding"], jax.NamedSharding):
            raise ValueError(
                f"The constraint at {source_of(eqn)} asks for {eqn.params['sharding']}, but under stages each layer "
                "runs on devices of its own. Remove it, or give it a PartitionSpec."
            )
    names_axis = all(vmap_can_split(eqn, STAGE) for eqn in trace.shard_maps)
    stages = Stages(plan.mesh.shape[STAGE], names_axis, batch_layout.pipelines)
    schedule = Schedule(plan.schedule, stages.total, batch_layout.pipelined, plan.chunks)
    ends = Ends(find_end_weights(loss), stages, plan.mesh, trace.head_table_shapes)
    splits_vocabulary = ends.splitting_sends_less(batch_layout.accumulate * batch_layout.pipelined) and _suits_vmap(
        trace
    )
    placement = LayerPlacement(loss, stages.total, plan.chunks, plan.pad_layers)
    # A pipeline repeats its layers whole, or none of their matmuls.
    asked = passes.recompute or Recompute()
    repeats_layers, passes = bool(plan.recompute or asked.matmuls), passes._replace(recompute=Recompute(asked.repeats))
    return Pipeline(placement, ends, schedule, stages, repeats_layers, passes, needs_compiler=splits_vocabulary)


def side_by_side(batching: Batching, plan: Plan, memory: float) -> Batching:
    """`batching` with a pipeline for each device along `fsdp`, if that fits. Weights are then gathered once in a step."""
    batch_layout, trace = batching.batch_layout, batching.trace
    if (
        batching.split is None
        or batch_layout.devices == 1
        or batch_layout.rows % batch_layout.devices
        or batch_layout.pipelined == 1
    ):
        return batching
    if EXPERT in plan.mesh.shape:  # The tokens of one microbatch must reach all the experts.
        return batching
    has_own_plan = trace.places_arrays(differentiated=batching.split.is_differentiated) or bool(trace.uses_collectives)
    can_be_mapped = devices_on((SEQUENCE, MODEL), plan.mesh.shape) == 1 or _suits_vmap(trace)
    params, frozen = (sum(map(nbytes, jax.tree.leaves(x))) for x in (trace.inputs.params, trace.inputs.frozen))
    whole = (2 * params + frozen) / (plan.mesh.shape[STAGE] * plan.mesh.shape[MODEL])
    if has_own_plan or not can_be_mapped or whole > _ROOM_FOR_WHOLE_STAGES * memory:
        return batching
    return batching.with_layout(
        dataclasses.replace(
            batch_layout, rows=batch_layout.rows // batch_layout.devices, devices=1, pipelines=batch_layout.devices
        )
    )


def warnings_of(execution: Execution, plan: Plan) -> dict[str, str | None]:
    """By topic, what makes a pipeline slow although its results are right."""
    if not isinstance(pipeline := execution.runner, Pipeline):
        return {}
    is_gathered_first = execution.batch_layout.pipelines > 1 and not execution.manual_axes
    axes = (STAGE, MODEL) if is_gathered_first or plan.zero_stage < 3 else WEIGHT_AXES
    costs = () if pipeline.loss.is_by_hand else costs_of(pipeline.loss.partition)
    return {message: message for message in costs} | {
        "idle stages": _idle_stages(execution.batch_layout, plan),
        "moving layers": pipeline.placement.warning(execution.trace.inputs, devices_on(axes, plan.mesh.shape)),
    }


def _idle_stages(batch_layout: BatchLayout, plan: Plan) -> str | None:
    """The default number of microbatches divides the batch, and an unlucky batch has no good divisor."""
    stages, rows = plan.mesh.shape[STAGE], batch_layout.rows * batch_layout.pipelined
    if plan.microbatches is not None or batch_layout.pipelined >= min(stages, rows // batch_layout.devices):
        return None
    multiple = stages * batch_layout.devices * batch_layout.pipelines * batch_layout.replicas * batch_layout.accumulate
    return (
        f"A batch of {batch_layout.examples} examples divides into only {batch_layout.pipelined} microbatches for each pipeline, so its "
        f"{stages} stages mostly wait for each other. Use a multiple of {multiple} examples, or give the plan "
        f"microbatches={stages}, which pads the batch if the loss is per example."
    )


def _suits_vmap(trace: Trace) -> bool:
    """Whether a `vmap` leaves the loss as it is: it would run both sides of a branch, and refuses some operations."""
    kinds = Kind.UNKNOWN, Kind.COND, Kind.WHILE, Kind.PALLAS
    names = "conv_general_dilated", "ragged_dot_general", "custom_partitioning"
    return not any(eqn.effects or describe(eqn).kind in kinds or eqn.primitive.name in names for eqn in trace.equations)


_LARGE = 2**20  # bytes of weights that are worth a warning if they travel with each microbatch


class PartitionSummary(NamedTuple):
    """Where an ordinary loss is cut.

    Attributes:
        layers: Their names, in the order in which they run.
        stages: For each stage, the numbers of its layers.
        layer_bytes: The weights of one layer.
        shared_bytes: The weights outside the layers, which the first and the last part share.
        activations: The type, the origin and the bytes of each array that a microbatch takes from stage to stage.
        unspread: A sentence for each other run of like layers, which one stage runs alone.
    """

    layers: tuple[str, ...]
    stages: tuple[tuple[int, ...], ...]
    layer_bytes: int
    shared_bytes: int
    activations: tuple[tuple[str, str, int], ...]
    unspread: tuple[str, ...] = ()


def summarize(partition: Partition, layer_table: np.ndarray) -> PartitionSummary:
    """`layer_table` has the layers of each stage, with -1 for an empty slot."""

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
    """Of the layers that have at least so many bytes together."""
    others = [
        layers for layers in other_layers(partition.trace, partition.layers) if _bytes_of(partition, layers) >= least
    ]
    return [
        f"Only {partition.layer_names[0]} to {partition.layer_names[-1]} are spread over the stages. {names[0]} to {names[-1]} are "
        f"layers too, but not like those, and all stages must run the same operations. So one stage runs them all, "
        f"with their {_bytes_of(partition, layers):,} bytes of weights."
        for layers, names in ((layers, layer_names(partition.trace, layers)) for layers in others)
    ]


def costs_of(partition: Partition) -> Iterator[str]:
    """A warning for each way in which the cut, though right, defeats the purpose of a pipeline."""
    span = f"{partition.layer_names[0]} to {partition.layer_names[-1]}"
    # A layer at each end is often special, as those of an MLP's input and output are.
    if left_out := _unspread(partition, least=_bytes_of(partition, partition.layers[:1])):
        yield f"{left_out[0]} The results are right. To spread their work too, use fsdp in place of stage."
    for activation in partition.activations:
        graph, value, size = partition.trace.graph, activation.from_first, nbytes(activation.from_first.aval)
        is_weights = activation.from_block is value and "params" in graph.fields[value] and graph.is_of_weights(value)
        if is_weights and size >= _LARGE:
            yield (
                f"All of the layers {span} use {graph.origin(value)}, so its {size:,} bytes travel with "
                "every microbatch, and its gradient travels back. The results are right. If it need not train, pass "
                "it as frozen=."
            )


def sends_little(partition: Partition) -> bool:
    """Whether little travels besides what the layers carry. A key-value cache of all the layers would be too much."""
    carried = [nbytes(it.from_first.aval) for it in partition.activations if it.is_carried]
    return sum(nbytes(activation.from_first.aval) for activation in partition.activations) <= 4 * sum(carried)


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
