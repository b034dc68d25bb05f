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
from jaxdist._training.wrapped_chain import REPLICA_LOSS
from jaxdist._verify.probe import Arrays, Comparison, Observation, named_arrays, norm, weighted_mean

LONGEST_PERIOD = 1000


class _RoundSearch(NamedTuple):
    """The state of the loop that looks for rounds of parameter averaging."""

    steps: Any
    rounds: Any
    params: PyTree
    opt_state: optax.OptState
    closest: list[jax.Array]  # for each float leaf of the parameters, the smallest gap so far between the replicas


class ChainReplay:
    """Runs the observed step's chain again on one device, with a `vmap` in place of the replicas."""

    def __init__(
        self,
        tx: Any,
        observed: Observation,
        tx_args: Mapping[str, Any],
        per_replica: Mapping[str, Any],
        rtol: float | None,
    ) -> None:
        self.observed, self.params = observed, only_arrays(observed.before.params)
        self.per_replica = {name: np.asarray(x) for name, x in per_replica.items()}
        self.replica_keywords = {
            "batch_weight": observed.record.weight,
            REPLICA_LOSS: observed.record.loss,
            **self.per_replica,
        }
        self.actual = {**named_arrays(updates=observed.record.updates), **observed.opt_state}
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in floats(self.params))
        self.rtol = rtol or max(1e-3, 8 * self.eps)

        def update(params: PyTree, state: optax.OptState, grads: PyTree, keywords: dict[str, Any]) -> Any:
            return tx.update(cast_like(grads, params), state, params, **{**tx_args, **keywords})

        self._update, self._update_all_replicas = update, jax.jit(jax.vmap(update, (None, None, 0, 0), axis_name=DATA))

    def check_agreement(self) -> float:
        """Synchronous replicas must all have the same updates."""
        updates = named_arrays(updates=self.observed.record.updates)
        return Comparison(updates, _first_replica_everywhere(updates), {}, self.rtol).require(
            "The replicas' updates differ from each other",
            "the replicas drift apart. Something after the sync is not a function of its inputs, such as a callback.",
        )

    def check_against_one_worker(self, *, scales_with_workers: bool) -> float:
        """Synchronous replicas must get the same results as a single worker with their mean gradient."""
        grads, _, weights, losses = self.observed.record
        replicas, what = len(weights), "The chain's results differ from those of one device"

        def with_mean(weights: np.ndarray, workers: int) -> Comparison:
            """Compares the real step with one in which each of `workers` workers gets the weighted mean gradient."""

            def replicated_mean(tree: PyTree) -> PyTree:
                return jax.tree.map(lambda x: np.broadcast_to(x, (workers, *x.shape)), weighted_mean(tree, weights))

            shares = np.full(workers, self.observed.record.weight.sum() / workers, np.float32)
            keywords = {"batch_weight": shares, REPLICA_LOSS: replicated_mean(losses)}
            return self._compare(replicated_mean(grads), replicated_mean(jax.tree.map(np.abs, grads)), keywords)

        # First give every worker the mean gradient. A difference then means that the chain is not linear before its
        # sync. A difference that shows only with a single worker means that the chain depends on their number.
        all_with_mean = with_mean(weights, replicas)
        if not all_with_mean.is_within_tolerance() and with_mean(np.ones(replicas), replicas).is_within_tolerance():
            all_with_mean.require(what, "the sync ignores batch_weight, as lax.pmean does. Use jaxdist.all_reduce().")
        error = all_with_mean.require(
            what,
            "clipping before the sync, or another step that is not linear, such as the optimizer. "
            "Put the sync first: optax.chain(jaxdist.all_reduce(), optax.clip_by_global_norm(1.0), optimizer).",
        )
        if scales_with_workers:
            return error
        with contextlib.suppress(ValueError):  # a chain may need its other workers, as broadcast(root=1) does
            single_worker = with_mean(weights, 1)
            error = single_worker.require(what, _dependence_on_workers(single_worker))
        return error

    def check_against_the_same_workers(self) -> float:
        """Under any strategy, the real step must match the same replicas simulated on one device."""
        grads, weights = self.observed.record.grads, self.observed.record.weight
        comparison = self._compare(grads, jax.tree.map(np.abs, grads), self.replica_keywords)
        # A round's update is a difference of two models, so its rounding error is that of the parameters.
        models = {name: 8 * self.eps * len(weights) * norm(x) for name, x in named_arrays(updates=self.params).items()}
        noise = {name: x + models.get(name, 0) for name, x in comparison.noise.items()}
        return comparison._replace(noise=noise).require(
            "The chain's results differ from those of the same replicas on one device",
            "something in the chain is not a function of its inputs, such as a callback.",
        )

    def check_rounds(self) -> float | None:
        """Applies the step's gradients repeatedly, and checks that replicas agree on each parameter at some round.

        Returns the worst error. Returns None if the chain averages only some of the parameters, or holds no round
        within `LONGEST_PERIOD` steps.
        """
        grads = self.observed.record.grads
        search = jax.jit(jax.vmap(self._search_for_rounds, axis_name=DATA))
        found = search(grads, self.replica_keywords)

        starts, ends = floats(self.params), floats(found.params)
        names = [name for name, x in named_leaves({"params": self.params}) if is_inexact(x)]
        gaps = {name: np.asarray(x[0], float) for name, x in zip(names, found.closest, strict=True)}
        noise = {
            name: 8 * self.eps * (norm(end) + norm(np.asarray(end) - start))
            for name, start, end in zip(names, starts, ends, strict=True)
        }
        comparison = Comparison(gaps, jax.tree.map(np.zeros_like, gaps), noise, 8 * self.eps)
        if not found.rounds.all():
            return None
        # A chain may average only a part of the model. Parameters that have the same gradient prove nothing.
        can_differ = {name for name, g in named_arrays(params=grads).items() if (g != g[:1]).any()}
        agreed = {name for name, error in comparison.errors().items() if error <= comparison.rtol}
        if not comparison.is_within_tolerance() and (can_differ & agreed or found.rounds.max() < 2):
            return None
        return comparison.require(
            "The replicas differ after a round of averaging",
            "the replicas drift apart, because something changes the updates after average_parameters. "
            "Put it last: optax.chain(optimizer, jaxdist.average_parameters()).",
        )

    def _search_for_rounds(self, grads: PyTree, keywords: dict[str, Any]) -> _RoundSearch:
        """Runs one replica up to its second round. That covers a whole period, so every fragment has been averaged."""

        def largest_gap(x: jax.Array) -> jax.Array:
            everyone = lax.all_gather(upcast(x), DATA)
            return jnp.abs(everyone - everyone[:1]).max(0)

        def step(now: _RoundSearch) -> _RoundSearch:
            # To detect a round, give each replica its index as a variable. A round averages it, so they then agree.
            opt_state, _ = swap_variables(now.opt_state, {"index": lax.axis_index(DATA).astype(float)})
            updates, opt_state = self._update(now.params, opt_state, grads, keywords)
            opt_state, variables = swap_variables(opt_state, None)
            params = optax.apply_updates(now.params, updates)
            closest = list(map(jnp.minimum, now.closest, map(largest_gap, floats(params))))
            rounds = now.rounds + (largest_gap(variables["index"]) == 0)
            return _RoundSearch(now.steps + 1, rounds, params, cast_like(opt_state, now.opt_state), closest)

        no_agreement = [jnp.full_like(largest_gap(x), jnp.inf) for x in floats(self.params)]
        first = _RoundSearch(0, 0, self.params, self.observed.before.opt_state, no_agreement)
        return lax.while_loop(lambda now: (now.steps < 2 * LONGEST_PERIOD) & (now.rounds < 2), step, first)

    def _compare(self, grads: PyTree, sizes: PyTree, keywords: dict[str, Any]) -> Comparison:
        """Compares the real step's results with those of the chain on `grads`.

        To find the noise, it nudges the gradients by the rounding error of a sum of terms as large as `sizes`, and sees
        how far the results move.
        """
        rng = np.random.default_rng(0)
        nudges = jax.tree.map(lambda x: (8 * self.eps * rng.choice([-1, 1], x.shape[1:]) * x).astype(x.dtype), sizes)
        expected, *nudged = (
            self._results(jax.tree.map(lambda g, d, sign=sign: g + sign * d, grads, nudges), keywords)
            for sign in (0, 1, -1)
        )
        noise = {name: 2 * sum(norm(other[name] - expected[name]) for other in nudged) for name in self.actual}
        return Comparison(self.actual, expected, noise, self.rtol)

    def _results(self, grads: PyTree, keywords: dict[str, Any]) -> Arrays:
        updates, states = self._update_all_replicas(self.params, self.observed.before.opt_state, grads, keywords)
        results = {
            name: np.broadcast_to(x, self.actual[name].shape) for name, x in named_arrays(updates=updates).items()
        }
        return results | {name: stack[0] for name, stack in named_arrays(opt_state=states).items()}


def _first_replica_everywhere(stacks: Arrays) -> Arrays:
    return {name: np.broadcast_to(stack[0], stack.shape) for name, stack in stacks.items()}


def _dependence_on_workers(comparison: Comparison) -> str:
    """The likely cause when the results depend on the number of workers."""
    wrong = [name for name, error in comparison.errors().items() if error > comparison.rtol]
    factors = [comparison._replace(actual={name: comparison.actual[name]}).factor() for name in wrong]
    # Adam hides a factor from its updates, keeps it in its first moment, and squares it in its second.
    factor = min(filter(None, factors), key=lambda factor: abs(np.log(abs(factor))), default=None)
    cause = f"a constant factor of {factor:.3g}" if factor else "the result depends on the number of replicas"
    return (
        f"{cause}. The chain may sum gradients where it should take their mean, as jaxdist.all_reduce() does. "
        "To raise the learning rate with the replicas, use jaxdist.scale_by_workers."
    )
