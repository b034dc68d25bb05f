"""Proposes which weights make up each layer.

The weights are listed in the order in which they first meet the batch. Each has a *signature*: its shape, its dtype and
the operation in which it meets the batch. The layers are a *run*, a stretch of that list whose signatures repeat. That
needs no names. But where names do tell a layer's weights apart, they are tried first: only they can separate two towers
of one shape, or an output head from the layers that it resembles.
"""

import collections
import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxdist._common.trees import nbytes
from jaxdist._pipeline.layers.flatten import FlatTrace
from jaxdist._pipeline.layers.graph import NoPartitionError, name_of_operation, type_of
from jaxdist._pipeline.layers.rows import Weight

Layers: TypeAlias = list[list[Weight]]  # the weights of each layer, in the same order in all

_NUMBER = re.compile(r"\d+")


class _Run(NamedTuple):
    """Weights in the order of their use, whose signatures repeat after every `period` weights."""

    weights: list[Weight]
    period: int
    nbytes: int

    @property
    def repeats(self) -> int:
        return len(self.weights) // self.period

    def layers(self, first: int, depth: int, size: int) -> Layers:
        """`depth` layers of `size` repeats each, starting at repeat `first`."""
        starts = range(first * self.period, len(self.weights), size * self.period)[:depth]
        return [self.weights[start : start + size * self.period] for start in starts]


def bytes_of(trace: FlatTrace, weight: Weight) -> int:
    return nbytes(trace.weights[weight].aval)


def _path_of(trace: FlatTrace, weight: Weight) -> str:
    return trace.graph.names[trace.graph.arguments[weight.argument]]


def name_of(trace: FlatTrace, weight: Weight) -> str:
    index = "" if weight.row is None else f"[{':, ' * weight.dim}{weight.row}]"
    return f"{_path_of(trace, weight)}{index}"


def pattern_of(trace: FlatTrace, weight: Weight) -> str:
    """What the names of the same weight in all layers have in common."""
    return re.sub(r"_?\d+", "", name_of(trace, weight))


def layer_names(trace: FlatTrace, layers: Layers) -> list[str]:
    """A name for each layer, such as `params/Block_3` or `params/blocks[3]`, from the path of its largest weight."""
    columns = list(zip(*layers, strict=True))
    largest = max(columns, key=lambda column: bytes_of(trace, column[0]))
    paths = [_path_of(trace, weight).split("/") for weight in largest]
    if largest[0].row is None:
        ending = len(_common_start([path[::-1] for path in paths]))
        return ["/".join(path[: len(path) - ending]) for path in paths]
    others = (_path_of(trace, weight).split("/") for weight in layers[0])
    start = _common_start([path for path in others if path[0] == paths[0][0]])
    return [f"{'/'.join(start if len(start) > 1 else paths[0])}[{weight.row}]" for weight in largest]


def _common_start(paths: Sequence[Sequence[str]]) -> list[str]:
    return [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]


def proposals(trace: FlatTrace) -> Iterator[tuple[Layers, Layers | None]]:
    """Ways to group the weights into layers, the likeliest first.

    Each is a pair. The second entry is None, or the same layers joined with those of a teacher or a second tower of the
    same depth, which may be able to go through the stages together with the model.
    """
    signatures = _in_order_of_use(trace)
    numbered = _repeated({weight: pattern_of(trace, weight) for weight in signatures})
    by_name = _runs(trace, {weight: _named_signature(trace, weight) for weight in numbered})
    by_use = _runs(trace, _repeated(signatures))
    patterns = [pattern_of(trace, weight) for run in by_name[:1] for weight in run.weights[: run.period]]
    names_cover_enough = bool(by_name) and 2 * by_name[0].nbytes >= sum(run.nbytes for run in by_use[:1])
    names_are_distinct = len(set(patterns)) == len(patterns)
    # The two largest weights may be the embedding table and the output head.
    inner_bytes = sum(sorted(bytes_of(trace, weight) for weight in signatures)[:-2])
    candidates = []
    by_number = _by_number(trace, list(signatures))
    if by_number and by_number.nbytes > max([inner_bytes / 2, *(run.nbytes for run in by_name + by_use)]):
        candidates.append([by_number])
    elif names_cover_enough and names_are_distinct:
        # Refuse if the run has less than half of the weights with such names, as in a ResNet, whose blocks change
        # width. Most blocks would be left to the first stage or the last.
        if sum(pattern_of(trace, weight) in patterns for weight in signatures) > 2 * len(by_name[0].weights):
            raise NoPartitionError(_why_nothing_repeats(trace, list(signatures)))
        candidates.append(by_name)
    if by_use and 4 * by_use[0].nbytes >= inner_bytes:
        candidates += [by_use, _runs(trace, _repeated(signatures), starts_late=True)]
    if names_cover_enough:
        candidates.append(by_name)
    if not candidates:
        raise NoPartitionError(_why_nothing_repeats(trace, list(signatures)))
    for runs in (runs for i, runs in enumerate(candidates) if runs not in candidates[:i]):
        is_irregular = {x: _is_irregular(trace, runs[0].layers(*x)) for x in _groupings(runs[0].repeats)}
        for grouping in sorted(is_irregular, key=is_irregular.__getitem__):
            towers = [run.layers(*grouping) for run in runs if run.repeats == runs[0].repeats]
            side_by_side = [list(itertools.chain(*parts)) for parts in zip(*towers, strict=True)]
            yield towers[0], side_by_side if len(towers) > 1 else None


def _is_irregular(trace: FlatTrace, layers: Layers) -> bool:
    """Whether the names in these layers differ in more than one number, as `Block_0/Dense_1` and `Block_1/Dense_0`."""
    numbers = ([_NUMBER.findall(name_of(trace, weight)) for weight in column] for column in zip(*layers, strict=True))
    return any(sum(len(set(place)) > 1 for place in zip(*found, strict=False)) > 1 for found in numbers)


def other_layers(trace: FlatTrace, layers: Layers) -> list[Layers]:
    """The runs of repeated weights that are not among `layers`, such as an encoder's beside a decoder's."""
    inside = {weight for layer in layers for weight in layer}
    others = {weight: signature for weight, signature in _in_order_of_use(trace).items() if weight not in inside}
    return [run.layers(0, run.repeats, 1) for run in _runs(trace, _repeated(others))]


def _groupings(count: int) -> list[tuple[int, int, int]]:
    """Ways to make layers of `count` repeats, as the arguments of `_Run.layers`.

    Kinds of layers may take turns, as local and global attention do, and the outermost layers may be special.
    """
    sizes = range(1, count // 2 + 1)
    whole = [(0, count // size, size) for size in sizes if count % size == 0]
    without_ends = [(0, count - 1, 1), (1, count - 1, 1), (1, count - 2, 1)]
    nearly_whole = [(0, count // size, size) for size in sizes if 0 < count % size <= count / 8]
    # Leaving out an end must leave most of the layers.
    return whole + [grouping for grouping in without_ends if grouping[1] > 2] + nearly_whole


def _in_order_of_use(trace: FlatTrace) -> dict[Weight, Hashable]:
    """The weights in the order in which they meet the batch, each with its signature."""
    weights, signatures, seen = {value: weight for weight, value in trace.weights.items()}, {}, set()
    graph = trace.graph
    for eqn in graph.eqns:
        pending = eqn.invars[::-1] if any("batch" in graph.fields[x] for x in eqn.invars) else []
        while pending:
            if "batch" in graph.fields[value := pending.pop()] or value in seen:
                continue
            seen.add(value)
            if weight := weights.get(value):
                stack = None if weight.row is None else weight[:2]
                signatures[weight] = stack, graph.fields[value], type_of(value), name_of_operation(eqn)
            elif maker := graph.maker(value):
                pending += maker.invars[::-1]
    stacks = {Weight(weight.argument) for weight in signatures if weight.row is not None}
    return {weight: signature for weight, signature in signatures.items() if weight not in stacks}


def _named_signature(trace: FlatTrace, weight: Weight) -> Hashable:
    return pattern_of(trace, weight), type_of(trace.weights[weight])


def _repeated(signatures: Mapping[Weight, Hashable]) -> dict[Weight, Hashable]:
    """Only the weights whose signature occurs more than once.

    A weight that all layers share is first used within the first of them, and would break the pattern there.
    """
    occurrences = collections.Counter(signatures.values())
    return {weight: signature for weight, signature in signatures.items() if occurrences[signature] > 1}


def _runs(trace: FlatTrace, signatures: Mapping[Weight, Hashable], *, starts_late: bool = False) -> list[_Run]:
    """The stretches whose signatures repeat, without overlaps, the one with the most bytes first."""
    weights, numbers = list(signatures), {signature: number for number, signature in enumerate(signatures.values())}
    kinds = np.array([numbers[signatures[weight]] for weight in weights])
    sizes = np.cumsum([0, *(bytes_of(trace, weight) for weight in weights)]).tolist()
    labels = [tuple(_NUMBER.findall(name_of(trace, weight))[:1]) for weight in weights]

    found = []
    for period in range(1, len(kinds) // 2 + 1):
        repeats = np.concatenate([[False], kinds[period:] == kinds[:-period], [False]])
        stretches = np.flatnonzero(np.diff(repeats)).reshape(-1, 2)
        for start, stop in stretches[stretches[:, 1] - stretches[:, 0] >= period].tolist():
            repeats_after_first, slack = divmod(stop - start, period)
            # With weights to spare, the run can start at several places. Prefer one where all the names in a layer have
            # the same number.
            starts = range(start, start + slack + 1)[:: -1 if starts_late else 1]
            start = min(starts, key=lambda start: len(set(labels[start : start + period])) > 1)
            stop = start + period * (1 + repeats_after_first)
            found.append(_Run(weights[start:stop], period, sizes[stop] - sizes[start]))

    runs: list[_Run] = []
    taken: set[Weight] = set()
    for run in sorted(found, key=lambda run: (-run.nbytes, run.period)):
        if taken.isdisjoint(run.weights):
            runs.append(run)
            taken.update(run.weights)
    return runs


def _by_number(trace: FlatTrace, weights: Sequence[Weight]) -> _Run | None:
    """The largest set of matching layers that a number tells apart, as in `Block_0` and `Block_1`, or rows of stacks.

    This finds layers whose order of use is broken by other weights that first meet the batch in the middle of the first
    layer, as do the weights that embed a diffusion model's timestep.
    """
    families: dict[Hashable, dict[Hashable, dict[Hashable, Weight]]] = collections.defaultdict(dict)
    for weight in weights:
        name, value = name_of(trace, weight), trace.weights[weight]
        # Each way to read the name: as a family of layers, the layer's number, and the weight's role in the layer.
        readings: list[tuple[Hashable, Hashable, Hashable]]
        if weight.row is None:
            readings = [(name[: found.start()], found[0], name[found.end() :]) for found in _NUMBER.finditer(name)]
        else:
            readings = [(type_of(trace.graph.arguments[weight.argument])[0][weight.dim], weight.row, weight[:2])]
        for family, number, role in readings:
            families[family].setdefault(number, {})[role, type_of(value)] = weight

    runs = []
    for first, *others in (family.values() for family in families.values()):
        if others and all(layer.keys() == first.keys() for layer in others):
            members = [layer[role] for layer in (first, *others) for role in first]
            runs.append(_Run(members, len(first), sum(bytes_of(trace, weight) for weight in members)))
    return max(runs, key=lambda run: run.nbytes, default=None)


def _why_nothing_repeats(trace: FlatTrace, weights: Sequence[Weight]) -> str:
    def described(weight: Weight) -> str:
        value = trace.weights[weight].aval
        return f"{name_of(trace, weight)} is {value.dtype}{list(value.shape)}"

    if not weights:
        return "its layers are found by following the batch, and no weight meets that"
    seen: dict[str, Weight] = {}
    for weight in weights:
        earlier = seen.setdefault(pattern_of(trace, weight), weight)
        if _named_signature(trace, earlier) != _named_signature(trace, weight):
            return f"its layers are not alike: {described(earlier)}, but {described(weight)}"
    return (
        f"no repeated layers are seen in its use of {[name_of(trace, weight) for weight in weights[:8]]}. Layers are "
        "runs of the same operations on weights of the same shapes"
    )
