"""Chooses the matmuls that `precision="float8"` takes: the large ones of the layers' weights.

The first and the last matmuls of a model, and those that decide a choice, are the most sensitive to rounding
(DeepSeek-AI, 2024, https://arxiv.org/abs/2412.19437). They are told by where their values come from and go to.
"""

import collections
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.dim_rules import Operation
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Interpreter, Jaxpr, equations, shape_of, users_line
from jaxdist._analysis.precision import Precision
from jaxdist._analysis.primitives import describe

SMALLEST_SIDE = 128  # of a weight matrix. Adapters and the like are narrower.
_TILE = 16  # A GPU's float8 matmul needs sides that are multiples of it.


class Matmul(NamedTuple):
    """How one matmul of the loss runs under `precision="float8"`.

    Attributes:
        source: The line that it comes from.
        shapes: The shapes of its operands.
        dtype: The type in which they are multiplied.
        reason: Why that is not float8.
    """

    source: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    reason: str = ""


def choose_float8(jaxpr: Jaxpr, weights: int, precision: Precision, *, is_layer: bool = False) -> dict[Any, str]:
    """For each matmul of `jaxpr`, the reason why it stays out of float8, or "" if it runs in float8.

    Args:
        weights: How many of the first arguments are weights.
        is_layer: Whether `jaxpr` is known to lie between the model's first and last matmuls, as an expert does.
    """
    groups, uses = follow_dims(jaxpr, with_weights(jaxpr, weights), devices=1), collections.defaultdict(list)
    for operation, enclosing in zip(groups.operations, groups.enclosing, strict=True):
        if describe(operation.eqn).is_matmul:
            uses[operation.eqn].append(_obstacle(operation, enclosing, precision))
    flow = _Flow({op.eqn for op in groups.operations if op.eqn in uses and len(_weight_sides(op)) == 1})
    flow.run(jaxpr, [frozenset([_A_WEIGHT] if i < weights else []) for i in range(len(jaxpr.in_avals))])

    def reason(eqn: Any) -> str:
        if eqn not in uses:
            return "in a shard_map or a kernel"
        is_in_layers = is_layer or kernel_calls.kernel_of(eqn) == kernel_calls.EXPERTS
        # Layers share equations, so one is taken only if all its uses allow that.
        return ("" if is_in_layers else flow.role_of(eqn)) or max(uses[eqn])

    return {eqn: reason(eqn) for eqn in equations(jaxpr) if describe(eqn).is_matmul}


def summarize(reasons: dict[Any, str], precision: Precision) -> tuple[Matmul, ...]:
    """The result of `choose_float8` for the report, with matmuls that are alike listed once."""

    def entry(eqn: Any, reason: str) -> Matmul:
        unrounded = precision.dtype if precision.takes(eqn) else eqn.invars[0].aval.dtype
        shapes = tuple(map(shape_of, eqn.invars[:2]))
        return Matmul(users_line(eqn), shapes, unrounded.name if reason else "float8", reason)

    return tuple(dict.fromkeys(entry(eqn, reason) for eqn, reason in reasons.items()))


def _weight_sides(matmul: Operation) -> list[int]:
    return [side for side, x in enumerate(matmul.operands[:2]) if x.weights]


def _obstacle(matmul: Operation, enclosing: tuple[Any, ...], precision: Precision) -> str:
    """What in its operands or its surroundings keeps a matmul out of float8, if anything does."""
    eqn, sides = matmul.eqn, _weight_sides(matmul)
    if kernel_calls.kernel_of(eqn) == kernel_calls.ATTENTION:
        return "attention"
    if not precision.may_round(eqn):
        return "its own type or precision"
    if eqn.primitive.name != "dot_general":
        return "not a plain matmul"
    if len(sides) != 1:
        return "a product of weights" if sides else "no weights, as in attention"
    if any(outer.primitive.name.startswith("custom_") for outer in enclosing):
        return "in a function with rules of its own"
    contracted, batch = (dims[sides[0]] for dims in eqn.params["dimension_numbers"])
    shape = shape_of(eqn.invars[sides[0]])
    inputs = math.prod(shape[dim] for dim in contracted)
    outputs = math.prod(size for dim, size in enumerate(shape) if dim not in (*contracted, *batch))
    if min(inputs, outputs) < SMALLEST_SIDE:
        return f"a side below {SMALLEST_SIDE}"
    return f"a side that does not divide by {_TILE}" if inputs % _TILE or outputs % _TILE else ""


_A_WEIGHT = "a weight"


class _Flow(Interpreter[frozenset[Any]]):
    """The fact about an array is the set of the latest weight matmuls that it follows from."""

    def __init__(self, matmuls: set[Any]) -> None:
        self._matmuls = matmuls
        self._follow_weights: set[Any] = set()
        self._feed_matmuls: set[Any] = set()
        self._decide_choices: set[Any] = set()

    def role_of(self, eqn: Any) -> str:
        """What a matmul is, if that is not a part of a layer."""
        if eqn not in self._matmuls:
            return ""
        if eqn not in self._feed_matmuls or kernel_calls.makes_logits(eqn):
            return "the head"
        if eqn in self._decide_choices:
            return "a router"
        return "" if eqn in self._follow_weights else "the embedding"

    def constant(self, aval: Any, value: Any) -> frozenset[Any]:
        return frozenset()

    def join(self, first: frozenset[Any], second: frozenset[Any]) -> frozenset[Any]:
        return first | second

    def apply(self, eqn: core.JaxprEqn, operands: list[frozenset[Any]]) -> list[frozenset[Any]]:
        latest = frozenset().union(*operands)
        if eqn in self._matmuls:
            self._feed_matmuls |= latest
            if all(operands[:2]):
                self._follow_weights.add(eqn)
            return [frozenset([eqn])]
        is_index = [jnp.issubdtype(getattr(var.aval, "dtype", float), jnp.integer) for var in eqn.outvars]
        if any(is_index) and not describe(eqn).is_elementwise:  # an `argmax`, a `top_k` or an `argsort`
            self._decide_choices |= latest
        return [latest & {_A_WEIGHT} if flag else latest for flag in is_index]
