import os
import platform
import sys
import textwrap

import pytest

from jaxdist._runtime.start import malloc_environment
from tests.processes import jobs
from tests.processes.jobs import run_fresh

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")


def launched(code, directory):
    script = directory / "script.py"
    script.write_text(textwrap.dedent(code))
    with jobs.launcher(script) as process:
        return [int(word) for word in jobs.finish(process)[0].removeprefix("[rank 0]").split()]


def test_a_job_on_host_devices_takes_the_batch_policy_and_a_lone_process_does_not():
    printed = run_fresh("""
        import os, jax, jaxdist as jd
        policy = getattr(os, "sched_getscheduler", lambda _: None)
        jax.distributed.initialize = lambda **_: print(policy(0))
        before = policy(0)
        jd.initialize()
        print(policy(0) == before)
        os.environ.update(WORLD_SIZE="2", RANK="0", JAX_COORDINATOR_ADDRESS="127.0.0.1:1")
        jd.initialize()
    """)
    assert printed == ["True", str(getattr(os, "SCHED_BATCH", None))]


@pytest.mark.exhaustive
@needs_glibc
def test_a_launched_step_does_not_page_in_its_temporaries_afresh(tmp_path):
    # Each of XLA's threads pages in one copy at first. On one core they are few, whatever the machine.
    code = """
        import os, resource
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, jax.numpy as jnp, numpy as np, optax, jaxdist as jd
        jd.simulate_devices(1)
        trainer = jd.distribute(lambda w, x: jnp.tanh(x * w @ jnp.ones((8, 8)) @ x[:8].T).mean(), optax.sgd(0.1))
        state, batch = trainer.init(jnp.ones(())), trainer.plan.shard_batch(jnp.ones((700_000, 8)))
        counts = []
        for _ in range(20):
            state, _ = jax.block_until_ready(trainer.step(state, batch))
            counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(trainer.report(state, batch).memory["temporaries"] >> 20, int(np.median(np.diff(counts))))
    """
    mebibytes, faults = launched(code, tmp_path)
    assert 32 < mebibytes < 64
    assert faults < 1000  # of 11,000 pages


@needs_glibc
def test_freed_temporaries_do_not_pile_up(tmp_path):
    # XLA's pattern: a large aligned block on a thread, then a small one that outlives it. With thread caches, 9 heaps.
    code = """
        import ctypes, threading
        libc, block, heaps = ctypes.CDLL(None), ctypes.c_void_p(), set()
        def steps():
            for step in range(30):
                libc.posix_memalign(ctypes.byref(block), 64, 42 << 20)
                libc.malloc(600 + 16 * step)
                heaps.add(block.value >> 26)
                libc.free(block)
            print(len(heaps))
        threading.Thread(target=steps).start()
    """
    assert launched(code, tmp_path)[0] <= 3


@pytest.mark.parametrize("name", ["MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"])
def test_the_users_malloc_settings_are_left_alone(name, monkeypatch):
    monkeypatch.setenv(name, "")
    assert malloc_environment() == {}


@pytest.mark.parametrize("plugin", ["jax_plugins", "libtpu"])
def test_malloc_is_left_alone_in_a_job_that_may_use_accelerators(plugin, tmp_path, monkeypatch):
    (tmp_path / plugin).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    assert malloc_environment() == {}
    os.environ["JAX_PLATFORMS"] = "cpu"
    assert bool(malloc_environment()) == (sys.platform == "linux")
