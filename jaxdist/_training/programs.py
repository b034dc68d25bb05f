"""Compiles a trainer's step, evaluation and predictions once for each shape, calls them, and reports on them."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.stages import Compiled

from jaxdist._analysis.jaxprs import classic_rules
from jaxdist._analysis.matmuls import training_flops
from jaxdist._analysis.precision import has_bfloat16_matmuls
from jaxdist._collectives.early import is_single_step
from jaxdist._common.checks import warn
from jaxdist._common.compiler import options_of_program
from jaxdist._common.loss import LossFn
from jaxdist._common.signatures import Signature, hide_statics
from jaxdist._common.traits import has_overlapped_rounds
from jaxdist._common.trees import PyTree, on_device, shapes_of
from jaxdist._execution.mapping import Execution
from jaxdist._execution.runner import Runner, Totals
from jaxdist._passes.effects import Effects
from jaxdist._passes.optional import FLOAT8, Skipped, without_failing_passes
from jaxdist._passes.workarounds import (
    drop_source_lines,
    options_for_checkpoints,
    options_for_float8,
    options_for_overlap,
)
from jaxdist._pipeline.choices import PartitionSummary, summarize
from jaxdist._pipeline.run import Pipeline
from jaxdist._plans.batches import to_devices
from jaxdist._plans.gpus import has_float8, lacks_bfloat16
from jaxdist._plans.plan import Plan
from jaxdist._report.figures import Fit
from jaxdist._report.rates import Rates
from jaxdist._report.report import Report, read_report
from jaxdist._runtime.ending import sigterm
from jaxdist._runtime.progress import throttle
from jaxdist._training import donation
from jaxdist._training import step as pure
from jaxdist._training.fitted import Fitted, Program, Step
from jaxdist._training.inputs import CheckedCall, Inputs, MemorySettings, TrainerSettings
from jaxdist._training.layout import StateLayout, StateLayouts
from jaxdist._training.planning import Planner
from jaxdist._training.state import TrainState, handed_out, is_stored_like, replica_shapes, stored_like, with_one_model
from jaxdist._training.step import Metrics
from jaxdist._training.wrapped_chain import chain_for


class _Latest(NamedTuple):
    state: Callable[[], TrainState | None]  # a weak reference to what the last step returned
    signature: Signature
    program: Program


class Programs:
    """The compiled programs of one trainer."""

    def __init__(self, settings: TrainerSettings) -> None:
        drop_source_lines(settings.plan.mesh)
        self.settings, self.planner = settings, Planner(settings)
        self.layouts = StateLayouts(settings, self.planner)
        self.pinned: MemorySettings | None = None  # if set, used in place of what the memory limit would choose
        self.tells_progress = True
        self._steps: dict[Hashable, Fitted] = {}
        self.forward_settings = MemorySettings(settings.accumulate)
        self._evaluations: dict[Hashable, Program] = {}
        self._latest: _Latest | None = None
        # With a precision, the model's own dtypes do not matter, and `distribute` has warned if need be.
        self._may_warn_of_bfloat16 = settings.precision is None and lacks_bfloat16(settings.plan.mesh.devices.flat[0])
        # A copy outlives the donation of the state.
        self.copy: Callable[[TrainState], TrainState] = jax.jit(
            lambda state: jax.tree.map(jnp.copy, with_one_model(state))
        )

    def one_model(self, state: TrainState, field: str) -> PyTree:
        others: dict[str, Any] = dict.fromkeys({"params", "opt_state", "variables", "frozen"} - {field})
        return getattr(self.copy(handed_out(dataclasses.replace(state, **others))), field)

    def step(self, state: TrainState, call: CheckedCall) -> tuple[TrainState, Metrics]:
        # What the last step returned needs none of the checks, whose cost grows with the leaves.
        if self._latest and self._latest.state() is state and self._latest.signature == call.signature:
            program = self._latest.program
            new, metrics = run_program(program, state, donation.apart_from(state, call))
        else:
            state = hide_statics(state)  # The user may have put a whole module into it.
            donation.require_not_donated(state)
            state, call = donation.without_shared_leaves(state), donation.apart_from(state, call)
            step = self.fitted(state, call).settled((state, call.arrays))
            # If training had to split the batch to fit, evaluation splits it too.
            self.forward_settings = MemorySettings(step.memory_settings.accumulate)
            program, resharded = step.program, self._resharded(state, jax.tree.map(lambda x: x.sharding, step.state))
            new, metrics = run_program(program, resharded, call)
            if resharded is not state:  # The original is donated too, but only now that nothing can fail.
                donation.delete(state)
        self._latest = _Latest(weakref.ref(new), call.signature, program)
        sigterm.has_unsaved_steps = True
        throttle(metrics["loss"], self.settings.plan.mesh)
        return new, metrics

    def evaluate(self, state: TrainState, call: CheckedCall) -> tuple[Metrics, Totals]:
        state = hide_statics(state)
        if (key := key_of(state, call)) not in self._evaluations:
            self._evaluations[key] = self.program(
                pure.evaluate, state, call, self.forward_settings, self.settings.eval_fn
            )
        metrics, totals = run_program(self._evaluations[key], state, call)
        throttle(metrics["loss"], self.settings.plan.mesh)
        return metrics, totals

    def step_for(self, state: TrainState, call: CheckedCall) -> Step:
        return self.fitted(state, call).step

    def fitted(self, state: TrainState, call: CheckedCall) -> Fitted:
        state = hide_statics(state)
        if (key := key_of(state, call)) not in self._steps:
            layout = self.layouts(state, call.inputs)
            shapes = stored_like(shapes_of(state), layout.shardings)
            # The state that a step returns may have more leaves per replica, and must find the same program.
            if (stored_key := key_of(shapes, call)) not in self._steps:
                without_arrays = CheckedCall.of(call.signature.fill(call.signature.shapes()))
                step_with = functools.partial(self._step_with, layout, shapes, without_arrays)
                self._steps[stored_key] = Fitted(
                    self.settings, step_with, self.pinned, (state, call.arrays), tells_progress=self.tells_progress
                )
            self._steps[key] = self._steps[stored_key]
        return self._steps[key]

    def _step_with(
        self, layout: StateLayout, shapes: TrainState, call: CheckedCall, memory_settings: MemorySettings
    ) -> Step:
        tx = chain_for(self.settings.tx, self.settings.precision, replica_shapes(shapes).params)
        trained = layout.shardings.params, layout.shardings.opt_state
        param_specs, opt_state_specs = ([sharding.spec for sharding in jax.tree.leaves(tree)] for tree in trained)

        def step(execution: Execution, state: TrainState, inputs: Inputs) -> tuple[TrainState, Metrics]:
            execution = execution.for_weights([weight.spec for weight in layout.params + layout.frozen])
            training = pure.Training(execution, tx, param_specs, opt_state_specs, layout.grad_specs, layout.chain)
            return pure.step(training, state, inputs)

        state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, layout.shardings)
        program = self.program(step, state, call, memory_settings, shardings=layout.shardings)
        return Step(program, layout, memory_settings, state, input_shapes(call, self.settings.plan.mesh))

    def program(
        self,
        fn: Callable[[Execution, TrainState, Inputs], Any],
        state: TrainState,
        call: CheckedCall,
        memory_settings: MemorySettings,
        forward: LossFn | None = None,
        shardings: TrainState | None = None,
        results: jax.P = jax.P(),
    ) -> Program:
        """`fn`, jitted and traced. JAX finds that trace again when the program is called.

        Args:
            forward: The function to run, if not the training loss.
            shardings: The state's shardings, if `fn` is a step. The state is then donated, and `fn` returns the next.
            results: The spec of the other results.
        """
        mesh, signature = self.settings.plan.mesh, call.signature
        inputs, placed = call.shardings(mesh), NamedSharding(mesh, results)
        outputs, donated = (placed, ()) if shardings is None else ((shardings, placed), (0,))
        execution_without = functools.partial(self.planner.execution, state, call.inputs, memory_settings, forward)
        users_options = tuple(self.settings.compiler_options.items())
        own_options = options_for_checkpoints(mesh) if memory_settings.recompute.repeats else {}
        own_options |= options_for_float8(mesh) if self.settings.precision == "float8" else {}
        for_overlap = options_for_overlap(mesh) if shardings and has_overlapped_rounds(state.opt_state) else {}
        own_options |= for_overlap

        def traced(skipped: Skipped) -> Program:
            execution = execution_without(skipped)
            effects = Effects(execution.trace, mesh, is_differentiated=execution.is_differentiated)
            run = effects.on_all_devices(functools.partial(fn, execution))

            def jit_with(options: dict[str, Any], *, is_outermost: bool) -> Any:
                def program(state: TrainState, arrays: list[jax.Array]) -> Any:
                    with (
                        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
                        classic_rules(),
                        options_of_program(users_options),
                        is_single_step(is_outermost),
                    ):
                        return run(state, signature.fill(arrays))

                placement: dict[str, Any] = {"in_shardings": (shardings, inputs), "out_shardings": outputs}
                return jax.jit(program, **placement, donate_argnums=donated, compiler_options=options)

            jitted = jit_with(own_options | dict(users_options), is_outermost=bool(for_overlap))
            jitted.trace(state, input_shapes(call, mesh))
            nested = jit_with(dict(users_options), is_outermost=False) if own_options else jitted
            return Program(jitted, nested, inputs, execution, effects)

        execution = execution_without(None)
        if self._may_warn_of_bfloat16 and has_bfloat16_matmuls(execution.trace.jaxpr):
            self._may_warn_of_bfloat16 = False
            warn_of_bfloat16(mesh, "The model has")
        return without_failing_passes(traced, execution.skipped)

    def _resharded(self, state: TrainState, shardings: TrainState) -> TrainState:
        """Reshards `state` if needed. That happens when `init` had no batch, or the user edited the state."""
        if not is_stored_like(state, shardings):
            reshape = jax.jit(
                lambda state: stored_like(jax.tree.map(on_device, state), shardings), out_shardings=shardings
            )
            return reshape(state)
        leaves, wanted = jax.tree.leaves(state), jax.tree.leaves(shardings)
        if isinstance(leaves[0], jax.core.Tracer) or [getattr(x, "sharding", None) for x in leaves] == wanted:
            return state
        return jax.tree.map(to_devices, state, shardings)


def warn_of_bfloat16(mesh: Mesh, subject: str) -> None:
    """Warns if the mesh's devices have no bfloat16 matmuls. `subject` begins the sentence."""
    if lacks_bfloat16(device := mesh.devices.flat[0]):
        warn(
            f"{subject} bfloat16 matmuls, but a {device.device_kind} has none, so XLA runs them in float32, several "
            'times more slowly. Use precision="float16" on this GPU, or mixed_precision="float16" in a config. The '
            "trainer then scales the loss for you."
        )


def warn_of_float8(mesh: Mesh) -> None:
    """Warns if the mesh's devices have no float8 matmuls."""
    if not has_float8(device := mesh.devices.flat[0]):
        kind = "host device" if device.platform == "cpu" else device.device_kind
        warn(
            f'precision="float8" asks for float8 matmuls, but a {kind} has no units for them. It computes the same '
            'numbers, more slowly than with precision="bfloat16". The units are in NVIDIA\'s GPUs from Ada and Hopper '
            "on, and in TPUs from v7 on."
        )


def run_program(program: Program, state: TrainState, call: CheckedCall) -> Any:
    """Calls the program. If `jax.debug_nans` finds a NaN, the loss runs again as it was written, to name its line."""
    try:
        return program(state, call)
    except FloatingPointError as error:
        in_the_program = error
    pure.run_as_written(program.execution, state, call.inputs)
    raise in_the_program


def key_of(state: TrainState, call: CheckedCall) -> Hashable:
    if not isinstance(state, TrainState):
        raise TypeError(f"state is a {type(state).__name__}, but must be what trainer.init(params) or a step returned.")
    leaves, treedef = jax.tree.flatten(state)
    return treedef, tuple([(getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves]), call.signature


def input_shapes(call: CheckedCall, mesh: Mesh) -> list[jax.ShapeDtypeStruct]:
    pairs = zip(call.signature.shapes(), call.shardings(mesh), strict=True)
    return [x.update(sharding=sharding) for x, sharding in pairs]


def with_sharding(x: Any) -> jax.ShapeDtypeStruct:
    return shapes_of(x).update(sharding=getattr(x, "sharding", None))


def compile_and_report(
    programs: Programs, state: TrainState, call: CheckedCall, rates: Rates | None = None
) -> tuple[Compiled, Report]:
    fitted = programs.fitted(state, call)
    return fitted.step.compiled, report_on(fitted.step, programs.settings.plan, fitted.fit, rates)


def report_on(step: Step, plan: Plan, fit: Fit | None, rates: Rates | None) -> Report:
    placements = {"params": step.layout.params, "frozen": step.layout.frozen} if step.layout else {}
    runner, layout, trace = step.execution.runner, step.execution.batch_layout, step.execution.trace
    return read_report(
        step.compiled,
        plan,
        schedule=runner.schedule if isinstance(runner, Pipeline) else None,
        cut=_partition_of(runner),
        state=step.state,
        memory=step.memory,
        reasons={f"{field}/{p.name}".rstrip("/"): p.reason for field, leaves in placements.items() for p in leaves},
        model_flops=(trace.flops if step.layout else training_flops(trace.jaxpr, trace.are())) * layout.groups,
        unfused_attention=trace.unfused_attention,
        tokens=step.execution.tokens,
        way=step.execution.way,
        fusions=trace.fusions,
        matmuls=() if FLOAT8 in step.execution.skipped else trace.matmuls,
        fit=fit,
        skipped=step.execution.skipped,
        rates=rates,
    )


def _partition_of(runner: Runner) -> PartitionSummary | None:
    if not isinstance(runner, Pipeline) or runner.loss.is_by_hand:
        return None
    return summarize(runner.loss.partition, runner.placement.table)
