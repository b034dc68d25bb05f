"""Runs a scan's equation in other forms: with another body, or unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._analysis.jaxprs import Jaxpr, ScanOperands, as_function, scan_operands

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
    """A jaxpr that computes what the equation `scan` does, with a call of its body for each iteration."""
    length, body = scan.params["length"], jax.jit(as_function(scan.params["jaxpr"]))

    def run(*operands: jax.Array) -> list[jax.Array]:
        constants, carry, scanned = scan_operands(scan, list(operands))
        slices, outputs = [jnp.unstack(x) for x in scanned], {}
        for index in range(length)[:: -1 if scan.params["reverse"] else 1]:
            results = body(*constants, *carry, *(x[index] for x in slices))
            carry, outputs[index] = results[: len(carry)], results[len(carry) :]
        return carry + [jnp.stack(ys) for ys in zip(*(outputs[index] for index in range(length)), strict=True)]

    return jax.make_jaxpr(run)(*(var.aval for var in scan.invars))
