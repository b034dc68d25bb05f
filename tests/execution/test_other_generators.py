"""`vmap` changes what an `rbg` key draws. Whatever the trainer maps, a loss gets the numbers that it gets alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

import jaxdist as jd
from tests.models import assert_close, plan_of, random_like

PARAMS, BATCH = random_like(({"blocks": np.empty((4, 8, 8))}, np.empty((16, 8))))


def block(w, h, key):
    return jnp.tanh(h @ w) * random.uniform(random.split(key)[1], h.shape)


@jax.custom_vjp
def noisy_backward(h, key):
    return h


noisy_backward.defvjp(lambda h, key: (h, key), lambda key, g: (g * random.uniform(key, g.shape[1:]), None))


def with_one_matrix(fn):
    return lambda params, x, key: fn(x @ params["blocks"][0], params["blocks"][0, 0, 0], key)


LOSSES = {
    "in layers": jd.staged_loss(lambda params, x: x, block, lambda params, h, x: (h**2).mean(1)),
    "a trained gamma": with_one_matrix(lambda h, w, key: (h**2).mean(1) * random.gamma(key, 2 + w**2)),
    "after the mean": with_one_matrix(lambda h, w, key: ((h.mean(0) * random.uniform(key, (8,))) ** 2).sum()),
    "in a backward pass": with_one_matrix(lambda h, w, key: (noisy_backward(h, key) ** 2).mean(1)),
}


def trained(loss_fn, impl, link, batch=BATCH, accumulate=1, **sizes):
    trainer = jd.distribute(loss_fn, optax.chain(link, optax.sgd(1.0)), plan_of(**sizes), accumulate=accumulate)
    state, _ = trainer.step(trainer.init(PARAMS, key=random.key(0, impl=impl), batch=batch), batch)
    return jax.device_get(state.params["blocks"])


@pytest.mark.sweep(every=8)
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
@pytest.mark.parametrize(
    "options", [{"data": 2, "fsdp": 2}, {"data": 1, "replicas": 2}, {"data": 2, "accumulate": 2}], ids=str
)
@pytest.mark.parametrize("name", LOSSES)
def test_replicas_that_differ_draw_as_on_a_device_each(name, options, impl):
    job = LOSSES[name], impl, jd.no_sync()
    assert_close(trained(*job, **options), trained(*job, data=2))


def test_stages_that_the_compiler_shards_draw_as_one_device():
    job = LOSSES["in layers"], "unsafe_rbg", jd.all_reduce()
    assert_close(trained(*job, stage=2, model=2), trained(*job, data=1))


def test_each_replica_has_its_own_key():
    first, second = trained(LOSSES["in layers"], "unsafe_rbg", jd.no_sync(), np.ones_like(BATCH), data=2)
    assert np.abs(first - second).max() > 1e-3


def test_a_gamma_has_the_gradient_of_plain_jax():
    def loss_fn(alpha, x):
        return (x * random.gamma(random.key(1, impl="rbg"), alpha)).sum(1).mean()

    alpha = np.linspace(0.5, 4, 8, dtype=np.float32)
    trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), optax.sgd(1.0)), plan_of(data=2, fsdp=2))
    assert_close(alpha - trainer.step(trainer.init(alpha), BATCH)[0].params, jax.grad(loss_fn)(alpha, BATCH))


def test_vmap_draws_for_all_from_the_first_key():
    keys = random.split(random.key(0, impl="rbg"))
    assert jax.vmap(random.bits)(keys)[1] != random.bits(keys[1])
