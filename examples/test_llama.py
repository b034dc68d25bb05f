"""The Llama example on a tiny random model, against a Llama in NumPy that reads one document at a time."""

import ast
import functools
import json
import re
import shutil
import subprocess
import sys

import llama_files
import llama_text
import ml_dtypes
import numpy as np
import pytest
from llama_model import outline
from safetensors.numpy import load_file, save_file
from scipy.special import expit, log_softmax, softmax
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxdist as jd

import llama

pytestmark = pytest.mark.usefixtures("quick_compiles")

# As in SmolLM2, no even number of devices divides the heads.
WORDS, LAYERS, HEADS, KEY_HEADS, HEAD_WIDTH, MLP_WIDTH, ROPE_BASE, END = 101, 2, 9, 3, 8, 96, 50.0, 0
WIDTH, LENGTH, STEPS, NEW_TOKENS = HEADS * HEAD_WIDTH, 16, 6, 5
CONFIG = {
    "model_type": "llama",
    "vocab_size": WORDS,
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "max_position_embeddings": 32,
    "rope_theta": ROPE_BASE,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}


def documents(count, seed):
    """Documents of uneven lengths, in which each word tells the next."""
    rng = np.random.default_rng(seed)
    starts, lengths = rng.integers(20, size=count), rng.integers(2, LENGTH + 1, size=count)
    return [[1 + 7 * (start + n) % 20 for n in range(length)] for start, length in zip(starts, lengths, strict=True)]


def as_text(tokens):
    return " ".join(f"w{token}" for token in tokens)


# The held-out text packs into an odd number of rows, so two processes get unequal shares of it.
TRAINING, HELD_OUT, PROMPTS = documents(30, seed=0), documents(11, seed=1), [[3], [8, 15, 2, 9], [50, 60]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model in Hugging Face's format, and two texts."""
    folder, rng = tmp_path_factory.mktemp("llama"), np.random.default_rng(0)
    weights = {"embed_tokens": rng.normal(0, 0.1, (WORDS, WIDTH)), "norm": rng.normal(1, 0.1, WIDTH)}
    matrices = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"}
    matrices |= {f"self_attn.{name}_proj": (KEY_HEADS * HEAD_WIDTH, WIDTH) for name in "kv"}
    matrices |= {f"mlp.{name}_proj": (MLP_WIDTH, WIDTH) for name in ("gate", "up")}
    matrices["mlp.down_proj"] = WIDTH, MLP_WIDTH
    for layer in range(LAYERS):
        weights |= {f"layers.{layer}.{name}": rng.normal(0, 0.15, shape) for name, shape in matrices.items()}
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"layers.{layer}.{name}"] = rng.normal(1, 0.1, WIDTH)
    stored = {f"model.{name}.weight": x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w100"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)  # The example must not obey this.
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text("\n\n".join(map(as_text, TRAINING)))
    (folder / "held_out.txt").write_text("\n\n".join(map(as_text, HELD_OUT)))
    return folder


def numpy_logits(folder, tokens):
    stored = load_file(folder / "model.safetensors")
    angles = np.outer(np.arange(len(tokens)), ROPE_BASE ** (-np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))

    def weight(name):
        return stored[f"model.{name}.weight"].astype(np.float64)

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight(name)

    def heads(name, x):
        split = (x @ weight(name).T).reshape(len(x), -1, HEAD_WIDTH).swapaxes(0, 1)
        return split.repeat(HEADS // len(split), axis=0)

    def rotated(x):
        real, imaginary = np.split(x, 2, axis=-1)
        return (real + 1j * imaginary) * np.exp(1j * angles)

    x = weight("embed_tokens")[tokens]
    for layer in (f"layers.{index}" for index in range(LAYERS)):
        query, key, value = (heads(f"{layer}.self_attn.{n}_proj", norm(f"{layer}.input_layernorm", x)) for n in "qkv")
        scores = (rotated(query) @ rotated(key).conj().mT).real / np.sqrt(HEAD_WIDTH)
        mixed = softmax(np.where(np.tri(len(tokens)), scores, -np.inf), axis=-1) @ value
        x = x + mixed.swapaxes(0, 1).reshape(x.shape) @ weight(f"{layer}.self_attn.o_proj").T
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (normed @ weight(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate * expit(gate) * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm("norm", x) @ weight("embed_tokens").T


def numpy_loss(folder, documents):
    losses = [-log_softmax(numpy_logits(folder, d), axis=-1)[np.arange(len(d)), [*d[1:], END]] for d in documents]
    return np.concatenate(losses).mean()


def numpy_continuation(folder, prompt):
    new = []
    while len(new) < NEW_TOKENS and (token := numpy_logits(folder, prompt + new)[-1].argmax()) != END:
        new.append(token)
    return as_text(new)


def training_flags(folder, lora):
    flags = [folder / "text.txt", "--model", folder, "--batch", 8, "--length", LENGTH]
    return [*flags, "--lora", 4, "--learning-rate", 1e-2] if lora else [*flags, "--learning-rate", 3e-3]


def closing_flags(folder, export):
    prompts = [f"--prompt={as_text(prompt)}" for prompt in PROMPTS]
    return ["--held-out", folder / "held_out.txt", *prompts, "--new-tokens", NEW_TOKENS, "--export", export]


def check_against_export(output, export):
    """What a run printed after training must be what its exported weights give."""
    assert output.numbers("cross-entropy") == pytest.approx([numpy_loss(export, HELD_OUT)], abs=1e-4)
    assert output.numbers("tokens") == [sum(map(len, HELD_OUT))]
    continuations = [ast.literal_eval(text) for text in re.findall(r" -> (.*)", output.text)]
    assert continuations == [numpy_continuation(export, prompt) for prompt in PROMPTS]
    assert any(continuations)


# Each leg is a plan, its processes, and the devices of each. The last one also evaluates, generates and exports.
@pytest.mark.parametrize(
    ("lora", "legs"),
    [
        (False, [("data", 1, 2), ("model", 1, 2)]),
        (True, [("fsdp", 1, 2), ("pipeline", 2, 1)]),
        (False, [("sequence", 1, 2)]),
    ],
    ids=["all weights", "lora", "sequence"],
)
def test_resumed_under_each_plan_in_turn_follows_one_device(run, run_here, folder, tmp_path, lora, legs):
    flags = training_flags(folder, lora)
    alone = run_here(llama, *flags, "--steps", STEPS, "--export", tmp_path / "alone")
    assert numpy_loss(tmp_path / "alone", HELD_OUT) < numpy_loss(folder, HELD_OUT) - 0.5

    printed = ""
    for leg, (plan, processes, devices) in enumerate(legs, start=1):
        own = ["--plan", plan, "--accumulate", 2, "--devices", devices, "--steps", STEPS * leg // len(legs)]
        closing = closing_flags(folder, tmp_path / "resumed") if leg == len(legs) else []
        output = run("llama.py", *flags, *own, "--checkpoints", tmp_path / "run", *closing, processes=processes)
        printed += output.text
    resumed = output._replace(text=printed)
    assert len(resumed.numbers("loss")) == len(resumed.numbers("grad_norm")) == STEPS
    assert resumed.numbers("loss") == pytest.approx(alone.numbers("loss"), abs=1e-4)
    assert resumed.numbers("grad_norm") == pytest.approx(alone.numbers("grad_norm"), rel=1e-4)

    check_against_export(resumed, tmp_path / "resumed")
    assert resumed.numbers("cross-entropy") == pytest.approx([numpy_loss(tmp_path / "alone", HELD_OUT)], abs=1e-4)


def test_sigterm_saves_the_step_that_was_taken(folder, tmp_path):
    flags = [*training_flags(folder, lora=True), "--steps", 10**6, "--save-every", 10**6, "--checkpoints", tmp_path]
    command = [sys.executable, "-u", llama.__file__, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if line.startswith("step 2:"))
            process.terminate()
            printed = process.stdout.read()
            assert process.wait(60) == 143
        finally:
            process.kill()
    (last,) = re.findall(r"Stopped after step (\d+)", printed)
    assert jd.Checkpointer(tmp_path).steps() == [int(last)] and f"step {int(last) + 1}:" not in printed


def test_no_device_holds_the_whole_model_while_it_loads(run, folder):
    weights = sum(x.size for x in load_file(folder / "model.safetensors").values())
    output = run("loading_memory.py", *training_flags(folder, lora=False), "--plan", "fsdp", "--devices", 8)
    (peak,) = output.numbers("peak")
    # The weights and AdamW's two moments are three eighths of the float32 model.
    assert 3 / 8 <= peak / (4 * weights) < 4 / 8


def test_packing_keeps_documents_apart(folder, tmp_path):
    long_one = list(range(1, 12))
    text = f"\ufeffw1 w2\r\nw3\r\n \r\n\r\n{as_text(long_one)}\r\n\r\nw4 w5\r\n"
    (tmp_path / "text.txt").write_bytes(text.encode())
    rows = llama_text.packed_rows(tmp_path / "text.txt", llama_text.read_tokenizer(folder), END, length=9)
    assert {name: [row[name].tolist() for row in rows] for name in rows[0]} == {
        "tokens": [[1, 2, 3, 10, 11, 4, 5, 0, 0], long_one[:9]],
        "labels": [[2, 3, END, 11, END, 5, END, 0, 0], long_one[1:10]],
        "positions": [[0, 1, 2, 0, 1, 0, 1, 0, 0], list(range(9))],
        "segment_ids": [[1, 1, 1, 2, 2, 3, 3, 0, 0], [1] * 9],
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type='llama3'"),
        ({"num_hidden_layers": 1}, "hold model.layers.1.input_layernorm.weight"),
        ({"num_hidden_layers": 3}, "asks for .model.layers.2.input_layernorm.weight"),
        ({"num_key_value_heads": 1}, r"k_proj.weight .* gives shape \(72, 24\)"),
    ],
)
def test_refuses_a_model_that_it_would_misread(folder, tmp_path, change, message):
    shutil.copy(folder / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(ValueError, match=message):
        convert = functools.partial(llama_files.convert, outline(llama_files.read_config(tmp_path)), None)
        assert jd.Pretrained(tmp_path, convert).shapes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--length", 33], "--length 33 is beyond the model's 32 positions"),
        (["--prompt", "w1", "--new-tokens", 32], "beyond the model's 32 positions"),
        (["--prompt", " "], "--prompt ' ' has no tokens"),
    ],
)
def test_refuses_bad_flags_before_training(run_here, folder, flags, message):
    with pytest.raises(ValueError, match=message):
        run_here(llama, *training_flags(folder, lora=False), *flags)


@pytest.mark.parametrize(("content", "message"), [(b"\n \n", "holds no text"), (b"caf\xe9", "not UTF-8, at byte 3")])
def test_refuses_a_bad_text(folder, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        llama_text.packed_rows(tmp_path / "text.txt", llama_text.read_tokenizer(folder), END, LENGTH)


def test_refuses_to_export_over_the_pretrained_model(run_here, folder, capsys):
    with pytest.raises(SystemExit):
        run_here(llama, *training_flags(folder, lora=False), "--export", folder)
    assert "would write over the pretrained model" in capsys.readouterr().err
