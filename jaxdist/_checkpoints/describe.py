"""From a pytree to the leaves of a manifest, and back."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from jaxdist._checkpoints.manifest import Leaf, check_names
from jaxdist._training.state import TrainState
from jaxdist._transforms.accumulate import Window
from jaxdist._transforms.sync import BroadcastState, RootState
from jaxdist._trees import PyTree, dtype_of, path_name


def describe(tree: PyTree, per_replica: frozenset[str] = frozenset()) -> list[Leaf]:
    """The leaves of `tree`, in order, each with the way in which its replicas merge."""
    leaves = []

    def add(path: KeyPath, x: Any, **merge: Any) -> None:
        name = path_name(path)
        shape = list(jnp.shape(x))[name in per_replica :]
        leaves.append(Leaf(name, _parts(path), shape, str(_dtype(x)), name in per_replica, **merge))

    root = None
    for path, node in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, RootState | BroadcastState | Window)):
        if isinstance(node, RootState | BroadcastState):
            # Between the two, the other replicas step their optimizer on zeros.
            root = node.root if isinstance(node, RootState) else None
        elif isinstance(node, Window):
            for inner, x in jax.tree.leaves_with_path(node):
                mean = inner[0] == jax.tree_util.GetAttrKey("mean")
                weight = f"{path_name(path)}/weight" if mean else None
                add((*path, *inner), x, root=root, weighted_by=weight, additive=not mean and root is None)
        else:
            add(path, node, root=root if path[0] == jax.tree_util.GetAttrKey("opt_state") else None)
    check_names(leaves)
    return leaves


def replica_count(state: TrainState) -> int:
    if not isinstance(state, TrainState):
        raise TypeError(f"Expected a state from trainer.init or trainer.step, but got a {type(state).__name__}.")
    for path, x in jax.tree.leaves_with_path(state):
        if path_name(path) in state.per_replica:
            return x.shape[0]
    sharding = getattr(state.step, "sharding", None)
    return sharding.mesh.shape.get("data", 1) if isinstance(sharding, jax.NamedSharding) else 1


def nest(leaves: Sequence[Leaf], arrays: Iterable[jax.Array]) -> PyTree:
    """Dicts and lists with each array at its leaf's path, less the path's first key."""

    def build(entries: list[tuple[list[Any], jax.Array]]) -> PyTree:
        if not entries or not entries[0][0]:
            return entries[0][1] if entries else None
        is_sequence = isinstance(entries[0][0][0], list)
        groups: dict[Any, list[tuple[list[Any], jax.Array]]] = {}
        for (key, *rest), array in entries:
            groups.setdefault(key[0] if is_sequence else key, []).append((rest, array))
        if is_sequence:
            return [build(groups.get(index, [])) for index in range(max(groups) + 1)]
        return {key: build(group) for key, group in groups.items()}

    return build([(leaf.path[1:], array) for leaf, array in zip(leaves, arrays, strict=True)])


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype_of(x), allow_extended_dtype=True)


def _parts(path: KeyPath) -> list[Any]:
    def part(key: Any) -> Any:
        if isinstance(key, jax.tree_util.SequenceKey):
            return [key.idx]
        return key.key if type(getattr(key, "key", None)) is int else jax.tree_util.keystr((key,), simple=True)

    boxed = path[-1] == jax.tree_util.GetAttrKey("value")
    return [part(key) for key in (path[:-1] if boxed else path)]
