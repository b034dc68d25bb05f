"""Workers that train alone and meet now and then: local SGD, FedAvg, DiLoCo."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.axes import (
    Axes,
    AxisName,
    all_gather,
    as_axes,
    once_every,
    psum,
    refuse_reduced,
    vary_like,
    worker_count,
    worker_index,
)
from jaxdist._collectives.mean import Compressor, MeanState, init_mean, weighted_mean, worker_weight
from jaxdist._common.checks import check_count, check_instance, concrete
from jaxdist._common.traits import Traits
from jaxdist._common.trees import cast_like, is_inexact, nbytes, upcast, weight_dtype
from jaxdist._transforms.sync import check_compressor
from jaxdist._transforms.unsafe_wrappers import refuse_unsafe_wrapper
from jaxdist._transforms.wrapping import with_worker_keywords
from jaxdist.averaging import Round, Strategy, arithmetic


class Span(NamedTuple):
    dim: int
    start: int
    stop: int


class Fragment(NamedTuple):
    """For each leaf of the model, the span of it that belongs to this fragment, if any."""

    spans: list[Span | None]

    def take(self, tree: ArrayTree) -> ArrayTree:
        """This fragment's part of `tree`, in the same structure, with None for the leaves of other fragments."""
        leaves, treedef = jax.tree.flatten(tree)
        parts = (
            span and (x if _is_whole(x, span) else lax.slice_in_dim(x, span.start, span.stop, axis=span.dim))
            for x, span in zip(leaves, self.spans, strict=True)
        )
        return jax.tree.unflatten(treedef, parts)

    def replace(self, tree: ArrayTree, part: ArrayTree) -> ArrayTree:
        """`tree`, with `part` in the place from which `take` takes it."""
        leaves, treedef = jax.tree.flatten(tree)
        owned = [(index, span) for index, span in enumerate(self.spans) if span]
        for (index, span), new in zip(owned, jax.tree.leaves(part), strict=True):
            x, new = leaves[index], new.astype(leaves[index].dtype)
            leaves[index] = new if _is_whole(x, span) else lax.dynamic_update_slice_in_dim(x, new, span.start, span.dim)
        return jax.tree.unflatten(treedef, leaves)


def cut_into_fragments(tree: ArrayTree, count: int) -> list[Fragment]:
    """Lays the leaves end to end and cuts that line into `count` equal lengths, each at the nearest row."""
    leaves = jax.tree.leaves(tree)
    sizes = [nbytes(x) if is_inexact(x) else 0 for x in leaves]
    cuts, fragments = np.linspace(0, sum(sizes), count + 1), [Fragment([]) for _ in range(count)]
    for x, size, start in zip(leaves, sizes, np.cumsum([0, *sizes]), strict=False):
        shape = x.shape or (1,)
        # The first dim holds stacked layers and is seldom sharded, so it is preferred where its rows are fine enough.
        dim = 0 if size <= shape[0] * cuts[1] / 8 else int(np.argmax(shape))
        rows = np.floor(np.clip((cuts - start) / size, 0, 1) * shape[dim] + 0.5) if size else np.zeros(count + 1)
        for fragment, first, last in zip(fragments, rows, rows[1:], strict=False):
            fragment.spans.append(Span(dim, int(first), int(last)) if last > first else None)
    return fragments


def _is_whole(x: jax.Array, span: Span) -> bool:
    return not x.ndim or span.stop - span.start == x.shape[span.dim]


class FragmentState(NamedTuple):
    data: jax.Array  # this worker's batch_weight since the fragment's last round
    time: jax.Array  # likewise its compute_time
    outer: optax.OptState
    mean: MeanState


class AverageState(NamedTuple):
    calls: jax.Array
    global_params: ArrayTree  # at least float32, so that small outer steps are not rounded away
    fragments: tuple[FragmentState, ...]
    variables: ArrayTree = None  # the model's, which the trainer puts here for the length of one `update`

    def distributed_traits(self) -> Traits:
        return Traits(replicas_differ=True, variables_field="variables")


class _Moved(NamedTuple):
    """All that one fragment's round changes."""

    updates: ArrayTree
    global_params: ArrayTree
    fragment: FragmentState
    variables: ArrayTree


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
    averaged, the strategy steps the global model, and each worker gets the update that takes it there. Under the
    trainer, the model's `variables` are averaged too, with the same weights.

    Args:
        strategy: One of `jaxdist.averaging`.
        every: Calls between rounds.
        start: Each of the first `start` calls is a round (post-local SGD; Lin et al., 2020).
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.
        compress: A compressor from `jaxdist.compression`, for the change since the last round.
        fragments: Cuts the model into this many parts, whose rounds are spread over the period, so that each
            sends only its share (Streaming DiLoCo; Douillard et al., 2025).

    Returns:
        A transformation whose state holds the global model, in float32. Its `update` needs `params`.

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

    def init(params: ArrayTree) -> AverageState:
        if concrete(fragments) is None:
            raise ValueError('fragments shapes the state. Call inject_hyperparams(..., static_args=["fragments"]).')
        # A copy, because donating two leaves that share a buffer crashes.
        model = jax.tree.map(lambda x: jnp.array(upcast(x) if is_inexact(x) else x), params)
        parts = [fragment.take(model) for fragment in cut_into_fragments(model, concrete(fragments))]
        states = tuple(
            FragmentState(*_no_work(weight_dtype(model)), strategy.optimizer.init(part), init_mean(part, compress))
            for part in parts
        )
        return AverageState(jnp.zeros((), jnp.int32), model, states)

    def update(
        updates: ArrayTree, state: AverageState, params: ArrayTree = None, **extra: Any
    ) -> tuple[ArrayTree, AverageState]:
        if params is None:
            raise ValueError("average_parameters needs params. Call tx.update(updates, state, params).")
        refuse_unsafe_wrapper("average_parameters", axes, is_weighted=strategy.weight is not arithmetic().weight)
        extra = with_worker_keywords(extra)
        workers, calls, seconds = worker_count(axes), state.calls + 1, extra.get("compute_time")
        refuse_reduced(jax.tree.map(lambda p, u: p + u if is_inexact(p) else p, params, updates), axes)

        def hold_round(fragment: Fragment, before: _Moved) -> _Moved:
            own = before.fragment
            this = Round(calls, worker_index(axes), workers, own.data, None if seconds is None else own.time)
            # A worker that has seen no data has no say. One whose count is NaN must not pass for such a worker.
            weight = jnp.where(own.data > 0, worker_weight(strategy.weight(this)), own.data)
            weight = worker_weight(weight, extra.get("participating"))
            has_voters = psum(weight, axes) != 0

            # The outer optimizer's gradient is `global - mean`, of the workers' parameters after this update.
            old, local = fragment.take(before.global_params), jax.tree.map(upcast, fragment.take(params))
            change = jax.tree.map(lambda g, p, u: g - p - u, old, local, fragment.take(before.updates))
            change, mean_state = weighted_mean(change, weight, axes, compress, own.mean)
            outer_update, outer = strategy.optimizer.update(change, own.outer, old)
            stepped = optax.apply_updates(old, outer_update), cast_like(outer, own.outer)
            new, outer = optax.tree.where(has_voters, stepped, (old, own.outer))

            return _Moved(
                fragment.replace(before.updates, optax.tree.sub(new, local)),
                fragment.replace(before.global_params, new),
                FragmentState(*_no_work(own.data.dtype), outer, mean_state),
                optax.tree.where(has_voters, _mean_of_variables(before.variables, weight, axes), before.variables),
            )

        model, variables, states = state.global_params, state.variables, []
        count = len(state.fragments)
        for index, (fragment, own) in enumerate(zip(cut_into_fragments(model, count), state.fragments, strict=True)):
            # The fragments' rounds are spread evenly over the period, and the variables go with the first.
            is_due = (calls <= start) | ((calls - start) % every == index * every // count)
            before = _Moved(updates, model, _with_work(own, extra), None if index else variables)
            with_round, without = functools.partial(hold_round, fragment, before), functools.partial(_Moved, *before)
            after = once_every(every, is_due, with_round, without)
            updates, model, variables = after.updates, after.global_params, variables if index else after.variables
            states.append(after.fragment)
        return updates, vary_like(AverageState(calls, model, tuple(states), variables), state)

    return optax.GradientTransformationExtraArgs(init, update)


def _no_work(dtype: Any) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((), dtype), jnp.zeros((), dtype)


def _with_work(own: FragmentState, extra: dict[str, Any]) -> FragmentState:
    """`own`, with the data and the time of this call added."""
    data, seconds = worker_weight(extra.get("batch_weight")), extra.get("compute_time")
    time = own.time if seconds is None else own.time + jnp.asarray(seconds, own.time.dtype)
    return own._replace(data=own.data + jnp.asarray(data, own.data.dtype), time=time)


def _mean_of_variables(variables: ArrayTree, weight: jax.Array, axes: Axes) -> ArrayTree:
    """The weighted mean, without the outer optimizer, whose momentum could take a variance below 0.

    Integers and flags come from the heaviest worker.
    """
    if variables is None:
        return None

    def from_heaviest(x: jax.Array) -> jax.Array:
        is_heaviest = worker_index(axes) == jnp.argmax(all_gather(weight, axes))
        return psum(jnp.where(is_heaviest, x, 0), axes).astype(x.dtype)

    means, _ = weighted_mean(variables, weight, axes)
    return jax.tree.map(lambda x: x if is_inexact(x) else from_heaviest(x), means)
