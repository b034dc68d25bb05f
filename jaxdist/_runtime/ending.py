"""How a process leaves its job: after its saves are on disk, and without leaving the others to wait for it for ever.

At exit, JAX waits five minutes for the other processes and then aborts. That is too long for a peer that is stuck in a
collective, and too short for one that exports a model. So a process that ends says so in the coordinator's key-value
store, and waits without a limit. Each of the others fails if it is waiting for the ended one:

- after a few seconds, if that is certain: it has made more calls of this library than the ended process ever did, or
  it is inside `multihost_utils`;
- after five minutes, if it runs a program of the user's own on arrays that span processes.
"""

import atexit
import concurrent.futures
import contextlib
import dataclasses
import inspect
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxdist._common.trees import is_concrete_array
from jaxdist._runtime import progress

GRACE_VARIABLE = "JAXDIST_GRACE"  # The launcher passes its --grace to its processes in this variable.
_FIRST_TO_END = "jaxdist/ended/first"
_PREEMPTION_NOTICE = "RECEIVED_PREEMPTION_NOTICE"  # JAX sets this key once any process has had SIGTERM.
_POLL_SECONDS = 1.0
_LEAST_PATIENCE_SECONDS = 3.0
_USUAL_GRACE_SECONDS = 25.0  # Kubernetes and SLURM send SIGKILL after 30 seconds.
_CLEAN_UP_SECONDS = 2.0
_POLLS_BEFORE_NOTICE = 5
_POLLS_IF_CERTAIN = 3
_POLLS_IF_IN_DOUBT = 300  # A device that waits for a peer looks like one that works.
_A_YEAR_IN_MS = 365 * 24 * 3600 * 1000
_CLIENT_ERRORS = jax.errors.JaxRuntimeError, ValueError  # The ValueError comes once the client is shut down.

# These releases of Python refuse new threads as soon as the script returns, and Orbax starts some late in a save.
SAVES_OUTLIVE_THE_SCRIPT = not (3, 12) <= sys.version_info < (3, 12, 3)

_saves: set[concurrent.futures.Future[Any]] = set()


def finish_before_exit(save: concurrent.futures.Future[Any]) -> None:
    _saves.add(save)
    save.add_done_callback(_saves.discard)
    # `atexit` would come too late: by then Python refuses the threads that Orbax needs to finish.
    threading._register_atexit(concurrent.futures.wait, [save])  # type: ignore[attr-defined]


def finish_saves() -> None:
    concurrent.futures.wait(list(_saves))


@dataclasses.dataclass
class SigtermState:
    """What this process knows of SIGTERM. Once the signal is caught, the script is told to save, or the process ends.

    Attributes:
        has_come: Whether the signal has reached any process of the job.
        is_answered: Whether `stop_requested` has returned True.
        longest_gap: The most seconds that have passed between two calls of `stop_requested`. None before the first.
        has_unsaved_steps: Whether a step has been taken since the last save.
        saved_step: The last step that a `Checkpointer` has begun to write.
        open_checkpointers: The checkpointers whose `with` block has not ended.
    """

    has_come: bool = False
    is_answered: bool = False
    longest_gap: float | None = None
    has_unsaved_steps: bool = False
    saved_step: int = -1
    open_checkpointers: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)

    def note(self) -> None:
        if not self.has_come:
            self.has_come = True
            threading.Thread(target=self._end_unless_answered, name="jaxdist-signal", daemon=True).start()

    def end_if_unanswered(self) -> None:
        if self.has_come and not self.is_answered:
            finish_saves()
            _exit_with_failure(128 + signal.SIGTERM)

    def _end_unless_answered(self) -> None:
        """Ends a script that will not call `stop_requested` again, because it has left its loop or never asks."""
        came_at = busy_at = time.monotonic()
        while not self.is_answered:
            time.sleep(_POLL_SECONDS / 10)
            busy_at = time.monotonic() if _is_in_the_library() else busy_at
            idle = min(time.monotonic() - busy_at, progress.idle_seconds())
            never_asks = self.longest_gap is None and time.monotonic() - came_at > _grace_seconds()
            if never_asks or idle > self._patience():
                self.end_if_unanswered()

    def _patience(self) -> float:
        """For how many seconds after the signal the script may go without a call of the library.

        A pause in a loop looks just like the loop's end, so the process is ended soon only if that loses no step.
        """
        if not self.has_unsaved_steps:
            return _LEAST_PATIENCE_SECONDS
        if self.open_checkpointers and self.longest_gap is not None:
            return math.inf  # Whoever has sent the signal ends the grace period with SIGKILL.
        return max(_grace_seconds(), 2 * (self.longest_gap or 0))


def _grace_seconds() -> float:
    return max(_USUAL_GRACE_SECONDS, float(os.environ.get(GRACE_VARIABLE, 0)))


sigterm = SigtermState()


class UnusableSizeError(ValueError):
    """The job cannot run on this number of devices or processes, however often it is started."""


class PeerWatcher:
    """A thread that watches for the end of the job's other processes, and tells them when this one ends."""

    def __init__(self, rank: int, has_devices: Callable[[], bool]) -> None:
        # JAX does not export the client of its coordinator, but Orbax does.
        from orbax.checkpoint import multihost

        self._rank, self._has_devices, self._client = rank, has_devices, multihost.get_jax_distributed_client
        self._thread = threading.Thread(target=self._watch, name="jaxdist-peers", daemon=True)
        self._has_ended, self._has_raised, self._stop_watching = False, False, threading.Event()

    def start(self) -> None:
        previous_hook = sys.excepthook

        def note_error(*error: Any) -> None:
            self._has_raised = not hasattr(sys, "ps1")  # A prompt goes on after an error.
            previous_hook(*error)

        sys.excepthook = note_error
        self._thread.start()
        atexit.register(self._end)  # It runs before JAX's own, which was registered earlier.

    def cancel(self) -> None:
        """Stops watching, because this process has failed and its launcher will report that."""
        self._stop_watching.set()

    def _end(self) -> None:
        if self._has_raised:
            self._stop_watching.set()
            return
        if jax.distributed.is_initialized() and not self._stop_watching.is_set():
            self._announce(wait_ms=_A_YEAR_IN_MS)
        self._stop_watching.set()
        self._thread.join()  # Python would abort if it ended while this thread is within a call of JAX.

    def _announce(self, wait_ms: int) -> None:
        """Tells the launcher and the other processes that this one has ended, and waits for them to end too."""
        self._has_ended = True
        progress.tell_launcher("ended")
        message = {"rank": self._rank, "calls": progress.joint_calls(), "has_devices": self._has_devices()}
        with contextlib.suppress(*_CLIENT_ERRORS):  # Only the first to end can set the key.
            self._client().key_value_set(_FIRST_TO_END, json.dumps(message))
        with contextlib.suppress(*_CLIENT_ERRORS):
            self._client().wait_at_barrier("jaxdist/end", wait_ms)

    def _watch(self) -> None:
        ended, polls_in_waiting = None, 0
        while not self._stop_watching.wait(_POLL_SECONDS):
            if not self._has_ended and _running_module() == jax.distributed.shutdown.__module__:
                # The script waits in JAX's own barrier. Failing ours sends the others there too.
                self._announce(wait_ms=1)
            with contextlib.suppress(*_CLIENT_ERRORS):
                if not self._has_ended and self._client().key_value_try_get(_PREEMPTION_NOTICE):
                    sigterm.note()
            ended = ended or self._first_to_end()
            if ended is None or not jax.distributed.is_initialized():
                continue
            if ended["rank"] == self._rank:
                polls_in_waiting += 1
                if polls_in_waiting == _POLLS_BEFORE_NOTICE:
                    _say(f"rank {self._rank} has finished, and waits for the others")
            elif ended["has_devices"] and not self._has_ended:
                in_multihost_call = multihost_utils.__name__ in _modules_on_the_stack()
                is_certain = in_multihost_call or progress.joint_calls() > ended["calls"]
                # Host devices run a small program within the call, before its result exists.
                is_in_a_call = _running_module().startswith(("jax.", "jaxdist."))
                is_waiting = (is_in_a_call and (is_certain or _has_joint_arguments())) or _awaits_a_joint_result()
                polls_in_waiting = polls_in_waiting + 1 if is_waiting else 0
                if polls_in_waiting > (_POLLS_IF_CERTAIN if is_certain else _POLLS_IF_IN_DOUBT):
                    _say(
                        f"rank {ended['rank']} has ended, but rank {self._rank} goes on and needs it. All processes "
                        "must make the same calls; where they have different numbers of batches, use trainer.feed."
                    )
                    _exit_with_failure()
        if self._has_raised:  # A scheduler should hear of that at once, and not after JAX's wait.
            time.sleep(_CLEAN_UP_SECONDS)
            _exit_with_failure()

    def _first_to_end(self) -> dict[str, Any] | None:
        """The message of the first process that has ended, if any has."""
        with contextlib.suppress(*_CLIENT_ERRORS):
            return json.loads(self._client().key_value_try_get(_FIRST_TO_END))
        return None


_peer_watcher: PeerWatcher | None = None


def watch_peers(rank: int, has_devices: Callable[[], bool]) -> None:
    global _peer_watcher
    _peer_watcher = PeerWatcher(rank, has_devices)
    _peer_watcher.start()


def leave(error: BaseException | None, *, has_failed: bool) -> None:
    """What a launched process does once its script has returned, or has raised `error`."""
    if has_failed and _peer_watcher is not None:
        _peer_watcher.cancel()
    if isinstance(error, ValueError | AssertionError):
        summary = str(error).partition("\n")[0][:500] or type(error).__name__
        progress.tell_launcher("bad_size" if isinstance(error, UnusableSizeError) else "bad_value", summary)
    finish_saves()


def _awaits_a_joint_result() -> bool:
    """Whether an array that spans several processes is still being computed."""
    with contextlib.suppress(RuntimeError):  # The main thread has just donated one, so it is not waiting.
        return any(not x.is_fully_addressable and not x.is_ready() for x in jax.live_arrays())
    return False


def _has_joint_arguments() -> bool:
    """Whether the function that the main thread is in has an array that spans several processes among its `*args`."""
    if (frame := _innermost_frame()) is None:
        return False
    call = inspect.getargvalues(frame)
    arguments = call.locals.get(call.varargs or "")
    if not isinstance(arguments, tuple | list):
        return False
    arrays = list(filter(is_concrete_array, arguments))
    return any(not x.is_fully_addressable for x in arrays)


def _innermost_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _modules_on_the_stack() -> list[str]:
    """The module of each frame of the main thread, innermost first."""
    innermost = _innermost_frame()
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _running_module() -> str:
    return next(iter(_modules_on_the_stack()), "")


def _is_in_the_library() -> bool:
    """Whether the main thread is within a call of ours, such as a step that compiles."""
    packages = "jaxdist._training", "jaxdist._checkpoints", "jaxdist._runtime.stopping"
    return any(module.startswith(packages) for module in _modules_on_the_stack())


def _say(message: str) -> None:
    sys.stderr.write(f"jaxdist: {message}\n")


def _exit_with_failure(status: int = 1) -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
