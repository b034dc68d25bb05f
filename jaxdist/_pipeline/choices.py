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
from jaxdist._execution.batch_cut import BatchCut
from jaxdist._execution.mapping import Execution
from jaxdist._execution.ways import Way
from jaxdist._passes.options import PassOptions, Recompute
from jaxdist._passes.shard_maps import vmap_can_split
from jaxdist._pipeline.cut_loss import CutLoss
from jaxdist._pipeline.ends import Ends, read_end_uses
from jaxdist._pipeline.layers.graph import NoCutError
from jaxdist._pipeline.layers.parts import Activation, Cut
from jaxdist._pipeline.layers.rows import Weight
from jaxdist._pipeline.layers.weights import Layers, bytes_of, layer_names, other_layers
from jaxdist._pipeline.run import LayerPlacement, Pipeline
from jaxdist._pipeline.stages import Stages
from jaxdist._plans.mesh import EXPERT, MODEL, SEQUENCE, STAGE, WEIGHT_AXES, devices_on
from jaxdist._plans.plan import Plan
from jaxdist._plans.schedule import Schedule

# The share of a device's memory that a stage's whole weights and gradients may take. Adam's state takes less again.
_ROOM_FOR_WHOLE_STAGES = 1 / 3


def pipeline_for(loss: CutLoss, plan: Plan, cut: BatchCut, passes: PassOptions) -> Pipeline:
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
    placement = LayerPlacement(loss, stages.total, plan.chunks, plan.pad_layers)
    # A pipeline repeats its layers whole, or none of their matmuls.
    asked = passes.recompute or Recompute()
    repeats_layers, passes = bool(plan.recompute or asked.products), passes._replace(recompute=Recompute(asked.repeats))
    return Pipeline(placement, ends, schedule, stages, repeats_layers, passes, needs_compiler=splits_vocabulary)


def side_by_side(way: Way, plan: Plan, memory: float) -> Way:
    """`way` with a pipeline for each device along `fsdp`, if that fits. Weights are then gathered once in a step."""
    cut, trace = way.cut, way.trace
    if way.split is None or cut.devices == 1 or cut.rows % cut.devices or cut.pipelined == 1:
        return way
    if EXPERT in plan.mesh.shape:  # The tokens of one microbatch must reach all the experts.
        return way
    has_own_plan = trace.places_arrays(differentiated=way.split.is_differentiated) or bool(trace.uses_collectives)
    can_be_mapped = devices_on((SEQUENCE, MODEL), plan.mesh.shape) == 1 or _suits_vmap(trace)
    params, frozen = (sum(map(nbytes, jax.tree.leaves(x))) for x in (trace.inputs.params, trace.inputs.frozen))
    whole = (2 * params + frozen) / (plan.mesh.shape[STAGE] * plan.mesh.shape[MODEL])
    if has_own_plan or not can_be_mapped or whole > _ROOM_FOR_WHOLE_STAGES * memory:
        return way
    return way.with_cut(dataclasses.replace(cut, rows=cut.rows // cut.devices, devices=1, pipelines=cut.devices))


def warnings_of(execution: Execution, plan: Plan) -> dict[str, str | None]:
    """By topic, what makes a pipeline slow although its results are right."""
    if not isinstance(pipeline := execution.runner, Pipeline):
        return {}
    is_gathered_first = execution.cut.pipelines > 1 and not execution.manual_axes
    axes = (STAGE, MODEL) if is_gathered_first or plan.zero_stage < 3 else WEIGHT_AXES
    costs = () if pipeline.loss.is_by_hand else costs_of(pipeline.loss.cut)
    return {message: message for message in costs} | {
        "idle stages": _idle_stages(execution.cut, plan),
        "moving layers": pipeline.placement.warning(execution.trace.inputs, devices_on(axes, plan.mesh.shape)),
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


_LARGE = 2**20  # bytes of weights that are worth a warning if they travel with each microbatch


class CutSummary(NamedTuple):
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


def summarize(cut: Cut, layer_table: np.ndarray) -> CutSummary:
    """`layer_table` has the layers of each stage, with -1 for an empty slot."""

    def described(activation: Activation) -> tuple[str, str, int]:
        value = activation.from_first
        origin = "the layer before" if activation.is_carried else "each layer, for the last part"
        if activation.from_block is activation.into_block:
            origin = cut.trace.graph.origin(value)
        return f"{value.aval.dtype}{list(value.aval.shape)}", origin, nbytes(value.aval)

    return CutSummary(
        tuple(cut.layer_names),
        tuple(tuple(int(layer) for layer in stage.ravel() if layer >= 0) for stage in layer_table),
        sum(bytes_of(cut.trace, weight) for weight in cut.layers[0]),
        sum(bytes_of(cut.trace, weight) for weight in _outside(cut)),
        tuple(sorted(map(described, cut.activations), key=lambda entry: -entry[2])),
        tuple(_unspread(cut, least=_bytes_of(cut, cut.layers[:1]) // 4)),
    )


def _bytes_of(cut: Cut, layers: Layers) -> int:
    return sum(bytes_of(cut.trace, weight) for layer in layers for weight in layer)


def _unspread(cut: Cut, least: int) -> list[str]:
    """Of the layers that have at least so many bytes together."""
    others = [layers for layers in other_layers(cut.trace, cut.layers) if _bytes_of(cut, layers) >= least]
    return [
        f"Only {cut.layer_names[0]} to {cut.layer_names[-1]} are spread over the stages. {names[0]} to {names[-1]} are "
        f"layers too, but not like those, and all stages must run the same operations. So one stage runs them all, "
        f"with their {_bytes_of(cut, layers):,} bytes of weights."
        for layers, names in ((layers, layer_names(cut.trace, layers)) for layers in others)
    ]


def costs_of(cut: Cut) -> Iterator[str]:
    """A warning for each way in which the cut, though right, defeats the purpose of a pipeline."""
    span = f"{cut.layer_names[0]} to {cut.layer_names[-1]}"
    # A layer at each end is often special, as those of an MLP's input and output are.
    if left_out := _unspread(cut, least=_bytes_of(cut, cut.layers[:1])):
        yield f"{left_out[0]} The results are right. To spread their work too, use fsdp in place of stage."
    for activation in cut.activations:
        graph, value, size = cut.trace.graph, activation.from_first, nbytes(activation.from_first.aval)
        is_weights = activation.from_block is value and "params" in graph.fields[value] and graph.is_of_weights(value)
        if is_weights and size >= _LARGE:
            yield (
                f"All of the layers {span} use {graph.origin(value)}, so its {size:,} bytes travel with "
                "every microbatch, and its gradient travels back. The results are right. If it need not train, pass "
                "it as frozen=."
            )


def sends_little(cut: Cut) -> bool:
    """Whether little travels besides what the layers carry. A key-value cache of all the layers would be too much."""
    carried = [nbytes(it.from_first.aval) for it in cut.activations if it.is_carried]
    return sum(nbytes(activation.from_first.aval) for activation in cut.activations) <= 4 * sum(carried)


def refusal(error: NoCutError, stages: int) -> NoCutError:
    return NoCutError(
        f"The plan has stage={stages}, but the loss cannot be cut into stages: {error}. Use a plan without stages, or "
        "say where the layers are:\n"
        "    loss_fn = jaxdist.staged_loss(\n"
        "        lambda params, batch: ...,               # the embedding: gives the activations\n"
        "        lambda layer_params, activations: ...,   # one of params['blocks']: gives the next ones\n"
        "        lambda params, activations, batch: ...,  # the head: gives the loss\n"
        "    )"
    )


def _outside(cut: Cut) -> list[Weight]:
    inside = {weight.argument for layer in cut.layers for weight in layer}
    return [weight for weight in cut.trace.weights if weight.row is None and weight.argument not in inside]
