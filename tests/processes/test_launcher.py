"""The launcher's handling of processes, with scripts that import no JAX unless they must."""

import io
import json
import re
import signal
import sys
import textwrap
import time

import pytest

from jaxdist._cli import workers
from jaxdist._cli.main import main
from tests.processes import jobs

# Each rank starts a child, writes both ids to a file, and waits until its peer has too.
FAMILY = """
    import pathlib, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in sys.argv else signal.SIG_DFL)
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    pathlib.Path(f"{sys.argv[0]}.{rank}").write_text(f"{os.getpid()} {child.pid}")
    os.rename(f"{sys.argv[0]}.{rank}", f"{sys.argv[0]}.{rank}.pids")
    while not os.path.exists(f"{sys.argv[0]}.{1 - rank}.pids"):
        time.sleep(0.01)
"""


@pytest.fixture
def script(tmp_path):
    def write(*parts):
        path = tmp_path / "my script.py"
        path.write_text(
            "import os, sys\nrank = int(os.environ['JAXDIST_RANK'])\n" + "\n".join(map(textwrap.dedent, parts))
        )
        return str(path)

    return write


def survivors(directory):
    pids = [int(pid) for path in directory.glob("*.pids") for pid in path.read_text().split()]
    assert len(pids) == 4
    jobs.eventually(lambda: not any(map(jobs.is_running, pids)), seconds=10)
    return list(filter(jobs.is_running, pids))


def test_output_is_prefixed_by_rank(script, capsys):
    path = script(r"""
        print("one\ntwo", end="")
        sys.stderr.buffer.write(b"not text: \xff\n")
    """)
    assert main(["launch", "-n", "2", path]) == 0
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["[rank 0] one", "[rank 0] two", "[rank 1] one", "[rank 1] two"]
    assert sorted(err.splitlines()) == ["[rank 0] not text: \ufffd", "[rank 1] not text: \ufffd"]


def test_the_script_runs_as_under_python_and_no_shell_sees_its_arguments(script, tmp_path, capsys):
    (tmp_path / "neighbour.py").write_text("")
    path, arguments = script("import neighbour; print(__name__, sys.argv)"), ["-n", "9", "$HOME; *", "--", "--help"]
    assert main(["launch", path, *arguments]) == 0
    assert capsys.readouterr().out == f"[rank 0] __main__ {[path, *arguments]}\n"


def test_a_module_runs_from_the_working_directory(tmp_path, monkeypatch, capsys):
    (tmp_path / "trainee.py").write_text("import sys; print(__name__, sys.argv[1:])")
    monkeypatch.chdir(tmp_path)
    assert main(["launch", "-m", "trainee", "--steps", "3"]) == 0
    assert capsys.readouterr().out == "[rank 0] __main__ ['--steps', '3']\n"


@pytest.mark.parametrize(
    ("options", "first_rank", "address", "bound"),
    [
        ("--coordinator node0:2950", 0, "127.0.0.1:2950", "127.0.0.1:2950"),
        ("--coordinator node0:2950 --nodes 3 --node-rank 2", 4, "node0:2950", None),
    ],
)
def test_each_process_gets_its_own_rank_and_devices(script, capsys, options, first_rank, address, bound):
    path = script("print(os.environ['JAXDIST_LAUNCH'])")  # It joins nothing.
    assert main(["launch", "-n", "2", "--devices-per-process", "2", *options.split(), path]) == 0
    told = [json.loads(line.partition("] ")[2])["keywords"] for line in sorted(capsys.readouterr().out.splitlines())]
    assert [job["process_id"] for job in told] == [first_rank, first_rank + 1]
    assert [job["local_device_ids"] for job in told] == [[0, 1], [2, 3]]
    assert {(job["coordinator_address"], job["coordinator_bind_address"]) for job in told} == {(address, bound)}
    assert {job["cluster_detection_method"] for job in told} == {"deactivate"}


@pytest.mark.parametrize(
    ("death", "status", "said"),
    [
        ("sys.exit(7)", 7, "rank 1 failed with exit status 7"),
        ("raise KeyError('lost')", 1, "[rank 1] KeyError: 'lost'"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 failed with exit status 137 (Killed"),
    ],
)
def test_a_dead_worker_is_named_and_ends_the_others(script, tmp_path, capsys, death, status, said):
    assert main(["launch", "-n", "2", script(FAMILY, f"if rank == 1: {death}\ntime.sleep(300)")]) == status
    err = capsys.readouterr().err
    assert said in err
    assert f"rank 1 failed with exit status {status}" in err and "rank 0 failed" not in err
    assert survivors(tmp_path) == []


def test_workers_that_ignore_sigterm_end_within_ten_seconds(script, tmp_path):
    start = time.monotonic()
    assert main(["launch", "-n", "2", script(FAMILY, "sys.exit(3) if rank else time.sleep(300)"), "stubborn"]) == 3
    assert workers._CLEAN_UP_SECONDS < time.monotonic() - start < 10
    assert survivors(tmp_path) == []


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_nothing_outlives_the_launcher(script, tmp_path, number):
    with jobs.launcher("-n", 2, "--max-restarts", 5, script(FAMILY, "time.sleep(300)")) as launcher:
        assert jobs.eventually(lambda: len(list(tmp_path.glob("*.pids"))) == 2)
        launcher.send_signal(number)
        _, err = launcher.communicate(timeout=10)
    assert launcher.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert "restart" not in err
    assert survivors(tmp_path) == []


@pytest.mark.exhaustive
def test_sigterm_gives_the_workers_their_grace(script, tmp_path):
    path = script(
        FAMILY,
        """
        def save(*_):
            time.sleep(4 if rank else 300)
            print("saved, with a loader that is", "dead" if child.poll() else "alive")
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        pathlib.Path(f"{sys.argv[0]}.{rank}.ready").touch()
        time.sleep(300)
        """,
    )
    with jobs.launcher("-n", 2, "--grace", 5, path) as launcher:
        assert jobs.eventually(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        launcher.terminate()
        out, err = launcher.communicate(timeout=20)
    assert out == "[rank 1] saved, with a loader that is alive\n" and "killing rank 0, which did not stop" in err
    assert survivors(tmp_path) == []


@pytest.mark.exhaustive
def test_a_job_without_progress_is_ended_and_shows_where_each_rank_is(script, capsys):
    path = script("""
        import time
        def stuck_in_my_code():
            time.sleep(300)
        for line in range(10):
            time.sleep(0.3)
            print(line)
        stuck_in_my_code()
    """)
    assert main(["launch", "-n", "2", "--progress-timeout", "2", path]) == 124
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 20 and "no progress for 2 seconds" in err
    assert sorted(re.findall(r"\[rank (\d)\].* in stuck_in_my_code", err)) == ["0", "1"]


@pytest.mark.exhaustive
def test_steps_are_progress_without_any_output(script):
    path = script("""
        import threading, time
        is_importing = True
        def keep_talking():
            while is_importing:
                time.sleep(0.2), print()
        threading.Thread(target=keep_talking).start()
        import jaxdist
        is_importing = False
        for step in range(20):
            time.sleep(0.2), jaxdist.stop_requested(step)
        os._exit(0)
    """)
    assert main(["launch", "--progress-timeout", "3", path]) == 0


@pytest.mark.exhaustive
def test_no_output_is_lost_to_a_slow_reader_or_waits_for_a_daemon(script, tmp_path, monkeypatch):
    class SlowReader(io.TextIOWrapper):
        def write(self, text):
            if text.endswith(" 0\n"):
                time.sleep(workers._CLEAN_UP_SECONDS + 1)
            return super().write(text)

    path = script("""
        import subprocess
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(10)"], start_new_session=True)
        for line in range(1000):
            print(line)
        print("gr\\xfc\\xdfe")
    """)
    monkeypatch.setattr(sys, "stdout", SlowReader(received := io.BytesIO(), "ascii"))
    start = time.monotonic()
    assert main(["launch", path]) == 0 and time.monotonic() - start < 10
    assert received.getvalue().decode().splitlines() == [f"[rank 0] {x}" for x in (*range(1000), r"gr\xfc\xdfe")]


def test_launchers_that_a_scheduler_started_side_by_side_must_be_told_of_each_other(script, capsys, monkeypatch):
    for name, value in {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}.items():
        monkeypatch.setenv(name, value)
    assert main(["launch", script("")]) == 2
    assert "each launcher would train alone. Give --nodes 2" in capsys.readouterr().err
    monkeypatch.setenv("JAXDIST_ALONE", "1")
    assert main(["launch", script("")]) == 0


@pytest.mark.parametrize(("allowed", "status"), [(1, 5), (2, 0), (9, 0)])
def test_restarts_end_at_success_or_at_the_limit(script, capsys, allowed, status):
    path = script("print(attempt := int(os.environ['JAXDIST_RESTART'])); sys.exit(5 if attempt < 2 else 0)")
    assert main(["launch", "--max-restarts", str(allowed), path]) == status
    assert capsys.readouterr().out.splitlines() == [f"[rank 0] {n}" for n in range(min(allowed, 2) + 1)]


@pytest.mark.exhaustive
def test_a_frozen_worker_is_noticed_by_heartbeat(script):
    path = script("""
        import jax, jaxdist, signal, time
        jaxdist.initialize()
        jax.devices()
        os.kill(os.getpid(), signal.SIGSTOP) if rank else time.sleep(300)
    """)
    with jobs.launcher("-n", 2, "--heartbeat-timeout", 2, path) as launcher:
        _, err = launcher.communicate(timeout=90)
    assert launcher.returncode != 0
    assert "rank 1 is frozen" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--nodes 2", "--nodes 2 needs --coordinator HOST:PORT"),
        ("--nodes 2 --node-rank 2 --coordinator localhost:2950", "--node-rank 2 must be below --nodes 2"),
        ("--coordinator localhost", "must be HOST:PORT"),
        ("--coordinator localhost:70000", "must be HOST:PORT"),
        ("--nodes 1:3", "--nodes 1:3 needs --rendezvous DIR"),
        ("--nodes 2 --node-rank 0 --rendezvous meet", "Leave --node-rank out"),
        ("--rendezvous gs://bucket/meet", "must be a folder on a file system"),
        ("missing.py", "There is no script 'missing.py'"),
    ],
)
def test_bad_options_start_nothing(script, capsys, options, message):
    assert main(["launch", *options.split(), script("print('started')")]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out


@pytest.mark.parametrize("count", ["0", "-1", "two"])
def test_a_bad_count_is_refused(script, capsys, count):
    with pytest.raises(SystemExit, match="2"):
        main(["launch", "-n", count, script("")])
    assert f"at least 1, but got '{count}'" in capsys.readouterr().err
