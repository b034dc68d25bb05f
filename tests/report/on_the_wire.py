"""Run by two processes: reports a step's traffic, then counts it. It also has `verify` and `auto_plan` cross them."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

import jaxdist as jd

STEPS = 8
W, X = np.full((512, 512), 0.001, np.float32), np.linspace(-1, 1, 8 * 512, dtype=np.float32).reshape(8, 512)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def sent_over_loopback():
    multihost_utils.sync_global_devices("count")
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.split(":")[0].strip() == "lo")
    multihost_utils.sync_global_devices("counted")
    return int(line.split(":")[1].split()[8])


def traffic(trainer):
    state, windows = trainer.init(W), []
    for _ in range(4):
        start = sent_over_loopback()
        for _ in range(STEPS):
            state, _ = jax.block_until_ready(trainer.step(state, X))
        windows.append((sent_over_loopback() - start) / STEPS)
    return trainer.report(state, X).bytes_per_step, min(windows)


if __name__ == "__main__":
    jd.initialize()
    synchronous = jd.distribute(loss, optax.chain(jd.all_reduce(), optax.sgd(0.1)))
    rounds = jd.average_parameters(every=4, compress=jd.compression.bfloat16())
    results = {
        "traffic": [traffic(synchronous), traffic(jd.distribute(loss, optax.chain(optax.sgd(0.1), rounds)))],
        "checks": len(jd.verify(synchronous, W, X).errors),
        "plan": repr(jd.auto_plan(loss, synchronous.tx, W, X, shortlist=2, progress=False)),
    }
    print(json.dumps(results))
