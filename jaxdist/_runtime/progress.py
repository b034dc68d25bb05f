"""Heartbeats, the progress that a process reports to its launcher, and a limit on how far it runs ahead of its devices.

A heartbeat is a file in a shared folder. It needs no locks, which outlive a dead machine, and no clocks that agree.
"""

import collections
import contextlib
import functools
import json
import os
import threading
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
from etils import epath
from jax.sharding import Mesh


class Heartbeat:
    """Rewrites a JSON record with a rising count, from a thread, until it is stopped.

    Args:
        revive: Whether to write the file again after another process has removed it.
    """

    def __init__(self, path: epath.Path, record: dict[str, Any], seconds: float, *, revive: bool) -> None:
        self.path, self._record, self._count = path, record, 0
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._write()
        threading.Thread(target=self._beat, args=(seconds, revive), name="jaxdist-heartbeat", daemon=True).start()

    def update(self, **fields: Any) -> None:
        self._record = self._record | fields
        with contextlib.suppress(Exception):  # The next beat tries again.
            self._write()

    def stop(self) -> None:
        with self._lock, contextlib.suppress(Exception):
            self._stopped.set()
            self.path.unlink()

    def _beat(self, seconds: float, revive: bool) -> None:
        while not self._stopped.wait(seconds):
            with contextlib.suppress(Exception):  # A store may be briefly unreachable, with errors of any type.
                if revive or self.path.exists():
                    self._write()

    def _write(self) -> None:
        with self._lock:
            if not self._stopped.is_set():
                self._count += 1
                text = json.dumps(self._record | {"count": self._count})
                if "://" in str(self.path):  # An object appears whole, and a rename would be a second write.
                    self.path.write_text(text)
                else:
                    draft = self.path.with_suffix(".draft")  # so that no reader sees half of a record
                    draft.write_text(text)
                    draft.replace(self.path)


class HeartbeatStatus(NamedTuple):
    record: dict[str, Any]
    beats: int  # how often this listener has seen it change, which is never for the file of a dead process
    is_silent: bool


class Listener:
    """Follows the heartbeats whose names match `pattern`. One is silent after `patience` seconds without a change."""

    def __init__(self, folder: epath.Path, pattern: str, patience: float) -> None:
        self._folder, self._pattern, self._patience = folder, pattern, patience
        self._known: dict[str, tuple[HeartbeatStatus, float]] = {}

    def listen(self) -> dict[str, HeartbeatStatus]:
        """What is in the folder now, by the stem of each file's name."""
        known, self._known = self._known, {}
        for path in self._folder.glob(self._pattern):
            before, changed_at = known.get(path.stem, (None, time.monotonic()))
            record = _read(path) or (before.record if before else {})
            has_changed = before is not None and record != before.record
            changed_at = time.monotonic() if has_changed else changed_at
            is_silent = time.monotonic() - changed_at > self._patience
            beats = before.beats + has_changed if before else 0
            self._known[path.stem] = HeartbeatStatus(record, beats, is_silent), changed_at
        return {name: sighting for name, (sighting, _) in self._known.items()}


def _read(path: epath.Path) -> dict[str, Any] | None:
    # The file may have just been removed, its machine may have died while writing it, or its store may be unreachable.
    with contextlib.suppress(Exception):
        return dict(json.loads(path.read_text()))
    return None


# A process sends its launcher a note by writing a file of that name. This variable names the process's folder for them.
NOTES_VARIABLE = "JAXDIST_NOTES"
Note: TypeAlias = Literal["progress", "trained", "stopped", "ended", "bad_size", "bad_value"]
_SECONDS_BETWEEN_NOTES = 0.1  # Writing a file at every step would slow a short step down.

_latest_results: collections.deque[jax.Array] = collections.deque(maxlen=2)
_joint_calls = 0
_told_at = _active_at = 0.0


def tell_launcher(note: Note, text: str = "") -> None:
    if folder := os.environ.get(NOTES_VARIABLE):
        with contextlib.suppress(OSError):  # A cleaner of temporary files must not end the training.
            Path(folder, note).write_text(text, encoding="utf-8", errors="replace")


def note_call(mesh: Mesh | None = None) -> None:
    """Notes the start of work that every process of `mesh`, by default of the job, must take part in."""
    global _joint_calls
    if mesh is None or _spans_the_job(mesh):
        _joint_calls += 1
    note_progress()


def note_progress() -> None:
    global _told_at, _active_at
    _active_at = time.monotonic()
    if time.monotonic() - _told_at > _SECONDS_BETWEEN_NOTES:
        _told_at = time.monotonic()
        tell_launcher("progress")


def idle_seconds() -> float:
    """The time since the library was last called."""
    return time.monotonic() - _active_at


def joint_calls() -> int:
    """How many calls this process has begun that need all the processes.

    In a correct job, no process ever gets beyond the number at which another has ended.
    """
    return _joint_calls


def note_result(result: jax.Array) -> None:
    """Notes a result of the program that has just been queued."""
    if result.ndim == 0:  # A larger one would hold on to the devices' memory.
        _latest_results.append(result)
    note_trained()


@functools.cache
def note_trained() -> None:
    tell_launcher("trained")


def wait_for_previous_step() -> None:
    """Waits for the program before the latest one. The devices stay busy, but the host gets no further ahead."""
    if len(_latest_results) == 2 and not _latest_results[0].is_deleted():
        _latest_results[0].block_until_ready()


@functools.cache
def _spans_the_job(mesh: Mesh) -> bool:
    return len({device.process_index for device in mesh.devices.flat}) == jax.process_count()


_MAX_IN_FLIGHT = 16
_in_flight: collections.deque[jax.Array] = collections.deque()


def throttle(result: jax.Array, mesh: Mesh) -> None:
    """Notes a result of the program that was just queued, and waits for the oldest if there are too many.

    Under jax 0.10, host devices deadlock once about 64 programs are queued, whatever has queued them. So the queue is
    the process's: with one for each trainer, a sweep that steps many trainers in turn would hang.
    """
    if isinstance(result, jax.core.Tracer):
        return
    note_result(result)
    if mesh.devices.flat[0].platform != "cpu":
        return
    _in_flight.append(result)
    if len(_in_flight) >= _MAX_IN_FLIGHT and not (oldest := _in_flight.popleft()).is_deleted():
        try:
            oldest.block_until_ready()
        except jax.errors.JaxRuntimeError:
            # That program may have been another trainer's. This raises only if the new one depends on it.
            result.block_until_ready()
