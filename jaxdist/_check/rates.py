"""Measures the rates of the devices and their links, in the form that `trainer.report` and `auto_plan` take."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxdist._plans.gpus import lacks_bfloat16
from jaxdist._report.rates import nodes_of
from jaxdist._report.traffic import RING_FACTORS

_REPEATS = 8  # within one program, so that the time to call it does not count


def fastest_dtype() -> str:
    """The type in which these devices are meant to multiply."""
    if jax.default_backend() == "cpu":
        return "float32"
    return "float16" if lacks_bfloat16(jax.devices()[0]) else "bfloat16"


def shortest_seconds(fn: Callable[[], Any]) -> float:
    """The shortest time of a few runs. The first one includes compiling."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(fn())
        times.append(time.perf_counter() - start)
    return min(times)


def measured_rates() -> dict[str, float]:
    """The rates of one device while all are at work, since they may share cores, memory or links.

    Every process must call it. A link's rate is left out if there is no such link.
    """
    is_host, devices = jax.default_backend() == "cpu", _by_node(jax.devices())
    size, floats = (512, 2**22) if is_host else (8192, 2**27)
    seconds = functools.partial(_seconds_of, Mesh(devices, ("nodes", "neighbours")))

    def matrix(key: jax.Array) -> jax.Array:
        """Random numbers, on which a GPU runs slower than on zeros. Their powers neither overflow nor vanish."""
        return jax.random.normal(key, (size, size), fastest_dtype()) / size**0.5

    def vector(length: int) -> Callable[[jax.Array], jax.Array]:
        return lambda key: jnp.zeros(length) + jax.random.uniform(key)

    rates = {"flops": 2 * size**3 / seconds(matrix, lambda x, first: x @ first)}
    # An activation function and a residual connection read two arrays and write one. A bare copy would flatter a CPU.
    rates["memory_bandwidth"] = 3 * 4 * floats / seconds(vector(floats), lambda x, first: jnp.tanh(x) + first)
    for name, axis, count in zip(
        ("network_bandwidth", "bandwidth"), ("nodes", "neighbours"), devices.shape, strict=True
    ):
        if count > 1:
            sent = RING_FACTORS["all-reduce"](count) * 4 * (floats // 4)
            rates[name] = sent / seconds(vector(floats // 4), lambda x, _, axis=axis: lax.pmax(x, axis))
    if devices.size > 1:
        rates["latency"] = seconds(vector(1), lambda x, _: lax.pmax(x, ("nodes", "neighbours")))
    return {name: float(f"{rate:.2g}") for name, rate in sorted(rates.items())}


def _by_node(devices: Sequence[Any]) -> np.ndarray:
    """The devices as `[nodes, devices of a node]`. If the nodes differ in size, each device counts as a node."""
    nodes = nodes_of(devices)
    rows = [[device for device, own in zip(devices, nodes, strict=True) if own == node] for node in sorted(set(nodes))]
    return np.array(rows) if len(set(map(len, rows))) == 1 else np.array(devices)[:, None]


def _seconds_of(mesh: Mesh, make: Callable[[jax.Array], jax.Array], operation: Callable[..., jax.Array]) -> float:
    """The time of `x = operation(x, first)` on all devices at once. `x` starts as `first`, which is `make(key)`."""
    spec = jax.P(mesh.axis_names)
    on_each = functools.partial(jax.shard_map, mesh=mesh, out_specs=spec, check_vma=False)
    first = jax.jit(on_each(lambda: make(jax.random.key(0)), in_specs=()))()

    def repeated(first: jax.Array, times: jax.Array) -> jax.Array:
        return lax.fori_loop(0, times, lambda _, x: operation(x, first), first)

    run = jax.jit(on_each(repeated, in_specs=(spec, jax.P())))
    few, many = (shortest_seconds(functools.partial(run, first, times)) for times in (1, 1 + _REPEATS))
    return max(many - few, many / (2 * _REPEATS)) / _REPEATS  # Noise may hide the difference, but not make it negative.
