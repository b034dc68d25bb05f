"""Checks a proposed set of layers by matching their jaxpr equations with one another.

The *level* of a value or an equation is the index of the latest layer whose weights it depends on, or -1 if there is
none. Two equations match if they apply the same function to matching operands of their own levels, whatever they take
from lower levels. Matching equations are *peers*. A *column* is a tuple with one value for each layer, all of which
play the same role, such as each layer's attention output.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from jaxdist._pipeline.layers.flatten import FlatTrace
from jaxdist._pipeline.layers.graph import Eqn, Graph, NoPartitionError, Value, described
from jaxdist._pipeline.layers.weights import Layers, layer_names, name_of

Column: TypeAlias = tuple[Value, ...]  # the values that play the same role in each layer


class Alignment:
    """The layers' weights, equations and values, matched across the layers.

    Attributes:
        names: What to call each layer.
        weights: The columns of the layers' weights.
        peers: For each equation that all layers have, its match in each layer.
        columns: The column of each weight, and of each result of those equations.
    """

    def __init__(self, trace: FlatTrace, layers: Layers) -> None:
        self.depth, self.names = len(layers), layer_names(trace, layers)
        self.weights = [tuple(trace.weights[weight] for weight in same) for same in zip(*layers, strict=True)]
        self.weight_names = {trace.weights[weight]: name_of(trace, weight) for layer in layers for weight in layer}
        self._levels = {value: level for column in self.weights for level, value in enumerate(column)}
        self.graph = trace.graph
        self._eqns = trace.graph.eqns  # those of the loss itself, without any that are added later
        self._matches = self._match(self._eqns)

        complete = (tuple(found.values()) for found in self._matches.values() if len(found) == self.depth)
        in_order = (tuple(sorted(eqns, key=self.level_of)) for eqns in complete)
        self.peers = {eqn: eqns for eqns in in_order for eqn in eqns}
        results = [column for eqn, eqns in self.peers.items() if eqn is eqns[0] for column in result_columns(eqns)]
        self.columns = {value: column for column in self.weights + results for value in column}

    def level(self, value: Value) -> int:
        return self._levels.get(value, -1)

    def level_of(self, eqn: Eqn) -> int:
        return max(map(self.level, self.graph.operands(eqn)), default=-1)

    def assign_level(self, eqn: Eqn) -> None:
        """Records the level of the results of `eqn`."""
        self._levels.update(dict.fromkeys(eqn.outvars, self.level_of(eqn)))

    def misuse(self, weight: Value, user: Eqn | None) -> NoPartitionError:
        """The error for a weight that is needed by an equation which no layer can run."""
        for eqn in self._eqns:
            for operand in self.graph.operands(eqn):
                if operand in self.weight_names and self.level(operand) < self.level_of(eqn):
                    return NoPartitionError(
                        f"{self.weight_names[operand]} is used again after its layer, by {described(eqn)}"
                    )
        return self._unmatched(user) if user else NoPartitionError(f"it returns {self.weight_names[weight]} itself")

    def _unmatched(self, eqn: Eqn) -> NoPartitionError:
        """The error that names the earliest equation leading up to `eqn` which some layer lacks."""
        level = self.level_of(eqn)
        while earlier := [x for x in self.graph.operands(eqn) if self.level(x) == level and x not in self.columns]:
            eqn = self.graph.maker(earlier[0])
        found = next((found for found in self._matches.values() if found.get(level) is eqn), {})
        lacking = next((other for other in range(self.depth) if other not in found and other != level), level)
        return NoPartitionError(
            f"its layers are not alike: {self.names[level]} computes {described(eqn)}, "
            f"but {self.names[lacking]} does not, or not in the same way"
        )

    def _match(self, eqns: Sequence[Eqn]) -> dict[Hashable, dict[int, Eqn]]:
        """For each role that an equation can play in a layer, the equation that plays it at each level."""
        roles: dict[Value, Hashable] = {value: index for index, column in enumerate(self.weights) for value in column}
        numbers: dict[Hashable, int] = {}
        repeats: collections.Counter[Hashable] = collections.Counter()
        matches: dict[Hashable, dict[int, Eqn]] = collections.defaultdict(dict)
        for eqn in eqns:
            if (level := self.level_of(eqn)) < 0:
                continue
            self.assign_level(eqn)
            signature = (
                self.graph.fingerprint(eqn),
                *(roles[x] if self.level(x) == level else None for x in self.graph.operands(eqn)),
            )
            # Equations with the same signature within a layer are told apart by their order.
            repeats[signature, level] += 1
            role = numbers.setdefault((signature, repeats[signature, level]), len(numbers))
            roles.update({result: (role, index) for index, result in enumerate(eqn.outvars)})
            matches[role][level] = eqn
        return matches


def operand_columns(graph: Graph, eqns: Sequence[Eqn]) -> list[Column]:
    return list(zip(*map(graph.operands, eqns), strict=True))


def result_columns(eqns: Sequence[Eqn]) -> list[Column]:
    return list(zip(*(eqn.outvars for eqn in eqns), strict=True))


def producers_of(graph: Graph, values: Sequence[Value]) -> tuple[Eqn, ...] | None:
    """The equations that make `values`, if each is the same result of the same function."""
    eqns = tuple(map(graph.maker, values))
    if None in eqns:
        return None
    signatures = {(graph.fingerprint(eqn), eqn.outvars.index(value)) for eqn, value in zip(eqns, values, strict=True)}
    return eqns if len(signatures) == 1 else None
