"""The processes of one machine: starting them, relaying their output line by line, and ending them."""

import codecs
import contextlib
import io
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Self, TextIO

from jaxdist._runtime.progress import NOTES_VARIABLE, Note

_PIPE_POLL_SECONDS = 0.1
_LARGEST_PIPE = 2**20  # bytes, so one read takes all that a pipe holds
_ONE_LINE_AT_A_TIME = threading.Lock()


class Relay:
    """Copies one pipe of a worker to `sink`, however slowly that is read.

    Attributes:
        heard_at: When the worker last wrote, by `time.monotonic`. Waiting for a slow reader counts as writing.
    """

    def __init__(self, rank: int, source: IO[bytes], sink: TextIO) -> None:
        self._prefix, self._source, self._sink = f"[rank {rank}] ", source, sink
        self.heard_at = time.monotonic()
        self._worker_is_gone = threading.Event()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Returns once all that the worker wrote has been passed on. Call it after the worker has ended."""
        self._worker_is_gone.set()
        self._thread.join()

    def _copy(self) -> None:
        # Universal newlines also end a line at "\r", so progress bars show up while they run.
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), translate=True)
        unfinished = ""
        for chunk in self._chunks():
            self.heard_at = float("inf")
            *lines, unfinished = (unfinished + decoder.decode(chunk)).split("\n")
            self._write(lines)
            self.heard_at = time.monotonic()
        if rest := unfinished + decoder.decode(b"", final=True):
            self._write([rest.removesuffix("\n")])

    def _chunks(self) -> Iterator[bytes]:
        """What the worker writes, until it has ended. A daemon that it has started may hold the pipe open for ever."""
        with self._source, selectors.DefaultSelector() as selector:
            selector.register(self._source, selectors.EVENT_READ)
            is_last = False
            while not is_last:
                is_last = self._worker_is_gone.is_set()
                if selector.select(0 if is_last else _PIPE_POLL_SECONDS):
                    if not (chunk := os.read(self._source.fileno(), _LARGEST_PIPE)):
                        return
                    yield chunk

    def _write(self, lines: list[str]) -> None:
        encoding = self._sink.encoding or "utf-8"
        for line in lines:
            printable = f"{self._prefix}{line}\n".encode(encoding, "backslashreplace").decode(encoding)
            # If the reader has gone (`| head`), keep draining, or the worker would block.
            with _ONE_LINE_AT_A_TIME, contextlib.suppress(OSError):
                self._sink.write(printable)
                self._sink.flush()


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"jaxdist launch: {message}\n")  # One write, so that no worker's line lands inside it.
        sys.stderr.flush()


POLL_SECONDS = 0.05
_CLEAN_UP_SECONDS = 3.0

# Leads the workers' process group and kills it when its input closes, which happens however the launcher ends.
_GUARD_SCRIPT = """
import os, shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
os.write(1, b"ready")
os.read(0, 1)
shutil.rmtree(sys.argv[1], ignore_errors=True)
os.killpg(0, signal.SIGKILL)
"""


class Workers:
    """Runs `command` once for each rank in `environments`. No worker, or child of one, outlives the `with` block."""

    def __init__(self, command: Sequence[str], environments: Mapping[int, Mapping[str, str]]) -> None:
        self._command, self._environments = command, environments
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._relays: list[Relay] = []
        self._progress: tuple[list[int], float] = [], time.monotonic()

    def __enter__(self) -> Self:
        self._notes = Path(tempfile.mkdtemp(prefix="jaxdist-"))
        guard = [sys.executable, "-ISc", _GUARD_SCRIPT, str(self._notes)]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        try:
            assert self._guard.stdout
            self._guard.stdout.read(1)
            for rank, environment in self._environments.items():
                self._start(rank, environment)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.killpg(self._guard.pid, signal.SIGTERM)
        self.wait(_CLEAN_UP_SECONDS)
        self._guard.communicate()  # JAX takes SIGTERM as a notice of pre-emption and carries on, so the guard kills.
        for process in self._processes.values():
            process.kill()  # It may have left the group.
            process.wait()
        for relay in self._relays:
            relay.finish()

    def poll(self) -> dict[int, int | None]:
        """Each rank's exit status: None while it runs, and minus the signal if one ended it."""
        return {rank: process.poll() for rank, process in self._processes.items()}

    def running(self) -> list[int]:
        return [rank for rank, status in self.poll().items() if status is None]

    def wait(self, seconds: float, give_up: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self.running() and time.monotonic() < deadline and not give_up():
            time.sleep(POLL_SECONDS)

    def send(self, number: signal.Signals) -> None:
        """Signals the workers but not their children, such as the data loaders that a last step still needs."""
        for process in self._processes.values():
            process.send_signal(number)

    def notes(self, note: Note) -> dict[int, str]:
        """The text of `note` from each rank that has sent it."""
        paths = {rank: self._notes / str(rank) / note for rank in self._processes}
        return {rank: path.read_text(encoding="utf-8") for rank, path in paths.items() if path.exists()}

    def quiet_seconds(self) -> float:
        """The time since any worker last made progress or wrote a line. Those that wait at their end are not quiet."""
        stamps = [path.stat().st_mtime_ns for path in self._notes.glob("*/progress")]
        if stamps != self._progress[0] or set(self.running()) <= set(self.notes("ended")):
            self._progress = stamps, time.monotonic()
        return time.monotonic() - max(self._progress[1], *(relay.heard_at for relay in self._relays))

    def frozen(self) -> list[int]:
        """The ranks that a signal has stopped. It is their peers that exit when the heartbeat runs out."""
        if not hasattr(os, "waitid"):  # macOS before Python 3.13
            return []
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        running = {rank: process.pid for rank, process in self._processes.items() if process.returncode is None}
        events = {rank: os.waitid(os.P_PID, pid, flags) for rank, pid in running.items()}
        return [rank for rank, event in events.items() if event and event.si_code == os.CLD_STOPPED]

    def _start(self, rank: int, environment: Mapping[str, str]) -> None:
        (notes := self._notes / str(rank)).mkdir()
        self._processes[rank] = process = subprocess.Popen(
            self._command,
            env={**environment, NOTES_VARIABLE: str(notes)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=self._guard.pid,
        )
        assert process.stdout and process.stderr
        self._relays += [Relay(rank, process.stdout, sys.stdout), Relay(rank, process.stderr, sys.stderr)]
