"""SIGTERM loses no step."""

import os
import re
import signal
import types

import jax
import pytest

import jaxdist as jd
from jaxdist._cli.main import main
from jaxdist._runtime import ending, progress, stopping
from tests.processes import jobs, resuming

RESUMING = "-m", "tests.processes.resuming"


@pytest.mark.exhaustive
def test_sigterm_to_a_lone_process_then_to_a_launcher_then_to_one_worker_loses_no_step(tmp_path):
    def stopped(process, whom):
        """The steps at which the processes started and ended."""
        start = resuming.progress(tmp_path)["step"]
        lines = []
        while not any("starts after" in line for line in lines):
            lines.append(process.stdout.readline())
            assert lines[-1], process.stderr.read()
        assert jobs.eventually(lambda: resuming.progress(tmp_path)["step"] >= start + 2)
        os.kill(process.pid if whom == "parent" else int(re.search(r"process (\d+)", lines[-1])[1]), signal.SIGTERM)
        out = "".join(lines) + process.stdout.read()
        ends = {int(step) for step in re.findall(r"ends after step (\d+)", out)}
        assert {int(step) for step in re.findall(r"starts after step (\d+)", out)} == {start}
        assert ends == {resuming.progress(tmp_path)["step"]} == {resuming.check(tmp_path)}
        return process.wait(jobs.TIMEOUT)

    with jobs.python(*RESUMING, tmp_path) as lone:
        assert stopped(lone, "parent") == 0
    with jobs.launcher("-n", 2, *RESUMING, tmp_path) as launcher:
        assert stopped(launcher, "parent") == 128 + signal.SIGTERM
    with jobs.launcher("-n", 2, "--max-restarts", 1, *RESUMING, tmp_path) as launcher:
        assert stopped(launcher, "worker") == 0


@pytest.fixture
def lone_process(monkeypatch):
    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(stopping, "_requests", stopping._Requests())
    monkeypatch.setattr(stopping, "sigterm", ending.SigtermState())
    monkeypatch.setattr(ending.SigtermState, "end_if_unanswered", lambda self: setattr(self, "is_answered", True))
    yield
    stopping.sigterm.is_answered = True
    signal.signal(signal.SIGTERM, handler)


def test_the_answer_turns_at_the_next_step_and_stays(lone_process):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append("the user's own handler"))
    assert not jd.stop_requested(7)
    signal.raise_signal(signal.SIGTERM)
    assert [jd.stop_requested(step) for step in (7, 8, 9)] == [False, True, True]
    assert heard == ["the user's own handler"]
    with pytest.raises(ValueError, match="step=-1 must be an integer of at least 0"):
        jd.stop_requested(-1)


def test_no_queue_of_steps_stands_between_the_signal_and_the_save(lone_process):
    waited_for = []
    for step in range(3):
        done = {"block_until_ready": lambda step=step: waited_for.append(step), "is_deleted": lambda: False}
        progress.note_result(types.SimpleNamespace(ndim=0, **done))
        jd.stop_requested(step)
    assert waited_for[-2:] == [0, 1]
    progress._latest_results.clear()


@pytest.mark.devices(2)
def test_the_demo_saves_and_stops(lone_process, tmp_path, monkeypatch, capsys):
    def step_and_signal(trainer, state, batch):
        if state.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return jax.tree.map_with_path(lambda path, x: x + 1 if path[0].name == "step" else x, state), {"loss": 0.0}

    monkeypatch.setattr(jd.Trainer, "step", step_and_signal)
    with pytest.raises(SystemExit, match="143"):
        main(["demo", "--checkpoint", str(tmp_path)])
    assert "Stopped after step 3" in capsys.readouterr().out and jd.Checkpointer(tmp_path).steps() == [3]
