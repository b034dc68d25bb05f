"""For sequence parallelism: finds the dims that count tokens, and the operations that need an all-gather of them."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.dim_rules import Dim, DimGroups, Dims, Operation, groups_of
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Jaxpr, source_of
from jaxdist._analysis.primitives import Kind, describe

# Prefixes of the primitives that need all of a dim on one device. Slices and convolutions only exchange halos.
_NEED_ALL = (
    "cum",
    "sort",
    "top_k",
    "approx_top_k",
    "fft",
    "gather",
    "dynamic_",
    "reduce_window_max",
    "reduce_window_min",
)


class BatchDim(NamedTuple):
    leaf: int  # the index among the batch's leaves
    dim: int


class Gather(NamedTuple):
    """A place where the compiler has to all-gather the tokens of an activation."""

    source: str  # the user's line
    reason: str


class Tokens(NamedTuple):
    """What the trace of a loss tells about its tokens.

    Attributes:
        dims: The dims of the batch that count them. A model may also make its own, as of an image's patches.
        length: The size of the longest such dim, or 0 if none was found.
        rivals: The candidates, if several dims of the batch could count the tokens.
    """

    dims: tuple[BatchDim, ...] = ()
    length: int = 0
    rivals: tuple[BatchDim, ...] = ()
    gathers: tuple[Gather, ...] = ()


def find_tokens(jaxpr: Jaxpr, weights: int, batch: Sequence[int], axis: str, named: int | None) -> Tokens:
    """Finds the dims that count tokens.

    They are the dims that attention attends along. In a model without attention, they are the dims that its layers
    treat entry by entry.

    Args:
        weights: How many of the first arguments of `jaxpr` are the model's.
        batch: The positions of the batch's leaves among the arguments.
        axis: The mesh axis that shards tokens.
        named: The dim that the user has named, if any.
    """
    arguments = with_weights(jaxpr, weights)
    groups = follow_tokens(jaxpr, arguments)
    dims = {BatchDim(leaf, i): dim for leaf, at in enumerate(batch) for i, dim in enumerate(arguments[at].dims) if i}
    examples = set(groups_of(arguments[at].dims[0] for at in batch))

    found = [*_attended(groups), *split_by_hand(groups, axis)]
    found = [dim for dim in found if dim.group not in examples]
    if named is not None:
        found += [dim for place, dim in dims.items() if place.dim == named]
    elif not found:
        candidates = set(groups_of(dims.values())) - examples
        by_layer = [candidates.intersection(groups_of(kept)) for kept in _kept_by_layers(groups)]
        if rivals := next((kept for kept in by_layer if len(kept) > 1), None):
            return Tokens(rivals=tuple(place for place, dim in dims.items() if dim.group in rivals))
        found = [dim for dim in dims.values() if any(dim.group in kept for kept in by_layer)]

    tokens = {dim.group for dim in found}
    places = tuple(place for place, dim in dims.items() if dim.group in tokens)
    gathers = tuple(dict.fromkeys(_gathers(groups, tokens)))
    return Tokens(places, max((dim.size for dim in found), default=0), gathers=gathers)


def follow_tokens(jaxpr: Jaxpr, arguments: Sequence[Dims]) -> DimGroups:
    """The dim groups of `jaxpr`. Unlike features, tokens also stay sharded through a convolution along them."""
    groups = follow_dims(jaxpr, arguments, devices=1)
    for eqn, (x, filters), (result,) in filter(_is_convolution, groups.operations):
        numbers = eqn.params["dimension_numbers"]
        for before, window, after in zip(numbers.lhs_spec[2:], numbers.rhs_spec[2:], numbers.out_spec[2:], strict=True):
            # In a filter's gradient, the result's dim is the filter's extent and does not count tokens.
            if 2 * filters.dims[window].size <= x.dims[before].size:
                x.dims[before].join(result.dims[after])
    return groups


def split_by_hand(groups: DimGroups, axis: str) -> Iterator[Dim]:
    """The dims of the operands that a `shard_map` shards over `axis` alone."""
    for eqn, operands, _ in groups.operations:
        if describe(eqn).kind is Kind.SHARD_MAP:
            for x, spec in zip(operands, eqn.params["in_specs"], strict=True):
                yield from (dim for dim, entry in zip(x.dims, spec, strict=False) if entry in (axis, (axis,)))


def _is_convolution(op: Operation) -> bool:
    return op.eqn.primitive.name == "conv_general_dilated"


def _attended(groups: DimGroups) -> Iterator[Dim]:
    """The queries and keys of each call of `attention`. Its formula multiplies nothing but the scores, by the scale."""
    for eqn, _, results in groups.operations:
        if eqn.primitive.name == "mul" and kernel_calls.kernel_of(eqn) == kernel_calls.ATTENTION:
            yield from (dim for dim in results[0].dims[-2:] if dim.size > 1)


def _kept_by_layers(groups: DimGroups) -> Iterator[Sequence[Dim]]:
    """For each use of weights as a matrix or a table, the dims of its result. For a scan, those that it runs along."""
    features = set(groups_of(dim for use in (*groups.matmuls, *groups.lookups) for dim in use.writes))
    for eqn, operands, results in groups.operations:
        is_layer = describe(eqn).is_matmul or eqn.primitive.name == "gather"
        if is_layer and any(x.weights for x in operands) and not results[0].weights:
            yield [dim for dim in results[0].dims if dim.group not in features]
    yield from ([x.dims[0]] for scan in groups.scans for x in scan.operands)


def _gathers(groups: DimGroups, tokens: Collection[Dim]) -> Iterator[Gather]:
    for op in groups.operations:
        if (
            op.operands
            and op.results
            and kernel_calls.kernel_of(op.eqn) is None
            and (reason := _why_gathered(op, tokens))
        ):
            yield Gather(source_of(op.eqn) or "an unknown line", reason)
    for scan in groups.scans:
        if any(0 in _token_dims(x, tokens) and len(x.dims) > 1 and not x.weights for x in scan.operands):
            yield Gather(source_of(scan.eqn) or "an unknown line", "a scan over the tokens")


def _why_gathered(op: Operation, tokens: Collection[Dim]) -> str | None:
    primitive, name, x, result = describe(op.eqn), op.eqn.primitive.name, op.operands[0], op.results[0]
    if primitive.is_matmul and len(_token_dims(result, tokens)) > 1:
        return "a product of tokens with tokens, as in attention that no kernel takes"
    # One number for each token, such as a position or a loss, costs nothing to gather.
    is_wide = sum(dim.size > 1 for dim in x.dims[1:]) > 1
    if not (x.is_activation and is_wide and _token_dims(x, tokens)):
        return None
    if primitive.kind is Kind.UNKNOWN:
        return f"{name}, which the compiler may not split"
    if name == "reshape" and not _token_dims(result, tokens):
        return "a reshape that merges the tokens into an earlier dim"

    along = {dim % len(x.dims) for dim in primitive.along(op.eqn)}
    # Each device picks out those of a few tokens that it has, and the results are summed.
    picks_few = name == "gather" and 2 * math.prod(d.size for d in result.dims) < math.prod(d.size for d in x.dims)
    is_whole = name.startswith(_NEED_ALL) and not picks_few and along.intersection(_token_dims(x, tokens))
    return f"{name} along the tokens" if is_whole else None


def _token_dims(x: Dims, tokens: Collection[Dim]) -> list[int]:
    return [i for i, dim in enumerate(x.dims) if dim.size > 1 and dim.group in tokens]
