"""Scales each replica's gradient by its weight, for a chain that adds up gradients over steps before it syncs them.

`optax.MultiSteps` or momentum knows nothing of `batch_weight`. A sync behind it would weight the whole sum by the
latest step's weights. So the weights go into the gradients first, and the sync then takes a plain mean.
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
from jaxdist._transforms.average import AverageState
from jaxdist._transforms.sync import RootState, TracedRootState

_SUMMING_STATES = optax.MultiStepsState, optax.TraceState, optax.EmaState, optax.ApplyEvery
_SYNC_STATES = MeanState, RootState, TracedRootState


def at_equal_weights(
    tree: PyTree, state: optax.OptState, keywords: dict[str, Any], axis: str
) -> tuple[PyTree, dict[str, Any]]:
    """`tree` scaled so that its plain mean over the replicas is the weighted one, and keywords with equal weights.

    Both come back unchanged if the chain, whose state is given, does not need that.
    """
    weight = worker_weight(keywords.get("batch_weight"), keywords.get("participating"))
    if not isinstance(weight, jax.core.Tracer) or replicas_may_differ(state) or not _sums_before_a_sync(state):
        return tree, keywords
    mean_weight = lax.pmean(weight, axis)
    weighted = [scaled(x, safe_divide(weight, mean_weight)) for x in floats(tree)]
    if not holds(state, AccumulateState):  # After an empty batch, the sync must still pass on what came before.
        mean_weight = jnp.where(mean_weight == 0, 1, mean_weight)
    keywords = keywords | {"batch_weight": mean_weight}
    if "participating" in keywords:
        keywords["participating"] = mean_weight != 0
    return with_floats(tree, cast_like(weighted, floats(tree))), keywords


def syncs_gradients(state: optax.OptState) -> bool:
    """Whether the chain has `all_reduce` or `reduce_to_root`. The mean inside `average_parameters` does not count."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, (*_SYNC_STATES, AverageState)))
    return any(isinstance(node, _SYNC_STATES) for node in nodes)


def _sums_before_a_sync(state: optax.OptState) -> bool:
    """Whether a link adds up gradients over steps before the chain's last sync.

    A sync of the user's own cannot be seen in the state. So in a chain without one of ours, `MultiSteps` is assumed to
    hold one.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _SUMMING_STATES + _SYNC_STATES))
    syncs = [position for position, node in enumerate(nodes) if holds(node, _SYNC_STATES)]
    if not syncs:
        return holds(state, optax.MultiStepsState)
    return any(isinstance(node, _SUMMING_STATES) for node in nodes[: syncs[-1] + 1])
