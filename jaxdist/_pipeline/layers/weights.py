"""Proposes which weights make up each layer. It only guesses: what the layers compute is checked afterwards.

The weights are listed in the order in which they meet the batch. With the numbers in their paths struck out, the layers
are a stretch of that list that repeats itself.
"""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxdist._pipeline.layers.flatten import FlatTrace
from jaxdist._pipeline.layers.graph import NoCutError, Value
from jaxdist._pipeline.layers.rows import Weight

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
