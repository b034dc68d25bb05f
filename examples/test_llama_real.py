"""The real SmolLM2 against PyTorch, and under each plan against one device. It downloads 270 MB.

pip install -e ".[test,examples,reference]"
pytest -s examples/test_llama_real.py
"""

import ast
import functools
import re
import shutil
from pydoc_data.topics import topics

import jax
import llama_files
import llama_text
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from llama_model import outline
from safetensors.numpy import load_file

import jaxdist as jd

MODEL, BATCH, LENGTH, RANK, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 32, 8, 12
PROMPTS = ["The capital of France is", "An assignment statement evaluates the expression list and"]


def short_documents(topic, count):
    """Runs of 7 to 13 words from a page of Python's language reference, so that a row holds several."""
    words = re.findall(r"[A-Za-z]+[,.]?", topics[topic])
    return [" ".join(words[13 * n : 13 * n + 7 + n % 7]) for n in range(count)]


TRAINING, HELD_OUT = short_documents("assignment", 8), short_documents("naming", 12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "text.txt").write_text("\n\n".join(TRAINING), encoding="utf-8")
    (folder / "held_out.txt").write_text("\n\n".join(HELD_OUT), encoding="utf-8")
    # The text is one batch long, so the shuffle cannot matter.
    tokenizer = llama_text.read_tokenizer(jd.Pretrained(MODEL).folder)
    assert len(llama_text.packed_rows(folder / "text.txt", tokenizer, 0, LENGTH)) == BATCH
    return folder


@pytest.fixture(scope="module")
def three_steps(run, folder):
    def three_steps(*flags, processes=1):
        sizes = "--batch", BATCH, "--length", LENGTH, "--steps", 3
        return run("llama.py", folder / "text.txt", *sizes, *flags, processes=processes)

    return three_steps


@torch.no_grad()
def reference_loss(model, tokenizer, documents):
    """The mean over all tokens, with each document given to the model on its own."""
    total = count = 0
    for document in documents:
        tokens = torch.tensor([[*tokenizer(document)["input_ids"], tokenizer.eos_token_id]])
        labels = tokens.shape[1] - 1
        total, count = total + labels * model(tokens, labels=tokens).loss.item(), count + labels
    return total / count


@pytest.fixture(scope="module")
def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def checkpoint_logits(checkpoints, rank, tokens):
    """The logits of the example's own model, from a checkpoint, with the adapters not merged."""
    source = jd.Pretrained(MODEL).folder
    model = outline(llama_files.read_config(source, rank))
    trained = jd.Checkpointer(checkpoints).restore_params(nnx.state(model, nnx.LoRAParam if rank else nnx.Param))
    nnx.update(model, llama_files.convert(model, None, load_file(source / "model.safetensors")), trained)
    return jax.jit(lambda model: model.logits(model(tokens, np.arange(tokens.shape[1])[None])))(model)


@pytest.fixture(scope="module")
def whole_job(three_steps, folder):
    """On one device: trains, evaluates, generates and exports. It gives the output, and the folder of the files."""

    @functools.cache
    def whole_job(rank):
        files = folder / f"rank_{rank}"
        lora = ["--lora", rank, "--learning-rate", 5e-4] if rank else []
        prompts = [f"--prompt={prompt}" for prompt in PROMPTS]
        closing = "--held-out", folder / "held_out.txt", *prompts, "--new-tokens", NEW_TOKENS
        return three_steps(*lora, *closing, "--checkpoints", files / "run", "--export", files / "tuned"), files

    return whole_job


@pytest.mark.parametrize("rank", [None, RANK], ids=["all_weights", "lora"])
def test_agrees_with_transformers(whole_job, pretrained, rank):
    output, files = whole_job(rank)
    exported, problems = transformers.AutoModelForCausalLM.from_pretrained(files / "tuned", output_loading_info=True)
    assert not any(problems.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "tuned")

    first, expected = output.numbers("loss")[0], reference_loss(pretrained, tokenizer, TRAINING)
    print(f"\nfirst loss: {first:.6f}; transformers: {expected:.6f}")
    assert first == pytest.approx(expected, abs=1e-3)

    (held_out,), expected = output.numbers("cross-entropy"), reference_loss(exported, tokenizer, HELD_OUT)
    print(f"held-out loss: {held_out:.6f}; transformers on the export: {expected:.6f}")
    assert held_out == pytest.approx(expected, abs=1e-3)

    tokens = tokenizer(" ".join(HELD_OUT), return_tensors="pt")["input_ids"][:, :128]
    with torch.no_grad():
        logits, before = exported(tokens).logits.numpy(), pretrained(tokens).logits.numpy()
    error = abs(logits - checkpoint_logits(files / "run", rank, tokens.numpy())).max()
    moved = abs(logits - before).max()
    print(f"logits of {tokens.shape[1]} tokens: off by {error:.1e}; moved by training {moved:.1f}")
    assert error < 1e-3
    assert moved > 0.1

    continuations = [ast.literal_eval(text) for text in re.findall(r" -> (.*)", output.text)]
    print(continuations)
    for prompt, continuation in zip(PROMPTS, continuations, strict=True):
        given = tokenizer(prompt, return_tensors="pt")
        (generated,) = exported.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False)
        assert continuation == tokenizer.decode(generated[given["input_ids"].shape[1] :], skip_special_tokens=True)
    shutil.rmtree(files)  # 2 GB


@pytest.mark.parametrize(
    ("plan", "processes", "devices"),
    [("pipeline", 1, 2), ("hybrid", 1, 4), ("model", 1, 2), ("fsdp", 1, 2), ("data", 2, 1)],
)
def test_three_steps_are_those_of_one_device(three_steps, whole_job, plan, processes, devices):
    one_device, _ = whole_job(None)
    output = three_steps("--plan", plan, "--devices", devices, processes=processes)
    losses, norms = np.array(output.numbers("loss")), np.array(output.numbers("grad_norm"))
    loss_error = abs(losses - one_device.numbers("loss")).max()
    norm_error = abs(norms / one_device.numbers("grad_norm") - 1).max()
    print(f"\n{plan}: losses {losses}, off by {loss_error:.0e}; gradient norms off by {norm_error:.0e}")
    assert len(losses) == 3
    assert loss_error < 1e-4
    assert norm_error < 1e-3
