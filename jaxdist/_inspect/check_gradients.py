"""The first half of `verify`: do the replicas' gradients add up to that of one device?"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._inspect.compare import Comparison, arrays, norm
from jaxdist._inspect.probe import Observation, observe, weighted_mean
from jaxdist._plans.plan import data_parallel
from jaxdist._training.state import TrainState
from jaxdist._training.survey import on_blank_batch
from jaxdist._training.trainer import Trainer
from jaxdist._transforms.loss_scaling import loss_scaled
from jaxdist._transforms.sync import all_reduce
from jaxdist._trees import PyTree, shapes_of


class Traits(NamedTuple):
    is_random: bool
    eps: float  # of the narrowest type that the loss computes in


def traits_of(trainer: Trainer, seen: Observation, batch: PyTree, context: Any) -> Traits:
    def loss(model: TrainState) -> Any:
        return on_blank_batch(trainer.loss_fn, model, batch, len(jax.tree.leaves(batch)[0]), context)

    model = shapes_of(TrainState(jnp.zeros(()), opt_state=None, **seen.start))
    equations = list(_equations(jax.make_jaxpr(loss, axis_env=[("data", 1)])(model).jaxpr))
    types = {getattr(var.aval, "dtype", "int32") for eqn in equations for var in (*eqn.invars, *eqn.outvars)}
    types |= {jnp.dtype(trainer.precision or "float32")}
    eps = max(float(jnp.finfo(dtype).eps) for dtype in types if jnp.issubdtype(dtype, jnp.inexact))
    return Traits(any(eqn.primitive.name.startswith(("random_bits", "rng_")) for eqn in equations), eps)


def check_gradients(trainer: Trainer, seen: Observation, batch: PyTree, context: Any, rtol: float, eps: float) -> float:
    """Compares with the same loss on the whole batch at once, and gives the worst error."""
    tx = loss_scaled(all_reduce(), initial_scale=seen.scale) if seen.scale else all_reduce()
    alone = dataclasses.replace(trainer, tx=tx, plan=data_parallel(devices=jax.local_devices()[:1]), accumulate=1)
    reference = observe(alone, seen.start, batch, context=context)
    expected, actual = _results(reference), _results(seen)
    if broken := [name for name, x in expected.items() if not np.isfinite(x).all()]:
        raise AssertionError(
            f"{', '.join(broken[:5])}: not finite even on one device. The fault is in the loss or batch."
        )

    # A gradient that should be zero, like that of attention's key bias, is rounding noise from the large ones.
    sizes = arrays(grads=weighted_mean(jax.tree.map(np.abs, seen.record.grads), seen.record.weight))
    largest = np.nanmax([0, *(norm(x) / math.sqrt(x.size) for x in sizes.values())]) / (seen.scale or 1)
    noise = {name: max(1e-5, 2 * eps) * largest * math.sqrt(x.size) for name, x in expected.items()}
    comparison = Comparison(actual, expected, noise, rtol)
    cause = "" if comparison.holds() else _cause(trainer, seen, comparison)
    return comparison.require("The loss and its gradients differ from those of one device", cause)


def _results(seen: Observation) -> dict[str, np.ndarray]:
    grads = arrays(grads=weighted_mean(seen.record.grads, seen.record.weight))
    return {"loss": np.float64(seen.loss)[...], **{name: x / (seen.scale or 1) for name, x in grads.items()}}


def _cause(trainer: Trainer, seen: Observation, comparison: Comparison) -> str:
    sizes = trainer.plan.mesh.shape
    grads = comparison._replace(actual={name: x for name, x in comparison.actual.items() if name != "loss"})
    if not all(np.isfinite(x).all() for x in comparison.actual.values()):
        return (
            "a part of the batch gives NaN, as a mean over no tokens does. Return jaxdist.Loss(mean, weight=count), "
            "so that a part with a count of 0 is left out."
        )
    if sizes["data"] * sizes["stage"] * trainer.accumulate == 1:
        return "rounding that the loss magnifies, since the batch is not cut here. If that is expected, raise rtol."
    if not grads.holds() and (factor := grads.factor()) is not None:
        return (
            f"a constant factor: every gradient is {factor:.3g} times that of one device. The loss must be a mean over "
            "the examples that it gets, not a sum, and must not be summed over 'data' or divided by the devices."
        )
    weights = "a mean over tokens or other unequal counts, which needs jaxdist.Loss(mean, weight=count)."
    if _other_weights_would_do(seen, grads):
        return f"the replicas are weighted wrongly. The loss is {weights}"
    mixing = (
        "the loss mixes examples, as BatchNorm or a contrastive loss does, and each call sees only part of the batch. "
        "Name the axis, as in BatchNorm(axis_name='data')."
    )
    if sizes["stage"] * trainer.accumulate == 1:
        return mixing
    return f"{mixing} That cannot reach across microbatches. Or else the loss is {weights}"


def _other_weights_would_do(seen: Observation, grads: Comparison) -> bool:
    """Whether some other mean of the replicas' gradients is the right one, and not just because there are so many."""
    stacks, replicas = arrays(grads=seen.record.grads), len(seen.record.weight)
    columns = np.concatenate([stack.reshape(replicas, -1) for stack in stacks.values()], axis=1).T
    if len(columns) <= replicas or grads.holds():
        return False
    weights = np.linalg.lstsq(columns, np.concatenate([grads.expected[name].ravel() for name in stacks]))[0]
    return grads._replace(actual={name: np.tensordot(weights, stack, 1) for name, stack in stacks.items()}).holds()


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)
