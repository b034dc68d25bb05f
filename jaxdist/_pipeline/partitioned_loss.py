"""A loss, partitioned into the three programs that a pipeline runs: `first`, `block` and `last`.

`first` is all that comes before the layers, `block` is any one layer, and `last` is all that follows them.
`_pipeline/layers` finds these in the trace, and this file calls them on pytrees. A *column* of weights holds the same
weight of each layer, such as all the query matrices.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._analysis.flat import Flat, Piece
from jaxdist._analysis.jaxprs import shape_of, variables_in
from jaxdist._analysis.precision import Precision
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.trace import LossInputs, Trace
from jaxdist._common.signatures import is_array
from jaxdist._common.trees import PyTree, is_key, shapes_of, with_leaves
from jaxdist._execution.runner import Model, SharedAndLayers
from jaxdist._passes.options import PassOptions
from jaxdist._passes.order import apply_passes
from jaxdist._pipeline.layers.flatten import FlatTrace, flatten
from jaxdist._pipeline.layers.graph import WEIGHT_FIELDS, NoPartitionError, Value
from jaxdist._pipeline.layers.partition import Partition, find_partition, partition_at
from jaxdist._pipeline.layers.rows import Weight
from jaxdist._pipeline.layers.weights import Layers
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.layers import as_list_of_layers, pop_layers


class PartitionedLoss:
    """The partition of a loss for microbatches of one shape. It runs the equations of the loss's own trace."""

    def __init__(self, trace: Trace, by_hand: StagedLoss | None = None) -> None:
        if names := sorted(trace.outputs.changes):
            raise NoPartitionError(
                f"it updates the variables {names[:3]}, but a pipeline cannot carry mutable statistics. Running "
                "averages and LayerNorm need none"
            )
        self.trace, self.is_by_hand = trace, by_hand is not None
        self.partition = trace.setting.run(lambda: _best_partition(trace, by_hand))
        self._graph = self.partition.trace.graph
        self._columns: list[tuple[Weight, ...]] = list(zip(*self.partition.layers, strict=True))
        self._in_layers = {weight.argument for column in self._columns for weight in column}

    @property
    def stacks(self) -> frozenset[str]:
        """The names of the leaves whose first dim counts the layers."""
        stacked = (column[0] for column in self._columns if self._is_whole_stack(column) and column[0].dim == 0)
        return frozenset(self._graph.names[self._graph.arguments[weight.argument]] for weight in stacked)

    @property
    def depth(self) -> int:
        return len(self.partition.layers)

    def split(self, tree: PyTree, field: str) -> SharedAndLayers:
        """Separates `tree` into a copy with None for the layers' leaves, and a stack for each column."""
        leaves = dict(zip(self._positions(field), jax.tree.leaves(tree), strict=True))

        def one(weight: Weight) -> jax.Array:
            leaf = leaves[weight.argument]
            return leaf if weight.row is None else lax.index_in_dim(leaf, weight.row, weight.dim, keepdims=False)

        def stacked(column: tuple[Weight, ...]) -> jax.Array:
            if self._is_whole_stack(column):
                leaf, dim = leaves[column[0].argument], column[0].dim
                return jnp.moveaxis(leaf, dim, 0) if dim else leaf
            return jnp.stack(list(map(one, column)))

        shared = with_leaves(tree, [None if position in self._in_layers else x for position, x in leaves.items()])
        stacks = [stacked(column) for column in self._columns if column[0].argument in leaves]
        return SharedAndLayers(shared, stacks or None)

    @property
    def activation_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes of the arrays that travel from stage to stage. A key travels as its raw data."""
        types = shapes_of([activation.from_first.aval for activation in self.partition.activations])
        return [jax.eval_shape(jax.random.key_data, x) if is_key(x) else x for x in types]

    def outside_layers(self, field: str) -> list[Value]:
        """The arguments of the loss in this field that belong to no layer."""
        return [self._graph.arguments[i] for i in self._positions(field) if i not in self._in_layers]

    def in_a_layer(self, field: str) -> list[Value]:
        """The block's arguments for a layer's own weights in this field."""
        pairs = zip(self.partition.weights, self._columns, strict=True)
        return [value for value, column in pairs if self.trace.arguments[column[0].argument][0] == field]

    def rounded(self, layers: PyTree, field: str, precision: Precision | None) -> PyTree:
        """The stacked `layers`, with those weights in the half type that a layer would only round for one matmul."""
        if precision is None or layers is None:
            return layers
        block = self.partition.block
        flat = Flat.of(block.jaxpr)
        flat.inline_calls(lambda eqn: describe(eqn).is_plain_call)
        arguments = dict(zip(block.takes, flat.arguments, strict=True))

        def is_only_rounded(var: Any) -> bool:
            user, *others = flat.users(var) or [None]
            if user is None or others or var in variables_in(flat.results):
                return False
            return is_only_rounded(user.outvars[0]) if describe(user).is_move else precision.takes(user)

        flags = [value in arguments and is_only_rounded(arguments[value]) for value in self.in_a_layer(field)]
        return [x.astype(precision.dtype) if flag else x for x, flag in zip(layers, flags, strict=True)]

    def _positions(self, field: str) -> list[int]:
        return [position for position, (own, _) in enumerate(self.trace.arguments) if own == field]

    def _is_whole_stack(self, column: tuple[Weight, ...]) -> bool:
        """Whether the column is all the rows of one leaf, in order."""
        argument, dim, row = column[0]
        rows = range(0 if row is None else shape_of(self._graph.arguments[argument])[dim])
        return column == tuple(Weight(argument, dim, row) for row in rows)


class BoundLoss(NamedTuple):
    """The three programs of a loss, with the model and the context bound."""

    loss: PartitionedLoss
    model: Model
    context: Any
    passes: PassOptions = PassOptions()
    is_differentiated: bool = False

    def for_gradient(self, *, in_loop: bool = False) -> "BoundLoss":
        """The same loss, for a call under `jax.vjp`. `in_loop` says that its residuals will wait in a buffer."""
        return self._replace(passes=self.passes._replace(in_loop=in_loop), is_differentiated=True)

    def first(self, batch: PyTree, meta: PyTree) -> list[jax.Array]:
        return self._send(self.loss.partition.first, self._arguments(meta=meta, batch=batch))

    def block(self, layer: tuple[PyTree, ...], index: jax.Array | int, x: PyTree, meta: PyTree) -> list[jax.Array]:
        """Runs layer `index` on the activations `x`. `layer` is its slice of `params`, `variables` and `frozen`."""
        partition = self.loss.partition
        values = self._arguments(meta=meta) | _received(
            partition, [activation.into_block for activation in partition.activations], x
        )
        values[partition.index] = jnp.asarray(index, jnp.int32)
        for field, arrays in zip(Model._fields, layer, strict=True):
            # A weight that has been `rounded` gets its type back, and XLA cancels that against the matmul's cast.
            pairs = zip(self.loss.in_a_layer(field), arrays or (), strict=True)
            values |= {value: x if x.dtype == value.aval.dtype else x.astype(value.aval.dtype) for value, x in pairs}
        return self._send(partition.block, values)

    def last(self, x: PyTree, batch: PyTree, meta: PyTree) -> dict[str, Any]:
        """The results of the loss."""
        partition, trace = self.loss.partition, self.loss.trace
        values = _received(partition, [activation.into_last for activation in partition.activations], x)
        values |= self._arguments(meta=meta, batch=batch)
        return with_leaves(trace.outputs, self._run(partition.last, values, [trace.position("loss")])).results

    def _arguments(self, **trees: PyTree) -> dict[Value, Any]:
        """The values of the loss's arguments in `trees`, of the weights outside the layers, and of the context."""
        trees |= {field: getattr(self.model, field).shared for field in WEIGHT_FIELDS} | {"context": self.context}
        values: dict[Value, Any] = {}
        for field, tree in trees.items():
            values |= zip(self.loss.outside_layers(field), filter(is_array, jax.tree.leaves(tree)), strict=True)
        return values

    def _run(self, program: Piece, values: dict[Value, Any], with_gradient: list[int]) -> list[jax.Array]:
        options = self.passes._replace(differentiated=with_gradient if self.is_differentiated else ())
        return program._replace(jaxpr=apply_passes(program.jaxpr, options))(values)

    def _send(self, program: Piece, values: dict[Value, Any]) -> list[jax.Array]:
        """Runs `first` or `block`, and returns its activations as plain arrays of fixed dtypes."""
        partition = self.loss.partition
        with_gradient = [
            i
            for i, activation in enumerate(partition.activations)
            if not partition.differentiated.isdisjoint(activation.stands_for)
        ]
        pairs = zip(self._run(program, values, with_gradient), self.loss.activation_shapes, strict=True)
        plain = [jax.random.key_data(x) if is_key(x) else jnp.asarray(x, shape.dtype) for x, shape in pairs]
        return _only_real_gradients(partition, plain)


def _best_partition(trace: Trace, by_hand: StagedLoss | None) -> Partition:
    """The partition with the most layers. Inlining every call is slower, so that is tried only if it may find more."""
    partitions, errors = [], []
    for inlines_all in False, True:
        try:
            flat = flatten(trace.jaxpr, trace.arguments, inlines_all=inlines_all)
            loss = flat.graph.results[trace.position("loss")]
            if by_hand:
                partitions.append(partition_at(flat, _layers_at(by_hand, trace.inputs, flat), loss))
            else:
                partitions.append(find_partition(flat, loss))
        except NoPartitionError as error:
            errors.append(error)
            continue
        if by_hand or partitions[-1].is_first_choice:
            break
    if not partitions:
        raise errors[0]
    return max(partitions, key=lambda partition: len(partition.layers))


def _layers_at(staged: StagedLoss, inputs: LossInputs, flat: FlatTrace) -> Layers:
    """The weights of each layer, where the user has said that they are."""
    layers: Layers = [[] for _ in range(staged.depth(inputs.params, inputs.variables, inputs.frozen))]
    trees = inputs.params, inputs.frozen, inputs.variables
    for positions in with_leaves(trees, range(len(jax.tree.leaves(trees)))):
        _, found = pop_layers(positions, staged.blocks)
        listed = as_list_of_layers(found)
        for index, layer in enumerate(layers):
            if listed:
                layer += map(Weight, jax.tree.leaves(listed[index]))
            else:
                layer += (Weight(position, 0, index) for position in jax.tree.leaves(found))
    # Leave out the weights that the loss never uses.
    columns = [x for x in zip(*layers, strict=True) if x[0] in flat.weights and flat.graph.users(flat.weights[x[0]])]
    return list(map(list, zip(*columns, strict=True)))


def _received(partition: Partition, values: Sequence[Value], x: Sequence[jax.Array]) -> dict[Value, Any]:
    """The activations `x` as the `values` of a program, with raw key data wrapped as keys again."""
    pairs = zip(values, _only_real_gradients(partition, x), strict=True)
    return {
        value: jax.random.wrap_key_data(x, dtype=value.aval.dtype) if is_key(value.aval) else x for value, x in pairs
    }


def _only_real_gradients(partition: Partition, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Stops the gradient of each activation through which the unpartitioned loss has none."""
    pairs = zip(partition.activations, arrays, strict=True)
    return [
        lax.stop_gradient(x) if partition.differentiated.isdisjoint(activation.stands_for) else x
        for activation, x in pairs
    ]
