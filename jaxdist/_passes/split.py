"""Splits the trace of a loss into three programs, so that most of it can run on parts of the batch.

A part is one replica's microbatch. Examples **meet** in an operation that takes more than one of them, such as a sum, a
batch norm or a contrastive loss.

- **before** takes the whole batch, and computes what needs no weights, such as a count of tokens. Those values are
  **early**.
- **part** takes some rows through the model. It ends at the **border**: its own terms of the sums over the examples,
  and its rows of any other array in which the examples meet.
- **after** computes the loss, the metrics and the variables from the border of the whole batch. So all that follows a
  sum sees the true total. Effects happen here too, and thus once.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis.derivatives import arguments_with_gradient
from jaxdist._analysis.divergence import depends_on, results_that_depend
from jaxdist._analysis.flat import Flat, Piece
from jaxdist._analysis.jaxprs import Jaxpr, body_of, results_of, shape_of, variables_in
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.row_analysis import RowAnalysis, mixed
from jaxdist._analysis.row_jaxpr import RowEquation, RowJaxpr, facts_of, narrowed, scans_rows
from jaxdist._analysis.row_rules import ROWS, SHARED, SUM, RowFact, RowRole
from jaxdist._common.trees import is_inexact
from jaxdist._passes.gathers import gather_by_row
from jaxdist._passes.replay import row_axes
from jaxdist._passes.scans import unrolled

_ADDS_UP = RowRole.SHARED, RowRole.SUM
_MOST_ITERATIONS = 128  # of an unrolled scan: enough for a model's layers, but not for a loop over time


class Goals(NamedTuple):
    """The positions of the loss, its weight and the predictions among the results of a trace.

    Attributes:
        per_example: The positions of the metrics that keep a row for each example.
        trained: The positions, among the arguments, of the weights with respect to which the loss is differentiated.
    """

    loss: int
    weight: int
    predictions: Sequence[int]
    per_example: Collection[int]
    trained: Collection[int]


class PartProgram(NamedTuple):
    """A program for a part of the batch, whose arguments stand for the variables that it `takes`."""

    row_jaxpr: RowJaxpr
    takes: list[core.Var]


@dataclasses.dataclass(frozen=True)
class Split:
    """A loss in three programs.

    Attributes:
        arguments, constants: The variables of the trace that all three may take.
        before: Gives the `early` values that the parts take, and then the weight if that is early too.
        part: Gives the `border`, and then the predictions.
        term: If the loss `adds_up`, gives a part's term of the loss from its border. Only its gradient counts.
        casts: Gives the variables in `cast`, which are floats made from the border's integer sums.
        after: Gives the results of the trace, from the border and those floats.
        from_sums: For each of those results, whether it depends on a sum at the border.
        feeds_loss: The variables of the border that get a gradient from the loss, unless that `adds_up`.
        count: Gives a part's term of the one early sum, such as a token count, that the weight or the loss uses.
        cause: Where the examples first meet on the way to the loss or a prediction, unless only to be added up.
        is_late: Whether no weights are applied to the examples after they have met.
        has_rows_at_border: Whether `after` needs the examples' own rows, for more than a metric that keeps them.
        multiple: What a part's rows must be a multiple of, for the sake of a `shard_map`.
    """

    arguments: list[core.Var]
    constants: Mapping[core.Var, Any]
    early: Mapping[core.Var, RowFact]
    border: Mapping[core.Var, RowFact]
    before: Piece
    part: PartProgram
    term: PartProgram | None
    cast: list[core.Var]
    casts: Piece
    after: Piece
    from_sums: list[bool]
    feeds_loss: set[core.Var]
    count: PartProgram | None
    cause: core.JaxprEqn | None
    is_late: bool
    has_rows_at_border: bool
    multiple: int

    @property
    def adds_up(self) -> bool:
        """Whether the loss is a sum over the examples, so that one pass gives its gradient."""
        return self.cause is None


@dataclasses.dataclass
class _Classified:
    """What is known of each variable and equation of a flat program."""

    facts: dict[core.Var, RowFact]
    with_weights: set[core.Var]
    early: dict[core.Var, RowFact] = dataclasses.field(default_factory=dict)  # with the facts that they would have had
    row_eqns: list[RowEquation] = dataclasses.field(default_factory=list)
    bodies: dict[core.JaxprEqn, Jaxpr] = dataclasses.field(default_factory=dict)  # of the equations to inline

    def at_border(self) -> set[core.Var]:
        """The variables that `after` would take from the parts. It computes all others from the batch."""
        on_totals = set(results_of(row_eqn.eqn for row_eqn in self.row_eqns if _is_on_totals(row_eqn)))
        apart = (var for var, fact in self.facts.items() if fact.role is not RowRole.MIXED and var not in on_totals)
        return {
            var
            for var in apart
            if var in self.with_weights or self.facts[var].role not in (RowRole.SHARED, RowRole.ROWS)
        }


def split_trace(
    jaxpr: Jaxpr,
    arguments: Sequence[RowFact],
    is_weight: Sequence[bool],
    goals: Goals,
    examples: RowAnalysis,
    *,
    must: bool,
) -> Split:
    """The split of `jaxpr`.

    Args:
        arguments, is_weight: For each argument, whether it has rows, and whether it is one of the model's weights.
        must: Whether the batch must be split, so that it is worth unrolling a scan in which the examples meet.
    """
    flat = Flat.of(jaxpr)
    while (found := _classify(flat, arguments, is_weight, goals, examples, must)).bodies:
        flat.inline(found.bodies)

    loss, weight = flat.results[goals.loss], flat.results[goals.weight]
    predictions, trained = [flat.results[i] for i in goals.predictions], {flat.arguments[i] for i in goals.trained}
    effects = set(flat.effects())
    late_effects = [row_eqn.eqn for row_eqn in found.row_eqns if row_eqn.eqn in effects and row_eqn.cause]
    part_effects = [row_eqn.eqn for row_eqn in found.row_eqns if row_eqn.eqn in effects and not row_eqn.cause]
    at_border = found.at_border()
    outputs = [x for i, x in enumerate(flat.results) if i not in goals.predictions]
    border = {var: found.facts[var] for var in flat.piece(outputs, at_border, late_effects).takes if var in at_border}
    needed = flat.needed_for(outputs, at_border)
    cast = [
        row_eqn.eqn.outvars[0]
        for row_eqn in found.row_eqns
        if _casts_a_count(row_eqn, found) and row_eqn.eqn.outvars[0] in needed
    ]
    after = flat.piece(outputs, {*at_border, *cast}, late_effects)
    to_loss = flat.piece([loss], at_border)
    totals = [x for i, x in enumerate(flat.results) if i not in (*goals.predictions, *goals.per_example)]
    for_totals = flat.piece(totals, at_border, late_effects).takes if goals.per_example else border
    cause = _cause(flat, found, loss, weight, predictions)
    if cause is None and predictions and late_effects:
        cause = late_effects[0]

    def for_parts(piece: Piece, wanted: Sequence[RowFact]) -> PartProgram:
        examples.note_gradients(piece.jaxpr, [var in trained or var in border for var in piece.takes])
        row_jaxpr = examples.read(piece.jaxpr, facts_of(piece.takes, found.facts))
        return PartProgram(narrowed(row_jaxpr, tuple(wanted), [False] * len(piece.takes)), piece.takes)

    rows = [] if cause else predictions
    border_piece = flat.piece([*border, *rows], found.early, part_effects)
    part = for_parts(border_piece, [*border.values(), *[ROWS] * len(rows)])
    term = None if cause else for_parts(flat.piece([loss], {*at_border, *found.early}), [SUM])
    early = {var: found.facts[var] for var in (*part.takes, *(term.takes if term else ())) if var in found.early}

    sums = [var for var in flat.needed_for([weight]) if var in found.early] or list(found.early)
    is_count = len(sums) == 1 and found.early[sums[0]].role is RowRole.SUM and not shape_of(sums[0])
    return Split(
        arguments=flat.arguments,
        constants=flat.constants,
        early=early,
        border=border,
        before=flat.piece([*early, *([] if cause else [weight])]),
        part=part,
        term=term,
        cast=cast,
        casts=flat.piece(cast, at_border),
        after=after,
        from_sums=depends_on(after.jaxpr, [var in cast or border.get(var) == SUM for var in after.takes]),
        feeds_loss=_with_gradient(border_piece, list(border), to_loss, trained) if cause else set(),
        count=for_parts(flat.piece(sums), [found.early[sums[0]]]) if is_count else None,
        cause=cause,
        is_late=cause is None or (not predictions and _is_late(flat, found, [loss, weight], examples.rows)),
        has_rows_at_border=any(border[var].role is RowRole.ROWS for var in for_totals if var in border),
        multiple=_row_multiple(part.row_jaxpr),
    )


def _with_gradient(part: Piece, border: list[core.Var], to_loss: Piece, trained: set[core.Var]) -> set[core.Var]:
    """The variables of the border through which a gradient passes from the loss to the `trained` weights."""
    sources = zip(border, arguments_with_gradient(part.jaxpr), strict=False)
    from_weights = {var for var, positions in sources if any(part.takes[i] in trained for i in positions)}
    return from_weights & {to_loss.takes[i] for i in arguments_with_gradient(to_loss.jaxpr)[0]}


def _classify(
    flat: Flat, arguments: Sequence[RowFact], is_weight: Sequence[bool], goals: Goals, examples: RowAnalysis, must: bool
) -> _Classified:
    """Finds the fact about each variable, which values are early, and which equations to inline first."""
    weights = {var for var, flag in zip(flat.arguments, is_weight, strict=True) if flag}
    found = _Classified(dict(zip(flat.arguments, arguments, strict=True)), weights)
    feeds_goal = flat.needed_for([flat.results[i] for i in (goals.loss, goals.weight, *goals.predictions)])
    with_rows = [var for var, fact in found.facts.items() if fact.role is RowRole.ROWS]
    one_example = max(math.prod(shape_of(var)[1:]) for var in with_rows)

    examples.note_gradients(flat.closed(), [i in goals.trained for i in range(len(flat.arguments))])
    after_meeting: list[core.JaxprEqn] = []
    for eqn in flat.eqns:
        operands = facts_of(eqn.invars, found.facts)
        row_eqn = examples.read_equation(eqn, operands)
        has_weights = results_that_depend(eqn, [isinstance(x, core.Var) and x in weights for x in eqn.invars])
        weights.update(var for var, flag in zip(eqn.outvars, has_weights, strict=True) if flag)
        # The parts' own maxima would give the largest value, but not its gradient.
        extremes = (
            var for var, x in zip(eqn.outvars, row_eqn.results, strict=True) if x.role in (RowRole.MAX, RowRole.MIN)
        )
        if any(var in weights and var in feeds_goal for var in extremes):
            row_eqn = mixed(eqn, eqn)
        if any(fact.cause for fact in operands):
            if describe(eqn).is_plain_call:
                after_meeting.append(eqn)
        elif (row_eqn.cause or _holds_a_sum(row_eqn)) and (body := _body_to_inline(flat, eqn, operands, must)):
            found.bodies[eqn] = body
        found.row_eqns.append(row_eqn)
        for var, fact in zip(eqn.outvars, row_eqn.results, strict=True):
            may_be_early = var in feeds_goal and var not in weights and fact.role not in (RowRole.SHARED, RowRole.ROWS)
            if may_be_early and (known := _as_early(shape_of(var), fact, examples.rows, one_example)):
                found.early[var], fact = fact, known
            found.facts[var] = fact
    if must and not found.bodies:  # A call with a mixed operand may also do work that belongs in the parts.
        found.bodies = {eqn: body_of(eqn) for eqn in after_meeting}
    return found


def _as_early(shape: tuple[int, ...], fact: RowFact, rows: int, one_example: int) -> RowFact | None:
    """How the parts get an early value: by rows, as for a shuffled batch, or in full if it is small, or not at all."""
    if fact.role is not RowRole.MIXED:
        return SHARED
    if shape[:1] == (rows,):
        return ROWS
    return SHARED if math.prod(shape) < max(one_example, 2) else None


def _body_to_inline(flat: Flat, eqn: Any, operands: Sequence[RowFact], must: bool) -> Jaxpr | None:
    """The jaxpr to inline for an equation that mixes examples, if some of its work may keep them apart."""
    name = eqn.primitive.name
    if describe(eqn).is_plain_call:
        return body_of(eqn)
    if name == "gather":
        return gather_by_row(flat, eqn)
    if name == "scan" and must and 0 < eqn.params["length"] <= _MOST_ITERATIONS:
        return None if scans_rows(RowEquation(eqn, tuple(operands), ())) else unrolled(eqn)
    return None


def _holds_a_sum(row_eqn: RowEquation) -> bool:
    """Whether the equation is a call that sums over the examples. What it does with the sum belongs in `after`."""
    return describe(row_eqn.eqn).is_plain_call and SUM in row_eqn.results and not _is_on_totals(row_eqn)


def _is_on_totals(row_eqn: RowEquation) -> bool:
    """Whether the equation works on sums over the examples, and on no rows."""
    roles = {fact.role for fact in row_eqn.operands}
    return RowRole.SUM in roles and RowRole.ROWS not in roles


def _casts_a_count(row_eqn: RowEquation, found: _Classified) -> bool:
    """Whether the equation makes a float from one integer sum over the examples."""
    eqn = row_eqn.eqn
    if eqn.primitive.name not in ("convert_element_type", "dot_general") or not is_inexact(eqn.outvars[0].aval):
        return False
    counts = [var for var in variables_in(eqn.invars) if found.facts.get(var) == SUM and not is_inexact(var.aval)]
    return len(counts) == 1 and {*facts_of(eqn.invars, found.facts)} <= {SUM, SHARED}


def _cause(flat: Flat, found: _Classified, loss: Any, weight: Any, predictions: Sequence[Any]) -> core.JaxprEqn | None:
    """The equation that keeps the loss from being a plain sum over the examples, or predictions from being rows.

    A weight that depends on the model counts too, as no part knows its share of that in advance.
    """
    is_fine = [
        (loss, lambda fact: fact.role in _ADDS_UP),
        (weight, lambda fact: fact.role is RowRole.SHARED and weight not in found.with_weights),
        *((x, lambda fact: fact in (SHARED, ROWS)) for x in predictions),
    ]
    for atom, check in is_fine:
        if isinstance(atom, core.Var) and not check(fact := found.facts.get(atom, SHARED)):
            return fact.cause or flat.maker(atom) or flat.eqns[-1]
    return None


def _is_late(flat: Flat, found: _Classified, results: Sequence[Any], rows: int) -> bool:
    """Whether no weights are applied to the examples after they have met.

    A scalar, such as a temperature, is allowed, and so is a layer on a mean. A layer on each example is not.
    """
    at_border = found.at_border()
    needed = flat.needed_for(results, at_border)
    with_rows = {var for var in needed if found.facts.get(var, SHARED).role is RowRole.ROWS}
    shared = (var for var in needed & at_border if found.facts[var].role is RowRole.SHARED)
    weights = {var for var in shared if _size(var) > 1}
    for row_eqn in found.row_eqns:
        operands, made = variables_in(row_eqn.eqn.invars), row_eqn.eqn.outvars
        if row_eqn.eqn.primitive.name == "broadcast_in_dim" and all(_size(var) == 1 for var in operands):
            weights.difference_update(made)  # A temperature stays one when it is spread out.
        if not row_eqn.cause or needed.isdisjoint(made):
            continue
        has_rows, has_weights = not with_rows.isdisjoint(operands), not weights.isdisjoint(operands)
        if has_rows and has_weights:
            return False
        with_rows.update(var for var in made if has_rows and _size(var) >= rows)
        weights.update(var for var in made if has_weights and _size(var) > 1)
    return True


def _size(var: core.Var) -> int:
    return math.prod(shape_of(var))


def _row_multiple(row_jaxpr: RowJaxpr) -> int:
    """What a part's rows must be a multiple of, so that each `shard_map` can shard them."""
    shard_maps = (
        row_eqn for row_eqn in row_jaxpr.row_eqns if row_eqn.eqn.primitive.name == "shard_map" and row_axes(row_eqn)
    )
    own = (row_jaxpr.rows // row_eqn.bodies[0].rows for row_eqn in shard_maps)
    return math.lcm(*own, *(_row_multiple(body) for row_eqn in row_jaxpr.row_eqns for body in row_eqn.bodies))
