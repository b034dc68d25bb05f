"""Llama 3 8B as it is written for one device, and its estimated speed on H200s: `python benchmarks/llama.py`.

The steps are compiled for GPUs that are not there, eight to a node, and nothing runs. It needs `jax[cuda12]`.
"""

import argparse
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxdist as jd

LAYERS, VOCABULARY, TOKENS = 32, 128_256, 8192
WIDTH, HIDDEN, HEAD_WIDTH, KEY_HEADS = 4096, 14_336, 128, 8
ROTARY_BASE, NORM_EPSILON = 5e5, 1e-6
TX = optax.chain(jd.all_reduce(), optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

NODE = 8  # GPUs
MEMORY_LIMIT = 0.95 * 139 * 2**30  # An absent card does not tell its memory.
MESHES = [{"fsdp": 8}, {"data": 8, "fsdp": 8}, {"data": 32, "fsdp": 8}]


def weights(layers: int = LAYERS, vocabulary: int = VOCABULARY, *, is_scanned: bool = True) -> dict[str, Any]:
    """The shapes of the float32 weights. The layers are one stack for `lax.scan`, or else a list."""

    def weight(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    shapes = {
        **dict.fromkeys(("norm_1", "norm_2"), (WIDTH,)),
        **dict.fromkeys(("q", "o"), (WIDTH, WIDTH)),
        **dict.fromkeys(("k", "v"), (WIDTH, KEY_HEADS * HEAD_WIDTH)),
        **dict.fromkeys(("gate", "up"), (WIDTH, HIDDEN)),
        "down": (HIDDEN, WIDTH),
    }
    stacked = {name: weight(layers, *shape) for name, shape in shapes.items()}
    listed = [{name: weight(*shape) for name, shape in shapes.items()} for _ in range(layers)]
    return {
        "embedding": weight(vocabulary, WIDTH),
        "layers": stacked if is_scanned else listed,
        "norm": weight(WIDTH),
        "head": weight(WIDTH, vocabulary),
    }


def batch(rows: int) -> jax.ShapeDtypeStruct:
    """The shape of a batch. Each row has one more token, as the labels are shifted by one."""
    return jax.ShapeDtypeStruct((rows, TOKENS + 1), jnp.int32)


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + NORM_EPSILON) * gain


def with_positions(heads: jax.Array) -> jax.Array:
    """Rotary embeddings for `[rows, tokens, heads, features]`. Feature i is paired with the one half a head further."""
    frequencies = ROTARY_BASE ** -jnp.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
    angles = jnp.arange(heads.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def layer(x: jax.Array, own: dict[str, jax.Array]) -> jax.Array:
    normed = rms_norm(x, own["norm_1"])
    query, key, value = ((normed @ own[name]).reshape(*x.shape[:2], -1, HEAD_WIDTH) for name in "qkv")
    attended = jax.nn.dot_product_attention(with_positions(query), with_positions(key), value, is_causal=True)
    x = x + attended.reshape(x.shape) @ own["o"]
    normed = rms_norm(x, own["norm_2"])
    return x + (jax.nn.silu(normed @ own["gate"]) * (normed @ own["up"])) @ own["down"]


def loss(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    x = params["embedding"][tokens[:, :-1]]
    if isinstance(params["layers"], list):
        x = functools.reduce(layer, params["layers"], x)
    else:
        x, _ = jax.lax.scan(lambda x, own: (layer(x, own), None), x, params["layers"])
    logits = rms_norm(x, params["norm"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def estimate(mesh: dict[str, Any], devices: Sequence[Any], is_scanned: bool) -> list[str]:
    """A row of the table, for the whole model with one example on each device."""
    count = math.prod(mesh.values())
    plan = jd.hybrid_parallel(**mesh, devices=devices[:count])
    trainer = jd.distribute(loss, TX, plan, precision="bfloat16", memory_limit=MEMORY_LIMIT)
    report = trainer.report(trainer.init(weights(is_scanned=is_scanned), batch=batch(count)), batch(count))
    return [
        str(count),
        f"`{', '.join(f'{axis}={size}' for axis, size in mesh.items())}`",
        f"{1e3 * report.seconds:,.0f}",
        f"{report.exposed_seconds / report.seconds:.0%}",
        f"{TOKENS / report.seconds:,.0f}",
        f"{count * TOKENS / report.seconds:,.0f}",
        f"{report.utilisation:.0%}",
        f"{report.memory_bytes / 2**30:.0f}",
    ]


def main() -> None:
    from absent_gpu import h200s
    from timing import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listed", action="store_true", help="run the layers from a list, and not by lax.scan")
    args = parser.parse_args()
    devices = h200s(nodes=max(math.prod(mesh.values()) for mesh in MESHES) // NODE)
    print_table(
        f"Llama 3 8B in bfloat16, with {TOKENS:,} tokens on each H200. All times are estimates.",
        ["H200s", "plan", "ms per step", "waiting", "tokens/s per GPU", "tokens/s", "utilisation", "GiB per GPU"],
        [estimate(mesh, devices, not args.listed) for mesh in MESHES],
    )


if __name__ == "__main__":
    main()
