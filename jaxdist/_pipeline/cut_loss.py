"""An ordinary loss, cut into the three parts that a pipeline runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.trace import LossInputs, Trace
from jaxdist._common.signatures import Signature, is_array
from jaxdist._common.trees import PyTree, is_key, with_leaves
from jaxdist._execution.runner import Model, Parts
from jaxdist._pipeline.layers.flatten import FlatTrace, Weight, flatten
from jaxdist._pipeline.layers.graph import WEIGHT_FIELDS, NoCutError, Value, run
from jaxdist._pipeline.layers.parts import Cut, cut_at, find_cut
from jaxdist._pipeline.layers.weights import Layers
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.layers import listed, pop_layers


class CutLoss:
    """A loss on microbatches of one shape. Its parts run the operations of its own trace, and so give its numbers.

    Which weights are the layers' is decided once, from the analysis. But that trace cannot be run, and kernels choose
    their code by the mesh and the precision around them. So the loss is traced again wherever a part is called, and
    is checked again as it is cut at the same weights.

    Attributes:
        cut: The cut of the analysis's trace.
    """

    def __init__(self, trace: Trace, by_hand: StagedLoss | None = None) -> None:
        if names := sorted(trace.outputs.changes):
            raise NoCutError(
                f"it updates the variables {names[:3]}, but a pipeline cannot carry mutable statistics. Running "
                "averages and LayerNorm need none"
            )
        self.trace, self.is_by_hand = trace, by_hand is not None
        self._arguments, self._signature = trace.arguments, Signature.of(trace.inputs)
        self.cut, self._opens_all = self._best_cut(by_hand)
        self._columns: list[tuple[Weight, ...]] = list(zip(*self.cut.layers, strict=True))
        self._in_layers = {weight.argument for column in self._columns for weight in column}
        self._cuts: dict[int, tuple[Any, Cut]] = {}
        self._outlines: dict[bool, Any] = {}
        self._whole_loss = lambda *arrays: trace.fn(self._signature.fill(arrays))

    def _best_cut(self, by_hand: StagedLoss | None) -> tuple[Cut, bool]:
        """And whether it has to look into every call. That is slower, so it comes second, and only if it can help."""
        cuts, errors = [], []
        for opens_all in False, True:
            try:
                flat = self._flattened(self.trace.jaxpr, opens_all)
                cut = cut_at(flat, _layers_at(by_hand, self.trace.inputs, flat)) if by_hand else find_cut(flat)
            except NoCutError as error:
                errors.append(error)
                continue
            cuts.append((cut, opens_all))
            if by_hand or cut.is_first_choice:
                break
        if not cuts:
            raise errors[0]
        return max(cuts, key=lambda pair: len(pair[0].layers))

    def _flattened(self, jaxpr: Jaxpr, opens_all: bool) -> FlatTrace:
        """With the loss before all its results."""
        flat = flatten(jaxpr, self._arguments, opens_all=opens_all)
        return flat._replace(results=[flat.results[self.trace.position("loss")], *flat.results])

    @property
    def stacks(self) -> frozenset[str]:
        """The names of the leaves whose first dim counts the layers."""
        stacked = (column[0] for column in self._columns if self._is_whole_stack(column) and column[0].dim == 0)
        return frozenset(str(self.cut.trace.arguments[weight.argument].name) for weight in stacked)

    @property
    def depth(self) -> int:
        return len(self.cut.layers)

    def split(self, tree: PyTree, field: str) -> Parts:
        """`tree` with None for the layers' leaves, and a list of these, each stacked on a first dim."""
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
        return Parts(shared, [stacked(column) for column in self._columns if column[0].argument in leaves] or None)

    def first(self, bound: "BoundLoss", batch: PyTree, meta: PyTree) -> list[jax.Array]:
        cut, _ = self._cut_here()
        given = self._given(cut, bound, meta=meta, batch=batch)
        return _sent(cut, run(cut.first, given, [activation.from_first for activation in cut.activations]))

    def block(
        self, bound: "BoundLoss", layer: tuple[PyTree, ...], index: Any, x: PyTree, meta: PyTree
    ) -> list[jax.Array]:
        cut, _ = self._cut_here()
        given = self._given(cut, bound, meta=meta)
        given |= _received(cut, [activation.into_block for activation in cut.activations], x)
        given[cut.index] = jnp.asarray(index, jnp.int32)
        for field, arrays in zip(bound.model._fields, layer, strict=True):
            pairs = zip(cut.weights, self._columns, strict=True)
            own = [value for value, column in pairs if self._arguments[column[0].argument][0] == field]
            given |= zip(own, arrays or (), strict=True)
        return _sent(cut, run(cut.block, given, [activation.from_block for activation in cut.activations]))

    def last(self, bound: "BoundLoss", x: PyTree, batch: PyTree, meta: PyTree) -> Any:
        cut, out = self._cut_here()
        given = _received(cut, [activation.into_last for activation in cut.activations], x)
        given |= self._given(cut, bound, meta=meta, batch=batch)
        return with_leaves(out, run(cut.last, given, cut.trace.results[1:])).results

    def _cut_here(self) -> tuple[Cut, PyTree]:
        """The cut of the loss as it is traced in the present context, and the shapes of what the loss returns."""
        jaxpr, out = jax.make_jaxpr(self._whole_loss, return_shape=True)(*self._signature.shapes())
        body = jaxpr.jaxpr  # JAX remembers a trace for each context, and gives the same object again.
        if id(body) not in self._cuts:
            cut = cut_at(self._flattened(jaxpr, self._opens_all), self.cut.layers)
            # Only the parts that run must fit together. Those that are read may lack a kernel's casts.
            if self._outlines.setdefault(kernel_calls.is_reading(), _outline(cut)) != _outline(cut):
                raise ValueError(
                    "The loss computes something else each time it is traced, so its parts do not fit together. "
                    "Make it a pure function of its arguments, or write it as a jaxdist.staged_loss."
                )
            self._cuts[id(body)] = body, cut
        return self._cuts[id(body)][1], out

    def _given(self, cut: Cut, bound: "BoundLoss", **trees: PyTree) -> dict[Value, Any]:
        """The arguments of the loss that are among `trees` or that all stages have."""
        trees |= {field: getattr(bound.model, field).shared for field in WEIGHT_FIELDS} | {"context": bound.context}
        given: dict[Value, Any] = {}
        for field, tree in trees.items():
            values = [cut.trace.arguments[i] for i in self._positions(field) if i not in self._in_layers]
            given |= zip(values, filter(is_array, jax.tree.leaves(tree)), strict=True)
        return given

    def _positions(self, field: str) -> list[int]:
        return [position for position, (own, _) in enumerate(self._arguments) if own == field]

    def _is_whole_stack(self, column: tuple[Weight, ...]) -> bool:
        argument, dim, row = column[0]
        rows = range(0 if row is None else self.cut.trace.arguments[argument].shape[dim])
        return column == tuple(Weight(argument, dim, row) for row in rows)


class BoundLoss(NamedTuple):
    """The three parts of a loss, with all that they need apart from a microbatch."""

    loss: CutLoss
    model: Model
    context: Any

    def first(self, batch: PyTree, meta: PyTree) -> PyTree:
        return self.loss.first(self, batch, meta)

    def block(self, layer: tuple[PyTree, ...], index: jax.Array | int, x: PyTree, meta: PyTree) -> PyTree:
        """`layer` is the share of `params`, `variables` and `frozen` that layer `index` has."""
        return self.loss.block(self, layer, index, x, meta)

    def last(self, x: PyTree, batch: PyTree, meta: PyTree) -> dict[str, Any]:
        """The results of the loss."""
        return self.loss.last(self, x, batch, meta)


def _layers_at(staged: StagedLoss, inputs: LossInputs, flat: FlatTrace) -> Layers:
    """The weights of each layer, where the user has said that they are."""
    layers: Layers = [[] for _ in range(staged.depth(inputs.params, inputs.variables, inputs.frozen))]
    trees = inputs.params, inputs.frozen, inputs.variables
    for positions in with_leaves(trees, range(len(jax.tree.leaves(trees)))):
        _, found = pop_layers(positions, staged.blocks)
        for index, layer in enumerate(layers):
            own = listed(found)
            layer += (
                map(Weight, jax.tree.leaves(own[index]))
                if own
                else (Weight(x, 0, index) for x in jax.tree.leaves(found))
            )
    used = {operand for node in flat.graph.nodes for operand in node.operands}
    columns = [column for column in zip(*layers, strict=True) if flat.weights.get(column[0]) in used]
    return list(map(list, zip(*columns, strict=True)))


def _sent(cut: Cut, arrays: Sequence[Any]) -> list[jax.Array]:
    """The activations as plain arrays of fixed types."""
    pairs = zip(cut.activations, arrays, strict=True)
    plain = [jax.random.key_data(x) if is_key(x) else jnp.asarray(x, it.from_first.dtype) for it, x in pairs]
    return _only_real_gradients(cut, plain)


def _received(cut: Cut, values: Sequence[Value], x: Sequence[jax.Array]) -> dict[Value, Any]:
    pairs = zip(values, _only_real_gradients(cut, x), strict=True)
    return {value: jax.random.wrap_key_data(x, dtype=value.dtype) if is_key(value) else x for value, x in pairs}


def _only_real_gradients(cut: Cut, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    pairs = zip(cut.activations, arrays, strict=True)
    return [lax.stop_gradient(x) if cut.differentiated.isdisjoint(it.stands_for) else x for it, x in pairs]


def _outline(cut: Cut) -> list[tuple[tuple[int, ...], str | None]]:
    values = (activation.stands_for[-1] for activation in cut.activations)
    return [(value.shape, value.node.name if value.node else value.name) for value in values]
