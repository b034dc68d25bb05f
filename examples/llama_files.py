"""What Hugging Face's files mean for this Llama: its settings, and which tensor is which weight."""

import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from llama_model import Config, Llama


def read_config(folder: Path, lora_rank: int | None = None) -> Config:
    stored = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    # Version 5 of transformers moved the settings of RoPE into one entry.
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    found_and_needed = {
        "model_type": (stored.get("model_type"), "llama"),
        "hidden_act": (stored.get("hidden_act", "silu"), "silu"),
        "tie_word_embeddings": (stored.get("tie_word_embeddings", False), True),
        "attention_bias": (stored.get("attention_bias", False), False),
        "mlp_bias": (stored.get("mlp_bias", False), False),
        "rope_type": (rope.get("rope_type", rope.get("type", "default")), "default"),
    }
    for name, (found, needed) in found_and_needed.items():
        if found != needed:
            raise ValueError(
                f"The model in {folder} has {name}={found!r}, but this example implements only {needed!r}. "
                "Try HuggingFaceTB/SmolLM2-135M-Instruct."
            )
    heads = stored["num_attention_heads"]
    return Config(
        words=stored["vocab_size"],
        layers=stored["num_hidden_layers"],
        width=stored["hidden_size"],
        mlp_width=stored["intermediate_size"],
        heads=heads,
        key_heads=stored.get("num_key_value_heads") or heads,
        head_width=stored.get("head_dim") or stored["hidden_size"] // heads,
        longest=stored["max_position_embeddings"],
        rope_base=float(rope.get("rope_theta") or stored.get("rope_theta", 10_000)),
        norm_epsilon=stored["rms_norm_eps"],
        end_tokens=tuple(np.ravel(stored["eos_token_id"]).tolist()),
        lora_rank=lora_rank,
    )


def stored_name(path: tuple[str | int, ...]) -> str:
    """`("layers", 0, "mlp", "up_proj", "kernel")` is stored as `model.layers.0.mlp.up_proj.weight`."""
    return ".".join(["model", *map(str, path[:-1]), "weight"])


def convert(model: Llama, dtype: str | None, stored: dict[str, jax.Array]) -> nnx.State:
    """For `jaxdist.Pretrained`: the weights apart from any adapters. Of `model`, the shapes will do."""

    def one(path: tuple[str | int, ...], variable: nnx.Variable) -> nnx.Variable:
        name = stored_name(path)
        # PyTorch stores a matrix as [outputs, inputs].
        weight = stored.pop(name).T if path[-1] == "kernel" else stored.pop(name)
        if weight.shape != variable.shape:
            raise ValueError(f"{name} gives shape {weight.shape}, but config.json implies {variable.shape}.")
        return variable.replace(weight.astype(dtype or weight.dtype))

    weights = nnx.map_state(one, nnx.state(model, nnx.Not(nnx.LoRAParam)))
    stored.pop("lm_head.weight", None)  # Some files hold the tied table twice.
    if stored:
        raise ValueError(f"The weights hold {min(stored)}, which config.json lacks. Use matching files.")
    return weights


def merged(graphdef: nnx.GraphDef, params: nnx.State, frozen: nnx.State) -> nnx.State:
    """The weights as `convert` gives them, with any adapters added in."""
    model = nnx.merge(graphdef, params, frozen, copy=True)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.LoRALinear):
            module.kernel.set_value(module.kernel[...] + module.lora.lora_a[...] @ module.lora.lora_b[...])
    return nnx.state(model, nnx.Not(nnx.LoRAParam))
