"""Exchanges small amounts of data between the processes of a job.

All processes must make the same calls in the same order, even one that has met an error.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist._runtime.progress import note_call


def exchange(mesh: Mesh, numbers: Sequence[int]) -> dict[int, list[int]]:
    """An all-gather of unsigned 32-bit numbers, by process index. It waits for the devices' queued work."""
    if not mesh.is_multi_process:
        return {jax.process_index(): list(numbers)}
    note_call(mesh)
    own, by_device = np.array([numbers], np.uint32), NamedSharding(mesh, jax.P(mesh.axis_names))
    with jax.set_mesh(None):
        rows = jax.make_array_from_callback((mesh.size, len(numbers)), by_device, lambda _: own)
        everyone = np.asarray(_gather(mesh)(rows)).tolist()
    return dict(sorted(zip((device.process_index for device in mesh.devices.flat), everyone, strict=True)))


@functools.cache
def _gather(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, jax.P()))


def exchange_text(mesh: Mesh, text: str) -> dict[int, str]:
    """An all-gather of text, by process index."""
    data = text.encode()
    lengths = exchange(mesh, [len(data)])
    longest = max(length for (length,) in lengths.values())
    words = max(64, 2 ** (longest // 4).bit_length())  # a power of two, since each length compiles a program
    found = exchange(mesh, np.frombuffer(data.ljust(4 * words), np.uint32).tolist())
    return {process: np.array(x, np.uint32).tobytes()[: lengths[process][0]].decode() for process, x in found.items()}


T = TypeVar("T")


class DamagedError(ValueError):
    """A checkpoint cannot be read back as it was written."""


_ERRORS = (DamagedError, ValueError, TypeError, OSError)  # The other processes raise these with their own type.


def from_each(fn: Callable[[], T]) -> list[T]:
    """Runs `fn` in every process, and gives all their results, which must be JSON data. If one raises, all do."""
    if jax.process_count() == 1:
        return [fn()]
    job = Mesh(np.array(jax.devices()), ("all",))
    try:
        own = {"result": fn()}
    except Exception as error:
        kind = next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
        exchange_text(job, json.dumps({"error": str(error), "kind": kind}))
        raise
    answers = list(map(json.loads, exchange_text(job, json.dumps(own)).values()))
    for process, answer in enumerate(answers):
        if "error" in answer:
            raise _ERRORS[answer["kind"]](f"In process {process}: {answer['error']}")
    return [answer["result"] for answer in answers]


def from_first(fn: Callable[[], T]) -> T:
    """Runs `fn` in process 0 alone, and gives all processes its result or its error."""
    results: list[Any] = from_each(lambda: fn() if jax.process_index() == 0 else None)
    return results[0]
