"""Running a schedule as one JAX program.

Nothing is differentiated through the schedule. A stage saves only each layer's input, and its backward pass takes the
`jax.vjp` of one layer at a time. Transfers between stages stay outside every branch.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._loss import Backward, Feed, Tally, add, tally, weighted
from jaxdist._pipeline.schedule import Schedule
from jaxdist._pipeline.staged import Bound, Model, Parts, StagedLoss, refuse_changes
from jaxdist._pipeline.stages import Stages, arrange, assign_layers, put, row, with_row
from jaxdist._trees import PyTree, floats, widen, with_floats, zeros_like


class Gradient(NamedTuple):
    """What a replica's microbatches give. `factor * grads` is the gradient of `weight * loss`."""

    grads: Parts
    factor: Any
    tally: Tally
    variables: Parts


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Takes a replica's microbatches through the stages."""

    loss: StagedLoss
    schedule: Schedule
    depth: int

    @functools.cached_property
    def table(self) -> np.ndarray:
        return assign_layers(self.depth, self.schedule.stages, self.schedule.chunks)

    def arrange(self, tree: PyTree) -> Parts:
        shared, layers = self.loss.split(tree)
        return Parts(shared, arrange(layers, self.table))

    def evaluate(self, model: Model, feeds: Feed, context: Any) -> Tally:
        run = _Run(self, Bound(self.loss, model, self.depth, context), feeds)

        def tick(carry: tuple[PyTree, Tally], tick: jax.Array) -> Any:
            work = run.work(tick, "forward")
            y, _ = run.advance(run.receive(carry[0], work), work)
            seen = lax.cond(work.leaving, lambda: run.head(run.bound, row(y, -1), work)[1], lambda: run.no_tally)
            return (y, add(carry[1], seen)), None

        (_, total), _ = lax.scan(tick, (run.no_activations, run.no_tally), jnp.arange(len(self.schedule.forward_ticks)))
        return run.stages.total(total)

    def differentiate(self, model: Model, feeds: Feed, context: Any, backward: Backward) -> Gradient:
        run = _Run(self, Bound(self.loss, model, self.depth, context), feeds)
        ring = self.schedule.saved_inputs
        forwards, backwards = self.schedule.forward_ticks, self.schedule.backward_ticks

        def tick(has_forward: bool, has_backward: bool, carry: tuple[PyTree, PyTree, _Sums], tick: jax.Array) -> Any:
            x, saved, sums = carry
            if has_backward:
                sums = sums._replace(flow=run.stages.shift(sums.flow, -1))
            if has_forward:
                work = run.work(tick, "forward")
                x, inputs = run.advance(run.receive(x, work), work)
                saved = put(saved, tick % ring, (x, inputs), dim=1)
            if has_backward:
                work = run.work(tick, "backward")
                y, inputs = run.stages.each(row, saved, work.saved_at)
                sums = run.pull_back(sums, y, inputs, work, backward)
            return (x, saved, sums), None

        x = run.no_activations
        inputs = jax.tree.map(lambda x: x[:, None].repeat(self.table.shape[-1], 1), x)
        saved = jax.tree.map(lambda x: jnp.zeros((len(x), ring, *x.shape[1:]), x.dtype), (x, inputs))
        grads = Parts(*([jnp.zeros_like(widen(w)) for w in floats(part)] for part in model.params))
        flow = floats(x), jnp.zeros(len(run.stages.ids), run.no_tally.weight.dtype)
        carry = x, saved, _Sums(flow, grads, run.no_tally)
        # Warm-up, steady state and drain are a scan each, so that none has a slot that is always idle.
        for phase, group in itertools.groupby(range(backwards.stop), lambda t: (t in forwards, t in backwards)):
            ticks = list(group)
            carry, _ = lax.scan(functools.partial(tick, *phase), carry, jnp.arange(ticks[0], ticks[-1] + 1))
        _, grads, seen = carry[-1]
        shared, seen = run.stages.total((grads.shared, seen))
        return Gradient(Parts(shared, grads.layers), 1.0, seen, model.variables)


class _Work(NamedTuple):
    """What each stage at hand does in one slot."""

    microbatch: jax.Array
    chunk: jax.Array
    saved_at: jax.Array
    busy: jax.Array
    is_first: jax.Array  # whether it is the model's first part
    is_last: jax.Array

    @property
    def entering(self) -> jax.Array:
        return self.is_first[0]

    @property
    def leaving(self) -> jax.Array:
        return self.is_last[-1]


class _Slot(NamedTuple):
    at: jax.Array  # among the stage's own layers
    layer: jax.Array  # among the model's, or -1 if there is nothing to do


class _Sums(NamedTuple):
    flow: tuple[list[jax.Array], jax.Array]  # the cotangents in flight, and the factors of `Backward.start`
    grads: Parts
    tally: Tally


class _Run:
    def __init__(self, pipeline: Pipeline, bound: Bound, feeds: Feed) -> None:
        self.schedule, self.table, self.bound, self.feeds = pipeline.schedule, pipeline.table, bound, feeds
        self.stages = Stages(self.schedule.stages)
        work = self.work(0, "forward")
        x = jax.eval_shape(lambda: self.embed(bound, work))
        self.no_tally = zeros_like(jax.eval_shape(lambda x: self.head(bound, x, work)[1], x))
        self.no_activations = jax.tree.map(lambda x: jnp.zeros((len(self.stages.ids), *x.shape), x.dtype), x)

    def work(self, tick: Any, direction: str) -> _Work:
        schedule = self.schedule
        table = np.zeros((schedule.backward_ticks.stop, schedule.stages, 4), np.int32)
        for task in schedule.tasks:
            table[getattr(task, direction), task.stage] = *task[:2], task.forward % schedule.saved_inputs, 1
        microbatch, chunk, saved_at, busy = jnp.asarray(table)[tick][self.stages.ids].T
        part = jnp.where(busy, chunk * schedule.stages + self.stages.ids, -1)
        work = _Work(microbatch, chunk, saved_at, part >= 0, part == 0, part == schedule.chunks * schedule.stages - 1)
        return self.stages.constrain(work, jax.P())  # so that no branch waits for a message

    def feed(self, microbatch: jax.Array) -> Feed:
        feed = row(self.feeds, microbatch)
        # Else the compiler may split the whole batch to suit the weights, in a copy that grows with the microbatches.
        return feed._replace(batch=self.stages.constrain(feed.batch, jax.P("fsdp")))

    def embed(self, bound: Bound, work: _Work) -> PyTree:
        feed = self.feed(work.microbatch[0])
        return bound.first(feed.batch, feed.key)

    def head(self, bound: Bound, x: PyTree, work: _Work) -> tuple[jax.Array, Tally]:
        feed = self.feed(work.microbatch[-1])
        out, changes = bound.last(x, feed.batch, feed.key)
        refuse_changes("last", changes)
        return tally(out, feed)

    def receive(self, x: PyTree, work: _Work) -> PyTree:
        x = self.stages.shift(x, 1)
        return with_row(x, 0, lax.cond(work.entering, lambda: self.embed(self.bound, work), lambda: row(x, 0)))

    def slots(self, work: _Work) -> _Slot:
        """For each stage, the slots of the chunk that it works on."""
        length = self.table.shape[-1]
        indices = jnp.where(work.busy[:, None], jnp.asarray(self.table)[self.stages.ids, work.chunk], -1)
        return _Slot(work.chunk[:, None] * length + jnp.arange(length), indices)

    def advance(self, x: PyTree, work: _Work) -> tuple[PyTree, PyTree]:
        """The output of each stage's chunk, and the inputs of its layers."""

        def stage(layers: tuple[PyTree, ...], slots: _Slot, key: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
            def layer(x: PyTree, slot: _Slot) -> tuple[PyTree, PyTree]:
                def run() -> PyTree:
                    return self.bound.block(row(layers, slot.at), slot.layer, x, key)

                return self.stages.when(slot.layer >= 0, run, x), x

            return lax.scan(layer, x, slots)

        return self.stages.each(stage, self.bound.model.layers, self.slots(work), self.feeds.key[work.microbatch], x)

    def through_layers(
        self, layers: tuple[PyTree, ...], slots: _Slot, key: jax.Array, inputs: PyTree, flow: Any, total: Any
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """One stage's backward pass: the cotangents of its input, and `total` with its layers' gradients added."""
        cotangents, factor = flow

        def layer(carry: tuple[list[jax.Array], list[jax.Array]], step: tuple[_Slot, PyTree]) -> Any:
            (cotangents, total), (slot, x) = carry, step

            def run() -> tuple[list[jax.Array], list[jax.Array]]:
                params, *rest = row(layers, slot.at)

                def block(weights: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
                    own = with_floats(params, weights), *rest
                    return floats(self.bound.block(own, slot.layer, with_floats(x, inputs), key))

                grads, earlier = jax.vjp(block, floats(params), floats(x))[1](cotangents)
                return earlier, put(total, slot.at, add(row(total, slot.at), weighted(grads, factor)))

            return self.stages.when(slot.layer >= 0, run, carry), None

        return lax.scan(layer, (cotangents, total), (slots, inputs), reverse=True)[0]

    def pull_back(self, sums: _Sums, y: PyTree, inputs: PyTree, work: _Work, backward: Backward) -> _Sums:
        shared = self.bound.model.params.shared

        def with_shared(weights: list[jax.Array]) -> Bound:
            model = self.bound.model._replace(params=Parts(with_floats(shared, weights), None))
            return self.bound._replace(model=model)

        def through_head(flow: Any, total: list[jax.Array], seen: Tally) -> Any:
            def head(weights: list[jax.Array], inputs: list[jax.Array]) -> tuple[jax.Array, Tally]:
                return self.head(with_shared(weights), with_floats(row(y, -1), inputs), work)

            value, pull, new = jax.vjp(head, floats(shared), floats(row(y, -1)), has_aux=True)
            cotangent, factor = backward.start(value, new.weight)
            grads, cotangents = pull(cotangent)
            return with_row(flow, -1, (cotangents, factor)), add(total, weighted(grads, factor)), add(seen, new)

        def through_embedding(total: list[jax.Array]) -> list[jax.Array]:
            _, pull = jax.vjp(lambda weights: floats(self.embed(with_shared(weights), work)), floats(shared))
            return add(total, weighted(pull(row(cotangents, 0))[0], factors[0]))

        now = sums.flow, sums.grads.shared, sums.tally
        (cotangents, factors), total, seen = lax.cond(work.leaving, through_head, lambda *same: same, *now)
        chunks = self.bound.model.layers, self.slots(work), self.feeds.key[work.microbatch]
        cotangents, layers = self.stages.each(
            self.through_layers, *chunks, inputs, (cotangents, factors), sums.grads.layers
        )
        total = lax.cond(work.entering, through_embedding, lambda total: total, total)
        return _Sums((cotangents, factors), Parts(total, layers), seen)
