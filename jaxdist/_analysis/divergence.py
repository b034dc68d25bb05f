"""Dependence analyses: which results of a jaxpr depend on given arguments, or can differ between workers.

The main use is to find deadlocks: a collective inside a branch or a loop whose condition differs between workers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis.jaxprs import (
    Interpreter,
    Jaxpr,
    collectives_over,
    communicates_over,
    has_effects,
    manual_axes,
    named_axes,
    source_of,
)
from jaxdist._analysis.primitives import CollectiveKind, Kind, describe
from jaxdist._common.trees import is_key


class Deadlock(NamedTuple):
    """A collective that some workers may reach while others do not."""

    branch: core.JaxprEqn
    collective: core.JaxprEqn

    def __str__(self) -> str:
        return (
            f"the {self.branch.primitive.name} at {source_of(self.branch)} has a condition that can differ between "
            f"replicas, and holds the {self.collective.primitive.name} at {source_of(self.collective)}. The replicas "
            "that reach this collective would wait for ever for those that do not."
        )


class Divergence(NamedTuple):
    differs: list[bool]  # for each result
    deadlock: Deadlock | None


def find_divergence(jaxpr: Jaxpr, differs: Sequence[bool], axis: str) -> Divergence:
    """What can differ along `axis`, given for each argument of `jaxpr` whether it does."""
    interpreter = _Differs(axis)
    return Divergence(interpreter.run(jaxpr, differs), interpreter.deadlock)


def arrays_that_differ(jaxpr: Jaxpr, differs: Sequence[bool], axis: str) -> set[core.Var]:
    """The variables of `jaxpr` that can differ along `axis`, given for each argument whether it does."""
    return {var for var, flag in _Differs(axis).facts(jaxpr, differs).items() if flag}


def depends_on_collective(jaxpr: Jaxpr, axis: str) -> list[bool]:
    """For each result of `jaxpr`, whether it depends on a collective over `axis`."""
    return _Communicated(axis).run(jaxpr, [False] * len(jaxpr.in_avals))


def depends_on(jaxpr: Jaxpr, marked: Sequence[bool]) -> list[bool]:
    """For each result of `jaxpr`, whether it depends on a marked argument."""
    return _Spreading(axis="").run(jaxpr, marked)


def results_that_depend(eqn: core.JaxprEqn, marked: list[bool]) -> list[bool]:
    """For each result of `eqn`, whether it depends on a marked operand.

    All operands are assumed to be used. The results of an equation with an effect may depend on anything.
    """
    if has_effects(eqn) or len(eqn.outvars) == 1 or not any(marked):
        return [has_effects(eqn) or any(marked)] * len(eqn.outvars)
    return _Spreading(axis="").equation(eqn, marked)


def draws_apart_from(jaxpr: Jaxpr, marked: Sequence[bool], axis: str) -> list[core.JaxprEqn]:
    """The random draws that depend neither on a marked argument nor on the index along `axis`."""
    interpreter = _Draws(axis)
    interpreter.run(jaxpr, marked)
    return interpreter.unmarked


class _Spreading(Interpreter[bool]):
    """Follows a property that passes from any operand to the results, and from a condition to what it decides."""

    def __init__(self, axis: str) -> None:
        self.axis = axis

    def constant(self, aval: Any, value: Any) -> bool:
        return False

    def apply(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        return operands if describe(eqn).is_one_to_one else [any(operands)] * len(eqn.outvars)

    def join(self, first: bool, second: bool) -> bool:
        return first or second

    def cond(self, eqn: core.JaxprEqn, predicate: bool, operands: list[bool]) -> list[bool]:
        return self.decided_by(eqn, predicate, super().cond(eqn, predicate, operands))

    def while_loop(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        carry = super().while_loop(eqn, operands)
        (predicate,) = self.run(eqn.params["cond_jaxpr"], operands[: eqn.params["cond_nconsts"]] + carry)
        return self.decided_by(eqn, predicate, carry)

    def decided_by(self, branch: core.JaxprEqn, predicate: bool, results: list[bool]) -> list[bool]:
        return [predicate or result for result in results]

    def shard_map(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        # In a body that binds the axis anew, the name no longer stands for the workers outside.
        return self.apply(eqn, operands) if self.axis in manual_axes(eqn) else super().shard_map(eqn, operands)


class _Differs(_Spreading):
    """Marks the arrays that can differ between the workers on the axis, and notes the first deadlock."""

    deadlock: Deadlock | None = None

    def apply(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        if self.axis not in named_axes(eqn):
            return super().apply(eqn, operands)
        primitive = describe(eqn)
        if primitive.kind is Kind.AXIS_INDEX or primitive.collective is CollectiveKind.EXCHANGE:
            return [True] * len(eqn.outvars)
        is_within_groups = eqn.params.get("axis_index_groups") is not None
        return [is_within_groups and any(operands)] * len(eqn.outvars)

    def decided_by(self, branch: core.JaxprEqn, predicate: bool, results: list[bool]) -> list[bool]:
        if predicate and self.deadlock is None:
            inside = (
                eqn for jaxpr in core.jaxprs_in_params(branch.params) for eqn in collectives_over(jaxpr, self.axis)
            )
            self.deadlock = next((Deadlock(branch, eqn) for eqn in inside), None)
        return super().decided_by(branch, predicate, results)


class _Communicated(_Spreading):
    """Marks the arrays that depend on a collective over the axis."""

    def apply(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        return [True] * len(eqn.outvars) if communicates_over(eqn, self.axis) else super().apply(eqn, operands)


class _Draws(_Differs):
    """Collects the random draws whose key is not marked."""

    def __init__(self, axis: str) -> None:
        super().__init__(axis)
        self.unmarked: list[core.JaxprEqn] = []

    def apply(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        if describe(eqn).kind is Kind.RANDOM and not operands[0] and is_key(eqn.invars[0].aval):
            self.unmarked.append(eqn)
        return super().apply(eqn, operands)
