"""`trainer.report`: a step's memory and traffic, read from its compiled program without running it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled

from jaxdist._inspect import display
from jaxdist._inspect.traffic import Collective, read_collectives
from jaxdist._pipeline.schedule import Schedule
from jaxdist._plans.batches import batch_size
from jaxdist._plans.plan import Plan
from jaxdist._training.cutting import cut_batch
from jaxdist._training.inputs import prepare
from jaxdist._training.layout import Layout
from jaxdist._training.state import TrainState
from jaxdist._training.trainer import Trainer
from jaxdist._trees import PyTree, named_leaves, shapes_of


class Leaf(NamedTuple):
    """One array of the state. `bytes` are those of one device's shard; `reason` explains its tensor split."""

    shape: tuple[int, ...]
    dtype: str
    spec: jax.P
    shard_shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What a step costs each device. It prints as tables, and shows with pictures in a notebook.

    Attributes:
        plan: The trainer's plan.
        schedule: The pipeline's schedule for this batch, or None without stages.
        memory: Bytes of `"params"`, `"opt_state"`, `"variables"`, `"frozen"`, `"inputs"` and `"temporaries"`.
        leaves: The arrays of the state by path, such as `"params/dense/kernel"`.
        collectives: The instructions that communicate, in program order.
    """

    plan: Plan
    schedule: Schedule | None
    memory: Mapping[str, int]
    leaves: Mapping[str, Leaf]
    collectives: tuple[Collective, ...]

    @property
    def memory_bytes(self) -> int:
        """What one device holds during a step."""
        return sum(self.memory.values())

    @property
    def bytes_per_step(self) -> float:
        """What one device sends in a step under the ring algorithms, with periodic rounds spread over their period."""
        return sum(collective.bytes_per_step for collective in self.collectives)

    def to_html(self) -> str:
        """The tables and pictures as HTML that needs no other file."""
        return display.as_html(self)

    _repr_html_ = to_html

    def __repr__(self) -> str:
        return display.as_text(self)


def report(trainer: Trainer, state: TrainState, batch: PyTree, **keywords: Any) -> Report:
    return compile_and_report(trainer, state, batch, **keywords)[1]


def compile_and_report(trainer: Trainer, state: TrainState, batch: PyTree, **keywords: Any) -> tuple[Compiled, Report]:
    """The compiled step, and its report."""
    plan, lowered = trainer.plan, trainer.lower(state, batch, **keywords)
    compiled = lowered.compile()
    text, stats = compiled.as_text(), compiled.memory_analysis()
    if text is None or stats is None:
        raise NotImplementedError(f"The {jax.default_backend()} back end does not describe its compiled programs.")

    call = prepare(plan.mesh, batch, **keywords)
    program, layout = trainer._programs.prepare_step(state, call)
    shapes, _ = lowered.out_info  # the next state, in which all that will differ between replicas already does
    leaves = dict(_leaves(shapes, layout))
    memory = dict.fromkeys(("params", "opt_state", "variables", "frozen", "inputs"), 0)
    for name, leaf in leaves.items():
        field = name.partition("/")[0]
        memory[field if field in memory else "inputs"] += leaf.bytes
    memory["inputs"] += sum(map(_shard_bytes, shapes_of(call.arrays), program.inputs))
    # The new state takes the place of the donated one, so only the other outputs need room.
    memory["temporaries"] = stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    collectives = tuple(read_collectives(text, plan.mesh.shape))
    return compiled, Report(plan, schedule_of(plan, batch_size(batch), trainer.accumulate), memory, leaves, collectives)


def schedule_of(plan: Plan, examples: int, accumulate: int) -> Schedule | None:
    if plan.mesh.shape["stage"] == 1:
        return None
    cut = cut_batch(examples, plan, accumulate, pipelined=True, training=True)
    return Schedule(plan.schedule, plan.mesh.shape["stage"], cut.microbatches, plan.chunks)


def _leaves(shapes: TrainState, layout: Layout) -> Iterator[tuple[str, Leaf]]:
    placed = {"params": layout.params, "frozen": layout.frozen}
    reasons = {f"{field}/{leaf.name}".rstrip("/"): leaf.reason for field in placed for leaf in placed[field]}
    for (name, x), sharding in zip(named_leaves(shapes), jax.tree.leaves(layout.shardings), strict=True):
        shard = sharding.shard_shape(x.shape)
        yield name, Leaf(x.shape, x.dtype.name, sharding.spec, shard, _shard_bytes(x, sharding), reasons.get(name, ""))


def _shard_bytes(x: Any, sharding: jax.sharding.Sharding) -> int:
    return math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize
