"""The tools of `verify`: running a real step while recording it, and comparing arrays within a tolerance."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist._common.traits import declared_loss_scale, traits_in
from jaxdist._common.trees import PyTree, cast_like, is_key, named_leaves, upcast
from jaxdist._execution.mapping import Execution
from jaxdist._plans.mesh import DATA
from jaxdist._training.chain_metrics import state_metric_names
from jaxdist._training.inputs import MemorySettings, checked_call
from jaxdist._training.state import TrainState, fetch, per_replica_flags, with_per_replica
from jaxdist._training.trainer import Trainer
from jaxdist._training.wrapped_chain import chain_for
from jaxdist._transforms.wrapping import step_context

Arrays = Mapping[str, np.ndarray]


class Comparison(NamedTuple):
    """Actual and expected arrays by name. For each, `noise` is the distance that rounding alone could explain."""

    actual: Arrays
    expected: Arrays
    noise: Mapping[str, float]
    rtol: float

    def errors(self) -> dict[str, float]:
        """Each array's distance from the expected one, relative to that one's norm, with the worst first.

        The norm counts as at least `noise / rtol`, so that a distance within the noise always passes.
        """
        errors = {}
        for name, actual in self.actual.items():
            expected = self.expected[name]
            distance = norm(actual - expected)
            size = max(norm(expected), self.noise.get(name, 0) / self.rtol)
            if size and np.isfinite(distance):
                errors[name] = distance / size
            else:
                errors[name] = np.inf if distance else 0.0
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def worst(self) -> float:
        return max(self.errors().values(), default=0.0)

    def is_within_tolerance(self) -> bool:
        return self.worst() <= self.rtol

    def factor(self) -> float | None:
        """The constant factor by which all the arrays are off, or None if there is no such factor."""
        size = sum(norm(self.expected[name]) ** 2 for name in self.actual)
        if not size:
            return None
        factor = float(sum(np.vdot(self.expected[name], x).real for name, x in self.actual.items()) / size)
        scaled = {name: factor * x for name, x in self.expected.items()}
        noise = {name: abs(factor) * x for name, x in self.noise.items()}
        return factor if self._replace(expected=scaled, noise=noise).is_within_tolerance() else None

    def require(self, what: str, cause: str) -> float:
        """Returns the worst error, or raises with the worst leaves and the likely `cause` if that is too large."""
        wrong = [(name, error) for name, error in self.errors().items() if error > self.rtol]
        if not wrong:
            return self.worst()
        lines = [f"  {name}: off by {f'{error:.1%}' if error < np.inf else 'any measure'}" for name, error in wrong[:5]]
        lines += [f"  and {len(wrong) - 5} more"] * (len(wrong) > 5)
        raise AssertionError("\n".join([f"{what}, beyond rtol={self.rtol:.2g}:", *lines, f"Likely cause: {cause}"]))


def named_arrays(**trees: PyTree) -> Arrays:
    """The numeric leaves by path, in 64 bits, so that comparing them adds no error."""
    leaves = [(name, np.asarray(x)) for name, x in named_leaves(trees) if not is_key(x) and np.size(x)]
    return {name: x.astype(complex if np.iscomplexobj(x) else float) for name, x in leaves}


def norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(x)))


_MOST_SKIPPED_STEPS = 25  # by then the largest loss scale has come down to 1


class ChainRecord(NamedTuple):
    """What went into a replica's chain in one step, and the updates that came out."""

    grads: PyTree
    updates: PyTree
    weight: Any
    loss: Any


class _RecordingState(NamedTuple):
    inner: optax.OptState
    record: ChainRecord


class Observation(NamedTuple):
    """One step, copied to the host.

    Attributes:
        before: The state before the step, as one replica has it, without the recording in its optimizer state.
        record: What went into each replica's chain and what came out, with a first dim of replicas.
        metrics: The loss and its own metrics, without those of the chain.
        opt_state: The part of the new optimizer state that all replicas share.
        variables: The new variables.
        execution: How the loss was run.
    """

    before: TrainState
    record: ChainRecord
    metrics: dict[str, Any]
    opt_state: Arrays
    variables: PyTree
    execution: Execution

    @property
    def start(self) -> dict[str, Any]:
        """The arguments of `init` that give the same step."""
        return {name: getattr(self.before, name) for name in ("params", "variables", "frozen", "key")}

    @property
    def scale(self) -> float | None:
        """The loss scale, by which the recorded gradients are still multiplied, or None."""
        scale = declared_loss_scale(self.before.opt_state)
        return None if scale is None else float(scale)


def observe(trainer: Trainer, start: Mapping[str, Any], batch: PyTree, **keywords: Any) -> Observation:
    """Runs the trainer from `start`, and records the first step that loss scaling does not skip."""
    means = _memory_settings_of(trainer, start, batch, keywords)
    trainer = dataclasses.replace(trainer, tx=_with_recording(trainer.tx, trainer.precision), memory_limit=None)
    trainer._programs.pinned = means
    state = trainer.init(**start, batch=batch, tx_args=keywords.get("tx_args"))
    for _ in range(_MOST_SKIPPED_STEPS):
        before = with_per_replica(fetch(state), frozenset(), lambda stack: stack[0])
        state, metrics = trainer.step(state, batch, **keywords)
        if not metrics.get("skipped", False):
            break

    opt_state, record = fetch(state).opt_state
    is_per_replica = per_replica_flags(state).opt_state.inner
    left_out = {"weight", *(name for traits in traits_in(opt_state) for name in traits.metrics)}
    left_out |= state_metric_names(state.opt_state, metrics)
    return Observation(
        before=dataclasses.replace(before, opt_state=before.opt_state.inner),
        record=record if trainer.plan.replicas > 1 else jax.tree.map(lambda x: x[None], record),
        metrics=fetch({name: x for name, x in metrics.items() if name not in left_out}),
        opt_state=named_arrays(opt_state=jax.tree.map(lambda x, own: None if own else x, opt_state, is_per_replica)),
        variables=fetch(state.variables),
        execution=trainer._programs.step_for(state, checked_call(trainer, batch, **keywords)).execution,
    )


def _memory_settings_of(
    trainer: Trainer, start: Mapping[str, Any], batch: PyTree, keywords: Mapping[str, Any]
) -> MemorySettings | None:
    """The accumulation and recomputation that the real step takes to meet its `memory_limit`.

    The recorded step must take the same, although the recording needs more memory.
    """
    if trainer.memory_limit is None:
        return None
    state = trainer.init(**start, batch=batch, tx_args=keywords.get("tx_args"))
    return trainer._programs.fitted(state, checked_call(trainer, batch, **keywords)).settled().memory_settings


def weighted_mean(stacks: PyTree, weights: np.ndarray) -> PyTree:
    """The mean over the replicas. One of weight 0 adds nothing, not even a NaN."""
    shares = weights[weights != 0].astype(np.float64) / weights.sum()
    return jax.tree.map(lambda stack: np.tensordot(shares, stack[weights != 0], 1).astype(stack.dtype), stacks)


def _with_recording(tx: optax.GradientTransformation, precision: str | None) -> optax.GradientTransformationExtraArgs:
    """The trainer's whole chain, wrapped so that it keeps its last input and output in its state."""

    def init(params: PyTree) -> _RecordingState:
        zeros = jax.tree.map(lambda x: jnp.zeros_like(upcast(x)), params)
        return _RecordingState(
            chain_for(tx, precision, params).init(params), ChainRecord(zeros, zeros, jnp.zeros(()), jnp.zeros(()))
        )

    def update(grads: PyTree, state: _RecordingState, params: PyTree, **extra: Any) -> tuple[PyTree, _RecordingState]:
        updates, inner = chain_for(tx, precision, params).update(grads, state.inner, params, **extra)
        context = step_context()
        record = cast_like(
            ChainRecord(grads, updates, extra["batch_weight"], context.loss if context else 0.0), state.record
        )
        # The condition is always true. But it reads the replica's index, so the trainer stores a record for each
        # replica, even if it would otherwise take them all to be equal.
        return updates, _RecordingState(inner, optax.tree.where(jax.lax.axis_index(DATA) >= 0, record, state.record))

    return optax.GradientTransformationExtraArgs(init, update)
