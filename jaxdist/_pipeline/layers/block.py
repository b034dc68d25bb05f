"""Rolls the layers into one block: a program that can run as any one of them, like the body of a scan.

A *column* is a tuple of values of the original trace, one for each layer. Each value in the block stands for a column:
when the block runs as layer `i`, the value equals entry `i`. There are five ways to get such a value, and each keeps
that true by construction. A column that fits none is refused, so a mistaken guess at the layers cannot give wrong
numbers.

1. It is a weight of the layers.
2. It is the same value in all layers, and none of them affects it.
3. Its entries come from equations that compute the same function, and whose operands are columns again.
4. It is carried: each layer passes on the entry of the next.
5. No layer affects its entries, so they are stacked, and each layer takes its own.

A layer's first equations, such as the statistics of its norm, come before its first weight, and could run at the end
of the layer before. The boundary between two layers goes where the fewest bytes cross it.

The *level* of a value is the index of the latest layer whose weights it depends on, or -1 if there is none.
"""

import collections
import contextlib
from collections.abc import Container
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._common.trees import nbytes
from jaxdist._passes.rewrite import copy_of
from jaxdist._pipeline.layers.alignment import Alignment, Column, operand_columns, producers_of, result_columns
from jaxdist._pipeline.layers.graph import Eqn, Graph, NoPartitionError, Value, new_like, stack, take_row

# The last layer may lack this many equations in a row that the others end with, such as an activation function.
_MOST_MISSING_EQUATIONS = 64


class Carries:
    """Which columns a layer gets from the one before it.

    Attributes:
        recomputed: The columns from lower levels that a layer computes itself, from what it receives.
    """

    def __init__(self, graph: Graph, alignment: Alignment) -> None:
        self._graph, self._alignment = graph, alignment
        # Each known column, keyed by its entries for all but the last layer.
        self._by_start = {column[:-1]: column for column in alignment.columns.values()}
        self.recomputed = self._narrowest_boundary()

    def is_from_earlier_layers(self, column: Column) -> bool:
        levels = list(map(self._alignment.level, column))
        return max(levels) >= 0 and all(level < layer for layer, level in enumerate(levels))

    def note(self, eqns: tuple[Eqn, ...]) -> None:
        """Records that each layer computes these equations, so that their results can be passed on."""
        for column in result_columns(eqns):
            self._by_start.setdefault(column[:-1], column)

    def passed_on(self, column: Column) -> Column:
        """The column that the layers must pass on so that the next ones receive `column`.

        The last layer may have to compute an entry that nothing uses.
        """
        return self._completed(column[1:], _MOST_MISSING_EQUATIONS)

    def chained(self, column: Column) -> Column | None:
        """As `passed_on`, for values that no weight affects but that follow from each other, as split keys do."""
        eqns = producers_of(self._graph, column[1:])
        operands = operand_columns(self._graph, eqns) if eqns else []
        if column[1:] in self._by_start or any(operand in self._by_start for operand in operands):
            with contextlib.suppress(NoPartitionError):
                return self._completed(column[1:], 1)
        return None

    def _completed(self, start: Column, reach: int) -> Column:
        """Completes a column from its entries for all but the last layer, adding at most `reach` equations in a row.

        No layer receives the last entry, so any value that the last layer can compute will do.
        """
        alignment = self._alignment
        if start in self._by_start:
            return self._by_start[start]
        if start[-1] in alignment.columns and alignment.level(start[-1]) < len(start) - 1:  # It skips a layer.
            return *start, alignment.columns[start[-1]][alignment.level(start[-1]) + 1]
        eqns = producers_of(self._graph, start)
        if eqns is None or reach == 0:
            raise self._unlike(start)

        def last_of(operand: Column) -> Value:
            is_outside = all(alignment.level(value) < 0 for value in operand) and operand not in self._by_start
            return operand[-1] if is_outside else self._completed(operand, reach - 1)[-1]

        operands = list(map(last_of, operand_columns(self._graph, eqns)))
        # `Graph.operands` looks through `stop_gradient`, so put back any that was there.
        for position, (given, source) in enumerate(zip(eqns[-1].invars, self._graph.operands(eqns[-1]), strict=True)):
            if given is not source:
                stop = self._graph.maker(given)
                (operands[position],) = self._graph.add(copy_of(stop, [operands[position]], stop))
        eqn = _copy(self._graph, eqns[-1], operands)
        self._graph.add(eqn)
        alignment.assign_level(eqn)
        self.note((*eqns, eqn))
        return self._by_start[start]

    def _unlike(self, values: Column) -> NoPartitionError:
        others = range(1, len(values))
        other = next(
            (layer for layer in others if not producers_of(self._graph, [values[0], values[layer]])), len(values) - 1
        )
        first, second = (
            f"{self._alignment.names[layer]} hands on {self._graph.origin(values[layer])}" for layer in (0, other)
        )
        return NoPartitionError(f"its layers are not alike: {first}, but {second}, which is not the same")

    def _narrowest_boundary(self) -> set[Column]:
        """Moves the boundary back one equation at a time, and returns the columns moved at its narrowest place."""
        alignment = self._alignment
        taken = (column for eqns in set(alignment.peers.values()) for column in operand_columns(self._graph, eqns))
        crossing = set(filter(self.is_from_earlier_layers, taken))
        moved: list[Column] = []

        def cost() -> int:
            return sum(nbytes(column[0].aval) for column in crossing)

        def can_move(column: Column) -> bool:
            eqns = producers_of(self._graph, column)
            return eqns is not None and not any(x in alignment.weight_names for x in self._graph.operands(eqns[-1]))

        def position(column: Column) -> list[tuple[tuple[int, ...], int]]:
            """A sort key that differs for all columns, so that all processes come to the same program."""
            makers = ((self._graph.maker(x), x) for x in reversed(column))
            return [(self._graph.position(maker), maker.outvars.index(x)) for maker, x in makers if maker]

        least_cost, best_count = cost(), 0
        while movable := list(filter(can_move, crossing)):
            column = max(movable, key=position)
            moved.append(column)
            crossing.remove(column)
            operands = operand_columns(self._graph, producers_of(self._graph, column) or ())
            crossing.update(filter(self.is_from_earlier_layers, operands))
            if cost() <= least_cost:
                least_cost, best_count = cost(), len(moved)
        return set(moved[:best_count])


class Carry(NamedTuple):
    """What each layer takes from the one before it, and what it passes on in its place."""

    taken: Column
    passed_on: Column


class Block:
    """A program that can run as any of the layers. It grows as equations are included.

    Attributes:
        index: The variable that holds the index of the layer to run.
        carried: What a layer takes from the one before, and passes on in turn.
        shared: The values of the original trace that it uses as they are.
    """

    def __init__(self, graph: Graph, alignment: Alignment, differentiated: Container[Value]) -> None:
        self._graph, self._alignment, self._carries = graph, alignment, Carries(graph, alignment)
        self._differentiated = differentiated
        self.index = core.Var(jax.core.ShapedArray((), np.int32))
        self._values: dict[Column, Value] = {column: new_like(column[0]) for column in alignment.weights}
        self.carried: list[Carry] = []
        self.shared: list[Value] = []
        self._lookups: list[Eqn] = []
        self._gradient_stops: dict[tuple[Eqn, ...], list[Eqn]] = collections.defaultdict(list)
        self._operations: dict[tuple[Eqn, ...], Eqn] = {}
        self._without_operands: list[tuple[Eqn, ...]] = []
        self._to_pass_on: list[Column] = []

    @property
    def eqns(self) -> list[Eqn]:
        """The block's equations, in the order in which the first layer has them."""
        in_order = sorted(self._operations, key=lambda peers: self._graph.position(peers[0]))
        return self._lookups + [
            x for peers in in_order for x in (*self._gradient_stops[peers], self._operations[peers])
        ]

    def include(self, eqns: tuple[Eqn, ...]) -> None:
        """Adds an equation that all layers have, given as its match in each, and all that it needs."""
        self._operation(eqns)
        # Queues take the place of recursion, since a layer may have thousands of equations in a row.
        while self._without_operands or self._to_pass_on:
            if self._without_operands:
                peers = self._without_operands.pop()
                self._operations[peers] = self._operations[peers].replace(invars=self._operands(peers))
            else:
                self.value(self._to_pass_on.pop())

    def computes(self, eqns: tuple[Eqn, ...]) -> bool:
        return eqns in self._operations

    def by_layer(self, table: np.ndarray) -> Value:
        """A value that holds the running layer's entry of `table`."""
        return self._row(self._graph.value_of(table), self.index)

    def value(self, column: Column) -> Value:
        """The block's value for a column. From outside, ask only for what `include` has brought in."""
        if column not in self._values:
            self._values[column] = self._new_value(column)
        return self._values[column]

    def _operands(self, peers: tuple[Eqn, ...]) -> list[Value]:
        """The operands of an equation, with their gradient stopped in the layers where the loss takes none.

        The last layer may run final equations that only the others need. Their cotangent is then zero, but zero times
        an infinite derivative would be NaN.
        """
        graph, columns = self._graph, operand_columns(self._graph, peers)
        has_gradient = np.array([any(x in self._differentiated for x in eqn.outvars) for eqn in peers])
        is_trained = np.array([any("params" in graph.fields[x] for x in eqn.invars) for eqn in peers])
        is_idle = is_trained & ~has_gradient & has_gradient.any()

        def operand(position: int, column: Column) -> Value:
            x = self.value(column)
            is_stopped = is_idle | [eqn.invars[position] is not own for eqn, own in zip(peers, column, strict=True)]
            if not is_stopped.any() or x in graph.constants or not jnp.issubdtype(x.aval.dtype, jnp.inexact):
                return x
            if is_stopped.all():
                stop = graph.call(lax.stop_gradient, [x])
            else:
                stop = graph.call(_stop_gradient_if, [self.by_layer(is_stopped), x])
            graph.remats[stop.outvars[0]] = graph.remats_around(peers[0])
            self._gradient_stops[peers].append(stop)
            return stop.outvars[0]

        return [operand(*pair) for pair in enumerate(columns)]

    def _new_value(self, column: Column) -> Value:
        """Makes the value for a column that is not a weight, in one of the ways that the file's opening lists."""
        levels, eqns = list(map(self._alignment.level, column)), producers_of(self._graph, column)
        if max(levels) < 0:
            if len(set(column)) == 1:
                self.shared.append(column[0])
                return column[0]
            if passed_on := self._carries.chained(column):
                return self._carry(column, passed_on)
            return self._computed(column, eqns) if eqns else self._stacked(column)
        if self._carries.is_from_earlier_layers(column) and column not in self._carries.recomputed:
            return self._carry(column, self._carries.passed_on(column))
        needs_no_later_layer = all(level <= layer for layer, level in enumerate(levels))
        has_weights = any(value in self._alignment.weight_names for value in column)
        if eqns and needs_no_later_layer and not has_weights:
            return self._computed(column, eqns)
        raise self._unlike(column)

    def _computed(self, column: Column, eqns: tuple[Eqn, ...]) -> Value:
        return self._operation(eqns).outvars[result_columns(eqns).index(column)]

    def _operation(self, eqns: tuple[Eqn, ...]) -> Eqn:
        if eqns not in self._operations:
            self._operations[eqns] = _copy(self._graph, eqns[0], operands=[])
            self._carries.note(eqns)
            self._without_operands.append(eqns)
        return self._operations[eqns]

    def _carry(self, column: Column, passed_on: Column) -> Value:
        self.carried.append(Carry(column, passed_on))
        self._to_pass_on.append(passed_on)
        return new_like(column[0])

    def _stacked(self, column: Column) -> Value:
        if all(map(self._graph.is_on_host, column)):
            return self.by_layer(np.stack([np.asarray(self._graph.constants[x], x.aval.dtype) for x in column]))
        # Often a few values take turns, such as a local mask and a global one.
        distinct = list(dict.fromkeys(column))
        stacked = self._graph.add_call(stack, distinct)
        self.shared.append(stacked)
        return self._row(stacked, self.by_layer(np.array(list(map(distinct.index, column)), np.int32)))

    def _row(self, table: Value, index: Value) -> Value:
        self._lookups.append(self._graph.call(take_row, [table, index]))
        return self._lookups[-1].outvars[0]

    def _unlike(self, column: Column) -> NoPartitionError:
        alignment = self._alignment

        def origin(layer: int) -> str:
            value = column[layer]
            what = alignment.weight_names.get(value) or self._graph.origin(value)
            level = alignment.level(value)
            return what if level in (-1, layer) else f"{what} from {alignment.names[level]}"

        def signature(layer: int) -> tuple[int, bool]:
            return alignment.level(column[layer]) - layer, producers_of(self._graph, [column[0], column[layer]]) is None

        other = next((layer for layer in range(len(column)) if signature(layer) != signature(0)), len(column) - 1)
        return NoPartitionError(
            f"its layers are not alike: where {alignment.names[0]} takes {origin(0)}, "
            f"{alignment.names[other]} takes {origin(other)}"
        )


def _copy(graph: Graph, eqn: Eqn, operands: list[Value]) -> Eqn:
    """The same equation on other operands, under the same calls of `jax.checkpoint`."""
    new = copy_of(eqn, operands, eqn)
    graph.remats |= dict.fromkeys(new.outvars, graph.remats_around(eqn))
    return new


def _stop_gradient_if(flag: jax.Array, x: jax.Array) -> jax.Array:
    return lax.select(flag, lax.stop_gradient(x), x)
