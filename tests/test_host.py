import ctypes
import os
import platform

import optax

import jaxdist as jd
from tests.processes.jobs import run_fresh


def test_a_job_on_host_devices_takes_the_batch_policy_and_a_lone_process_does_not():
    printed = run_fresh("""
        import os, jax, jaxdist as jd
        policy = getattr(os, "sched_getscheduler", lambda _: None)
        jax.distributed.initialize = lambda **_: print(policy(0))
        before = policy(0)
        jd.initialize()
        print(policy(0) == before)
        os.environ.update(OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_RANK="0")
        jd.initialize()
    """)
    assert printed == ["True", str(getattr(os, "SCHED_BATCH", None))]


def test_a_step_does_not_page_in_its_temporaries_afresh():
    mebibytes, faults = run_fresh("""
        import resource, jax, jax.numpy as jnp, optax, jaxdist as jd
        jd.simulate_devices(1)
        trainer = jd.distribute(lambda w, x: jnp.tanh(x * w @ jnp.ones((8, 8)) @ x[:8].T).mean(), optax.sgd(0.1))
        state, batch = trainer.init(jnp.ones(())), trainer.plan.shard_batch(jnp.ones((700_000, 8)))
        counts = []
        for _ in range(6):
            state, _ = jax.block_until_ready(trainer.step(state, batch))
            counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(trainer.report(state, batch).memory["temporaries"] >> 20, min(b - a for a, b in zip(counts, counts[1:])))
    """)
    assert 32 < int(mebibytes) < 64
    assert int(faults) < 1000 or platform.libc_ver()[0] != "glibc"


def test_the_users_malloc_settings_are_left_alone(monkeypatch):
    loaded = []
    monkeypatch.setattr(ctypes, "CDLL", loaded.append)
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    jd.distribute(lambda w, x: (w * x).mean(), optax.sgd(0.1))
    assert loaded == []
