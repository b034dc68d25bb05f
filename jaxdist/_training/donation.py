"""A step donates its state. This lets the state's arrays be used twice in one call, and explains a later use."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdist._common.trees import PyTree, is_concrete_array, named_leaves
from jaxdist._training.inputs import CheckedCall
from jaxdist._training.state import TrainState, require_own_shapes


def require_not_donated(state: PyTree) -> None:
    if any(is_concrete_array(x) and x.is_deleted() for x in jax.tree.leaves(state)):
        name = next(name for name, x in named_leaves(state) if is_concrete_array(x) and x.is_deleted())
        raise ValueError(
            f"The state's {name} has been donated to a step, which reuses its memory. Go on with the state that the "
            "step returned, as in state, metrics = trainer.step(state, batch). To run a notebook's cell again, make or "
            "restore the state in that cell. To keep the weights, take trainer.params(state) before the step."
        )


def without_shared_leaves(state: TrainState) -> TrainState:
    """`state`, with copies of the arrays that it holds twice, since one buffer cannot be donated twice."""
    seen: set[int] = set()

    def own(x: Any) -> Any:
        is_repeated = id(x) in seen and is_concrete_array(x)
        seen.add(id(x))
        return jnp.copy(x) if is_repeated else x

    leaves = jax.tree.leaves(state)
    return jax.tree.map(own, state) if len(set(map(id, leaves))) < len(leaves) else state


def apart_from(state: TrainState, call: CheckedCall) -> CheckedCall:
    """`call`, with copies of the state's own arrays that its context or its keywords for the chain hold."""
    others = call.inputs.context, call.inputs.tx_args
    given = {id(x) for x in jax.tree.leaves(others) if is_concrete_array(x)}
    shared = given and given.intersection(map(id, jax.tree.leaves(state)))  # Most steps need not walk the state.
    if not shared:
        return call
    require_own_shapes(state, others)
    return CheckedCall.of(jax.tree.map(lambda x: jnp.copy(x) if id(x) in shared else x, call.inputs))


def delete(state: TrainState) -> None:
    for leaf in filter(is_concrete_array, jax.tree.leaves(state)):
        leaf.delete()
