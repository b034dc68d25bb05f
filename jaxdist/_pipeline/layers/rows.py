"""Takes one layer's row of a stack of weights, also where the loss has computed with the whole stack first."""

import functools
from collections.abc import Container
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import shape_of
from jaxdist._analysis.primitives import describe
from jaxdist._pipeline.layers.graph import Graph, Value, is_primitive, take_row


class Weight(NamedTuple):
    """An argument of the loss, by its position. With a `row`, only that entry along `dim`."""

    argument: int
    dim: int = 0
    row: int | None = None


class RowSlicer:
    """Takes rows of values, as close to the arguments as it can, so that a layer needs only its own weights.

    A loss may cast a whole stack, dequantise it or merge an adapter before it scans it. Each layer then does that to
    its own row.

    Attributes:
        of_weights: The rows that have been taken of the weights among the arguments.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._positions = {value: position for position, value in enumerate(graph.arguments)}
        self.of_weights: dict[Weight, Value] = {}
        self.take, self._slab = functools.cache(self._take), functools.cache(self._new_slab)

    def come_from(self, value: Value, dim: int, arguments: Container[tuple[int, int]]) -> bool:
        """Whether the rows of `value` along `dim` come from rows of one of `arguments`, each a position and a dim."""
        if (maker := self._graph.maker(value)) is None:
            return (self._positions.get(value), dim) in arguments
        pairs = zip(maker.invars, self._operand_dims(value, dim) or (), strict=False)
        return any(own is not None and self.come_from(operand, own, arguments) for operand, own in pairs)

    def _take(self, value: Value, dim: int, row: int) -> Value:
        graph, maker = self._graph, self._graph.maker(value)
        if is_primitive(maker, "stack") and maker.params["axis"] == dim:
            return maker.invars[row]
        if is_primitive(maker, "sharding_constraint") and graph.is_of_weights(value):  # The plan places the layers.
            return self.take(maker.invars[0], dim, row)
        if is_primitive(maker, "iota") and value.aval.ndim == 1 and jnp.issubdtype(value.aval.dtype, jnp.integer):
            return graph.value_of(np.asarray(row, value.aval.dtype))
        if self._operand_dims(value, dim) is not None:
            return graph.add_call(lax.squeeze, [self._slab(value, dim, row)], (dim,))
        taken = graph.add_call(take_row, [value, graph.value_of(np.int32(row))], dim)
        if value in self._positions and graph.is_of_weights(value):
            self.of_weights[Weight(self._positions[value], dim, row)] = taken
        return taken

    def _new_slab(self, value: Value, dim: int, row: int) -> Value:
        """A row with `dim` kept at length 1. In that shape, the equation for the whole stack also works on a row."""
        if (dims := self._operand_dims(value, dim)) is None:
            return self._graph.add_call(lax.expand_dims, [self.take(value, dim, row)], (dim,))
        eqn, shape = self._graph.maker(value), (*shape_of(value)[:dim], 1, *shape_of(value)[dim + 1 :])
        operands = [x if own is None else self._slab(x, own, row) for x, own in zip(eqn.invars, dims, strict=True)]
        params = eqn.params | dict.fromkeys({"shape", "new_sizes"} & eqn.params.keys(), shape)
        return self._graph.add(eqn.replace(operands, [core.Var(value.aval.update(shape=shape))], params=params))[0]

    def _operand_dims(self, value: Value, dim: int) -> list[int | None] | None:
        """For each operand of the equation that makes `value`, the dim that becomes `dim`, or None if it is broadcast.

        Returns None unless each row of `value` is computed from the same row of its operands.
        """
        eqn = self._graph.maker(value)
        if eqn is None or not self._graph.is_of_weights(value):
            return None
        name, params, shapes = eqn.primitive.name, eqn.params, list(map(shape_of, eqn.invars))
        dims: list[int | None]
        if describe(eqn).is_elementwise:
            dims = [dim if shape else None for shape in shapes]
        elif name == "transpose":
            dims = [params["permutation"][dim]]
        elif name == "broadcast_in_dim":
            dims = [next((old for old, new in enumerate(params["broadcast_dimensions"]) if new == dim), None)]
        elif name == "reshape" and dim == 0 and params["dimensions"] is None and shapes[0][:1] == shape_of(value)[:1]:
            dims = [0]
        elif name == "dot_general" and dim < len(params["dimension_numbers"][1][0]):
            dims = [batch_dims[dim] for batch_dims in params["dimension_numbers"][1]]
        else:
            return None
        # A dim of length 1 is broadcast, so all rows share it.
        return [None if own is None or shape[own] == 1 else own for shape, own in zip(shapes, dims, strict=True)]
