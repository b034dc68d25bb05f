"""Maps a function of one replica over a plan. Every pass over a batch goes through `map_over_plan`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from chex import ArrayTree
from jax import lax
from jax.sharding import Mesh

from jaxdist._analysis.divergence import find_divergence
from jaxdist._analysis.jaxprs import Jaxpr, as_function, with_axes
from jaxdist._analysis.token_dims import Tokens
from jaxdist._analysis.trace import Trace
from jaxdist._analysis.variables import Merge
from jaxdist._common.trees import PyTree, with_leaves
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
)
from jaxdist._execution.runner import Model, Runner, SharedAndLayers, StoredModel
from jaxdist._execution.split_loss import SplitLoss
from jaxdist._passes.call_kernels import call_kernels
from jaxdist._passes.constrain import Constraints
from jaxdist._passes.optional import CONSTRAIN, Skipped
from jaxdist._passes.options import PassOptions
from jaxdist._passes.precision import RemainingMatmuls, in_precision
from jaxdist._passes.shard_maps import vmap_can_split
from jaxdist._plans.mesh import DATA, FSDP, STAGE


@dataclasses.dataclass(frozen=True)
class Execution:
    """How one loss runs on batches of one shape. All of it is decided before the step is traced.

    Attributes:
        trace: That of the loss on one group.
        split: What the runner runs, if a group has several microbatches.
        tokens: What `sequence` splits.
        way: In a sentence, how the batch is cut and why.
        skipped: The optional passes that it goes without.
    """

    mesh: Mesh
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
        """For each variable that the loss updates."""
        return self.trace.merges

    @property
    def is_coupled(self) -> bool:
        """Whether one replica's loss depends on the others' through a collective."""
        return "loss" in self.trace.uses_collectives

    @property
    def is_reduced(self) -> bool:
        """Whether the compiler splits the rows over `data`, so that the gradient is that of the whole batch already."""
        return self.batch_layout.replicas < self.mesh.shape[DATA]

    @property
    def constant_weight(self) -> float | None:
        """The weight of each replica's part of the batch, if it is the same for all and known before the step."""
        weight, batch_layout = self.trace.constant_weight, self.batch_layout
        if weight is None or batch_layout.is_padded or (self.split and self.split.shares_differ):
            return None
        return weight * batch_layout.groups / batch_layout.replicas

    @functools.cached_property
    def manual_axes(self) -> set[str]:
        has_idle_stages = self.mesh.shape[STAGE] > 1 and not self.runner.runs_stages
        places_arrays = self.trace.places_arrays(differentiated=self.is_differentiated)
        needs_compiler = self.is_reduced or has_idle_stages or places_arrays or self.runner.needs_compiler
        return manual_axes_for_model(self.mesh, needs_compiler, self.batch_layout.pipelines)


def map_over_plan(
    execution: Execution,
    fn: Callable[..., Any],
    model: StoredModel,
    microbatches: Microbatch,
    *per_replica: jax.Array | None,
    out_specs: PyTree,
) -> Any:
    """Calls `fn(model, microbatches, *per_replica)` for each replica.

    Args:
        fn: Gets the model as the runner arranges it, and its microbatches stacked as `accumulate x pipelined`.
            Where pipelines run side by side, it is called for each, and must combine their results.
        microbatches: Those of all replicas, from `execution.batch_layout`.
        per_replica: Arrays with an entry for each replica.
        out_specs: A prefix of the results of `fn`, which get a first dim of replicas where their spec says so.
    """
    arranged = map(functools.partial(_arrange, execution), Model._fields, model.arrays, model.is_per_replica)
    parts, specs = zip(*arranged, strict=True)
    batch_layout, fn = execution.batch_layout, in_each_pipeline(fn, execution.batch_layout)
    args = Model(*parts), microbatches, *per_replica
    by_pipeline = jax.P(DATA, None, FSDP) if batch_layout.pipelines > 1 else PER_REPLICA
    in_specs = Model(*specs), by_pipeline, *(PER_REPLICA for _ in per_replica)

    def replica(*args: PyTree) -> PyTree:
        return _rewritten(execution, fn, in_specs, args)(*args)

    if batch_layout.replicas == 1 and not execution.manual_axes:
        return on_a_stack_of_one(replica, in_specs, out_specs)(*args)
    if any(eqn.params["check_vma"] or not vmap_can_split(eqn, DATA) for eqn in execution.trace.shard_maps):
        # JAX traces a `shard_map` in the light of any `vmap` around it. It would leave the sums over `data` out of its
        # gradient, and fail a checked body that has a `vmap` of its own. So this loss is traced before ours begins.
        shapes = map_per_replica(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), in_specs, args)
        replica = _rewritten(execution, fn, in_specs, shapes)
    return over_replicas(replica, execution.mesh, execution.manual_axes, in_specs, out_specs)(*args)


def _arrange(
    execution: Execution, field: str, tree: ArrayTree, flags: PyTree
) -> tuple[SharedAndLayers, SharedAndLayers]:
    """`tree` as the runner wants it, and the specs of its parts. If any leaf is per replica, all become so."""
    arrange, specs = functools.partial(execution.runner.arrange, field=field), execution.runner.specs(field)
    if (
        execution.batch_layout.pipelines > 1 and not execution.manual_axes
    ):  # A `shard_map` would gather it by its specs.
        tree = gathered_for_pipelines(tree)
    if not any(jax.tree.leaves(flags)):
        return arrange(tree), specs
    replicas = next(len(x) for x, flag in zip(*map(jax.tree.leaves, (tree, flags)), strict=True) if flag)
    tree = jax.tree.map(lambda x, flag: x if flag else lax.broadcast(x, [replicas]), tree, flags)
    return jax.vmap(arrange, spmd_axis_name=DATA)(tree), for_each_replica(specs)


def _rewritten(execution: Execution, fn: Callable[..., Any], in_specs: PyTree, args: PyTree) -> Callable[..., Any]:
    """`fn` for arguments like `args`, after its one trace has been checked and rewritten."""
    mesh, batch_layout, precision = execution.mesh, execution.batch_layout, execution.passes.precision
    half = RemainingMatmuls(precision, mesh.devices.flat[0].platform) if precision else None
    # Where the axis is manual, it is bound already.
    axis_env = [(DATA, batch_layout.replicas)] if batch_layout.replicas > 1 and not execution.manual_axes else []
    with in_precision(precision):
        # Under `jit` the program is one equation, which is quicker to put into the step than all of its own.
        jaxpr, out = jax.make_jaxpr(jax.jit(fn), axis_env=axis_env, return_shape=True)(*args)
        # JAX traces custom derivatives after the passes have run, so those may still hold placeholders for kernels.
        jaxpr = with_axes(axis_env, lambda: call_kernels(jaxpr, execution.passes))
    if batch_layout.replicas > 1:
        _refuse_deadlock(jaxpr, jax.tree.leaves(jax.tree.broadcast(jax.tree.map(is_per_replica, in_specs), args)))

    trace, is_manual = execution.trace, bool(execution.manual_axes)
    row_axes = () if batch_layout.pipelines > 1 else batch_layout.row_axes(mesh)
    constraints = Constraints(
        mesh,
        is_manual,
        batch_layout.replicas,
        row_axes,
        execution.tokens,
        trace.head_table_shapes,
        trace.shard_maps,
        half,
        CONSTRAIN not in execution.skipped,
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
