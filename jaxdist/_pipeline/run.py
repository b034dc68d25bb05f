"""The runner for a staged loss: a whole schedule as one JAX program."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import lax

from jaxdist._common.trees import PyTree, cast_like, floats, row, with_floats
from jaxdist._execution.batch_cut import Microbatch
from jaxdist._execution.runner import Gradients, Model, Parts, zero_grads
from jaxdist._execution.totals import Totals
from jaxdist._execution.weighting import Backward
from jaxdist._pipeline.chunks import InFlight
from jaxdist._pipeline.cut_loss import BoundLoss, CutLoss
from jaxdist._pipeline.dealing import Deal
from jaxdist._pipeline.ends import Ends
from jaxdist._pipeline.residuals import Keeping, Recomputing
from jaxdist._pipeline.schedule import Schedule
from jaxdist._pipeline.slots import BackwardCarry, Slots, Work
from jaxdist._pipeline.stages import FIRST, LAST, Stages, entry, with_entry
from jaxdist._plans.mesh import DATA, STAGE

T = TypeVar("T")


class _Carry(NamedTuple):
    outputs: PyTree  # of each stage's last forward pass
    earlier_outputs: PyTree  # a ring of those that wait for the head, as they do only under GPipe
    ring: PyTree  # what the layers have kept for their backward passes
    backward: BackwardCarry


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Takes a replica's microbatches through the stages. `pipeline_for` makes one."""

    deal: Deal
    ends: Ends
    schedule: Schedule
    stages: Stages
    recompute: bool
    needs_compiler: bool
    runs_stages = True

    @property
    def loss(self) -> CutLoss:
        return self.deal.loss

    @property
    def depth(self) -> int:
        return self.deal.depth

    def arrange(self, tree: ArrayTree, field: str) -> Parts:
        return self.deal.arrange(tree, field)

    def specs(self, field: str) -> Parts:
        return Parts(self.ends.specs(field), jax.P(STAGE))

    def grad_specs(self) -> Parts:
        return Parts(self.ends.grad_specs(), jax.P(STAGE))

    def gather(self, model: Model) -> Model:
        def gathered(parts: Parts, field: str) -> Parts:
            layers = row(parts.layers, 0) if self.stages.is_manual else parts.layers
            return Parts(self.ends.gather(parts.shared, field), layers)

        return Model(*map(gathered, model, Model._fields))

    def reduce(self, grads: Parts) -> Parts:
        layers = [x[None] for x in grads.layers] if self.stages.is_manual else grads.layers
        return Parts(self.ends.reduce(grads.shared), layers)

    def constrain(self, grads: Parts, specs: list[jax.P]) -> Parts:
        return grads

    def as_stored(self, grads: Parts, params: ArrayTree) -> list[jax.Array]:
        # Arranging only moves and copies numbers, so its transpose takes each gradient back to its weight.
        def arrange_floats(weights: list[jax.Array]) -> Parts:
            return Parts(*map(floats, self.arrange(with_floats(optax.tree.zeros_like(params), weights), "params")))

        axis = DATA if len(jax.tree.leaves(grads)[0]) > 1 else None
        (as_stored,) = jax.vmap(jax.linear_transpose(arrange_floats, floats(params)), spmd_axis_name=axis)(grads)
        return as_stored

    def evaluate(self, model: Model, microbatches: Microbatch, context: PyTree) -> Totals:
        slots = self._slots(model, microbatches, context)

        def add(totals: Totals, x: PyTree, work: Work) -> Totals:
            return totals.add(slots.head(slots.loss, x, work)[1])

        return self._over_stages(self._forward_only(slots, add, slots.no_totals))

    def predict(self, model: Model, microbatches: Microbatch, context: PyTree) -> PyTree:
        slots = self._slots(model, microbatches, context)

        def put(stacked: PyTree, x: PyTree, work: Work) -> PyTree:
            return with_entry(stacked, self.stages.at(LAST, work.microbatch), slots.predictions(x, work))

        x = self.stages.at(FIRST, slots.no_activations)
        shapes = jax.eval_shape(lambda: slots.predictions(x, slots.work(0, "forward")))
        zeros = jax.tree.map(lambda x: jnp.zeros((self.schedule.microbatches, *x.shape), x.dtype), shapes)
        # Only the last stage has filled them in.
        return cast_like(self.stages.sum(self._forward_only(slots, put, zeros)), zeros)

    def _forward_only(self, slots: Slots, collect: Callable[[T, PyTree, Work], T], start: T) -> T:
        """Runs the forward passes, and gives `collect` what the last layer makes of each microbatch."""
        last = functools.partial(self.stages.at, LAST)

        def tick(carry: tuple[PyTree, T], tick: jax.Array) -> tuple[tuple[PyTree, T], None]:
            (previous, so_far), work = carry, slots.work(tick, "forward")
            outputs = slots.evaluate(previous, work)
            so_far = lax.cond(slots.runs_head(work), lambda x: collect(x, last(outputs), work), lambda x: x, so_far)
            return (outputs, so_far), None

        (_, collected), _ = lax.scan(tick, (slots.no_activations, start), jnp.arange(len(self.schedule.forward_ticks)))
        return collected

    def _over_stages(self, totals: Totals) -> Totals:
        return totals.summed_over(STAGE) if self.stages.is_manual else totals

    def differentiate(self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward) -> Gradients:
        slots, schedule = self._slots(model, microbatches, context), self.schedule
        passes = Recomputing(slots.loss, backward.vjp) if self.recompute else Keeping(slots.loss, backward.lean_vjp)
        head_waits = schedule.name == "gpipe"

        def tick(has_forward: bool, has_backward: bool, carry: _Carry, tick: jax.Array) -> tuple[_Carry, None]:
            (outputs, earlier_outputs, ring, sums), saved_at = carry, tick % schedule.saved_inputs
            if has_backward:
                sums = sums._replace(in_flight=slots.shift(sums.in_flight, -1))
            if has_forward:
                outputs, ring = slots.forward(outputs, slots.work(tick, "forward"), passes, ring, saved_at)
                earlier_outputs = with_entry(earlier_outputs, saved_at, outputs) if head_waits else None
            if has_backward:
                work = slots.work(tick, "backward")
                for_head = entry(earlier_outputs, self.stages.at(LAST, work.saved_at)) if head_waits else outputs
                sums = slots.backward(sums, work, backward, passes, ring, for_head)
            return _Carry(outputs, earlier_outputs, ring, sums), None

        def phase(tick: int) -> tuple[bool, bool]:
            return tick in schedule.forward_ticks, tick in schedule.backward_ticks

        outputs = slots.no_activations
        in_flight = InFlight(floats(outputs), self.stages.zeros(slots.no_totals.weight))
        carry = _Carry(
            outputs,
            jax.tree.map(lambda x: lax.broadcast(x, [schedule.saved_inputs]), outputs) if head_waits else None,
            slots.empty_ring(passes),
            BackwardCarry(in_flight, zero_grads(model), slots.no_totals),
        )
        # Warm-up, steady state and drain are a scan each, so that none has a slot that is always idle.
        for has_passes, group in itertools.groupby(range(schedule.backward_ticks.stop), phase):
            ticks = list(group)
            carry, _ = lax.scan(functools.partial(tick, *has_passes), carry, jnp.arange(ticks[0], ticks[-1] + 1))
        _, grads, totals = carry.backward
        return Gradients(grads, 1.0, self._over_stages(totals), model.variables)

    def _slots(self, model: Model, microbatches: Microbatch, context: PyTree) -> Slots:
        return Slots(BoundLoss(self.loss, model, context), microbatches, self.schedule, self.ends)
