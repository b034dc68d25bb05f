"""Runs a scan's equation in other forms: with another body, or unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Jaxpr, ScanOperands, scan_operands
from jaxdist._passes.rewrite import equation_for

# A scan's body as its jaxpr has it: from the constants, the carry and the slices to the carry and the outputs.
Body = Callable[[Sequence[Any]], list[jax.Array]]


def scan_with_body(scan: Any, body: Body, operands: ScanOperands[Any], length: int | None) -> list[jax.Array]:
    """The results of the equation `scan`, if it had this body and these operands."""
    constants, start, scanned = operands

    def iteration(carry: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        results = body([*constants, *carry, *slices])
        return results[: len(carry)], results[len(carry) :]

    carry, stacked = lax.scan(iteration, start, scanned, length, scan.params["reverse"], scan.params["unroll"])
    return carry + stacked


def unrolled(scan: Any) -> Jaxpr:
    """A jaxpr that computes what the equation `scan` does, with a copy of its body for each iteration."""
    body, length = scan.params["jaxpr"], scan.params["length"]
    scan = scan.replace(source_info=scan.source_info.replace(name_stack=source_info_util.new_name_stack()))
    flat = Flat([core.Var(var.aval) for var in scan.invars], {}, [], [])

    def add(eqn: Any) -> list[core.Var]:
        flat.append(eqn)
        return eqn.outvars

    constants, carry, scanned = scan_operands(scan, flat.arguments)
    slices, iterations = [add(equation_for(lax.unstack, [x], scan)) for x in scanned], {}
    for index in range(length)[:: -1 if scan.params["reverse"] else 1]:
        # This equation only marks the place where the body is inlined.
        operands = [*constants, *carry, *(x[index] for x in slices)]
        iterations[index] = scan.replace(operands, list(map(core.Var, body.out_avals)))
        carry = add(iterations[index])[: len(carry)]
    outputs = zip(*(iterations[index].outvars[len(carry) :] for index in range(length)), strict=True)
    flat.results = carry + [add(equation_for(lambda *rows: lax.stack(rows), ys, scan))[0] for ys in outputs]
    flat.inline(dict.fromkeys(iterations.values(), body))
    return flat.closed()
