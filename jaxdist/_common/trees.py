"""Small helpers for pytrees and their leaves, beyond those of `jax.tree` and `optax.tree`."""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

# A pytree whose leaves need not be arrays, or whose containers are the user's own. All others are an `ArrayTree`.
PyTree: TypeAlias = Any


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A key path joined with `/`, without the `.value` under which Flax's boxes and variables keep their array."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """The leaves of `tree`, each with its `path_name`."""
    return [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def with_leaves(tree: PyTree, leaves: Iterable[Any]) -> PyTree:
    """A pytree with the structure of `tree`, and these leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def holds(tree: PyTree, kind: type | tuple[type, ...]) -> bool:
    """Whether a node of `tree`, at any depth, is of this type."""
    return any(isinstance(x, kind) for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind)))


def dtype_of(x: Any) -> Any:
    return x.dtype if hasattr(x, "dtype") else jnp.result_type(x)


def _shape_of(x: Any) -> tuple[int, ...]:
    return x.shape if hasattr(x, "shape") else jnp.shape(x)


_is_subdtype = functools.cache(jnp.issubdtype)  # It is asked many times for every leaf.


def is_inexact(x: Any) -> bool:
    """Whether a leaf can carry a gradient: floating or complex, and not empty."""
    return _is_subdtype(dtype_of(x), jnp.inexact) and 0 not in _shape_of(x)


def is_key(x: Any) -> bool:
    return _is_subdtype(dtype_of(x), jax.dtypes.prng_key)


def is_threefry(key: Any) -> bool:
    """Whether `key` is a key of JAX's default generator."""
    return dtype_of(key) == jax.random.key_dtype("threefry2x32")


def upcast(x: Any) -> jax.Array:
    """`x` in at least float32, the narrowest type in which sums are safe."""
    return jnp.asarray(x, jnp.promote_types(dtype_of(x), jnp.float32))


def weight_dtype(tree: ArrayTree) -> Any:
    """The type for a weight on the floats in `tree`: float64 if one of them is that precise, and else float32."""
    is_double = any(jnp.finfo(dtype_of(x)).bits == 64 for x in floats(tree))
    return jax.dtypes.canonicalize_dtype(jnp.float64 if is_double else jnp.float32)


def cast_like(tree: ArrayTree, like: ArrayTree) -> PyTree:
    """As `optax.tree.cast_like`, but leaves may also be Python numbers or random keys."""
    return jax.tree.map(lambda x, y: x if dtype_of(x) == dtype_of(y) else jnp.asarray(x, dtype_of(y)), tree, like)


def all_finite(tree: ArrayTree) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in floats(tree)], bool).all()


def shapes_of(tree: ArrayTree) -> PyTree:
    """`tree` with each leaf reduced to its shape and dtype."""

    def shape_of(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(dtype_of(x), allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(_shape_of(x), dtype)

    return jax.tree.map(shape_of, tree)


def nbytes(x: Any) -> int:
    return int(x.size) * int(x.dtype.itemsize)


def floats(tree: ArrayTree) -> list[Any]:
    """The leaves that can carry a gradient."""
    return [x for x in jax.tree.leaves(tree) if is_inexact(x)]


def with_floats(tree: ArrayTree, new: Iterable[Any]) -> PyTree:
    """`tree`, with `new` in place of `floats(tree)`."""
    supply = iter(new)
    return jax.tree.map(lambda x: next(supply) if is_inexact(x) else x, tree)


def row(tree: ArrayTree, index: Any) -> PyTree:
    """Entry `index` along the first dim of every leaf. The index may be traced, or negative."""
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index % len(x), keepdims=False), tree)


def lowest(dtype: Any) -> np.ndarray:
    """The smallest value of this type, which for floats is minus infinity."""
    if jnp.issubdtype(dtype, jnp.bool):
        return np.asarray(False)
    return np.asarray(jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf, dtype)


def is_concrete_array(x: Any) -> bool:
    """Whether `x` is a JAX array with buffers of its own, and not a tracer."""
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def is_offloaded(x: Any) -> bool:
    """Whether `x` is a JAX array in the host's memory."""
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def on_device(x: Any) -> Any:
    """`x` in the device's memory. An offloaded array is fetched, and any other is returned as it is."""
    return jax.device_put(x, jax.memory.Space.Device) if is_offloaded(x) else x
