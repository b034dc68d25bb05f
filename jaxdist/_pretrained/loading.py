"""Loads the boxes of a `convert` that computes, as quantization does, and reads each tensor only once for that.

Moves and arithmetic entry by entry are done for one box at a time. Anything else needs whole tensors. All that is
computed from such a tensor, as its codes and its scales are, is then computed together, and kept until it is loaded.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import bind_primitive, operands_of, shape_of, variables_in
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import is_key
from jaxdist._pretrained.boxes import BoxEvaluator, Reader, only_moves
from jaxdist._pretrained.files import Box, full_box


class Loader(BoxEvaluator):
    """Expects to be asked for the results in their order. In any other, it computes some arrays again."""

    def __init__(self, program: Flat, arguments: Sequence[Reader]) -> None:
        super().__init__(program, arguments)
        self._from_whole: set[core.Var] = set()  # the arrays that follow from an operation on whole tensors
        for eqn in program.eqns:
            is_by_box = only_moves(eqn) or describe(eqn).is_elementwise
            if not is_by_box or not self._from_whole.isdisjoint(variables_in(eqn.invars)):
                self._from_whole.update(eqn.outvars)
        # For each array that is kept whole, the position of the last result that is cut out of it.
        self._last_use = {var: i for i, result in enumerate(program.results) for var in self._kept_for(result)}
        self._computed_from = collections.defaultdict(list)
        for var in self._last_use:
            for tensor in self._tensors_for(var):
                self._computed_from[tensor].append(var)
        self._kept: dict[core.Var, Any] = {}
        self._position = 0

    def result(self, position: int, box: Box) -> np.ndarray:
        self._position = position
        self._kept = {var: x for var, x in self._kept.items() if self._last_use[var] >= position}
        return super().result(position, box)

    def _kept_for(self, atom: Any) -> list[core.Var]:
        """The computed arrays of which `atom` is only a rearrangement."""
        if not isinstance(atom, core.Var) or atom not in self._from_whole:
            return []
        eqn = self._program.maker(atom)
        return [var for x in eqn.invars for var in self._kept_for(x)] if only_moves(eqn) else [atom]

    def _tensors_for(self, var: core.Var) -> list[core.Var]:
        return [x for x in self._program.needed_for([var]) if x in self._readers]

    def _read(self, atom: Any, box: Box) -> np.ndarray:
        eqn = self._program.maker(atom)
        if eqn and atom in self._last_use:
            if atom not in self._kept:
                self._compute_with(atom)
            return self._kept[atom][box] if is_key(atom.aval) else np.asarray(self._kept[atom][box])
        if eqn and describe(eqn).is_elementwise and eqn.primitive.name != "convert_element_type":
            operands = [self._read(x, _broadcast_box(box, shape_of(x))) for x in eqn.invars]
            with jax.set_mesh(None):
                result = bind_primitive(eqn.primitive, *operands, **eqn.params)  # type: ignore[arg-type]
            return result if is_key(result) else np.asarray(result)
        return super()._read(atom, box)

    def _compute_with(self, var: core.Var) -> None:
        """Computes `var`, and the arrays for later results that come from the same tensors."""
        related = (other for tensor in self._tensors_for(var) for other in self._computed_from[tensor])
        wanted = {var, *(x for x in related if self._last_use[x] >= self._position and x not in self._kept)}
        eqns, values = self._program.equations_for(wanted), dict[Any, Any]()
        uses_left = collections.Counter(operands_of(eqns))

        def take(atom: Any) -> Any:
            if not isinstance(atom, core.Var):
                return self._read(atom, ())
            if atom not in values:  # a tensor or a constant
                values[atom] = self._read(atom, full_box(shape_of(atom)))
            uses_left[atom] -= 1
            return values[atom] if uses_left[atom] or atom in wanted else values.pop(atom)

        with jax.set_mesh(None):
            for eqn in eqns:
                results = bind_primitive(eqn.primitive, *map(take, eqn.invars), **eqn.params)
                values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
        self._kept |= {x: values[x] if is_key(x.aval) else np.asarray(values[x]) for x in wanted}


def _broadcast_box(box: Box, shape: tuple[int, ...]) -> Box:
    """What a `box` of the result needs of an operand, which may be a scalar or have dims of length 1."""
    return tuple(part if length > 1 else slice(0, 1) for part, length in zip(box, shape, strict=False))
