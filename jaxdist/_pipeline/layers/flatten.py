"""Writes a trace out as one list of operations, in which all ways to loop over layers look the same.

Each `jax.checkpoint` is inlined, as is a `jit` that takes weights. A scan over weights is unrolled, and `w[i]` becomes
a row of `w`. None of this is compiled: the layers are rolled up again.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._analysis.fingerprints import Fingerprints
from jaxdist._analysis.interpreter import scan_operands
from jaxdist._analysis.jaxprs import Jaxpr, equations, shape_of, source_of, without_constants
from jaxdist._analysis.kernel_calls import KERNEL_CALLS
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._pipeline.layers.graph import WEIGHT_FIELDS, Call, Checkpoint, Graph, NoCutError, Value
from jaxdist._pipeline.layers.rows import Rows, Weight, is_of_weights, stack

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


def flatten(jaxpr: Jaxpr, arguments: Sequence[tuple[str, str]]) -> FlatTrace:
    """`arguments` has the field and the path of each argument of `jaxpr`, such as `("params", "blocks/w")`."""
    values = [
        Value(aval.shape, aval.dtype, frozenset([field]), name=f"{field}/{path}".rstrip("/"))
        for (field, path), aval in zip(arguments, jaxpr.in_avals, strict=True)
    ]
    writer = _Writer(values, stacks=set())
    results = writer.inline(jaxpr, values, ())
    # Only now is it known which weights are stacks, and so which sums run over the layers.
    stacks = {(weight.argument, weight.dim) for weight in writer.rows.of_weights}
    sums = (node for node in writer.graph.nodes if node.is_primitive("reduce_sum") and node.operands[0].shape)
    if any(writer.rows.come_from(node.operands[0], 0, stacks) for node in sums):
        writer = _Writer(values, stacks)
        results = writer.inline(jaxpr, values, ())
    whole = {Weight(position): value for position, value in enumerate(values) if value.fields <= WEIGHT_FIELDS}
    return FlatTrace(writer.graph, values, results, whole | writer.rows.of_weights)


class _Writer:
    def __init__(self, arguments: list[Value], stacks: set[tuple[int, int]]) -> None:
        self.graph, self._stacks = Graph(Fingerprints()), stacks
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
        if name == "jit" and takes_weights and params["name"] not in KERNEL_CALLS:
            return self.inline(params["jaxpr"], operands, around)
        if describe(eqn).kind is Kind.SCAN and _loops_over_weights(eqn, operands):
            return self._unroll(eqn, operands, around)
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
    whole = node.operands[0]
    keeps_other_dims = sliced.shape == (*whole.shape[:dim], 1, *whole.shape[dim + 1 :])
    return (whole, dim, start) if keeps_other_dims and 0 <= start < whole.shape[dim] else None


def _is_counter(value: Value) -> bool:
    is_known = value.constant is not None and not isinstance(value.constant, jax.Array)
    return is_known and not value.shape and not _is_inexact(value)


def _is_inexact(x: Any) -> bool:
    return not (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool)
