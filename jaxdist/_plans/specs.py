"""Where each weight lives. Tactics stack: what the user states, then tensor parallelism, then stages and FSDP."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxdist import _flax
from jaxdist._checks import warn
from jaxdist._plans.guess import guess_splits
from jaxdist._plans.layers import listed, pop_layers
from jaxdist._plans.rules import Dims, dims_of, spec_of, stated
from jaxdist._plans.tracing import Reading, read_splits
from jaxdist._trees import PyTree, named_leaves, shapes_of

if TYPE_CHECKING:
    from jaxdist._plans.plan import Plan

LARGE = 2**18  # elements; whole leaves this large are worth a warning, if together they are 2% of the model


@dataclasses.dataclass(frozen=True)
class Placement:
    name: str
    shape: tuple[int, ...]
    spec: jax.P
    state_spec: jax.P  # of its gradient and optimizer state; under ZeRO-1, only these are split over `fsdp`
    reason: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def place(
    plan: "Plan", trees: Sequence[PyTree], forward: Callable[..., Any] | None, blocks: str | None
) -> list[list[Placement]]:
    """The placement of each leaf of each of `trees`, which `forward(*trees)` uses and whose layers are at `blocks`."""
    sizes, trees = plan.mesh.shape, shapes_of(list(trees))
    leaves = [pair for tree in trees for pair in named_leaves(tree)]
    is_split, logical = plan.mesh.size > sizes["data"], plan.logical_rules or _flax.ambient_logical_rules()
    # With nothing to split, a model that was annotated for some other mesh should train all the same.
    notes = _flax.annotations(trees, logical) if is_split else [None] * len(leaves)
    given = [stated(name, x.shape, plan.rules, notes[i], sizes) for i, (name, x) in enumerate(leaves)]
    pinned = {i: next((d for d, axes in enumerate(g[0]) if "model" in axes), None) for i, g in enumerate(given) if g}

    if forward is not None and sizes["fsdp"] * sizes["model"] > 1:
        weights, treedef = jax.tree.flatten(trees)
        readings = read_splits(
            lambda flat: forward(*jax.tree.unflatten(treedef, flat)), weights, sizes["model"], pinned
        )
    else:
        guesses = {} if pinned else guess_splits({name: x.shape for name, x in leaves}, sizes["model"])
        why = "by its name", "no loss to read it from"
        readings = [Reading(guesses.get(name), frozenset(), why[name not in guesses]) for name, _ in leaves]

    stacks = [is_stack for tree in trees for is_stack in _stacks(tree, blocks)]
    each = zip(leaves, given, readings, stacks, strict=True)
    placed = iter([_place_leaf(plan, name, x.shape, g, reading, is_stack) for (name, x), g, reading, is_stack in each])
    return [[next(placed) for _ in jax.tree.leaves(tree)] for tree in trees]


def _stacks(tree: PyTree, blocks: str | None) -> list[bool]:
    """For each leaf, whether its first dim counts a pipeline's layers."""
    stacked = blocks is not None and listed(pop_layers(tree, blocks)[1]) is None
    prefix = f"{blocks}/".lstrip("/")
    return [stacked and x.ndim > 0 and f"{name}/".startswith(prefix) for name, x in named_leaves(tree)]


def _place_leaf(
    plan: "Plan", name: str, shape: tuple[int, ...], given: tuple[Dims, str] | None, reading: Reading, is_stack: bool
) -> Placement:
    sizes, layers = plan.mesh.shape, reading.scanned | ({0} if is_stack else set())
    dims, reason = given or ([() for _ in shape], reading.reason if sizes["model"] > 1 else "")
    if not given and sizes["model"] > 1 and reading.dim is not None:
        dims[reading.dim] = ("model",)
    if is_stack and plan.chunks == 1:
        dims = _add("stage", dims, shape, sizes, among=[0])
    # Whatever no stage can own outright is spread over all of them, so that each still holds its share.
    dims = _spread("stage", dims, shape, sizes, layers)
    state_dims = _spread("fsdp", dims, shape, sizes, layers)
    return Placement(name, shape, spec_of(state_dims if plan.zero_stage == 3 else dims), spec_of(state_dims), reason)


def _spread(axis: str, dims: Dims, shape: tuple[int, ...], sizes: Mapping[str, int], layers: Any = ()) -> Dims:
    """`dims` with `axis` on the largest free dim, or else on a split one.

    A dim that counts layers comes last, since a scan over it would gather all the layers at once.
    """
    others = [d for d in range(len(shape)) if d not in layers]
    for among in [d for d in others if not dims[d]], others, list(layers):
        dims = _add(axis, dims, shape, sizes, among)
    return dims


def _add(axis: str, dims: Dims, shape: tuple[int, ...], sizes: Mapping[str, int], among: list[int]) -> Dims:
    left = {d: shape[d] // math.prod(sizes[other] for other in dims[d]) for d in among}
    fitting = [d for d in among if left[d] and left[d] % sizes[axis] == 0]
    if sizes[axis] == 1 or not fitting or any(axis in axes for axes in dims):
        return dims
    best = max(fitting, key=lambda d: (left[d], d))
    return [(*axes, axis) if d == best else axes for d, axes in enumerate(dims)]


def state_specs(state: PyTree, params: Sequence[Placement], sizes: Mapping[str, int]) -> list[jax.P]:
    """A spec for each leaf of an optimizer's state: that of the parameter whose path ends its own, as far as it fits.

    Optax's own `tree_map_params` would give Adafactor's factored moments the specs of whole matrices.
    """
    by_name, specs = {placement.name: placement for placement in params}, []
    for name, leaf in named_leaves(shapes_of(state)):
        parts, shape = name.split("/"), leaf.shape
        owners = (by_name.get("/".join(parts[start:])) for start in range(len(parts) + 1))
        owner = next((p for p in owners if p and len(p.shape) == len(shape)), None)
        dims: Dims = dims_of(owner.state_spec if owner else jax.P(), len(shape))
        dims = [axes if n % math.prod(sizes[a] for a in axes) == 0 else () for n, axes in zip(shape, dims, strict=True)]
        specs.append(spec_of(_spread("fsdp", _spread("stage", dims, shape, sizes), shape, sizes)))
    return specs


def warn_of_unused_rules(plan: "Plan", placements: Sequence[Placement]) -> None:
    names = [placement.name for placement in placements]
    for pattern, spec in plan.rules:
        if names and not any(re.search(pattern, name) for name in names):
            warn(f"The rule ({pattern!r}, {spec}) matches no leaf. Paths look like {names[-1]!r}.")


def warn_of_whole_leaves(plan: "Plan", placements: Sequence[Placement]) -> None:
    axes = {axis: size for axis, size in plan.mesh.shape.items() if size > 1 and axis != "data"}
    only_model = axes.keys() == {"model"}

    def is_left_whole(leaf: Placement) -> bool:
        is_meant = only_model and leaf.reason.startswith(("rule", "annotation"))
        return leaf.size >= LARGE and not is_meant and axes.keys().isdisjoint(jax.tree.leaves(tuple(leaf.state_spec)))

    whole = sorted(filter(is_left_whole, placements), key=lambda leaf: -leaf.size)
    if axes and 50 * sum(leaf.size for leaf in whole) > sum(leaf.size for leaf in placements):
        mesh, leaf = " x ".join(f"{axis}={size}" for axis, size in axes.items()), whole[0]
        others = f" In all, {len(whole)} large leaves stay whole; trainer.report says why." if whole[1:] else ""
        warn(
            f"{leaf.name} of shape {leaf.shape} stays whole under {mesh}: "
            f"{leaf.reason if only_model else 'no dim divides'}.{others} The results are right, but each device holds "
            "a full copy. To save that memory, add a rule, use fsdp, or pad a dim so that it divides."
        )
