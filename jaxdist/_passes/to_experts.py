"""Calls `experts` for a model's own ragged matmuls, which XLA would run for every expert on every row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat, jaxpr_of
from jaxdist._analysis.jaxprs import equations, shape_of, variables_in
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import narrowed
from jaxdist._analysis.row_rules import ROWS, SHARED, RowRole
from jaxdist._collectives.axes import compiler_axes
from jaxdist._common.trees import is_inexact
from jaxdist._kernels.operands import pad_to, round_up
from jaxdist._passes.experts import experts
from jaxdist._passes.replay import Part, Replay
from jaxdist._passes.rewrite import equation_for
from jaxdist._plans.mesh import BATCH_AXES, SEQUENCE, devices_on


def is_ragged(eqn: Any) -> bool:
    """Whether `eqn` is a plain `lax.ragged_dot`."""
    if eqn.primitive.name != "ragged_dot_general" or eqn.params["group_offset"] is not None:
        return False
    numbers, ranks = eqn.params["ragged_dot_dimension_numbers"], [len(shape_of(var)) for var in eqn.invars]
    is_plain = numbers.dot_dimension_numbers == (((1,), (1,)), ((), ())) and tuple(numbers.rhs_group_dimensions) == (0,)
    return is_plain and ranks == [2, 3, 1] and all(is_inexact(var.aval) for var in eqn.invars[:2])


def ragged_region(flat: Flat, first: Any) -> list[Any]:
    """The ragged matmuls of one expert from `first` on, with what lies between them, or else `first` alone.

    As one call of `experts`, their hidden activations are never sent between devices.
    """
    rows, _, sizes = first.invars
    inside, region = set[core.Var](), []
    for eqn in flat.eqns:
        is_like = is_ragged(eqn) and eqn.invars[2] is sizes
        if (is_like and eqn.invars[0] is rows) or not inside.isdisjoint(variables_in(eqn.invars)):
            inside.update(eqn.outvars)
            region.append(eqn)
    for last in reversed([eqn for eqn in region if is_ragged(eqn)]):
        needed = flat.needed_for(last.outvars, {rows})
        eqns = [eqn for eqn in region if not needed.isdisjoint(eqn.outvars)]
        is_closed = first in eqns and flat.used_outside(eqns) == last.outvars
        if is_closed and flat.can_replace(eqns) and _for_one_expert(eqns):
            return eqns
    return [first]


def _for_one_expert(eqns: Sequence[Any]) -> Any:
    """`eqns` as the `RowJaxpr` of one expert, and the variable for its matrix in place of each stack of them.

    Returns None unless the rows are independent and no other operand has rows.
    """
    rows, _, sizes = eqns[0].invars
    matrices = {
        eqn.invars[1]: core.Var(jax.core.ShapedArray(shape_of(eqn.invars[1])[1:], eqn.invars[1].aval.dtype))
        for eqn in eqns
        if is_ragged(eqn)
    }

    def plain(eqn: Any) -> Any:
        options = {name: eqn.params[name] for name in ("precision", "preferred_element_type")}
        matmul = equation_for(functools.partial(lax.dot, **options), [eqn.invars[0], matrices[eqn.invars[1]]], eqn)
        return matmul.replace(outvars=eqn.outvars)

    if any(is_ragged(eqn) and eqn.invars[2] is not sizes for eqn in eqns):
        return None
    jaxpr = jaxpr_of([plain(eqn) if is_ragged(eqn) else eqn for eqn in eqns], eqns[-1].outvars)
    facts = tuple(ROWS if var is rows else SHARED for var in jaxpr.invars)
    row_jaxpr = RowAnalysis(shape_of(rows)[0], is_differentiated=True).read(jaxpr, facts)
    if row_jaxpr.cause:
        return None
    row_jaxpr = narrowed(row_jaxpr, row_jaxpr.results, [True] * len(facts))
    places_rows = any(x.primitive.name in ("iota", "random_bits") for x in equations(jaxpr))
    takes_rows = any(
        fact.role is RowRole.ROWS and var is not rows and var in jaxpr.invars
        for row_eqn in row_jaxpr.row_eqns
        for var, fact in zip(row_eqn.eqn.invars, row_eqn.operands, strict=True)
        if isinstance(var, core.Var)
    )
    is_apart = row_jaxpr.results == (ROWS,) and not places_rows and not takes_rows
    return (row_jaxpr, matrices) if is_apart and not jaxpr.effects else None


def ragged_as_experts(eqns: Sequence[Any]) -> tuple[Callable[..., list[jax.Array]], list[Any]] | None:
    """A function that computes the region's result by `experts`, and the variables that it takes."""
    if not (found := _for_one_expert(eqns)):
        return None
    row_jaxpr, matrices = found
    rows, _, sizes = eqns[0].invars
    others = [var for var in row_jaxpr.jaxpr.invars if var is not rows and var not in matrices.values()]

    def run(tokens: jax.Array, group_sizes: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        def fn(own: Sequence[jax.Array], some_rows: jax.Array) -> jax.Array:
            values = dict(zip([rows, *matrices.values(), *others], [some_rows, *own, *arrays[len(own) :]], strict=True))
            replay = Replay(Part(jnp.arange(len(some_rows))))
            return replay.run(row_jaxpr, [values[var] for var in row_jaxpr.jaxpr.invars])[0]

        # The rows are in the order of their experts. Interleaving them gives every device its share of each expert's.
        devices = devices_on((*BATCH_AXES, SEQUENCE), compiler_axes())
        length = round_up(len(tokens), devices)
        choices = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(length), "right", method="compare_all")
        choices = jnp.where((choices < len(group_sizes)) & (jnp.arange(length) < len(tokens)), choices, -1)[:, None]

        def interleaved(x: jax.Array, stride: int) -> jax.Array:
            return x.reshape(-1, stride, x.shape[-1]).swapaxes(0, 1).reshape(x.shape)

        by_token = (
            interleaved(pad_to(tokens, 0, length), devices),
            interleaved(choices, devices),
            jnp.ones_like(choices, bool),
        )
        return [interleaved(experts(fn, list(arrays[: len(matrices)]), *by_token), length // devices)[: len(tokens)]]

    return run, [rows, sizes, *matrices, *others]
