"""Builds the three programs of a partition, and finds the arrays that must travel between them.

The *first part* is what the loss computes before its layers, the *block* runs as any one layer, and the *last part* is
the rest. A *column* holds the corresponding value of each layer. The *level* of a value is the index of the latest
layer whose weights it depends on, or -1.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._analysis.derivatives import variables_with_gradient
from jaxdist._analysis.flat import Piece
from jaxdist._analysis.jaxprs import has_effects, operands_of, with_inner
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import nbytes
from jaxdist._pipeline.layers.alignment import Alignment, Column
from jaxdist._pipeline.layers.block import Block, Carry
from jaxdist._pipeline.layers.flatten import FlatTrace
from jaxdist._pipeline.layers.graph import Eqn, Graph, NoPartitionError, Value, described, new_like, take_row, type_of
from jaxdist._pipeline.layers.weights import Layers, proposals


def _may_repeat(eqn: Eqn) -> bool:
    """Whether an equation may as well be run again wherever its results are needed."""
    return not has_effects(eqn) and not any(describe(inner).is_costly for inner in with_inner(eqn))


def _what_must_travel(graph: Graph, shared: Sequence[Value]) -> list[Value]:
    """The values to send through the stages, so that each layer can compute `shared` with few bytes and little work.

    For a mask of all pairs of tokens, those are the segment ids that it is made from. Every stage already has the key,
    the context and the frozen weights. Trained weights must travel like the batch, so that their gradients find the way
    back.
    """
    sources: dict[Value, list[Value]] = {}

    def sources_of(values: Sequence[Value]) -> list[Value]:
        arguments = {x: [] if graph.fields[x].isdisjoint(["batch", "params"]) else [x] for x in values}
        return list(dict.fromkeys(source for x in values for source in sources.get(x, arguments[x])))

    for eqn in graph.equations_for(shared):
        further_back = sources_of(eqn.invars)
        for result in eqn.outvars:
            is_no_larger = sum(nbytes(source.aval) for source in further_back) <= nbytes(result.aval)
            sources[result] = further_back if is_no_larger and _may_repeat(eqn) else [result]
    return sources_of(shared)


def _too_costly_to_repeat(
    graph: Graph, first: Sequence[Eqn], wanted: Sequence[Value], available: set[Value]
) -> list[Value]:
    """The values of the first part to send to the last, such as an encoder's output. It recomputes the cheap ones."""
    costly: set[Value] = set()
    for eqn in first:
        if not _may_repeat(eqn) or not costly.isdisjoint(eqn.invars):
            costly.update(eqn.outvars)
    used = [*wanted, *operands_of(graph.equations_for(wanted, available | costly))]
    return [value for value in dict.fromkeys(used) if value in costly and value not in available]


def _differentiated(graph: Graph, loss: Value) -> set[Value]:
    """The values that may lie on a path of gradients from `loss` to the parameters.

    A pipeline gives every float that travels a cotangent. For a metric it would be zero, and zero times an infinite
    derivative is NaN, where the unpartitioned loss takes no derivative at all.
    """
    trained = variables_with_gradient(graph.closed(), ["params" in graph.fields[x] for x in graph.arguments])
    return graph.needed_for([loss], given=graph.fields.keys() - trained) & trained


class Activation(NamedTuple):
    """An array that travels through the stages, with its variable in each of the three programs."""

    from_first: Value
    into_block: Value
    from_block: Value
    into_last: Value
    stands_for: Sequence[Value]  # the values of the original trace that it holds on its way
    is_carried: bool = False  # whether each layer computes it from the previous layer's


class _LayerOutputs:
    """Makes the activations that carry the values in `taken` from the layers to the last part.

    Usually that is just what the last layer passes on. What is needed of several layers, such as an auxiliary loss of
    each, travels in an array with a row for each of them.

    Attributes:
        packing: The equations that end the block, and fill the activations.
        unpacking: The equations that start the last part, and read the values out again.
    """

    def __init__(self, graph: Graph, alignment: Alignment, block: Block, taken: Sequence[Value]) -> None:
        self._graph, self._alignment, self._block = graph, alignment, block
        self.packing: list[Eqn] = []
        self.unpacking: list[Eqn] = []

        passed_to_last = {carry.passed_on[-1] for carry in block.carried}
        self._unplaced: dict[Column, list[Value]] = {}
        for value in taken:
            if value not in passed_to_last:
                self._unplaced.setdefault(alignment.columns[value], []).append(value)
        self.activations = [self._carried(carry, is_taken=carry.passed_on[-1] in taken) for carry in block.carried]
        self.activations += [self._collected(column, rows) for column, rows in self._unplaced.items()]

    def _carried(self, carry: Carry, is_taken: bool) -> Activation:
        block, depth = self._block, self._alignment.depth
        result, final = block.value(carry.passed_on), carry.passed_on[-1]

        def fits(column: Column) -> bool:
            is_only_the_last = self._unplaced[column] == [column[-1]] and not self._graph.is_of_weights(column[-1])
            return is_only_the_last and type_of(column[-1]) == type_of(final)

        # If the last layer ends differently from the rest, nothing needs its carry, so its result travels there.
        if not is_taken and (ending := next(filter(fits, self._unplaced), None)):
            operands = [block.by_layer(np.arange(depth) == depth - 1), block.value(ending), result]
            self.packing.append(self._graph.call(lax.select, operands))
            (result,), (final,) = self.packing[-1].outvars, self._unplaced.pop(ending)
        start = carry.taken[0]
        return Activation(start, block.value(carry.taken), result, final, (*carry.taken, final), is_carried=True)

    def _collected(self, column: Column, rows: list[Value]) -> Activation:
        """An activation with a row for each of `rows`, which the layer that computes it fills in."""
        graph, (shape, dtype) = self._graph, type_of(rows[0])
        if graph.is_of_weights(rows[0]) and math.prod(shape) > 1:
            raise NoPartitionError(
                f"the weights of {self._alignment.names[column.index(rows[0])]} are also used outside it"
            )
        empty = graph.add_call(jnp.zeros, [], (len(rows), *shape), dtype)
        before = new_like(empty)
        place = self._block.by_layer(np.array([rows.index(x) if x in rows else -1 for x in column], np.int32))
        self.packing.append(graph.call(_with_row, [before, place, self._block.value(column)]))
        (after,) = self.packing[-1].outvars
        self.unpacking += [graph.call(take_row, [after], row).replace(outvars=[x]) for row, x in enumerate(rows)]
        return Activation(empty, before, after, after, rows)


def _with_row(rows: jax.Array, place: Any, row: jax.Array) -> jax.Array:
    """`rows` with `row` at `place`, or as they were if that is -1."""
    is_here = lax.broadcasted_iota(jnp.int32, rows.shape, 0) == place
    return lax.select(is_here, jnp.broadcast_to(row, rows.shape), rows)


@dataclasses.dataclass(frozen=True)
class Partition:
    """A loss as three programs. All may read the loss's arguments, except that the block cannot read the batch.

    Attributes:
        index, weights: What a block is given besides the activations: its layer's number, and its weights.
        differentiated: The values of the trace through which the loss has a gradient.
        is_first_choice: False if the likeliest layers have proved to be unlike.
    """

    trace: FlatTrace
    layers: Layers
    layer_names: list[str]
    first: Piece
    block: Piece
    last: Piece
    activations: list[Activation]
    index: Value
    weights: list[Value]
    differentiated: set[Value]
    is_first_choice: bool = True


def find_partition(trace: FlatTrace, loss: Value) -> Partition:
    """The partition at the likeliest layers that prove to be alike. If none do, raises the error of the likeliest."""
    errors: list[NoPartitionError] = []
    for layers, with_other_towers in proposals(trace):
        if with_other_towers:
            with contextlib.suppress(NoPartitionError):
                return partition_at(trace, with_other_towers, loss)
        try:
            return dataclasses.replace(partition_at(trace, layers, loss), is_first_choice=not errors)
        except NoPartitionError as error:
            errors.append(error)
    raise errors[0]


def partition_at(trace: FlatTrace, layers: Layers, loss: Value) -> Partition:
    """The partition whose layers have these weights. `loss` is the result that is differentiated."""
    graph, alignment = trace.graph, Alignment(trace, layers)
    with_gradient = _differentiated(graph, loss)
    block = Block(graph, alignment, with_gradient)
    # A print in every layer belongs to the block, and any other to the last part.
    effects = list(filter(has_effects, graph.eqns))
    for eqn in effects:
        if eqn in alignment.peers:
            block.include(alignment.peers[eqn])
    effects = [eqn for eqn in effects if eqn not in alignment.peers]
    wanted = [*graph.results, *(operand for eqn in effects for operand in graph.operands(eqn))]

    # The first search makes the block compute whatever it must. The second then stops at the latest values that the
    # block computes.
    _taken_from_layers(wanted, alignment, block)
    taken = _taken_from_layers(wanted, alignment, block)
    if not any(alignment.level(carry.taken[-1]) >= 0 for carry in block.carried):
        raise NoPartitionError(f"{alignment.names[1]} does not build on {alignment.names[0]}, as a layer would")

    outputs = _LayerOutputs(graph, alignment, block, taken)
    travelling = _what_must_travel(graph, block.shared)
    in_first = graph.equations_for([*(activation.from_first for activation in outputs.activations), *travelling])
    travelling += _too_costly_to_repeat(graph, in_first, wanted, {*taken, *travelling})
    activations = outputs.activations + [Activation(value, value, value, value, [value]) for value in travelling]

    from_first, from_block = [x.from_first for x in activations], [x.from_block for x in activations]
    first = graph.equations_for(from_first)
    late_effects = set(effects).difference(first)
    last = graph.equations_for([*wanted, *operands_of(late_effects)], {*taken, *travelling})
    programs = (
        graph.program(first, from_first),
        graph.program(graph.equations_for(block.shared, set(travelling)) + block.eqns + outputs.packing, from_block),
        graph.program(outputs.unpacking + graph.in_order({*last, *late_effects}), graph.results),
    )
    _refuse_whole_stacks(graph, layers, programs)
    weights = [block.value(column) for column in alignment.weights]
    return Partition(trace, layers, alignment.names, *programs, activations, block.index, weights, with_gradient)


def _taken_from_layers(wanted: Sequence[Value], alignment: Alignment, block: Block) -> list[Value]:
    """The values that the last part takes from the layers to compute `wanted`. They are added to the block."""
    taken, seen = [], set()
    pending: list[tuple[Value, Eqn | None]] = [(value, None) for value in wanted]
    while pending:
        value, user = pending.pop()
        if value in seen or (level := alignment.level(value)) < 0:
            continue
        seen.add(value)
        if value in alignment.weight_names:
            raise alignment.misuse(value, user)
        graph, maker = alignment.graph, alignment.graph.maker(value)
        # The head may happen to start as a layer does. Up to the first weight, that stays the head's work.
        peers, operands = alignment.peers.get(maker), graph.operands(maker)
        has_weight = any(alignment.level(x) >= 0 and graph.is_of_weights(x) for x in operands)
        if peers and (level < alignment.depth - 1 or has_weight or block.computes(peers)):
            block.include(peers)
            taken.append(value)
        else:
            pending += [(operand, maker) for operand in operands]
    return taken


def _refuse_whole_stacks(graph: Graph, layers: Layers, programs: Sequence[Piece]) -> None:
    """Raises if a program reads a whole stack of the layers' weights, since no stage has all of them."""
    in_layers = {graph.arguments[weight.argument] for layer in layers for weight in layer}
    for program in programs:
        if stack := next((value for value in program.takes if value in in_layers), None):
            user = next((described(eqn) for eqn in program.jaxpr.eqns if stack in operands_of([eqn])), "every layer")
            raise NoPartitionError(
                f"the stacked weights {graph.names[stack]} are also used outside their layers, by {user}"
            )
