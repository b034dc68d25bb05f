"""The part of the precision policy that comes before differentiation, so that what is saved is in the half type."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import as_function, shape_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._passes.precision import half_params, runs_in_half
from jaxdist._passes.recomputation import is_cheap, recompute_cheap_operations
from jaxdist._passes.rewrite import equation_for, map_jaxprs, with_inner_jaxprs


def vjp_in_half(
    dtype: str | None, fn: Callable[..., Any], *primals: PyTree, in_loop: bool = False, **options: Any
) -> Any:
    """`jax.vjp` of `fn` with its products in `dtype`, if there is one, and the arithmetic between them recomputed."""
    jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*primals)
    rewritten = functools.partial(_rewritten, dtype and jnp.dtype(dtype), recompute=True, in_loop=in_loop)
    run = as_function(map_jaxprs(jaxpr, rewritten))
    return jax.vjp(lambda *args: with_leaves(out, run(*jax.tree.leaves(args))), *primals, **options)


def _rewritten(dtype: Any, jaxpr: core.Jaxpr, *, recompute: bool, in_loop: bool) -> core.Jaxpr:
    def inside(eqn: core.JaxprEqn) -> core.JaxprEqn:
        kind, name = describe(eqn).kind, eqn.primitive.name
        # A custom derivative has not been traced yet, and a kernel's author has chosen its types.
        is_open = kind in (Kind.SCAN, Kind.COND) or (kind is Kind.CALL and not name.startswith("custom_"))
        if not is_open or is_cheap(eqn):
            return eqn
        # Within `jax.checkpoint`, the user has said what to save.
        may_recompute, is_looped = recompute and name != "remat2", in_loop or kind is Kind.SCAN
        return with_inner_jaxprs(eqn, functools.partial(_rewritten, dtype, recompute=may_recompute, in_loop=is_looped))

    eqns = list(map(inside, jaxpr.eqns))
    if dtype is not None:
        eqns = _with_half_products(dtype, [new for eqn in eqns for new in _with_casts_before_the_loop(dtype, eqn)])
    jaxpr = jaxpr.replace(eqns=eqns)
    return recompute_cheap_operations(jaxpr, in_loop=in_loop) if recompute else jaxpr


def _with_half_products(dtype: Any, eqns: list[Any]) -> list[core.JaxprEqn]:
    """`eqns`, with casts around each product. All other types stay as they are."""
    uses = collections.Counter(id(var) for eqn in eqns if runs_in_half(eqn, dtype) for var in eqn.invars[:2])
    copies: dict[int, core.Var] = {}
    rewritten: list[core.JaxprEqn] = []

    def add(fn: Callable[..., jax.Array], operands: list[Any], beside: core.JaxprEqn) -> core.Var:
        rewritten.append(equation_for(fn, operands, beside))
        return rewritten[-1].outvars[0]

    def rounded(var: Any, product: core.JaxprEqn) -> Any:
        if var.aval.dtype == dtype:
            return var
        if id(var) not in copies:
            copies[id(var)] = add(lambda x: x.astype(dtype), [var], product)
        return copies[id(var)] if uses[id(var)] == 1 else add(_shared_copy, [var, copies[id(var)]], product)

    for eqn in eqns:
        if not runs_in_half(eqn, dtype):
            rewritten.append(eqn)
            continue
        (left, right, *group_sizes), (result,) = eqn.invars, eqn.outvars
        operands = [rounded(left, eqn), rounded(right, eqn), *group_sizes]
        half = result if result.aval.dtype == dtype else core.Var(result.aval.update(dtype=dtype, weak_type=False))
        rewritten.append(eqn.replace(invars=operands, outvars=[half], params=eqn.params | half_params(dtype)))
        if half is not result:
            widen = functools.partial(lax.convert_element_type, new_dtype=result.aval.dtype)
            rewritten.append(equation_for(widen, [half], eqn).replace(outvars=[result]))
    return rewritten


def _with_casts_before_the_loop(dtype: Any, eqn: Any) -> list[core.JaxprEqn]:
    """If a scan uses its slices of a stack only in the half type, the whole stack is cast first.

    Otherwise it would save a second stack of the slices that it has cast, and stack their gradients in float32.
    """
    if describe(eqn).kind is not Kind.SCAN:
        return [eqn]
    body, operands, casts = eqn.params["jaxpr"].jaxpr, list(eqn.invars), []
    uses = collections.Counter(map(id, [*body.outvars, *(var for inner in body.eqns for var in inner.invars)]))
    scanned = {id(var): i for i, var in enumerate(body.invars) if shape_of(var) != shape_of(operands[i])}
    parameters, kept = list(body.invars), []
    for inner in body.eqns:
        is_cast = inner.primitive.name == "convert_element_type" and _is_rounding(inner, dtype)
        if is_cast and id(inner.invars[0]) in scanned and uses[id(inner.invars[0])] == 1:
            index = scanned[id(inner.invars[0])]
            casts.append(equation_for(lambda x: lax.convert_element_type(x, dtype), [operands[index]], inner))
            operands[index], parameters[index] = casts[-1].outvars[0], inner.outvars[0]
        else:
            kept.append(inner)
    new_body = map_jaxprs(eqn.params["jaxpr"], lambda body: body.replace(invars=parameters, eqns=kept))
    return [*casts, eqn.replace(invars=operands, params=eqn.params | {"jaxpr": new_body})]


def _is_rounding(cast: Any, dtype: Any) -> bool:
    return cast.outvars[0].aval.dtype == dtype and cast.invars[0].aval.dtype.itemsize > dtype.itemsize


@jax.custom_jvp
def _shared_copy(x: jax.Array, copy: jax.Array) -> jax.Array:
    """One use of `x` in the half type. All uses save the same `copy`, but their gradients add up in the type of `x`."""
    return copy


@_shared_copy.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return primals[1], tangents[0].astype(primals[1].dtype)
