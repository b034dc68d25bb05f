"""Follows the examples of a batch through a loss, to find how each result depends on them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._tracing import dependence
from jaxdist._tracing.dependence import (
    CONSTANT,
    UNKNOWN,
    ZERO,
    Dependence,
    Obstacle,
    Severity,
    Term,
    blocked,
    combine,
    either,
)
from jaxdist._tracing.interpreter import Interpreter, ScanOperands
from jaxdist._tracing.jaxprs import Jaxpr, manual_axes, named_axes, shape_of, source_of
from jaxdist._tracing.markers import Markers, magnitude_of
from jaxdist._tracing.primitives import Collective, Kind, describe


def follow_examples(
    jaxpr: Jaxpr, arguments: Sequence[Dependence], markers: Markers, axis: str, *, axis_spans_batch: bool
) -> list[Dependence]:
    """How each result of `jaxpr` depends on the examples.

    Args:
        axis: The replicas' axis.
        axis_spans_batch: Whether a collective over it reaches all examples. It does not reach other microbatches.
    """
    return _Follower(markers, axis, axis_spans_batch).run(jaxpr, arguments)


@dataclasses.dataclass
class _Follower(Interpreter[Dependence]):
    markers: Markers
    axis: str | None  # None in a `shard_map` that binds the name anew
    axis_spans_batch: bool
    batch_axes: frozenset[str] = frozenset()  # those along which a `shard_map` around here splits the examples

    def batch_dims(self, var: Any) -> int:
        return sum(map(self.markers.counts_examples, shape_of(var)))

    def constant(self, aval: Any, value: Any) -> Dependence:
        if getattr(aval, "shape", ()):
            may_number_rows = _is_integer(aval) and any(map(self.markers.counts_examples, aval.shape))
            return CONSTANT._replace(holds_row_numbers=may_number_rows and (value is None or bool(np.ptp(value))))
        magnitude = magnitude_of(value)
        if not magnitude:
            return CONSTANT if magnitude is None else ZERO
        match self.markers.powers(magnitude):
            case rows, 0:
                return Dependence(frozenset([Term(rows=rows)]))
            case _ if _is_integer(aval):  # most often the last index
                return CONSTANT
            case None:  # such as the number of rows less 1
                return combine([], (), Obstacle(Severity.SOME_ROWS, None))
        return UNKNOWN  # The loss has counted the replicas itself.

    def join(self, first: Dependence, second: Dependence) -> Dependence:
        return either(first, second)

    def equation(self, eqn: core.JaxprEqn, operands: list[Dependence]) -> list[Dependence]:
        def located(x: Dependence) -> Dependence:
            """An equation within one of JAX's own functions has no source line, but the call of that function has."""
            is_unlocated = x.obstacle and x.obstacle.eqn and not source_of(x.obstacle.eqn)
            return x._replace(obstacle=x.obstacle._replace(eqn=eqn)) if x.obstacle and is_unlocated else x

        results = super().equation(eqn, operands)
        return list(map(located, results)) if describe(eqn).kind is Kind.CALL else results

    def apply(self, eqn: core.JaxprEqn, operands: list[Dependence]) -> list[Dependence]:
        primitive = describe(eqn)
        if primitive.is_one_to_one:
            return operands
        if primitive.collective and self.axis in named_axes(eqn):
            result = self.across_replicas(eqn, either(*operands))
        elif eqn.primitive.name == "ppermute" and self.batch_axes.intersection(named_axes(eqn)) and operands[0].leaves:
            result = blocked(operands, Severity.MIXES, eqn)
        elif any(self.markers.counts_examples(shape_of(eqn.invars[0])[dim]) for dim in primitive.along(eqn)):
            result = self.across_examples(eqn, operands)
            if primitive.kind is Kind.LINEAR:  # A part of the row numbers no longer leaves every row in its place.
                result = result._replace(holds_row_numbers=False)
        else:
            result = self.within_examples(eqn, operands)
        result = result._replace(formula=_formula(eqn, operands))
        return [self.checked(result, eqn, var) for var in eqn.outvars]

    def checked(self, x: Dependence, eqn: core.JaxprEqn, var: Any) -> Dependence:
        """`x`, held against the shape of the result that it describes."""
        if x.is_per_example and self.batch_dims(var) > 1:  # Every example meets every other.
            return blocked([x], Severity.MIXES, eqn)
        if x.is_per_example and not self.batch_dims(var) and any(map(self.batch_dims, eqn.invars)):
            return blocked([x], Severity.UNKNOWN, eqn)
        if x.obstacle and x.obstacle.eqn is None:  # It comes from a constant, which has no line of its own.
            return x._replace(obstacle=x.obstacle._replace(eqn=eqn))
        is_made_from_positions = x.holds_row_numbers and not x.leaves
        if is_made_from_positions and jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.floating):
            return blocked([x], Severity.MIXES, eqn)  # An example's place in the batch enters the arithmetic.
        is_shuffled = is_made_from_positions and describe(eqn).kind is Kind.NONLINEAR  # as in `(rows + 1) % n`
        return x if _is_integer(var.aval) and not is_shuffled else x._replace(holds_row_numbers=False)

    def within_examples(self, eqn: core.JaxprEqn, operands: list[Dependence]) -> Dependence:
        """An operation that does not run along the dim of examples."""
        varying = [x for x in operands if not x.is_constant]
        is_guard = len(varying) == 1 and varying[0].is_count  # as in `maximum(count, 1)` and `count > 0`
        match describe(eqn).kind:
            case Kind.COPY:
                return blocked(operands, Severity.LOOP, eqn) if _is_cut_into_chunks(eqn, operands[0]) else operands[0]
            case Kind.ADD if len(operands) > 1:
                return dependence.add(operands, eqn)
            case Kind.ADD | Kind.LINEAR:
                return dependence.linear(operands, eqn)
            case Kind.MULTIPLY:
                return dependence.multiply(operands[0], operands[1], eqn)
            case Kind.DIVIDE:
                return dependence.multiply(operands[0], dependence.reciprocal(operands[1], eqn), eqn)
            case Kind.MAX | Kind.MIN if is_guard or _are_extremes(varying, eqn):
                return dependence.linear(operands, eqn) if is_guard else either(*operands)
            case Kind.COMPARE if is_guard:
                return CONSTANT
            case Kind.TEST if not any(x.is_per_example or x.obstacle for x in operands):
                return CONSTANT  # A guard against 0 or NaN.
            case Kind.SELECT:
                return _selected(operands[0], operands[1:], eqn)
            case Kind.GATHER:
                return dependence.multiply(operands[0], _as_index(operands[1:], eqn), eqn)
            case Kind.SCATTER | Kind.SCATTER_ADD:
                return self.scattered(eqn, operands)
            case Kind.IOTA:
                length = shape_of(eqn.outvars[0])[eqn.params["dimension"]]
                return CONSTANT._replace(holds_row_numbers=self.markers.counts_examples(length))
            case Kind.AXIS_INDEX:
                return CONSTANT._replace(holds_row_numbers=not self.batch_axes.isdisjoint(named_axes(eqn)))
            case Kind.UNKNOWN | Kind.PALLAS:
                # A kernel is taken to keep the examples apart. Statistics that steer it, such as the sizes of groups,
                # prove nothing, so they are left out.
                own = [x for x in operands if x.is_per_example or x.obstacle]
                return dependence.nonlinear(own, eqn) if own or not varying else UNKNOWN
        ignores_scale = eqn.primitive.name == "sign" or all(_is_integer(var.aval) for var in eqn.invars)
        return _as_index(operands, eqn) if ignores_scale else dependence.nonlinear(operands, eqn)

    def across_examples(self, eqn: core.JaxprEqn, operands: list[Dependence]) -> Dependence:
        """An operation that runs along the dim of examples."""
        kind, first = describe(eqn).kind, operands[0]
        if kind is Kind.ADD:
            return dependence.summed(first, eqn)
        if kind is Kind.MULTIPLY and eqn.primitive.name != "conv_general_dilated":
            return dependence.summed(dependence.multiply(first, operands[1], eqn), eqn)
        if kind is Kind.SORT and not any(x.leaves for x in operands):  # a random permutation, as in mixup
            return CONSTANT
        if not any(x.is_per_example for x in operands):
            return self.within_examples(eqn, operands)
        if kind in (Kind.MAX, Kind.MIN) and first.terms <= {Term(), Term(per_example=True)}:
            return combine(operands, [Term(extreme="max" if kind is Kind.MAX else "min")])
        if kind is Kind.LINEAR and all(map(self.batch_dims, eqn.outvars)):
            return dependence.linear(operands, eqn)  # Equal parts, such as chosen and rejected answers, are examples.
        if kind is Kind.LINEAR:
            return blocked(operands, Severity.LOOP if _is_part_of_a_loop(eqn) else Severity.SOME_ROWS, eqn)
        # In `logits[arange(n), labels]` each row stays where it is, and what sorts tokens by expert sorts them back.
        if any(x.holds_row_numbers for x in operands):
            return self.within_examples(eqn, operands)
        return blocked(operands, Severity.LOOP if _is_part_of_a_loop(eqn) else Severity.MIXES, eqn)

    def across_replicas(self, eqn: core.JaxprEqn, x: Dependence) -> Dependence:
        """A collective over the replicas. If it reaches the whole batch, what it gives no longer depends on the cut."""
        is_reduction = describe(eqn).collective is Collective.REDUCE
        if not self.axis_spans_batch:
            return x if is_reduction or not x.is_per_example else blocked([x], Severity.MIXES, eqn)
        if x.obstacle or any(term.divisor for term in x.terms):
            return x
        is_mean = is_reduction and not x.is_per_example and all(term.degree == 0 for term in x.terms)
        return CONSTANT if is_mean else UNKNOWN

    def scattered(self, eqn: core.JaxprEqn, operands: list[Dependence]) -> Dependence:
        target, *others = operands
        updates = others.pop(0 if eqn.primitive.name == "dynamic_update_slice" else 1)
        written = dependence.multiply(updates, _as_index(others, eqn), eqn)
        is_added = describe(eqn).kind is Kind.SCATTER_ADD
        if any(map(self.batch_dims, eqn.invars[1:])) and not self.batch_dims(eqn.invars[0]):  # as in `bincount`
            if not is_added and written.is_per_example:
                return blocked(operands, Severity.MIXES, eqn)
            written = dependence.summed(written, eqn) if is_added else written
        return dependence.add([target, written], eqn) if is_added else dependence.linear([target, written], eqn)

    def cond(self, eqn: core.JaxprEqn, predicate: Dependence, operands: list[Dependence]) -> list[Dependence]:
        branches = [self.run(branch, operands) for branch in eqn.params["branches"]]
        return [_selected(predicate, list(results), eqn) for results in zip(*branches, strict=True)]

    def scan(self, eqn: core.JaxprEqn, operands: ScanOperands[Dependence]) -> list[Dependence]:
        if not self.markers.counts_examples(eqn.params["length"]):
            return super().scan(eqn, operands)

        def over_examples(carry: list[Dependence]) -> list[Dependence]:
            """What one example leaves in the carry reaches the next, so there it counts as a sum over examples."""
            results = self.run(eqn.params["jaxpr"], operands.constants + carry + operands.scanned)
            for i, x in enumerate(results[: len(carry)]):
                results[i] = combine([x], (term.summed() if term.per_example else term for term in x.terms))
            return results

        return self.until_settled(over_examples, operands.carry)

    def shard_map(self, eqn: core.JaxprEqn, operands: list[Dependence]) -> list[Dependence]:
        specs = zip(eqn.invars, eqn.params["in_specs"], strict=True)
        splits = [(size, entry) for var, spec in specs for size, entry in zip(shape_of(var), spec, strict=False)]
        batch_axes = jax.tree.leaves([entry for size, entry in splits if self.markers.counts_examples(size)])
        axis = None if self.axis in manual_axes(eqn) else self.axis
        inside = dataclasses.replace(self, axis=axis, batch_axes=self.batch_axes.union(batch_axes))
        return inside.run(eqn.params["jaxpr"], operands)


def _formula(eqn: core.JaxprEqn, operands: list[Dependence]) -> int | None:
    """Equal for two arrays whose sums are the same count, such as `mask.sum(1)` and `mask.astype(float) > 0`."""
    formulas, kind = {x.formula for x in operands if x.leaves}, describe(eqn).kind
    if not formulas or None in formulas:
        return None
    constants = [(x, var) for x, var in zip(operands, eqn.invars, strict=True) if not x.leaves]
    # `x > 0` and `x != 0` count the tokens of a mask, and `arange(n) < x` those of a length.
    counts_tokens = eqn.primitive.name in ("gt", "lt", "ne") and any(not x.terms or shape_of(v) for x, v in constants)
    keeps_count = kind in (Kind.COPY, Kind.ADD, Kind.MULTIPLY, Kind.DIVIDE, Kind.MAX, Kind.SELECT)
    is_moved = eqn.primitive.name == "transpose" or describe(eqn).collective
    if len(formulas) == 1 and (keeps_count or counts_tokens or is_moved):
        return formulas.pop()
    literals = [magnitude_of(var.val) for _, var in constants if isinstance(var, core.Literal)]
    bounds = [eqn.params.get(name) for name in ("start_indices", "limit_indices")]
    return hash((eqn.primitive.name, *(x.formula for x in operands), *literals, *bounds))


def _is_part_of_a_loop(eqn: core.JaxprEqn) -> bool:
    """Whether a slice along the examples is one of many. Only a loop would get to the very middle of the batch."""
    if eqn.primitive.name != "slice":
        return eqn.primitive.name in ("dynamic_slice", "unstack") or len(eqn.outvars) > 2
    length = shape_of(eqn.invars[0])
    return any(eqn.params["start_indices"][dim] == length[dim] // 2 for dim in describe(eqn).along(eqn))


def _is_cut_into_chunks(eqn: core.JaxprEqn, x: Dependence) -> bool:
    """`lax.map` slices off the rows that fill its chunks and reshapes them. It deals with the others afterwards."""
    if x.obstacle is None or x.obstacle.eqn is None or x.obstacle.severity is not Severity.SOME_ROWS:
        return False
    adds_a_dim = eqn.primitive.name == "reshape" and len(shape_of(eqn.outvars[0])) > len(shape_of(eqn.invars[0]))
    return adds_a_dim and eqn.invars[0] in x.obstacle.eqn.outvars


def _selected(predicate: Dependence, choices: list[Dependence], eqn: core.JaxprEqn) -> Dependence:
    if predicate.is_constant or any(term.extreme for term in predicate.terms):  # `mask.any()` guards against no tokens.
        return either(*choices)
    return dependence.multiply(dependence.nonlinear([predicate], eqn), either(*choices), eqn)


def _as_index(operands: list[Dependence], eqn: core.JaxprEqn) -> Dependence:
    """A function to which the number of rows makes no difference, as it is only a bound for an index."""
    bounded = [x._replace(terms=frozenset(term._replace(rows=0) for term in x.terms)) for x in operands]
    return dependence.nonlinear(bounded, eqn)


def _are_extremes(operands: list[Dependence], eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` takes the maximum of maxima, or the minimum of minima."""
    extreme = "max" if describe(eqn).kind is Kind.MAX else "min"
    terms = [term for x in operands for term in x.terms if not term.is_constant]
    return bool(terms) and all(term.extreme == extreme for term in terms)


def _is_integer(aval: Any) -> bool:
    return jnp.issubdtype(getattr(aval, "dtype", bool), jnp.integer)
