"""Weighs the replicas' gradients ahead of a chain that adds them up over steps before it synchronises them.

Such a link knows nothing of `batch_weight`, and the sync would weigh all that it holds by the latest step's.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxdist._collectives.mean import MeanState, safe_divide, scaled, worker_weight
from jaxdist._common.traits import replicas_may_differ
from jaxdist._common.trees import PyTree, cast_like, floats, holds, with_floats
from jaxdist._transforms.accumulate import AccumulateState
from jaxdist._transforms.sync import RootState, TracedRootState

_SUMS = optax.MultiStepsState, optax.TraceState, optax.EmaState, optax.ApplyEvery
_SYNCS = MeanState, RootState, TracedRootState


def at_equal_weights(
    tree: PyTree, state: optax.OptState, keywords: dict[str, Any], axis: str
) -> tuple[PyTree, dict[str, Any]]:
    """`tree` and the keywords, with its plain mean over the replicas made the weighted one if the chain needs that."""
    weight = worker_weight(keywords.get("batch_weight"), keywords.get("participating"))
    if not isinstance(weight, jax.core.Tracer) or replicas_may_differ(state) or not _sums_before_a_sync(state):
        return tree, keywords
    mean = lax.pmean(weight, axis)
    weighted = [scaled(x, safe_divide(weight, mean)) for x in floats(tree)]
    if not holds(state, AccumulateState):  # After an empty batch, the sync must still pass on what came before.
        mean = jnp.where(mean == 0, 1, mean)
    equal = {"batch_weight": mean} | ({"participating": mean != 0} if "participating" in keywords else {})
    return with_floats(tree, cast_like(weighted, floats(tree))), keywords | equal


def _sums_before_a_sync(state: optax.OptState) -> bool:
    """A sync of the user's own cannot be seen, so `MultiSteps` is taken to hold one unless ours comes first."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _SUMS + _SYNCS))
    last_sync = max((position for position, node in enumerate(nodes) if holds(node, _SYNCS)), default=None)
    if last_sync is None:
        return holds(state, optax.MultiStepsState)
    return any(isinstance(node, _SUMS) for node in nodes[: last_sync + 1])
