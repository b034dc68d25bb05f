"""Whether the cost grows faster than the job, on 2 host devices: `jaxdist launch benchmarks/scaling.py`."""

import jax
import numpy as np
import optax

import jaxdist as jd

import data
import models
from host_devices import with_shard_map
from timing import Loop, alternate, print_table

JOBS = {"40 leaves, 0.8M": (20, 200), "10 x the parameters": (20, 633), "10 x the leaves and parameters": (200, 200)}


def costs(layers: int, width: int) -> tuple[float, ...]:
    params, batch = data.mlp(layers, width)
    trainer = jd.distribute(models.mlp, optax.chain(jd.all_reduce(), models.ADAMW))
    ours = Loop(trainer.step, trainer.init(params), trainer.plan.shard_batch(batch))
    theirs = with_shard_map(models.mlp, params, batch)
    times = alternate({"jaxdist": ours, "by hand": theirs}, rounds=9, steps=5).values()
    memory = trainer.report(ours.state, batch).memory_bytes / 2**20
    return *(1000 * np.median(seconds) for seconds in times), ours.first_step, theirs.first_step, memory


if __name__ == "__main__":
    jd.simulate_devices(2)
    table = [costs(*shape) for shape in JOBS.values()]
    rows = [
        (name, *(f"{x:.1f} ({x / base:.1f} x)" for x, base in zip(row, table[0], strict=True)))
        for name, row in zip(JOBS, table, strict=True)
    ]
    header = ["", "ms per step", "by hand", "first step, s", "by hand", "MiB per device"]
    print_table(f"jax {jax.__version__}", header, rows)
