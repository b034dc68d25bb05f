"""Reading a jaxpr: every equation in it, however deep, and what each says about mesh axes."""

import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import PyTree, shapes_of

# A jaxpr with or without its constants. In jax 0.10 these are two classes.
Jaxpr: TypeAlias = Any
T = TypeVar("T")


def trace_to_read(fn: Callable[[PyTree], Any], argument: PyTree, mesh: AbstractMesh, *, axis: str) -> Jaxpr:
    """The jaxpr of `fn`, which may name `axis`, for a single worker. It is not to be run."""
    with jax.sharding.use_abstract_mesh(mesh), kernel_calls.reading():
        return jax.make_jaxpr(fn, axis_env=[(axis, 1)])(shapes_of(argument))


def counted_equations(
    jaxpr: Jaxpr, *, enter: Callable[[core.JaxprEqn], bool] = lambda eqn: True, runs: int = 1
) -> Iterator[tuple[core.JaxprEqn, int]]:
    """Each equation with the number of times that the scans around it run it.

    Args:
        enter: Says of an equation whether to look into the jaxprs that it holds.
    """
    for eqn in jaxpr.eqns:
        yield eqn, runs
        inner_runs = runs * eqn.params["length"] if describe(eqn).kind is Kind.SCAN else runs
        for inner in core.jaxprs_in_params(eqn.params) if enter(eqn) else ():
            yield from counted_equations(inner, enter=enter, runs=inner_runs)


def equations(jaxpr: Jaxpr, *, enter: Callable[[core.JaxprEqn], bool] = lambda eqn: True) -> Iterator[core.JaxprEqn]:
    return (eqn for eqn, _ in counted_equations(jaxpr, enter=enter))


def without_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr of either class as an open one, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def source_of(eqn: core.JaxprEqn) -> str:
    """The file, line and function that an equation came from."""
    return source_info_util.summarize(eqn.source_info)


def users_line(eqn: core.JaxprEqn) -> str:
    """Where an equation came from, and if that is in a library, the line of the user's own code that has called it."""
    libraries = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    own = (f"{x.file_name}:{x.line_num}" for x in frames if not x.file_name.startswith((*libraries, "<frozen")))
    source, caller = source_of(eqn), next(own, "")
    return source if source.startswith(caller) else f"{caller}, in {source}" if source else caller


def shape_of(var: Any) -> tuple[int, ...]:
    """The shape of a variable or a literal. A token has none."""
    return getattr(var.aval, "shape", ())


def named_axes(eqn: core.JaxprEqn) -> tuple[str, ...]:
    """The axes that a collective or an `axis_index` acts on."""
    primitive = describe(eqn)
    if primitive.collective is None and primitive.kind is not Kind.AXIS_INDEX:
        return ()
    return tuple(jax.tree.leaves(eqn.params.get("axes", eqn.params.get("axis_name"))))


def communicates_over(eqn: core.JaxprEqn, axis: str) -> bool:
    return describe(eqn).collective is not None and axis in named_axes(eqn)


def manual_axes(eqn: core.JaxprEqn) -> frozenset[str]:
    """The axes that a `shard_map` binds for its body. Any other equation binds none."""
    return eqn.params["newly_manual_axes"] if describe(eqn).kind is Kind.SHARD_MAP else frozenset()


def collectives_over(jaxpr: Jaxpr, axis: str) -> Iterator[core.JaxprEqn]:
    """The collectives over `axis` as it is bound outside `jaxpr`, so not those in a `shard_map` that binds it anew."""
    inside = equations(jaxpr, enter=lambda eqn: axis not in manual_axes(eqn))
    return (eqn for eqn in inside if communicates_over(eqn, axis))


def as_function(jaxpr: Jaxpr) -> Callable[..., list[jax.Array]]:
    """A function from the arguments of `jaxpr` to the list of its results."""
    return core.jaxpr_as_fun(jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ()))


def bind_primitive(primitive: core.Primitive, /, *operands: jax.Array, **params: Any) -> Any:
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else results


def is_array_var(var: Any) -> bool:
    """Whether it stands for an array, and not for a `jax.Ref` or a token."""
    return isinstance(var.aval, jax.core.ShapedArray)


def with_axes(axes: Sequence[tuple[str, int]], fn: Callable[[], T]) -> T:
    """`fn()`, whose traces may name these axes. JAX has no other public way to bind one without mapping anything."""
    results: list[T] = []
    jax.make_jaxpr(lambda: results.append(fn()), axis_env=axes)()
    return results[0]


def as_in_body_of(shard_map: core.JaxprEqn, fn: Callable[[], T]) -> T:
    """`fn()`, whose traces have the axes and the checks of that body."""
    results: list[T] = []
    options: Any = {name: shard_map.params[name] for name in ("mesh", "check_vma")} | {
        "axis_names": manual_axes(shard_map)
    }
    jax.eval_shape(jax.shard_map(lambda: results.append(fn()), in_specs=(), out_specs=None, **options))
    return results[0]


def has_effects(eqn: core.JaxprEqn) -> bool:
    """Whether it must run even if nothing needs its results, as a print must. Naming an axis does not count."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
