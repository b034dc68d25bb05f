"""The figures that a report holds."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax

from jaxdist._analysis.float8 import Matmul
from jaxdist._analysis.matmuls import Fusion, UnfusedAttention
from jaxdist._analysis.token_dims import Gather
from jaxdist._pipeline.choices import PartitionSummary
from jaxdist._plans.plan import Plan
from jaxdist._plans.schedule import (
    Schedule,
)
from jaxdist._report.rates import Rates
from jaxdist._report.timeline import (
    Timeline,
)
from jaxdist._report.traffic import Collective, sent_by_busiest_device


class Leaf(NamedTuple):
    """One array of the state. `bytes` are those of one device's shard; `reason` explains its tensor split."""

    shape: tuple[int, ...]
    dtype: str
    spec: jax.P
    shard_shape: tuple[int, ...]
    bytes: int
    reason: str


class Fit(NamedTuple):
    """The memory settings with which a step stays within its memory limit.

    Attributes:
        limit: The limit, in bytes per device.
        gathers_again: Whether the backward pass all-gathers the weights again.
        recomputes: Whether the backward pass recomputes the cheap operations.
        accumulate: The number of microbatches that the limit has asked for, or 1.
        products: The share of the forward matmuls that the backward pass recomputes.
        operations: The FLOPs of the step's matmuls, as a multiple of those without these settings.
    """

    limit: float
    gathers_again: bool
    recomputes: bool
    accumulate: int
    products: float
    operations: float

    def describe(self) -> str:
        actions = []
        if self.gathers_again:
            actions.append("gathers its weights again")
        if self.accumulate > 1:
            actions.append(f"accumulates over {self.accumulate} microbatches")
        if self.recomputes:
            matmuls = f" and {self.products:.0%} of its forward matmuls" if self.products else ""
            actions.append(f"recomputes its cheap operations{matmuls}")
        *others, last = actions
        listing = f"{', '.join(others)} and {last}" if others else last
        return f"{listing}, for {self.operations:.2f} of the operations"


@dataclasses.dataclass(frozen=True, repr=False)
class Figures:
    """What a step costs each device.

    Attributes:
        plan: The trainer's plan.
        schedule: The pipeline's schedule for this batch, or None without stages.
        memory: The bytes on one device of `"params"`, `"opt_state"`, `"variables"`, `"frozen"`, `"inputs"` and
            `"temporaries"`, of the `"constants"` that the loss closes over, and of the `"padding"` that a TPU adds to
            fill its tiles.
        leaves: The arrays of the state by path, such as `"params/dense/kernel"`.
        collectives: The instructions that communicate, in program order.
        unread: A sentence for each part of the program whose traffic is left out or guessed. Usually there is none.
        model_flops: The FLOPs of the model's matmuls in one step, forward and backward, on all devices together.
            Recomputation does not count.
        attention: How each kind of call of `jaxdist.attention` runs, such as `"with cuDNN"` or `"in blocks"`.
        unfused_attention: The `source` line and the shape of the `scores` of each attention that holds them all.
        rates: The rates of the devices and links at which the time is estimated.
        timeline: The estimated course of a step. Its `totals` are the seconds of each activity.
        untimed: A sentence for each part of the program whose arithmetic the estimate leaves out or guesses.
        cut: How an ordinary loss is partitioned into stages: its `layers`, those of each of the `stages`, and the
            `activations` that travel. None without stages, and for a `staged_loss`.
        tokens: The length of the examples that `sequence` shards, or 0 without that axis.
        gathers: The `source` line and the `reason` of each place in the loss that needs all those tokens at once.
        way: Whether and how the step splits the batch, and why.
        fusions: For the model's own attention, logits and experts: the `source` line, the `kind`, `how` it runs
            (`"kernel"`, `"blocks"` or `"whole"`), and the `reason` why it is not fused further.
        fit: What the step does to stay within the memory `limit`, or None if it fits as it is: whether it
            `gathers_again` and `recomputes` cheap operations, over how many microbatches it must `accumulate`, the
            share of the forward matmuls that it recomputes (`products`), and the factor on its FLOPs (`operations`).
        offloaded: The bytes of the optimizer's state that the host holds for each device.
        skipped: The optional passes that the step goes without, each with the reason.
        matmuls: Under `precision="float8"`, for each matmul of the loss: its `source` line, the `shapes` of its
            operands, the `dtype` in which it runs, and the `reason` if that is not float8.
        optimizer_flops: The FLOPs of the chain's matmuls in one step, on the busiest device.
    """

    plan: Plan
    schedule: Schedule | None
    memory: Mapping[str, int]
    leaves: Mapping[str, Leaf]
    collectives: tuple[Collective, ...]
    unread: tuple[str, ...]
    model_flops: int
    attention: tuple[str, ...]
    unfused_attention: tuple[UnfusedAttention, ...]
    rates: Rates
    timeline: Timeline
    untimed: tuple[str, ...]
    cut: PartitionSummary | None = None
    tokens: int = 0
    gathers: tuple[Gather, ...] = ()
    way: str = ""
    fusions: tuple[Fusion, ...] = ()
    fit: Fit | None = None
    offloaded: int = 0
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)
    matmuls: tuple[Matmul, ...] = ()
    optimizer_flops: float = 0

    @property
    def memory_bytes(self) -> int:
        """What one device holds during a step."""
        return sum(self.memory.values())

    @property
    def bytes_per_step(self) -> float:
        """The bytes that the busiest device sends per step under the ring algorithms, averaged over any rounds."""
        return sent_by_busiest_device(self.collectives)

    @property
    def seconds(self) -> float:
        """An estimate of the time of a step, averaged over any rounds."""
        return self.timeline.seconds

    @property
    def exposed_seconds(self) -> float:
        """The part of `seconds` in which a device only waits for a link."""
        return self.timeline.exposed_seconds

    @property
    def utilisation(self) -> float:
        """The estimated model FLOPs utilisation: `model_flops` as a share of what the devices could do in `seconds`."""
        possible = max(self.rates.peak_flops, self.rates.flops) * self.plan.mesh.size * self.seconds
        return self.model_flops / possible if possible else 0.0
