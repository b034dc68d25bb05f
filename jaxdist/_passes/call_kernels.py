"""Replaces the placeholders of `_analysis/kernel_calls.py` by the library's fused kernels."""

import functools
from typing import Any

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.jaxprs import Jaxpr, as_in_body_of, with_inner
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._passes.options import PassOptions
from jaxdist._passes.rewrite import call_for, replace_equations, with_inner_jaxprs


def call_kernels(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    """The pass that calls the kernels. It runs once shapes and mesh are final, since kernels specialize to both."""

    def replace(eqn: Any) -> Any:
        if kernel_calls.is_placeholder(eqn):
            return call_for(lambda *operands: [eqn.params["kernel"](*operands)], eqn.invars, eqn.outvars, eqn)
        if describe(eqn).kind is Kind.SHARD_MAP and any(map(kernel_calls.is_placeholder, with_inner(eqn))):
            return as_in_body_of(eqn, lambda: with_inner_jaxprs(eqn, functools.partial(call_kernels, options=options)))
        return None

    return jaxpr if kernel_calls.uses_placeholders() else replace_equations(jaxpr, replace)
