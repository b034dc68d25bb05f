"""A pipeline's schedule as plain data. No other module knows a schedule by its name."""

import collections
import dataclasses
import functools
import itertools
from typing import NamedTuple

from jaxdist._common import drawing
from jaxdist._common.checks import check_choice, check_count


class _Order(NamedTuple):
    """What tells one kind of schedule from another.

    Attributes:
        chunks: The chunks of layers on each stage by default. If that is 1, there can be no more.
        ends_forward_first: Whether the backward passes start only once all microbatches are through. Otherwise they
            start as soon as the first one is.
        splits_backward: Whether a backward pass gives only the cotangents that the stage before waits for. The
            weights' gradients then come in a pass of their own, in a slot that would otherwise be idle.
    """

    chunks: int = 1
    ends_forward_first: bool = False
    splits_backward: bool = False


SCHEDULES = {
    "1f1b": _Order(),
    "gpipe": _Order(ends_forward_first=True),
    "interleaved": _Order(chunks=2),
    "zero-bubble": _Order(splits_backward=True),
}
DEFAULT_SCHEDULE = "1f1b"


def check_schedule(schedule: str, chunks: int | None) -> int:
    """The number of chunks on each stage."""
    check_choice("schedule", schedule, tuple(SCHEDULES))
    if chunks is None:
        return SCHEDULES[schedule].chunks
    check_count("chunks", chunks)
    if chunks > 1 and SCHEDULES[schedule].chunks == 1:
        others = " or ".join(f"schedule={name!r}" for name, order in SCHEDULES.items() if order.chunks > 1)
        raise ValueError(f"chunks={chunks} needs {others}: a stage of {schedule!r} has one chunk.")
    return chunks


class Task(NamedTuple):
    """One microbatch's passes through one chunk of layers, and the ticks at which they run."""

    microbatch: int
    chunk: int
    stage: int
    forward: int
    backward: int


FORWARD, BACKWARD, WEIGHTS = "F", "B", "W"  # the kinds of passes, and of the slots that a tick has for them


class Booking(NamedTuple):
    """A pass of this `kind`, in its slot. Only a pass for the weights' gradients can have a slot of another kind."""

    task: Task
    kind: str
    tick: int
    slot: str


@dataclasses.dataclass(frozen=True, init=False)
class Schedule:
    """Which stage works on which microbatch at each tick. It needs no devices.

    Stages move in lockstep. In one tick, each runs at most one forward pass and then one backward pass. Chunk `c` of
    stage `s` is part `c * stages + s` of the model. Under `"zero-bubble"`, the weights' gradients have passes of their
    own, marked W, which fill idle slots (Qi et al., 2023, arxiv.org/abs/2401.10241).

    Args:
        name: `"1f1b"`, `"gpipe"`, `"interleaved"` or `"zero-bubble"`.
        stages: The number of stages.
        microbatches: How many pass through them together.
        chunks: The chunks of layers on each stage of an interleaved schedule; two by default.

    Example:
        >>> schedule = jd.Schedule("1f1b", stages=2, microbatches=3)
        >>> print(schedule)
        stage 0 | F0 | F1 .. | F2 B0 | .. B1 | B2
        stage 1 | .. | F0 B0 | F1 B1 | F2 B2 | ..
        >>> schedule.idle_fraction
        0.25
    """

    name: str
    stages: int
    microbatches: int
    chunks: int

    def __init__(self, name: str, stages: int, microbatches: int, chunks: int | None = None) -> None:
        check_count("stages", stages)
        check_count("microbatches", microbatches)
        vars(self).update(name=name, stages=stages, microbatches=microbatches, chunks=check_schedule(name, chunks))

    @functools.cached_property
    def tasks(self) -> tuple[Task, ...]:
        """One `(microbatch, chunk, stage, forward, backward)` for each microbatch and each part of the model."""
        stages, parts = self.stages, self.stages * self.chunks

        def entry(microbatch: int) -> int:
            # Microbatches enter in groups of `stages`, and a group passes all its chunks before the next enters.
            return microbatch // stages * parts + microbatch % stages

        waits = SCHEDULES[self.name].ends_forward_first
        turn = entry(self.microbatches - 1) + parts if waits else parts - 1  # the tick of the first backward pass
        return tuple(
            Task(m, *divmod(part, stages), entry(m) + part, turn + entry(m) + parts - 1 - part)
            for m, part in itertools.product(range(self.microbatches), range(parts))
        )

    @functools.cached_property
    def forward_ticks(self) -> range:
        """The ticks that have a forward slot."""
        return range(max(task.forward for task in self.tasks) + 1)

    @functools.cached_property
    def backward_ticks(self) -> range:
        """The ticks that have a backward slot."""
        return range(min(task.backward for task in self.tasks), max(task.backward for task in self.tasks) + 1)

    @property
    def idle_fraction(self) -> float:
        """The share of all slots in which a stage waits: `(S - 1) / (M + S - 1)` with one chunk on each stage."""
        return 1 - len(bookings_of(self)) / (self.stages * len(slots_of(self)))

    @functools.cached_property
    def saved_inputs(self) -> int:
        """For how many passes through a chunk a stage keeps inputs. Every forward slot counts, idle or not."""
        return min(max(x.tick - x.task.forward for x in bookings_of(self)) + 1, len(self.forward_ticks))

    def __str__(self) -> str:
        labels = {(x.task.stage, x.tick, x.slot): x.kind + label_of(self, x.task) for x in bookings_of(self)}
        width = max(map(len, labels.values()))

        def row(stage: int) -> str:
            ticks = itertools.groupby(slots_of(self), lambda slot: slot[0])
            cells = (" ".join(labels.get((stage, *x), "." * width).ljust(width) for x in slots) for _, slots in ticks)
            return " | ".join([f"stage {stage:<{len(str(self.stages - 1))}}", *cells])

        return "\n".join(map(row, range(self.stages)))

    def _repr_html_(self) -> str:
        return schedule_html(self)


def label_of(schedule: Schedule, task: Task) -> str:
    """The task's microbatch, and a letter for its chunk if a stage has several."""
    return f"{task.microbatch}{chr(ord('a') + task.chunk) if schedule.chunks > 1 else ''}"


def splits_backward(schedule: Schedule) -> bool:
    return SCHEDULES[schedule.name].splits_backward


def slots_of(schedule: Schedule) -> list[tuple[int, str]]:
    """The tick and the kind of each slot that any stage uses, in order."""
    used = {(booking.tick, booking.slot) for booking in bookings_of(schedule)}
    ranges = {FORWARD: schedule.forward_ticks, BACKWARD: schedule.backward_ticks, WEIGHTS: range(0)}
    slots = itertools.product(range(schedule.backward_ticks.stop), ranges)
    return [(tick, kind) for tick, kind in slots if tick in ranges[kind] or (tick, kind) in used]


@functools.lru_cache(maxsize=16)
def bookings_of(schedule: Schedule) -> tuple[Booking, ...]:
    """Every pass of the schedule."""
    bookings = [Booking(task, FORWARD, task.forward, FORWARD) for task in schedule.tasks]
    bookings += [Booking(task, BACKWARD, task.backward, BACKWARD) for task in schedule.tasks]
    if not splits_backward(schedule):
        return tuple(bookings)
    # The last ticks get a third slot, and as few of them as leave room for every pass.
    ticks = schedule.backward_ticks
    attempts = (_weight_passes(schedule, bookings, range(first, ticks.stop)) for first in reversed(ticks))
    return *bookings, *next(passes for passes in attempts if len(passes) == len(schedule.tasks))


def _weight_passes(schedule: Schedule, bookings: list[Booking], extra_ticks: range) -> list[Booking]:
    """The passes for the weights' gradients that fit, if each takes the first free slot after its backward pass."""
    taken = {(booking.task.stage, booking.tick, booking.slot): booking for booking in bookings}
    ranges = {FORWARD: schedule.forward_ticks, BACKWARD: schedule.backward_ticks, WEIGHTS: extra_ticks}
    passes = []
    for stage in range(schedule.stages):
        waiting = collections.deque[Task]()
        for tick, slot in itertools.product(schedule.backward_ticks, ranges):
            if (booking := taken.get((stage, tick, slot))) and slot == BACKWARD:
                waiting.append(booking.task)
            elif waiting and not booking and tick in ranges[slot]:
                passes.append(Booking(waiting.popleft(), WEIGHTS, tick, slot))
    return passes


def most_waiting(schedule: Schedule) -> int:
    """For how many microbatches at most a stage has done the backward pass, but not yet that for the weights."""
    return max((x.tick - x.task.backward + 1 for x in bookings_of(schedule) if x.kind == WEIGHTS), default=0)


def holds_outputs(schedule: Schedule) -> bool:
    """Whether an output of the last layer has to wait, since its backward pass does not come in the same tick."""
    last = schedule.chunks - 1, schedule.stages - 1
    return any(task.backward > task.forward for task in schedule.tasks if (task.chunk, task.stage) == last)


def schedule_html(schedule: Schedule) -> str:
    """A row for each stage and a column for each slot. A whole backward pass takes longer, so it is twice as wide."""
    lengths = {
        FORWARD: drawing.SLOT,
        BACKWARD: drawing.SLOT if splits_backward(schedule) else 2 * drawing.SLOT,
        WEIGHTS: drawing.SLOT,
    }
    colours = {FORWARD: drawing.BLUE, BACKWARD: drawing.ORANGE, WEIGHTS: drawing.GREEN}
    starts, width = {}, drawing.LABELS
    for tick, slot in slots_of(schedule):
        starts[tick, slot], width = width, width + lengths[slot]

    shapes = []
    for stage in range(schedule.stages):
        shapes.append(drawing.cell(drawing.LABELS, stage, width - drawing.LABELS, "#888", 0.12))
        shapes.append(f'<text x="0" y="{stage * drawing.ROW + 15}">stage {stage}</text>')
    for task, kind, tick, slot in bookings_of(schedule):
        x, length = starts[tick, slot], lengths[slot]
        place = f'x="{x + length // 2}" y="{task.stage * drawing.ROW + 15}"'
        shapes.append(drawing.cell(x, task.stage, length, colours[kind], 0.6 if task.chunk % 2 else 0.35))
        shapes.append(f'<text {place} text-anchor="middle">{label_of(schedule, task)}</text>')
    for_weights = ", with those for the weights in green" * splits_backward(schedule)
    return drawing.figure(
        drawing.svg(shapes, width, schedule.stages),
        f"{schedule.name}: forward passes in blue and backward passes in orange{for_weights}, numbered by microbatch"
        f"{', lettered by chunk' * (schedule.chunks > 1)}. Stages wait in {schedule.idle_fraction:.0%} of the slots.",
    )
