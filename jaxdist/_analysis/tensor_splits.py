"""Tensor parallelism without rules: reads from a model's jaxpr which dim of each weight to split.

A split group of dims costs an all-reduce wherever it is summed over, and no array can have two split dims. So the
groups are taken cheapest first, each unless it shares an array with one already taken. In a transformer that takes
the heads and the hidden features, which are summed once each, and leaves the residual stream whole: the column and
row splits of Megatron-LM (Shoeybi et al., 2019, https://arxiv.org/abs/1909.08053).
"""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxdist._analysis.dim_rules import Dim, DimGroups, Dims, WeightUse, groups_of
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.kernel_calls import is_sharded_by_features, makes_logits, table_side, vocabulary_and_features


class TensorSplit(NamedTuple):
    """How a weight is used: the dim to split (None to stay whole), the dims that count layers, and why.

    Attributes:
        experts: The dim that counts experts, if the weight belongs to a mixture of experts.
    """

    dim: int | None
    scanned: frozenset[int]
    reason: str
    experts: int | None = None


def read_splits(
    jaxpr: Jaxpr, weights: int, axis: str, devices: int, pinned: Mapping[int, int | None]
) -> list[TensorSplit]:
    """How to split each weight of a model over a mesh axis.

    Args:
        jaxpr: The model's forward pass.
        weights: How many of its first arguments are weights.
        axis: The name of the mesh axis, which a `shard_map` in the model may use.
        devices: The size of that axis.
        pinned: For a weight that is already placed, its split dim or None, by index. The others pair with these.
    """
    arguments = with_weights(jaxpr, weights)
    leaves, groups = arguments[:weights], follow_dims(jaxpr, arguments, devices)
    values = leaves + [result for operation in groups.operations for result in operation.results]

    uses = collections.defaultdict(list)
    for use in groups.matmuls + groups.lookups:
        for i in use.weights:
            uses[i].append(use)
    wanted = [leaves[i].dims[dim].group for i, dim in pinned.items() if dim is not None]
    wanted += groups_of(dim for dim, splitter in groups.split_by_kernels if splitter == axis)
    for i in pinned.keys() & uses.keys():  # A pinned bias does not decide for its weight matrix.
        groups.forbid(set(groups_of(leaves[i].dims)) - set(wanted), "pairs with a weight that a rule keeps whole")

    obstacles = _obstacles(groups, values, wanted)
    # XLA reshards an uneven fused projection anyway, so an obstacle in one part does not keep its weights replicated.
    mixed = _of_unlike_parts(groups).intersection(obstacles)
    obstacles = {group: reason for group, reason in obstacles.items() if group not in mixed}
    split = _choose(values, [group for group in _cheapest_first(groups, wanted) if group not in obstacles])
    scanned, fused = {dim.group for dim in groups.scanned}, set(groups_of(dim for dim, _ in groups.fused))
    by_features = _tables_to_store_by_features(groups)

    def read(i: int, leaf: Dims) -> TensorSplit:
        layers = frozenset(position for position, dim in enumerate(leaf.dims) if dim.group in scanned)
        if i in pinned:
            return TensorSplit(pinned[i], layers, "by rule")
        for position, dim in enumerate(leaf.dims):
            is_matrix = bool(uses[i]) and dim.size % devices == 0
            if dim.group in split and (is_matrix or dim.group not in mixed):
                role = _role(dim.group, uses[i])
                is_fused = dim.group in fused and role == "column"
                return TensorSplit(position, layers, "column, fused" if is_fused else role)
        for position, dim in enumerate(leaf.dims):
            if dim.group is by_features.get(i):
                return TensorSplit(position, layers, "by features, as its vocabulary does not divide")
        return TensorSplit(None, layers, _why_whole(uses[i], obstacles))

    def dim_of_experts(leaf: Dims) -> int | None:
        return next((position for position, dim in enumerate(leaf.dims) if dim.group in experts), None)

    experts = {dim.group for dim in groups.experts}
    return [read(i, leaf)._replace(experts=dim_of_experts(leaf)) for i, leaf in enumerate(leaves)]


def _tables_to_store_by_features(groups: DimGroups) -> dict[int, Dim]:
    """The feature group of each output head's table that is stored sharded by features, by the weight's index."""
    found: dict[int, Dim] = {}
    for eqn, operands, _ in groups.operations:
        if makes_logits(eqn):
            vocabulary, features = vocabulary_and_features(eqn, [x.dims for x in operands])
            if is_sharded_by_features((vocabulary.size, features.size), groups.devices):
                found |= dict.fromkeys(operands[table_side(eqn)].weights, features.group)
    return found


def _obstacles(groups: DimGroups, values: list[Dims], wanted: list[Dim]) -> dict[Dim, str]:
    """The groups that cannot be split, with the reason. What the user asks for is refused only if it is impossible."""
    reasons = {dim.group: reason for dim, reason in groups.obstacles if dim.group not in wanted}
    beside = {dim.group: size for dim, size in groups.spanning}
    for value in values:
        own = groups_of(value.dims)
        for dim in value.dims:
            size = dim.size if value.weights else dim.size * beside.get(dim.group, 1)
            if own.count(dim.group) > 1:
                reasons[dim.group] = "its rows and columns would have to be split alike"
            elif size % groups.devices and (value.weights or dim.group not in wanted):
                reasons[dim.group] = f"{dim.size} does not divide by {groups.devices}"
    return reasons


def _of_unlike_parts(groups: DimGroups) -> set[Dim]:
    """The groups of projections that are sliced into parts of unequal sizes, as in a state-space layer."""
    widths = {(dim.group, dim.size) for matmul in groups.matmuls for dim in matmul.writes}
    parts = collections.defaultdict(set)
    for dim, size in groups.fused:
        if size and (dim.group, dim.size) in widths:
            parts[dim].add(size)
    return {dim.group for dim, sizes in parts.items() if len(sizes) > 1}


def _cheapest_first(groups: DimGroups, wanted: list[Dim]) -> list[Dim]:
    """The groups worth splitting. Ties go in program order, so a chain of layers alternates column and row."""
    sums = collections.Counter(groups_of(groups.summed))
    reads = collections.Counter(group for matmul in groups.matmuls for group in groups_of(matmul.reads))
    for group in wanted:  # A wanted group yields only if it is a residual stream, which many matmuls read.
        sums[group] = reads[group]
    columns = [group for matmul in groups.matmuls for group in groups_of(matmul.writes)]
    table_rows = [group for lookup in groups.lookups for group in groups_of(lookup.reads)]
    bottlenecks = _bottlenecks(groups.matmuls)
    ranked = sorted(dict.fromkeys(wanted + columns), key=lambda group: (group in bottlenecks, max(sums[group], 1)))
    return ranked + table_rows


def _bottlenecks(matmuls: list[WeightUse]) -> set[Dim]:
    """Narrow groups between two different wide ones, such as LoRA's rank, which must not displace those."""
    across, wide = collections.defaultdict(set), set()
    for matmul in matmuls:
        for side, other in ((matmul.reads, matmul.writes), (matmul.writes, matmul.reads)):
            for group in groups_of(side):
                across[group].add(frozenset(groups_of(other)))
                if math.prod(dim.size for dim in side) >= math.prod(dim.size for dim in other):
                    wide.add(group)
    return {group for group, others in across.items() if len(others) > 1} - wide


def _choose(values: list[Dims], candidates: list[Dim]) -> set[Dim]:
    """Takes each candidate in turn, unless it shares an array with one that is already taken."""
    rivals = collections.defaultdict(set)
    for value in values:
        own = groups_of(value.dims)
        for group in own:
            rivals[group].update(own)
    chosen: set[Dim] = set()
    for group in candidates:
        if chosen.isdisjoint(rivals[group]):
            chosen.add(group)
    return chosen


def _role(group: Dim, uses: list[WeightUse]) -> str:
    if any(group in groups_of(use.writes) for use in uses):
        return "column"
    if any(group in groups_of(use.reads) for use in uses):
        return "row"
    return "follows a split activation"


def _why_whole(uses: list[WeightUse], obstacles: dict[Dim, str]) -> str:
    if not uses:
        return "not in any matmul"
    own = groups_of([dim for use in uses for dim in use.writes] + [dim for use in uses for dim in use.reads])
    return next((obstacles[group] for group in own if group in obstacles), "between activations that stay whole")
