"""Tries a tiny copy of every causal language model of Transformers: `python benchmarks/causal_models.py`.

Each takes one step under the trainer, and its loss and gradients are compared with PyTorch's own. It needs the `torch`
extra, and takes about a quarter of an hour on one core.
"""

import argparse
import collections
import signal
import warnings
from typing import Any

import jax
import numpy as np
import optax
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import jaxdist as jd

WORDS, SECONDS, MOST_WEIGHTS = 64, 300, 3e6
# The tiny value of each setting that a model may have, by the names under which it may have it.
SIZES = {
    64: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
    32: "hidden_size n_embd d_model dim emb_dim embed_dim word_embed_proj_dim embedding_size lru_width",
    48: """intermediate_size ffn_dim d_ff dff n_inner decoder_ffn_dim encoder_ffn_dim moe_intermediate_size d_inner
        shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp ffn_hidden_size""",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts_per_tok moe_topk
        moe_k linear_num_key_heads linear_num_value_heads""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_local_experts num_experts n_routed_experts moe_num_experts rotary_dim""",
    8: """head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim hidden_size_per_layer_input mamba_d_state state_size mamba_chunk_size chunk_size""",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id mamba_n_groups n_groups",
}
UNSET = {"head_dim": 8, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}  # if None by default
KEEP_GRADIENT = optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))


def tiny_settings(config: Any) -> dict[str, Any]:
    defaults = config.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if type(defaults.get(name)) is int}
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    sizes |= {name: size for name, size in UNSET.items() if defaults.get(name, 0) is None}
    return sizes | {name: {"model_type": x.model_type} | tiny_settings(x) for name, x in parts.items() if x is not None}


def tiny_model(kind: str) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(kind, **tiny_settings(transformers.AutoConfig.for_model(kind)))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("It stays large.")
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in module.parameters():  # Zeros would hide a fault, and give a router ties.
        weight.data += 0.02 * torch.randn_like(weight)
    return module


def outcome(kind: str) -> tuple[str, str]:
    """What became of this kind of model, and the details."""
    tokens = np.random.default_rng(0).integers(3, WORDS, size=(2, 16))
    try:
        module = tiny_model(kind)
        expected = module(input_ids=torch.tensor(tokens), labels=torch.tensor(tokens), use_cache=False).loss
        expected.backward()
    except Exception as error:
        return "no tiny copy runs in PyTorch", repr(error)
    try:
        model = jd.TorchModel(module)
        trainer = jd.distribute(
            lambda params, x, frozen: model(params, frozen, input_ids=x, labels=x, use_cache=False).loss, KEEP_GRADIENT
        )
        state, metrics = jax.block_until_ready(trainer.step(trainer.init(model.params, frozen=model.frozen), tokens))
    except NotImplementedError as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", repr(error)
    grads = {name: 0 if x.grad is None else x.grad.numpy() for name, x in module.named_parameters() if x.requires_grad}
    largest = max(np.linalg.norm(x) for x in grads.values())
    errors = {
        name: np.linalg.norm(state.opt_state[name] - x) / (np.linalg.norm(x) + 1e-3 * largest)
        for name, x in grads.items()
    }
    errors["the loss"] = abs(float(metrics["loss"]) / expected.item() - 1)
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    return "as in PyTorch" if errors[worst] < 1e-3 else "other numbers", f"{worst} is off by {errors[worst]:.1e}"


def give_up(*_: Any) -> None:
    raise TimeoutError(f"It took over {SECONDS} seconds.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), help="such as llama")
    jax.config.update("jax_disable_most_optimizations", True)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The pass .* failed")
    signal.signal(signal.SIGALRM, give_up)
    counts = collections.Counter[str]()
    for kind in parser.parse_args().kinds:
        signal.alarm(SECONDS)
        result, details = outcome(kind)
        counts[result] += 1
        print(f"{kind}: {result}: {details[:300]}", flush=True)
        jax.clear_caches()
    print(dict(counts))
