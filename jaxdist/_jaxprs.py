"""Replacing single operations in a user's function, however deep in its loops, branches and calls."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax.extend import core

from jaxdist._trees import PyTree, with_leaves

# For an equation, the function of its operands that should take its place, or None to keep it.
Substitute: TypeAlias = Callable[[core.JaxprEqn], Callable[..., jax.Array] | None]


def rewritten(fn: Callable[..., PyTree], choose: Callable[[Any, PyTree], Substitute]) -> Callable[..., PyTree]:
    """`fn`, with the substitutes that `choose(jaxpr, args)` picks after a look at its trace."""

    def run(*args: PyTree) -> PyTree:
        jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = core.jaxpr_as_fun(_rewrite(jaxpr, choose(jaxpr, args)))(*jax.tree.leaves(args))
        return with_leaves(out, results)

    return run


def _rewrite(x: Any, substitute: Substitute) -> Any:
    """`x` is a jaxpr, or a parameter of an equation, which may hold some."""
    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=[_rewrite_equation(eqn, substitute) for eqn in x.eqns])
    if isinstance(x, core.ClosedJaxpr):
        return x.replace(jaxpr=_rewrite(x.jaxpr, substitute))
    return tuple(_rewrite(branch, substitute) for branch in x) if type(x) is tuple else x


def _rewrite_equation(eqn: core.JaxprEqn, substitute: Substitute) -> core.JaxprEqn:
    if eqn.primitive.name in ("pallas_call", "shard_map"):  # their authors have chosen types and places
        return eqn
    if (fn := substitute(eqn)) is None:
        return eqn.replace(params={name: _rewrite(value, substitute) for name, value in eqn.params.items()})
    (call,) = jax.make_jaxpr(jax.jit(fn))(*(var.aval for var in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
