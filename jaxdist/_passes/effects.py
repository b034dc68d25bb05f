"""Lets a program on several devices have the effects that JAX allows it only on one.

An ordered print becomes an ordered `io_callback`. A `jax.Ref` that lives on other devices gets a copy on the plan's.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.experimental import io_callback
from jax.extend import core
from jax.sharding import Mesh, NamedSharding

from jaxdist._analysis.jaxprs import Jaxpr, as_function, bind_primitive, is_ordered
from jaxdist._analysis.trace import Trace
from jaxdist._common.signatures import Signature, is_array
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._passes.rewrite import equation_for, once_per_jaxpr, with_inner_jaxprs

T = TypeVar("T")


class Effects:
    """Adapts the effects of the loss that has this `trace` to the `mesh`. Most losses have none."""

    def __init__(self, trace: Trace, mesh: Mesh, *, is_differentiated: bool) -> None:
        prints = filter(_is_ordered_print, trace.all_equations(differentiated=is_differentiated))
        self._print = next(prints, None) if mesh.size > 1 else None
        self._everywhere = NamedSharding(mesh, jax.P())
        refs = (x for x in trace.jaxpr.consts if isinstance(x, jax.Ref) and not isinstance(x, jax.core.Tracer))
        with jax.core.eval_context():
            elsewhere = (ref for ref in refs if ref[...].sharding.device_set != self._everywhere.device_set)
            self._copies = [(ref, jax.new_ref(jax.device_put(ref[...], self._everywhere))) for ref in elsewhere]

    def on_all_devices(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, which runs the loss, with its effects rewritten. Run the compiled result through `call`."""

        def rewritten(*args: PyTree) -> PyTree:
            signature, arrays = Signature.of(args), list(filter(is_array, jax.tree.leaves(args)))
            jaxpr, out = jax.make_jaxpr(lambda arrays: fn(*signature.fill(arrays)), return_shape=True)(arrays)
            copies = {id(ref): copy for ref, copy in self._copies}
            jaxpr = jaxpr.replace(consts=[copies.get(id(x), x) for x in jaxpr.consts])
            jaxpr = _with_callbacks(jaxpr, self._print) if self._print else jaxpr
            return with_leaves(out, as_function(jaxpr)(*arrays))

        return rewritten if self._print or self._copies else fn

    def call(self, program: Callable[..., T], *args: Any) -> T:
        """Runs `program(*args)`. The user's refs are copied to the mesh before, and updated from the copies after."""
        for ref, copy in self._copies:
            copy[...] = jax.device_put(ref[...], self._everywhere)
        results = program(*args)
        for ref, copy in self._copies:
            ref[...] = jax.device_put(copy[...].addressable_data(0), ref[...].sharding)
        return results


def _with_callbacks(closed: Jaxpr, a_print: core.JaxprEqn) -> Jaxpr:
    """`closed` with each ordered print as an `io_callback`. `a_print` is any of them, and shows their effect."""
    old, new = frozenset(a_print.effects), frozenset(_as_callback(a_print).effects)

    def renewed(effects: Any) -> Any:
        return effects if old.isdisjoint(effects) else (effects - old) | new

    @once_per_jaxpr
    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns = (_as_callback(eqn) if _is_ordered_print(eqn) else with_inner_jaxprs(eqn, rebuild) for eqn in jaxpr.eqns)
        return jaxpr.replace(eqns=[x.replace(effects=renewed(x.effects)) for x in eqns], effects=renewed(jaxpr.effects))

    return rebuild(closed)


def _is_ordered_print(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("debug_print", "debug_callback") and is_ordered(eqn)


def _as_callback(eqn: core.JaxprEqn) -> core.JaxprEqn:
    def on_host(*operands: Any) -> None:
        bind_primitive(eqn.primitive, *operands, **eqn.params)

    return equation_for(functools.partial(io_callback, on_host, None, ordered=True), eqn.invars, eqn)
