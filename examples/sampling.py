"""Samples from a causal language model of Transformers in one compiled loop, with a key-value cache."""

from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxdist as jd

Cache = list[tuple[Any, Any]]  # for each layer, its keys and its values: [rows, heads, slots, features]


class _Slots:
    """What Transformers' attention asks of a cache. The new tokens take the `slots`, and all slots are attended to."""

    def __init__(self, layers: Cache, slots: torch.Tensor) -> None:
        self.layers, self.slots = list(layers), slots

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        old_keys, old_values = self.layers[layer]
        self.layers[layer] = old_keys.index_copy(2, self.slots, keys), old_values.index_copy(2, self.slots, values)
        return self.layers[layer]


class Policy(torch.nn.Module):
    """A model whose layers all attend to the whole text, as Llama's do, with a cache of plain tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Any, positions: Any, mask: Any, cache: Cache | None = None, slots: Any = None) -> Any:
        past = None if cache is None else _Slots(cache, slots)
        output = self.model(tokens, position_ids=positions, attention_mask=mask, cache=past, use_cache=False)
        return output.logits if past is None else (output.logits[:, -1], past.layers)


def positions_of(is_real: jax.Array) -> jax.Array:
    return jnp.maximum(is_real.cumsum(1) - 1, 0)


def draw(key: jax.Array, logits: jax.Array, temperature: float, top_p: float) -> jax.Array:
    """A token from the fewest likeliest ones whose probabilities add up to `top_p`."""
    logits = logits / temperature
    if top_p < 1:
        ordered = jnp.sort(logits, descending=True)
        probabilities = jax.nn.softmax(ordered)
        least = jnp.where(probabilities.cumsum(-1) - probabilities < top_p, ordered, jnp.inf).min(-1, keepdims=True)
        logits = jnp.where(logits >= least, logits, -jnp.inf)
    return jax.random.categorical(key, logits)


def sample(
    policy: jd.TorchModel, params: Any, prompts: Any, frozen: Any, key: jax.Array, new_tokens: int, **options: float
) -> jax.Array:
    """`[rows, new_tokens]` tokens after the `prompts`, whose `tokens` are padded on the left where not `is_real`."""
    config, (rows, length) = policy.module.model.config, prompts["tokens"].shape
    is_real = jnp.pad(prompts["is_real"], [(0, 0), (0, new_tokens)], constant_values=True)
    positions, every_slot = positions_of(is_real), jnp.arange(length + new_tokens)

    def run(tokens: jax.Array, slots: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        mask = is_real[:, None, None, :] & (every_slot <= slots[:, None])
        return policy(params, frozen, tokens, positions[:, slots], mask, cache, slots)

    def one_token(carry: tuple[jax.Array, Cache], slot: jax.Array) -> tuple[Any, jax.Array]:
        logits, cache = carry
        token = draw(jax.random.fold_in(key, slot), logits, **options)
        return run(token[:, None], slot[None], cache), token

    empty = jnp.zeros((rows, config.num_key_value_heads, length + new_tokens, config.head_dim))
    start = run(prompts["tokens"], every_slot[:length], [(empty, empty)] * config.num_hidden_layers)
    return jax.lax.scan(one_token, start, every_slot[length:])[1].T
