"""Writes a trace out as one list of operations, in which all ways to loop over layers look the same.

Each `jax.checkpoint` is inlined, as is a `jit` that takes weights. A scan over weights is unrolled, and `w[i]` becomes
a row of `w`. None of this is compiled: the layers are rolled up again.
"""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.fingerprints import Fingerprints
from jaxdist._analysis.jaxprs import Jaxpr, equations, scan_operands, shape_of, source_of, without_constants
from jaxdist._analysis.kernel_calls import KERNEL_CALLS
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._pipeline.layers.constants import with_numbers_outside
from jaxdist._pipeline.layers.graph import WEIGHT_FIELDS, Call, Checkpoint, Graph, NoCutError, Node, Value

# What a loss may do to whole stacks before it scans them: cast, dequantise, or merge an adapter.
_CASTS = {"convert_element_type", "copy", "name", "round", "stop_gradient"}
_ARITHMETIC = {"abs", "add", "div", "integer_pow", "max", "min", "mul", "neg", "pow", "square", "sub"}
_ELEMENTWISE = _CASTS | _ARITHMETIC | {"exp", "logistic", "rsqrt", "sqrt", "tanh"}


class Weight(NamedTuple):
    """An argument of the loss, by its position. With a `row`, only that entry along `dim`."""

    argument: int
    dim: int = 0
    row: int | None = None


def take_row(x: jax.Array, index: Any, dim: int = 0) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, dim, keepdims=False)


def stack(*rows: jax.Array) -> jax.Array:
    return jnp.stack(rows)


def is_of_weights(value: Value) -> bool:
    return bool(value.fields) and value.fields <= WEIGHT_FIELDS


class Rows:
    """Takes rows of values, as close to the arguments as it can, so that a layer needs only its own weights.

    Attributes:
        of_weights: The rows that have been taken of the weights among the arguments.
    """

    def __init__(self, graph: Graph, arguments: Sequence[Value]) -> None:
        self._graph, self._positions = graph, {value: position for position, value in enumerate(arguments)}
        self.of_weights: dict[Weight, Value] = {}
        self.take, self._slab = functools.cache(self._take), functools.cache(self._new_slab)

    def come_from(self, value: Value, dim: int, arguments: Container[tuple[int, int]]) -> bool:
        """Whether the rows of `value` are made of those of one of `arguments`, which are positions with a dim."""
        if value.node is None:
            return (self._positions.get(value), dim) in arguments
        pairs = zip(value.node.operands, self._operand_dims(value, dim) or (), strict=False)
        return any(own is not None and self.come_from(operand, own, arguments) for operand, own in pairs)

    def _take(self, value: Value, dim: int, row: int) -> Value:
        node, shape = value.node, value.shape[:dim] + value.shape[dim + 1 :]
        if node and _stacked_dim(node) == dim:
            return node.as_given[row]
        if node and node.is_primitive("sharding_constraint") and is_of_weights(value):  # The plan places the layers.
            return self.take(node.as_given[0], dim, row)
        if node and node.is_primitive("iota") and not shape and jnp.issubdtype(value.dtype, jnp.integer):
            return self._graph.constant(np.asarray(row, value.dtype))
        if self._operand_dims(value, dim) is not None:
            return self._call(Call(lax.squeeze, ((dim,),)), [self._slab(value, dim, row)], shape)
        taken = self._call(Call(take_row, (dim,)), [value, self._graph.constant(np.int32(row))], shape)
        if value in self._positions and is_of_weights(value):
            self.of_weights[Weight(self._positions[value], dim, row)] = taken
        return taken

    def _new_slab(self, value: Value, dim: int, row: int) -> Value:
        """The row with `dim` kept at length 1. In that shape, an equation for the whole stack serves for a row."""
        shape, dims = (*value.shape[:dim], 1, *value.shape[dim + 1 :]), self._operand_dims(value, dim)
        if dims is None:
            return self._call(Call(lax.expand_dims, ((dim,),)), [self.take(value, dim, row)], shape)
        assert value.node and isinstance(value.node.operation, core.JaxprEqn)
        eqn = value.node.operation
        operands = [x if d is None else self._slab(x, d, row) for x, d in zip(value.node.as_given, dims, strict=True)]
        for param in {"shape", "new_sizes"} & eqn.params.keys():
            eqn = eqn.replace(params=eqn.params | {param: shape})
        return self._graph.add(eqn, operands, [(shape, value.dtype)])[0]

    def _operand_dims(self, value: Value, dim: int) -> list[int | None] | None:
        """If each row of `value` comes from the same rows of its operands: their dims, and None for any without."""
        node = value.node
        if node is None or isinstance(node.operation, Call) or not is_of_weights(value):
            return None
        name, params, first = node.operation.primitive.name, node.operation.params, node.operands[0]
        dims: list[int | None]
        if name in _ELEMENTWISE:
            dims = [dim if operand.shape else None for operand in node.operands]
        elif name == "transpose":
            dims = [params["permutation"][dim]]
        elif name == "broadcast_in_dim":
            dims = [next((old for old, new in enumerate(params["broadcast_dimensions"]) if new == dim), None)]
        elif name == "reshape" and dim == 0 and params["dimensions"] is None and first.shape[:1] == value.shape[:1]:
            dims = [0]
        elif name == "dot_general" and dim < len(params["dimension_numbers"][1][0]):
            dims = [batch_dims[dim] for batch_dims in params["dimension_numbers"][1]]
        else:
            return None
        # A dim of length 1 is broadcast, so all rows share it.
        return [None if d is None or x.shape[d] == 1 else d for x, d in zip(node.operands, dims, strict=True)]

    def _call(self, call: Call, operands: list[Value], shape: tuple[int, ...]) -> Value:
        return self._graph.add(call, operands, [(shape, operands[0].dtype)])[0]


def _stacked_dim(node: Node) -> int | None:
    if isinstance(node.operation, Call):
        return 0 if node.operation.fn is stack else None
    return node.operation.params["axis"] if node.is_primitive("stack") else None


# All that JAX does to a loop's counter before it indexes with it.
_ON_COUNTERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "lt": operator.lt,
    "select_n": lambda which, *cases: cases[int(which)],
    "convert_element_type": lambda x: x,
}


class FlatTrace(NamedTuple):
    graph: Graph
    arguments: list[Value]
    results: list[Value]
    weights: dict[Weight, Value]  # the arguments that are weights, and the rows that are taken of them


def flatten(jaxpr: Jaxpr, arguments: Sequence[tuple[str, str]], *, opens_all: bool) -> FlatTrace:
    """`arguments` has the field and the path of each argument of `jaxpr`, such as `("params", "blocks/w")`.

    With `opens_all`, every `jit` is inlined, and the numbers within branches and scans become their operands.
    """
    values = [
        Value(aval.shape, aval.dtype, frozenset([field]), name=f"{field}/{path}".rstrip("/"))
        for (field, path), aval in zip(arguments, jaxpr.in_avals, strict=True)
    ]
    writer = _Writer(values, set(), opens_all)
    results = writer.inline(jaxpr, values, ())
    # Only now is it known which weights are stacks, and so which sums run over the layers.
    stacks = {(weight.argument, weight.dim) for weight in writer.rows.of_weights}
    sums = (node for node in writer.graph.nodes if node.is_primitive("reduce_sum") and node.operands[0].shape)
    if any(writer.rows.come_from(node.operands[0], 0, stacks) for node in sums):
        writer = _Writer(values, stacks, opens_all)
        results = writer.inline(jaxpr, values, ())
    whole = {Weight(position): value for position, value in enumerate(values) if value.fields <= WEIGHT_FIELDS}
    return FlatTrace(writer.graph, values, results, whole | writer.rows.of_weights)


class _Writer:
    def __init__(self, arguments: list[Value], stacks: set[tuple[int, int]], opens_all: bool) -> None:
        self.graph, self._stacks, self._opens_all = Graph(Fingerprints()), stacks, opens_all
        self.rows = Rows(self.graph, arguments)

    def inline(self, closed: Jaxpr, operands: Sequence[Value], around: tuple[Checkpoint, ...]) -> list[Value]:
        jaxpr, constants = without_constants(closed)
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = self.graph.constant(constant, var.aval.dtype)

        def read(atom: Any) -> Value:
            return values[atom] if isinstance(atom, core.Var) else self.graph.constant(atom.val, atom.aval.dtype)

        for eqn in jaxpr.eqns:
            if not all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars)):
                raise NoCutError(f"it uses something other than an array, such as a jax.Ref, at {source_of(eqn)}")
            values.update(zip(eqn.outvars, self._write(eqn, list(map(read, eqn.invars)), around), strict=True))
        return list(map(read, jaxpr.outvars))

    def _write(self, eqn: Any, operands: list[Value], around: tuple[Checkpoint, ...]) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in ("remat2", "checkpoint"):
            checkpoint = Checkpoint(params["policy"], bool(np.any(params["prevent_cse"])))
            return self.inline(params["jaxpr"], operands, (*around, checkpoint))
        takes_weights = any("batch" not in x.fields and not x.fields.isdisjoint(WEIGHT_FIELDS) for x in operands)
        if name == "jit" and (takes_weights or self._opens_all) and params["name"] not in KERNEL_CALLS:
            return self.inline(params["jaxpr"], operands, around)
        if describe(eqn).kind is Kind.SCAN and _loops_over_weights(eqn, operands):
            return self._unroll(eqn, operands, around)
        if self._opens_all and name in ("cond", "scan") and (opened := with_numbers_outside(eqn)):
            numbers = [self.graph.constant(x.val, x.aval.dtype) for x in opened[1]]  # type: ignore[attr-defined]
            self._opens_all = False
            results, self._opens_all = self.inline(opened[0], operands + numbers, around), True
            return results
        if name == "unstack" and "batch" not in operands[0].fields:
            return [self.rows.take(operands[0], params["axis"], row) for row in range(len(eqn.outvars))]
        if name == "squeeze" and (indexed := _indexed(operands[0], params["dimensions"])):
            return [self.rows.take(*indexed)]
        is_total = name == "reduce_sum" and shape_of(eqn.invars[0]) and not shape_of(eqn.outvars[0])
        if is_total and self.rows.come_from(operands[0], 0, self._stacks):
            return self._sum_by_layer(operands[0])
        if name in _ON_COUNTERS and all(map(_is_counter, operands)) and not _is_inexact(eqn.outvars[0].aval):
            folded = _ON_COUNTERS[name](*(np.asarray(x.constant, x.dtype) for x in operands))
            return [self.graph.constant(np.asarray(folded).astype(eqn.outvars[0].aval.dtype))]
        return self.graph.add(eqn, operands, [(var.aval.shape, var.aval.dtype) for var in eqn.outvars], around)

    def _sum_by_layer(self, terms: Value) -> Sequence[Value]:
        """A sum over a whole stack, such as a penalty on the weights, as that of the layers' own sums."""
        add_up, scalar = Call(jnp.sum, (None, terms.dtype)), [((), terms.dtype)]
        sums = [self.graph.add(add_up, [self.rows.take(terms, 0, row)], scalar)[0] for row in range(terms.shape[0])]
        return self.graph.add(add_up, self.graph.add(Call(stack), sums, [(terms.shape[:1], terms.dtype)]), scalar)

    def _unroll(self, eqn: Any, operands: list[Value], around: tuple[Checkpoint, ...]) -> list[Value]:
        constants, carry, scanned = scan_operands(eqn, operands)
        length, collected = eqn.params["length"], {}
        for step in reversed(range(length)) if eqn.params["reverse"] else range(length):
            rows = [self.rows.take(value, 0, step) for value in scanned]
            results = self.inline(eqn.params["jaxpr"], constants + carry + rows, around)
            carry, collected[step] = results[: len(carry)], results[len(carry) :]
        stacks = zip(*(collected[step] for step in range(length)), strict=True)
        return carry + [self.graph.add(Call(stack), ys, [((length, *ys[0].shape), ys[0].dtype)])[0] for ys in stacks]


def _loops_over_weights(eqn: core.JaxprEqn, operands: list[Value]) -> bool:
    """Whether a scan takes other weights in each step. One that scans the batch too is a loop over time."""
    constants, _, scanned = scan_operands(eqn, operands)
    length = eqn.params["length"]
    if length < 2 or any("batch" in value.fields for value in scanned):
        return False
    stacks = {value.shape for value in constants if is_of_weights(value) and value.shape[:1] == (length,)}
    slices = (inner for inner in equations(eqn.params["jaxpr"]) if inner.primitive.name == "dynamic_slice")
    return any(map(is_of_weights, scanned)) or any(shape_of(inner.invars[0]) in stacks for inner in slices)


def _indexed(sliced: Value, squeezed: Sequence[int]) -> tuple[Value, int, int] | None:
    """The array, the dim and the row, if squeezing `sliced` completes an `x[i]` with a known `i`."""
    node = sliced.node
    if node is None or isinstance(node.operation, Call) or len(squeezed) != 1 or "batch" in sliced.fields:
        return None
    (dim,), primitive = squeezed, node.operation.primitive.name
    if primitive == "slice":
        start = node.operation.params["start_indices"][dim]
    elif primitive == "dynamic_slice" and _is_counter(node.operands[1 + dim]):
        start = int(node.operands[1 + dim].constant)
    else:
        return None
    whole = node.as_given[0]
    keeps_other_dims = sliced.shape == (*whole.shape[:dim], 1, *whole.shape[dim + 1 :])
    return (whole, dim, start) if keeps_other_dims and 0 <= start < whole.shape[dim] else None


def _is_counter(value: Value) -> bool:
    is_known = value.constant is not None and not isinstance(value.constant, jax.Array)
    return is_known and not value.shape and not _is_inexact(value)


def _is_inexact(x: Any) -> bool:
    return not (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool)
