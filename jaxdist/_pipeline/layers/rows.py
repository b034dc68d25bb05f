"""One layer's share of stacked weights, however the loss gets at it."""

import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._pipeline.layers.graph import WEIGHT_FIELDS, Call, Graph, Node, Value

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
            return node.operands[row]
        if node and node.is_primitive("sharding_constraint") and is_of_weights(value):  # The plan places the layers.
            return self.take(node.operands[0], dim, row)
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
        operands = [x if d is None else self._slab(x, d, row) for x, d in zip(value.node.operands, dims, strict=True)]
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
