"""Averages the gradients of scanned layers over the replicas inside the backward loop.

XLA overlaps no collective with a loop that it stands outside of. So if the chain averaged the stacked gradients, the
devices would wait for all of them at the end of the step. Inside the loop, each layer's all-reduce runs beside the
matmuls that follow it.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    ScanOperands,
    as_function,
    bind_primitive,
    is_remat,
    scan_operands,
    shape_of,
    variables_in,
    with_inner,
)
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.trace import Trace
from jaxdist._collectives.axes import compiler_axes
from jaxdist._passes.scans import scan_with_body

Arrays = list[jax.Array]
Mean = Callable[[Arrays], Arrays]  # from some of a replica's gradients to their means over the replicas

# Elements in one layer's slice of a stack. A smaller all-reduce is mostly latency, so it joins a bucket after the loop.
LARGE_SLICE = 2**18


def scans_large_weights(trace: Trace) -> bool:
    """Whether the loss has a scan over large slices of arrays that could be stacked parameters."""
    stacks = {x.size for x in jax.tree.leaves(trace.inputs.params) if hasattr(x, "size")}
    scans = (eqn for eqn in trace.equations if describe(eqn).kind is Kind.SCAN)
    scanned = (var for eqn in scans for var in scan_operands(eqn, eqn.invars).scanned)
    return any(_has_large_slices(var) and math.prod(shape_of(var)) in stacks for var in scanned)


def _has_large_slices(var: Any) -> bool:
    return shape_of(var)[0] > 1 and math.prod(shape_of(var)[1:]) >= LARGE_SLICE


class _Stack(NamedTuple):
    """A gradient that a scan stacks, with the dtypes to which it is then cast, and the equations that rearrange it."""

    var: core.Var
    casts: list[Any]
    moves: list[core.JaxprEqn]


def mean_of_gradients(backward_pass: Callable[[], Arrays], mean: Mean) -> Arrays:
    """`mean(backward_pass())`, with each large gradient that a scan stacks averaged slice by slice within that scan."""
    flat = Flat.of(jax.make_jaxpr(backward_pass)())
    flat.inline_calls(lambda eqn: describe(eqn).is_plain_call and not is_remat(eqn) and _holds_a_scan(eqn))
    returned = collections.Counter(variables_in(flat.results))
    stacks = {i: stack for i, var in enumerate(flat.results) if (stack := _stack_behind(flat, var, returned))}
    casts = {stack.var: stack.casts for stack in stacks.values()}

    flat.results = [stacks[i].var if i in stacks else var for i, var in enumerate(flat.results)]
    flat.inline({scan: _with_mean(scan, casts, mean) for scan in dict.fromkeys(map(flat.maker, casts))})
    grads = as_function(Flat.of(flat.closed()).closed())()
    others = iter(mean([x for i, x in enumerate(grads) if i not in stacks]))
    return [functools.reduce(_moved, stacks[i].moves, x) if i in stacks else next(others) for i, x in enumerate(grads)]


def _holds_a_scan(eqn: core.JaxprEqn) -> bool:
    return any(describe(inner).kind is Kind.SCAN for inner in with_inner(eqn))


def _stack_behind(flat: Flat, var: Any, returned: Mapping[core.Var, int]) -> _Stack | None:
    """The result of a scan that becomes the gradient `var`, if that is large, and nothing else reads it on its way."""
    casts, moves = list[Any](), list[core.JaxprEqn]()
    while (eqn := flat.maker(var)) and len(flat.users(var)) + returned[var] == 1:
        if describe(eqn).kind is Kind.SCAN:
            is_stacked = shape_of(var) != eqn.params["jaxpr"].out_avals[eqn.outvars.index(var)].shape
            return _Stack(var, casts, moves) if is_stacked and _has_large_slices(var) else None
        if eqn.primitive.name == "convert_element_type":
            casts.insert(0, var.aval.dtype)
        elif describe(eqn).is_move and len(eqn.invars) == len(eqn.outvars) == 1:
            moves.insert(0, eqn)
        else:
            break
        var = eqn.invars[0]
    return None


def _with_mean(scan: Any, casts: Mapping[core.Var, list[Any]], mean: Mean) -> Jaxpr:
    """A jaxpr for the equation `scan`, in which the stacked results that have `casts` are cast and averaged."""
    averaged = [var for var in scan.outvars if var in casts]

    def cast_and_average(grads: Arrays) -> Arrays:
        return mean([functools.reduce(jnp.astype, casts[var], x) for var, x in zip(averaged, grads, strict=True)])

    loop = _averaging_an_iteration_later if compiler_axes() else _averaging_at_once
    return jax.make_jaxpr(lambda *operands: loop(scan, averaged, cast_and_average, scan_operands(scan, [*operands])))(
        *(var.aval for var in scan.invars)
    )


def _iteration(scan: Any, operands: Sequence[jax.Array]) -> dict[core.Var, jax.Array]:
    return dict(zip(scan.outvars, as_function(scan.params["jaxpr"])(*operands), strict=True))


def _averaging_at_once(scan: Any, averaged: list[core.Var], mean: Mean, operands: ScanOperands[jax.Array]) -> Arrays:
    def body(operands: Sequence[jax.Array]) -> Arrays:
        results = _iteration(scan, operands)
        results.update(zip(averaged, mean([results[var] for var in averaged]), strict=True))
        return list(results.values())

    return scan_with_body(scan, body, operands, scan.params["length"])


def _averaging_an_iteration_later(
    scan: Any, averaged: list[Any], mean: Mean, operands: ScanOperands[jax.Array]
) -> Arrays:
    """For sharded gradients, whose reduce-scatter XLA schedules so late that no matmul is left to hide their mean.

    The first iteration has no gradient before it. It averages zeros, into the slot that the second one then fills.
    """
    length, is_reversed = scan.params["length"], scan.params["reverse"]

    def put(stacks: Arrays, grads: Arrays, slot: Any) -> Arrays:
        pairs = zip(stacks, mean(grads), strict=True)
        return [lax.dynamic_update_index_in_dim(x, row, slot, 0, allow_negative_indices=False) for x, row in pairs]

    def body(state: tuple[Arrays, Arrays, Arrays], scanned: tuple[jax.Array, Arrays]) -> tuple[Any, Arrays]:
        (carry, waiting, stacks), (slot, slices) = state, scanned
        results = _iteration(scan, [*operands.constants, *carry, *slices])
        grads, others = [results.pop(var) for var in averaged], list(results.values())
        return (others[: len(carry)], grads, put(stacks, waiting, slot)), others[len(carry) :]

    zeros = [jnp.zeros(shape_of(var)[1:], var.aval.dtype) for var in averaged]
    stacks = [jnp.zeros((length, *x.shape), x.dtype) for x in jax.eval_shape(mean, zeros)]
    slots_before = jnp.clip(jnp.arange(length) + (1 if is_reversed else -1), 0, length - 1)
    start, scanned = (operands.carry, zeros, stacks), (slots_before, operands.scanned)
    (carry, waiting, stacks), outputs = lax.scan(body, start, scanned, length, is_reversed, scan.params["unroll"])
    means, others = iter(put(stacks, waiting, 0 if is_reversed else length - 1)), iter(carry + outputs)
    return [next(means if var in averaged else others) for var in scan.outvars]


def _moved(x: jax.Array, eqn: core.JaxprEqn) -> jax.Array:
    return bind_primitive(eqn.primitive, x, **eqn.params)
