"""One JAX worker of the GPU benchmark: GPT-2 in float32 under jaxdist, or with a step and casts written by hand."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

import gpt2
from data import Tree
from race_worker import peak_resident_bytes, serve

Step = Callable[[Any, Tree], tuple[Any, Tree]]

OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(gpt2.MAX_NORM),
    optax.adamw(gpt2.RATE, *gpt2.BETAS, eps=gpt2.ADAM_EPSILON, weight_decay=gpt2.DECAY),
)


def layer_norm(gain: jax.Array, x: jax.Array) -> jax.Array:
    normalized = jax.nn.standardize(x.astype(jnp.float32), epsilon=gpt2.NORM_EPSILON)
    return (gain * normalized).astype(x.dtype)


def embed(params: Tree, batch: Tree) -> jax.Array:
    return params["words"][batch["tokens"]] + params["positions"]


def block_with(attention: Callable[..., jax.Array], layer: Tree, x: jax.Array) -> jax.Array:
    rows, length, _ = x.shape
    qkv = layer_norm(layer["norm1"], x) @ layer["qkv"]
    query, key, value = (part.reshape(rows, length, -1, gpt2.HEAD_WIDTH) for part in jnp.split(qkv, 3, axis=-1))
    x += attention(query, key, value, is_causal=True).reshape(x.shape) @ layer["out"]
    return x + jax.nn.gelu(layer_norm(layer["norm2"], x) @ layer["up"]) @ layer["down"]


def block(layer: Tree, x: jax.Array) -> jax.Array:
    return block_with(jax.nn.dot_product_attention, layer, x)


def head(params: Tree, x: jax.Array, batch: Tree) -> jax.Array:
    logits = layer_norm(params["norm"], x) @ params["words"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def float32_loss(params: Tree, batch: Tree) -> jax.Array:
    x = embed(params, batch)
    for layer in params["blocks"]:
        x = block(layer, x)
    return head(params, x, batch)


def loss_with_casts(params: Tree, batch: Tree, platform: str) -> jax.Array:
    """The same model without jaxdist. Its matrices and activations are bfloat16, and its gains stay float32."""
    attention = functools.partial(jax.nn.dot_product_attention, implementation="cudnn" if platform == "gpu" else "xla")
    half = jax.tree.map(lambda w: w.astype(jnp.bfloat16) if w.ndim == 2 else w, params)
    x = embed(params, batch).astype(jnp.bfloat16)
    for layer in half["blocks"]:
        x = block_with(attention, layer, x)
    logits = layer_norm(half["norm"], x) @ half["words"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), batch["labels"]).mean()


def step_by_hand(platform: str) -> Step:
    def step(state: tuple[Tree, optax.OptState], batch: Tree) -> tuple[Any, Tree]:
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_with_casts)(params, batch, platform)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    return jax.jit(step, donate_argnums=0)


def trainer_for(kind: str, device: jax.Device) -> jd.Trainer:
    loss_fn = float32_loss if kind == "list" else jd.staged_loss(embed, block, head, unroll=kind == "unrolled")
    plan = jd.data_parallel(devices=[device])
    return jd.distribute(loss_fn, optax.chain(jd.all_reduce(), OPTIMIZER), plan, precision="bfloat16")


def prepare(kind: str, size: gpt2.Size, device: jax.Device) -> tuple[Step, Any, Tree]:
    """The step, with its first state and its batch on the device."""
    params, batch = gpt2.weights(size), gpt2.batch(size)
    if kind == "by_hand":
        params = jax.device_put(params, device)
        return step_by_hand(device.platform), *jax.device_put(((params, OPTIMIZER.init(params)), batch), device)
    if kind != "list":
        params["blocks"] = jax.tree.map(lambda *layers: np.stack(layers), *params["blocks"])
    trainer = trainer_for(kind, device)
    return trainer.step, trainer.init(params, batch=batch), trainer.plan.shard_batch(batch)


def main(kind: str, size: str, platform: str) -> None:
    device = jax.devices(platform)[0]  # Asked for by name, a missing GPU is an error rather than a run on the CPU.
    train_step, state, batch = prepare(kind, gpt2.SIZES[size], device)
    metrics = {}

    def step() -> None:
        nonlocal state, metrics
        state, metrics = train_step(state, batch)

    def peak_bytes() -> int:
        return device.memory_stats()["peak_bytes_in_use"] if platform == "gpu" else peak_resident_bytes()

    serve(step, lambda: jax.block_until_ready(state), lambda: float(metrics["loss"]), peak_bytes)


if __name__ == "__main__":
    main(*sys.argv[1:])
