"""The first half of `verify`: do the replicas' gradients, metrics and variables add up to those of one device?"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._common.traits import replicas_may_differ
from jaxdist._common.trees import PyTree
from jaxdist._plans.mesh import DATA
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
    replicas = trainer.plan.mesh.shape[DATA]
    uncut = dataclasses.replace(
        trainer, plan=dataclasses.replace(trainer.plan, microbatches=1), independent_microbatches=True
    )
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
        f"{_own_batches(seen)} That does not give a metric that is no mean, such as a count or a maximum.",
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
        f"{_own_batches(seen)} The statistics of one replica cannot be merged into those of the whole batch.",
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
    if seen.execution.cut.groups == 1:
        return "rounding that the loss magnifies, since it means the whole batch here. If so, raise rtol."
    grads = comparison._replace(actual={name: x for name, x in comparison.actual.items() if name != "loss"})
    if not all(np.isfinite(x).all() for x in comparison.actual.values()):
        fault = "One gives NaN, as a mean over no tokens does. Return jaxdist.Loss(mean, weight=count)."
    elif not grads.holds() and (factor := grads.factor()) is not None:
        fault = f"Every gradient is {factor:.3g} times that of one device, as when the loss is a sum and not a mean."
    else:
        fault = (
            "A mean over unequal counts then needs jaxdist.Loss(mean, weight=count), and what mixes examples must name "
            "the axis, as in BatchNorm(axis_name='data')."
        )
    return f"{_own_batches(seen)} {fault}"


def _own_batches(seen: Observation) -> str:
    return f"the step takes {seen.execution.way}, and averages the results."


def check_own_draws(trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree) -> None:
    """Gives every replica the same rows. If they then have the same gradient, they have the same random draws."""
    replicas = seen.execution.cut.replicas
    repeated = jax.tree.map(lambda x: np.concatenate([x[: max(1, len(x) // replicas)]] * replicas), batch)
    stacks = arrays(grads=observe(trainer, seen.start, repeated, context=context).record.grads).values()
    if any(stack.any() for stack in stacks) and all((stack == stack[0]).all() for stack in stacks):
        raise AssertionError(
            "The loss draws random numbers for its examples, but all replicas draw the same ones. Likely cause: a key "
            "that is the same everywhere, used where it cannot be reached, as in a shard_map or a custom_vjp. Declare "
            "key in the loss, and draw from that."
        )
