"""Finds quantized weights in a program, and the equations that widen them to floats."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import shape_of, variables_in, with_inner
from jaxdist._analysis.primitives import describe


class Origin(enum.IntEnum):
    """What an array is made of. A result has the last of these that any of its operands has."""

    WEIGHTS = 0  # weights in floats, such as scales, and constants
    STORED = 1  # a quantized weight as the state has it, or one layer of such a stack
    WIDENED = 2  # computed from those
    BATCH = 3  # anything else


def is_quantized(aval: Any) -> bool:
    """Whether an array is a matrix, or a stack of them, of numbers with at most 8 bits."""
    is_number = isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.number)
    return is_number and aval.dtype.itemsize == 1 and aval.ndim > 1


def origins_of_arguments(avals: Sequence[Any], weights: int) -> list[Origin]:
    """The origins of a loss's arguments, of which the first are `weights`."""
    of_weights = [Origin.STORED if is_quantized(aval) else Origin.WEIGHTS for aval in avals[:weights]]
    return of_weights + [Origin.BATCH] * (len(avals) - weights)


class Origins:
    """The origin of each array of a program."""

    def __init__(self, flat: Flat, arguments: Sequence[Origin]) -> None:
        self._flat, self._known = flat, dict(zip(flat.arguments, arguments, strict=True))
        self._sources = {*flat.arguments, *flat.constants}
        for eqn in flat.eqns:
            operands = list(map(self.of, eqn.invars))
            if _takes_a_layer(eqn) and eqn.invars[0] in self._sources:
                self._sources.update(eqn.outvars)
                origin = operands[0]
            elif any(x.effects or (describe(x).is_costly and not describe(x).is_matmul) for x in with_inner(eqn)):
                origin = Origin.BATCH
            else:
                origin = max(operands, default=Origin.WEIGHTS)
                origin = Origin.WIDENED if origin is Origin.STORED else origin
            self._known |= dict.fromkeys(eqn.outvars, origin)

    def of(self, atom: Any) -> Origin:
        return self._known.get(atom, Origin.WEIGHTS) if isinstance(atom, core.Var) else Origin.WEIGHTS

    def is_quantized(self, atom: Any) -> bool:
        return self.of(atom) in (Origin.STORED, Origin.WIDENED)

    def widening(self, atoms: Sequence[Any]) -> list[Any]:
        """The equations that make the quantized weights among `atoms` from the arrays that are stored."""
        return self._flat.equations_for(filter(self.is_quantized, atoms), given=self._sources)


def _takes_a_layer(eqn: Any) -> bool:
    """Whether `eqn` takes a part of an array along its first dim, or drops that dim when it has one entry."""
    if eqn.primitive.name not in ("slice", "dynamic_slice", "squeeze", "unstack") or not variables_in(eqn.invars[:1]):
        return False
    return shape_of(eqn.invars[0])[1:] in (shape_of(eqn.outvars[0]), shape_of(eqn.outvars[0])[1:])
