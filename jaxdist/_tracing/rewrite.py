"""Replaces single operations of a jaxpr, however deep in its loops, branches and calls, in one pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core

from jaxdist._tracing.jaxprs import Jaxpr
from jaxdist._tracing.primitives import Kind, describe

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

        bind: Bind = functools.partial(_bind, eqn.primitive)
        for wrapper in reversed(wrappers):
            bind = functools.partial(wrapper, bind)

        # Under `jit`, whatever the wrappers compute is a single equation, which can take the old one's variables.
        @jax.jit
        def rewritten(*operands: jax.Array) -> Any:
            return bind(*operands, **eqn.params)

        (call,) = jax.make_jaxpr(rewritten, axis_env=axis_env)(*(var.aval for var in eqn.invars)).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)

    return replace_equations(jaxpr, replace) if rules else jaxpr


def replace_equations(jaxpr: Jaxpr, replace: Callable[[core.JaxprEqn], core.JaxprEqn | None]) -> Jaxpr:
    """`jaxpr` with `replace(eqn)` for each equation. Where that is None, the jaxprs in the equation are searched."""

    def in_parameter(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return value.replace(eqns=[replace(eqn) or in_equation(eqn) for eqn in value.eqns])
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=in_parameter(value.jaxpr))
        return tuple(map(in_parameter, value)) if type(value) is tuple else value

    def in_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        return eqn.replace(params={name: in_parameter(value) for name, value in eqn.params.items()})

    return in_parameter(jaxpr)


def as_function(jaxpr: Jaxpr) -> Callable[..., list[jax.Array]]:
    """A function from the arguments of `jaxpr` to the list of its results."""
    return core.jaxpr_as_fun(jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ()))


def _bind(primitive: core.Primitive, /, *operands: jax.Array, **params: Any) -> Any:
    return primitive.bind(*operands, **primitive.get_bind_params(params))
