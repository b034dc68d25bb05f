"""One writer for each folder.

A writer keeps a heartbeat in the folder. Another job that hears it is refused; one that hears nothing takes the folder
over. A lock would be simpler, but object stores have none, and on NFS it can outlive the machine that held it.
"""

import contextlib
import os
import socket
import time
import uuid
import weakref
from pathlib import Path
from typing import Any

from etils import epath  # type: ignore[import-untyped]

from jaxdist._runtime.progress import Heartbeat, Listener

_BEAT_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.1


class Claim:
    """This process's right to write to `folder`, for as long as anything refers to it."""

    def __init__(self, folder: epath.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.name = f".writer-{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        record = {"host": socket.gethostname(), "namespace": _namespace(), "pid": os.getpid()}
        # Announcing comes before listening, so that two jobs that start together cannot miss each other.
        heartbeat = Heartbeat(folder / self.name, record, _BEAT_SECONDS, revive=False)
        release = weakref.finalize(self, _release, heartbeat, os.getpid())
        try:
            _outlast_others(folder, heartbeat.path.stem)
        except BaseException:
            release()
            raise


_claims: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()


def claim(folder: epath.Path) -> Claim:
    """The claim that all of this process's checkpointers share. It is made anew if another job has taken it over."""
    key = str(folder) if "://" in str(folder) else os.path.realpath(folder)
    held = _claims.get(key)
    if held is None or not (folder / held.name).exists():
        held = _claims[key] = Claim(folder)
    return held


def is_visible(folder: epath.Path, name: str) -> bool:
    """Whether this process sees the claim that another has made. A network file system may take a moment."""
    deadline = time.monotonic() + _PATIENCE_SECONDS / 2
    with contextlib.suppress(OSError):  # NFS remembers for a minute that a folder was missing, unless told to make it.
        folder.mkdir(parents=True, exist_ok=True)
    while not (folder / name).exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _outlast_others(folder: epath.Path, own: str) -> None:
    listener = Listener(folder, ".writer-*.json", _PATIENCE_SECONDS)
    while others := {name: other for name, other in listener.listen().items() if name != own}:
        for name, other in others.items():
            # Of two that start together, the earlier gives the later the time to withdraw.
            if other.beats >= (1 if name < own else 3):
                raise OSError(
                    f"Another job writes to {folder}: process {other.record['pid']} on {other.record['host']}. Use "
                    "another directory, or end that job. Reading, as with restore(), is possible meanwhile."
                )
            if other.is_silent or _is_gone(other.record):
                (folder / f"{name}.json").unlink(missing_ok=True)
                (folder / f"{name}.draft").unlink(missing_ok=True)
        time.sleep(_POLL_SECONDS)


def _is_gone(record: dict[str, Any]) -> bool:
    """Whether the writer was a process of this Linux machine and has ended, which spares a restart the wait."""
    is_local = record.get("host") == socket.gethostname() and record.get("namespace") == _namespace() != ""
    if not is_local:
        return False
    try:
        os.kill(record["pid"], 0)
        state = Path(f"/proc/{record['pid']}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return state == "Z"  # It has ended, but in a container nobody may ever reap it.


def _namespace() -> str:
    """Within which a process id means something. Containers on one machine may share its name."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _release(heartbeat: Heartbeat, pid: int) -> None:
    if os.getpid() == pid:  # and not a forked data loader
        heartbeat.stop()
