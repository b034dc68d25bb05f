"""Splits a layer's backward pass in two, for a schedule that puts off the gradients of the weights.

The stage before waits only for the cotangents of the layer's input. The matmuls that those do not need, and all that
follows from them, can run later. That is about half of the backward pass's FLOPs.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import has_effects, operands_of, variables_in
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import PyTree

Arrays = list[jax.Array]
SomeGradients = list[jax.Array | None]  # None for each weight whose gradient the other half gives


class SplitBackward:
    """The two halves of `backward(*saved, cotangents)`, which returns the gradients and the cotangents of the input.

    Both halves get the `saved` arguments, so only what the first computes has to be copied for the second.
    """

    def __init__(self, backward: Callable[..., tuple[Arrays, Arrays]], saved: PyTree, cotangents: Arrays) -> None:
        jaxpr, (grads, _) = jax.make_jaxpr(backward, return_shape=True)(*saved, cotangents)
        self._flat = flat = Flat.of(jaxpr)
        flat.inline_calls(lambda eqn: describe(eqn).is_plain_call)
        self._grads, self._cotangents = flat.results[: len(grads)], flat.results[len(grads) :]

        effects = list(filter(has_effects, flat.eqns))
        at_once = {*effects, *flat.equations_for([*self._cotangents, *(x for eqn in effects for x in eqn.invars)])}
        later: dict[Any, None] = {}  # the equations, in order
        for eqn in flat.equations_for(self._grads):
            follows = any(flat.maker(var) in later for var in variables_in(eqn.invars))
            if eqn not in at_once and (follows or describe(eqn).is_matmul):
                later[eqn] = None

        self._is_later = [flat.maker(var) in later for var in self._grads]
        self._saved = flat.arguments[: len(jax.tree.leaves(saved))]
        at_hand = {*self._saved, *flat.constants}
        for eqn in flat.eqns:
            if describe(eqn).is_move and at_hand.issuperset(variables_in(eqn.invars)):
                at_hand.update(eqn.outvars)
        self._handed_over = [
            x for x in dict.fromkeys(operands_of(later)) if x not in at_hand and flat.maker(x) not in later
        ]
        self._second = flat.piece(self._selected(is_later=True), set(self._handed_over))
        self._first = flat.piece([*self._selected(is_later=False), *self._cotangents, *self._handed_over], (), effects)

    def first(self, saved: PyTree, cotangents: Arrays) -> tuple[SomeGradients, Arrays, Arrays]:
        """The gradients that cost no matmul of their own, the cotangents, and what to hand over to `second`."""
        arguments = dict(zip(self._flat.arguments, jax.tree.leaves((saved, cotangents)), strict=True))
        results = iter(self._first(self._flat.constants | arguments))
        grads = [None if is_later else next(results) for is_later in self._is_later]
        return grads, [next(results) for _ in self._cotangents], list(results)

    def second(self, saved: PyTree, handed_over: Arrays) -> SomeGradients:
        arguments = dict(zip(self._saved + self._handed_over, jax.tree.leaves((saved, handed_over)), strict=True))
        results = iter(self._second(self._flat.constants | arguments))
        return [next(results) if is_later else None for is_later in self._is_later]

    def _selected(self, *, is_later: bool) -> list[Any]:
        return [var for var, flag in zip(self._grads, self._is_later, strict=True) if flag == is_later]
