"""The pass that gathers the weights of a loop once before it, where no gradient is taken.

Under `fsdp`, generation would otherwise all-gather the whole model for every token.
"""

from typing import Any

import jax
from jax import lax

from jaxdist._analysis.jaxprs import Jaxpr, as_function, bind_primitive
from jaxdist._analysis.loop_weights import LoopWeight, weights_of_loops
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._collectives.axes import compiler_axes, gathered_over
from jaxdist._passes.options import PassOptions, Repeats
from jaxdist._plans.mesh import EXPERT, FSDP, STAGE


def gather_before_loops(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    gathers_again = options.recompute is None or options.recompute.repeats >= Repeats.GATHERS
    if options.differentiated or not options.weights or gathers_again:
        return jaxpr
    flat, loops = weights_of_loops(jaxpr, options.weights, options.precision)
    flat.inline({loop: _with_weights_gathered(loop, weights) for loop, weights in loops.items()})
    return flat.closed() if loops else jaxpr


def axes_to_gather(weight: LoopWeight) -> set[str]:
    """Tensor splits stay, and so do experts on their own devices."""
    return {FSDP, STAGE} if weight.has_experts else {FSDP, STAGE, EXPERT}


def _with_weights_gathered(loop: Any, weights: list[LoopWeight]) -> Jaxpr:
    is_scan = describe(loop).kind is Kind.SCAN
    name, first = ("jaxpr", 0) if is_scan else ("body_jaxpr", loop.params["cond_nconsts"])
    body = loop.params[name]

    def with_own_types(*arrays: jax.Array) -> list[jax.Array]:
        # A weight gets its type back only within the loop, where XLA cancels that against the matmul's cast.
        pairs = zip(arrays, body.in_avals, strict=True)
        return as_function(body)(*(x if x.dtype == aval.dtype else x.astype(aval.dtype) for x, aval in pairs))

    def run(*arrays: jax.Array) -> Any:
        operands, types = list(arrays), list(body.in_avals)
        for weight in weights:
            rounded = lax.convert_element_type(operands[weight.position], weight.dtype)
            operands[weight.position] = gathered_over(rounded, axes_to_gather(weight).intersection(compiler_axes()))
            if weight.dtype != weight.var.aval.dtype:
                types[weight.position - first] = jax.typeof(rounded)
        return bind_primitive(loop.primitive, *operands, **loop.params | {name: jax.make_jaxpr(with_own_types)(*types)})

    return jax.make_jaxpr(run)(*(var.aval for var in loop.invars))
