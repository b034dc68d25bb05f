"""Refuses a link that communicates where one of optax's wrappers would spoil it.

In a step of the user's own, nothing else can: the wrapper tells the link nothing, and JAX does not object to a
collective under a condition that differs between workers. But while the link is traced, the wrapper is on the stack.
The trainer has the whole chain's trace, and lacks only a way to weigh replicas that differ.
"""

import sys
import traceback
from types import FrameType

import jax

from jaxdist._collectives.axes import Axes, checked, varying, worker_count
from jaxdist._common.trees import is_inexact
from jaxdist._transforms.wrapping import step_context

_DEADLOCK = "can differ between the workers, and those that communicate would wait for ever for those that do not"
_UNWEIGHTED = "which adds up the gradients without their batch_weight"
_OUR_WRAPPERS = ", or use jaxdist.loss_scaled to skip steps and jaxdist.accumulate to add them up"
_SHARED_SUM = "which keeps each worker's own sum of gradients in its state, but here all workers share one state"


def refuse_if_hidden(link: str, axes: Axes, *, is_weighted: bool = False) -> None:
    context = step_context()
    if worker_count(axes) == 1 or (context is not None and not (context.is_local and is_weighted)):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        fault = _fault(frame, axes, is_weighted) if frame.f_globals.get("__name__", "").startswith("optax.") else None
        if fault and (context is None or fault == _UNWEIGHTED):
            wrapper = frame.f_code.co_qualname.partition(".")[0]
            # `accumulate` has a sum for each worker too.
            other_fix = "" if fault == _SHARED_SUM else _OUR_WRAPPERS
            raise ValueError(
                f"jaxdist.{link} is inside optax.{wrapper}, {fault}. Keep it outside, as in optax.chain("
                f"jaxdist.all_reduce(), optax.{wrapper}(optimizer, ...)){other_fix}."
            )


def _fault(frame: FrameType, axes: Axes, is_weighted: bool) -> str | None:
    match frame.f_code.co_qualname.split(".")[:2]:
        case ["apply_if_finite", _]:
            return f"whose condition {_DEADLOCK}"
        case ["conditionally_transform" | "conditionally_mask", _] if frame.f_locals.get("condition_kwargs"):
            return f"whose condition reads keywords that {_DEADLOCK}"
        case ["MultiSteps", "update"] if "should_skip_update" in frame.f_locals:
            skips = getattr(frame.f_locals["self"]._should_skip_update_fn, "__qualname__", "")
            if not skips.startswith("MultiSteps."):
                return f"whose should_skip_update_fn {_DEADLOCK}"
            if is_weighted:
                return _UNWEIGHTED
            tracked = {axis for axis in checked(axes) if jax.lax.axis_size(axis) > 1}
            sums = filter(is_inexact, jax.tree.leaves(frame.f_locals["state"].acc_grads))
            return None if all(tracked <= varying(x) for x in sums) else _SHARED_SUM
    return None
