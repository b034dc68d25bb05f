"""Mixed precision: products run in a half type, and everything around them as the user wrote it.

Casting the parameters would not do: one float32 operand puts all later products back in float32.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import shape_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._kernels.operands import kernels_in
from jaxdist._passes.recomputation import is_open
from jaxdist._passes.rewrite import Bind, Wrapper, equation_for, map_jaxprs, replace_equations, with_inner_jaxprs

_DEFAULT = lax.Precision.DEFAULT, lax.Precision.DEFAULT


@dataclasses.dataclass(frozen=True)
class HalfPrecision:
    """The rule that runs products in `dtype`, for all those that `round_products` has not seen to.

    They are those of a pass that is not differentiated, and those of custom derivatives, which JAX traces late.

    A product that asks for a precision of its own is left alone. JAX writes `default_matmul_precision` into every
    product as if it had asked, so the function is traced without that setting, and the rule gives it back to the
    products that stay wide.

    Attributes:
        dtype: The half type.
        platform: That of the devices.
        ambient: The precision that a product gets from the settings around the step.
    """

    dtype: str
    platform: str
    ambient: Any = dataclasses.field(default_factory=lambda: _ambient_precision())

    def __call__(self, eqn: core.JaxprEqn) -> Wrapper | None:
        if runs_in_half(eqn, self.dtype):
            return functools.partial(self._in_half, eqn.outvars[0].aval)
        if _is_half_already(eqn, self.dtype):
            return _widened if self.platform == "cpu" and _has_wide_result(eqn) else None
        is_left_alone = describe(eqn).is_product or describe(eqn).kind in (Kind.SHARD_MAP, Kind.PALLAS)
        return self._with_ambient if is_left_alone and self.ambient is not None else None

    def _in_half(
        self, result: Any, bind: Bind, left: jax.Array, right: jax.Array, *group_sizes: Any, **params: Any
    ) -> jax.Array:
        operands = left.astype(self.dtype), right.astype(self.dtype), *group_sizes
        return bind(*operands, **params | half_params(self.dtype)).astype(result.dtype)

    def _with_ambient(self, bind: Bind, *operands: jax.Array, **params: Any) -> Any:
        """Runs a product, or a kernel with products in it."""

        def restored(params: dict[str, Any]) -> dict[str, Any]:
            return params | {"precision": params["precision"] or self.ambient}

        def in_kernel(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
            is_wide = describe(eqn).is_product and not _is_half_already(eqn, self.dtype)
            return eqn.replace(params=restored(eqn.params)) if is_wide else None

        if "jaxpr" in params:
            return bind(*operands, **params | {"jaxpr": replace_equations(params["jaxpr"], in_kernel)})
        return bind(*operands, **restored(params))


@contextlib.contextmanager
def in_precision(dtype: str | None) -> Iterator[None]:
    """The context in which to trace a function whose products are to run in `dtype`, if there is one."""
    if dtype is None:
        yield
        return
    with jax.default_matmul_precision(None), kernels_in(dtype):
        yield


def half_params(dtype: Any) -> dict[str, Any]:
    """What a product with half operands is told. Its result is half too, though it sums in float32."""
    return {"preferred_element_type": jnp.dtype(dtype), "precision": _DEFAULT}


def runs_in_half(eqn: Any, dtype: Any) -> bool:
    """Whether `eqn` is a product whose operands the policy rounds to `dtype`."""
    if not describe(eqn).is_product or _is_half_already(eqn, dtype):
        return False
    dtypes = [var.aval.dtype for var in eqn.invars[:2]]
    if not all(jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits >= 16 for dtype in dtypes):
        return False  # Integers and float8 are the user's own quantisation.
    if eqn.params["precision"] not in (None, _DEFAULT, lax.DotAlgorithmPreset.DEFAULT):
        return False
    if eqn.primitive.name != "dot_general":
        return True
    # An outer product or a weighted sum gains nothing, and may be a rotary angle or a loss weight.
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    is_outer_product = math.prod(eqn.invars[0].aval.shape[dim] for dim in contracted) == 1
    is_weighted_sum = math.prod(eqn.outvars[0].aval.shape[len(batch) :]) == 1
    return not (is_outer_product or is_weighted_sum)


def _is_half_already(eqn: Any, dtype: Any) -> bool:
    """Then it keeps the result that its author has asked for."""
    return describe(eqn).is_product and all(var.aval.dtype == dtype for var in eqn.invars[:2])


def _has_wide_result(eqn: Any) -> bool:
    return eqn.outvars[0].aval.dtype == jnp.float32 and eqn.params["precision"] in (None, _DEFAULT)


def _widened(bind: Bind, left: jax.Array, right: jax.Array, *group_sizes: Any, **params: Any) -> jax.Array:
    """On CPUs with AVX-512, some bfloat16 products with a float32 result fail as they run. This gives the same."""
    return bind(left.astype(jnp.float32), right.astype(jnp.float32), *group_sizes, **params)


def _ambient_precision() -> Any:
    vector = jax.ShapeDtypeStruct((2,), jnp.float32)
    (product,) = jax.make_jaxpr(lambda x: lax.dot(x, x))(vector).eqns
    return product.params["precision"]


def round_products(jaxpr: core.Jaxpr, dtype: Any) -> core.Jaxpr:
    """`jaxpr` with its products in `dtype`. It comes before differentiation, so that what is saved is in that type."""
    inner = functools.partial(round_products, dtype=dtype)
    eqns = [with_inner_jaxprs(eqn, inner) if is_open(eqn) else eqn for eqn in jaxpr.eqns]
    eqns = [new for eqn in eqns for new in _with_casts_before_the_loop(dtype, eqn)]
    return jaxpr.replace(eqns=_with_half_products(dtype, eqns))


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
