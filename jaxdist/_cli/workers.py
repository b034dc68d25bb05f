"""The processes of one machine: started together, heard line by line, ended together."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO, Self, TextIO

_GRACE_SECONDS = 3.0

# Leads the workers' process group and kills it when its input closes, which happens however the launcher ends.
_GUARD = """
import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
os.write(1, b"ready")
os.read(0, 1)
os.killpg(0, signal.SIGKILL)
"""


class Workers:
    """Runs `command` once for each rank in `environments`. No worker, or child of one, outlives the `with` block."""

    def __init__(self, command: Sequence[str], environments: Mapping[int, Mapping[str, str]]) -> None:
        self._command, self._environments = command, environments
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._relays: list[threading.Thread] = []

    def __enter__(self) -> Self:
        pipe = subprocess.PIPE
        self._guard = subprocess.Popen([sys.executable, "-ISc", _GUARD], stdin=pipe, stdout=pipe, process_group=0)
        try:
            if self._guard.stdout:
                self._guard.stdout.read(1)
            for rank, env in self._environments.items():
                self._processes[rank] = process = subprocess.Popen(
                    self._command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=pipe,
                    stderr=pipe,
                    process_group=self._guard.pid,
                )
                for source, sink in (process.stdout, sys.stdout), (process.stderr, sys.stderr):
                    self._relays.append(threading.Thread(target=_relay, args=(rank, source, sink), daemon=True))
                    self._relays[-1].start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.killpg(self._guard.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
        # JAX takes SIGTERM as a notice of preemption and carries on.
        os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()
        for process in self._processes.values():
            process.kill()  # It may have left the group.
            process.wait()
        # A daemon that a worker started may hold the pipes open for ever.
        deadline = time.monotonic() + _GRACE_SECONDS
        for relay in self._relays:
            relay.join(max(0, deadline - time.monotonic()))

    def poll(self) -> dict[int, int | None]:
        """Each rank's exit status: None while it runs, and minus the signal if one ended it."""
        return {rank: process.poll() for rank, process in self._processes.items()}

    def frozen(self) -> list[int]:
        """The ranks that a signal has stopped. It is their peers that exit when the heartbeat runs out."""
        if not hasattr(os, "waitid"):  # macOS before Python 3.13
            return []
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        running = {rank: process.pid for rank, process in self._processes.items() if process.returncode is None}
        events = {rank: os.waitid(os.P_PID, pid, flags) for rank, pid in running.items()}
        return [rank for rank, event in events.items() if event and event.si_code == os.CLD_STOPPED]


_OUTPUT_LOCK = threading.Lock()


def _relay(rank: int, source: IO[bytes], sink: TextIO) -> None:
    # Text mode also ends a line at "\r", so progress bars show up while they run.
    with io.TextIOWrapper(source, errors="replace") as lines:
        for line in lines:
            # If the reader has gone (`| head`), keep draining, or the worker would block.
            with _OUTPUT_LOCK, contextlib.suppress(OSError, UnicodeError):
                sink.write(f"[rank {rank}] {line.rstrip(os.linesep)}\n")
                sink.flush()
