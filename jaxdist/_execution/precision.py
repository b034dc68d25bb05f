"""Mixed precision: products run in a half type, and everything around them as the user wrote it.

Casting the parameters would not do: one float32 operand puts all later products back in float32.
"""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._tracing.primitives import Kind, describe
from jaxdist._tracing.rewrite import Bind, Wrapper, replace_equations

_DEFAULT = lax.Precision.DEFAULT, lax.Precision.DEFAULT


@dataclasses.dataclass(frozen=True)
class HalfPrecision:
    """The rule that runs products in `dtype`. Apply it after differentiation, so that it reaches both passes.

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

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision(None)

    def __call__(self, eqn: core.JaxprEqn) -> Wrapper | None:
        if describe(eqn).is_product and _may_be_half(eqn):
            return functools.partial(self._in_half, eqn)
        is_left_alone = describe(eqn).is_product or describe(eqn).kind in (Kind.SHARD_MAP, Kind.PALLAS)
        return self._with_ambient if is_left_alone and self.ambient is not None else None

    def _in_half(
        self, eqn: Any, bind: Bind, left: jax.Array, right: jax.Array, *group_sizes: Any, **params: Any
    ) -> Any:
        # Not every back end has a convolution from half operands to a float32 result. On CPUs with AVX-512, some
        # bfloat16 products with such a result compile, and then fail as they run.
        is_narrow = eqn.primitive.name == "conv_general_dilated" or (self.platform, self.dtype) == ("cpu", "bfloat16")
        params |= {"preferred_element_type": jnp.dtype(self.dtype if is_narrow else "float32"), "precision": _DEFAULT}
        product = bind(left.astype(self.dtype), right.astype(self.dtype), *group_sizes, **params)
        return product.astype(eqn.outvars[0].aval.dtype)

    def _with_ambient(self, bind: Bind, *operands: jax.Array, **params: Any) -> Any:
        """Runs a product, or a kernel with products in it."""

        def restored(params: dict[str, Any]) -> dict[str, Any]:
            return params | {"precision": params["precision"] or self.ambient}

        def in_kernel(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
            return eqn.replace(params=restored(eqn.params)) if describe(eqn).is_product else None

        if "jaxpr" in params:
            return bind(*operands, **params | {"jaxpr": replace_equations(params["jaxpr"], in_kernel)})
        return bind(*operands, **restored(params))


def _may_be_half(eqn: Any) -> bool:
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


def _ambient_precision() -> Any:
    vector = jax.ShapeDtypeStruct((2,), jnp.float32)
    (product,) = jax.make_jaxpr(lambda x: lax.dot(x, x))(vector).eqns
    return product.params["precision"]
