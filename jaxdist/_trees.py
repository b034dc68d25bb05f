"""Small pytree helpers that every layer uses."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

PyTree: TypeAlias = Any


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A key path joined with `/`, without the `.value` under which Flax's boxes and variables keep their array."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    return [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def with_leaves(tree: PyTree, leaves: Iterable[Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def dtype_of(x: Any) -> Any:
    return x.dtype if hasattr(x, "dtype") else jnp.result_type(x)


def is_inexact(x: Any) -> bool:
    """Whether a leaf can carry a gradient: floating or complex, and not empty."""
    return jnp.issubdtype(dtype_of(x), jnp.inexact) and 0 not in jnp.shape(x)


def widen(x: Any) -> jax.Array:
    """`x` in at least float32, the narrowest type in which sums are safe."""
    return jnp.asarray(x, jnp.promote_types(dtype_of(x), jnp.float32))


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x if dtype_of(x) == dtype_of(y) else jnp.asarray(x, dtype_of(y)), tree, like)


def select(condition: Any, chosen: PyTree, other: PyTree) -> PyTree:
    """`chosen` where a scalar `condition` holds, else `other`. Unlike a product with zero, it stops a NaN."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, other)


def all_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree) if is_inexact(x)], bool).all()


def nodes_of(kind: Any, tree: PyTree) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    return [x for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind)) if isinstance(x, kind)]


def shapes_of(tree: PyTree) -> PyTree:
    """`tree` with each leaf reduced to its shape and dtype."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.dtypes.canonicalize_dtype(dtype_of(x), True)), tree
    )


def nbytes(x: Any) -> int:
    return int(x.size) * int(x.dtype.itemsize)


def floats(tree: PyTree) -> list[Any]:
    """The leaves that can carry a gradient."""
    return [x for x in jax.tree.leaves(tree) if is_inexact(x)]


def with_floats(tree: PyTree, new: Iterable[Any]) -> PyTree:
    """`tree`, with `new` in place of `floats(tree)`."""
    supply = iter(new)
    return jax.tree.map(lambda x: next(supply) if is_inexact(x) else x, tree)


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)


def is_key(x: Any) -> bool:
    return jnp.issubdtype(dtype_of(x), jax.dtypes.prng_key)
