"""Has the backward pass compute activation functions and norms again, where it would save their float32 insides.

Between two half products, a GELU would save five float32 arrays. Under `jax.checkpoint` it saves the one half array
that it starts from, and still computes in float32. The second pass over that array fuses with the backward pass.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis import dim_rules
from jaxdist._analysis.divergence import depends_on
from jaxdist._analysis.jaxprs import as_function, shape_of
from jaxdist._analysis.primitives import Kind, describe, describe_primitive
from jaxdist._common.trees import nbytes
from jaxdist._passes.rewrite import equation_for, jaxpr_of, with_inner_jaxprs

_LINEAR = Kind.COPY, Kind.ADD, Kind.LINEAR
_ARITHMETIC = *_LINEAR, Kind.MULTIPLY, Kind.DIVIDE, Kind.MAX, Kind.MIN, Kind.COMPARE, Kind.TEST, Kind.SELECT
_OUTSIDE = -1  # stands for whatever uses the results of the jaxpr


def recompute_cheap_operations(jaxpr: core.Jaxpr, *, in_loop: bool) -> core.Jaxpr:
    """`jaxpr`, with each group of cheap equations under `jax.checkpoint` if that saves memory."""

    def inside(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if not is_open(eqn) or eqn.primitive.name == "remat2":  # There the user has said what to save.
            return eqn
        is_looped = in_loop or describe(eqn).kind is Kind.SCAN
        return with_inner_jaxprs(eqn, functools.partial(recompute_cheap_operations, in_loop=is_looped))

    eqns = []
    for group in _groups(jaxpr.replace(eqns=list(map(inside, jaxpr.eqns)))):
        is_nonlinear = any(describe(eqn).kind not in _LINEAR for eqn in group)
        eqns += _checkpointed(jaxpr, group, in_loop) if is_nonlinear and is_cheap(group[-1]) else group
    return jaxpr.replace(eqns=eqns)


def is_open(eqn: core.JaxprEqn) -> bool:
    """Whether to look into it. A custom derivative is not traced yet, and a kernel's author has chosen its types."""
    kind = describe(eqn).kind
    holds_code = kind in (Kind.SCAN, Kind.COND) or (kind is Kind.CALL and not eqn.primitive.name.startswith("custom_"))
    return holds_code and not is_cheap(eqn)


def is_cheap(eqn: Any) -> bool:
    """Whether it is one pass of arithmetic over its operands, and may be done twice."""
    primitive = describe(eqn)
    if eqn.primitive.name in ("jit", "custom_jvp_call"):
        inner = (found for jaxpr in core.jaxprs_in_params(eqn.params) for found in jaxpr.eqns)
        return all(map(is_cheap, inner))
    if eqn.effects or primitive.is_product or primitive.collective or primitive.is_one_to_one:
        return False
    is_elementwise = primitive.kind is Kind.NONLINEAR and primitive.dim_rule is dim_rules.dim_by_dim
    if primitive.kind not in _ARITHMETIC and not (is_elementwise and not tuple(primitive.along(eqn))):
        return False
    # Arrays of integers are indices or random bits. What is made of them, such as a dropout mask, is often smaller.
    return all(_is_float_or_bool(var.aval.dtype) for var in eqn.invars if shape_of(var))


def _is_float_or_bool(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.bool) or jnp.issubdtype(dtype, jnp.floating)


def _groups(jaxpr: core.Jaxpr) -> list[list[core.JaxprEqn]]:
    """The equations in groups, in an order that can be run. Only a group's last equation has users outside it.

    A cheap equation joins the cheap group that alone uses it. So a residual stream, which has two users, is saved in
    every layer, and no group reaches back through the layers before.
    """
    users: dict[int, set[int]] = collections.defaultdict(set, {id(var): {_OUTSIDE} for var in jaxpr.outvars})
    groups: dict[int, list[core.JaxprEqn]] = {}  # by the index of the last equation
    cheap_groups: set[int] = set()
    for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
        owner, used_by = index, set().union(*(users[id(var)] for var in eqn.outvars))
        if is_cheap(eqn):
            owner = used_by.pop() if len(used_by) == 1 and used_by <= cheap_groups else index
            cheap_groups.add(owner)
        groups.setdefault(owner, []).append(eqn)
        for var in eqn.invars:
            users[id(var)].add(owner)
    return [group[::-1] for group in reversed(groups.values())]


def _checkpointed(jaxpr: core.Jaxpr, group: list[core.JaxprEqn], in_loop: bool) -> list[core.JaxprEqn]:
    part = jaxpr_of(group, jaxpr, group[-1].outvars)
    run, shapes = as_function(part), [var.aval for var in part.invars]
    if not shapes or _saved_bytes(run, shapes) <= sum(map(nbytes, shapes)):
        return group
    # Without a barrier, XLA would merge the two passes again, unless a loop keeps them apart. Given one flag for each
    # operand, the barrier leaves out the cotangents, which can then still be fused with whatever makes them.
    barriers = (not in_loop,) * len(shapes)
    checkpointed = jax.checkpoint(run, prevent_cse=barriers, policy=_is_reduction)
    return [equation_for(checkpointed, part.invars, group[-1]).replace(outvars=group[-1].outvars)]


def _saved_bytes(fn: Callable[..., Any], shapes: list[Any]) -> int:
    """What differentiating `fn` saves of its largest operands. The rest, such as a ReLU's zeros, is never stored."""
    try:
        forward = jax.make_jaxpr(lambda *operands: jax.vjp(fn, *operands)[1])(*shapes)
    except (NotImplementedError, TypeError, ValueError):  # An operand may have no derivative, and need none.
        return 0
    largest = max(shape.size for shape in shapes)
    is_stored = depends_on(forward, [shape.size == largest for shape in shapes])
    return sum(map(nbytes, itertools.compress(forward.out_avals, is_stored)))


def _is_reduction(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    """A norm's statistics are small, and would take a pass of their own."""
    return describe_primitive(primitive).dim_rule is dim_rules.reduce
