"""Helpers for reading jaxprs: their nested equations, source lines, mesh axes and effects.

`Interpreter` is the base of most analyses. It runs a jaxpr on abstract values, called facts, in place of arrays.
"""

import abc
import contextlib
import itertools
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import PyTree, shapes_of

# A jaxpr with or without its constants. In jax 0.10 these are two classes.
Jaxpr: TypeAlias = Any
T = TypeVar("T")


_NEWER_RULES = "jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3", "jax_scan3"


@contextlib.contextmanager
def classic_rules() -> Iterator[None]:
    """A context in which custom derivatives, `jax.checkpoint` and scans trace to primitives that we can analyse.

    JAX has settings that trace them to opaque objects of its own instead. Both forms compute the same.
    """
    enabled = [name for name in _NEWER_RULES if getattr(jax.config, name, False)]
    try:
        for name in enabled:
            jax.config.update(name, False)
        yield
    finally:
        for name in enabled:
            jax.config.update(name, True)


def trace_for_analysis(fn: Callable[[PyTree], Any], argument: PyTree, mesh: AbstractMesh, *, axis: str) -> Jaxpr:
    """The jaxpr of `fn`, which may name `axis`, for a single worker. It is not to be run."""
    with jax.sharding.use_abstract_mesh(mesh), kernel_calls.placeholders():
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


def with_inner(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """The equation itself, and all those in the jaxprs that it holds."""
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from equations(jaxpr)


def body_of(call: core.JaxprEqn) -> Jaxpr:
    """The jaxpr that a call runs. For one of the library's fused kernels, that is its formula in plain JAX."""
    return next(call.params[name] for name in ("jaxpr", "call_jaxpr", "call", "formula") if name in call.params)


def is_remat(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is a call of `jax.checkpoint`."""
    return eqn.primitive.name == "remat2"


def without_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr of either class as an open one, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def source_of(eqn: core.JaxprEqn) -> str:
    """The file, line and function that an equation came from."""
    return source_info_util.summarize(eqn.source_info)


def users_line(eqn: core.JaxprEqn) -> str:
    """Where an equation came from, and if that is in a library, the line of the user's own code that has called it."""
    source, caller = source_of(eqn), users_frame(eqn)
    if source.startswith(caller):
        return source
    return f"{caller}, in {source}" if source else caller


def users_frame(eqn: core.JaxprEqn) -> str:
    """The innermost file and line of the user's own code that led to `eqn`.

    It is empty for an equation that a library has traced under a `jit` of its own.
    """
    libraries = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    return next(
        (f"{x.file_name}:{x.line_num}" for x in frames if not x.file_name.startswith((*libraries, "<frozen"))), ""
    )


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
    """Whether `var` stands for an array, and not for a `jax.Ref` or a token."""
    return isinstance(var.aval, jax.core.ShapedArray)


def with_axes(axes: Sequence[tuple[str, int]], fn: Callable[[], T]) -> T:
    """`fn()`, whose traces may name these axes. JAX has no other public way to bind one without mapping anything."""
    results: list[T] = []
    jax.make_jaxpr(lambda: results.append(fn()), axis_env=axes)()
    return results[0]


def as_in_body_of(shard_map: core.JaxprEqn, fn: Callable[[], T]) -> T:
    """Calls `fn()` as if in the body of `shard_map`: with its manual axes bound, and its `check_vma`."""
    results: list[T] = []
    options = {name: shard_map.params[name] for name in ("mesh", "check_vma")}
    options["axis_names"] = manual_axes(shard_map)
    jax.eval_shape(jax.shard_map(lambda: results.append(fn()), in_specs=(), out_specs=None, **options))
    return results[0]


def has_effects(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` must run even if nothing needs its results, as a print must. Naming an axis does not count."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def is_ordered(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` has an effect that must keep its place among the others."""
    return any(type(effect).__name__.startswith("Ordered") for effect in eqn.effects)


Fact = TypeVar("Fact")


class ScanOperands(NamedTuple, Generic[Fact]):
    constants: list[Fact]
    carry: list[Fact]
    scanned: list[Fact]


class Interpreter(abc.ABC, Generic[Fact]):
    """An abstract interpreter, which computes a fact about each array of a jaxpr.

    This class handles calls, branches and loops. A subclass says what a fact is, and what an operation does to it.
    """

    @abc.abstractmethod
    def constant(self, aval: Any, value: Any) -> Fact:
        """The fact about a literal or a captured array. `value` is None where the jaxpr does not hold it."""

    @abc.abstractmethod
    def apply(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        """The facts about the results of an equation that is not entered."""

    @abc.abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact about an array that may be either of two. Repeated joins must converge, or loops never settle."""

    def run(self, jaxpr: Jaxpr, arguments: Sequence[Fact]) -> list[Fact]:
        """The facts about the results of `jaxpr`. A jaxpr that several layers share is run once for each."""
        known = self.facts(jaxpr, arguments)
        return [self._read(atom, known) for atom in without_constants(jaxpr)[0].outvars]

    def facts(self, closed: Jaxpr, arguments: Sequence[Fact]) -> dict[core.Var, Fact]:
        """The fact about each variable of the jaxpr."""
        jaxpr, constants = without_constants(closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {var: self.constant(var.aval, x) for var, x in itertools.zip_longest(jaxpr.constvars, constants)}
        for eqn in jaxpr.eqns:
            results = self.equation(eqn, [self._read(atom, known) for atom in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
        return known

    def _read(self, atom: Any, known: dict[core.Var, Fact]) -> Fact:
        return self.constant(atom.aval, atom.val) if isinstance(atom, core.Literal) else known[atom]

    def equation(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        match describe(eqn).kind:
            case Kind.CALL:
                return self.run(next(core.jaxprs_in_params(eqn.params)), operands)
            case Kind.COND:
                return self.cond(eqn, operands[0], operands[1:])
            case Kind.WHILE:
                return self.while_loop(eqn, operands)
            case Kind.SCAN:
                return self.scan(eqn, scan_operands(eqn, operands))
            case Kind.SHARD_MAP:
                return self.shard_map(eqn, operands)
        return self.apply(eqn, operands)

    def cond(self, eqn: core.JaxprEqn, predicate: Fact, operands: list[Fact]) -> list[Fact]:
        results, *others = (self.run(branch, operands) for branch in eqn.params["branches"])
        for other in others:
            results = list(map(self.join, results, other))
        return results

    def while_loop(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        body_operands, body_constants = operands[eqn.params["cond_nconsts"] :], eqn.params["body_nconsts"]
        constants, carry = body_operands[:body_constants], body_operands[body_constants:]
        return self.until_settled(lambda carry: self.run(eqn.params["body_jaxpr"], constants + carry), carry)

    def scan(self, eqn: core.JaxprEqn, operands: ScanOperands[Fact]) -> list[Fact]:
        constants, carry, scanned = operands
        return self.until_settled(lambda carry: self.run(eqn.params["jaxpr"], constants + carry + scanned), carry)

    def shard_map(self, eqn: core.JaxprEqn, operands: list[Fact]) -> list[Fact]:
        return self.run(eqn.params["jaxpr"], operands)

    def until_settled(self, body: Callable[[list[Fact]], list[Fact]], carry: list[Fact]) -> list[Fact]:
        """Repeats `body`, whose first results are the next carry, until the facts hold for any number of repeats."""
        while True:
            results = body(carry)
            joined = list(map(self.join, carry, results))
            if joined == carry:
                return carry + results[len(carry) :]
            carry = joined


def scan_operands(eqn: core.JaxprEqn, operands: list[Fact]) -> ScanOperands[Fact]:
    """`operands`, which has an entry for each operand of the scan `eqn`, as constants, carry and scanned arrays."""
    # JAX's releases describe a scan's operands differently, but in all of them only the scanned ones lose a dim.
    body = eqn.params["jaxpr"].jaxpr
    unscanned = sum(shape_of(a) == shape_of(b) for a, b in zip(eqn.invars, body.invars, strict=True))
    carried = sum(shape_of(a) == shape_of(b) for a, b in zip(eqn.outvars, body.outvars, strict=True))
    constants = unscanned - carried
    return ScanOperands(operands[:constants], operands[constants:unscanned], operands[unscanned:])


def variables_in(atoms: Sequence[Any]) -> list[core.Var]:
    """The `atoms` that are variables and not literals."""
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def operands_of(eqns: Iterable[core.JaxprEqn]) -> list[core.Var]:
    """The variables that these equations take."""
    return [atom for eqn in eqns for atom in eqn.invars if isinstance(atom, core.Var)]


def results_of(eqns: Iterable[core.JaxprEqn]) -> list[core.Var]:
    return [var for eqn in eqns for var in eqn.outvars]
