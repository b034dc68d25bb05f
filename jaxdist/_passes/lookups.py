"""Undoes the flattening around a lookup of each entry of a weight, as in NF4's `table[codes.ravel()].reshape(shape)`.

A flattened array can be sharded only along what was its first dim. The same lookup on the unflattened array can be
sharded along any, so the tensor splits follow the weight through it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.flat import Flat, jaxpr_of
from jaxdist._analysis.jaxprs import Jaxpr, as_function, shape_of
from jaxdist._analysis.quantized import is_quantized
from jaxdist._passes.entries import for_one_entry
from jaxdist._passes.recompute_cheap import has_body_to_rewrite
from jaxdist._passes.rewrite import call_for, once_per_jaxpr, with_equations, with_inner_jaxprs

_LONGEST_LOOKUP = 16  # equations


def unflatten_lookups(jaxpr: Jaxpr, weights: int) -> Jaxpr:
    """`jaxpr`, whose first arguments are `weights`, with such lookups made in the shapes of the weights."""
    if not any(map(is_quantized, jaxpr.in_avals[:weights])):
        return jaxpr

    @once_per_jaxpr
    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns = [with_inner_jaxprs(eqn, rebuild) if has_body_to_rewrite(eqn) else eqn for eqn in jaxpr.eqns]
        flat = Flat(jaxpr.invars, {}, eqns, jaxpr.outvars)
        for eqn in eqns:
            if found := _flattened_work(flat, eqn):
                flat.replace(*found)
        return with_equations(jaxpr, flat.eqns)

    return rebuild(jaxpr)


def _flattened_work(flat: Flat, flatten: Any) -> tuple[list[Any], Any] | None:
    """The equations from a reshape of integers to the one that undoes it, and one equation to put in their place."""
    if flatten.primitive.name != "reshape" or flatten not in flat or flatten.params["dimensions"] is not None:
        return None
    (codes,), (flattened,) = flatten.invars, flatten.outvars
    shape, dim = shape_of(codes), len(shape_of(flattened)) - 1
    merges_last_dims = 0 <= dim < len(shape) - 1 and shape[:dim] == shape_of(flattened)[:dim]
    if not merges_last_dims or not jnp.issubdtype(codes.aval.dtype, jnp.integer):
        return None
    between, pending = set[Any](), flat.users(flattened)
    ends = []
    while pending and len(between) <= _LONGEST_LOOKUP:
        eqn = pending.pop()
        if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None and shape_of(eqn.outvars[0]) == shape:
            ends.append(eqn)
        elif eqn not in between:
            between.add(eqn)
            pending += (user for var in eqn.outvars for user in flat.users(var))
    if pending or len(ends) != 1 or not between or any(eqn.effects for eqn in between):
        return None
    region, (end,) = flat.in_order([flatten, *between, *ends]), ends
    piece = jaxpr_of(flat.in_order(between), end.invars)
    if flat.used_outside(region) != end.outvars or shape_of(end.invars[0]) != shape_of(flattened):
        return None
    entry = for_one_entry(core.ClosedJaxpr(piece, ()), piece.invars.index(flattened), dim)
    own_dims = [dim if var is flattened else None for var in piece.invars]
    if not entry or entry.argument_dims != own_dims or entry.result_dims != [dim]:
        return None
    on_one = Flat.of(entry.jaxpr)
    if on_one.users(on_one.arguments[-1]):  # It reads the entry's position.
        return None

    def look_up(*operands: jax.Array) -> list[jax.Array]:
        fn = lambda *xs: as_function(on_one.closed())(*xs, 0)  # noqa: E731
        for _ in shape[dim:]:
            fn = jax.vmap(fn, own_dims, dim)
        return fn(*operands)

    return region, call_for(look_up, [codes if var is flattened else var for var in piece.invars], end.outvars, end)
