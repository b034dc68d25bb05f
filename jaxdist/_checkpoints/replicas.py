"""Restores the leaves that differ between replicas. If the replicas cannot be kept, they are merged and then copied."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxdist._checkpoints import arrays
from jaxdist._checkpoints.manifest import SavedLeaf, StateManifest, describe, replica_count
from jaxdist._common.traits import replicas_may_differ
from jaxdist._common.trees import on_device
from jaxdist._plans.mesh import axis_of_replicas
from jaxdist._training.state import TrainState, mean_of_replicas, one_of_replicas

if TYPE_CHECKING:
    from jaxdist._checkpoints.store import Store

_MERGED_AT_ONCE = 2**26  # values; until they are merged, a device holds its shard of every saved replica


class RestoreTarget(NamedTuple):
    """How a saved leaf is restored."""

    sharding: Sharding  # of one replica's value
    per_replica: bool  # whether it gets a first dim of replicas
    merged: bool  # whether it is computed from the saved replicas, and not read as it is


def targets_for(like: TrainState, manifest: StateManifest) -> dict[int, RestoreTarget]:
    """For each leaf of `like`, in order, the index of the saved leaf and what it becomes."""
    if not isinstance(getattr(getattr(like.step, "sharding", None), "mesh", None), jax.sharding.Mesh):
        raise ValueError(
            "like does not say on which devices the state belongs. Pass what trainer.init returns; "
            "given the parameters' shapes, it allocates nothing."
        )
    wanted = describe(like, like.per_replica)
    resized = replica_count(like) != manifest.replicas
    # Gradient averaging would never bring together replicas that have drifted apart.
    drifted = any(leaf.per_replica and leaf.path[0] == "params" for leaf in manifest.leaves)
    merge_all = resized or (drifted and not replicas_may_differ(like.opt_state))
    targets = {}
    for index, leaf, x in zip(manifest.match(wanted), wanted, jax.tree.leaves(like), strict=True):
        saved, sharding = manifest.leaves[index], arrays.sharding_of(x)
        if leaf.per_replica and isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
        if saved.per_replica and not merge_all and saved.root in (None, leaf.root):
            # The trainer may find only at its first step that a leaf differs between replicas.
            targets[index] = RestoreTarget(sharding, per_replica=True, merged=False)
        else:
            merged = saved.per_replica or leaf.per_replica or (resized and saved.additive)
            targets[index] = RestoreTarget(sharding, leaf.per_replica, merged)
    return targets


def load(
    store: "Store", manifest: StateManifest, targets: Mapping[int, RestoreTarget], replicas: int
) -> list[jax.Array]:
    """The arrays of `targets`, in order, for a state with this many replicas."""
    leaves = manifest.leaves
    final = {i: _stacked(to.sharding, replicas) if to.per_replica else to.sharding for i, to in targets.items()}
    named = {leaf.name: i for i, leaf in enumerate(leaves) if leaf.per_replica}
    weights = {i: named[name] for i in targets if (name := leaves[i].weighted_by) in named}

    def resize(i: int, saved: Mapping[int, jax.Array]) -> jax.Array:
        x = _merge(leaves[i], saved[i], saved[weights[i]] if i in weights else None)
        x = x * (manifest.replicas / replicas) if leaves[i].additive else x
        return jnp.broadcast_to(x, (replicas, *x.shape)) if targets[i].per_replica else x

    def read_merged(group: list[int]) -> dict[int, jax.Array]:
        needed = {i: targets[i].sharding for i in (*group, *(weights[i] for i in group if i in weights))}
        shardings = {
            i: _stacked(sharding, None) if leaves[i].per_replica else sharding for i, sharding in needed.items()
        }
        resize_all = jax.jit(
            lambda saved: {i: resize(i, saved) for i in group}, out_shardings={i: final[i] for i in group}
        )
        return resize_all(jax.tree.map(on_device, arrays.read(store, manifest, shardings)))

    with jax.set_mesh(None):  # The caller's mesh need not be that of the targets.
        loaded = arrays.read(store, manifest, {i: final[i] for i, to in targets.items() if not to.merged})
        for group in _groups(manifest, [i for i, to in targets.items() if to.merged]):
            loaded |= read_merged(group)
    return [loaded[i] for i in targets]


def notice(manifest: StateManifest, targets: Mapping[int, RestoreTarget], replicas: int) -> str | None:
    """The warning that differences between replicas are lost, if any are."""
    merged = [manifest.leaves[i] for i, target in targets.items() if target.merged]
    names = [leaf.name for leaf in merged if leaf.per_replica and leaf.root is None]
    if not names:
        return None
    cause = f"the plan has {replicas}" if replicas != manifest.replicas else "this chain keeps its replicas equal"
    how = "median" if any(leaf.by_median for leaf in merged) else "mean"
    where = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return (
        f"The checkpoint of step {manifest.step} has {manifest.replicas} replicas with a state of their own, but "
        f"{cause}. They were merged in {where}: floats by their {how}, integers and keys as replica 0 had them. "
        f"To resume exactly, use data={manifest.replicas} or replicas={manifest.replicas}, and the same chain."
    )


def _merge(leaf: SavedLeaf, x: jax.Array, weights: jax.Array | None) -> jax.Array:
    if not leaf.per_replica:
        return x
    if leaf.root is not None:
        return x[leaf.root]
    if weights is None:
        return one_of_replicas(x, leaf.by_median and not leaf.additive)
    return mean_of_replicas(x, weights)


def _groups(manifest: StateManifest, indices: list[int]) -> Iterator[list[int]]:
    """`indices` in runs of leaves that are small enough to be merged at once."""
    group, size = [], 0
    for index in indices:
        group.append(index)
        size += manifest.replicas * math.prod(manifest.leaves[index].shape)
        if size >= _MERGED_AT_ONCE or index == indices[-1]:
            yield group
            group, size = [], 0


def _stacked(sharding: Sharding, replicas: int | None) -> Sharding:
    """`sharding` with a dim in front. That is sharded as a dim of so many `replicas` is, or with None left whole."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    axis = None if replicas is None else axis_of_replicas(sharding.mesh.shape, replicas)
    return sharding.update(spec=PartitionSpec(axis, *sharding.spec))
