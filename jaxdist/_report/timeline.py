"""Estimates a step's time by walking its compiled program, whose instructions stand in the order in which they run.

A device computes one operation at a time, which takes the time of its FLOPs plus that of its memory traffic. Its links
carry one collective at a time. The compiler writes a collective that it overlaps as a start and an end: the device
computes on in between, and waits at the end for whatever has not arrived.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxdist._report.hlo import Computation, Instruction, parse
from jaxdist._report.rates import ATTENTION_SPEED, HOST_BANDWIDTH, Links, Rates
from jaxdist._report.traffic import TrafficReader, is_collective
from jaxdist._report.work import WorkReader

# The rows of a timeline. The device is always computing or waiting, while a link may be idle.
DEVICE, WITHIN_NODES, BETWEEN_NODES, TO_HOST = "device", "within nodes", "between nodes", "to the host"
MATMULS, ATTENTION, OTHER_OPERATIONS = "matmuls", "fused attention", "other operations"
_ON_HOST = "S(5)"  # how the layout of an array says that it is in the host's memory


class Activity(NamedTuple):
    """What a row of the timeline does. For a link and for a wait, `name` is such as `"all-gather over fsdp"`."""

    row: str
    name: str
    is_wait: bool = False


class _Span(NamedTuple):
    activity: Activity
    start: float
    seconds: float


class _Repeat(NamedTuple):
    """A called computation. `times` is below 1 for a branch that only some steps take."""

    body: "Timeline"
    start: float
    times: float


@dataclasses.dataclass(repr=False)
class Timeline:
    """What one device and its links do during a computation.

    Attributes:
        seconds: How long the computation takes.
        totals: The seconds of each activity.
        flops: The FLOPs that were found in it.
    """

    seconds: float = 0
    totals: dict[Activity, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    flops: float = 0
    _spans: list[_Span] = dataclasses.field(default_factory=list)
    _repeats: list[_Repeat] = dataclasses.field(default_factory=list)

    @property
    def exposed_seconds(self) -> float:
        return sum(seconds for activity, seconds in self.totals.items() if activity.is_wait)

    def spend(self, activity: Activity, seconds: float) -> None:
        """Appends an activity of the device."""
        self.record(activity, self.seconds, seconds)
        self.seconds += max(seconds, 0)

    def record(self, activity: Activity, start: float, seconds: float) -> None:
        if seconds > 0:
            self._spans.append(_Span(activity, start, seconds))
            self.totals[activity] += seconds

    def repeat(self, body: "Timeline", times: float) -> None:
        if times and body.seconds:
            self._repeats.append(_Repeat(body, self.seconds, times))
            self.seconds += times * body.seconds
            self.flops += times * body.flops
            for activity, seconds in body.totals.items():
                self.totals[activity] += times * seconds

    def totals_until(self, moments: np.ndarray) -> Mapping[Activity, np.ndarray]:
        """The seconds of each activity before each of these moments. Loops are not unrolled, so any length will do."""
        totals = {activity: np.zeros(len(moments)) for activity in self.totals}
        for activity, start, seconds in self._spans:
            totals[activity] += np.clip(moments - start, 0, seconds)
        for body, start, times in self._repeats:
            scale = min(times, 1)  # A rare branch is squeezed to its average length.
            runs, rest = np.divmod(np.clip(moments - start, 0, times * body.seconds) / scale, body.seconds)
            for activity, partly in body.totals_until(rest).items():
                totals[activity] += scale * (runs * body.totals[activity] + partly)
        return totals


def read_timeline(text: str, mesh: Mesh, rates: Rates) -> tuple[Timeline, tuple[str, ...]]:
    """The timeline of a compiled program, and a sentence for each part whose arithmetic is left out or guessed."""
    walker = _Walker(text, mesh, rates)
    timeline, _ = walker.walk(walker.program.entry, period=1, busy_for={})
    return timeline, tuple(dict.fromkeys(walker.work.unread))


class _Transfer(NamedTuple):
    """A collective, or a copy to or from the host."""

    activity: Activity
    seconds: float
    chain: str | None = None


class _Walker:
    def __init__(self, text: str, mesh: Mesh, rates: Rates) -> None:
        self._has_queue_for_each_link = "COLLECTIVE_COMMUNICATION_DOMAIN_SCALE_UP_FABRIC" in text
        self.program, self.rates, self.links = parse(text), rates, Links(mesh, rates)
        self.work = WorkReader(self.program)
        self.traffic = TrafficReader(self.program, mesh.shape, list(mesh.devices.flat))

    def walk(self, name: str, period: int, busy_for: Mapping[str, float]) -> tuple[Timeline, dict[str, float]]:
        """The timeline of a computation that runs on one step in `period`.

        `busy_for` says how much longer each queue of transfers is busy at its start. The second result says the same
        for its end.
        """
        scope, timeline = self.program.computations[name], Timeline()
        free_at = collections.defaultdict(float, busy_for)
        transfers = {key: list(self._transfers(op, name)) for key, op in scope.items()}
        # A TPU writes a copy of a collective into each fusion that overlaps it. It runs from the first to the last.
        last_of_chain = {transfer.chain: key for key, found in transfers.items() for transfer in found}
        under_way: dict[str, list[tuple[Activity, float]]] = collections.defaultdict(list)  # by where they are awaited
        started_chains: set[str | None] = set()

        for key, op in scope.items():
            if op.opcode in ("while", "call", "conditional"):
                self._call(op, name, period, timeline, free_at)
                continue
            for activity, seconds, chain in transfers[key]:
                if chain is None or chain not in started_chains:
                    started_chains.add(chain)
                    start = max(timeline.seconds, free_at[self._queue(activity)])
                    timeline.record(activity, start, seconds)
                    free_at[self._queue(activity)] = start + seconds
                    under_way[last_of_chain[chain] if chain else key].append((activity, start + seconds))
            is_only_a_transfer = is_collective(op) or any(transfer.chain is None for transfer in transfers[key])
            if op.opcode.endswith(("-update", "-done")):
                under_way[key] += under_way.pop(op.operands[0], [])
            elif not is_only_a_transfer:
                self._compute(op, scope, timeline)
            if not _returns_at_once(op):
                for activity, end in under_way.pop(key, []):
                    timeline.spend(Activity(DEVICE, activity.name, is_wait=True), end - timeline.seconds)
        return timeline, {queue: end - timeline.seconds for queue, end in free_at.items() if end > timeline.seconds}

    def _call(self, op: Instruction, caller: str, period: int, timeline: Timeline, free_at: dict[str, float]) -> None:
        """Appends a loop, a call or the slowest branch of a conditional to `timeline`, and updates `free_at`."""

        def append(callees: list[str], times: float, period: int) -> None:
            busy_for = {queue: end - timeline.seconds for queue, end in free_at.items() if end > timeline.seconds}
            walks = [self.walk(callee, period, busy_for) for callee in callees]
            body, busy_for = max(walks, key=lambda walk: walk[0].seconds)
            timeline.repeat(body, times)
            for queue in {self._queue(activity) for activity in body.totals if activity.row != DEVICE}:
                free_at[queue] = timeline.seconds + busy_for.get(queue, 0)

        if op.opcode == "conditional":
            branch_period = max(period, op.period)
            append(op.callees, period / branch_period, branch_period)
            return
        trips = self.work.trips(op, caller)
        # Only the first trip is held up by transfers that began before the loop.
        is_held_up = any(end > timeline.seconds for end in free_at.values())
        for times in (1, trips - 1) if is_held_up and trips > 1 else (trips,):
            for callee in op.callees if times else ():
                append([callee], times, period)

    def _queue(self, transfer: Activity) -> str:
        """The queue of a transfer. Those in the same queue run one after another."""
        return transfer.row if transfer.row == TO_HOST or self._has_queue_for_each_link else "collectives"

    def _transfers(self, op: Instruction, computation: str) -> Iterator[_Transfer]:
        """The transfers that an instruction starts, which may be inside a fusion."""
        if is_collective(op):
            for found in self.traffic.read(op, computation):
                row = BETWEEN_NODES if self.links.nodes_along(found.axes) > 1 else WITHIN_NODES
                seconds = self.links.seconds(found.kind, found.axes, found.devices, found.bytes_per_step)
                yield _Transfer(Activity(row, f"{found.kind} over {' x '.join(found.axes)}"), seconds, op.chain)
        elif op.opcode.endswith("-start") and _ON_HOST in op.result:
            size = min((x.bytes for x in op.buffers if x.shape), default=0)  # It may be a slice of a larger array.
            yield _Transfer(Activity(TO_HOST, "copies to and from the host"), size / HOST_BANDWIDTH)
        elif op.opcode not in ("while", "call", "conditional"):
            for callee in op.callees:
                for inner in self.program.computations[callee].values():
                    yield from self._transfers(inner, callee)

    def _compute(self, op: Instruction, scope: Computation, timeline: Timeline) -> None:
        work, rates = self.work.operation(op, scope), self.rates
        if not (work.bytes or work.flops):
            return
        arithmetic = sum(flops / rates.speeds.get(dtype, 1) for dtype, flops in work.flops.items())
        arithmetic += work.attention_flops / ATTENTION_SPEED
        is_attention = work.attention_flops or (op.opcode == "custom-call" and "attention<" in op.source)
        name = ATTENTION if is_attention else MATMULS if work.flops else OTHER_OPERATIONS
        traffic = work.bytes + rates.transpose_cost * work.transposed
        seconds = arithmetic / rates.flops + traffic / rates.memory_bandwidth
        timeline.spend(Activity(DEVICE, name), rates.launch + seconds)
        timeline.flops += sum(work.flops.values()) + work.attention_flops


def _returns_at_once(op: Instruction) -> bool:
    """Whether the device goes on while the transfers of `op` are under way."""
    is_asynchronous = op.opcode.endswith(("-start", "-update")) or op.opcode == "send"
    return is_asynchronous and '"is_sync":true' not in op.attributes
