"""What a memory limit and offloading save in programs that are compiled for H200s."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdist as jd
from benchmarks.absent_gpu import h200s
from jaxdist._report.work import read_work
from tests.gpu.gpt import ADAMW, GPT, norm, weight

GIB = 2**30


def test_listed_layers_under_fsdp_gather_their_weights_again():
    model = GPT(layers=32, width=2048, words=4096, rows=8, length=128, is_scanned=False)
    whole = sum(4 * x.size for x in jax.tree.leaves(model.params))
    report = model.report({"fsdp": 8}, memory_limit=(3 / 8 + 0.25) * whole)
    assert report.fit[1:] == (True, False, 1, 0, 1)
    assert report.memory["temporaries"] <= 0.2 * whole


@pytest.mark.parametrize("sizes", [{"data": 2}, {"fsdp": 2, "model": 2}], ids=str)
def test_offloading_saves_most_of_the_optimizers_state(sizes):
    model = GPT(layers=6, width=1024, words=4096, rows=8, length=128, is_scanned=False)
    plain, offloaded = (model.report(sizes, offload=flag) for flag in (False, True))
    assert offloaded.offloaded == pytest.approx(plain.memory["opt_state"], abs=64)
    # What stays is the state of the two weights that are on their way, and all of the gradient.
    assert plain.memory_bytes - offloaded.memory_bytes >= 0.7 * offloaded.offloaded


def llama(params, tokens):
    """As people write it, with all the scores and all the logits."""

    def rotated(x):
        angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** -jnp.linspace(0, 1, 64, endpoint=False)
        cos, sin, (even, odd) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], -1)

    def layer(x, w):
        h = norm(x) * w["norm_1"]
        query, key, value = ((h @ w[name]).reshape(*x.shape[:2], -1, 128) for name in "qkv")
        x += jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True).reshape(x.shape) @ w["o"]
        h = norm(x) * w["norm_2"]
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    x = functools.reduce(layer, params["layers"], params["words"][tokens[:, :-1]])
    return optax.softmax_cross_entropy_with_integer_labels(norm(x) @ params["head"], tokens[:, 1:]).mean()


def test_a_llama_of_8_billion_weights_fits_in_40_gib():
    width, hidden, words = 4096, 14336, 128256
    layer = {name: weight(width, n) for name, n in zip("qkvo", (width, 1024, 1024, width), strict=True)}
    layer |= {"gate": weight(width, hidden), "up": weight(width, hidden), "down": weight(hidden, width)}
    layer |= {"norm_1": weight(width), "norm_2": weight(width)}
    params = {"words": weight(words, width), "layers": [layer] * 32, "head": weight(width, words)}
    tokens = jax.ShapeDtypeStruct((8, 8193), jnp.int32)
    trainer = jd.distribute(
        llama, ADAMW, jd.fully_sharded(devices=h200s()), precision="bfloat16", memory_limit=40 * GIB
    )
    state = trainer.init(params, batch=tokens)
    report = trainer.report(state, tokens)
    assert report.memory_bytes <= 40 * GIB

    matrices = sum(x.size for x in jax.tree.leaves((params["layers"], params["head"])) if x.ndim == 2)
    assert read_work(trainer.lower(state, tokens).compile().as_text()).flops <= 1.2 * 6 * matrices * 8192
