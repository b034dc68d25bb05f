"""The runner for a pipeline. It places the layers on their stages, and runs a whole schedule as one JAX program.

The schedule is a scan over *ticks*. In each, every stage has a time slot for one forward pass and one for a backward
pass, which `slots.py` runs. Some schedules add a third, for the weights' gradients. A *chunk* is a run of
consecutive layers on one stage.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import lax

from jaxdist._common.trees import PyTree, cast_like, floats, row, with_floats
from jaxdist._execution.batch_layout import Microbatch
from jaxdist._execution.runner import Backward, Gradients, Model, SharedAndLayers, Totals, zero_grads
from jaxdist._passes.options import PassOptions
from jaxdist._pipeline.chunks import InFlight
from jaxdist._pipeline.ends import Ends
from jaxdist._pipeline.layer_passes import Keeping, Recomputing
from jaxdist._pipeline.partitioned_loss import BoundLoss, PartitionedLoss
from jaxdist._pipeline.placement import LayerPlacement
from jaxdist._pipeline.slots import BackwardCarry, Slots, SlotWork
from jaxdist._pipeline.stages import FIRST, LAST, Stages, entry, with_entry
from jaxdist._plans.mesh import DATA, STAGE
from jaxdist._plans.schedule import BACKWARD, FORWARD, WEIGHTS, Schedule, bookings_of, holds_outputs, slots_of

T = TypeVar("T")


class _ScheduleCarry(NamedTuple):
    outputs: PyTree  # of each stage's last forward pass
    earlier_outputs: PyTree  # a ring buffer of outputs that wait for the head, if the schedule has them wait
    ring: PyTree  # a ring buffer of what the layers have kept for their backward passes
    backward: BackwardCarry


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Takes a replica's microbatches through the stages. `pipeline_for` makes one."""

    placement: LayerPlacement
    ends: Ends
    schedule: Schedule
    stages: Stages
    recompute: bool
    passes: PassOptions
    needs_compiler: bool
    runs_stages = True

    @property
    def loss(self) -> PartitionedLoss:
        return self.placement.loss

    @property
    def depth(self) -> int:
        return self.placement.depth

    def arrange(self, tree: ArrayTree, field: str) -> SharedAndLayers:
        return self.placement.arrange(tree, field)

    def specs(self, field: str) -> SharedAndLayers:
        return SharedAndLayers(self.ends.specs(field), jax.P(STAGE))

    def grad_specs(self) -> SharedAndLayers:
        return SharedAndLayers(self.ends.grad_specs(), jax.P(STAGE))

    def gather(self, model: Model) -> Model:
        def gathered(parts: SharedAndLayers, field: str) -> SharedAndLayers:
            layers = row(parts.layers, 0) if self.stages.is_manual else parts.layers
            rounded = self.loss.rounded(layers, field, self.passes.precision)  # here, and not in every pass
            return SharedAndLayers(self.ends.gather(parts.shared, field), rounded)

        return Model(*map(gathered, model, Model._fields))

    def reduce(self, grads: SharedAndLayers) -> SharedAndLayers:
        layers = [x[None] for x in grads.layers] if self.stages.is_manual else grads.layers
        return SharedAndLayers(self.ends.reduce(grads.shared), layers)

    def constrain(self, grads: SharedAndLayers, specs: list[jax.P]) -> SharedAndLayers:
        return grads

    def as_stored(self, grads: SharedAndLayers, params: ArrayTree) -> list[jax.Array]:
        # Arranging only moves and copies numbers, so its transpose takes each gradient back to its weight.
        def arrange_floats(weights: list[jax.Array]) -> SharedAndLayers:
            shared, layers = self.arrange(with_floats(optax.tree.zeros_like(params), weights), "params")
            return SharedAndLayers(floats(shared), floats(layers))

        axis = DATA if len(jax.tree.leaves(grads)[0]) > 1 else None
        (as_stored,) = jax.vmap(jax.linear_transpose(arrange_floats, floats(params)), spmd_axis_name=axis)(grads)
        return as_stored

    def evaluate(self, model: Model, microbatches: Microbatch, context: PyTree) -> Totals:
        slots = self._slots(model, microbatches, context)

        def add(totals: Totals, x: PyTree, work: SlotWork) -> Totals:
            return totals.add(slots.head(slots.loss, x, work)[1])

        return self._over_stages(self._forward_only(slots, add, slots.no_totals))

    def predict(self, model: Model, microbatches: Microbatch, context: PyTree) -> PyTree:
        slots = self._slots(model, microbatches, context)

        def put(stacked: PyTree, x: PyTree, work: SlotWork) -> PyTree:
            return with_entry(stacked, self.stages.at(LAST, work.microbatch), slots.predictions(x, work))

        x = self.stages.at(FIRST, slots.no_activations)
        shapes = jax.eval_shape(lambda: slots.predictions(x, slots.work(0, FORWARD)))
        zeros = jax.tree.map(lambda x: jnp.zeros((self.schedule.microbatches, *x.shape), x.dtype), shapes)
        # Only the last stage has filled them in.
        return cast_like(self.stages.sum(self._forward_only(slots, put, zeros)), zeros)

    def _forward_only(self, slots: Slots, collect: Callable[[T, PyTree, SlotWork], T], start: T) -> T:
        """Runs only the forward passes, and folds `collect` over the last layer's output for each microbatch."""
        last = functools.partial(self.stages.at, LAST)

        def tick(carry: tuple[PyTree, T], tick: jax.Array) -> tuple[tuple[PyTree, T], None]:
            previous, so_far = carry
            work = slots.work(tick, FORWARD)
            outputs = slots.evaluate(slots.shift(previous, 1), work)
            so_far = lax.cond(slots.runs_head(work), lambda x: collect(x, last(outputs), work), lambda x: x, so_far)
            return (outputs, so_far), None

        (_, collected), _ = lax.scan(tick, (slots.no_activations, start), jnp.arange(len(self.schedule.forward_ticks)))
        return collected

    def _over_stages(self, totals: Totals) -> Totals:
        return totals.summed_over(STAGE) if self.stages.is_manual else totals

    def differentiate(self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward) -> Gradients:
        slots, schedule = self._slots(model, microbatches, context), self.schedule
        outputs, no_weight = slots.no_activations, slots.no_totals.weight
        # A factor that all microbatches share is applied once, to their sum.
        has_one_factor = backward.has_one_factor and self.stages.is_manual
        in_flight = InFlight(floats(outputs), None if has_one_factor else self.stages.zeros(no_weight))
        passes = slots.layer_passes(Recomputing(slots.loss) if self.recompute else Keeping(slots.loss), in_flight)
        head_waits = holds_outputs(schedule)

        def tick(phase: _Phase, carry: _ScheduleCarry, tick: jax.Array) -> tuple[_ScheduleCarry, None]:
            def forward_pass(carry: _ScheduleCarry) -> _ScheduleCarry:
                saved_at = tick % schedule.saved_inputs
                outputs, ring = slots.forward(carry.outputs, slots.work(tick, FORWARD), passes, carry.ring, saved_at)
                earlier_outputs = with_entry(carry.earlier_outputs, saved_at, outputs) if head_waits else None
                return _ScheduleCarry(outputs, earlier_outputs, ring, carry.backward)

            def backward_pass(carry: _ScheduleCarry) -> _ScheduleCarry:
                work, for_head = slots.work(tick, BACKWARD), None
                if phase.runs_head:
                    saved_at = self.stages.at(LAST, work.saved_at)
                    for_head = entry(carry.earlier_outputs, saved_at) if head_waits else carry.outputs
                sums = slots.backward(carry.backward, work, backward, passes, carry.ring, for_head)
                return carry._replace(backward=sums)

            def weights_pass(work: SlotWork, carry: _ScheduleCarry) -> _ScheduleCarry:
                return carry._replace(backward=slots.weights(carry.backward, work, passes, carry.ring))

            if BACKWARD in phase.slots:
                arrived = slots.shift(carry.backward.in_flight, -1)
                carry = carry._replace(backward=carry.backward._replace(in_flight=arrived))
            if FORWARD in phase.slots:
                carry = carry._replace(outputs=slots.shift(carry.outputs, 1))
            for slot in phase.slots:
                if slot == WEIGHTS:
                    carry = weights_pass(slots.work(tick, slot), carry)
                    continue
                own_pass = forward_pass if slot == FORWARD else backward_pass
                if slot in phase.lent_slots:
                    work = slots.work(tick, slot, WEIGHTS)
                    carry = lax.cond(work.is_busy, functools.partial(weights_pass, work), own_pass, carry)
                else:
                    carry = own_pass(carry)
            return carry, None

        carry = _ScheduleCarry(
            outputs,
            jax.tree.map(lambda x: lax.broadcast(x, [schedule.saved_inputs]), outputs) if head_waits else None,
            slots.empty_ring(passes),
            BackwardCarry(in_flight, zero_grads(model).shared, slots.no_sums(passes), slots.no_totals),
        )
        for phase in _phases_of(schedule):
            carry, _ = lax.scan(functools.partial(tick, phase), carry, jnp.arange(phase.ticks.start, phase.ticks.stop))
        _, shared_grads, sums, totals = carry.backward
        totals = self._over_stages(totals)
        factor = backward.start(no_weight, totals.weight / schedule.microbatches)[1] if has_one_factor else 1.0
        return Gradients(SharedAndLayers(shared_grads, slots.stacked(sums)), factor, totals, model.variables)

    def _slots(self, model: Model, microbatches: Microbatch, context: PyTree) -> Slots:
        loss = BoundLoss(self.loss, model, context, self.passes)
        return Slots(loss, microbatches, self.schedule, self.ends, self.placement.table)


class _Phase(NamedTuple):
    """Ticks that have the same `slots`. In the `lent_slots`, a stage may run a pass for the weights instead."""

    ticks: range
    slots: list[str]
    lent_slots: set[str]
    runs_head: bool


def _phases_of(schedule: Schedule) -> Iterator[_Phase]:
    """Warm-up, steady state and drain. Each becomes a scan, so that none has a slot that is always idle."""
    kinds = collections.defaultdict(list)
    for tick, kind in slots_of(schedule):
        kinds[tick].append(kind)
    last = schedule.chunks - 1, schedule.stages - 1
    for slots, (start, *others) in itertools.groupby(kinds, kinds.__getitem__):
        ticks = range(start, start + 1 + len(others))
        bookings = [booking for booking in bookings_of(schedule) if booking.tick in ticks]
        runs_head = any(x.kind == BACKWARD and (x.task.chunk, x.task.stage) == last for x in bookings)
        yield _Phase(ticks, slots, {x.slot for x in bookings if x.kind != x.slot}, runs_head)
