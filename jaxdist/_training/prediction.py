"""The programs of `trainer.predict`, under the trainer's own plan or under another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable

import jax
from jax.sharding import NamedSharding

from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.loop_weights import weights_of_loops
from jaxdist._common.checks import check_instance, warn
from jaxdist._common.signatures import hide_statics
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._execution.mapping import Execution
from jaxdist._passes.options import Recompute, Repeats
from jaxdist._plans.mesh import MODEL, STAGE, shards_of_a_replica
from jaxdist._plans.plan import Plan, sharding_rules_of
from jaxdist._plans.specs import place
from jaxdist._report.formatting import in_bytes
from jaxdist._runtime.progress import throttle
from jaxdist._training.fitted import Step
from jaxdist._training.inputs import CheckedCall, Inputs, MemorySettings
from jaxdist._training.planning import rounded_memory
from jaxdist._training.programs import Programs, input_shapes, key_of, run_program, with_sharding
from jaxdist._training.state import TrainState, handed_out, replica_shapes
from jaxdist._training.step import as_loss, predict, specs_without_a_pipeline

Fn = Callable[..., PyTree]


class Predictions:
    """The compiled predictions of one trainer under one plan."""

    def __init__(self, programs: Programs) -> None:
        self.programs, self.plan = programs, programs.settings.plan
        self._compiled: dict[Hashable, tuple[Fn, Step]] = {}
        self._shardings: dict[Hashable, tuple[Fn, TrainState]] = {}
        self._others: dict[Plan, Predictions] = {}

    def prepared(
        self, fn: Fn, state: TrainState, plan: Plan | None, call: CheckedCall
    ) -> tuple["Predictions", TrainState]:
        """Who runs `fn` under `plan`, and on what. For another plan than its own, the weights are moved."""
        if not callable(fn):
            raise TypeError(f"fn is a {type(fn).__name__}, but must be a function. Call predict(fn, state, batch).")
        other, state = self._under(plan), hide_statics(state)
        if other is self:
            return self, state
        key_of(state, call)  # It checks the state's type.
        model = dataclasses.replace(state, opt_state=None)
        if model.per_replica or model.padding:
            is_shapes = isinstance(model.step, jax.ShapeDtypeStruct)
            model = replica_shapes(model) if is_shapes else self.programs.copy(handed_out(model))
        return other, other.moved_here(fn, dataclasses.replace(model, per_replica=frozenset()), call)

    def _under(self, plan: Plan | None) -> "Predictions":
        """The predictions of the same trainer under `plan`."""
        if plan is None or plan == self.plan:
            return self
        check_instance("plan", plan, Plan, "jaxdist.model_parallel()")
        if set(plan.mesh.devices.flat) != set(self.plan.mesh.devices.flat):
            raise ValueError(
                f"plan={plan} has other devices than the trainer's {self.plan}, but the weights can move only among "
                "the same ones. Make it with devices=trainer.plan.mesh.devices.ravel().tolist()."
            )
        if plan not in self._others:
            settings = dataclasses.replace(self.programs.settings, plan=plan, accumulate=1)
            self._others[plan] = Predictions(Programs(settings))
        return self._others[plan]

    def run(self, fn: Fn, state: TrainState, call: CheckedCall, results: jax.P) -> PyTree:
        """Runs `fn` on the batch. `results` is the spec with which its results are sharded."""
        predictions = run_program(self.step_for(fn, state, call, results).program, state, call)
        for first in jax.tree.leaves(predictions)[:1]:
            throttle(first, self.plan.mesh)
        return predictions

    def moved_here(self, fn: Fn, model: TrainState, call: CheckedCall) -> TrainState:
        """The state of one `model`, with its weights sharded as `fn` needs them under this plan."""
        if (key := (_known_by(fn), key_of(model, call))) not in self._shardings:
            self._shardings[key] = fn, self._shardings_for(fn, model, call.inputs)
        _, shardings = self._shardings[key]
        if isinstance(model.step, jax.ShapeDtypeStruct):
            return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), model, shardings)
        return jax.device_put(model, shardings)

    def _shardings_for(self, fn: Fn, model: TrainState, inputs: Inputs) -> TrainState:
        def forward() -> Jaxpr:
            return self.programs.planner.execution(model, inputs, MemorySettings(1), as_loss(fn)).trace.jaxpr

        weights, mesh = [model.params, model.frozen], self.plan.mesh
        placed = place(sharding_rules_of(self.plan), weights, forward, [False] * len(jax.tree.leaves(weights)))
        params, frozen = (with_leaves(tree, (x.spec for x in own)) for tree, own in zip(weights, placed, strict=True))
        specs = dataclasses.replace(jax.tree.map(lambda _: jax.P(), model), params=params, frozen=frozen)
        return jax.tree.map(functools.partial(NamedSharding, mesh), specs)

    def step_for(self, fn: Fn, state: TrainState, call: CheckedCall, results: jax.P) -> Step:
        if (key := (_known_by(fn), key_of(state, call), results)) not in self._compiled:
            self._compiled[key] = fn, self._fitted(fn, jax.tree.map(with_sharding, state), call, results)
        return self._compiled[key][1]

    def _fitted(self, fn: Fn, shapes: TrainState, call: CheckedCall, results: jax.P) -> Step:
        """The program that gathers a loop's weights before the loop, or if that does not fit, within it."""
        programs, loss = self.programs, as_loss(fn)
        layers = programs.planner.layers(shapes, None)

        def run(execution: Execution, state: TrainState, inputs: Inputs) -> PyTree:
            return predict(execution, specs_without_a_pipeline(execution, shapes, layers), state, inputs)

        def step_with(settings: MemorySettings) -> Step:
            program = programs.program(run, shapes, call, settings, loss, results=results)
            return Step(program, None, settings, shapes, input_shapes(call, self.plan.mesh))

        step, limit = step_with(programs.forward_settings), rounded_memory(programs.settings)
        gathered = _gathered_bytes(step.execution) if math.isfinite(limit) and self._shards_weights else 0
        if not gathered or (needed := sum(step.memory.values())) <= limit:
            return step
        warn(
            f"predict all-gathers about {in_bytes(gathered)} of weights in every iteration of its loop. Gathering them "
            f"once would take {in_bytes(needed)} on each device, but the limit is {in_bytes(limit)}. Pass "
            "plan=jaxdist.model_parallel(), under which the weights stay where they are."
        )
        return step_with(step.memory_settings._replace(recompute=Recompute(Repeats.GATHERS)))

    @property
    def _shards_weights(self) -> bool:
        sizes = self.plan.mesh.shape
        return sizes[STAGE] > 1 or (shards_of_a_replica(sizes) > 1 and self.plan.zero_stage == 3)


def _gathered_bytes(execution: Execution) -> float:
    trace = execution.trace
    _, loops = weights_of_loops(trace.jaxpr, trace.weight_count, execution.passes.precision)
    sizes = {x.var: x.var.aval.size * x.dtype.itemsize for weights in loops.values() for x in weights}
    return sum(sizes.values()) / execution.mesh.shape[MODEL]


def _known_by(fn: Fn) -> Hashable:
    try:
        return fn, hash(fn)
    except TypeError:  # `fn` holds arrays. It is kept alive beside its program, so its id stays its own.
        return id(fn)
