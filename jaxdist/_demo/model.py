"""A transformer over bytes, written for one device. Every plan trains this one definition."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxdist as jd

LAYERS, WIDTH, HEADS, LENGTH = 8, 64, 8, 32
SAMPLE_LENGTH = 240


class EmbeddingAndHead(nn.Module):
    """The embedding and the output head, which share an embedding table."""

    def setup(self) -> None:
        self.bytes, self.positions, self.norm = nn.Embed(256, WIDTH), nn.Embed(LENGTH, WIDTH), nn.LayerNorm()

    def embed(self, text: jax.Array) -> jax.Array:
        return self.bytes(text) + self.positions(jnp.arange(LENGTH))[None]

    def predict(self, x: jax.Array) -> jax.Array:
        return self.bytes.attend(self.norm(x))

    def __call__(self, text: jax.Array) -> jax.Array:
        return self.predict(self.embed(text))


class TransformerBlock(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        # Branches that start at zero let a deep model learn from the first step.
        attention = nn.MultiHeadDotProductAttention(HEADS, out_kernel_init=nn.initializers.zeros)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        hidden = nn.relu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH, kernel_init=nn.initializers.zeros)(hidden)


def init_params() -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), 1 + LAYERS)
    blocks = jax.vmap(lambda key: TransformerBlock().init(key, jnp.zeros((1, LENGTH, WIDTH)))["params"])(keys[1:])
    return {"ends": EmbeddingAndHead().init(keys[0], jnp.zeros((1, LENGTH), int))["params"], "blocks": blocks}


def first(params: Any, rows: jax.Array) -> Any:
    return EmbeddingAndHead().apply({"params": params["ends"]}, rows[:, :LENGTH], method="embed")


def block(layer: Any, x: jax.Array) -> Any:
    return TransformerBlock().apply({"params": layer}, x)


def logits(params: Any, x: jax.Array, rows: jax.Array) -> Any:
    return EmbeddingAndHead().apply({"params": params["ends"]}, x, method="predict")


def last(params: Any, x: jax.Array, rows: jax.Array) -> jax.Array:
    """One loss per row, so that a batch of any size works."""
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x, rows), rows[:, 1:]).mean(-1)


# An ordinary `loss_fn(params, rows)` would work too. `staged_loss` tells a pipeline where the layers are.
loss_fn = jd.staged_loss(first, block, last)


def continue_text(params: Any, prompts: jax.Array, key: jax.Array) -> jax.Array:
    """`SAMPLE_LENGTH` more bytes after each prompt of `LENGTH`."""

    def extend(windows: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        new = jax.random.categorical(key, jd.staged_loss(first, block, logits)(params, windows)[:, -1] / 0.7)
        return jnp.concatenate([windows[:, 1:], new[:, None]], axis=1), new

    _, text = jax.lax.scan(extend, prompts, jax.random.split(key, SAMPLE_LENGTH))
    return text.T
