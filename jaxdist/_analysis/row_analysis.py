"""Follows the examples of a batch through a jaxpr, to find what a part of the batch can compute on its own.

Each array gets a `RowFact` (see `row_rules.py`): it is shared by all examples, has rows that each belong to one
example, is a sum or an extreme over them, or mixes them in some other way, as batch normalization does. The result is a
`RowJaxpr`, which `_passes/replay.py` can run on any subset of the rows. The rows need not be examples: the same
analysis finds out whether queries or tokens can run in blocks.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxdist._analysis.derivatives import (
    Perturbed,
    differentiable,
    function_of,
    linear_operands,
    perturbed_operands,
    rules_of,
)
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    as_in_body_of,
    body_of,
    has_effects,
    is_array_var,
    named_axes,
    scan_operands,
    users_frame,
    without_constants,
)
from jaxdist._analysis.primitives import CollectiveKind, Kind, describe
from jaxdist._analysis.row_jaxpr import (
    Facts,
    RowEquation,
    RowJaxpr,
    are_shared_or_rows,
    axes_at,
    facts_of,
    narrowed,
    shifted,
)
from jaxdist._analysis.row_rules import ROWS, SHARED, SUM, RowFact, RowRole, rows_through


class _MixedError(Exception):
    """Raised within the analysis when the equation `cause` mixes the examples."""

    def __init__(self, cause: core.JaxprEqn) -> None:
        self.cause = cause


@dataclasses.dataclass(eq=False)
class RowAnalysis:
    """Analyses jaxprs for a batch of `rows` examples. A jaxpr that layers share is analysed once.

    Attributes:
        is_differentiated: Whether custom derivatives must keep the examples apart too.
        axes: In the body of a `shard_map`, the mesh axes over which the rows are sharded.
        draws_rows: Whether a random draw whose first dim has length `rows` counts as rows, as a GAN's noise does.
        trusts_unvmap: Whether Equinox's `unvmap_any` and its like may look at a part's rows alone. They decide whether
            a mapped loop goes on or a check fails, and Equinox sees to it that no example's result depends on that.
        may_repeat: Says of an operation with an effect whether each part may run it. Any other takes the whole batch.
    """

    rows: int
    _: dataclasses.KW_ONLY
    is_differentiated: bool
    axes: frozenset[str] = frozenset()
    draws_rows: bool = False
    trusts_unvmap: bool = False
    may_repeat: Callable[[core.JaxprEqn], bool] = lambda eqn: True
    _perturbed: dict[int, Perturbed] = dataclasses.field(default_factory=dict, init=False)
    _equations: dict[Hashable, RowEquation] = dataclasses.field(default_factory=dict, init=False)
    _jaxprs: dict[Hashable, RowJaxpr] = dataclasses.field(default_factory=dict, init=False)

    def note_gradients(self, jaxpr: Jaxpr, is_trained: Sequence[bool]) -> None:
        """Says by which arguments `jaxpr` is differentiated. A custom derivative may refuse any other derivative."""
        self._perturbed.update(perturbed_operands(jaxpr, is_trained) if self.is_differentiated else {})

    def read(self, jaxpr: Jaxpr, arguments: Sequence[RowFact]) -> RowJaxpr:
        """Analyses `jaxpr`, given the facts about its arguments."""
        key = id(jaxpr), tuple(arguments)
        if key not in self._jaxprs:
            body, _ = without_constants(jaxpr)
            known, row_eqns = dict(zip(body.invars, arguments, strict=True)), []
            for eqn in body.eqns:
                row_eqns.append(self.read_equation(eqn, facts_of(eqn.invars, known)))
                known.update(zip(eqn.outvars, row_eqns[-1].results, strict=True))
            cause = next((row_eqn.cause for row_eqn in row_eqns if row_eqn.cause), None)
            self._jaxprs[key] = RowJaxpr(jaxpr, self.rows, key[1], row_eqns, facts_of(body.outvars, known), cause)
        return self._jaxprs[key]

    def read_equation(self, eqn: core.JaxprEqn, operands: Facts) -> RowEquation:
        """Analyses one equation, given the facts about its operands."""
        if (key := (id(eqn), operands)) not in self._equations:
            try:
                self._equations[key] = self._analyse(eqn, operands)
            except _MixedError as error:
                # Reports name the inner cause only if it has a line in the user's code, or came in with an operand.
                is_named = any(fact.cause for fact in operands) or users_frame(error.cause)
                self._equations[key] = mixed(eqn, error.cause if is_named else eqn)
        return self._equations[key]

    def _analyse(self, eqn: Any, operands: Facts) -> RowEquation:
        if cause := next((fact.cause for fact in operands if fact.cause), None):
            raise _MixedError(cause)
        is_unreadable = not all(map(is_array_var, eqn.outvars))  # What is written into a `jax.Ref` cannot be followed.
        if is_unreadable or any(fact.role in (RowRole.MAX, RowRole.MIN) for fact in operands):
            raise _MixedError(eqn)
        if describe(eqn).is_plain_call:
            body = self._read_unmixed(body_of(eqn), operands, eqn)
            return RowEquation(eqn, operands, body.results, (body,))
        handlers: dict[str, Callable[[Any, Facts], RowEquation]] = {
            "scan": self._scan,
            "while": self._while_loop,
            "cond": self._cond,
            "custom_linear_solve": self._linear_solve,
            "shard_map": self._shard_map,
            "custom_jvp_call": self._custom_derivative,
            "custom_vjp_call": self._custom_derivative,
            "call_hi_primitive": self._custom_derivative,
            "jaxdist_kernel": self._kernel,
        }
        return handlers.get(eqn.primitive.name, self._operation)(eqn, operands)

    def _read_unmixed(self, jaxpr: Jaxpr, arguments: Sequence[RowFact], eqn: Any) -> RowJaxpr:
        """Analyses an inner jaxpr of `eqn`. Raises `_MixedError` if anything in it mixes the examples."""
        body = self.read(jaxpr, arguments)
        if body.cause:
            raise _MixedError(body.cause)
        return body

    def _operation(self, eqn: Any, operands: Facts) -> RowEquation:
        roles = {fact.role for fact in operands}
        if has_effects(eqn) and not self.may_repeat(eqn):
            raise _MixedError(eqn)
        if describe(eqn).is_one_to_one:
            return RowEquation(eqn, operands, operands)
        if self.axes.intersection(named_axes(eqn)):
            return self._across_shards(eqn, operands)
        if eqn.primitive.name.startswith("unvmap_") and roles == {RowRole.ROWS} and self.trusts_unvmap:
            return RowEquation(eqn, operands, (SHARED,))
        if not eqn.outvars and are_shared_or_rows(operands):  # such as a print, which then shows a part's rows
            return RowEquation(eqn, operands, ())
        if RowRole.ROWS in roles:
            return self._on_rows(eqn, operands)
        if RowRole.SUM in roles:
            return _on_sums(eqn, operands)
        if self.draws_rows and eqn.primitive.name == "random_bits" and eqn.outvars[0].aval.shape[:1] == (self.rows,):
            return self._on_rows(eqn, operands, (1, ROWS))
        is_local = any(fact.is_local for fact in operands)
        return RowEquation(eqn, operands, (SHARED._replace(is_local=is_local),) * len(eqn.outvars))

    def _on_rows(self, eqn: Any, operands: Facts, known: tuple[int, RowFact] | None = None) -> RowEquation:
        """Analyses an equation with rows. If only a result has them, `known` gives its position and its fact."""
        position, fact = known or next((i, fact) for i, fact in enumerate(operands) if fact.role is RowRole.ROWS)
        facts = rows_through(eqn, position, fact, self.rows)
        if facts is None:
            raise _MixedError(eqn)
        needs, results = facts[: len(operands)], facts[len(operands) :]
        if not all(result.role is RowRole.ROWS for result in results):
            results = [RowFact(_role_of_reduction(eqn), is_local=bool(self.axes))]
            if describe(eqn).kind is Kind.SCATTER_ADD:  # It adds the sum of its updates to its first operand.
                if needs[2].role is not RowRole.ROWS:
                    raise _MixedError(eqn)
                needs[0] = SUM
        if not all(given in (need, SHARED) for given, need in zip(operands, needs, strict=True)):
            raise _MixedError(eqn)
        return RowEquation(eqn, tuple(needs), tuple(results))

    def _across_shards(self, eqn: Any, operands: Facts) -> RowEquation:
        """A collective between the devices of a `shard_map` that hold different rows."""
        primitive = describe(eqn)
        if primitive.kind is Kind.AXIS_INDEX:
            return RowEquation(eqn, (), (SHARED._replace(is_local=True),))
        is_symmetric = primitive.collective is not CollectiveKind.EXCHANGE and not eqn.params.get("axis_index_groups")
        is_local = not (is_symmetric and self.axes.issubset(named_axes(eqn)))
        is_sum = primitive.collective is CollectiveKind.REDUCE and primitive.kind is Kind.LINEAR
        if not all(fact.role is RowRole.SHARED or (fact.role is RowRole.SUM and is_sum) for fact in operands):
            raise _MixedError(eqn)
        return RowEquation(eqn, operands, tuple(fact._replace(is_local=is_local) for fact in operands))

    def _fixed_point(
        self, eqn: Any, jaxpr: Jaxpr, before: Facts, carry: Facts, after: Facts = ()
    ) -> tuple[Facts, RowJaxpr]:
        """The facts about a loop's carry that hold after any number of iterations, and its body analysed with them."""
        while True:
            body = self._read_unmixed(jaxpr, (*before, *carry, *after), eqn)
            joined = _joined(eqn, carry, body.results[: len(carry)])
            if joined == carry:
                return carry, body._replace(results=carry + body.results[len(carry) :])
            carry = joined

    def _scan(self, eqn: Any, operands: Facts) -> RowEquation:
        constants, carry, scanned = map(tuple, scan_operands(eqn, list(operands)))
        if along := [fact for fact in scanned if fact.role is RowRole.ROWS and fact.dim == 0]:
            # The scan runs over the examples. They stay apart if it carries nothing from one to the next.
            if carry or set(constants) - {SHARED} or set(scanned) - {SHARED, along[0]}:
                raise _MixedError(eqn)
            body = self._read_unmixed(eqn.params["jaxpr"], [SHARED] * len(operands), eqn)
            if set(body.results) - {SHARED}:
                raise _MixedError(eqn)
            return RowEquation(eqn, constants + (along[0],) * len(scanned), (along[0],) * len(eqn.outvars), (body,))
        carry, body = self._fixed_point(eqn, eqn.params["jaxpr"], constants, carry, shifted(scanned, -1))
        return RowEquation(eqn, constants + carry + scanned, carry + shifted(body.results[len(carry) :], 1), (body,))

    def _while_loop(self, eqn: Any, operands: Facts) -> RowEquation:
        """Under `vmap`, each example has a condition of its own, and its carry stops changing once that is false.

        The dims of such a condition are the first dims of every array in the carry.
        """
        first, second = itertools.accumulate(eqn.params[name] for name in ("cond_nconsts", "body_nconsts"))
        carry = operands[second:]
        mapped_dims = eqn.params["cond_jaxpr"].out_avals[0].ndim
        while True:
            carry, body = self._fixed_point(eqn, eqn.params["body_jaxpr"], operands[first:second], carry)
            condition = self._read_unmixed(eqn.params["cond_jaxpr"], operands[:first] + carry, eqn)
            facts = *condition.results, *carry
            predicate = next((x for x in facts if x.role is RowRole.ROWS and x.dim < mapped_dims), SHARED)
            if condition.results[0] not in (SHARED, predicate):
                raise _MixedError(eqn)
            if predicate == SHARED or set(carry) == {predicate}:
                return RowEquation(
                    eqn, operands[:second] + carry, carry, (condition._replace(results=(predicate,)), body)
                )
            carry = _joined(eqn, carry, (predicate,) * len(carry))

    def _linear_solve(self, eqn: Any, operands: Facts) -> RowEquation:
        """Each function of a `custom_linear_solve` takes its own constants and a vector, whose rows it must keep."""
        supply = iter(operands)
        constants = [tuple(itertools.islice(supply, count)) for count in eqn.params["const_lengths"]]
        vector, functions = tuple(supply), list(zip(eqn.params["jaxprs"], constants, strict=True))
        if any(fact.role is RowRole.SUM for fact in operands) or None in eqn.params["jaxprs"]:
            raise _MixedError(eqn)
        plain = dataclasses.replace(self, is_differentiated=False)
        analyses = self, self, plain, plain  # The matrix and its transpose are differentiated, but not their solvers.
        while True:
            bodies = [
                x._read_unmixed(jaxpr, own + vector, eqn) for x, (jaxpr, own) in zip(analyses, functions, strict=True)
            ]
            joined = functools.reduce(functools.partial(_joined, eqn), (body.results for body in bodies), vector)
            if joined == vector:
                break
            vector = joined
        bodies = [body._replace(results=vector + body.results[len(vector) :]) for body in bodies]
        results = max((body.results for body in bodies), key=len)  # A solver may return more than its solution.
        if not are_shared_or_rows(results):
            raise _MixedError(eqn)
        return RowEquation(eqn, operands[: -len(vector)] + vector, results, tuple(bodies))

    def _cond(self, eqn: Any, operands: Facts) -> RowEquation:
        if operands[0] != SHARED:
            raise _MixedError(eqn)
        branches = [self._read_unmixed(branch, operands[1:], eqn) for branch in eqn.params["branches"]]
        results = functools.reduce(functools.partial(_joined, eqn), (branch.results for branch in branches))
        return RowEquation(eqn, operands, results, tuple(branch._replace(results=results) for branch in branches))

    def _kernel(self, eqn: Any, operands: Facts) -> RowEquation:
        """Analyses a fused kernel through its formula, the plain JAX code that computes the same.

        The kernel cannot take a part's rows out of a shared operand, so each operand that is used by rows is passed by
        rows.
        """
        formula = self._read_unmixed(eqn.params["formula"], operands, eqn)
        if not are_shared_or_rows(operands + formula.results):
            raise _MixedError(eqn)
        formula = narrowed(formula, formula.results, [True] * len(operands))
        # A kernel counts positions from 0, so only the formula can run on a part whose rows are its queries.
        return RowEquation(eqn, formula.arguments, formula.results, (formula,) if _numbers_rows(formula) else ())

    def _custom_derivative(self, eqn: Any, operands: Facts) -> RowEquation:
        """A tangent or a cotangent has its rows where its array has them. That of a shared array is a sum."""
        if not all(map(is_array_var, eqn.invars)):
            raise _MixedError(eqn)
        # The function and its rules are not differentiated themselves, and a rule often calls its own function.
        plain = dataclasses.replace(self, is_differentiated=False, draws_rows=False)
        function = function_of(eqn)
        derived = differentiable(eqn, self._perturbed.get(id(eqn)))
        body = plain._read_unmixed(function, operands, eqn)
        if not (self.is_differentiated and derived.inputs and derived.outputs):
            return RowEquation(eqn, operands, body.results, (body,))
        rules, results = rules_of(eqn, derived), body.results
        if rules is None or not are_shared_or_rows(operands + results):
            raise _MixedError(eqn)
        inputs, outputs = tuple(operands[i] for i in derived.inputs), tuple(results[i] for i in derived.outputs)

        def with_results(rule: RowJaxpr, wanted: Facts) -> RowJaxpr:
            if not all(given in (need, SHARED) for given, need in zip(rule.results, wanted, strict=False)):
                raise _MixedError(eqn)
            return rule._replace(results=wanted + rule.results[len(wanted) :])

        if rules.backward is None:
            jvp = with_results(plain._read_unmixed(rules.forward, operands + inputs, eqn), results + outputs)
            return RowEquation(eqn, operands, results, (body, jvp), derived=derived)
        forward = with_results(plain._read_unmixed(rules.forward, operands, eqn), results)
        residuals = forward.results[len(results) :]
        backward = plain._read_unmixed(rules.backward, residuals + outputs, eqn)
        cotangents = dict(zip(derived.inputs, backward.results, strict=True))
        # An array that is shared but has an entry for each example, such as zeros to start from, is taken by rows.
        if by_rows := {i: x for i, x in cotangents.items() if operands[i] == SHARED and x.role is RowRole.ROWS}:
            return self._custom_derivative(eqn, tuple(by_rows.get(i, fact) for i, fact in enumerate(operands)))
        shared = {SHARED, SUM, SUM._replace(is_local=True)}
        pairs = zip(inputs, backward.results, strict=True)
        wanted = tuple(found if fact.role is RowRole.SHARED and found in shared else fact for fact, found in pairs)
        if not are_shared_or_rows(residuals):
            raise _MixedError(eqn)
        return RowEquation(eqn, operands, results, (body, forward, with_results(backward, wanted)), derived=derived)

    def _shard_map(self, eqn: Any, operands: Facts) -> RowEquation:
        """The body runs on one device's rows, provided that all operands shard their rows over the same axes."""
        in_specs, out_specs, sizes = eqn.params["in_specs"], eqn.params["out_specs"], eqn.params["mesh"].shape
        splits = {
            axes_at(spec, x.dim, sizes) for spec, x in zip(in_specs, operands, strict=True) if x.role is RowRole.ROWS
        }
        axes = next(iter(splits), ())
        devices = math.prod(sizes[axis] for axis in axes)
        if len(splits) > 1 or (axes and self.axes) or self.rows % devices or self.rows == devices > 1:
            raise _MixedError(eqn)

        def is_split(spec: jax.P) -> bool:
            return not set(axes).isdisjoint(jax.tree.leaves(tuple(spec)))

        def shards_by_example(fact: RowFact, spec: jax.P) -> bool:
            return axes_at(spec, fact.dim, sizes) == axes and (fact.outer == 1 or not axes)

        inside = []
        for fact, spec in zip(operands, in_specs, strict=True):
            if fact.role is RowRole.ROWS and not shards_by_example(fact, spec):
                raise _MixedError(eqn)
            inside.append(fact._replace(is_local=True) if fact.role is not RowRole.ROWS and is_split(spec) else fact)
        shards = dataclasses.replace(self, rows=self.rows // devices, axes=self.axes | {*axes}, draws_rows=False)
        body = as_in_body_of(eqn, lambda: shards._read_unmixed(eqn.params["jaxpr"], inside, eqn))
        for fact, spec in zip(body.results, out_specs, strict=True):
            is_sound = (
                shards_by_example(fact, spec) if fact.role is RowRole.ROWS else not (fact.is_local or is_split(spec))
            )
            if not is_sound:
                raise _MixedError(eqn)
        return RowEquation(eqn, operands, body.results, (body,))


def _numbers_rows(row_jaxpr: RowJaxpr) -> bool:
    """Whether a jaxpr from `narrowed` computes the positions of its rows with an `iota`."""
    iotas = (
        row_eqn
        for row_eqn in row_jaxpr.row_eqns
        if row_eqn.eqn.primitive.name == "iota" and row_eqn.results[0].role is RowRole.ROWS
    )
    is_along_rows = any(row_eqn.results[0].dim == row_eqn.eqn.params["dimension"] for row_eqn in iotas)
    return is_along_rows or any(_numbers_rows(body) for row_eqn in row_jaxpr.row_eqns for body in row_eqn.bodies)


def _role_of_reduction(eqn: core.JaxprEqn) -> RowRole:
    """The role of the result of an equation that takes the dim of rows away."""
    primitive = describe(eqn)
    if primitive.is_sum:
        return RowRole.SUM
    if primitive.is_reduction and primitive.kind in (Kind.MAX, Kind.MIN):
        return RowRole.MAX if primitive.kind is Kind.MAX else RowRole.MIN
    raise _MixedError(eqn)


def mixed(eqn: core.JaxprEqn, cause: core.JaxprEqn) -> RowEquation:
    """`eqn` as an equation that needs the whole batch, because `cause` has mixed the examples."""
    fact = RowFact(RowRole.MIXED, cause=cause)
    return RowEquation(eqn, (fact,) * len(eqn.invars), (fact,) * len(eqn.outvars), cause=cause)


def _on_sums(eqn: Any, operands: Facts) -> RowEquation:
    """An affine function of sums is again one that the parts can add up."""
    sums = {i for i, fact in enumerate(operands) if fact.role is RowRole.SUM}
    linear = next((positions for positions in linear_operands(eqn) if sums.issubset(positions)), None)
    if linear is None or any(fact.is_local for fact in operands if fact.role is RowRole.SHARED):
        raise _MixedError(eqn)
    result = SUM._replace(is_local=any(fact.is_local for fact in operands))
    needs = tuple(SUM if i in linear and i not in sums else fact for i, fact in enumerate(operands))
    return RowEquation(eqn, needs, (result,) * len(eqn.outvars))


def _joined(eqn: Any, these: Facts, those: Facts) -> Facts:
    """The facts about arrays that may come from either of two branches. A shared array can act as rows or a sum."""

    def join(this: RowFact, that: RowFact) -> RowFact:
        others = {this, that} - {SHARED}
        if len(others) > 1 or any(fact.role in (RowRole.MAX, RowRole.MIN) for fact in others):
            raise _MixedError(eqn)
        return next(iter(others), SHARED)

    return tuple(map(join, these, those))
