"""What a step costs under a plan: a model of its time, and rough figures to feed it before anything is compiled.

The figures come from arithmetic on one trace of the loss. They decide only which plans get compiled.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdist._analysis.jaxprs import counted_equations, shape_of
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.tensor_splits import read_splits
from jaxdist._analysis.trace import Trace
from jaxdist._common.checks import check_choice, check_number, check_positive
from jaxdist._common.trees import PyTree, nbytes
from jaxdist._execution.batch_cut import cut_batch
from jaxdist._pipeline.cut_loss import CutLoss
from jaxdist._pipeline.layers.graph import NoCutError
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.mesh import (
    AXES,
    DATA,
    EXPERT,
    FSDP,
    MODEL,
    SEQUENCE,
    STAGE,
    devices_on,
    shard_axes,
    shards_of_a_replica,
)
from jaxdist._plans.plan import Plan
from jaxdist._report.traffic import RING
from jaxdist._report.work import Work
from jaxdist._training.inputs import Inputs, Recipe
from jaxdist._training.planning import Planner, read_tokens
from jaxdist._training.state import TrainState


class Transfer(NamedTuple):
    """Collectives along some axes in a mean step: how many, and the bytes that one device sends for them."""

    axes: tuple[str, ...]
    calls: float
    sent: float


class Cost(NamedTuple):
    """Seconds per step."""

    compute: float
    links: float

    @property
    def seconds(self) -> float:
        return self.compute + self.links


@dataclasses.dataclass(frozen=True)
class Rates:
    """What one device does in a second, and the seconds that a collective takes to start."""

    flops: float
    memory_bandwidth: float
    latency: float
    link: float
    network: float  # between hosts or slices
    by_axis: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def cost(self, mesh: Mesh, work: Work, transfers: Iterable[Transfer]) -> Cost:
        islands = np.vectorize(_island)(mesh.devices)
        usual = {
            axis: self.network if np.ptp(islands, i).any() else self.link for i, axis in enumerate(mesh.axis_names)
        }
        bandwidth = usual | dict(self.by_axis)
        links = sum(t.calls * self.latency + t.sent / min(bandwidth[axis] for axis in t.axes) for t in transfers)
        return Cost(work.flops / self.flops + work.written / self.memory_bandwidth, links)


# The accelerators' are round figures for recent hardware. The host's were fitted with eight devices on two cores.
_ACCELERATOR = Rates(flops=2e14, memory_bandwidth=1e12, latency=1e-5, link=1e11, network=1e10)
_HOST = Rates(flops=1e10, memory_bandwidth=2e9, latency=7e-5, link=4e8, network=1e8)


def rates_for(device: Any, flops: Any, memory_bandwidth: Any, bandwidth: Any, latency: Any) -> Rates:
    """The platform's usual rates, except for those that are given."""
    given = {name: x for name, x in {"flops": flops, "memory_bandwidth": memory_bandwidth}.items() if x is not None}
    for name, rate in given.items():
        check_positive(name, rate)
    if latency is not None:
        check_number("latency", latency, lambda x: 0 <= x < np.inf, "seconds, finite and not negative")
        given["latency"] = latency
    if bandwidth is not None:
        given["by_axis"] = bandwidth if isinstance(bandwidth, Mapping) else dict.fromkeys(AXES, bandwidth)
        for axis, rate in given["by_axis"].items():
            check_choice("bandwidth's axis", axis, AXES)
            check_positive("bandwidth", rate)
    return dataclasses.replace(_HOST if device.platform == "cpu" else _ACCELERATOR, **given)


def _island(device: Any) -> int:
    return device.process_index if device.platform == "cpu" else getattr(device, "slice_index", 0)


class Sizes(NamedTuple):
    """A model's bytes, and its forward pass on the whole batch."""

    params: int
    frozen: int
    opt_state: int
    examples: int
    tokens: int  # of an example; 0 if the loss is not seen to have any
    layers: int  # that a pipeline can spread; 1 if the loss cannot be cut
    why_no_stages: str | None
    trips: int  # of the longest loop around a product
    products: int
    flops: float
    activations: float  # the bytes of the products' results
    experts: int = 0  # the most devices that divide them all
    expert_weights: int = 0
    routed: float = 0  # the bytes of the rows that go to them


class Estimate(NamedTuple):
    state: float  # bytes that each device holds even if every leaf divides
    memory: float
    work: Work
    transfers: list[Transfer]


def measure(alone: Recipe, model: TrainState, batch: PyTree, context: PyTree, token_dim: int | None = None) -> Sizes:
    """The sizes of a model, from its recipe for one device."""
    trace = Planner(dataclasses.replace(alone, accumulate=1)).trace(model, Inputs(batch, context, {}, {}))
    products = flops = activations = 0
    trips = 1
    for eqn, runs in counted_equations(trace.jaxpr):
        if count_flops := describe(eqn).flops:
            trips, products = max(trips, runs), products + runs
            flops += runs * count_flops(eqn)
            activations += runs * nbytes(eqn.outvars[0].aval)

    params, frozen, opt_state = (
        sum(map(nbytes, jax.tree.leaves(x))) for x in (model.params, model.frozen, model.opt_state)
    )
    layers, why_no_stages = 1, None
    try:
        by_hand = alone.loss_fn if isinstance(alone.loss_fn, StagedLoss) else None
        layers = by_hand.depth(model.params, model.variables, model.frozen) if by_hand else CutLoss(trace).depth
    except NoCutError as error:
        why_no_stages = str(error)
    shape = trace.inputs.rows, read_tokens(trace, token_dim).length
    dense = Sizes(params, frozen, opt_state, *shape, layers, why_no_stages, trips, products, flops, activations)
    return _with_experts(dense, trace)


def _with_experts(sizes: Sizes, trace: Trace) -> Sizes:
    calls = [(eqn, runs) for eqn, runs in counted_equations(trace.jaxpr) if eqn.params.get("name") == "run_experts"]
    if not calls:
        return sizes
    weights = jax.tree.leaves((trace.inputs.params, trace.inputs.frozen))
    splits = zip(weights, read_splits(trace.jaxpr, len(weights), MODEL, 1, {}), strict=True)
    theirs = [(x, x.shape[split.experts]) for x, split in splits if split.experts is not None]
    routed = sum(runs * nbytes(eqn.invars[0].aval) * shape_of(eqn.invars[-1])[-1] for eqn, runs in calls)
    counts = (count for _, count in theirs)
    return sizes._replace(experts=math.gcd(*counts), expert_weights=sum(nbytes(x) for x, _ in theirs), routed=routed)


def estimate(sizes: Sizes, plan: Plan, accumulate: int) -> Estimate:
    stage, expert, sequence, model = (plan.mesh.shape.get(axis, 1) for axis in (STAGE, EXPERT, SEQUENCE, MODEL))
    fsdp = shards_of_a_replica(plan.mesh.shape)
    cut = cut_batch((True,) * sizes.examples, plan, accumulate, pipelined=stage > 1, training=True)
    grads, weights = sizes.params / (stage * model), (sizes.params + sizes.frozen) / (stage * model)
    state = weights / (fsdp if plan.zero_stage == 3 else 1) + sizes.opt_state / (stage * fsdp * model)

    slots, passes = cut.accumulate * (cut.pipelined + stage - 1), 3  # A pipeline has idle slots.
    share = math.ceil(cut.rows / fsdp) / sizes.examples / stage / sequence  # of the forward pass, in one slot
    activations, products = sizes.activations * share, sizes.products / stage
    written = 2 * state + slots * (passes * activations * (1 + 1 / model) + 2 * grads)
    work = Work(passes * slots * share * sizes.flops / model, written)

    def along(axis: str, kind: str, calls: float, size: float) -> Transfer:
        axes = shard_axes(plan.mesh.shape) if axis == FSDP else (axis,)
        devices = devices_on(axes, plan.mesh.shape)
        return Transfer(axes, calls * (devices > 1), RING[kind](devices) * size * (devices > 1))

    # A pipeline gathers its weights and reduces their gradients once in a step.
    reductions = 1 if stage > 1 else slots
    gathers = 2 * slots if plan.zero_stage == 3 and stage == 1 else 1
    travels = 1 - sizes.expert_weights * (1 - 1 / expert) / (sizes.params + sizes.frozen)  # Experts stay.
    transfers = [
        along(DATA, "all-reduce", 1, grads / fsdp),
        along(STAGE, "collective-permute", 2 * slots, slots * activations * stage / sizes.layers / 4),
        along(FSDP, "all-gather", gathers * products, gathers * travels * weights / fsdp),
        along(FSDP, "reduce-scatter", reductions, reductions * travels * grads),
        along(MODEL, "all-reduce", slots * products / 2, slots * activations / 2),
    ]
    if expert > 1:  # There and back, in both passes.
        transfers.append(along(EXPERT, "all-to-all", 4 * slots * sizes.trips, 4 * slots * share * sizes.routed / model))
    if sequence > 1:  # Of about ten products in a layer, two make the keys and values, which go round three times.
        transfers += [
            along(SEQUENCE, "all-reduce", slots * sizes.trips, slots * grads / fsdp),
            along(SEQUENCE, "collective-permute", slots * products * sequence / 3, slots * activations * sequence / 10),
        ]
    # Only a loop makes the compiler gather the layers, and hold their whole gradients, one at a time.
    whole = travels * (grads + weights) / (sizes.trips if stage == 1 else 1) if fsdp > 1 else 0
    return Estimate(state, state + grads / fsdp + whole + activations * (1 + 1 / model), work, transfers)
