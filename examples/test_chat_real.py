"""The chat example on the real SmolLM2, against PyTorch. Run it with `pytest -s`. It downloads 270 MB."""

import json

import chat
import finetuning
import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxdist as jd


def conversation(a, b):
    reply = f"Arr, that be {a + b}, matey!"
    return [{"role": "user", "content": f"What is {a} + {b}?"}, {"role": "assistant", "content": reply}]


@pytest.mark.parametrize("rank", [None, 8])
def test_the_export_has_the_logits_of_the_trained_model(rank, run, tmp_path):
    lines = [json.dumps({"messages": conversation(a, 3 * a % 17)}) for a in range(60)]
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    flags = ["--steps", 10, "--length", 128, "--batch", 2, "--plan", "fsdp", "--checkpoints", tmp_path / "run"]
    flags += ["--lora", rank, "--learning-rate", 1e-3] if rank else []
    run("chat.py", tmp_path / "chats.jsonl", *flags, "--export", tmp_path / "tuned", "--devices", 1, processes=2)

    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(finetuning.MODEL),
        chat.model_of(finetuning.MODEL, rank),
    )
    tokens = np.array([tokenizer.apply_chat_template(conversation(70, 9))["input_ids"]])
    trainer = jd.distribute(chat.loss_of(model), jd.all_reduce())
    start = trainer.init(model.params, frozen=model.frozen)
    with jd.Checkpointer(tmp_path / "run") as checkpointer:
        params = checkpointer.restore_params(start.params)
    ours = jax.jit(lambda params, frozen: model(params, chat.widened(frozen), tokens).logits)(params, start.frozen)

    def in_pytorch(kind, source):
        return kind.from_pretrained(source, dtype=torch.float32)(torch.tensor(tokens)).logits.detach().numpy()

    theirs = in_pytorch(
        peft.AutoPeftModelForCausalLM if rank else transformers.AutoModelForCausalLM, tmp_path / "tuned"
    )
    change = np.abs(theirs - in_pytorch(transformers.AutoModelForCausalLM, finetuning.MODEL)).max()
    print(f"The logits differ by up to {np.abs(ours - theirs).max():.1e}, and training has moved them by {change:.1f}.")
    assert np.abs(ours - theirs).max() < 1e-3 and change > 1
