"""The first half of `verify`: compares a step's loss, gradients, metrics and variables with those of one device.

If they differ, it runs more steps to find the likely cause.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._common.traits import replicas_may_differ
from jaxdist._common.trees import PyTree, floats, with_floats
from jaxdist._passes.optional import CONSTRAIN, FLOAT8, FUSE, OPTIONAL_PASSES, OUR_FAULT, RECOMPUTE, SPLIT
from jaxdist._passes.options import Recompute
from jaxdist._plans.plan import data_parallel
from jaxdist._training.trainer import Trainer
from jaxdist._transforms.loss_scaling import loss_scaled
from jaxdist._transforms.sync import all_reduce
from jaxdist._verify.probe import Arrays, Comparison, Observation, named_arrays, norm, observe, weighted_mean

# Takes a step, the reference step, `rtol`, and the relative error that rounding may cause.
_Compare = Callable[[Observation, Observation, float, float], Comparison]
# To estimate rounding, each weight is nudged by one rounding error. A sum in another order rounds at every term, so the
# real error may be this many times larger.
_ROUNDINGS = 30
# By default, an array may be off by this many times the machine epsilon.
_EPSILONS = 8
# One float8 matmul is off by about 4%, and the errors of many add up as those of independent draws do.
_FLOAT8_RTOL, _FLOAT8_NOISE = 0.25, 2**-6


def check_against_one_device(
    trainer: Trainer, observed: Observation, batch: PyTree, context: PyTree, rtol: float | None
) -> float:
    """Compares with the same loss on the whole batch at once, without any optional pass, and gives the worst error."""
    tx = loss_scaled(all_reduce(), initial_scale=observed.scale) if observed.scale else all_reduce()
    if observed.execution.trace.matmuls:
        return _check_float8(dataclasses.replace(trainer, tx=tx), observed, batch, context, rtol)
    plain = dataclasses.replace(
        trainer, tx=tx, accumulate=1, memory_limit=None, offload=False, skip_passes=OPTIONAL_PASSES
    )
    reference = _on_the_whole_batch(plain, observed, batch, context)
    if broken := [name for name, x in _loss_and_gradients(reference).items() if not np.isfinite(x).all()]:
        raise AssertionError(
            f"{', '.join(broken[:5])}: not finite even on one device. The fault is in the loss or batch."
        )
    eps = _epsilon(observed)
    tolerances = rtol or max(1e-3, _EPSILONS * eps), max(1e-5, 2 * eps)

    @functools.cache
    def moved_by_rounding(compare: _Compare) -> Comparison:
        return compare(_on_the_whole_batch(plain, _nudged(observed, eps), batch, context), reference, *tolerances)

    def compared(compare: _Compare, step: Observation) -> Comparison:
        comparison = compare(step, reference, *tolerances)
        if comparison.is_within_tolerance():
            return comparison
        # What is only the rounding error of the largest array may be as large as the error which that one may have.
        allowed = compare(step, reference, tolerances[0], _EPSILONS * eps).noise
        noise = {name: max(allowed[name], comparison.noise[name]) for name in _only_noise(moved_by_rounding(compare))}
        return comparison._replace(noise={**comparison.noise, **noise})

    def cause(compare: _Compare, failed: Comparison) -> str:
        moved = moved_by_rounding(compare).errors()
        if all(error <= max(failed.rtol, _ROUNDINGS * moved.get(name, 0)) for name, error in failed.errors().items()):
            return "rounding, since one device's own numbers move about as far if its weights are rounded. Raise rtol."
        for name in _passes_in_use(observed):
            without = dataclasses.replace(trainer, skip_passes=(*trainer.skip_passes, name))
            rerun = observe(without, observed.start, batch, context=context)
            if compared(compare, rerun).is_within_tolerance():
                return (
                    f"the pass {name!r}, without which the step agrees with one device. {OUR_FAULT}, so please report "
                    f"it. Until it is mended, give distribute skip_passes={without.skip_passes}."
                )
        if observed.execution.batch_layout.groups > 1:
            return _cause_in_independent_batches(compare, observed, failed)
        return (
            f"neither rounding nor an optional pass. {OUR_FAULT} or of the compiler, unless the loss gives other "
            "numbers each time that it runs, so please report it. Until it is mended, try a plan with other axes."
        )

    checks = {
        "The loss and its gradients": _compare_gradients,
        "The metrics": _compare_metrics,
        "The changes of the variables": _compare_variables,
    }
    worst = 0.0
    for what, compare in checks.items():
        comparison = compared(compare, observed)
        reason = "" if comparison.is_within_tolerance() else cause(compare, comparison)
        worst = max(worst, comparison.require(f"{what} differ from those of one device", reason))
    return worst


def _check_float8(trainer: Trainer, observed: Observation, batch: PyTree, context: PyTree, rtol: float | None) -> float:
    """Checks the step without float8, whose rounding would hide a small fault, and then compares the two steps."""
    without = dataclasses.replace(trainer, skip_passes=(*trainer.skip_passes, FLOAT8))
    in_bfloat16 = observe(without, observed.start, batch, context=context)
    worst = check_against_one_device(without, in_bfloat16, batch, context, rtol)
    comparison = _compare_gradients(observed, in_bfloat16, max(rtol or 0, _FLOAT8_RTOL), _FLOAT8_NOISE)
    cause = (
        "that this model is too sensitive to float8, as when its rounding changes a router's choices, or a token's "
        'features differ by more than 10,000 times. Compare some training with precision="bfloat16", or raise rtol.'
    )
    return max(worst, comparison.require("The loss and its gradients in float8 differ from those in bfloat16", cause))


def _nudged(observed: Observation, eps: float) -> Observation:
    """`observed` with each starting weight changed by one rounding error."""
    rng = np.random.default_rng(0)
    weights = [(x * (1 + eps * rng.choice([-1, 1], x.shape))).astype(x.dtype) for x in floats(observed.before.params)]
    params = with_floats(observed.before.params, weights)
    return observed._replace(before=dataclasses.replace(observed.before, params=params))


def _only_noise(moved: Comparison) -> list[str]:
    """The arrays that nudging the weights moves by about their own size. Without rounding, they would be zero."""
    return [name for name, x in moved.actual.items() if 2 * norm(x - moved.expected[name]) > norm(moved.expected[name])]


def _passes_in_use(observed: Observation) -> list[str]:
    """The optional passes that have changed this step."""
    execution = observed.execution
    is_used = {
        FUSE: bool(execution.trace.fusions) or execution.passes.has_blocks,
        SPLIT: execution.split is not None,
        RECOMPUTE: bool(
            execution.passes.precision or execution.passes.recompute != Recompute() or execution.runner.runs_stages
        ),
        CONSTRAIN: not execution.manual_axes,
    }
    return [name for name, flag in is_used.items() if flag and name not in execution.skipped]


def uncompared_variables(observed: Observation) -> list[str]:
    """The names of the variables that are meant to differ from one device's.

    That is all of them if the replicas differ. With independent microbatches, it is those that move with each call of
    the loss, such as running means.
    """
    merges, batch_layout = observed.execution.merges, observed.execution.batch_layout
    if replicas_may_differ(observed.before.opt_state) and batch_layout.replicas > 1:
        return list(merges)
    return [name for name, merge in merges.items() if merge.is_mean and batch_layout.groups > batch_layout.replicas]


def _on_the_whole_batch(trainer: Trainer, observed: Observation, batch: PyTree, context: PyTree) -> Observation:
    """The reference step, on one device.

    A `shard_map` that names the plan's mesh cannot run on one device. In that case every replica gets the whole batch,
    and only the first one counts.
    """
    if not any(isinstance(eqn.params["mesh"], jax.sharding.Mesh) for eqn in observed.execution.trace.shard_maps):
        one_device = data_parallel(logical_rules=trainer.plan.logical_rules, devices=jax.local_devices()[:1])
        return observe(dataclasses.replace(trainer, plan=one_device), observed.start, batch, context=context)
    replicas = trainer.plan.replicas
    unsplit = dataclasses.replace(
        trainer, plan=dataclasses.replace(trainer.plan, microbatches=1), independent_microbatches=True
    )
    repeated = jax.tree.map(lambda x: np.concatenate([x] * replicas), batch)
    return observe(
        unsplit, observed.start, repeated, context=context, per_replica={"participating": np.arange(replicas) == 0}
    )


def _epsilon(observed: Observation) -> float:
    """The machine epsilon of the narrowest float type in which the loss computes."""
    atoms = (var for eqn in observed.execution.trace.equations for var in (*eqn.invars, *eqn.outvars))
    dtypes = {getattr(var.aval, "dtype", "int32") for var in atoms}
    dtypes.add(precision.dtype if (precision := observed.execution.passes.precision) else jnp.float32)
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact))


def _compare_gradients(observed: Observation, reference: Observation, rtol: float, rounding: float) -> Comparison:
    expected, actual = _loss_and_gradients(reference), _loss_and_gradients(observed)
    # A gradient that should be zero, like that of attention's key bias, is rounding noise from the large ones.
    return Comparison(actual, expected, _noise(expected, _gradient_sizes(observed), rounding), rtol)


def _compare_metrics(observed: Observation, reference: Observation, rtol: float, rounding: float) -> Comparison:
    actual, expected = named_arrays(metrics=observed.metrics), named_arrays(metrics=reference.metrics)
    actual = {name: x for name, x in actual.items() if np.isfinite(expected[name]).all()}
    noise = _noise(expected, {**expected, **_gradient_sizes(observed)}, rounding)  # A mean may cancel to 0, too.
    return Comparison(actual, expected, noise, rtol)


def _compare_variables(observed: Observation, reference: Observation, rtol: float, rounding: float) -> Comparison:
    """Compares the changes, since a slow running mean would hide a wrong one."""
    compared = observed.execution.merges.keys() - uncompared_variables(observed)
    names = [f"variables/{name}".rstrip("/") for name in compared]
    before, *after = (
        named_arrays(variables=x) for x in (observed.before.variables, observed.variables, reference.variables)
    )
    start = {name: np.nan_to_num(before[name], posinf=0, neginf=0) for name in names if name in before}
    actual, expected = ({name: new[name] - x for name, x in start.items()} for new in after)
    noise = _noise(expected, expected, rounding)
    noise = {name: x + 1e-6 * norm(start[name]) for name, x in noise.items()}
    return Comparison(actual, expected, noise, rtol)


def _gradient_sizes(observed: Observation) -> Arrays:
    """The mean of the absolute values of the replicas' gradients, which is their size before they cancel."""
    sizes = named_arrays(grads=weighted_mean(jax.tree.map(np.abs, observed.record.grads), observed.record.weight))
    return {name: x / (observed.scale or 1) for name, x in sizes.items()}


def _noise(expected: Arrays, sizes: Arrays, rounding: float) -> dict[str, float]:
    """Each array's rounding error, as a norm, if its entries were as large as those of the largest of `sizes`."""
    largest = np.nanmax([0, *(norm(x) / math.sqrt(x.size) for x in sizes.values())])
    return {name: rounding * largest * math.sqrt(x.size) for name, x in expected.items()}


def _loss_and_gradients(observed: Observation) -> Arrays:
    grads = named_arrays(grads=weighted_mean(observed.record.grads, observed.record.weight))
    return {
        **named_arrays(loss=observed.metrics["loss"]),
        **{name: x / (observed.scale or 1) for name, x in grads.items()},
    }


def _cause_in_independent_batches(compare: _Compare, observed: Observation, comparison: Comparison) -> str:
    """The likely cause of a difference, if each replica or microbatch is a batch of its own to the loss."""
    grads = comparison._replace(actual={name: x for name, x in comparison.actual.items() if name != "loss"})
    if compare is _compare_metrics:
        fault = "That does not give a metric that is no mean, such as a count or a maximum."
    elif compare is _compare_variables:
        fault = "The statistics of one replica cannot be merged into those of the whole batch."
    elif not all(np.isfinite(x).all() for x in comparison.actual.values()):
        fault = "One gives NaN, as a mean over no tokens does. Return jaxdist.Loss(mean, weight=count)."
    elif not grads.is_within_tolerance() and (factor := grads.factor()) is not None:
        fault = f"Every gradient is {factor:.3g} times that of one device, as when the loss is a sum and not a mean."
    else:
        fault = (
            "A mean over unequal counts then needs jaxdist.Loss(mean, weight=count), and what mixes examples must name "
            "the axis, as in BatchNorm(axis_name='data')."
        )
    return f"the step takes {observed.execution.way}, and averages the results. {fault}"
