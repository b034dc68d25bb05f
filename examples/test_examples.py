"""Each example, run as a script. GPT-2 gets a tiny random checkpoint, so nothing is downloaded."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, LAYERS, WIDTH, POSITIONS, STEPS = 101, 4, 32, 16, 10  # As in GPT-2, no device count divides the vocabulary.


pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("name", ["linen_pmap", "nnx_shard_map"])
def test_flax_loop_learns_as_on_one_device(run, name, monkeypatch, capsys):
    output = run(f"{name}.py")
    assert output.numbers("test accuracy:")[-1] > 0.95

    monkeypatch.syspath_prepend(Path(__file__).parent)
    importlib.import_module(name).main(steps=50)  # This process simulates no devices.
    alone = output._replace(text=capsys.readouterr().out)
    assert output.numbers("loss")[:1] == pytest.approx(alone.numbers("loss"), abs=1e-4)


def test_fedavg_learns_the_digits(run):
    assert run("fedavg_digits.py").numbers("test accuracy:")[-1] > 0.85


def test_a_mixture_learns_on_four_devices_as_on_one(run, tmp_path):
    arguments = "--steps", 20, "--plot", tmp_path / "loads.png"
    alone, split = (run("mixture.py", "--devices", count, *arguments) for count in (1, 4))
    assert "Plan(expert=4)" in split.text and split.numbers("loss") == pytest.approx(alone.numbers("loss"), abs=2e-3)
    assert split.numbers("loss")[-1] < 3.5 and (tmp_path / "loads.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model in Hugging Face's format, and a text in which each word tells the next."""
    folder, rng = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    weights = {"wte.weight": rng.normal(0, 0.05, (WORDS, WIDTH)), "wpe.weight": rng.normal(0, 0.02, (POSITIONS, WIDTH))}
    for name in ["ln_f", *(f"h.{layer}.ln_{n}" for layer in range(LAYERS) for n in (1, 2))]:
        weights |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(LAYERS):
        weights[f"h.{layer}.attn.bias"] = np.tri(POSITIONS)[None, None]
        for name, (rows, columns) in matrices.items():
            weights[f"h.{layer}.{name}.weight"] = rng.normal(0, 0.02, (rows * WIDTH, columns * WIDTH))
            weights[f"h.{layer}.{name}.bias"] = rng.normal(0, 0.02, columns * WIDTH)
    save_file({f"transformer.{name}": np.float32(x) for name, x in weights.items()}, folder / "model.safetensors")
    config = {"model_type": "gpt2", "n_layer": LAYERS, "n_head": 4, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(" ".join(f"w{n * 7 % WORDS}" for n in range(700)))
    return folder


@pytest.fixture(scope="module")
def gpt2(run, folder):
    small = "--model", folder, "--batch", 8, "--length", POSITIONS, "--learning-rate", 3e-3
    return lambda *arguments, **keywords: run("gpt2.py", folder / "text.txt", *small, *arguments, **keywords)


@pytest.fixture(scope="module")
def one_device(gpt2):
    return gpt2("--devices", 1, "--steps", STEPS).numbers("loss")


def test_gpt2_learns(one_device):
    assert len(one_device) == STEPS
    assert one_device[-1] < one_device[0] - 0.5


def test_gpt2_resumed_under_another_plan_follows_one_device(gpt2, one_device, tmp_path):
    legs = [("data", 1, 2), ("hybrid", 2, 2)]  # Llama's test takes the other plans.
    for leg, (plan, processes, devices) in enumerate(legs):
        arguments = "--plan", plan, "--devices", devices, "--steps", 5 * leg + 5, "--checkpoints", tmp_path
        output = gpt2(*arguments, processes=processes)
        assert output.numbers("loss") == pytest.approx(one_device[5 * leg : 5 * leg + 5], abs=1e-4), plan


def test_gpt2_refuses_rows_longer_than_the_model_reads(gpt2):
    assert "--length 17 is beyond the model's 16 positions" in gpt2("--length", 17, fails=True).text
