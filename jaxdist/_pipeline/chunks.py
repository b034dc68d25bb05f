"""Runs one microbatch forward or backward through one chunk of layers on one stage.

A *chunk* is a run of consecutive layers. A stage has one, or several under an interleaved schedule. What a layer's
backward pass needs waits in a ring buffer, the `ring`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._collectives.mean import scaled
from jaxdist._common.trees import PyTree, nbytes, row, upcast
from jaxdist._execution.runner import add_scaled
from jaxdist._kernels.operands import platform
from jaxdist._passes.wide_results import with_wide_results
from jaxdist._pipeline.layer_passes import Layer, LayerPasses
from jaxdist._pipeline.partitioned_loss import BoundLoss
from jaxdist._pipeline.stages import Stages, entry, with_entry

Arrays = list[jax.Array]


# A stage unrolls at most this many layers, and only if each has this many bytes of weights.
_FEW_LAYERS = {"cpu": 4, "gpu": 10}
_LARGE_LAYER = 2**20


class InFlight(NamedTuple):
    """What travels backward from stage to stage."""

    cotangents: Arrays
    factor: jax.Array | None  # for the gradients that these give, if it differs by microbatch; see `Backward.start`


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

    @property
    def is_unrolled(self) -> bool:
        return isinstance(self.layers, list)

    def on_stage(self, index: jax.Array) -> jax.Array:
        """The index among the stage's layers, of the chunk's layer `index`."""
        return index if self.start is None else self.start + index

    def is_busy(self, index: jax.Array) -> jax.Array:
        return entry(self.positions, index) >= 0

    def layer(self, index: Any) -> Layer:
        arrays = self.layers[index] if self.is_unrolled else entry(self.layers, self.on_stage(index))
        return Layer(arrays, entry(self.positions, index))

    def scan(self, fn: Callable[[Any, Any], tuple[Any, None]], carry: Any, reverse: bool = False) -> Any:
        """The last carry of `fn(carry, index)` over the chunk's layers."""
        if not self.is_unrolled:
            return lax.scan(fn, carry, jnp.arange(self.length), reverse=reverse)[0]
        for index in reversed(range(self.length)) if reverse else range(self.length):
            carry, _ = fn(carry, index)
        return carry


def unrolled_if_faster(layers: tuple[PyTree, ...], stages: Stages) -> tuple[PyTree, ...] | list[tuple[PyTree, ...]]:
    """A stage's stacked layers as a list, if that runs faster, and otherwise as they are.

    A matmul cannot read or add to a row of a stack in place, so a scan copies each layer's weights and gradients in
    every pass. A list copies them once in a step, but the program then grows with its length.
    """
    if not stages.is_manual:
        return layers
    leaves = jax.tree.leaves(layers)
    length = len(leaves[0])
    is_faster = 1 < length <= _FEW_LAYERS.get(platform(), 0) and sum(map(nbytes, leaves)) >= length * _LARGE_LAYER
    return [row(layers, index) for index in range(length)] if is_faster else layers


def empty_ring(stages: Stages, shapes: PyTree, rows: int) -> PyTree:
    """A ring buffer of zeros, with this many `rows` in these `shapes` for each stage."""
    return stages.zeros(jax.tree.map(lambda x: x.update(shape=(rows, *_stored_shape(stages, x))), shapes))


def _stored_shape(stages: Stages, x: Any) -> tuple[int, ...]:
    """Flat on a GPU, whose compiler may otherwise give a ring another layout in each pass, and transpose it all."""
    return (x.size,) if stages.is_manual and platform() == "gpu" else x.shape


def _put(stages: Stages, ring: PyTree, index: jax.Array, new: PyTree) -> PyTree:
    return with_entry(ring, index, jax.tree.map(lambda x: x.reshape(_stored_shape(stages, x)), new))


def _take(ring: PyTree, index: jax.Array, shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x, like: x.reshape(like.shape), entry(ring, index), shapes)


def evaluate(stages: Stages, loss: BoundLoss, chunk: Chunk, x: PyTree) -> PyTree:
    """The chunk's output."""

    def layer(x: PyTree, index: jax.Array) -> tuple[PyTree, None]:
        def run() -> tuple[PyTree, None]:
            return loss.block(*chunk.layer(index), x, chunk.meta), None

        return stages.when(chunk.is_busy(index), run, x, None)

    return chunk.scan(layer, x)


def forward(
    stages: Stages, passes: LayerPasses, saved_at: jax.Array, chunk: Chunk, x: PyTree, ring: PyTree
) -> tuple[PyTree, PyTree]:
    """The chunk's output, and `ring` with what its layers keep. The ring has a row for each layer of each pass."""

    def layer(carry: tuple[PyTree, PyTree], index: jax.Array) -> tuple[Any, None]:
        x, ring = carry

        def run() -> tuple[PyTree, PyTree]:
            y, kept = passes.layer.forward(chunk.layer(index), chunk.meta, x)
            return y, _put(stages, ring, saved_at * chunk.length + index, kept)

        return stages.when(chunk.is_busy(index), run, x, ring), None

    return chunk.scan(layer, (x, ring))


class Sums(NamedTuple):
    """What a stage's backward passes add to."""

    grads: PyTree  # of its layers: a stack for each weight, or a list of weights for each layer if they are unrolled
    put_off: PyTree  # a ring of what the passes for the weights' gradients will need, if the schedule has such


def backward(
    stages: Stages,
    passes: LayerPasses,
    saved_at: jax.Array,
    put_off_at: jax.Array,
    chunk: Chunk,
    ring: PyTree,
    in_flight: InFlight,
    sums: Sums,
) -> tuple[Arrays, Sums]:
    """The cotangents of the chunk's input, and the stage's `sums` with the chunk's layers added."""

    def layer(carry: tuple[Arrays, Sums], index: jax.Array) -> tuple[Any, None]:
        cotangents, (total, put_off) = carry
        is_busy, own = chunk.is_busy(index), _LayerSum(stages, chunk, total, index)
        # A factor of 0 leaves out whatever an idle slot has made of its zeros, even NaN. A manual stage skips those.
        factor = in_flight.factor
        if factor is not None and not stages.is_manual:
            factor = jnp.where(is_busy, factor, 0)

        def run() -> tuple[Arrays, tuple[Arrays, PyTree]]:
            saved = chunk.layer(index), chunk.meta, _take(ring, saved_at * chunk.length + index, passes.kept)
            if passes.split is None:
                buffers, earlier = own.plus(lambda: passes.layer.backward(*saved, cotangents), factor)
                return earlier, (buffers, put_off)
            grads, earlier, operands = passes.split.first(saved, cotangents)
            buffers, _ = own.plus(lambda: (grads, None), factor)
            return earlier, (buffers, _put(stages, put_off, put_off_at * chunk.length + index, (operands, factor)))

        earlier, (buffers, new_put_off) = stages.when(is_busy, run, cotangents, (own.buffers, put_off))
        return (earlier, Sums(own.total_with(buffers), new_put_off)), None

    return chunk.scan(layer, (in_flight.cotangents, sums), reverse=True)


def weights(
    stages: Stages,
    passes: LayerPasses,
    saved_at: jax.Array,
    put_off_at: jax.Array,
    chunk: Chunk,
    ring: PyTree,
    sums: Sums,
) -> Sums:
    """The stage's `sums` with the gradients added that one backward pass through the chunk has put off."""
    split = passes.split
    assert split is not None

    def layer(total: PyTree, index: jax.Array) -> tuple[PyTree, None]:
        own = _LayerSum(stages, chunk, total, index)

        def run() -> tuple[None, Arrays]:
            operands, factor = _take(sums.put_off, put_off_at * chunk.length + index, passes.put_off)
            saved = chunk.layer(index), chunk.meta, _take(ring, saved_at * chunk.length + index, passes.kept)
            return None, own.plus(lambda: (split.second(saved, operands), None), factor)[0]

        return own.total_with(stages.when(chunk.is_busy(index), run, None, own.buffers)[1]), None

    return sums._replace(grads=chunk.scan(layer, sums.grads))


class _LayerSum(NamedTuple):
    """The place of the chunk's layer `position` in a stage's `total` of gradients."""

    stages: Stages
    chunk: Chunk
    total: PyTree
    position: Any

    @property
    def buffers(self) -> Arrays:
        """The arrays that hold it: the layer's own, or the stacks of all the layers."""
        return self.total[self.position] if self.chunk.is_unrolled else self.total

    def total_with(self, buffers: Arrays) -> PyTree:
        if not self.chunk.is_unrolled:
            return buffers
        return [buffers if position == self.position else own for position, own in enumerate(self.total)]

    def plus(self, fn: Callable[[], tuple[Any, PyTree]], factor: jax.Array | None) -> tuple[Arrays, PyTree]:
        """The `buffers` with `factor` times the gradients added that `fn` returns, and what else it returns."""
        grads, others = with_wide_results(fn) if self.chunk.is_unrolled and factor is None else fn()
        pairs = zip(self.buffers, grads, strict=True)
        return [x if grad is None else self._added(x, grad, factor) for x, grad in pairs], others

    def _added(self, buffer: jax.Array, grad: jax.Array, factor: jax.Array | None) -> jax.Array:
        if self.chunk.is_unrolled:
            return add_scaled(buffer, grad, factor)
        index = self.chunk.on_stage(self.position)
        # On a CPU, a slice and an update would copy the row out first, which takes twice as long.
        if self.stages.is_manual and platform() == "cpu":
            term = upcast(grad) if factor is None else scaled(grad, factor)
            return buffer.at[index].add(term, mode="promise_in_bounds", wrap_negative_indices=False)
        return with_entry(buffer, index, add_scaled(entry(buffer, index), grad, factor))
