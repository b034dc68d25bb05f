"""Whether the results of a loss survive cutting its batch into parts, and how the parts' variables then merge."""

import enum
from typing import NamedTuple

from jaxdist._common.loss import Max, Sum
from jaxdist._tracing.dependence import Dependence, Severity, Term
from jaxdist._tracing.jaxprs import source_of


class Fault(enum.Enum):
    """Why a result depends on how the batch is cut."""

    MIXES = enum.auto()  # It combines examples other than by a mean.
    EXTREME = enum.auto()
    SUM = enum.auto()
    SHRINKS = enum.auto()  # It is divided by the number of examples once too often.
    UNDECLARED_COUNT = enum.auto()  # It is a mean over a count that is not the loss's weight.
    UNWEIGHTED = enum.auto()  # It is a mean over the rows, though the loss has a weight.
    NO_SUM = enum.auto()  # It is given as a `Sum`, but is none over the examples.
    NO_MAX = enum.auto()
    ROWS_MIX = enum.auto()  # It is a prediction with a statistic of the batch in it.
    NO_MERGE = enum.auto()  # It is a variable that none of the ways to merge fits.
    PER_MICROBATCH = enum.auto()  # It is a running mean, which each microbatch moves in turn.
    AVERAGED = enum.auto()  # It is a count or an extreme, which a round of averaging cannot merge.


class Finding(NamedTuple):
    name: str  # of the loss, a metric or a variable
    fault: Fault
    source: str = ""  # the line that causes it, if one does


class Merge(enum.Enum):
    """How the new values that the parts of a batch give a variable become the value that the whole batch would."""

    SAME = enum.auto()  # All parts give the same, but for random numbers.
    MEAN = enum.auto()  # weighted by their rows
    WEIGHTED_MEAN = enum.auto()  # weighted by the loss's weight
    SUM = enum.auto()  # of what each has added to the old value
    MAX = enum.auto()
    MIN = enum.auto()


def check_result(name: str, x: Dependence, weight: Dependence, *, is_scalar: bool, weighs_rows: bool) -> Finding | None:
    """What keeps the weighted mean of the parts' results from being the whole batch's result.

    Args:
        name: That of the loss or of a metric.
        x: How it depends on the examples.
        weight: The same for the loss's weight.
        is_scalar: Whether `x` is one number, or else has an entry for each example.
        weighs_rows: Whether the weight has an entry for each example.
    """
    if x.obstacle:
        return check_obstacle(name, x)
    for term in x.terms:
        if term.per_example and weighs_rows and not term.is_statistic and not term.rows:
            continue
        if term.per_example and not is_scalar:  # The trainer takes its mean.
            term = term.summed()._replace(rows=term.rows - 1)
        if fault := _fault(term, weight):
            return Finding(name, fault)
    return None


def check_wrapped(name: str, x: Dependence, kind: type, *, is_by_example: bool) -> Finding | None:
    """What keeps a `Sum`, a `Max` or `Rows` from being put together out of those of the parts."""
    if x.obstacle:
        return check_obstacle(name, x)
    own = [term for term in x.terms if term != Term(per_example=True)]
    if kind is Sum:
        is_right = (is_by_example or x.is_per_example) and not any(term.is_statistic or term.rows for term in own)
        is_right |= all(term.degree == 1 and not term.divisor and not term.per_example for term in own)
        return None if is_right else Finding(name, Fault.NO_SUM)
    is_right = all(term.is_constant or (kind is Max and term == Term(extreme="max")) for term in own)
    return None if is_right else Finding(name, Fault.NO_MAX if kind is Max else Fault.ROWS_MIX)


def check_obstacle(name: str, x: Dependence) -> Finding | None:
    if x.obstacle is None or x.obstacle.eqn is None or x.obstacle.severity in (Severity.UNKNOWN, Severity.LOOP):
        return None
    return Finding(name, Fault.MIXES, source_of(x.obstacle.eqn))


def merge_of(name: str, new: Dependence, weight: Dependence, *, differs: bool) -> Merge | None:
    """How the variable `name` merges, or None if no way is known to be right.

    Args:
        new: How its new value depends on the examples.
        differs: Whether their examples can make that value differ between replicas.
    """
    old, varying = Term(variable=name), [term for term in new.terms if not term.is_constant]
    added = new.terms - {old}
    if old in new.terms and added and all(term.degree == 1 and not term.divisor for term in added):
        return Merge.SUM
    if not differs:
        return Merge.SAME
    if new.obstacle or not varying:
        return None
    for merge, term in (Merge.MAX, Term(extreme="max")), (Merge.MIN, Term(extreme="min")):
        if varying == [term]:
            return merge
    if varying == [Term(sums=1, rows=-1)]:
        return Merge.MEAN
    is_weighted_mean = all(term.divisor and not _fault(term, weight) for term in varying)
    return Merge.WEIGHTED_MEAN if is_weighted_mean else None


def _fault(term: Term, weight: Dependence) -> Fault | None:
    """The parts are averaged by their weights, which is right for a mean over those same weights, and a constant."""
    if term.extreme:
        return Fault.EXTREME
    if term.degree:
        return Fault.SUM if term.degree > 0 else Fault.SHRINKS
    if weight.obstacle:
        return None
    if term.divisor:
        return None if term.divisor.may_equal(weight.as_count) else Fault.UNDECLARED_COUNT
    return Fault.UNWEIGHTED if term.sums and weight.leaves else None
