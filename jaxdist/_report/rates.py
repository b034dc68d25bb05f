"""How fast devices and their links are: the rates at which a step's time is estimated.

An accelerator's rates are 80% of the peaks on its data sheet. For arithmetic and memory, that matches steps that were
timed on one H200. No other card, and no link between accelerators, has been timed.
"""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxdist._common.checks import check_choice, check_instance, check_number, check_positive
from jaxdist._plans.mesh import AXES

RATE_NAMES = "flops", "memory_bandwidth", "bandwidth", "network_bandwidth", "latency"  # those that a user can give


@dataclasses.dataclass(frozen=True)
class Rates:
    """What one device achieves in practice. A node is a machine of GPUs, a TPU slice, or a process of host devices.

    Attributes:
        source: Where the rates come from, in words that follow "at".
        flops: FLOPs per second in a large matmul, in half precision on an accelerator and in float32 on the host.
        memory_bandwidth: Bytes per second that it reads and writes, together.
        bandwidth: Bytes per second that it sends within a node.
        network_bandwidth: Bytes per second that it sends to other nodes.
        latency: Seconds that a collective takes however little it sends.
        launch: Seconds that any other operation takes however small it is.
        transpose_cost: The extra time to transpose a large array, as a multiple of the time to read it.
        peak_flops: The data sheet's FLOPs per second, or 0 if they are unknown.
        speeds: The rates of matmuls in `"float8"`, `"float16"`, `"bfloat16"`, `"float32"` or the `"highest"` precision,
            and of XLA's own `"float32 convolution"`, as multiples of `flops`. The default is 1.
        by_axis: Bytes per second along mesh axes for which the user has given them.
        largest_node: The most devices that a node can have.
    """

    source: str
    flops: float
    memory_bandwidth: float
    bandwidth: float
    network_bandwidth: float
    latency: float
    launch: float
    transpose_cost: float = 0
    peak_flops: float = 0
    speeds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    by_axis: Mapping[str, float] = dataclasses.field(default_factory=dict)
    largest_node: float = math.inf


class _DataSheet(NamedTuple):
    """The peaks of one device: dense half-precision TFLOP/s, and GB/s. A link's rate is for one direction."""

    flops: float
    memory: float
    link: float
    network: float  # of the adapter that such a device usually has
    speeds: Mapping[str, float]
    largest_node: float = 8


_VOLTA = {"bfloat16": 1 / 8, "float32": 1 / 8, "highest": 1 / 8}  # Only float16 runs on its tensor cores.
_AMPERE = {"float32": 1 / 2, "highest": 1 / 16}
_HOPPER = _AMPERE | {"float8": 2}
_ADA = _HOPPER | {"highest": 1 / 4}
_TPU = {"highest": 1 / 6}  # By default it rounds float32 operands to bfloat16.

# The first name that occurs in `device.device_kind` counts. A TPU sends along both directions of a ring at once.
_DATA_SHEETS = {
    "T4": _DataSheet(65, 320, 16, 4, _VOLTA),
    "V100": _DataSheet(125, 900, 150, 6, _VOLTA, 16),
    "A10": _DataSheet(125, 600, 32, 6, _AMPERE | {"highest": 1 / 4}),
    "A100-SXM4-40GB": _DataSheet(312, 1555, 300, 25, _AMPERE, 16),
    "A100-PCIE-40GB": _DataSheet(312, 1555, 32, 12, _AMPERE),
    "A100 80GB PCIe": _DataSheet(312, 1935, 32, 12, _AMPERE),
    "A100": _DataSheet(312, 2039, 300, 25, _AMPERE),
    "L4": _DataSheet(121, 300, 32, 6, _ADA),
    "L40S": _DataSheet(362, 864, 32, 12, _ADA),
    "H100 PCIe": _DataSheet(756, 2000, 64, 25, _HOPPER),
    "H100": _DataSheet(989, 3350, 450, 50, _HOPPER),
    "H200": _DataSheet(989, 4800, 450, 50, _HOPPER),
    "B200": _DataSheet(2250, 8000, 900, 50, _HOPPER | {"highest": 1 / 30}),
    "GB200": _DataSheet(2500, 8000, 900, 50, _HOPPER | {"highest": 1 / 30}, 72),
    "TPU v4": _DataSheet(275, 1200, 90, 6, _TPU, math.inf),
    "TPU v5 lite": _DataSheet(197, 820, 90, 3, _TPU, math.inf),
    "TPU v5p?": _DataSheet(459, 2765, 180, 6, _TPU, math.inf),
    "TPU v6 lite": _DataSheet(918, 1640, 180, 12, _TPU, math.inf),
    "TPU7x": _DataSheet(1155, 3700, 90, 6, _TPU | {"float8": 2}, math.inf),
}
_UNKNOWN = _DataSheet(300, 2000, 125, 12, _AMPERE, math.inf)
_SHARE_OF_PEAKS = 0.8
ATTENTION_SPEED = 0.7  # of a fused attention kernel, as a multiple of `Rates.flops`
HOST_BANDWIDTH = 2.5e10  # bytes per second between an accelerator and its host's memory, over PCIe


def _accelerator_rates(kind: str) -> Rates:
    is_whole = "MIG" not in kind
    sheet = next((x for name, x in _DATA_SHEETS.items() if is_whole and re.search(rf"\b{name}\b", kind)), _UNKNOWN)
    return Rates(
        source=f"guessed rates, as those of {kind} are unknown" if sheet is _UNKNOWN else f"the usual rates of {kind}",
        flops=_SHARE_OF_PEAKS * sheet.flops * 1e12,
        memory_bandwidth=_SHARE_OF_PEAKS * sheet.memory * 1e9,
        bandwidth=_SHARE_OF_PEAKS * sheet.link * 1e9,
        network_bandwidth=_SHARE_OF_PEAKS * sheet.network * 1e9,
        latency=2e-5,
        launch=3e-6,
        peak_flops=0 if sheet is _UNKNOWN else sheet.flops * 1e12,
        speeds=sheet.speeds,
        largest_node=sheet.largest_node,
    )


def _host_rates(devices: Sequence[Any]) -> Rates:
    """The rates of one core, fitted to the steps of `benchmarks/step_time.py`, times the cores of each device."""
    if len({device.process_index for device in devices}) > 1:
        cores = 1.0  # All processes must arrive at the same estimate, whatever their own machines have.
    else:
        available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(available / len(devices), 4)  # Few operations keep more cores busy.
    return Rates(
        source="the usual rates of host devices",
        flops=1.2e11 * cores,
        memory_bandwidth=1.5e10 * cores,
        bandwidth=3.5e9 * cores,
        network_bandwidth=1e9,
        latency=4e-5 / min(cores, 1),
        launch=4e-6 / min(cores, 1),
        transpose_cost=13,
        speeds={"float32 convolution": 1 / 4},
    )


def rates_for(devices: Sequence[Any], given: Mapping[str, Any] | None = None) -> Rates:
    """The usual rates of these devices, except for those that are `given` and not None."""
    if given is not None:
        check_instance("rates", given, Mapping, '{"flops": 7e14}')
    changes: dict[str, Any] = {}
    for name, rate in (given or {}).items():
        check_choice("a key of rates", name, RATE_NAMES)
        if rate is None:
            continue
        if name == "bandwidth" and isinstance(rate, Mapping):
            for axis, along_axis in rate.items():
                check_choice("bandwidth's axis", axis, AXES)
                check_positive("bandwidth", along_axis)
            name, rate = "by_axis", dict(rate)
        elif name == "latency":
            check_number("latency", rate, lambda x: 0 <= x < math.inf, "seconds, finite and not negative")
        else:
            check_positive(name, rate)
        changes[name] = rate
    if "bandwidth" in changes:
        changes.setdefault("network_bandwidth", changes["bandwidth"])

    usual = _host_rates(devices) if devices[0].platform == "cpu" else _accelerator_rates(devices[0].device_kind)
    if devices[0].platform == "cpu" and "memory_bandwidth" in changes:
        # Host devices may stand in for much faster ones, which would not be this slow to start an operation.
        changes["launch"] = usual.launch * min(usual.memory_bandwidth / changes["memory_bandwidth"], 1)
    if changes:
        has_both = {"flops", "memory_bandwidth"} <= changes.keys()
        changes["source"] = "the given rates" if has_both else f"the given rates, and otherwise {usual.source}"
    return dataclasses.replace(usual, **changes)


class Links:
    """The time that collectives take on one mesh."""

    def __init__(self, mesh: Mesh, rates: Rates) -> None:
        self._rates, self._axes = rates, mesh.axis_names
        self._nodes = np.reshape(_nodes_of(list(mesh.devices.flat), rates.largest_node), mesh.devices.shape)

    def nodes_along(self, axes: Sequence[str]) -> int:
        """The most nodes that a group of devices along these axes spans."""
        dims = [self._axes.index(axis) for axis in axes]
        size = math.prod(self._nodes.shape[dim] for dim in dims)
        groups = np.moveaxis(self._nodes, dims, range(len(dims))).reshape(size, -1).T
        return max(len(set(group)) for group in groups.tolist())

    def seconds(self, kind: str, axes: Sequence[str], devices: int, sent: float) -> float:
        """The time of one collective among `devices` along `axes`, in which each sends `sent` bytes."""
        rates = self._rates
        bandwidths = [rates.by_axis[axis] for axis in axes if axis in rates.by_axis]
        if others := [axis for axis in axes if axis not in rates.by_axis]:
            bandwidths.append(self._bandwidth(kind, devices, self.nodes_along(others)))
        return rates.latency + sent / min(bandwidths)

    def _bandwidth(self, kind: str, devices: int, nodes: int) -> float:
        rates, neighbours = self._rates, max(devices / nodes, 1)  # the group's devices in one node
        if nodes == 1:
            return rates.bandwidth
        if kind in ("all-reduce", "all-gather", "reduce-scatter"):
            # A ring leaves each node only once, and parallel rings leave it through different devices' adapters.
            return min(rates.bandwidth, rates.network_bandwidth * neighbours)
        if kind.endswith("all-to-all"):
            share_that_leaves = (devices - neighbours) / (devices - 1)
            return min(rates.bandwidth, rates.network_bandwidth / share_that_leaves)
        return rates.network_bandwidth


def nodes_of(devices: Sequence[Any]) -> list[int]:
    """A number for each device, which is the same for the devices of one node."""
    return _nodes_of(devices, rates_for(devices).largest_node)


def _nodes_of(devices: Sequence[Any], largest_node: float) -> list[int]:
    slices = [getattr(device, "slice_index", 0) for device in devices]  # JAX gives the GPUs of a machine one index.
    # The GPUs of a topology that is only compiled for all have the same index, and each machine is a process.
    if devices[0].platform == "cpu" or max(collections.Counter(slices).values()) > largest_node:
        return [device.process_index for device in devices]
    return slices
