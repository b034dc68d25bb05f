"""Replaces single operations of a jaxpr, however deep in its loops, branches and calls, in one pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, bind_primitive
from jaxdist._analysis.primitives import Kind, describe

# `bind(*operands, **params)` runs an equation's primitive.
Bind: TypeAlias = Callable[..., Any]
# `wrapper(bind, *operands, **params)` runs in its place. It may change what goes into `bind` and what comes out.
Wrapper: TypeAlias = Callable[..., Any]
# A rule gives the wrapper for an equation, or None to leave it alone.
Rule: TypeAlias = Callable[[core.JaxprEqn], Wrapper | None]


def rewrite(jaxpr: Jaxpr, rules: Sequence[Rule], axis_env: Sequence[tuple[str, int]]) -> Jaxpr:
    """`jaxpr` with each equation inside the wrappers that the rules give it. The first rule's is the outermost.

    The rules do not reach into a `shard_map` or a Pallas kernel, whose author has chosen its types and places.
    """

    def replace(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
        wrappers = [wrapper for rule in rules if (wrapper := rule(eqn))]
        if not wrappers:
            return eqn if describe(eqn).kind in (Kind.SHARD_MAP, Kind.PALLAS) else None

        bind: Bind = functools.partial(bind_primitive, eqn.primitive)
        for wrapper in reversed(wrappers):
            bind = functools.partial(wrapper, bind)

        # Under `jit`, whatever the wrappers compute is a single equation, which can take the old one's variables.
        @jax.jit
        def rewritten(*operands: jax.Array) -> Any:
            return bind(*operands, **eqn.params)

        return equation_for(rewritten, eqn.invars, eqn, axis_env).replace(outvars=eqn.outvars)

    return replace_equations(jaxpr, replace) if rules else jaxpr


def replace_equations(jaxpr: Jaxpr, replace: Callable[[core.JaxprEqn], core.JaxprEqn | None]) -> Jaxpr:
    """`jaxpr` with `replace(eqn)` for each equation. Where that is None, the jaxprs in the equation are searched."""

    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        return jaxpr.replace(eqns=[replace(eqn) or with_inner_jaxprs(eqn, rebuild) for eqn in jaxpr.eqns])

    return map_jaxprs(jaxpr, rebuild)


def replace_types(jaxpr: Jaxpr, retype: Callable[[Any], Any]) -> Jaxpr:
    """`jaxpr` with `retype(aval)` as the type of each variable, also in the jaxprs that it holds."""

    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        renamed = functools.cache(lambda var: type(var)(retype(var.aval)))

        def rename(atoms: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, core.Literal) or x in jaxpr.constvars else renamed(x) for x in atoms]

        inner = (with_inner_jaxprs(eqn, rebuild) for eqn in jaxpr.eqns)
        eqns = [eqn.replace(invars=rename(eqn.invars), outvars=rename(eqn.outvars)) for eqn in inner]
        return jaxpr.replace(invars=rename(jaxpr.invars), outvars=rename(jaxpr.outvars), eqns=eqns)

    return map_jaxprs(jaxpr, rebuild)


def equation_for(
    fn: Callable[..., Any], operands: Sequence[Any], beside: core.JaxprEqn, axis_env: Sequence[tuple[str, int]] = ()
) -> core.JaxprEqn:
    """The one equation that `fn` makes of `operands`. It has new results, and the source line of `beside`."""
    # JAX would remember the trace of a function that it has seen, and hand out the same variables twice.
    (eqn,) = jax.make_jaxpr(lambda *args: fn(*args), axis_env=axis_env)(*(var.aval for var in operands)).eqns
    return eqn.replace(invars=list(operands), source_info=beside.source_info)


def jaxpr_of(eqns: Sequence[core.JaxprEqn], like: Any, results: Sequence[core.Var]) -> core.Jaxpr:
    """Some equations of `like`, as a jaxpr that gives these of their results."""
    made = {var for eqn in eqns for var in eqn.outvars}
    given = dict.fromkeys(var for eqn in eqns for var in eqn.invars if isinstance(var, core.Var) and var not in made)
    debug_info = like.debug_info._replace(arg_names=None, result_paths=None)
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    return core.Jaxpr((), list(given), list(results), list(eqns), effects, debug_info)


def with_inner_jaxprs(eqn: core.JaxprEqn, fn: Callable[[core.Jaxpr], core.Jaxpr]) -> core.JaxprEqn:
    return eqn.replace(params={name: map_jaxprs(value, fn) for name, value in eqn.params.items()})


def map_jaxprs(value: Any, fn: Callable[[core.Jaxpr], core.Jaxpr]) -> Any:
    """`value` is a jaxpr, or the parameter of an equation, which may be one or a tuple of them."""
    if isinstance(value, core.Jaxpr):
        return fn(value)
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=fn(value.jaxpr))
    return tuple(map_jaxprs(entry, fn) for entry in value) if type(value) is tuple else value
