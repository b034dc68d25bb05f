"""What a loss does with its variables, such as batch statistics: how their updates merge, and which it drops."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis.jaxprs import Interpreter, Jaxpr, operands_of, shape_of, variables_in, without_constants
from jaxdist._analysis.primitives import Kind, describe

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
    updates: frozenset[str]  # the variables of which it looks like a new value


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
        body, _ = without_constants(jaxpr)
        self.read.update(variables_in(body.outvars), operands_of(body.eqns))
        return super().run(jaxpr, arguments)

    def equation(self, eqn: core.JaxprEqn, operands: list[_Origin]) -> list[_Origin]:
        results = super().equation(eqn, operands)
        for var, result in zip(eqn.outvars, results, strict=True):
            if var not in self.read:
                self.lost |= result.updates
        return results


class Merge(enum.Enum):
    """How the new values that several replicas have for a variable become one."""

    MEAN = enum.auto()  # by their examples
    WEIGHTED_MEAN = enum.auto()  # by the loss's weight
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()

    @property
    def is_mean(self) -> bool:
        return self in (Merge.MEAN, Merge.WEIGHTED_MEAN)


class Update(NamedTuple):
    """How an array derives from one `variable`, and so how the replicas' values of it should `merge`.

    The variable plus something else merges as a sum, its maximum or minimum with something else as that extreme, and
    anything else as a mean.
    """

    variable: str | None
    merge: Merge | None  # None while it is the variable itself


def merges_of(jaxpr: Jaxpr, variables: Sequence[str | None]) -> list[Update]:
    """The `Update` of each result of `jaxpr`. `variables` has each argument's name, or None if it is no variable."""
    results = _Updates().run(jaxpr, [Update(name, None) for name in variables])
    return [Update(variable, merge or Merge.MEAN) for variable, merge in results]


class _Updates(Interpreter[Update]):
    def constant(self, aval: Any, value: Any) -> Update:
        return Update(None, None)

    def join(self, first: Update, second: Update) -> Update:
        if first.variable == second.variable and len({first.merge, second.merge} - {None}) < 2:
            return first if first.merge else second
        return Update(second.variable if first.variable is None else first.variable, Merge.MEAN)

    def apply(self, eqn: core.JaxprEqn, operands: list[Update]) -> list[Update]:
        kind = describe(eqn).kind
        of_variables = [x for x in operands if x.variable is not None]  # A lone array has the name "".
        first, *others = of_variables or [Update(None, None)]
        merge = {Kind.ADD: Merge.SUM, Kind.SCATTER_ADD: Merge.SUM, Kind.MAX: Merge.MAX, Kind.MIN: Merge.MIN}.get(kind)
        # The other operands may stem from other variables, as the inputs that a running mean has normalised do.
        own = next((x for x in of_variables if x.merge in (None, merge)), None)
        is_mean = kind is Kind.DIVIDE or (eqn.primitive.name != "reduce_sum" and Update(None, Merge.MEAN) in operands)
        if first.variable is None:  # The old value plus a mean is no count, so means are followed too.
            return [Update(None, Merge.MEAN if is_mean else None)] * len(eqn.outvars)
        if (
            own
            and merge
            and not (is_mean and merge is Merge.SUM)
            and len(operands) > 1
            and [x.variable for x in operands].count(own.variable) == 1
        ):
            return [own._replace(merge=merge)]
        is_same = kind is Kind.COPY and not others
        return [first if is_same else first._replace(merge=Merge.MEAN)] * len(eqn.outvars)
