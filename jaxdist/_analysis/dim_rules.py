"""How an operation ties the dims of its results to those of its operands.

Each rule joins the dims that must be split alike, and records in `groups` which are summed or cannot be split.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import jax

from jaxdist._analysis.dim_groups import Dim, DimGroups, Operation, Value, WeightUse


def unknown(groups: DimGroups, op: Operation) -> None:
    """Nothing is known of the operation, so its operands stay whole."""
    dims = (dim for x in op.operands for dim in x.dims)
    groups.forbid(dims, f"cannot be followed through {op.eqn.primitive.name}")


def unrelated(groups: DimGroups, op: Operation) -> None:
    """The results take no dim from an operand, as those of `iota` do not."""


def dim_by_dim(groups: DimGroups, op: Operation) -> None:
    """Elementwise operations, and all others that keep the rank: slices, pads, concatenations, windows and sorts."""
    for x in op.operands:
        for result in op.results:
            for before, after in zip(x.dims, result.dims, strict=False):
                _carry_over(groups, x, before, after)


def one_to_one(groups: DimGroups, op: Operation) -> None:
    """Each result is a copy of one operand."""
    for x, result in zip(op.operands, op.results, strict=True):
        x.join(result)


def transpose(groups: DimGroups, op: Operation) -> None:
    _join(_at(op.operands[0], op.eqn.params["permutation"]), op.results[0].dims)


def broadcast(groups: DimGroups, op: Operation) -> None:
    _join(op.operands[0].dims, _at(op.results[0], op.eqn.params["broadcast_dimensions"]))


def stack(groups: DimGroups, op: Operation) -> None:
    for x in op.operands:
        _join(x.dims, _without(op.results[0], [op.eqn.params["axis"]]))


def unstack(groups: DimGroups, op: Operation) -> None:
    (x,) = op.operands
    _carry_over(groups, x, x.dims[op.eqn.params["axis"]], Dim(1))
    stack(groups, Operation(op.eqn, op.results, op.operands))


def reduce(groups: DimGroups, op: Operation) -> None:
    (x,), reduced = op.operands, op.eqn.params["axes"]
    groups.summed += _at(x, reduced)
    _join(_without(x, reduced), op.results[0].dims)


def reshape(groups: DimGroups, op: Operation) -> None:
    """Of dims that are merged or taken apart, only the outermost stays in contiguous pieces."""
    (x,), (result,) = op.operands, op.results
    if any(dim.size == 0 for dim in x.dims):
        return
    for old, new in _matching_runs(x.dims, result.dims):
        unpacks_qkv = x.is_activation and len(old) == 1 and len(new) > 2 and new[0].size == 3
        if unpacks_qkv:  # The new dims are (3, heads, features), of which the heads are the one to split.
            groups.fused.append(old[0])
            new = [new[1], new[0], *new[2:]]
        old[0].join(new[0])
        groups.forbid(old[1:] + new[1:], "interleaved with another dim by a reshape")


def dot(groups: DimGroups, op: Operation) -> None:
    contracting, batch = op.eqn.params["dimension_numbers"]
    summed = [_at(x, positions) for x, positions in zip(op.operands, contracting, strict=True)]
    shared = [_at(x, positions) for x, positions in zip(op.operands, batch, strict=True)]
    free = [_without(x, (*c, *b)) for x, c, b in zip(op.operands, contracting, batch, strict=True)]
    _join(*summed)
    _join(*shared)
    _join(shared[0] + free[0] + free[1], op.results[0].dims)
    groups.summed += summed[0]
    groups.products += [WeightUse(x.weights, summed[i], free[i]) for i, x in enumerate(op.operands) if x.weights]
    if all(x.is_activation for x in op.operands):  # Attention scores are too large to all-reduce.
        groups.forbid(summed[0], "summed in a product of activations")


def convolution(groups: DimGroups, op: Operation) -> None:
    (x, kernel), numbers = op.operands, op.eqn.params["dimension_numbers"]
    examples, channels = _at(x, numbers.lhs_spec[:2])
    writes, reads = _at(kernel, numbers.rhs_spec[:2])
    _join([examples, writes], _at(op.results[0], numbers.out_spec[:2]))

    feature_groups = op.eqn.params["feature_group_count"]
    if feature_groups > 1:
        _join([channels, channels], [writes, Dim(feature_groups)])
        if feature_groups % groups.devices:
            groups.forbid([channels], f"{feature_groups} groups do not divide by {groups.devices}")
        return
    channels.join(reads)
    groups.summed.append(reads)
    if kernel.weights:
        groups.products.append(WeightUse(kernel.weights, [reads], [writes]))


def gather(groups: DimGroups, op: Operation) -> None:
    (table, indices), (result,), numbers = op.operands, op.results, op.eqn.params["dimension_numbers"]
    kept = _without(table, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    for before, after in zip(kept, _at(result, numbers.offset_dims), strict=True):
        _carry_over(groups, table, before, after)
    _join(indices.dims[:-1], _without(result, numbers.offset_dims))
    _join(_at(table, numbers.operand_batching_dims), _at(indices, numbers.start_indices_batching_dims))

    # If the rows are split, each device looks up those that it has and zeros for the rest, and the results are summed.
    rows = _at(table, numbers.collapsed_slice_dims)
    groups.summed += rows
    if table.weights and kept:
        groups.lookups.append(WeightUse(table.weights, rows, kept))


def scatter(groups: DimGroups, op: Operation) -> None:
    (target, indices, updates), numbers = op.operands, op.eqn.params["dimension_numbers"]
    target.join(op.results[0])
    kept = _without(target, (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    for before, after in zip(_at(updates, numbers.update_window_dims), kept, strict=True):
        _carry_over(groups, updates, before, after)
    _join(indices.dims[:-1], _without(updates, numbers.update_window_dims))
    _join(_at(target, numbers.operand_batching_dims), _at(indices, numbers.scatter_indices_batching_dims))


def shard_map(groups: DimGroups, op: Operation) -> None:
    """The specs say all that matters outside: dims that the same axes split are one group, and the rest are whole."""
    first_split_by: dict[tuple[str, ...], Dim] = {}
    specs = *op.eqn.params["in_specs"], *op.eqn.params["out_specs"]
    for x, spec in zip((*op.operands, *op.results), specs, strict=True):
        entries = [*spec, *[None] * (len(x.dims) - len(spec))]
        for dim, entry in zip(x.dims, entries, strict=True):
            if axes := tuple(jax.tree.leaves(entry)):
                first_split_by.setdefault(axes, dim).join(dim)
                groups.split_by_kernels += [(dim, axis) for axis in axes]
            else:
                groups.forbid([dim], "kept whole by a shard_map")


def cudnn_attention(groups: DimGroups, op: Operation) -> None:
    """It can be split by examples and by heads, if the keys and values are split as the queries are."""
    query, key, value, bias, *_ = op.operands
    heads_dim = 1 if op.eqn.params["layout"] else 2
    for x in key, value, op.results[0]:
        _join(_at(query, [0, heads_dim]), _at(x, [0, heads_dim]))
    for x in bias, *op.results[1:]:  # The bias and the softmax's statistics have their heads second.
        if len(x.dims) > 2:
            _join(_at(query, [0, heads_dim]), x.dims[:2])
    for x in query, key, value, op.results[0]:
        groups.forbid(_without(x, [0, heads_dim]), "kept whole by cuDNN's attention")


def cudnn_attention_gradient(groups: DimGroups, op: Operation) -> None:
    """The gradients come in the order of the operands."""
    for x, gradient in zip(op.operands, op.results, strict=False):
        x.join(gradient)


def _at(x: Value, positions: Iterable[int]) -> list[Dim]:
    return [x.dims[i] for i in positions]


def _without(x: Value, positions: Sequence[int]) -> list[Dim]:
    return [dim for i, dim in enumerate(x.dims) if i not in positions]


def _join(these: Iterable[Dim], those: Iterable[Dim]) -> None:
    for this, that in zip(these, those, strict=True):
        this.join(that)


def _carry_over(groups: DimGroups, x: Value, before: Dim, after: Dim) -> None:
    """Ties a dim of `x` to what becomes of it, which may be longer or shorter."""
    if before.size not in (1, after.size):
        if after.size == 1:
            (groups.scanned if x.weights else groups.summed).append(before)
            groups.forbid([before], "indexed entry by entry")
        elif x.weights:
            groups.forbid([before], "cut up before it is used")
        else:
            groups.fused.append(before)
    before.join(after)


def _matching_runs(before: Sequence[Dim], after: Sequence[Dim]) -> Iterator[tuple[list[Dim], list[Dim]]]:
    """The shortest runs of dims that hold the same elements before and after a reshape."""
    olds, news = ([dim for dim in dims if dim.size > 1] for dims in (before, after))
    while olds and news:
        old, new = [olds.pop(0)], [news.pop(0)]
        while (excess := math.prod(d.size for d in old) - math.prod(d.size for d in new)) != 0:
            if excess > 0:
                new.append(news.pop(0))
            else:
                old.append(olds.pop(0))
        yield old, new
