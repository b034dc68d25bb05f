"""Batches: their size, and which process reads which part."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist._plans.axes import AXES, BATCH_AXES, devices_on
from jaxdist._plans.transfer import from_own_rows, to_devices
from jaxdist._trees import PyTree, named_leaves

BATCH = jax.P(BATCH_AXES)


def batch_size(batch: PyTree) -> int:
    lengths: set[Any] = {getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(batch)}
    if len(lengths) == 1 and lengths.isdisjoint([(), (0,)]):
        return lengths.pop()[0]
    leaves = [(f"batch/{name}".rstrip("/"), leaf) for name, leaf in named_leaves(batch)]
    for name, leaf in leaves:
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{name} is {leaf!r}, but every leaf of a batch must be an array with one row per example. "
                "Convert lists with np.asarray, and pass what is not per example as context=."
            )
    if len(lengths) > 1:
        listing = ", ".join(f"{name} has {leaf.shape[0]}" for name, leaf in leaves)
        raise ValueError(
            f"All leaves of a batch must have the same length, one row per example, but {listing}. "
            "Pass what is not per example as context=."
        )
    raise ValueError("The batch is empty, but a step needs at least one example. Skip empty batches.")


def batch_shards(mesh: Mesh) -> int:
    return devices_on(BATCH_AXES, mesh.shape)


def data_shard(mesh: Mesh) -> tuple[int, int]:
    """Processes whose devices hold the same rows of a batch share an index."""
    rows: dict[int, set[tuple[int, ...]]] = {}  # by process, its devices' positions on the axes that split the batch
    for position, device in np.ndenumerate(mesh.devices):
        rows.setdefault(device.process_index, set()).add(tuple(position[AXES.index(axis)] for axis in BATCH_AXES))
    shards = sorted({tuple(sorted(own)) for own in rows.values()})
    if jax.process_index() not in rows or {len(shard) * len(shards) for shard in shards} != {batch_shards(mesh)}:
        raise ValueError(
            f"The processes hold unequal or overlapping parts of a batch on the mesh {dict(mesh.shape)}. "
            "Give every process the same number of devices, or pass the global batch."
        )
    return shards.index(tuple(sorted(rows[jax.process_index()]))), len(shards)


def shard_batch(mesh: Mesh, batch: PyTree, local: bool) -> PyTree:
    rows, readers = batch_size(batch), data_shard(mesh)[1] if local else 1
    if rows * readers % batch_shards(mesh):
        size = f"{readers} x {rows}" if readers > 1 else rows
        shards = " x ".join(f"{axis}={mesh.shape[axis]}" for axis in BATCH_AXES)
        raise ValueError(
            f"A batch of {size} examples does not divide by {shards}. "
            f"Use a multiple of {batch_shards(mesh)}, or give trainer.step the global batch, which it can pad."
        )
    sharding = NamedSharding(mesh, BATCH)
    if readers == 1:
        return jax.tree.map(lambda x: to_devices(x, sharding), batch)
    return jax.tree.map(lambda x: from_own_rows(x, sharding, rows * readers), batch)
