"""SIGTERM loses no step."""

import os
import re
import signal

import pytest

import jaxdist as jd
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


def test_the_answer_turns_at_the_next_step_and_stays():
    printed = jobs.run_fresh("""
        import signal
        import jaxdist as jd

        signal.signal(signal.SIGTERM, lambda *_: print("own-handler"))
        print(jd.stop_requested(7))
        signal.raise_signal(signal.SIGTERM)
        print(*(jd.stop_requested(step) for step in (7, 8, 9)))
    """)
    assert printed == ["False", "own-handler", "False", "True", "True"]
    with pytest.raises(ValueError, match="step=-1 must be an integer of at least 0"):
        jd.stop_requested(-1)


def test_no_queue_of_steps_stands_between_the_signal_and_the_save():
    printed = jobs.run_fresh("""
        import numpy as np, optax
        import jaxdist as jd

        jd.simulate_devices(1)
        trainer = jd.distribute(lambda w, x: (x @ w @ w).mean(), optax.sgd(0.0))
        state, batch, losses = trainer.init(np.eye(1024, dtype="f")), np.ones((1024, 1024), "f"), []
        for step in range(5):
            state, metrics = trainer.step(state, batch)
            losses.append(metrics["loss"])
            jd.stop_requested(step)
            print(all(loss.is_ready() for loss in losses[:-1]))
    """)
    assert printed == ["True"] * 5


@pytest.mark.exhaustive
def test_the_demo_saves_and_stops(tmp_path):
    printed = jobs.run_fresh(f"""
        import dataclasses, signal
        import jaxdist as jd
        from jaxdist._cli.main import main

        def step_and_signal(trainer, state, batch):
            if state.step == 2:
                signal.raise_signal(signal.SIGTERM)
            return dataclasses.replace(state, step=state.step + 1), dict(loss=0.0)

        jd.Trainer.step = step_and_signal
        try:
            main(["demo", "--checkpoint", {str(tmp_path)!r}])
        except SystemExit as stop:
            print(stop.code)
    """)
    assert "Stopped after step 3" in " ".join(printed) and printed[-1] == "143"
    assert jd.Checkpointer(tmp_path).steps() == [3]
