"""What a compiled program sends: its collectives, how often each runs, and their bytes under the ring algorithms.

In a job of several TPU slices, every slice runs the same program, and its collectives number only the devices of that
slice. Traffic between slices shows as a `send` to the host, whose attributes name the collective and the ids of the
devices that take part.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdist._analysis.kernel_calls import USUAL_ROWS
from jaxdist._report.hlo import Buffer, HloModule, Instruction, count_trips, parse

_KINDS_ACROSS_SLICES = {
    "ALL_REDUCE": "all-reduce",
    "ALL_GATHER": "all-gather",
    "REDUCE_SCATTER": "reduce-scatter",
    "ALL_TO_ALL": "all-to-all",
    "ONE_TO_ONE": "collective-permute",
}
_IDS_PER_SLICE = 100_000  # device 3 of the slice that is numbered 2 has the id 200003


def _is_across_slices(op: Instruction) -> bool:
    return "_xla_megascale_transfer_type=" in op.attributes


def _read_across_slices(send: Instruction, devices: Sequence[Any]) -> tuple[str, list[list[int]]]:
    """The kind of collective that a `send` stands for, and its groups as positions in `devices`."""
    transfer = send.find(r'_xla_megascale_transfer_type="?(\w+)') or ""
    if transfer not in _KINDS_ACROSS_SLICES:
        raise NotImplementedError(f"{transfer} is an unknown kind of transfer between slices")
    positions = {device.id: position for position, device in enumerate(devices)}
    groups = _device_ids(send)
    if not groups or any(device_id not in positions for group in groups for device_id in group):
        raise NotImplementedError("the devices that it names in other slices could not be found in the mesh")
    return _KINDS_ACROSS_SLICES[transfer], [[positions[device_id] for device_id in group] for group in groups]


def _first_slice(devices: Sequence[Any], size: int) -> list[int]:
    """The positions in `devices` of one slice, in the order in which its program numbers them."""
    slices = [getattr(device, "slice_index", 0) for device in devices]
    positions = [position for position, index in enumerate(slices) if index == slices[0]]
    if len(positions) != size:
        raise NotImplementedError(f"the program is for {size} devices, which are neither the mesh nor a slice of it")
    return positions


def _device_ids(send: Instruction) -> list[list[int]]:
    # In "{1,2}x{0:3}", each of the devices 0 to 3 talks to the same device of the slices 1 and 2.
    if match := re.search(r'_xla_megascale_target="\{([\d,]+)\}x\{(\d+):(\d+)\}"', send.attributes):
        slices, first, last = list(map(int, match[1].split(","))), int(match[2]), int(match[3])
        return [[number * _IDS_PER_SLICE + device for number in slices] for device in range(first, last + 1)]
    # Otherwise they are listed, as groups {{1,2},{3,4}} or as pairs {{1->2},{2->1}}.
    listed = send.find(r'_xla_megascale_target="?\{(\{[\d,{}>-]*\})\}') or ""
    return [list(map(int, re.findall(r"\d+", group))) for group in re.findall(r"\{(.*?)\}", listed)]


# What each of n devices sends under a ring algorithm, as a multiple of its own input.
RING_FACTORS: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "collective-broadcast": lambda n: 1,
    "send": lambda n: 1,
}
# Signs that an instruction of any other kind communicates. The last two are those of a Pallas kernel.
_COMMUNICATES = re.compile(
    r'\b(replica_groups|source_target_pairs|channel_id)=|"has_communication":true|"remote_bytes_transferred":"[1-9]'
)


def is_collective(op: Instruction) -> bool:
    """Whether `op` is a collective, or the start of an asynchronous one."""
    return op.opcode.removesuffix("-start") in RING_FACTORS


@dataclasses.dataclass(frozen=True)
class Collective:
    """One communicating instruction of a compiled program.

    Attributes:
        kind: XLA's name for it, such as `"all-reduce"`.
        axes: The mesh axes along which it moves data.
        devices: How many devices talk in each group.
        dtype: The type on the wire. Compressors send integers.
        shapes: The arrays that one device puts in. XLA merges neighbouring collectives, so there may be several.
        bytes: The total size of those arrays.
        trips: How often the loops around it run it, or None if a loop's length is known only at run time.
        period: It runs on one step in this many.
        source: The path of the JAX operation that it came from.
        senders: For a permute, the positions in the flattened mesh that send. In any other collective, all do.
    """

    kind: str
    axes: tuple[str, ...]
    devices: int
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    bytes: int
    trips: int | None
    period: int
    source: str
    senders: frozenset[int] | None = None

    @property
    def calls_per_step(self) -> float:
        """How often it runs per step, on average. Within a loop of unknown length it is counted once."""
        return (1 if self.trips is None else self.trips) / self.period

    @property
    def bytes_per_step(self) -> float:
        """The bytes that each sender sends for it per step, on average."""
        return RING_FACTORS[self.kind](self.devices) * self.bytes * self.calls_per_step


def sent_by_busiest_device(collectives: Sequence[Collective]) -> float:
    """The bytes that the busiest device sends per step, on average."""
    by_sender: dict[int, float] = collections.defaultdict(float)
    for collective in collectives:
        for sender in collective.senders or ():
            by_sender[sender] += collective.bytes_per_step
    by_all = sum(collective.bytes_per_step for collective in collectives if collective.senders is None)
    return by_all + max(by_sender.values(), default=0)


class Traffic(NamedTuple):
    collectives: tuple[Collective, ...]
    unread: tuple[str, ...]  # a sentence for each part that is left out or guessed


def read_traffic(text: str, mesh: Mapping[str, int], devices: Sequence[Any] = ()) -> Traffic:
    """The collectives in the text of a compiled program.

    Args:
        mesh: The sizes of the axes of the mesh that it runs on.
        devices: The devices of the flattened mesh. They are needed only if they are in several TPU slices.
    """
    reader = TrafficReader(parse(text), mesh, devices)
    collectives = tuple(reader.visit(reader.program.entry, trips=1, period=1))
    return Traffic(collectives, tuple(dict.fromkeys(reader.unread)))


class TrafficReader:
    def __init__(self, program: HloModule, mesh: Mapping[str, int], devices: Sequence[Any]) -> None:
        self.program, self.mesh, self.devices = program, mesh, devices
        self.unread = list(self.program.unread)
        self.chains: set[str] = set()

    def visit(self, name: str, trips: int | None, period: int) -> Iterator[Collective]:
        """The collectives of a computation that runs `trips` times, on one step in `period`."""
        for op in self.program.computations[name].values():
            if is_collective(op):
                if op.chain not in self.chains:
                    yield from self.read(op, name, trips, period)
                if op.chain is not None:
                    self.chains.add(op.chain)
            elif op.opcode == "while":
                length = count_trips(self.program, name, op)
                for callee in op.callees if length != 0 else ():
                    yield from self.visit(callee, None if trips is None or length is None else trips * length, period)
            elif op.opcode == "conditional":
                # One branch runs, so count the one that sends most.
                branches = [list(self.visit(callee, trips, max(period, op.period))) for callee in op.callees]
                yield from max(branches, key=lambda branch: sum(c.bytes_per_step for c in branch))
            else:
                is_counted_elsewhere = op.opcode == "recv" or op.opcode.endswith(("-update", "-done"))
                if _COMMUNICATES.search(op.attributes) and not is_counted_elsewhere:
                    self.unread.append(f"The traffic of {op.label} is left out: it communicates in an unknown way.")
                for callee in op.callees:
                    yield from self.visit(callee, trips, period)

    def read(self, op: Instruction, computation: str, trips: int | None = 1, period: int = 1) -> Iterator[Collective]:
        """The collective that `op` is, or nothing if it sends nothing or cannot be read."""
        try:
            yield from self._collective(op, computation, trips, period)
        except NotImplementedError as reason:
            self.unread.append(f"The traffic of {op.label} is left out: {reason}.")

    def _collective(self, op: Instruction, computation: str, trips: int | None, period: int) -> Iterator[Collective]:
        kind, groups = self._kind_and_groups(op, computation)
        sizes = tuple(self.mesh.values())
        moves = np.any([np.ptp(np.unravel_index(group, sizes), axis=1) for group in groups], axis=0)
        axes = tuple(axis for axis, moved in zip(self.mesh, moves, strict=True) if moved)
        if not axes:  # a group of one device sends nothing
            return

        operands, scope = op.operands, self.program.computations[computation]
        if kind == "ragged-all-to-all":
            operands = operands[:1]  # the others are the buffer to fill, and the offsets and sizes
        if any(name not in scope for name in operands):
            raise NotImplementedError("an operand could not be parsed")
        buffers = [buffer for name in operands for buffer in scope[name].buffers]
        if not buffers:
            raise NotImplementedError("the type of its operands is unknown")
        if kind == "ragged-all-to-all":
            buffers = [self._real_part(op, buffers[0])]
        is_permute = op.opcode.startswith("collective-permute")
        yield Collective(
            kind=kind,
            axes=axes,
            devices=max(map(len, groups)),
            dtype=", ".join(dict.fromkeys(buffer.dtype for buffer in buffers)),
            shapes=tuple(buffer.shape for buffer in buffers),
            bytes=sum(buffer.bytes for buffer in buffers),
            trips=trips,
            period=period,
            source=op.source,
            senders=frozenset(pair[0] for pair in groups if pair[0] != pair[-1]) if is_permute else None,
        )

    def _real_part(self, op: Instruction, rows: Buffer) -> Buffer:
        """What a ragged all-to-all sends of its input."""
        if rows.shape[0] in self._usual_rows:
            return rows._replace(bytes=rows.bytes // rows.shape[0] * self._usual_rows[rows.shape[0]])
        self.unread.append(
            f"The traffic of {op.label} is a guess: its sizes are known only at run time, so it is counted as "
            "spreading all of its input evenly."
        )
        return rows

    @functools.cached_property
    def _usual_rows(self) -> dict[int, int]:
        """For the length of each buffer that `experts` exchanges, how many of its rows an even router fills.

        XLA drops the scopes of a ragged all-to-all, so they are read from the all-to-all of the rows' labels.
        """
        sources = (op.source for scope in self.program.computations.values() for op in scope.values())
        return {int(length): int(real) for real, length in re.findall(rf"{USUAL_ROWS}(\d+)_of_(\d+)", "".join(sources))}

    def _kind_and_groups(self, op: Instruction, computation: str) -> tuple[str, list[list[int]]]:
        """What a collective does, and among which positions of the flattened mesh."""
        if _is_across_slices(op):
            return _read_across_slices(op, self.devices)
        kind = op.opcode.removesuffix("-start")
        if kind == "send" and "source_target_pairs" not in op.attributes:
            is_for_host = "is_host_transfer=true" in op.attributes
            raise NotImplementedError("it goes to the host" if is_for_host else "it does not name its receivers")
        # A TPU writes a reduce-scatter as a fusion of an all-reduce and a slice, which it runs as one operation.
        if kind == "all-reduce" and computation.startswith("all-reduce-scatter"):
            kind = "reduce-scatter"

        positions: Sequence[int] = range(math.prod(self.mesh.values()))
        if self.program.partitions and self.program.partitions < len(positions):
            positions = _first_slice(self.devices, self.program.partitions)
        return kind, [[positions[i] for i in group] for group in op.groups(len(positions))]
