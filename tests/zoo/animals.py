"""Tiny models from other libraries, as those define them. Each loss is what a user of that library would write."""

import functools
from typing import Any, NamedTuple

import diffusers
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import keras_hub
import numpy as np
import optax
import transformers

import jaxdist as jd

ROWS, TOKENS, WIDTH, HEADS, WORDS, LAYERS = 4, 16, 32, 4, 48, 4
RNG = np.random.default_rng(0)
TEXT = {
    "ids": RNG.integers(3, WORDS, size=(ROWS, TOKENS)),
    "labels": RNG.integers(WORDS, size=(ROWS, TOKENS)),
    "mask": (np.arange(TOKENS) >= np.arange(ROWS)[:, None]).astype(np.int32),
}
IMAGES = {"pixels": RNG.normal(size=(ROWS, 3, 16, 16)).astype(np.float32), "labels": np.arange(ROWS)}


class Animal(NamedTuple):
    loss_fn: Any
    params: Any
    batch: Any
    variables: Any = None


def cross_entropy(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean(where=batch.get("mask", 1) > 0)


def drawn(shapes):
    """Weights without running the library's initialisers, which take longer to compile than a step does."""
    rng = np.random.default_rng(1)

    def one(x):
        noise = rng.normal(size=x.shape).astype(np.float32)
        return noise / np.sqrt(x.size / x.shape[-1]) if x.ndim > 1 else 0.5 + 0.1 * noise

    return jax.tree.map(one, shapes)


def from_transformers(kind, config, **keywords):
    model = kind(config, _do_init=False, **keywords)
    return model, drawn(model.params_shape_tree)


def decoder(kind, config):
    model, params = from_transformers(kind, config)
    return Animal(lambda p, b: cross_entropy(model(b["ids"], b["mask"], params=p).logits, b), params, TEXT)


def gpt2():
    sizes = {"vocab_size": WORDS, "n_positions": 32, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS}
    return decoder(transformers.FlaxGPT2LMHeadModel, transformers.GPT2Config(**sizes))


SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}


def llama():
    config = transformers.LlamaConfig(vocab_size=WORDS, num_key_value_heads=1, max_position_embeddings=32, **SIZES)
    return decoder(transformers.FlaxLlamaForCausalLM, config)


def bart():
    sizes = {"layers": 2, "attention_heads": HEADS, "ffn_dim": 64}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=WORDS, d_model=WIDTH, max_position_embeddings=32, **sizes)
    model, params = from_transformers(transformers.FlaxBartForConditionalGeneration, config)
    return Animal(lambda p, b: cross_entropy(model(b["ids"], b["mask"], params=p).logits, b), params, TEXT)


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=4, **SIZES)
    model, params = from_transformers(transformers.FlaxViTForImageClassification, config)
    return Animal(lambda p, b: cross_entropy(model(b["pixels"], params=p).logits, b), params, IMAGES)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    config.num_labels = 4
    model, both = from_transformers(transformers.FlaxResNetForImageClassification, config, input_shape=(1, 16, 16, 3))

    def loss_fn(params, batch, variables):
        out, new = model(batch["pixels"], params={"params": params, **variables}, train=True)
        return jd.Loss(cross_entropy(out.logits, batch), variables=new)

    return Animal(loss_fn, both["params"], IMAGES, {"batch_stats": both["batch_stats"]})


def unet():
    model = diffusers.FlaxUNet2DConditionModel(
        sample_size=8,
        in_channels=3,
        out_channels=3,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 32),
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=16,
    )
    batch = {"pixels": IMAGES["pixels"][..., :8, :8], "time": np.arange(ROWS), "text": IMAGES["pixels"][:, 0]}

    def loss_fn(params, b):
        return (
            (model.apply({"params": params}, b["pixels"], jnp.asarray(b["time"]), b["text"]).sample - b["pixels"]) ** 2
        ).mean()

    return Animal(loss_fn, drawn(jax.eval_shape(model.init_weights, jax.random.PRNGKey(0))), batch)


def from_keras(model, inputs):
    def loss_fn(params, batch, variables):
        logits, new = model.stateless_call(params, variables, inputs(batch), training=True)
        return jd.Loss(cross_entropy(logits, batch), variables=new)

    variables = [x.value for x in model.non_trainable_variables]
    return Animal(loss_fn, drawn([x.value for x in model.trainable_variables]), TEXT, variables)


def keras_decoder():
    """With dropout, whose seeds are variables."""
    ids = keras.Input([TOKENS], dtype="int32")
    x = keras.layers.Embedding(WORDS, WIDTH)(ids)
    for _ in range(LAYERS):
        normed = keras.layers.LayerNormalization()(x)
        x += keras.layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(normed, normed, use_causal_mask=True)
        x += keras.layers.Dropout(0.1)(keras.layers.Dense(WIDTH)(keras.layers.Dense(64, "gelu")(x)))
    return from_keras(keras.Model(ids, keras.layers.Dense(WORDS)(x)), lambda batch: batch["ids"])


def mixtral():
    backbone = keras_hub.models.MixtralBackbone(
        WORDS, LAYERS, HEADS, WIDTH, intermediate_dim=16, num_key_value_heads=2, num_experts=4, top_k=2
    )
    model = keras_hub.models.MixtralCausalLM(backbone, preprocessor=None)
    return from_keras(model, lambda batch: {"token_ids": batch["ids"], "padding_mask": batch["mask"]})


def haiku():
    @hk.without_apply_rng
    @hk.transform
    def model(ids):
        x, norm = hk.Embed(WORDS, WIDTH)(ids), functools.partial(hk.LayerNorm, -1, True, True)
        for _ in range(LAYERS):
            attention, normed = hk.MultiHeadAttention(HEADS, 8, w_init=jnp.zeros), norm()(x)
            x += attention(normed, normed, normed, mask=np.tri(TOKENS, dtype=bool)[None, None])
            hidden = jax.nn.gelu(hk.Linear(64)(norm()(x)))
            x += hk.Linear(WIDTH)(hidden)
        return hk.Linear(WORDS)(norm()(x))

    params = drawn(jax.eval_shape(model.init, jax.random.key(0), TEXT["ids"]))
    return Animal(lambda p, b: cross_entropy(model.apply(p, b["ids"]), b), params, TEXT)


class EquinoxDecoder(eqx.Module):
    embed: eqx.nn.Embedding
    layers: list
    head: eqx.nn.Linear

    def __init__(self, key):
        self.embed, self.head = eqx.nn.Embedding(WORDS, WIDTH, key=key), eqx.nn.Linear(WIDTH, WORDS, key=key)
        self.layers = [
            (
                eqx.nn.LayerNorm(WIDTH),
                eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key),
                eqx.nn.MLP(WIDTH, WIDTH, 64, 1, key=key),
            )
            for _ in range(LAYERS)
        ]

    def __call__(self, ids):
        x = jax.vmap(self.embed)(ids)
        for norm, attention, mlp in self.layers:
            normed = jax.vmap(norm)(x)
            x += attention(normed, normed, normed, mask=jnp.tri(len(ids), dtype=bool))
            x += jax.vmap(mlp)(x)
        return jax.vmap(self.head)(x)


def equinox():
    shapes = eqx.filter_eval_shape(EquinoxDecoder, jax.random.key(0))
    params, rest = eqx.partition(shapes, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    return Animal(lambda p, b: cross_entropy(jax.vmap(eqx.combine(p, rest))(b["ids"]), b), drawn(params), TEXT)


ANIMALS = {
    x.__name__: functools.cache(x)
    for x in (gpt2, llama, bart, vit, resnet, unet, keras_decoder, mixtral, haiku, equinox)
}
