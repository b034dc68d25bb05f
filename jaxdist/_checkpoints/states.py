"""Converts one state, or a dict of them, to manifests and arrays, and back."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._checkpoints import arrays, replicas
from jaxdist._checkpoints.manifest import StateManifest, describe, nest, replica_count
from jaxdist._common.traits import traits_of, walk
from jaxdist._common.trees import PyTree, all_finite, cast_like, floats, is_offloaded, on_device, path_name, shapes_of
from jaxdist._training.state import TrainState, handed_out, taken_back
from jaxdist._transforms.loss_scaling import FIRST_SCALING, scaling_around, split_scaling

if TYPE_CHECKING:
    from jaxdist._checkpoints.store import Store


def by_name(states: Any) -> dict[str | None, TrainState]:
    """The states in the order of their names, which is the same in every process. A lone state has the name None."""
    if isinstance(states, TrainState):
        return {None: states}
    rule = "Expected a state from trainer.init or trainer.step"
    if not isinstance(states, Mapping):
        raise TypeError(f"{rule}, or a dict of them, but got a {type(states).__name__}.")
    if not states:
        raise TypeError(f"{rule}, but got a dict that is empty.")
    for name, state in states.items():
        if not isinstance(name, str) or not isinstance(state, TrainState):
            raise TypeError(
                f"{rule}, but got a dict with a {type(state).__name__} under {name!r}. "
                'Several states go under strings, as in {"generator": a, "critic": b}.'
            )
    return {name: states[name] for name in sorted(states)}


def prepare(
    states: Mapping[str | None, TrainState], step: int, *, frozen: bool
) -> tuple[list[StateManifest], dict[int, jax.Array]]:
    """A manifest for each state, and the arrays of all of them, by their numbers on disk."""
    stored: dict[int, jax.Array] = {}
    manifests, first = [], 0
    for name, state in states.items():
        state = handed_out(state)
        leaves = describe(state, state.per_replica)
        if not frozen:
            leaves = [dataclasses.replace(leaf, left_out=leaf.path[0] == "frozen") for leaf in leaves]
        leaves, values = arrays.prepare(leaves, jax.tree.leaves(state))
        manifests.append(StateManifest(step, replica_count(state), leaves, name, first))
        stored |= {first + index: x for index, x in values.items() if not leaves[index].left_out}
        first += len(leaves)
    return manifests, stored


def _restore(store: "Store", manifest: StateManifest, like: TrainState) -> tuple[TrainState, str | None]:
    """The saved state, and a warning for the user if replicas were merged."""
    stored, count = _without_unsaved_window_loss(like, manifest), replica_count(like)
    like = handed_out(stored, fields=["frozen"] if any(leaf.left_out for leaf in manifest.leaves) else [])
    targets = replicas.targets_for(like, manifest)
    given = dict(zip(targets, jax.tree.leaves(like), strict=True))
    found = _verified_frozen_weights(
        manifest, {index: x for index, x in given.items() if manifest.leaves[index].left_out}
    )
    on_disk = {index: target for index, target in targets.items() if index not in found}
    found |= zip(on_disk, replicas.load(store, manifest, on_disk, count), strict=True)

    restored = cast_like([found[index] for index in targets], shapes_of(jax.tree.leaves(like)))
    per_replica = frozenset(manifest.leaves[index].name for index, target in targets.items() if target.per_replica)
    state = dataclasses.replace(jax.tree.unflatten(jax.tree.structure(like), restored), per_replica=per_replica)
    return taken_back(state, stored), replicas.notice(manifest, targets, count)


def restore_field(store: "Store", manifest: StateManifest, field: str, like: PyTree) -> PyTree:
    """The parameters or the variables, as one model."""
    if like is None:
        wanted = {index: None for index, leaf in enumerate(manifest.leaves) if leaf.path[0] == field}
    else:
        wanted = dict(zip(manifest.match(describe({field: like}), field), jax.tree.leaves(like), strict=True))
    targets = {
        index: replicas.RestoreTarget(
            arrays.sharding_of(x), per_replica=False, merged=manifest.leaves[index].per_replica
        )
        for index, x in wanted.items()
    }
    restored = replicas.load(store, manifest, targets, 1)
    if like is None:
        return nest([manifest.leaves[index] for index in wanted], restored)
    return jax.tree.unflatten(jax.tree.structure(like), restored)


def _verified_frozen_weights(manifest: StateManifest, given: Mapping[int, Any]) -> dict[int, jax.Array]:
    """Copies of the frozen weights that were left out, once they are known to be those that the run had."""
    if not given:
        return {}
    leaves = [manifest.leaves[index] for index in given]
    cause = f"The checkpoint of step {manifest.step} was saved with frozen=False"
    fix = "Give trainer.init the frozen weights that the run had, in the same type."
    for leaf, x in zip(leaves, given.values(), strict=True):
        if not isinstance(x, jax.Array) or x.is_deleted():
            raise ValueError(f"{cause}, but in `like`, {leaf.name} is only a shape or has been donated. {fix}")

    now, _ = arrays.prepare(leaves, list(given.values()))
    if changed := [saved.name for saved, leaf in zip(leaves, now, strict=True) if saved != leaf]:
        more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
        raise ValueError(f"{cause}, but `like` has other values for {', '.join(changed[:3])}{more}. {fix}")
    with jax.set_mesh(None):  # A step donates the restored state, and `like` must stay valid.
        return {index: jnp.copy(x) for index, x in given.items()}


def _without_unsaved_window_loss(like: TrainState, manifest: StateManifest) -> TrainState:
    """`like`, without the running loss of a window if the saved run had none, as no run of release 0.1.0 had."""
    saved = {leaf.name for leaf in manifest.leaves}

    def kept(path: jax.tree_util.KeyPath, x: Any) -> Any:
        name = path_name(path)
        is_running_loss = name.startswith("opt_state/") and name.endswith("/window/loss")
        return None if is_running_loss and name not in saved else x

    return jax.tree.map_with_path(kept, like)


_SCALING_LEAVES = frozenset(f"opt_state/{field}" for field in FIRST_SCALING)


def restore(store: "Store", manifest: StateManifest, like: TrainState) -> tuple[TrainState, str | None]:
    """The saved state, placed as `like` is, and a warning for the user if replicas were merged.

    Float16 puts loss scaling around the chain, so a change of precision adds or drops that part of the state.
    """
    was_scaled = _SCALING_LEAVES.issubset(leaf.name for leaf in manifest.leaves)
    _, scaling = split_scaling(like.opt_state)
    if scaling is not None and not was_scaled:
        state, notice = _restore_with_roots(store, manifest, _without_scaling(like))
        first = {field: _copy_or(x, FIRST_SCALING[field]) for field, x in scaling.items()}
        return _with_scaling(state, first, like.per_replica & _SCALING_LEAVES), notice
    if scaling is None and was_scaled:
        sharding = getattr(like.step, "sharding", None)
        shapes = {field: jax.ShapeDtypeStruct((), x.dtype, sharding=sharding) for field, x in FIRST_SCALING.items()}
        state, notice = _restore_with_roots(store, manifest, _with_scaling(like, shapes))
        return _without_scaling(state), notice
    return _restore_with_roots(store, manifest, like)


def _with_scaling(state: TrainState, fields: dict[str, Any], per_replica: frozenset[str] = frozenset()) -> TrainState:
    state = _renamed(state, "opt_state", "opt_state/inner")
    opt_state = scaling_around(state.opt_state, fields)
    return dataclasses.replace(state, opt_state=opt_state, per_replica=state.per_replica | per_replica)


def _without_scaling(state: TrainState) -> TrainState:
    opt_state, _ = split_scaling(state.opt_state)
    state = dataclasses.replace(state, opt_state=opt_state, per_replica=state.per_replica - _SCALING_LEAVES)
    return _renamed(state, "opt_state/inner", "opt_state")


def _renamed(state: TrainState, old: str, new: str) -> TrainState:
    """`state` with the prefix `old` changed to `new` in the names of its per-replica and padded leaves."""
    per_replica = frozenset(_moved(name, old, new) for name in state.per_replica)
    padded = frozenset(_moved(name, old, new) for name in state.padding.names)
    return dataclasses.replace(state, per_replica=per_replica, padding=dataclasses.replace(state.padding, names=padded))


def _moved(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if f"{name}/".startswith(f"{old}/") else name


def _restore_with_roots(store: "Store", manifest: StateManifest, like: TrainState) -> tuple[TrainState, str | None]:
    """As `_restore`, but fills in the root of a parameter server if the checkpoint lacks it.

    Release 0.1.0 did not store a root that is a hyperparameter, and took it for 0.
    """
    holders = [path for path, node in walk(like) if hasattr(getattr(traits_of(node), "root", None), "shape")]
    unsaved = {f"{path_name(path)}/root" for path in holders} - {leaf.name for leaf in manifest.leaves}
    if not unsaved:
        return _restore(store, manifest, like)

    roots = {leaf.name: leaf.root for leaf in describe(like, like.per_replica)}
    leaves = [dataclasses.replace(leaf, root=roots.get(leaf.name)) for leaf in manifest.leaves]
    as_saved = jax.tree.map_with_path(lambda path, x: None if path_name(path) in unsaved else x, like)
    state, notice = _restore(store, dataclasses.replace(manifest, leaves=leaves), as_saved)

    def put_back(path: jax.tree_util.KeyPath, wanted: Any, restored: Any) -> Any:
        return _copy_or(wanted, np.int32(0)) if f"opt_state/{path_name(path)}" in unsaved else restored

    opt_state = jax.tree.map_with_path(put_back, like.opt_state, state.opt_state)
    return dataclasses.replace(state, opt_state=opt_state), notice


def _copy_or(x: Any, value: np.generic) -> jax.Array:
    """A copy of `x`, since a step donates the restored state. If it is only a shape, or is gone, then `value`."""
    with jax.set_mesh(None):
        if isinstance(x, jax.Array) and not x.is_deleted():
            return jnp.copy(x)
        return jax.make_array_from_callback(x.shape, x.sharding, np.full(x.shape, value, x.dtype).__getitem__)


def is_finite(state: TrainState) -> bool:
    """Whether training can go on from `state`: its parameters are finite, and nothing else is NaN.

    The optimizer's state or a variable may be infinite on purpose, as the best loss so far is at first.
    """
    with jax.set_mesh(None):
        others = floats((state.opt_state, state.variables))
        offloaded = (_is_finite((), [on_device(x)]) for x in others if is_offloaded(x))  # one at a time
        return bool(_is_finite(state.params, [x for x in others if not is_offloaded(x)])) and all(offloaded)


@jax.jit
def _is_finite(params: PyTree, others: list[jax.Array]) -> jax.Array:
    return all_finite(params) & ~jnp.array([jnp.isnan(x).any() for x in others], bool).any()
