"""Transformers' own Llama against the one of `llama.py`, compiled for eight H200s: `python benchmarks/torch_llama.py`.

Nothing runs, and the times are estimates. It needs `jax[cuda12]` and the `torch` extra.
"""

from collections.abc import Callable
from typing import Any

import jax
import torch
import transformers

import jaxdist as jd

import llama
from absent_gpu import h200s
from timing import print_table

LAYERS, VOCABULARY = 8, 32_768
SIZES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": llama.WIDTH,
    "intermediate_size": llama.HIDDEN,
    "num_attention_heads": llama.WIDTH // llama.HEAD_WIDTH,
    "num_key_value_heads": llama.KEY_HEADS,
    "max_position_embeddings": llama.TOKENS,
}


def report_on(plan: jd.Plan, loss_fn: Callable[..., Any], batch: Any, params: Any, frozen: Any = None) -> Any:
    trainer = jd.distribute(loss_fn, llama.TX, plan, precision="bfloat16")
    return trainer.report(trainer.init(params, frozen=frozen, batch=batch), batch)


def of_transformers(plan: jd.Plan, attention: str, *inputs: str) -> Any:
    with torch.device("meta"):
        config = transformers.LlamaConfig(**SIZES, attn_implementation=attention, use_cache=False)
        model = jd.TorchModel(transformers.LlamaForCausalLM(config))
    batch = dict.fromkeys(("input_ids", "labels", *inputs), jax.ShapeDtypeStruct((llama.NODE, llama.TOKENS), "int32"))
    return report_on(plan, lambda p, batch, frozen: model(p, frozen, **batch).loss, batch, model.params, model.frozen)


if __name__ == "__main__":
    plan = jd.fully_sharded(devices=h200s())
    ours = report_on(plan, llama.loss, llama.batch(llama.NODE), llama.weights(LAYERS, VOCABULARY, is_scanned=False))
    reports = {
        "JAX": ours,
        "sdpa": of_transformers(plan, "sdpa"),
        "eager": of_transformers(plan, "eager"),
        "sdpa, padded": of_transformers(plan, "sdpa", "attention_mask"),
        "sdpa, packed": of_transformers(plan, "sdpa", "position_ids"),
    }
    rows = [
        (
            name,
            f"{report.seconds * 1e3:.0f}",
            f"{report.seconds / ours.seconds:.2f}",
            f"{report.memory_bytes / 2**30:.1f}",
            f"{report.memory_bytes / ours.memory_bytes:.2f}",
            ", ".join(report.attention),
        )
        for name, report in reports.items()
    ]
    print_table("fsdp=8, by estimate", ["", "ms per step", "ratio", "GiB per GPU", "ratio", "attention"], rows)
