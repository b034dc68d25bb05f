"""Attention, an embedding and the head, with drawn shapes, masks, labels, precisions and plans, against plain JAX.

`JAXDIST_KERNELS=500 pytest tests/kernels/test_differential.py` runs it long.
"""

import contextlib
import os
import random

import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.kernels.cases import plain_cross_entropy, unfused
from tests.kernels.real_wrapper import cudnn_here
from tests.models import plan_of, random_like, synced

FEATURES = 8
PLANS = [
    {"data": 2},
    {"fsdp": 2, "model": 2},
    {"data": 2, "model": 4},
    {"sequence": 2, "model": 2},
    {"sequence": 4},
    {"data": 2, "fsdp": 2, "sequence": 2},
]


def drawn(rng):
    """The keywords of attention that the batch holds, the others, the batch and the parameters."""
    rows, tokens, words = rng.choice([2, 3, 8]), rng.choice([16, 33, 63, 130, 260]), rng.choice([7, 32, 50, 1031, 2048])
    heads, key_heads = rng.choice([(4, 4), (4, 2), (4, 1), (3, 3), (6, 2)])
    numbers = np.random.default_rng(rng.getrandbits(32))
    is_real = np.arange(tokens) >= numbers.integers(tokens * 2 // 3, size=(rows, 1))
    batch = rng.choice(
        [
            {},
            {"segment_ids": np.cumsum(numbers.random((rows, tokens)) < 0.05, 1)},
            {"mask": is_real[:, None, None]},
            {"mask": numbers.random((rows, 1, tokens, tokens)) < 0.3},
            {"bias": np.where(is_real, 0, rng.choice([-np.inf, np.finfo("float32").min]))[:, None, None]},
            {"bias": numbers.normal(size=(rows, heads, tokens, tokens))},
        ]
    )
    band = rng.choice([{}, {"is_causal": True}, {"local_window_size": (9, 0)}, {"local_window_size": (5, 3)}])
    if "bias" in batch and np.isinf(batch["bias"]).any():
        band = {"is_causal": True}
    labels = np.where(numbers.random((rows, tokens)) < 0.2, -100, numbers.integers(words, size=(rows, tokens)))
    width = heads * FEATURES
    shapes = {"table": (words, width), "q": (width, width), "kv": (2, width, key_heads * FEATURES)}
    shapes |= rng.choice([{}, {"sinks": (heads,)}])
    band = band | rng.choice([{}, {}, {"soft_cap": 1.5}])
    params = random_like({name: np.empty(shape) for name, shape in shapes.items()}, 0.3, rng.getrandbits(32))
    return band, {"keywords": batch, "ids": numbers.integers(words, size=(rows, tokens)), "labels": labels}, params


@pytest.mark.sweep(every=2)
@pytest.mark.filterwarnings("ignore:The sequence is gathered")
@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXDIST_KERNELS", 10))))
def test_a_drawn_model_has_the_loss_and_the_gradients_of_plain_jax(seed):
    rng = random.Random(seed)
    (band, batch, params), sizes, precision = drawn(rng), rng.choice(PLANS), rng.choice([None, None, "bfloat16"])
    head = rng.choice([{}, {"soft_cap": 2.0, "label_smoothing": 0.1, "z_loss": 0.01}])
    # A third of the models are written without the library, and left to the fuse pass.
    own = {"attend": unfused, "cross_entropy": plain_cross_entropy} if rng.random() < 1 / 3 else {}
    print(band, head, list(own), jax.tree.map(np.shape, (batch, params)), sizes, precision)

    def loss_fn(params, batch, attend=jd.attention, cross_entropy=jd.cross_entropy):
        x = params["table"][batch["ids"]]
        heads = ((x @ w).reshape(*x.shape[:2], -1, FEATURES) for w in (params["q"], *params["kv"]))
        x += attend(*heads, **batch["keywords"], **band, sinks=params.get("sinks")).reshape(x.shape)
        return cross_entropy(x, params["table"], batch["labels"], **head).mean()

    loss, grads = jax.jit(jax.value_and_grad(lambda p, b: loss_fn(p, b, unfused, plain_cross_entropy)))(params, batch)
    with cudnn_here() if precision else contextlib.nullcontext():
        plan = plan_of(**sizes, token_dim=1) if "sequence" in sizes else plan_of(**sizes)
        trainer = jd.distribute(lambda p, b: loss_fn(p, b, **own), synced(optax.sgd(1.0)), plan, precision=precision)
        state, metrics = trainer.step(trainer.init(params, batch=batch), batch)
    tolerance = 2**-4 if precision else 1e-4
    np.testing.assert_allclose(metrics["loss"], loss, tolerance)
    for name, new in trainer.params(state, host=True).items():
        np.testing.assert_allclose(params[name] - new, grads[name], atol=tolerance * np.abs(grads[name]).max() + 2e-7)
