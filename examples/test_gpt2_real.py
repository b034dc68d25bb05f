"""The real distilgpt2 against PyTorch, and under each plan against one device. It downloads 350 MB.

pip install -e ".[test,examples,reference]"
pytest -s examples/test_gpt2_real.py
"""

import shutil
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
import torch
import transformers
from flax.traverse_util import flatten_dict

import jaxdist as jd

MODEL, BATCH, LENGTH = "distilbert/distilgpt2", 4, 32
TEXT = " ".join(topics["assignment"].split())  # from Python's language reference


@pytest.fixture(scope="module")
def reference():
    return transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()


def test_first_loss_is_that_of_transformers(run, reference, tmp_path):
    # The text is one batch long, so the shuffle cannot matter.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(TEXT[:2000])["input_ids"][: BATCH * LENGTH + 1]
    (tmp_path / "text.txt").write_text(tokenizer.decode(tokens), encoding="utf-8")
    rows = torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH)
    expected = reference(rows, labels=rows).loss.item()

    (loss,) = run("gpt2.py", tmp_path / "text.txt", "--batch", BATCH, "--length", LENGTH, "--steps", 1).numbers("loss")
    print(f"\nfirst loss: {loss:.6f}; transformers: {expected:.6f}")
    assert loss == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def three_steps(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")

    def three_steps(plan, processes, devices):
        arguments = "--batch", BATCH, "--length", LENGTH, "--steps", 3, "--checkpoints", folder / "run"
        output = run(
            "gpt2.py", folder / "text.txt", *arguments, "--plan", plan, "--devices", devices, processes=processes
        )
        params = jax.device_get(jd.Checkpointer(folder / "run").restore_params())
        shutil.rmtree(folder / "run")  # 1 GB
        return np.array(output.numbers("loss")), flatten_dict(params, sep=".")

    return three_steps


@pytest.fixture(scope="module")
def one_device(three_steps):
    return three_steps("data", 1, 1)


def pretrained(reference, name):
    if name.startswith("h."):
        return np.stack([layer.state_dict()[name.removeprefix("h.")].numpy() for layer in reference.transformer.h])
    return reference.transformer.state_dict()[name].numpy()


@pytest.mark.parametrize(
    ("plan", "processes", "devices"),
    [("data", 2, 1), ("fsdp", 1, 4), ("model", 1, 4), ("pipeline", 1, 3), ("hybrid", 1, 4)],
)
def test_three_steps_are_those_of_one_device(three_steps, one_device, reference, plan, processes, devices):
    (losses, params), (expected_losses, expected) = three_steps(plan, processes, devices), one_device
    # Three steps barely move the weights, so the error is measured against how far each array has moved.
    error = max(
        np.linalg.norm(params[name] - x) / np.linalg.norm(x - pretrained(reference, name))
        for name, x in expected.items()
    )
    print(f"\n{plan}: losses {losses}, off by {abs(losses - expected_losses).max():.0e}; updates off by {error:.0e}")
    assert len(losses) == 3
    assert losses == pytest.approx(expected_losses, abs=1e-4)
    assert error < 1e-2
