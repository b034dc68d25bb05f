"""Dynamic loss scaling, on which all workers agree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import AxisName, any_worker, as_axes, axes_that_shard_model, vary_like, worker_count
from jaxdist._collectives.mean import worker_weight
from jaxdist._common.checks import check_count, check_number
from jaxdist._common.traits import Traits, declared_loss_scale
from jaxdist._common.trees import all_finite, is_inexact, upcast
from jaxdist._transforms.wrapping import InnerChain, with_worker_keywords

MIN_SCALE, INITIAL_SCALE, MAX_SCALE = 1.0, 2.0**15, 2.0**24


class LossScaleState(NamedTuple):
    scale: jax.Array
    good_steps: jax.Array
    skipped: jax.Array  # whether the last call was skipped
    inner: optax.OptState

    def distributed_traits(self) -> Traits:
        metrics = {"loss_scale": self.scale, "skipped": self.skipped}
        return Traits(loss_scale=self.scale, metrics=metrics, cleared=("skipped",))


FIRST_SCALING = {"scale": np.float32(INITIAL_SCALE), "good_steps": np.int32(0), "skipped": np.False_}


def scaling_around(inner: optax.OptState, fields: dict[str, Any]) -> optax.OptState:
    """The state of `loss_scaled` around the state `inner`, with the `fields` that `FIRST_SCALING` names."""
    return LossScaleState(**fields, inner=inner)


def split_scaling(opt_state: optax.OptState) -> tuple[optax.OptState, dict[str, Any] | None]:
    """The inverse of `scaling_around`. The fields are None if the chain has no loss scaling around it."""
    if not isinstance(opt_state, LossScaleState):
        return opt_state, None
    return opt_state.inner, {field: getattr(opt_state, field) for field in FIRST_SCALING}


def loss_scaled(
    inner: optax.GradientTransformation,
    *,
    initial_scale: float = INITIAL_SCALE,
    growth_interval: int = 2000,
    axis_name: AxisName = "data",
) -> optax.GradientTransformationExtraArgs:
    """Takes gradients of `loss * loss_scale(opt_state)`, and unscales them for `inner` (Micikevicius et al., 2018).

    If any worker's gradient is not finite, all skip the step: updates are zero, `inner`'s state stays, and the scale
    halves. It doubles after `growth_interval` good steps, and stays within 1 and 2**24.

    Args:
        inner: The whole chain, which gets float32 gradients.
        initial_scale: The scale of the first step.
        growth_interval: The good steps in a row after which the scale doubles.
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.

    Returns:
        A transformation from whose state `loss_scale` reads the scale.

    Example:
        >>> tx = jd.loss_scaled(optax.sgd(1.0), initial_scale=1024, axis_name=None)
        >>> update, state = tx.update(jnp.array(jnp.inf), tx.init(jnp.array(0.0)))
        >>> float(update), float(jd.loss_scale(state))
        (0.0, 512.0)
    """
    axes, wrapped = as_axes(axis_name), InnerChain(inner)
    check_number("initial_scale", initial_scale, lambda s: MIN_SCALE <= s <= MAX_SCALE, "between 1 and 2**24")
    check_count("growth_interval", growth_interval)

    def init(params: ArrayTree) -> LossScaleState:
        scale = jnp.array(initial_scale, jnp.float32)
        return LossScaleState(scale, jnp.zeros((), jnp.int32), jnp.zeros((), bool), wrapped.init(params))

    def update(
        updates: ArrayTree, state: LossScaleState, params: ArrayTree = None, **extra: Any
    ) -> tuple[ArrayTree, LossScaleState]:
        worker_count(axes)  # It raises if an axis is not bound.
        extra = with_worker_keywords(extra)
        wrapped.refuse_reduced(updates, state.inner, params, extra)
        has_weight = worker_weight(extra.get("batch_weight"), extra.get("participating")) != 0
        finite = all_finite(updates)
        if model_axes := axes_that_shard_model(updates, axes):
            finite = ~any_worker(~finite, model_axes)
        skip = any_worker(has_weight & ~finite, axes)
        # A worker of weight 0 may overflow without stopping the others, so its gradient must do no harm.
        grads = jax.tree.map(lambda g: jnp.where(finite, upcast(g) / state.scale, 0) if is_inexact(g) else g, updates)
        # `inner` runs either way: a select is cheap, and no collective ever sits behind a branch.
        result, inner_state = wrapped.update(grads, state.inner, params, extra, like=updates)
        result = jax.tree.map(lambda u: jnp.where(skip, 0, u) if is_inexact(u) else u, result)

        good_steps = jnp.where(skip, 0, state.good_steps + 1)
        grow = good_steps >= growth_interval
        scale = jnp.clip(state.scale * jnp.where(skip, 0.5, jnp.where(grow, 2.0, 1.0)), MIN_SCALE, MAX_SCALE)
        new = LossScaleState(
            scale, jnp.where(grow, 0, good_steps), skip, optax.tree.where(skip, state.inner, inner_state)
        )
        return result, vary_like(new, state)

    return optax.GradientTransformationExtraArgs(init, update)


def loss_scale(opt_state: optax.OptState) -> jax.Array:
    """The factor by which to multiply the loss before differentiating it.

    Args:
        opt_state: The state of a chain that holds one `loss_scaled`, wherever that sits.

    Returns:
        The current scale, a float32 scalar.

    Example:
        >>> float(jd.loss_scale(jd.loss_scaled(optax.sgd(1.0)).init(0.0)))
        32768.0
    """
    scale = declared_loss_scale(opt_state)
    if scale is None:
        raise ValueError(
            "The optimizer state holds 0 loss scales, but must hold one. "
            "Wrap the whole chain once: jaxdist.loss_scaled(optax.chain(...))."
        )
    return scale
