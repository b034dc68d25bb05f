"""Chooses the `PartitionSpec` of each weight, and of each leaf of the optimizer's state.

First comes a weight's tensor split, which is the dim that `model` shards. It is taken from the user's rules, from
Flax's annotations, from what the loss does with the weight, or from its name. Then `stage` and `fsdp` are added to the
dims that they divide.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxdist._analysis.dim_rules import Dim, matching_runs
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.tensor_splits import TensorSplit, read_splits
from jaxdist._common import flax_support
from jaxdist._common.checks import warn
from jaxdist._common.trees import PyTree, named_leaves, shapes_of
from jaxdist._plans.layers import slots_for
from jaxdist._plans.mesh import (
    AXES,
    DATA,
    EXPERT,
    FSDP,
    MODEL,
    SEQUENCE,
    STAGE,
    WEIGHT_AXES,
    axis_of_replicas,
    describe_sizes,
    devices_on,
    shard_axes,
)

Rules: TypeAlias = Sequence[tuple[str, jax.P]]
AxesByDim: TypeAlias = list[tuple[str, ...]]  # for each dim of an array, the mesh axes that shard it


def check_rules(rules: Any) -> Rules:
    pairs = tuple(rules.items() if isinstance(rules, Mapping) else rules or ())
    for rule in pairs:
        is_pair = isinstance(rule, tuple | list) and len(rule) == 2
        if not (is_pair and isinstance(rule[0], str | re.Pattern) and isinstance(rule[1], jax.P)):
            raise TypeError(
                f'The rule {rule!r} must be a regex and a spec, as in rules=[("kernel", P(None, "model"))].'
            )
        try:
            re.compile(rule[0])
        except re.error as error:
            raise ValueError(
                f"The rule {rule!r} does not start with a regex: {error}. Write .* for any text."
            ) from None
    return tuple(map(tuple, pairs))


def dims_of(spec: jax.P, ndim: int) -> AxesByDim:
    """A spec as a tuple of mesh axes for each of `ndim` dims."""
    return [tuple(jax.tree.leaves(entry)) for entry in spec] + [()] * (ndim - len(spec))


def spec_of(dims: AxesByDim) -> jax.P:
    """The inverse of `dims_of`."""
    return jax.P(*(axes[0] if len(axes) == 1 else axes or None for axes in dims)) if any(dims) else jax.P()


def without_data(spec: jax.P) -> jax.P:
    """`spec` without the `data` axis, which is how it applies within one replica."""
    kept = (tuple(axis for axis in axes if axis != DATA) or None for axes in dims_of(spec, 0))
    return jax.P(*(entry if entry is jax.P.UNCONSTRAINED else axes for entry, axes in zip(spec, kept, strict=True)))


def gathered_along(x: jax.Array, dims: Collection[int]) -> jax.Array:
    """`x`, which the compiler may shard as it likes, except along these dims."""
    spec = jax.P(*(None if dim in dims else jax.P.UNCONSTRAINED for dim in range(x.ndim)))
    return jax.lax.with_sharding_constraint(x, spec)


def _stated_split(
    name: str, shape: tuple[int, ...], rules: Rules, annotation: jax.P | None, sizes: Mapping[str, int]
) -> tuple[AxesByDim, str] | None:
    """The sharding that the first matching rule or else the annotation gives a leaf, and which of the two it was."""
    for pattern, spec in rules:
        if re.search(pattern, name):
            source = f"rule {pattern!r}"
            return _checked_dims(name, shape, spec, source, sizes), source
    return None if annotation is None else (_checked_dims(name, shape, annotation, "annotation", sizes), "annotation")


def _checked_dims(name: str, shape: tuple[int, ...], spec: jax.P, source: str, sizes: Mapping[str, int]) -> AxesByDim:
    """`dims_of(spec)`, or an error if the spec does not suit this leaf or this mesh."""

    def refuse(problem: str) -> ValueError:
        return ValueError(f"{name} has shape {shape}, and its {source} gives {spec}: {problem}")

    # One set of rules serves plans with and without `expert`.
    dims = [tuple(axis for axis in entry if axis != EXPERT or axis in sizes) for entry in dims_of(spec, len(shape))]
    axes = [axis for entry in dims for axis in entry]
    for axis in axes:
        if axis == DATA:
            raise refuse("every replica on 'data' holds the whole model. Shard over 'fsdp' instead.")
        if axis == SEQUENCE:
            raise refuse("'sequence' splits tokens, not weights. Shard over 'fsdp' instead.")
        if axis not in AXES:
            logical = f", or give the plan logical_rules=[({axis!r}, 'model')]" if source == "annotation" else ""
            raise refuse(f"the mesh has no axis {axis!r}. Use one of {WEIGHT_AXES}{logical}.")
        if axes.count(axis) > 1:
            raise refuse(f"an axis can split one dim only. Name {axis!r} once.")
    if len(dims) > len(shape):
        raise refuse(f"that is {len(dims)} entries for {len(shape)} dims. Shorten the spec, or match fewer leaves.")
    for length, entry in zip(shape, dims, strict=True):
        if length % devices_on(entry, sizes):
            split = " x ".join(f"{axis}={sizes[axis]}" for axis in entry)
            raise refuse(f"{length} does not divide by {split}. Split another dim, or pad this one.")
    return dims


_COLUMN, _ROW = -1, -2
# The dim of heads in each weight of Flax's attention.
_HEADS = {"query/kernel": -2, "key/kernel": -2, "value/kernel": -2, "out/kernel": -3}
# The first and the second layer of an attention or an MLP, as Llama, GPT-2, T5 and their kin call them.
_FIRST_LAYER = re.compile(r"(q|k|v|kv|qkv|query|key|value|gate|up|gate_up)(_proj)?|w[qkvi]|wi_\d|c_attn|c_fc")
_SECOND_LAYER = re.compile(r"(o|out|down|c)_proj|o|wo|down")


def _guess_splits(shapes: Mapping[str, tuple[int, ...]], size: int) -> dict[str, int]:
    """Guesses from the leaves' names which dim of each `model` should shard, for when there is no loss to trace.

    Attention is sharded by heads, an embedding table by rows, and dense layers by columns and by rows in turn.
    """
    splits: dict[str, int] = {}
    split_width: dict[str, int] = {}  # by module, the width of the activations that are sharded by a column split
    for name in sorted(shapes, key=lambda name: (_narrows(shapes[name]), _layer_order(name))):
        shape, (layer, _, leaf) = shapes[name], name.rpartition("/")
        module, _, role = layer.rpartition("/")
        is_flax_attention = len(shape) > 2 and f"{module}/query/kernel".lstrip("/") in shapes
        if len(shape) < 2 or leaf not in ("embedding", "kernel"):
            continue
        if leaf == "embedding":
            dim = _ROW
        elif is_flax_attention and f"{role}/{leaf}" in _HEADS:
            dim = _HEADS[f"{role}/{leaf}"]
        elif _SECOND_LAYER.fullmatch(role):
            dim = _ROW
        elif _FIRST_LAYER.fullmatch(role):
            dim = _COLUMN
        else:
            dim = _ROW if split_width.pop(module, None) == shape[_ROW] else _COLUMN
        if shape[dim] % size:
            continue

        splits[name] = len(shape) + dim
        if dim == _COLUMN:
            split_width[module] = shape[_COLUMN]
        bias = name.removesuffix("kernel") + "bias"
        if bias in shapes and (dim == _COLUMN or role in ("query", "key", "value")):
            splits[bias] = len(shapes[bias]) + dim
    return splits


def _narrows(shape: tuple[int, ...]) -> bool:
    """Whether a matrix has more inputs than outputs. That tells the second layer of an MLP, whatever it is called."""
    return len(shape) > 1 and shape[-2] > shape[-1]


def _layer_order(name: str) -> list[str]:
    """A sort key that puts Dense_2 before Dense_10, and an MLP's `down` or `out` layer after its first."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", re.sub("down|out", "~", name))]


_LARGE = 2**18  # elements. Replicated leaves this large get a warning, if together they are 2% of the model.


class ShardingRules(NamedTuple):
    """The settings of a plan that decide where weights go."""

    sizes: Mapping[str, int]  # of the mesh's axes
    rules: Rules
    logical_rules: flax_support.LogicalRules
    zero_stage: int  # `fsdp` shards the optimizer's state from 1 on, and the parameters at 3
    chunks: int
    pad_layers: bool = False

    @property
    def state_axes(self) -> tuple[str, ...]:
        """The axes that shard the optimizer's state, each on any dim that it divides."""
        return (STAGE, *shard_axes(self.sizes)) if self.zero_stage else (STAGE,)


@dataclasses.dataclass(frozen=True)
class Placement:
    """How one leaf is sharded."""

    name: str
    shape: tuple[int, ...]
    spec: jax.P
    state_spec: jax.P  # of its gradient and optimizer state; under ZeRO-1, only these are sharded over `fsdp`
    reason: str  # for its tensor split, as the report shows it
    slots: int | None = None  # the length of its first dim as stored, if that is a padded stack of layers

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def place(
    sharding: ShardingRules, trees: Sequence[PyTree], forward: Callable[[], Jaxpr] | None, is_stack: Sequence[bool]
) -> list[list[Placement]]:
    """The placement of each leaf of each of `trees`.

    Args:
        forward: Gives the model's jaxpr, whose first arguments are those leaves. It is called only if it is needed.
        is_stack: For each of those leaves, whether its first dim counts a pipeline's layers.
    """
    sizes, trees = sharding.sizes, shapes_of(list(trees))
    leaves = [pair for tree in trees for pair in named_leaves(tree)]

    # If no axis shards weights, ignore the annotations, so that a model annotated for another mesh still trains.
    annotations: list[jax.P | None] = [None] * len(leaves)
    if devices_on(WEIGHT_AXES, sizes) > 1:
        annotations = flax_support.annotations(trees, sharding.logical_rules or flax_support.ambient_logical_rules())
    stated = [_stated_split(name, x.shape, sharding.rules, annotations[i], sizes) for i, (name, x) in enumerate(leaves)]
    pinned = {i: _dim_sharded_by(MODEL, split[0]) for i, split in enumerate(stated) if split}

    if forward is not None and devices_on((FSDP, EXPERT, MODEL), sizes) > 1:
        inferred = read_splits(forward(), len(leaves), MODEL, sizes[MODEL], pinned)
        is_stated = any(_dim_sharded_by(EXPERT, split[0]) is not None for split in stated if split)
        if EXPERT in sizes and not is_stated:
            _check_experts(leaves, inferred, sizes)
    else:
        guesses = {} if pinned else _guess_splits({name: x.shape for name, x in leaves}, sizes[MODEL])
        reasons = {name: "by its name" if name in guesses else "no loss to read it from" for name, _ in leaves}
        inferred = [TensorSplit(guesses.get(name), frozenset(), reasons[name]) for name, _ in leaves]

    placements = iter(
        _place_leaf(sharding, name, x.shape, stated[i], inferred[i], is_stack[i]) for i, (name, x) in enumerate(leaves)
    )
    return [[next(placements) for _ in jax.tree.leaves(tree)] for tree in trees]


def _check_experts(leaves: Sequence[tuple[str, Any]], splits: Sequence[TensorSplit], sizes: Mapping[str, int]) -> None:
    counts = {
        name: x.shape[split.experts]
        for (name, x), split in zip(leaves, splits, strict=True)
        if split.experts is not None
    }
    if not counts:
        raise ValueError(
            f"expert={sizes[EXPERT]} splits experts, but no weight of the loss goes into jaxdist.experts or "
            f"jax.lax.ragged_dot. Call one of them on the experts' stacked weights, or use these devices for fsdp."
        )
    for name, count in counts.items():
        if count % devices_on((EXPERT, MODEL), sizes):
            mesh = describe_sizes({axis: sizes[axis] for axis in (EXPERT, MODEL)})
            largest_size = math.gcd(sizes[EXPERT], count // math.gcd(count, sizes[MODEL]))
            raise ValueError(
                f"{name} has {count} experts, which do not divide by {mesh}. Use expert={largest_size}, and give the "
                "other devices to fsdp."
            )


def _dim_sharded_by(axis: str, dims: AxesByDim) -> int | None:
    return next((dim for dim, axes in enumerate(dims) if axis in axes), None)


def _place_leaf(
    sharding: ShardingRules,
    name: str,
    shape: tuple[int, ...],
    stated: tuple[AxesByDim, str] | None,
    inferred: TensorSplit,
    is_stack: bool,
) -> Placement:
    sizes, layer_dims = sharding.sizes, inferred.scanned | ({0} if is_stack else set())
    dims, reason = stated or ([() for _ in shape], inferred.reason if sizes[MODEL] > 1 else "")
    if not stated and EXPERT in sizes and inferred.experts is not None:
        # If there is an `expert` axis, `model` shards by experts too. Their matmuls then need no collective.
        dims[inferred.experts], reason = (EXPERT, MODEL) if sizes[MODEL] > 1 else (EXPERT,), "by experts"
    elif not stated and sizes[MODEL] > 1 and inferred.dim is not None:
        dims[inferred.dim] = (MODEL,)
    slots = None
    if is_stack and sharding.chunks == 1:
        is_free = not dims[0] and not any(STAGE in axes for axes in dims)
        if sharding.pad_layers and is_free and shape[0] % sizes[STAGE]:
            slots, dims[0] = slots_for(shape[0], sizes[STAGE]), (STAGE,)
        dims = _add_axis(STAGE, dims, shape, sizes, among=[0])
    # A weight that cannot be stored on one stage is sharded over all of them, so that each still holds its share.
    dims = _shard_largest_dim(STAGE, dims, shape, sizes, layer_dims)
    state_dims = dims
    for axis in sharding.state_axes:
        state_dims = _shard_largest_dim(axis, state_dims, shape, sizes, layer_dims)
    spec = spec_of(state_dims if sharding.zero_stage == 3 else dims)
    return Placement(name, shape, spec, spec_of(state_dims), reason, slots)


def _shard_largest_dim(
    axis: str, dims: AxesByDim, shape: tuple[int, ...], sizes: Mapping[str, int], layer_dims: Collection[int] = ()
) -> AxesByDim:
    """`dims` with `axis` added to the largest unsharded dim that it divides, or else to one that is sharded already.

    The `layer_dims`, which count layers, come last, since a scan over a sharded dim gathers all the layers at once.
    """
    others = [d for d in range(len(shape)) if d not in layer_dims]
    with_fsdp = [d for d in others if axis == EXPERT and FSDP in dims[d]]  # One all-gather then serves both.
    for among in with_fsdp, [d for d in others if not dims[d]], others, list(layer_dims):
        dims = _add_axis(axis, dims, shape, sizes, among)
    return dims


def _add_axis(
    axis: str, dims: AxesByDim, shape: tuple[int, ...], sizes: Mapping[str, int], among: list[int]
) -> AxesByDim:
    """`dims` with `axis` added to the longest of the dims `among` that it divides. It is never added twice."""
    shard_length = {d: shape[d] // devices_on(dims[d], sizes) for d in among}
    divisible = [d for d in among if shard_length[d] and shard_length[d] % sizes[axis] == 0]
    if sizes[axis] == 1 or not divisible or any(axis in axes for axes in dims):
        return dims
    best = max(divisible, key=lambda d: (shard_length[d], d))
    return [(*axes, axis) if d == best else axes for d, axes in enumerate(dims)]


def dim_sharded_by_stage(shape: tuple[int, ...], stages: int) -> int | None:
    """The dim that `stage` shards in a weight outside the layers, unless a rule or another axis has taken it."""
    return _dim_sharded_by(STAGE, _shard_largest_dim(STAGE, [() for _ in shape], shape, {STAGE: stages}))


def without_stage_on_layers(spec: jax.P, shape: tuple[int, ...], sizes: Mapping[str, int]) -> jax.P:
    """The spec of stacked layers, with `stage` moved from their first dim to another, if one divides."""
    first, *others = dims_of(spec, len(shape))
    without_stage = [tuple(axis for axis in first if axis != STAGE), *others]
    return spec_of(_shard_largest_dim(STAGE, without_stage, shape, sizes, layer_dims=[0]))


_FEW_COUNTS = 4096


def place_state(sharding: ShardingRules, state: PyTree, params: Sequence[Placement]) -> list[Placement]:
    """The placement of each leaf of an optimizer's state, which follows its parameter as far as its shape allows.

    A leaf belongs to the parameter whose path is the end of its own, as `0/mu/dense/bias` does to `dense/bias`, or
    comes just before its last name, as for the `codes` and `scales` of a quantized moment. Optax's own
    `tree_map_params` would give Adafactor's factored moments the specs of whole matrices.
    """
    sizes, by_name, placements = sharding.sizes, {placement.name: placement for placement in params}, []
    for name, leaf in named_leaves(shapes_of(state)):
        parts, shape = name.split("/"), leaf.shape
        suffixes = ("/".join(path[start:]) for path in (parts, parts[:-1]) for start in range(len(path) + 1))
        owners = [by_name[suffix] for suffix in suffixes if suffix in by_name]
        dims = next(filter(None, (_dims_like(owner, shape, sizes) for owner in owners)), dims_of(jax.P(), len(shape)))
        dims = [axes if n % devices_on(axes, sizes) == 0 else () for n, axes in zip(shape, dims, strict=True)]
        if slots := next((p.slots for p in owners if p.shape[:1] == shape[:1]), None):
            dims = [(STAGE,), *(tuple(axis for axis in axes if axis != STAGE) for axes in dims[1:])]
        # A few counts that belong to no parameter are not worth the all-gather that reading them would take.
        for axis in sharding.state_axes if owners or leaf.size > _FEW_COUNTS else ():
            dims = _shard_largest_dim(axis, dims, shape, sizes)
        placements.append(Placement(name, shape, spec_of(dims), spec_of(dims), "", slots))
    return placements


def spec_for_replicas(spec: jax.P, shape: tuple[int, ...], sizes: Mapping[str, int], replicas: int) -> jax.P:
    """The spec of a leaf that is stored for each replica, from that of one replica's, which has this `shape`.

    JAX stores no array in unequal shards. So if `data` does not divide the replicas, it shards another dim.
    """
    if axis_of_replicas(sizes, replicas):
        return jax.P(DATA, *spec)
    return jax.P(None, *spec_of(_shard_largest_dim(DATA, dims_of(spec, len(shape)), shape, sizes)))


def _are_stripes(shape: tuple[int, ...], weight: tuple[int, ...]) -> bool:
    """Whether `shape` stacks equal parts of a weight, each with a share of one dim, as overlapped rounds keep them."""
    parts = ((*weight[:dim], -(-size // shape[0]), *weight[dim + 1 :]) for dim, size in enumerate(weight))
    return len(shape) > 1 and shape[1:] in parts


def _dims_like(weight: Placement, shape: tuple[int, ...], sizes: Mapping[str, int]) -> AxesByDim | None:
    """The sharding of a leaf that has the weight's dims, or its entries in blocks, or a scale for each block."""
    dims, size = dims_of(weight.state_spec, len(weight.shape)), math.prod(shape)
    is_factor = len(shape) < len(dims) and set(shape) <= {1, *weight.shape}
    if size and _are_stripes(shape, weight.shape) and shape[0] != weight.shape[0]:
        return [(), *dims]
    if not size or weight.size % size or is_factor:
        return dims if len(shape) == len(dims) else None
    if len(shape) == len(dims) and all(whole % n == 0 for whole, n in zip(weight.shape, shape, strict=True)):
        return dims
    # A scale stands for its block, which is a last dim or has shrunk to one entry.
    block_dim = shape.index(1) if 1 in shape else len(shape)
    blocked = [Dim(n) for n in (*shape[:block_dim], weight.size // size, *shape[block_dim + 1 :])]
    axes_of = {Dim(n): axes for n, axes in zip(weight.shape, dims, strict=True)}
    # Of the dims that a reshape makes out of others, only the outermost stays in contiguous pieces.
    outermost = {new[0]: sum(map(axes_of.__getitem__, old), ()) for old, new in matching_runs([*axes_of], blocked)}
    return [outermost.get(dim, ()) for dim in blocked[: len(shape)]]


def warn_of_unused_rules(sharding: ShardingRules, placements: Sequence[Placement]) -> None:
    names = [placement.name for placement in placements]
    for pattern, spec in sharding.rules:
        if names and not any(re.search(pattern, name) for name in names):
            warn(f"The rule ({pattern!r}, {spec}) matches no leaf. Paths look like {names[-1]!r}.")


def warn_of_replicated_leaves(sharding: ShardingRules, placements: Sequence[Placement]) -> None:
    """Warns of large leaves that stay replicated although the plan has an axis to shard them."""
    axes = {axis: size for axis, size in sharding.sizes.items() if size > 1 and axis in (*sharding.state_axes, MODEL)}
    only_model = axes.keys() == {MODEL}

    def is_left_replicated(leaf: Placement) -> bool:
        is_meant = only_model and leaf.reason.startswith(("rule", "annotation"))
        return leaf.size >= _LARGE and not is_meant and axes.keys().isdisjoint(jax.tree.leaves(tuple(leaf.state_spec)))

    replicated = sorted(filter(is_left_replicated, placements), key=lambda leaf: -leaf.size)
    if axes and 50 * sum(leaf.size for leaf in replicated) > sum(leaf.size for leaf in placements):
        mesh, leaf = describe_sizes(axes), replicated[0]
        more = ""
        if len(replicated) > 1:
            more = f" In all, {len(replicated)} large leaves stay whole; trainer.report says why."
        warn(
            f"{leaf.name} of shape {leaf.shape} stays whole under {mesh}: "
            f"{leaf.reason if only_model else 'no dim divides'}.{more} The results are right, but each device holds "
            f"a full copy. To save that memory, {_remedy(leaf, axes)}."
        )


def _remedy(leaf: Placement, axes: Mapping[str, int]) -> str:
    replicated: AxesByDim = [() for _ in leaf.shape]
    dims = _add_axis(MODEL, replicated, leaf.shape, {MODEL: axes.get(MODEL, 1)}, among=list(range(len(leaf.shape))))
    if not any(dims):
        return f"pad a dim to a multiple of {min(axes.values())}"
    pattern = re.sub(r"\d+", r"\\d+", re.escape(leaf.name))  # for all the layers
    entries = ", ".join(repr(entry) for entry in spec_of(dims))
    return f"use fsdp, or give the plan rules=[(r'^{pattern}$', jax.P({entries}))]"
