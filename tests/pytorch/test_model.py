"""What a module may do, against PyTorch itself, and what it may not."""

import copy
import importlib.metadata
import subprocess
import sys

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jaxdist as jd
from tests.pytorch.modules import (
    IMAGES,
    LENGTH,
    PADDED,
    TEXT,
    TOKENS,
    assert_step_is,
    in_pytorch,
    tensors,
    tiny,
    trainer_of,
    with_noise,
)

X = np.random.default_rng(0).normal(size=(8, 4, 6)).astype("float32")


class Around(nn.Module):
    """A layer, and then `fn(self, its output)`."""

    def __init__(self, fn):
        super().__init__()
        torch.manual_seed(0)
        self.fn, self.layer = fn, nn.Linear(6, 6)
        self.register_buffer("kept", torch.arange(6.0))

    def forward(self, x):
        return self.fn(self, self.layer(x))


def call(module, *args, **kwargs):
    model = jd.TorchModel(module)
    return jax.jit(lambda params, args: model(params, model.frozen, *args, **kwargs))(model.params, args)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_training_follows_pytorchs_with_tied_and_frozen_weights(name):
    module = tiny("llama")
    module.model.layers[0].mlp.requires_grad_(False)
    theirs, model = copy.deepcopy(module), jd.TorchModel(module)
    assert "lm_head.weight" not in model.params and "model.layers.0.mlp.up_proj.weight" in model.frozen

    ours, optimizer = {
        "sgd": (optax.sgd(0.1, 0.9), torch.optim.SGD(theirs.parameters(), 0.1, 0.9)),
        "adam": (optax.adam(1e-2, eps=1e-4), torch.optim.Adam(theirs.parameters(), 1e-2, eps=1e-4)),
    }[name]
    trainer = trainer_of(model, {"data": 2, "fsdp": 2}, optax.chain(jd.all_reduce(), ours), accumulate=2)
    state = trainer.init(model.params, frozen=model.frozen)
    for _ in range(3):
        state, _ = trainer.step(state, PADDED)
        in_pytorch(theirs, PADDED)
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), tiny("llama").state_dict(), atol=0, rtol=0)  # It is untouched.
    model.load(trainer.params(state, host=True))
    torch.testing.assert_close(module.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name, implementation", [("qwen3", "eager"), ("gemma3", "sdpa")])
def test_packed_rows_are_as_their_documents_alone(name, implementation):
    module, half = tiny(name, attn_implementation=implementation), LENGTH // 2
    positions = np.broadcast_to(np.arange(LENGTH) % half, TOKENS.shape)
    packed = {"input_ids": TOKENS, "position_ids": positions, "labels": np.where(positions, TOKENS, -100)}
    expected, model = in_pytorch(module, dict.fromkeys(TEXT, TOKENS.reshape(-1, half))), jd.TorchModel(module)
    assert_step_is(expected, trainer_of(model, {"fsdp": 2, "sequence": 2}), model, packed)


def test_lora_in_bfloat16_passes_verify():
    module = with_noise(peft.get_peft_model(tiny("qwen3"), peft.LoraConfig(r=4, target_modules="all-linear")))
    model, expected = jd.TorchModel(module), in_pytorch(module, PADDED)
    assert all(".lora_" in name for name in model.params)
    assert_step_is(expected, trainer_of(model, {"fsdp": 2, "model": 2}), model, PADDED)
    trainer = trainer_of(model, {"fsdp": 2}, precision="bfloat16")
    assert_step_is(expected, trainer, model, PADDED, tolerance=0.05)
    jd.verify(trainer, model.params, PADDED, frozen=model.frozen)  # It raises if they differ.


def test_dropout_takes_the_trainers_key():
    model = jd.TorchModel(tiny("gpt2").train())

    def losses(devices):
        def loss_fn(params, batch, frozen, key):
            return model(params, frozen, **batch, key=key).loss

        plan = jd.data_parallel(devices=jax.devices()[:devices])
        trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), optax.sgd(0.0)), plan)
        state, first = trainer.step(trainer.init(model.params, frozen=model.frozen), TEXT)
        return float(first["loss"]), float(trainer.step(state, TEXT)[1]["loss"])

    first, second = losses(1)
    assert abs(first - second) > 1e-4 and losses(4) == pytest.approx((first, second), abs=1e-5)


def test_dropout_keeps_the_mean_and_is_off_without_a_key():
    ones = np.ones(20_000, "float32")
    dropped = call(nn.Dropout(0.2), ones, key=jax.random.key(0))
    assert set(np.unique(dropped)) == {0, 1.25} and dropped.mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(call(nn.Dropout(0.2), ones), ones)


def without_gradient(module, y):
    with torch.no_grad():
        scale = y.abs().mean(-1, keepdim=True)
    return y * scale


def written_in_place(module, y):
    y = y.clone()
    y[:, 0] = 2 * y[:, 1]
    return y.mul_(module.kept)


LABELS, CLASS_WEIGHTS = torch.tensor(TOKENS[:, :6] % 5 - 1), torch.tensor([1.0, 2.0, 0.5, 3.0])
SEES = torch.tensor(np.tri(4, k=-1, dtype=bool))  # The first query sees nothing.
FUNCTIONS = {
    "no_grad": without_gradient,
    "detach": lambda m, y: y * y.detach() + y * m.layer.bias.data,
    "in place": written_in_place,
    "padding_idx": lambda m, y: y * F.embedding(torch.tensor([0, 1, 1, 5]), m.layer.weight, padding_idx=1),
    "cross_entropy": lambda m, y: F.cross_entropy(y, LABELS, CLASS_WEIGHTS, ignore_index=-1, label_smoothing=0.1),
    "soft labels": lambda m, y: F.cross_entropy(y, y.roll(1, 1).softmax(1), reduction="none"),
    "attention": lambda m, y: F.scaled_dot_product_attention(y, y.tanh(), y.cos(), SEES, scale=0.7),
    "batch statistics": lambda m, y: F.batch_norm(y.transpose(1, 2), None, None, m.kept, training=True).tanh(),
    "searchsorted": lambda m, y: y * torch.searchsorted(m.kept, 3 * y.detach(), right=True),
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_an_operator_has_pytorchs_gradient(fn):
    def loss_of(y):
        return ((y - 1) ** 2).mean()

    module = Around(fn)
    model = jd.TorchModel(module)
    assert_step_is(
        in_pytorch(module, {"x": X}, loss_of), trainer_of(model, {"data": 2}, loss_of=loss_of), model, {"x": X}
    )


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, grad: -grad)


REFUSED = {
    "autograd.Function": lambda m, y: Reversed.apply(y),
    "changes its own kept": lambda m, y: y + m.kept.add_(1),
    r"branches on a tensor's values.*test_model.py": lambda m, y: y if y.sum() > 0 else -y,
    r"lacks an operator.*test_model.py.*(?i:zeta|bessel|airy)": lambda m, y: torch.special.airy_ai(y),
    "Declare key in the loss": lambda m, y: y + torch.randn_like(y),
}


@pytest.mark.parametrize("message, fn", REFUSED.items(), ids=REFUSED)
def test_what_cannot_be_traced_is_refused(message, fn):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        call(Around(fn), X)


def test_running_statistics_and_skipped_layers_are_refused():
    with pytest.raises(NotImplementedError, match=r"BatchNorm is in training mode.*\.eval\(\)"):
        call(tiny("resnet").train(), IMAGES["pixel_values"])
    with pytest.raises(ValueError, match=r"layerdrop=0\.1"):
        call(tiny("whisper", encoder_layerdrop=0.1).train(), key=jax.random.key(0))


def test_wrong_weights_are_named_and_nothing_is_written():
    model = jd.TorchModel(module := Around(lambda m, y: y))
    with pytest.raises(ValueError, match=r"has the module's kept.*frozen=model\.frozen"):
        model(model.params, None, X)
    before = module(*tensors([X]))
    with pytest.raises(ValueError, match=r"layer\.bias has the shape \(5,\).*\(6,\)"):
        model.load({"layer.weight": np.zeros((6, 6)), "layer.bias": np.zeros(5)})
    assert torch.equal(module(*tensors([X])), before)


def test_a_version_that_does_not_fit_is_named(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "2.13.0")
    with pytest.raises(ImportError, match=r"needs torch 2\.12, but 2\.13\.0 is installed.*torch extra"):
        jd.TorchModel(nn.Identity())


def test_the_library_imports_no_torch_until_it_is_used():
    code = "import sys, jaxdist; jaxdist.TorchModel; assert not {'torch', 'torchax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
