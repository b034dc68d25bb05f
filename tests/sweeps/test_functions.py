"""Every distribution of `jax.random`, and every loss of optax."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, random

import jaxdist as jd
from tests.models import random_like
from tests.sweeps.settings import assert_like_jit, cases, weighed

TOKENS, WIDTH = 5, 4


def program(fn):
    """`fn(key, h, labels)` on activations `[rows, tokens, features]` that two layers have made."""

    def build(dtype, rows):
        def loss_fn(params, batch, variables, key):
            h = jnp.tanh(batch["x"] @ params["up"]) @ params["down"]
            results = jax.tree.leaves(fn(key, h.astype(dtype), batch["labels"]))
            return jd.Loss(sum(weighed(y, seed) for seed, y in enumerate(results)))

        params = random_like({"up": np.empty((WIDTH, 8)), "down": np.empty((8, WIDTH))}, 0.4)
        labels = np.random.default_rng(0).integers(WIDTH, size=(rows, TOKENS))
        return loss_fn, params, {"x": random_like(np.empty((rows, TOKENS, WIDTH)), seed=1), "labels": labels}

    return build


# The arguments of each distribution after its key, given a positive array and one of probabilities.
PLAIN = "bits cauchy exponential gumbel laplace logistic lognormal maxwell normal rademacher uniform"
DISTRIBUTIONS = {
    **dict.fromkeys(PLAIN.split(), lambda a, p: {}),
    "ball": lambda a, p: {"d": WIDTH, "shape": p.shape[:-1]},
    "bernoulli": lambda a, p: {"p": p},
    "beta": lambda a, p: {"a": a, "b": 2.0},
    "binomial": lambda a, p: {"n": 30.0, "p": p},
    "categorical": lambda a, p: {"logits": a, "shape": p.shape[:-1]},
    "chisquare": lambda a, p: {"df": a},
    "choice": lambda a, p: {"a": 9},
    "dirichlet": lambda a, p: {"alpha": a, "shape": p.shape[:-1]},
    "double_sided_maxwell": lambda a, p: {"loc": 0.5, "scale": 2.0},
    "f": lambda a, p: {"dfnum": a, "dfden": 9.0},
    "gamma": lambda a, p: {"a": a},
    "generalized_normal": lambda a, p: {"p": 1.5},
    "geometric": lambda a, p: {"p": p},
    "loggamma": lambda a, p: {"a": a},
    "multinomial": lambda a, p: {"n": 9.0, "p": p / p.sum(-1, keepdims=True)},
    "multivariate_normal": lambda a, p: {"mean": a, "cov": jnp.eye(WIDTH), "shape": p.shape[:-1]},
    "orthogonal": lambda a, p: {"n": TOKENS, "m": WIDTH, "shape": p.shape[:1]},
    "pareto": lambda a, p: {"b": a + 2},
    "permutation": lambda a, p: {"x": p, "axis": 1, "independent": True},
    "poisson": lambda a, p: {"lam": 8 * a},
    "randint": lambda a, p: {"minval": 0, "maxval": 9},
    "rayleigh": lambda a, p: {"scale": a},
    "t": lambda a, p: {"df": a + 3},
    "triangular": lambda a, p: {"left": 0.0, "mode": p, "right": 1.0},
    "truncated_normal": lambda a, p: {"lower": -a, "upper": a},
    "wald": lambda a, p: {"mean": a},
    "weibull_min": lambda a, p: {"scale": 1.0, "concentration": 2.0},
}


def public_functions(module):
    return {name: x for name, x in vars(module).items() if inspect.isfunction(x) or hasattr(x, "__wrapped__")}


def test_no_distribution_is_missing():
    draw = {name for name, fn in public_functions(random).items() if "key" in inspect.signature(fn).parameters}
    assert draw - DISTRIBUTIONS.keys() <= {"clone", "fold_in", "split"}


@pytest.mark.sweep(every=12)
@cases(DISTRIBUTIONS, ["threefry2x32", "rbg"])
@pytest.mark.exhaustive
def test_a_distribution(name, dtype, setting):
    """Here `dtype` is the generator. The parameters differ by example, and come from the labels, so nothing rounds."""

    def draw(key, h, labels):
        key = key if dtype == "threefry2x32" or name == "poisson" else random.key(3, impl=dtype)
        positive = 1 + (labels[..., None] + jnp.arange(WIDTH)) / 4
        arguments = DISTRIBUTIONS[name](positive, positive / 4)
        shape = {"shape": h.shape} if name not in ("multinomial", "permutation") else {}
        drawn = getattr(random, name)(key, **shape | arguments)
        return jnp.arcsinh(drawn.astype("float32").reshape(len(h), -1)) * h[:, 0, :1]

    assert_like_jit(program(draw), "float32", setting)


def one_hot(labels, like):
    return jax.nn.one_hot(labels, WIDTH, dtype=like.dtype)


def signs(labels, like):
    return 2 * one_hot(labels, like) - 1


def for_ctc(h, y):
    return h, jnp.zeros(h.shape[:2], h.dtype), 1 + y[:, :2] % 3, jnp.zeros((len(h), 2), h.dtype)


def soft_targets(h, y):
    return jax.nn.log_softmax(h), optax.losses.smooth_labels(one_hot(y, h), 0.1)


ON_ONE_HOTS = """
    binary_dice_loss cosine_distance cosine_similarity dice_loss huber_loss l2_loss log_cosh squared_error
    multiclass_generalized_dice_loss poly_loss_cross_entropy ranking_softmax_loss safe_softmax_cross_entropy
    sigmoid_binary_cross_entropy sigmoid_focal_loss softmax_cross_entropy sparsemax_loss
"""
# The arguments of each loss, from the activations and the labels.
LOSSES = {
    **dict.fromkeys(ON_ONE_HOTS.split(), lambda h, y: (h, one_hot(y, h))),
    **dict.fromkeys(["hinge_loss", "perceptron_loss"], lambda h, y: (h, signs(y, h))),
    **dict.fromkeys(["convex_kl_divergence", "generalized_kl_divergence", "kl_divergence"], soft_targets),
    **dict.fromkeys(["ctc_loss", "ctc_loss_with_forward_probs"], for_ctc),
    **dict.fromkeys(["multiclass_hinge_loss", "multiclass_perceptron_loss"], lambda h, y: (h.mean(1), y[:, 0])),
    "multiclass_sparsemax_loss": lambda h, y: (h.mean(1).astype("float32"), y[:, 0]),  # It has no gradient in halves.
    "kl_divergence_with_log_targets": lambda h, y: (jax.nn.log_softmax(h), jax.nn.log_softmax(signs(y, h))),
    "make_fenchel_young_loss": lambda h, y: (h, one_hot(y, h)),
    "ntxent": lambda h, y: (h.mean(1), lax.iota(int, len(h)) % 2),
    "smooth_labels": lambda h, y: (h, 0.1),
    "softmax_cross_entropy_with_integer_labels": lambda h, y: (h, y),
    "triplet_margin_loss": lambda h, y: (h, one_hot(y, h), -h),
}


def test_no_loss_is_missing():
    assert public_functions(optax.losses).keys() <= LOSSES.keys()


@pytest.mark.sweep(every=16)
@cases([name for name in LOSSES if hasattr(optax.losses, name)])
@pytest.mark.exhaustive
def test_a_loss_of_optax(name, dtype, setting):
    loss = getattr(optax.losses, name)
    loss = loss(jax.nn.logsumexp) if name == "make_fenchel_young_loss" else loss

    def apply(key, h, labels):
        return jax.tree.map(jnp.arcsinh, loss(*LOSSES[name](h, labels)))

    assert_like_jit(program(apply), dtype, setting)
