"""Rolls the layers into one block.

Each value in the block stands for a column: in layer `i`, it is entry `i` of that column in the original trace. There
are five ways to get one, and each keeps that true by construction. A column that fits none is refused, so a mistaken
guess at the layers cannot give wrong numbers.

1. It is a weight of the layers.
2. It is the same value in all layers, and none of them affects it.
3. Its entries come from operations with the same fingerprint, whose operands are columns again.
4. It is carried: each layer hands on the entry of the next.
5. No layer affects its entries, so they are stacked, and each layer takes its own.

A layer's first operations, such as the statistics of its norm, come before its first weight, and could run at the end
of the layer before. The boundary between two layers goes where the fewest bytes cross it.
"""

import contextlib
import dataclasses
from collections.abc import Container
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._pipeline.layers.alignment import Alignment, Column, operands_of, producers_of, results_of
from jaxdist._pipeline.layers.flatten import stack, take_row
from jaxdist._pipeline.layers.graph import Call, Graph, NoCutError, Node, Value

_LONGEST_ENDING = 64  # operations in a row that the last layer may lack, such as those of an activation function


class Carries:
    """Which columns a layer gets from the one before it.

    Attributes:
        recomputed: The columns from lower levels that a layer computes itself, from what it is handed.
    """

    def __init__(self, graph: Graph, alignment: Alignment) -> None:
        self._graph, self._alignment = graph, alignment
        # Columns by all but their last entry.
        self._by_start = {column[:-1]: column for column in alignment.columns.values()}
        self.recomputed = self._narrowest_boundary()

    def is_from_earlier_layers(self, column: Column) -> bool:
        levels = list(map(self._alignment.level, column))
        return max(levels) >= 0 and all(level < layer for layer, level in enumerate(levels))

    def note(self, nodes: tuple[Node, ...]) -> None:
        """Remembers that each layer computes this, so that it can hand the results on."""
        for column in results_of(nodes):
            self._by_start.setdefault(column[:-1], column)

    def handed_on(self, column: Column) -> Column:
        """What each layer must hand on for the next to get `column`. The last may have to compute its own in vain."""
        return self._completed(column[1:], _LONGEST_ENDING)

    def chained(self, column: Column) -> Column | None:
        """The same for values that no weights affect, if each comes from the last, as in `key, _ = split(key)`."""
        nodes = producers_of(column[1:])
        if column[1:] in self._by_start or (nodes and any(x in self._by_start for x in operands_of(nodes))):
            with contextlib.suppress(NoCutError):
                return self._completed(column[1:], 1)
        return None

    def _completed(self, start: Column, reach: int) -> Column:
        """A column for all layers, from its entries for all but the last. Any last entry is right if it can be run."""
        alignment = self._alignment
        if start in self._by_start:
            return self._by_start[start]
        if start[-1] in alignment.columns and alignment.level(start[-1]) < len(start) - 1:  # It skips a layer.
            return *start, alignment.columns[start[-1]][alignment.level(start[-1]) + 1]
        nodes = producers_of(start)
        if nodes is None or reach == 0:
            raise self._unlike(start)

        def last_of(operand: Column) -> Value:
            is_outside = all(alignment.level(value) < 0 for value in operand) and operand not in self._by_start
            return operand[-1] if is_outside else self._completed(operand, reach - 1)[-1]

        operands = list(map(last_of, operands_of(nodes)))
        types = [(result.shape, result.dtype) for result in nodes[-1].results]
        node = self._graph.add(nodes[-1].operation, operands, types, nodes[-1].checkpoints)[0].node
        assert node is not None
        node.stops = nodes[-1].stops
        alignment.admit(node)
        self.note((*nodes, node))
        return self._by_start[start]

    def _unlike(self, values: Column) -> NoCutError:
        others = range(1, len(values))
        other = next((layer for layer in others if not producers_of([values[0], values[layer]])), len(values) - 1)
        first, second = (
            f"{self._alignment.names[layer]} hands on {values[layer].node or values[layer].name or 'a constant'}"
            for layer in (0, other)
        )
        return NoCutError(f"its layers are not alike: {first}, but {second}, which is not the same")

    def _narrowest_boundary(self) -> set[Column]:
        """Moves the boundary back one operation at a time, and keeps the best place."""
        alignment = self._alignment
        taken = (column for nodes in set(alignment.peers.values()) for column in operands_of(nodes))
        crossing = set(filter(self.is_from_earlier_layers, taken))
        passed: list[Column] = []

        def cost() -> int:
            return sum(column[0].nbytes for column in crossing)

        def can_pass(column: Column) -> bool:
            nodes = producers_of(column)
            return nodes is not None and not any(x in alignment.weight_names for x in nodes[-1].operands)

        def position(column: Column) -> list[tuple[int, int]]:
            """No two columns have the same, so all processes come to the same program."""
            return [(x.node.position, x.node.results.index(x)) for x in reversed(column) if x.node]

        least, best = cost(), 0
        while passable := list(filter(can_pass, crossing)):
            column = max(passable, key=position)
            passed.append(column)
            crossing.remove(column)
            crossing.update(filter(self.is_from_earlier_layers, operands_of(producers_of(column) or ())))
            if cost() <= least:
                least, best = cost(), len(passed)
        return set(passed[:best])


class Carry(NamedTuple):
    taken: Column
    handed_on: Column


class Block:
    """One layer that can stand for each. It grows by what is asked of it.

    Attributes:
        index: The number of the layer that it is to be.
        carried: What a layer takes from the one before, and hands on in turn.
        shared: The values of the original trace that it uses as they are.
    """

    def __init__(self, graph: Graph, alignment: Alignment, differentiated: Container[Value]) -> None:
        self._graph, self._alignment, self._carries = graph, alignment, Carries(graph, alignment)
        self._differentiated = differentiated
        self.index = Value((), np.dtype(np.int32))
        self._values: dict[Column, Value] = {column: column[0].like() for column in alignment.weights}
        self.carried: list[Carry] = []
        self.shared: list[Value] = []
        self._lookups: list[Node] = []
        self._gradient_stops: list[Node] = []
        self._operations: dict[tuple[Node, ...], Node] = {}
        self._without_operands: list[tuple[Node, ...]] = []
        self._to_hand_on: list[Column] = []

    @property
    def nodes(self) -> list[Node]:
        # The sort is stable, so a stop comes just before the operation whose position it shares.
        return self._lookups + sorted(
            [*self._gradient_stops, *self._operations.values()], key=lambda node: node.position
        )

    def include(self, nodes: tuple[Node, ...]) -> None:
        """Adds an operation that all layers have, and all that it needs."""
        self._operation(nodes)
        # Queues take the place of recursion, since a layer may have thousands of operations in a row.
        while self._without_operands or self._to_hand_on:
            if self._without_operands:
                peers = self._without_operands.pop()
                self._operations[peers].operands = self._operands(peers)
            else:
                self.value(self._to_hand_on.pop())

    def computes(self, nodes: tuple[Node, ...]) -> bool:
        return nodes in self._operations

    def by_layer(self, table: np.ndarray) -> Value:
        """The entry of `table` for the layer at hand."""
        return self._row(self._graph.constant(table), self.index)

    def value(self, column: Column) -> Value:
        """The block's value for a column. From outside, ask only for what `include` has brought in."""
        if column not in self._values:
            self._values[column] = self._new_value(column)
        return self._values[column]

    def _operands(self, peers: tuple[Node, ...]) -> list[Value]:
        """The operands of an operation. They get no gradient from it in the layers where the loss takes none.

        The last layer may run an ending that only the others have. Its cotangent is then zero, but zero times an
        infinite derivative would be NaN.
        """
        operands = list(map(self.value, operands_of(peers)))
        has_gradient = np.array([any(x in self._differentiated for x in node.results) for node in peers])
        is_trained = np.array([any("params" in x.fields for x in node.operands) for node in peers])
        is_idle, own = is_trained & ~has_gradient & has_gradient.any(), self._operations[peers]

        def stopped(position: int, x: Value) -> Value:
            is_stopped = is_idle | [position in node.stops for node in peers]
            if (
                position in own.stops
                or not is_stopped.any()
                or x.constant is not None
                or not jnp.issubdtype(x.dtype, jnp.inexact)
            ):
                return x
            flag = self.by_layer(is_stopped)
            stop = Node(Call(_stop_gradient_if), [flag, x], [x.like()], own.position, checkpoints=own.checkpoints)
            self._gradient_stops.append(stop)
            return stop.results[0]

        return [stopped(*pair) for pair in enumerate(operands)]

    def _new_value(self, column: Column) -> Value:
        levels, nodes = list(map(self._alignment.level, column)), producers_of(column)
        if max(levels) < 0:
            if len(set(column)) == 1:
                self.shared.append(column[0])
                return column[0]
            if handed_on := self._carries.chained(column):
                return self._carry(column, handed_on)
            return self._computed(column, nodes) if nodes else self._stacked(column)
        if self._carries.is_from_earlier_layers(column) and column not in self._carries.recomputed:
            return self._carry(column, self._carries.handed_on(column))
        is_in_time = all(level <= layer for layer, level in enumerate(levels))
        has_weights = any(value in self._alignment.weight_names for value in column)
        if nodes and is_in_time and not has_weights:
            return self._computed(column, nodes)
        raise self._unlike(column)

    def _computed(self, column: Column, nodes: tuple[Node, ...]) -> Value:
        return self._operation(nodes).results[results_of(nodes).index(column)]

    def _operation(self, nodes: tuple[Node, ...]) -> Node:
        if nodes not in self._operations:
            results = [result.like() for result in nodes[0].results]
            self._operations[nodes] = dataclasses.replace(
                nodes[0], operands=(), results=results, stops=frozenset.intersection(*(node.stops for node in nodes))
            )
            self._carries.note(nodes)
            self._without_operands.append(nodes)
        return self._operations[nodes]

    def _carry(self, column: Column, handed_on: Column) -> Value:
        self.carried.append(Carry(column, handed_on))
        self._to_hand_on.append(handed_on)
        return column[0].like()

    def _stacked(self, column: Column) -> Value:
        if all(value.constant is not None and not isinstance(value.constant, jax.Array) for value in column):
            return self.by_layer(np.stack([np.asarray(value.constant, value.dtype) for value in column]))
        # Often a few values take turns, such as a local mask and a global one.
        distinct = list(dict.fromkeys(column))
        (stacked,) = self._graph.add(Call(stack), distinct, [((len(distinct), *column[0].shape), column[0].dtype)])
        self.shared.append(stacked)
        return self._row(stacked, self.by_layer(np.array(list(map(distinct.index, column)), np.int32)))

    def _row(self, table: Value, index: Value) -> Value:
        row = Value(table.shape[1:], table.dtype)
        self._lookups.append(Node(Call(take_row), [table, index], [row]))
        return row

    def _unlike(self, column: Column) -> NoCutError:
        alignment = self._alignment

        def origin(layer: int) -> str:
            value = column[layer]
            what = alignment.weight_names.get(value) or value.node or value.name or "a constant"
            level = alignment.level(value)
            return f"{what}" + f" from {alignment.names[level]}" * (level not in (-1, layer))

        def look(layer: int) -> tuple[int, bool]:
            return alignment.level(column[layer]) - layer, producers_of([column[0], column[layer]]) is None

        other = next((layer for layer in range(len(column)) if look(layer) != look(0)), len(column) - 1)
        return NoCutError(
            f"its layers are not alike: where {alignment.names[0]} takes {origin(0)}, "
            f"{alignment.names[other]} takes {origin(other)}"
        )


def _stop_gradient_if(flag: jax.Array, x: jax.Array) -> jax.Array:
    return lax.select(flag, lax.stop_gradient(x), x)
