"""Rough estimates of a plan's work, traffic, time and memory, from arithmetic on one trace of the loss.

They only decide which plans `auto_plan` compiles. It ranks those by their reports.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.jaxprs import counted_equations, shape_of
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.tensor_splits import read_splits
from jaxdist._analysis.trace import Trace
from jaxdist._common.trees import PyTree, nbytes
from jaxdist._execution.batch_layout import lay_out_batch
from jaxdist._pipeline.layers.graph import NoPartitionError
from jaxdist._pipeline.partitioned_loss import PartitionedLoss
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.mesh import (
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
from jaxdist._report.rates import Links, Rates
from jaxdist._report.traffic import RING_FACTORS
from jaxdist._report.work import DeviceWork
from jaxdist._training.inputs import TrainerSettings, checked_call
from jaxdist._training.planning import Planner, read_tokens
from jaxdist._training.state import TrainState


class Transfer(NamedTuple):
    """Collectives along some mesh axes: how many run per step, and the bytes that one device sends for them."""

    axes: tuple[str, ...]
    kind: str
    calls: float
    sent: float


class StepTime(NamedTuple):
    """The seconds per step that a device computes, and those in which it only waits for a link."""

    compute: float
    waiting: float

    @property
    def seconds(self) -> float:
        return self.compute + self.waiting


def rough_time(mesh: Mesh, rates: Rates, work: DeviceWork, transfers: Iterable[Transfer]) -> StepTime:
    """The time of a step that has not been compiled."""
    links, can_overlap = Links(mesh, rates), mesh.devices.flat[0].platform != "cpu"
    # An operation reads about as much as it writes.
    compute = work.flops / rates.flops + 2 * work.written / rates.memory_bandwidth
    blocking = overlapping = 0.0
    for axes, kind, calls, sent in transfers:
        if calls:
            seconds = calls * links.seconds(kind, axes, devices_on(axes, mesh.shape), sent / calls)
            # Weights and gradients can travel while other layers compute, but the next matmul needs the activations.
            if can_overlap and (DATA in axes or FSDP in axes):
                overlapping += seconds
            else:
                blocking += seconds
    return StepTime(compute, blocking + max(overlapping - compute, _NEVER_HIDDEN * overlapping))


_NEVER_HIDDEN = 0.25  # The first weights and the last gradients of a step have no arithmetic beside them.


class ModelSizes(NamedTuple):
    """The bytes of a model's state, and the size of its forward pass on the whole batch."""

    params: int
    frozen: int
    opt_state: int
    examples: int
    tokens: int  # the length of an example; 0 if the trace shows no dim of tokens
    layers: int  # how many a pipeline can partition; 1 if the loss has no repeated layers
    why_no_stages: str | None
    trips: int  # the length of the longest loop around a matmul
    matmuls: int
    flops: float
    activations: float  # the bytes of the matmuls' results
    experts: int = 0  # the greatest common divisor of the layers' numbers of experts
    expert_weights: int = 0
    routed: float = 0  # the bytes of the rows that are sent to experts
    tables: int = 0  # the bytes of the embedding tables that are larger than what is looked up in them
    looked_up: float = 0  # the bytes of the rows that are looked up in those


class Estimate(NamedTuple):
    """What one device holds, computes and sends under a plan."""

    state: float  # a lower bound on the bytes of the state, reached if every leaf divides
    memory: float
    work: DeviceWork
    transfers: list[Transfer]


def measure(
    one_device: TrainerSettings, model: TrainState, batch: PyTree, context: PyTree, token_dim: int | None = None
) -> ModelSizes:
    """The sizes of a model, read from a trace of its loss on one device."""
    trace = Planner(dataclasses.replace(one_device, accumulate=1)).trace(
        model, checked_call(one_device, batch, context).inputs
    )
    matmuls = flops = activations = 0
    trips = 1
    for eqn, runs in counted_equations(trace.jaxpr):
        if count_flops := describe(eqn).flops:
            trips, matmuls = max(trips, runs), matmuls + runs
            flops += runs * count_flops(eqn)
            activations += runs * nbytes(eqn.outvars[0].aval)

    params, frozen, opt_state = (
        sum(map(nbytes, jax.tree.leaves(x))) for x in (model.params, model.frozen, model.opt_state)
    )
    layers, why_no_stages = 1, None
    try:
        staged = one_device.loss_fn if isinstance(one_device.loss_fn, StagedLoss) else None
        layers = staged.depth(model.params, model.variables, model.frozen) if staged else PartitionedLoss(trace).depth
    except NoPartitionError as error:
        why_no_stages = str(error)
    shape = trace.inputs.rows, read_tokens(trace, token_dim).length
    dense = ModelSizes(params, frozen, opt_state, *shape, layers, why_no_stages, trips, matmuls, flops, activations)
    return _with_tables(_with_experts(dense, trace), trace)


def _with_tables(sizes: ModelSizes, trace: Trace) -> ModelSizes:
    """`sizes` with the fields for large embedding tables filled in. A table is recognised by its shape."""
    looked_up, multiplied = collections.Counter[tuple[int, ...]](), set[tuple[int, ...]]()
    for eqn, runs in counted_equations(trace.jaxpr):
        if eqn.primitive.name == "gather":
            looked_up[shape_of(eqn.invars[0])] += runs * nbytes(eqn.outvars[0].aval)
        elif describe(eqn).is_matmul:  # An output head may share the table, perhaps transposed.
            multiplied.update(tuple(sorted(shape_of(var))) for var in eqn.invars)
    tables = collections.Counter[tuple[int, ...]]()
    for x in jax.tree.leaves((trace.inputs.params, trace.inputs.frozen)):
        if x.ndim == 2 and x.shape in looked_up and tuple(sorted(x.shape)) not in multiplied:
            tables[x.shape] += nbytes(x)
    large = [shape for shape in tables if tables[shape] > looked_up[shape]]
    return sizes._replace(tables=sum(tables[x] for x in large), looked_up=sum(looked_up[x] for x in large))


def _with_experts(sizes: ModelSizes, trace: Trace) -> ModelSizes:
    """`sizes` with the fields for a mixture of experts filled in."""
    calls = [
        (eqn, runs)
        for eqn, runs in counted_equations(trace.jaxpr)
        if kernel_calls.called_kernel(eqn) == kernel_calls.EXPERTS
    ]
    if not calls:
        return sizes
    weights = jax.tree.leaves((trace.inputs.params, trace.inputs.frozen))
    splits = zip(weights, read_splits(trace.jaxpr, len(weights), MODEL, 1, {}), strict=True)
    expert_leaves = [(x, x.shape[split.experts]) for x, split in splits if split.experts is not None]
    routed = sum(runs * nbytes(eqn.invars[0].aval) * shape_of(eqn.invars[-1])[-1] for eqn, runs in calls)
    counts = (count for _, count in expert_leaves)
    expert_weights = sum(nbytes(x) for x, _ in expert_leaves)
    return sizes._replace(experts=math.gcd(*counts), expert_weights=expert_weights, routed=routed)


def estimate(sizes: ModelSizes, plan: Plan, accumulate: int) -> Estimate:
    """A rough estimate for one plan, by arithmetic alone."""
    stage, expert, sequence, model = (plan.mesh.shape.get(axis, 1) for axis in (STAGE, EXPERT, SEQUENCE, MODEL))
    fsdp = shards_of_a_replica(plan.mesh.shape)
    batch_layout = lay_out_batch((True,) * sizes.examples, plan, accumulate, pipelined=stage > 1, training=True)
    grads, weights = sizes.params / (stage * model), (sizes.params + sizes.frozen) / (stage * model)
    state = weights / (fsdp if plan.zero_stage == 3 else 1) + sizes.opt_state / (stage * fsdp * model)

    # There is a slot for each microbatch, and a pipeline has idle ones.
    slots = batch_layout.accumulate * (batch_layout.pipelined + stage - 1)
    passes = 3  # The backward pass costs twice as much as the forward pass.
    share = math.ceil(batch_layout.rows / fsdp) / sizes.examples / stage / sequence  # of the forward pass, in one slot
    activations, matmuls = sizes.activations * share, sizes.matmuls / stage
    # Experts stay where they are. So does a large table that is sharded, as the rows that are looked up travel instead.
    keeps_tables = plan.zero_stage == 3 and stage == 1
    staying = sizes.expert_weights * (1 - 1 / expert) + sizes.tables * keeps_tables
    moving_share = 1 - staying / (sizes.params + sizes.frozen)
    own_grads = grads * (moving_share + (1 - moving_share) / fsdp)
    written = 2 * state + slots * (passes * activations * (1 + 1 / model) + 2 * own_grads)
    work = DeviceWork(passes * slots * share * sizes.flops / model, written)

    def transfer(axis: str, kind: str, calls: float, size: float) -> Transfer:
        axes = shard_axes(plan.mesh.shape) if axis == FSDP else (axis,)
        devices = devices_on(axes, plan.mesh.shape)
        return Transfer(axes, kind, calls * (devices > 1), RING_FACTORS[kind](devices) * size * (devices > 1))

    # A pipeline gathers its weights and reduces their gradients once in a step.
    reductions = 1 if stage > 1 else slots
    gathers = 2 * slots if plan.zero_stage == 3 and stage == 1 else 1
    transfers = [
        transfer(DATA, "all-reduce", 1, grads / fsdp),
        transfer(STAGE, "collective-permute", 2 * slots, slots * activations * stage / sizes.layers / 4),
        transfer(FSDP, "all-gather", gathers * matmuls, gathers * moving_share * weights / fsdp),
        transfer(FSDP, "reduce-scatter", reductions, reductions * moving_share * grads),
        transfer(MODEL, "all-reduce", slots * matmuls / 2, slots * activations / 2),
    ]
    if sizes.tables and keeps_tables:
        transfers.append(transfer(FSDP, "all-reduce", 2 * slots, 2 * slots * share * fsdp * sizes.looked_up / model))
    if expert > 1:  # There and back, in both passes.
        routed = 4 * slots * share * sizes.routed / model
        transfers.append(transfer(EXPERT, "all-to-all", 4 * slots * sizes.trips, routed))
    if sequence > 1:  # Of about ten matmuls in a layer, two make the keys and values, which go round three times.
        keys_and_values = slots * activations * sequence / 10
        transfers.append(transfer(SEQUENCE, "all-reduce", slots * sizes.trips, slots * grads / fsdp))
        transfers.append(transfer(SEQUENCE, "collective-permute", slots * matmuls * sequence / 3, keys_and_values))
    # Unless the layers are in a loop, the compiler holds all their gathered weights and unsharded gradients at once.
    unsharded = moving_share * (grads + weights) / (sizes.trips if stage == 1 else 1) if fsdp > 1 else 0
    return Estimate(state, state + grads / fsdp + unsharded + activations * (1 + 1 / model), work, transfers)
