"""What two processes run in `test_whole_jobs.py`. Every attempt but the last ends in a failure of its own kind."""

import os
import signal
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather, sync_global_devices

import jaxdist as jd
from jaxdist._runtime import ending

NOISE = np.random.default_rng(0).standard_normal((2, 2**12), np.float32)  # It is stored as it is.


def trainer_for(plan):
    return jd.distribute(lambda w, x: w.sum() * x, optax.chain(jd.all_reduce(), optax.sgd(1.0)), plan)


def raise_during_a_save(directory, rank):
    import orbax.checkpoint as ocp

    if rank == 1:  # before the first step of a resumed run
        signal.raise_signal(signal.SIGTERM)
    for step in range(1000, 1200, 10):
        time.sleep(0.5)
        sync_global_devices("step")
        if jd.stop_requested(step):
            print(f"early: stops at {step}")
            break

    state = trainer_for(jd.fully_sharded()).init(NOISE)
    try:
        jd.Checkpointer(directory / f"disk of {rank}").save(state)
    except OSError as error:
        print("unshared:", error)

    with jd.Checkpointer(directory / "run") as checkpointer, warnings.catch_warnings(record=True) as heard:
        for step in 1, 2:
            checkpointer.save(state, step=step, local_metadata=rank)
        checkpointer.wait()
        if rank == 1:  # Only this process will find anything amiss.
            for path in (directory / "run/2/arrays/ocdbt.process_1/d").iterdir():
                path.write_bytes(b"")
        sync_global_devices("damaged")
        checkpointer.resume(state)
        print("damaged: goes on from step", checkpointer.latest_step())
        checkpointer.restore(trainer_for(jd.model_parallel(rules=[("", jax.P("model"))])).init(NOISE))
        print("shards:", heard[-1].message)

    finalize = ocp.CompositeCheckpointHandler.finalize
    ocp.CompositeCheckpointHandler.finalize = lambda *args: time.sleep(3) or finalize(*args)
    jd.Checkpointer(directory / "raised").save(state)
    raise RuntimeError("in mid-save")


def one_step_fewer(directory, rank):
    trainer = trainer_for(jd.data_parallel())
    state = trainer.init(NOISE)
    for _ in range(3 - rank):
        state, metrics = trainer.step(state, np.ones(2, np.float32))
        float(metrics["loss"])
    (directory / "trainer.ended").write_text(str(time.time()))


def one_collective_fewer(directory, rank):
    for _ in range(3 - rank):
        process_allgather(np.ones(2))
    (directory / "plain.ended").write_text(str(time.time()))


def sum_on_one_rank(directory, rank):
    ending._POLLS_IF_IN_DOUBT = 3  # in place of five minutes
    sharding = jax.NamedSharding(jd.data_parallel().mesh, jax.P("data"))
    x = jax.make_array_from_callback((2,), sharding, lambda _: np.ones(1, np.float32))
    float(x.sum())
    if rank == 0:
        float(x.max())
    (directory / "own.ended").write_text(str(time.time()))


def finish_first(directory, rank):
    process_allgather(np.ones(2))
    if rank == 0:
        alone = trainer_for(jd.data_parallel(devices=jax.local_devices()))
        alone.step(alone.init(NOISE), np.ones(2, np.float32))
        time.sleep(6)
        print("exported: alone")


if __name__ == "__main__":
    jd.initialize(shutdown_timeout_seconds=3)  # in place of the five minutes after which JAX would abort an export
    cases = raise_during_a_save, one_step_fewer, one_collective_fewer, sum_on_one_rank, finish_first
    cases[int(os.environ["JAXDIST_RESTART"])](Path(sys.argv[1]), jax.process_index())
