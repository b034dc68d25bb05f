"""Runs a loss on microbatches so that it gives the results of the whole batch.

A *group* is a set of rows that the loss treats as one batch, and a *part* is one microbatch of it. `_passes/split.py`
has divided the trace into three programs:

- `before` runs once for each group. Its results that the parts need are called *early*.
- `part` runs on each microbatch, up to the *border*: the values at which examples are combined, such as the part's own
  term of a sum over the examples.
- `after` runs once for each group, and computes the loss and the metrics from the totals of the border.

If the loss is a sum of one term for each part, one pass is enough, and each part differentiates its term. Otherwise
there are two. The first collects the border, and differentiating `after` gives the border's cotangents. In the second,
a part's term is the inner product of its own border with those cotangents.

The runners and the optax chain take weighted means. So a part divides its term by its *share* of the group, and reports
a weight in proportion to that share.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import Mesh

from jaxdist._analysis.row_rules import RowFact, RowRole
from jaxdist._analysis.trace import LossInputs, LossOutputs, Trace
from jaxdist._collectives.mean import safe_divide, scaled
from jaxdist._common.loss import PREDICTIONS, Max, Predictions, Sum
from jaxdist._common.trees import PyTree, is_inexact, is_key, named_leaves, row, upcast, weight_dtype, with_leaves
from jaxdist._execution.batch_layout import BatchLayout, Microbatch
from jaxdist._execution.group_loss import Group, neutral_if_empty
from jaxdist._execution.runner import StoredModel, Totals
from jaxdist._passes.replay import Arrays, Part, Replay, flipped, masked
from jaxdist._passes.split import PartProgram, Split
from jaxdist._passes.unmapped_draws import unmapped_draw
from jaxdist._passes.workarounds import call_rewritten, call_with_workarounds
from jaxdist._plans.mesh import DATA

Values = dict[core.Var, Any]


class _Rows(NamedTuple):
    """A part's arrays that have a row for each example: the batch itself, early values and cotangents."""

    arrays: PyTree
    early: Arrays
    cotangents: Arrays


class _Common(NamedTuple):
    """What all the parts of a group have in common."""

    key: jax.Array
    early: Arrays


class _Meta(NamedTuple):
    """A part's other data. `share` is 0 if it has no examples, and `weight` and `loss` are its group's."""

    group: Group
    common: _Common | None
    part: Part
    share: jax.Array
    weight: jax.Array
    cotangents: Arrays
    loss: jax.Array | None


class _Context(NamedTuple):
    """The user's context, as `given`, and the `common` values if there is only one group.

    Passed like this, they stay outside every `vmap`, under which a branch on them would run both of its sides.
    """

    given: PyTree
    common: _Common | None


class PassInputs(NamedTuple):
    """The arguments of a pass over a batch, apart from the model."""

    microbatches: Microbatch
    context: PyTree


class Outcome(NamedTuple):
    """The totals and the updated variables of a pass, with a first dim of groups or of replicas."""

    totals: Totals
    variables: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class SplitLoss:
    """The loss of one part. It returns its border as metrics, so that the runners add it up.

    Attributes:
        shares_by_count: Whether shares follow the count by which the loss divides, such as of tokens, or the rows.
        is_reweighted: Whether the caller weighs or drops replicas.
    """

    trace: Trace
    split: Split
    mesh: Mesh
    batch_layout: BatchLayout
    is_differentiated: bool
    shares_by_count: bool
    is_reweighted: bool

    @property
    def takes_two_passes(self) -> bool:
        return self.is_differentiated and not self.split.adds_up

    @property
    def shares_differ(self) -> bool:
        return self.shares_by_count or self.batch_layout.is_padded

    @property
    def with_cotangents(self) -> list[core.Var]:
        """The variables of the border that get a cotangent in the second pass."""
        border = self.split.border.items() if self.takes_two_passes else ()
        return [var for var, fact in border if _has_cotangent(var, fact) and var in self.split.feeds_loss]

    @property
    def row_counts(self) -> list[str]:
        """The `Sum` metrics that the parts do not add up. They are taken to count the rows, as `len(batch)` does."""
        from_sums = self.trace.outputs.by_name(self.split.from_sums).results
        return [name for name, kind in self.trace.kinds.items() if kind is Sum and not from_sums[name]]

    def __call__(self, inputs: LossInputs) -> LossOutputs:
        meta, split = inputs.meta, self.split
        values = self.values_of_a_part(inputs)
        by_share = meta.part._replace(share=meta.share)
        results = _run(split.part, values, by_share if self.is_reweighted else meta.part)
        border, predictions = dict(zip(split.border, results, strict=False)), results[len(split.border) :]
        with_rows = [var for var in border if _has_rows(split.border[var])]
        rows = {var: _rows_first(border[var], split.border[var], inputs.rows) for var in with_rows}
        if meta.part.is_real is not None:
            rows = {var: masked(_addable(x), RowFact(RowRole.ROWS), meta.part.is_real) for var, x in rows.items()}

        def as_metric(var: core.Var, x: jax.Array) -> Sum | Max:
            match split.border[var].role:
                case RowRole.ROWS:
                    own = _addable(rows[var])
                    in_group = jnp.zeros((self.batch_layout.group_rows, *own.shape[1:]), own.dtype)
                    return Sum(in_group.at[meta.part.positions].add(own))
                case RowRole.SHARED:
                    return Sum(jnp.where(meta.part.is_first, _addable(x), 0))
                case RowRole.SUM:
                    return Sum(_addable(x))
            return Max(_addable(flipped(x) if split.border[var].role is RowRole.MIN else x))

        if split.term is not None:
            (term,) = _run(split.term, values | border, by_share)
        else:
            cotangents = self.joined(self.with_cotangents, inputs.batch.cotangents, meta.cotangents)
            inner_products = {var: (rows.get(var, border[var]) * x).sum().real for var, x in cotangents.items()}
            terms = (
                meta.share * x if split.border[var].role is RowRole.SHARED else x for var, x in inner_products.items()
            )
            term = sum((x.astype(meta.loss.dtype) for x in terms), jnp.zeros_like(meta.loss))
        loss = safe_divide(term, meta.share)
        results_by_name = {
            "loss": loss if split.adds_up else _with_value(loss, meta.loss),
            "weight": meta.weight * meta.share,
            "share": Sum(meta.share),
            "border": [as_metric(var, x) for var, x in border.items()],
            PREDICTIONS: Predictions(predictions),
        }
        return LossOutputs(results_by_name, {})

    def values_of_a_part(self, inputs: LossInputs) -> Values:
        """The values that a part's program may read: the trace's constants and arguments, and the early values."""
        key, early = inputs.meta.common or inputs.context.common
        group = inputs.meta.group._replace(key=key)
        values = self.values(inputs._replace(meta=group, batch=inputs.batch.arrays, context=inputs.context.given))
        return values | self.joined(self.split.early, inputs.batch.early, early)

    def values(self, inputs: LossInputs) -> Values:
        return {**self.split.constants, **dict(zip(self.split.arguments, inputs.arrays, strict=True))}

    def joined(self, variables: Any, by_row: Arrays, others: Arrays) -> Values:
        """The values of `variables`, from the list of those that have rows and the list of the others."""
        facts = {**self.split.border, **self.split.early}
        with_rows, without = ([var for var in variables if _has_rows(facts[var]) == flag] for flag in (True, False))
        return dict(zip(with_rows, by_row, strict=False)) | dict(zip(without, others, strict=False))

    def separated(self, values: Values) -> tuple[Arrays, Arrays]:
        """The values that have rows, and the others. This is the inverse of `joined`."""
        facts = {**self.split.border, **self.split.early}
        by_row, others = ([x for var, x in values.items() if _has_rows(facts[var]) == flag] for flag in (True, False))
        return by_row, others

    def predictions(self, leaves: Arrays) -> PyTree:
        return with_leaves(self.trace.outputs.results[PREDICTIONS].value, leaves)


class SplitPass(NamedTuple):
    """Runs what comes before and after the parts of one batch: it prepares their inputs, and combines their totals."""

    loss: SplitLoss
    model: StoredModel
    groups: Microbatch
    context: PyTree

    def microbatches(self, participating: jax.Array | None = None, *, keeps_counts: bool = False) -> PassInputs:
        """The inputs of the first pass, in which the cotangents are zeros.

        Args:
            participating: For each replica, whether it takes part in this step.
            keeps_counts: Whether the caller gives the chain weights of its own, which are for each replica's mean.
        """
        loss, layout, split = self.loss, self.loss.batch_layout, self.loss.split
        dtype = self._dtype
        before = self._for_each_group(lambda values: split.before(values))
        early_rows, early = loss.separated(dict(zip(split.early, before, strict=False)))
        weight = before[-1].astype(dtype) if split.adds_up else jnp.ones(layout.groups, dtype)

        def zeros(var: Any) -> jax.Array:
            x, fact = jnp.zeros(var.aval.shape, var.aval.dtype), split.border[var]
            if _has_rows(fact):
                x = _rows_first(x, fact, layout.group_rows)
            return lax.broadcast(upcast(x), [layout.groups])

        examples = layout.real_rows.sum(1).reshape(layout.groups, -1)
        share = jnp.asarray(safe_divide(examples, examples.sum(1, keepdims=True)).ravel(), dtype)
        is_first = np.arange(examples.shape[1]) == (examples > 0).argmax(1, keepdims=True)
        is_real = layout.real_rows if layout.is_padded else None
        part = Part(*jax.tree.map(jnp.asarray, (layout.positions.astype(np.int32), is_real, is_first.ravel())))

        group, common = self.groups.meta, _Common(self.groups.meta.key, early)
        context = _Context(self.context, row(common, 0) if layout.groups == 1 else None)
        zero_loss = None if split.adds_up else jnp.zeros(layout.groups, dtype)
        own_group = group._replace(key=None, is_real=None)
        own_common = None if layout.groups == 1 else common
        meta = layout.by_part(_Meta(own_group, own_common, part, share, weight, [], zero_loss))
        meta = meta._replace(group=meta.group._replace(is_real=layout.by_row(group.is_real)))
        batch = layout.by_row(_Rows(self.groups.batch, early_rows, []))
        if loss.shares_by_count:
            counts = self._counts(Microbatch(batch, meta), context)
            meta = meta._replace(share=_shares_by_count(meta.share, counts, participating, keeps_counts=keeps_counts))
        return PassInputs(
            self._with_cotangents(Microbatch(batch, meta), {var: zeros(var) for var in loss.with_cotangents}), context
        )

    def second_pass(self, first: Microbatch, totals: Totals, scale: jax.Array | None) -> tuple[Microbatch, Outcome]:
        """The microbatches with their cotangents, and the outcome, from each replica's `totals` of the first pass."""
        loss, trace, layout = self.loss, self.loss.trace, self.loss.batch_layout
        is_coupled = "loss" in trace.uses_collectives

        def of_a_group(values: Values, totals: Totals, scale: jax.Array) -> Any:
            border = self._border(totals)

            def after(variable: Arrays) -> tuple[jax.Array, LossOutputs]:
                outputs = self._after(values | border | dict(zip(loss.with_cotangents, variable, strict=True)))
                return outputs.results["loss"], outputs

            value, pullback, outputs = jax.vjp(after, [border[var] for var in loss.with_cotangents], has_aux=True)
            weight = outputs.results["weight"]
            # Coupled groups add up their cotangents here, where their weights must already be in proportion.
            unit = lax.pmean(weight, DATA) if is_coupled else weight
            (cotangents,) = pullback((scale * safe_divide(weight, unit)).astype(value.dtype))
            by_row = (
                _rows_first(x, fact, layout.group_rows) if _has_rows(fact := loss.split.border[var]) else x
                for var, x in zip(loss.with_cotangents, cotangents, strict=True)
            )
            for_parts = [upcast(x) / scale for x in by_row], *(jnp.asarray(x, self._dtype) for x in (value, unit))
            return for_parts, self._outcome(outputs, totals)

        scale = jnp.ones(layout.groups, self._dtype) if scale is None else scale[: layout.groups]
        (cotangents, value, weight), outcome = self._for_each_group(of_a_group, self._of_groups(totals), scale)
        meta = first.meta._replace(loss=layout.by_part(value), weight=layout.by_part(weight))
        return self._with_cotangents(
            first._replace(meta=meta), dict(zip(loss.with_cotangents, cotangents, strict=True))
        ), outcome

    def outcome(self, totals: Totals) -> Outcome:
        """Finishes the loss, from each replica's `totals` of its parts."""

        def of_a_group(values: Values, totals: Totals) -> Outcome:
            return self._outcome(self._after(values | self._border(totals)), totals)

        return self._for_each_group(of_a_group, self._of_groups(totals))

    def outcome_of_some(self, totals: Totals, participating: jax.Array) -> Outcome:
        """As `outcome` for a single group, but without the replicas that are not `participating`.

        Counts are the true totals of the rest. But a mean divides by the size of the whole batch, which is a constant
        of the trace. So for the means, the sums are scaled up to the whole batch.
        """
        trace, split = self.loss.trace, self.loss.split
        present = totals.only(participating)
        pairs = zip(split.border.values(), totals.sums["border"], present.sums["border"], strict=True)
        border = [of_all if fact.role in (RowRole.ROWS, RowRole.SHARED) else x for fact, of_all, x in pairs]
        row_counts = {"weight", *self.loss.row_counts}

        def of_the_group(values: Values, totals: Totals) -> Outcome:
            border, share = self._border(totals), totals.sums["share"].value
            counted = self._after(values | border)
            scaled_up = self._after(values | self._scaled_up(values, border, share))
            is_missing = share < totals.sums["whole"].value

            def result(name: str, count: jax.Array, mean: jax.Array) -> jax.Array:
                if name in row_counts:
                    return scaled(count, share) if is_inexact(count) else jnp.round(count * share).astype(count.dtype)
                return jnp.where(is_missing, mean, count) if trace.kinds[name] is None else count

            counts, means = named_leaves(counted.results), jax.tree.leaves(scaled_up.results)
            results = [result(name, count, mean) for (name, count), mean in zip(counts, means, strict=True)]
            changes = {
                name: jnp.where(is_missing, scaled_up.changes[name], x) if trace.merges[name].is_mean else x
                for name, x in counted.changes.items()
            }
            return Outcome(Totals.of(with_leaves(counted.results, results)), changes)

        sums = present.sums | {"border": border, "whole": totals.sums["share"]}
        return self._for_each_group(of_the_group, self._of_groups(present._replace(sums=sums)))

    def _after(self, values: Values) -> LossOutputs:
        split = self.loss.split
        cast = dict(zip(split.cast, split.casts(values), strict=True))
        return with_leaves(self.loss.trace.outputs, split.after(cast | values))

    def _scaled_up(self, values: Values, border: Values, share: jax.Array) -> Values:
        """The border with its sums of floats divided by `share`. An integer is scaled where it becomes a float."""
        split = self.loss.split
        sums = {var: x for var, x in border.items() if split.border[var].role is RowRole.SUM}
        zeros = {var: jnp.zeros_like(x) for var, x in sums.items()}
        counted, constant = split.casts(values | border), split.casts(values | border | zeros)
        floats = {var: safe_divide(x, share).astype(x.dtype) for var, x in sums.items() if is_inexact(x)}
        for var, x, start in zip(split.cast, counted, constant, strict=True):
            floats[var] = (start + safe_divide(x - start, share)).astype(x.dtype)
        return border | floats

    def _outcome(self, outputs: LossOutputs, totals: Totals) -> Outcome:
        """The outcome of one group. A group that is all padding adds nothing to the totals."""
        results, layout = outputs.results, self.loss.batch_layout
        if layout.groups > 1 and layout.is_padded:
            results = neutral_if_empty(results, totals.sums["share"].value > 0)
        return Outcome(Totals.of(results), outputs.changes)

    @property
    def _dtype(self) -> Any:
        return weight_dtype(self.loss.trace.outputs.results["loss"])

    def _with_cotangents(self, microbatches: Microbatch, cotangents: Values) -> Microbatch:
        (batch, meta), layout = microbatches, self.loss.batch_layout
        by_row, others = self.loss.separated(cotangents)
        return Microbatch(
            batch._replace(cotangents=layout.by_row(by_row)),
            meta._replace(cotangents=layout.by_part(others)),
        )

    def _counts(self, microbatches: Microbatch, context: _Context) -> jax.Array:
        """Each part's term of the count by which the loss divides, such as its number of unmasked tokens."""
        model, count = self.model.of_a_replica(), self.loss.split.count
        assert count is not None

        def term(microbatch: Microbatch) -> jax.Array:
            inputs = LossInputs(model.params, model.frozen, model.variables, microbatch.meta, microbatch.batch, context)
            return _run(count, self.loss.values_of_a_part(inputs), microbatch.meta.part)[0].astype(self._dtype)

        return jax.vmap(jax.vmap(jax.vmap(term)))(microbatches)

    def _of_groups(self, totals: Totals) -> Totals:
        """Each group's totals, from each replica's."""
        return totals if self.loss.batch_layout.groups > 1 else jax.tree.map(lambda x: x[None], totals.summed())

    def _border(self, totals: Totals) -> Values:
        pairs = zip(self.loss.split.border.items(), totals.sums["border"], strict=True)
        return {var: _from_total(total.value, var.aval, fact) for (var, fact), total in pairs}

    def _for_each_group(self, fn: Callable[..., Any], *stacks: PyTree) -> Any:
        """Maps `fn(values, *stacks)` over the groups. `values` has the trace's constants and arguments."""

        def of_a_group(arrays: Any, group: Microbatch, *others: PyTree) -> Any:
            params, variables, frozen = arrays
            inputs = LossInputs(params, frozen, variables, group.meta, group.batch, self.context)
            return fn(self.loss.values(inputs), *others)

        def with_unmapped_draws(*args: PyTree) -> Any:
            return call_rewritten(lambda: of_a_group(*args), lambda _: [unmapped_draw])

        def of_all_groups() -> Any:
            if self.loss.batch_layout.groups == 1:
                results = of_a_group(self.model.arrays, *row((self.groups, *stacks), 0))
                return jax.tree.map(lambda x: jnp.asarray(x)[None], results)
            in_axes = jax.tree.map(lambda flag: 0 if flag else None, self.model.is_per_replica)
            mapped = jax.vmap(with_unmapped_draws, (in_axes, 0, *[0] * len(stacks)), axis_name=DATA)
            return mapped(self.model.arrays, self.groups, *stacks)

        return call_with_workarounds(of_all_groups, self.loss.mesh)


def _run(program: PartProgram, values: Values, part: Part) -> Arrays:
    return Replay(part).run(program.row_jaxpr, [values.get(var) for var in program.takes])


def _shares_by_count(
    by_rows: jax.Array, counts: jax.Array, participating: jax.Array | None, *, keeps_counts: bool
) -> jax.Array:
    """The parts' shares that make each replica's gradient that of its own mean.

    `by_rows` has their shares of the rows, and both it and `counts` are stacked like the microbatches. A replica whose
    count is 0 would get weight 0, and its other terms of the loss would be lost. In such a step, the replicas share the
    same total in proportion to their rows.
    """
    rows, counted = by_rows.sum((1, 2)), jnp.abs(counts.sum((1, 2)))
    shares = jnp.where(counted.sum() > 0, safe_divide(counted, counted.sum()), rows)
    if not keeps_counts:
        present = rows if participating is None else jnp.where(participating, rows, 0)
        evenly = safe_divide(present, present.sum()) * shares.sum(where=present > 0)
        counts_nothing = (present > 0) & (shares == 0)
        shares = jnp.where(counts_nothing.any() & (present > 0), evenly, shares)
    return by_rows * safe_divide(shares, rows)[:, None, None]


def _has_rows(fact: RowFact) -> bool:
    return fact.role is RowRole.ROWS


def _has_cotangent(var: core.Var, fact: RowFact) -> bool:
    return is_inexact(var.aval) and fact.role not in (RowRole.MAX, RowRole.MIN)


def _rows_first(x: jax.Array, fact: RowFact, rows: int) -> jax.Array:
    """`x` with the examples as its first dim, also where they were merged into a longer dim."""
    separated = x.reshape(*x.shape[: fact.dim], fact.outer, rows, fact.inner, *x.shape[fact.dim + 1 :])
    return jnp.moveaxis(separated, fact.dim + 1, 0)


def _addable(x: Any) -> jax.Array:
    """`x` in a type that can be added up."""
    if is_key(x):
        return jax.random.key_data(x)
    return upcast(x) if is_inexact(x) else jnp.asarray(x, jnp.int32 if jnp.result_type(x).itemsize < 4 else None)


def _from_total(total: jax.Array, aval: Any, fact: RowFact) -> jax.Array:
    """A value of the border in its original shape and dtype, from the total of its metric."""
    if is_key(aval):
        total = jax.random.wrap_key_data(total, dtype=aval.dtype)
    x = jnp.moveaxis(total, 0, fact.dim + 1).reshape(aval.shape) if _has_rows(fact) else total
    if not is_key(aval):
        x = x > 0 if aval.dtype == bool else x.astype(aval.dtype)
    return flipped(x) if fact.role is RowRole.MIN else x


@jax.custom_jvp
def _with_value(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivative of `x`."""
    return value


@_with_value.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return primals[1], tangents[0]
