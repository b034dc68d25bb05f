"""A small mixture of experts, with `jaxdist.experts`, with `lax.ragged_dot`, and with every expert on every token."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxdist as jd
from tests.models import random_like


def gated(own, rows):
    return (jax.nn.silu(rows @ own["gate"]) * (rows @ own["up"])) @ own["down"]


def dense(fn, weights, tokens, choices, gates):
    """The oracle."""
    everyone = jax.vmap(fn, (0, None), 1)(weights, tokens.reshape(-1, tokens.shape[-1]))
    by_expert = (jax.nn.one_hot(choices, everyone.shape[1]) * gates[..., None]).sum(-2).reshape(everyone.shape[:2])
    return (everyone * by_expert[..., None]).sum(1).reshape(*tokens.shape[:-1], -1)


def ragged(fn, weights, tokens, choices, gates):
    """`gated`, as people write it."""
    order = jnp.argsort(choices.ravel())
    rows = tokens.reshape(-1, tokens.shape[-1])[order // choices.shape[-1]]
    sizes = jnp.bincount(choices.ravel(), length=len(weights["up"]))
    hidden = jax.nn.silu(lax.ragged_dot(rows, weights["gate"], sizes)) * lax.ragged_dot(rows, weights["up"], sizes)
    results = lax.ragged_dot(hidden, weights["down"], sizes)[jnp.argsort(order)]
    return (results.reshape(*choices.shape, -1) * gates[..., None]).sum(-2)


def expert_shapes(count, width, hidden):
    shapes = {"gate": (count, width, hidden), "up": (count, width, hidden), "down": (count, hidden, width)}
    return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}


def params(layers=2, count=8, width=8, hidden=12):
    layer = {
        "mix": np.empty((width, width)),
        "router": np.empty((width, count)),
        "experts": expert_shapes(count, width, hidden),
    }
    return random_like({"layers": [layer] * layers}, scale=0.4)


def batches(count=2, rows=8, tokens=16, width=8):
    """Their mean is far from 0, which skews the router."""
    return [0.7 + random_like(np.empty((rows, tokens, width)), seed=seed + 1) for seed in range(count)]


def loss_with(mix=jd.experts, balance=0.0):
    def loss_fn(params, x):
        imbalance = 0
        for layer in params["layers"]:
            x += jax.nn.dot_product_attention(*[(x @ layer["mix"])[:, :, None]] * 3, is_causal=True)[:, :, 0]
            normed = jax.nn.standardize(x, -1)
            probabilities = jax.nn.softmax(normed @ layer["router"])
            gates, choices = lax.top_k(probabilities, 2)
            x += mix(gated, layer["experts"], normed, choices, gates)
            load = jax.nn.one_hot(choices, probabilities.shape[-1]).mean((0, 1, 2))
            imbalance += (load * probabilities.mean((0, 1))).sum()
        return (x**2).mean() + balance * imbalance if balance else (x**2).mean()

    return loss_fn
