"""Finds the variables for which a loss computes a new value and then drops it.

That happens when an NNX model is changed inside `jax.jit` or `jax.checkpoint`, which hand it a copy, and when a Linen
model's mutated collections are not returned.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._tracing.interpreter import Interpreter
from jaxdist._tracing.jaxprs import Jaxpr, shape_of
from jaxdist._tracing.primitives import Kind, describe

# A running average, a count or an extreme ends in one of these. A read, as in `rsqrt(var + eps)`, does not.
_UPDATES = Kind.ADD, Kind.LINEAR, Kind.MAX, Kind.MIN, Kind.SCATTER, Kind.SCATTER_ADD


def lost_updates(jaxpr: Jaxpr, variables: Mapping[int, str]) -> set[str]:
    """The names of the `variables`, which are given by their index among the arguments, whose update is dropped."""
    interpreter = _Origins()
    names = (frozenset([variables[i]] if i in variables else []) for i in range(len(jaxpr.in_avals)))
    interpreter.run(jaxpr, [_Origin(name, frozenset()) for name in names])
    return interpreter.lost


class _Origin(NamedTuple):
    made_from: frozenset[str]  # the variables that it was computed from, in their own shape
    updates: frozenset[str]  # those of which it looks like a new value


class _Origins(Interpreter[_Origin]):
    def __init__(self) -> None:
        self.lost: set[str] = set()
        self.read: set[core.Var] = set()

    def constant(self, aval: Any, value: Any) -> _Origin:
        return _Origin(frozenset(), frozenset())

    def join(self, first: _Origin, second: _Origin) -> _Origin:
        return _Origin(first.made_from | second.made_from, first.updates | second.updates)

    def apply(self, eqn: core.JaxprEqn, operands: list[_Origin]) -> list[_Origin]:
        kind = describe(eqn).kind
        if kind is Kind.COPY and list(map(shape_of, eqn.invars)) == list(map(shape_of, eqn.outvars)):
            return operands

        def origin(result: Any) -> _Origin:
            alike = (x for x, var in zip(operands, eqn.invars, strict=True) if shape_of(var) == shape_of(result))
            made_from = frozenset().union(*(x.made_from for x in alike))
            return _Origin(made_from, made_from if kind in _UPDATES else frozenset())

        return [origin(result) for result in eqn.outvars]

    def run(self, jaxpr: Jaxpr, arguments: Sequence[_Origin]) -> list[_Origin]:
        body: Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        reads = (*body.outvars, *(var for eqn in body.eqns for var in eqn.invars))
        self.read.update(var for var in reads if not isinstance(var, core.Literal))
        return super().run(jaxpr, arguments)

    def equation(self, eqn: core.JaxprEqn, operands: list[_Origin]) -> list[_Origin]:
        results = super().equation(eqn, operands)
        for var, result in zip(eqn.outvars, results, strict=True):
            if var not in self.read:
                self.lost |= result.updates
        return results
