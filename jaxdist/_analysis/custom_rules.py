"""The rules of a `custom_jvp` or a `custom_vjp` as jaxprs. JAX itself traces them only when it differentiates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdist._analysis.jaxprs import Jaxpr, bind_primitive, without_constants
from jaxdist._analysis.linearity import is_linear


class Rules(NamedTuple):
    """The derivative of one call.

    Attributes:
        inputs, outputs: The positions of the operands and the results that have derivatives.
        forward: For a `custom_jvp`, from the operands and their tangents to the results and theirs. For a
            `custom_vjp`, from the operands to the results and the residuals.
        backward: From the residuals and the results' cotangents to those of the operands. None for a `custom_jvp`.
    """

    inputs: list[int]
    outputs: list[int]
    forward: Jaxpr
    backward: Jaxpr | None


def differentiable(eqn: Any) -> tuple[list[int], list[int]]:
    """The positions of the operands and the results that have derivatives. What the function has captured has none."""
    inputs, outputs = (
        [i for i, var in enumerate(atoms) if jnp.issubdtype(var.aval.dtype, jnp.inexact)]
        for atoms in (eqn.invars, eqn.outvars)
    )
    return [i for i in inputs if i >= eqn.params["num_consts"]], outputs


def rules_of(eqn: Any) -> Rules | None:
    """None if they cannot be traced, or if the parts of a cotangent would not add up, as when it is clipped."""
    try:
        with eqn.ctx.manager:
            rules = _traced(eqn)
    except NameError:  # The rule names an axis, which the caller must hear of.
        raise
    except Exception:  # A rule may refuse, in any way, a derivative that the step would never ask for.
        return None
    jaxprs = [jaxpr for jaxpr in (rules.forward, rules.backward) if jaxpr is not None]
    if any(isinstance(x, jax.core.Tracer) for jaxpr in jaxprs for x in without_constants(jaxpr)[1]):
        return None
    if rules.backward is None:
        return rules
    residuals = len(rules.backward.in_avals) - len(rules.outputs)
    return rules if is_linear(rules.backward, [False] * residuals + [True] * len(rules.outputs)) else None


def _traced(eqn: Any) -> Rules:
    inputs, outputs = differentiable(eqn)
    operands = [var.aval for var in eqn.invars]
    pullbacks: list[Any] = []

    def call(fixed: Sequence[jax.Array], variable: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        given = dict(enumerate(fixed)) | dict(zip(inputs, variable, strict=True))
        results = bind_primitive(eqn.primitive, *given.values(), **eqn.params)
        return [results[i] for i in outputs], results

    def jvp(operands: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
        primals = [operands[i] for i in inputs]
        _, new, results = jax.jvp(lambda x: call(operands, x), (primals,), (tangents,), has_aux=True)
        return results, new

    def forward(operands: Sequence[jax.Array]) -> Any:
        _, pullback, results = jax.vjp(lambda x: call(operands, x), [operands[i] for i in inputs], has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        pullbacks.append(structure)
        return results, residuals

    def backward(residuals: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Any:
        return pullbacks[0].unflatten(residuals)(cotangents)

    if eqn.primitive.name == "custom_jvp_call":
        return Rules(inputs, outputs, jax.make_jaxpr(jvp)(operands, [operands[i] for i in inputs]), None)
    first = jax.make_jaxpr(forward)(operands)
    residuals, cotangents = first.out_avals[len(eqn.outvars) :], [eqn.outvars[i].aval for i in outputs]
    return Rules(inputs, outputs, first, jax.make_jaxpr(backward)(residuals, cotangents))
