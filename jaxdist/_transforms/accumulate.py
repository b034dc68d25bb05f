"""One optimizer step, and one communication, per window of gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist._checks import check_count
from jaxdist._collectives.axes import once_every, vary_like
from jaxdist._collectives.mean import worker_weight
from jaxdist._transforms.wrapping import Inner
from jaxdist._trees import PyTree, is_inexact, select, widen


class Window(NamedTuple):
    mean: PyTree  # of the gradients so far; unlike their weighted sum, it cannot overflow
    weight: jax.Array
    time: jax.Array


class AccumulateState(NamedTuple):
    position: jax.Array
    window: Window
    inner: optax.OptState


def accumulate(inner: optax.GradientTransformation, steps: int) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once per `steps` calls, on the weighted mean of their gradients; updates in between are zero.

    The mean is kept in float32 and weighted by `batch_weight`. `inner` gets the window's summed `batch_weight` and
    `compute_time`. Put the whole chain inside, so that it communicates, decays weights and counts once per window.

    Example:
        >>> tx = jd.accumulate(optax.sgd(1.0), 2)
        >>> first, state = tx.update(jnp.array(4.0), tx.init(jnp.array(0.0)), batch_weight=1)
        >>> second, state = tx.update(jnp.array(0.0), state, batch_weight=3)
        >>> float(first), float(second)
        (0.0, -1.0)
    """
    wrapped = Inner(inner)
    check_count("steps", steps)

    def init(params: PyTree) -> AccumulateState:
        return AccumulateState(jnp.zeros((), jnp.int32), _empty_window(params), wrapped.init(params))

    def update(
        updates: PyTree, state: AccumulateState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AccumulateState]:
        wrapped.inspect(updates, state.inner, params, extra)
        weight, seconds = (
            worker_weight(extra.get("batch_weight"), extra.get("participating")),
            extra.get("compute_time"),
        )
        total = state.window.weight + weight
        share = weight / jnp.where(total > 0, total, 1)

        def add(grad: Any, mean: jax.Array) -> jax.Array:
            return select(weight > 0, mean + (widen(grad) - mean) * share, mean) if is_inexact(grad) else mean

        time = state.window.time if seconds is None else state.window.time + jnp.float32(seconds)
        window = Window(jax.tree.map(add, updates, state.window.mean), total, time)
        summed = {"compute_time": time, "participating": total > 0}
        extra |= {"batch_weight": total} | {name: x for name, x in summed.items() if extra.get(name) is not None}

        def finish() -> tuple[PyTree, Window, optax.OptState]:
            result, inner_state = wrapped.update(window.mean, state.inner, params, extra, like=updates)
            return result, _empty_window(updates), inner_state

        def wait() -> tuple[PyTree, Window, optax.OptState]:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(finish)[0]), window, state.inner

        position = (state.position + 1) % steps
        result, *rest = once_every(steps, position == 0, finish, wait)
        return result, vary_like(AccumulateState(position, *rest), state)

    return optax.GradientTransformationExtraArgs(init, update)


def _empty_window(like: PyTree) -> Window:
    def zeros(x: Any) -> jax.Array:
        return jnp.zeros_like(widen(x) if is_inexact(x) else x, jnp.int32 if x.dtype == jax.float0 else None)

    return Window(jax.tree.map(zeros, like), jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))
