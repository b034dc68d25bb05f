"""Writes the gradient of picking one entry from each row, such as a label's logit, as a select.

JAX makes it a scatter into zeros, which an accelerator's compiler fuses with nothing. The logits' cotangent is then
written and read in float32 three times, where a select lets one pass give it in the matmul's type.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, equations, shape_of
from jaxdist._passes.rewrite import Bind, Rule


def dense_scatters(jaxpr: Jaxpr) -> Rule:
    """The rule for the scatters of `jaxpr` that add one entry to each row of a constant array."""
    broadcasts = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "broadcast_in_dim")
    constants = {eqn.outvars[0] for eqn in broadcasts if not shape_of(eqn.invars[0])}
    return lambda eqn: _as_select if _adds_one_to_each_row(eqn) and eqn.invars[0] in constants else None


def _adds_one_to_each_row(eqn: Any) -> bool:
    if eqn.primitive.name != "scatter-add" or isinstance(eqn.invars[0], core.Literal):
        return False
    numbers, (operand, indices, updates) = eqn.params["dimension_numbers"], (var.aval for var in eqn.invars)
    if len(indexed := numbers.scatter_dims_to_operand_dims) != 1 or not operand.size or indices.dtype != jnp.int32:
        return False
    rows = [dim for dim, size in enumerate(operand.shape) if size > 1 and dim not in indexed]
    in_indices = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    if not rows or not in_indices.keys() >= set(rows):
        return False
    is_in_order = sorted(rows, key=in_indices.__getitem__) == rows
    return is_in_order and indices.size == updates.size == operand.size // operand.shape[indexed[0]]


def _as_select(bind: Bind, operand: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any) -> jax.Array:
    (dim,) = params["dimension_numbers"].scatter_dims_to_operand_dims
    if params["mode"] == lax.GatherScatterMode.CLIP:
        indices = indices.clip(0, operand.shape[dim] - 1)
    one_for_each_row = (*operand.shape[:dim], 1, *operand.shape[dim + 1 :])
    is_picked = lax.broadcasted_iota(indices.dtype, operand.shape, dim) == indices.reshape(one_for_each_row)
    return jnp.where(is_picked, operand + updates.reshape(one_for_each_row), operand)
