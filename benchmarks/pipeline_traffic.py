"""What pipelines send, from programs that are compiled but not run: `python benchmarks/pipeline_traffic.py`.

With `--h200`, XLA's compiler for that card builds them. That needs `jax[cuda12]`, but no GPU.
"""

import argparse
import math
import warnings
from collections.abc import Sequence
from typing import Any

import gpu_jax
import jax
import jax.numpy as jnp
import optax

import jaxdist as jd

import gpt2
from absent_gpu import h200s
from data import Tree
from timing import print_table

GPT2 = gpt2.SIZES["full"]._replace(rows=64)
SMOL = GPT2._replace(layers=30, width=576, words=49_152)  # SmolLM2-135M's depth, width and tied table
CASES: list[tuple[str, gpt2.Size, dict[str, Any]]] = [
    ("SmolLM2", SMOL._replace(rows=8, length=64), {"stage": 4}),
    ("SmolLM2", SMOL._replace(rows=8, length=64), {"stage": 4, "pad_layers": True}),
    ("SmolLM2", SMOL._replace(rows=16), {"stage": 4, "pad_layers": True}),
    ("GPT-2", GPT2, {"data": 2, "stage": 4}),
    ("GPT-2", GPT2, {"stage": 4, "fsdp": 2}),
    ("GPT-2", GPT2, {"stage": 4, "fsdp": 2, "recompute": True}),
]


def shapes(size: gpt2.Size) -> tuple[Tree, Tree]:
    """Those of the parameters, with the layers stacked, and of a batch."""

    def weight(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    width = size.width
    layer = gpt2.weights(size._replace(layers=1, words=1))["blocks"][0]
    blocks = {name: weight(size.layers, *x.shape) for name, x in layer.items()}
    ends = {"words": weight(size.words, width), "positions": weight(size.length, width), "norm": weight(width)}
    tokens = jax.ShapeDtypeStruct((size.rows, size.length), jnp.int32)
    return ends | {"blocks": blocks}, {"tokens": tokens, "labels": tokens}


def loss_fn(params: Tree, batch: Tree) -> jax.Array:
    def block(x: jax.Array, layer: Tree) -> tuple[jax.Array, None]:
        return gpu_jax.block_with(jax.nn.dot_product_attention, layer, x), None

    x, _ = jax.lax.scan(block, gpu_jax.embed(params, batch), params["blocks"])
    return gpu_jax.head(params, x, batch)


def main(devices: Sequence[Any]) -> None:
    warnings.filterwarnings("ignore", "The layers' weights move")
    tx = optax.chain(jd.all_reduce(), gpu_jax.OPTIMIZER)
    rows = []
    for name, size, options in CASES:
        count = math.prod(options.get(axis, 1) for axis in ("data", "stage", "fsdp"))
        plan = jd.hybrid_parallel(**options, devices=devices[:count])
        trainer = jd.distribute(loss_fn, tx, plan, precision="bfloat16")
        params, batch = shapes(size)
        report = trainer.report(trainer.init(params, batch=batch), batch)
        sizes = report.bytes_per_step, 4 * size.words * size.width, report.memory["temporaries"]
        rows.append((name, f"{size.rows} x {size.length}", trainer.plan, *(f"{x / 2**20:.1f}" for x in sizes)))
    header = ["model", "tokens", "plan", "sent, MiB", "the table, MiB", "temporaries, MiB"]
    print_table(f"jax {jax.__version__}, {devices[0].device_kind}", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--h200", action="store_true")
    if parser.parse_args().h200:
        main(h200s())
    else:
        jd.simulate_devices(8)
        main(jax.devices())
