"""Time and memory of the three schedules on 4 host devices: `python benchmarks/pipelines.py`."""

import warnings

import jax
import optax

import jaxdist as jd

import data
import models
from timing import Loop, alternate, print_table, ratio, require_agreement, spread

PLANS = {
    "gpipe": {"schedule": "gpipe"},
    "1f1b": {},
    "interleaved": {"schedule": "interleaved"},
    "1f1b, recompute=True": {"recompute": True},
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The layers' weights move")
    jd.simulate_devices(4)
    rows = []
    for microbatches in 4, 32:
        params, batch = data.gpt(layers=8, width=128, rows=2 * microbatches)
        loops, reports = {}, {}
        for name, options in PLANS.items():
            plan = jd.pipeline_parallel(microbatches=microbatches, **options)
            trainer = jd.distribute(models.scanned_gpt, optax.chain(jd.all_reduce(), models.ADAMW), plan)
            loops[name] = Loop(trainer.step, trainer.init(models.stacked(params)), plan.shard_batch(batch))
            reports[name] = trainer.report(loops[name].state, batch)
        times = alternate(loops, rounds=7, steps=1)
        require_agreement({name: loop.loss for name, loop in loops.items()}, 1e-3)
        for name, seconds in times.items():
            report = reports[name]
            sizes = (f"{x / 2**20:.1f}" for x in (report.memory["temporaries"], report.bytes_per_step))
            rows.append(
                (
                    microbatches,
                    name,
                    f"{report.schedule.idle_fraction:.0%}",
                    spread(seconds),
                    ratio(seconds, times["gpipe"]),
                    *sizes,
                    f"{loops[name].first_step:.1f}",
                )
            )
    header = [
        "microbatches",
        "schedule",
        "idle",
        "ms per step",
        "ratio",
        "temporaries, MiB",
        "sent, MiB",
        "first step, s",
    ]
    print_table(f"jax {jax.__version__}", header, rows)
