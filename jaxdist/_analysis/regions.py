"""Finds the regions of a jaxpr that hold attention scores or logits, which are too large to materialize.

A **region** starts at a matmul with a large result, and takes in all that is done to that result until it is small
again. Arrays more than half the size of that result are called **wide**. Attention and an output head are both
recognized by the sum of exponentials in their softmax.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import has_effects, shape_of, variables_in, with_inner
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import is_inexact

SHORTEST = 16  # the length of a sequence or a vocabulary below which nothing is gained
_LARGEST_REGION = 200  # equations


class Region(NamedTuple):
    core: list[Any]  # the matmul, and all that takes or leads to a wide array
    later: list[Any]  # what is then done to its small results, up to another matmul
    wide: set[core.Var]
    is_attention: bool

    @property
    def matmul(self) -> Any:
        return self.core[0]


def region_of(flat: Flat, matmul: Any) -> Region | None:
    """The region that starts at `matmul`, or None unless its result is exponentiated and summed, as in a softmax."""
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
                if not multiplies_matrices(eqn):
                    pending += eqn.outvars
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
    """Whether `eqn` is or contains a true matmul, and not just a dot with a vector such as one-hot labels."""

    def is_of_matrices(x: Any) -> bool:
        if x.primitive.name != "dot_general":
            return describe(x).is_matmul
        contracted, batch = x.params["dimension_numbers"]
        return all(len(shape_of(x.invars[i])) > len(contracted[i]) + len(batch[i]) for i in (0, 1))

    return any(map(is_of_matrices, with_inner(eqn)))


def candidates(eqns: Sequence[Any]) -> list[Any]:
    """The matmuls whose results reach an exponential before any other matmul. Only they can begin a region."""
    found, leads_to_exp = [], set[core.Var]()
    for eqn in reversed(eqns):
        if multiplies_matrices(eqn):
            if eqn.primitive.name == "dot_general" and eqn.outvars[0] in leads_to_exp:
                found.append(eqn)
        elif not leads_to_exp.isdisjoint(eqn.outvars) or any(x.primitive.name == "exp" for x in with_inner(eqn)):
            leads_to_exp.update(variables_in(eqn.invars))
    return found[::-1]
