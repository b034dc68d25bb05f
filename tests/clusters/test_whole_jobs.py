"""Jobs that lose a machine or a rank. They spend most of their time in starting processes and in waiting."""

import contextlib
import re
import signal
import time

import jaxdist as jd
from tests.processes import jobs, resuming


def test_a_job_loses_node_0_and_takes_it_back(tmp_path):
    options = "--nodes", "2:3", "--rendezvous", tmp_path / "meet", "-m", "tests.processes.resuming", tmp_path
    options += "--save-every", 4, "--chains", "synchronous", "diloco"

    def trains_with(size, seconds):
        assert jobs.eventually(lambda: resuming.progress(tmp_path).get("size") == size, seconds)
        step = resuming.progress(tmp_path)["step"]
        assert jobs.eventually(lambda: resuming.progress(tmp_path)["step"] >= step + 10)

    with contextlib.ExitStack() as stack:
        launchers = [stack.enter_context(jobs.launcher(*options)) for _ in range(3)]
        trains_with(3, jobs.TIMEOUT)
        first = next(launcher for launcher in launchers if "as node 0 of 3" in _line_with("of 3", launcher.stderr))
        first.send_signal(signal.SIGKILL)
        trains_with(2, 45)
        launchers[launchers.index(first)] = stack.enter_context(jobs.launcher(*options))
        trains_with(3, 45)
        (tmp_path / "end").touch()
        outputs = [launcher.stdout.read() for launcher in launchers]
        assert [launcher.wait(jobs.TIMEOUT) for launcher in launchers] == [0] * 3

    steps = resuming.check(tmp_path)
    survivor = max(outputs, key=len)
    (_, lost_at), (_, taken_in_at) = re.findall(r"of (\d) starts after step (\d+)", survivor)[-2:]
    assert int(lost_at) >= 4 and re.findall(r"ends after step (\d+)", survivor)[-2:] == [taken_in_at, str(steps)]


def _line_with(text, stream):
    return next(line for line in stream if text in line)


def test_a_job_meets_each_fault_together_and_is_ended_only_if_it_is_stuck(tmp_path):
    """Each attempt of one launcher is a case; see `endings.py`."""
    with jobs.launcher("-n", 2, "--max-restarts", 4, "-m", "tests.clusters.endings", tmp_path) as launcher:
        heard_at = [(line, time.time()) for line in launcher.stderr]
        out, err = launcher.stdout.read(), "".join(line for line, _ in heard_at)
    assert launcher.wait() == 0, err

    first, second = re.findall(r"early: stops at (\d+)", out)
    assert first == second
    for rank in 0, 1:
        said = re.findall(rf"\[rank {rank}\] (\w+): (.*)", out)
        assert "do not share" in dict(said)["unshared"] and "process 1 does not see" in dict(said)["unshared"]
        assert dict(said)["damaged"] == "goes on from step 1"
        assert "they now read [0, 0]" in dict(said)["shards"]
    assert "RuntimeError: in mid-save" in err and jd.Checkpointer(tmp_path / "raised").steps() == [0]

    named = [at for line, at in heard_at if "rank 1 has ended, but rank 0 goes on and needs it" in line]
    ended = [float((tmp_path / f"{case}.ended").read_text()) for case in ("trainer", "plain", "own")]
    assert len(named) == 3 and all(0 < at - since < 10 for at, since in zip(named, ended, strict=True))
    assert "[rank 0] exported: alone" in out and "rank 1 has finished, and waits for the others" in err
