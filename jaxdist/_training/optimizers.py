"""The user's chain as the trainer calls it, and the optimizers of optax that cannot run under a trainer."""

from collections.abc import Mapping
from typing import Any

import optax
from chex import ArrayTree

from jaxdist._common.traits import replicas_may_differ
from jaxdist._common.trees import holds
from jaxdist._plans.mesh import DATA
from jaxdist._transforms.keywords import KeywordError, Offer, call_update, current_offer, offering
from jaxdist._transforms.rehearsal import with_measurements

# The keyword by which a step hands over each replica's loss. The user's chain never sees it.
REPLICA_LOSS = "jaxdist_replica_loss"

_ONCE = "but the trainer differentiates the loss once, before the chain runs"
_LINE_SEARCH = (
    f"A line search, as in optax.lbfgs, needs value_fn and grad to evaluate the loss at other parameters, {_ONCE}. "
    "Use optax.lbfgs(learning_rate, linesearch=None), or another optimizer."
)
_SOPHIA = (
    f"optax.contrib.sophia and hutchinson_estimator_diag_hessian need obj_fn to differentiate the loss twice, {_ONCE}. "
    "Give sophia a hessian_diagonal_fn that needs only gradients, or use another optimizer."
)
_OPAQUE_SAM = (
    f"optax.contrib.sam(opaque_mode=True) needs grad_fn to take gradients at other parameters, {_ONCE}. "
    "Use opaque_mode=False, which takes them in steps of their own."
)
_LOOKAHEAD = (
    "optax.lookahead takes gradients of one model and updates a pair of them, but the trainer needs gradients, updates "
    "and parameters of one structure. For the same method, put jaxdist.average_parameters("
    "jaxdist.averaging.ema(1 - slow_step_size), every=sync_period) after the fast optimizer."
)
_DPSGD = (
    "optax.contrib.dpsgd and differentially_private_aggregate need a gradient for each example, but the chain gets "
    "their mean. They would take the rows of each weight for examples, and give no privacy. Use them in a step of "
    "your own, with jax.vmap(jax.grad(loss))."
)


def for_the_trainer(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """`tx` with the same state. Its `update` takes `REPLICA_LOSS`, and passes on only what `tx` can take."""

    def init(params: ArrayTree) -> optax.OptState:
        state = tx.init(params)
        if holds(state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(_DPSGD)
        return with_measurements(tx.update, state, params)

    def update(grads: ArrayTree, state: optax.OptState, params: ArrayTree = None, **extra: Any) -> Any:
        loss = extra.pop(REPLICA_LOSS, None)
        try:
            # There is an offer already if `verify` has wrapped this chain in another.
            with offering(current_offer() or Offer((DATA,), replicas_may_differ(state), loss)):
                return call_update(tx.update, grads, state, params, extra)
        except (TypeError, ValueError, AttributeError) as error:
            # An optimizer is refused only once it has failed, since a wrapper may give it what it needs.
            if reason := _known_reason(state, extra, str(error)):
                raise KeywordError(reason) from error
            raise

    return optax.GradientTransformationExtraArgs(init, update)


def _known_reason(state: optax.OptState, keywords: Mapping[str, Any], message: str) -> str | None:
    def lacks(name: str) -> bool:
        return name not in keywords and name in message

    line_searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    if (lacks("value_fn") or lacks("grad")) and holds(state, line_searches):
        return _LINE_SEARCH
    if lacks("obj_fn") and holds(state, optax.contrib.HutchinsonState):
        return _SOPHIA
    if lacks("grad_fn") and holds(state, optax.contrib.SAMState):
        return _OPAQUE_SAM
    return _LOOKAHEAD if holds(state, optax.LookaheadState) else None
