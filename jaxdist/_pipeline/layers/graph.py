"""A flat jaxpr that can grow, with what is needed to compare its layers.

It knows which inputs of the loss each value depends on, and gives each equation a fingerprint, which is equal for
equations that compute the same function.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend import core

from jaxdist._analysis.fingerprints import Fingerprints
from jaxdist._analysis.flat import Flat, Piece, renamed, with_operands_renamed
from jaxdist._analysis.jaxprs import shape_of, source_of
from jaxdist._passes.rewrite import copy_of

WEIGHT_FIELDS = frozenset(["params", "variables", "frozen"])

Value: TypeAlias = Any  # a variable. In a graph, literals are variables too, so that every value can be a key.
Eqn: TypeAlias = Any


class NoPartitionError(ValueError):
    """The loss has no layers that a pipeline could run. The message says why, in a clause."""


class Graph(Flat):
    """A program that grows one equation at a time.

    Attributes:
        names: The path of each argument, such as `"params/blocks/0/w"`.
        fields: For each value, the inputs of the loss that it depends on, such as `"params"` and `"batch"`.
    """

    def __init__(self, arguments: Mapping[Value, tuple[str, str]], fingerprints: Fingerprints) -> None:
        """`arguments` has the field of each argument, and its path within that."""
        super().__init__(list(arguments), {}, [], [])
        self.names = {var: f"{field}/{path}".rstrip("/") for var, (field, path) in arguments.items()}
        self.fields = {var: frozenset([field]) for var, (field, _) in arguments.items()}
        self._fingerprints = fingerprints
        self.fingerprint = functools.cache(self._fingerprint)
        self._constant_vars: dict[Hashable, Value] = {}
        self._traced: dict[Hashable, Eqn] = {}

    def value_of(self, constant: Any, aval: Any = None) -> Value:
        """The variable for a constant. Equal constants get the same one, so a mask that each layer builds is shared."""
        aval = jax.typeof(constant) if aval is None else aval
        key = self._fingerprints.of_constant(constant, aval.dtype)
        if key not in self._constant_vars:
            var = self._constant_vars[key] = core.Var(aval)
            self.constants[var], self.fields[var] = constant, frozenset()
        return self._constant_vars[key]

    def add(self, eqn: Eqn) -> list[Value]:
        """Appends an equation, and returns its results."""
        self.append(eqn)
        self.fields |= dict.fromkeys(eqn.outvars, frozenset().union(*map(self.fields.__getitem__, eqn.invars)))
        return eqn.outvars

    def call(self, fn: Callable[..., jax.Array], operands: Sequence[Value], *settings: Hashable) -> Eqn:
        """A new equation for `fn(*operands, *settings)`. It is not added yet."""
        key = fn, settings, *(var.aval for var in operands)
        if key not in self._traced:
            one_equation = fn if fn is stack else jax.jit(functools.wraps(fn)(lambda *xs: fn(*xs, *settings)))
            (self._traced[key],) = jax.make_jaxpr(one_equation)(*(var.aval for var in operands)).eqns
        return copy_of(self._traced[key], operands, self._traced[key])

    def add_call(self, fn: Callable[..., jax.Array], operands: Sequence[Value], *settings: Hashable) -> Value:
        return self.add(self.call(fn, operands, *settings))[0]

    def operands(self, eqn: Eqn) -> list[Value]:
        """The operands of `eqn`, looking through `stop_gradient`, so that layers which differ only in that match."""
        return list(map(self._before_stop, eqn.invars))

    def _before_stop(self, value: Value) -> Value:
        while is_primitive(maker := self.maker(value), "stop_gradient"):
            value = maker.invars[0]
        return value

    def _fingerprint(self, eqn: Eqn) -> int:
        """A number that is equal for equations that compute the same function, derivatives included."""
        return self._fingerprints.short((self._fingerprints.of_equation(eqn), *map(type_of, eqn.invars)))

    def is_of_weights(self, value: Value) -> bool:
        """Whether `value` is computed from the model's weights alone."""
        return bool(self.fields[value]) and self.fields[value] <= WEIGHT_FIELDS

    def is_on_host(self, value: Value) -> bool:
        """Whether `value` is a constant that can be read without asking a device."""
        return value in self.constants and not isinstance(self.constants[value], jax.Array)

    def origin(self, value: Value) -> str:
        """Where a value comes from, in words."""
        return described(maker) if (maker := self.maker(value)) else self.names.get(value, "a constant")

    def program(self, eqns: Sequence[Eqn], results: Sequence[Value]) -> Piece:
        """These equations as a jaxpr that holds its own constants."""
        scalars = (var for var in self.constants if self.is_on_host(var) and not shape_of(var))
        literals = {var: core.Literal(self.constants[var], var.aval) for var in scalars}
        piece = self.piece_of([with_operands_renamed(eqn, literals) for eqn in eqns], renamed(results, literals))
        constants = {var: self.constants[var] for var in piece.takes if var in self.constants}
        takes = [var for var in piece.takes if var not in constants]
        return Piece(Flat(takes, constants, piece.jaxpr.eqns, piece.jaxpr.outvars).closed(), takes)


def is_primitive(eqn: Eqn | None, name: str) -> bool:
    return eqn is not None and eqn.primitive.name == name


def name_of_operation(eqn: Eqn) -> str:
    return eqn.params.get("name") or eqn.primitive.name


def described(eqn: Eqn) -> str:
    return f"{name_of_operation(eqn)} at {source_of(eqn)}"


def type_of(value: Value) -> tuple[tuple[int, ...], Any]:
    return value.aval.shape, value.aval.dtype


def new_like(value: Value) -> Value:
    return core.Var(value.aval)


def take_row(x: jax.Array, index: Any, dim: int = 0) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, dim, keepdims=False)


def stack(*rows: jax.Array) -> jax.Array:
    return lax.stack(rows)
