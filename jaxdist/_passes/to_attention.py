"""Builds the call of the fused `attention` for equations that `_analysis/softmax.py` has proved to be attention.

The model's arrays may have any layout. They are rearranged by the labels of their dims (see `_analysis/masks.py`).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import shape_of, variables_in
from jaxdist._analysis.masks import Band, Flags, Label, LabelledArray, Labels, SameSegment, Scope, moved
from jaxdist._analysis.softmax import Attention, Blind
from jaxdist._kernels import attention
from jaxdist._kernels.operands import AttentionOperands, AttentionOptions, fully_masked_queries


def kernel_operands(found: Attention) -> list[core.Var]:
    """The variables that `attend` takes: the query, the key, the value, and the arrays of the masks."""
    masks = [x.ids if isinstance(x, SameSegment) else x.source for x in found.conditions if not isinstance(x, Band)]
    return [source.var for source in (found.query, found.key, found.value, *masks)]


def with_heads_apart(found: Attention, flat: Flat, region: list[Any]) -> tuple[Attention, list[Any]]:
    """Extends the region over the reshapes that merge examples and heads, and the one that separates them again.

    Through a merged dim, neither the trainer nor the compiler could shard the heads over `model`.
    """

    def is_merged(layout: Labels) -> bool:
        return any(len(dim) > 1 for dim in layout)

    def before_merging(source: LabelledArray) -> LabelledArray:
        var, layout = source
        while is_merged(layout):
            eqn = flat.maker(var)
            is_move = eqn and eqn.primitive.name in ("reshape", "transpose") and isinstance(eqn.invars[0], core.Var)
            if not eqn or not is_move or (before := moved(eqn, layout, backward=True)) is None:
                return source
            var, layout = eqn.invars[0], before
        return LabelledArray(var, layout)

    query, key, value = map(before_merging, (found.query, found.key, found.value))
    found = found._replace(query=query, key=key, value=value)
    (result,) = region[-1].outvars
    users = flat.users(result) if is_merged(found.result) else []
    if len(users) == 1 and users[0].primitive.name == "reshape" and result not in variables_in(flat.results):
        layout = moved(users[0], found.result)
        if layout is not None and flat.can_replace(region + users):
            return found._replace(result=layout), region + users
    return found, region


def examples_of(found: Attention, scope: Scope) -> list[Label]:
    """The labels that the kernel is to take for examples, and not for heads. That only decides how it is sharded."""
    var, layout = found.query
    while (eqn := scope.makers.get(var)) and eqn.primitive.name in ("transpose", "convert_element_type", "mul", "div"):
        before = moved(eqn, layout, backward=True) if eqn.primitive.name == "transpose" else layout
        if before is None or not isinstance(eqn.invars[0], core.Var) or len(shape_of(eqn.invars[0])) != len(layout):
            break
        var, layout = eqn.invars[0], before
    labels = [label for dim in layout for label in dim]
    leading = [label for label in labels[: labels.index(found.queries)] if label in found.batch]
    return leading[:1] if len(leading) == len(found.batch) else leading


def attend(
    found: Attention, examples: list[Label], precision: Any, last_eqn: Any, *arrays: jax.Array
) -> list[jax.Array]:
    """The result of `last_eqn`, from the arrays of `kernel_operands(found)`."""
    key_heads = [label for label in found.batch if label not in examples]
    heads, queries, keys = key_heads + found.groups, [found.queries], [found.keys]
    query = _arranged(arrays[0], found.query.layout, [examples, queries, heads, found.features])
    key = _arranged(arrays[1], found.key.layout, [examples, keys, key_heads, found.features])
    value = _arranged(arrays[2], found.value.layout, [examples, keys, key_heads, found.value_features])

    masks, ids, supply = [], None, iter(arrays[3:])
    before = after = math.inf
    for condition in found.conditions:
        if isinstance(condition, Band):
            before, after = min(before, condition.most), min(after, -condition.least)
        elif isinstance(condition, Flags):
            flags = _arranged(next(supply), condition.source.layout, [examples, heads, queries, keys])
            flags = flags if condition.differs_by_query else flags[:, :, :1]
            masks.append(~flags if condition.is_negated else flags)
        else:
            own = _arranged(next(supply), condition.ids.layout, [examples, heads, queries])
            if ids is None and own.shape[1] == 1:
                ids = jnp.broadcast_to(own[:, 0], query.shape[:2])
            else:
                masks.append(own[..., None] == own[..., None, :])
    last = found.keys.size - 1
    tokens_before, tokens_after = (int(reach) if reach < last else None for reach in (before, after))
    if tokens_before is not None or tokens_after:  # A window has both of its sides.
        tokens_before, tokens_after = int(min(before, last)), int(min(after, last))
    mask = functools.reduce(jnp.logical_and, masks) if masks else None
    x = AttentionOperands(query, key, value, None, mask, ids, None)
    options = AttentionOptions(found.scale, tokens_before, tokens_after, 0.0, precision, found.soft_cap, found.fill)
    mixed = attention.attend(x, options, jnp.result_type(query, key, value, float))
    if found.blind is not Blind.AS_COMPUTED:
        if found.blind is Blind.MEAN_WITH_SLOPE:
            for_blind = mixed + _slope_of_the_mean(x, found.scale).astype(mixed.dtype)
        else:
            for_blind = jnp.full_like(mixed, 0 if found.blind is Blind.ZERO else jnp.nan)
        mixed = jnp.where(fully_masked_queries(x, options)[..., None], for_blind, mixed)
    layout = tuple(map(tuple, (examples, queries, heads, found.value_features)))
    return [_arranged(mixed, layout, found.result).reshape(shape_of(last_eqn.outvars[0]))]


def _arranged(x: jax.Array, layout: Labels, wanted: Sequence[Sequence[Label]]) -> jax.Array:
    """`x` in the `wanted` layout. A wanted dim for which `x` has no label gets size 1."""
    own, order = [label for dim in layout for label in dim], [label for dim in wanted for label in dim]
    x = x.reshape([label.size for label in own]).transpose([own.index(label) for label in order if label in own])
    sizes = [[label.size if not set(own).isdisjoint(dim) else 1 for label in dim] for dim in wanted]
    own_dims = [i for i, label in enumerate(order) if label in own]
    spread = lax.broadcast_in_dim(x, [n for dim in sizes for n in dim], own_dims)
    return spread.reshape(list(map(math.prod, sizes)))


def _slope_of_the_mean(x: AttentionOperands, scale: float) -> jax.Array:
    """A term of value zero that restores the gradient of fully masked rows.

    Its derivative with respect to the queries and keys is that of attention where all the attention weights are equal.
    """
    examples, keys, key_heads, features = x.key.shape
    centered = lax.stop_gradient(x.value - x.value.mean(1, keepdims=True))
    covariance = jnp.einsum("bskf,bskv->bkfv", x.key, centered * (scale / keys))
    change = jnp.einsum(
        "bqkgf,bkfv->bqkgv",
        x.query.reshape(examples, -1, key_heads, x.query.shape[2] // key_heads, features),
        covariance,
    )
    return (change - lax.stop_gradient(change)).reshape(*x.query.shape[:3], -1)
