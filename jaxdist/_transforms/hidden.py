"""Refuses a link that communicates where one of optax's wrappers would spoil it.

In a step of the user's own, nothing else can: the wrapper tells the link nothing, and JAX does not object to a
collective under a condition that differs between workers. But while the link is traced, the wrapper is on the stack.
The trainer has the whole chain's trace, and lacks only a way to weigh replicas that differ.
"""

import sys
import traceback
from types import FrameType

from jaxdist._collectives.axes import Axes, worker_count
from jaxdist._transforms.wrapping import step_context

_DEADLOCK = "can differ between the workers, and those that communicate would wait for ever for those that do not"
_UNWEIGHTED = "which adds up the gradients without their batch_weight"


def refuse_if_hidden(link: str, axes: Axes, *, is_weighted: bool = False) -> None:
    context = step_context()
    if worker_count(axes) == 1 or (context is not None and not (context.is_local and is_weighted)):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        fault = _fault(frame, is_weighted) if frame.f_globals.get("__name__", "").startswith("optax.") else None
        if fault and (context is None or fault == _UNWEIGHTED):
            wrapper = frame.f_code.co_qualname.partition(".")[0]
            raise ValueError(
                f"jaxdist.{link} is inside optax.{wrapper}, {fault}. Keep it outside, as in optax.chain("
                f"jaxdist.all_reduce(), optax.{wrapper}(optimizer, ...)), or use jaxdist.loss_scaled to skip steps and "
                "jaxdist.accumulate to add them up."
            )


def _fault(frame: FrameType, is_weighted: bool) -> str | None:
    match frame.f_code.co_qualname.split(".")[:2]:
        case ["apply_if_finite", _]:
            return f"whose condition {_DEADLOCK}"
        case ["conditionally_transform" | "conditionally_mask", _] if frame.f_locals.get("condition_kwargs"):
            return f"whose condition reads keywords that {_DEADLOCK}"
        case ["MultiSteps", "update"] if "should_skip_update" in frame.f_locals:
            skips = getattr(frame.f_locals["self"]._should_skip_update_fn, "__qualname__", "")
            if not skips.startswith("MultiSteps."):
                return f"whose should_skip_update_fn {_DEADLOCK}"
            return _UNWEIGHTED if is_weighted else None
    return None
