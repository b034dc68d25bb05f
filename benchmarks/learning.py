"""Held-out loss against bytes sent, on equal tokens: `python benchmarks/learning.py [--record FILE] [--inner muon]`.

Each chain is compared with all-reduce under the same inner optimizer. Rates are chosen on one split of the text, and
losses are reported on another.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd
from jaxdist import averaging, compression
from jaxdist._collectives import rounding

import corpus
from data import HEADS, Tree
from timing import print_table

REPLICAS, SEEDS = 4, (0, 1, 2)
FIRST_RATE = 0.008
Chain = Callable[[optax.GradientTransformation], optax.GradientTransformation]


def loss_fn(params: Tree, rows: jax.Array) -> jax.Array:
    x = params["bytes"][rows[:, :-1]] + params["positions"]
    for block in params["blocks"]:
        q, k, v = jnp.unstack((jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ block["out"]
        x += jax.nn.relu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    return optax.softmax_cross_entropy_with_integer_labels(jax.nn.standardize(x) @ params["head"], rows[:, 1:]).mean()


def inner_optimizer(name: str, peak_rate: float) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0.0, peak_rate, corpus.STEPS // 20, corpus.STEPS)
    optimizer = optax.adamw(rate, b2=0.95, weight_decay=0.1)
    if name == "muon":
        muon = optax.contrib.muon(rate, weight_decay=0.1, consistent_rms=0.2)
        labels = {"blocks": "muon", "bytes": "adamw", "positions": "adamw", "head": "adamw"}
        optimizer = optax.partition({"muon": muon, "adamw": optimizer}, labels)
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def rounded_once(bits: int) -> compression.Compressor:
    """What `quantized` would give if every worker received every other's message, so that no mean is rounded again."""

    def mean(leaves: list, memory: list, axes: tuple) -> tuple[list, list, list]:
        sent = [rounding.decode(rounding.encode(x.ravel(), bits), bits).reshape(x.shape) for x in leaves]
        return jax.lax.pmean(sent, axes), [x - y for x, y in zip(leaves, sent, strict=True)], memory

    return compression.Compressor(mean)


def synchronous(compress: compression.Compressor | None = None) -> Chain:
    return lambda inner: optax.chain(jd.all_reduce(compress=compress), inner)


def in_rounds(
    every: int, compress: compression.Compressor | None = None, momentum: float = 0.5, *, overlap: bool = False
) -> Chain:
    rounds = jd.average_parameters(averaging.diloco(0.8, momentum), every=every, compress=compress, overlap=overlap)
    return lambda inner: optax.chain(inner, rounds)


BASELINE, TUNED = "all-reduce", "every 8, 2 bits"
CHAINS = {
    BASELINE: synchronous(),
    TUNED: in_rounds(8, compression.quantized(2)),
    "every 18, 2 bits": in_rounds(18, compression.quantized(2)),
    "every 16, 4 bits": in_rounds(16, compression.quantized(4)),
    "every 16, 4 bits, momentum 0.7": in_rounds(16, compression.quantized(4), momentum=0.7),
    "every 16": in_rounds(16),
    "every 16, overlapped": in_rounds(16, overlap=True),
    "every 18": in_rounds(18),
    "every 18, 2 bits, rounded once": in_rounds(18, rounded_once(2)),
    "all-reduce, 4 bits": synchronous(compression.quantized(4)),
}


class Runs:
    """Trains each setting once. With a record, an interrupted benchmark goes on where it stopped."""

    def __init__(self, record: Path | None) -> None:
        self.record = record
        self.losses = json.loads(record.read_text()) if record and record.exists() else {}

    def loss(self, chain: str, inner: str, rate: float, seed: int, split: str) -> float:
        name = f"{chain}; {inner} at {rate:g}; seed {seed}"
        if name not in self.losses:
            self.losses[name] = train(chain, inner, rate, seed)
            print(name, self.losses[name], file=sys.stderr, flush=True)
            if self.record:
                self.record.write_text(json.dumps(self.losses, indent=1))
        return self.losses[name][split]

    def best_rate(self, chain: str, inner: str) -> float:
        """Doubles or halves the rate until both of its neighbours do worse."""
        rate = FIRST_RATE
        for factor in 2, 0.5:
            while self.loss(chain, inner, rate * factor, 0, "tuning") < self.loss(chain, inner, rate, 0, "tuning"):
                rate *= factor
        return rate


def train(chain: str, inner: str, rate: float, seed: int) -> dict[str, float]:
    # All-reduce gives the numbers of one device, which spares three copies of the optimizer's work.
    plan = jd.data_parallel(devices=jax.devices()[: 1 if chain == BASELINE else REPLICAS])
    trainer = jd.distribute(loss_fn, CHAINS[chain](inner_optimizer(inner, rate)), plan)
    state = trainer.init(corpus.first_weights(seed))
    for batch in corpus.batches(seed):
        state, _ = trainer.step(state, batch)
    return {split: float(trainer.evaluate(state, corpus.held_out(split))["loss"]) for split in ("tuning", "test")}


def bytes_per_step(chain: str) -> float:
    trainer = jd.distribute(loss_fn, CHAINS[chain](optax.sgd(1.0)))
    return trainer.report(trainer.init(corpus.first_weights(0)), next(corpus.batches(0))).bytes_per_step


def compare(runs: Runs, inner: str, chains: list[str]) -> None:
    """All chains in rounds share one tuned rate, and all synchronous ones another."""
    rows, baseline = [], None
    for chain in [BASELINE, *chains]:
        rate = runs.best_rate(BASELINE if chain.startswith(BASELINE) else TUNED, inner)
        losses = np.array([runs.loss(chain, inner, rate, seed, "test") for seed in SEEDS])
        baseline = losses if baseline is None else baseline
        gaps = losses / baseline - 1
        times_less = "" if "once" in chain else f"{bytes_per_step(BASELINE) / bytes_per_step(chain):.0f}"
        gap = f"{gaps.mean():+.1%} ({gaps.min():+.1%} to {gaps.max():+.1%})"
        rows.append((chain, f"{rate:g}", f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f}", gap, times_less))
    header = ["Chain", "Rate", "Test loss", "Against all-reduce", "Times less traffic"]
    print_table(f"{inner} inside, on {REPLICAS} replicas, jax {jax.__version__}", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, help="a JSON file of finished runs")
    parser.add_argument("--inner", nargs="+", choices=["muon", "adamw"], default=["muon", "adamw"])
    parser.add_argument("--chains", nargs="+", choices=list(CHAINS)[1:], default=list(CHAINS)[1:])
    arguments = parser.parse_args()
    jd.simulate_devices(REPLICAS)
    runs = Runs(arguments.record)
    for inner in arguments.inner:
        compare(runs, inner, arguments.chains)
