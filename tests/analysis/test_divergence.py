"""A collective that only some replicas would reach is refused, and one that all reach is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from tests.models import assert_close, plan_of, synced

SGD, X = optax.sgd(1.0), np.float32([-3, -1, 2, 6])


def mean(x):
    return lax.pmean(x, "data")


@jax.custom_vjp
def synced_backward(w):
    return w


synced_backward.defvjp(lambda w: (w, None), lambda _, g: (mean(g),))

LOSSES = {
    "own rows": lambda w, x: lax.cond(x.sum() > 0, mean, jnp.negative, w * x),
    "switch": lambda w, x: lax.switch(lax.axis_index("data"), [jnp.sin, jax.jit(mean)], w * x),
    "key": lambda w, x, key: lax.cond(jax.random.bernoulli(key), mean, jnp.sin, w * x),
    "while": lambda w, x: w * lax.while_loop(lambda y: y.sum() < 9, lambda y: y + mean(y * y), x),
    "carried": lambda w, x: lax.scan(
        lambda c, _: (lax.cond(c > 0, mean, jnp.sin, c) + w * x.mean(), None), 0.0, length=2
    )[0],
    "backward pass": lambda w, x: lax.cond(x.sum() > 0, synced_backward, jnp.negative, w) * x,
}


@pytest.mark.filterwarnings("ignore:The result depends on the plan")
@pytest.mark.parametrize("options", [{}, {"fsdp": 2}], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_in_the_loss(name, options):
    trainer = jd.distribute(LOSSES[name], synced(SGD), plan_of(data=2, **options))
    state = trainer.init(1.0)
    with pytest.raises(ValueError, match=r"In the loss, the (cond|while) at \S+test_divergence.py:\d+.*psum at.*pmax"):
        trainer.step(state, X)
    assert state.params == 1


def test_a_condition_on_which_the_replicas_agree():
    def loss_fn(w, x, context):
        is_large = lax.pmax(x.max(), "data") > context
        return lax.cond(is_large & (w > 0), lambda: mean(w * x.mean()), lambda: 0 * w)

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2))
    assert [trainer.step(trainer.init(2.0), X, context=limit)[0].params for limit in (5.0, 6.0)] == [1, 2]


def test_parameters_are_such_a_condition_only_where_replicas_share_them():
    tx = optax.chain(SGD, jd.average_parameters(every=2))
    trainer = jd.distribute(lambda w, x: lax.cond(w > 0, mean, jnp.sin, w) * x, tx, plan_of(data=2))
    with pytest.raises(ValueError, match="In the loss, the cond"):
        trainer.step(trainer.init(1.0), X)


@pytest.mark.parametrize(
    "tx",
    [
        optax.apply_if_finite(synced(SGD), 3),
        optax.apply_if_finite(optax.chain(SGD, jd.average_parameters(every=2)), 3),
        optax.conditionally_transform(synced(SGD), lambda step: lax.axis_index("data") > 0),
    ],
    ids=["all_reduce", "averaging", "conditionally"],
)
@pytest.mark.devices(2)
def test_in_the_chain(tx):
    # jax 0.10 gives the equations of an inlined jit the source line of its caller.
    place = "optax" if jax.__version_info__ >= (0, 11) else ""
    with pytest.raises(ValueError, match=rf"In the chain, the cond at \S+{place}.*holds the psum.*loss_scaled"):
        jd.distribute(jnp.multiply, tx).init(0.0)


def test_apply_if_finite_after_the_sync_skips_on_all_replicas():
    trainer = jd.distribute(jnp.multiply, synced(optax.apply_if_finite(SGD, 3)), plan_of(data=4))
    state, _ = trainer.step(trainer.init(0.0), np.float32([1, np.nan, 1, 1]))
    state, _ = trainer.step(state, X)
    assert_close((state.params, state.opt_state[1].total_notfinite), (-1, 1))
