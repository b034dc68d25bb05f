"""Checks a proposal of layers by matching their operations with one another.

An operation is at the level of the latest layer whose weights it depends on, or at -1 if there is none. Two operations
match if they do the same to matching operands of their own levels, whatever they take from lower ones.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from jaxdist._pipeline.layers.flatten import FlatTrace
from jaxdist._pipeline.layers.graph import Eqn, Graph, NoPartitionError, Value, described
from jaxdist._pipeline.layers.weights import Layers, layer_names, name_of

Column: TypeAlias = tuple[Value, ...]  # the values that play the same part in each layer


class Alignment:
    """The layers side by side.

    Attributes:
        names: What to call each layer.
        weights: The columns of the layers' weights.
        peers: For each operation that all layers have, its match in each.
        columns: For each of their results and each weight, its column.
    """

    def __init__(self, trace: FlatTrace, layers: Layers) -> None:
        self.depth, self.names = len(layers), layer_names(trace, layers)
        self.weights = [tuple(trace.weights[weight] for weight in same) for same in zip(*layers, strict=True)]
        self.weight_names = {trace.weights[weight]: name_of(trace, weight) for layer in layers for weight in layer}
        self._levels = {value: level for column in self.weights for level, value in enumerate(column)}
        self.graph, self._nodes = trace.graph, trace.graph.eqns
        self._matches = self._match(self._nodes)

        complete = (tuple(found.values()) for found in self._matches.values() if len(found) == self.depth)
        in_order = (tuple(sorted(nodes, key=self.level_of)) for nodes in complete)
        self.peers = {node: nodes for nodes in in_order for node in nodes}
        results = [column for node, nodes in self.peers.items() if node is nodes[0] for column in result_columns(nodes)]
        self.columns = {value: column for column in self.weights + results for value in column}

    def level(self, value: Value) -> int:
        return self._levels.get(value, -1)

    def level_of(self, node: Eqn) -> int:
        return max(map(self.level, self.graph.operands(node)), default=-1)

    def admit(self, node: Eqn) -> None:
        """Gives the results of an operation their level."""
        self._levels.update(dict.fromkeys(node.outvars, self.level_of(node)))

    def misuse(self, weight: Value, user: Eqn | None) -> NoPartitionError:
        """The error for a weight that is needed by an operation which no layer can run."""
        for node in self._nodes:
            for operand in self.graph.operands(node):
                if operand in self.weight_names and self.level(operand) < self.level_of(node):
                    return NoPartitionError(
                        f"{self.weight_names[operand]} is used again after its layer, by {described(node)}"
                    )
        return self._unmatched(user) if user else NoPartitionError(f"it returns {self.weight_names[weight]} itself")

    def _unmatched(self, node: Eqn) -> NoPartitionError:
        """Names the first of the steps that lead up to `node` which some layer lacks."""
        level = self.level_of(node)
        while earlier := [x for x in self.graph.operands(node) if self.level(x) == level and x not in self.columns]:
            node = self.graph.maker(earlier[0])
        found = next((found for found in self._matches.values() if found.get(level) is node), {})
        lacking = next((other for other in range(self.depth) if other not in found and other != level), level)
        return NoPartitionError(
            f"its layers are not alike: {self.names[level]} computes {described(node)}, "
            f"but {self.names[lacking]} does not, or not in the same way"
        )

    def _match(self, nodes: Sequence[Eqn]) -> dict[Hashable, dict[int, Eqn]]:
        """For each part that an operation can play, the operation that plays it at each level."""
        parts: dict[Value, Hashable] = {value: index for index, column in enumerate(self.weights) for value in column}
        numbers: dict[Hashable, int] = {}
        repeats: collections.Counter[Hashable] = collections.Counter()
        matches: dict[Hashable, dict[int, Eqn]] = collections.defaultdict(dict)
        for node in nodes:
            if (level := self.level_of(node)) < 0:
                continue
            self.admit(node)
            looks = (
                self.graph.fingerprint(node),
                *(parts[x] if self.level(x) == level else None for x in self.graph.operands(node)),
            )
            # Operations that look the same within a layer are told apart by their order.
            repeats[looks, level] += 1
            part = numbers.setdefault((looks, repeats[looks, level]), len(numbers))
            parts.update({result: (part, index) for index, result in enumerate(node.outvars)})
            matches[part][level] = node
        return matches


def operand_columns(graph: Graph, nodes: Sequence[Eqn]) -> list[Column]:
    return list(zip(*map(graph.operands, nodes), strict=True))


def result_columns(nodes: Sequence[Eqn]) -> list[Column]:
    return list(zip(*(node.outvars for node in nodes), strict=True))


def producers_of(graph: Graph, values: Sequence[Value]) -> tuple[Eqn, ...] | None:
    """The equations that make `values`, if each is the same result of the same function."""
    nodes = tuple(map(graph.maker, values))
    if None in nodes:
        return None
    looks = {(graph.fingerprint(node), node.outvars.index(value)) for node, value in zip(nodes, values, strict=True)}
    return nodes if len(looks) == 1 else None
