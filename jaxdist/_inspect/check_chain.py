"""The second half of `verify`: given the gradients that the replicas really had, does the chain do what it should?

Starting from those gradients keeps their rounding noise out of the comparison. Adam would turn it into full steps.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxdist._inspect.compare import Arrays, Comparison, arrays, norm
from jaxdist._inspect.probe import Observation, weighted_mean
from jaxdist._transforms.average import AverageState
from jaxdist._transforms.fragments import cut
from jaxdist._trees import PyTree, cast_like, floats, nodes_of

LONGEST_PERIOD = 1000


class Replay:
    """The observed step's chain, run again on one device with other gradients."""

    def __init__(
        self, tx: Any, seen: Observation, tx_args: Mapping[str, Any], per_replica: Mapping[str, Any], rtol: float | None
    ) -> None:
        self.seen, self.params = seen, seen.start["params"]
        self.per_replica = {name: np.asarray(x) for name, x in per_replica.items()}
        self.actual = {**arrays(updates=seen.record.updates), **seen.after}
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in floats(self.params))
        self.rtol = rtol or max(1e-3, 8 * self.eps)

        def update(params: PyTree, state: optax.OptState, grads: PyTree, each: dict[str, Any]) -> Any:
            return tx.update(cast_like(grads, params), state, params, **{**tx_args, **each})

        self._update, self._all_update = update, jax.jit(jax.vmap(update, (None, None, 0, 0), axis_name="data"))

    def check_agreement(self) -> float:
        updates = arrays(updates=self.seen.record.updates)
        return Comparison(updates, _like_the_first(updates), {}, self.rtol).require(
            "The replicas' updates differ from each other",
            "the replicas drift apart. Something after the sync is not a function of its inputs, such as a callback.",
        )

    def check_against_one_worker(self, *, scales_with_workers: bool) -> float:
        """Synchronous replicas must end where one worker with their mean gradient does."""
        grads, _, weights = self.seen.record
        replicas, what = len(weights), "The chain's results differ from those of one device"

        def with_mean(weights: np.ndarray, workers: int) -> Comparison:
            def spread(tree: PyTree) -> PyTree:
                return jax.tree.map(lambda x: np.broadcast_to(x, (workers, *x.shape)), weighted_mean(tree, weights))

            shares = np.full(workers, self.seen.record.weight.sum() / workers, np.float32)
            return self._compare(spread(grads), spread(jax.tree.map(np.abs, grads)), {"batch_weight": shares})

        # Workers that all have the mean gradient tell a chain that is not linear before its sync from one that counts.
        together = with_mean(weights, replicas)
        if not together.holds() and with_mean(np.ones(replicas), replicas).holds():
            together.require(what, "the sync ignores batch_weight, as lax.pmean does. Use jaxdist.all_reduce().")
        error = together.require(
            what,
            "clipping before the sync, or another step that is not linear, such as the optimizer. "
            "Put the sync first: optax.chain(jaxdist.all_reduce(), optax.clip_by_global_norm(1.0), optimizer).",
        )
        if scales_with_workers:
            return error
        with contextlib.suppress(ValueError):  # a chain may need its other workers, as broadcast(root=1) does
            alone = with_mean(weights, 1)
            error = alone.require(what, _dependence_on_workers(alone))
        return error

    def check_against_the_same_workers(self) -> float:
        """Whatever the strategy, the mesh must not change it."""
        grads, _, weights = self.seen.record
        comparison = self._compare(grads, jax.tree.map(np.abs, grads), {"batch_weight": weights, **self.per_replica})
        # A round's update is a difference of two models, and has their rounding.
        models = {name: 8 * self.eps * len(weights) * norm(x) for name, x in arrays(updates=self.params).items()}
        noise = {name: x + models.get(name, 0) for name, x in comparison.noise.items()}
        return comparison._replace(noise=noise).require(
            "The chain's results differ from those of the same replicas on one device",
            "something in the chain is not a function of its inputs, such as a callback.",
        )

    def check_first_round(self) -> float | None:
        """Repeats the step's gradients until the replicas meet. Gives None if they do not within `LONGEST_PERIOD`."""

        def until_they_meet(params: PyTree, state: optax.OptState, grads: PyTree, each: dict[str, Any]) -> Any:
            def have_met(state: optax.OptState) -> jax.Array:
                (average,) = nodes_of(AverageState, state)
                return (average.calls > 0) & (lax.pmax(average.fragments[0].data, "data") == 0)  # a round resets it

            def step(carry: Any) -> Any:
                count, params, state = carry
                updates, new = self._update(params, state, grads, each)
                return count + 1, optax.apply_updates(params, updates), cast_like(new, state)

            def goes_on(carry: Any) -> jax.Array:
                return (carry[0] < LONGEST_PERIOD) & ~have_met(carry[2])

            _, params, state = lax.while_loop(goes_on, step, (0, params, state))
            return have_met(state), params

        (average,), (grads, _, weights) = nodes_of(AverageState, self.seen.before), self.seen.record
        run = jax.jit(jax.vmap(until_they_meet, (None, None, 0, 0), axis_name="data"))
        met, params = run(self.params, self.seen.before, grads, {"batch_weight": weights, **self.per_replica})
        if not met.all() or len(jax.tree.leaves(average.global_params)) < len(jax.tree.leaves(params)):
            return None
        models = arrays(params=jax.vmap(cut(average.global_params, len(average.fragments))[0].take)(params))
        starts = arrays(params=self.params)
        moved = {name: norm(x - starts[name]) for name, x in arrays(params=params).items()}
        noise = {name: 8 * self.eps * (norm(x) + moved[name]) for name, x in models.items()}
        return Comparison(models, _like_the_first(models), noise, 8 * self.eps).require(
            "The replicas differ after a round of averaging",
            "the replicas drift apart, because something changes the updates after average_parameters. "
            "Put it last: optax.chain(optimizer, jaxdist.average_parameters()).",
        )

    def _compare(self, grads: PyTree, sizes: PyTree, each: dict[str, Any]) -> Comparison:
        """Noise is how far the results move when the gradients move by the rounding error of sums of `sizes`."""
        rng = np.random.default_rng(0)
        nudges = jax.tree.map(lambda x: (8 * self.eps * rng.choice([-1, 1], x.shape[1:]) * x).astype(x.dtype), sizes)
        expected, *nudged = (
            self._results(jax.tree.map(lambda g, d, sign=sign: g + sign * d, grads, nudges), each)
            for sign in (0, 1, -1)
        )
        noise = {name: 2 * sum(norm(other[name] - expected[name]) for other in nudged) for name in self.actual}
        return Comparison(self.actual, expected, noise, self.rtol)

    def _results(self, grads: PyTree, each: dict[str, Any]) -> Arrays:
        updates, states = self._all_update(self.params, self.seen.before, grads, each)
        results = {name: np.broadcast_to(x, self.actual[name].shape) for name, x in arrays(updates=updates).items()}
        return results | {name: stack[0] for name, stack in arrays(opt_state=states).items()}


def _like_the_first(stacks: Arrays) -> Arrays:
    return {name: np.broadcast_to(stack[0], stack.shape) for name, stack in stacks.items()}


def _dependence_on_workers(comparison: Comparison) -> str:
    wrong = [name for name, error in comparison.errors().items() if error > comparison.rtol]
    factors = [comparison._replace(actual={name: comparison.actual[name]}).factor() for name in wrong]
    # Adam hides a factor from its updates, keeps it in its first moment, and squares it in its second.
    factor = min(filter(None, factors), key=lambda factor: abs(np.log(abs(factor))), default=None)
    cause = f"a constant factor of {factor:.3g}" if factor else "the result depends on the number of replicas"
    return (
        f"{cause}. The chain may sum gradients where it should take their mean, as jaxdist.all_reduce() does. "
        "To raise the learning rate with the replicas, use jaxdist.scale_by_workers."
    )
