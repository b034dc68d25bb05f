"""Gives a jaxpr other types without tracing it again.

The type of every array names the mesh, and says which of its axes are manual. The loss is traced once, outside any
`shard_map`. To run inside one, its jaxpr needs the types that it would have had there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core, linear_util
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.jaxprs import Jaxpr, as_function, is_array_var
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import PyTree
from jaxdist._passes.options import PassOptions
from jaxdist._passes.rewrite import once_per_jaxpr, with_inner_jaxprs

_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"}  # the parameters that hold a custom derivative


def for_present_mesh(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    """The pass that moves a trace into the `shard_map` around the caller, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return jaxpr
    outside = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
    return _MeshChange(outside, mesh).jaxpr(jaxpr)


def with_types(
    jaxpr: Jaxpr,
    new_type: Callable[[Any], Any],
    new_equation: Callable[[core.JaxprEqn], core.JaxprEqn] | None = None,
) -> Jaxpr:
    """`jaxpr` with `new_type(aval)` for each array.

    Args:
        new_equation: Changes an equation's parameters to match. By default, the jaxprs among them get the new types.
    """

    @once_per_jaxpr
    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        new_var = functools.cache(lambda var: type(var)(new_type(var.aval)))
        constants = set(jaxpr.constvars)

        def retyped(atoms: Sequence[Any]) -> list[Any]:
            # A `jax.Ref` stays, since effects name it.
            return [
                new_var(x) if isinstance(x, core.Var) and is_array_var(x) and x not in constants else x for x in atoms
            ]

        eqns = (new_equation(eqn) if new_equation else with_inner_jaxprs(eqn, rebuild) for eqn in jaxpr.eqns)
        return jaxpr.replace(
            invars=retyped(jaxpr.invars),
            outvars=retyped(jaxpr.outvars),
            eqns=[eqn.replace(retyped(eqn.invars), retyped(eqn.outvars)) for eqn in eqns],
        )

    return rebuild(jaxpr)


class _MeshChange:
    """Replaces one mesh by another in a jaxpr, and in the custom derivatives that it calls."""

    def __init__(self, old: AbstractMesh, new: AbstractMesh) -> None:
        self._old, self._new = old, new
        self._new_type, self._new_context = functools.cache(self.changed), functools.cache(self._context)
        self.jaxpr = functools.cache(lambda jaxpr: with_types(jaxpr, self._new_type, self._equation))

    def changed(self, x: Any) -> Any:
        """A type, or a parameter of an equation, with the new mesh."""
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return self.jaxpr(x)
        if isinstance(x, NamedSharding):
            return x.update(mesh=self._new) if x.mesh == self._old else x
        if isinstance(x, jax.core.ShapedArray):
            return x.update(sharding=self.changed(x.sharding))
        if isinstance(x, SymbolicZero):
            return SymbolicZero(self.changed(x.aval))
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(self.changed, x))
        return x

    def _equation(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        params = {name: self.changed(param) for name, param in eqn.params.items()}
        # The rules of a custom derivative are Python functions that remember the old types. JAX calls them later.
        for name in params.keys() & _RULES if describe(eqn).has_custom_derivative else ():
            rule = functools.partial(self._backward_rule if name == "bwd" else self._forward_rule, params[name])
            params[name] = linear_util.wrap_init(rule, debug_info=params[name].debug_info)
        return eqn.replace(params=params, ctx=self._new_context(eqn.ctx))

    def _forward_rule(self, make_jaxpr: Any, *are_zero: bool) -> tuple[Any, ...]:
        with jax.sharding.use_abstract_mesh(self._old), kernel_calls.placeholders():
            jaxpr, *others = make_jaxpr.call_wrapped(*are_zero)
        return self.jaxpr(jaxpr), *others

    def _backward_rule(self, rule: Any, *arguments: Any) -> Any:
        """Traces the rule on the old mesh, and runs that trace on the new one."""
        back, traced_results = _MeshChange(self._new, self._old), []

        def on_arrays(*arrays: jax.Array) -> list[jax.Array]:
            traced_results.append(rule.call_wrapped(*_with_arrays(back.changed(arguments), arrays)))
            return _arrays_in(traced_results)

        old_types = [back.changed(jax.typeof(x)) for x in _arrays_in(arguments)]
        with jax.sharding.use_abstract_mesh(self._old), kernel_calls.placeholders():
            jaxpr = jax.make_jaxpr(on_arrays)(*old_types)
        return _with_arrays(traced_results[0], as_function(self.jaxpr(jaxpr))(*_arrays_in(arguments)))

    def _context(self, context: Any) -> Any:
        """An equation remembers the mesh in which it was traced, and JAX enters that whenever it runs the equation."""
        with context.manager:
            mesh = jax.sharding.get_abstract_mesh()
            with jax.sharding.use_abstract_mesh(self._new if mesh == self._old else mesh):
                return core.new_jaxpr_eqn([], [], core.primitives.copy_p, {}, core.no_effects).ctx


def _arrays_in(tree: PyTree) -> list[jax.Array]:
    """The leaves of a rule's arguments or results that are not symbolic zeros."""
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def _with_arrays(tree: PyTree, arrays: Sequence[jax.Array]) -> PyTree:
    supply = iter(arrays)
    return jax.tree.map(lambda x: next(supply) if isinstance(x, jax.Array) else x, tree)
