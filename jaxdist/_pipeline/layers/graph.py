"""A trace as a flat list of operations, and how to run some of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core, source_info_util

from jaxdist._analysis.fingerprints import Fingerprints
from jaxdist._analysis.jaxprs import has_effects, source_of

WEIGHT_FIELDS = frozenset(["params", "variables", "frozen"])


class NoCutError(ValueError):
    """The loss has no layers that a pipeline could run. The message says why, in a clause."""


@dataclasses.dataclass(eq=False)
class Value:
    """An array in the trace: an argument, a constant, or a result of its `node`.

    Attributes:
        fields: The arguments of the loss that it depends on, such as `"params"` and `"batch"`.
        name: An argument's path, such as `"params/blocks/0/w"`.
    """

    shape: tuple[int, ...]
    dtype: Any
    fields: frozenset[str] = frozenset()
    node: "Node | None" = dataclasses.field(default=None, repr=False)
    name: str | None = None
    constant: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def like(self) -> "Value":
        """A new value of the same type."""
        return Value(self.shape, self.dtype)


class Call(NamedTuple):
    """An operation that is not in the trace: `fn(*operands, *settings)`, which has one result."""

    fn: Callable[..., jax.Array]
    settings: tuple[Hashable, ...] = ()


@dataclasses.dataclass(eq=False)
class Checkpoint:
    """One call of `jax.checkpoint`."""

    policy: Any
    prevent_cse: bool


@dataclasses.dataclass(eq=False)
class Node:
    """One operation.

    Attributes:
        position: Its place in the order of the program.
        fingerprint: Equal for operations that compute the same function of their operands, derivatives included.
        checkpoints: Those around it, from the outside in.
        stops: The positions of the operands to which it gives no gradient.
        as_given: The operands with the `stop_gradient`s that those stand for.
    """

    operation: core.JaxprEqn | Call
    operands: Sequence[Value]
    results: Sequence[Value]
    position: int = -1
    fingerprint: Hashable = None
    checkpoints: tuple[Checkpoint, ...] = ()
    stops: frozenset[int] = frozenset()
    as_given: Sequence[Value] = ()

    @property
    def name(self) -> str:
        if isinstance(self.operation, Call):
            return self.operation.fn.__name__
        return self.operation.params.get("name") or self.operation.primitive.name

    @property
    def has_effects(self) -> bool:
        return not isinstance(self.operation, Call) and has_effects(self.operation)

    def is_primitive(self, name: str) -> bool:
        return not isinstance(self.operation, Call) and self.operation.primitive.name == name

    def __str__(self) -> str:
        return self.name if isinstance(self.operation, Call) else f"{self.name} at {source_of(self.operation)}"


class Graph:
    """Operations in an order in which they can run."""

    def __init__(self, fingerprints: Fingerprints) -> None:
        self.nodes: list[Node] = []
        self._fingerprints = fingerprints
        self._constants: dict[Hashable, Value] = {}

    def constant(self, constant: Any, dtype: Any = None) -> Value:
        """Equal constants are one value, so a mask that each layer builds in NumPy is seen to be shared."""
        dtype = constant.dtype if dtype is None else dtype
        key = self._fingerprints.of_constant(constant, dtype)
        if key not in self._constants:
            self._constants[key] = Value(tuple(getattr(constant, "shape", ())), dtype, constant=constant)
        return self._constants[key]

    def add(
        self,
        operation: core.JaxprEqn | Call,
        operands: Sequence[Value],
        types: Iterable[tuple[Sequence[int], Any]],
        checkpoints: tuple[Checkpoint, ...] = (),
    ) -> Sequence[Value]:
        """Appends an operation whose results have these shapes and dtypes, and returns them."""
        fields = frozenset().union(*(operand.fields for operand in operands))
        # A stopped gradient is noted where the value is used, so layers that differ only in one are still alike.
        sources = [x.node.operands[0] if x.node and x.node.is_primitive("stop_gradient") else x for x in operands]
        stops = frozenset(i for i, (x, source) in enumerate(zip(operands, sources, strict=True)) if x is not source)
        node = Node(operation, sources, (), len(self.nodes), checkpoints=checkpoints, stops=stops, as_given=operands)
        node.results = [Value(tuple(shape), dtype, fields, node) for shape, dtype in types]
        computes = operation if isinstance(operation, Call) else self._fingerprints.of_equation(operation)
        node.fingerprint = self._fingerprints.short((computes, *((x.shape, x.dtype) for x in operands)))
        self.nodes.append(node)
        return node.results


def needed_for(values: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
    """The operations that compute `values` from those that are `given`, in order."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.node and value not in given and value.node not in found:
            found.add(value.node)
            pending += value.node.operands
    return sorted(found, key=lambda node: node.position)


def run(nodes: Sequence[Node], given: dict[Value, Any], wanted: Sequence[Value], level: int = 0) -> list[Any]:
    """Computes `wanted`. What was under a `jax.checkpoint` is under one again, apart from the `level` outermost."""
    known = dict(given)

    def read(value: Value) -> Any:
        return known[value] if value.constant is None else value.constant

    for checkpoints, group in itertools.groupby(nodes, lambda node: node.checkpoints[level : level + 1]):
        inside = list(group)
        if not checkpoints:
            for node in inside:
                arrays = [
                    lax.stop_gradient(read(x)) if i in node.stops else read(x) for i, x in enumerate(node.operands)
                ]
                known.update(zip(node.results, _apply(node.operation, arrays), strict=True))
            continue
        made = {value for node in inside for value in node.results}
        operands = [value for node in inside for value in node.operands if value.constant is None]
        takes = list(dict.fromkeys(value for value in operands if value not in made))
        outside = set(nodes).difference(inside)
        used = {value for node in outside for value in node.operands}.union(wanted)
        gives = [value for node in inside for value in node.results if value in used]
        body = functools.partial(_run_on, inside, takes, gives, level + 1)
        checkpointed = jax.checkpoint(body, policy=checkpoints[0].policy, prevent_cse=checkpoints[0].prevent_cse)
        known.update(zip(gives, checkpointed(*map(read, takes)), strict=True))
    return list(map(read, wanted))


def _run_on(nodes: list[Node], takes: list[Value], gives: list[Value], level: int, *arrays: Any) -> list[Any]:
    return run(nodes, dict(zip(takes, arrays, strict=True)), gives, level)


def _apply(operation: core.JaxprEqn | Call, operands: list[Any]) -> Sequence[Any]:
    if isinstance(operation, Call):
        return [operation.fn(*operands, *operation.settings)]
    # The user's source lines and named scopes stay with their operations, for errors and profiles.
    scopes = source_info_util.current_name_stack() + operation.source_info.name_stack
    with source_info_util.user_context(operation.source_info.traceback, name_stack=scopes), operation.ctx.manager:
        results = operation.primitive.bind(*operands, **operation.primitive.get_bind_params(operation.params))
    return results if operation.primitive.multiple_results else [results]
