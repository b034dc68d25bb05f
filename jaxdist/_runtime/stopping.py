"""`stop_requested`."""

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
class _Requests:
    step: int | None = None  # the last that was asked about
    steps_seen: int = 0
    is_due: bool = False
    asked_at: float | None = None
    is_caught: bool = False


_requests = _Requests()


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
    if int(step) == _requests.step or _requests.is_due:
        return _requests.is_due
    if _requests.step is None:
        require_coordinator("stop_requested")
        if not catch_sigterm():
            raise RuntimeError("Only the main thread can catch SIGTERM. Make the first call of stop_requested there.")
    else:
        progress.note_trained()
    _requests.step = int(step)
    _requests.steps_seen += 1
    sigterm.has_unsaved_steps |= int(step) > sigterm.saved_step

    progress.catch_up()
    gap = time.monotonic() - (_requests.asked_at or time.monotonic())
    _requests.asked_at, sigterm.longest_gap = time.monotonic(), max(sigterm.longest_gap or 0, gap)
    _requests.is_due = sigterm.is_answered = _have_all_heard()
    progress.note_progress()
    if _requests.is_due:
        progress.tell_launcher("stopped")
    return _requests.is_due


def _have_all_heard() -> bool:
    if _jax_catches_it():
        # JAX agrees on one more than the largest number so far, and answers only to that very number. With the caller's
        # steps, a signal would be lost if it came before the first call of a resumed run, or if the calls skip steps.
        return multihost_utils.reached_preemption_sync_point(_requests.steps_seen)
    return any(from_each(lambda: sigterm.has_come))


def _jax_catches_it() -> bool:
    return jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]


def catch_sigterm() -> bool:
    """Whether SIGTERM is caught from now on. Only the main thread can see to that."""
    if _requests.is_caught or _jax_catches_it():
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    previous, _requests.is_caught = signal.getsignal(signal.SIGTERM), True

    def note(number: int, frame: FrameType | None) -> None:
        sigterm.note()
        if callable(previous):
            previous(number, frame)

    signal.signal(signal.SIGTERM, note)
    atexit.register(sigterm.end_if_unanswered)
    if hasattr(os, "register_at_fork"):  # A pool of data loaders ends its processes with this signal.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, previous or signal.SIG_DFL))
    return True


def prepare_to_stop() -> None:
    """For a script that saves, and so may come to ask. One with a handler of its own knows what it wants."""
    will_join = not jax.distributed.is_initialized() and current_job() is not None
    if not will_join and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        catch_sigterm()
