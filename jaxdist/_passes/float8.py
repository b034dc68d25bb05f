"""Runs the large matmuls of the layers in float8.

Which those are is seen only in the whole loss, so `mark_float8` marks them in its trace, with a named scope. The pass
`to_float8` replaces them once the batch has been split and the layers have been partitioned.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxdist._analysis.flat import new_jaxpr
from jaxdist._analysis.float8 import Matmul, choose_float8, summarize
from jaxdist._analysis.jaxprs import Jaxpr, as_function, scan_operands, variables_in
from jaxdist._analysis.kernel_calls import is_placeholder
from jaxdist._analysis.precision import Precision
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import PyTree
from jaxdist._kernels import float8
from jaxdist._passes.options import PassOptions
from jaxdist._passes.precision import shared_copies
from jaxdist._passes.recompute_cheap import has_body_to_rewrite
from jaxdist._passes.rewrite import (
    copy_of,
    equation_for,
    in_scope,
    once_per_jaxpr,
    replace_equations,
    with_equations,
    with_inner_jaxprs,
)
from jaxdist._passes.scans import scan_with_body

_MARK = "jaxdist_float8"


def mark_float8(
    jaxpr: Jaxpr, weights: int, precision: Precision, *, is_layer: bool = False
) -> tuple[Jaxpr, tuple[Matmul, ...]]:
    """`jaxpr` with its float8 matmuls marked, and how each matmul will run. Its first arguments are `weights`."""
    reasons = choose_float8(jaxpr, weights, precision, is_layer=is_layer)

    def marked(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
        if is_placeholder(eqn):  # The kernel of the experts makes the same choice for itself.
            return eqn
        return in_scope(eqn, _MARK) if reasons.get(eqn) == "" else None

    return replace_equations(jaxpr, marked), summarize(reasons, precision)


def layer_in_float8(
    fn: Callable[[Any, jax.Array], jax.Array], precision: Precision
) -> Callable[[Any, jax.Array], jax.Array]:
    """`fn(weights, rows)`, which is a part of a layer, with its large matmuls in float8."""

    def run(weights: PyTree, rows: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves(weights)
        marked, _ = mark_float8(jax.make_jaxpr(fn)(weights, rows), len(leaves), precision, is_layer=True)
        (results,) = as_function(to_float8(marked, PassOptions(precision)))(*leaves, rows)
        return results

    return run


def to_float8(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    """The pass that replaces each marked matmul by the rounding of its operands and a float8 matmul."""
    has_float8 = options.precision is not None and options.precision.has_float8
    return _Rewriter().rebuild(jaxpr) if has_float8 else jaxpr


def _quantize(summed: tuple[int, ...], x: jax.Array) -> float8.Scaled:
    return float8.quantize(x, summed)


def _matmul(form: float8.Einsum, left: jax.Array, right: jax.Array, *rounded: jax.Array) -> jax.Array:
    return float8.matmul(form, left, right, float8.Scaled(*rounded[:2]), float8.Scaled(*rounded[2:]))


class _Rewriter:
    def __init__(self) -> None:
        self.rebuild = once_per_jaxpr(self._rebuild)
        self._traced: dict[Any, core.JaxprEqn] = {}
        self._roundings: set[core.JaxprEqn] = set()

    def _call(self, fn: Callable[..., Any], setting: Any, operands: list[Any], beside: core.JaxprEqn) -> core.JaxprEqn:
        """The equation for `fn(setting, *operands)`. It is traced once for all the layers."""
        key = fn, setting, beside.ctx, *(var.aval for var in operands)
        if key not in self._traced:
            self._traced[key] = equation_for(jax.jit(functools.partial(fn, setting)), operands, beside)
        return copy_of(self._traced[key], operands, beside)

    def _rebuild(self, jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns: list[core.JaxprEqn] = []
        copies = shared_copies(jaxpr.eqns)
        roundings: dict[Any, core.JaxprEqn] = {}  # Matmuls that read one array, as q, k and v do, share its rounding.

        def rounded(var: Any, summed: tuple[int, ...], matmul: core.JaxprEqn) -> list[core.Var]:
            var = copies.get(var, var)
            if (var, summed) not in roundings:
                roundings[var, summed] = self._call(_quantize, summed, [var], matmul)
                eqns.append(roundings[var, summed])
            return roundings[var, summed].outvars

        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "dot_general" and _MARK in str(eqn.source_info.name_stack):
                pairs = zip(eqn.invars, eqn.params["dimension_numbers"][0], strict=True)
                operands = [*eqn.invars, *(x for var, summed in pairs for x in rounded(var, tuple(summed), eqn))]
                eqns.append(self._call(_matmul, float8.Einsum.of(eqn), operands, eqn).replace(outvars=eqn.outvars))
            else:
                eqn = with_inner_jaxprs(eqn, self.rebuild) if has_body_to_rewrite(eqn) else eqn
                eqns.append(self._with_stacks_rounded_first(eqn) if describe(eqn).kind is Kind.SCAN else eqn)
        self._roundings.update(roundings.values())
        return with_equations(jaxpr, eqns)

    def _with_stacks_rounded_first(self, scan: Any) -> core.JaxprEqn:
        """If a scan rounds its slices of a stack of weights, the whole stack is rounded before it.

        Its scales then take one collective for all the layers, and the loop only gathers and saves nothing of it.
        """
        body = scan.params["jaxpr"]
        slices = scan_operands(scan, body.jaxpr.invars).scanned
        early = [eqn for eqn in body.eqns if eqn in self._roundings and set(variables_in(eqn.invars)) <= set(slices)]
        if not early:
            return scan
        arguments = [*body.jaxpr.invars, *(var for eqn in early for var in eqn.outvars)]
        rest = core.ClosedJaxpr(
            new_jaxpr(
                arguments, [eqn for eqn in body.eqns if eqn not in early], body.jaxpr.outvars, body.jaxpr.constvars
            ),
            body.consts,
        )

        @jax.jit
        def rounded_first(*arrays: jax.Array) -> list[jax.Array]:
            operands = scan_operands(scan, list(arrays))
            stacks = dict(zip(slices, operands.scanned, strict=True))
            rounded = [x for eqn in early for x in jax.vmap(as_function(eqn.params["jaxpr"]))(stacks[eqn.invars[0]])]
            operands = operands._replace(scanned=operands.scanned + rounded)
            return scan_with_body(scan, lambda xs: as_function(rest)(*xs), operands, scan.params["length"])

        return equation_for(rounded_first, scan.invars, scan).replace(outvars=scan.outvars)
