"""Tiny models of Transformers with a batch for each, and PyTorch's own step as the oracle."""

import math

import jax
import numpy as np
import optax
import torch
import transformers as hf

import jaxdist as jd

WORDS, ROWS, LENGTH = 96, 8, 16
_rng = np.random.default_rng(0)
TOKENS = _rng.integers(3, WORDS, size=(ROWS, LENGTH))
IS_REAL = np.arange(LENGTH) < np.array([16, 3, 9, 16, 12, 5, 16, 2])[:, None]
TEXT = {"input_ids": TOKENS, "labels": TOKENS}
PADDED = {
    "input_ids": TOKENS * IS_REAL,
    "attention_mask": IS_REAL.astype(int),
    "labels": np.where(IS_REAL, TOKENS, -100),
}
IMAGES = {"pixel_values": _rng.normal(size=(ROWS, 3, 16, 16)).astype("float32"), "labels": TOKENS[:, 0] % 2}
SPEECH = {"input_features": _rng.normal(size=(ROWS, 8, 2 * LENGTH)).astype("float32"), "labels": PADDED["labels"]}

ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENIZER = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = ENCODER | TOKENIZER | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64}
BOTH = {"d_model": 32, "decoder_start_token_id": 1} | TOKENIZER
BOTH |= {
    f"{side}_{k}": v
    for side in ("encoder", "decoder")
    for k, v in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
MIXTURE = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}

ARCHITECTURES = {
    "llama": (hf.LlamaForCausalLM, DECODER | {"tie_word_embeddings": True}, TEXT),
    "qwen3": (hf.Qwen3ForCausalLM, DECODER, PADDED),
    "gemma3": (hf.Gemma3ForCausalLM, DECODER | WINDOWED, PADDED),
    "phi3": (hf.Phi3ForCausalLM, DECODER | {"attn_implementation": "eager"}, PADDED),
    "gpt2": (hf.GPT2LMHeadModel, {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": LENGTH} | TOKENIZER, PADDED),
    "mixtral": (hf.MixtralForCausalLM, MIXTURE | {"output_router_logits": True, "router_aux_loss_coef": 0.1}, PADDED),
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, MIXTURE | {"moe_intermediate_size": 16}, TEXT),
    "gpt_oss": (hf.GptOssForCausalLM, MIXTURE | WINDOWED, TEXT),
    "bert": (hf.BertForMaskedLM, ENCODER | TOKENIZER, PADDED),
    "t5": (
        hf.T5ForConditionalGeneration,
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1}
        | TOKENIZER,
        PADDED,
    ),
    "vit": (hf.ViTForImageClassification, ENCODER | {"image_size": 16, "patch_size": 4}, IMAGES),
    "resnet": (
        hf.ResNetForImageClassification,
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        IMAGES,
    ),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        BOTH | {"num_mel_bins": 8, "max_source_positions": LENGTH, "max_target_positions": LENGTH},
        SPEECH,
    ),
}


def tiny(name, **settings):
    """The model in evaluation mode. Its weights have noise, since zeros would hide a fault and give a router ties."""
    kind, own, _ = ARCHITECTURES[name]
    torch.manual_seed(0)
    return with_noise(kind(kind.config_class(**own | {"use_cache": False} | settings)).eval())


def with_noise(module):
    for weight in module.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return module


def tensors(batch):
    return jax.tree.map(torch.tensor, batch)


def in_pytorch(module, batch, loss_of=lambda output: output.loss):
    """The loss and the gradients."""
    module.zero_grad()
    loss = loss_of(module(**tensors(batch)))
    loss.backward()
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    return loss.item(), {name: (0 * x.detach() if x.grad is None else x.grad).numpy() for name, x in trained.items()}


# It leaves the mean gradient in the optimizer's state.
KEEP_GRADIENT = optax.chain(
    jd.all_reduce(), optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))
)


def trainer_of(model, axes, tx=KEEP_GRADIENT, loss_of=lambda output: output.loss, **options):
    devices = jax.devices()[: math.prod(axes.values())]
    plan = jd.hybrid_parallel(**axes, devices=devices)
    return jd.distribute(lambda params, batch, frozen: loss_of(model(params, frozen, **batch)), tx, plan, **options)


def assert_step_is(expected, trainer, model, batch, tolerance=1e-4):
    """Each gradient is compared by its own norm, unless it is next to nothing, as that of a key's bias is."""
    state, metrics = trainer.step(trainer.init(model.params, frozen=model.frozen, batch=batch), batch)
    (loss, grads), found = expected, jax.device_get(state.opt_state[1])
    assert abs(metrics["loss"] / loss - 1) < tolerance and found.keys() == grads.keys()
    floor = 1e-2 * max(map(np.linalg.norm, grads.values()))
    errors = {name: np.linalg.norm(found[name] - x) / (np.linalg.norm(x) + floor) for name, x in grads.items()}
    assert not {name: error for name, error in errors.items() if not error < tolerance}
    return state
