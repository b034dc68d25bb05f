"""Questions about derivatives: what is linear, where gradients flow, and what a custom derivative computes.

A batch can be split only if the backward pass keeps the examples apart too. So the rules of each `custom_jvp` and
`custom_vjp` are traced to jaxprs here, for the other analyses to read.
"""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import (
    Interpreter,
    Jaxpr,
    bind_primitive,
    communicates_over,
    equations,
    is_array_var,
    without_constants,
)
from jaxdist._analysis.primitives import Kind, describe


class _Degree(enum.Enum):
    """How an array depends on the arguments in which a jaxpr should be linear."""

    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def is_linear(jaxpr: Jaxpr, variable: Sequence[bool]) -> bool:
    """Whether every result is proved to be linear in the arguments that are `variable`, with no constant term."""
    results = _Degrees().run(jaxpr, [_Degree.LINEAR if flag else _Degree.CONSTANT for flag in variable])
    return {*results} <= {_Degree.ZERO, _Degree.LINEAR}


def linear_operands(eqn: Any) -> list[Sequence[int]]:
    """Each set of operands in which `eqn` is linear, while all the others are held fixed."""
    primitive, everything = describe(eqn), range(len(eqn.invars))
    candidates: list[Sequence[int]] = [primitive.linear_in] if primitive.linear_in else []
    match primitive.kind:
        case Kind.COPY | Kind.ADD | Kind.LINEAR if eqn.primitive.name != "reduce_precision":
            candidates = [everything]
        case Kind.MULTIPLY:
            candidates = [[0], [1]]
        case Kind.DIVIDE if jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.inexact):
            candidates = [[0]]
        case Kind.GATHER if not _fills_with_a_number(eqn):
            candidates = [[0]]
        case Kind.SELECT:
            candidates = [everything[1:]]
        case Kind.NONLINEAR if str(eqn.params.get("prim")) == "maybe_set":  # Equinox's write into a buffer
            candidates = [[1, 2]]
        case Kind.SCATTER_ADD:
            candidates = [[0, 2]]
    return [positions for positions in candidates if all(_keeps_sums(eqn.invars[i], eqn) for i in positions)]


def _fills_with_a_number(gather: Any) -> bool:
    """Whether an index out of bounds gives a nonzero constant, which is not linear.

    NaN does not count, since any sum of NaNs is NaN again.
    """
    fill = gather.params.get("fill_value")
    return gather.params.get("mode") is lax.GatherScatterMode.FILL_OR_DROP and fill != 0 and fill == fill


def _keeps_sums(operand: Any, eqn: Any) -> bool:
    """Whether `eqn` stays linear in `operand`, given the dtypes of that operand and of the result.

    Casts to integers or to float8 round too much. Integers wrap around at their own size, so they must keep their type.
    """
    old, new = operand.aval.dtype, eqn.outvars[0].aval.dtype
    if jnp.issubdtype(old, jnp.inexact):
        return jnp.issubdtype(new, jnp.inexact) and (min(old.itemsize, new.itemsize) >= 2 or new == old)
    return jnp.issubdtype(old, jnp.integer) and new == old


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
        if describe(eqn).kind is Kind.COPY and operands == [_Degree.ZERO]:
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


def passes_gradient(eqn: core.JaxprEqn, result: Any) -> bool:
    """Whether a gradient can pass from this result of the equation back to its operands."""
    is_float = jnp.issubdtype(getattr(result.aval, "dtype", np.bool), jnp.inexact)
    return is_float and eqn.primitive.name != "stop_gradient"


def variables_with_gradient(jaxpr: Jaxpr, is_trained: Sequence[bool]) -> set[core.Var]:
    """The variables of `jaxpr` from which a gradient can reach a trained argument."""
    sources = _GradientSources().facts(jaxpr, [frozenset([_TRAINED] if flag else []) for flag in is_trained])
    return {var for var in sources if sources[var]}


def arguments_with_gradient(jaxpr: Jaxpr) -> list[frozenset[int]]:
    """For each result, the positions of the arguments that get a gradient from it. A `jax.Ref` is not followed."""
    body, _ = without_constants(jaxpr)
    positions = range(len(body.invars))
    if _has_refs(jaxpr):
        return [frozenset(positions)] * len(body.outvars)
    return _GradientSources().run(jaxpr, [frozenset([position]) for position in positions])


def _has_refs(jaxpr: Jaxpr) -> bool:
    return not all(is_array_var(var) for eqn in equations(jaxpr) for var in eqn.outvars)


class _GradientSources(Interpreter[frozenset[Any]]):
    """Computes, for each array, the set of sources to which a gradient can flow back from it."""

    def constant(self, aval: Any, value: Any) -> frozenset[int]:
        return frozenset()

    def join(self, first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
        return first | second

    def equation(self, eqn: core.JaxprEqn, operands: list[frozenset[int]]) -> list[frozenset[int]]:
        return self.apply(eqn, operands) if describe(eqn).has_custom_derivative else super().equation(eqn, operands)

    def apply(self, eqn: Any, operands: list[frozenset[int]]) -> list[frozenset[int]]:
        sources = frozenset[int]().union(*operands)
        return [sources if passes_gradient(eqn, var) else frozenset() for var in eqn.outvars]


class Perturbed(NamedTuple):
    """The positions of a call's operands that have tangents, and of its results that may get cotangents.

    Instances are stored under `id(call)`. Holding the `call` keeps Python from reusing that id.
    """

    call: core.JaxprEqn
    operands: set[int]
    results: set[int]


def perturbed_operands(jaxpr: Jaxpr, is_trained: Sequence[bool]) -> dict[int, Perturbed]:
    """Maps the id of each call with a custom derivative to its perturbed operands and results.

    The result is empty if the program has only JAX's own rules, or uses a `jax.Ref`.
    """
    is_users = (describe(x).has_custom_derivative and not has_jaxs_own_rule(x) for x in equations(jaxpr))
    if not any(is_users) or _has_refs(jaxpr):
        return {}
    gradients = _CustomGradients()
    results = gradients.run(jaxpr, [frozenset([_TRAINED] if flag else []) for flag in is_trained])
    for call, position in frozenset().union(*results) - {_TRAINED}:
        gradients.perturbed[call].results.add(position)
    return gradients.perturbed


_TRAINED = 0, 0  # The source that stands for all trained arguments. Other sources are (id of a call, position).


class _CustomGradients(_GradientSources):
    """Also treats each result of a `custom_vjp` as a source, to find those that the final results depend on."""

    def __init__(self) -> None:
        self.perturbed: dict[int, Perturbed] = {}

    def apply(self, eqn: Any, operands: list[frozenset[Any]]) -> list[frozenset[Any]]:
        results = super().apply(eqn, operands)
        if not describe(eqn).has_custom_derivative:
            return results
        found = self.perturbed.setdefault(id(eqn), Perturbed(eqn, set(), set()))
        found.operands.update(i for i, sources in enumerate(operands) if _TRAINED in sources)
        if eqn.primitive.name == "custom_jvp_call":
            found.results.update(range(len(results)))
            return self._through_rule(eqn, operands) or results
        return [sources and sources | {(id(eqn), position)} for position, sources in enumerate(results)]

    def _through_rule(self, eqn: Any, operands: list[frozenset[Any]]) -> list[frozenset[Any]] | None:
        """The sources of each result according to the call's JVP rule, or None where the rule is not read.

        A call with several results may pass each operand on to only one of them, as a runtime check does.
        """
        derived, none = differentiable(eqn, self.perturbed[id(eqn)]), frozenset[Any]()
        if len(derived.outputs) < 2 or not derived.inputs or (rules := rules_of(eqn, derived)) is None:
            return None
        tangents = _GradientSources().run(rules.forward, [none] * len(operands) + [operands[i] for i in derived.inputs])
        by_position = dict(zip(derived.outputs, tangents[len(eqn.outvars) :], strict=True))
        return [by_position.get(position, none) for position in range(len(eqn.outvars))]


class Derived(NamedTuple):
    """The positions of the operands and the results of a call that have derivatives."""

    inputs: list[int]
    outputs: list[int]


class Rules(NamedTuple):
    """The derivative of one call.

    Attributes:
        forward: For a `custom_jvp`, from the operands and their tangents to the results and theirs. For a
            `custom_vjp`, from the operands to the results and the residuals.
        backward: From the residuals and the results' cotangents to those of the operands. None for a `custom_jvp`.
    """

    forward: Jaxpr
    backward: Jaxpr | None


def function_of(eqn: Any) -> Jaxpr:
    """What a call with a custom derivative computes. JAX's high-level primitives, such as `ldexp`, are such calls."""
    if "call_jaxpr" in eqn.params:
        return eqn.params["call_jaxpr"]
    return jax.make_jaxpr(lambda *xs: eqn.primitive.to_lojax(*xs, **eqn.params))(*(var.aval for var in eqn.invars))


def differentiable(eqn: Any, perturbed: Perturbed | None = None) -> Derived:
    """The operands and results of a call that have derivatives: all floats, or those that are `perturbed`.

    Arrays that the call's function has captured have no derivative.
    """
    inputs, outputs = (
        [i for i, var in enumerate(atoms) if jnp.issubdtype(var.aval.dtype, jnp.inexact)]
        for atoms in (eqn.invars, eqn.outvars)
    )
    if perturbed is not None:
        inputs = sorted(perturbed.operands.intersection(inputs))
        outputs = sorted(perturbed.results.intersection(outputs))
    return Derived([i for i in inputs if i >= eqn.params.get("num_consts", 0)], outputs)


def rules_of(eqn: Any, derived: Derived) -> Rules | None:
    """The rules of a call's custom derivative, as jaxprs.

    Returns None if they cannot be traced, or if the backward rule is not linear in the cotangents, as when it clips
    them. The gradients of microbatches would then not add up to that of the batch.
    """
    try:
        with eqn.ctx.manager:
            rules = _traced(eqn, derived)
    except NameError:  # The rule names an axis, which the caller must hear of.
        raise
    except Exception:  # A rule may refuse, in any way, a derivative that the step would never ask for.
        return None
    if _holds_tracers(rules):
        return None
    if rules.backward is None:
        return rules
    residuals = len(rules.backward.in_avals) - len(derived.outputs)
    return rules if is_linear(rules.backward, [False] * residuals + [True] * len(derived.outputs)) else None


def rule_with_closure(jaxpr: Jaxpr) -> core.JaxprEqn | None:
    """The first call whose custom derivative closes over a traced array. Such a rule works only within its trace."""

    def has_closure(eqn: core.JaxprEqn) -> bool:
        try:
            with eqn.ctx.manager:
                return _holds_tracers(_traced(eqn, differentiable(eqn)))
        except Exception as error:
            return isinstance(error, jax.errors.UnexpectedTracerError)

    calls = (eqn for eqn in equations(jaxpr) if describe(eqn).has_custom_derivative)
    distinct = {id(eqn): eqn for eqn in calls if not has_jaxs_own_rule(eqn)}
    return next(filter(has_closure, distinct.values()), None)


def has_jaxs_own_rule(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is a `custom_jvp` that JAX has defined itself, as for `relu`."""
    rule = eqn.params["jvp_jaxpr_fun"].debug_info if eqn.primitive.name == "custom_jvp_call" else None
    return bool(rule and Path(rule.func_filename or "").is_relative_to(Path(jax.__file__).parent))


def _holds_tracers(rules: Rules) -> bool:
    jaxprs = [jaxpr for jaxpr in (rules.forward, rules.backward) if jaxpr is not None]
    return any(isinstance(x, jax.core.Tracer) for jaxpr in jaxprs for x in without_constants(jaxpr)[1])


def _traced(eqn: Any, derived: Derived) -> Rules:
    inputs, outputs = derived
    operands = [var.aval for var in eqn.invars]
    pullbacks: list[Any] = []

    def call(fixed: Sequence[jax.Array], variable: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        given = dict(enumerate(fixed)) | dict(zip(inputs, variable, strict=True))
        results = bind_primitive(eqn.primitive, *given.values(), **eqn.params)
        return [results[i] for i in outputs], results

    def jvp(operands: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
        primals = [operands[i] for i in inputs]
        _, new, results = jax.jvp(lambda x: call(operands, x), (primals,), (tangents,), has_aux=True)
        return results, new

    def forward(operands: Sequence[jax.Array]) -> Any:
        _, pullback, results = jax.vjp(lambda x: call(operands, x), [operands[i] for i in inputs], has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        pullbacks.append(structure)
        return results, residuals

    def backward(residuals: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Any:
        return pullbacks[0].unflatten(residuals)(cotangents)

    if eqn.primitive.name != "custom_vjp_call":
        return Rules(jax.make_jaxpr(jvp)(operands, [operands[i] for i in inputs]), None)
    first = jax.make_jaxpr(forward)(operands)
    residuals, cotangents = first.out_avals[len(eqn.outvars) :], [eqn.outvars[i].aval for i in outputs]
    return Rules(first, jax.make_jaxpr(backward)(residuals, cotangents))


def nonlinear_before_sum(jaxpr: Jaxpr, variable: Sequence[bool], axis: str, scope: str) -> core.JaxprEqn | None:
    """An operation that is not affine in the `variable` arguments, on the way to a sum over `axis` in `scope`."""
    interpreter = _BeforeSum(axis, scope)
    interpreter.run(jaxpr, variable)
    return interpreter.found


class _BeforeSum(Interpreter[Any]):
    """Marks an array False if it is constant, True if it is affine, and else with the first nonlinear equation."""

    def __init__(self, axis: str, scope: str) -> None:
        self._axis, self._scope = axis, scope
        self.found: core.JaxprEqn | None = None

    def constant(self, aval: Any, value: Any) -> bool:
        return False

    def join(self, first: Any, second: Any) -> Any:
        return second if isinstance(first, bool) and second is not False else first

    def apply(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        cause = next((x for x in operands if not isinstance(x, bool)), None)
        if communicates_over(eqn, self._axis):  # From here on, all workers have the same.
            self.found = self.found or (cause if self._scope in str(eqn.source_info.name_stack) else None)
            return [False] * len(eqn.outvars)
        if eqn.primitive.name == "is_finite":  # Looking out for an overflow changes no finite gradient.
            return [False]
        varying = {i for i, x in enumerate(operands) if x is True}
        is_affine = not varying or any(varying.issubset(positions) for positions in linear_operands(eqn))
        if describe(eqn).is_one_to_one:
            return operands
        fact = bool(varying) if is_affine else eqn
        return [cause or fact] * len(eqn.outvars)
