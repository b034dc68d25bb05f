"""Holds a step's loss, gradients, metrics and variables to those of one device, and finds out why they differ."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._common.traits import replicas_may_differ
from jaxdist._common.trees import PyTree, floats, with_floats
from jaxdist._passes.optional import CONSTRAIN, FUSE, OPTIONAL_PASSES, OUR_FAULT, RECOMPUTE, SPLIT
from jaxdist._passes.options import Recompute
from jaxdist._plans.mesh import DATA
from jaxdist._plans.plan import data_parallel
from jaxdist._training.trainer import Trainer
from jaxdist._transforms.loss_scaling import loss_scaled
from jaxdist._transforms.sync import all_reduce
from jaxdist._verify.probe import Arrays, Comparison, Observation, arrays, norm, observe, weighted_mean

# Takes a step, its reference, the tolerance, and the share of a number that rounding may change.
_Compare = Callable[[Observation, Observation, float, float], Comparison]
# A sum in another order rounds at each of its terms, where the trial below rounds each weight once.
_ROUNDINGS = 30


def check_against_one_device(
    trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree, rtol: float | None
) -> float:
    """Compares with the same loss on the whole batch at once, without any optional pass, and gives the worst error."""
    tx = loss_scaled(all_reduce(), initial_scale=seen.scale) if seen.scale else all_reduce()
    plain = dataclasses.replace(
        trainer, tx=tx, accumulate=1, memory_limit=None, offload=False, skip_passes=OPTIONAL_PASSES
    )
    reference = _on_the_whole_batch(plain, seen, batch, context)
    if broken := [name for name, x in _loss_and_gradients(reference).items() if not np.isfinite(x).all()]:
        raise AssertionError(
            f"{', '.join(broken[:5])}: not finite even on one device. The fault is in the loss or batch."
        )
    eps = _epsilon(seen)
    tolerances = rtol or max(1e-3, 8 * eps), max(1e-5, 2 * eps)

    def cause(compare: _Compare, failed: Comparison) -> str:
        nudged = _on_the_whole_batch(plain, _nudged(seen, eps), batch, context)
        moved = compare(nudged, reference, *tolerances).errors()
        if all(error <= max(failed.rtol, _ROUNDINGS * moved.get(name, 0)) for name, error in failed.errors().items()):
            return "rounding, since one device's own numbers move about as far if its weights are rounded. Raise rtol."
        for name in _passes_in_use(seen):
            without = dataclasses.replace(trainer, skip_passes=(*trainer.skip_passes, name))
            if compare(observe(without, seen.start, batch, context=context), reference, *tolerances).holds():
                return (
                    f"the pass {name!r}, without which the step agrees with one device. {OUR_FAULT}, so please report "
                    f"it. Until it is mended, give distribute skip_passes={without.skip_passes}."
                )
        if seen.execution.cut.groups > 1:
            return _cause_in_own_batches(compare, seen, failed)
        return (
            f"neither rounding nor an optional pass. {OUR_FAULT} or of the compiler, unless the loss gives other "
            "numbers each time that it runs, so please report it. Until it is mended, try a plan with other axes."
        )

    checks = {
        "The loss and its gradients": _gradients,
        "The metrics": _metrics,
        "The changes of the variables": _variables,
    }
    worst = 0.0
    for what, compare in checks.items():
        comparison = compare(seen, reference, *tolerances)
        reason = "" if comparison.holds() else cause(compare, comparison)
        worst = max(worst, comparison.require(f"{what} differ from those of one device", reason))
    return worst


def _nudged(seen: Observation, eps: float) -> Observation:
    """The same start, with each weight off by as much as one rounding."""
    rng = np.random.default_rng(0)
    weights = [(x * (1 + eps * rng.choice([-1, 1], x.shape))).astype(x.dtype) for x in floats(seen.before.params)]
    return seen._replace(before=dataclasses.replace(seen.before, params=with_floats(seen.before.params, weights)))


def _passes_in_use(seen: Observation) -> list[str]:
    execution = seen.execution
    is_used = {
        FUSE: bool(execution.trace.fusions) or execution.passes.has_blocks,
        SPLIT: execution.split is not None,
        RECOMPUTE: bool(
            execution.passes.precision or execution.passes.recompute != Recompute() or execution.runner.runs_stages
        ),
        CONSTRAIN: not execution.manual_axes,
    }
    return [name for name, flag in is_used.items() if flag and name not in execution.skipped]


def uncompared_variables(seen: Observation) -> list[str]:
    """Those that are meant to differ from one device's: a replica's own, and counts of the calls of the loss."""
    merges, cut = seen.execution.merges, seen.execution.cut
    if replicas_may_differ(seen.before.opt_state) and cut.replicas > 1:
        return list(merges)
    return [name for name, merge in merges.items() if merge.is_mean and cut.groups > cut.replicas]


def _on_the_whole_batch(trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree) -> Observation:
    """A step on one device. A `shard_map` that names its mesh cannot run there, so each replica then gets all rows."""
    if not any(isinstance(eqn.params["mesh"], jax.sharding.Mesh) for eqn in seen.execution.trace.shard_maps):
        one_device = data_parallel(logical_rules=trainer.plan.logical_rules, devices=jax.local_devices()[:1])
        return observe(dataclasses.replace(trainer, plan=one_device), seen.start, batch, context=context)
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
    dtypes = {getattr(var.aval, "dtype", "int32") for var in atoms}
    dtypes.add(precision.dtype if (precision := seen.execution.passes.precision) else jnp.float32)
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact))


def _gradients(seen: Observation, reference: Observation, rtol: float, rounding: float) -> Comparison:
    expected, actual = _loss_and_gradients(reference), _loss_and_gradients(seen)
    # A gradient that should be zero, like that of attention's key bias, is rounding noise from the large ones.
    return Comparison(actual, expected, _noise(expected, _gradient_sizes(seen), rounding), rtol)


def _metrics(seen: Observation, reference: Observation, rtol: float, rounding: float) -> Comparison:
    actual, expected = arrays(metrics=seen.metrics), arrays(metrics=reference.metrics)
    actual = {name: x for name, x in actual.items() if np.isfinite(expected[name]).all()}
    noise = _noise(expected, {**expected, **_gradient_sizes(seen)}, rounding)  # A mean may cancel to 0, too.
    return Comparison(actual, expected, noise, rtol)


def _variables(seen: Observation, reference: Observation, rtol: float, rounding: float) -> Comparison:
    """Compares the changes, since a slow running mean would hide a wrong one."""
    compared = seen.execution.merges.keys() - uncompared_variables(seen)
    names = [f"variables/{name}".rstrip("/") for name in compared]
    before, *after = (arrays(variables=x) for x in (seen.before.variables, seen.variables, reference.variables))
    start = {name: np.nan_to_num(before[name], posinf=0, neginf=0) for name in names if name in before}
    actual, expected = ({name: new[name] - x for name, x in start.items()} for new in after)
    noise = _noise(expected, expected, rounding)
    noise = {name: x + 1e-6 * norm(start[name]) for name, x in noise.items()}
    return Comparison(actual, expected, noise, rtol)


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


def _cause_in_own_batches(compare: _Compare, seen: Observation, comparison: Comparison) -> str:
    grads = comparison._replace(actual={name: x for name, x in comparison.actual.items() if name != "loss"})
    if compare is _metrics:
        fault = "That does not give a metric that is no mean, such as a count or a maximum."
    elif compare is _variables:
        fault = "The statistics of one replica cannot be merged into those of the whole batch."
    elif not all(np.isfinite(x).all() for x in comparison.actual.values()):
        fault = "One gives NaN, as a mean over no tokens does. Return jaxdist.Loss(mean, weight=count)."
    elif not grads.holds() and (factor := grads.factor()) is not None:
        fault = f"Every gradient is {factor:.3g} times that of one device, as when the loss is a sum and not a mean."
    else:
        fault = (
            "A mean over unequal counts then needs jaxdist.Loss(mean, weight=count), and what mixes examples must name "
            "the axis, as in BatchNorm(axis_name='data')."
        )
    return f"the step takes {seen.execution.way}, and averages the results. {fault}"
