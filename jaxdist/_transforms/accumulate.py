"""One optimizer step, and one communication, per window of gradients."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import once_every, vary_like
from jaxdist._collectives.mean import safe_divide, scaled, worker_weight
from jaxdist._common.checks import check_count
from jaxdist._common.traits import Traits
from jaxdist._common.trees import cast_like, is_inexact, upcast, weight_dtype
from jaxdist._transforms.wrapping import (
    InnerChain,
    in_step_context,
    step_context,
    with_loss_as_value,
    with_worker_keywords,
)


class Window(NamedTuple):
    """What has been accumulated since `inner` last ran."""

    mean: ArrayTree  # of the gradients so far; unlike their weighted sum, it cannot overflow
    weight: jax.Array
    time: jax.Array
    loss: jax.Array | None = None  # the mean loss; kept only under the trainer, if `inner` uses it as `value`

    def distributed_traits(self) -> Traits:
        return Traits(weighted_by={"mean": "weight", "loss": "weight"}, additive=("weight", "time"))


class AccumulateState(NamedTuple):
    position: jax.Array
    window: Window
    inner: optax.OptState


def accumulate(inner: optax.GradientTransformation, steps: int) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once per `steps` calls, on the weighted mean of their gradients; updates in between are zero.

    The mean is kept in float32 and weighted by `batch_weight`. `inner` gets the window's summed `batch_weight` and
    `compute_time`. Put the whole chain inside, so that it communicates, decays weights and counts once per window.

    Args:
        inner: The chain to run on the mean.
        steps: The calls in a window.

    Returns:
        A transformation whose state holds one model of float32 beside that of `inner`.

    Example:
        >>> tx = jd.accumulate(optax.sgd(1.0), 2)
        >>> first, state = tx.update(jnp.array(4.0), tx.init(jnp.array(0.0)), batch_weight=1)
        >>> second, state = tx.update(jnp.array(0.0), state, batch_weight=3)
        >>> float(first), float(second)
        (0.0, -1.0)
    """
    wrapped = InnerChain(inner)
    check_count("steps", steps)

    def init(params: ArrayTree) -> AccumulateState:
        window, inner_state = _empty_window(params), wrapped.init(params)
        if wrapped.uses_loss(inner_state, params):
            window = window._replace(loss=jnp.zeros((), weight_dtype(params)))
        return AccumulateState(jnp.zeros((), jnp.int32), window, inner_state)

    def update(
        updates: ArrayTree, state: AccumulateState, params: ArrayTree = None, **extra: Any
    ) -> tuple[ArrayTree, AccumulateState]:
        extra, context = with_worker_keywords(extra), step_context()
        wrapped.refuse_reduced(updates, state.inner, params, extra)
        window = _with_gradient(state.window, updates, context.loss if context else None, extra)
        # `inner` gets the window's totals: `batch_weight` always, and the others only if they were given.
        summed = {"compute_time": window.time, "participating": window.weight != 0}
        extra |= {name: x for name, x in summed.items() if extra.get(name) is not None}
        extra |= {"batch_weight": window.weight}

        @jax.jit(inline=True)  # `wait` needs the shapes of its results, and the two then share one trace.
        def finish() -> tuple[ArrayTree, Window, optax.OptState]:
            window_context = dataclasses.replace(context, loss=window.loss) if context else None
            keywords = with_loss_as_value(window_context, extra) if window_context else extra
            with in_step_context(window_context):
                result, inner_state = wrapped.update(window.mean, state.inner, params, keywords, like=updates)
            return result, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), window), inner_state

        def wait() -> tuple[ArrayTree, Window, optax.OptState]:
            result, _, _ = jax.eval_shape(finish)
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), result), window, state.inner

        position = (state.position + 1) % steps
        result, *rest = once_every(steps, position == 0, finish, wait)
        return result, vary_like(AccumulateState(position, *rest), state)

    return optax.GradientTransformationExtraArgs(init, update)


def _with_gradient(window: Window, grads: ArrayTree, loss: Any, extra: dict[str, Any]) -> Window:
    """`window` with one more gradient, and that gradient's weight, time and loss."""
    weight, seconds = worker_weight(extra.get("batch_weight"), extra.get("participating")), extra.get("compute_time")
    total = (window.weight + weight).astype(window.weight.dtype)
    share = safe_divide(weight, total)

    def running_mean(grad: Any, mean: Any) -> jax.Array:
        return mean + scaled(upcast(grad) - mean, share) if is_inexact(grad) else mean

    time = window.time if seconds is None else window.time + jnp.asarray(seconds, window.time.dtype)
    has_loss = window.loss is not None and loss is not None
    mean_loss = cast_like(running_mean(loss, window.loss), window.loss) if has_loss else window.loss
    return Window(jax.tree.map(running_mean, grads, window.mean), total, time, mean_loss)


def _empty_window(like: ArrayTree) -> Window:
    def zeros(x: Any) -> jax.Array:
        return jnp.zeros_like(upcast(x) if is_inexact(x) else x)

    return Window(jax.tree.map(zeros, like), jnp.zeros((), weight_dtype(like)), jnp.zeros((), weight_dtype(like)))
