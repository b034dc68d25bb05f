"""Sharding constraints that keep a model's activations sharded by example and by token.

`fsdp` shards both the batch and the weights, so in a matmul one of them must give way. Left alone, the compiler often
shards the activations by feature, and then all-reduces every matmul's result instead of all-gathering its weight.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxdist._analysis.dim_rules import Dim, Dims, Operation
from jaxdist._analysis.follow_dims import follow_dims
from jaxdist._analysis.jaxprs import Jaxpr, shape_of
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.token_dims import BatchDim, follow_tokens, split_by_hand
from jaxdist._passes.rewrite import Bind, Rule, Wrapper
from jaxdist._plans.mesh import MODEL, SEQUENCE

Shapes = Collection[tuple[int, ...]]
_Specs = tuple[jax.P | None, jax.P | None]  # of an operation's first operand and of its result

_ANY = jax.P.UNCONSTRAINED
_WHOLE_ROWS = jax.P(_ANY, None)


def shard_by_examples(
    jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int, axes: tuple[str, ...], devices: int, by_features: Shapes
) -> Rule:
    """The rule that shards each matmul and lookup of `jaxpr` along the dim that stems from the batch's rows.

    Args:
        batch: The indices of the batch's leaves among the arguments.
        rows_dim: The dim of those leaves that counts examples.
        axes, devices: The mesh axes over which the examples are sharded, and their total size.
        by_features: The shapes of the embedding tables that are left to `lookups_by_features`.
    """
    arguments = [Dims.of(aval) for aval in jaxpr.in_avals]
    operations = follow_dims(jaxpr, arguments, devices).operations
    examples = {arguments[i].dims[rows_dim].group for i in batch}

    def by_example(x: Dims) -> jax.P | None:
        return _along(x, [dim for dim in x.dims if dim.group in examples and dim.size % devices == 0][:1], axes)

    def specs(op: Operation) -> _Specs:
        # An embedding table is gathered as a matmul's weight is, and its gradient is made with its features replicated.
        is_table = _takes_rows(op.eqn) and by_example(op.operands[0]) is None
        table = _WHOLE_ROWS if is_table and shape_of(op.eqn.invars[0]) not in by_features else None
        return table, table if op.eqn.primitive.name == "scatter-add" else by_example(op.results[0])

    return _constraining(operations, specs)


def shard_by_tokens(jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int, dims: Iterable[BatchDim], devices: int) -> Rule:
    """The rule that shards each matmul and lookup of `jaxpr` along the dim that counts tokens.

    The batch has its tokens at `dims`, which are counted from `rows_dim`. The model sees global shapes, so its
    positions are the global ones. The compiler pads a length that does not divide.
    """
    arguments = [Dims.of(aval) for aval in jaxpr.in_avals]
    groups = follow_tokens(jaxpr, arguments)
    tokens = {arguments[batch[leaf]].dims[rows_dim + dim].group for leaf, dim in dims}
    tokens |= {dim.group for dim in split_by_hand(groups, SEQUENCE)}
    tokens -= {arguments[i].dims[rows_dim].group for i in batch}

    def specs(op: Operation) -> _Specs:
        """Attention scores have two dims of tokens, so they get no constraint and the compiler picks one."""
        sharded = [dim for dim in op.results[0].dims if dim.group in tokens and dim.size >= devices]
        return None, None if op.eqn.primitive.name == "scatter-add" else _along(op.results[0], sharded, SEQUENCE)

    return _constraining(groups.operations, specs)


def _along(x: Dims, sharded: Sequence[Dim], axes: Any) -> jax.P | None:
    """The spec that shards the one dim in `sharded` over `axes`. None unless there is exactly one."""
    return jax.P(*(axes if dim is sharded[0] else _ANY for dim in x.dims)) if len(sharded) == 1 else None


def _constraining(operations: Iterable[Operation], specs: Callable[[Operation], _Specs]) -> Rule:
    """The rule that applies `specs` to matmuls and lookups. The compiler propagates them to all between."""
    wanted = collections.defaultdict(set)
    for op in operations:
        if describe(op.eqn).is_matmul or op.eqn.primitive.name in ("gather", "scatter-add"):
            wanted[id(op.eqn)].add(specs(op))

    @functools.cache  # Equations that are alike and get the same wrapper are traced only once.
    def wrapper_for(specs: _Specs) -> Wrapper:
        def constrained(bind: Bind, first: jax.Array, *others: jax.Array, **params: Any) -> jax.Array:
            first = first if specs[0] is None else lax.with_sharding_constraint(first, specs[0])
            return lax.with_sharding_constraint(bind(first, *others, **params), specs[1])

        return constrained

    def rule(eqn: core.JaxprEqn) -> Wrapper | None:
        # Layers share equations, so one is constrained only if all its uses agree.
        first, *others = wanted.get(id(eqn), [(None, None)])
        return None if first[1] is None or others else wrapper_for(first)

    return rule


def lookups_by_features(tables: Shapes) -> Rule:
    """The rule for embedding tables that are sharded by features, as `model` does not divide their vocabulary.

    Each device looks up its own features, and the results are gathered. Left alone, the compiler would gather the
    table, or carry its sharding on through all the layers.
    """
    by_features = functools.partial(_with_features, MODEL)
    replicated = functools.partial(_with_features, None)

    def lookup(bind: Bind, table: jax.Array, indices: jax.Array, **params: Any) -> jax.Array:
        return replicated(by_features(bind(by_features(table), indices, **params)))

    def gradient(bind: Bind, table: jax.Array, indices: jax.Array, rows: jax.Array, **params: Any) -> jax.Array:
        return by_features(bind(by_features(table), indices, by_features(replicated(rows)), **params))

    def rule(eqn: core.JaxprEqn) -> Wrapper | None:
        wrappers: dict[str, Wrapper] = {"gather": lookup, "scatter-add": gradient}
        is_lookup = eqn.primitive.name in wrappers and _takes_rows(eqn) and shape_of(eqn.invars[0]) in tables
        return wrappers[eqn.primitive.name] if is_lookup else None

    return rule


def _with_features(axis: str | None, x: jax.Array) -> jax.Array:
    return lax.with_sharding_constraint(x, jax.P(*[_ANY] * (x.ndim - 1), axis))


def _takes_rows(eqn: Any) -> bool:
    """Whether `eqn` is a lookup in an embedding table, or the gradient of one."""
    numbers = eqn.params.get("dimension_numbers")
    indexed = getattr(numbers, "collapsed_slice_dims", None) or getattr(numbers, "inserted_window_dims", None)
    return indexed == (0,) and eqn.invars[0].aval.ndim == 2
