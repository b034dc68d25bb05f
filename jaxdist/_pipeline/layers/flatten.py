"""Writes a trace out as one list of equations, in which all ways to loop over layers look the same.

Each `jax.checkpoint` is inlined, as is a `jit` that takes weights. A scan over weights is unrolled, and `w[i]` becomes
a row of `w`. None of this is compiled: the layers are rolled up again.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.fingerprints import Fingerprints
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.folding import fold, folds_elementwise
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    body_of,
    equations,
    is_array_var,
    is_remat,
    scan_operands,
    shape_of,
    source_of,
    variables_in,
    without_constants,
)
from jaxdist._analysis.kernel_calls import called_kernel
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._passes.scans import unrolled
from jaxdist._pipeline.layers.constants import with_constants_hoisted
from jaxdist._pipeline.layers.graph import WEIGHT_FIELDS, Eqn, Graph, NoPartitionError, Value, is_primitive, stack
from jaxdist._pipeline.layers.rows import RowSlicer, Weight

_Fields = Mapping[Value, frozenset[str]]


class FlatTrace(NamedTuple):
    graph: Graph
    weights: dict[Weight, Value]  # the arguments that are weights, and the rows that are taken of them


def flatten(jaxpr: Jaxpr, arguments: Sequence[tuple[str, str]], *, inlines_all: bool) -> FlatTrace:
    """Flattens the trace of a loss, and finds its weights.

    Args:
        arguments: The field and the path of each argument of `jaxpr`, such as `("params", "blocks/w")`.
        inlines_all: Whether to inline every `jit`, and hoist the constants out of branches and scans.
    """
    # Unused equations stay, since a layer that lacked them would not be like the others.
    body, constants = without_constants(jaxpr)
    flat = Flat(body.invars, dict(zip(body.constvars, constants, strict=True)), body.eqns, body.outvars)
    fingerprints = Fingerprints()
    labels = dict(zip(flat.arguments, arguments, strict=True))
    while bodies := _bodies_to_inline(flat, labels, inlines_all):
        flat.inline(bodies)
    if inlines_all:
        flat.inline({eqn: body for eqn in flat.eqns if (body := with_constants_hoisted(eqn))})

    builder = _GraphBuilder(flat, Graph(labels, fingerprints), stacks=set())
    # Only now is it known which weights are stacks, and so which sums run over the layers.
    stacks = {(weight.argument, weight.dim) for weight in builder.rows.of_weights}
    if any(builder.sums_over(eqn, stacks) for eqn in builder.graph.eqns):
        builder = _GraphBuilder(flat, Graph(labels, fingerprints), stacks)
    whole = {Weight(position): var for position, var in enumerate(flat.arguments) if labels[var][0] in WEIGHT_FIELDS}
    return FlatTrace(builder.graph, whole | builder.rows.of_weights)


def _bodies_to_inline(flat: Flat, labels: Mapping[Value, tuple[str, str]], inlines_all: bool) -> dict[Eqn, Jaxpr]:
    fields = collections.defaultdict(frozenset, {var: frozenset([field]) for var, (field, _) in labels.items()})
    bodies = {}
    for eqn in flat.eqns:
        if not all(map(is_array_var, (*eqn.invars, *eqn.outvars))):
            raise NoPartitionError(f"it uses something other than an array, such as a jax.Ref, at {source_of(eqn)}")
        of_operands = [fields[var] for var in variables_in(eqn.invars)]
        fields.update(dict.fromkeys(eqn.outvars, frozenset().union(*of_operands)))
        takes_weights = any("batch" not in own and not own.isdisjoint(WEIGHT_FIELDS) for own in of_operands)
        is_users_jit = is_primitive(eqn, "jit") and not called_kernel(eqn)
        if is_remat(eqn) or (is_users_jit and (takes_weights or inlines_all)):
            bodies[eqn] = body_of(eqn)
        elif describe(eqn).kind is Kind.SCAN and _loops_over_weights(eqn, fields):
            bodies[eqn] = unrolled(eqn)
    return bodies


def _loops_over_weights(scan: Eqn, fields: _Fields) -> bool:
    """Whether a scan takes other weights in each iteration. One that scans the batch too is a loop over time."""
    constants, _, scanned = map(variables_in, scan_operands(scan, scan.invars))
    length = scan.params["length"]
    if length < 2 or any("batch" in fields[var] for var in scanned):
        return False
    weights = {var for var in (*constants, *scanned) if fields[var] and fields[var] <= WEIGHT_FIELDS}
    stacks = {shape_of(var) for var in weights.intersection(constants) if shape_of(var)[:1] == (length,)}
    slices = (eqn for eqn in equations(body_of(scan)) if is_primitive(eqn, "dynamic_slice"))
    return not weights.isdisjoint(scanned) or any(shape_of(eqn.invars[0]) in stacks for eqn in slices)


class _GraphBuilder:
    """Copies a program into a graph. It folds loop counters to constants, and turns each `w[i]` into a row of `w`."""

    def __init__(self, flat: Flat, graph: Graph, stacks: set[tuple[int, int]]) -> None:
        self.graph, self.rows, self._stacks = graph, RowSlicer(graph), stacks
        self._values = {var: graph.value_of(constant, var.aval) for var, constant in flat.constants.items()}
        graph.remats = dict(flat.remats)
        for eqn in flat.eqns:
            results = self._write(eqn.replace(invars=list(map(self._value, eqn.invars))))
            self._values.update(zip(eqn.outvars, results, strict=True))
        graph.results = list(map(self._value, flat.results))

    def sums_over(self, eqn: Eqn, stacks: set[tuple[int, int]]) -> bool:
        """Whether `eqn` sums all of an array whose rows come from one of the `stacks`, each an argument and a dim."""
        is_total = is_primitive(eqn, "reduce_sum") and shape_of(eqn.invars[0]) and not shape_of(eqn.outvars[0])
        return bool(is_total) and self.rows.come_from(eqn.invars[0], 0, stacks)

    def _value(self, atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return self.graph.value_of(atom.val, atom.aval)
        return self._values.get(atom, atom)

    def _write(self, eqn: Eqn) -> Sequence[Value]:
        graph = self.graph
        if is_primitive(eqn, "unstack") and "batch" not in graph.fields[eqn.invars[0]]:
            return [self.rows.take(eqn.invars[0], eqn.params["axis"], row) for row in range(len(eqn.outvars))]
        if is_primitive(eqn, "squeeze") and (indexed := self._indexed(eqn)):
            return [self.rows.take(*indexed)]
        if self.sums_over(eqn, self._stacks):
            return [self._sum_by_layer(eqn.invars[0])]
        if folds_elementwise(eqn) and all(map(self._is_counter, eqn.invars)) and _is_integer(eqn.outvars[0]):
            return [graph.value_of(fold(eqn, list(map(graph.constant, eqn.invars))))]
        return graph.add(eqn)

    def _sum_by_layer(self, terms: Value) -> Value:
        """Rewrites a sum over a whole stack, such as a penalty on the weights, as the sum of each layer's own sum."""
        graph, dtype = self.graph, terms.aval.dtype
        rows = (self.rows.take(terms, 0, row) for row in range(shape_of(terms)[0]))
        sums = [graph.add_call(jnp.sum, [row], None, dtype) for row in rows]
        return graph.add_call(jnp.sum, [graph.add_call(stack, sums)], None, dtype)

    def _indexed(self, squeeze: Eqn) -> tuple[Value, int, int] | None:
        """The array, the dim and the row, if `squeeze` completes an `x[i]` with a known `i`."""
        (sliced,), (dim, *other_dims) = squeeze.invars, squeeze.params["dimensions"]
        eqn = self.graph.maker(sliced)
        if other_dims or "batch" in self.graph.fields[sliced]:
            return None
        if is_primitive(eqn, "slice"):
            start = eqn.params["start_indices"][dim]
        elif is_primitive(eqn, "dynamic_slice") and self._is_counter(eqn.invars[1 + dim]):
            start = int(self.graph.constants[eqn.invars[1 + dim]])
        else:
            return None
        whole = shape_of(eqn.invars[0])
        keeps_other_dims = shape_of(sliced) == (*whole[:dim], 1, *whole[dim + 1 :])
        return (eqn.invars[0], dim, start) if keeps_other_dims and 0 <= start < whole[dim] else None

    def _is_counter(self, value: Value) -> bool:
        return self.graph.is_on_host(value) and not shape_of(value) and _is_integer(value)


def _is_integer(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.integer) or value.aval.dtype == bool
