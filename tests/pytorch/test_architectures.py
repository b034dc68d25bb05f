"""Models of Transformers give PyTorch's loss and gradients under each axis, and reach the fused kernels."""

import functools

import jax
import numpy as np
import pytest

import jaxdist as jd
from jaxdist._analysis.masks import Band
from jaxdist._passes import to_attention
from tests.pytorch.modules import ARCHITECTURES, PADDED, TEXT, TOKENS, assert_step_is, in_pytorch, tiny, trainer_of

DECODERS = "llama", "qwen3", "phi3", "gpt2"
MIXTURES = "mixtral", "qwen3_moe", "gpt_oss"
CASES = [
    *((name, {"data": 2, "fsdp": 2, "model": 2}) for name in ARCHITECTURES),
    *((name, {"stage": 2}) for name in (*DECODERS, "qwen3_moe", "bert", "vit")),
    *((name, {"sequence": 2}) for name in (*DECODERS, "gemma3", "qwen3_moe", "bert")),
    *((name, {"expert": 2}) for name in MIXTURES),
    ("qwen3_moe", {"expert": 2, "sequence": 2}),
]


@functools.cache
def known(name):
    module, batch = tiny(name), ARCHITECTURES[name][2]
    return jd.TorchModel(module), batch, in_pytorch(module, batch)


@pytest.mark.parametrize("name, axes", sorted(CASES, key=lambda case: case[0]), ids=str)
def test_a_step_is_pytorchs(name, axes):
    model, batch, expected = known(name)
    trainer = trainer_of(model, axes)
    state = assert_step_is(expected, trainer, model, batch)
    if name in DECODERS and "model" in axes:
        assert all("model" in x.sharding.spec for path, x in state.params.items() if "mlp" in path and x.ndim == 2)
    if "expert" in axes:
        assert all(x.sharding.spec[0] == "expert" for path, x in state.params.items() if ".experts." in path)
    if name in DECODERS and "sequence" in axes:
        assert not trainer.report(state, batch).gathers


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("batch", [TEXT, PADDED, TEXT | {"position_ids": TOKENS}], ids=["plain", "padded", "packed"])
def test_attention_is_known_to_be_causal(implementation, batch, monkeypatch):
    seen, examples_of = [], to_attention.examples_of
    monkeypatch.setattr(to_attention, "examples_of", lambda x, scope: seen.append(x) or examples_of(x, scope))
    model = jd.TorchModel(tiny("llama", attn_implementation=implementation))
    trainer = trainer_of(model, {"data": 2})
    trainer.lower(trainer.init(model.params, frozen=model.frozen), batch)
    assert seen and all(any(isinstance(x, Band) for x in found.conditions) for found in seen)
    assert not any(getattr(x, "differs_by_query", False) for found in seen for x in found.conditions)


@pytest.mark.optimized
def test_a_long_step_is_fused_and_fits_a_limit():
    model = jd.TorchModel(tiny("llama", vocab_size=16384, max_position_embeddings=2048, num_hidden_layers=4))
    batch = dict.fromkeys(TEXT, jax.ShapeDtypeStruct((4, 2048), np.int32))

    def report(**options):
        trainer = trainer_of(model, {"fsdp": 2}, **options)
        return trainer.report(trainer.init(model.params, frozen=model.frozen, batch=batch), batch)

    free = report()
    assert {x.kind for x in free.fusions if x.how != "whole"} == {"attention", "logits"}
    assert free.memory_bytes < 2 * 2048 * 16384 * 4  # the logits alone
    limit = int(0.8 * free.memory_bytes)
    assert report(memory_limit=limit).memory_bytes <= limit
