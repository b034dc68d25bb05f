"""Runs matmuls in the trainer's precision.

`round_matmuls` comes before differentiation, so that what the backward pass saves is in the half type. It cannot
reach the rules of custom derivatives, which JAX traces late, so `RemainingMatmuls` handles those afterwards.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, operands_of, shape_of, variables_in
from jaxdist._analysis.precision import DEFAULT_PRECISION, Precision
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._kernels.operands import kernels_in
from jaxdist._passes.options import PassOptions
from jaxdist._passes.recompute_cheap import has_body_to_rewrite
from jaxdist._passes.rewrite import (
    Bind,
    Wrapper,
    copy_of,
    equation_for,
    in_scope,
    once_per_jaxpr,
    replace_equations,
    with_equations,
    with_inner_jaxprs,
)

_SHARED_COPY = "jaxdist_shared_copy"


@contextlib.contextmanager
def in_precision(precision: Precision | None) -> Iterator[None]:
    """The context in which to trace a function whose matmuls are to run in `precision`, if there is one.

    A matmul that asks for a precision of its own is left alone. But JAX writes `default_matmul_precision` into every
    matmul as if it had asked, so that setting is off here. `RemainingMatmuls` gives it back to those that stay wide.
    """
    if precision is None:
        yield
        return
    with jax.default_matmul_precision(None), kernels_in(precision):
        yield


@dataclasses.dataclass(frozen=True)
class RemainingMatmuls:
    """The rule for the matmuls that `round_matmuls` has not rounded.

    Attributes:
        platform: The platform of the devices.
        ambient: The precision that a matmul gets from the settings around the step.
    """

    precision: Precision
    platform: str
    ambient: Any = dataclasses.field(default_factory=lambda: _ambient_precision())

    def __call__(self, eqn: core.JaxprEqn) -> Wrapper | None:
        if self.precision.takes(eqn):
            return self.precision.matmul
        if self.precision.is_met_by(eqn):
            return _widened if self.platform == "cpu" and _has_wide_result(eqn) else None
        is_left_alone = describe(eqn).is_matmul or describe(eqn).kind in (Kind.SHARD_MAP, Kind.PALLAS)
        return self._with_ambient if is_left_alone and self.ambient is not None else None

    def _with_ambient(self, bind: Bind, *operands: jax.Array, **params: Any) -> Any:
        """Runs a matmul, or a `shard_map` or a Pallas kernel with matmuls in it."""

        def restored(params: dict[str, Any]) -> dict[str, Any]:
            return params | {"precision": params["precision"] or self.ambient}

        def in_body(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
            is_wide = describe(eqn).is_matmul and not self.precision.is_met_by(eqn)
            return eqn.replace(params=restored(eqn.params)) if is_wide else None

        if "jaxpr" in params:
            return bind(*operands, **params | {"jaxpr": replace_equations(params["jaxpr"], in_body)})
        return bind(*operands, **restored(params))


def _has_wide_result(eqn: Any) -> bool:
    return eqn.outvars[0].aval.dtype == jnp.float32 and eqn.params["precision"] in (None, DEFAULT_PRECISION)


def _widened(bind: Bind, left: jax.Array, right: jax.Array, *group_sizes: Any, **params: Any) -> jax.Array:
    """Runs a matmul on float32 operands. On CPUs with AVX-512, some bfloat16 matmuls with a float32 result fail."""
    return bind(left.astype(jnp.float32), right.astype(jnp.float32), *group_sizes, **params)


def _ambient_precision() -> Any:
    vector = jax.ShapeDtypeStruct((2,), jnp.float32)
    (matmul,) = jax.make_jaxpr(lambda x: lax.dot(x, x))(vector).eqns
    return matmul.params["precision"]


def round_matmuls(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    """The pass that puts casts around each matmul. All other types stay as they are."""
    if (precision := options.precision) is None:
        return jaxpr
    casts = _Casts()

    @once_per_jaxpr
    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns = [with_inner_jaxprs(eqn, rebuild) if has_body_to_rewrite(eqn) else eqn for eqn in jaxpr.eqns]
        eqns = [new for eqn in eqns for new in _with_casts_before_the_loop(eqn, precision.dtype, casts)]
        return with_equations(jaxpr, _with_casts_around_matmuls(eqns, precision, casts))

    return rebuild(jaxpr)


class _Casts:
    """Makes the equations that the pass adds. Each is traced once for its types, and then copied."""

    def __init__(self) -> None:
        self._traced: dict[Any, core.JaxprEqn] = {}

    def cast(self, var: Any, dtype: Any, beside: core.JaxprEqn) -> core.JaxprEqn:
        return self._equation(dtype, lambda x: lax.convert_element_type(x, dtype), [var], beside)

    def shared_copy(self, var: Any, copy: core.Var, beside: core.JaxprEqn) -> core.JaxprEqn:
        return in_scope(self._equation(None, _shared_copy, [var, copy], beside), _SHARED_COPY)

    def _equation(self, dtype: Any, fn: Callable[..., Any], operands: list[Any], beside: Any) -> core.JaxprEqn:
        key = dtype, beside.ctx, *(var.aval for var in operands)
        if key not in self._traced:
            self._traced[key] = equation_for(fn, operands, beside)
        return copy_of(self._traced[key], operands, beside)


def _with_casts_around_matmuls(eqns: list[Any], precision: Precision, casts: _Casts) -> list[core.JaxprEqn]:
    dtype, matmuls = precision.dtype, set(filter(precision.takes, eqns))
    uses = collections.Counter(id(var) for eqn in matmuls for var in eqn.invars[:2])
    copies: dict[int, core.Var] = {}
    rewritten: list[core.JaxprEqn] = []

    def add(eqn: core.JaxprEqn) -> core.Var:
        rewritten.append(eqn)
        return eqn.outvars[0]

    def rounded(var: Any, matmul: core.JaxprEqn) -> Any:
        if var.aval.dtype == dtype:
            return var
        if id(var) not in copies:
            copies[id(var)] = add(casts.cast(var, dtype, matmul))
        return copies[id(var)] if uses[id(var)] == 1 else add(casts.shared_copy(var, copies[id(var)], matmul))

    for eqn in eqns:
        if eqn not in matmuls:
            rewritten.append(eqn)
            continue
        (left, right, *group_sizes), (result,) = eqn.invars, eqn.outvars
        operands = [rounded(left, eqn), rounded(right, eqn), *group_sizes]
        half = result if result.aval.dtype == dtype else core.Var(result.aval.update(dtype=dtype, weak_type=False))
        add(eqn.replace(operands, [half], params=eqn.params | precision.matmul_params))
        if half is not result:
            add(casts.cast(half, result.aval.dtype, eqn).replace(outvars=[result]))
    return rewritten


def _with_casts_before_the_loop(eqn: Any, dtype: Any, casts: _Casts) -> list[core.JaxprEqn]:
    """If a scan uses its slices of a stack only in the half type, the whole stack is cast first.

    Otherwise it would save a second stack of the slices that it has cast, and stack their gradients in float32.
    """
    if describe(eqn).kind is not Kind.SCAN:
        return [eqn]
    body, operands = eqn.params["jaxpr"].jaxpr, list(eqn.invars)
    uses = collections.Counter([*variables_in(body.outvars), *operands_of(body.eqns)])
    scanned = {id(var): i for i, var in enumerate(body.invars) if shape_of(var) != shape_of(operands[i])}
    arguments, hoisted, kept = list(body.invars), [], []
    for inner in body.eqns:
        is_cast = inner.primitive.name == "convert_element_type" and _is_rounding(inner, dtype)
        if is_cast and id(inner.invars[0]) in scanned and uses[inner.invars[0]] == 1:
            index = scanned[id(inner.invars[0])]
            hoisted.append(casts.cast(operands[index], dtype, inner))
            operands[index], arguments[index] = hoisted[-1].outvars[0], inner.outvars[0]
        else:
            kept.append(inner)
    without_casts = once_per_jaxpr(lambda body: body.replace(invars=arguments, eqns=kept))
    return [*hoisted, with_inner_jaxprs(eqn, without_casts).replace(invars=operands)]


def _is_rounding(cast: Any, dtype: Any) -> bool:
    return cast.outvars[0].aval.dtype == dtype and cast.invars[0].aval.dtype.itemsize > dtype.itemsize


def shared_copies(eqns: Iterable[Any]) -> dict[core.Var, core.Var]:
    """For each operand that `round_matmuls` has made for one of several matmuls, the copy that they all read."""
    calls = (eqn for eqn in eqns if eqn.primitive.name == "custom_jvp_call")
    return {eqn.outvars[0]: eqn.invars[1] for eqn in calls if _SHARED_COPY in str(eqn.source_info.name_stack)}


@jax.custom_jvp
def _shared_copy(x: jax.Array, copy: jax.Array) -> jax.Array:
    """One use of `x` in the half type. All uses save the same `copy`, but their gradients add up in the type of `x`."""
    return copy


@_shared_copy.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return primals[1], tangents[0].astype(primals[1].dtype)
