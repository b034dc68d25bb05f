"""The body of a user's `shard_map`, in a form that runs under a `vmap` which stands in for one of its axes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxdist._analysis.jaxprs import Jaxpr, as_function, named_axes
from jaxdist._analysis.primitives import Collective, describe
from jaxdist._passes.rewrite import Bind, Wrapper, replace_equations, replace_types, rewrite
from jaxdist._plans.mesh import DATA, devices_on


def body_function(body: Jaxpr, sizes: Mapping[str, int]) -> Callable[..., list[jax.Array]]:
    """`body` for an unchecked `shard_map`, in which this must be called."""
    return as_function(rewrite(_unchecked(body), [functools.partial(_axis_by_axis, sizes)], axis_env=()))


def _unchecked(body: Jaxpr) -> Jaxpr:
    """`body` as if it had been traced with `check_vma=False`. The checks have passed, and would reject our `vmap`."""
    return replace_types(replace_equations(body, _unchecked_equation), _unvarying)


def _unchecked_equation(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    match eqn.primitive.name:
        case "pvary":
            return eqn.replace(primitive=primitives.copy_p, params={})
        case "psum_invariant":
            return eqn.replace(primitive=primitives.psum_p, params=eqn.params | {"axis_index_groups": None})
        case "all_gather_invariant":
            return eqn.replace(primitive=primitives.all_gather_p, params=eqn.params | {"axis_index_groups": None})
    return None


def _unvarying(aval: Any) -> Any:
    axes = getattr(aval, "manual_axis_type", None)
    return aval.update(manual_axis_type=axes.update(varying=frozenset())) if axes and axes.varying else aval


def _axis_by_axis(sizes: Mapping[str, int], eqn: core.JaxprEqn) -> Wrapper | None:
    """`vmap` can take its own axis out of a sum, but not out of other collectives over several axes.

    Axes of size 1 are left out, as XLA rejects a collective over one in a partly manual `shard_map`.
    """
    named = named_axes(eqn)
    axes = tuple(axis for axis in named if sizes.get(axis) != 1)
    needs_parting = DATA in named and len(named) > 1
    if (axes == named and not needs_parting) or eqn.params.get("axis_index_groups"):
        return None

    def reduce(bind: Bind, *operands: jax.Array, **params: Any) -> Any:
        return bind(*operands, **params | {"axes": axes})

    def gather(bind: Bind, x: jax.Array, *, all_gather_dimension: int, tiled: bool, **_: Any) -> jax.Array:
        return _gathered(x if tiled else jnp.expand_dims(x, all_gather_dimension), axes, all_gather_dimension)

    def scatter(bind: Bind, x: jax.Array, *, scatter_dimension: int, tiled: bool, **_: Any) -> jax.Array:
        for axis in axes:
            x = lax.psum_scatter(x, axis, scatter_dimension=scatter_dimension, tiled=True)
        return jnp.copy(x) if tiled else x.squeeze(scatter_dimension)

    def permute(bind: Bind, x: jax.Array, *, perm: Any, **_: Any) -> jax.Array:
        sources = np.full(devices_on(axes, sizes), -1)
        for source, target in perm:
            sources[target] = source
        source = jnp.asarray(sources)[lax.axis_index(axes) if axes else 0]
        return jnp.where(source >= 0, _gathered(x[None], axes, 0)[source], jnp.zeros_like(x))

    if describe(eqn).collective is Collective.REDUCE:
        return reduce
    wrappers: dict[str, Wrapper] = {"all_gather": gather, "reduce_scatter": scatter, "ppermute": permute}
    is_plain_ring = eqn.primitive.name == "ppermute" and axes and not needs_parting
    return None if is_plain_ring else wrappers.get(eqn.primitive.name)


def _gathered(x: jax.Array, axes: tuple[str, ...], dim: int) -> jax.Array:
    for axis in reversed(axes):
        x = lax.all_gather(x, axis, axis=dim, tiled=True)
    return jnp.copy(x)
