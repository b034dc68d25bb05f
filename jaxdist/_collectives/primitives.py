"""Collectives that work over any mix of mesh axes and `vmap` axes.

Inside a checked `shard_map`, the `lax` collectives reject the axis of a `vmap`. The primitive behind `psum` does not.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxdist._collectives.axes import Axes, checked, mapped_axes, vary, varying, worker_count


def worker_index(axes: Axes) -> jax.Array:
    index = jnp.zeros((), jnp.int32)
    for axis in axes:
        own = lax.axis_index(axis)
        # JAX types the index of a vmap as varying over an axis that the mesh lacks.
        index = index * lax.axis_size(axis) + (own if axis in mapped_axes() else _untyped(own))
    return index


def psum(x: Any, axes: Axes) -> Any:
    on_mesh = tuple(axis for axis in axes if axis in mapped_axes())
    if on_vmap := tuple(axis for axis in axes if axis not in on_mesh):
        x = vary(_untyped(primitives.psum_p.bind(x, axes=on_vmap, axis_index_groups=None)), varying(x))
    return lax.psum(x, on_mesh)


def _untyped(x: Any) -> jax.Array:
    """`x` without varying axes: an unchecked sum over no axis."""
    return primitives.psum_p.bind(x, axes=(), axis_index_groups=None)


def any_worker(flag: jax.Array, axes: Axes) -> jax.Array:
    return psum(flag.astype(jnp.int32), axes) > 0


def all_gather(x: jax.Array, axes: Axes) -> jax.Array:
    """Every worker's `x`, stacked on a new first dim."""
    shape = x.shape
    for axis in reversed(axes):
        if axis in mapped_axes() or not checked(mapped_axes()):
            x = lax.all_gather(x, axis, to="invarying" if checked((axis,)) else "varying")
        else:
            own = jnp.arange(lax.axis_size(axis)) == worker_index((axis,))
            x = psum(jnp.where(jnp.expand_dims(own, range(1, x.ndim + 1)), x[None], 0), (axis,))
    return x.reshape(worker_count(axes), *shape)


def all_to_all(x: jax.Array, axes: Axes) -> jax.Array:
    """Sends `x[i]` to worker i, and returns what each worker sent here."""
    shape = x.shape
    x = x.reshape(*map(lax.axis_size, axes), -1)
    for dim, axis in enumerate(axes):
        if axis in mapped_axes():
            x = lax.all_to_all(x, axis, dim, dim, tiled=True)
        else:  # nothing is sent under vmap, whose own all-to-all mishandles an unbatched operand
            own = lax.dynamic_index_in_dim(all_gather(x, (axis,)), worker_index((axis,)), dim + 1, keepdims=False)
            x = jnp.moveaxis(own, 0, dim)
    return x.reshape(shape)
