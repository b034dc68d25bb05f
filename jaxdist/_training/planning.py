"""Decides how a loss runs on a batch, before the step is traced, and checks what that does to its results."""

import functools
import math
from typing import NamedTuple

from jaxdist._common.checks import warn
from jaxdist._common.loss import LossFn
from jaxdist._common.signatures import Signature
from jaxdist._common.trees import shapes_of
from jaxdist._execution.mapping import Execution
from jaxdist._execution.microbatches import BatchCut, cut_batch
from jaxdist._execution.runner import Runner
from jaxdist._execution.whole_loss import WholeLoss
from jaxdist._pipeline.choices import in_lanes, pipeline_for
from jaxdist._pipeline.cut_loss import CutLoss
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._pipeline.summary import costs_of, refusal, sends_little
from jaxdist._plans.batches import batch_shards, batch_size
from jaxdist._plans.layers import LayerNames, guess_stacks, stacks_at
from jaxdist._plans.mesh import DATA, STAGE
from jaxdist._tracing.analysis import Analyses, CutEffects, LossAnalysis, LossInputs
from jaxdist._tracing.layers.graph import NoCutError
from jaxdist._tracing.plan_dependence import Merge
from jaxdist._training.cautions import Cautions
from jaxdist._training.inputs import Inputs, Recipe
from jaxdist._training.state import TrainState, replica_shapes
from jaxdist._training.tokens import tokens_of


class _Reading(NamedTuple):
    cut: BatchCut
    analysis: LossAnalysis
    in_parts: StagedLoss | CutLoss | None  # the loss for a pipeline, if it runs in one


class Planner:
    """Plans the executions of one trainer. It traces a loss once for each shape, and gives each warning once."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._stages = recipe, recipe.plan.mesh.shape[STAGE]
        self._analyses = Analyses(recipe.plan.mesh.abstract_mesh, DATA)
        self._cut_losses: dict[LossAnalysis, CutLoss] = {}
        self._layers: dict[Signature, LayerNames] = {}
        self._cautions = Cautions()
        self._costs_told: set[str] = set()

    def analyse(
        self, state: TrainState, inputs: Inputs, forward: LossFn | None = None
    ) -> tuple[BatchCut, LossAnalysis]:
        """How the batch is cut, and what is done with one microbatch: by the loss to train, or else by `forward`."""
        cut, analysis, _ = self._read(state, inputs, forward)
        return cut, analysis

    def layers(self, state: TrainState, inputs: Inputs | None) -> LayerNames | None:
        """Where the layers of the loss to train are, if it has any. Without `inputs`, that may be a guess."""
        fn, model = self._recipe.loss_fn, replica_shapes(state)
        trees = {"params": model.params, "variables": model.variables, "frozen": model.frozen}
        if isinstance(fn, StagedLoss):
            return LayerNames(fn.depth(**trees), stacks_at(fn.blocks, trees))
        if self._stages == 1:
            return None
        key = Signature.of(trees)
        if inputs is not None:
            in_parts = self._read(state, inputs, None).in_parts
            assert isinstance(in_parts, CutLoss)
            self._layers[key] = LayerNames(in_parts.depth(**trees), in_parts.stacks)
        return self._layers.get(key) or guess_stacks(trees, self._stages)

    def execution(self, state: TrainState, inputs: Inputs, forward: LossFn | None = None) -> Execution:
        plan, fn, training = self._recipe.plan, self._recipe.loss_fn if forward is None else forward, forward is None
        cut, analysis, in_parts = self._read(state, inputs, forward)
        effects = CutEffects([], dict.fromkeys(analysis.changed_variables, Merge.SAME))
        if cut.parts > 1 or cut.is_padded or cut.copies > 1:
            effects = analysis.cut_effects(only_replicas=cut.per_replica == 1)

        runner: Runner = WholeLoss(fn, effects.merges)
        if in_parts is not None:
            runner = pipeline_for(in_parts, plan, cut, analysis)
        tokens = tokens_of(analysis, plan, training=training)
        execution = Execution(
            plan.mesh, cut, runner, analysis, effects.merges, self._recipe.precision, training, tokens
        )
        self._cautions.check(execution, effects.findings, plan, state)
        if training and isinstance(in_parts, CutLoss):
            for message in sorted(set(costs_of(in_parts.cut, self._stages)) - self._costs_told):
                warn(message)
                self._costs_told.add(message)
        return execution

    def _read(self, state: TrainState, inputs: Inputs, forward: LossFn | None) -> _Reading:
        """Under stages, the loss to train must run in a pipeline. Any other function does if that is worth it."""
        loss_fn = self._recipe.loss_fn
        fn, training = loss_fn if forward is None else forward, forward is None
        analyse = functools.partial(self._analyse, fn, state, inputs, training=training)
        if self._stages > 1 and isinstance(fn, StagedLoss):
            return _Reading(*analyse(pipelined=True), fn)
        # Whoever has staged the loss by hand has chosen which functions are pipelined.
        if self._stages > 1 and not isinstance(loss_fn, StagedLoss):
            cut, analysis = analyse(pipelined=True)
            try:
                cut_loss = self._cut_loss(fn, analysis)
                if fn is loss_fn or sends_little(cut_loss.cut):
                    return _Reading(cut, analysis, cut_loss)
            except NoCutError as error:
                if training:
                    raise refusal(error, self._stages) from None
        return _Reading(*analyse(pipelined=False), None)

    def _cut_loss(self, fn: LossFn, analysis: LossAnalysis) -> CutLoss:
        if analysis not in self._cut_losses:
            self._cut_losses[analysis] = CutLoss(fn, analysis)
        names, chunks = self._cut_losses[analysis].cut.layer_names, self._recipe.plan.chunks
        if len(names) < self._stages * chunks:
            needed = f"{self._stages * chunks} that chunks={chunks} needs" if chunks > 1 else "stages"
            raise NoCutError(f"it has {len(names)} like layers, {names[0]} to {names[-1]}, fewer than the {needed}")
        return self._cut_losses[analysis]

    def _analyse(
        self, fn: LossFn, state: TrainState, inputs: Inputs, *, pipelined: bool, training: bool
    ) -> tuple[BatchCut, LossAnalysis]:
        plan, model = self._recipe.plan, replica_shapes(state)
        cut = cut_batch(batch_size(inputs.batch), plan, self._recipe.accumulate, pipelined=pipelined, training=training)
        cut = cut._replace(is_masked=inputs.is_real is not None)
        given = LossInputs(
            model.params, model.frozen, model.variables, model.key, shapes_of(inputs.batch), inputs.context
        )
        if pipelined and (finer := in_lanes(cut, plan, lambda rows: self._analyses(fn, given.with_rows(rows)))):
            return finer
        try:
            return cut, self._analyses(fn, given.with_rows(cut.rows))
        except ValueError as error:
            if "should match the mesh passed to shard_map" in str(error):
                raise ValueError(
                    f"A shard_map in the loss names another mesh than that of {plan}. Leave mesh= out, and it takes "
                    "that of whichever plan it runs under."
                ) from error
            # A `shard_map` that was written for the global batch refuses rows that its axes do not divide.
            copies = math.lcm(cut.rows, batch_shards(plan.mesh)) // cut.rows
            if copies == 1 or "shard_map" not in str(error):
                raise
        return cut._replace(copies=copies), self._analyses(fn, given.with_rows(cut.rows * copies))
