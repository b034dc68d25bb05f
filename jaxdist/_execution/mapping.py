"""Runs a function of one replica on all of a plan's devices. Every pass over a batch goes through `map_over_plan`.

`Execution` holds the decisions that this needs: the layout of the batch, the runner and the passes.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from chex import ArrayTree
from jax import lax
from jax.sharding import Mesh

from jaxdist._analysis.divergence import find_divergence
from jaxdist._analysis.jaxprs import Jaxpr, as_function, has_effects, named_axes, with_axes
from jaxdist._analysis.token_dims import Tokens
from jaxdist._analysis.trace import Trace
from jaxdist._analysis.variables import Merge
from jaxdist._collectives.axes import mapped_axes
from jaxdist._common.flax_support import is_overwritten
from jaxdist._common.trees import PyTree, named_leaves, with_leaves
from jaxdist._execution.batch_layout import ROWS_DIM, BatchLayout, Microbatch
from jaxdist._execution.replicas import (
    PER_REPLICA,
    for_each_replica,
    gathered_for_pipelines,
    in_each_pipeline,
    is_per_replica,
    manual_axes_for_model,
    map_per_replica,
    on_a_stack_of_one,
    over_replicas,
    over_replicas_by_vmap,
)
from jaxdist._execution.runner import Model, Runner, SharedAndLayers, SingleStageRunner, StoredModel
from jaxdist._execution.shared_devices import Drawn, SharedDevices
from jaxdist._execution.split_loss import SplitLoss
from jaxdist._passes.call_kernels import call_kernels
from jaxdist._passes.constrain import Constraints
from jaxdist._passes.optional import CONSTRAIN, Skipped
from jaxdist._passes.options import PassOptions, TensorParallel
from jaxdist._passes.precision import RemainingMatmuls, in_precision
from jaxdist._passes.shard_maps import vmap_can_split
from jaxdist._plans.mesh import DATA, FSDP, MODEL, SEQUENCE, STAGE


@dataclasses.dataclass(frozen=True)
class Execution:
    """How one loss runs on batches of one shape. All of it is decided before the step is traced.

    Attributes:
        replicas: The plan's number of replicas.
        trace: The trace of the loss on one group, which is a set of rows that it treats as one batch.
        split: The loss for each microbatch, if a group is split into several.
        tokens: The dims of tokens, which the `sequence` axis shards.
        way: A phrase for the report that says how the batch is split and why.
        skipped: The optional passes that are left out, each with its reason.
    """

    mesh: Mesh
    replicas: int
    batch_layout: BatchLayout
    runner: Runner
    trace: Trace
    split: SplitLoss | None
    passes: PassOptions
    is_differentiated: bool
    tokens: Tokens
    way: str
    skipped: Skipped

    @property
    def merges(self) -> Mapping[str, Merge]:
        """For each variable that the loss updates, how the replicas' new values are combined."""
        return self.trace.merges

    @property
    def is_coupled(self) -> bool:
        """Whether one replica's loss depends on the others' through a collective."""
        return "loss" in self.trace.uses_collectives

    @property
    def is_reduced(self) -> bool:
        """Whether the compiler shards the rows over `data`, so that the gradient is that of the whole batch already."""
        return self.batch_layout.replicas < self.replicas

    @property
    def shares_devices(self) -> bool:
        """Whether there are more replicas than devices on `data`."""
        return self.replicas > self.mesh.shape[DATA]

    @property
    def has_statistics(self) -> bool:
        """Whether the parameters hold the statistics of Flax's float8 layers, which are maxima over the replicas."""
        return any(is_overwritten(name) for name, _ in named_leaves(self.trace.inputs.params))

    @functools.cached_property
    def replicas_stand_alone(self) -> bool:
        """Whether nothing in the loss can tell which other replicas run beside it, or how often it runs."""
        equations = self.trace.all_equations(differentiated=self.is_differentiated)
        can_tell = any(DATA in named_axes(eqn) or has_effects(eqn) for eqn in equations)
        return not (can_tell or self.trace.shard_maps or self.has_statistics)

    @property
    def constant_weight(self) -> float | None:
        """The weight of each replica's part of the batch, if it is the same for all and known before the step."""
        weight, layout = self.trace.constant_weight, self.batch_layout
        if weight is None or layout.is_padded or (self.split and self.split.shares_differ):
            return None
        return weight * layout.groups / layout.replicas

    @property
    def is_for_accelerator(self) -> bool:
        """Whether to tune for a back end that has a reduce-scatter, and overlaps collectives with matmuls."""
        return CONSTRAIN not in self.skipped and self.mesh.devices.flat[0].platform != "cpu"

    def for_weights(self, specs: Sequence[jax.P]) -> "Execution":
        """The execution for parameters and frozen weights with these specs, whose tensor splits the tokens follow."""
        runner, sizes = self.runner, self.mesh.shape
        if not isinstance(runner, SingleStageRunner) or runner.passes is None or not self.is_for_accelerator:
            return self
        if sizes[MODEL] == 1 or SEQUENCE in sizes:
            return self
        dims = [next((dim for dim, axes in enumerate(spec) if MODEL in jax.tree.leaves(axes)), None) for spec in specs]
        batch = [position for position, is_batch in enumerate(runner.trace.are("batch")) if is_batch]
        passes = runner.passes._replace(tensor_parallel=TensorParallel(dims, batch))
        return dataclasses.replace(self, runner=runner._replace(passes=passes))

    @functools.cached_property
    def needs_compiler(self) -> bool:
        """Whether the model cannot run in a `shard_map`, even where the plan's axes would allow that."""
        has_idle_stages = self.mesh.shape[STAGE] > 1 and not self.runner.runs_stages
        places_arrays = self.trace.places_arrays(differentiated=self.is_differentiated)
        return self.is_reduced or has_idle_stages or places_arrays or self.runner.needs_compiler

    @property
    def manual_axes(self) -> set[str]:
        """The axes of the `shard_map` around the model. If empty, `vmap` maps it and the compiler shards it."""
        return manual_axes_for_model(self.mesh, self.needs_compiler or self.shares_devices, self.batch_layout.pipelines)


def map_over_plan(
    execution: Execution,
    fn: Callable[..., Any],
    model: StoredModel,
    microbatches: Microbatch,
    *per_replica: jax.Array | None,
    out_specs: PyTree,
    drawn: Drawn | None = None,
) -> Any:
    """Calls `fn(model, microbatches, *per_replica)` for each replica.

    Args:
        fn: Gets the model as the runner arranges it, and its microbatches stacked as `accumulate x pipelined`.
            Where pipelines run side by side, it is called for each, and must combine their results.
        microbatches: The microbatches of all replicas, from `execution.batch_layout`.
        per_replica: Arrays with an entry for each replica.
        out_specs: A prefix of the results of `fn`, which get a first dim of replicas where their spec says so.
        drawn: If given, only these replicas need run. The results of the others are zeros.
    """
    arranged = map(functools.partial(_arrange, execution), Model._fields, model.arrays, model.is_per_replica)
    parts, specs = zip(*arranged, strict=True)
    layout = execution.batch_layout
    fn = in_each_pipeline(fn, layout)
    args = Model(*parts), microbatches, *per_replica
    by_pipeline = jax.P(DATA, None, FSDP) if layout.pipelines > 1 else PER_REPLICA
    in_specs = Model(*specs), by_pipeline, *(PER_REPLICA for _ in per_replica)

    def replica(*args: PyTree) -> PyTree:
        return _rewritten(execution, fn, in_specs, args)(*args)

    if layout.replicas == 1 and not execution.manual_axes:
        return on_a_stack_of_one(replica, in_specs, out_specs)(*args)
    if any(eqn.params["check_vma"] or not vmap_can_split(eqn, DATA) for eqn in execution.trace.shard_maps):
        # How JAX traces the loss's own `shard_map` depends on any `vmap` around it. Under ours, it would leave the sums
        # over `data` out of the gradient, and fail on a `check_vma` body that has a `vmap` of its own. So this loss is
        # traced before our `vmap` begins.
        shapes = map_per_replica(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), in_specs, args)
        replica = _rewritten(execution, fn, in_specs, shapes)
    if execution.shares_devices and execution.replicas_stand_alone:
        shared = SharedDevices(execution.mesh, layout.replicas, in_specs, can_be_manual=not execution.needs_compiler)
        return shared.run(replica, args, drawn)
    mapped = over_replicas(replica, execution.mesh, execution.manual_axes, in_specs, out_specs)
    if layout.replicas % execution.mesh.shape[DATA] and layout.replicas > 1:
        return over_replicas_by_vmap(replica, layout.replicas, in_specs, out_specs)(*args)
    return drawn.only(mapped(*args)) if drawn else mapped(*args)


def _arrange(
    execution: Execution, field: str, tree: ArrayTree, per_replica_flags: PyTree
) -> tuple[SharedAndLayers, SharedAndLayers]:
    """`tree` as the runner arranges it, and its specs. If any leaf is per replica, the others are broadcast."""
    arrange, specs = functools.partial(execution.runner.arrange, field=field), execution.runner.specs(field)
    # With manual axes, the `shard_map` gathers the tree by its specs.
    if execution.batch_layout.pipelines > 1 and not execution.manual_axes:
        tree = gathered_for_pipelines(tree)
    if not any(jax.tree.leaves(per_replica_flags)):
        return arrange(tree), specs
    replicas = next(len(x) for x, flag in zip(*map(jax.tree.leaves, (tree, per_replica_flags)), strict=True) if flag)
    tree = jax.tree.map(lambda x, flag: x if flag else lax.broadcast(x, [replicas]), tree, per_replica_flags)
    return jax.vmap(arrange, spmd_axis_name=DATA)(tree), for_each_replica(specs)


def _rewritten(execution: Execution, fn: Callable[..., Any], in_specs: PyTree, args: PyTree) -> Callable[..., Any]:
    """Traces `fn` on `args`, checks it for deadlocks, adds kernels and sharding constraints, and returns the result."""
    mesh, layout, precision = execution.mesh, execution.batch_layout, execution.passes.precision
    remaining_matmuls = RemainingMatmuls(precision, mesh.devices.flat[0].platform) if precision else None
    is_manual = DATA in mapped_axes()  # The axis is then bound already.
    axis_env = [(DATA, layout.replicas)] if layout.replicas > 1 and not is_manual else []
    with in_precision(precision):
        # Under `jit` the program is one equation, which is quicker to put into the step than all of its own.
        jaxpr, out = jax.make_jaxpr(jax.jit(fn), axis_env=axis_env, return_shape=True)(*args)
        # JAX traces custom derivatives after the passes have run, so those may still hold placeholders for kernels.
        jaxpr = with_axes(axis_env, lambda: call_kernels(jaxpr, execution.passes))
    if layout.replicas > 1:
        _refuse_deadlock(jaxpr, jax.tree.leaves(jax.tree.broadcast(jax.tree.map(is_per_replica, in_specs), args)))

    trace = execution.trace
    row_axes = () if layout.pipelines > 1 else layout.row_axes(mesh)
    constraints = Constraints(
        mesh,
        is_manual,
        layout.replicas > 1 and not execution.manual_axes,
        layout.replicas,
        row_axes,
        execution.tokens,
        trace.head_table_shapes,
        trace.shard_maps,
        remaining_matmuls,
        CONSTRAIN not in execution.skipped,
        execution.is_for_accelerator,
    )
    _, microbatches, *_ = with_leaves(args, range(len(jaxpr.in_avals)))
    run = as_function(constraints.apply(jaxpr, jax.tree.leaves(microbatches.batch), ROWS_DIM, axis_env))
    return lambda *args: with_leaves(out, run(*jax.tree.leaves(args)))


def _refuse_deadlock(jaxpr: Jaxpr, differs: list[bool]) -> None:
    if deadlock := find_divergence(jaxpr, differs, DATA).deadlock:
        raise ValueError(
            f"In the loss, {deadlock} Move the collective out and choose with jnp.where, or make the replicas agree on "
            "the condition first, as in lax.pmax(condition, 'data')."
        )
