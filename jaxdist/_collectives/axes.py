"""Named axes, their types, and collectives that work over any mix of mesh axes and `vmap` axes.

Inside a checked `shard_map`, the `lax` collectives reject the axis of a `vmap`. The primitive behind `psum` does not.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import lax
from jax.extend.core import primitives

from jaxdist._common.checks import concrete
from jaxdist._common.trees import is_inexact, named_leaves

AxisName: TypeAlias = str | tuple[str, ...] | None
Axes: TypeAlias = tuple[str, ...]
T = TypeVar("T")

ONCE_EVERY = "once_every_"  # With its period, this names the scope around a branch that is seldom taken.


def as_axes(axis_name: AxisName) -> Axes:
    if axis_name is None:
        return ()
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"axis_name={axis_name!r} must be a name, a tuple of distinct names, or None for one worker.")
    return tuple(names)


def worker_count(axes: Axes) -> int:
    """The number of workers. Transformations ask for it first, so this is where an unbound axis is reported."""
    try:
        return math.prod(lax.axis_size(axis) for axis in axes)
    except NameError:
        bound = f" The mapped mesh axes are {mapped_axes()}." if mapped_axes() else ""
        raise NameError(
            f"axis_name={axes[0] if len(axes) == 1 else axes!r} is not bound here.{bound} Use the name that the "
            "enclosing pmap, shard_map or vmap gives its axis ('data' under jaxdist.distribute), or axis_name=None "
            "for a single worker."
        ) from None


def is_bound(axis: str) -> bool:
    """Whether an enclosing `shard_map`, `pmap` or `vmap` has this axis."""
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def mapped_axes() -> Axes:
    """The manual mesh axes, which an enclosing `shard_map` or `pmap` binds. The axes of `vmap` are not among them."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def compiler_axes() -> dict[str, int]:
    """The mesh axes over which the compiler may have sharded the arrays at hand, with their sizes."""
    mesh = jax.sharding.get_abstract_mesh()
    return {axis: size for axis, size in mesh.shape.items() if size > 1 and axis not in mesh.manual_axes}


def varying_axes(x: Any) -> frozenset[str]:
    """The mesh axes along which the type of `x` says that it may differ between devices."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def tracked_axes(axes: Axes) -> Axes:
    """The `axes` along which JAX tracks in types what varies: none under `pmap`, `vmap` or `check_vma=False`."""
    return tuple(axis for axis in axes if axis in mapped_axes() and varying_axes(lax.axis_index(axis)))


def vary(x: Any, axes: Iterable[str]) -> Any:
    """`x`, typed as varying over the checked `axes`, whether or not it already is."""
    missing = tuple(sorted(set(axes) - varying_axes(x)))
    return lax.pcast(x, missing, to="varying") if missing else x


def vary_like(tree: ArrayTree, like: ArrayTree) -> ArrayTree:
    """`tree`, typed as varying wherever `like` is, so that it can replace `like` in a scan's carry."""
    return jax.tree.map(lambda x, y: vary(x, varying_axes(y)), tree, like)


def axes_that_shard_model(tree: ArrayTree, workers: Axes) -> Axes:
    """The checked axes, besides those of the `workers`, along which some leaves vary and others do not.

    The devices along such an axis hold parts of one model, so they must agree on what affects all its leaves.
    """
    by_leaf = [varying_axes(x) for x in jax.tree.leaves(tree) if is_inexact(x)]
    of_some_leaf = {axis for axes in by_leaf for axis in axes}
    of_every_leaf = {axis for axis in of_some_leaf if all(axis in axes for axes in by_leaf)}
    return tuple(sorted(of_some_leaf - of_every_leaf - set(workers)))


def refuse_reduced(tree: ArrayTree, axes: Axes) -> None:
    """Raises if autodiff has already summed `tree` over the workers, as their mean would then be that sum."""
    tracked = {axis for axis in tracked_axes(axes) if lax.axis_size(axis) > 1}
    for name, leaf in named_leaves(tree) if tracked else ():
        if is_inexact(leaf) and (same := tuple(sorted(tracked - varying_axes(leaf)))):
            raise ValueError(
                f"The gradient {name or 'given'} is already reduced over {same}, but each worker must bring its own. "
                "Inside shard_map, jax.grad sums the gradients of replicated parameters, so the result would be "
                f"{worker_count(same)} times too large. Use jaxdist.value_and_grad(loss_fn, axis_name={axes!r})."
            )


def once_every(period: Any, due: jax.Array, run: Callable[[], T], skip: Callable[[], T]) -> T:
    """`run()` if it is `due`, else `skip()`. All workers must agree on `due`, or a collective in `run` deadlocks."""
    if concrete(period) == 1:
        return run()
    branches = [run, skip]
    if tracked_axes(mapped_axes()):  # then both branches must vary over the same axes
        types = jax.eval_shape(run), jax.eval_shape(skip)
        branches = [lambda fn=fn: vary_like(vary_like(fn(), types[0]), types[1]) for fn in branches]  # type: ignore[misc]
        # Under vmap, JAX masks what the branches close over with `due`. That must not change the types of those arrays.
        due = _without_varying_axes(due.astype(jnp.int32)) != 0
    # The scope's name reaches the compiled program, where the report reads how often this traffic flows.
    with jax.named_scope(f"{ONCE_EVERY}{concrete(period) or 1}"):
        return lax.cond(due, *branches)


def worker_index(axes: Axes) -> jax.Array:
    """This worker's index among all those on `axes`, with the first axis as the slowest."""
    index = jnp.zeros((), jnp.int32)
    for axis in axes:
        own = lax.axis_index(axis)
        # JAX types the index of a vmap as varying over an axis that the mesh lacks.
        index = index * lax.axis_size(axis) + (own if axis in mapped_axes() else _without_varying_axes(own))
    return index


def psum(x: Any, axes: Axes) -> Any:
    """`lax.psum` over any mix of mesh axes and `vmap` axes."""
    on_mesh = tuple(axis for axis in axes if axis in mapped_axes())
    if on_vmap := tuple(axis for axis in axes if axis not in on_mesh):
        x = vary(
            _without_varying_axes(primitives.psum_p.bind(x, axes=on_vmap, axis_index_groups=None)), varying_axes(x)
        )
    return lax.psum(x, on_mesh)


def _without_varying_axes(x: Any) -> jax.Array:
    """`x`, typed as the same on all devices. A raw `psum` over no axis changes the type and nothing else."""
    return primitives.psum_p.bind(x, axes=(), axis_index_groups=None)


def any_worker(flag: jax.Array, axes: Axes) -> jax.Array:
    return psum(flag.astype(jnp.int32), axes) > 0


def all_gather(x: jax.Array, axes: Axes) -> jax.Array:
    """Every worker's `x`, stacked on a new first dim."""
    shape = x.shape
    for axis in reversed(axes):
        if axis in mapped_axes() or not tracked_axes(mapped_axes()):
            to = "invarying" if tracked_axes((axis,)) else "varying"
            x = lax.all_gather(x, axis, to=to)
        else:
            own = jnp.arange(lax.axis_size(axis)) == worker_index((axis,))
            x = psum(jnp.where(jnp.expand_dims(own, range(1, x.ndim + 1)), x[None], 0), (axis,))
    return x.reshape(worker_count(axes), *shape)


def gathered_over(x: jax.Array, axes: set[str]) -> jax.Array:
    """`x`, which the compiler all-gathers along its `axes` in the type that it has, however the others shard it."""
    specs: dict[str, Any] = {"in_specs": jax.P(), "out_specs": jax.P()}
    return jax.shard_map(lax.optimization_barrier, axis_names=axes, check_vma=False, **specs)(x) if axes else x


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
