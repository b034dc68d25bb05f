"""cuDNN builds both passes of every kind of call that the library gives it, and a refusal ends in blocks."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdist as jd
from jaxdist._kernels import attention, cudnn
from tests.cudnn.absent_cards import CARDS, cards

shape = jax.ShapeDtypeStruct


@pytest.fixture
def no_fallback(monkeypatch):
    """Lets a refusal fail the compilation. Each kernel is then built once, and not also on trial."""
    monkeypatch.setattr(cudnn, "refusal", lambda *_, **__: None)


def compiled_gradient(devices, size=(2, 256, 4, 64), key_heads=4, dtype="bfloat16", arrays=None, **keywords):
    mesh = jax.sharding.Mesh(devices[:1], "device")

    def loss(query, key, value, arrays):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jd.attention(query, key, value, **arrays, **keywords).astype(jnp.float32).sum()

    query, key = shape(size, dtype), shape((*size[:2], key_heads, size[3]), dtype)
    gradient = jax.jit(jax.grad(loss, (0, 1, 2)), in_shardings=jax.NamedSharding(mesh, jax.P()))
    return gradient.lower(query, key, key, arrays or {}).compile()


def calls_in(compiled):
    """The lines of the program that call cuDNN's forward pass, and those that call its backward pass."""
    lines = [line for line in compiled.as_text().splitlines() if 'custom_call_target="__cudnn$fmha' in line]
    return [[line for line in lines if ('Backward"' in line) == is_backward] for is_backward in (False, True)]


CALLS = {
    "a causal window with grouped heads": {"is_causal": True, "local_window_size": (63, 0), "key_heads": 2},
    "an odd length": {"size": (2, 197, 4, 64)},
    "a mask that all share, in float16": {"dtype": "float16", "arrays": {"mask": shape((256, 256), bool)}},
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("generation", CARDS)
def test_both_passes_are_built(no_fallback, generation, call):
    with cards(generation) as devices:
        compiled = compiled_gradient(devices, **CALLS[call])
    assert list(map(len, calls_in(compiled))) == [1, 1]
    assert attention.kernels_named_in(compiled.as_text()) == ("with cuDNN",)


@pytest.mark.parametrize("generation", CARDS)
def test_packed_rows_have_one_mask_for_all_heads(no_fallback, generation):
    rows, tokens, heads, features = size = 2, 4096, 32, 128
    with cards(generation) as devices:
        ids = {"segment_ids": shape((rows, tokens), "int32")}
        compiled = compiled_gradient(devices, size, key_heads=8, arrays=ids, is_causal=True)
    assert list(map(len, calls_in(compiled))) == [1, 1]
    # Beside the mask are the output and its cotangent, and cuDNN's sums of the three gradients, at most in float32.
    mask, query = 2 * rows * tokens**2, 2 * rows * tokens * heads * features
    assert compiled.memory_analysis().temp_size_in_bytes <= mask + 8.1 * query


@pytest.mark.parametrize(
    ("keywords", "keys"),
    [
        ({}, 256),
        ({"is_causal": True, "arrays": {"mask": shape((2, 1, 1, 192), bool)}}, 256),
        ({"is_causal": True}, 192),
    ],
    ids=["all keys", "a mask", "causal"],
)
def test_hopper_gets_half_a_tile_of_keys_only_where_that_is_safe(no_fallback, keywords, keys):
    with cards("Hopper") as devices:
        _, (backward,) = calls_in(compiled_gradient(devices, (2, 192, 4, 64), **keywords))
    assert re.findall(r"bf16\[2,4,(\d+),64\]", backward)[1] == str(keys)  # the gradient of the keys


def test_more_examples_than_cuda_can_launch_take_two_calls(no_fallback):
    with cards("Hopper") as devices:
        forward, backward = calls_in(compiled_gradient(devices, (2**16, 16, 1, 32), key_heads=1))
    assert len(forward) == len(backward) == 2 and all("bf16[32768," in line for line in forward + backward)


def report_of_packed_rows(devices, sizes, tx=None, rows=4, **options):
    def loss_fn(w, batch):
        x, ids = batch
        query, key, value = jnp.split(jnp.einsum("btd,dhf->bthf", x, w), [4, 5], axis=2)
        return (jd.attention(query, key, value, is_causal=True, segment_ids=ids) ** 2).mean()

    plan, tx = jd.hybrid_parallel(**sizes, devices=devices), tx or optax.chain(jd.all_reduce(), optax.sgd(1.0))
    trainer = jd.distribute(loss_fn, tx, plan, precision="bfloat16", **options)
    batch = shape((rows, 768, 64), "float32"), shape((rows, 768), "int32")
    return trainer.report(trainer.init(shape((64, 6, 64), "float32"), batch=batch), batch)


def test_the_tiles_of_a_ring_are_built():
    with cards("Hopper") as devices:  # A tile of another device's keys has 192 of them.
        report = report_of_packed_rows(devices, {"data": 2, "sequence": 2})
    assert report.attention == ("round a ring along sequence, with the causal work balanced", "with cuDNN")


def test_the_drawn_clients_of_a_card_share_its_kernels():
    fedavg = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.federated(fraction=0.5), every=2))
    with cards("Hopper") as devices:
        report = report_of_packed_rows(devices, {"data": 4, "replicas": 32}, fedavg, rows=32)
    assert report.attention == ("with cuDNN",)


def test_a_pass_that_cudnn_refuses_runs_in_blocks_and_the_report_says_why():
    """On Blackwell, this version has no deterministic backward pass for a mask."""
    with cards("Blackwell") as devices, pytest.warns(UserWarning, match="cuDNN cannot build the backward pass"):
        report = report_of_packed_rows(devices, {"fsdp": 4}, compiler_options={"xla_gpu_deterministic_ops": True})
    in_blocks, with_cudnn = report.attention
    assert re.fullmatch(
        r"in blocks, as cuDNN cannot build its backward pass \(.*No valid execution plans.*\)", in_blocks
    )
    assert with_cudnn == "with cuDNN" and "cannot build its backward pass" in " ".join(str(report).split())


_WITHOUT_NVRTC = """
from tests.cudnn.absent_cards import cards, load_cudnn
load_cudnn(has_nvrtc=False)
from tests.cudnn.test_real_cudnn import attention, compiled_gradient
with cards("Hopper") as devices:
    print(*attention.kernels_named_in(compiled_gradient(devices, is_causal=True).as_text()), sep="\\n")
"""


def test_without_nvrtc_attention_runs_in_blocks():
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", _WITHOUT_NVRTC], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    passes = re.findall(r"^in blocks, as cuDNN cannot build its (\w+) pass \(NOT_FOUND", result.stdout, re.MULTILINE)
    assert passes == ["backward", "forward"] and "NVRTC may be missing" in result.stderr
