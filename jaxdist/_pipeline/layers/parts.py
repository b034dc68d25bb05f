"""Puts the first part before the block and the last part after it."""

import contextlib
import dataclasses
from collections.abc import Sequence

from jaxdist._pipeline.layers.activations import Activation, Written
from jaxdist._pipeline.layers.align import Alignment
from jaxdist._pipeline.layers.block import Block
from jaxdist._pipeline.layers.flatten import FlatTrace
from jaxdist._pipeline.layers.graph import NoCutError, Node, Value, needed_for
from jaxdist._pipeline.layers.rows import is_of_weights
from jaxdist._pipeline.layers.sharing import differentiated, too_costly_to_repeat, what_must_travel
from jaxdist._pipeline.layers.weights import Layers, proposals


@dataclasses.dataclass(frozen=True)
class Cut:
    """A loss in three lists of operations. All may use the loss's arguments, but a block has no batch.

    Attributes:
        index, weights: What a block is given besides the activations: its layer's number, and its weights.
        differentiated: The values of the trace through which the loss has a gradient.
    """

    trace: FlatTrace
    layers: Layers
    layer_names: list[str]
    first: list[Node]
    block: list[Node]
    last: list[Node]
    activations: list[Activation]
    index: Value
    weights: list[Value]
    differentiated: set[Value]


def find_cut(trace: FlatTrace) -> Cut:
    """The cut at the likeliest layers that prove to be alike. If none do, the error is that of the likeliest."""
    errors = []
    for layers, with_other_towers in proposals(trace):
        if with_other_towers:
            with contextlib.suppress(NoCutError):
                return cut_at(trace, with_other_towers)
        try:
            return cut_at(trace, layers)
        except NoCutError as error:
            errors.append(error)
    raise errors[0]


def cut_at(trace: FlatTrace, layers: Layers) -> Cut:
    """The cut whose layers have these weights. The first result of `trace` is taken to be the loss."""
    alignment, with_gradient = Alignment(trace, layers), differentiated(trace.results[0])
    block = Block(trace.graph, alignment, with_gradient)
    # A print in every layer belongs to the block, and any other to the last part.
    effects = [node for node in trace.graph.nodes if node.has_effects]
    for node in effects:
        if node in alignment.peers:
            block.include(alignment.peers[node])
    effects = [node for node in effects if node not in alignment.peers]
    wanted = [*trace.results, *(operand for node in effects for operand in node.operands)]

    # The first search makes the block compute whatever it must. The second then stops at the latest that it has.
    _taken_from_layers(wanted, alignment, block)
    taken = _taken_from_layers(wanted, alignment, block)
    if not any(alignment.level(carry.taken[-1]) >= 0 for carry in block.carried):
        raise NoCutError(f"{alignment.names[1]} does not build on {alignment.names[0]}, as a layer would")

    written = Written(trace.graph, alignment, block, taken)
    travelling = what_must_travel(block.shared)
    in_first = needed_for([*(activation.from_first for activation in written.activations), *travelling])
    travelling += too_costly_to_repeat(in_first, wanted, {*taken, *travelling})
    activations = written.activations + [Activation(value, value, value, value, [value]) for value in travelling]

    first = needed_for(activation.from_first for activation in activations)
    last = {*needed_for(wanted, {*taken, *travelling}), *set(effects).difference(first)}
    cut = Cut(
        trace,
        layers,
        alignment.names,
        first,
        needed_for(block.shared, set(travelling)) + block.nodes + written.packing,
        written.unpacking + sorted(last, key=lambda node: node.position),
        activations,
        block.index,
        [block.value(column) for column in alignment.weights],
        with_gradient,
    )
    _refuse_whole_stacks(cut)
    return cut


def _taken_from_layers(wanted: Sequence[Value], alignment: Alignment, block: Block) -> list[Value]:
    """The values that the last part takes from the layers to compute `wanted`. The block then has them."""
    taken, seen = [], set()
    pending: list[tuple[Value, Node | None]] = [(value, None) for value in wanted]
    while pending:
        value, user = pending.pop()
        if value in seen or (level := alignment.level(value)) < 0:
            continue
        seen.add(value)
        if value in alignment.weight_names:
            raise alignment.misuse(value, user)
        assert value.node is not None
        # The head may happen to start as a layer does. Up to the first weight, that stays the head's work.
        peers = alignment.peers.get(value.node)
        has_weight = any(alignment.level(x) >= 0 and is_of_weights(x) for x in value.node.operands)
        if peers and (level < alignment.depth - 1 or has_weight or block.computes(peers)):
            block.include(peers)
            taken.append(value)
        else:
            pending += [(operand, value.node) for operand in value.node.operands]
    return taken


def _refuse_whole_stacks(cut: Cut) -> None:
    """No stage has all the layers' weights, which is the point of a pipeline."""
    own = {cut.trace.arguments[weight.argument] for layer in cut.layers for weight in layer}
    uses: list[tuple[Value, object]] = [(x, node) for node in cut.first + cut.block + cut.last for x in node.operands]
    uses += [(activation.from_first, "every layer") for activation in cut.activations]
    uses += [(result, "the result") for result in cut.trace.results]
    for value, user in uses:
        if value in own:
            raise NoCutError(f"the stacked weights {value.name} are also used outside their layers, by {user}")
