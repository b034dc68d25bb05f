"""`verify`: one step of a trainer, held to what one device would have done."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._analysis.jaxprs import shape_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.trace import Trace
from jaxdist._common.checks import check_instance, check_positive
from jaxdist._common.traits import Traits, replicas_may_differ, traits_in
from jaxdist._common.trees import PyTree, named_leaves
from jaxdist._pipeline.layers.graph import NoCutError
from jaxdist._plans.mesh import DATA
from jaxdist._plans.plan import data_parallel
from jaxdist._training.chain import chain_for, mesh_of_one_device
from jaxdist._training.inputs import Inputs
from jaxdist._training.planning import Planner
from jaxdist._training.state import fetch
from jaxdist._training.trainer import Trainer
from jaxdist._transforms.loss_scaling import loss_scaled
from jaxdist._transforms.sync import all_reduce
from jaxdist._verify.check_chain import LONGEST_PERIOD, Replay
from jaxdist._verify.probe import Arrays, Comparison, Observation, arrays, norm, observe, weighted_mean


def check_against_one_device(
    trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree, rtol: float | None
) -> float:
    """Compares with the same loss on the whole batch at once, and gives the worst error."""
    tx = loss_scaled(all_reduce(), initial_scale=seen.scale) if seen.scale else all_reduce()
    plain = dataclasses.replace(trainer, tx=tx, accumulate=1, fuse=False, memory_limit=None, offload=False)
    reference = _on_the_whole_batch(plain, seen, batch, context)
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


Finding = tuple[str, float | None]  # a check with its worst error, or a note on what could not be checked


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found.

    Attributes:
        errors: For each check that was passed, the worst relative error of a leaf.
        notes: What could not be compared with one device, and why.
    """

    errors: Mapping[str, float]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        passed = [f"ok    {check} (worst error {error:.1g})" for check, error in self.errors.items()]
        return "\n".join(passed + [f"note  {note}" for note in self.notes])


def verify(
    trainer: Trainer,
    params: PyTree,
    batch: PyTree,
    *,
    variables: PyTree = None,
    frozen: PyTree = None,
    context: Any = None,
    tx_args: Mapping[str, Any] | None = None,
    per_replica: Mapping[str, Any] | None = None,
    rtol: float | None = None,
) -> Verification:
    """Takes a step and compares its gradients, metrics, variables, updates and optimizer state with one device's.

    One device must hold the model and the batch, so use small ones. The caller's arrays stay valid.

    Args:
        trainer: From `distribute`.
        params, variables, frozen: As for `trainer.init`.
        batch, context, tx_args, per_replica: As for `trainer.step`.
        rtol: How far a leaf may be off, as a share of its norm. By default 0.001, or more under half precision.

    Returns:
        What was checked, and what was left out because it is meant to differ. Print it.

    Raises:
        AssertionError: Names the worst leaves and the likely cause.

    Example:
        >>> tx = optax.chain(jd.all_reduce(), optax.adam(0.1))
        >>> jd.verify(jd.distribute(lambda w, x: (w * x).mean(), tx), 1.0, jnp.arange(8.0)).notes
        ()
    """
    check_instance("trainer", trainer, Trainer, "jaxdist.distribute(loss_fn, tx)")
    if rtol is not None:
        check_positive("rtol", rtol)
    start, batch = {"params": params, "variables": variables, "frozen": frozen}, fetch(batch)
    for name, leaf in named_leaves(start | {"batch": batch}):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(f"{name} is only a shape, but verify runs a step. Give arrays, or use trainer.report.")

    # Accelerators round float32 products by default.
    with jax.default_matmul_precision("float32"):
        seen = observe(trainer, start, batch, context=context, tx_args=tx_args, per_replica=per_replica)
        if seen.record.weight.sum() == 0:
            raise ValueError("The batch has a weight of 0, so there is no gradient to compare. Give another.")
        is_reweighted = not {"batch_weight", "participating"}.isdisjoint([*(tx_args or ()), *(per_replica or ())])
        findings = list(_check_loss(trainer, seen, batch, context, rtol, is_reweighted))
        tx = chain_for(trainer.tx, trainer.precision, seen.before.params)
        replay = Replay(tx, seen, tx_args or {}, per_replica or {}, rtol)
        with mesh_of_one_device():
            findings += _check_chain(replay, traits_in(seen.before.opt_state))
    errors = {check: error for check, error in findings if error is not None}
    return Verification(errors, tuple(note for note, error in findings if error is None))


def _check_loss(
    trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree, rtol: float | None, is_reweighted: bool
) -> Iterator[Finding]:
    """With `is_reweighted`, the step has weighed the replicas as the caller said, which one device cannot do."""
    trace, cut = seen.execution.trace, seen.execution.cut
    is_random = trace.is_random and cut.groups > 1  # A single group draws what one device does.
    if is_random and cut.replicas > 1 and _draws_for_examples(trace):
        check_own_draws(trainer, seen, batch, context)
        yield "the replicas draw random numbers of their own", 0.0
    if is_random:
        trainer = dataclasses.replace(trainer, loss_fn=trainer.eval_fn)
        random = "The loss draws random numbers, which differ from those of one device"
        if not _can_stand_in(trainer, seen, batch, context):
            yield f"{random}, so its gradients were not compared. Give distribute an eval_fn without dropout.", None
            return
        yield f"{random}, so eval_fn stood in for it.", None
    if is_random or is_reweighted:
        seen = observe(dataclasses.replace(trainer, tx=all_reduce()), seen.start, batch, context=context)

    error = check_against_one_device(trainer, seen, batch, context, rtol)
    yield f"{'eval_fn' if is_random else 'the loss'} and its gradients match one device", error
    if names := uncompared_variables(seen):
        yield (
            f"Variables such as {names[0]!r} follow the replicas or the microbatches, so they were not compared.",
            None,
        )


def _draws_for_examples(trace: Trace) -> bool:
    drawn = (eqn.outvars[0] for eqn in trace.equations if describe(eqn).kind is Kind.RANDOM)
    return any(size % trace.inputs.rows == 0 for var in drawn for size in shape_of(var)[:1])


def _can_stand_in(trainer: Trainer, seen: Observation, batch: PyTree, context: PyTree) -> bool:
    """Whether this trainer's loss draws no random numbers, and can be trained under its plan."""
    try:
        trace = Planner(trainer).trace(seen.before, Inputs(batch, context, {}, {}))
    except NoCutError:
        return False
    return not trace.is_random


def _check_chain(replay: Replay, declared: list[Traits]) -> Iterator[Finding]:
    is_local = any(traits.replicas_differ for traits in declared)
    if is_local:
        yield "The replicas are meant to differ, so their updates were not compared with one worker's.", None
    else:
        yield "the replicas' updates agree", replay.check_agreement()

    if any(traits.is_lossy for traits in declared):
        yield "A compressor is meant to change the updates, so they were not compared with one device.", None
    elif is_local or replay.per_replica:
        yield "the updates match the same replicas on one device", replay.check_against_the_same_workers()
    else:
        if scales := any(traits.scales_with_workers for traits in declared):
            yield (
                "The updates are meant to grow with the replicas, as under scale_by_workers, so that was allowed.",
                None,
            )
        error = replay.check_against_one_worker(scales_with_workers=scales)
        yield "the updates and the optimizer state match one device", error

    if any(traits.variables_field for traits in declared):
        spread = replay.check_rounds()
        missed = f"No round over the whole model came within {LONGEST_PERIOD} steps, so none was checked."
        yield missed if spread is None else "the replicas agree after a round", spread
