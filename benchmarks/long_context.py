"""One long example on one device and under `sequence`: `python benchmarks/long_context.py`.

The model has SmolLM2-135M's shape, but few layers. Each count of host devices shares the same cores.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

from absent_gpu import h200s
from data import Tree
from timing import Loop, alternate, print_table, ratio, require_agreement, spread

WIDTH, HIDDEN, HEADS, KEY_HEADS, FEATURES = 576, 1536, 9, 3, 64


def shapes(layers: int = 30, words: int = 49152) -> Tree:
    layer = {"q": (WIDTH, HEADS * FEATURES), "o": (HEADS * FEATURES, WIDTH), "down": (HIDDEN, WIDTH)}
    layer |= dict.fromkeys("kv", (WIDTH, KEY_HEADS * FEATURES)) | dict.fromkeys(("gate", "up"), (WIDTH, HIDDEN))
    layer |= dict.fromkeys(("norm1", "norm2"), (WIDTH,))
    weight = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    blocks = {name: weight((layers, *shape)) for name, shape in layer.items()}
    return {"table": weight((words, WIDTH)), "blocks": blocks, "norm": weight((WIDTH,))}


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * (1 + scale)


def rotate(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e5 ** -jnp.linspace(0, 1, FEATURES // 2, endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def block(x: jax.Array, layer: Tree) -> tuple[jax.Array, None]:
    normed = norm(x, layer["norm1"])
    query, key, value = ((normed @ layer[name]).reshape(*x.shape[:2], -1, FEATURES) for name in "qkv")
    mixed = jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
    x += mixed.reshape(x.shape) @ layer["o"]
    normed = norm(x, layer["norm2"])
    return x + (jax.nn.silu(normed @ layer["gate"]) * (normed @ layer["up"])) @ layer["down"], None


def loss_fn(params: Tree, tokens: jax.Array) -> jax.Array:
    x, _ = jax.lax.scan(block, params["table"][tokens[:, :-1]], params["blocks"])
    logits = norm(x, params["norm"]) @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def trainer_for(devices: Sequence[jax.Device], **options: Any) -> jd.Trainer:
    plan, tx = jd.hybrid_parallel(sequence=-1, devices=devices), optax.chain(jd.all_reduce(), optax.adamw(1e-4))
    return jd.distribute(loss_fn, tx, plan, **options)


def memory(counts: Sequence[int], length: int) -> None:
    batch, temporaries = jax.ShapeDtypeStruct((1, length + 1), np.int32), {}
    for count in counts:
        trainer = trainer_for(jax.devices()[:count])
        temporaries[count] = trainer.report(trainer.init(shapes(4), batch=batch), batch).memory["temporaries"]
    rows = [(n, f"{size / 2**20:.0f}", f"{n * size / temporaries[1]:.2f} / {n}") for n, size in temporaries.items()]
    print_table(f"Temporaries of 4 layers on {length} tokens", ["devices", "MiB", "of one device's"], rows)


def on_h200s(length: int) -> None:
    batch, rows = jax.ShapeDtypeStruct((1, length + 1), np.int32), []
    for limit in None, 4 * 2**30:
        trainer = trainer_for(h200s(), precision="bfloat16", memory_limit=limit)
        report = trainer.report(trainer.init(shapes(), batch=batch), batch)
        sizes = limit or np.inf, report.memory_bytes, report.bytes_per_step
        rows.append([f"{size / 2**30:.1f}" for size in sizes])
    print_table(f"30 layers on {length} tokens, compiled for 8 H200s", ["limit, GiB", "held", "sent per step"], rows)


def speed(counts: Sequence[int], length: int, rounds: int) -> None:
    rng, loops = np.random.default_rng(0), {}
    params = jax.tree.map(lambda x: rng.normal(0, 0.02, x.shape).astype(x.dtype), shapes(layers=1, words=1024))
    batch = rng.integers(1024, size=(1, length + 1), dtype=np.int32)
    for count in counts:
        trainer = trainer_for(jax.devices()[:count])
        loops[str(count)] = Loop(trainer.step, trainer.init(params, batch=batch), batch)
    times = alternate(loops, rounds, steps=1)
    require_agreement({name: loop.loss for name, loop in loops.items()})
    rows = [(name, spread(seconds), ratio(seconds, times["1"])) for name, seconds in times.items()]
    print_table(f"A step of 1 layer and 1,024 words on {length} tokens", ["devices", "ms", "of one device's"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "speed"])
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--length", type=int, help="by default 32768 for memory, and 2048 for speed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--h200", action="store_true", help="compile the whole model instead; needs jax[cuda12]")
    args = parser.parse_args()
    if args.h200:
        on_h200s(args.length or 131072)
        parser.exit()
    jd.simulate_devices(max(args.devices))
    if args.only != "speed":
        memory([1, *args.devices], args.length or 32768)
    if args.only != "memory":
        speed([1, *args.devices], args.length or 2048, args.rounds)
