"""A workaround for the TPU's compiler in a partly manual `shard_map`, such as the one around the chain.

It makes one broadcast of a scalar for all arrays of a shape, and gives that one sharding. A weight that is split by
rows is then sent round to be updated in the split of one that is split by columns. `tests/tpu/test_tpu_workarounds.py`
fails once that is mended.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import as_function, shape_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._passes.rewrite import equation_for, map_jaxprs, with_inner_jaxprs


def with_unshared_scalars(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with a copy of each scalar for each of its uses on a matrix."""

    def rewritten(*args: PyTree) -> PyTree:
        jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*args)
        return with_leaves(out, as_function(map_jaxprs(jaxpr, _unshare_scalars))(*jax.tree.leaves(args)))

    return rewritten


def _unshare_scalars(jaxpr: core.Jaxpr) -> core.Jaxpr:
    eqns: list[core.JaxprEqn] = []
    latest: dict[Any, core.Var] = {}

    def own_copy(var: Any, user: core.JaxprEqn) -> Any:
        is_literal = isinstance(var, core.Literal)
        is_index = is_literal and not jnp.issubdtype(var.aval.dtype, jnp.floating)
        if is_index or getattr(var.aval, "shape", None) != ():
            return var
        # Each copy is made from the last, since equal barriers would be merged too.
        scalar = (float(var.val).hex(), var.aval) if is_literal else var
        eqns.append(equation_for(lax.optimization_barrier, [latest.get(scalar, var)], user))
        latest[scalar] = eqns[-1].outvars[0]
        return latest[scalar]

    for eqn in jaxpr.eqns:
        if any(len(shape_of(var)) > 1 for var in eqn.outvars) and describe(eqn).kind is not Kind.PALLAS:
            eqn = with_inner_jaxprs(eqn, _unshare_scalars).replace(invars=[own_copy(var, eqn) for var in eqn.invars])
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)
