"""Wraps the user's loss in the form that the trainer runs: a function of `LossInputs` whose means are scalars.

A *group* is a set of rows that the loss treats as one batch. The wrapper passes the keywords that the loss declares,
keeps padding out of its results, and reduces losses and metrics that come per example or per token.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.dim_rules import DimGroups, Dims
from jaxdist._analysis.follow_dims import Follower
from jaxdist._analysis.jaxprs import Jaxpr, users_line
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_rules import ROWS, SHARED, RowFact, RowRole
from jaxdist._analysis.trace import LossInputs, LossOutputs, traced
from jaxdist._analysis.variables import Merge, merges_of
from jaxdist._collectives.mean import checked_weight, safe_divide, scaled
from jaxdist._common.flax_support import LogicalRules
from jaxdist._common.loss import (
    Keywords,
    LossFn,
    Max,
    PerExample,
    PlacedRows,
    Predictions,
    Sum,
    call_with_keywords,
    is_wrapped,
    kinds_of,
    named_results,
)
from jaxdist._common.trees import is_inexact, lowest, named_leaves, upcast, weight_dtype, with_leaves
from jaxdist._common.uneven import UnevenContext, as_given, describe_lengths, lengths_of, taken_apart
from jaxdist._passes.own_axes import with_own_axes
from jaxdist._passes.own_draws import run_with_own_draws
from jaxdist._passes.replay import Part, Replay, masked
from jaxdist._plans.mesh import DATA


class Group(NamedTuple):
    """The data that goes with the rows of a group.

    Attributes:
        number: The index of the group, if there are several.
        is_real: Which of its rows are examples, if some group has both examples and padding.
        has_examples: Whether this group has any example. Given only if some group is all padding.
    """

    key: jax.Array | None
    number: jax.Array | None = None
    is_real: jax.Array | None = None
    has_examples: jax.Array | None = None


class UnmaskableError(ValueError):
    """Padding would count in a result. The message is a clause that says how."""


@dataclasses.dataclass(frozen=True)
class GroupLoss:
    """The loss of one group.

    Attributes:
        binds_axis: Whether to bind `data` with size 1, for a loss that names it but gets the whole batch.
        has_own_draws: Whether each group must be given random draws of its own.
        is_trusted: Whether to assume, without proof, that padding does not affect the results of real examples.
        groups_per_replica: How many groups a replica runs.
    """

    fn: LossFn
    binds_axis: bool = False
    has_own_draws: bool = False
    is_trusted: bool = False
    logical_rules: LogicalRules = ()
    groups_per_replica: int = 1

    def __call__(self, inputs: LossInputs) -> LossOutputs:
        group: Group = inputs.meta
        results, changes = self._as_written(inputs) if group.is_real is None else self._without_padding(inputs)
        by_example = {name for view in _by_length(inputs) for name in self._totals_by_example(results, view)}
        results = _over_rows(results, by_example, group.is_real)
        results = self._with_rows_placed(_as_scalars(results, _examples(results, inputs), group.is_real), group)
        if group.has_examples is None:
            return LossOutputs(results, changes)
        old = dict(named_leaves(inputs.variables))
        changes = {name: jnp.where(group.has_examples, x, old[name]) for name, x in changes.items()}
        return LossOutputs(neutral_if_empty(results, group.has_examples), changes)

    def _as_written(self, inputs: LossInputs) -> LossOutputs:
        if not self.has_own_draws:
            return self._with_axis(inputs)
        jaxpr, outputs = traced(self._with_axis, inputs)
        return with_leaves(outputs, run_with_own_draws(jaxpr, inputs, inputs.meta.number, DATA))

    def _with_axis(self, inputs: LossInputs) -> LossOutputs:
        run = functools.partial(with_own_axes, self._call, inputs, self.logical_rules)
        if not self.binds_axis:
            return run()
        return jax.tree.map(lambda x: x[0], jax.vmap(run, axis_name=DATA, axis_size=1)())

    def _call(self, inputs: LossInputs) -> LossOutputs:
        batch, context = as_given(inputs.batch, inputs.context)
        keywords = Keywords(inputs.meta.key, inputs.variables, inputs.frozen, context)
        is_uneven = isinstance(inputs.context, UnevenContext)
        try:
            out, changes = call_with_keywords(self.fn, inputs.params, batch, keywords=keywords)
            return LossOutputs(named_results(out, None if is_uneven else inputs.rows), changes)
        except Exception as error:
            if is_uneven and inputs.context.has_leaves:
                error.add_note(f"The leaves of the batch differ in length: {describe_lengths(batch)}.")
            raise

    def _with_rows_placed(self, results: dict[str, Any], group: Group) -> dict[str, Any]:
        """`results`, with each array of a `PerExample` in this group's place among those of its replica."""

        def placed(x: Any) -> PlacedRows:
            rows, count = _summable(x)[None], self.groups_per_replica
            if count > 1:
                assert group.number is not None
                is_own = jnp.arange(count) == group.number % count
                rows = jnp.where(jnp.expand_dims(is_own, range(1, rows.ndim)), rows, 0)
            return PlacedRows(rows, jnp.result_type(x))

        return jax.tree.map(
            lambda x: jax.tree.map(placed, x.value) if isinstance(x, PerExample) else x, results, is_leaf=is_wrapped
        )

    def _without_padding(self, inputs: LossInputs) -> LossOutputs:
        """Runs the loss with the padding masked out of its own sums. In the means, padding gets weight 0 later."""
        with kernel_calls.placeholders():
            jaxpr, outputs = traced(self._as_written, inputs)
        kinds, shapes = kinds_of(outputs.results), dict(named_leaves(outputs.results))
        if scalars := [name for name, kind in kinds.items() if kind is None and not shapes[name].shape]:
            raise UnmaskableError(f"padding cannot be masked out of the scalar {scalars[0]!r}")
        if self.is_trusted and Sum not in kinds.values() and not outputs.changes:
            return self._as_written(inputs)

        arguments = [ROWS if field == "batch" else SHARED for field, _ in inputs.arguments]
        reading = RowAnalysis(inputs.rows, is_differentiated=True).read(jaxpr, arguments)
        if reading.cause:
            raise UnmaskableError(f"the padding would count where the examples meet, at {users_line(reading.cause)}")
        results, changes = outputs.by_name([fact.role for fact in reading.results])
        variables = [name if field == "variables" else None for field, name in inputs.arguments]
        merges = outputs.by_name(merges_of(jaxpr, variables)).changes
        wrong = [
            name for name, role in changes.items() if role is not RowRole.SHARED and merges[name][1] is not Merge.SUM
        ]
        wrong += [name for name, role in results.items() if role is RowRole.SUM and kinds[name] is not Sum]
        wrong += [name for name, role in results.items() if role is RowRole.SHARED and kinds[name] is Sum]
        if wrong := [name for name in wrong if name not in self._totals_by_example(outputs.results, inputs)]:
            raise UnmaskableError(f"the padding would count in {wrong[0]!r}")
        part = Part(jnp.arange(inputs.rows), inputs.meta.is_real)
        return with_leaves(outputs, Replay(part).run(reading, inputs.arrays))

    def _totals_by_example(self, results: dict[str, Any], inputs: LossInputs) -> set[str]:
        """The names of the `Sum` and `Max` metrics whose first dim counts examples, and is not as long by chance."""
        kinds, leaves = kinds_of(results), named_leaves(results)
        suspects = {name for name, x in leaves if kinds[name] in (Sum, Max) and jnp.shape(x)[:1] == (inputs.rows,)}
        if not suspects or not inputs.rows:  # An empty first dim can only be that of an empty array of the batch.
            return suspects
        with kernel_calls.placeholders():
            jaxpr, outputs = traced(self._as_written, inputs)
        arguments = [ROWS if field == "batch" else SHARED for field, _ in inputs.arguments]
        facts = outputs.by_name(
            RowAnalysis(inputs.rows, is_differentiated=False).read(jaxpr, arguments).results
        ).results
        proved = {name for name in suspects if facts[name] == ROWS}
        is_histogram = outputs.by_name(_are_histograms(jaxpr, arguments)).results
        is_unclear = {name: facts[name].role in (RowRole.SHARED, RowRole.MIXED) for name in suspects}
        # A dim of one entry cannot be followed, so with one row only a second size can tell.
        suspects = {name for name in suspects if inputs.rows == 1 or (is_unclear[name] and not is_histogram[name])}
        if not suspects:
            return proved
        try:
            _, longer = traced(self._as_written, inputs.with_rows(2 * inputs.rows))
        except Exception as error:
            if inputs.rows == 1:  # The values are the same either way.
                return proved
            raise ValueError(
                f"The first dim of the metric {min(suspects)!r} is as long as the batch, {inputs.rows}. Only another "
                "size of batch could tell whether it counts examples, but the loss fails on that. Reduce it over the "
                "examples yourself, or if it is as long by chance, give it a first dim of 1."
            ) from error
        return proved | {name for name, x in named_leaves(longer.results) if name in suspects and len(x) != inputs.rows}


def _by_length(inputs: LossInputs) -> list[LossInputs]:
    """`inputs`, once for each length among the leaves of the batch, with the leaves of that length as its rows."""
    if not isinstance(inputs.context, UnevenContext):
        return [inputs]
    batch, context = as_given(inputs.batch, inputs.context)
    views = (taken_apart(batch, context, length) for length in set(lengths_of(batch).values()))
    return [inputs._replace(batch=rows, context=others) for rows, others in views]


def _examples(results: dict[str, Any], inputs: LossInputs) -> int:
    """The number of examples. An uneven batch has as many as it gets losses, or else as its longest leaf has rows."""
    if not isinstance(inputs.context, UnevenContext):
        return inputs.rows
    return next(iter(jnp.shape(results["loss"])), inputs.rows if inputs.context.has_leaves else 1)


def _are_histograms(jaxpr: Jaxpr, arguments: list[RowFact]) -> list[bool]:
    """For each result, whether its first dim is one of bins into which the examples are added."""
    dims = [Dims.of(aval) for aval in jaxpr.in_avals]
    groups = DimGroups(1)
    results = Follower(groups).run(jaxpr, dims)
    examples = {x.dims[0].group for x, fact in zip(dims, arguments, strict=True) if fact == ROWS}

    def has_examples(arrays: list[Dims]) -> bool:
        return any(dim.group in examples for x in arrays for dim in x.dims)

    sums = (op for op in groups.operations if describe(op.eqn).is_sum)
    over_examples = (op for op in sums if has_examples(op.operands) and not has_examples(op.results))
    bins = {dim.group for op in over_examples for dim in op.results[0].dims}
    return [bool(x.dims) and x.dims[0].group in bins for x in results]


def _over_rows(results: dict[str, Any], names: set[str], is_real: jax.Array | None) -> dict[str, Any]:
    """`results`, with the sums and maxima in `names` reduced over their first dim, which counts examples."""
    kinds = kinds_of(results)

    def reduced(name: str, x: Any) -> jax.Array:
        x = _summable(x)
        if is_real is not None:
            x = masked(x, ROWS, is_real, lowest(x.dtype) if kinds[name] is Max else 0)
        return x.max(0, initial=lowest(x.dtype)) if kinds[name] is Max else x.sum(0)

    return with_leaves(results, (reduced(name, x) if name in names else x for name, x in named_leaves(results)))


def _as_scalars(results: dict[str, Any], rows: int, is_real: jax.Array | None) -> dict[str, Any]:
    """`results`, with the weight summed, and the loss and each plain metric reduced to its weighted mean."""
    results, dtype = dict(results), weight_dtype(results["loss"])
    weight = _weight(results.pop("weight"), rows, is_real, dtype)
    total = weight.sum() if jnp.ndim(weight) else weight

    def mean(x: Any) -> jax.Array:
        x = upcast(x) if is_inexact(x) else jnp.asarray(x, dtype)
        if not x.ndim or not jnp.ndim(weight):
            return x.mean() if x.ndim else x
        # A value per example gets the summed weights of its tokens. Values per token with a weight per example are
        # first averaged within each example.
        shared_dims = min(x.ndim, weight.ndim)
        weights = weight.sum(range(shared_dims, weight.ndim))
        x = x.mean(range(shared_dims, x.ndim)) if x.ndim > shared_dims else x
        return safe_divide(scaled(x, weights).sum(), total)

    def scalar(x: Any) -> Any:
        if isinstance(x, PerExample | Predictions):
            return x
        return jax.tree.map(_summable, x) if is_wrapped(x) else mean(x)

    return jax.tree.map(scalar, results, is_leaf=is_wrapped) | {"weight": total}


def _weight(declared: Any, rows: int, is_real: jax.Array | None, dtype: Any) -> Any:
    """The group's weight, or those of its examples or tokens, with 0 for padding. A constant stays a constant."""
    if declared is None:
        declared = rows if is_real is None else jnp.ones(rows)
    if isinstance(declared, int | float) and declared >= 0:
        return dtype.type(declared)
    weight = checked_weight(lax.stop_gradient(jnp.asarray(declared, dtype)))
    return weight if is_real is None else masked(weight, ROWS, is_real)


def _summable(x: Any) -> jax.Array:
    return upcast(x) if is_inexact(x) else jnp.asarray(x, jax.eval_shape(jnp.sum, jnp.asarray(x)).dtype)


def neutral_if_empty(results: dict[str, Any], has_examples: jax.Array) -> dict[str, Any]:
    """`results`, or for a group without examples, a weight of 0 and sums and maxima that change no total."""

    def neutral(x: Any) -> Any:
        if not isinstance(x, Sum | Max):
            return x
        return jax.tree.map(lambda y: jnp.where(has_examples, y, lowest(y.dtype) if isinstance(x, Max) else 0), x)

    return jax.tree.map(neutral, results, is_leaf=is_wrapped) | {
        "weight": jnp.where(has_examples, results["weight"], 0)
    }
