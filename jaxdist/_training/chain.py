"""The second half of a step: the user's optax chain.

This file runs the chain on each replica, finds which leaves of the state it lets differ between replicas, and collects
the metrics in its state.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from jaxdist._analysis.derivatives import nonlinear_before_sum
from jaxdist._analysis.divergence import find_divergence
from jaxdist._analysis.jaxprs import Jaxpr, communicates_over, equations, source_of, variables_in, with_inner
from jaxdist._analysis.kernel_calls import CHAIN
from jaxdist._analysis.precision import PRECISIONS
from jaxdist._common.signatures import Signature, has_statics, is_array, only_arrays
from jaxdist._common.traits import declared_loss_scale, replicas_may_differ, swap_variables, traits_in, traits_of, walk
from jaxdist._common.trees import (
    PyTree,
    floats,
    holds,
    is_inexact,
    is_key,
    named_leaves,
    on_device,
    path_name,
    shapes_of,
    with_floats,
    with_leaves,
)
from jaxdist._execution.replicas import (
    PER_REPLICA,
    SHARED,
    is_per_replica,
    manual_axes_for_chain,
    over_replicas,
    over_replicas_by_vmap,
)
from jaxdist._passes.branch_first import with_branch_first
from jaxdist._passes.owners import Setting, with_owners
from jaxdist._passes.streaming import streamed
from jaxdist._passes.workarounds import with_unshared_scalars
from jaxdist._plans.mesh import AXES, DATA
from jaxdist._training.inputs import UpdateKeywords
from jaxdist._training.state import TrainState, mean_of_replicas, replica_shapes, replica_specs
from jaxdist._transforms.average import ROUNDS, ROUNDS_AS_DRAWN
from jaxdist._transforms.equal_weights import at_equal_weights, syncs_gradients
from jaxdist._transforms.loss_scaling import loss_scaled
from jaxdist._transforms.sync import EXACT_MEAN, FIRST_MEAN
from jaxdist._transforms.wrapping import (
    KEYWORD_ERRORS,
    StepContext,
    call_update,
    in_step_context,
    mean_operands,
    step_context,
    with_loss_as_value,
    with_measurements,
)

Chain: TypeAlias = optax.GradientTransformationExtraArgs


def chain_for(tx: optax.GradientTransformation, precision: str | None, params: ArrayTree) -> Chain:
    """The chain that the trainer runs: the user's, with loss scaling around it if the precision needs that."""
    needs_scaling = precision is not None and PRECISIONS[precision].needs_loss_scaling
    lacks_scaling = needs_scaling and declared_loss_scale(_shapes_of_state(tx, params)) is None
    chain = loss_scaled(tx) if lacks_scaling else optax.with_extra_args_support(tx)
    return _on_arrays(_with_trainers_keywords(chain))


def _shapes_of_state(tx: optax.GradientTransformation, params: ArrayTree) -> optax.OptState:
    with mesh_of_one_device() if jax.sharding.get_abstract_mesh().empty else contextlib.nullcontext():
        return jax.eval_shape(tx.init, shapes_of(only_arrays(params)))


def mesh_of_one_device() -> contextlib.AbstractContextManager[None]:
    """A context in which a chain's sharding constraints may name the axes of any plan, and shard nothing."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((1,) * len(AXES), AXES, (AxisType.Auto,) * len(AXES)))


def _on_arrays(tx: Chain) -> Chain:
    """`tx` for a model with static leaves. It sees None for those, as masks from `equinox.filter` expect."""

    def update(grads: ArrayTree, state: optax.OptState, params: ArrayTree, **keywords: Any) -> Any:
        if not has_statics(params):
            return tx.update(grads, state, params, **keywords)
        updates, state = tx.update(only_arrays(grads), state, only_arrays(params), **keywords)
        return with_leaves(params, jax.tree.leaves(updates)), state

    return optax.GradientTransformationExtraArgs(lambda params: tx.init(only_arrays(params)), update)


class StoredSpecs(NamedTuple):
    trained: list[jax.P]  # of the leaves of the parameters and of the optimizer's state
    grads: list[jax.P]


def apply_chain(
    tx: Chain,
    mesh: Mesh,
    state: TrainState,
    grads: list[jax.Array],
    shared: UpdateKeywords,
    own: UpdateKeywords,
    variables: dict[str, jax.Array],
    *,
    is_reduced: bool,
    has_constraints: bool,
    stored_specs: StoredSpecs | None,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """Applies the chain on each replica.

    Args:
        grads: Each replica's gradients, stacked along a first dim, and padded as the parameters are.
        shared: The keywords of `tx.update` that are the same for all replicas.
        own: The keywords that have a first dim of replicas.
        variables: The model's variables that a round should average, each with a first dim of replicas.
        is_reduced: Whether `grads` holds only the gradient of the whole batch, which all replicas then share.
        has_constraints: Whether the chain has sharding constraints, which can name only axes that are not manual.
        stored_specs: If given, each large matrix of the chain gets an owner.

    Returns:
        The new state, and `variables` as the chain has left them.
    """
    specs = replica_specs(state)
    trained_specs = specs.params, specs.opt_state

    # XLA cannot update a buffer in place if it fuses the update with dropping and adding the dim of replicas.
    barrier = lax.optimization_barrier if state.per_replica else lambda tree: tree

    def update(trained: Any, grads: list[jax.Array], own: UpdateKeywords, variables: dict[str, jax.Array]) -> Any:
        params, opt_state = trained
        grads = floats(state.padding.removed({"params": with_floats(params, grads)}))
        params, opt_state = _with_state_paths(state.padding.removed, params, opt_state)
        if variables:
            opt_state, _ = swap_variables(opt_state, variables)
        params, opt_state = _apply_update(tx, params, opt_state, grads, shared | own)
        if variables:
            opt_state, variables = swap_variables(opt_state, None)
        return _with_state_paths(state.padding.added, params, opt_state), variables

    def replica(trained: Any, *others: Any) -> Any:
        trained, variables = streamed(update, barrier(trained), *others)
        return barrier(trained), variables

    def owned(fn: Callable[..., Any]) -> Callable[..., Any]:
        if stored_specs is None:
            return fn
        return with_owners(fn, _for_owners(mesh, state, stored_specs, own, variables, is_one_replica=not is_reduced))

    in_specs, out_specs = (trained_specs, PER_REPLICA, PER_REPLICA, PER_REPLICA), (trained_specs, PER_REPLICA)
    manual = {DATA} if has_constraints else manual_axes_for_chain(mesh)
    if is_reduced:
        grads, in_specs = [g[0] for g in grads], (trained_specs, SHARED, PER_REPLICA, PER_REPLICA)
    if is_reduced or state.replicas:
        mapped = owned(over_replicas_by_vmap(replica, state.replicas or mesh.shape[DATA], in_specs, out_specs))
        mapped = mapped if is_reduced else with_branch_first(mapped)
    else:
        needs_tpu_workaround = manual == {DATA} and _is_tpu(mesh)
        fn = with_unshared_scalars(owned(replica)) if needs_tpu_workaround else owned(replica)
        mapped = over_replicas(fn, mesh, manual, in_specs, out_specs)
    with jax.named_scope(CHAIN):
        (params, opt_state), variables = mapped((state.params, state.opt_state), grads, own, variables)
    return dataclasses.replace(state, params=params, opt_state=opt_state), variables


def _for_owners(
    mesh: Mesh, state: TrainState, specs: StoredSpecs, own: PyTree, variables: PyTree, *, is_one_replica: bool
) -> Setting:
    """The setting for a function from `(params, opt_state), grads, own, variables` to the first and the last of those.

    It runs either on one replica, or on arrays that have a first dim of replicas wherever those differ.
    """
    is_stacked = list(map(is_per_replica, specs.trained))
    trained = [
        jax.P(*spec[1:]) if flag and is_one_replica else spec
        for spec, flag in zip(specs.trained, is_stacked, strict=True)
    ]
    others, changed = ([None] * len(jax.tree.leaves(tree)) for tree in ((own, variables), variables))
    differs = [flag and is_one_replica for flag in is_stacked + [True] * (len(specs.grads) + len(others))]
    sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    # Whoever compresses the gradients has a slow link between the replicas, which whole updates must not cross.
    if any(traits.is_lossy for traits in traits_in(state.opt_state)):
        sizes.pop(DATA, None)
    return Setting(sizes, differs, [*trained, *specs.grads, *others, *trained, *changed])


def _with_state_paths(
    fn: Callable[[PyTree], PyTree], params: ArrayTree, opt_state: optax.OptState
) -> tuple[PyTree, PyTree]:
    """Applies `fn` to a tree in which the leaves of both have the same paths as in a `TrainState`."""
    fields = fn({"params": params, "opt_state": opt_state})
    return fields["params"], fields["opt_state"]


def _is_tpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "tpu"


_APPLY = "jaxdist_apply"  # the name of the scope in which the updates are added to the parameters


class ChainFacts(NamedTuple):
    """What the layout of the state and the step need to know about the chain.

    Attributes:
        per_replica: The names of the state's leaves that can come to differ between replicas.
        before_sync: An operation that is not linear in a replica's own gradient and comes before an exact sync, if any.
        has_constraints: Whether the chain has sharding constraints, for which the step must leave axes automatic.
        starts_with_mean: Whether nothing but an exact mean reads a replica's own gradient. The step may then take that
            mean itself.
        needs_only_drawn: Whether the gradients of the replicas that the next round leaves out change nothing after it.
    """

    per_replica: frozenset[str]
    before_sync: core.JaxprEqn | None = None
    has_constraints: bool = False
    starts_with_mean: bool = False
    needs_only_drawn: bool = False


def analyze_chain(
    tx: Chain, state: TrainState, replicas: int, shared: UpdateKeywords, own: UpdateKeywords
) -> ChainFacts:
    """Traces and analyses the chain. Call it under the plan's mesh, whose axes the chain's constraints may name.

    The step cannot reuse this trace. The trace decides the shapes of the state and how the step maps the chain, and
    it takes every weight to be unknown, where the step may have a constant.

    Args:
        state: The state, or its shapes.
        shared: The keywords of `tx.update` that are the same for all replicas.
        own: The other keywords, as one replica has them.

    Raises:
        ValueError: If the chain could deadlock, lets the replicas drift apart without saying so, or shards an array
            over them.
    """
    if replicas == 1:  # Nothing can differ or deadlock, and the chain runs under `vmap`, where constraints work.
        return ChainFacts(state.per_replica)
    model = replica_shapes(state)
    trained = {"params": model.params, "opt_state": model.opt_state}
    keywords = Signature.of((shared, own))

    def update(trained: dict[str, PyTree], grads: list[jax.Array], arrays: list[jax.Array]) -> dict[str, PyTree]:
        shared, own = keywords.fill(arrays)
        params, opt_state = _apply_update(tx, trained["params"], trained["opt_state"], grads, shared | own)
        return {"params": params, "opt_state": opt_state}

    grads = floats(model.params)
    jaxpr = jax.make_jaxpr(update, axis_env=[(DATA, replicas)])(trained, grads, keywords.shapes())
    constraints = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "sharding_constraint"]
    for eqn in constraints:
        _refuse_data_axis(eqn)

    names = [name for name, _ in named_leaves(trained)]
    keyword_differs = [part is own for part in (shared, own) for x in jax.tree.leaves(part) if is_array(x)]
    per_replica = state.per_replica
    while True:  # What differs after one step may make more differ after the next.
        input_differs = [name in per_replica for name in names] + [True] * len(grads) + keyword_differs
        output_differs, deadlock = find_divergence(jaxpr, input_differs, DATA)
        if deadlock:
            raise ValueError(
                f"In the chain, {deadlock} Communicate before the condition, as in optax.chain(jaxdist.all_reduce(), "
                "optax.apply_if_finite(optimizer, 5)), or skip steps with jaxdist.loss_scaled, on which all agree."
            )
        reached = {name for name, differs in zip(names, output_differs, strict=True) if differs}
        if reached <= per_replica:
            break
        per_replica |= reached

    if drifting := sorted(name for name in per_replica if name.startswith("params")):
        _refuse_undeclared_drift(model.opt_state, drifting[0], replicas)
        per_replica |= {name for name, _ in named_leaves({"variables": model.variables})}
    is_gradient = [False] * len(names) + [True] * len(grads) + [False] * len(keyword_differs)
    before_sync = nonlinear_before_sum(jaxpr, is_gradient, DATA, EXACT_MEAN)
    new_params = [var for name, var in zip(names, jaxpr.jaxpr.outvars, strict=True) if name.startswith("params")]
    needs_only_drawn = _needs_only_drawn(jaxpr, model.opt_state, per_replica) and _round_overwrites(jaxpr, new_params)
    starts_with_mean = _starts_with_mean(jaxpr, is_gradient)
    return ChainFacts(per_replica, before_sync, bool(constraints), starts_with_mean, needs_only_drawn)


def _needs_only_drawn(jaxpr: Jaxpr, opt_state: optax.OptState, per_replica: Collection[str]) -> bool:
    """It is so if one link draws replicas, and no other keeps anything for each replica or communicates."""
    states = [
        (path, traits) for path, node in walk(opt_state, (GetAttrKey("opt_state"),)) if (traits := traits_of(node))
    ]
    drawing = [f"{path_name(path)}/" for path, traits in states if traits.drawn]
    if len(drawing) != 1 or sum(traits.replicas_differ for _, traits in states) > 1:
        return False
    keeps_more = any(name.startswith("opt_state") and not name.startswith(drawing[0]) for name in per_replica)
    needed = dce_jaxpr_consts(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))[0].eqns
    others = (inner for eqn in needed if ROUNDS not in str(eqn.source_info.name_stack) for inner in with_inner(eqn))
    return not keeps_more and not any(communicates_over(eqn, DATA) for eqn in others)


def _round_overwrites(jaxpr: Jaxpr, new_params: list[Any]) -> bool:
    """Whether every weight's update comes straight from a link that draws the replicas which its state announces."""
    from_round: set[core.Var] = set()
    for eqn in jaxpr.eqns:
        scope = str(eqn.source_info.name_stack)
        if ROUNDS_AS_DRAWN in scope or (_APPLY in scope and not from_round.isdisjoint(variables_in(eqn.invars))):
            from_round.update(eqn.outvars)
    return from_round.issuperset(var for var in variables_in(new_params) if is_inexact(var.aval))


def _starts_with_mean(jaxpr: Jaxpr, is_gradient: list[bool]) -> bool:
    grads = set(itertools.compress(jaxpr.jaxpr.invars, is_gradient))
    readers = [eqn for eqn in jaxpr.eqns if not grads.isdisjoint(variables_in(eqn.invars))]
    is_kept = not grads.isdisjoint(variables_in(jaxpr.jaxpr.outvars))
    return bool(readers) and not is_kept and all(FIRST_MEAN in str(eqn.source_info.name_stack) for eqn in readers)


def _apply_update(
    tx: Chain, params: ArrayTree, opt_state: optax.OptState, grads: list[jax.Array], keywords: UpdateKeywords
) -> tuple[PyTree, optax.OptState]:
    """The parameters and the chain's state after one update, on one replica."""
    # The chain expects a gradient for every leaf, so those that have none get zeros.
    all_grads = with_floats(jax.tree.map(lambda x: x if is_inexact(x) else jnp.zeros_like(x), params), grads)
    updates, new_state = tx.update(all_grads, opt_state, params, **keywords)
    with jax.named_scope(_APPLY):
        params = jax.tree.map(lambda p, u: optax.apply_updates(p, u) if is_inexact(p) else p, params, updates)
    # A state that changed its dtypes could not reuse its buffers, and the step would compile again.
    return params, jax.tree.map(_with_dtype_of, new_state, opt_state)


def _with_dtype_of(new: Any, old: jax.Array) -> jax.Array:
    is_same = isinstance(new, jax.Array) and new.dtype == old.dtype and not jax.typeof(new).weak_type
    return new if is_same else jnp.asarray(new).astype(old.dtype)


def _refuse_data_axis(constraint: core.JaxprEqn) -> None:
    spec = getattr(constraint.params["sharding"], "spec", ())
    if DATA in jax.tree.leaves(tuple(spec)):
        raise ValueError(
            f"The chain's sharding constraint {spec} at {source_of(constraint)} names the axis {DATA!r}, but each "
            "replica runs the chain on whole gradients of its own. Name 'fsdp' in its place. To split the optimizer's "
            "state over the devices that split the batch, use jaxdist.fully_sharded(shard='optimizer')."
        )


def _refuse_undeclared_drift(opt_state: optax.OptState, leaf: str, replicas: int) -> None:
    if not replicas_may_differ(opt_state):
        raise ValueError(
            f"The {replicas} replicas would drift apart: the update of {leaf} can differ between them. "
            "Synchronise with optax.chain(jaxdist.all_reduce(), optimizer). If they are meant to differ, "
            "put jaxdist.average_parameters() or jaxdist.no_sync() in the chain."
        )


# Metrics are replicated at every step, so a larger value, as a snapshot of the gradients, stays in the state.
_MAX_METRIC_SIZE = 4096

# For each kind of state, the field that holds a dict of values by name.
_METRIC_FIELDS = {
    optax.SnapshotState: "measurement",
    optax.MonitorState: "measurements",
    optax.InjectHyperparamsState: "hyperparams",
    optax.InjectStatefulHyperparamsState: "hyperparams",
}


class _ChainMetric(NamedTuple):
    """A value that `optax.snapshot` or `optax.monitor` has measured, or `optax.inject_hyperparams` has injected."""

    path: KeyPath  # in the training state
    value: PyTree
    names: tuple[str, ...]  # the names that it may get among the metrics, shortest first


def with_state_metrics(metrics: dict[str, Any], state: TrainState, participating: jax.Array) -> dict[str, Any]:
    """`metrics`, and the metrics in the chain's state. A name that is taken, or that several want, gets a prefix."""
    candidates, roots = list(_chain_metrics(state.opt_state)), _roots(state.opt_state)
    wanted_by = collections.Counter(name for metric in candidates for name in set(metric.names))

    def merged(path: KeyPath, x: jax.Array) -> jax.Array:
        name, x = path_name(path), on_device(x)
        if name not in state.per_replica:
            return jnp.copy(x)  # The next step donates the state's own buffer.
        if roots[name] is not None:
            return x[jnp.ravel(jnp.asarray(roots[name]))[0]]
        if x.dtype == bool:
            return (x & jnp.expand_dims(participating, range(1, x.ndim))).any(0)
        return mean_of_replicas(x if is_inexact(x) else x.astype(float), participating)

    found = {}
    for path, value, names in candidates:
        leaves = jax.tree.leaves_with_path(value)
        size = sum(x[0].size if path_name(path + inner) in state.per_replica else x.size for inner, x in leaves)
        if 0 < size <= _MAX_METRIC_SIZE and not any(is_key(x) for _, x in leaves):
            name = next((name for name in names if wanted_by[name] == 1 and name not in metrics), names[-1])
            found[name] = jax.tree.map_with_path(lambda inner, x, path=path: merged(path + inner, x), value)
    return found | metrics


def state_metric_names(opt_state: optax.OptState, metrics: Collection[str]) -> set[str]:
    """The names among a step's `metrics` that come from the chain's state.

    Such a metric gets a longer name only if the shorter ones are not its own, so its name is the longest one present.
    """
    present = ([name for name in metric.names if name in metrics] for metric in _chain_metrics(opt_state))
    return {names[-1] for names in present if names}


def _chain_metrics(tree: Any, path: KeyPath = (GetAttrKey("opt_state"),)) -> Iterator[_ChainMetric]:
    if field := _METRIC_FIELDS.get(type(tree)):
        labels = [str(key.key) for key in path if isinstance(key, DictKey)]
        for name, value in getattr(tree, field).items():
            names = str(name), "/".join([*labels, str(name)]), f"{path_name(path)}/{name}"
            yield _ChainMetric((*path, GetAttrKey(field), DictKey(name)), value, names)
    for inner, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree and type(x) in _METRIC_FIELDS):
        if type(node) in _METRIC_FIELDS:
            yield from _chain_metrics(node, path + inner)


def _roots(opt_state: optax.OptState) -> dict[str, int | jax.Array | None]:
    """For each leaf, the one replica on which it is valid, as on a parameter server; or None if it is valid on all."""
    roots, root = {}, None
    for path, node in walk(opt_state, (GetAttrKey("opt_state"),)):
        traits = traits_of(node)
        if traits and (traits.root is not None or traits.ends_root):
            root = traits.root
        roots[path_name(path)] = root
    return roots


# The keywords by which a step hands over each replica's loss, says that it has averaged the gradients, and says that it
# has spared a replica its gradient. The user's chain never sees them.
REPLICA_LOSS, IS_AVERAGED, IS_SPARED = "jaxdist_replica_loss", "jaxdist_is_averaged", "jaxdist_is_spared"

_ONE_GRADIENT = "but the trainer differentiates the loss once, before the chain runs"
_LINE_SEARCH = (
    "A line search, as in optax.lbfgs, needs value_fn and grad to evaluate the loss at other parameters, "
    f"{_ONE_GRADIENT}. Use optax.lbfgs(learning_rate, linesearch=None), or another optimizer."
)
_SOPHIA = (
    "optax.contrib.sophia and hutchinson_estimator_diag_hessian need obj_fn to differentiate the loss twice, "
    f"{_ONE_GRADIENT}. Give sophia a hessian_diagonal_fn that needs only gradients, or use another optimizer."
)
_OPAQUE_SAM = (
    f"optax.contrib.sam(opaque_mode=True) needs grad_fn to take gradients at other parameters, {_ONE_GRADIENT}. "
    "Use opaque_mode=False, which takes them in steps of their own."
)
_LOOKAHEAD = (
    "optax.lookahead takes gradients of one model and updates a pair of them, but the trainer needs gradients, updates "
    "and parameters of one structure. For the same method, put jaxdist.average_parameters("
    "jaxdist.averaging.ema(1 - slow_step_size), every=sync_period) after the fast optimizer."
)
_DPSGD = (
    "optax.contrib.dpsgd and differentially_private_aggregate need a gradient for each example, but the chain gets "
    "their mean. They would take the rows of each weight for examples, and give no privacy. Clip each example in "
    "the loss, and put optax.add_noise after all_reduce, as the manual's recipe for DP-SGD does."
)


_KEYWORD_ADVICE = (
    "The trainer calls the chain with the keywords {names}. If a link rejects one, give its update a **extra, or wrap "
    "it as optax.GradientTransformation(link.init, link.update), to which a chain passes no keywords. If a link lacks "
    "`value`, move it out of any wrapper that passes no keywords on; in place of optax.MultiSteps, use "
    "jaxdist.accumulate. If it is inside jaxdist.accumulate, whose state was made without the loss, pass "
    "tx_args={{'value': ...}}."
)


def _with_trainers_keywords(tx: Chain) -> Chain:
    """`tx` with the same state. Its `update` takes `REPLICA_LOSS`, and passes the loss on as `value`."""

    def init(params: ArrayTree) -> optax.OptState:
        state = tx.init(params)
        if holds(state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(_DPSGD)
        return with_measurements(tx.update, state, params)

    def update(grads: ArrayTree, state: optax.OptState, params: ArrayTree = None, **extra: Any) -> Any:
        loss, is_averaged = extra.pop(REPLICA_LOSS, None), extra.pop(IS_AVERAGED, False)
        is_spared = extra.pop(IS_SPARED, None)
        given = mean_operands(grads, extra)
        (grads, loss), extra = at_equal_weights((grads, loss), state, extra, DATA)
        if (context := step_context()) is None:  # There is one already if `verify` has wrapped this chain in another.
            differ, syncs = replicas_may_differ(state), syncs_gradients(state)
            context = StepContext(
                (DATA,), loss, differ, syncs, user_gave_value="value" in extra, given=given, is_averaged=is_averaged
            )
            extra = with_loss_as_value(context, extra)
        try:
            with in_step_context(context):
                updates, state = call_update(tx.update, grads, state, params, extra)
        except (*KEYWORD_ERRORS, AttributeError) as error:
            # An optimizer is refused only once it has failed, since a wrapper may give it what it needs.
            if reason := _why_unsupported(state, extra):
                raise UnsupportedOptimizerError(reason) from error
            if isinstance(error, TypeError | KeyError):
                error.add_note(_KEYWORD_ADVICE.format(names=", ".join(sorted(extra))))
            raise
        return (updates if is_spared is None else jax.tree.map(lambda u: _finite_if(is_spared, u), updates)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _finite_if(is_spared: jax.Array, update: jax.Array) -> jax.Array:
    """A spared gradient is zero, and a link may divide by its norm. No round could take a NaN back to the model."""
    return jnp.where(is_spared & ~jnp.isfinite(update), 0, update) if is_inexact(update) else update


class UnsupportedOptimizerError(TypeError, ValueError):
    """An optimizer needs something that the trainer does not pass. The step's `tx_args` may still supply it."""


def _why_unsupported(state: optax.OptState, keywords: Mapping[str, Any]) -> str | None:
    """The refusal for an optimizer in `state` that needs more than one gradient and `keywords`, if there is one."""
    line_searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    if holds(state, line_searches) and not keywords.keys() >= {"value_fn", "grad"}:
        return _LINE_SEARCH
    if holds(state, optax.contrib.HutchinsonState) and "obj_fn" not in keywords:
        return _SOPHIA
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.contrib.SAMState))
    has_opaque_sam = any(isinstance(node, optax.contrib.SAMState) and node.cache is None for node in nodes)
    if has_opaque_sam and "grad_fn" not in keywords:
        return _OPAQUE_SAM
    return _LOOKAHEAD if holds(state, optax.LookaheadState) else None
