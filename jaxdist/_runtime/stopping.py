"""`stop_requested`."""

import dataclasses
import os
import signal
import threading
from types import FrameType

import jax
from jax.experimental import multihost_utils

from jaxdist._common.checks import check_count
from jaxdist._runtime import progress
from jaxdist._runtime.start import require_coordinator


@dataclasses.dataclass
class _Requests:
    step: int | None = None  # the last that was asked about
    steps_seen: int = 0
    is_due: bool = False
    has_signal: bool = False  # of a lone process


_requests = _Requests()


def stop_requested(step: int) -> bool:
    """Whether to save and stop now. After SIGTERM to any process, it turns true on all of them at the same step.

    Every process must call it at the same steps. It lets the host run at most one step ahead of the devices, so that
    no queue of steps stands between the signal and the save. A lone process catches SIGTERM from the first call on.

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
        if not jax.distributed.is_initialized():  # Otherwise JAX has caught the signal since the job was joined.
            _catch_sigterm()
    else:
        progress.note_trained()
    _requests.step = int(step)
    _requests.steps_seen += 1

    progress.catch_up()
    # JAX agrees on one more than the largest number so far, and answers only to that very number. With the caller's
    # steps, a signal would be lost if it came before the first call of a resumed run, or if the calls skip steps.
    _requests.is_due = _requests.has_signal or multihost_utils.reached_preemption_sync_point(_requests.steps_seen)
    progress.note_progress()
    if _requests.is_due:
        progress.tell_launcher("stopped")
    return _requests.is_due


def _catch_sigterm() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("Only the main thread can catch SIGTERM. Make the first call of stop_requested there.")
    previous = signal.getsignal(signal.SIGTERM)

    def note(number: int, frame: FrameType | None) -> None:
        _requests.has_signal = True
        if callable(previous):
            previous(number, frame)

    signal.signal(signal.SIGTERM, note)
    if hasattr(os, "register_at_fork"):  # A pool of data loaders ends its processes with this signal.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, previous or signal.SIG_DFL))
