"""For sequence parallelism: finds the dims that count tokens, and the operations that need an all-gather of them."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax.extend import core

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.dim_rules import Dim, DimGroups, Dims, Operation, groups_of
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Jaxpr, source_of, users_frame, users_line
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
    for op, enclosing in zip(groups.operations, groups.enclosing, strict=True):
        if (
            op.operands
            and op.results
            and kernel_calls.kernel_of(op.eqn) is None
            and (reason := _why_gathered(op, tokens))
        ):
            yield Gather(_line_of(op.eqn, *enclosing), reason)
    for scan in groups.scans:
        if any(0 in _token_dims(x, tokens) and len(x.dims) > 1 and not x.weights for x in scan.operands):
            yield Gather(_line_of(scan.eqn), "a scan over the tokens")


def _line_of(*nested: core.JaxprEqn) -> str:
    """The user's line for the first equation, which lies within the others.

    JAX traces functions such as `jnp.fft.fft` under a `jit` of their own, so only the call knows the user's line.
    """
    lines = (users_line(eqn) for eqn in nested if users_frame(eqn))
    return next(lines, None) or next(filter(None, map(source_of, nested)), "an unknown line")


def _why_gathered(op: Operation, tokens: Collection[Dim]) -> str | None:
    primitive, name, x, result = describe(op.eqn), op.eqn.primitive.name, op.operands[0], op.results[0]
    if primitive.is_matmul and len(_token_dims(result, tokens)) > 1:
        return "a matmul of tokens with tokens, as in attention that no kernel takes"
    if name == "dot_general" and _mixes_tokens(op, tokens):
        return "a matmul that mixes the tokens, as in resizing"
    if not (_is_wide_activation(x) and _token_dims(x, tokens)):
        return None
    if primitive.kind is Kind.UNKNOWN:
        return f"{name}, which the compiler may not split"
    if _is_convolution(op) and _upsamples_unsharded(op, tokens):
        return "the filter's gradient of a transposed convolution with groups or a second stride"
    if name == "reshape" and not _token_dims(result, tokens):
        return "a reshape that merges the tokens into an earlier dim"

    along = {dim % len(x.dims) for dim in primitive.along(op.eqn)}
    # Each device picks out those of a few tokens that it has, and the results are summed.
    picks_few = name == "gather" and 2 * _size(result) < _size(x)
    is_whole = name.startswith(_NEED_ALL) and not picks_few and along.intersection(_token_dims(x, tokens))
    return f"{name} along the tokens" if is_whole else None


def _is_wide_activation(x: Dims) -> bool:
    """Whether `x` is worth keeping sharded. One number for each token, such as a loss, costs nothing to gather."""
    return x.is_activation and sum(dim.size > 1 for dim in x.dims[1:]) > 1


def _mixes_tokens(op: Operation, tokens: Collection[Dim]) -> bool:
    """Whether a matmul sums an activation over its tokens, into a result of a like size that no device has a share of.

    Each device then computes a term of the whole result, and the terms are all-reduced.
    """
    (result,), (contracted, _) = op.results, op.eqn.params["dimension_numbers"]
    if all(x.is_activation for x in op.operands):  # For attention, the matmul of the scores is reported.
        return False
    return any(
        _is_wide_activation(x) and set(dims).intersection(_token_dims(x, tokens)) and 4 * _size(result) >= _size(x)
        for x, dims in zip(op.operands, contracted, strict=True)
    )


def _upsamples_unsharded(op: Operation, tokens: Collection[Dim]) -> bool:
    """Whether a convolution upsamples the tokens in a way that `_passes/transposed_convolutions.py` cannot shard."""
    params, (x, filters) = op.eqn.params, op.operands
    strides = dict(zip(params["dimension_numbers"].lhs_spec[2:], params["lhs_dilation"], strict=True))
    is_transposed = any(strides.get(dim, 1) > 1 for dim in _token_dims(x, tokens))
    has_other_form = params["feature_group_count"] == 1 and max(params["window_strides"], default=1) == 1
    return is_transposed and not has_other_form and bool(filters.weights or filters.is_activation)


def _size(x: Dims) -> int:
    return math.prod(dim.size for dim in x.dims)


def _token_dims(x: Dims, tokens: Collection[Dim]) -> list[int]:
    return [i for i, dim in enumerate(x.dims) if dim.size > 1 and dim.group in tokens]
