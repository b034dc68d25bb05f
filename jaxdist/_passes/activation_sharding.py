"""Keeps a model's activations split by example, where the compiler would otherwise move them.

`fsdp` splits both the batch and the weights, and in a product one of them must give way. Left alone, the compiler often
splits the activations by feature, and then all-reduces every product instead of gathering its weight.
"""

import collections
import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from jaxdist._analysis.dim_groups import Operation, Value
from jaxdist._analysis.follow_dims import follow_dims
from jaxdist._analysis.jaxprs import Jaxpr, shape_of
from jaxdist._analysis.primitives import describe
from jaxdist._passes.rewrite import Bind, Rule, Wrapper
from jaxdist._plans.mesh import MODEL

Shapes = Collection[tuple[int, ...]]

_ANY = jax.P.UNCONSTRAINED
_WHOLE_ROWS = jax.P(_ANY, None)


class _Constraints(NamedTuple):
    first_operand: jax.P | None
    result: jax.P


def activation_sharding(
    jaxpr: Jaxpr, batch: Iterable[int], rows_dim: int, axes: tuple[str, ...], fsdp: int, by_features: Shapes
) -> Rule:
    """The rule that splits each product and lookup of `jaxpr` along the dim that stems from the batch's rows.

    Args:
        batch: The indices of the batch's leaves among the arguments.
        rows_dim: Their dim of examples.
        fsdp: The size of that axis.
        by_features: The tables that `lookups_by_features` sees to.
    """
    arguments = [Value.shaped_like(aval) for aval in jaxpr.in_avals]
    operations = follow_dims(jaxpr, arguments, fsdp).operations
    examples = {arguments[i].dims[rows_dim].group for i in batch}

    def by_example(x: Value) -> jax.P | None:
        split = next((dim for dim in x.dims if dim.group in examples and dim.size % fsdp == 0), None)
        return None if split is None else jax.P(*(axes if dim is split else _ANY for dim in x.dims))

    def constraints(op: Operation) -> _Constraints | None:
        if _takes_rows(op.eqn) and shape_of(op.eqn.invars[0]) in by_features:
            result = by_example(op.results[0])
            return None if result is None else _Constraints(None, result)
        # An embedding table is gathered as a product's weight is, and its gradient is made in whole rows.
        table = _WHOLE_ROWS if _takes_rows(op.eqn) and by_example(op.operands[0]) is None else None
        result = table if op.eqn.primitive.name == "scatter-add" else by_example(op.results[0])
        return None if result is None else _Constraints(table, result)

    wanted = collections.defaultdict(set)
    for op in operations:
        if describe(op.eqn).is_product or op.eqn.primitive.name in ("gather", "scatter-add"):
            wanted[id(op.eqn)].add(constraints(op))

    def rule(eqn: core.JaxprEqn) -> Wrapper | None:
        # Layers share equations, so one is constrained only if all its uses agree.
        first, *others = wanted.get(id(eqn), [None])
        return functools.partial(_constrained, first) if first and not others else None

    return rule


def lookups_by_features(tables: Shapes) -> Rule:
    """The rule for tables of these shapes, which `model` splits by features because their words do not divide.

    Each device looks up its own features, and the results are gathered. Left alone, the compiler would gather the
    table, or carry its split on through all the layers.
    """
    by_features = functools.partial(_with_features, MODEL)
    whole = functools.partial(_with_features, None)

    def lookup(bind: Bind, table: jax.Array, indices: jax.Array, **params: Any) -> jax.Array:
        return whole(by_features(bind(by_features(table), indices, **params)))

    def gradient(bind: Bind, table: jax.Array, indices: jax.Array, rows: jax.Array, **params: Any) -> jax.Array:
        return by_features(bind(by_features(table), indices, by_features(whole(rows)), **params))

    def rule(eqn: core.JaxprEqn) -> Wrapper | None:
        wrappers: dict[str, Wrapper] = {"gather": lookup, "scatter-add": gradient}
        is_lookup = eqn.primitive.name in wrappers and _takes_rows(eqn) and shape_of(eqn.invars[0]) in tables
        return wrappers[eqn.primitive.name] if is_lookup else None

    return rule


def _with_features(axis: str | None, x: jax.Array) -> jax.Array:
    return lax.with_sharding_constraint(x, jax.P(*[_ANY] * (x.ndim - 1), axis))


def _takes_rows(eqn: Any) -> bool:
    """Whether it is a lookup in an embedding table, or the gradient of one."""
    numbers = eqn.params.get("dimension_numbers")
    indexed = getattr(numbers, "collapsed_slice_dims", None) or getattr(numbers, "inserted_window_dims", None)
    return indexed == (0,) and eqn.invars[0].aval.ndim == 2


def _constrained(specs: _Constraints, bind: Bind, first: jax.Array, *others: jax.Array, **params: Any) -> jax.Array:
    if specs.first_operand is not None:
        first = lax.with_sharding_constraint(first, specs.first_operand)
    return lax.with_sharding_constraint(bind(first, *others, **params), specs.result)
