"""A real step of a trainer, with what went into each replica's chain and what came out."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

from jaxdist._inspect.compare import Arrays, arrays
from jaxdist._training.chain import chain_for
from jaxdist._training.state import differs, restack
from jaxdist._training.trainer import Trainer
from jaxdist._transforms.loss_scaling import LossScaleState, loss_scale
from jaxdist._trees import PyTree, cast_like, is_key, nodes_of, select, widen

SKIPS = 25  # by then the largest loss scale has come down to 1


class Record(NamedTuple):
    grads: PyTree
    updates: PyTree
    weight: Any


class Recording(NamedTuple):
    inner: optax.OptState
    record: Record


class Observation(NamedTuple):
    """One step, copied to the host."""

    loss: float
    record: Record  # with a first dim of replicas
    start: dict[str, Any]  # the arguments of `init`
    before: optax.OptState
    after: Arrays  # the part of the new optimizer state that all replicas share

    @property
    def scale(self) -> float | None:
        """The loss scale, which is in the recorded gradients."""
        return float(loss_scale(self.before)) if nodes_of(LossScaleState, self.before) else None


def observe(trainer: Trainer, start: Mapping[str, Any], batch: PyTree, **keywords: Any) -> Observation:
    """The first step that loss scaling does not skip."""
    trainer = dataclasses.replace(trainer, tx=_recorded(trainer.tx, trainer.precision))
    state = trainer.init(**start, batch=batch, tx_args=keywords.get("tx_args"))
    for _ in range(SKIPS):
        before = restack(fetch(state), frozenset(), lambda stack: stack[0])
        state, metrics = trainer.step(state, batch, **keywords)
        if not metrics.get("skipped", False):
            break
    inner, record = fetch(state.opt_state)
    shared = jax.tree.map(lambda x, is_own: None if is_own else x, inner, differs(state).opt_state.inner)
    return Observation(
        float(metrics["loss"]),
        record if trainer.plan.mesh.shape["data"] > 1 else jax.tree.map(lambda x: x[None], record),
        {name: getattr(before, name) for name in ("params", "variables", "frozen", "key")},
        before.opt_state.inner,
        arrays(opt_state=shared),
    )


def fetch(tree: PyTree) -> PyTree:
    """A copy of `tree` that this process holds whole."""

    def one(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        if is_key(x):
            return jax.random.wrap_key_data(one(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        return np.array(x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(one, tree)


def weighted_mean(stacks: PyTree, weights: np.ndarray) -> PyTree:
    """The mean over the replicas. One of weight 0 adds nothing, not even a NaN."""
    shares = weights[weights > 0].astype(np.float64) / weights.sum()
    return jax.tree.map(lambda stack: np.tensordot(shares, stack[weights > 0], 1).astype(stack.dtype), stacks)


def _recorded(tx: optax.GradientTransformation, precision: str | None) -> optax.GradientTransformationExtraArgs:
    """The trainer's whole chain, keeping its last input and output in its state."""

    def init(params: PyTree) -> Recording:
        zeros = jax.tree.map(lambda x: jnp.zeros_like(widen(x)), params)
        return Recording(chain_for(tx, precision, params).init(params), Record(zeros, zeros, jnp.zeros(())))

    def update(grads: PyTree, state: Recording, params: PyTree, **extra: Any) -> tuple[PyTree, Recording]:
        updates, inner = chain_for(tx, precision, params).update(grads, state.inner, params, **extra)
        record = cast_like(Record(grads, updates, extra["batch_weight"]), state.record)
        # What depends on the replica's index is stored for each, even where the trainer takes all to be equal.
        return updates, Recording(inner, select(jax.lax.axis_index("data") >= 0, record, state.record))

    return optax.GradientTransformationExtraArgs(init, update)
