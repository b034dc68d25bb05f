"""Batches: their size, which process reads which part, and how they reach the devices."""

import threading
import zlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist._common.checks import warn
from jaxdist._common.trees import PyTree, is_key, named_leaves
from jaxdist._common.uneven import describe_lengths, is_uneven
from jaxdist._plans.mesh import BATCH_AXES, devices_on
from jaxdist._runtime.exchange import exchange


def to_devices(x: Any, sharding: NamedSharding) -> jax.Array:
    """Puts a snapshot of `x` on the devices, so that the caller may change a NumPy array as soon as this returns."""
    if isinstance(x, np.ndarray | np.generic | int):
        _warn_if_truncated(np.asarray(x))
    if isinstance(x, np.ndarray):
        x = x.copy()  # JAX reads the buffer in the background, and on host devices may keep it for good.

    is_local = not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
    if sharding.is_fully_addressable or not is_local:
        return jax.device_put(x, sharding)
    # Across processes, `device_put` would broadcast the array at every call, to check that all have the same.
    if is_key(x):
        return jax.random.wrap_key_data(to_devices(jax.random.key_data(x), sharding), impl=jax.random.key_impl(x))
    return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)


def from_own_rows(x: Any, sharding: NamedSharding, rows: int) -> jax.Array:
    """A global array with `rows` rows, of which `x` holds this process's share."""
    own = np.array(x)
    _warn_if_truncated(own)
    return jax.make_array_from_process_local_data(sharding, own, (rows, *own.shape[1:]))


def _warn_if_truncated(x: np.ndarray) -> None:
    """Unless 64-bit types are enabled, JAX silently keeps only the low 32 bits of an integer."""
    kept = jax.dtypes.canonicalize_dtype(x.dtype) if x.dtype.kind in "iu" else x.dtype
    if kept == x.dtype or not x.size:
        return
    lowest, highest = int(x.min()), int(x.max())
    if lowest < np.iinfo(kept).min or highest > np.iinfo(kept).max:
        warn(
            f"An {x.dtype} input of shape {x.shape} holds a number of {max(-lowest, highest).bit_length()} bits, which "
            f"wraps around in JAX's {kept}. Pass it as a float, or set jax_enable_x64."
        )


def batch_axes(mesh: Mesh) -> tuple[str, ...]:
    return tuple(axis for axis in BATCH_AXES if axis in mesh.shape)


def batch_spec(mesh: Mesh) -> jax.P:
    return jax.P(batch_axes(mesh))


def batch_size(batch: PyTree) -> int:
    """The length of the longest leaf, or 0 if there is no leaf. Raises unless `batch` is fit for a step."""
    lengths: set[Any] = {getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(batch)}
    if () in lengths:
        name, leaf = next((name, x) for name, x in named_leaves({"batch": batch}) if not getattr(x, "shape", ()))
        raise ValueError(
            f"{name} is {leaf!r}, but every leaf of a batch must be an array with one row per example. "
            "Convert lists with np.asarray, and pass what is not per example as context=."
        )
    if lengths == {(0,)}:
        raise ValueError("The batch is empty, but a step needs at least one example. Skip empty batches.")
    return max(lengths, default=(0,))[0]


def batch_shards(mesh: Mesh) -> int:
    """Into how many equal shards the mesh splits a batch."""
    return devices_on(BATCH_AXES, mesh.shape)


def sharding_of_rows(mesh: Mesh, rows: int) -> NamedSharding:
    """The sharding of a batch's leaf with this many rows. If the devices do not divide them, each gets them all."""
    return NamedSharding(mesh, jax.P() if rows % batch_shards(mesh) or not rows else batch_spec(mesh))


def sent_to(mesh: Mesh, batch: PyTree) -> PyTree:
    """A batch that this process holds in full, on the devices."""
    return jax.tree.map(lambda x: to_devices(x, sharding_of_rows(mesh, x.shape[0])), batch)


def require_even(batch: PyTree) -> None:
    """Raises if a process's own `batch` cannot be joined with those of the others."""
    if is_uneven(batch):
        found = f"its leaves differ in length ({lengths})" if (lengths := describe_lengths(batch)) else "it has none"
        raise ValueError(
            f"The processes' batches are joined row by row, so a batch needs arrays of one length, but {found}. Give "
            "trainer.step the same global batch in every process. Or stack such batches on a new first dim, and map "
            "the loss over that dim with jax.vmap."
        )


def spec_of_results(mesh: Mesh, batch: PyTree) -> jax.P:
    """The spec for results with a row for each example of `batch`.

    They are sharded as a batch is, unless the rows do not divide, or each of several processes gave the whole batch and
    so expects to read all the results.
    """
    is_sharded = any(not x.is_fully_replicated for x in jax.tree.leaves(batch) if isinstance(x, jax.Array))
    may_shard = is_sharded or not mesh.is_multi_process
    return sharding_of_rows(mesh, batch_size(batch)).spec if may_shard and not is_uneven(batch) else jax.P()


def shards_by_process(mesh: Mesh) -> dict[int, tuple[int, ...]]:
    """For each process, which of the equal parts of a batch its devices hold."""
    held: dict[int, set[int]] = {}
    sizes = [mesh.shape[axis] for axis in batch_axes(mesh)]
    for position, device in np.ndenumerate(mesh.devices):
        shard = np.ravel_multi_index([position[mesh.axis_names.index(axis)] for axis in batch_axes(mesh)], sizes)
        held.setdefault(device.process_index, set()).add(int(shard))
    shards = {process: tuple(sorted(own)) for process, own in sorted(held.items())}
    readers = len(set(shards.values()))
    if jax.process_index() not in shards or {len(own) * readers for own in shards.values()} != {batch_shards(mesh)}:
        raise ValueError(
            f"The processes hold unequal or overlapping parts of a batch on the mesh {dict(mesh.shape)}. "
            "Give every process the same number of devices, or pass the global batch."
        )
    return shards


def data_shard(mesh: Mesh) -> tuple[int, int]:
    """`(index, count)` of the part of the data that this process reads. Processes with the same rows share an index."""
    shards = shards_by_process(mesh)
    distinct = sorted(set(shards.values()))
    return distinct.index(shards[jax.process_index()]), len(distinct)


def shard_batch(mesh: Mesh, batch: PyTree, local: bool) -> PyTree:
    # The check communicates. From a loader's thread, processes could run it and a step in different orders.
    if local and threading.current_thread() is threading.main_thread():
        _require_equal_shapes(mesh, batch)
    rows, readers = batch_size(batch), data_shard(mesh)[1] if local else 1
    if readers > 1:
        require_even(batch)
    if rows * readers % batch_shards(mesh) and not is_uneven(batch):
        size = f"{readers} x {rows}" if readers > 1 else rows
        shards = " x ".join(f"{axis}={mesh.shape[axis]}" for axis in batch_axes(mesh))
        raise ValueError(
            f"A batch of {size} examples does not divide by {shards}. "
            f"Use a multiple of {batch_shards(mesh)}, or give trainer.step the global batch, which it can pad."
        )
    if readers == 1:
        return sent_to(mesh, batch)
    return jax.tree.map(lambda x: from_own_rows(x, NamedSharding(mesh, batch_spec(mesh)), rows * readers), batch)


def _require_equal_shapes(mesh: Mesh, batch: PyTree) -> None:
    shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(batch)]
    rows = max((shape[0] for shape in shapes if shape), default=0)
    everyone = exchange(mesh, [rows, zlib.crc32(repr([tuple(shape) for shape in shapes]).encode())])
    if len(set(map(tuple, everyone.values()))) > 1:
        raise ValueError(
            f"shard_batch(local=True) needs the same shapes in every process, but they have "
            f"{[rows for rows, _ in everyone.values()]} rows, and this one has {shapes}. For unequal numbers of rows, "
            "use trainer.feed(batches), which masks what is missing."
        )


def checksum(batch: PyTree) -> int:
    """A CRC of the shapes and the contents of a batch that this process holds in full."""
    total = 0
    for leaf in jax.tree.leaves(batch):
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        total = zlib.crc32(array.tobytes(), zlib.crc32(repr(array.shape).encode(), total))
    return total
