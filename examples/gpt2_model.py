"""GPT-2 (Radford et al., 2019) without dropout, written for one device, on the weights as Hugging Face stores them."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import unflatten_dict

import jaxdist as jd

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class GPT2:
    """A row has one token more than the model reads."""

    heads: int
    epsilon: float

    def loss(self, params: Params, rows: jax.Array) -> jax.Array:
        tokens, labels = rows[:, :-1], rows[:, 1:]
        x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][None, : tokens.shape[1]]
        x, _ = jax.lax.scan(lambda x, layer: (self.block(layer, x), None), x, params["h"])
        logits = self.norm(params["ln_f"], x) @ params["wte"]["weight"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(-1)

    def block(self, layer: Params, x: jax.Array) -> jax.Array:
        fused = dense(layer["attn"]["c_attn"], self.norm(layer["ln_1"], x))
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(fused, 3, axis=-1))
        x += dense(layer["attn"]["c_proj"], jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = jax.nn.gelu(dense(layer["mlp"]["c_fc"], self.norm(layer["ln_2"], x)))
        return x + dense(layer["mlp"]["c_proj"], hidden)

    def norm(self, params: Params, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=self.epsilon, algorithm="stable") * params["weight"] + params["bias"]


def dense(params: Params, x: jax.Array) -> jax.Array:
    return x @ params["weight"] + params["bias"]


def load(source: str) -> tuple[GPT2, jd.Pretrained]:
    """The model and its weights, with the layers stacked under `"h"`."""
    folder = jd.Pretrained(source).folder
    config = json.loads((folder / "config.json").read_bytes())
    if (kind := config.get("model_type")) != "gpt2":
        raise ValueError(f"{folder} holds a {kind!r} model, but this needs 'gpt2'. Try distilbert/distilgpt2.")

    def convert(tensors: dict[str, jax.Array]) -> Params:
        weights = {
            name.removeprefix("transformer."): array
            for name, array in tensors.items()
            if not name.endswith((".attn.bias", ".attn.masked_bias"))  # causal masks, which must not train
        }
        params = unflatten_dict(weights, sep=".")
        layers = [params["h"][str(index)] for index in range(config["n_layer"])]
        return params | {"h": jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)}

    return GPT2(config["n_head"], config["layer_norm_epsilon"]), jd.Pretrained(folder, convert)
