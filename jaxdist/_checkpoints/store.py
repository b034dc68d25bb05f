"""A directory of steps, each a manifest and numbered arrays. The only file that calls Orbax.

Nothing is removed or written over unless it is known to be one of our steps. Orbax's `CheckpointManager` takes every
numbered folder for its own, whoever wrote it, so it does not decide here.

A folder has one writer, which keeps a heartbeat there. Another job that hears it is refused; one that hears nothing
takes the folder over. A lock would be simpler, but object stores have none, and on NFS it can outlive the machine that
held it.
"""

import concurrent.futures
import contextlib
import itertools
import json
import os
import re
import socket
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec
import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxdist._checkpoints.manifest import FORMAT, StepManifest
from jaxdist._common.checks import warn
from jaxdist._runtime.ending import finish_before_exit
from jaxdist._runtime.exchange import DamagedError, from_each, from_first
from jaxdist._runtime.progress import Heartbeat, Listener

MARKER = "commit_success.txt"  # Orbax writes it last.
_ITEMS = {"arrays", "manifest"}
_ORBAX_RECORD = "_CHECKPOINT_METADATA"
_TEMPORARY = ".orbax-checkpoint-tmp"
_MISSING = FileNotFoundError, NotADirectoryError, IsADirectoryError
# How TensorStore says that the store has failed, and not the data: by its status, or by any error number but ENOENT.
_STORAGE_ERROR = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED|CANCELLED|UNKNOWN):"
    r"|(OS error |os_error_code=.)(?!(2|20|21)\b)\d"
)
_NUMBER = "(0|[1-9][0-9]*)"


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


def step_folders(directory: epath.Path) -> dict[int, epath.Path]:
    """The folders that are named after a step and hold what we write, whole or not. Oldest first."""
    paths = directory.iterdir() if exists(directory) else ()
    found = {int(path.name): path for path in paths if re.fullmatch(_NUMBER, path.name) and _names_in(path) & _ITEMS}
    return dict(sorted(found.items()))


def is_marked(path: epath.Path) -> bool:
    """Whether a step's folder has the marker that Orbax writes when a save is complete."""
    return exists(path / MARKER)


def exists(path: epath.Path) -> bool:
    """Whether `path` exists. Unlike `path.exists()`, it raises if the file system fails."""
    with contextlib.suppress(*_MISSING):
        return path.exists() if is_remote(path) else bool(os.stat(path))
    return False


def was_committed(path: epath.Path) -> bool:
    """Whether Orbax's record says that the step is complete, and its manifest is intact.

    This serves where the marker has been lost. Before Orbax 0.12.3, no marker was written.
    """
    with contextlib.suppress(*_MISSING, ValueError, AttributeError):
        record = json.loads((path / _ORBAX_RECORD).read_text())
        return record.get("commit_timestamp_nsecs") is not None and _intact_manifest(path) is not None
    return False


def prune(directory: epath.Path, keep: int | None) -> None:
    """Removes interrupted writes, and all steps but the latest `keep` and the last finite one.

    Only the directory's writer may call it.
    """
    steps = step_folders(directory).values() if keep else ()
    complete = [path for path in steps if is_marked(path) and _holds_only_our_files(path)]
    ours = {path: manifest for path in complete if (manifest := _intact_manifest(path))}
    last_finite = [path for path, manifest in ours.items() if manifest.is_finite][-1:]
    older = list(ours)[:-keep] if keep else []
    for path in (path for path in older if path not in last_finite):
        # A crash must not leave a half-deleted step that counts as whole.
        if is_remote(path):
            (path / _ORBAX_RECORD).unlink(missing_ok=True)
            (path / MARKER).unlink()
            path.rmtree()
        else:
            path.rename(path.with_name(f"{path.name}{_TEMPORARY}-{os.getpid()}"))
    for path in list(directory.iterdir()):
        if re.fullmatch(_NUMBER + re.escape(_TEMPORARY) + "[-0-9]*", path.name) and _holds_only_our_files(path):
            path.rmtree()


def make_room(directory: epath.Path, step: int) -> epath.Path | None:
    """Clears the way for `step`, which is not complete. Returns where an earlier try at it has been moved."""
    path, temporary = directory / str(step), directory / f"{step}{_TEMPORARY}"
    for each in path, temporary:  # Orbax would remove the second without looking.
        if (each.exists() or os.path.islink(each)) and not _holds_only_our_files(each):
            raise OSError(f"{each} is in the way, and is not known to be an interrupted save. Move it away")
    return set_aside(path) if path.exists() else None


def set_aside(path: epath.Path) -> epath.Path:
    """Gives a step a name under which it neither counts nor is pruned."""
    names = (f"{path.name}.damaged{f'-{n}' if n else ''}" for n in itertools.count())
    target = next(path.with_name(name) for name in names if not path.with_name(name).exists())
    path.rename(target)
    return target


def _intact_manifest(path: epath.Path) -> StepManifest | None:
    """The manifest in a step's folder, if it is intact, of that step, and in a format that this release knows."""
    with contextlib.suppress(*_MISSING, ValueError, LookupError, TypeError):
        data = json.loads((path / "manifest" / "metadata").read_text())
        return StepManifest.from_json(data, int(path.name)) if data["format"] <= FORMAT else None
    return None


def _holds_only_our_files(path: epath.Path) -> bool:
    """Whether a folder has only what a save writes. A symbolic link does not, as it may lead to another run's step."""
    if os.path.islink(path) or not path.is_dir():
        return False
    return _names_in(path) <= {*_ITEMS, _ORBAX_RECORD, MARKER} and not any(
        os.path.islink(path / item) for item in _ITEMS
    )


def _names_in(path: epath.Path) -> set[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # It may be being pruned.
        return {child.name.partition(_TEMPORARY)[0] for child in path.iterdir()}
    return set()


class Store:
    """A directory of steps.

    Reading changes nothing on disk and waits for no other process, so any program may watch a running job.
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int | None) -> None:
        self.directory = _as_path(os.fspath(directory))
        if self.directory.exists() and not self.directory.is_dir():
            raise NotADirectoryError(f"{self.directory} is a file, but checkpoints need a directory.")
        self._keep = keep
        self._pending: tuple[int, concurrent.futures.Future[None]] | None = None
        self._claim: WriterClaim | None = None  # in process 0
        self._claim_seen_by_all: str | None = None
        self._warned_of: set[int] = set()

    def steps(self) -> list[int]:
        """The complete steps, oldest first."""
        found = step_folders(self.directory)
        return [step for step, path in found.items() if is_marked(path) or self._counts_without_marker(step, path)]

    def is_there(self) -> bool:
        """Whether the directory exists. If not, it checks the file system on which the first save will make it."""
        if not (is_found := exists(self.directory)) and not is_remote(self.directory):
            _require_renames(epath.Path(next(filter(Path.exists, Path(self.directory).parents))))
        return is_found

    def claim(self) -> None:
        """Makes this job the directory's one writer, and checks that all its processes see the same directory."""

        def name_of_claim() -> str:
            self._claim = claim(self.directory)
            return self._claim.name

        name = from_first(name_of_claim)
        if name != self._claim_seen_by_all:
            sees_it = from_each(lambda: is_visible(self.directory, name))
            if unable := [process for process, sees in enumerate(sees_it) if not sees]:
                raise OSError(
                    f"The processes do not share {self.directory}: process {unable[0]} does not see what process 0 "
                    "writes there. Give all of them the same folder, on a file system that every machine mounts."
                )
            self._claim_seen_by_all = name

    def release(self) -> None:
        self._claim = None

    def write(self, step: int, manifest: dict[str, Any], arrays: Mapping[int, jax.Array]) -> None:
        """Copies the arrays to the host, and writes them in the background. Every process must call it."""
        items = ocp.args.Composite(
            manifest=ocp.args.JsonSave(manifest),
            arrays=ocp.args.PyTreeSave({str(index): array for index, array in arrays.items()}),
        )
        with self._writing(step):
            if moved_to := from_first(lambda: str(make_room(self.directory, step) or "")):
                warn(f"An incomplete step {step} was in the way, and has been moved to {moved_to}.")
            writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
            writer.save(self.directory / str(step), args=items)
        background = concurrent.futures.ThreadPoolExecutor(1)
        self._pending = step, background.submit(self._finish, writer)
        background.shutdown(wait=False)
        finish_before_exit(self._pending[1])

    def wait(self) -> None:
        if self._pending is not None:
            (step, future), self._pending = self._pending, None
            with self._writing(step):
                future.result()

    def set_aside(self, step: int) -> str:
        return from_first(lambda: str(set_aside(self.directory / str(step))))

    def lost_steps(self) -> list[int]:
        """The steps that are no longer complete. On a file system, only a complete save gets its step's name."""
        found = {} if is_remote(self.directory) else step_folders(self.directory)
        return sorted(found.keys() - self.steps())

    def read_manifest(self, step: int) -> Any:
        return ocp.JsonCheckpointHandler().restore(self.directory / str(step) / "manifest")

    def read_arrays(self, step: int, wanted: Mapping[int, jax.ShapeDtypeStruct]) -> dict[int, jax.Array]:
        if not wanted:
            return {}
        item = {str(index): array for index, array in wanted.items()}
        how = ocp.checkpoint_utils.construct_restore_args(item)
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
            args = ocp.args.PyTreeRestore(item, restore_args=how, partial_restore=True)
            arrays = reader.restore(self.directory / str(step) / "arrays", args=args)
            return {index: arrays[str(index)] for index in wanted}

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator[None]:
        """Turns an error into `OSError` if the storage has failed, and otherwise into `DamagedError`.

        Orbax raises many types, plain `Exception` too.
        """
        try:
            yield
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            if fault := _storage_error(error):
                raise OSError(
                    f"Step {step} in {self.directory} cannot be read: {_summary(fault)}. Try again."
                ) from error
            older = [other for other in self.steps() if other < step]
            fix = f" Use resume(), or move it away, to resume from step {older[-1]}." if older else ""
            message = f"The checkpoint of step {step} in {self.directory} is damaged: {_summary(error)}."
            raise DamagedError(message + fix) from error

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except Warning:  # A filter has made it an error.
            raise
        except Exception as error:
            raise OSError(f"Saving step {step} in {self.directory} failed: {_summary(error)}.") from error

    def _counts_without_marker(self, step: int, path: epath.Path) -> bool:
        counts = was_committed(path)
        # An object store has no atomic rename, so there a save in flight looks the same.
        if step not in self._warned_of and path.exists() and (counts or not is_remote(path)):
            self._warned_of.add(step)
            verdict = "It counts, since Orbax recorded it as complete" if counts else "It does not count as a step"
            warn(f"{path} has no {MARKER}. {verdict}, and it is kept until you remove it.")
        return counts

    def _finish(self, writer: Any) -> None:
        held = self._claim
        writer.close()  # Waits for the write, and raises if it failed: only a complete step replaces an old one.
        if held is not None and (self.directory / held.name).exists():
            prune(self.directory, self._keep)


def _as_path(directory: str) -> epath.Path:
    scheme, is_url, _ = directory.partition("://")
    if not is_url:
        return epath.Path(os.path.abspath(os.path.expanduser(directory)))
    if scheme != "gs":
        raise ValueError(
            f"Checkpoints cannot be kept at {directory}: Orbax writes to file systems and to gs://, but not to "
            f"{scheme}://. Give a folder on a file system that can rename, which a mounted S3 bucket cannot."
        )
    # Otherwise gcsfs remembers each listing for ever, and never sees the steps or the heartbeats of other processes.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(directory)


def _storage_error(error: BaseException | None) -> BaseException | None:
    """Among an error and its causes, one that says nothing about the data, such as a stale handle or a time-out."""
    while error is not None:
        is_from_a_client = type(error).__module__.partition(".")[0] in ("gcsfs", "google", "aiohttp", "requests")
        if (
            is_from_a_client
            or _STORAGE_ERROR.search(str(error))
            or (isinstance(error, OSError) and not isinstance(error, _MISSING))
        ):
            return error
        error = error.__cause__
    return None


def _summary(error: BaseException) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".") or type(error).__name__


_BEAT_SECONDS = 1.0
_REMOTE_FACTOR = 3  # Google Cloud Storage allows one write a second to an object, at most.
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.1


class WriterClaim:
    """This process's right to write to `folder`, for as long as anything refers to it."""

    def __init__(self, folder: epath.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_remote(folder):
            _require_renames(folder)
        self.name = f".writer-{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        record = {"host": socket.gethostname(), "namespace": _namespace(), "pid": os.getpid()}
        # Announcing comes before listening, so that two jobs that start together cannot miss each other.
        time_factor = _REMOTE_FACTOR if is_remote(folder) else 1
        heartbeat = Heartbeat(folder / self.name, record, time_factor * _BEAT_SECONDS, revive=False)
        release = weakref.finalize(self, _release, heartbeat, os.getpid())
        try:
            _wait_for_other_writers(folder, heartbeat.path.stem, time_factor * _PATIENCE_SECONDS)
        except BaseException:
            release()
            raise


_claims: weakref.WeakValueDictionary[str, WriterClaim] = weakref.WeakValueDictionary()


def claim(folder: epath.Path) -> WriterClaim:
    """The claim that all of this process's checkpointers share. It is made anew if another job has taken it over."""
    key = str(folder) if "://" in str(folder) else os.path.realpath(folder)
    held = _claims.get(key)
    if held is None or not (folder / held.name).exists():
        held = _claims[key] = WriterClaim(folder)
    return held


def _require_renames(folder: epath.Path) -> None:
    """Raises if the file system cannot rename a folder, which is how a step becomes complete."""
    trial = folder / f".trial-{uuid.uuid4().hex[:8]}"
    trial.mkdir()
    try:
        trial = trial.rename(trial.with_suffix(".renamed"))
    except OSError as error:
        raise OSError(
            f"The file system of {folder} cannot rename a folder ({error}), which a checkpoint needs to be whole or "
            "absent. A mounted S3 bucket cannot. Save to a disk or to gs://, and copy complete steps from there."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            trial.rmdir()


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


def _wait_for_other_writers(folder: epath.Path, own: str, patience: float) -> None:
    """Returns once every other claim on `folder` is gone or stale, and raises if one of them is alive."""
    listener = Listener(folder, ".writer-*.json", patience)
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
    """Identifies this boot and PID namespace, within which a process id is unique. Containers may share a host name."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _release(heartbeat: Heartbeat, pid: int) -> None:
    if os.getpid() == pid:  # and not a forked data loader
        heartbeat.stop()
