"""Puts the first part before the block and the last part after it, and finds what must travel between them."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import equations
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._pipeline.layers.alignment import Alignment, Column
from jaxdist._pipeline.layers.block import Block, Carry
from jaxdist._pipeline.layers.flatten import FlatTrace, is_of_weights, take_row
from jaxdist._pipeline.layers.graph import Call, Graph, NoCutError, Node, Value, needed_for
from jaxdist._pipeline.layers.weights import Layers, proposals

_COSTLY = Kind.UNKNOWN, Kind.COND, Kind.WHILE, Kind.SCAN, Kind.SHARD_MAP, Kind.PALLAS, Kind.SORT


def is_cheap(node: Node) -> bool:
    """Whether an operation may as well be run again wherever its results are needed."""
    if isinstance(node.operation, Call):
        return True
    inner = (eqn for jaxpr in core.jaxprs_in_params(node.operation.params) for eqn in equations(jaxpr))
    primitives = map(describe, [node.operation, *inner])
    return not node.has_effects and not any(it.is_product or it.kind in _COSTLY or it.collective for it in primitives)


def what_must_travel(shared: Sequence[Value]) -> list[Value]:
    """The values from which each layer can compute `shared`, with few bytes and little work.

    For a mask of all pairs of tokens, those are the segment ids that it is made from. A layer has the key, the context
    and the weights that do not train. Those that do must travel like the batch, so that their gradients find the way
    back.
    """
    sources: dict[Value, list[Value]] = {}

    def sources_of(value: Value) -> list[Value]:
        if value.node is None:
            return [] if value.fields.isdisjoint(["batch", "params"]) else [value]
        return sources[value]

    for node in needed_for(shared):
        further_back = list(dict.fromkeys(source for operand in node.operands for source in sources_of(operand)))
        for result in node.results:
            is_no_larger = sum(source.nbytes for source in further_back) <= result.nbytes
            sources[result] = further_back if is_no_larger and is_cheap(node) else [result]
    return list(dict.fromkeys(source for value in shared for source in sources_of(value)))


def too_costly_to_repeat(first: Sequence[Node], wanted: Sequence[Value], given: set[Value]) -> list[Value]:
    """What the last part needs of the first and should be sent, such as an encoder's output. It repeats the rest."""
    costly: set[Value] = set()
    for node in first:
        if not is_cheap(node) or not costly.isdisjoint(node.operands):
            costly.update(node.results)
    used = [*wanted, *(operand for node in needed_for(wanted, given | costly) for operand in node.operands)]
    return [value for value in dict.fromkeys(used) if value in costly and value not in given]


def differentiated(loss: Value) -> set[Value]:
    """The values that may lie on a path of gradients from `loss` to the parameters.

    A pipeline gives every float that travels a cotangent. For a metric it would be zero, and zero times an infinite
    derivative is NaN, where the uncut loss takes no derivative at all.
    """
    found: set[Value] = set()
    pending = [loss]
    while pending:
        value = pending.pop()
        if value not in found and "params" in value.fields and jnp.issubdtype(value.dtype, jnp.inexact):
            found.add(value)
            if value.node and not value.node.is_primitive("stop_gradient"):
                pending += [x for i, x in enumerate(value.node.operands) if i not in value.node.stops]
    return found


class Activation(NamedTuple):
    """An array that travels through the stages, as each part knows it."""

    from_first: Value
    into_block: Value
    from_block: Value
    into_last: Value
    stands_for: Sequence[Value]  # in the original trace
    is_carried: bool = False  # whether each layer computes it from the last one's


class Written:
    """Gets the values that are `taken` from the layers to the last part.

    Usually that is just what the last layer hands on. What is needed of several layers, such as an auxiliary loss of
    each, travels in an array with a row for each of them.

    Attributes:
        packing: The operations that end a block, and fill the activations.
        unpacking: Those that start the last part, and give it what it takes.
    """

    def __init__(self, graph: Graph, alignment: Alignment, block: Block, taken: Sequence[Value]) -> None:
        self._graph, self._alignment, self._block = graph, alignment, block
        self.packing: list[Node] = []
        self.unpacking: list[Node] = []

        handed_to_last = {carry.handed_on[-1] for carry in block.carried}
        self._unplaced: dict[Column, list[Value]] = {}
        for value in taken:
            if value not in handed_to_last:
                self._unplaced.setdefault(alignment.columns[value], []).append(value)
        self.activations = [self._carried(carry, is_taken=carry.handed_on[-1] in taken) for carry in block.carried]
        self.activations += [self._collected(column, rows) for column, rows in self._unplaced.items()]

    def _carried(self, carry: Carry, is_taken: bool) -> Activation:
        block, depth = self._block, self._alignment.depth
        result, final = block.value(carry.handed_on), carry.handed_on[-1]

        def fits(column: Column) -> bool:
            is_only_the_last = self._unplaced[column] == [column[-1]] and not is_of_weights(column[-1])
            return is_only_the_last and (column[-1].shape, column[-1].dtype) == (final.shape, final.dtype)

        # If the last layer ends otherwise than the rest, its result takes the place that it would leave unused.
        if not is_taken and (ending := next(filter(fits, self._unplaced), None)):
            operands = [block.by_layer(np.arange(depth) == depth - 1), block.value(ending), result]
            result, (final,) = result.like(), self._unplaced.pop(ending)
            self.packing.append(Node(Call(lax.select), operands, [result]))
        start = carry.taken[0]
        return Activation(start, block.value(carry.taken), result, final, (*carry.taken, final), is_carried=True)

    def _collected(self, column: Column, rows: list[Value]) -> Activation:
        if is_of_weights(rows[0]) and math.prod(rows[0].shape) > 1:
            raise NoCutError(f"the weights of {self._alignment.names[column.index(rows[0])]} are also used outside it")
        shape, dtype = (len(rows), *rows[0].shape), rows[0].dtype
        (empty,) = self._graph.add(Call(jnp.zeros, (shape, dtype)), [], [(shape, dtype)])
        before, after = empty.like(), empty.like()
        place = self._block.by_layer(np.array([rows.index(x) if x in rows else -1 for x in column], np.int32))
        self.packing.append(Node(Call(_with_row), [before, place, self._block.value(column)], [after]))
        self.unpacking += [Node(Call(take_row, (row,)), [after], [value]) for row, value in enumerate(rows)]
        return Activation(empty, before, after, after, rows)


def _with_row(rows: jax.Array, place: Any, row: jax.Array) -> jax.Array:
    """`rows` with `row` at `place`, or as they were if that is -1."""
    is_here = lax.broadcasted_iota(jnp.int32, rows.shape, 0) == place
    return lax.select(is_here, jnp.broadcast_to(row, rows.shape), rows)


@dataclasses.dataclass(frozen=True)
class Cut:
    """A loss in three lists of operations. All may use the loss's arguments, but a block has no batch.

    Attributes:
        index, weights: What a block is given besides the activations: its layer's number, and its weights.
        differentiated: The values of the trace through which the loss has a gradient.
        is_first_choice: False if the likeliest layers have proved to be unlike.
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
    is_first_choice: bool = True


def find_cut(trace: FlatTrace) -> Cut:
    """The cut at the likeliest layers that prove to be alike. If none do, the error is that of the likeliest."""
    errors: list[NoCutError] = []
    for layers, with_other_towers in proposals(trace):
        if with_other_towers:
            with contextlib.suppress(NoCutError):
                return cut_at(trace, with_other_towers)
        try:
            return dataclasses.replace(cut_at(trace, layers), is_first_choice=not errors)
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
