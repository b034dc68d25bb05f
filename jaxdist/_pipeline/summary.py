"""What a user hears of a cut: where it is, what is costly about it, or why there is none."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdist._pipeline.layers.activations import Activation
from jaxdist._pipeline.layers.graph import WEIGHT_FIELDS, NoCutError
from jaxdist._pipeline.layers.parts import Cut
from jaxdist._pipeline.layers.rows import Weight
from jaxdist._pipeline.layers.weights import name_of, pattern_of

_LARGE = 2**20  # bytes of weights that are worth a warning if they travel with each microbatch


class CutSummary(NamedTuple):
    """Where an ordinary loss is cut.

    Attributes:
        layers: Their names, in the order in which they run.
        stages: For each stage, the numbers of its layers.
        layer_bytes: The weights of one layer.
        shared_bytes: The weights outside the layers, which the first and the last part share.
        activations: The type, the origin and the bytes of each array that a microbatch takes from stage to stage.
    """

    layers: tuple[str, ...]
    stages: tuple[tuple[int, ...], ...]
    layer_bytes: int
    shared_bytes: int
    activations: tuple[tuple[str, str, int], ...]


def summarize(cut: Cut, layer_table: np.ndarray) -> CutSummary:
    """`layer_table` has the layers of each stage, with -1 for an empty slot."""

    def described(activation: Activation) -> tuple[str, str, int]:
        value = activation.from_first
        origin = "the layer before" if activation.is_carried else "each layer, for the last part"
        if activation.from_block is activation.into_block:
            origin = value.name or str(value.node)
        return f"{value.dtype}{list(value.shape)}", origin, value.nbytes

    return CutSummary(
        tuple(cut.layer_names),
        tuple(tuple(int(layer) for layer in stage.ravel() if layer >= 0) for stage in layer_table),
        sum(cut.trace.weights[weight].nbytes for weight in cut.layers[0]),
        sum(cut.trace.weights[weight].nbytes for weight in _outside(cut)),
        tuple(sorted(map(described, cut.activations), key=lambda entry: -entry[2])),
    )


def costs_of(cut: Cut, stages: int) -> Iterator[str]:
    """A warning for each way in which the cut, though right, defeats the purpose of a pipeline."""
    trace, span = cut.trace, f"{cut.layer_names[0]} to {cut.layer_names[-1]}"
    in_layers = sum(trace.weights[weight].nbytes for layer in cut.layers for weight in layer)
    inside = {weight.argument for layer in cut.layers for weight in layer}
    others = [weight for weight in trace.weights if weight.argument not in inside]
    repeats = collections.Counter(pattern_of(trace, weight) for weight in others + cut.layers[0])
    left_out = [weight for weight in others if repeats[pattern_of(trace, weight)] > 1]
    size = sum(trace.weights[weight].nbytes for weight in left_out)
    # A layer at each end is often special, as those of an MLP's input and output are.
    if len(left_out) > 2 * len(cut.layers[0]) and size > in_layers / stages:
        yield (
            f"Only {span} are spread over the stages. {name_of(trace, left_out[0])} and {len(left_out) - 1} more "
            f"weights look like layers too, but are not like those, so their {size:,} bytes are copied to every stage, "
            "and one stage runs them all. The results are right. Make the layers alike, or use fsdp in place of stage."
        )
    for activation in cut.activations:
        value = activation.from_first
        is_weights = activation.from_block is value and "params" in value.fields and value.fields <= WEIGHT_FIELDS
        if is_weights and value.nbytes >= _LARGE:
            yield (
                f"All of the layers {span} use {value.name or value.node}, so its {value.nbytes:,} bytes travel with "
                "every microbatch, and its gradient travels back. The results are right. If it need not train, pass "
                "it as frozen=."
            )


def sends_little(cut: Cut) -> bool:
    """Whether little travels besides what the layers carry. A key-value cache of all the layers would be too much."""
    carried = [it.from_first.nbytes for it in cut.activations if it.is_carried]
    return sum(activation.from_first.nbytes for activation in cut.activations) <= 4 * sum(carried)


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
