"""Dim groups: the dims of a program's arrays that must be sharded together or not at all.

The columns of a weight matrix, its bias, the hidden activations and the rows of the next matrix are one group. Sharding
a group over devices needs no communication, except where an operation sums along it.

This file has one rule for each kind of primitive. A rule joins the dims that the operation ties together, and records
which are summed over or cannot be sharded. `primitives.py` assigns the rules, and `follow_dims.py` runs them.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.extend import core

from jaxdist._analysis.kernel_calls import looks_up_experts
from jaxdist._common.trees import is_key, is_threefry


@dataclasses.dataclass(eq=False)
class Dim:
    """One dim of one array. It is a node in a union-find forest, whose roots stand for the groups."""

    size: int
    parent: "Dim | None" = None

    @property
    def group(self) -> "Dim":
        dim = self
        while dim.parent is not None:
            dim.parent = dim.parent.parent or dim.parent
            dim = dim.parent
        return dim

    def join(self, other: "Dim") -> None:
        # A dim of size 1 is broadcast, so it ties nothing together.
        if self.size > 1 and other.size > 1 and self.group is not other.group:
            other.group.parent = self.group


class Dims(NamedTuple):
    """The dims of one array, which is a view of some weights, an activation, or else a constant such as the batch."""

    dims: tuple[Dim, ...]
    weights: frozenset[int] = frozenset()  # the indices of the weights that it is a view of
    is_activation: bool = False

    @classmethod
    def of(cls, aval: Any) -> Self:
        """A constant whose dims are in no group yet."""
        return cls(tuple(Dim(size) for size in getattr(aval, "shape", ())))

    def join(self, other: "Dims") -> None:
        for mine, theirs in zip(self.dims, other.dims, strict=True):
            mine.join(theirs)


class Operation(NamedTuple):
    """One use of an equation. Layers that share a jaxpr share its equations, but have an operation each."""

    eqn: core.JaxprEqn
    operands: list[Dims]
    results: list[Dims]


class WeightUse(NamedTuple):
    """A use of weights as a matrix, from the dims that it sums over to the dims that it brings in."""

    weights: frozenset[int]
    reads: list[Dim]
    writes: list[Dim]


@dataclasses.dataclass
class DimGroups:
    """What following the dims through a program has shown, in program order.

    Attributes:
        devices: How many devices a group would be sharded over.
        operations: Every operation, with the dims of its operands and results.
        enclosing: For each of the operations, the calls, loops and branches that it is in, innermost first.
        matmuls: The matmuls that use weights.
        lookups: The lookups in embedding tables.
        summed: Dims that an operation sums along. If such a dim is sharded, the sum needs an all-reduce.
        fused: Dims that hold several things end to end, such as queries, keys and values, with the size of one.
        scanned: Dims that count layers.
        scans: Each scan, with only the operands that it scans over and the results that it stacks.
        split_by_kernels: Dims that a `shard_map` in the program shards, with the mesh axis of each.
        spanning: Dims that are sharded together with a shorter dim just before them, with the size of that dim.
        experts: Dims that count experts.
        obstacles: Dims that cannot be sharded, with the reason.
    """

    devices: int
    operations: list[Operation] = dataclasses.field(default_factory=list)
    enclosing: list[tuple[core.JaxprEqn, ...]] = dataclasses.field(default_factory=list)
    matmuls: list[WeightUse] = dataclasses.field(default_factory=list)
    lookups: list[WeightUse] = dataclasses.field(default_factory=list)
    summed: list[Dim] = dataclasses.field(default_factory=list)
    fused: list[tuple[Dim, int]] = dataclasses.field(default_factory=list)
    scanned: list[Dim] = dataclasses.field(default_factory=list)
    scans: list[Operation] = dataclasses.field(default_factory=list)
    split_by_kernels: list[tuple[Dim, str]] = dataclasses.field(default_factory=list)
    spanning: list[tuple[Dim, int]] = dataclasses.field(default_factory=list)
    experts: list[Dim] = dataclasses.field(default_factory=list)
    obstacles: list[tuple[Dim, str]] = dataclasses.field(default_factory=list)

    def forbid(self, dims: Iterable[Dim], reason: str) -> None:
        self.obstacles += [(dim, reason) for dim in dims]


def groups_of(dims: Iterable[Dim]) -> list[Dim]:
    return [dim.group for dim in dims if dim.size > 1]


def unknown(groups: DimGroups, op: Operation) -> None:
    """The rule for an unknown primitive, whose operands must stay replicated."""
    dims = (dim for x in op.operands for dim in x.dims)
    groups.forbid(dims, f"cannot be followed through {op.eqn.primitive.name}")


def unrelated(groups: DimGroups, op: Operation) -> None:
    """The rule for primitives such as `iota`, whose results take no dim from an operand."""


def dim_by_dim(groups: DimGroups, op: Operation) -> None:
    """Elementwise operations, and all others that keep the rank: slices, pads, concatenations, windows and sorts."""
    if op.eqn.primitive.name.startswith("random_") and _has_joint_keys(op.eqn):
        return unknown(groups, op)
    for x in op.operands:
        for result in op.results:
            for before, after in zip(x.dims, result.dims, strict=False):
                _carry_over(groups, x, before, after)


def _has_joint_keys(eqn: Any) -> bool:
    """Whether `eqn` takes an array of keys whose draws depend on each other. `rbg` draws for all from the first."""
    return any(var.aval.shape and is_key(var.aval) and not is_threefry(var.aval) for var in eqn.invars)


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
    if op.eqn.primitive.name == "reshape" and op.eqn.params["dimensions"]:
        x = x._replace(dims=tuple(_at(x, op.eqn.params["dimensions"])))
    for old, new in matching_runs(x.dims, result.dims):
        unpacks_qkv = x.is_activation and len(old) == 1 and len(new) > 2 and new[0].size == 3
        if unpacks_qkv:  # The new dims are (3, heads, features), of which the heads are the one to split.
            groups.fused.append((old[0], old[0].size // 3))
            new = [new[1], new[0], *new[2:]]
        old, new = _with_carrier_first(groups, x, old), _with_carrier_first(groups, result, new)
        old[0].join(new[0])
        groups.forbid(old[1:] + new[1:], "interleaved with another dim by a reshape")


def _with_carrier_first(groups: DimGroups, x: Dims, run: list[Dim]) -> list[Dim]:
    """`run`, with the dim first that is sharded when the merged dim is. That is usually the outermost.

    But two key heads with four query heads each can be sharded over four devices, and the query heads then carry that.
    """
    if not x.is_activation or len(run) < 2 or run[1] is x.dims[-1]:
        return run
    outer, inner, *others = run
    if outer.size >= groups.devices or groups.devices % outer.size or (outer.size * inner.size) % groups.devices:
        return run
    groups.spanning.append((inner, outer.size))
    return [inner, outer, *others]


def dot(groups: DimGroups, op: Operation) -> None:
    contracting, batch = op.eqn.params["dimension_numbers"]
    summed = [_at(x, positions) for x, positions in zip(op.operands, contracting, strict=True)]
    shared = [_at(x, positions) for x, positions in zip(op.operands, batch, strict=True)]
    free = [_without(x, (*c, *b)) for x, c, b in zip(op.operands, contracting, batch, strict=True)]
    _join(*summed)
    _join(*shared)
    _join(shared[0] + free[0] + free[1], op.results[0].dims)
    groups.summed += summed[0]
    groups.matmuls += [WeightUse(x.weights, summed[i], free[i]) for i, x in enumerate(op.operands) if x.weights]
    if all(x.is_activation for x in op.operands):  # Attention scores are too large to all-reduce.
        groups.forbid(summed[0], "summed in a matmul of activations")


def ragged_dot(groups: DimGroups, op: Operation) -> None:
    """Each group of rows has a matrix of its own. The features can be sharded as in any matmul."""
    numbers = op.eqn.params["ragged_dot_dimension_numbers"]
    if (
        [len(x.dims) for x in op.operands] != [2, 3, 1]
        or len(op.results[0].dims) != 2
        or any(numbers.dot_dimension_numbers[1])
    ):
        return unknown(groups, op)
    (rows, features), matrices, (sizes,) = (x.dims for x in op.operands)
    (contracted,), (group,) = numbers.dot_dimension_numbers[0][1], numbers.rhs_group_dimensions
    reads, (writes,) = matrices[contracted], _without(op.operands[1], [contracted, group])
    _join([rows, features, writes], [op.results[0].dims[0], reads, op.results[0].dims[1]])
    groups.forbid([rows, matrices[group], sizes], "ragged")
    groups.summed.append(reads)
    groups.experts.append(matrices[group])
    if weights := op.operands[1].weights:
        groups.matmuls.append(WeightUse(weights, [reads], [writes]))


def convolution(groups: DimGroups, op: Operation) -> None:
    (x, filters), numbers = op.operands, op.eqn.params["dimension_numbers"]
    examples, channels = _at(x, numbers.lhs_spec[:2])
    writes, reads = _at(filters, numbers.rhs_spec[:2])
    _join([examples, writes], _at(op.results[0], numbers.out_spec[:2]))
    if op.eqn.params["batch_group_count"] > 1:
        groups.forbid([examples, writes], "in batch groups")

    feature_groups = op.eqn.params["feature_group_count"]
    if feature_groups > 1:
        _join([channels, channels], [writes, Dim(feature_groups)])
        if feature_groups % groups.devices:
            groups.forbid([channels], f"{feature_groups} groups do not divide by {groups.devices}")
        return
    channels.join(reads)
    groups.summed.append(reads)
    if filters.weights:
        groups.matmuls.append(WeightUse(filters.weights, [reads], [writes]))


def each_matrix(groups: DimGroups, op: Operation) -> None:
    """The last two dims of the first operand are a matrix. Those before them count matrices, in every array."""
    stacked = op.operands[0].dims[:-2]
    for x in *op.operands, *op.results:
        _join(stacked, x.dims[: len(stacked)])
        groups.forbid(x.dims[len(stacked) :], f"kept whole by {op.eqn.primitive.name}")


def mapped(groups: DimGroups, op: Operation) -> None:
    """The rule for Equinox's `vprim`, which wraps any primitive under a `vmap`.

    Its results have the mapped dim first, and a parameter says where its operands have it.
    """
    positions = *op.eqn.params["__batch_axes"], *[0] * len(op.results)
    for x, position in zip((*op.operands, *op.results), positions, strict=True):
        own = [] if position is None else [position]
        _join(_at(x, own), op.results[0].dims[: len(own)])
        groups.forbid(_without(x, own), f"kept whole by {op.eqn.params['prim']}")


def gather(groups: DimGroups, op: Operation) -> None:
    (table, indices), (result,), numbers = op.operands, op.results, op.eqn.params["dimension_numbers"]
    kept = _without(table, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    for before, after in zip(kept, _at(result, numbers.offset_dims), strict=True):
        _carry_over(groups, table, before, after)
    _join(indices.dims[:-1], _without(result, numbers.offset_dims))
    _join(_at(table, numbers.operand_batching_dims), _at(indices, numbers.start_indices_batching_dims))

    # If the rows are sharded, each device looks up its own and gives zeros for the rest, and the results are summed.
    rows = _at(table, numbers.collapsed_slice_dims)
    if looks_up_experts(op.eqn):
        groups.experts += rows
        return groups.forbid(rows, "counts experts")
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
    """Dims that the specs shard over the same axes form one group. All other dims must stay replicated."""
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
    """The kernel can be sharded by examples and by heads, if keys and values are sharded like the queries."""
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
    *_, statistics, result, cotangent = op.operands
    cudnn_attention(groups, Operation(op.eqn, op.operands, [result, statistics]))
    result.join(cotangent)
    for x, gradient in zip(op.operands, op.results, strict=False):
        x.join(gradient)


def _at(x: Dims, positions: Iterable[int]) -> list[Dim]:
    return [x.dims[i] for i in positions]


def _without(x: Dims, positions: Sequence[int]) -> list[Dim]:
    return [dim for i, dim in enumerate(x.dims) if i not in positions]


def _join(these: Iterable[Dim], those: Iterable[Dim]) -> None:
    for this, that in zip(these, those, strict=True):
        this.join(that)


def _carry_over(groups: DimGroups, x: Dims, before: Dim, after: Dim) -> None:
    """Ties a dim of `x` to what becomes of it, which may be longer or shorter."""
    if before.size not in (1, after.size):
        if after.size == 1:
            (groups.scanned if x.weights else groups.summed).append(before)
            groups.forbid([before], "indexed entry by entry")
        elif x.weights:
            groups.forbid([before], "cut up before it is used")
        else:
            groups.fused.append((before, after.size))
    before.join(after)


def matching_runs(before: Sequence[Dim], after: Sequence[Dim]) -> Iterator[tuple[list[Dim], list[Dim]]]:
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
