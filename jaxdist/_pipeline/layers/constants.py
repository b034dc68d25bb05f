"""Hoists the constants out of branches and scans, so that layers which differ only in them are seen to be alike."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat, new_jaxpr
from jaxdist._analysis.jaxprs import Jaxpr, as_function, scan_operands
from jaxdist._analysis.kernel_calls import called_kernel
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._passes.scans import Body, scan_with_body


def with_constants_hoisted(eqn: Any) -> Jaxpr | None:
    """A jaxpr that computes what a `cond` or a `scan` does, but passes its bodies' literals in as operands.

    Returns None for any other equation, and for one whose bodies hold no literals or constants.
    """
    kind = describe(eqn).kind
    if kind not in (Kind.COND, Kind.SCAN) or eqn.params.get("branches_platforms"):
        return None
    bodies = list(map(_without_literals, eqn.params["branches"] if kind is Kind.COND else [eqn.params["jaxpr"]]))
    constants = {var: constant for body in bodies for var, constant in body.constants.items()}

    def run(hoisted: list[jax.Array], operands: list[jax.Array]) -> Sequence[jax.Array]:
        def function_of(body: Flat) -> Body:
            function = as_function(new_jaxpr([*constants, *body.arguments], body.eqns, body.results))
            return lambda arguments: function(*hoisted, *arguments)

        if kind is Kind.COND:
            return lax.switch(operands[0], list(map(function_of, bodies)), operands[1:])
        return scan_with_body(eqn, function_of(bodies[0]), scan_operands(eqn, operands), eqn.params["length"])

    if not constants:
        return None
    traced = Flat.of(jax.make_jaxpr(run)([var.aval for var in constants], [var.aval for var in eqn.invars]))
    traced.constants |= zip(traced.arguments, constants.values(), strict=False)
    traced.arguments = traced.arguments[len(constants) :]
    return traced.closed()


def _without_literals(body: Jaxpr) -> Flat:
    """The body with a constant in the place of each literal."""
    flat = Flat.of(body)
    flat.inline_calls(lambda eqn: eqn.primitive.name == "jit" and not called_kernel(eqn))
    flat.inline({eqn: inner for eqn in flat.eqns if (inner := with_constants_hoisted(eqn))})

    def as_variable(atom: Any) -> core.Var:
        if isinstance(atom, core.Var):
            return atom
        var = core.Var(atom.aval)
        flat.constants[var] = atom.val
        return var

    flat.eqns = [eqn.replace(invars=list(map(as_variable, eqn.invars))) for eqn in flat.eqns]
    return flat
