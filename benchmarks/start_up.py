"""The time to the end of the first step, each in a fresh process: `python benchmarks/start_up.py [mlp] [gpt]`."""

import subprocess
import sys
import time

import jax
import numpy as np

import jaxdist as jd

import data
import models
from host_devices import with_jaxdist, with_shard_map
from timing import print_table, ratio

TURNS = 7
CONTENDERS = {"by hand": with_shard_map, "jaxdist": lambda *job: with_jaxdist(*job, jd.data_parallel())}


def start_up(contender: str, workload: str) -> float:
    """Seconds to make the state, and to trace, compile and run one step."""
    jd.simulate_devices(8)
    job = models.LOSSES[workload], *data.WORKLOADS[workload]()
    jax.numpy.zeros(()).block_until_ready()  # Starting the back end is no part of either.
    start = time.perf_counter()
    CONTENDERS[contender](*job)
    return time.perf_counter() - start


def in_a_fresh_process(contender: str, workload: str) -> float:
    return float(subprocess.check_output([sys.executable, __file__, "--one", contender, workload]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(start_up(*sys.argv[2:]))
        sys.exit()
    rows = []
    for workload in sys.argv[1:] or ("mlp", "gpt"):
        theirs, ours = np.array([[in_a_fresh_process(who, workload) for who in CONTENDERS] for _ in range(TURNS)]).T
        rows.append((workload, f"{np.median(theirs):.1f}", f"{np.median(ours):.1f}", ratio(ours, theirs)))
    print_table(f"start-up, jax {jax.__version__}", ["", "by hand, s", "jaxdist, s", "ratio"], rows)
