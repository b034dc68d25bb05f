"""Mixed precision: products run in a half type, and everything around them as the user wrote it.

Casting the parameters would not do: one float32 operand puts all later products back in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._jaxprs import rewritten
from jaxdist._trees import PyTree


def in_precision(fn: Callable[..., PyTree], dtype: str | None, platform: str) -> Callable[..., PyTree]:
    """`fn` with its matrix products and convolutions in `dtype`. Differentiate inside `fn`, to reach both passes."""

    def substitute(eqn: core.JaxprEqn) -> Callable[..., jax.Array] | None:
        return functools.partial(_half_product, eqn, dtype, platform) if _is_product(eqn) else None

    return fn if dtype is None else rewritten(fn, lambda jaxpr, args: substitute)


def _half_product(eqn: Any, dtype: Any, platform: str, *operands: jax.Array) -> jax.Array:
    # Not every back end has a convolution from half operands to a float32 result. On CPUs with AVX-512, some
    # bfloat16 products with such a result compile, and then fail as they run.
    narrow = eqn.primitive.name == "conv_general_dilated" or (platform, dtype) == ("cpu", "bfloat16")
    params = eqn.params | {"preferred_element_type": jnp.dtype(dtype if narrow else "float32"), "precision": None}
    left, right, *group_sizes = operands
    product = eqn.primitive.bind(left.astype(dtype), right.astype(dtype), *group_sizes, **params)
    return product.astype(eqn.outvars[0].aval.dtype)


def _is_product(eqn: Any) -> bool:
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
        return False
    left, right = (var.aval for var in eqn.invars[:2])
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (left, right)):
        return False
    # The highest precision is the user's way to opt out, unless every product has it.
    is_default = jax.config.values["jax_default_matmul_precision"] in ("highest", "float32")
    if eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2 and not is_default:
        return False
    if eqn.primitive.name != "dot_general":
        return True
    # An outer product or a weighted sum gains nothing, and may be a rotary angle or a loss weight.
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    return math.prod(left.shape[dim] for dim in summed) > 1 and math.prod(eqn.outvars[0].aval.shape[len(batch) :]) > 1
