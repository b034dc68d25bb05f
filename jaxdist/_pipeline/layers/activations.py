"""The activations that the layers write: what each hands to the next, and what they collect for the last part."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._pipeline.layers.align import Alignment, Column
from jaxdist._pipeline.layers.block import Block, Carry
from jaxdist._pipeline.layers.graph import Call, Graph, NoCutError, Node, Value
from jaxdist._pipeline.layers.rows import is_of_weights, take_row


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
