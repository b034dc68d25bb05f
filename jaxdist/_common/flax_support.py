"""All that the library knows about Flax.

Flax is slow to import, and no pytree can hold its types before the user has imported it, so it is never imported here.
"""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from jaxdist._common.trees import PyTree, path_name

LogicalRules: TypeAlias = Sequence[tuple[str, Any]]


def _class_if_imported(module: str, name: str) -> Any:
    """A Flax class. If its module has not been imported, the empty tuple, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def _is_partitioned(x: Any) -> bool:
    return isinstance(x, _class_if_imported("flax.core.meta", "Partitioned"))


def _is_box(x: Any) -> bool:
    """Whether `x` is a Linen `Partitioned` or an NNX variable, which wrap an array with its metadata."""
    return _is_partitioned(x) or isinstance(x, _class_if_imported("flax.nnx", "Variable"))


def ambient_logical_rules() -> LogicalRules:
    """The rules of an enclosing `flax.linen.logical_axis_rules`."""
    spmd = sys.modules.get("flax.core.spmd")
    return tuple(spmd.get_logical_axis_rules()) if spmd else ()


def annotations(tree: PyTree, rules: LogicalRules) -> list[jax.P | None]:
    """For each leaf, the spec in its Linen box or NNX variable, with logical names resolved."""
    return [
        _annotation(node, rules) if _is_box(node) else None
        for node in jax.tree.leaves(tree, is_leaf=_is_box)
        for _ in jax.tree.leaves(node)
    ]


def _annotation(box: Any, rules: LogicalRules) -> jax.P | None:
    if _is_partitioned(box):
        names, own = box.names, getattr(box, "rules", None)
    else:
        names, own = (box.get_metadata().get(name) for name in ("out_sharding", "sharding_rules"))
    rules, is_logical = (*(own or ()), *rules), hasattr(box, "rules")
    if names is None or (is_logical and not rules):
        return None
    names = tuple(getattr(names, "spec", names))
    # Flax's manual calls a scanned dim "layers". Any other name without a rule is logical, or else a mesh axis.
    known = {"layers", *(name for name, _ in rules)}
    entries = [None if is_logical or name in known else name for name in names]
    for name, axes in rules:  # as in Flax, earlier rules take their axes first
        taken = jax.tree.leaves(entries)
        if name in names and name in known and not any(axis in taken for axis in jax.tree.leaves(axes)):
            entries[names.index(name)] = axes
            known.remove(name)
    return jax.P(*entries)


def for_model(tree: PyTree, key: jax.Array | None) -> PyTree:
    """A copy of `tree` for one call of the user's function.

    Its NNX variables belong to the current trace, so they may be changed. Its NNX random streams follow `key`, so
    that each replica has its own dropout masks. Its Linen boxes leave placement to the plan.
    """
    rng_key = _class_if_imported("flax.nnx", "RngKey")

    def prepare(node: Any) -> Any:
        if _is_partitioned(node):
            return _box_without_constraint()(node.value, node.names)
        if isinstance(node, rng_key) and key is not None:
            return jax.tree.map(lambda stream: _fold_key_into(stream, key), node)
        return jax.tree.map(lambda x: x, node)

    return jax.tree.map(prepare, tree, is_leaf=_is_box)


def held_in(kind: str, tree: PyTree) -> set[str]:
    """The names of the leaves inside NNX variables of the class that `kind` names, such as `BatchStat`."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_box)
    return {path_name(path) for path, node in nodes if isinstance(node, _class_if_imported("flax.nnx", kind))}


def is_overwritten(name: str) -> bool:
    """Whether a parameter is a statistic of Flax's float8 layers. Its "gradient" is its new value, a maximum."""
    return "_overwrite_with_gradient" in name.split("/")


def _fold_key_into(stream: jax.Array, key: jax.Array) -> jax.Array:
    if stream.ndim:
        return jax.vmap(_fold_key_into, (0, None))(stream, key)
    return functools.reduce(jax.random.fold_in, jax.random.bits(key, (2,), "uint32"), stream)


@functools.cache
def _box_without_constraint() -> Any:
    """A subclass of Linen's `Partitioned` that applies no sharding constraint when it is unboxed."""

    class Unconstrained(_class_if_imported("flax.core.meta", "Partitioned")):  # type: ignore[misc]
        def unbox(self, apply_constraint: bool = False) -> Any:
            return self.value

    return Unconstrained


def deferred_sharding() -> contextlib.AbstractContextManager[Any]:
    """While a model is built, keeps NNX from sharding it over a mesh of its own."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.use_eager_sharding(False) if nnx else contextlib.nullcontext()
