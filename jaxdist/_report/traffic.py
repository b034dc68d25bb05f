"""What a compiled program sends: its collectives, how often each runs, and its bytes under the ring algorithms."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jaxdist._report.hlo import Computation, Instruction, parse

# The multiple of its own input that each of n devices sends.
RING: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "collective-broadcast": lambda n: 1,
}


@dataclasses.dataclass(frozen=True)
class Collective:
    """One communicating instruction of a compiled program.

    Attributes:
        kind: XLA's name for it, such as `"all-reduce"`.
        axes: The mesh axes along which it moves data.
        devices: How many devices talk in each group.
        dtype: The type on the wire. Compressors send integers.
        shapes: The arrays that one device puts in. XLA merges neighbouring collectives, so there may be several.
        bytes: Their size.
        trips: How often the loops around it run it, or None if a loop's length is known only at run time.
        period: It runs on one step in this many.
        source: The path of the JAX operation behind it.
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

    @property
    def calls_per_step(self) -> float:
        """How often it runs in a mean step. Within a loop of unknown length it is counted once."""
        return (1 if self.trips is None else self.trips) / self.period

    @property
    def bytes_per_step(self) -> float:
        """What one device sends for it in a mean step."""
        return RING[self.kind](self.devices) * self.bytes * self.calls_per_step


def read_collectives(text: str, mesh: Mapping[str, int]) -> list[Collective]:
    """The collectives in the text of a compiled program, which runs on a mesh with these axis sizes."""
    computations, entry = parse(text)

    def visit(name: str, trips: int | None, period: int) -> Iterator[Collective]:
        for op in computations[name].values():
            if op.opcode.removesuffix("-start") in RING:
                yield from _collective(op, computations[name], mesh, trips, period)
            elif op.opcode == "while":
                for callee in op.callees:
                    yield from visit(callee, trips * op.trips if trips and op.trips else None, period)
            elif op.opcode == "conditional":
                # One branch runs, so the busiest stands for all.
                branches = [list(visit(callee, trips, max(period, op.period))) for callee in op.callees]
                yield from max(branches, key=lambda branch: sum(c.bytes_per_step for c in branch))
            elif op.opcode in ("call", "fusion", "async-start"):
                for callee in op.callees:
                    yield from visit(callee, trips, period)

    return list(visit(entry, 1, 1))


def _collective(
    op: Instruction, scope: Computation, mesh: Mapping[str, int], trips: int | None, period: int
) -> Iterator[Collective]:
    groups, sizes = op.groups(math.prod(mesh.values())), tuple(mesh.values())
    moves = np.any([np.ptp(np.unravel_index(group, sizes), axis=1) for group in groups], axis=0)
    axes = tuple(axis for axis, moved in zip(mesh, moves, strict=True) if moved)
    buffers = [buffer for name in op.operands for buffer in scope[name].buffers]
    if axes:  # a group of one device sends nothing
        yield Collective(
            kind=op.opcode.removesuffix("-start"),
            axes=axes,
            devices=max(map(len, groups)),
            dtype=", ".join(dict.fromkeys(buffer.dtype for buffer in buffers)),
            shapes=tuple(buffer.shape for buffer in buffers),
            bytes=sum(buffer.bytes for buffer in buffers),
            trips=trips,
            period=period,
            source=op.source,
        )
