"""One jaxdist worker of the race. It uses the library's defaults, but for the two options of a pipeline."""

import itertools
import os
import sys
import warnings

import jax
import numpy as np
import optax

import jaxdist as jd
from jaxdist import averaging, compression
from jaxdist._runtime.schedulers import Job

import data
import models
from data import PERIODS
from models import ADAMW
from race_worker import serve

TEXT_ADAMW = optax.adamw(
    optax.linear_schedule(0.0, data.TEXT_RATE, data.WARM_UP_STEPS), b2=data.TEXT_B2, weight_decay=data.DECAY
)


def muon() -> optax.GradientTransformation:
    """Muon for the blocks' matrices and AdamW for the rest, with the settings of `torch.optim.Muon`."""

    def labels(params: data.Tree) -> data.Tree:
        blocks = jax.tree.map(lambda x: "muon" if x.ndim == 2 else "adamw", params["blocks"])
        return dict.fromkeys(params, "adamw") | {"blocks": blocks}

    return optax.partition({"muon": optax.contrib.muon(data.RATE, weight_decay=data.DECAY), "adamw": ADAMW}, labels)


def in_rounds(kind: str, strategy: averaging.Strategy, bits: int) -> optax.GradientTransformation:
    return jd.average_parameters(strategy, every=PERIODS[kind], compress=compression.quantized(bits))


BEFORE_OPTIMIZER = {
    "no_sync": jd.no_sync(),
    "bfloat16": jd.all_reduce(compress=compression.bfloat16()),
    "int8": jd.all_reduce(compress=compression.int8()),
    "top_k": jd.all_reduce(compress=compression.top_k(0.01)),
    "power_sgd": jd.all_reduce(compress=compression.power_sgd(4)),
}
AFTER_OPTIMIZER = {
    "local": jd.average_parameters(every=PERIODS["local"]),
    "local_2_bits": in_rounds("local_2_bits", averaging.arithmetic(), 2),
    "diloco_4_bits": in_rounds("diloco_4_bits", averaging.diloco(0.8, 0.5), 4),
    "diloco_2_bits": in_rounds("diloco_2_bits", averaging.diloco(0.8, 0.5), 2),
}
PIPELINES = {
    "1f1b": {},
    "1f1b_padded": {"pad_layers": True},
    "1f1b_recomputing": {"pad_layers": True, "recompute": True},
}


def chain(kind: str, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    if kind in AFTER_OPTIMIZER:
        return optax.chain(optimizer, AFTER_OPTIMIZER[kind])
    return optax.chain(BEFORE_OPTIMIZER.get(kind, jd.all_reduce()), optimizer)


def join(address: str, rank: int) -> None:
    # What `jaxdist launch` tells a worker; the race starts its own, to talk to them.
    keywords = {"coordinator_address": address, "coordinator_bind_address": address, "num_processes": 2}
    keywords |= {"process_id": rank, "cluster_detection_method": "deactivate"}
    os.environ |= Job(rank, 2, keywords).environment()
    jd.simulate_devices(1)
    jd.initialize()


def main(workload: str, kind: str, address: str, rank: str, text_file: str | None = None) -> None:
    join(address, int(rank))
    loss_fn, (params, batch), plan = models.LOSSES[workload], data.WORKLOADS[workload](), jd.data_parallel()
    if kind == "fsdp":
        plan = jd.fully_sharded()
    if kind == "experts":
        plan = jd.hybrid_parallel(expert=2)
    if kind in PIPELINES:
        warnings.filterwarnings("ignore", "The layers' weights move")  # as they do under the defaults
        loss_fn, params = models.scanned_gpt, models.stacked(params)
        plan = jd.pipeline_parallel(microbatches=4, **PIPELINES[kind])
    optimizer = muon() if kind.startswith("muon") else TEXT_ADAMW if text_file else ADAMW
    skipped = {"unfused": ["fuse"], "muon_without_owners": ["owners"]}.get(kind, [])
    trainer = jd.distribute(loss_fn, chain(kind, optimizer), plan, skip_passes=skipped)
    state, metrics = trainer.init(params, batch=batch), {}
    own_rows = jax.tree.map(lambda x: np.split(x, 2)[int(rank)], batch)
    batches = trainer.feed(itertools.repeat(own_rows)) if kind == "feed" else itertools.repeat(plan.shard_batch(batch))

    if text_file:
        training, held_out = data.text(text_file)
        batches = iter(training)
        jax.block_until_ready(trainer.step(trainer.init(params), training[0]))  # Compiling is a part of the start-up.

    def loss() -> float:
        return float((trainer.evaluate(state, held_out) if text_file else metrics)["loss"])

    def step() -> None:
        nonlocal state, metrics
        state, metrics = trainer.step(state, next(batches))

    serve(step, lambda: jax.block_until_ready(state), loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
