"""Workers that train alone and meet now and then: local SGD, FedAvg, DiLoCo."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist._checks import check_count, check_instance, concrete
from jaxdist._collectives.axes import AxisName, as_axes, once_every, refuse_reduced, vary_like, worker_count
from jaxdist._collectives.mean import Compressor, MeanState, init_mean, weighted_mean, worker_weight
from jaxdist._collectives.primitives import psum, worker_index
from jaxdist._transforms.fragments import Fragment, cut
from jaxdist._transforms.sync import check_compressor
from jaxdist._trees import PyTree, cast_like, is_inexact, select, widen
from jaxdist.averaging import Round, Strategy, arithmetic


class FragmentState(NamedTuple):
    data: jax.Array  # this worker's batch_weight since the fragment's last round
    time: jax.Array  # likewise its compute_time
    outer: optax.OptState
    mean: MeanState


class AverageState(NamedTuple):
    calls: jax.Array
    global_params: PyTree  # at least float32, so that small outer steps are not rounded away
    fragments: tuple[FragmentState, ...]

    def lets_replicas_differ(self) -> None:
        """Marks a chain whose replicas are meant to drift apart."""


def average_parameters(
    strategy: Strategy = arithmetic(),
    *,
    every: int = 1,
    start: int = 0,
    axis_name: AxisName = "data",
    compress: Compressor | None = None,
    fragments: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """Lets workers train alone, and now and then moves them all to one global model. Put it last in the chain.

    Between rounds, updates pass through and nothing is sent. At a round, the workers' updated parameters are
    averaged, the strategy steps the global model, and each worker gets the update that takes it there.

    Args:
        strategy: One of `jaxdist.averaging`.
        every: Calls between rounds.
        start: Each of the first `start` calls is a round (post-local SGD; Lin et al., 2020).
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.
        compress: A compressor from `jaxdist.compression`, for the change since the last round.
        fragments: Cuts the model into this many parts, whose rounds are spread over the period, so that each
            sends only its share (Streaming DiLoCo; Douillard et al., 2025).

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters())
        >>> def step(grad, w=jnp.array(1.0)):
        ...     return optax.apply_updates(w, tx.update(grad, tx.init(w), w)[0])
        >>> jax.vmap(step, axis_name="data")(jnp.array([-1.0, -5.0])).tolist()
        [4.0, 4.0]
    """
    axes = as_axes(axis_name)
    check_instance("strategy", strategy, Strategy, "jaxdist.averaging.diloco()")
    check_count("every", every)
    check_count("start", start, least=0)
    check_count("fragments", fragments)
    check_compressor(compress)

    def init(params: PyTree) -> AverageState:
        if concrete(fragments) is None:
            raise ValueError('fragments shapes the state. Call inject_hyperparams(..., static_args=["fragments"]).')
        # A copy, because donating two leaves that share a buffer crashes.
        model = jax.tree.map(lambda x: jnp.array(widen(x) if is_inexact(x) else x), params)
        parts = [fragment.take(model) for fragment in cut(model, concrete(fragments))]
        states = (FragmentState(*_no_work(), strategy.optimizer.init(x), init_mean(x, compress)) for x in parts)
        return AverageState(jnp.zeros((), jnp.int32), model, tuple(states))

    def update(
        updates: PyTree, state: AverageState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AverageState]:
        if params is None:
            raise ValueError("average_parameters needs params. Call tx.update(updates, state, params).")
        workers, calls, seconds = worker_count(axes), state.calls + 1, extra.get("compute_time")
        refuse_reduced(jax.tree.map(lambda p, u: p + u if is_inexact(p) else p, params, updates), axes)

        def meet(fragment: Fragment, updates: PyTree, model: PyTree, own: FragmentState) -> Any:
            this = Round(calls, worker_index(axes), workers, own.data, None if seconds is None else own.time)
            weight = jnp.where(own.data > 0, worker_weight(strategy.weight(this), extra.get("participating")), 0)
            old, here = fragment.take(model), jax.tree.map(widen, fragment.take(params))
            change = jax.tree.map(lambda g, p, u: g - p - u, old, here, fragment.take(updates))
            change, mean = weighted_mean(change, weight, axes, compress, own.mean)
            step, outer = strategy.optimizer.update(change, own.outer, old)
            stepped = optax.apply_updates(old, step), cast_like(outer, own.outer)
            new, outer = select(psum(weight, axes) > 0, stepped, (old, own.outer))
            updates = fragment.put(updates, jax.tree.map(jnp.subtract, new, here))
            return updates, fragment.put(model, new), FragmentState(*_no_work(), outer, mean)

        model, states = state.global_params, []
        for index, (fragment, own) in enumerate(zip(cut(model, len(state.fragments)), state.fragments, strict=True)):
            data = own.data + worker_weight(extra.get("batch_weight"))
            own = own._replace(data=data, time=own.time if seconds is None else own.time + jnp.float32(seconds))
            due = (calls <= start) | ((calls - start) % every == index * every // len(state.fragments))
            now = updates, model, own
            run, skip = functools.partial(meet, fragment, *now), functools.partial(tuple, now)
            updates, model, own = once_every(every, due, run, skip)
            states.append(own)
        return updates, vary_like(AverageState(calls, model, tuple(states)), state)

    return optax.GradientTransformationExtraArgs(init, update)


def _no_work() -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32)
