"""Replaces single operations of a jaxpr, however deep in its loops, branches and calls, in one pass."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend import core, source_info_util

from jaxdist._analysis.jaxprs import Jaxpr, bind_primitive
from jaxdist._analysis.primitives import Kind, describe

# `bind(*operands, **params)` runs an equation's primitive.
Bind: TypeAlias = Callable[..., Any]
# `wrapper(bind, *operands, **params)` runs in its place. It may change what goes into `bind` and what comes out.
Wrapper: TypeAlias = Callable[..., Any]
# A rule gives the wrapper for an equation, or None to leave it alone.
Rule: TypeAlias = Callable[[core.JaxprEqn], Wrapper | None]


def rewrite(jaxpr: Jaxpr, rules: Sequence[Rule], axis_env: Sequence[tuple[str, int]] = ()) -> Jaxpr:
    """`jaxpr` with each equation inside the wrappers that the rules give it. The first rule's is the outermost.

    Equations that are alike and get equal wrappers, as in repeated layers, share one trace. The rules do not reach
    into a `shard_map` or a Pallas kernel, whose author has chosen its dtypes and shardings.
    """
    traced: dict[Hashable, core.JaxprEqn] = {}

    def replace(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
        wrappers = tuple(wrapper for rule in rules if (wrapper := rule(eqn)))
        if not wrappers:
            return eqn if describe(eqn).kind in (Kind.SHARD_MAP, Kind.PALLAS) else None
        key = wrappers, eqn.primitive, tuple(eqn.params.items()), tuple(var.aval for var in eqn.invars)
        if key not in traced:
            traced[key] = _wrapped(eqn, wrappers, axis_env)
        return traced[key].replace(eqn.invars, eqn.outvars, source_info=eqn.source_info)

    return replace_equations(jaxpr, replace) if rules else jaxpr


def _wrapped(eqn: core.JaxprEqn, wrappers: Sequence[Wrapper], axis_env: Sequence[tuple[str, int]]) -> core.JaxprEqn:
    bind: Bind = functools.partial(bind_primitive, eqn.primitive)
    for wrapper in reversed(wrappers):
        bind = functools.partial(wrapper, bind)

    # Under `jit`, whatever the wrappers compute is a single equation, which can take the old one's variables.
    @jax.jit
    def rewritten(*operands: jax.Array) -> Any:
        return bind(*operands, **eqn.params)

    return equation_for(rewritten, eqn.invars, eqn, axis_env)


def replace_equations(jaxpr: Jaxpr, replace: Callable[[core.JaxprEqn], core.JaxprEqn | None]) -> Jaxpr:
    """`jaxpr` with `replace(eqn)` for each equation. Where that is None, the jaxprs in the equation are searched."""

    @once_per_jaxpr
    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        return with_equations(jaxpr, [replace(eqn) or with_inner_jaxprs(eqn, rebuild) for eqn in jaxpr.eqns])

    return rebuild(jaxpr)


def once_per_jaxpr(transform: Callable[[core.Jaxpr], core.Jaxpr]) -> Callable[[Jaxpr], Jaxpr]:
    """`transform` for a jaxpr with or without constants, with its results remembered.

    Layers that share a jaxpr then share the new one too, and JAX differentiates and lowers it only once.
    """

    @functools.cache
    def remembered(jaxpr: Jaxpr) -> Jaxpr:
        if isinstance(jaxpr, core.Jaxpr):
            return transform(jaxpr)
        new = remembered(jaxpr.jaxpr)
        return jaxpr if new is jaxpr.jaxpr else jaxpr.replace(jaxpr=new)

    return remembered


def with_equations(jaxpr: Jaxpr, eqns: list[Any]) -> Jaxpr:
    """`jaxpr` with these equations. If they are its own, it stays the same object, and JAX's caches still know it."""
    if _are_same(eqns, jaxpr.eqns):
        return jaxpr
    return once_per_jaxpr(lambda jaxpr: jaxpr.replace(eqns=eqns))(jaxpr)


def with_inner_jaxprs(eqn: core.JaxprEqn, transform: Callable[[Jaxpr], Jaxpr]) -> core.JaxprEqn:
    """`eqn` with `transform` applied to each jaxpr among its parameters."""

    def transformed(param: Any) -> Any:
        if type(param) is not tuple:
            return transform(param) if isinstance(param, core.Jaxpr | core.ClosedJaxpr) else param
        entries = tuple(map(transformed, param))
        return param if _are_same(entries, param) else entries

    if not any(True for _ in core.jaxprs_in_params(eqn.params)):
        return eqn
    params = {name: transformed(param) for name, param in eqn.params.items()}
    return eqn if _are_same([*params.values()], [*eqn.params.values()]) else eqn.replace(params=params)


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def equation_for(
    fn: Callable[..., Any], operands: Sequence[Any], beside: core.JaxprEqn, axis_env: Sequence[tuple[str, int]] = ()
) -> core.JaxprEqn:
    """The one equation that `fn` makes of `operands`. It has new results, and the source line of `beside`."""
    (eqn,) = jax.make_jaxpr(fn, axis_env=axis_env)(*(_on_present_mesh(var.aval) for var in operands)).eqns
    return copy_of(eqn, operands, beside)


def _on_present_mesh(aval: Any) -> Any:
    """A captured array keeps the type that it had outside a `shard_map`, for which JAX would add an equation."""
    mesh = jax.sharding.get_abstract_mesh()
    is_outside = isinstance(aval, jax.core.ShapedArray) and aval.sharding.mesh.are_all_axes_auto and mesh.manual_axes
    return aval.update(sharding=aval.sharding.update(mesh=mesh)) if is_outside else aval


def copy_of(eqn: core.JaxprEqn, operands: Sequence[Any], beside: core.JaxprEqn) -> core.JaxprEqn:
    """`eqn` on other operands of the same types. It has new results, and the source line of `beside`."""
    return eqn.replace(list(operands), [core.Var(var.aval) for var in eqn.outvars], source_info=beside.source_info)


def in_scope(eqn: core.JaxprEqn, name: str) -> core.JaxprEqn:
    """`eqn` in one more named scope. Such a mark outlasts splitting the batch and partitioning the layers."""
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=eqn.source_info.name_stack.extend(name)))


def call_for(fn: Callable[..., Any], operands: Sequence[Any], results: Sequence[Any], beside: Any) -> Any:
    """One equation that calls `fn`, and gives these variables. It has the source line of the equation `beside`."""

    def fused(*arrays: jax.Array) -> Any:
        return [lax.convert_element_type(x, var.aval.dtype) for x, var in zip(fn(*arrays), results, strict=True)]

    with source_info_util.user_context(beside.source_info.traceback):  # Errors then name the user's line.
        return equation_for(jax.jit(fused), operands, beside).replace(outvars=list(results))
