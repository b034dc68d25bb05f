"""The trainer's mixed precisions: which matmuls run in a half type, and how."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._analysis.jaxprs import Jaxpr, with_inner
from jaxdist._analysis.primitives import describe

DEFAULT_PRECISION = lax.Precision.DEFAULT, lax.Precision.DEFAULT


@dataclasses.dataclass(frozen=True)
class Precision:
    """Matmuls and convolutions run in `dtype`, and everything around them as the user wrote it.

    Casting the parameters would not do: one float32 operand puts all later matmuls back in float32.

    Attributes:
        needs_loss_scaling: Whether small gradients would underflow without it.
        has_float8: Whether the large matmuls of the layers are rounded further, as `float8.py` chooses.
    """

    dtype: Any
    needs_loss_scaling: bool = False
    has_float8: bool = False

    def takes(self, eqn: Any) -> bool:
        """Whether `eqn` is a matmul or a convolution whose operands are to be rounded."""
        return describe(eqn).is_matmul and not self.is_met_by(eqn) and self.may_round(eqn)

    def may_round(self, eqn: Any) -> bool:
        """Whether a matmul leaves its rounding to the trainer, whatever types its operands have."""
        dtypes = [var.aval.dtype for var in eqn.invars[:2]]
        if not all(jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits >= 16 for dtype in dtypes):
            return False  # Integers and float8 are the user's own quantisation.
        if eqn.params["precision"] not in (None, DEFAULT_PRECISION, lax.DotAlgorithmPreset.DEFAULT):
            return False
        if eqn.primitive.name != "dot_general":
            return True
        # An outer product or a weighted sum gains nothing, and may be a rotary angle or a loss weight.
        (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
        is_outer_product = math.prod(eqn.invars[0].aval.shape[dim] for dim in contracted) == 1
        is_weighted_sum = math.prod(eqn.outvars[0].aval.shape[len(batch) :]) == 1
        return not (is_outer_product or is_weighted_sum)

    def is_met_by(self, eqn: Any) -> bool:
        """Whether `eqn` is a matmul whose operands have this dtype already. Such a matmul keeps its result's dtype."""
        return describe(eqn).is_matmul and all(var.aval.dtype == self.dtype for var in eqn.invars[:2])

    @property
    def matmul_params(self) -> dict[str, Any]:
        """The parameters of a matmul with rounded operands. Its result is rounded too, though it sums in float32."""
        return {"preferred_element_type": self.dtype, "precision": DEFAULT_PRECISION}

    def matmul(self, bind: Callable[..., Any], left: jax.Array, right: jax.Array, *others: Any, **params: Any) -> Any:
        """Runs a matmul that it `takes`, and gives the result in the type that the original would have."""
        result_type = params["preferred_element_type"] or jnp.result_type(left, right)
        rounded = left.astype(self.dtype), right.astype(self.dtype)
        return bind(*rounded, *others, **params | self.matmul_params).astype(result_type)


PRECISIONS = {
    "bfloat16": Precision(jnp.dtype(jnp.bfloat16)),
    "float16": Precision(jnp.dtype(jnp.float16), needs_loss_scaling=True),
    "float8": Precision(jnp.dtype(jnp.bfloat16), has_float8=True),
}


def precision_named(name: str | None) -> Precision | None:
    return None if name is None else PRECISIONS[name]


def has_bfloat16_matmuls(jaxpr: Jaxpr) -> bool:
    """Whether any matmul or convolution of `jaxpr`, at any depth, has bfloat16 operands."""
    return any(PRECISIONS["bfloat16"].is_met_by(inner) for eqn in jaxpr.eqns for inner in with_inner(eqn))
