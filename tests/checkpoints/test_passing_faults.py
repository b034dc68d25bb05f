"""A fault that passes never costs a good checkpoint, and what is saved beside one comes back as it was given."""

import errno
import os
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

import jaxdist as jd
from jaxdist._checkpoints import store
from jaxdist._runtime.progress import Heartbeat, Listener
from tests.checkpoints.states import state_of

STALE = OSError(errno.ESTALE, "Stale file handle")


def saved(folder, *values, **options):
    with jd.Checkpointer(folder, **options) as checkpointer:
        for step, value in enumerate(values, 1):
            checkpointer.save(state_of(np.float32(value), step=step))
    return checkpointer


def test_the_last_finite_step_is_never_pruned(tmp_path):
    assert saved(tmp_path, 1, 2, np.nan, np.inf, np.nan, keep=2).steps() == [2, 4, 5]


@pytest.mark.parametrize(
    ("reader", "error"),
    [
        (ocp.JsonCheckpointHandler, STALE),
        (
            ocp.PyTreeCheckpointHandler,
            ValueError("FAILED_PRECONDITION: Error reading local file [OS error 116: ESTALE]"),
        ),
        (ocp.PyTreeCheckpointHandler, ValueError("UNAVAILABLE: HTTP response code: 503")),
        (ocp.PyTreeCheckpointHandler, FileNotFoundError("as NFS may say once")),
    ],
)
def test_one_failed_read_renames_nothing(tmp_path, monkeypatch, reader, error):
    def fails_once(*args, **keywords):
        monkeypatch.undo()
        raise error

    checkpointer, like = saved(tmp_path, 1, 2), state_of(np.float32(0))
    monkeypatch.setattr(reader, "restore", fails_once)
    if not isinstance(error, FileNotFoundError):
        with pytest.raises(OSError, match=r"Step 2 .* cannot be read.*Try again"):
            checkpointer.resume(like)
    assert checkpointer.resume(like).params == 2 and checkpointer.steps() == [1, 2]


def test_a_folder_that_cannot_be_looked_at_is_not_taken_for_an_incomplete_step(tmp_path, monkeypatch):
    checkpointer, stat = saved(tmp_path, 1, 2), os.stat

    def stale(path, **keywords):
        if str(path).endswith(f"2/{store.MARKER}"):
            raise STALE
        return stat(path, **keywords)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(os, "stat", stale)
        checkpointer.resume(state_of(np.float32(0)))
    assert checkpointer.steps() == [1, 2]


def test_a_heartbeat_outlives_any_error_of_its_store(tmp_path, monkeypatch):
    folder, failures = epath.Path(tmp_path), [RuntimeError("429 Too Many Requests")] * 3
    heartbeat, write = Heartbeat(folder / "beat.json", {}, 0.01, revive=True), type(folder).write_text

    def flaky(path, text):
        if failures:
            raise failures.pop()
        return write(path, text)

    monkeypatch.setattr(type(folder), "write_text", flaky)
    listener, deadline = Listener(folder, "*.json", 1), time.monotonic() + 10
    while (failures or listener.listen()["beat"].beats < 2) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert listener.listen()["beat"].beats >= 2
    heartbeat.stop()


def test_a_file_system_that_cannot_rename_is_named_at_the_start(tmp_path, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", unsupported)
    with pytest.raises(OSError, match=r"cannot rename.*S3.*gs://"):
        jd.Checkpointer(tmp_path / "run").resume(state_of(np.float32(0)))
    assert not list(tmp_path.iterdir())


def test_metadata_comes_back_as_it_was_given(tmp_path):
    given = {"offsets": {0: 4, (1, "a"): None}, "loader": b"\x00\xff", "shape": (2, [3]), "__jaxdist__": 1.5}
    with jd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(state_of(np.float32(0)), metadata=np.uint32([[1, 2]]), local_metadata=given)
        assert checkpointer.local_metadata() == given
        np.testing.assert_array_equal(checkpointer.metadata(), np.uint32([[1, 2]]), strict=True)
