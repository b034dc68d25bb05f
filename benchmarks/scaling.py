"""Whether the cost grows faster than the job, on 2 host devices: `python benchmarks/scaling.py`."""

import jax
import numpy as np
import optax

import jaxdist as jd

import data
import models
from timing import Loop, alternate, print_table

JOBS = {"40 leaves, 0.8M": (20, 200), "10 x the parameters": (20, 633), "10 x the leaves and parameters": (200, 200)}

if __name__ == "__main__":
    jd.simulate_devices(2)
    loops, memory = {}, {}
    for name, shape in JOBS.items():
        params, batch = data.mlp(*shape)
        trainer = jd.distribute(models.mlp, optax.chain(jd.all_reduce(), models.ADAMW))
        loops[name] = Loop(trainer.step, trainer.init(params), trainer.plan.shard_batch(batch))
        memory[name] = trainer.report(loops[name].state, batch).memory_bytes
    times = alternate(loops, rounds=9, steps=5)
    costs = np.array([(1000 * np.median(times[name]), loops[name].first_step, memory[name] / 2**20) for name in JOBS])
    rows = [
        (name, *(f"{x:.1f} ({x / base:.1f} x)" for x, base in zip(row, costs[0], strict=True)))
        for name, row in zip(JOBS, costs, strict=True)
    ]
    print_table(f"jax {jax.__version__}", ["", "ms per step", "first step, s", "MiB per device"], rows)
