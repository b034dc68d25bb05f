"""How the processes of a mesh tell each other a few numbers. All must make the same calls in the same order."""

import functools
import zlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist._common.trees import PyTree
from jaxdist._runtime.progress import note_call


def exchange(mesh: Mesh, numbers: Sequence[int]) -> dict[int, list[int]]:
    """By process, the unsigned 32-bit numbers that it gave. It waits for the work that the devices have been given."""
    if not mesh.is_multi_process:
        return {jax.process_index(): list(numbers)}
    note_call(mesh)
    own, by_device = np.array([numbers], np.uint32), NamedSharding(mesh, jax.P(mesh.axis_names))
    with jax.set_mesh(None):
        rows = jax.make_array_from_callback((mesh.size, len(numbers)), by_device, lambda _: own)
        everyone = np.asarray(_gather(mesh)(rows)).tolist()
    return dict(sorted(zip((device.process_index for device in mesh.devices.flat), everyone, strict=True)))


def text_from(mesh: Mesh, sender: int, text: str) -> str:
    """The `text` of process `sender`."""
    length = exchange(mesh, [len(text)])[sender][0]
    characters = [ord(c) for c in text] if jax.process_index() == sender else [0] * length
    return "".join(map(chr, exchange(mesh, characters)[sender]))


def checksum(batch: PyTree) -> int:
    """Of the shapes and the contents of arrays that this process holds."""
    total = 0
    for leaf in jax.tree.leaves(batch):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) if isinstance(leaf, jax.Array) else False
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        total = zlib.crc32(array.tobytes(), zlib.crc32(repr(array.shape).encode(), total))
    return total


@functools.cache
def _gather(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, jax.P()))
