"""Whether a program is linear in some of its arguments, as a backward pass must be in its cotangents to be cut."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._analysis.interpreter import Interpreter
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.primitives import Kind, describe


class _Degree(enum.Enum):
    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def is_linear(jaxpr: Jaxpr, variable: Sequence[bool]) -> bool:
    """Whether every result is proved to be linear in the arguments that are `variable`, with no constant term."""
    results = _Degrees().run(jaxpr, [_Degree.LINEAR if flag else _Degree.CONSTANT for flag in variable])
    return {*results} <= {_Degree.ZERO, _Degree.LINEAR}


def linear_operands(eqn: core.JaxprEqn) -> list[Sequence[int]]:
    """Each set of operands in which `eqn` is linear, while all the others are held fixed."""
    count = len(eqn.invars)
    match describe(eqn).kind:
        case Kind.COPY | Kind.ADD | Kind.LINEAR:
            return [range(count)] if _keeps_numbers(eqn) else []
        case Kind.MULTIPLY:
            return [[0], [1]]
        case Kind.DIVIDE:
            return [[0]] if jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.inexact) else []  # type: ignore[attr-defined]
        case Kind.GATHER:
            return [[0]]
        case Kind.SELECT:
            return [range(1, count)]
        case Kind.SCATTER_ADD:
            return [[0, 2]]
    return {"scatter": [[0, 2]], "dynamic_update_slice": [[0, 1]]}.get(eqn.primitive.name, [])  # type: ignore[return-value]


def _keeps_numbers(eqn: Any) -> bool:
    """A cast to half precision is taken to, but not one to an integer or to eight bits."""
    if eqn.primitive.name != "convert_element_type":
        return True
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if jnp.issubdtype(new, jnp.inexact):
        return new.itemsize >= 2
    return jnp.issubdtype(old, jnp.integer) and jnp.issubdtype(new, jnp.integer) and new.itemsize >= old.itemsize


class _Degrees(Interpreter[_Degree]):
    def constant(self, aval: Any, value: Any) -> _Degree:
        is_zero = value is not None and not isinstance(value, jax.Array) and not np.any(value)
        return _Degree.ZERO if is_zero else _Degree.CONSTANT

    def join(self, first: _Degree, second: _Degree) -> _Degree:
        others = {first, second} - {_Degree.ZERO}
        return _Degree.OTHER if len(others) > 1 else next(iter(others), _Degree.ZERO)

    def apply(self, eqn: core.JaxprEqn, operands: list[_Degree]) -> list[_Degree]:
        if describe(eqn).is_one_to_one:
            return operands
        fixed = {_Degree.ZERO, _Degree.CONSTANT}
        for positions in linear_operands(eqn):
            inside = {operands[i] for i in positions}
            outside = {x for i, x in enumerate(operands) if i not in positions}
            if outside <= fixed and inside <= {_Degree.ZERO, _Degree.LINEAR}:
                return [_Degree.LINEAR if _Degree.LINEAR in inside else _Degree.ZERO] * len(eqn.outvars)
        return [_Degree.CONSTANT if {*operands} <= fixed else _Degree.OTHER] * len(eqn.outvars)

    def cond(self, eqn: core.JaxprEqn, predicate: _Degree, operands: list[_Degree]) -> list[_Degree]:
        is_fixed = predicate in (_Degree.ZERO, _Degree.CONSTANT)
        return super().cond(eqn, predicate, operands) if is_fixed else [_Degree.OTHER] * len(eqn.outvars)

    def while_loop(self, eqn: core.JaxprEqn, operands: list[_Degree]) -> list[_Degree]:
        carry = super().while_loop(eqn, operands)
        (predicate,) = self.run(eqn.params["cond_jaxpr"], operands[: eqn.params["cond_nconsts"]] + carry)
        return carry if predicate in (_Degree.ZERO, _Degree.CONSTANT) else [_Degree.OTHER] * len(carry)
