"""Works out what an attention mask means: a causal or sliding window, equal segment ids, or arbitrary flags.

The mask is followed backwards through the jaxpr that computes it. To know which dims count queries and keys, each dim
carries **labels**, which stay with it through transposes, broadcasts and reshapes. An array's **layout** lists the
labels of each dim: several if the dim merges others, and none if it has size 1.
"""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core

from jaxdist._analysis.documents import positions_behind
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.folding import fold, folds_elementwise
from jaxdist._analysis.jaxprs import Jaxpr, body_of, shape_of, without_constants
from jaxdist._analysis.primitives import describe


@dataclasses.dataclass(frozen=True, eq=False)
class Label:
    """The identity of one logical dim, such as the heads or the queries."""

    size: int


Labels: TypeAlias = tuple[tuple[Label, ...], ...]


class Lookup(NamedTuple):
    """What an argument of an inner jaxpr was found to mean, by following it into the enclosing jaxpr."""

    masks: "Masks"
    argument: core.Var
    layout: Labels
    found: Any


class Scope:
    """A jaxpr, and where its variables come from.

    Attributes:
        outside: For some of its arguments, the caller's operand and the caller's scope.
        lookups: Every question that has been asked about those arguments, with its answer.
    """

    def __init__(self, closed: Jaxpr, outside: Mapping[core.Var, tuple[Any, "Scope"]] | None = None) -> None:
        self.jaxpr, constants = without_constants(closed)
        self.constants = dict(zip(self.jaxpr.constvars, constants, strict=False))
        self.makers = {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}
        self.outside = outside or {}
        self.lookups: list[Lookup] = []

    def agrees_with(self, lookups: Sequence[Lookup]) -> bool:
        """Whether this scope's arguments give the same answers as the `lookups` of another call of the same jaxpr."""
        return all(
            argument in self.outside and masks.from_outside(argument, self, layout) == found
            for masks, argument, layout, found in lookups
        )

    def inside(self, body: Jaxpr, operands: Sequence[Any]) -> "Scope":
        """The scope of an inner jaxpr, whose first arguments are these operands."""
        arguments = without_constants(body)[0].invars
        return Scope(body, {var: (x, self) for var, x in zip(arguments, operands, strict=False)})


class Band(NamedTuple):
    """The condition `least <= query position - key position <= most`."""

    least: float
    most: float


class LabelledArray(NamedTuple):
    """A variable of the program, with its layout."""

    var: core.Var
    layout: Labels


class SameSegment(NamedTuple):
    """The condition that the query and the key have the same segment id."""

    ids: LabelledArray  # with the queries' label


class Flags(NamedTuple):
    """A condition that is given by a boolean array about which nothing more is known."""

    source: LabelledArray
    differs_by_query: bool
    is_negated: bool = False


class TwoValued(NamedTuple):
    """An array that is `yes` where all the conditions hold, and `no` elsewhere. Without any, it is a constant."""

    conditions: tuple[Band | SameSegment | Flags, ...]
    yes: Any
    no: Any

    def negated(self) -> "TwoValued | None":
        """The same array, described by the opposite condition. None if that is not one simple condition."""
        match self.conditions:
            case [Band(least, math.inf)]:
                return TwoValued((Band(-math.inf, least - 1),), self.no, self.yes)
            case [Band(least, most)] if least == -math.inf:
                return TwoValued((Band(most + 1, math.inf),), self.no, self.yes)
            case [Flags() as flags]:
                return TwoValued((flags._replace(is_negated=not flags.is_negated),), self.no, self.yes)
        return None


class _Position(NamedTuple):
    """An array whose entries are `query * (query position) + key * (key position) + offset + shift * unknown`.

    The unknown is what a packed document's own positions differ by from those in its row.
    """

    query: int
    key: int
    offset: int
    shift: int = 0


def moved(eqn: Any, layout: Labels, *, backward: bool = False) -> Labels | None:
    """The layout of the result of a transpose, broadcast or reshape, or with `backward` that of its operand.

    Returns None if a reshape divides one label between two dims.
    """
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if eqn.primitive.name == "transpose":
        order = eqn.params["permutation"]
        return tuple(layout[dim] for dim in (np.argsort(order) if backward else order))
    if eqn.primitive.name == "broadcast_in_dim":
        dims = eqn.params["broadcast_dimensions"]
        if backward:
            return tuple(layout[dim] if size > 1 else () for dim, size in zip(dims, before, strict=True))
        kept = dict(zip(dims, layout, strict=True))
        return tuple(kept.get(dim) or ((Label(size),) if size > 1 else ()) for dim, size in enumerate(after))
    labels, new = [label for dim in layout for label in dim], []
    for size in before if backward else after:
        dim: list[Label] = []
        while labels and math.prod(label.size for label in dim) < size:
            dim.append(labels.pop(0))
        if math.prod(label.size for label in dim) != size or (eqn.params.get("new_sizes") and eqn.params["dimensions"]):
            return None
        new.append(tuple(dim))
    return tuple(new)


class Masks(NamedTuple):
    """Reads the masks and constants that are applied to attention scores with these `query` and `key` labels.

    `home` is the scope of the attention. Only its variables can be passed to a kernel as flags or segment ids.
    `counting` holds positions that count up by one between key and query, wherever the mask's other conditions hold.
    """

    home: Scope
    query: Label
    key: Label
    counting: LabelledArray | None = None

    def two_valued(self, atom: Any, scope: Scope, layout: Labels) -> TwoValued | None:
        """`atom` as a `TwoValued`, if it is one. `layout` is that of the array to which it is broadcast."""
        found = self._read(atom, scope, layout)
        return found if isinstance(found, TwoValued) else None

    def from_outside(
        self, argument: core.Var, scope: Scope, layout: Labels
    ) -> TwoValued | _Position | LabelledArray | None:
        found = self._read(*scope.outside[argument], layout)
        scope.lookups.append(Lookup(self, argument, layout, found))
        return found

    def _read(self, atom: Any, scope: Scope, layout: Labels) -> TwoValued | _Position | LabelledArray | None:
        """What `atom` is known to be. An array of `home` that cannot be explained is returned as it is, or as flags."""
        shape = shape_of(atom)
        layout = tuple(dim if size > 1 else () for dim, size in zip(layout, shape, strict=False))
        found: TwoValued | _Position | LabelledArray | None
        if self.counting and atom is self.counting.var and scope is self.home:
            is_query, is_key = (layout == (*self.counting.layout[:-1], (label,)) for label in (self.query, self.key))
            found = _Position(int(is_query), int(is_key), 0, shift=1) if is_query or is_key else None
        elif isinstance(atom, core.Literal) or atom in scope.constants:
            found = self._constant(atom.val if isinstance(atom, core.Literal) else scope.constants[atom], atom, layout)
        elif atom in scope.outside:
            found = self.from_outside(atom, scope, layout)
        else:
            found = self._result(scope.makers[atom], atom, scope, layout) if atom in scope.makers else None
        if found is not None or scope is not self.home or isinstance(atom, core.Literal):
            return found
        source = LabelledArray(atom, layout)
        if atom.aval.dtype != bool:
            return source
        return TwoValued((Flags(source, self._differs_by_query(atom, scope, layout)),), np.True_, np.False_)

    def _differs_by_query(self, atom: Any, scope: Scope, layout: Labels) -> bool:
        """Whether the mask can vary along the queries.

        Its shape does not tell: a padding mask is often broadcast to all the queries before it is made boolean.
        """
        layout = tuple(dim if size > 1 else () for dim, size in zip(layout, shape_of(atom), strict=False))
        if not any(self.query in dim for dim in layout):
            return False
        eqn = scope.makers.get(atom) if isinstance(atom, core.Var) else None
        if eqn and describe(eqn).is_move and (before := moved(eqn, layout, backward=True)) is not None:
            return self._differs_by_query(eqn.invars[0], scope, before)
        if not eqn or not folds_elementwise(eqn):
            return True
        return any(self._differs_by_query(x, scope, layout) for x in eqn.invars)

    def _constant(self, value: Any, atom: Any, layout: Labels) -> TwoValued | _Position | None:
        """Recognizes a captured array as one number, as positions, or as a band such as a triangular mask."""
        if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
            return None
        # The array may be a larger table, of which the program takes the start of each dim.
        corner = tuple(slice(math.prod(label.size for label in dim)) for dim in layout)
        array = np.asarray(np.asarray(value, atom.aval.dtype)[corner])
        if (array == array.flat[0]).all():
            return TwoValued((), array.flat[0], array.flat[0])
        labels = [dim for dim in layout if dim]
        array = array.squeeze()
        if labels in ([(self.query,)], [(self.key,)]) and _counts_up(array):
            return _Position(int(labels == [(self.query,)]), int(labels == [(self.key,)]), int(array[0]))
        if labels != [(self.query,), (self.key,)] or not np.array_equal(array[1:, 1:], array[:-1, :-1]):
            return None
        # The array is constant along each diagonal, so it depends only on the distance between query and key.
        by_distance = np.concatenate([array[0, :0:-1], array[:, 0]])
        changes = np.flatnonzero(by_distance[1:] != by_distance[:-1]) + 2 - array.shape[1]
        if len(changes) > 2 or (len(changes) == 2 and by_distance[0] != by_distance[-1]):
            return None
        band = Band(int(changes[0]), int(changes[1]) - 1 if len(changes) == 2 else math.inf)
        return TwoValued((band,), by_distance[changes[0] + array.shape[1] - 1], by_distance[0])

    def _result(
        self, eqn: Any, atom: Any, scope: Scope, layout: Labels
    ) -> TwoValued | _Position | LabelledArray | None:
        name = eqn.primitive.name
        if describe(eqn).is_plain_call:
            inside = scope.inside(body_of(eqn), eqn.invars)
            return self._read(inside.jaxpr.outvars[eqn.outvars.index(atom)], inside, layout)
        if describe(eqn).is_move:
            before = moved(eqn, layout, backward=True)
            return None if before is None else self._read(eqn.invars[0], scope, before)
        if name == "iota":
            along = layout[eqn.params["dimension"]]
            is_exact = atom.aval.dtype.itemsize >= 4 and along in ((self.query,), (self.key,))
            return _Position(int(along == (self.query,)), int(along == (self.key,)), 0) if is_exact else None
        if name in ("slice", "dynamic_slice"):
            return self._corner(eqn, scope, layout)
        if not folds_elementwise(eqn):
            return None
        operands: list[Any] = [self._read(x, scope, layout) for x in eqn.invars]
        if all(isinstance(x, TwoValued) for x in operands):
            found = _of_two_valued(eqn, operands)
            return found and found._replace(conditions=self._within_documents(found.conditions))
        if name == "eq" and all(isinstance(x, LabelledArray) for x in operands):
            return self._same_segment(*operands)
        return _of_positions(name, operands, atom.aval.dtype)

    def _within_documents(self, conditions: tuple[Any, ...]) -> tuple[Any, ...]:
        """The same conditions, with bands for those that compare the positions within one packed document."""
        ids = next((x.ids for x in conditions if isinstance(x, SameSegment)), None)
        flags = [x for x in conditions if isinstance(x, Flags) and x.differs_by_query and not x.is_negated]
        if self.counting or not ids or not flags or ids.layout[-1] != (self.query,):
            return conditions
        if (positions := positions_behind(ids.var, self._program())) is None:
            return conditions
        within = self._replace(counting=ids._replace(var=positions))

        def read_again(condition: Any) -> tuple[Any, ...]:
            found = condition in flags and within.two_valued(condition.source.var, self.home, condition.source.layout)
            return found.conditions if found and found.yes and not found.no else (condition,)

        return tuple(new for condition in conditions for new in read_again(condition))

    def _program(self) -> Flat:
        return Flat([], self.home.constants, self.home.jaxpr.eqns, [])

    def _corner(self, eqn: Any, scope: Scope, layout: Labels) -> TwoValued | _Position | None:
        """Reads a slice from the start of a table for all positions, such as a causal mask for the longest sequence."""
        starts = eqn.params.get("start_indices") or [self.two_valued(x, scope, ()) for x in eqn.invars[1:]]
        at_zero = all(x == 0 or (isinstance(x, TwoValued) and not x.conditions and x.yes == 0) for x in starts)
        found = self._read(eqn.invars[0], scope, layout) if at_zero and not eqn.params.get("strides") else None
        is_band = isinstance(found, TwoValued) and all(isinstance(x, Band) for x in found.conditions)
        return found if isinstance(found, _Position) or (is_band and isinstance(found, TwoValued)) else None

    def _same_segment(self, first: LabelledArray, second: LabelledArray) -> TwoValued | None:
        """Recognizes `ids[:, None] == ids[None, :]`, from the two operands of the comparison."""
        ids, others = sorted((first, second), key=lambda source: (self.key,) in source.layout)
        as_keys = tuple((self.key,) if dim == (self.query,) else dim for dim in ids.layout)
        is_pair = ids.var is others.var and as_keys == others.layout != ids.layout
        is_whole_numbers = np.issubdtype(ids.var.aval.dtype, np.integer)  # type: ignore[attr-defined]
        if not (is_pair and is_whole_numbers):
            return None
        # Transformers looks for packed rows even in positions that it has made itself.
        values = self._program().constant(ids.var)
        is_one_segment = values is not None and (values == values.flat[0]).all()
        return (
            TwoValued((), np.True_, np.True_) if is_one_segment else TwoValued((SameSegment(ids),), np.True_, np.False_)
        )


def _counts_up(array: np.ndarray) -> bool:
    """Whether `array` holds whole numbers, each one more than the last."""
    numbers = array.astype(float)
    return bool(np.isfinite(numbers[0]) and (numbers == int(numbers[0]) + np.arange(len(numbers))).all())


def _of_two_valued(eqn: Any, operands: Sequence[TwoValued]) -> TwoValued | None:
    """The result of an elementwise `eqn` on two-valued operands, if it is two-valued too.

    It is if all ways to fail the conditions give the same number, as under `and`.
    """
    varying = [i for i, x in enumerate(operands) if x.conditions]

    def value(failing: Sequence[int]) -> Any:
        return fold(eqn, [x.no if i in failing else x.yes for i, x in enumerate(operands)])[()]

    if len(varying) < 2:
        return TwoValued(operands[varying[0]].conditions if varying else (), value([]), value(varying))
    if len(varying) > 2:
        return None
    first, second = varying
    for flips in [], [first], [second], varying:
        flipped = [x.negated() if i in flips else x for i, x in enumerate(operands)]
        outcomes = [
            value([i for i in varying if (i in failing) != (i in flips)])
            for failing in ([], [first], [second], varying)
        ]
        if all(flipped) and outcomes[1] == outcomes[2] == outcomes[3]:
            return TwoValued(tuple(c for x in flipped if x for c in x.conditions), outcomes[0], outcomes[1])
    return None


def _of_positions(name: str, operands: Sequence[Any], dtype: Any) -> TwoValued | _Position | None:
    """The result of adding, subtracting or comparing positions. Comparing a query's with a key's gives a band."""

    def position(x: Any) -> _Position | None:
        if isinstance(x, _Position):
            return x
        is_whole_number = isinstance(x, TwoValued) and not x.conditions and np.isfinite(x.yes) and x.yes == int(x.yes)
        return _Position(0, 0, int(x.yes)) if is_whole_number else None

    positions = [x for x in map(position, operands) if x is not None]
    if len(positions) < len(operands) or np.dtype(dtype).kind == "u":
        return None
    if name in ("convert_element_type", "copy", "stop_gradient"):
        return positions[0] if dtype.itemsize >= 4 else None
    if name in ("add", "sub"):
        return _Position(*map(getattr(operator, name), *positions)) if dtype.itemsize >= 4 else None
    if name == "mul" and (one := _Position(0, 0, 1)) in positions:  # a range with a step of 1
        return positions[1 - positions.index(one)]
    if name not in ("ge", "gt", "le", "lt"):
        return None
    larger, smaller = positions if name in ("ge", "gt") else positions[::-1]
    query, key, offset, shift = map(operator.sub, larger, smaller)
    if name in ("gt", "lt"):  # For integers, x > 0 is x - 1 >= 0.
        offset -= 1
    if shift:
        return None
    if min(query, key, offset) >= 0:  # as in `query position >= 0`
        return TwoValued((), np.True_, np.True_)
    bands = {(1, -1): Band(-offset, math.inf), (-1, 1): Band(-math.inf, offset)}
    return TwoValued((bands[query, key],), np.True_, np.False_) if (query, key) in bands else None
