"""Where a model's repeated layers are in its pytree, and how a pipeline stores a stack of them.

A stack may be padded with empty slots at its end, so that each stage can hold its own layers. JAX shards an argument
only in equal parts, but within a program XLA shards 30 layers over 4 stages as 8, 8, 8 and 6. A stack of 32 slots has
its layers on just the same devices. So removing the padding and adding it back moves nothing between devices.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._common.trees import PyTree, is_key, named_leaves, path_name, shapes_of, with_leaves


class LayerNames(NamedTuple):
    """Where a model's layers are in its state.

    Attributes:
        depth: The number of layers.
        stacks: The leaves whose first dim counts the layers, such as `"params/blocks/w"`. A list of layers has none.
        is_guess: Whether this was guessed from the shapes, because the loss could not be traced yet.
    """

    depth: int
    stacks: frozenset[str]
    is_guess: bool = False


def stacks_at(path: str, trees: Mapping[str, PyTree]) -> frozenset[str]:
    """The names of the stacked leaves at `path` in each of `trees`, which are `params` and the like."""
    stacked = {field: tree for field, tree in trees.items() if as_list_of_layers(pop_layers(tree, path)[1]) is None}
    prefixes = tuple(f"{field}/{path}".rstrip("/") + "/" for field in stacked)
    return frozenset(name for name, _ in named_leaves(stacked) if f"{name}/".startswith(prefixes))


def guess_stacks(trees: Mapping[str, PyTree], stages: int) -> LayerNames | None:
    """Guesses the stacked layers in `trees` from their shapes alone, for when the loss cannot be traced yet.

    The guess is the largest subtree whose leaves all have the same first dim and at least one more dim, and of which
    some are stacks of matrices. A subtree with numbered siblings is ruled out: `layers/0/experts` beside
    `layers/1/experts` is a stack of experts, not of layers.
    """
    subtrees: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, x in named_leaves(shapes_of(dict(trees))):
        parts = name.split("/")[1:]
        for path in ("/".join(parts[:length]) for length in range(len(parts) + 1)):
            subtrees[path][name] = x

    def is_stacked(path: str, leaves: dict[str, Any]) -> bool:
        ranks, lengths = [x.ndim for x in leaves.values()], {x.shape[:1] for x in leaves.values()}
        has_siblings = re.search(r"\d", path) and sum(_unnumbered(path) == _unnumbered(other) for other in subtrees) > 1
        return (
            min(ranks) > 1 and max(ranks) > 2 and len(lengths) == 1 and min(lengths)[0] >= stages and not has_siblings
        )

    found = [leaves for path, leaves in subtrees.items() if is_stacked(path, leaves)]
    if not found:
        return None
    largest = max(found, key=lambda leaves: sum(x.size for x in leaves.values()))
    return LayerNames(len(next(iter(largest.values()))), frozenset(largest), is_guess=True)


def _unnumbered(path: str) -> str:
    return re.sub(r"\d+", "", path)


def pop_layers(tree: PyTree, path: str) -> tuple[PyTree, PyTree]:
    """`tree` without the subtree at the `/`-joined `path`, and that subtree, or None if there is none."""
    if not path:
        return None, tree
    name, _, rest = path.partition("/")
    if isinstance(tree, Mapping):
        for key in tree:
            if str(key) == name:
                left, layers = pop_layers(tree[key], rest)
                others = {k: left if k == key else v for k, v in tree.items() if rest or k != key}
                return type(tree)(others), layers  # type: ignore[call-arg]
        return tree, None
    children, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    for index, (key, child) in enumerate(children):
        if path_name(key) == name:
            left, layers = pop_layers(child, rest)
            return jax.tree.unflatten(treedef, [left if i == index else x for i, (_, x) in enumerate(children)]), layers
    return tree, None


def as_list_of_layers(layers: PyTree) -> list[PyTree] | None:
    """The layers as a list if they are given one by one, or None if they are stacked."""
    if isinstance(layers, Mapping) and layers and all(str(key).isdigit() for key in layers):  # as NNX holds a list
        return [layers[key] for key in sorted(layers, key=int)]
    # A tuple of arrays is more likely one stack of weights and one of biases.
    if type(layers) is tuple and not jax.tree_util.all_leaves(layers):
        structures = [jax.tree.flatten(shapes_of(layer)) for layer in layers]
        return list(layers) if all(structure == structures[0] for structure in structures) else None
    return layers if isinstance(layers, list) else None


@dataclasses.dataclass(frozen=True)
class Padding:
    """Which leaves of a state are padded.

    Attributes:
        names: Their `/`-joined paths.
        layers: The length of their dim of layers in the user's shapes.
        slots: Its length as stored.
    """

    names: frozenset[str] = frozenset()
    layers: int = 0
    slots: int = 0

    def __bool__(self) -> bool:
        return bool(self.names)

    def added(self, tree: PyTree, per_replica: Collection[str] = ()) -> PyTree:
        """`tree` as it is stored. The leaves in `per_replica` have a dim of replicas before that of the layers."""
        return self._map(tree, lambda name, x: resized(x, self.slots, int(name in per_replica)))

    def removed(self, tree: PyTree, per_replica: Collection[str] = ()) -> PyTree:
        """`tree` in the user's shapes."""
        return self._map(tree, lambda name, x: resized(x, self.layers, int(name in per_replica)))

    def _map(self, tree: PyTree, fn: Callable[[str, Any], Any]) -> PyTree:
        if not self:
            return tree
        return with_leaves(tree, [fn(name, x) if name in self.names else x for name, x in named_leaves(tree)])


def slots_for(layers: int, stages: int) -> int:
    """The length of a padded stack: `layers`, rounded up to a multiple of `stages`."""
    return -(-layers // stages) * stages


def resized(x: Any, length: int, dim: int = 0, lead: int = 0) -> Any:
    """An array or a `ShapeDtypeStruct` with `dim` truncated, or padded with zeros, to `length`.

    Its entries then start at `lead`.
    """
    missing = length - x.shape[dim]
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((*x.shape[:dim], length, *x.shape[dim + 1 :]), x.dtype) if missing else x
    if missing <= 0 and not lead:
        return x[(slice(None),) * dim + (slice(length),)] if missing else x
    if is_key(x):
        return jax.random.wrap_key_data(resized(jax.random.key_data(x), length, dim, lead), impl=jax.random.key_impl(x))
    widths = [(lead, missing - lead, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
