"""Rough figures for a plan, by arithmetic on one trace of the loss. They decide only which plans get compiled."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdist._inspect.costs import Transfer
from jaxdist._inspect.traffic import RING
from jaxdist._inspect.work import Work
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.batches import batch_size
from jaxdist._plans.plan import Plan
from jaxdist._training.cutting import cut_batch
from jaxdist._training.state import TrainState
from jaxdist._training.survey import on_blank_batch
from jaxdist._trees import PyTree, nbytes


class Sizes(NamedTuple):
    """A model's bytes, and its forward pass on the whole batch."""

    params: int
    frozen: int
    opt_state: int
    examples: int
    layers: int  # that a pipeline can spread; 1 for an ordinary loss
    trips: int  # of the longest loop around a product
    products: int
    flops: float
    activations: float  # the bytes of the products' results


class Estimate(NamedTuple):
    state: float  # bytes that each device holds even if every leaf divides
    memory: float
    work: Work
    transfers: list[Transfer]


def measure(loss_fn: Any, model: TrainState, batch: PyTree, context: Any) -> Sizes:
    examples = batch_size(batch)
    trace = jax.make_jaxpr(lambda m: on_blank_batch(loss_fn, m, batch, examples, context), axis_env=[("data", 1)])
    products = list(_products(trace(model).jaxpr, 1))
    params, frozen, opt_state = (
        sum(map(nbytes, jax.tree.leaves(x))) for x in (model.params, model.frozen, model.opt_state)
    )
    layers = loss_fn.depth(model.params, model.variables, model.frozen) if isinstance(loss_fn, StagedLoss) else 1
    trips = max((p[0] for p in products), default=1)
    return Sizes(params, frozen, opt_state, examples, layers, trips, *(sum(p[i] for p in products) for i in range(3)))


def estimate(sizes: Sizes, plan: Plan, accumulate: int) -> Estimate:
    _, stage, fsdp, model = plan.mesh.shape.values()
    cut = cut_batch(sizes.examples, plan, accumulate, pipelined=stage > 1, training=True)
    grads, weights = sizes.params / (stage * model), (sizes.params + sizes.frozen) / (stage * model)
    state = weights / (fsdp if plan.zero_stage == 3 else 1) + sizes.opt_state / (stage * fsdp * model)

    # A pipeline has idle slots, and runs each forward pass again before its backward pass.
    slots, passes = cut.rounds * (cut.microbatches + stage - 1), 4 if stage > 1 else 3
    share = math.ceil(cut.rows / fsdp) / sizes.examples / stage  # of the forward pass, in one slot
    activations, products = sizes.activations * share, sizes.products / stage
    written = 2 * state + slots * (passes * activations * (1 + 1 / model) + 2 * grads)
    work = Work(passes * slots * share * sizes.flops / model, written)

    def along(axis: str, kind: str, calls: float, size: float) -> Transfer:
        devices = plan.mesh.shape[axis]
        return Transfer((axis,), calls * (devices > 1), RING[kind](devices) * size * (devices > 1))

    gathers = 2 * slots if plan.zero_stage == 3 else 1
    transfers = [
        along("data", "all-reduce", 1, grads / fsdp),
        along("stage", "collective-permute", 2 * slots, slots * activations * stage / sizes.layers / 4),
        along("fsdp", "all-gather", gathers * products, gathers * weights / fsdp),
        along("fsdp", "reduce-scatter", slots, slots * grads),
        along("model", "all-reduce", slots * products / 2, slots * activations / 2),
    ]
    # Only a loop makes the compiler gather the layers, and hold their whole gradients, one at a time.
    whole = (grads + weights) * stage / max(sizes.trips, stage) if fsdp > 1 else 0
    return Estimate(state, state + grads / fsdp + whole + activations * (1 + 1 / model), work, transfers)


def _products(jaxpr: Any, trips: int) -> Iterator[tuple[int, int, int]]:
    """For each product: how often it runs, and in all those runs its operations and the bytes of its result."""
    for eqn in jaxpr.eqns:
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _products(inner, trips * (eqn.params["length"] if eqn.primitive.name == "scan" else 1))
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            kernel, result, numbers = eqn.invars[1].aval, eqn.outvars[0].aval, eqn.params["dimension_numbers"]
            summed = numbers[0][1] if eqn.primitive.name == "dot_general" else numbers.rhs_spec[1:]
            yield trips, trips * 2 * result.size * math.prod(kernel.shape[d] for d in summed), trips * nbytes(result)
