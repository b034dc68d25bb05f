"""Transformer blocks and a CNN, in each of the ways that people write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

B, T, D, HEADS, HIDDEN, VOCAB = 3, 5, 16, 4, 48, 22
TOKENS = np.arange(B * T).reshape(B, T)
X = np.ones((B, T, D), np.float32)


def weight(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def attend(q, k, v):
    q, k, v = (x.reshape(B, T, -1, D // HEADS) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(B, T, D)


def cross_entropy(logits):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), TOKENS[..., None], -1).mean()


# Meaningless names, and every other weight transposed.
PLAIN = {
    "a": weight(D, D), "b": weight(D, D), "c": weight(D, D), "d": weight(D, D),
    "e": weight(HIDDEN, D), "f": weight(D, HIDDEN), "g": weight(D, HIDDEN), "h": weight(HIDDEN), "i": weight(D),
}  # fmt: skip
PLAIN_SPLITS = {"a": 0, "b": 1, "c": 0, "d": 1, "e": 0, "f": 1, "g": 1, "h": 0}


def plain_block(x, p):
    h = norm(x)
    x = x + attend(h @ p["a"].T, h @ p["b"], jnp.einsum("oi,bti->bto", p["c"], h)) @ p["d"].T
    h = norm(x)
    return x + (jax.nn.silu(h @ p["e"].T + p["h"]) * (h @ p["f"])) @ p["g"].T + p["i"]


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadDotProductAttention(HEADS, name="attention")(nn.LayerNorm()(x))
        return x + nn.Dense(D, name="down")(nn.gelu(nn.Dense(HIDDEN, name="up")(nn.LayerNorm()(x)))), None


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(D, rngs=rngs), nnx.RMSNorm(D, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, D, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(D, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, D, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


def fused(unpack):
    def loss(p):
        x = X * p["scale"]
        x = x + attend(*unpack(norm(x) @ p["qkv"] + p["bias"])) @ p["out"]
        return jnp.mean((x + jax.nn.gelu(norm(x) @ p["up"]) @ p["down"]) ** 2)

    shapes = {"qkv": (D, 3 * D), "bias": (3 * D,), "out": (D, D), "up": (D, HIDDEN), "down": (HIDDEN, D), "scale": (D,)}
    return loss, {name: weight(*shape) for name, shape in shapes.items()}


def language_model(p):
    x = plain_block(p["embed"][TOKENS] + p["position"][:T], p)
    return cross_entropy(norm(x) @ p.get("head", p["embed"]).T)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.GroupNorm(2)(nn.Conv(8, (3, 3))(x))), (2, 2), (2, 2))
        x = nn.Conv(8, (3, 3), feature_group_count=8)(x)
        x = nn.Conv(8, (3, 3))(x)
        x = nn.Conv(4, (3, 3))(nn.relu(x)).reshape(len(x), -1)
        x = nn.relu(nn.Dense(12)(x))
        return nn.Dense(10)(x)
