"""Finds the regions of a program: a product whose result is wide, and all that is done to it until it is narrow again.

Attention's scores are one, and so are a head's logits. Both are known by a sum of exponentials.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import has_effects, shape_of, variables_in, with_inner
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import is_inexact

SHORTEST = 16  # tokens or words, below which nothing is gained
_LARGEST_REGION = 200  # equations


class Region(NamedTuple):
    core: list[Any]  # the product, and all that takes or leads to a wide array
    later: list[Any]  # what is then done to its narrow results, short of another product
    wide: set[core.Var]
    is_attention: bool

    @property
    def matmul(self) -> Any:
        return self.core[0]


def region_of(flat: Flat, matmul: Any) -> Region | None:
    """None unless the product's result is exponentiated and added up, as a softmax does."""
    _, (batch, _) = matmul.params["dimension_numbers"]
    result = matmul.outvars[0]
    sizes = sorted(shape_of(result)[len(batch) :])
    if len(sizes) < 2 or sizes[-2] < 2 or sizes[-1] < SHORTEST or not is_inexact(result.aval):
        return None
    wide, reached, pending = {result}, set[Any](), [result]
    while pending:
        for eqn in flat.users(pending.pop()):
            if eqn not in reached and len(reached) < _LARGEST_REGION:
                reached.add(eqn)
                pending += [] if multiplies_matrices(eqn) else eqn.outvars
    eqns = flat.in_order(reached)
    for eqn in eqns:
        is_wide = not multiplies_matrices(eqn) and (
            not wide.isdisjoint(variables_in(eqn.invars)) or eqn.primitive.name == "broadcast_in_dim"
        )
        wide.update(var for var in eqn.outvars if is_wide and 2 * math.prod(shape_of(var)) > result.aval.size)

    core_eqns, needed = [], set[core.Var]()
    for eqn in reversed(eqns):
        if not wide.isdisjoint(variables_in(eqn.invars)) or not needed.isdisjoint(eqn.outvars):
            core_eqns.append(eqn)
            needed.update(variables_in(eqn.invars))
    inner = {x.primitive.name for eqn in core_eqns if not multiplies_matrices(eqn) for x in with_inner(eqn)}
    if not {"exp", "reduce_sum"} <= inner or any(map(has_effects, core_eqns)):
        return None
    later = [eqn for eqn in eqns if not multiplies_matrices(eqn) and eqn not in core_eqns]
    return Region([matmul, *reversed(core_eqns)], later, wide, any(map(multiplies_matrices, core_eqns)))


def multiplies_matrices(eqn: Any) -> bool:
    """Whether it is or holds a product of matrices. One with one-hot labels, or of two vectors, only picks or adds."""

    def is_of_matrices(x: Any) -> bool:
        if x.primitive.name != "dot_general":
            return describe(x).is_matmul
        contracted, batch = x.params["dimension_numbers"]
        return all(len(shape_of(x.invars[i])) > len(contracted[i]) + len(batch[i]) for i in (0, 1))

    return any(map(is_of_matrices, with_inner(eqn)))


def candidates(eqns: Sequence[Any]) -> list[Any]:
    """The products whose results reach an exponential before any other product. Only they can begin a region."""
    found, leads_to_one = [], set[core.Var]()
    for eqn in reversed(eqns):
        if multiplies_matrices(eqn):
            found += [eqn] * (eqn.primitive.name == "dot_general" and eqn.outvars[0] in leads_to_one)
        elif not leads_to_one.isdisjoint(eqn.outvars) or any(x.primitive.name == "exp" for x in with_inner(eqn)):
            leads_to_one.update(variables_in(eqn.invars))
    return found[::-1]
