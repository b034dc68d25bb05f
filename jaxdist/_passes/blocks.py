"""Runs some of a model's equations on one block of queries or tokens at a time.

`to_blocks.py` finds equations in which those rows are independent. This file has the three ways to run the blocks: one
per device, in a loop, or in a loop that takes the gradient as it goes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._analysis.row_jaxpr import RowJaxpr
from jaxdist._analysis.row_rules import RowFact, RowRole
from jaxdist._common.trees import is_inexact, upcast
from jaxdist._passes.replay import Arrays, Part, Replay
from jaxdist._passes.wide_results import with_wide_results

# A block's result from its part, its own rows of the operands that have rows, and the other operands.
Run = Callable[[Part, Arrays, Arrays], Arrays]


class Blocks(NamedTuple):
    """A program whose rows are divided into `count` blocks. The last is padded with copies of its last row."""

    row_jaxpr: RowJaxpr
    count: int  # type: ignore[assignment]

    @property
    def size(self) -> int:
        return math.ceil(self.row_jaxpr.rows / self.count)

    def parts(self) -> Part:
        """The `Part` of each block, stacked."""
        slots, rows = np.arange(self.count * self.size).reshape(self.count, -1), self.row_jaxpr.rows
        is_real = None if slots.size == rows else slots < rows
        arrays = np.minimum(slots, rows - 1).astype(np.int32), is_real, slots[:, 0] == 0
        return Part(*jax.tree.map(jnp.asarray, arrays))

    def divided(self, operands: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        """The operands that have rows, stacked by block, and the others."""
        pairs = list(zip(operands, self.row_jaxpr.arguments, strict=True))
        stacked = [self._stacked(x, fact) for x, fact in pairs if _has_rows(fact)]
        return stacked, [x for x, fact in pairs if not _has_rows(fact)]

    def run(self, part: Part, rows: Arrays, shared: Arrays) -> Arrays:
        own, others = iter(rows), iter(shared)
        operands = [next(own if _has_rows(fact) else others) for fact in self.row_jaxpr.arguments]
        return Replay(part).run(self.row_jaxpr, operands)

    def joined(self, stacks: Sequence[jax.Array]) -> Arrays:
        """The results for all the rows, from the blocks' stacked results."""

        def whole(x: jax.Array, fact: RowFact) -> jax.Array:
            if _has_rows(fact):
                before, after = x.shape[1 : fact.dim + 1], x.shape[fact.dim + 2 :]
                x = x.reshape(self.count, *before, fact.outer, self.size, fact.inner, *after)
                padded = lax.collapse(jnp.moveaxis(x, 0, fact.dim + 1), fact.dim + 1, fact.dim + 3)
                x = lax.slice_in_dim(padded, 0, self.row_jaxpr.rows, axis=fact.dim + 1)
                return lax.collapse(x, fact.dim, fact.dim + 3)
            if fact.role is RowRole.SUM:
                return x.sum(0, x.dtype)
            if fact.role is RowRole.MAX:
                return x.max(0)
            return x.min(0) if fact.role is RowRole.MIN else x[0]

        return list(map(whole, stacks, self.row_jaxpr.results))

    def _stacked(self, x: jax.Array, fact: RowFact) -> jax.Array:
        before, after, rows = x.shape[: fact.dim], x.shape[fact.dim + 1 :], self.row_jaxpr.rows
        x = x.reshape(*before, fact.outer, rows, fact.inner, *after)
        if self.count * self.size > rows:
            x = jnp.take(x, np.arange(self.count * self.size), fact.dim + 1, mode="clip")
        x = jnp.moveaxis(x.reshape(*before, fact.outer, self.count, self.size * fact.inner, *after), fact.dim + 1, 0)
        return lax.collapse(x, fact.dim + 1, fact.dim + 3)


def _has_rows(fact: RowFact) -> bool:
    return fact.role is RowRole.ROWS


def side_by_side(blocks: Blocks, run: Run, axis: str, *operands: jax.Array) -> Arrays:
    """Runs one block on each device along `axis`. Each adds up its own gradients, which are all-reduced once."""
    stacks = jax.vmap(run, (0, 0, None), axis_name=axis, spmd_axis_name=axis)(blocks.parts(), *blocks.divided(operands))
    return blocks.joined(stacks)


def one_after_another(blocks: Blocks, *operands: jax.Array) -> Arrays:
    """Runs the blocks in a loop. The backward pass recomputes each block."""
    rows, shared = blocks.divided(operands)
    # Every block adds to the gradients of what they share, and a sum in a half type would lose the small terms.
    wide = [upcast(x) if is_inexact(x) else x for x in shared]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(part_and_rows: tuple[Part, Arrays]) -> Arrays:
        narrow = [x.astype(y.dtype) if is_inexact(x) else x for x, y in zip(wide, shared, strict=True)]
        return blocks.run(*part_and_rows, narrow)

    return blocks.joined(lax.map(block, (blocks.parts(), rows)))


def with_gradient_at_once(blocks: Blocks, loss: int, *operands: jax.Array) -> Arrays:
    """Runs the blocks in a loop that also takes the gradient, so that nothing is computed twice.

    Only the scalar result at position `loss` may be differentiated. Its gradient is then known, up to one factor, as
    soon as a block has run. The forward pass computes it, and the backward pass only multiplies by that factor.
    """

    @jax.custom_vjp
    def run(rows: Arrays, shared: Arrays) -> Arrays:
        return lax.map(lambda own: blocks.run(own[0], own[1], shared), (blocks.parts(), rows))

    def forward(*arguments: Any) -> tuple[Arrays, Any]:
        given, structure = jax.tree.flatten(arguments, is_leaf=lambda x: hasattr(x, "perturbed"))
        rows, shared = jax.tree.unflatten(structure, [x.value for x in given])
        wants_rows, wants_shared = jax.tree.unflatten(structure, [x.perturbed for x in given])

        def block(totals: Arrays, own: tuple[Part, Arrays]) -> tuple[Arrays, Any]:
            def result(some_rows: Arrays, some_shared: Arrays) -> tuple[jax.Array, Arrays]:
                results = blocks.run(
                    own[0],
                    _with_selected(own[1], wants_rows, some_rows),
                    _with_selected(shared, wants_shared, some_shared),
                )
                return results[loss], results

            def gradients() -> tuple[Arrays, Any]:
                wanted = _selected(own[1], wants_rows), _selected(shared, wants_shared)
                (by_row, terms), results = jax.grad(result, (0, 1), has_aux=True)(*wanted)
                return terms, (by_row, results)

            terms, (by_row, results) = with_wide_results(gradients)
            return [total + upcast(x) for total, x in zip(totals, terms, strict=True)], (by_row, results)

        zeros = [jnp.zeros_like(upcast(x)) for x in _selected(shared, wants_shared)]
        totals, (by_row, results) = lax.scan(block, zeros, (blocks.parts(), rows))
        totals = [total.astype(x.dtype) for total, x in zip(totals, _selected(shared, wants_shared), strict=True)]
        return results, (
            _with_selected([None] * len(rows), wants_rows, by_row),
            _with_selected([None] * len(shared), wants_shared, totals),
        )

    def backward(gradients: Any, cotangents: Arrays) -> Any:
        # The blocks' results are only ever added up, so their cotangents are equal.
        factor = 0 if isinstance(cotangents[loss], jax.custom_derivatives.SymbolicZero) else cotangents[loss][0]
        return jax.tree.map(lambda x: (factor * upcast(x)).astype(x.dtype), gradients)

    run.defvjp(forward, backward, symbolic_zeros=True)
    results = blocks.joined(run(*blocks.divided(operands)))
    return [x if position == loss else lax.stop_gradient(x) for position, x in enumerate(results)]


def _selected(arrays: Sequence[Any], flags: Sequence[bool]) -> Arrays:
    return list(itertools.compress(arrays, flags))


def _with_selected(arrays: Sequence[Any], flags: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`arrays`, with the flagged ones replaced by the `new` ones in order."""
    supply = iter(new)
    return [next(supply) if flag else x for x, flag in zip(arrays, flags, strict=True)]
