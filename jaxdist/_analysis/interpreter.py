"""Runs a jaxpr on facts about its arrays, in place of their numbers."""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, shape_of
from jaxdist._analysis.primitives import Kind, describe

Fact = TypeVar("Fact")


class ScanOperands(NamedTuple, Generic[Fact]):
    constants: list[Fact]
    carry: list[Fact]
    scanned: list[Fact]


class Interpreter(abc.ABC, Generic[Fact]):
    """Takes care of calls, branches and loops. A subclass says what a fact is, and what an operation does to it."""

    @abc.abstractmethod
    def constant(self, aval: Any, value: Any) -> Fact:
        """The fact about a literal or a captured array. `value` is None where the jaxpr does not hold it."""

    @abc.abstractmethod
    def apply(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        """The facts about the results of an equation that is not entered."""

    @abc.abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact about an array that may be either. Joining again and again must come to rest, or a loop will not."""

    def run(self, jaxpr: Jaxpr, arguments: Sequence[Fact]) -> list[Fact]:
        """The facts about the results of `jaxpr`. A jaxpr that several layers share is run once for each."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {var: self.constant(var.aval, x) for var, x in itertools.zip_longest(jaxpr.constvars, consts)}

        def read(var: Any) -> Fact:
            return self.constant(var.aval, var.val) if isinstance(var, core.Literal) else known[var]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, [read(var) for var in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        match describe(eqn).kind:
            case Kind.CALL:
                return self.run(next(core.jaxprs_in_params(eqn.params)), operands)
            case Kind.COND:
                return self.cond(eqn, operands[0], operands[1:])
            case Kind.WHILE:
                return self.while_loop(eqn, operands)
            case Kind.SCAN:
                return self.scan(eqn, scan_operands(eqn, operands))
            case Kind.SHARD_MAP:
                return self.shard_map(eqn, operands)
        return self.apply(eqn, operands)

    def cond(self, eqn: core.JaxprEqn, predicate: Fact, operands: list[Fact]) -> list[Fact]:
        results, *others = (self.run(branch, operands) for branch in eqn.params["branches"])
        for other in others:
            results = list(map(self.join, results, other))
        return results

    def while_loop(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        body_operands, body_constants = operands[eqn.params["cond_nconsts"] :], eqn.params["body_nconsts"]
        constants, carry = body_operands[:body_constants], body_operands[body_constants:]
        return self.until_settled(lambda carry: self.run(eqn.params["body_jaxpr"], constants + carry), carry)

    def scan(self, eqn: core.JaxprEqn, operands: ScanOperands[Fact]) -> list[Fact]:
        constants, carry, scanned = operands
        return self.until_settled(lambda carry: self.run(eqn.params["jaxpr"], constants + carry + scanned), carry)

    def shard_map(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        return self.run(eqn.params["jaxpr"], operands)

    def until_settled(self, body: Callable[[list[Fact]], list[Fact]], carry: list[Fact]) -> list[Fact]:
        """Repeats `body`, whose first results are the next carry, until the facts hold for any number of repeats."""
        while True:
            results = body(carry)
            joined = list(map(self.join, carry, results))
            if joined == carry:
                return carry + results[len(carry) :]
            carry = joined


def scan_operands(eqn: core.JaxprEqn, operands: list[Fact]) -> ScanOperands[Fact]:
    # JAX's releases describe a scan's operands differently, but in all of them only the scanned ones lose a dim.
    body = eqn.params["jaxpr"].jaxpr
    unscanned = sum(shape_of(a) == shape_of(b) for a, b in zip(eqn.invars, body.invars, strict=True))
    carried = sum(shape_of(a) == shape_of(b) for a, b in zip(eqn.outvars, body.outvars, strict=True))
    return ScanOperands(
        operands[: unscanned - carried], operands[unscanned - carried : unscanned], operands[unscanned:]
    )
