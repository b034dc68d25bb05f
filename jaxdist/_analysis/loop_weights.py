"""Finds the weights that a loop reads in every iteration, as the loop over the tokens does in generation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Interpreter, Jaxpr, scan_operands, shape_of, with_inner
from jaxdist._analysis.kernel_calls import called_kernel, looks_up_experts
from jaxdist._analysis.precision import Precision
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.quantized import Origin, Origins, origins_of_arguments


class LoopWeight(NamedTuple):
    """An operand of a loop that is made of weights alone, and is the same in every iteration.

    Attributes:
        position: Its position among the loop's operands.
        dtype: The type in which the loop needs it. That is the trainer's, if the loop only rounds it for matmuls.
        has_experts: Whether it is a stack of experts.
    """

    position: int
    var: Any
    dtype: Any
    has_experts: bool


def weights_of_loops(
    jaxpr: Jaxpr, weights: int, precision: Precision | None
) -> tuple[Flat, dict[Any, list[LoopWeight]]]:
    """`jaxpr` without the calls around its loops, and the weights of each outermost loop.

    Its first arguments are the model's `weights`.
    """
    flat = Flat.of(jaxpr)
    flat.inline_calls(
        lambda x: describe(x).is_plain_call and not called_kernel(x) and any(map(_is_loop, with_inner(x)))
    )
    origins = Origins(flat, origins_of_arguments([var.aval for var in flat.arguments], weights))
    from_weights = set(flat.arguments[:weights])
    for eqn in flat.eqns:
        if any(isinstance(var, core.Var) and var in from_weights for var in eqn.invars):
            from_weights.update(var for var in eqn.outvars if origins.of(var) is not Origin.BATCH)

    def of_loop(loop: Any) -> list[LoopWeight]:
        uses = _Uses(precision)
        uses.equation(loop, [frozenset([i]) for i in range(len(loop.invars))])
        constants = [(i, var) for i, var in enumerate(loop.invars[: count_constants(loop)]) if shape_of(var)]
        return [
            LoopWeight(
                i, var, precision.dtype if precision and i not in uses.exact else var.aval.dtype, i in uses.experts
            )
            for i, var in constants
            if var in from_weights
        ]

    return flat, {loop: found for loop in filter(_is_loop, flat.eqns) if (found := of_loop(loop))}


def _is_loop(eqn: Any) -> bool:
    return describe(eqn).kind is Kind.WHILE or (describe(eqn).kind is Kind.SCAN and eqn.params["length"] > 1)


def count_constants(loop: Any) -> int:
    if describe(loop).kind is Kind.SCAN:
        return len(scan_operands(loop, loop.invars).constants)
    return loop.params["cond_nconsts"] + loop.params["body_nconsts"]


class _Uses(Interpreter[frozenset[int]]):
    """The fact about an array is the set of the loop's operands that it is a rearrangement of."""

    def __init__(self, precision: Precision | None) -> None:
        self._precision = precision
        self.exact: set[int] = set()  # the operands that something reads without rounding them
        self.experts: set[int] = set()

    def constant(self, aval: Any, value: Any) -> frozenset[int]:
        return frozenset()

    def join(self, first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
        self.exact |= first | second  # It is carried or returned, and not only multiplied.
        return first | second

    def while_loop(self, eqn: core.JaxprEqn, operands: list[frozenset[int]]) -> list[frozenset[int]]:
        self.exact.update(*operands[: eqn.params["cond_nconsts"]])
        return super().while_loop(eqn, operands)

    def shard_map(self, eqn: core.JaxprEqn, operands: list[frozenset[int]]) -> list[frozenset[int]]:
        return self.apply(eqn, operands)

    def run(self, jaxpr: Jaxpr, arguments: Sequence[frozenset[int]]) -> list[frozenset[int]]:
        results = super().run(jaxpr, arguments)
        self.exact.update(*results)
        return results

    def apply(self, eqn: core.JaxprEqn, operands: list[frozenset[int]]) -> list[frozenset[int]]:
        if looks_up_experts(eqn):
            self.experts |= operands[0]
        takes_a_part = eqn.primitive.name in ("slice", "dynamic_slice", "split", "unstack") or looks_up_experts(eqn)
        if describe(eqn).is_move or takes_a_part:
            self.exact.update(*operands[1:])
            return [operands[0]] * len(eqn.outvars)
        if not (self._precision and self._precision.takes(eqn)):
            self.exact.update(*operands)
        return [frozenset()] * len(eqn.outvars)
