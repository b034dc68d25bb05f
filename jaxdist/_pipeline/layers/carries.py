"""Decides where one layer ends and the next begins, and so what is carried between them.

A layer's first operations, such as the statistics of its norm, come before its first weight. They are thus at the level
of the layer before, and could run at the end of that one. The boundary goes where the fewest bytes cross it.
"""

import contextlib

from jaxdist._pipeline.layers.align import Alignment, Column, operands_of, producers_of, results_of
from jaxdist._pipeline.layers.graph import Graph, NoCutError, Node, Value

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
