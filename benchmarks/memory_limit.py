"""What a memory limit costs in operations, beside checkpoints placed by hand: `python benchmarks/memory_limit.py`.

All figures are the compiler's, so nothing is run. The plot needs matplotlib, and `--llama` needs `jax[cuda12]`.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxdist as jd
from jaxdist._report.work import read_work

from absent_gpu import h200s
from timing import print_table

LAYERS, WIDTH, TOKENS = 12, 64, 4096
ADAMW = optax.chain(jd.all_reduce(), optax.adamw(3e-4))
LIMITS = 0.5, 0.35, 0.3, 0.25, 0.2
norm = functools.partial(jax.nn.standardize, axis=-1)


def weight(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def cost(loss_fn: Callable[..., Any], params: Any, batch: Any, plan: jd.Plan, **options: Any) -> tuple[float, float]:
    """A device's bytes, and the operations of its products."""
    trainer = jd.distribute(loss_fn, ADAMW, plan, **options)
    state = trainer.init(params, batch=batch)
    return trainer.report(state, batch).memory_bytes, read_work(trainer.lower(state, batch).compile().as_text()).flops


def mlp_cost(examples: int, checkpointed: int = 0, **options: Any) -> tuple[float, float]:
    """The first layers are `checkpointed` by hand."""

    def layer(x: jax.Array, w: Any) -> jax.Array:
        return x + jax.nn.gelu(norm(x) @ w["up"]) @ w["down"]

    def loss_fn(params: Any, x: jax.Array) -> jax.Array:
        for index, w in enumerate(params):
            x = (jax.checkpoint(layer) if index < checkpointed else layer)(x, w)
        return (x**2).mean()

    params = [{"up": weight(WIDTH, 4 * WIDTH), "down": weight(4 * WIDTH, WIDTH)}] * LAYERS
    plan = jd.data_parallel(devices=jax.devices()[:1])
    return cost(loss_fn, params, weight(examples, TOKENS // examples, WIDTH), plan, **options)


def plot(curves: dict[str, list[tuple[float, float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*sorted([(1, 1), *points]), strict=True), marker="o", label=name)
    axes.set(xlabel="memory, as a share of that without a limit", ylabel="operations", xlim=(0, 1.05))
    axes.legend(frameon=False)
    figure.savefig(path)


def compare(path: str | None) -> None:
    costs = {
        "jax.checkpoint on some layers": [mlp_cost(1, checkpointed=count) for count in (4, 8, LAYERS)],
        "memory_limit, one example": [],
        "memory_limit, 16 examples": [],
    }
    memory, flops = mlp_cost(1)
    for share in LIMITS:
        costs["memory_limit, one example"].append(mlp_cost(1, memory_limit=share * memory))
        costs["memory_limit, 16 examples"].append(mlp_cost(16, memory_limit=share * memory))
    curves = {name: [(held / memory, done / flops) for held, done in points] for name, points in costs.items()}
    rows = [(name, f"{held:.2f}", f"{done:.2f}") for name, points in curves.items() for held, done in points]
    print_table(f"{LAYERS} MLP layers, as shares of the step without a limit", ["", "memory", "operations"], rows)
    if path:
        plot(curves, path)


def llama(params: Any, tokens: jax.Array) -> jax.Array:
    """As people write it, with all the scores and all the logits."""

    def rotated(x: jax.Array) -> jax.Array:
        angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** -jnp.linspace(0, 1, 64, endpoint=False)
        cos, sin, (even, odd) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], -1)

    def layer(x: jax.Array, w: Any) -> jax.Array:
        h = norm(x) * w["norm_1"]
        query, key, value = ((h @ w[name]).reshape(*x.shape[:2], -1, 128) for name in "qkv")
        x += jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True).reshape(x.shape) @ w["o"]
        h = norm(x) * w["norm_2"]
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    x = functools.reduce(layer, params["layers"], params["words"][tokens[:, :-1]])
    return optax.softmax_cross_entropy_with_integer_labels(norm(x) @ params["head"], tokens[:, 1:]).mean()


def fit_a_llama(gib: float) -> None:
    width, hidden, words = 4096, 14336, 128256
    layer = {name: weight(width, n) for name, n in zip("qkvo", (width, 1024, 1024, width), strict=True)}
    layer |= {"gate": weight(width, hidden), "up": weight(width, hidden), "down": weight(hidden, width)}
    layer |= {"norm_1": weight(width), "norm_2": weight(width)}
    params = {"words": weight(words, width), "layers": [layer] * 32, "head": weight(width, words)}
    tokens, plan = jax.ShapeDtypeStruct((8, 8193), jnp.int32), jd.fully_sharded(devices=h200s())
    memory, flops = cost(llama, params, tokens, plan, precision="bfloat16", memory_limit=gib * 2**30)
    matrices = sum(x.size for x in jax.tree.leaves((params["layers"], params["head"])) if x.ndim == 2)
    row = f"{gib:g}", f"{memory / 2**30:.1f}", f"{flops / (6 * matrices * 8192):.2f}"
    print_table("A Llama of 8 billion weights on 8 H200s", ["limit in GiB", "GiB", "operations"], [row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="where to save the picture")
    parser.add_argument("--llama", type=float, metavar="GIB", help="fit a Llama into this limit instead")
    args = parser.parse_args()
    fit_a_llama(args.llama) if args.llama else compare(args.plot)
