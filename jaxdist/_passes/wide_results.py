"""Has the half-precision matmuls that make gradients give them in float32, where a sum follows.

That is for speed in a sum over blocks or microbatches. A GPU's matmul can add its result to a float32 array as it
writes it, but with a rounded result in between, the addition is a pass of its own. And it is for accuracy in a sum over
many devices, which rounds once for each.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.dim_rules import Dims
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.follow_dims import follow_dims
from jaxdist._analysis.jaxprs import Jaxpr, as_function, bind_primitive, is_remat, variables_in
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._kernels.operands import platform
from jaxdist._passes.rewrite import Bind, Rule

_FLOAT32, _HALF_TYPES = jnp.dtype(jnp.float32), (jnp.bfloat16, jnp.float16)

# From about here on, a ring of devices doubles the error that bfloat16 has anyway (`benchmarks/ring_rounding.py`).
MANY_DEVICES = 64


def wide_sums_over_examples(jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int, devices: int) -> Rule:
    """The rule for the matmuls that sum over the examples. The compiler then adds the devices' terms in float32.

    `batch` has the indices of the batch's leaves among the arguments, and `rows_dim` is their dim of examples.
    """
    arguments = [Dims.of(aval) for aval in jaxpr.in_avals]
    operations = follow_dims(jaxpr, arguments, devices).operations
    examples = {arguments[i].dims[rows_dim].group for i in batch}

    def have_examples(arrays: list[Dims]) -> bool:
        return any(dim.group in examples for x in arrays for dim in x.dims)

    matmuls = (op for op in operations if describe(op.eqn).is_matmul)
    sums = {id(op.eqn) for op in matmuls if have_examples(op.operands) and not have_examples(op.results)}
    return lambda eqn: _summed_in_float32 if id(eqn) in sums else None


def _summed_in_float32(bind: Bind, *operands: jax.Array, **params: Any) -> jax.Array:
    dtype = params["preferred_element_type"] or jnp.result_type(*operands[:2])
    if dtype not in _HALF_TYPES:
        return bind(*operands, **params)
    return bind(*operands, **params | {"preferred_element_type": _FLOAT32}).astype(dtype)


def with_wide_results(fn: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, PyTree]:
    """`fn()`, which returns gradients and other results. A gradient that a matmul makes may come back in float32."""
    if platform() == "cpu":  # It would have to widen the operands too.
        return fn()
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
    flat = Flat.of(jaxpr)
    flat.inline_calls(lambda eqn: describe(eqn).is_plain_call and not is_remat(eqn))
    returned = collections.Counter(variables_in(flat.results))
    widened = {
        eqn for var in flat.results[: len(jax.tree.leaves(shapes[0]))] for eqn in _from_matmul(flat, var, returned)
    }
    flat.inline({eqn: _in_float32(eqn) for eqn in widened})
    return with_leaves(shapes, as_function(flat.closed())())


def _from_matmul(flat: Flat, var: Any, returned: collections.Counter[core.Var]) -> list[core.JaxprEqn]:
    """The half-precision matmul that makes `var`, with the moves and casts after it, if nothing else reads those."""
    eqns = []
    while (eqn := flat.maker(var)) and len(flat.users(var)) + returned[var] == 1:
        eqns.append(eqn)
        if eqn.primitive.name == "dot_general":
            return eqns if var.aval.dtype in _HALF_TYPES else []
        if not (describe(eqn).is_move or eqn.primitive.name == "convert_element_type"):
            break
        var = eqn.invars[0]
    return []


def _in_float32(eqn: Any) -> Jaxpr:
    """A jaxpr for one of those equations, whose result is float32. Only the matmul's operands keep their type."""
    if eqn.primitive.name == "dot_general":
        params, operands = eqn.params | {"preferred_element_type": _FLOAT32}, [var.aval for var in eqn.invars]
    else:
        params, operands = eqn.params, [eqn.invars[0].aval.update(dtype=_FLOAT32)]
    if eqn.primitive.name == "convert_element_type":
        return jax.make_jaxpr(lambda x: x)(*operands)
    return jax.make_jaxpr(functools.partial(bind_primitive, eqn.primitive, **params))(*operands)
