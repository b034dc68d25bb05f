"""`stop_requested`: after SIGTERM, all the processes of a job agree on the step at which to save and stop."""

import atexit
import dataclasses
import os
import signal
import threading
import time
from types import FrameType

import jax
from jax.experimental import multihost_utils

from jaxdist._common.checks import check_count
from jaxdist._runtime import progress
from jaxdist._runtime.ending import sigterm
from jaxdist._runtime.exchange import from_each
from jaxdist._runtime.schedulers import current_job
from jaxdist._runtime.start import require_coordinator


@dataclasses.dataclass
class _StopState:
    """What the calls of `stop_requested` remember."""

    step: int | None = None  # the step of the last call
    steps_seen: int = 0
    is_due: bool = False
    asked_at: float | None = None
    is_caught: bool = False


_stop_state = _StopState()


def stop_requested(step: int) -> bool:
    """Whether to save and stop now. After SIGTERM to any process, it turns true on all of them at the same step.

    Every process must call it at the same steps. It lets the host run at most one step ahead of the devices, so that
    no queue of steps stands between the signal and the save. SIGTERM is caught from the first `Checkpointer` or call
    on. If no call follows it, as after the loop, the process ends with status 143 once its saves are on disk.

    Args:
        step: The number of the step that was just taken. Asking twice about one step gives one answer.

    Returns:
        False until the agreed step, and True from then on.

    Example:
        >>> jd.stop_requested(1)
        False
    """
    check_count("step", step, least=0)
    if int(step) == _stop_state.step or _stop_state.is_due:
        return _stop_state.is_due
    if _stop_state.step is None:
        require_coordinator("stop_requested")
        if not catch_sigterm():
            raise RuntimeError("Only the main thread can catch SIGTERM. Make the first call of stop_requested there.")
    else:
        progress.note_trained()
    _stop_state.step = int(step)
    _stop_state.steps_seen += 1
    sigterm.has_unsaved_steps |= int(step) > sigterm.saved_step

    progress.wait_for_previous_step()
    gap = time.monotonic() - (_stop_state.asked_at or time.monotonic())
    _stop_state.asked_at = time.monotonic()
    sigterm.longest_gap = max(sigterm.longest_gap or 0, gap)
    _stop_state.is_due = sigterm.is_answered = _all_agree_to_stop()
    progress.note_progress()
    if _stop_state.is_due:
        progress.tell_launcher("stopped")
    return _stop_state.is_due


def _all_agree_to_stop() -> bool:
    if _jax_catches_sigterm():
        # JAX agrees on one more than the largest number so far, and answers only to that very number. With the caller's
        # steps, a signal would be lost if it came before the first call of a resumed run, or if the calls skip steps.
        return multihost_utils.reached_preemption_sync_point(_stop_state.steps_seen)
    return any(from_each(lambda: sigterm.has_come))


def _jax_catches_sigterm() -> bool:
    return jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]


def catch_sigterm() -> bool:
    """Installs a handler for SIGTERM, and returns whether the signal is now caught. Only the main thread can."""
    if _stop_state.is_caught or _jax_catches_sigterm():
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    previous, _stop_state.is_caught = signal.getsignal(signal.SIGTERM), True

    def note(number: int, frame: FrameType | None) -> None:
        sigterm.note()
        if callable(previous):
            previous(number, frame)

    signal.signal(signal.SIGTERM, note)
    atexit.register(sigterm.end_if_unanswered)
    if hasattr(os, "register_at_fork"):  # A pool of data loaders ends its processes with this signal.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, previous or signal.SIG_DFL))
    return True


def catch_sigterm_if_unhandled() -> None:
    """Catches SIGTERM for a script that saves, and so may call `stop_requested` later. Its own handler stays."""
    will_join = not jax.distributed.is_initialized() and current_job() is not None
    if not will_join and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        catch_sigterm()
