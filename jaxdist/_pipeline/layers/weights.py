"""Proposes which weights make up each layer, and checks that by matching the layers' operations with one another.

The weights are listed in the order in which they meet the batch. With the numbers in their paths struck out, the layers
are a stretch of that list that repeats itself.

An operation is at the level of the latest layer whose weights it depends on, or at -1 if there is none. Two operations
match if they do the same to matching operands of their own levels, whatever they take from lower ones.
"""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxdist._pipeline.layers.flatten import FlatTrace, Weight
from jaxdist._pipeline.layers.graph import NoCutError, Node, Value

Layers: TypeAlias = list[list[Weight]]  # the weights of each layer, in the same order in all

_NUMBER = re.compile(r"\d+")


class _Run(NamedTuple):
    """`period` weights, `repeats` times over, from position `start` in the list."""

    start: int
    period: int
    repeats: int

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.period * self.repeats)


def name_of(trace: FlatTrace, weight: Weight) -> str:
    index = "" if weight.row is None else f"[{':, ' * weight.dim}{weight.row}]"
    return f"{trace.arguments[weight.argument].name}{index}"


def pattern_of(trace: FlatTrace, weight: Weight) -> str:
    """What the names of the same weight in all layers have in common."""
    return _NUMBER.sub("*", name_of(trace, weight))


def layer_names(trace: FlatTrace, layers: Layers) -> list[str]:
    """Such as `params/Block_3` or `params/blocks[3]`: the path of the largest weight, as far as it tells the layer."""
    columns = list(zip(*layers, strict=True))
    largest = max(columns, key=lambda column: trace.weights[column[0]].nbytes)
    paths = [str(trace.arguments[weight.argument].name).split("/") for weight in largest]
    if largest[0].row is None:
        ending = len(_common_start([path[::-1] for path in paths]))
        return ["/".join(path[: len(path) - ending]) for path in paths]
    others = (str(trace.arguments[weight.argument].name).split("/") for weight in layers[0])
    start = _common_start([path for path in others if path[0] == paths[0][0]])
    return [f"{'/'.join(start if len(start) > 1 else paths[0])}[{weight.row}]" for weight in largest]


def _common_start(paths: Sequence[Sequence[str]]) -> list[str]:
    return [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]


def proposals(trace: FlatTrace) -> Iterator[tuple[Layers, Layers | None]]:
    """Ways to group the weights into layers, the likeliest first.

    A teacher or a second tower of the same depth may be able to go through the stages side by side with the model.
    If there is one, each way comes a second time with its weights too.
    """
    used = _in_order_of_use(trace)
    # A weight that all layers share is first used within the first of them, and would break the pattern there.
    occurrences = collections.Counter(pattern_of(trace, weight) for weight in used)
    weights = [weight for weight in used if occurrences[pattern_of(trace, weight)] > 1]
    runs = _runs(trace, weights)
    if not runs:
        raise NoCutError(_why_nothing_repeats(trace, used))
    main = runs[0]
    # Most of a ResNet's blocks would be left to the first part or the last.
    patterns = {pattern_of(trace, weights[position]) for position in main.positions}
    if sum(occurrences[pattern] for pattern in patterns) > 2 * len(main.positions):
        raise NoCutError(_why_nothing_repeats(trace, used))

    def layers(run: _Run, first: int, depth: int, size: int) -> Layers:
        starts = run.positions[first * run.period :: size * run.period][:depth]
        return [weights[start : start + size * run.period] for start in starts]

    def irregularity(grouping: tuple[int, int, int]) -> bool:
        """Whether names differ by more than the number of the layer, as if `Dense_0` and `Dense_1` were two."""
        columns = zip(*layers(main, *grouping), strict=True)
        numbers = ([_NUMBER.findall(name_of(trace, weight)) for weight in column] for column in columns)
        return any(sum(len(set(place)) > 1 for place in zip(*found, strict=True)) > 1 for found in numbers)

    for grouping in sorted(_groupings(main.repeats), key=irregularity):
        towers = [layers(run, *grouping) for run in runs if run.repeats == main.repeats]
        side_by_side = [list(itertools.chain(*parts)) for parts in zip(*towers, strict=True)]
        yield towers[0], side_by_side if len(towers) > 1 else None


def _groupings(count: int) -> list[tuple[int, int, int]]:
    """Ways to make layers of `count` repeats: the first that is used, the number of layers, and the repeats in each.

    Kinds of layers may take turns, as local and global attention do, and the outermost layers may be special.
    """
    sizes = range(1, count // 2 + 1)
    whole = [(0, count // size, size) for size in sizes if count % size == 0]
    without_ends = [(0, count - 1, 1), (1, count - 1, 1), (1, count - 2, 1)]
    nearly_whole = [(0, count // size, size) for size in sizes if 0 < count % size <= count / 8]
    # Leaving out an end must leave most of the layers.
    return whole + [grouping for grouping in without_ends if grouping[1] > 2] + nearly_whole


def _in_order_of_use(trace: FlatTrace) -> list[Weight]:
    meets: dict[Value, float] = collections.defaultdict(lambda: math.inf)
    for node in reversed(trace.graph.nodes):
        has_batch = any("batch" in operand.fields for operand in node.operands)
        position = node.position if has_batch else min((meets[result] for result in node.results), default=math.inf)
        for operand in node.operands:
            meets[operand] = min(meets[operand], position)

    def order(weight: Weight) -> tuple[float, str, list[int]]:
        numbers = list(map(int, _NUMBER.findall(name_of(trace, weight))))
        return meets[trace.weights[weight]], pattern_of(trace, weight), numbers

    used = [weight for weight, value in trace.weights.items() if meets[value] < math.inf]
    stacks = {Weight(weight.argument) for weight in used if weight.row is not None}
    return sorted((weight for weight in used if weight not in stacks), key=order)


def _look(trace: FlatTrace, weight: Weight) -> Hashable:
    return pattern_of(trace, weight), trace.weights[weight].shape, trace.weights[weight].dtype


def _runs(trace: FlatTrace, weights: Sequence[Weight]) -> list[_Run]:
    """The stretches of `weights` that repeat themselves, without overlaps, and the one with the most numbers first."""
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(_look(trace, weight), len(numbers)) for weight in weights])
    sizes = np.cumsum([0, *(math.prod(trace.weights[weight].shape) for weight in weights)])
    labels = [tuple(_NUMBER.findall(name_of(trace, weight))[:1]) for weight in weights]

    found = []
    for period in range(1, len(kinds) // 2 + 1):
        repeats = np.concatenate([[False], kinds[period:] == kinds[:-period], [False]])
        stretches = np.flatnonzero(np.diff(repeats)).reshape(-1, 2)
        for start, stop in stretches[stretches[:, 1] - stretches[:, 0] >= period].tolist():
            repeats_after_first, slack = divmod(stop - start, period)
            # With weights to spare, the layers can start at several places. The best keeps their names together.
            start = min(range(start, start + slack + 1), key=lambda start: len(set(labels[start : start + period])))
            found.append(_Run(start, period, 1 + repeats_after_first))

    runs: list[_Run] = []
    taken: set[int] = set()
    for run in sorted(found, key=lambda run: (sizes[run.start] - sizes[run.positions.stop], run.period)):
        if taken.isdisjoint(run.positions):
            runs.append(run)
            taken.update(run.positions)
    return runs


def _why_nothing_repeats(trace: FlatTrace, weights: Sequence[Weight]) -> str:
    def described(weight: Weight) -> str:
        value = trace.weights[weight]
        return f"{name_of(trace, weight)} is {value.dtype}{list(value.shape)}"

    seen: dict[str, Weight] = {}
    for weight in weights:
        earlier = seen.setdefault(pattern_of(trace, weight), weight)
        if _look(trace, earlier) != _look(trace, weight):
            return f"its layers are not alike: {described(earlier)}, but {described(weight)}"
    return (
        f"no repeated layers are seen in its use of {[name_of(trace, weight) for weight in weights[:8]]}. Layers are "
        "like weights in a list or under numbered names, or whole stacks that a scan or a for loop goes through"
    )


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
        self._nodes = trace.graph.nodes
        self._matches = self._match(self._nodes)

        complete = (tuple(found.values()) for found in self._matches.values() if len(found) == self.depth)
        in_order = (tuple(sorted(nodes, key=self.level_of)) for nodes in complete)
        self.peers = {node: nodes for nodes in in_order for node in nodes}
        results = [column for node, nodes in self.peers.items() if node is nodes[0] for column in results_of(nodes)]
        self.columns = {value: column for column in self.weights + results for value in column}

    def level(self, value: Value) -> int:
        return self._levels.get(value, -1)

    def level_of(self, node: Node) -> int:
        return max(map(self.level, node.operands), default=-1)

    def admit(self, node: Node) -> None:
        """Gives the results of an operation their level."""
        self._levels.update(dict.fromkeys(node.results, self.level_of(node)))

    def misuse(self, weight: Value, user: Node | None) -> NoCutError:
        """The error for a weight that is needed by an operation which no layer can run."""
        for node in self._nodes:
            for operand in node.operands:
                if operand in self.weight_names and self.level(operand) < self.level_of(node):
                    return NoCutError(f"{self.weight_names[operand]} is used again after its layer, by {node}")
        return self._unmatched(user) if user else NoCutError(f"it returns {self.weight_names[weight]} itself")

    def _unmatched(self, node: Node) -> NoCutError:
        """Names the first of the steps that lead up to `node` which some layer lacks."""
        level = self.level_of(node)
        while earlier := [x.node for x in node.operands if self.level(x) == level and x not in self.columns]:
            assert earlier[0] is not None
            node = earlier[0]
        found = next((found for found in self._matches.values() if found.get(level) is node), {})
        lacking = next((other for other in range(self.depth) if other not in found and other != level), level)
        return NoCutError(
            f"its layers are not alike: {self.names[level]} computes {node}, "
            f"but {self.names[lacking]} does not, or not in the same way"
        )

    def _match(self, nodes: Sequence[Node]) -> dict[Hashable, dict[int, Node]]:
        """For each part that an operation can play, the operation that plays it at each level."""
        parts: dict[Value, Hashable] = {value: index for index, column in enumerate(self.weights) for value in column}
        numbers: dict[Hashable, int] = {}
        repeats: collections.Counter[Hashable] = collections.Counter()
        matches: dict[Hashable, dict[int, Node]] = collections.defaultdict(dict)
        for node in nodes:
            if (level := self.level_of(node)) < 0:
                continue
            self.admit(node)
            looks = node.fingerprint, *(parts[x] if self.level(x) == level else None for x in node.operands)
            # Operations that look the same within a layer are told apart by their order.
            repeats[looks, level] += 1
            part = numbers.setdefault((looks, repeats[looks, level]), len(numbers))
            parts.update({result: (part, index) for index, result in enumerate(node.results)})
            matches[part][level] = node
        return matches


def operands_of(nodes: Sequence[Node]) -> list[Column]:
    return list(zip(*(node.operands for node in nodes), strict=True))


def results_of(nodes: Sequence[Node]) -> list[Column]:
    return list(zip(*(node.results for node in nodes), strict=True))


def producers_of(values: Sequence[Value]) -> tuple[Node, ...] | None:
    """The operations that make `values`, if each is the same result of the same function."""
    nodes = tuple(value.node for value in values if value.node)
    if len(nodes) < len(values):
        return None
    looks = {(node.fingerprint, node.results.index(value)) for node, value in zip(nodes, values, strict=True)}
    return nodes if len(looks) == 1 else None
