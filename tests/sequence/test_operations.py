"""Operations along the tokens, which the compiler must split, pad or gather without changing a number."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from tests.models import assert_matches_one_device, plan_of, random_like, synced

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore:The sequence is gathered")]

SGD, WIDTH = optax.sgd(0.5), 4


def convolved(x, weights, **options):
    options = {"window_strides": (1,), "padding": [(2, 1)], "dimension_numbers": ("NWC", "WIO", "NWC")} | options
    return lax.conv_general_dilated(x, jnp.stack([weights, weights.T, weights**2]), **options)


def positions(x):
    return jnp.arange(x.shape[1])


def recurrence(x):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return lax.associative_scan(combine, (jax.nn.sigmoid(x), x), axis=1)[1]


# Each takes [examples, tokens, features] and a matrix of features, and gives arrays of that form.
OPERATIONS = {
    "running": lambda x, w: [jnp.cumsum(x, 1) / 9, lax.cumlogsumexp(x, 1), lax.cumsum(x, 1, reverse=True) / 9],
    "recurrence": lambda x, w: [recurrence(x)],
    "moves": lambda x, w: [x[:, ::-1], jnp.roll(x, 3, 1), x[:, 1::2], jnp.repeat(x, 2, 1), jnp.tile(x, (1, 2, 1))],
    "pads": lambda x, w: [
        lax.pad(x, 0.5, [(0, 0, 0), (2, -1, 1), (0, 0, 0)]),
        jnp.pad(x, [(0, 0), (5, 2), (0, 0)], "reflect"),
        jnp.concatenate([jnp.broadcast_to(w[0], (len(x), 1, WIDTH)), x], 1),
    ],
    "reductions": lambda x, w: [
        jax.nn.softmax(x, 1),
        x.min(1, keepdims=True),
        jax.nn.standardize(x, 1),
        (1 + x / 9).prod(1, keepdims=True),
        jnp.take_along_axis(x, (-(x**2)).argmax(1, keepdims=True), 1),
    ],
    "sorts": lambda x, w: [jnp.sort(x, 1), lax.top_k(x.swapaxes(1, 2), 5)[0].swapaxes(1, 2)],
    "mean pools": lambda x, w: [nn.avg_pool(x, (3,), (2,), "SAME"), nn.avg_pool(x, (2,), (2,)), nn.avg_pool(x, (7,))],
    "max pools": lambda x, w: [nn.max_pool(x, (3,), (2,), "SAME"), nn.max_pool(x, (2,), (2,))],
    "strided convolutions": lambda x, w: [convolved(x, w, window_strides=(stride,)) for stride in (1, 2, 3)],
    "dilated convolutions": lambda x, w: [convolved(x, w, rhs_dilation=(3,)), convolved(x, w, rhs_dilation=(7,))],
    "transposed convolutions": lambda x, w: [convolved(x, w, lhs_dilation=(stride,)) for stride in (2, 3)],
    "Fourier transforms": lambda x, w: [
        jnp.fft.fft(x, axis=1).real / 4,
        jnp.fft.irfft(jnp.fft.rfft(x, axis=1), axis=1),
    ],
    "lookups": lambda x, w: [x[:, positions(x) * 7 % 5], x.at[:, positions(x) // 3].add(x), x.at[:, 3].set(w[0])],
    "moving slices": lambda x, w: [
        lax.dynamic_slice_in_dim(x, w.argmax() % 5, 9, 1),
        lax.dynamic_update_slice_in_dim(x, 2 * x[:, :6], w.argmax() % 5, 1),
    ],
    "chunks": lambda x, w: [
        x[:, :15].reshape(len(x), 5, 3, WIDTH).mean(2),
        x[:, :16].reshape(len(x), 2, 8, WIDTH).swapaxes(1, 2).reshape(len(x), 16, WIDTH),
        jax.image.resize(x, (len(x), 23, WIDTH), "linear"),
    ],
}


@pytest.mark.optimized
@pytest.mark.parametrize(("sizes", "tokens"), [({"sequence": 4}, 16), ({"data": 2, "sequence": 4}, 19)], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_along_the_tokens(name, sizes, tokens):
    def loss_fn(weights, x):
        results = OPERATIONS[name](x @ weights, weights)
        return sum(jnp.sin(y @ weights + positions(y)[:, None]).mean() for y in results)

    weights, batch = random_like((np.empty((WIDTH, WIDTH)), np.empty((2, tokens, WIDTH))), scale=0.5)
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**sizes, token_dim=1))
    assert_matches_one_device(trainer, SGD, weights, [batch])


@jax.custom_vjp
def with_mean_gradient(rows):
    return rows


with_mean_gradient.defvjp(lambda rows: (rows, None), lambda _, grad: (grad + grad.mean(0),))

# Each takes the tokens of all examples as one list, and says whether it keeps them apart.
ON_A_LIST = {
    "a layer": (lambda rows, w: jax.nn.relu(rows @ w + w[0]).reshape(2, -1, WIDTH), True),
    "a loss": (lambda rows, w: optax.softmax_cross_entropy_with_integer_labels(rows, np.arange(28) % WIDTH), True),
    "dropout": (lambda rows, w: (rows * jax.random.bernoulli(jax.random.key(0), 0.5, rows.shape)).sum(1), True),
    "a running sum": (lambda rows, w: jnp.cumsum(rows, 0) / 9, False),
    "a mean": (lambda rows, w: (rows - rows.mean(0)).reshape(2, -1, WIDTH), False),
    "a backward pass that mixes them": (lambda rows, w: with_mean_gradient(rows).reshape(2, -1, WIDTH), False),
}


@pytest.mark.parametrize("name", ON_A_LIST)
def test_flattened_tokens_stay_sharded_where_they_are_kept_apart(name):
    fn, are_apart = ON_A_LIST[name]
    weights, batch = random_like((np.empty((WIDTH, WIDTH)), np.empty((2, 14, WIDTH))), scale=0.5)
    trainer = jd.distribute(
        lambda w, x: jnp.sin(fn((x @ w).reshape(-1, WIDTH), w)).mean(), synced(SGD), plan_of(fsdp=2, sequence=4)
    )
    assert_matches_one_device(trainer, SGD, weights, [batch])
    assert bool(trainer.report(trainer.init(weights), batch).gathers) != are_apart
