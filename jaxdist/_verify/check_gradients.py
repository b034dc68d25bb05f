"""The first half of `verify`: do the replicas' gradients, metrics and variables add up to those of one device?"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._common.traits import replicas_may_differ
from jaxdist._common.trees import PyTree
from jaxdist._plans.plan import data_parallel
from jaxdist._training.trainer import Trainer
from jaxdist._transforms.loss_scaling import loss_scaled
from jaxdist._transforms.sync import all_reduce
from jaxdist._verify.probe import Arrays, Comparison, Observation, arrays, norm, observe, weighted_mean


def check_against_one_device(
    trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree, rtol: float | None
) -> float:
    """Compares with the same loss on the whole batch at once, and gives the worst error."""
    tx = loss_scaled(all_reduce(), initial_scale=seen.scale) if seen.scale else all_reduce()
    reference = _on_the_whole_batch(dataclasses.replace(trainer, tx=tx, accumulate=1), seen, batch, context)
    eps = _epsilon(seen)
    rtol, rounding = rtol or max(1e-3, 8 * eps), max(1e-5, 2 * eps)
    return max(check(seen, reference, rtol, rounding) for check in (_gradients, _metrics, _variables))


def uncompared_variables(seen: Observation) -> list[str]:
    """Those that are meant to differ from one device's: a replica's own, and counts of the calls of the loss."""
    merges, cut = seen.execution.merges, seen.execution.cut
    if replicas_may_differ(seen.before.opt_state) and cut.replicas > 1:
        return list(merges)
    return [name for name, merge in merges.items() if merge.is_mean and cut.groups > cut.replicas]


def _on_the_whole_batch(trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree) -> Observation:
    """A step on one device. A `shard_map` that names its mesh cannot run there, so each replica then gets all rows."""
    if not any(isinstance(eqn.params["mesh"], jax.sharding.Mesh) for eqn in seen.execution.trace.shard_maps):
        alone = dataclasses.replace(trainer, plan=data_parallel(devices=jax.local_devices()[:1]))
        return observe(alone, seen.start, batch, context=context)
    replicas = seen.execution.cut.replicas
    uncut = dataclasses.replace(trainer, plan=dataclasses.replace(trainer.plan, microbatches=1))
    repeated = jax.tree.map(lambda x: np.concatenate([x] * replicas), batch)
    return observe(
        uncut, seen.start, repeated, context=context, per_replica={"participating": np.arange(replicas) == 0}
    )


def _epsilon(seen: Observation) -> float:
    """That of the narrowest type in which the loss computes."""
    atoms = (var for eqn in seen.execution.trace.equations for var in (*eqn.invars, *eqn.outvars))
    dtypes = {getattr(var.aval, "dtype", "int32") for var in atoms} | {jnp.dtype(seen.execution.precision or "float32")}
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact))


def _gradients(seen: Observation, reference: Observation, rtol: float, rounding: float) -> float:
    expected, actual = _loss_and_gradients(reference), _loss_and_gradients(seen)
    if broken := [name for name, x in expected.items() if not np.isfinite(x).all()]:
        raise AssertionError(
            f"{', '.join(broken[:5])}: not finite even on one device. The fault is in the loss or batch."
        )
    # A gradient that should be zero, like that of attention's key bias, is rounding noise from the large ones.
    comparison = Comparison(actual, expected, _noise(expected, _gradient_sizes(seen), rounding), rtol)
    cause = "" if comparison.holds() else _cause(seen, comparison)
    return comparison.require("The loss and its gradients differ from those of one device", cause)


def _metrics(seen: Observation, reference: Observation, rtol: float, rounding: float) -> float:
    actual, expected = arrays(metrics=seen.metrics), arrays(metrics=reference.metrics)
    actual = {name: x for name, x in actual.items() if np.isfinite(expected[name]).all()}
    noise = _noise(expected, {**expected, **_gradient_sizes(seen)}, rounding)  # A mean may cancel to 0, too.
    return Comparison(actual, expected, noise, rtol).require(
        "The metrics differ from those of one device",
        "a metric that is not a mean over the same examples or tokens as the loss, such as a count or a maximum. "
        "The parts of the batch are averaged by the loss's weight.",
    )


def _variables(seen: Observation, reference: Observation, rtol: float, rounding: float) -> float:
    """Compares the changes, since a slow running mean would hide a wrong one."""
    compared = seen.execution.merges.keys() - uncompared_variables(seen)
    names = [f"variables/{name}".rstrip("/") for name in compared]
    before, *after = (arrays(variables=x) for x in (seen.before.variables, seen.variables, reference.variables))
    start = {name: np.nan_to_num(before[name], posinf=0, neginf=0) for name in names if name in before}
    actual, expected = ({name: new[name] - x for name, x in start.items()} for new in after)
    noise = _noise(expected, expected, rounding)
    noise = {name: x + 1e-6 * norm(start[name]) for name, x in noise.items()}
    return Comparison(actual, expected, noise, rtol).require(
        "The changes of the variables differ from those of one device",
        "statistics of one replica or microbatch, which cannot be merged into those of the whole batch. "
        'Use fsdp with shard="none" in place of data, and no accumulate.',
    )


def _gradient_sizes(seen: Observation) -> Arrays:
    """The size of the replicas' gradients before they can cancel."""
    sizes = arrays(grads=weighted_mean(jax.tree.map(np.abs, seen.record.grads), seen.record.weight))
    return {name: x / (seen.scale or 1) for name, x in sizes.items()}


def _noise(expected: Arrays, sizes: Arrays, rounding: float) -> dict[str, float]:
    """For each array, the error that it would have if every entry were as large as those of the largest of `sizes`."""
    largest = np.nanmax([0, *(norm(x) / math.sqrt(x.size) for x in sizes.values())])
    return {name: rounding * largest * math.sqrt(x.size) for name, x in expected.items()}


def _loss_and_gradients(seen: Observation) -> Arrays:
    grads = arrays(grads=weighted_mean(seen.record.grads, seen.record.weight))
    return {**arrays(loss=seen.metrics["loss"]), **{name: x / (seen.scale or 1) for name, x in grads.items()}}


def _cause(seen: Observation, comparison: Comparison) -> str:
    cut = seen.execution.cut
    grads = comparison._replace(actual={name: x for name, x in comparison.actual.items() if name != "loss"})
    if not all(np.isfinite(x).all() for x in comparison.actual.values()):
        return (
            "a part of the batch gives NaN, as a mean over no tokens does. Return jaxdist.Loss(mean, weight=count), "
            "so that a part with a count of 0 is left out."
        )
    if cut.parts == 1:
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
        "Use fsdp with shard='none' in place of data, or name the axis, as in BatchNorm(axis_name='data')."
    )
    if cut.per_replica == 1:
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
