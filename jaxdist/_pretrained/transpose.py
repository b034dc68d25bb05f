"""Moves the numbers of a model's leaves back to their places in the tensors, bit for bit.

The transpose of a program that only moves numbers moves them back. It fills unused places with zeros, and adds up
numbers that came from the same place. Adding would round, so here it runs on the numbers' bits, as unsigned 32-bit
words, and takes the maximum in place of the sum. Copies of a number then agree exactly when their largest word is also
their smallest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import bind_primitive, variables_in
from jaxdist._pretrained.boxes import BoxEvaluator, Reader, constant_reader, inline_jits
from jaxdist._pretrained.files import Box, full_box

_WORD = np.dtype(np.uint32)
_SUMS = "add_any", "reduce_sum", "scatter-add"


class ExactTranspose:
    """Runs the transpose `program` on leaves that have these `readers` and `dtypes`, one result at a time."""

    def __init__(self, program: Flat, readers: Sequence[Reader], dtypes: Sequence[np.dtype]) -> None:
        self._results, self._readers = program.results, readers
        # For each array that holds numbers of the leaves, a type that is wide enough for them all.
        self._dtypes = dict(zip(program.arguments, map(_in_whole_words, dtypes), strict=True))
        self._summed: set[core.Var] = set()
        for eqn in program.eqns:
            if sources := [var for var in variables_in(eqn.invars) if var in self._dtypes]:
                self._dtypes |= dict.fromkeys(eqn.outvars, np.result_type(*(self._dtypes[var] for var in sources)))
                if eqn.primitive.name in _SUMS or not self._summed.isdisjoint(sources):
                    self._summed.update(eqn.outvars)
        words = [jax.ShapeDtypeStruct(var.aval.shape, _WORD) for var in program.arguments]  # type: ignore[attr-defined]
        self._program = inline_jits(jax.make_jaxpr(functools.partial(self._on_words, program))(words))

    def is_reached(self, position: int) -> np.ndarray:
        """For each entry of a result, whether any leaf holds it."""
        if not self._is_moved(self._results[position]):
            return np.zeros(self._results[position].aval.shape, bool)
        return self._largest(position, [constant_reader(1, _WORD)] * len(self._readers)) != 0

    def values(self, position: int) -> np.ndarray:
        """A result, in a type that holds its leaves' numbers. Entries that are not reached are 0."""
        dtype = self._dtypes[self._results[position]]
        words = [self._word(position, index, np.asarray) for index in range(dtype.itemsize // _WORD.itemsize)]
        return (np.stack(words, -1) if len(words) > 1 else words[0][..., None]).view(dtype)[..., 0]

    def do_copies_agree(self, position: int, values: np.ndarray, is_reached: np.ndarray) -> bool:
        """Whether the leaves hold the same number wherever they hold one entry of this result several times."""
        if self._results[position] not in self._summed:
            return True
        largest = values[..., None].view(_WORD)
        return all(
            np.all(largest[..., index] == ~self._word(position, index, np.invert), where=is_reached)
            for index in range(largest.shape[-1])
        )

    def _word(self, position: int, index: int, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The `index`-th 32-bit word of each number in a result, with `change` applied to the words that go in."""
        dtype = self._dtypes[self._results[position]]

        def read_word(read: Reader, box: Box) -> np.ndarray:
            return np.asarray(change(np.asarray(read(box), dtype)[..., None].view(_WORD)[..., index]))

        return self._largest(position, [functools.partial(read_word, read) for read in self._readers])

    def _largest(self, position: int, readers: Sequence[Reader]) -> np.ndarray:
        box = full_box(self._results[position].aval.shape)
        return np.asarray(_BitsEvaluator(self._program, readers).result(position, box))

    def _is_moved(self, atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in self._dtypes

    def _on_words(self, program: Flat, words: list[jax.Array]) -> list[Any]:
        """Runs `program` on 32-bit words, with a maximum in place of each sum."""
        known = program.constants | dict(zip(program.arguments, words, strict=True))

        def read(atom: Any) -> Any:
            return known[atom] if isinstance(atom, core.Var) else atom.val

        for eqn in program.eqns:
            operands, name, params = list(map(read, eqn.invars)), eqn.primitive.name, eqn.params
            is_moved = any(map(self._is_moved, eqn.invars))
            if is_moved:  # Any other float is a zero to fill with, and any integer is an index.
                is_float = [jnp.issubdtype(x.aval.dtype, jnp.floating) for x in eqn.invars]
                operands = [jnp.asarray(x, _WORD) if flag else x for x, flag in zip(operands, is_float, strict=True)]
            results: Any
            if is_moved and name == "add_any":
                results = lax.max(*operands)
            elif is_moved and name == "reduce_sum":
                results = lax.reduce_max(operands[0], params["axes"])
            elif is_moved and name == "scatter-add":
                target, indices, updates = operands
                results = lax.scatter_max(target, indices, updates, params["dimension_numbers"], mode=params["mode"])
            elif is_moved and name == "convert_element_type":
                results = operands[0]
            else:
                results = bind_primitive(eqn.primitive, *operands, **params)
            known.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
        return list(map(read, program.results))


class _BitsEvaluator(BoxEvaluator):
    def _read(self, atom: Any, box: Box) -> np.ndarray:
        """Evaluates nested maxima in a loop. There is one for each use of a tensor, too many to recurse through."""
        if not self._is_maximum(atom):
            return super()._read(atom, box)
        largest, pending = np.zeros([part.stop - part.start for part in box], _WORD), [atom]
        while pending:
            if self._is_maximum(term := pending.pop()):
                pending += self._producers[term].invars
            else:
                np.maximum(largest, self._read(term, box), out=largest)
        return largest

    def _is_maximum(self, atom: Any) -> bool:
        eqn = self._producers.get(atom) if isinstance(atom, core.Var) else None
        if eqn is None or eqn.primitive.name != "max":
            return False
        return all((x.aval.shape, x.aval.dtype) == (atom.aval.shape, _WORD) for x in eqn.invars)


def _in_whole_words(dtype: np.dtype) -> np.dtype:
    """`dtype`, widened to at least 32 bits."""
    if dtype.itemsize >= _WORD.itemsize:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)
