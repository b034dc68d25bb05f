"""Where each weight lives. Tactics stack: what the user states, then tensor parallelism, then stages and FSDP."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.tensor_splits import TensorSplit, read_splits
from jaxdist._common import flax_support
from jaxdist._common.checks import warn
from jaxdist._common.trees import PyTree, named_leaves, shapes_of
from jaxdist._plans.layers import slots_for
from jaxdist._plans.mesh import FSDP, MODEL, STAGE, WEIGHT_AXES, describe_sizes, devices_on
from jaxdist._plans.rules import Dims, Rules, dims_of, guess_splits, spec_of, stated_split

LARGE = 2**18  # elements; whole leaves this large are worth a warning, if together they are 2% of the model


class Tactics(NamedTuple):
    """The settings of a plan that decide where weights go."""

    sizes: Mapping[str, int]  # of the mesh's axes
    rules: Rules
    logical_rules: flax_support.LogicalRules
    zero_stage: int  # `fsdp` splits the optimizer's state from 1 on, and the parameters at 3
    chunks: int
    pad_layers: bool = False

    @property
    def state_axes(self) -> tuple[str, ...]:
        """The axes that are spread over whatever dim of an optimizer's state they divide."""
        return (STAGE, FSDP) if self.zero_stage else (STAGE,)


@dataclasses.dataclass(frozen=True)
class Placement:
    name: str
    shape: tuple[int, ...]
    spec: jax.P
    state_spec: jax.P  # of its gradient and optimizer state; under ZeRO-1, only these are split over `fsdp`
    reason: str
    slots: int | None = None  # the length of its first dim as stored, if that is a padded stack of layers

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def place(
    tactics: Tactics, trees: Sequence[PyTree], forward: Callable[[], Jaxpr] | None, is_stack: Sequence[bool]
) -> list[list[Placement]]:
    """The placement of each leaf of each of `trees`.

    Args:
        forward: Gives the model's jaxpr, whose first arguments are those leaves. It is called only if it is needed.
        is_stack: For each of those leaves, whether its first dim counts a pipeline's layers.
    """
    sizes, trees = tactics.sizes, shapes_of(list(trees))
    leaves = [pair for tree in trees for pair in named_leaves(tree)]

    # With nothing to split, a model that was annotated for some other mesh should train all the same.
    annotations: list[jax.P | None] = [None] * len(leaves)
    if devices_on(WEIGHT_AXES, sizes) > 1:
        annotations = flax_support.annotations(trees, tactics.logical_rules or flax_support.ambient_logical_rules())
    stated = [stated_split(name, x.shape, tactics.rules, annotations[i], sizes) for i, (name, x) in enumerate(leaves)]
    pinned = {i: _dim_split_by(MODEL, split[0]) for i, split in enumerate(stated) if split}

    if forward is not None and devices_on((FSDP, MODEL), sizes) > 1:
        inferred = read_splits(forward(), len(leaves), MODEL, sizes[MODEL], pinned)
    else:
        guesses = {} if pinned else guess_splits({name: x.shape for name, x in leaves}, sizes[MODEL])
        reasons = {name: "by its name" if name in guesses else "no loss to read it from" for name, _ in leaves}
        inferred = [TensorSplit(guesses.get(name), frozenset(), reasons[name]) for name, _ in leaves]

    placements = iter(
        _place_leaf(tactics, name, x.shape, stated[i], inferred[i], is_stack[i]) for i, (name, x) in enumerate(leaves)
    )
    return [[next(placements) for _ in jax.tree.leaves(tree)] for tree in trees]


def _dim_split_by(axis: str, dims: Dims) -> int | None:
    return next((dim for dim, axes in enumerate(dims) if axis in axes), None)


def _place_leaf(
    tactics: Tactics,
    name: str,
    shape: tuple[int, ...],
    stated: tuple[Dims, str] | None,
    inferred: TensorSplit,
    is_stack: bool,
) -> Placement:
    sizes, layers = tactics.sizes, inferred.scanned | ({0} if is_stack else set())
    dims, reason = stated or ([() for _ in shape], inferred.reason if sizes[MODEL] > 1 else "")
    if not stated and sizes[MODEL] > 1 and inferred.dim is not None:
        dims[inferred.dim] = (MODEL,)
    slots = None
    if is_stack and tactics.chunks == 1:
        is_free = not dims[0] and not any(STAGE in axes for axes in dims)
        if tactics.pad_layers and is_free and shape[0] % sizes[STAGE]:
            slots, dims[0] = slots_for(shape[0], sizes[STAGE]), (STAGE,)
        dims = _add(STAGE, dims, shape, sizes, among=[0])
    # Whatever no stage can own outright is spread over all of them, so that each still holds its share.
    dims = _spread(STAGE, dims, shape, sizes, layers)
    state_dims = _spread(FSDP, dims, shape, sizes, layers) if tactics.zero_stage else dims
    spec = spec_of(state_dims if tactics.zero_stage == 3 else dims)
    return Placement(name, shape, spec, spec_of(state_dims), reason, slots)


def _spread(
    axis: str, dims: Dims, shape: tuple[int, ...], sizes: Mapping[str, int], layers: Collection[int] = ()
) -> Dims:
    """`dims` with `axis` on the largest free dim, or else on a split one.

    A dim that counts layers comes last, since a scan over it would gather all the layers at once.
    """
    others = [d for d in range(len(shape)) if d not in layers]
    for among in [d for d in others if not dims[d]], others, list(layers):
        dims = _add(axis, dims, shape, sizes, among)
    return dims


def _add(axis: str, dims: Dims, shape: tuple[int, ...], sizes: Mapping[str, int], among: list[int]) -> Dims:
    """`dims` with `axis` on the longest of the dims `among` that it divides, if there is one."""
    left = {d: shape[d] // devices_on(dims[d], sizes) for d in among}
    fitting = [d for d in among if left[d] and left[d] % sizes[axis] == 0]
    if sizes[axis] == 1 or not fitting or any(axis in axes for axes in dims):
        return dims
    best = max(fitting, key=lambda d: (left[d], d))
    return [(*axes, axis) if d == best else axes for d, axes in enumerate(dims)]


def dim_to_spread(shape: tuple[int, ...], stages: int) -> int | None:
    """The dim of a weight outside the layers that the stages split, unless a rule or another axis has taken it."""
    return _dim_split_by(STAGE, _spread(STAGE, [() for _ in shape], shape, {STAGE: stages}))


def without_stage_on_layers(spec: jax.P, shape: tuple[int, ...], sizes: Mapping[str, int]) -> jax.P:
    """The spec of stacked layers, with `stage` moved from their first dim to another, if one divides."""
    first, *others = dims_of(spec, len(shape))
    return spec_of(_spread(STAGE, [tuple(axis for axis in first if axis != STAGE), *others], shape, sizes, layers=[0]))


def place_state(tactics: Tactics, state: PyTree, params: Sequence[Placement]) -> list[Placement]:
    """Each leaf of an optimizer's state goes with the parameter whose path ends its own, as far as its shape allows.

    Optax's own `tree_map_params` would give Adafactor's factored moments the specs of whole matrices.
    """
    sizes, by_name, placements = tactics.sizes, {placement.name: placement for placement in params}, []
    for name, leaf in named_leaves(shapes_of(state)):
        parts, shape = name.split("/"), leaf.shape
        owners = [p for start in range(len(parts) + 1) if (p := by_name.get("/".join(parts[start:])))]
        owner = next((p for p in owners if len(p.shape) == len(shape)), None)
        dims: Dims = dims_of(owner.state_spec if owner else jax.P(), len(shape))
        dims = [axes if n % devices_on(axes, sizes) == 0 else () for n, axes in zip(shape, dims, strict=True)]
        if slots := next((p.slots for p in owners if p.shape[:1] == shape[:1]), None):
            dims = [(STAGE,), *(tuple(axis for axis in axes if axis != STAGE) for axes in dims[1:])]
        for axis in tactics.state_axes:
            dims = _spread(axis, dims, shape, sizes)
        placements.append(Placement(name, shape, spec_of(dims), spec_of(dims), "", slots))
    return placements


def warn_of_unused_rules(tactics: Tactics, placements: Sequence[Placement]) -> None:
    names = [placement.name for placement in placements]
    for pattern, spec in tactics.rules:
        if names and not any(re.search(pattern, name) for name in names):
            warn(f"The rule ({pattern!r}, {spec}) matches no leaf. Paths look like {names[-1]!r}.")


def warn_of_whole_leaves(tactics: Tactics, placements: Sequence[Placement]) -> None:
    axes = {axis: size for axis, size in tactics.sizes.items() if size > 1 and axis in (*tactics.state_axes, MODEL)}
    only_model = axes.keys() == {MODEL}

    def is_left_whole(leaf: Placement) -> bool:
        is_meant = only_model and leaf.reason.startswith(("rule", "annotation"))
        return leaf.size >= LARGE and not is_meant and axes.keys().isdisjoint(jax.tree.leaves(tuple(leaf.state_spec)))

    whole = sorted(filter(is_left_whole, placements), key=lambda leaf: -leaf.size)
    if axes and 50 * sum(leaf.size for leaf in whole) > sum(leaf.size for leaf in placements):
        mesh, leaf = describe_sizes(axes), whole[0]
        others = f" In all, {len(whole)} large leaves stay whole; trainer.report says why." if whole[1:] else ""
        warn(
            f"{leaf.name} of shape {leaf.shape} stays whole under {mesh}: "
            f"{leaf.reason if only_model else 'no dim divides'}.{others} The results are right, but each device holds "
            "a full copy. To save that memory, add a rule, use fsdp, or pad a dim so that it divides."
        )
