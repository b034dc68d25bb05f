"""Maps a function of one replica over a plan. Every pass over a batch goes through `map_over_plan`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from chex import ArrayTree
from jax import lax
from jax.sharding import Mesh

from jaxdist._common.trees import PyTree, shapes_of, with_leaves
from jaxdist._execution.activation_sharding import activation_sharding, lookups_by_features
from jaxdist._execution.lanes import gathered_for_lanes, in_each_lane
from jaxdist._execution.microbatches import ROWS_DIM, BatchCut
from jaxdist._execution.precision import HalfPrecision
from jaxdist._execution.replicas import (
    PER_REPLICA,
    for_each_replica,
    is_per_replica,
    manual_axes_for_model,
    map_per_replica,
    over_replicas,
)
from jaxdist._execution.runner import Model, Parts, Runner
from jaxdist._execution.shard_maps import shard_map_rule, vmap_can_split
from jaxdist._execution.token_sharding import token_sharding
from jaxdist._execution.weighting import Microbatch
from jaxdist._execution.workarounds import workarounds
from jaxdist._plans.mesh import DATA, FSDP, MODEL, SEQUENCE, STAGE
from jaxdist._tracing.analysis import LossAnalysis
from jaxdist._tracing.divergence import find_divergence
from jaxdist._tracing.formulas import is_split_by_features
from jaxdist._tracing.jaxprs import Jaxpr
from jaxdist._tracing.plan_dependence import Merge
from jaxdist._tracing.rewrite import Rule, as_function, rewrite
from jaxdist._tracing.token_dims import Tokens


@dataclasses.dataclass(frozen=True)
class Execution:
    """How one loss runs on batches of one shape. All of it is decided before the step is traced."""

    mesh: Mesh
    cut: BatchCut
    runner: Runner
    analysis: LossAnalysis
    merges: Mapping[str, Merge]  # for each variable that the loss updates
    precision: str | None
    is_differentiated: bool
    tokens: Tokens  # what `sequence` splits

    @property
    def constant_weight(self) -> float | None:
        """The weight of each replica's part of the batch, if it is the same for all and known before the step."""
        weight, cut = self.analysis.constant_weight, self.cut
        return None if weight is None or cut.is_padded else weight * cut.per_replica / cut.copies

    @functools.cached_property
    def manual_axes(self) -> set[str]:
        has_idle_stages = self.mesh.shape[STAGE] > 1 and not self.runner.runs_stages
        places_arrays = self.analysis.places_arrays(differentiated=self.is_differentiated)
        needs_compiler = has_idle_stages or places_arrays or self.runner.needs_compiler
        return manual_axes_for_model(self.mesh, needs_compiler, self.cut.lanes)


class StoredModel(NamedTuple):
    """The model as the state has it. Each field is `(params, variables, frozen)`."""

    arrays: tuple[ArrayTree, ArrayTree, ArrayTree]
    is_per_replica: tuple[PyTree, PyTree, PyTree]  # for each leaf, whether it has a first dim of replicas

    @property
    def params_of_a_replica(self) -> PyTree:
        """Their shapes."""
        shapes, flags = shapes_of(self.arrays[0]), self.is_per_replica[0]
        return jax.tree.map(lambda x, is_stacked: x.update(shape=x.shape[is_stacked:]), shapes, flags)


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
            Where there are lanes, it is called for each, and must combine their results.
        microbatches: Those of all replicas, from `execution.cut`.
        per_replica: Arrays with an entry for each replica.
        out_specs: A prefix of the results of `fn`, which get a first dim of replicas where their spec says so.
    """
    arranged = map(functools.partial(_arrange, execution), Model._fields, model.arrays, model.is_per_replica)
    parts, specs = zip(*arranged, strict=True)
    cut, fn = execution.cut, in_each_lane(fn, execution.cut)
    args = Model(*parts), microbatches, *per_replica
    by_lane = jax.P(DATA, None, FSDP) if cut.lanes > 1 else PER_REPLICA
    in_specs = Model(*specs), by_lane, *(PER_REPLICA for _ in per_replica)

    def replica(*args: PyTree) -> PyTree:
        return _rewritten(execution, fn, in_specs, args)(*args)

    if any(eqn.params["check_vma"] or not vmap_can_split(eqn, DATA) for eqn in execution.analysis.shard_maps):
        # JAX traces a `shard_map` in the light of any `vmap` around it. It would leave the sums over `data` out of its
        # gradient, and fail a checked body that has a `vmap` of its own. So this loss is traced before ours begins.
        shapes = map_per_replica(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), in_specs, args)
        replica = _rewritten(execution, fn, in_specs, shapes)
    return over_replicas(replica, execution.mesh, execution.manual_axes, in_specs, out_specs)(*args)


def _arrange(execution: Execution, field: str, tree: ArrayTree, flags: PyTree) -> tuple[Parts, Parts]:
    """`tree` as the runner wants it, and the specs of its parts. If any leaf is per replica, all become so."""
    arrange, specs = functools.partial(execution.runner.arrange, field=field), execution.runner.specs(field)
    if execution.cut.lanes > 1 and not execution.manual_axes:  # A `shard_map` would gather it by its specs.
        tree = gathered_for_lanes(tree)
    if not any(jax.tree.leaves(flags)):
        return arrange(tree), specs
    replicas = next(len(x) for x, flag in zip(*map(jax.tree.leaves, (tree, flags)), strict=True) if flag)
    tree = jax.tree.map(lambda x, flag: x if flag else lax.broadcast(x, [replicas]), tree, flags)
    return jax.vmap(arrange, spmd_axis_name=DATA)(tree), for_each_replica(specs)


def _rewritten(execution: Execution, fn: Callable[..., Any], in_specs: PyTree, args: PyTree) -> Callable[..., Any]:
    """`fn` for arguments like `args`, after its one trace has been checked and rewritten."""
    mesh = execution.mesh
    half = HalfPrecision(execution.precision, mesh.devices.flat[0].platform) if execution.precision else None
    axis_env = [(DATA, mesh.shape[DATA])]
    if execution.manual_axes:  # The axis is bound already. As one call, the jaxpr need not be run equation by equation.
        fn, axis_env = jax.jit(fn), []
    with half.tracing() if half else contextlib.nullcontext():
        jaxpr, out = jax.make_jaxpr(fn, axis_env=axis_env, return_shape=True)(*args)
    if mesh.shape[DATA] > 1:
        _refuse_deadlock(jaxpr, jax.tree.leaves(jax.tree.broadcast(jax.tree.map(is_per_replica, in_specs), args)))

    rules: list[Rule] = []
    by_features = [
        shape for shape in execution.analysis.output_tables if is_split_by_features(shape, mesh.shape[MODEL])
    ]
    _, microbatches, *_ = with_leaves(args, range(len(jaxpr.in_avals)))
    batch = jax.tree.leaves(microbatches.batch)
    if execution.tokens.length:
        rules.append(token_sharding(jaxpr, batch, ROWS_DIM, execution.tokens.dims, mesh.shape[SEQUENCE]))
    if execution.cut.fsdp > 1:
        rules.append(activation_sharding(jaxpr, batch, ROWS_DIM, mesh.shape[FSDP], by_features))
    if by_features:
        rules.append(lookups_by_features(by_features))
    if half:
        rules.append(half)
    if not execution.manual_axes:
        rules += [shard_map_rule(jaxpr, execution.analysis.shard_maps, mesh.shape), *workarounds(mesh)]
    run = as_function(rewrite(jaxpr, rules, axis_env))
    return lambda *args: with_leaves(out, run(*jax.tree.leaves(args)))


def _refuse_deadlock(jaxpr: Jaxpr, differs: list[bool]) -> None:
    if deadlock := find_divergence(jaxpr, differs, DATA).deadlock:
        raise ValueError(
            f"In the loss, {deadlock} Move the collective out and choose with jnp.where, or make the replicas agree on "
            "the condition first, as in lax.pmax(condition, 'data')."
        )
