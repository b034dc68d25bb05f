"""Tracing an update while the trainer makes the first state, for the parts of that state which only an update shows."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._common.trees import shapes_of
from jaxdist._transforms.keywords import Findings, Offer, call_update, offering


class Setting(NamedTuple):
    """How the chain will be run."""

    axis: str
    workers: int
    keywords: Mapping[str, Any]  # the user's own


class Rehearsal(NamedTuple):
    state: optax.OptState  # the shapes after an update
    asks_for_value: bool


_SETTING: contextvars.ContextVar[Setting | None] = contextvars.ContextVar("setting", default=None)


@contextlib.contextmanager
def rehearsing(setting: Setting) -> Iterator[None]:
    token = _SETTING.set(setting)
    try:
        yield
    finally:
        _SETTING.reset(token)


def asks_for_value(update: Callable[..., Any], state: optax.OptState, params: ArrayTree) -> bool:
    """Whether the trainer will have to give `update` the loss. Outside the trainer, False."""
    rehearsal = _rehearse(update, state, params)
    return rehearsal is not None and rehearsal.asks_for_value


def with_measurements(update: Callable[..., Any], state: optax.OptState, params: ArrayTree) -> optax.OptState:
    """Under the trainer, `state` with zeros for all that it has yet to measure.

    `optax.monitor` starts without its measurements, but a compiled step needs one structure. `optax.snapshot` starts
    with a measurement of the parameters, which would pass for one of the gradients until the first update.
    """
    if _SETTING.get() is None:
        return state
    nodes, structure = jax.tree.flatten(state, is_leaf=_measures)
    later = nodes
    if any(isinstance(node, optax.MonitorState) and not node.measurements for node in nodes):
        rehearsal = _rehearse(update, state, params)
        later = nodes if rehearsal is None else jax.tree.leaves(rehearsal.state, is_leaf=_measures)

    def started(node: Any, after: Any) -> Any:
        if isinstance(node, optax.MonitorState):
            return node._replace(measurements=_zeros(after.measurements))
        return _zeros(node) if isinstance(node, optax.SnapshotState) else node

    return jax.tree.unflatten(structure, map(started, nodes, later))


def _measures(node: Any) -> bool:
    return isinstance(node, optax.MonitorState | optax.SnapshotState)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes_of(tree))


def _rehearse(update: Callable[..., Any], state: optax.OptState, params: ArrayTree) -> Rehearsal | None:
    setting, findings = _SETTING.get(), Findings()
    if setting is None:
        return None

    def run(state: optax.OptState, params: ArrayTree) -> optax.OptState:
        keywords = {"batch_weight": 1.0, "compute_time": 1.0, **setting.keywords}
        with offering(Offer((setting.axis,), is_local=False, loss=jnp.zeros(()), findings=findings)):
            return call_update(update, params, state, params, keywords)[1]

    trace = jax.make_jaxpr(run, axis_env=[(setting.axis, setting.workers)], return_shape=True)
    # The update may need a keyword that only the step has. Any other fault is raised again when the step is traced.
    with contextlib.suppress(Exception):
        _, state = trace(*shapes_of((state, params)))
    return Rehearsal(state, findings.asks_for_value)
