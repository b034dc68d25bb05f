"""Moves all of a chain into the two branches of its round.

XLA fuses nothing across a conditional. Between rounds, the updates would be written out only to pass through it, and
then be read again. With many replicas on a device, those passes over memory take as long as a small model does.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxdist._analysis.flat import Flat
from jaxdist._collectives.axes import ONCE_EVERY
from jaxdist._common.trees import PyTree, with_leaves


def with_branch_first(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which first decides whether its round is due, if it has exactly one."""

    def rewritten(*args: PyTree) -> PyTree:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        flat = Flat.of(jaxpr)
        rounds = [x for x in flat.eqns if x.primitive.name == "cond" and ONCE_EVERY in str(x.source_info.name_stack)]
        values = {**flat.constants, **dict(zip(flat.arguments, jax.tree.leaves(args), strict=True))}
        if len(rounds) != 1 or jaxpr.effects:
            return with_leaves(shapes, flat.piece(flat.results, effects=flat.effects())(values))
        index = rounds[0].invars[0]
        rest = flat.piece(flat.results, {index})
        # XLA replaces a conditional whose index is a constant by that branch.
        branches = [lambda taken=taken: rest(values | {index: np.int32(taken)}) for taken in (0, 1)]
        with jax.named_scope(str(rounds[0].source_info.name_stack)):  # The report reads the period from it.
            return with_leaves(shapes, lax.switch(flat.piece([index])(values)[0], branches))

    return rewritten
