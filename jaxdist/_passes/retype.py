"""Gives a jaxpr other types without tracing it again.

The type of every array names the mesh, and says which of its axes are manual. The loss is traced once, outside any
`shard_map`. To run inside one, its jaxpr needs the types that it would have had there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxdist._analysis.jaxprs import Jaxpr, is_array_var
from jaxdist._passes.options import PassOptions
from jaxdist._passes.rewrite import once_per_jaxpr, with_inner_jaxprs


def for_present_mesh(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    """The pass that moves a trace into the `shard_map` around the caller, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return _MeshChange(mesh).jaxpr(jaxpr) if mesh.manual_axes else jaxpr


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
    """Replaces a mesh whose axes are all the compiler's by `new`, which is the same mesh with manual axes."""

    def __init__(self, new: AbstractMesh) -> None:
        self._old, self._new = new.update_axis_types(dict.fromkeys(new.axis_names, AxisType.Auto)), new
        self.jaxpr = functools.cache(lambda jaxpr: with_types(jaxpr, new_type, self._equation))
        new_type, self._context = functools.cache(self._param), functools.cache(self._new_context)

    def _equation(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        params = {name: self._param(param) for name, param in eqn.params.items()}
        for name in params.keys() & {"jvp_jaxpr_fun", "fwd_jaxpr_thunk"}:
            params[name] = self._rule(eqn, params[name])
        return eqn.replace(params=params, ctx=self._context(eqn.ctx))

    def _param(self, x: Any) -> Any:
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return self.jaxpr(x)
        if isinstance(x, NamedSharding):
            return x.update(mesh=self._new) if x.mesh == self._old else x
        if isinstance(x, jax.core.ShapedArray):
            return x.update(sharding=self._param(x.sharding))
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(self._param, x))
        return x

    def _rule(self, eqn: core.JaxprEqn, thunk: Any) -> Any:
        """JAX traces a custom derivative only when it needs it. That jaxpr then gets the new types too."""

        def retyped(*zeros: bool) -> tuple[Any, ...]:
            with jax.sharding.use_abstract_mesh(self._old):
                jaxpr, *others = thunk.call_wrapped(*zeros)
            return self.jaxpr(jaxpr), *others

        return linear_util.wrap_init(retyped, debug_info=thunk.debug_info)

    def _new_context(self, context: Any) -> Any:
        """An equation remembers the mesh in which it was traced, and JAX enters that whenever it runs the equation."""
        with context.manager:
            mesh = jax.sharding.get_abstract_mesh()
            with jax.sharding.use_abstract_mesh(self._new if mesh == self._old else mesh):
                return core.new_jaxpr_eqn([], [], core.primitives.copy_p, {}, core.no_effects).ctx
