"""One round of parameter averaging, for one fragment of the model. `average.py` decides when each takes place."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import Axes, all_gather, psum, worker_count, worker_index
from jaxdist._collectives.mean import Compressor, MeanState, init_mean, weighted_mean, worker_weight
from jaxdist._collectives.trimmed import trimmed_mean
from jaxdist._common.trees import cast_like, is_inexact, upcast
from jaxdist._transforms.fragments import Fragment, Stripe
from jaxdist.averaging import Round, Strategy


class FragmentState(NamedTuple):
    data: jax.Array  # this worker's batch_weight since the fragment's last round
    time: jax.Array  # this worker's compute_time since then
    outer: optax.OptState  # of the strategy's optimizer
    mean: MeanState

    def after_a_call(self, keywords: dict[str, Any]) -> "FragmentState":
        """This state, with the data and the time of one call of `update` added."""
        data, seconds = worker_weight(keywords.get("batch_weight")), keywords.get("compute_time")
        time = self.time if seconds is None else self.time + jnp.asarray(seconds, self.time.dtype)
        return self._replace(data=self.data + jnp.asarray(data, self.data.dtype), time=time)


class RoundValues(NamedTuple):
    """All that one fragment's round changes, before or after it."""

    updates: ArrayTree
    global_params: ArrayTree
    fragment: FragmentState


class Rounds(NamedTuple):
    """The settings of a link that are the same for all its rounds."""

    strategy: Strategy
    axes: Axes
    compress: Compressor | None

    def first_state(self, part: ArrayTree, dtype: Any) -> FragmentState:
        outer, mean = self.strategy.optimizer.init(part), init_mean(part, self.compress)
        return FragmentState(jnp.zeros((), dtype), jnp.zeros((), dtype), outer, mean)

    def weight(self, own: FragmentState, calls: jax.Array, keywords: dict[str, Any]) -> jax.Array:
        """This worker's weight. One that has seen no data gets 0, and a count that is NaN stays NaN."""
        time = None if keywords.get("compute_time") is None else own.time
        this = Round(calls, worker_index(self.axes), worker_count(self.axes), own.data, time)
        weight = jnp.where(own.data > 0, worker_weight(self.strategy.weight(this)), own.data)
        weight = worker_weight(weight, keywords.get("participating"))
        return weight if self.strategy.trim is None else (weight > 0).astype(weight.dtype)

    def run(
        self, fragment: Fragment | Stripe, params: ArrayTree, before: RoundValues, weight: jax.Array
    ) -> RoundValues:
        """Averages the workers' `params + updates`, and replaces the updates by those that lead to the new model."""
        own = before.fragment
        # The outer optimizer's gradient is `global - mean`.
        old, local = fragment.take(before.global_params), jax.tree.map(upcast, fragment.take(params))
        change = jax.tree.map(lambda g, p, u: g - p - u, old, local, fragment.take(before.updates))
        if self.strategy.trim is None:
            change, mean_state = weighted_mean(change, weight, self.axes, self.compress, own.mean)
        else:
            change, mean_state = self._trimmed(change, weight, optax.tree.zeros_like(change)), own.mean
        outer_update, outer = self.strategy.optimizer.update(change, own.outer, old)
        stepped = optax.apply_updates(old, outer_update), cast_like(outer, own.outer)
        new, outer = optax.tree.where(psum(weight, self.axes) != 0, stepped, (old, own.outer))

        return RoundValues(
            fragment.replace(before.updates, optax.tree.sub(new, local)),
            fragment.replace(before.global_params, new),
            FragmentState(jnp.zeros((), own.data.dtype), jnp.zeros((), own.time.dtype), outer, mean_state),
        )

    def mean_of_variables(self, variables: ArrayTree, weight: jax.Array) -> ArrayTree:
        """The mean of the model's variables. Integers and flags come from the worker with the most weight.

        The outer optimizer is not applied, since its momentum could take a variance below 0.
        """
        if variables is None:
            return None

        def from_heaviest(x: jax.Array) -> jax.Array:
            is_heaviest = worker_index(self.axes) == jnp.argmax(all_gather(weight, self.axes))
            return psum(jnp.where(is_heaviest, x, 0), self.axes).astype(x.dtype)

        if self.strategy.trim is None:
            means, _ = weighted_mean(variables, weight, self.axes)
        else:
            means = self._trimmed(variables, weight, variables)
        means = jax.tree.map(lambda x: x if is_inexact(x) else from_heaviest(x), means)
        return optax.tree.where(psum(weight, self.axes) != 0, means, variables)

    def _trimmed(self, tree: ArrayTree, weight: jax.Array, otherwise: ArrayTree) -> ArrayTree:
        """The trimmed mean, or `otherwise` where no worker has sent a number."""
        means = trimmed_mean(tree, weight != 0, self.axes, self.strategy.trim or 0.0)
        return jax.tree.map(lambda x, other: jnp.where(jnp.isnan(x), other, x), means, otherwise)
