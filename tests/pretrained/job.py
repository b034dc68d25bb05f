"""Reads and saves a model in a job, and notes by how much each has raised the peak of the process's memory."""

import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdist as jd


def with_growth(fn):
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present.
    before, result = peak(), jax.block_until_ready(fn())
    return result, peak() - before


jd.initialize()
folder = Path(sys.argv[1])
trainer = jd.distribute(lambda w, x: x.sum(), optax.chain(jd.all_reduce(), optax.sgd(1.0)), jd.fully_sharded())
trainer.init(np.ones((2, 2)))  # The compiler's own memory is no part of it.
pretrained = jd.Pretrained(folder / "source", lambda tensors: {name: x.T for name, x in tensors.items()})
state, reading = with_growth(lambda: trainer.init(pretrained))
_, saving = with_growth(lambda: pretrained.save(state.params, folder / "out"))
(folder / f"{jax.process_index()}.json").write_text(json.dumps([reading, saving]))
