"""Workers that train alone and average their parameters now and then: local SGD, FedAvg, DiLoCo."""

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


class LeafSlice(NamedTuple):
    """The entries `start:stop` of a leaf along one dim."""

    dim: int
    start: int
    stop: int


class Fragment(NamedTuple):
    """A share of the model that has its own rounds. `slices` has its part of each leaf, or None."""

    slices: list[LeafSlice | None]

    def take(self, tree: ArrayTree) -> ArrayTree:
        """This fragment's part of `tree`, in the same structure, with None for the leaves of other fragments."""
        leaves, treedef = jax.tree.flatten(tree)
        parts = (None if span is None else _sliced(x, span) for x, span in zip(leaves, self.slices, strict=True))
        return jax.tree.unflatten(treedef, parts)

    def replace(self, tree: ArrayTree, part: ArrayTree) -> ArrayTree:
        """`tree`, with `part` in the place from which `take` takes it."""
        leaves, treedef = jax.tree.flatten(tree)
        owned = [(index, span) for index, span in enumerate(self.slices) if span]
        for (index, span), new in zip(owned, jax.tree.leaves(part), strict=True):
            x, new = leaves[index], new.astype(leaves[index].dtype)
            if not _covers_leaf(x, span):
                new = lax.dynamic_update_slice_in_dim(x, new, span.start, span.dim)
            leaves[index] = new
        return jax.tree.unflatten(treedef, leaves)


def divide_into_fragments(tree: ArrayTree, count: int) -> list[Fragment]:
    """Lays the leaves end to end and divides them into `count` runs of equal bytes, rounded to whole rows."""
    leaves = jax.tree.leaves(tree)
    sizes = [nbytes(x) if is_inexact(x) else 0 for x in leaves]
    boundaries = np.linspace(0, sum(sizes), count + 1)
    fragments = [Fragment([]) for _ in range(count)]
    for x, size, start in zip(leaves, sizes, np.cumsum([0, *sizes]), strict=False):
        shape = x.shape or (1,)
        # The first dim holds stacked layers and is seldom sharded, so it is preferred where its rows are fine enough.
        has_small_rows = size <= shape[0] * boundaries[1] / 8  # A row is at most an eighth of a fragment.
        dim = 0 if has_small_rows else int(np.argmax(shape))
        share_before = np.clip((boundaries - start) / size, 0, 1) if size else np.zeros(count + 1)
        rows = np.floor(share_before * shape[dim] + 0.5)  # the row of this leaf at which each boundary falls
        for fragment, first, last in zip(fragments, rows, rows[1:], strict=False):
            fragment.slices.append(LeafSlice(dim, int(first), int(last)) if last > first else None)
    return fragments


def _sliced(x: jax.Array, span: LeafSlice) -> jax.Array:
    return x if _covers_leaf(x, span) else lax.slice_in_dim(x, span.start, span.stop, axis=span.dim)


def _covers_leaf(x: jax.Array, span: LeafSlice) -> bool:
    return not x.ndim or span.stop - span.start == x.shape[span.dim]


class FragmentState(NamedTuple):
    data: jax.Array  # this worker's batch_weight since the fragment's last round
    time: jax.Array  # this worker's compute_time since then
    outer: optax.OptState  # of the strategy's optimizer
    mean: MeanState


class AverageState(NamedTuple):
    calls: jax.Array
    global_params: ArrayTree  # at least float32, so that small outer steps are not rounded away
    fragments: tuple[FragmentState, ...]
    variables: ArrayTree = None  # the model's, which the trainer puts here for the length of one `update`

    def distributed_traits(self) -> Traits:
        return Traits(replicas_differ=True, variables_field="variables")


class _RoundValues(NamedTuple):
    """All that one fragment's round changes, before or after it."""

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
        parts = [fragment.take(model) for fragment in divide_into_fragments(model, concrete(fragments))]
        states = tuple(
            FragmentState(
                *_zero_data_and_time(weight_dtype(model)), strategy.optimizer.init(part), init_mean(part, compress)
            )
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

        def run_round(fragment: Fragment, before: _RoundValues) -> _RoundValues:
            own = before.fragment
            this = Round(calls, worker_index(axes), workers, own.data, None if seconds is None else own.time)
            # A worker that has seen no data gets weight 0. A count that is NaN stays NaN.
            weight = jnp.where(own.data > 0, worker_weight(strategy.weight(this)), own.data)
            weight = worker_weight(weight, extra.get("participating"))
            has_weight = psum(weight, axes) != 0

            # The outer optimizer's gradient is `global - mean`, of the workers' parameters after this update.
            old, local = fragment.take(before.global_params), jax.tree.map(upcast, fragment.take(params))
            change = jax.tree.map(lambda g, p, u: g - p - u, old, local, fragment.take(before.updates))
            change, mean_state = weighted_mean(change, weight, axes, compress, own.mean)
            outer_update, outer = strategy.optimizer.update(change, own.outer, old)
            stepped = optax.apply_updates(old, outer_update), cast_like(outer, own.outer)
            new, outer = optax.tree.where(has_weight, stepped, (old, own.outer))

            return _RoundValues(
                fragment.replace(before.updates, optax.tree.sub(new, local)),
                fragment.replace(before.global_params, new),
                FragmentState(*_zero_data_and_time(own.data.dtype), outer, mean_state),
                optax.tree.where(has_weight, _mean_of_variables(before.variables, weight, axes), before.variables),
            )

        model, variables, states = state.global_params, state.variables, []
        count = len(state.fragments)
        for index, (fragment, own) in enumerate(zip(divide_into_fragments(model, count), state.fragments, strict=True)):
            # The fragments' rounds are spread evenly over the period, and the variables go with the first.
            is_due = (calls <= start) | ((calls - start) % every == index * every // count)
            before = _RoundValues(updates, model, _with_data_and_time(own, extra), None if index else variables)
            with_round = functools.partial(run_round, fragment, before)
            without = functools.partial(_RoundValues, *before)
            after = once_every(every, is_due, with_round, without)
            updates, model = after.updates, after.global_params
            if index == 0:
                variables = after.variables
            states.append(after.fragment)
        return updates, vary_like(AverageState(calls, model, tuple(states), variables), state)

    return optax.GradientTransformationExtraArgs(init, update)


def _zero_data_and_time(dtype: Any) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((), dtype), jnp.zeros((), dtype)


def _with_data_and_time(own: FragmentState, extra: dict[str, Any]) -> FragmentState:
    """`own`, with the data and the time of this call added."""
    data, seconds = worker_weight(extra.get("batch_weight")), extra.get("compute_time")
    time = own.time if seconds is None else own.time + jnp.asarray(seconds, own.time.dtype)
    return own._replace(data=own.data + jnp.asarray(data, own.data.dtype), time=time)


def _mean_of_variables(variables: ArrayTree, weight: jax.Array, axes: Axes) -> ArrayTree:
    """The weighted mean of the model's variables. Integers and flags come from the worker with the most weight.

    The outer optimizer is not applied, since its momentum could take a variance below 0.
    """
    if variables is None:
        return None

    def from_heaviest(x: jax.Array) -> jax.Array:
        is_heaviest = worker_index(axes) == jnp.argmax(all_gather(weight, axes))
        return psum(jnp.where(is_heaviest, x, 0), axes).astype(x.dtype)

    means, _ = weighted_mean(variables, weight, axes)
    return jax.tree.map(lambda x: x if is_inexact(x) else from_heaviest(x), means)
