"""`verify`: takes one step of a trainer, and compares it with what one device would have done."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdist._analysis.jaxprs import shape_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.trace import Trace
from jaxdist._common.checks import check_instance, check_positive
from jaxdist._common.traits import Traits, traits_in
from jaxdist._common.trees import PyTree, named_leaves
from jaxdist._pipeline.layers.graph import NoPartitionError
from jaxdist._training.inputs import checked_call
from jaxdist._training.planning import Planner
from jaxdist._training.state import fetch
from jaxdist._training.trainer import Trainer
from jaxdist._training.wrapped_chain import chain_for, mesh_of_one_device
from jaxdist._transforms.sync import all_reduce
from jaxdist._verify.check_chain import LONGEST_PERIOD, ChainReplay
from jaxdist._verify.check_loss import check_against_one_device, uncompared_variables
from jaxdist._verify.probe import Observation, named_arrays, observe


def _check_replicas_draw_differently(trainer: Trainer, observed: Observation, batch: PyTree, context: PyTree) -> None:
    """Gives every replica the same rows. If their gradients are then equal, they drew the same random numbers."""
    replicas = observed.execution.batch_layout.replicas
    repeated = jax.tree.map(lambda x: np.concatenate([x[: max(1, len(x) // replicas)]] * replicas), batch)
    stacks = named_arrays(grads=observe(trainer, observed.start, repeated, context=context).record.grads).values()
    if any(stack.any() for stack in stacks) and all((stack == stack[0]).all() for stack in stacks):
        raise AssertionError(
            "The loss draws random numbers for its examples, but all replicas draw the same ones. Likely cause: a key "
            "that is the same everywhere, used where it cannot be reached, as in a shard_map. Declare "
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
        rtol: How far a leaf may be off, as a share of its norm. By default 0.001, or more under a `precision`.

    Returns:
        What was checked, and what was left out because it is meant to differ. Print it.

    Raises:
        AssertionError: Names the worst leaves and the likely cause. To find that, it runs the step again without each
            optional pass, and sees how far rounding alone moves one device's numbers.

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

    # By default, accelerators round the operands of a float32 matmul.
    with jax.default_matmul_precision("float32"):
        observed = observe(trainer, start, batch, context=context, tx_args=tx_args, per_replica=per_replica)
        if observed.record.weight.sum() == 0:
            raise ValueError("The batch has a weight of 0, so there is no gradient to compare. Give another.")
        is_reweighted = not {"batch_weight", "participating"}.isdisjoint([*(tx_args or ()), *(per_replica or ())])
        # Clients that a round leaves out count for nothing either.
        is_reweighted |= any(traits.drawn for traits in traits_in(observed.before.opt_state))
        findings = list(_check_loss(trainer, observed, batch, context, rtol, is_reweighted))
        tx = chain_for(trainer.tx, trainer.precision, observed.before.params)
        replay = ChainReplay(tx, observed, tx_args or {}, per_replica or {}, rtol)
        with mesh_of_one_device():
            findings += _check_chain(replay, traits_in(observed.before.opt_state))
    errors = {check: error for check, error in findings if error is not None}
    return Verification(errors, tuple(note for note, error in findings if error is None))


def _check_loss(
    trainer: Trainer, observed: Observation, batch: PyTree, context: PyTree, rtol: float | None, is_reweighted: bool
) -> Iterator[Finding]:
    """Compares the loss and its gradients with one device's, as far as they are meant to agree.

    `is_reweighted` says that the caller has given the replicas weights of their own. One device cannot do that, so the
    step is then observed again without them.
    """
    trace, batch_layout = observed.execution.trace, observed.execution.batch_layout
    is_random = trace.is_random and batch_layout.groups > 1  # On the whole batch, the draws are one device's.
    if is_random and batch_layout.replicas > 1 and _draws_for_examples(trace):
        _check_replicas_draw_differently(trainer, observed, batch, context)
        yield "the replicas draw random numbers of their own", 0.0
    if is_random:
        trainer = dataclasses.replace(trainer, loss_fn=trainer.eval_fn)
        random = "The loss draws random numbers, which differ from those of one device"
        if not _is_deterministic(trainer, observed, batch, context):
            yield f"{random}, so its gradients were not compared. Give distribute an eval_fn without dropout.", None
            return
        yield f"{random}, so eval_fn stood in for it.", None
    if is_random or is_reweighted:
        observed = observe(dataclasses.replace(trainer, tx=all_reduce()), observed.start, batch, context=context)

    error = check_against_one_device(trainer, observed, batch, context, rtol)
    yield f"{'eval_fn' if is_random else 'the loss'} and its gradients match one device", error
    if names := uncompared_variables(observed):
        yield (
            f"Variables such as {names[0]!r} follow the replicas or the microbatches, so they were not compared.",
            None,
        )


def _draws_for_examples(trace: Trace) -> bool:
    drawn = (eqn.outvars[0] for eqn in trace.equations if describe(eqn).kind is Kind.RANDOM)
    return any(size % trace.inputs.rows == 0 for var in drawn for size in shape_of(var)[:1])


def _is_deterministic(trainer: Trainer, observed: Observation, batch: PyTree, context: PyTree) -> bool:
    """Whether this trainer's loss draws no random numbers, and can be trained under its plan."""
    try:
        trace = Planner(trainer).trace(observed.before, checked_call(trainer, batch, context).inputs)
    except NoPartitionError:
        return False
    return not trace.is_random


def _check_chain(replay: ChainReplay, declared: list[Traits]) -> Iterator[Finding]:
    """Checks the chain's updates, except for what its traits say is meant to differ from one device."""
    replicas_differ = any(traits.replicas_differ for traits in declared)
    if replicas_differ:
        yield "The replicas are meant to differ, so their updates were not compared with one worker's.", None
    else:
        yield "the replicas' updates agree", replay.check_agreement()

    if any(traits.is_lossy for traits in declared):
        yield "A compressor is meant to change the updates, so they were not compared with one device.", None
    elif replicas_differ or replay.per_replica:
        yield "the updates match the same replicas on one device", replay.check_against_the_same_workers()
    else:
        if scales := any(traits.scales_with_workers for traits in declared):
            yield (
                "The updates are meant to grow with the replicas, as under scale_by_workers, so that was allowed.",
                None,
            )
        error = replay.check_against_one_worker(scales_with_workers=scales)
        yield "the updates and the optimizer state match one device", error

    if any(traits.overlaps for traits in declared):
        yield "Overlapped rounds leave each replica its latest update, so no round was checked for agreement.", None
    elif any(traits.variables_field for traits in declared):
        spread = replay.check_rounds()
        missed = f"No round over the whole model came within {LONGEST_PERIOD} steps, so none was checked."
        yield missed if spread is None else "the replicas agree after a round", spread
