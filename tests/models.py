"""Small real models, and the one-device training that everything is compared with."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd

VOCAB, WIDTH, HEADS, LENGTH = 32, 16, 4, 6


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        causal = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=causal)
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))


EMBED = nn.Embed(VOCAB, WIDTH)


def embed(params, batch):
    return EMBED.apply({"params": params["embed"]}, batch["tokens"][:, :-1])


def block(params, x):
    return Block().apply({"params": params}, x)


def head(params, x, batch):
    """A tied head, with a mean over the unmasked tokens."""
    logits = EMBED.apply({"params": params["embed"]}, x, method="attend")
    targets, mask = batch["tokens"][:, 1:], batch["mask"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jd.Loss(
        (losses * mask).sum() / mask.sum(), mask.sum(), {"logit": (logits.mean(-1) * mask).sum() / mask.sum()}
    )


staged_transformer = jd.staged_loss(embed, block, head)


def transformer(params, batch):
    """The same loss, written without the library."""
    x, _ = jax.lax.scan(lambda x, layer: (block(layer, x), None), embed(params, batch), params["blocks"])
    return head(params, x, batch)


@functools.cache
def transformer_params(layers=2):
    shapes = jax.eval_shape(
        lambda key: {
            "embed": EMBED.init(key, jnp.zeros(1, int))["params"],
            "blocks": jax.vmap(Block().init, (0, None))(jax.random.split(key, layers), jnp.zeros((1, 1, WIDTH)))[
                "params"
            ],
        },
        jax.random.key(0),
    )
    return random_like(shapes, scale=0.3)


def token_batches(count=2, size=16):
    """Rows have unequal token counts, and the first two have none."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, LENGTH + 1, (count, size)) * (np.arange(size) >= 2)
    return [
        {"tokens": rng.integers(VOCAB, size=(size, LENGTH + 1), dtype=np.int32), "mask": np.arange(LENGTH) < n[:, None]}
        for n in lengths
    ]


def mlp(params, batch):
    """One loss per example."""
    hidden = jnp.tanh(batch["x"] @ params["w1"] + params["b1"])
    return ((hidden @ params["w2"] - batch["y"]) ** 2).mean(-1)


def mlp_params():
    return random_like({"w1": np.empty((8, 16)), "b1": np.empty(16), "w2": np.empty((16, 8))}, scale=0.3)


def mlp_batches(count=3, size=16):
    return [random_like({"x": np.empty((size, 8)), "y": np.empty((size, 8))}, seed=i + 1) for i in range(count)]


def random_like(tree, scale=1.0, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.asarray(scale * rng.normal(size=x.shape), np.float32), tree)


def optimized(*values):
    """A case that is compiled with XLA's defaults."""
    return pytest.param(*values, marks=pytest.mark.optimized)


def on_8_devices(*values):
    """A case that takes all the devices, and counts on their number."""
    return pytest.param(*values, marks=pytest.mark.devices(8))


def synced(*links):
    return optax.chain(jd.all_reduce(), *links)


def plan_of(**options):
    """A plan on just as many devices as its sizes need."""
    count = np.prod([options.get(axis, 1) for axis in ("data", "stage", "fsdp", "expert", "sequence", "model")])
    return jd.hybrid_parallel(**options, devices=jax.devices()[:count])


@functools.cache
def _gradient(loss_fn):
    def mean(params, batch):
        out = loss_fn(params, batch)
        out = out if isinstance(out, jd.Loss) else jd.Loss(out)
        means = jax.tree.map(
            lambda x: jnp.average(x, weights=out.weight if jnp.ndim(x) and getattr(out.weight, "ndim", 0) else None),
            {"loss": out.value, **(out.metrics or {})},
        )
        return means["loss"], means

    return jax.jit(jax.grad(mean, has_aux=True))


def one_device(loss_fn, optimizer, params, batches):
    """The final parameters and each step's metrics, from plain JAX."""

    @jax.jit
    def apply(grads, state, params):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state, history = jax.jit(optimizer.init)(params), []
    for batch in batches:
        grads, metrics = _gradient(loss_fn)(params, batch)
        params, state = apply(grads, state, params)
        history.append(metrics)
    return params, history


def train(trainer, params, batches, **init):
    """The final state and each step's metrics."""
    state, history = trainer.init(params, **init), []
    for batch in batches:
        state, metrics = trainer.step(state, batch)
        history.append(metrics)
    return state, history


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(np.asarray(x, np.complex64)).all(), path
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, err_msg=jax.tree_util.keystr(path))


def assert_matches_one_device(trainer, optimizer, params, batches, *, loss_fn=None, tolerance=1e-5, by_loss=False):
    """Compares metrics, and parameters too unless `by_loss`: Adam magnifies the noise in a gradient of zero."""
    expected, expected_history = one_device(loss_fn or trainer.loss_fn, optimizer, params, batches)
    state, history = train(trainer, params, batches)
    assert_close(
        [{k: m[k] for k in e} for m, e in zip(history, expected_history, strict=True)], expected_history, tolerance
    )
    if not by_loss:
        assert_close(trainer.params(state), expected, tolerance)
    return state
