"""How an array depends on the examples of a batch, as a small algebra.

Cutting a batch into parts, and averaging their results, keeps a mean over the examples but little else. To tell a mean
from the rest, an array is described as a sum of terms, each without its constant factor. With `l` a loss per example,
`m` a mask and `n` the number of rows:

    l                        Term(per_example=True)
    l.sum()                  Term(sums=1)
    l.sum() / n              Term(sums=1, rows=-1)
    (l * m).sum() / m.sum()  Term(sums=1, divisor=m)

What this cannot express, such as `(l - l.mean()) ** 2`, is an obstacle, which passes to all that is computed from it.
"""

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from jax.extend import core


class Count(NamedTuple):
    """Identifies a sum over the examples, so that a mean's divisor can be matched with the loss's weight."""

    leaves: frozenset[int]
    formula: int | None

    def may_equal(self, other: "Count") -> bool:
        is_known = self.formula is not None and other.formula is not None
        return self.formula == other.formula if is_known else not self.leaves.isdisjoint(other.leaves)


class Term(NamedTuple):
    """One term of an array. With no field set, it is a constant: anything that the batch has no part in."""

    per_example: bool = False  # Each entry depends on one example.
    sums: int = 0  # It is linear in a sum over the examples.
    divisor: Count | None = None  # It is divided by this sum.
    rows: int = 0  # It is multiplied by this power of the number of rows.
    extreme: Literal["max", "min"] | None = None  # It is the largest or the smallest value among the examples.
    variable: str | None = None  # It is the old value of this variable, without a factor.

    @property
    def degree(self) -> int:
        """The power of the batch's size by which it grows: 1 for a sum, and 0 for a mean."""
        return self.sums - bool(self.divisor) + self.rows

    @property
    def is_statistic(self) -> bool:
        """Whether it depends on many examples."""
        return bool(self.sums or self.divisor or self.extreme)

    @property
    def is_constant(self) -> bool:
        return self._replace(variable=None) == CONSTANT_TERM

    def summed(self) -> "Term":
        """Its sum over the examples."""
        if self.per_example:
            return self._replace(per_example=False, sums=self.sums + 1)
        return self._replace(rows=self.rows + 1, variable=None)


class Severity(enum.IntEnum):
    """Where two obstacles meet, the larger one stands."""

    UNKNOWN = 0  # The trace cannot tell, so nothing is claimed.
    SOME_ROWS = 1  # It takes only some rows, or depends on their number in another way than a mean does.
    LOOP = 2  # It takes the rows a few at a time, and may well get to all of them. Nothing is claimed here either.
    MIXES = 3  # It combines examples in a way that is not a sum.


class Obstacle(NamedTuple):
    severity: Severity
    eqn: core.JaxprEqn | None  # where it arose


class Dependence(NamedTuple):
    """How an array depends on the batch. Zero has no terms."""

    terms: frozenset[Term]
    leaves: frozenset[int] = frozenset()  # the leaves of the batch that have a part in it
    obstacle: Obstacle | None = None
    holds_row_numbers: bool = False  # whether it is integers that were made from `arange(len(batch))`
    formula: int | None = None  # a hash of how it was computed, up to casts, sums and constant factors

    @property
    def is_constant(self) -> bool:
        return self.obstacle is None and all(term.is_constant for term in self.terms)

    @property
    def is_per_example(self) -> bool:
        return any(term.per_example for term in self.terms)

    @property
    def as_count(self) -> Count:
        return Count(self.leaves, self.formula)

    @property
    def is_count(self) -> bool:
        """Whether it is a plain sum over the examples, or their number, perhaps plus a constant."""
        varying = {term for term in self.terms if not term.is_constant}
        return self.obstacle is None and varying in ({Term(sums=1)}, {Term(rows=1)})


CONSTANT_TERM = Term()
ZERO, CONSTANT = Dependence(frozenset()), Dependence(frozenset([CONSTANT_TERM]))
UNKNOWN = Dependence(frozenset(), obstacle=Obstacle(Severity.UNKNOWN, None))
_HIGHEST_POWER = 2  # Without a bound, a loop that divides by the rows would make new terms for ever.


def combine(operands: Iterable[Dependence], terms: Iterable[Term], obstacle: Obstacle | None = None) -> Dependence:
    """An array with these terms that is computed from `operands`, whose leaves and obstacles it inherits."""
    operands, terms = list(operands), frozenset(terms)
    if any(abs(term.rows) > _HIGHEST_POWER for term in terms):
        operands.append(UNKNOWN)
    obstacles = [found for found in (*(x.obstacle for x in operands), obstacle) if found]
    worst = max(obstacles, key=lambda found: found.severity, default=None)
    leaves = frozenset().union(*(x.leaves for x in operands))
    return Dependence(frozenset() if worst else terms, leaves, worst, any(x.holds_row_numbers for x in operands))


def blocked(operands: Iterable[Dependence], severity: Severity, eqn: core.JaxprEqn) -> Dependence:
    return combine(operands, (), Obstacle(severity, eqn))


def either(*operands: Dependence) -> Dependence:
    """An array that may be any of `operands`. It holds a variable's old value only if they all do."""
    terms = (term for x in operands for term in x.terms)
    kept = (term if all(term in x.terms for x in operands) else term._replace(variable=None) for term in terms)
    formulas = {x.formula for x in operands if x.leaves}
    return combine(operands, kept)._replace(formula=formulas.pop() if len(formulas) == 1 else None)


def add(operands: list[Dependence], eqn: core.JaxprEqn) -> Dependence:
    """The sum of `operands`, which keeps a variable's old value as long as that is added only once."""
    with_variables = sum(any(term.variable for term in x.terms) for x in operands)
    has_extreme = any(term.extreme for x in operands for term in x.terms)
    if with_variables > 1 or has_extreme:
        return linear(operands, eqn)
    return combine(operands, (term for x in operands for term in x.terms))


def linear(operands: list[Dependence], eqn: core.JaxprEqn) -> Dependence:
    terms = [term._replace(variable=None) for x in operands for term in x.terms]
    return blocked(operands, Severity.MIXES, eqn) if any(t.extreme for t in terms) else combine(operands, terms)


def multiply(left: Dependence, right: Dependence, eqn: core.JaxprEqn) -> Dependence:
    terms = []
    for a in left.terms:
        for b in right.terms:
            term = Term(a.per_example or b.per_example, a.sums + b.sums, a.divisor or b.divisor, a.rows + b.rows)
            has_two_statistics = term.sums > 1 or bool(a.divisor and b.divisor)
            if has_two_statistics or (term.per_example and term.sums) or a.extreme or b.extreme:
                return blocked([left, right], Severity.MIXES, eqn)
            terms.append(term)
    return combine([left, right], terms)


def reciprocal(x: Dependence, eqn: core.JaxprEqn) -> Dependence:
    """`1 / x`. A constant beside a count is taken for a guard against dividing by zero."""
    match [term for term in x.terms if not term.is_constant]:
        case [Term(per_example=False, sums=0 | 1, extreme=None) as term] if not term.divisor:
            return combine([x], [Term(divisor=x.as_count if term.sums else None, rows=-term.rows)])
    return nonlinear([x], eqn)


def nonlinear(operands: list[Dependence], eqn: core.JaxprEqn) -> Dependence:
    """Any function that keeps the examples apart."""
    terms = [term for x in operands for term in x.terms]
    if any(term.is_statistic for term in terms):
        return blocked(operands, Severity.MIXES, eqn)
    if any(term.rows for term in terms):
        return blocked(operands, Severity.SOME_ROWS, eqn)
    return combine(operands, [Term(per_example=any(term.per_example for term in terms))])


def summed(x: Dependence, eqn: core.JaxprEqn) -> Dependence:
    """The sum of `x` over the examples."""
    x = linear([x], eqn)
    return combine([x], (term.summed() for term in x.terms))
