import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdist as jd
from tests.models import (
    assert_close,
    mlp,
    mlp_batches,
    mlp_params,
    optimized,
    plan_of,
    random_like,
    staged_transformer,
    synced,
    token_batches,
    transformer_params,
)

SGD = optax.sgd(0.1)


def last_states(params, x, batch):
    return {"state": x[:, -1], "is_positive": x[:, 0, 0] > 0, "first": batch["tokens"][:, 0]}


STAGED = dataclasses.replace(staged_transformer, last=last_states)


def whole(params, batch):
    return STAGED(params, batch)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("options", "fn", "rows"),
    [
        ({"data": 8}, whole, 1),
        optimized({"data": 2, "fsdp": 2, "model": 2}, whole, 13),
        ({"data": 2, "stage": 2}, STAGED, 13),
        ({"stage": 2, "model": 2}, STAGED, 8),
        ({"data": 2, "stage": 2}, whole, 5),
    ],
    ids=["data", "hybrid", "pipelined", "pipelined with model", "on all stages"],
)
def test_rows_come_in_order_without_padding(options, fn, rows):
    trainer = jd.distribute(staged_transformer, synced(SGD), plan_of(**options), accumulate=2)
    params, (batch,) = transformer_params(), token_batches(1, rows)
    found, expected = trainer.predict(fn, trainer.init(params, batch=batch), batch), jax.jit(whole)(params, batch)
    assert_close(found, expected)
    assert jax.tree.map(lambda x: x.dtype, found) == jax.tree.map(lambda x: x.dtype, expected)


def test_a_feed_gives_each_batchs_own_rows():
    trainer, batches = jd.distribute(mlp, synced(SGD), plan_of(data=4)), [*mlp_batches(1, 8), *mlp_batches(1, 3)]
    state = trainer.init(mlp_params())
    assert_close(
        [trainer.predict(mlp, state, x) for x in trainer.feed(batches)], [mlp(mlp_params(), x) for x in batches]
    )


def test_it_has_the_losss_keywords_and_the_mean_of_replicas_that_differ():
    def fn(w, x, key, variables, frozen, context):
        return w * x + variables + frozen + context, jax.random.uniform(key, x.shape)

    trainer = jd.distribute(lambda w, x: w * x, optax.chain(jd.no_sync(), optax.sgd(1.0)), plan_of(data=2))
    state, _ = trainer.step(trainer.init(0.0, variables=10.0, frozen=100.0), np.array([1.0, 3.0]))
    values, noise = trainer.predict(fn, state, np.arange(4.0), context=1000.0)
    assert_close(values, 1110 - 2 * np.arange(4))
    assert len(set(noise.tolist())) == 4


class Decoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(32, 16, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(4, 16, attention_fn=jd.attention, decode=False, rngs=rngs)

    def __call__(self, tokens, **keywords):
        return self.embed.attend(self.attend(self.embed(tokens), **keywords))


def test_generation_with_a_cache():
    graphdef, params = nnx.split(Decoder())
    params, length = random_like(params), 5

    def generate(params, first):
        model = nnx.merge(graphdef, params)
        model.attend.init_cache((len(first), length, 16))

        def extend(carry):
            model, token = carry
            token = model(token[:, None], decode=True)[:, 0].argmax(-1)
            return (model, token), token

        return nnx.scan(extend, in_axes=nnx.Carry, out_axes=(nnx.Carry, 1), length=length)((model, first))[1]

    def loss_fn(params, tokens):
        return nnx.merge(graphdef, params)(tokens).mean()

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2, fsdp=2, model=2))
    first = np.arange(5, dtype=np.int32)
    generated = trainer.predict(generate, trainer.init(params, batch=np.zeros((4, length), int)), first)
    text = np.concatenate([first[:, None], generated], axis=1)
    without_cache = nnx.merge(graphdef, params)(text[:, :-1], mask=np.tri(length)).argmax(-1)
    np.testing.assert_array_equal(generated, without_cache)


def test_a_cache_can_also_pass_from_call_to_call():
    def extend(w, batch, context):
        return {"cache": batch["cache"].at[:, context].set(w * batch["cache"].sum(1))}

    trainer = jd.distribute(lambda w, x: w * x, synced(SGD), plan_of(data=2))
    state, batch = trainer.init(1.0), {"cache": np.eye(1, 4).repeat(2, 0)}
    for position in 1, 2, 3:
        batch = trainer.predict(extend, state, batch, context=position)
    assert batch["cache"].tolist() == [[1, 1, 2, 4]] * 2 and len(trainer._predictions._compiled) == 1


@pytest.mark.optimized
@pytest.mark.parametrize("options", [{"fsdp": 4}, {"stage": 4}, {"model": 4}], ids=str)
def test_no_device_gathers_the_model(options):
    loss_fn = jd.staged_loss(lambda p, x: x, lambda w, x: jnp.tanh(x @ w["up"]) @ w["down"], lambda p, x, _: x.mean(1))
    params = {"blocks": {"up": np.zeros((32, 64, 256), np.float32), "down": np.zeros((32, 256, 64), np.float32)}}
    trainer, batch = jd.distribute(loss_fn, synced(SGD), plan_of(**options)), np.ones((4, 64), np.float32)
    state = trainer.init(params, batch=batch)
    temporaries = trainer.report(state, batch, fn=lambda params, x: loss_fn(params, x)).memory["temporaries"]
    assert temporaries < 0.6 * sum(x.nbytes for x in jax.tree.leaves(params))


def test_what_has_no_rows_is_refused_and_what_mixes_them_gets_them_all():
    trainer = jd.distribute(lambda w, x: w * x, synced(SGD), plan_of(data=2))
    state = trainer.init(1.0)
    with pytest.raises(ValueError, match=r"returns 'result/value/position' of shape \(\)"):
        trainer.predict(lambda w, x: {"position": w}, state, np.ones(4))
    assert trainer.predict(lambda w, x: (w * x).cumsum() - x.mean(), state, np.arange(3.0)).tolist() == [-1, 0, 2]
    with pytest.raises(TypeError, match=r"predict\(fn, state, batch\)"):
        trainer.predict(state, jnp.multiply, np.ones(4))


def test_a_function_may_have_keywords_bound_hold_arrays_or_give_keys():
    trainer = jd.distribute(lambda w, x: w * x, synced(SGD), plan_of(data=2))
    state, x = trainer.init(1.0, frozen=3.0), np.ones(2)
    bound = functools.partial(lambda w, x, frozen: frozen * x, frozen=5.0)
    holding = eqx.Partial(lambda scale, w, x: scale * x, jnp.array(5.0))
    assert [trainer.predict(fn, state, x).tolist() for fn in (bound, holding)] == [[5, 5]] * 2
    keys = trainer.predict(lambda w, x: jax.vmap(jax.random.key)(x), state, next(trainer.feed([np.arange(3)])))
    assert keys[2] == jax.random.key(2) and len(keys) == 3
