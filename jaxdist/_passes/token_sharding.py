"""Keeps a model's activations split along their tokens.

The batch arrives with whole examples, and the model sees global shapes, so its positions are the global ones. Only the
results of products and lookups are constrained. The compiler carries the split through all that lies between them,
and pads a length that does not divide.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxdist._analysis.dim_groups import Value
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.token_dims import BatchDim, follow_tokens, split_by_hand
from jaxdist._passes.rewrite import Bind, Rule, Wrapper
from jaxdist._plans.mesh import SEQUENCE


def token_sharding(jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int, dims: Iterable[BatchDim], devices: int) -> Rule:
    """The rule that splits each product and lookup of `jaxpr` along the dim that counts tokens.

    Args:
        batch: The indices of the batch's leaves among the arguments.
        rows_dim: Their dim of examples.
        dims: Their dims of tokens, counted from that one.
        devices: The size of `sequence`.
    """
    arguments = [Value.shaped_like(aval) for aval in jaxpr.in_avals]
    groups = follow_tokens(jaxpr, arguments)
    tokens = {arguments[batch[leaf]].dims[rows_dim + dim].group for leaf, dim in dims}
    tokens |= {dim.group for dim in split_by_hand(groups, SEQUENCE)}
    tokens -= {arguments[i].dims[rows_dim].group for i in batch}

    def by_token(x: Value) -> jax.P | None:
        """Scores have two such dims. The compiler picks the one that suits their neighbours."""
        split = [dim for dim in x.dims if dim.group in tokens and dim.size >= devices]
        return (
            jax.P(*(SEQUENCE if dim in split else jax.P.UNCONSTRAINED for dim in x.dims)) if len(split) == 1 else None
        )

    wanted = collections.defaultdict(set)
    for eqn, _, results in groups.operations:
        if describe(eqn).is_product or eqn.primitive.name == "gather":
            wanted[id(eqn)].add(by_token(results[0]))

    def rule(eqn: core.JaxprEqn) -> Wrapper | None:
        # Layers share equations, so one is constrained only if all its uses agree.
        first, *others = wanted.get(id(eqn), [None])
        return functools.partial(_constrained, first) if first and not others else None

    return rule


def _constrained(spec: jax.P, bind: Bind, *operands: jax.Array, **params: Any) -> jax.Array:
    return lax.with_sharding_constraint(bind(*operands, **params), spec)
