"""One time slot of a pipeline: what each stage works on, and its pass.

Nothing is differentiated through the schedule. The backward pass takes the `jax.vjp` of one layer at a time, from what
the forward pass has kept in a ring buffer. Transfers between stages stay outside every branch.

A *chunk* is a run of consecutive layers on one stage. The *ends* are what the loss computes before all the layers
(`embed`) and after them (`head`).
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._common.loss import PREDICTIONS
from jaxdist._common.trees import PyTree, floats, shapes_of, upcast, with_floats
from jaxdist._execution.batch_layout import Microbatch
from jaxdist._execution.runner import Backward, SharedAndLayers, Totals, add_scaled
from jaxdist._pipeline import chunks
from jaxdist._pipeline.chunks import Arrays, Chunk, InFlight, Sums
from jaxdist._pipeline.ends import Ends
from jaxdist._pipeline.layer_passes import LayerPasses, Recomputing
from jaxdist._pipeline.partitioned_loss import BoundLoss
from jaxdist._pipeline.stages import FIRST, LAST, entry
from jaxdist._plans.mesh import shard_axes
from jaxdist._plans.schedule import FORWARD, Schedule, bookings_of, most_waiting, splits_backward


class SlotWork(NamedTuple):
    """What each stage does in one slot."""

    microbatch: jax.Array
    chunk: jax.Array
    saved_at: jax.Array  # where in the ring the forward pass keeps what the backward pass needs
    is_busy: jax.Array
    is_first: jax.Array  # whether the chunk is the first of the model
    is_last: jax.Array


class BackwardCarry(NamedTuple):
    in_flight: InFlight
    shared_grads: Arrays
    layers: Sums
    totals: Totals


class Slots:
    """Runs the time slots that take one stack of microbatches through one replica's stages.

    Attributes:
        no_activations: Zeros in the shape of the activations that the stages send.
        no_totals: The totals of no examples.
    """

    def __init__(
        self, loss: BoundLoss, microbatches: Microbatch, schedule: Schedule, ends: Ends, table: np.ndarray
    ) -> None:
        """`table` says which layers each stage runs."""
        self.loss, self.microbatches, self.schedule = loss, microbatches, schedule
        self.ends, self.stages, self._table = ends, ends.stages, table
        layers, saves_memory = loss.model.layers, loss.passes.recompute and loss.passes.recompute.repeats
        self._layers = layers if schedule.chunks > 1 or saves_memory else chunks.unrolled_if_faster(layers, self.stages)
        self.no_totals = jax.eval_shape(Totals.of, loss.loss.trace.outputs.results).of_nothing()
        self.no_activations = self.stages.zeros(loss.loss.activation_shapes)

    def work(self, tick: Any, slot: str, kind: str | None = None) -> SlotWork:
        """Looks up each stage's task in a slot of this tick. It is of the slot's own kind, unless `kind` is given."""
        schedule = self.schedule
        table = np.zeros((schedule.backward_ticks.stop, schedule.stages, 4), np.int32)
        for task, booked_kind, booked_tick, booked_slot in bookings_of(schedule):
            if (booked_slot, booked_kind) == (slot, kind or slot):
                in_ring = task.forward % schedule.saved_inputs
                table[booked_tick, task.stage] = task.microbatch, task.chunk, in_ring, True
        microbatch, chunk, saved_at, is_busy = jnp.asarray(table)[tick][self.stages.ids].T
        in_model = jnp.where(is_busy, chunk * schedule.stages + self.stages.ids, -1)  # among all the model's chunks
        last = schedule.chunks * schedule.stages - 1
        work = SlotWork(microbatch, chunk, saved_at, in_model >= 0, in_model == 0, in_model == last)
        return self.stages.constrain(work, jax.P())  # Every device knows all of it, so no branch waits for a message.

    def embed(self, loss: BoundLoss, work: SlotWork) -> PyTree:
        microbatch = self._microbatch(FIRST, work)
        return loss.first(*microbatch)

    def head(self, loss: BoundLoss, x: PyTree, work: SlotWork) -> tuple[jax.Array, Totals]:
        microbatch = self._microbatch(LAST, work)
        results = loss.last(x, *microbatch)
        return results["loss"], Totals.of(results)

    def predictions(self, x: PyTree, work: SlotWork) -> PyTree:
        microbatch = self._microbatch(LAST, work)
        return jax.tree.map(jnp.asarray, self.loss.last(x, *microbatch)[PREDICTIONS].value)

    def evaluate(self, received: PyTree, work: SlotWork) -> PyTree:
        """Each stage's output, from what it has `received` of the stage before."""
        run = functools.partial(chunks.evaluate, self.stages, self.loss)
        return self.stages.each(run, self._chunks(work), self._inputs(received, work))

    def forward(
        self, received: PyTree, work: SlotWork, passes: LayerPasses, ring: PyTree, saved_at: jax.Array
    ) -> tuple[PyTree, PyTree]:
        """As `evaluate`, and also gives `ring` with what the layers keep. All stages write at the same place."""
        run = functools.partial(chunks.forward, self.stages, passes, saved_at)
        return self.stages.each(run, self._chunks(work), self._inputs(received, work), ring)

    def layer_passes(self, layer: Recomputing, in_flight: InFlight) -> LayerPasses:
        """Traces a layer's passes, which all slots then share."""
        found = []

        def of_a_stage(chunk: Chunk, x: PyTree, factor: jax.Array | None) -> None:
            shapes = shapes_of((chunk.layer(0), chunk.meta, x, factor))
            found.append(LayerPasses(layer, *shapes, is_split=splits_backward(self.schedule)))

        chunk = self._chunks(self.work(0, FORWARD))
        jax.eval_shape(lambda: self.stages.each(of_a_stage, chunk, self.no_activations, in_flight.factor))
        return found[-1]

    def empty_ring(self, passes: LayerPasses) -> PyTree:
        """A ring buffer with a row for each layer of a chunk in each forward pass that can be in flight."""
        return chunks.empty_ring(self.stages, passes.kept, self.schedule.saved_inputs * self._table.shape[-1])

    def no_sums(self, passes: LayerPasses) -> Sums:
        def zeros(layers: tuple[PyTree, ...]) -> Arrays:
            return [jnp.zeros_like(upcast(x)) for x in floats(layers[0])]

        grads = list(map(zeros, self._layers)) if isinstance(self._layers, list) else zeros(self._layers)
        rows = most_waiting(self.schedule) * self._table.shape[-1]
        return Sums(grads, chunks.empty_ring(self.stages, passes.put_off, rows))

    def stacked(self, sums: Sums) -> Arrays:
        """The gradients of the stage's layers, stacked as their weights are."""
        is_unrolled = isinstance(self._layers, list)
        return [jnp.stack(column) for column in zip(*sums.grads, strict=True)] if is_unrolled else sums.grads

    def weights(self, carry: BackwardCarry, work: SlotWork, passes: LayerPasses, ring: PyTree) -> BackwardCarry:
        """The pass for the gradients that a backward pass has put off."""
        operands = work.saved_at, self._put_off_at(work), self._chunks(work), ring, carry.layers
        return carry._replace(layers=chunks.weights(self.stages, passes, *operands))

    def backward(
        self, carry: BackwardCarry, work: SlotWork, start: Backward, passes: LayerPasses, ring: PyTree, outputs: PyTree
    ) -> BackwardCarry:
        """The backward pass, from the `ring` that `forward` has filled and the `outputs` that it gave.

        `outputs` is None in a slot that never runs the head.
        """

        def through_head(in_flight: InFlight, total: Arrays, totals: Totals) -> tuple[InFlight, Arrays, Totals]:
            def head(weights: Arrays, x: Arrays) -> tuple[jax.Array, Totals]:
                return self.head(last.loss_with(weights), with_floats(output, x), work)

            output = self.stages.at(LAST, outputs)
            loss, pullback, new = jax.vjp(head, last.weights, floats(output), has_aux=True)
            cotangent, own_factor = start.start(loss, new.weight)
            grads, cotangents = pullback(cotangent)
            factor = None if in_flight.factor is None else own_factor
            in_flight = self.stages.set(LAST, in_flight, InFlight(cotangents, factor))
            return in_flight, add_scaled(total, grads, factor), totals.add(new)

        def through_embedding(total: Arrays) -> Arrays:
            _, pullback = jax.vjp(lambda weights: floats(self.embed(first.loss_with(weights), work)), first.weights)
            arrived = self.stages.at(FIRST, in_flight)
            (grads,) = pullback(arrived.cotangents)
            return add_scaled(total, grads, arrived.factor)

        first = _End(self.loss, [use.in_first for use in self.ends.trained])
        last = _End(self.loss, [use.in_last for use in self.ends.trained])
        in_flight, shared_grads, layers, totals = carry

        if outputs is not None:
            before = in_flight, last.own(shared_grads), totals
            in_flight, own_grads, totals = lax.cond(self.runs_head(work), through_head, lambda *same: same, *before)
            shared_grads = last.with_own(shared_grads, own_grads)

        run = functools.partial(chunks.backward, self.stages, passes)
        operands = work.saved_at, self._put_off_at(work), self._chunks(work), ring, in_flight, layers
        cotangents, layers = self.stages.each(run, *operands)
        in_flight = in_flight._replace(cotangents=cotangents)

        own_grads = lax.cond(self._runs_embedding(work), through_embedding, lambda same: same, first.own(shared_grads))
        shared_grads = self.ends.constrain(first.with_own(shared_grads, own_grads))
        return BackwardCarry(in_flight, shared_grads, layers, totals)

    def shift(self, tree: PyTree, by: int) -> PyTree:
        """Sends `tree` to the next or the previous stage. It wraps around only if a stage has several chunks."""
        return self.stages.shift(tree, by, wraps_around=self.schedule.chunks > 1)

    def runs_head(self, work: SlotWork) -> jax.Array:
        return self.stages.at(LAST, work.is_last)

    def _runs_embedding(self, work: SlotWork) -> jax.Array:
        return self.stages.at(FIRST, work.is_first)

    def _put_off_at(self, work: SlotWork) -> jax.Array:
        return work.microbatch % max(1, most_waiting(self.schedule))

    def _inputs(self, received: PyTree, work: SlotWork) -> PyTree:
        def with_embedding(x: PyTree) -> PyTree:
            return self.stages.set(FIRST, x, self.embed(self.loss, work))

        return lax.cond(self._runs_embedding(work), with_embedding, lambda x: x, received)

    def _microbatch(self, end: int, work: SlotWork) -> Microbatch:
        microbatch = entry(self.microbatches, self.stages.at(end, work.microbatch))
        # Otherwise the compiler may reshard the whole batch to suit the weights, in a copy that grows with it.
        spec = jax.P(shard_axes(self.ends.mesh.shape)) if self.stages.pipelines == 1 else jax.P()
        return microbatch._replace(batch=self.stages.constrain(microbatch.batch, spec))

    def _chunks(self, work: SlotWork) -> Chunk:
        """The chunk that each stage runs in this slot."""
        table = self._table
        start = work.chunk * table.shape[-1] if self.schedule.chunks > 1 else None
        positions = jnp.where(work.is_busy[..., None], jnp.asarray(table)[self.stages.ids, work.chunk], -1)
        return Chunk(self._layers, start, positions, jax.tree.map(lambda x: x[work.microbatch], self.microbatches.meta))


class _End(NamedTuple):
    """One end of the loss. It is differentiated only by the parameters that it reads, so it makes no zero gradients."""

    loss: BoundLoss
    reads: list[bool]  # for each float among the parameters outside the layers

    @property
    def weights(self) -> Arrays:
        return self.own(floats(self.loss.model.params.shared))

    def own(self, arrays: Arrays) -> Arrays:
        """The entries of `arrays` for the parameters that this end reads."""
        return list(itertools.compress(arrays, self.reads))

    def with_own(self, arrays: Arrays, new: Arrays) -> Arrays:
        """`arrays`, with those entries replaced by `new`."""
        supply = iter(new)
        return [next(supply) if is_read else x for x, is_read in zip(arrays, self.reads, strict=True)]

    def loss_with(self, weights: Arrays) -> BoundLoss:
        shared = self.loss.model.params.shared
        params = SharedAndLayers(with_floats(shared, self.with_own(floats(shared), weights)), None)
        return self.loss.for_gradient()._replace(model=self.loss.model._replace(params=params))
