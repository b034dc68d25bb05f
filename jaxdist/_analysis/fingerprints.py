"""Tells whether two equations or jaxprs compute the same function, so that repeated layers can be recognized.

Where equality cannot be proved, they are taken to differ.
"""

import dataclasses
import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdist._analysis.derivatives import has_jaxs_own_rule
from jaxdist._analysis.jaxprs import Jaxpr, bind_primitive, shape_of, without_constants
from jaxdist._common.trees import floats, shapes_of, with_floats

# For each primitive, the parameters that JAX makes anew at every call, and that have no part in the forward pass.
_DERIVATIVES = {"custom_jvp_call": {"jvp_jaxpr_fun"}, "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"}}
_IGNORED = _DERIVATIVES | {"remat2": {"policy"}, "jit": {"name"}}


class Fingerprints:
    """Gives equations numbers, which are equal only if primitives, parameters, inner jaxprs and literals all are.

    A custom derivative is a Python function, of which the equation shows nothing. Layers may differ in that alone, as
    when each scales its gradient by a factor of its own, so the derivative is traced and compared too.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # Objects are remembered by their ids, and kept so that no other gets the same.
        self._known: dict[Hashable, tuple[Any, int]] = {}
        self._kept: list[Any] = []

    def short(self, description: Hashable) -> int:
        """A small number that stands for `description`. Equal descriptions get the same number."""
        return self._numbers.setdefault(description, len(self._numbers))

    def of_equation(self, eqn: core.JaxprEqn, derive: bool = True) -> int:
        """The fingerprint of `eqn`. With `derive`, its custom derivatives are compared too.

        Custom derivatives within those rules are not, since a rule often calls its own function.
        """
        # The copies of an inlined equation share its parameters, and so its fingerprint.
        if (key := (id(eqn.params), eqn.primitive, eqn.ctx, derive)) not in self._known:
            name = eqn.primitive.name
            params = {param: value for param, value in eqn.params.items() if param not in _IGNORED.get(name, ())}
            derivative = self._of_derivative(eqn) if derive and name in _DERIVATIVES else None
            number = self.short((eqn.primitive, self._of(params, derive), eqn.ctx, derivative))
            self._known[key] = eqn, number
        return self._known[key][1]

    def of_constant(self, constant: Any, dtype: Any) -> Hashable:
        if isinstance(constant, jax.Array):  # It may be a tracer, or live on another host.
            return self._identity(constant)
        array = np.asarray(constant, dtype)
        return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()

    def of_jaxpr(self, closed: Jaxpr, derive: bool) -> int:
        if (id(closed), derive) not in self._known:
            jaxpr, constants = without_constants(closed)
            variables = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
            numbers = {var: number for number, var in enumerate(variables)}

            def atom(x: Any) -> Hashable:
                return numbers[x] if isinstance(x, core.Var) else self.of_constant(x.val, x.aval.dtype)

            description = (
                tuple((shape_of(var), getattr(var.aval, "dtype", None)) for var in variables),
                self._of(list(constants), derive),
                tuple((self.of_equation(eqn, derive), *map(atom, eqn.invars)) for eqn in jaxpr.eqns),
                tuple(map(atom, jaxpr.outvars)),
            )
            self._known[id(closed), derive] = closed, self.short(description)
        return self._known[id(closed), derive][1]

    def _of_derivative(self, eqn: core.JaxprEqn) -> Hashable:
        if has_jaxs_own_rule(eqn):  # The rule follows from the function, so it need not be traced.
            return eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info

        def both_passes(constants: list[jax.Array], operands: list[jax.Array], cotangents: list[jax.Array]) -> Any:
            def forward(inexact: list[jax.Array]) -> list[jax.Array]:
                return floats(bind_primitive(eqn.primitive, *constants, *with_floats(operands, inexact), **eqn.params))

            results, pullback = jax.vjp(forward, floats(operands))
            return results, pullback(cotangents)

        shapes, count = shapes_of([var.aval for var in eqn.invars]), eqn.params["num_consts"]
        results = floats(shapes_of([var.aval for var in eqn.outvars]))
        try:
            with eqn.ctx.manager:
                derivative = jax.make_jaxpr(both_passes)(shapes[:count], shapes[count:], results)
            return self.of_jaxpr(derivative, derive=False)
        except Exception:  # A derivative that is never taken may fail in any way.
            return self._identity(eqn.params)

    def _of(self, param: Any, derive: bool) -> Hashable:
        if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
            return "jaxpr", self.of_jaxpr(param, derive)
        if isinstance(param, Mapping):
            return tuple((key, self._of(value, derive)) for key, value in param.items())
        if isinstance(param, tuple | list):
            return tuple(self._of(entry, derive) for entry in param)
        if isinstance(param, np.ndarray | jax.Array):
            return self.of_constant(param, param.dtype)
        if dataclasses.is_dataclass(param) and not isinstance(param, type):  # A kernel's grid holds jaxprs.
            fields = (getattr(param, field.name) for field in dataclasses.fields(param) if field.compare)
            return type(param), *(self._of(value, derive) for value in fields)
        try:
            hash(param)
        except TypeError:
            return self._identity(param)
        return type(param).__name__, param  # The type tells 1 from 1.0 and from True.

    def _identity(self, x: Any) -> Hashable:
        self._kept.append(x)
        return "object", id(x)


def are_alike(first: Jaxpr, second: Jaxpr) -> bool:
    fingerprints = Fingerprints()
    return first is second or fingerprints.of_jaxpr(first, True) == fingerprints.of_jaxpr(second, True)
