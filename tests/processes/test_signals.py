"""SIGTERM at any moment leads to a save, or to the exit that it asks for."""

import signal

import pytest

import jaxdist as jd
from tests.processes import jobs

SCRIPT = """
import os, signal, sys, time
import jax, numpy as np, optax
import jaxdist as jd

folder, moment = sys.argv[1:]
jd.simulate_devices(1)
jd.initialize()

def now(name):
    if name == moment.removesuffix(", in a pause") and jax.process_index() == 0:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5 if moment.endswith("pause") else 0.5)

trainer = jd.distribute(lambda w, x: w * x, optax.chain(jd.all_reduce(), optax.sgd(1.0)))
with jd.Checkpointer(folder) as checkpointer:
    state = checkpointer.resume(trainer.init(0.0))
    now("start")
    for step in range(1, 41):
        state, _ = trainer.step(state, np.ones(2))
        now(f"step {step}")
        if step % 10 == 0:
            checkpointer.save(state)
            now(f"save {step}")
            if jd.stop_requested(step):
                sys.exit()
    now("export")
    time.sleep(60 if moment == "export" else 0)
"""
exhaustive = pytest.mark.exhaustive


def run(tmp_path, moment, start=jobs.python, *options):
    (tmp_path / "script.py").write_text(SCRIPT)
    with start(*options, tmp_path / "script.py", tmp_path / "run", moment) as process:
        process.communicate(timeout=jobs.TIMEOUT)
    return process.returncode, jd.Checkpointer(tmp_path / "run").latest_step()


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("moment", "status", "saved"),
    [
        pytest.param("start", 0, 10, marks=exhaustive),
        ("step 8", 0, 10),
        pytest.param("step 13", 0, 20, marks=exhaustive),
        pytest.param("save 20", 0, 20, marks=exhaustive),
        ("step 13, in a pause", 0, 20),
        ("export", 128 + signal.SIGTERM, 40),
    ],
)
@pytest.mark.exhaustive
def test_a_lone_process(tmp_path, moment, status, saved):
    assert run(tmp_path, moment) == (status, saved)


@exhaustive
def test_a_job_in_a_pause(tmp_path):
    assert run(tmp_path, "step 13, in a pause", jobs.launcher, "-n", 2) == (0, 20)


@exhaustive
def test_a_job_after_its_loop(tmp_path):
    assert run(tmp_path, "export", jobs.launcher, "-n", 2) == (128 + signal.SIGTERM, 40)


@exhaustive
def test_a_job_without_jaxs_service_for_preemption(tmp_path, monkeypatch):
    monkeypatch.setitem(jobs.ENVIRONMENT, "JAX_ENABLE_PREEMPTION_SERVICE", "false")
    assert run(tmp_path, "step 13", jobs.launcher, "-n", 2) == (0, 20)
