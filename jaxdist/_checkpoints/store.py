"""A directory of steps, each a manifest and numbered arrays. The only file that knows Orbax."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

_COMMITTED = "commit_success.txt"  # Orbax writes it last.
_CONTENTS = {"arrays", "manifest", "_CHECKPOINT_METADATA"}
_TEMPORARY = ".orbax-checkpoint-tmp"


class Store:
    """Reading changes nothing on disk and waits for no other process, so any program may watch a running job."""

    def __init__(self, directory: str | os.PathLike[str], keep: int | None) -> None:
        directory = os.fspath(directory)
        self.directory = epath.Path(directory if "://" in directory else os.path.abspath(os.path.expanduser(directory)))
        if self.directory.exists() and not self.directory.is_dir():
            raise NotADirectoryError(f"{self.directory} is a file, but checkpoints need a directory.")
        self._keep = keep
        self._pending: tuple[int, concurrent.futures.Future[None]] | None = None

    def steps(self) -> list[int]:
        """The complete steps, oldest first."""
        paths = self.directory.iterdir() if self.directory.exists() else ()
        return sorted(int(path.name) for path in paths if path.name.isdecimal() and (path / _COMMITTED).exists())

    def write(self, step: int, manifest: dict[str, Any], arrays: Mapping[int, jax.Array]) -> None:
        """Copies the arrays to the host, and writes them in the background. Every process must call it."""
        path = self.directory / str(step)
        items = ocp.args.Composite(
            manifest=ocp.args.JsonSave(manifest),
            arrays=ocp.args.PyTreeSave({str(index): array for index, array in arrays.items()}),
        )
        with self._writing(step):
            self.directory.mkdir(parents=True, exist_ok=True)
            writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
            writer.save(path, args=items, force=_is_remnant(path))
        background = concurrent.futures.ThreadPoolExecutor(1)
        self._pending = step, background.submit(self._finish, writer)
        background.shutdown(wait=False)
        # `atexit` would come too late: by then Python refuses the threads that Orbax needs to finish.
        threading._register_atexit(concurrent.futures.wait, [self._pending[1]])  # type: ignore[attr-defined]

    def wait(self) -> None:
        if self._pending is not None:
            (step, future), self._pending = self._pending, None
            with self._writing(step):
                future.result()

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
        """Reports any failure as damage to `step`. Orbax and TensorStore raise many types, plain `Exception` too."""
        try:
            yield
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            older = [other for other in self.steps() if other < step]
            fix = f" Move it away to resume from step {older[-1]}." if older else ""
            raise ValueError(
                f"The checkpoint of step {step} in {self.directory} is damaged: {_summary(error)}.{fix}"
            ) from error

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise OSError(f"Saving step {step} in {self.directory} failed: {_summary(error)}.") from error

    def _finish(self, writer: Any) -> None:
        writer.close()  # Waits for the write, and raises if it failed: only a complete step replaces an old one.
        if jax.process_index() != 0:
            return
        ours = [path for step in self.steps() if ((path := self.directory / str(step)) / "manifest").exists()]
        for path in ours[: -self._keep] if self._keep else ():
            (path / _COMMITTED).unlink()  # First, so that a crash leaves no half-deleted step that counts as whole.
            path.rmtree()
        for path in self.directory.glob(f"[0-9]*{_TEMPORARY}*"):
            path.rmtree()


def _is_remnant(path: epath.Path) -> bool:
    """Whether `path` holds only what an interrupted write leaves, and so may be written over."""
    return path.is_dir() and {child.name.partition(_TEMPORARY)[0] for child in path.iterdir()} <= _CONTENTS


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".") or type(error).__name__
