"""Refuses a link that communicates inside an optax wrapper where it could deadlock or would lose its weights.

The wrapper is found on the Python stack, because in a step of the user's own nothing else shows it: the link sees
neither the wrapper's state nor the surrounding jaxpr, and JAX accepts a collective under a condition that differs
between workers. The trainer finds deadlocks in the chain's jaxpr, and relies on this module only for `MultiSteps`
around a weighted mean of replicas that differ.
"""

import sys
import traceback
from types import FrameType

import jax

from jaxdist._collectives.axes import Axes, tracked_axes, varying_axes, worker_count
from jaxdist._common.trees import is_inexact
from jaxdist._transforms.wrapping import step_context

_DEADLOCK = "can differ between the workers, and those that communicate would wait for ever for those that do not"
_UNWEIGHTED = "which adds up the gradients without their batch_weight"
_OUR_WRAPPERS = ", or use jaxdist.loss_scaled to skip steps and jaxdist.accumulate to add them up"
_SHARED_SUM = "which keeps each worker's own sum of gradients in its state, but here all workers share one state"


def refuse_unsafe_wrapper(link: str, axes: Axes, *, is_weighted: bool = False) -> None:
    """Raises if the link of this name, whose `update` is being traced, was called by an unsafe wrapper."""
    context = step_context()
    is_left_to_the_trainer = context is not None and not (context.replicas_differ and is_weighted)
    if worker_count(axes) == 1 or is_left_to_the_trainer:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith("optax."):
            continue
        fault = _fault_of_wrapper(frame, axes, is_weighted)
        if fault and (context is None or fault == _UNWEIGHTED):
            wrapper = frame.f_code.co_qualname.partition(".")[0]
            other_fix = "" if fault == _SHARED_SUM else _OUR_WRAPPERS  # `accumulate` has a sum for each worker too.
            raise ValueError(
                f"jaxdist.{link} is inside optax.{wrapper}, {fault}. Keep it outside, as in optax.chain("
                f"jaxdist.all_reduce(), optax.{wrapper}(optimizer, ...)){other_fix}."
            )


def _fault_of_wrapper(frame: FrameType, axes: Axes, is_weighted: bool) -> str | None:
    """Why the optax function that runs in `frame` is unsafe around a collective, or None if it is safe."""
    match frame.f_code.co_qualname.split(".")[:2]:
        case ["apply_if_finite", _]:
            return f"whose condition {_DEADLOCK}"
        case ["conditionally_transform" | "conditionally_mask", _] if frame.f_locals.get("condition_kwargs"):
            return f"whose condition reads keywords that {_DEADLOCK}"
        case ["MultiSteps", "update"] if "should_skip_update" in frame.f_locals:
            skip_fn_name = getattr(frame.f_locals["self"]._should_skip_update_fn, "__qualname__", "")
            if not skip_fn_name.startswith("MultiSteps."):  # The default, which never skips, is defined there.
                return f"whose should_skip_update_fn {_DEADLOCK}"
            if is_weighted:
                return _UNWEIGHTED
            tracked = {axis for axis in tracked_axes(axes) if jax.lax.axis_size(axis) > 1}
            sums = filter(is_inexact, jax.tree.leaves(frame.f_locals["state"].acc_grads))
            return None if all(tracked <= varying_axes(x) for x in sums) else _SHARED_SUM
    return None
