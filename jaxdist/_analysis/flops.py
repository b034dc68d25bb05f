"""The floating-point operations that a model needs for a forward and a backward pass, however they are run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxdist._analysis.interpreter import Interpreter, ScanOperands
from jaxdist._analysis.jaxprs import Jaxpr, shape_of
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import is_inexact


def training_flops(jaxpr: Jaxpr, is_trained: Sequence[bool]) -> int:
    """Each product counts once, and once more for each operand that needs a gradient. Recomputation does not count."""
    counter = _Counter()
    counter.run(jaxpr, is_trained)
    return counter.flops


class _Counter(Interpreter[bool]):
    """The fact about an array is whether it needs a gradient."""

    flops = 0

    def constant(self, aval: Any, value: Any) -> bool:
        return False

    def join(self, first: bool, second: bool) -> bool:
        return first or second

    def apply(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        if count := describe(eqn).flops:
            self.flops += count(eqn) * (1 + sum(operands[:2]))
        elif eqn.primitive.name == "dot_product_attention_fwd_wrapper":  # cuDNN's, which holds two products
            keys = shape_of(eqn.invars[1])[2 if eqn.params["layout"] else 1]
            self.flops += 4 * math.prod(shape_of(eqn.invars[0])) * keys * (3 if any(operands) else 1)
        passes_on = any(operands) and eqn.primitive.name != "stop_gradient"
        return [passes_on and hasattr(var.aval, "dtype") and is_inexact(var.aval) for var in eqn.outvars]

    def until_settled(self, body: Callable[[list[bool]], list[bool]], carry: list[bool]) -> list[bool]:
        before = self.flops

        def counted_once(carry: list[bool]) -> list[bool]:
            self.flops = before
            return body(carry)

        return super().until_settled(counted_once, carry)

    def scan(self, eqn: core.JaxprEqn, operands: ScanOperands[bool]) -> list[bool]:
        before, results = self.flops, super().scan(eqn, operands)
        self.flops = before + (self.flops - before) * eqn.params["length"]
        return results

    def cond(self, eqn: core.JaxprEqn, predicate: bool, operands: list[bool]) -> list[bool]:
        before, results = self.flops, super().cond(eqn, predicate, operands)
        self.flops = before + max(training_flops(branch, operands) for branch in eqn.params["branches"])
        return results

    def shard_map(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        before, results = self.flops, super().shard_map(eqn, operands)
        splitting = set(jax.tree.leaves([tuple(spec) for spec in eqn.params["in_specs"]]))
        self.flops = before + (self.flops - before) * math.prod(eqn.params["mesh"].shape[axis] for axis in splitting)
        return results
