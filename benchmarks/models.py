"""The workloads in JAX, written for one device. Only the mixture calls anything of jaxdist's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

from data import DECAY, HEADS, RATE, Tree

ADAMW = optax.adamw(RATE, weight_decay=DECAY)


def dense(layer: Tree, x: jax.Array) -> jax.Array:
    return x @ layer["weight"] + layer["bias"]


def norm(layer: Tree, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x) * layer["weight"] + layer["bias"]


def mlp(params: Tree, batch: Tree) -> jax.Array:
    x = batch["x"]
    for layer in params["blocks"]:
        x += jnp.tanh(dense(layer, x))
    return ((x - batch["y"]) ** 2).mean()


def embed(params: Tree, batch: Tree) -> jax.Array:
    return params["tokens"][batch["x"]] + params["positions"]


def block(layer: Tree, x: jax.Array) -> jax.Array:
    rows, length, _ = x.shape
    q, k, v = dense(layer["qkv"], norm(layer["norm1"], x)).reshape(rows, length, HEADS, 3, -1).transpose(3, 0, 1, 2, 4)
    x += dense(layer["out"], jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
    return x + dense(layer["down"], jax.nn.gelu(dense(layer["up"], norm(layer["norm2"], x))))


def head(params: Tree, x: jax.Array, batch: Tree) -> jax.Array:
    logits = dense(params["head"], norm(params["norm"], x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def gpt(params: Tree, batch: Tree) -> jax.Array:
    x = embed(params, batch)
    for layer in params["blocks"]:
        x = block(layer, x)
    return head(params, x, batch)


def scanned_gpt(params: Tree, batch: Tree) -> jax.Array:
    x, _ = jax.lax.scan(lambda x, layer: (block(layer, x), None), embed(params, batch), params["blocks"])
    return head(params, x, batch)


def stacked(params: Tree) -> Tree:
    return params | {"blocks": jax.tree.map(lambda *layers: np.stack(layers), *params["blocks"])}


def mixture(params: Tree, batch: Tree) -> jax.Array:
    def expert(own: tuple[jax.Array, jax.Array], rows: jax.Array) -> jax.Array:
        return jax.nn.gelu(rows @ own[0]) @ own[1]

    x = batch["x"]
    for layer in params["blocks"]:
        gates, choices = jax.lax.top_k(jax.nn.softmax(dense(layer["router"], x)), 2)
        x += jd.experts(expert, (layer["up"], layer["down"]), x, choices, gates)
    return ((x - batch["y"]) ** 2).mean()


LOSSES = {"mlp": mlp, "gpt": gpt, "long": gpt, "mixture": mixture, "even": mixture, "skewed": mixture}
staged_gpt = jd.staged_loss(embed, block, head)
