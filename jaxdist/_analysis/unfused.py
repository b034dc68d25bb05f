"""Finds attention that a model computes in full: a product of activations, its exponential, and a product with that."""

import enum
from typing import NamedTuple

from jax.extend import core

from jaxdist._analysis.dim_groups import Dim, Value
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Jaxpr, shape_of, source_of
from jaxdist._analysis.kernel_calls import kernel_of
from jaxdist._analysis.primitives import describe


class UnfusedAttention(NamedTuple):
    source: str  # the line of the user's that mixes the values
    scores: tuple[int, ...]  # their shape, for one microbatch


class _Role(enum.IntEnum):
    OTHER = 0
    SCORES = 1
    WEIGHTS = 2


def find_unfused_attention(jaxpr: Jaxpr, weights: int) -> list[UnfusedAttention]:
    """Each place once. The first `weights` arguments of `jaxpr` are the model's."""
    roles: dict[tuple[Dim, ...], _Role] = {}  # Every array has dims of its own, by which it is known.
    found = []

    def role(x: Value) -> _Role:
        return roles.get(x.dims, _Role.OTHER) if x.dims else _Role.OTHER

    for eqn, operands, results in follow_dims(jaxpr, with_weights(jaxpr, weights), devices=1).operations:
        new = max(map(role, operands), default=_Role.OTHER)
        if describe(eqn).is_product:
            has_no_weights = not any(x.weights for x in operands) and kernel_of(eqn) is None
            if has_no_weights and new is _Role.WEIGHTS:
                index = list(map(role, operands)).index(new)
                found.append(UnfusedAttention(_line_of(eqn), shape_of(eqn.invars[index])))
            new = _Role.SCORES if has_no_weights and new is not _Role.WEIGHTS else _Role.OTHER
        elif eqn.primitive.name == "exp" and new is _Role.SCORES:
            new = _Role.WEIGHTS
        roles.update((x.dims, new) for x in results)
    return list(dict.fromkeys(found))


def _line_of(eqn: core.JaxprEqn) -> str:
    return source_of(eqn) or "an unknown line"
