"""Recomputes activation functions and norms in the backward pass, in place of saving their float32 intermediates.

Between two half-precision matmuls, a GELU would save five float32 arrays. Under `jax.checkpoint` it saves the one
half-precision array that it starts from, and still computes in float32. The recomputation fuses with the backward pass.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jaxdist._analysis.divergence import depends_on
from jaxdist._analysis.fingerprints import Fingerprints
from jaxdist._analysis.flat import jaxpr_of
from jaxdist._analysis.jaxprs import Jaxpr, as_function, body_of, is_remat, shape_of
from jaxdist._analysis.primitives import Kind, describe, describe_primitive
from jaxdist._common.trees import nbytes
from jaxdist._passes.options import PassOptions, Repeats
from jaxdist._passes.rewrite import equation_for, once_per_jaxpr, with_equations, with_inner_jaxprs

_OUTSIDE = -1  # stands for whatever uses the results of the jaxpr


def recompute_cheap_operations(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    """The pass that puts each group of cheap equations under `jax.checkpoint`, if that saves memory."""
    is_worthwhile = options.differentiated and (options.precision or options.in_loop)
    # From `Repeats.CHEAP` on, `recompute_to_fit` has handled these equations already.
    if not is_worthwhile or options.recompute is None or options.recompute.repeats >= Repeats.CHEAP:
        return jaxpr
    groups = _GroupRewriter()

    def rebuild(jaxpr: core.Jaxpr, in_loop: bool) -> core.Jaxpr:
        def with_body_rewritten(eqn: core.JaxprEqn) -> core.JaxprEqn:
            if not has_body_to_rewrite(eqn) or is_remat(eqn):  # In a `jax.checkpoint`, the user has said what to save.
                return eqn
            return with_inner_jaxprs(eqn, rewriters[in_loop or describe(eqn).kind is Kind.SCAN])

        eqns = []
        for group in _groups(list(map(with_body_rewritten, jaxpr.eqns)), jaxpr.outvars):
            has_residuals = not all(describe(eqn).is_linear for eqn in group)
            eqns += groups.rewritten(group, in_loop) if has_residuals and is_cheap(group[-1]) else group
        return with_equations(jaxpr, eqns)

    rewriters = {flag: once_per_jaxpr(functools.partial(rebuild, in_loop=flag)) for flag in (False, True)}
    return rewriters[options.in_loop](jaxpr)


def has_body_to_rewrite(eqn: core.JaxprEqn) -> bool:
    """Whether a pass should enter `eqn`. Custom derivatives and Pallas kernels rely on their bodies as written."""
    kind = describe(eqn).kind
    is_call = kind is Kind.CALL and not eqn.primitive.name.startswith("custom_")
    return (is_call or kind in (Kind.SCAN, Kind.WHILE, Kind.COND)) and not is_cheap(eqn)


def is_cheap(eqn: Any) -> bool:
    """Whether `eqn` is one pass of arithmetic over its operands, and may be done twice."""
    if eqn.primitive.name in ("jit", "custom_jvp_call"):
        return all(map(is_cheap, body_of(eqn).eqns))
    if eqn.effects or not describe(eqn).is_cheap:
        return False
    # Arrays of integers are indices or random bits. What is made of them, such as a dropout mask, is often smaller.
    return all(_is_float_or_bool(var.aval.dtype) for var in eqn.invars if shape_of(var))


def _is_float_or_bool(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.bool) or jnp.issubdtype(dtype, jnp.floating)


def _groups(eqns: list[core.JaxprEqn], results: Sequence[Any]) -> list[list[core.JaxprEqn]]:
    """The equations in groups, in an order that can be run. Only a group's last equation has users outside it.

    A cheap equation joins the cheap group that alone uses it. So a residual stream, which has two users, is saved in
    every layer, and no group reaches back through the layers before.
    """
    users: dict[int, set[int]] = collections.defaultdict(set, {id(var): {_OUTSIDE} for var in results})
    groups: dict[int, list[core.JaxprEqn]] = {}  # by the index of the last equation
    cheap_groups: set[int] = set()
    for index, eqn in reversed(list(enumerate(eqns))):
        owner = index
        used_by = set().union(*(users[id(var)] for var in eqn.outvars))
        if is_cheap(eqn):
            owner = used_by.pop() if len(used_by) == 1 and used_by <= cheap_groups else index
            cheap_groups.add(owner)
        groups.setdefault(owner, []).append(eqn)
        for var in eqn.invars:
            users[id(var)].add(owner)
    return [group[::-1] for group in reversed(groups.values())]


class _GroupRewriter:
    """Groups that compute the same function, as in repeated layers, are traced once and share one jaxpr."""

    def __init__(self) -> None:
        self._fingerprints = Fingerprints()
        self._remats: dict[tuple[int, bool], core.JaxprEqn | None] = {}

    def rewritten(self, group: list[core.JaxprEqn], in_loop: bool) -> list[core.JaxprEqn]:
        last, body = group[-1], jaxpr_of(group, group[-1].outvars)
        key = self._fingerprints.of_jaxpr(body, derive=True), in_loop
        if key not in self._remats:
            self._remats[key] = _remat_for(body, in_loop)
        remat = self._remats[key]
        return [remat.replace([*body.invars], last.outvars, source_info=last.source_info)] if remat else group


def _remat_for(body: core.Jaxpr, in_loop: bool) -> core.JaxprEqn | None:
    """A call of `body` under `jax.checkpoint`, or None if that would save no memory."""
    # Other layers will share the jaxpr, so the names of this one's scopes are left to the call.
    no_scopes = source_info_util.new_name_stack()
    unscoped = [eqn.replace(source_info=eqn.source_info.replace(name_stack=no_scopes)) for eqn in body.eqns]
    run, shapes = as_function(body.replace(eqns=unscoped)), [var.aval for var in body.invars]
    if not shapes or _saved_bytes(run, shapes) <= sum(map(nbytes, shapes)):
        return None
    # Without a barrier, XLA would merge the two passes again, unless a loop keeps them apart. Given one flag for each
    # operand, the barrier leaves out the cotangents, which can then still be fused with whatever makes them.
    barriers = (not in_loop,) * len(shapes)
    return equation_for(jax.checkpoint(run, prevent_cse=barriers, policy=_is_reduction), body.invars, body.eqns[-1])


def _saved_bytes(fn: Callable[..., Any], shapes: list[Any]) -> int:
    """The bytes of the residuals of `fn` that depend on its largest operands.

    The others, such as a ReLU's zeros, are never stored.
    """
    try:
        forward = jax.make_jaxpr(lambda *operands: jax.vjp(fn, *operands)[1])(*shapes)
    except (NotImplementedError, TypeError, ValueError):  # An operand may have no derivative, and need none.
        return 0
    largest = max(shape.size for shape in shapes)
    is_stored = depends_on(forward, [shape.size == largest for shape in shapes])
    return sum(map(nbytes, itertools.compress(forward.out_avals, is_stored)))


def _is_reduction(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    """The policy that saves reductions. A norm's statistics are small, and would take a pass of their own."""
    return describe_primitive(primitive).is_reduction
