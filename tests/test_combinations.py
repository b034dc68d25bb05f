"""Plan, strategy, precision and accumulation, drawn together and checked against a plain simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import mlp_batches, optimized, plan_of, random_like, train

RATE = 0.05
PLANS = [
    {"data": 4},
    {"data": 2, "fsdp": 2},
    {"data": 2, "model": 4},
    {"data": 2, "stage": 2, "fsdp": 2},
    {"data": 2, "stage": 2, "schedule": "interleaved"},
    {"data": 2, "stage": 2, "model": 2, "schedule": "gpipe"},
    {"data": 2, "fsdp": 2, "model": 2, "shard": "optimizer"},
]
SEQUENCE_PLANS = [
    {"data": 2, "sequence": 4},
    {"data": 2, "sequence": 2, "model": 2},
    {"data": 2, "fsdp": 2, "sequence": 2},
    {"data": 2, "stage": 2, "sequence": 2, "pad_layers": True, "recompute": False},
    {"data": 2, "stage": 2, "sequence": 2, "schedule": "interleaved"},
]
SGD, BY_DATA = optax.sgd(RATE), jd.averaging.weighted_by_data()
STRATEGIES = [  # the chain, its period, and its outer rate
    (optax.chain(jd.all_reduce(), SGD), 1, 1),
    (optax.chain(jd.reduce_to_root(root=1), SGD, jd.broadcast(root=1)), 1, 1),
    (optax.chain(SGD, jd.average_parameters(BY_DATA, every=2)), 2, 1),
    (optax.chain(SGD, jd.average_parameters(jd.averaging.outer(optax.sgd(0.5), weights=BY_DATA), every=3)), 3, 0.5),
]
# Relative to the whole change of the parameters: a few roundings of 24, 8 or 11 bits.
ERRORS = {None: 1e-5, "bfloat16": 2**-6, "float16": 2**-9}


def last(params, h, batch):
    return jd.Loss(((h @ params["in"].T - batch["y"]) ** 2).reshape(len(h), -1).mean(-1), batch["tokens"])


LOSS = jd.staged_loss(lambda p, b: b["x"] @ p["in"], lambda w, h: h + jnp.tanh(h @ w), last)


@jax.jit
@jax.grad
def gradient(params, batch):
    h = batch["x"] @ params["in"]
    for w in params["blocks"]:
        h = h + jnp.tanh(h @ w)
    return (last(params, h, batch).value * batch["tokens"]).sum() / jnp.maximum(batch["tokens"].sum(), 1)


def simulate(params, batches, replicas, every, outer_rate):
    own, tokens = [params] * replicas, np.zeros(replicas)
    for step, batch in enumerate(batches, 1):
        for r in range(replicas):
            part = {name: np.split(x, replicas)[r] for name, x in batch.items()}
            own[r] = {name: own[r][name] - RATE * np.asarray(g) for name, g in gradient(own[r], part).items()}
            tokens[r] += part["tokens"].sum()
        if step % every == 0:
            mean = {name: np.average([p[name] for p in own], 0, tokens) for name in params}
            params = {name: x + outer_rate * (mean[name] - x) for name, x in params.items()}
            own, tokens = [params] * replicas, np.zeros(replicas)
    return {name: np.mean([p[name] for p in own], 0) for name in params}


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("seed", [*map(optimized, range(4)), *range(4, 14)])
def test_any_plan_with_any_strategy(seed):
    check(seed, PLANS[seed % len(PLANS)], mlp_batches(4, 32))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(10))
def test_a_split_sequence_with_any_strategy(seed):
    seven_tokens = dict.fromkeys("xy", np.empty((32, 7, 8)))
    check(seed, SEQUENCE_PLANS[seed % len(SEQUENCE_PLANS)], random_like([seven_tokens] * 4))


def check(seed, options, batches):
    rng = np.random.default_rng(seed)
    precision, accumulate = list(ERRORS)[seed % 3], int(rng.choice([1, 2]))
    tx, every, outer_rate = STRATEGIES[rng.integers(len(STRATEGIES))]
    params = random_like({"in": np.empty((8, 8)), "blocks": np.empty((rng.integers(4, 7), 8, 8))}, 0.2, seed)
    batches = [batch | {"tokens": rng.integers(0, 4, 32)} for batch in batches]
    batches[1]["tokens"][:16] = 0

    trainer = jd.distribute(LOSS, tx, plan_of(**options), accumulate=accumulate, precision=precision)
    actual = trainer.params(train(trainer, params, batches)[0])
    expected = simulate(params, batches, options["data"], every, outer_rate)
    for name, x in expected.items():
        assert np.linalg.norm(actual[name] - x) < ERRORS[precision] * np.linalg.norm(params[name] - x)
