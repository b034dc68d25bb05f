"""Runs a loss that has been split: its parts as an ordinary loss on each microbatch, and the rest on each group.

In one pass, a part's loss is its estimate of the group's, and counts by its share. In two, the first pass collects the
border, `after` gives the cotangents of that, and a part's loss is the product of its own border with them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.row_rules import Fact, Role
from jaxdist._analysis.trace import LossInputs, LossOutputs, Trace
from jaxdist._collectives.mean import safe_divide, scaled
from jaxdist._common.loss import PREDICTIONS, Max, Rows, Sum
from jaxdist._common.trees import PyTree, is_inexact, is_key, named_leaves, row, upcast, weight_dtype, with_leaves
from jaxdist._execution.batch_cut import BatchCut, Microbatch
from jaxdist._execution.group_loss import Group
from jaxdist._execution.runner import StoredModel, Totals
from jaxdist._passes.replay import Arrays, Part, Replay, flipped, masked
from jaxdist._passes.split import PartProgram, Split
from jaxdist._plans.mesh import DATA

Values = dict[core.Var, Any]
_LEAST_SHARE = 2.0**-24  # of a replica that has rows but nothing to count. Its other terms must still count.


class _Rows(NamedTuple):
    """The batch of a part."""

    arrays: PyTree
    early: Arrays
    cotangents: Arrays


class _Meta(NamedTuple):
    """What a part is told. `share` is 0 if it has no examples, and `weight` and `loss` are its group's."""

    group: Group
    part: Part
    share: jax.Array
    weight: jax.Array
    early: Arrays
    cotangents: Arrays
    loss: jax.Array | None


class Outcome(NamedTuple):
    """What a pass has found, with a first dim of groups or of replicas."""

    totals: Totals
    variables: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class SplitLoss:
    """The loss of one part. It hands its border on as metrics, which the runners add up.

    Attributes:
        shares_by_count: Whether a replica's share is that of the split's count, such as the tokens, or of the rows.
    """

    trace: Trace
    split: Split
    cut: BatchCut
    is_differentiated: bool
    shares_by_count: bool

    @property
    def takes_two_passes(self) -> bool:
        return self.is_differentiated and not self.split.adds_up

    @property
    def shares_differ(self) -> bool:
        return self.shares_by_count or self.cut.is_padded

    @property
    def with_cotangents(self) -> list[core.Var]:
        border = self.split.border.items() if self.takes_two_passes else ()
        return [var for var, fact in border if _has_cotangent(var, fact) and var in self.split.feeds_loss]

    def __call__(self, inputs: LossInputs) -> LossOutputs:
        meta, split = inputs.meta, self.split
        results = self.run(split.part, inputs)
        border, others = dict(zip(split.border, results, strict=False)), results[len(split.border) :]
        rows = {
            var: _rows_first(x, fact, inputs.rows) for var, x in border.items() if _has_rows(fact := split.border[var])
        }
        if meta.part.is_real is not None:
            rows = {var: masked(_plain(x), Fact(Role.ROWS), meta.part.is_real) for var, x in rows.items()}

        def in_group(x: jax.Array) -> Sum:
            return Sum(jnp.zeros((self.cut.group_rows, *x.shape[1:]), x.dtype).at[meta.part.positions].add(x))

        metrics = {
            "weight": meta.weight * meta.share,
            "share": Sum(meta.share),
            "totals": [_as_total(x, split.border[var], meta.share) for var, x in border.items() if var not in rows],
            "rows": [in_group(_plain(x)) for x in rows.values()],
        }
        if split.adds_up:
            *predictions, loss = others
            return LossOutputs(metrics | {"loss": loss, PREDICTIONS: Rows(predictions)}, {})
        cotangents = self.joined(self.with_cotangents, inputs.batch.cotangents, meta.cotangents)
        terms = (
            (rows[var] * cotangent).sum() / meta.part.share if var in rows else (border[var] * cotangent).sum()
            for var, cotangent in cotangents.items()
        )
        product = sum((term.real.astype(meta.loss.dtype) for term in terms), jnp.zeros_like(meta.loss))
        return LossOutputs(metrics | {"loss": _with_value(product, meta.loss)}, {})

    def run(self, program: PartProgram, inputs: LossInputs) -> Arrays:
        values = self.values(inputs._replace(meta=inputs.meta.group, batch=inputs.batch.arrays))
        values |= self.joined(self.split.early, inputs.batch.early, inputs.meta.early)
        return Replay(inputs.meta.part).run(program.reading, [values.get(var) for var in program.takes])

    def values(self, inputs: LossInputs) -> Values:
        return {**self.split.constants, **dict(zip(self.split.arguments, inputs.arrays, strict=True))}

    def joined(self, variables: Any, by_row: Arrays, others: Arrays) -> Values:
        """The values of `variables`, which have travelled apart: those with rows in the batch, and the others."""
        facts = {**self.split.border, **self.split.early}
        with_rows, without = ([var for var in variables if _has_rows(facts[var]) == flag] for flag in (True, False))
        return dict(zip(with_rows, by_row, strict=False)) | dict(zip(without, others, strict=False))

    def parted(self, values: Values) -> tuple[Arrays, Arrays]:
        """The opposite of `joined`."""
        facts = {**self.split.border, **self.split.early}
        by_row, others = ([x for var, x in values.items() if _has_rows(facts[var]) == flag] for flag in (True, False))
        return by_row, others

    def predictions(self, leaves: Arrays) -> PyTree:
        return with_leaves(self.trace.outputs.results[PREDICTIONS].value, leaves)


class SplitPass(NamedTuple):
    """What happens around the parts of one batch."""

    loss: SplitLoss
    model: StoredModel
    groups: Microbatch
    context: PyTree

    def microbatches(self) -> Microbatch:
        """Those of the first pass, whose cotangents are zeros."""
        loss, cut, split = self.loss, self.loss.cut, self.loss.split
        dtype = self._dtype
        before = self._for_each_group(lambda values: split.before(values))
        early_rows, early = loss.parted(dict(zip(split.early, before, strict=False)))
        weight = before[-1].astype(dtype) if split.adds_up else jnp.ones(cut.groups, dtype)

        def zeros(var: Any) -> jax.Array:
            x, fact = jnp.zeros(var.aval.shape, var.aval.dtype), split.border[var]
            return lax.broadcast(upcast(_rows_first(x, fact, cut.group_rows) if _has_rows(fact) else x), [cut.groups])

        examples = cut.real_rows.sum(1).reshape(cut.groups, -1)
        share = jnp.asarray(safe_divide(examples, examples.sum(1, keepdims=True)).ravel(), dtype)
        is_first = np.arange(examples.shape[1]) == (examples > 0).argmax(1, keepdims=True)
        is_real = cut.real_rows if cut.is_padded else None
        part = Part(*jax.tree.map(jnp.asarray, (cut.positions.astype(np.int32), is_real, None, is_first.ravel())))
        has_loss = None if split.adds_up else jnp.zeros(cut.groups, dtype)
        meta = cut.by_part(_Meta(self.groups.meta._replace(is_real=None), part, share, weight, early, [], has_loss))
        group = meta.group._replace(is_real=cut.by_row(self.groups.meta.is_real))
        batch = cut.by_row(_Rows(self.groups.batch, early_rows, []))
        microbatches = Microbatch(batch, meta._replace(group=group))
        if loss.shares_by_count:
            microbatches = self._shared_by_count(microbatches)
        share = microbatches.meta.share
        meta = microbatches.meta._replace(part=meta.part._replace(share=jnp.where(share != 0, share, 1)))
        return self._with(microbatches._replace(meta=meta), {var: zeros(var) for var in loss.with_cotangents})

    def second_pass(self, first: Microbatch, totals: Totals, scale: jax.Array | None) -> Microbatch:
        """The microbatches with their cotangents, from each replica's `totals` of the first pass."""
        loss, trace, cut = self.loss, self.loss.trace, self.loss.cut
        is_coupled = "loss" in trace.uses_collectives

        def of_a_group(values: Values, totals: Totals, scale: jax.Array) -> Any:
            border, _ = self._border(totals)

            def after(variable: Arrays) -> tuple[jax.Array, jax.Array]:
                results = loss.split.after(values | border | dict(zip(loss.with_cotangents, variable, strict=True)))
                return results[trace.position("loss")], results[trace.position("weight")]

            value, pullback, weight = jax.vjp(after, [border[var] for var in loss.with_cotangents], has_aux=True)
            # Coupled groups add up their cotangents here, where their weights must already be in proportion.
            unit = lax.pmean(weight, DATA) if is_coupled else weight
            (cotangents,) = pullback((scale * safe_divide(weight, unit)).astype(value.dtype))
            by_row = (
                _rows_first(x, fact, cut.group_rows) if _has_rows(fact := loss.split.border[var]) else x
                for var, x in zip(loss.with_cotangents, cotangents, strict=True)
            )
            return [upcast(x) / scale for x in by_row], *(jnp.asarray(x, self._dtype) for x in (value, unit))

        scale = jnp.ones(cut.groups, self._dtype) if scale is None else scale[: cut.groups]
        cotangents, value, weight = self._for_each_group(of_a_group, self._of_groups(totals), scale)
        meta = first.meta._replace(loss=cut.by_part(value), weight=cut.by_part(weight))
        return self._with(first._replace(meta=meta), dict(zip(loss.with_cotangents, cotangents, strict=True)))

    def outcome(self, totals: Totals, participating: jax.Array | None = None) -> Outcome:
        """From each replica's `totals` of its parts. Those of a replica that is not `participating` are left out."""
        trace, split, cut = self.loss.trace, self.loss.split, self.loss.cut
        may_lack_parts = participating is not None or (cut.groups > 1 and cut.is_padded)
        if participating is not None:
            present = totals.only(participating)
            totals = present._replace(sums=present.sums | {"rows": totals.sums["rows"]})

        def of_a_group(values: Values, totals: Totals) -> Outcome:
            border, share = self._border(totals)
            results, changes = with_leaves(trace.outputs, split.after(values | border))
            if may_lack_parts:  # Floats are estimates for the whole group, and so is all that `after` has made itself.
                roles = trace.outputs.by_name(split.roles).results

                def present(name: str, x: jax.Array) -> jax.Array:
                    if name == "weight" or (trace.kinds[name] is Sum and is_inexact(x)):
                        return scaled(x, share)
                    is_estimate = trace.kinds[name] is Sum and roles[name] is not Role.SUM
                    return jnp.round(x * share).astype(x.dtype) if is_estimate else x

                results = with_leaves(results, [present(name, x) for name, x in named_leaves(results)])
            return Outcome(Totals.of(results), changes)

        return self._for_each_group(of_a_group, self._of_groups(totals))

    @property
    def _dtype(self) -> Any:
        return weight_dtype(self.loss.trace.outputs.results["loss"])

    def _with(self, microbatches: Microbatch, cotangents: Values) -> Microbatch:
        (batch, meta), cut = microbatches, self.loss.cut
        by_row, others = self.loss.parted(cotangents)
        return Microbatch(batch._replace(cotangents=cut.by_row(by_row)), meta._replace(cotangents=cut.by_part(others)))

    def _shared_by_count(self, microbatches: Microbatch) -> Microbatch:
        """A replica's gradient is then that of its own mean, as a chain that weighs or drops replicas expects."""
        model, count, share = self.model.of_a_replica(), self.loss.split.count, microbatches.meta.share
        assert count is not None

        def term(microbatch: Microbatch) -> jax.Array:
            inputs = LossInputs(
                model.params, model.frozen, model.variables, microbatch.meta, microbatch.batch, self.context
            )
            return self.loss.run(count, inputs)[0].astype(share.dtype)

        counts = jnp.abs(jax.vmap(jax.vmap(jax.vmap(term)))(microbatches).sum((1, 2), keepdims=True))
        by_rows = share.sum((1, 2), keepdims=True)
        by_count = jnp.where(by_rows > 0, jnp.maximum(safe_divide(counts, counts.sum()), _LEAST_SHARE), 0)
        new = lax.stop_gradient(safe_divide(share, by_rows) * by_count / by_count.sum())
        return microbatches._replace(meta=microbatches.meta._replace(share=new))

    def _of_groups(self, totals: Totals) -> Totals:
        return totals if self.loss.cut.groups > 1 else jax.tree.map(lambda x: x[None], totals.summed())

    def _border(self, totals: Totals) -> tuple[Values, jax.Array]:
        """The border of a group, and the share of its parts that have come to it."""
        border, share = self.loss.split.border, totals.sums["share"].value
        found = self.loss.joined(border, totals.sums["rows"], totals.sums["totals"])
        return {var: _from_total(found[var].value, var.aval, fact, share) for var, fact in border.items()}, share

    def _for_each_group(self, fn: Callable[..., Any], *stacks: PyTree) -> Any:
        """`fn(values, *stacks)`, where the values are those of the trace's arguments."""

        def of_a_group(arrays: Any, group: Microbatch, *others: PyTree) -> Any:
            params, variables, frozen = arrays
            inputs = LossInputs(params, frozen, variables, group.meta, group.batch, self.context)
            return fn(self.loss.values(inputs), *others)

        if self.loss.cut.groups == 1:
            results = of_a_group(self.model.arrays, *row((self.groups, *stacks), 0))
            return jax.tree.map(lambda x: jnp.asarray(x)[None], results)
        in_axes = jax.tree.map(lambda flag: 0 if flag else None, self.model.is_per_replica)
        mapped = jax.vmap(of_a_group, (in_axes, 0, *[0] * len(stacks)), axis_name=DATA)
        return mapped(self.model.arrays, self.groups, *stacks)


def _has_rows(fact: Fact) -> bool:
    return fact.role is Role.ROWS


def _has_cotangent(var: core.Var, fact: Fact) -> bool:
    return is_inexact(var.aval) and fact.role not in (Role.MAX, Role.MIN)


def _rows_first(x: jax.Array, fact: Fact, rows: int) -> jax.Array:
    parted = x.reshape(*x.shape[: fact.dim], fact.outer, rows, fact.inner, *x.shape[fact.dim + 1 :])
    return jnp.moveaxis(parted, fact.dim + 1, 0)


def _plain(x: Any) -> jax.Array:
    """`x` in a type that can be added up."""
    if is_key(x):
        return jax.random.key_data(x)
    return upcast(x) if is_inexact(x) else jnp.asarray(x, jnp.int32 if jnp.result_type(x).itemsize < 4 else None)


def _as_total(x: jax.Array, fact: Fact, share: jax.Array) -> Sum | Max:
    if fact.role in (Role.MAX, Role.MIN):
        return Max(_plain(flipped(x) if fact.role is Role.MIN else x))
    if is_inexact(x):
        return Sum(scaled(x, share))
    return Sum(_plain(x)) if fact.role is Role.SUM else Max(_plain(x))


def _from_total(total: jax.Array, aval: Any, fact: Fact, share: jax.Array) -> jax.Array:
    if is_key(aval):
        total = jax.random.wrap_key_data(total, dtype=aval.dtype)
    elif fact.role in (Role.SUM, Role.SHARED) and is_inexact(aval):
        total = safe_divide(total, share)
    x = jnp.moveaxis(total, 0, fact.dim + 1).reshape(aval.shape) if _has_rows(fact) else total
    x = x if is_key(aval) else x > 0 if aval.dtype == bool else x.astype(aval.dtype)
    return flipped(x) if fact.role is Role.MIN else x


@jax.custom_jvp
def _with_value(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivative of `x`."""
    return value


@_with_value.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return primals[1], tangents[0]
