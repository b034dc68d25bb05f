"""Mixed precision: products run in a half type, and everything around them as the user wrote it.

Casting the parameters would not do: one float32 operand puts all later products back in float32.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._trees import PyTree


def in_precision(fn: Callable[..., PyTree], dtype: str | None) -> Callable[..., PyTree]:
    """`fn` with its matrix products and convolutions in `dtype`. Differentiate inside `fn`, to reach both passes."""

    def rewritten(*args: PyTree) -> PyTree:
        jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.structure(out).unflatten(core.jaxpr_as_fun(_rewrite(jaxpr, dtype))(*jax.tree.leaves(args)))

    return fn if dtype is None else rewritten


def _rewrite(x: Any, dtype: Any) -> Any:
    """A jaxpr, or a parameter of an equation that may hold some, with each product replaced."""
    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=[_rewrite_equation(eqn, dtype) for eqn in x.eqns])
    if isinstance(x, core.ClosedJaxpr):
        return x.replace(jaxpr=_rewrite(x.jaxpr, dtype))
    return tuple(_rewrite(branch, dtype) for branch in x) if type(x) is tuple else x


def _rewrite_equation(eqn: core.JaxprEqn, dtype: Any) -> core.JaxprEqn:
    if eqn.primitive.name in ("pallas_call", "shard_map"):  # their authors have chosen the types
        return eqn
    if not _is_product(eqn):
        return eqn.replace(params={name: _rewrite(value, dtype) for name, value in eqn.params.items()})

    def half_product(*operands: jax.Array) -> jax.Array:
        # Not every back end has a convolution from half operands to a float32 result.
        sums = jnp.dtype(dtype if eqn.primitive.name == "conv_general_dilated" else "float32")
        params = eqn.params | {"preferred_element_type": sums, "precision": None}
        return eqn.primitive.bind(*(x.astype(dtype) for x in operands), **params).astype(eqn.outvars[0].aval.dtype)

    (call,) = jax.make_jaxpr(jax.jit(half_product))(*(var.aval for var in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _is_product(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
        return False
    left, right = (var.aval for var in eqn.invars[:2])
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (left, right)) or len(eqn.invars) > 2:
        return False
    if eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2:  # the user's way to opt out
        return False
    if eqn.primitive.name != "dot_general":
        return True
    # An outer product or a weighted sum gains nothing, and may be a rotary angle or a loss weight.
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    return bool(summed) and math.prod(eqn.outvars[0].aval.shape[len(batch) :]) > 1
