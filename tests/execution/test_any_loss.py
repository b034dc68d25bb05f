"""Losses drawn from a small grammar, under settings drawn from the plans. Each equals one device, or is refused.

`JAXDIST_LOSSES=2000 pytest tests/execution/test_any_loss.py` runs it long.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from tests.execution.test_exact import assert_exact, on_one_device
from tests.losses import with_backward
from tests.models import plan_of, random_like, synced

TOKENS, WIDTH = 3, 4
PARAMS = random_like({"layers": np.empty((2, WIDTH, WIDTH)), "head": np.empty((WIDTH, WIDTH))}, 0.7)


def rnn(h):
    states = lax.scan(lambda s, x: (jnp.tanh(s + x),) * 2, jnp.zeros((len(h), WIDTH)), h.swapaxes(0, 1))[1]
    return states.swapaxes(0, 1)


def counted(h):
    """How often each feature is the largest."""
    return jax.nn.one_hot(h.argmax(-1), h.shape[-1]).sum(range(h.ndim - 1))


def from_the_host(x):
    return jax.pure_callback(np.sign, jax.ShapeDtypeStruct(x.shape, x.dtype), lax.stop_gradient(x))


def with_metric(z, metric):
    return jd.Loss(z.mean(), metrics={"metric": metric})


def two_views(h):
    first, second = jnp.split(jnp.sin(jnp.concatenate([h, 2 * h])), 2)
    return first * second


# From activations `[examples, tokens, features]`, the mask and a key, to others of that shape.
APART = {
    "relu": lambda h, m, key: jax.nn.relu(h) + h / 2,
    "softmax": lambda h, m, key: jax.nn.softmax(h, 1, m[..., None]) + h,
    "flattened": lambda h, m, key: jax.nn.standardize(h.reshape(-1, WIDTH), epsilon=0.1).reshape(h.shape),
    "transposed": lambda h, m, key: (
        jnp.cumsum(h.transpose(1, 2, 0).reshape(TOKENS, -1), 0).reshape(TOKENS, WIDTH, -1).transpose(2, 0, 1)
    ),
    "sliced": lambda h, m, key: jnp.pad(h[:, 1:], [(0, 0), (1, 0), (0, 0)]) + h[:, ::-1],
    "sorted": lambda h, m, key: jnp.sort(h, -1),
    "indexed": lambda h, m, key: h + h[jnp.arange(len(h)), m.sum(1) - 1][:, None],
    "written": lambda h, m, key: h.at[:, 0].mul(2.0).at[:, :, 1].set(0.5),
    "position": lambda h, m, key: h * jnp.cos(jnp.arange(len(h)))[:, None, None],
    "table": lambda h, m, key: h + np.linspace(0, 1, h.size, dtype=np.float32).reshape(h.shape),
    "attention": lambda h, m, key: jnp.einsum("nqk,nkf->nqf", jax.nn.softmax(jnp.einsum("nqf,nkf->nqk", h, h)), h),
    "rnn": lambda h, m, key: rnn(h),
    "loop": lambda h, m, key: lax.fori_loop(0, 2, lambda i, x: jnp.sin(x) + i, h),
    "map": lambda h, m, key: lax.map(lambda x: x - x.mean(), h),
    "branch": lambda h, m, key: lax.cond(jax.random.bernoulli(key), jnp.sin, jnp.ones_like, h) + h,
    "branch per example": lambda h, m, key: jax.vmap(lambda x, y: lax.cond(y.all(), jnp.sin, jnp.cos, x))(h, m),
    "checkpoint": lambda h, m, key: jax.checkpoint(jax.nn.gelu)(h),
    "two views": lambda h, m, key: two_views(h),
    "dropout": lambda h, m, key: h * jax.random.bernoulli(key, 0.8, h.shape),
    "noise by token": lambda h, m, key: h + jax.random.normal(key, (TOKENS, len(h), 1)).swapaxes(0, 1),
    "key per example": lambda h, m, key: h * jax.vmap(jax.random.uniform)(jax.random.split(key, len(h)))[:, None, None],
    "scaled gradient": lambda h, m, key: with_backward(lambda g: g / 2)(h),
    "by the count": lambda h, m, key: h * m.mean(),
    "half mask": lambda h, m, key: h * (1 + m[..., None].astype("bfloat16") / 4),
    "integer matmul": lambda h, m, key: (
        h + lax.dot(m.astype("int8"), jnp.tri(TOKENS, dtype="int8"), preferred_element_type="int32")[..., None]
    ),
    "unsigned mask": lambda h, m, key: h * (1 + (m.astype("uint8") - 1) / 255)[..., None],
    "by a count": lambda h, m, key: h * (1 + (m.astype("float16").sum(0).astype(int) % 2)[:, None]),
    "host on the batch": lambda h, m, key: h * (2 + from_the_host(m.mean() - 0.6)),
    "beta": lambda h, m, key: h * jax.random.beta(key, 2, 2, (len(h), 1, 1)),
    "branch on the batch": lambda h, m, key: lax.cond(m[:, -1].any(), jnp.sin, jnp.cos, h),
}
MIXING = {
    "batch norm": lambda h, m, key: jax.nn.standardize(h, (0, 1), epsilon=0.1),
    "rolled": lambda h, m, key: h + jnp.roll(h, 1, 0),
    "reversed": lambda h, m, key: h * h[::-1],
    "shifted": lambda h, m, key: h + lax.pad(h, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "running sum": lambda h, m, key: jnp.cumsum(h, 0) / 4,
    "sorted examples": lambda h, m, key: jnp.sort(h, 0),
    "top examples": lambda h, m, key: lax.top_k(h.T, len(h))[0].T,
    "first example": lambda h, m, key: h - h[0],
    "one written": lambda h, m, key: lax.dynamic_update_slice(h, jnp.ones((1, TOKENS, WIDTH)), (2, 0, 0)),
    "scrambled": lambda h, m, key: h.reshape(TOKENS, -1, WIDTH).swapaxes(0, 1),
    "shuffled": lambda h, m, key: h + jax.random.permutation(key, h) / 2,
    "similar": lambda h, m, key: jnp.einsum("ntf,mtf,mtg->ntg", h, h, h) / 16,
    "over examples": lambda h, m, key: lax.scan(lambda s, x: (s / 2 + x,) * 2, jnp.zeros(h.shape[1:]), h)[1],
    "clipped gradient": lambda h, m, key: with_backward(lambda g: g.clip(-0.01, 0.01))(h),
    "host": lambda h, m, key: h + from_the_host(h) / 4,
    "callback": lambda h, m, key: jax.debug.callback(lambda _: None, h) or h,
    "callback on cotangents": lambda h, m, key: with_backward(lambda g: jax.debug.callback(lambda _: None, g) or g)(h),
    "balanced": lambda h, m, key: h * jnp.where(counted(h) >= 2, 1, 0.5),
    "centred gradient": lambda h, m, key: with_backward(lambda g: g - g.mean(0))(h),
}
# From the losses of the tokens and their mask, to what the loss function returns.
SUMS = {
    "mean": lambda z, m: z.mean(),
    "sum": lambda z, m: z.sum() / 9,
    "per example": lambda z, m: z.mean(1),
    "per token": lambda z, m: jd.Loss(z, m),
    "masked mean": lambda z, m: (z * m).sum() / m.sum(),
    "weighted": lambda z, m: jd.Loss(z.mean(where=m) + 1, m.sum(), {"top": jd.Max(z.max()), "n": jd.Sum(m.sum())}),
    "two counts": lambda z, m: z.mean(where=m) - z[:, 0] @ z[:, 1] / (1 + m[:, -1].sum()),
    "by class": lambda z, m: (jax.ops.segment_sum(z[:, 0], m.sum(1), 4) / (1 + jnp.bincount(m.sum(1), length=4))).sum(),
    "cast count": lambda z, m: with_metric(z, jd.Sum(counted(z).astype("int16"))),
    "unsigned count": lambda z, m: with_metric(z, (z.size - (z > z[:, :1]).astype("uint8").sum()) / z.size),
    "counts times floats": lambda z, m: with_metric(z, jnp.bincount(z.argmax(1), length=TOKENS) @ jnp.arange(3.0)),
    "half count": lambda z, m: jd.Loss(z.mean(), m.sum(), {"n": jd.Sum((z > z[:, :1]).astype("float16").sum())}),
    "counted and not": lambda z, m: jd.Loss(
        (z * m).sum() / jnp.maximum(m[:, -1].sum(), 1) + z.mean(), 1 + m[:, -1].sum()
    ),
    "last tokens": lambda z, m: jd.Loss(z.mean(), jnp.maximum(m[:, -1].sum(), 1)),
    "callback on the loss": lambda z, m: jax.debug.callback(lambda _: None, z.mean()) or z.mean(),
    "median metric": lambda z, m: jd.Loss(z.mean(), metrics={"median": jnp.median(z), "low": z.min()}),
}
MEETINGS = {
    "root": lambda z, m: jnp.sqrt(z.mean()),
    "compared count": lambda z, m: jnp.where(counted(z) >= 2, z.sum(0), 0).sum(),
    "times a count": lambda z, m: z.mean() * (z > z[:, :1]).sum(dtype="uint8"),
    "variance": lambda z, m: z.var(),
    "largest": lambda z, m: z.max(0).sum(),
    "contrastive": lambda z, m: jax.nn.logsumexp(z @ z.T, 1).mean(),
    "pairs": lambda z, m: jax.nn.softplus(z[: len(z) // 2] - z[-(len(z) // 2) :]).mean(),
    "loop over rows": lambda z, m: lax.fori_loop(0, len(z), lambda i, total: total / 2 + z[i, 0], 0.0),
}
PLANS = [
    {"data": 2},
    {"data": 8},
    {"fsdp": 4},
    {"data": 2, "fsdp": 2},
    {"data": 2, "model": 2},
    {"data": 2, "stage": 2, "microbatches": 2},
    {"stage": 2, "fsdp": 2, "microbatches": 2},
]


def drawn(rng):
    """A loss, the names of its parts, and whether it must be accepted where a cut is forced."""
    operations = APART | MIXING if rng.random() < 0.4 else APART
    first, inside, last = (rng.sample(sorted(operations), rng.randint(0, most)) for most in (1, 2, 2))
    end = rng.choice(sorted(SUMS | MEETINGS))
    wrap = rng.choice([lambda fn: fn, jax.jit])

    def loss_fn(params, batch):
        def through(names, h, key):
            for i, name in enumerate(names):
                h = operations[name](h, batch["mask"], jax.random.fold_in(key, i))
            return h

        def layer(h, weights_and_key):
            return through(inside, jnp.tanh(h @ weights_and_key[0]), weights_and_key[1]), None

        keys = jax.random.split(jax.random.key(7), 4)
        h, _ = lax.scan(layer, through(first, batch["x"], keys[0]), (params["layers"], keys[2:]))
        return (SUMS | MEETINGS)[end]((through(last, h @ params["head"], keys[1]) ** 2).mean(-1), batch["mask"])

    return wrap(loss_fn), (first, inside, last, end), MIXING.keys().isdisjoint(first + inside)


@pytest.mark.sweep(every=4)
@pytest.mark.filterwarnings("ignore:A batch of")
@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXDIST_LOSSES", 16))))
def test_a_drawn_loss_equals_one_device_or_is_refused(seed):
    rng = random.Random(seed)
    loss_fn, names, must_run = drawn(rng)
    sizes, accumulate, rows = rng.choice(PLANS), rng.choice([1, 1, 2, 3]), rng.choice([3, 4, 8, 13, 16, 24])
    batch = {
        "x": random_like(np.empty((rows, TOKENS, WIDTH)), seed=seed),
        "mask": np.arange(TOKENS) <= np.random.default_rng(seed).integers(TOKENS, size=(rows, 1)),
    }
    batch["mask"][: rng.choice([0, rows // 2]), 1:] = False  # Some replicas then have no last token to count.
    print(names, sizes, accumulate, rows)
    trainer = jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(**sizes), accumulate=accumulate)
    expected = on_one_device(loss_fn, PARAMS, batch)
    try:
        assert_exact(trainer, PARAMS, batch, expected, tolerance=2e-4)
    except ValueError as error:
        is_forced = accumulate > 1 or "stage" in sizes
        assert is_forced and not must_run and "independent_microbatches=True" in str(error)
    np.testing.assert_allclose(trainer.evaluate(trainer.init(PARAMS), batch)["loss"], expected[0]["loss"], 2e-4, 1e-5)
