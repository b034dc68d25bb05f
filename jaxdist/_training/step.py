"""A step, an evaluation and a prediction, as pure functions to compile."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdist._collectives.mean import safe_divide
from jaxdist._common.loss import PREDICTIONS, Loss, LossFn, Rows, with_changes
from jaxdist._common.traits import cleared, declared_loss_scale, traits_in
from jaxdist._common.trees import PyTree, named_leaves, with_leaves
from jaxdist._execution.gradients import replica_gradients, replica_predictions, replica_totals
from jaxdist._execution.mapping import Execution, StoredModel
from jaxdist._execution.replicas import PER_REPLICA, in_one_shard_map
from jaxdist._execution.small_weights import with_whole_vectors
from jaxdist._execution.totals import Totals
from jaxdist._execution.weighting import Microbatch
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.layers import LayerNames
from jaxdist._plans.mesh import DATA, FSDP, STAGE
from jaxdist._plans.specs import without_stage_on_layers
from jaxdist._training import variables
from jaxdist._training.chain import Chain, apply_chain, with_readings
from jaxdist._training.inputs import Inputs, UpdateKeywords
from jaxdist._training.optimizers import REPLICA_LOSS
from jaxdist._training.state import TrainState, per_replica_flags, replica_specs, unpadded, with_one_model

Metrics = dict[str, Any]


class Training(NamedTuple):
    """All that a step is compiled for, apart from the shapes of its arguments."""

    execution: Execution
    tx: Chain
    param_specs: list[jax.P]
    grad_specs: list[jax.P]


class _Given(NamedTuple):
    """What each replica is given for a step. Every array has a first dim of replicas."""

    microbatches: Microbatch
    keywords: UpdateKeywords
    loss_scale: jax.Array | None
    participating: jax.Array


def step(training: Training, state: TrainState, inputs: Inputs) -> tuple[TrainState, Metrics]:
    execution, cut = training.execution, training.execution.cut
    state = dataclasses.replace(state, opt_state=cleared(state.opt_state))
    scale = declared_loss_scale(state.opt_state)
    given = _Given(
        microbatches_of(execution, state, inputs),
        inputs.per_replica,
        None if scale is None else jnp.broadcast_to(scale, cut.replicas),
        _participating(inputs, cut.replicas),
    )

    specs = replica_specs(state)
    in_specs, out_specs = (specs, PER_REPLICA), (specs.params, specs.opt_state, PER_REPLICA, PER_REPLICA)
    update = functools.partial(_update, training, inputs.context, inputs.tx_args)
    mapped = in_one_shard_map(update, execution.mesh, execution.manual_axes, in_specs, out_specs)
    params, opt_state, totals, updated = mapped(state, given)

    totals = _without_padding(totals, execution, state, inputs).only(given.participating)
    metrics = _with_chain_metrics(totals.summed().metrics(), opt_state)
    # Weights that the caller gives count for the variables as they do for the gradients.
    weights = inputs.per_replica.get("batch_weight")
    shares = (totals.weight, cut.examples_by_replica(inputs.is_real)) if weights is None else (weights, weights)
    present = variables.Shares(*(jnp.where(given.participating, share, 0) for share in shares))
    changes = variables.merged_variables(state, updated, execution.merges, present, metrics.get("skipped", False))
    new = {"params": params, "opt_state": opt_state, "variables": with_changes(state.variables, changes)}
    state = dataclasses.replace(state, step=state.step + 1, **new)
    return state, with_readings(metrics, unpadded(state), given.participating)


def _update(
    training: Training, context: PyTree, shared: UpdateKeywords, state: TrainState, given: _Given
) -> tuple[PyTree, optax.OptState, Totals, variables.Stacks]:
    """Each replica's gradient, then the chain. Gives the parameters, its state, the totals and the variables."""
    execution, own = training.execution, given.keywords
    sets_weight = "batch_weight" not in shared | own
    params = with_whole_vectors(state.params, training.param_specs, execution.mesh.shape[FSDP])
    results = replica_gradients(
        execution,
        stored_model(dataclasses.replace(state, params=params)),
        given.microbatches,
        context,
        loss_scale=given.loss_scale,
        participating=given.participating,
        specs=training.grad_specs,
        sets_weight=sets_weight,
    )
    # Divided by the weight that the chain gets, the replicas' losses average as their gradients do.
    loss_weight = results.weight if sets_weight else results.totals.weight
    own = own | {REPLICA_LOSS: safe_divide(results.totals.sums["loss"], loss_weight)}
    if sets_weight:
        if execution.constant_weight is None:
            own = own | {"batch_weight": results.weight}
        else:  # A constant spares the chain a collective.
            shared = shared | {"batch_weight": execution.constant_weight}

    updated = variables.own_variables(state, results.variables, results.totals.weight)
    travelling = variables.for_a_round(state, updated, execution.merges)
    new, averaged = apply_chain(training.tx, execution.mesh, state, results.grads, shared, own, travelling)
    return new.params, new.opt_state, results.totals, updated | averaged


def evaluate(execution: Execution, state: TrainState, inputs: Inputs) -> tuple[Metrics, Totals]:
    state = with_one_model(state)
    totals = replica_totals(execution, stored_model(state), microbatches_of(execution, state, inputs), inputs.context)
    totals = _without_padding(totals, execution, state, inputs).summed()
    return totals.metrics(), totals


def _without_padding(totals: Totals, execution: Execution, state: TrainState, inputs: Inputs) -> Totals:
    """Each replica's totals. To take the padding out of a `Sum` needs a second forward pass, on padding alone."""
    cut = execution.cut
    if not (cut.is_padded and execution.analysis.sums):
        return totals
    copies = jax.tree.map(lambda x: jnp.broadcast_to(x[_filler(execution, inputs)], x.shape), inputs.batch)
    microbatches = microbatches_of(execution, state, inputs._replace(batch=copies))
    only_padding = replica_totals(execution, stored_model(state), microbatches, inputs.context)
    rows = cut.per_replica * cut.rows
    return totals.less_padding(only_padding, rows, rows - cut.examples_by_replica(inputs.is_real))


def microbatches_of(execution: Execution, state: TrainState, inputs: Inputs) -> Microbatch:
    key = jax.random.fold_in(state.key, state.step)
    return execution.cut.microbatches(inputs.batch, key, inputs.is_real, _filler(execution, inputs))


def _filler(execution: Execution, inputs: Inputs) -> jax.Array | int:
    """The row for padding to repeat. A `Max` sees it, so it is one that counts anyway, if there is any."""
    cut = execution.cut
    if not cut.is_padded:
        return 0
    is_present = jnp.repeat(_participating(inputs, cut.replicas), cut.per_replica * cut.rows)
    return jnp.argmax(cut.real_rows(inputs.is_real) * (1 + is_present))


def _participating(inputs: Inputs, replicas: int) -> jax.Array:
    given = (inputs.tx_args | inputs.per_replica).get("participating", True)
    return jnp.broadcast_to(jnp.asarray(given, bool), replicas)


def stored_model(state: TrainState) -> StoredModel:
    flags = per_replica_flags(state)
    return StoredModel((state.params, state.variables, state.frozen), (flags.params, flags.variables, flags.frozen))


def _with_chain_metrics(metrics: Metrics, opt_state: optax.OptState) -> Metrics:
    for traits in traits_in(opt_state):
        for name, x in traits.metrics.items():
            if name in metrics:
                raise ValueError(f"The chain offers the metric {name!r}, but there already is one. Rename one of them.")
            if jnp.ndim(x):  # It has an entry for each replica.
                x = x.any(0) if x.dtype == bool else x.mean(0)
            metrics = metrics | {name: x}
    return metrics


def as_loss(fn: Callable[..., PyTree]) -> LossFn:
    """A loss of zeros that carries what `fn` returns, so that it is read and cut as any loss is."""
    if isinstance(fn, StagedLoss):
        return dataclasses.replace(fn, last=as_loss(fn.last))
    if isinstance(fn, functools.partial):  # A keyword that it has bound must stay bound.
        return functools.partial(as_loss(fn.func), *fn.args, **fn.keywords)

    @functools.wraps(fn, updated=())  # It declares the same keywords.
    def loss(*args: PyTree, **keywords: Any) -> Loss:
        rows = len(jax.tree.leaves(args[-1])[0])
        return Loss(jnp.zeros(rows), metrics={PREDICTIONS: Rows(fn(*args, **keywords))})

    return loss


def predict(execution: Execution, moved: dict[str, jax.P], state: TrainState, inputs: Inputs) -> PyTree:
    """A row for each row of the batch. The leaves that `moved` names get those specs first."""
    state = with_one_model(state)
    leaves = (lax.with_sharding_constraint(x, moved[name]) if name in moved else x for name, x in named_leaves(state))
    state = with_leaves(state, leaves)
    microbatches = microbatches_of(execution, state, inputs)
    return execution.cut.in_order(replica_predictions(execution, stored_model(state), microbatches, inputs.context))


def specs_without_a_pipeline(execution: Execution, state: TrainState, layers: LayerNames | None) -> dict[str, jax.P]:
    """New specs for the stacked `layers`, if they lie on their stages but the function runs on all.

    A scan over them would gather every layer at once. Split along another dim, they are gathered one at a time.
    """
    if execution.runner.runs_stages or layers is None:
        return {}
    specs = {}
    for name, x in named_leaves(state):
        spec, shape = tuple(getattr(getattr(x, "sharding", None), "spec", ())), x.shape
        if spec[:1] == (DATA,):
            spec, shape = spec[1:], shape[1:]
        if name in layers.stacks and STAGE in jax.tree.leaves(spec[:1]):
            specs[name] = without_stage_on_layers(jax.P(*spec), shape, execution.mesh.shape)
    return specs
