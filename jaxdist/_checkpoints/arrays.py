"""Converts between a state's leaves and the plain arrays on disk, and computes their checksums.

The checksums do not depend on how an array is sharded. Orbax notices a missing file, but not a changed byte.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, Sharding

from jaxdist._checkpoints.manifest import SavedLeaf, StateManifest
from jaxdist._common.trees import is_offloaded, on_device
from jaxdist._runtime.exchange import DamagedError, exchange

if TYPE_CHECKING:
    from jaxdist._checkpoints.store import Store


def checksums(arrays: Mapping[int, jax.Array]) -> dict[int, int]:
    with jax.set_mesh(None):
        sums = jax.jit(_checksums)({index: x for index, x in arrays.items() if not is_offloaded(x)})
        for index in sorted(arrays.keys() - sums.keys()):  # These may not all fit on the device at once.
            sums[index] = jax.jit(_checksum)(on_device(arrays[index])).block_until_ready()
        sums = jax.device_get(sums)
    return {index: int(checksum) for index, checksum in sums.items()}


def _checksums(arrays: dict[int, jax.Array]) -> dict[int, jax.Array]:
    return jax.tree.map(_checksum, arrays)


def _checksum(x: jax.Array) -> jax.Array:
    """The sum, modulo 2**32, of each word mixed with its position. Part of the format: it must never change."""
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], axis=-1)
    if x.dtype != bool:
        x = lax.bitcast_convert_type(x, jnp.dtype(f"uint{min(jax.dtypes.itemsize_bits(x.dtype), 32)}"))
    position = jnp.zeros((), jnp.uint32)
    for dim, size in enumerate(x.shape):  # Flattening would gather a sharded array.
        position = position * jnp.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, x.shape, dim)
    # Each step is invertible, so a change to one word always changes the sum.
    mixed = (x.astype(jnp.uint32) ^ position * jnp.uint32(0x9E3779B1)) * jnp.uint32(0x85EBCA6B)
    return _sum(mixed ^ (mixed >> 15))


def _sum(words: jax.Array) -> jax.Array:
    """The sum of `words`, modulo 2**32, taken as a pair of sums over their low and high bits.

    On CPU, XLA stores all the terms of a plain sum before adding them. For a pair of sums it stores none.
    """
    halves = words & 0xFFFF, words & jnp.uint32(0xFFFF0000)
    zeros = jnp.uint32(0), jnp.uint32(0)
    low, high = lax.reduce(halves, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), tuple(range(words.ndim)))
    return low + high


def prepare(leaves: Sequence[SavedLeaf], values: Sequence[Any]) -> tuple[list[SavedLeaf], dict[int, jax.Array]]:
    """The leaves with all that is needed to read them back, and the arrays to write, by index."""
    leaves, stored = list(leaves), {}
    for index, (leaf, value) in enumerate(zip(leaves, values, strict=True)):
        x = value if isinstance(value, jax.Array) else jnp.asarray(value)
        if x.is_deleted():
            raise ValueError(f"{leaf.name} has been donated to a step. Save the state that trainer.step returned.")
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            leaves[index] = dataclasses.replace(leaf, key_impl=str(jax.random.key_impl(x)))
            x = jax.random.key_data(x)
        if x.size:
            stored[index] = x
    for index, checksum in checksums(stored).items():
        leaves[index] = dataclasses.replace(leaves[index], checksum=checksum)
    return leaves, stored


def read(store: "Store", manifest: StateManifest, shardings: Mapping[int, Sharding]) -> dict[int, jax.Array]:
    """The leaves with these indices, in the shapes in which they were saved."""
    shapes = {index: _on_disk(manifest, index, sharding) for index, sharding in shardings.items()}
    by_number = {manifest.first + index: shape for index, shape in shapes.items() if shape.size}
    with _failing_together(shardings.values(), manifest.step), store.reading(manifest.step):
        found = {number - manifest.first: x for number, x in store.read_arrays(manifest.step, by_number).items()}
    sums = checksums(found)
    with store.reading(manifest.step):
        for index, checksum in sums.items():
            if checksum != manifest.leaves[index].checksum:
                raise ValueError(f"{manifest.leaves[index].name} does not match its checksum")
    for index, shape in shapes.items():
        if not shape.size:
            found[index] = jax.make_array_from_callback(
                shape.shape, shape.sharding, np.zeros(shape.shape, shape.dtype).__getitem__
            )
        if impl := manifest.leaves[index].key_impl:
            found[index] = jax.random.wrap_key_data(found[index], impl=impl)
    return found


@contextlib.contextmanager
def _failing_together(shardings: Iterable[Sharding], step: int) -> Iterator[None]:
    """Raises in all processes if the block raises in any.

    Each process reads its own shards. If only one raised, the others would wait for it in the checksums' collectives.
    """
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings if not sharding.is_fully_addressable)
    if not isinstance(mesh := next(meshes, None), Mesh):
        yield
        return
    try:
        yield
    except Exception as error:
        exchange(mesh, [True, isinstance(error, DamagedError)])
        raise
    for process, (has_failed, is_damage) in exchange(mesh, [False, False]).items():
        if has_failed:
            kind, what = (DamagedError, "is damaged") if is_damage else (OSError, "cannot be read")
            raise kind(f"The checkpoint of step {step} {what} in the part of process {process}.")


def sharding_of(x: Any) -> Sharding:
    """Where `x` lives. For a leaf that names no devices, such as a bare shape, this process's first device."""
    sharding = getattr(x, "sharding", None)
    if sharding is None or isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return sharding


def _on_disk(manifest: StateManifest, index: int, sharding: Sharding) -> jax.ShapeDtypeStruct:
    """The shape and dtype in which a leaf is stored, with `sharding`."""
    leaf = manifest.leaves[index]
    shape = (manifest.replicas, *leaf.shape) if leaf.per_replica else tuple(leaf.shape)
    if leaf.key_impl:
        data = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=leaf.key_impl)))
        return jax.ShapeDtypeStruct(shape + data.shape, data.dtype, sharding=sharding)
    if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise ValueError(f"{leaf.name} is saved as {leaf}, which JAX would round. Set jax_enable_x64 to open it.")
    return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)
