"""Memory per device under each plan, read from the compiled step: `python benchmarks/memory.py`."""

import jax
import optax

import jaxdist as jd

import data
import models
from timing import print_table

if __name__ == "__main__":
    jd.simulate_devices(8)
    unrolled, batch = data.gpt(layers=16)
    size, rows = sum(x.nbytes for x in jax.tree.leaves(unrolled)), []
    for plan in (
        jd.data_parallel(),
        jd.fully_sharded(shard="optimizer"),
        *(jd.fully_sharded(devices=jax.devices()[:n]) for n in (2, 4, 8)),
        jd.hybrid_parallel(data=2, model=4),
        jd.hybrid_parallel(data=2, fsdp=2, model=2),
    ):
        memories = []
        for loss_fn, params in (models.staged_gpt, models.stacked(unrolled)), (models.gpt, unrolled):
            trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), models.ADAMW), plan)
            # One short row for each device, so that the activations are the same under every data or fsdp size.
            own = jax.tree.map(lambda x, rows=plan.mesh.size: x[:rows], batch)
            memories.append(trainer.report(trainer.init(jax.eval_shape(lambda p=params: p), batch=own), own).memory)
        scanned, listed = memories
        held = scanned["params"], scanned["opt_state"], scanned["temporaries"], listed["temporaries"]
        rows.append((f"`{plan}`", *(f"{x / size:.2f}" for x in held)))
    header = ["", "parameters", "Adam's state", "temporaries, scanned", "temporaries, unrolled"]
    print_table(f"In units of the model ({size / 2**20:.0f} MiB), jax {jax.__version__}", header, rows)
