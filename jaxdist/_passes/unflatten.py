"""Undoes a flattening around work that treats each entry on its own.

A flattened array can be sharded only along what was its first dim. The same work on the unflattened array can be
sharded along any. That matters in two places:

- a lookup of each entry of a quantized weight, as in NF4's `table[codes.ravel()].reshape(shape)`, through which the
  tensor splits must follow the weight;
- under `sequence`, work on the tokens of all examples as one list, as in `loss(logits.reshape(-1, words), ...)`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.flat import Flat, jaxpr_of
from jaxdist._analysis.jaxprs import Jaxpr, as_function, shape_of, with_inner
from jaxdist._analysis.kernel_calls import is_placeholder
from jaxdist._analysis.quantized import is_quantized
from jaxdist._passes.entries import for_one_entry
from jaxdist._passes.recompute_cheap import has_body_to_rewrite
from jaxdist._passes.rewrite import call_for, once_per_jaxpr, with_equations, with_inner_jaxprs


def unflatten(jaxpr: Jaxpr, weights: int, *, shards_tokens: bool) -> Jaxpr:
    """`jaxpr`, whose first arguments are `weights`, with such work done in the shapes from before the flattening."""
    has_codes = any(map(is_quantized, jaxpr.in_avals[:weights]))
    if not has_codes and not shards_tokens:
        return jaxpr

    def merged_dim(eqn: Any) -> int | None:
        """The dim of its result into which a reshape merges several, if that is worth undoing."""
        if not _is_reshape(eqn) or not eqn.outvars[0].aval.size:
            return None
        before, after, dtype = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), eqn.outvars[0].aval.dtype
        if has_codes and jnp.issubdtype(dtype, jnp.integer):
            return len(after) - 1 if 0 < len(after) < len(before) and before[: len(after) - 1] == after[:-1] else None
        are_rows = len(after) == 2 < len(before) and before[-1] == after[-1] and jnp.issubdtype(dtype, jnp.floating)
        return 0 if shards_tokens and are_rows else None

    @once_per_jaxpr
    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns = [with_inner_jaxprs(eqn, rebuild) if has_body_to_rewrite(eqn) else eqn for eqn in jaxpr.eqns]
        flat = Flat(jaxpr.invars, {}, eqns, jaxpr.outvars)
        for eqn in eqns:
            if eqn in flat and (dim := merged_dim(eqn)) is not None:
                _undo(flat, eqn, dim)
        return with_equations(jaxpr, flat.eqns)

    return rebuild(jaxpr)


def _is_reshape(eqn: Any) -> bool:
    return eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None


def _undo(flat: Flat, flatten: Any, dim: int) -> None:
    """Replaces `flatten`, which merges dims into `dim`, and the work after it, if that keeps the entries apart."""
    (source,), (flattened,) = flatten.invars, flatten.outvars
    sizes = shape_of(source)[dim : dim + 1 + source.aval.ndim - flattened.aval.ndim]
    work, reshapes = _work_after(flat, flattened, dim)
    region = flat.in_order([flatten, *work, *reshapes])
    results = flat.used_outside(region)
    if not results or flattened in results or not flat.can_replace(region):
        return
    before_reshape = {eqn.outvars[0]: eqn.invars[0] for eqn in reshapes}
    piece = jaxpr_of(flat.in_order(work), [before_reshape.get(var, var) for var in results])
    entry = for_one_entry(core.ClosedJaxpr(piece, ()), piece.invars.index(flattened), dim, is_differentiated=True)
    if not entry or {*entry.argument_dims, *entry.result_dims} - {dim, None}:
        return

    def unflattened(*operands: jax.Array) -> list[jax.Array]:
        dims = [*entry.argument_dims, 0]
        apart = [
            x if own is None or var is flattened else x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])
            for x, own, var in zip(operands, entry.argument_dims, piece.invars, strict=True)
        ]
        positions = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(sizes)
        fn = as_function(entry.jaxpr)
        for _ in sizes:
            fn = jax.vmap(fn, dims, dim)
        return [x.reshape(shape_of(var)) for x, var in zip(fn(*apart, positions), results, strict=True)]

    operands = [source if var is flattened else var for var in piece.invars]
    flat.replace(region, call_for(unflattened, operands, results, region[1]))


def _work_after(flat: Flat, flattened: core.Var, dim: int) -> tuple[set[Any], set[Any]]:
    """The equations after `flattened` whose results still have its merged `dim`, and the reshapes that end them.

    A kernel is left out, since it would then be called for each entry.
    """
    leading = shape_of(flattened)[: dim + 1]
    work, reshapes, pending = set[Any](), set[Any](), flat.users(flattened)
    while pending:
        eqn = pending.pop()
        if all(shape_of(var)[: dim + 1] == leading for var in eqn.outvars):
            if eqn not in work and not eqn.effects and not any(map(is_placeholder, with_inner(eqn))):
                work.add(eqn)
                pending += (user for var in eqn.outvars for user in flat.users(var))
        elif _is_reshape(eqn):
            reshapes.add(eqn)
    return work, reshapes
