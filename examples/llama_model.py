"""Llama (Touvron et al., 2023) in NNX, written for one device. Its modules are named as in Hugging Face's files."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Config:
    words: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_width: int
    longest: int
    rope_base: float
    norm_epsilon: float
    end_tokens: tuple[int, ...]
    lora_rank: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    """One layer's keys and values so far, as `[rows, positions, key_heads, head_width]`."""

    keys: jax.Array
    values: jax.Array

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array) -> jax.Array:
        """Stores the new tokens at their positions, and lets each see all that is stored up to its own."""
        store = jax.vmap(lambda stored, new, where: stored.at[where].set(new))
        self.keys, self.values = store(self.keys, key, positions), store(self.values, value, positions)
        visible = jnp.arange(self.keys.shape[1]) <= positions[:, None, :, None]
        return jax.nn.dot_product_attention(query, self.keys, self.values, mask=visible)


def linear(config: Config, inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    if config.lora_rank:
        return nnx.LoRALinear(inputs, outputs, lora_rank=config.lora_rank, use_bias=False, rngs=rngs)
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def rotate(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Rotary positions (Su et al., 2021). Feature i of a head's first half is paired with feature i of its second."""
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = base ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = positions[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.q_proj = linear(config, config.width, config.heads * config.head_width, rngs)
        self.k_proj = linear(config, config.width, config.key_heads * config.head_width, rngs)
        self.v_proj = linear(config, config.width, config.key_heads * config.head_width, rngs)
        self.o_proj = linear(config, config.heads * config.head_width, config.width, rngs)

    def __call__(
        self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array | None, cache: Cache | None
    ) -> jax.Array:
        rows, tokens, _ = x.shape
        in_heads = rows, tokens, -1, self.config.head_width
        query = rotate(self.q_proj(x).reshape(in_heads), positions, self.config.rope_base)
        key = rotate(self.k_proj(x).reshape(in_heads), positions, self.config.rope_base)
        value = self.v_proj(x).reshape(in_heads)
        if cache is None:
            together = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
            mixed = jax.nn.dot_product_attention(query, key, value, mask=together, is_causal=True)
        else:
            mixed = cache.attend(query, key, value, positions)
        return self.o_proj(mixed.reshape(rows, tokens, -1))


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.gate_proj = linear(config, config.width, config.mlp_width, rngs)
        self.up_proj = linear(config, config.width, config.mlp_width, rngs)
        self.down_proj = linear(config, config.mlp_width, config.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.input_layernorm = nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)
        self.mlp = MLP(config, rngs)

    def __call__(
        self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array | None, cache: Cache | None = None
    ) -> jax.Array:
        x += self.self_attn(self.input_layernorm(x), positions, segment_ids, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """The table of words is also the output layer."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed_tokens = nnx.Embed(config.words, config.width, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segment_ids: jax.Array | None = None,
        caches: list[Cache] | None = None,
    ) -> jax.Array:
        """The last layer's output, for `losses` or `logits`. It updates `caches` in place."""
        x = self.embed_tokens(tokens).astype(jnp.float32)  # A frozen table stays in bfloat16, but this must not.
        for index, layer in enumerate(self.layers):
            x = layer(x, positions, segment_ids, caches[index] if caches else None)
        return x

    def losses(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(self.logits(x), labels)

    def logits(self, x: jax.Array) -> jax.Array:
        return self.norm(x) @ self.embed_tokens.embedding[...].T

    def empty_caches(self, rows: int, positions: int) -> list[Cache]:
        zeros = jnp.zeros((rows, positions, self.config.key_heads, self.config.head_width))
        return [Cache(zeros, zeros) for _ in self.layers]


def outline(config: Config) -> Llama:
    """The model with shapes in place of its weights."""
    return nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
