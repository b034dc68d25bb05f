"""The second half of `verify`: given the gradients that the replicas really had, does the chain do what it should?

Starting from those gradients keeps their rounding noise out of the comparison. Adam would turn it into full steps.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxdist._common.signatures import only_arrays
from jaxdist._common.traits import swap_variables
from jaxdist._common.trees import PyTree, cast_like, floats, is_inexact, named_leaves, upcast
from jaxdist._plans.mesh import DATA
from jaxdist._training.chain import REPLICA_LOSS
from jaxdist._verify.probe import Arrays, Comparison, Observation, arrays, norm, weighted_mean

LONGEST_PERIOD = 1000


class _Search(NamedTuple):
    """Where the search for a round has got to."""

    steps: Any
    rounds: Any
    params: PyTree
    opt_state: optax.OptState
    closest: list[jax.Array]  # for each float of the parameters, how close the replicas have come to each other


class Replay:
    """The observed step's chain, run again on one device with other gradients."""

    def __init__(
        self, tx: Any, seen: Observation, tx_args: Mapping[str, Any], per_replica: Mapping[str, Any], rtol: float | None
    ) -> None:
        self.seen, self.params = seen, only_arrays(seen.before.params)
        self.per_replica = {name: np.asarray(x) for name, x in per_replica.items()}
        self.own_keywords = {"batch_weight": seen.record.weight, REPLICA_LOSS: seen.record.loss, **self.per_replica}
        self.actual = {**arrays(updates=seen.record.updates), **seen.opt_state}
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in floats(self.params))
        self.rtol = rtol or max(1e-3, 8 * self.eps)

        def update(params: PyTree, state: optax.OptState, grads: PyTree, own: dict[str, Any]) -> Any:
            return tx.update(cast_like(grads, params), state, params, **{**tx_args, **own})

        self._update, self._all_update = update, jax.jit(jax.vmap(update, (None, None, 0, 0), axis_name=DATA))

    def check_agreement(self) -> float:
        updates = arrays(updates=self.seen.record.updates)
        return Comparison(updates, _like_the_first(updates), {}, self.rtol).require(
            "The replicas' updates differ from each other",
            "the replicas drift apart. Something after the sync is not a function of its inputs, such as a callback.",
        )

    def check_against_one_worker(self, *, scales_with_workers: bool) -> float:
        """Synchronous replicas must end where one worker with their mean gradient does."""
        grads, _, weights, losses = self.seen.record
        replicas, what = len(weights), "The chain's results differ from those of one device"

        def with_mean(weights: np.ndarray, workers: int) -> Comparison:
            def spread(tree: PyTree) -> PyTree:
                return jax.tree.map(lambda x: np.broadcast_to(x, (workers, *x.shape)), weighted_mean(tree, weights))

            shares = np.full(workers, self.seen.record.weight.sum() / workers, np.float32)
            own = {"batch_weight": shares, REPLICA_LOSS: spread(losses)}
            return self._compare(spread(grads), spread(jax.tree.map(np.abs, grads)), own)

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
        grads, weights = self.seen.record.grads, self.seen.record.weight
        comparison = self._compare(grads, jax.tree.map(np.abs, grads), self.own_keywords)
        # A round's update is a difference of two models, and has their rounding.
        models = {name: 8 * self.eps * len(weights) * norm(x) for name, x in arrays(updates=self.params).items()}
        noise = {name: x + models.get(name, 0) for name, x in comparison.noise.items()}
        return comparison._replace(noise=noise).require(
            "The chain's results differ from those of the same replicas on one device",
            "something in the chain is not a function of its inputs, such as a callback.",
        )

    def check_rounds(self) -> float | None:
        """Repeats the step's gradients, until the replicas have agreed on every parameter at some round.

        Gives None if they have agreed on only some, or have held no round within `LONGEST_PERIOD` steps.
        """
        grads = self.seen.record.grads
        search = jax.jit(jax.vmap(self._search_for_rounds, axis_name=DATA))
        found = search(grads, self.own_keywords)

        starts, ends = floats(self.params), floats(found.params)
        names = [name for name, x in named_leaves({"params": self.params}) if is_inexact(x)]
        apart = {name: np.asarray(x[0], float) for name, x in zip(names, found.closest, strict=True)}
        noise = {
            name: 8 * self.eps * (norm(end) + norm(np.asarray(end) - start))
            for name, start, end in zip(names, starts, ends, strict=True)
        }
        comparison = Comparison(apart, jax.tree.map(np.zeros_like, apart), noise, 8 * self.eps)
        if not found.rounds.all():
            return None
        # A chain may average only a part of the model. Parameters that have the same gradient prove nothing.
        can_differ = {name for name, g in arrays(params=grads).items() if (g != g[:1]).any()}
        has_met = {name for name, error in comparison.errors().items() if error <= comparison.rtol}
        if not comparison.holds() and (can_differ & has_met or found.rounds.max() < 2):
            return None
        return comparison.require(
            "The replicas differ after a round of averaging",
            "the replicas drift apart, because something changes the updates after average_parameters. "
            "Put it last: optax.chain(optimizer, jaxdist.average_parameters()).",
        )

    def _search_for_rounds(self, grads: PyTree, own: dict[str, Any]) -> _Search:
        """One replica's steps up to the second round. That spans a period, in which every fragment has had its own."""

        def spread(x: jax.Array) -> jax.Array:
            everyone = lax.all_gather(upcast(x), DATA)
            return jnp.abs(everyone - everyone[:1]).max(0)

        def step(now: _Search) -> _Search:
            # A round shows in a variable that differs between the replicas before it, and not after.
            opt_state, _ = swap_variables(now.opt_state, {"index": lax.axis_index(DATA).astype(float)})
            updates, opt_state = self._update(now.params, opt_state, grads, own)
            opt_state, variables = swap_variables(opt_state, None)
            params = optax.apply_updates(now.params, updates)
            closest = list(map(jnp.minimum, now.closest, map(spread, floats(params))))
            rounds = now.rounds + (spread(variables["index"]) == 0)
            return _Search(now.steps + 1, rounds, params, cast_like(opt_state, now.opt_state), closest)

        never = [jnp.full_like(spread(x), jnp.inf) for x in floats(self.params)]
        first = _Search(0, 0, self.params, self.seen.before.opt_state, never)
        return lax.while_loop(lambda now: (now.steps < 2 * LONGEST_PERIOD) & (now.rounds < 2), step, first)

    def _compare(self, grads: PyTree, sizes: PyTree, own: dict[str, Any]) -> Comparison:
        """Noise is how far the results move when the gradients move by the rounding error of sums of `sizes`."""
        rng = np.random.default_rng(0)
        nudges = jax.tree.map(lambda x: (8 * self.eps * rng.choice([-1, 1], x.shape[1:]) * x).astype(x.dtype), sizes)
        expected, *nudged = (
            self._results(jax.tree.map(lambda g, d, sign=sign: g + sign * d, grads, nudges), own) for sign in (0, 1, -1)
        )
        noise = {name: 2 * sum(norm(other[name] - expected[name]) for other in nudged) for name in self.actual}
        return Comparison(self.actual, expected, noise, self.rtol)

    def _results(self, grads: PyTree, own: dict[str, Any]) -> Arrays:
        updates, states = self._all_update(self.params, self.seen.before.opt_state, grads, own)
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
