"""Wraps the user's optax chain in what the trainer needs: loss scaling, the step's keywords, and clear refusals."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax.sharding import AbstractMesh, AxisType

from jaxdist._analysis.precision import PRECISIONS
from jaxdist._common.signatures import has_statics, only_arrays
from jaxdist._common.traits import declared_loss_scale, replicas_may_differ
from jaxdist._common.trees import (
    holds,
    is_inexact,
    shapes_of,
    with_leaves,
)
from jaxdist._plans.mesh import AXES, DATA
from jaxdist._transforms.equal_weights import at_equal_weights, syncs_gradients
from jaxdist._transforms.loss_scaling import loss_scaled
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
