"""A `shard_map` in the user's loss, made to do on a replica's microbatch what it does under plain `jit`.

The devices along `data` hold different replicas, so they cannot also share one microbatch. Where a `shard_map` asks
for that, each device takes all the shards along `data` itself, and runs the body on them under a `vmap` of that name.
Nothing crosses between replicas, and the body's collectives keep their meaning.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxdist._analysis.jaxprs import Jaxpr, as_function, equations, manual_axes, named_axes
from jaxdist._analysis.primitives import CollectiveKind, Kind, describe
from jaxdist._passes.retype import with_types
from jaxdist._passes.rewrite import Bind, Rule, Wrapper, replace_equations, rewrite
from jaxdist._passes.workarounds import with_own_vmap
from jaxdist._plans.mesh import DATA, devices_on
from jaxdist._plans.specs import dims_of, without_data


def vmap_can_split(eqn: core.JaxprEqn, axis: str) -> bool:
    """Whether a `vmap` with `spmd_axis_name=axis` can map a `shard_map`: one that binds the axis and ignores it."""
    return axis in manual_axes(eqn) and not _uses_axis(eqn, axis)


def shard_map_rule(jaxpr: Jaxpr, written: Sequence[core.JaxprEqn], sizes: Mapping[str, int], replicas: int) -> Rule:
    """The rule for the `shard_map`s in `jaxpr`, which differentiation has made from those `written` in the loss."""
    in_order = _order_matters(written, jaxpr, sizes)

    def rule(eqn: core.JaxprEqn) -> Wrapper | None:
        if describe(eqn).kind is not Kind.SHARD_MAP or vmap_can_split(eqn, DATA):
            return None
        if DATA not in manual_axes(eqn):
            return _with_data_automatic
        return functools.partial(_within_replica, in_order) if replicas > 1 else None

    return rule


def _with_data_automatic(bind: Bind, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    """Runs a `shard_map` that leaves `data` to the compiler, so that its specs may not name it."""

    def on_blocks(*blocks: jax.Array) -> list[jax.Array]:
        return body_function(params["jaxpr"], params["mesh"].shape)(*blocks)

    return with_own_vmap(_unchecked_shard_map(on_blocks, params))(*operands)


def _within_replica(in_order: bool, bind: Bind, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    """Runs a `shard_map` with `data` taken out of its specs.

    A dim that `("data", "fsdp")` shards now reaches each device as one block, which it divides into its shards along
    `data`. That numbers the shards as `("fsdp", "data")` would. With `in_order`, the array is first rearranged to make
    up for it, which moves data within the replica.
    """
    sizes, in_specs, out_specs = params["mesh"].shape, params["in_specs"], params["out_specs"]
    in_dims, out_dims = ([_dim_of_data(spec) for spec in specs] for specs in (in_specs, out_specs))

    def on_blocks(*blocks: jax.Array) -> list[jax.Array]:
        shards = [x if dim is None else _unflatten(x, dim, sizes[DATA]) for x, dim in zip(blocks, in_dims, strict=True)]
        body, out_axes = body_function(params["jaxpr"], sizes), [dim or 0 for dim in out_dims]
        results = jax.vmap(body, tuple(in_dims), out_axes, axis_name=DATA, axis_size=sizes[DATA])(*shards)
        return [
            y[0] if dim is None else jax.lax.collapse(y, dim, dim + 2) for y, dim in zip(results, out_dims, strict=True)
        ]

    def rearranged(x: jax.Array, spec: jax.P, *, back: bool) -> jax.Array:
        if not in_order or (dim := _dim_of_data(spec)) is None:
            return x
        axes = dims_of(spec, 0)[dim]
        before, after = devices_on(axes[: axes.index(DATA)], sizes), devices_on(axes[axes.index(DATA) + 1 :], sizes)
        factors = (before, after, sizes[DATA]) if back else (before, sizes[DATA], after)
        return _unflatten(x, dim, *factors).swapaxes(dim + 1, dim + 2).reshape(x.shape)

    mapped = _unchecked_shard_map(on_blocks, params)
    results = mapped(*(rearranged(x, spec, back=False) for x, spec in zip(operands, in_specs, strict=True)))
    return [rearranged(y, spec, back=True) for y, spec in zip(results, out_specs, strict=True)]


def _unchecked_shard_map(fn: Callable[..., Any], params: Mapping[str, Any]) -> Callable[..., list[jax.Array]]:
    """`fn` in a `shard_map` like the one with these `params`, but without `data` in its specs."""
    return jax.shard_map(
        fn,
        in_specs=tuple(map(without_data, params["in_specs"])),
        out_specs=list(map(without_data, params["out_specs"])),
        mesh=params["mesh"],
        axis_names=params["newly_manual_axes"],
        check_vma=False,
    )


def _order_matters(written: Sequence[core.JaxprEqn], jaxpr: Jaxpr, sizes: Mapping[str, int]) -> bool:
    """Whether a body could tell in which order its shards are numbered.

    It cannot if `data` always appears with the same other axes, which are only ever summed over all at once.
    The specs that differentiation adds for residuals do not count: those arrays are read as they were written.
    """

    def real(axes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(axis for axis in axes if sizes.get(axis, 1) > 1)

    splits = {real(axes) for eqn in written for axes in _split_axes(eqn) if DATA in axes}
    if written and all(DATA not in axes[:-1] for axes in splits):  # It is last already, so the numbers stay.
        return False
    if len(splits) != 1:
        return True
    together = set(splits.pop())
    shard_maps = (eqn for eqn in equations(jaxpr) if _uses_axis(eqn, DATA))
    uses = (use for eqn in shard_maps for use in _uses(eqn) if together.intersection(use[0]))
    return not all(is_symmetric and together.issubset(axes) for axes, is_symmetric in uses)


def _uses_axis(eqn: core.JaxprEqn, axis: str) -> bool:
    """Whether `eqn` is a `shard_map` that shards an array or communicates along `axis`."""
    return axis in manual_axes(eqn) and any(axis in axes for axes, _ in _uses(eqn))


def _split_axes(eqn: core.JaxprEqn) -> Iterator[tuple[str, ...]]:
    """For each dim of each operand and result, the axes that shard it."""
    return (axes for spec in (*eqn.params["in_specs"], *eqn.params["out_specs"]) for axes in dims_of(spec, 0))


def _uses(eqn: core.JaxprEqn) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The axes of each dim and each collective of a `shard_map`, and whether it treats all their devices alike."""
    yield from ((axes, True) for axes in _split_axes(eqn))
    for inner in equations(eqn.params["jaxpr"]):
        is_reduction = describe(inner).collective is CollectiveKind.REDUCE and not inner.params.get("axis_index_groups")
        yield named_axes(inner), is_reduction


def _dim_of_data(spec: jax.P) -> int | None:
    return next((dim for dim, axes in enumerate(dims_of(spec, 0)) if DATA in axes), None)


def _unflatten(x: jax.Array, dim: int, *factors: int) -> jax.Array:
    """`x` with `dim` taken apart into dims of these sizes, and one for the rest."""
    return jnp.reshape(x, (*x.shape[:dim], *factors, x.shape[dim] // math.prod(factors), *x.shape[dim + 1 :]))


def body_function(body: Jaxpr, sizes: Mapping[str, int]) -> Callable[..., list[jax.Array]]:
    """`body` for an unchecked `shard_map`, in which this must be called."""
    return as_function(rewrite(_unchecked(body), [functools.partial(_axis_by_axis, sizes)]))


def _unchecked(body: Jaxpr) -> Jaxpr:
    """`body` as if it had been traced with `check_vma=False`. The checks have passed, and would reject our `vmap`."""
    return with_types(replace_equations(body, _unchecked_equation), _unvarying)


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
    """The rule that runs a collective over several axes as one for each axis.

    `vmap` can take its own axis out of a sum, but not out of other collectives over several axes. Axes of size 1 are
    left out, as XLA rejects a collective over one in a partly manual `shard_map`.
    """
    named = named_axes(eqn)
    axes = tuple(axis for axis in named if sizes.get(axis) != 1)
    has_data_among_others = DATA in named and len(named) > 1
    if (axes == named and not has_data_among_others) or eqn.params.get("axis_index_groups"):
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

    if describe(eqn).collective is CollectiveKind.REDUCE:
        return reduce
    wrappers: dict[str, Wrapper] = {"all_gather": gather, "reduce_scatter": scatter, "ppermute": permute}
    is_plain_ring = eqn.primitive.name == "ppermute" and axes and not has_data_among_others
    return None if is_plain_ring else wrappers.get(eqn.primitive.name)


def _gathered(x: jax.Array, axes: tuple[str, ...], dim: int) -> jax.Array:
    for axis in reversed(axes):
        x = lax.all_gather(x, axis, axis=dim, tiled=True)
    return jnp.copy(x)
