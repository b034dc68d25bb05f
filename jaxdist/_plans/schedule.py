"""A pipeline's schedule as plain data. No other module knows a schedule by its name."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

from jaxdist._common.checks import check_choice, check_count


class _Order(NamedTuple):
    """What tells one kind of schedule from another.

    Attributes:
        chunks: The chunks of layers on each stage by default. If that is 1, there can be no more.
        ends_forward_first: Whether the backward passes start only once all microbatches are through. Otherwise they
            start as soon as the first one is.
    """

    chunks: int = 1
    ends_forward_first: bool = False


SCHEDULES = {"1f1b": _Order(), "gpipe": _Order(ends_forward_first=True), "interleaved": _Order(chunks=2)}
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


@dataclasses.dataclass(frozen=True, init=False)
class Schedule:
    """Which stage works on which microbatch at each tick. It needs no devices.

    Stages move in lockstep. In one tick, each runs at most one forward pass and then one backward pass. Chunk `c` of
    stage `s` is part `c * stages + s` of the model.

    Args:
        name: `"1f1b"`, `"gpipe"` or `"interleaved"`.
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
        return 1 - 2 * len(self.tasks) / (self.stages * (len(self.forward_ticks) + len(self.backward_ticks)))

    @functools.cached_property
    def saved_inputs(self) -> int:
        """For how many passes through a chunk a stage keeps inputs. Every forward slot counts, idle or not."""
        return min(max(task.backward - task.forward for task in self.tasks) + 1, len(self.forward_ticks))

    def __str__(self) -> str:
        labels = {}
        for task in self.tasks:
            label = f"{task.microbatch}{chr(ord('a') + task.chunk) if self.chunks > 1 else ''}"
            labels[task.stage, "F", task.forward], labels[task.stage, "B", task.backward] = f"F{label}", f"B{label}"
        width, slots = max(map(len, labels.values())), {"F": self.forward_ticks, "B": self.backward_ticks}

        def cell(stage: int, tick: int) -> str:
            return " ".join(labels.get((stage, k, tick), "." * width).ljust(width) for k in slots if tick in slots[k])

        return "\n".join(
            " | ".join(
                [f"stage {stage:<{len(str(self.stages - 1))}}", *(cell(stage, t) for t in range(slots["B"].stop))]
            )
            for stage in range(self.stages)
        )


def holds_outputs(schedule: Schedule) -> bool:
    """Whether an output of the last layer has to wait, since its backward pass does not come in the same tick."""
    last = schedule.chunks - 1, schedule.stages - 1
    return any(task.backward > task.forward for task in schedule.tasks if (task.chunk, task.stage) == last)
