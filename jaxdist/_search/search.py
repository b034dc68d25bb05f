"""The search behind `auto_plan`: every mesh is estimated, and the most promising are compiled."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxdist._plans.mesh import AXES, DATA, EXPERT, FSDP, MODEL, SEQUENCE, STAGE
from jaxdist._plans.plan import Plan, hybrid_parallel
from jaxdist._report.figures import Fit
from jaxdist._report.formatting import DisplayTable, in_bytes, in_seconds
from jaxdist._report.memory import OutOfMemory, read_out_of_memory
from jaxdist._report.report import Report
from jaxdist._search.costs import Estimate, StepTime


@dataclasses.dataclass
class Candidate:
    """A plan with its estimated cost and memory. Compiling it replaces both with what the program says.

    Attributes:
        refusal: The error, if the trainer has refused this plan.
        overflow: Set if the compiler ran out of memory. There is then no program, and the cost stays an estimate.
        unread: A sentence for each part of its program that its cost leaves out or guesses.
        has_unread_traffic: Whether any of those parts communicates.
        fit: The memory settings with which its step stays within the limit.
    """

    plan: Plan
    estimate: Estimate
    cost: StepTime
    memory: float
    is_compiled: bool = False
    refusal: ValueError | None = None
    overflow: OutOfMemory | None = None
    unread: tuple[str, ...] = ()
    has_unread_traffic: bool = False
    fit: Fit | None = None

    @property
    def is_measured(self) -> bool:
        """Whether `memory` is the compiler's figure."""
        return self.is_compiled or (self.overflow is not None and math.isfinite(self.overflow.needed))

    def fits(self, limit: float) -> bool:
        return self.is_compiled and self.memory <= limit

    def verdict(self, limit: float) -> str:
        if self.refusal:
            return f"refused: {str(self.refusal).partition('. ')[0]}"
        if self.estimate.state > limit:
            return f"its state alone is {in_bytes(self.estimate.state - limit)} too large"
        if not self.is_measured:
            return f"too large: {self.overflow.message}" if self.overflow else "not compiled"
        if not self.fits(limit):
            return f"{in_bytes(self.memory - limit)} too large"
        return f"fits if it {self.fit.describe()}" if self.fit else "fits"


def every_plan(
    devices: Sequence[Any], layers: int, fixed: Mapping[str, int], experts: int = 0, **options: Any
) -> Iterator[Plan]:
    """Every plan that factors the devices and has the `fixed` sizes.

    A plan has a `sequence` axis only if that is `fixed`, and an `expert` axis only if that divides the `experts`.
    """
    divisors, fixed = [n for n in range(1, len(devices) + 1) if len(devices) % n == 0], {SEQUENCE: 1, **fixed}
    for shape in itertools.product(*([fixed[axis]] if axis in fixed else divisors for axis in AXES)):
        sizes: dict[str, Any] = dict(zip(AXES, shape, strict=True))
        suits_experts = sizes[EXPERT] == 1 or (experts and experts % (sizes[EXPERT] * sizes[MODEL]) == 0)
        if math.prod(shape) == len(devices) and sizes[STAGE] <= layers and suits_experts:
            for shard in ("all", "optimizer") if sizes[FSDP] * sizes[EXPERT] > 1 else ("all",):
                yield hybrid_parallel(**sizes, shard=shard, devices=devices, **options)


def known_limit(candidates: list[Candidate], limit: float) -> float:
    """`limit`, or the device's memory if an out-of-memory error has shown that to be less."""
    return min([limit, *(candidate.overflow.capacity for candidate in candidates if candidate.overflow)])


def search(
    candidates: list[Candidate],
    compile_plan: Callable[[Plan], Report],
    limit: float,
    shortlist: int,
) -> Iterator[Candidate]:
    """Compiles candidates, and yields each, until `shortlist` of them fit or twice as many have not."""
    waiting = [candidate for candidate in candidates if candidate.estimate.state <= limit]
    tried: list[Candidate] = []

    def priority(candidate: Candidate) -> tuple[float, ...]:
        """The candidate with the smallest key is compiled next: the fastest among those that are expected to fit."""
        # Estimates of memory are rough, so they are scaled by how those compiled so far turned out.
        scale = min((done.memory / done.estimate.memory for done in tried if done.is_measured), default=0)
        # Only a compiled program tells how little a chain sends, so the plan with the most replicas goes second.
        replicas = candidate.plan.mesh.shape[DATA] if len(tried) == 1 else 0
        return max(scale * candidate.memory, limit), -replicas, candidate.cost.seconds

    def is_enough() -> bool:
        fitting = sum(candidate.fits(limit) for candidate in tried)
        return fitting == shortlist or len(tried) - fitting == 2 * shortlist

    # If none can fit, the smallest are compiled all the same, to say how much is missing.
    waiting = waiting or sorted(candidates, key=lambda candidate: candidate.memory)[:shortlist]
    while waiting and not is_enough():
        candidate = waiting.pop(min(range(len(waiting)), key=lambda i: priority(waiting[i])))
        try:
            with warnings.catch_warnings(action="ignore"):  # The chosen plan warns when it is used.
                report = compile_plan(candidate.plan)
        except ValueError as error:
            candidate.refusal = error
            continue
        except jax.errors.JaxRuntimeError as error:
            candidate.overflow = read_out_of_memory(error)
            if candidate.overflow is None:
                raise
            if candidate.is_measured:
                candidate.memory = candidate.overflow.needed
            limit = known_limit(candidates, limit)
            waiting = [other for other in waiting if other.estimate.state <= limit] or waiting
        else:
            _update_from_report(candidate, report)
        tried.append(candidate)
        yield candidate


def _update_from_report(candidate: Candidate, report: Report) -> None:
    """Replaces the rough estimates of a candidate with what its compiled program says."""
    compute = report.seconds - report.exposed_seconds
    if report.untimed:  # The FLOPs of a library's call cannot always be read, so the trace's are a lower bound.
        least = candidate.estimate.work.flops * (report.fit.operations if report.fit else 1)
        compute += max(least - report.timeline.flops, 0) / report.rates.flops
    candidate.cost = StepTime(compute, report.exposed_seconds)
    candidate.memory, candidate.fit, candidate.is_compiled = report.memory_bytes, report.fit, True
    candidate.unread = tuple(dict.fromkeys(report.unread + report.untimed))
    candidate.has_unread_traffic = bool(report.unread) or any(c.trips is None for c in report.collectives)


def ranked(candidates: list[Candidate], limit: float) -> list[Candidate]:
    """The plans that are known to fit, cheapest first; then the others."""

    def rank(c: Candidate) -> tuple[bool, bool, bool, float]:
        return c.refusal is not None, c.estimate.state > limit, not c.fits(limit), c.cost.seconds

    return sorted(candidates, key=rank)


def ranking(candidates: list[Candidate], limit: float) -> DisplayTable:
    """The table that `explain=True` prints. A `~` marks the rough figures of a plan that was not compiled."""
    rows = []
    for index, c in enumerate(candidates):
        times = ["~" * (not c.is_compiled) + in_seconds(seconds) for seconds in (c.cost.seconds, *c.cost)]
        memory = "~" * (not c.is_measured) + in_bytes(c.memory)
        verdict = c.verdict(limit)
        if index == 0 and c.fits(limit):
            verdict = f"chosen, and {verdict}" if c.fit else "chosen"
        rows.append((describe(c.plan), *times, memory, verdict + ", partly read" * bool(c.unread)))
    return DisplayTable(("plan", "step", "compute", "waiting", "memory", "verdict"), "<>>>><", rows)


def describe(plan: Plan) -> str:
    sizes = " ".join(f"{axis}={size}" for axis, size in plan.mesh.shape.items() if size > 1) or "data=1"
    return sizes + " shard=optimizer" * (plan.zero_stage == 1)
