"""Runs one microbatch forward or backward through one chunk of layers on one stage.

A *chunk* is a run of consecutive layers. A stage has one, or several under an interleaved schedule. What a layer's
backward pass needs waits in a ring buffer, the `ring`: the layer's input (`Recomputing`), or its residuals (`Keeping`).
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.divergence import results_that_depend
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Jaxpr, as_function
from jaxdist._collectives.mean import scaled
from jaxdist._common.trees import PyTree, floats, nbytes, row, with_floats, with_leaves
from jaxdist._kernels.operands import platform
from jaxdist._pipeline.partitioned_loss import BoundLoss
from jaxdist._pipeline.stages import Stages, entry, with_entry

Arrays = list[jax.Array]


class Layer(NamedTuple):
    """What a layer is given apart from the microbatch."""

    arrays: tuple[PyTree, ...]  # this layer's slice of the parameters, the variables and the frozen weights
    position: jax.Array  # its index in the model


class Recomputing:
    """Keeps a layer's input, and runs the layer again in the backward pass."""

    _buffers_residuals = False

    def __init__(self, loss: BoundLoss) -> None:
        self._loss = loss

    def forward(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """The layer's output, and what to keep for the backward pass."""
        return self._loss.block(*layer, x, meta), x

    def backward(self, layer: Layer, meta: PyTree, kept: PyTree, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        """The gradients of the layer's parameters, and the cotangents of its input."""
        _, pullback = self._linearize(layer, meta, kept)
        return pullback(cotangents)

    def _linearize(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, Callable[[Arrays], Any]]:
        (params, *untrained), loss = layer.arrays, self._loss.for_gradient(in_loop=self._buffers_residuals)

        def block(weights: Arrays, activations: Arrays) -> tuple[Arrays, PyTree]:
            own = with_floats(params, weights), *untrained
            y = loss.block(own, layer.position, with_floats(x, activations), meta)
            return floats(y), y

        _, pullback, y = jax.vjp(block, floats(params), floats(x), has_aux=True)
        return y, pullback


class _LinearizedLayer(NamedTuple):
    jaxpr: Jaxpr  # from the layer, the microbatch's meta and the input to the output and the residuals
    results: tuple[PyTree, PyTree]  # the shapes of the output, and of the pullback, whose leaves are the residuals
    is_kept: list[bool]  # for each residual
    from_weights: Jaxpr  # from the same arguments to the other residuals, which follow from the layer alone


class Keeping(Recomputing):
    """Keeps a layer's residuals, so that it runs only once.

    Among the residuals are the weights, and casts or transposes of them. These are the same for every microbatch, so
    they are left out, and the backward pass recomputes them.
    """

    _buffers_residuals = True
    # All passes share one trace, so that the residuals of one fit the pullback of another.
    _trace: _LinearizedLayer | None = None

    def forward(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        self._trace = self._trace or self._new_trace(layer, meta, x)
        jaxpr, results, is_kept, _ = self._trace
        y, pullback = with_leaves(results, as_function(jaxpr)(*jax.tree.leaves((layer, meta, x))))
        return y, list(itertools.compress(jax.tree.leaves(pullback), is_kept))

    def backward(self, layer: Layer, meta: PyTree, kept: PyTree, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        assert self._trace is not None
        _, (_, pullback), is_kept, from_weights = self._trace
        weights = jax.tree.leaves(layer)
        unread = [jnp.zeros(x.shape, x.dtype) for x in from_weights.in_avals[len(weights) :]]
        saved, recomputed = iter(kept), iter(as_function(from_weights)(*weights, *unread))
        return with_leaves(pullback, [next(saved if flag else recomputed) for flag in is_kept])(cotangents)

    def _new_trace(self, layer: Layer, meta: PyTree, x: PyTree) -> _LinearizedLayer:
        jaxpr, (y, pullback) = jax.make_jaxpr(self._linearize, return_shape=True)(layer, meta, x)
        flat = Flat.of(jaxpr)
        weight_count, output_count = len(jax.tree.leaves(layer)), len(jax.tree.leaves(y))
        of_microbatch = set(flat.arguments[weight_count:])
        for eqn in flat.eqns:
            marked = [isinstance(var, core.Var) and var in of_microbatch for var in eqn.invars]
            of_microbatch.update(itertools.compress(eqn.outvars, results_that_depend(eqn, marked)))
        is_kept = [isinstance(var, core.Var) and var in of_microbatch for var in flat.results[output_count:]]
        flat.results = [var for var, flag in zip(flat.results[output_count:], is_kept, strict=True) if not flag]
        flat.eqns = flat.equations_for(flat.results)
        return _LinearizedLayer(jaxpr, (y, pullback), is_kept, Flat.of(flat.closed()).closed())


# A stage unrolls at most this many layers, and only if each has this many bytes of weights.
_FEW_LAYERS = 4
_LARGE_LAYER = 2**20


class InFlight(NamedTuple):
    """What travels backward from stage to stage."""

    cotangents: Arrays
    factor: jax.Array  # for the gradients that these give; see `Backward.start`


class Chunk(NamedTuple):
    """What a stage runs in one time slot of the schedule.

    Attributes:
        layers: All the layers of the stage: stacked, or in a list if they are unrolled.
        start: Where the chunk starts among them, or None if the stage has only one. A `vmap` over the stages then
            finds that all take the same slice, and does not turn it into a gather.
        positions: The place of each of the chunk's layers in the model, or -1 where there is nothing to do.
        meta: The microbatch's data other than its examples, such as its key.
    """

    layers: tuple[PyTree, ...] | list[tuple[PyTree, ...]]
    start: jax.Array | None
    positions: jax.Array
    meta: PyTree

    @property
    def length(self) -> int:
        return self.positions.shape[-1]

    def on_stage(self, index: jax.Array) -> jax.Array:
        """The index among the stage's layers, of the chunk's layer `index`."""
        return index if self.start is None else self.start + index

    def is_busy(self, index: jax.Array) -> jax.Array:
        return entry(self.positions, index) >= 0

    def layer(self, index: Any) -> Layer:
        arrays = self.layers[index] if isinstance(self.layers, list) else entry(self.layers, self.on_stage(index))
        return Layer(arrays, entry(self.positions, index))

    def scan(self, fn: Callable[[Any, Any], tuple[Any, None]], carry: Any, reverse: bool = False) -> Any:
        """The last carry of `fn(carry, index)` over the chunk's layers."""
        if not isinstance(self.layers, list):
            return lax.scan(fn, carry, jnp.arange(self.length), reverse=reverse)[0]
        for index in reversed(range(self.length)) if reverse else range(self.length):
            carry, _ = fn(carry, index)
        return carry


def unrolled_if_faster(layers: tuple[PyTree, ...], stages: Stages) -> tuple[PyTree, ...] | list[tuple[PyTree, ...]]:
    """A stage's stacked layers as a list, if that runs faster, and otherwise as they are.

    On a CPU, a matmul cannot read a row of a stack in place, so a scan copies each layer's weights in every pass. A
    list copies them once in a step, but the program then grows with its length.
    """
    if not stages.is_manual or platform() != "cpu":
        return layers
    leaves = jax.tree.leaves(layers)
    length = len(leaves[0])
    is_faster = 1 < length <= _FEW_LAYERS and sum(map(nbytes, leaves)) >= length * _LARGE_LAYER
    return [row(layers, index) for index in range(length)] if is_faster else layers


def evaluate(stages: Stages, loss: BoundLoss, chunk: Chunk, x: PyTree) -> PyTree:
    """The chunk's output."""

    def layer(x: PyTree, index: jax.Array) -> tuple[PyTree, None]:
        def run() -> tuple[PyTree, None]:
            return loss.block(*chunk.layer(index), x, chunk.meta), None

        return stages.when(chunk.is_busy(index), run, x, None)

    return chunk.scan(layer, x)


def forward(
    stages: Stages, passes: Recomputing, saved_at: jax.Array, chunk: Chunk, x: PyTree, ring: PyTree
) -> tuple[PyTree, PyTree]:
    """The chunk's output, and `ring` with what its layers keep. The ring has a row for each layer of each pass."""

    def layer(carry: tuple[PyTree, PyTree], index: jax.Array) -> tuple[Any, None]:
        x, ring = carry

        def run() -> tuple[PyTree, PyTree]:
            y, kept = passes.forward(chunk.layer(index), chunk.meta, x)
            return y, with_entry(ring, saved_at * chunk.length + index, kept)

        return stages.when(chunk.is_busy(index), run, x, ring), None

    return chunk.scan(layer, (x, ring))


def backward(
    stages: Stages,
    passes: Recomputing,
    saved_at: jax.Array,
    chunk: Chunk,
    ring: PyTree,
    in_flight: InFlight,
    total: Arrays,
) -> tuple[Arrays, Arrays]:
    """The cotangents of the chunk's input, and the stage's `total` with the gradients of the chunk's layers added."""

    def layer(carry: tuple[Arrays, Arrays], index: jax.Array) -> tuple[Any, None]:
        cotangents, total = carry
        is_busy, on_stage = chunk.is_busy(index), chunk.on_stage(index)

        def run() -> tuple[Arrays, Arrays]:
            kept = entry(ring, saved_at * chunk.length + index)
            grads, earlier = passes.backward(chunk.layer(index), chunk.meta, kept, cotangents)
            # A factor of 0 leaves out whatever an idle slot has made of its zeros, even NaN.
            factor = jnp.where(is_busy, in_flight.factor, 0)
            return earlier, _added_at(total, on_stage, [scaled(grad, factor) for grad in grads], stages)

        return stages.when(is_busy, run, cotangents, total), None

    return chunk.scan(layer, (in_flight.cotangents, total), reverse=True)


def _added_at(total: Arrays, index: jax.Array, grads: Arrays, stages: Stages) -> Arrays:
    # On a CPU, a slice and an update would copy the row out first, which takes twice as long.
    if stages.is_manual and platform() == "cpu":
        options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return [x.at[index].add(grad, **options) for x, grad in zip(total, grads, strict=True)]
    return with_entry(total, index, jax.tree.map(jnp.add, entry(total, index), grads))
