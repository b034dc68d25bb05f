"""The runner for a pipeline. It places the layers on their stages, and runs a whole schedule as one JAX program.

The schedule is a scan over *ticks*. In each, every stage has a time slot for one forward pass and one for a backward
pass, which `slots.py` runs. A *chunk* is a run of consecutive layers on one stage.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import lax

from jaxdist._analysis.trace import LossInputs
from jaxdist._collectives.mean import SMALL_LEAF
from jaxdist._common.trees import PyTree, cast_like, floats, is_inexact, nbytes, row, with_floats
from jaxdist._execution.batch_layout import Microbatch
from jaxdist._execution.runner import Backward, Gradients, Model, SharedAndLayers, Totals, zero_grads
from jaxdist._passes.options import PassOptions
from jaxdist._pipeline.chunks import InFlight, Keeping, Recomputing
from jaxdist._pipeline.ends import Ends
from jaxdist._pipeline.partitioned_loss import BoundLoss, PartitionedLoss
from jaxdist._pipeline.slots import BackwardCarry, Slots, SlotWork
from jaxdist._pipeline.stages import FIRST, LAST, Stages, entry, first_dim, on_stages, with_entry
from jaxdist._plans.layers import resized, slots_for
from jaxdist._plans.mesh import DATA, STAGE
from jaxdist._plans.schedule import DEFAULT_SCHEDULE, Schedule, holds_outputs

# Users silence the warning by these words, so they must not change.
WEIGHTS_MOVE = "The layers' weights move in every step"


@dataclasses.dataclass(frozen=True)
class LayerPlacement:
    """The layers of a loss, in `chunks` chunks on each of `stages` stages.

    A stage stores its own layers only if they are one contiguous block of a stack's first dim. Otherwise it stores a
    slice of every layer, and the layers move to their stages in each step.
    """

    loss: PartitionedLoss
    stages: int
    chunks: int
    pad_layers: bool

    @property
    def depth(self) -> int:
        return self.loss.depth

    @property
    def is_even(self) -> bool:
        """Whether a stack is stored in equal blocks, one for each stage."""
        return self.pad_layers or self.depth % self.stages == 0

    def arrange(self, tree: PyTree, field: str) -> SharedAndLayers:
        """`tree`, with its layers stacked by stage and then in the order in which the stage runs them."""
        shared, layers = self.loss.split(tree, field)
        stored = set(map(id, jax.tree.leaves(tree)))
        return SharedAndLayers(shared, on_stages(jax.tree.map(lambda x: self._by_stage(x, id(x) in stored), layers)))

    def warning(self, inputs: LossInputs, devices: int) -> str | None:
        """A warning if layers move between stages in every step. They are stored sharded over `devices`."""
        moving, has_lists = 0, False
        for field in "params", "frozen":
            for stack, is_stacked in self._stacks(getattr(inputs, field), field):
                has_lists |= not is_stacked
                if not self._stays(is_stacked):
                    has_gradient = field == "params" and is_inexact(stack)
                    moving += nbytes(stack) * (2 if has_gradient else 1)
        if not moving:
            return None

        obstacles = []
        if has_lists:
            obstacles.append(("the layers are not stacked", "stack them on a first dim (nn.scan, nnx.vmap)"))
        if self.chunks > 1:
            obstacles.append(("an interleaved stage's layers are not neighbours", f'use schedule="{DEFAULT_SCHEDULE}"'))
        if not self.is_even:
            obstacles.append((f"{self.stages} stages do not divide {self.depth} layers", "set pad_layers=True"))
        causes, remedies = (" and ".join(column) for column in zip(*obstacles, strict=True))
        held = moving * self._padded_depth / self.depth / devices
        return (
            f"{WEIGHTS_MOVE}, since {causes}. For them and their gradients, each device sends about "
            f"{held * (self.stages - 1) / self.stages:,.0f} bytes. The results are right. To keep each layer on the "
            f"stage that runs it, {remedies}."
        )

    @property
    def _padded_depth(self) -> int:
        return slots_for(self.depth, self.stages * self.chunks)

    def _stays(self, is_stacked: bool) -> bool:
        """Whether each stage already stores the layers that it runs."""
        return is_stacked and self.is_even and self.chunks == 1

    def _by_stage(self, x: jax.Array, is_stacked: bool) -> jax.Array:
        """A stack as `[stages, layers of a stage, ...]`. If the state holds it (`is_stacked`), it may be padded."""
        layer, length = x.shape[1:], self._padded_depth // (self.chunks * self.stages)
        by_chunk = resized(x, self._padded_depth).reshape(self.chunks, self.stages, length, *layer)
        x = by_chunk.swapaxes(0, 1).reshape(self._padded_depth, *layer)
        if not self._stays(is_stacked):
            # Each stage reorders its slices before the all-to-all, or XLA may all-gather all the layers. XLA has no
            # all-to-all for a dim that two axes shard, as a vector's may be, so small weights are all-gathered.
            is_small = len(layer) < 2 and math.prod(layer) < SMALL_LEAF
            x = on_stages(lax.with_sharding_constraint(x, jax.P() if is_small else first_dim(None, x)))
        return x.reshape(self.stages, self.chunks * length, *layer)

    def _stacks(self, tree: PyTree, field: str) -> list[tuple[jax.ShapeDtypeStruct, bool]]:
        """The shape of each stack of layers, and whether it is a leaf of `tree` as it is."""
        jaxpr = jax.make_jaxpr(lambda tree: self.loss.split(tree, field).layers)(tree).jaxpr
        return [(var.aval, var in jaxpr.invars) for var in jaxpr.outvars]  # type: ignore[misc]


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
            return SharedAndLayers(self.ends.gather(parts.shared, field), layers)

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
        shapes = jax.eval_shape(lambda: slots.predictions(x, slots.work(0, "forward")))
        zeros = jax.tree.map(lambda x: jnp.zeros((self.schedule.microbatches, *x.shape), x.dtype), shapes)
        # Only the last stage has filled them in.
        return cast_like(self.stages.sum(self._forward_only(slots, put, zeros)), zeros)

    def _forward_only(self, slots: Slots, collect: Callable[[T, PyTree, SlotWork], T], start: T) -> T:
        """Runs only the forward passes, and folds `collect` over the last layer's output for each microbatch."""
        last = functools.partial(self.stages.at, LAST)

        def tick(carry: tuple[PyTree, T], tick: jax.Array) -> tuple[tuple[PyTree, T], None]:
            previous, so_far = carry
            work = slots.work(tick, "forward")
            outputs = slots.evaluate(previous, work)
            so_far = lax.cond(slots.runs_head(work), lambda x: collect(x, last(outputs), work), lambda x: x, so_far)
            return (outputs, so_far), None

        (_, collected), _ = lax.scan(tick, (slots.no_activations, start), jnp.arange(len(self.schedule.forward_ticks)))
        return collected

    def _over_stages(self, totals: Totals) -> Totals:
        return totals.summed_over(STAGE) if self.stages.is_manual else totals

    def differentiate(self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward) -> Gradients:
        slots, schedule = self._slots(model, microbatches, context), self.schedule
        passes = Recomputing(slots.loss) if self.recompute else Keeping(slots.loss)
        head_waits = holds_outputs(schedule)

        def tick(
            has_forward: bool, has_backward: bool, carry: _ScheduleCarry, tick: jax.Array
        ) -> tuple[_ScheduleCarry, None]:
            outputs, earlier_outputs, ring, sums = carry
            saved_at = tick % schedule.saved_inputs
            if has_backward:
                sums = sums._replace(in_flight=slots.shift(sums.in_flight, -1))
            if has_forward:
                outputs, ring = slots.forward(outputs, slots.work(tick, "forward"), passes, ring, saved_at)
                earlier_outputs = with_entry(earlier_outputs, saved_at, outputs) if head_waits else None
            if has_backward:
                work = slots.work(tick, "backward")
                for_head = entry(earlier_outputs, self.stages.at(LAST, work.saved_at)) if head_waits else outputs
                sums = slots.backward(sums, work, backward, passes, ring, for_head)
            return _ScheduleCarry(outputs, earlier_outputs, ring, sums), None

        def phase(tick: int) -> tuple[bool, bool]:
            return tick in schedule.forward_ticks, tick in schedule.backward_ticks

        outputs = slots.no_activations
        in_flight = InFlight(floats(outputs), self.stages.zeros(slots.no_totals.weight))
        carry = _ScheduleCarry(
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
        return Slots(BoundLoss(self.loss, model, context, self.passes), microbatches, self.schedule, self.ends)
