"""A jaxpr in which every array is marked with where it has the rows of the batch. `RowAnalysis` makes one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdist._analysis.derivatives import (
    Derived,
)
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    scan_operands,
    without_constants,
)
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.row_rules import SHARED, RowFact, RowRole, rows_through

Facts = tuple[RowFact, ...]


class RowEquation(NamedTuple):
    """One equation, with the facts that it needs of its operands and those that it gives its results.

    Attributes:
        bodies: Its inner jaxprs, analysed. For a custom derivative, the function and then its rules.
        cause: If the equation needs the whole batch, the operation that has mixed the examples.
        derived: For a custom derivative, the operands and results that its rules differentiate.
    """

    eqn: Any
    operands: Facts
    results: Facts
    bodies: tuple["RowJaxpr", ...] = ()
    cause: core.JaxprEqn | None = None
    derived: Derived | None = None

    @property
    def reduces_rows(self) -> bool:
        """Whether the equation itself takes a sum or an extreme over the rows."""
        has_rows = any(fact.role is RowRole.ROWS for fact in self.operands)
        return not self.bodies and has_rows and not are_shared_or_rows(self.results)


class RowJaxpr(NamedTuple):
    """A jaxpr with the facts about its arguments, equations and results, for a batch with this many `rows`.

    `cause` is the first operation that mixes the examples, if any does.
    """

    jaxpr: Jaxpr
    rows: int
    arguments: Facts
    row_eqns: Sequence[RowEquation]
    results: Facts
    cause: core.JaxprEqn | None


def are_shared_or_rows(facts: Facts) -> bool:
    return all(fact.role in (RowRole.SHARED, RowRole.ROWS) for fact in facts)


def facts_of(atoms: Sequence[Any], known: Mapping[core.Var, RowFact]) -> Facts:
    """The fact about each of the `atoms`. Literals and captured arrays are shared."""
    return tuple(known.get(atom, SHARED) if isinstance(atom, core.Var) else SHARED for atom in atoms)


def shifted(facts: Sequence[RowFact], dims: int) -> Facts:
    """The `facts` for arrays that gain this many leading `dims`, or lose them if the number is negative."""
    return tuple(fact._replace(dim=fact.dim + dims) if fact.role is RowRole.ROWS else fact for fact in facts)


def axes_at(spec: jax.P, dim: int, sizes: Mapping[str, int]) -> tuple[str, ...]:
    """The axes of more than one device over which `spec` shards `dim`."""
    return tuple(axis for axis in jax.tree.leaves(tuple(spec)[dim : dim + 1]) if sizes[axis] > 1)


def narrowed(row_jaxpr: RowJaxpr, results: Facts, may_narrow: Sequence[bool]) -> RowJaxpr:
    """`row_jaxpr`, changed so that shared arrays that are only used row by row are made for a part's rows alone.

    Examples are zeros, positions and dropout masks. Other shared arrays are made in full, and the part takes its rows.

    Args:
        results: The facts that are wanted of the results.
        may_narrow: For each argument, whether the caller can give it for a part's rows.
    """
    body, _ = without_constants(row_jaxpr.jaxpr)
    wanted: dict[core.Var, set[RowFact]] = {}

    def note(atoms: Sequence[Any], facts: Facts) -> None:
        for atom, fact in zip(atoms, facts, strict=True):
            if isinstance(atom, core.Var):
                wanted.setdefault(atom, set()).add(fact if fact.role is RowRole.ROWS else SHARED)

    def narrowest(var: core.Var, fact: RowFact) -> RowFact:
        first, *others = wanted.get(var, [fact])
        return first if fact == SHARED and not others else fact

    note(body.outvars, results)
    row_eqns = []
    for row_eqn in reversed(row_jaxpr.row_eqns):
        row_eqns.append(
            _narrowed_equation(row_eqn, tuple(map(narrowest, row_eqn.eqn.outvars, row_eqn.results)), row_jaxpr.rows)
        )
        note(row_eqn.eqn.invars, row_eqns[-1].operands)
    given = zip(body.invars, row_jaxpr.arguments, may_narrow, strict=True)
    arguments = tuple(narrowest(var, fact) if is_free else fact for var, fact, is_free in given)
    return row_jaxpr._replace(arguments=arguments, row_eqns=row_eqns[::-1], results=results)


def _narrowed_equation(row_eqn: RowEquation, results: Facts, rows: int) -> RowEquation:
    eqn, name = row_eqn.eqn, row_eqn.eqn.primitive.name
    if describe(eqn).is_plain_call:
        body = narrowed(row_eqn.bodies[0], results, [True] * len(row_eqn.operands))
        return RowEquation(eqn, body.arguments, results, (body,))
    if name == "scan" and not scans_rows(row_eqn):
        constants, carry, scanned = scan_operands(eqn, list(row_eqn.operands))
        may_narrow = [True] * len(constants) + [False] * len(carry) + [True] * len(scanned)
        body = narrowed(row_eqn.bodies[0], row_eqn.bodies[0].results, may_narrow)
        unscanned = len(constants) + len(carry)
        return row_eqn._replace(
            operands=body.arguments[:unscanned] + shifted(body.arguments[unscanned:], 1), bodies=(body,)
        )
    if name == "shard_map":  # Rows that are made in a checked body would vary over other axes than its types say.
        return row_eqn
    if row_eqn.bodies:
        return row_eqn._replace(
            bodies=tuple(narrowed(x, x.results, [False] * len(x.arguments)) for x in row_eqn.bodies)
        )
    if results == row_eqn.results or len(results) > 1 or describe(eqn).kind is Kind.CALL:
        return row_eqn
    facts = rows_through(eqn, len(eqn.invars), results[0], rows)
    makes_rows = name in ("broadcast_in_dim", "iota", "random_bits", "tile")
    if facts is None or not (makes_rows or any(fact.role is RowRole.ROWS for fact in facts[:-1])):
        return row_eqn
    return RowEquation(eqn, tuple(facts[:-1]), results)


def scans_rows(row_eqn: RowEquation) -> bool:
    """Whether a scan takes one example in each iteration."""
    return any(
        fact.role is RowRole.ROWS and fact.dim == 0
        for fact in scan_operands(row_eqn.eqn, list(row_eqn.operands)).scanned
    )
