"""`verify`: one step of a trainer, held to what one device would have done."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxdist._checks import check_instance, check_positive
from jaxdist._collectives.mean import MeanState
from jaxdist._inspect.check_chain import LONGEST_PERIOD, Replay
from jaxdist._inspect.check_gradients import check_gradients, traits_of
from jaxdist._inspect.probe import Observation, fetch, observe
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._training.chain import chain_for
from jaxdist._training.trainer import Trainer
from jaxdist._transforms.average import AverageState
from jaxdist._transforms.scaling import ScaleByWorkersState
from jaxdist._transforms.sync import NoSyncState, all_reduce
from jaxdist._trees import PyTree, named_leaves, nodes_of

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
    """Takes a step and compares its gradients, updates and optimizer state with those of one device.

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

    with jax.default_matmul_precision("float32"):  # accelerators round float32 products by default
        seen = observe(trainer, start, batch, context=context, tx_args=tx_args, per_replica=per_replica)
        if not seen.record.weight.sum() > 0:
            raise ValueError("The batch has a weight of 0, so there is no gradient to compare. Give another.")
        tx = chain_for(trainer.tx, trainer.precision, seen.start["params"])
        replay = Replay(tx, seen, tx_args or {}, per_replica or {}, rtol)
        findings = [*_gradients(trainer, seen, batch, context, rtol), *_chain(replay, seen.before)]
    errors = {check: error for check, error in findings if error is not None}
    return Verification(errors, tuple(note for note, error in findings if error is None))


def _gradients(trainer: Trainer, seen: Observation, batch: PyTree, context: Any, rtol: Any) -> Iterator[Finding]:
    traits, whose = traits_of(trainer, seen, batch, context), "the loss"
    if traits.is_random:
        steady = dataclasses.replace(trainer, loss_fn=trainer.eval_fn)
        can_run = trainer.plan.mesh.shape["stage"] == 1 or isinstance(trainer.eval_fn, StagedLoss)
        random = "The loss draws random numbers, which differ from those of one device"
        if not can_run or traits_of(steady, seen, batch, context).is_random:
            yield f"{random}, so its gradients were not compared. Give distribute an eval_fn without dropout.", None
            return
        yield f"{random}, so eval_fn stood in for it.", None
        trainer, whose = dataclasses.replace(steady, tx=all_reduce()), "eval_fn"
        seen = observe(trainer, seen.start, batch, context=context)
    error = check_gradients(trainer, seen, batch, context, rtol or max(1e-3, 8 * traits.eps), traits.eps)
    yield f"{whose} and its gradients match one device", error


def _chain(replay: Replay, state: PyTree) -> Iterator[Finding]:
    is_local = bool(nodes_of(AverageState | NoSyncState, state))
    is_lossy = any(mean.residual is not None or mean.memory is not None for mean in nodes_of(MeanState, state))
    if is_local:
        yield "The replicas are meant to differ, so their updates were not compared with one worker's.", None
    else:
        yield "the replicas' updates agree", replay.check_agreement()

    if is_lossy:
        yield "A compressor is meant to change the updates, so they were not compared with one device.", None
    elif is_local or replay.per_replica:
        yield "the updates match the same replicas on one device", replay.check_against_the_same_workers()
    else:
        if scales := bool(nodes_of(ScaleByWorkersState, state)):
            yield "scale_by_workers is meant to enlarge the updates, so a factor for the replicas was allowed.", None
        error = replay.check_against_one_worker(scales_with_workers=scales)
        yield "the updates and the optimizer state match one device", error

    if len(nodes_of(AverageState, state)) == 1:
        spread = replay.check_first_round()
        missed = f"No round over the whole model came within {LONGEST_PERIOD} steps, so none was checked."
        yield missed if spread is None else "the replicas agree after a round", spread
