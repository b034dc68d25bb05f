"""Collects the metrics that optax's own links keep in the chain's state."""

import collections
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from jaxdist._common.traits import traits_of, walk
from jaxdist._common.trees import (
    PyTree,
    is_inexact,
    is_key,
    on_device,
    path_name,
)
from jaxdist._training.state import TrainState, mean_of_replicas

# Metrics are replicated at every step, so a larger value, as a snapshot of the gradients, stays in the state.
_MAX_METRIC_SIZE = 4096

# For each kind of state, the field that holds a dict of values by name.
_METRIC_FIELDS = {
    optax.SnapshotState: "measurement",
    optax.MonitorState: "measurements",
    optax.InjectHyperparamsState: "hyperparams",
    optax.InjectStatefulHyperparamsState: "hyperparams",
}


class _ChainMetric(NamedTuple):
    """A value that `optax.snapshot` or `optax.monitor` has measured, or `optax.inject_hyperparams` has injected."""

    path: KeyPath  # in the training state
    value: PyTree
    names: tuple[str, ...]  # the names that it may get among the metrics, shortest first


def with_state_metrics(metrics: dict[str, Any], state: TrainState, participating: jax.Array) -> dict[str, Any]:
    """`metrics`, and the metrics in the chain's state. A name that is taken, or that several want, gets a prefix."""
    candidates, roots = list(_chain_metrics(state.opt_state)), _roots(state.opt_state)
    wanted_by = collections.Counter(name for metric in candidates for name in set(metric.names))

    def merged(path: KeyPath, x: jax.Array) -> jax.Array:
        name, x = path_name(path), on_device(x)
        if name not in state.per_replica:
            return jnp.copy(x)  # The next step donates the state's own buffer.
        if roots[name] is not None:
            return x[jnp.ravel(jnp.asarray(roots[name]))[0]]
        if x.dtype == bool:
            return (x & jnp.expand_dims(participating, range(1, x.ndim))).any(0)
        return mean_of_replicas(x if is_inexact(x) else x.astype(float), participating)

    found = {}
    for path, value, names in candidates:
        leaves = jax.tree.leaves_with_path(value)
        size = sum(x[0].size if path_name(path + inner) in state.per_replica else x.size for inner, x in leaves)
        if 0 < size <= _MAX_METRIC_SIZE and not any(is_key(x) for _, x in leaves):
            name = next((name for name in names if wanted_by[name] == 1 and name not in metrics), names[-1])
            found[name] = jax.tree.map_with_path(lambda inner, x, path=path: merged(path + inner, x), value)
    return found | metrics


def state_metric_names(opt_state: optax.OptState, metrics: Collection[str]) -> set[str]:
    """The names among a step's `metrics` that come from the chain's state.

    Such a metric gets a longer name only if the shorter ones are not its own, so its name is the longest one present.
    """
    present = ([name for name in metric.names if name in metrics] for metric in _chain_metrics(opt_state))
    return {names[-1] for names in present if names}


def _chain_metrics(tree: Any, path: KeyPath = (GetAttrKey("opt_state"),)) -> Iterator[_ChainMetric]:
    if field := _METRIC_FIELDS.get(type(tree)):
        labels = [str(key.key) for key in path if isinstance(key, DictKey)]
        for name, value in getattr(tree, field).items():
            names = str(name), "/".join([*labels, str(name)]), f"{path_name(path)}/{name}"
            yield _ChainMetric((*path, GetAttrKey(field), DictKey(name)), value, names)
    for inner, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree and type(x) in _METRIC_FIELDS):
        if type(node) in _METRIC_FIELDS:
            yield from _chain_metrics(node, path + inner)


def _roots(opt_state: optax.OptState) -> dict[str, int | jax.Array | None]:
    """For each leaf, the one replica on which it is valid, as on a parameter server; or None if it is valid on all."""
    roots, root = {}, None
    for path, node in walk(opt_state, (GetAttrKey("opt_state"),)):
        traits = traits_of(node)
        if traits and (traits.root is not None or traits.ends_root):
            root = traits.root
        roots[path_name(path)] = root
    return roots
