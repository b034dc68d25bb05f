"""What the precision policy saves for the backward pass."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import ad_checkpoint

import jaxdist as jd
from jaxdist._analysis.divergence import depends_on
from jaxdist._analysis.jaxprs import as_function
from jaxdist._analysis.precision import PRECISIONS
from jaxdist._passes.options import PassOptions
from jaxdist._passes.order import apply_passes
from tests.models import assert_close, plan_of, random_like, synced, train

ROWS, WIDTH = 256, 8


def vjp_in_half(fn, *args):
    options = PassOptions(PRECISIONS["bfloat16"], differentiated=[0])
    run = as_function(apply_passes(jax.make_jaxpr(fn)(*args), options))
    return jax.vjp(lambda *args: run(*args)[0], *args)


def saved_per_entry(layer, weights, loop="scan"):
    """The types of the activations that each of two layers saves, one for each `[ROWS, WIDTH]` entries."""

    def model(stacked, x):
        if loop == "scan":
            return jax.lax.scan(lambda x, w: (layer(w, x), None), x, stacked)[0]
        return jax.jit(layer)(stacked[1], jax.jit(layer)(stacked[0], x))

    shapes = jnp.ones((2, weights, WIDTH, WIDTH)), jnp.ones((ROWS, WIDTH))
    forward = jax.make_jaxpr(lambda *args: vjp_in_half(model, *args)[1])(*shapes)
    residuals = itertools.compress(forward.out_avals, depends_on(forward, [True, True]))  # not constant zeros
    each = [x.dtype.name for x in residuals for _ in range(x.size // (ROWS * WIDTH))]
    return sorted(each)[::2]


def normed_swiglu(w, x):
    normed = nn.RMSNorm(use_scale=False).apply({}, x)
    return x + (jax.nn.silu(normed @ w[0]) * (normed @ w[1])) @ w[2]


def dropout(w, x):
    return jnp.where(jax.random.bernoulli(jax.random.key(x.sum().astype(int)), 0.5, x.shape), x @ w[0], 0)


@pytest.mark.parametrize("loop", ["scan", "list"])
@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        # The inputs of the two products, and that of the GELU.
        (lambda w, x: x + jax.nn.gelu(x @ w[0] + 1) @ w[1], ["bfloat16"] * 3),
        # The norm's input, one copy of its result for two products, their two results, and the last product's input.
        (normed_swiglu, ["bfloat16"] * 4 + ["float32"]),
        # A mask is smaller than what it is made from.
        (lambda w, x: jax.nn.relu(x @ w[0]), ["bfloat16", "bool"]),
        (dropout, ["bfloat16", "bool"]),
    ],
    ids=["gelu", "normed swiglu", "relu", "dropout"],
)
def test_a_layer_saves_half_arrays(layer, expected, loop):
    assert saved_per_entry(layer, 3, loop) == expected


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (None, ["float32"]),
        (jax.checkpoint_policies.dots_saveable, ["bfloat16", "float32"]),
        (jax.checkpoint_policies.save_only_these_names("kept"), ["float32", "float32"]),
    ],
)
def test_the_users_own_checkpoint_decides(policy, expected):
    @functools.partial(jax.checkpoint, policy=policy)
    def layer(w, x):
        return jnp.sin(ad_checkpoint.checkpoint_name(jnp.sin(x @ w[0]), "kept"))

    assert saved_per_entry(layer, 1) == expected


def test_what_lies_between_products_is_computed_in_float32():
    """With operands and results that bfloat16 holds exactly, the gradient of the rest is that of plain JAX."""
    x, w = np.eye(4, dtype=np.float32), np.arange(16, dtype=np.float32).reshape(4, 4) / 8

    def loss_fn(gain, x):
        return jax.nn.gelu(jax.nn.standardize(x @ w) * gain + 1001).mean()

    gain = random_like(np.empty(4))
    state, (metrics,) = train(
        jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(), precision="bfloat16"), gain, [x]
    )
    assert_close((metrics["loss"], gain - state.params), jax.value_and_grad(loss_fn)(gain, x))


@pytest.mark.parametrize("unrolled", [True, False])
def test_the_gradient_of_a_weight_with_many_uses_does_not_stall(unrolled):
    x = jnp.eye(2)

    def total(w):
        if unrolled:
            return sum((x @ w).sum() for _ in range(300))
        return jax.lax.fori_loop(0, 300, lambda _, total: total + (x @ w).sum(), 0.0)

    (gradient,) = jax.jit(lambda w: vjp_in_half(total, w)[1](1.0))(x)
    assert_close(gradient, np.full((2, 2), 300), tolerance=0)


def test_a_callback_runs_once():
    calls = []

    def loss_fn(w, x):
        hidden = jax.nn.gelu(x @ w)
        jax.debug.callback(calls.append, hidden.mean())
        return jnp.tanh(hidden).mean()

    train(jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(), precision="bfloat16"), jnp.eye(2), [jnp.eye(2)])
    jax.effects_barrier()
    assert len(calls) == 1


def test_a_product_of_half_operands_keeps_the_result_that_it_asks_for():
    def loss_fn(w, x):
        return jnp.dot(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type=jnp.float32).mean()

    trainer = jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(), precision="bfloat16")
    _, (metrics,) = train(trainer, np.ones((2, 2), np.float32), [np.array([[1000.0, 1.0]])])
    assert metrics["loss"] == 1001


def test_an_operand_that_has_no_derivative_needs_none():
    def total(x):
        return jax.scipy.special.betainc(jnp.ones(2), jnp.ones(2), jnp.sin(x)).sum()

    assert_close(vjp_in_half(total, jnp.ones(2))[1](1.0)[0], np.cos(np.ones(2)))
