"""`feed` and whole passes in one process. `tests/processes/test_feeding.py` has several."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import (
    EMBED,
    assert_close,
    block,
    embed,
    mlp,
    mlp_batches,
    mlp_params,
    one_device,
    plan_of,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)

SGD = optax.sgd(0.1, momentum=0.9)


def joined(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def per_token_head(params, x, batch):
    logits = EMBED.apply({"params": params["embed"]}, x, method="attend")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return jd.Loss(losses, batch["mask"], {"logit": logits.mean(-1), "tokens": jd.Sum(batch["mask"].sum())})


@pytest.mark.exhaustive
@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("options", "accumulate"), [({"data": 2, "fsdp": 2, "model": 2}, 1), ({"data": 2, "stage": 2}, 3)], ids=str
)
def test_a_loss_for_each_token_is_exact_on_ragged_batches(options, accumulate):
    batches = [*token_batches(1, 13), *token_batches(1, 5)]
    loss_fn, params = jd.staged_loss(embed, block, per_token_head), transformer_params()
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**options), accumulate=accumulate)
    state, history = train(trainer, params, trainer.feed(batches))
    expected, expected_history = one_device(transformer, SGD, params, batches)
    assert_close(trainer.params(state), expected)
    assert_close([{name: metrics[name] for name in ("loss", "logit")} for metrics in history], expected_history)
    assert [metrics["tokens"] for metrics in history] == [batch["mask"].sum() for batch in batches]


@pytest.mark.parametrize("weight", [None, np.arange(4.0), np.arange(12.0).reshape(4, 3)], ids=np.shape)
@pytest.mark.parametrize("per_token", [False, True])
def test_values_and_weights_may_each_be_per_example_or_per_token(weight, per_token):
    values = np.arange(12.0).reshape(4, 3) ** 2

    def loss_fn(w, batch):
        return jd.Loss(w * (batch["values"] if per_token else batch["values"].mean(1)), batch["weight"])

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=3))
    metrics = trainer.evaluate(trainer.init(1.0), {"values": values, "weight": weight})
    entries = values if per_token else np.broadcast_to(values.mean(1, keepdims=True), (4, 3))
    weights = np.broadcast_to(np.ones(4) if weight is None else weight.T, (3, 4)).T
    assert_close(metrics["loss"], np.average(entries, weights=weights))


def test_a_pass_gives_the_metrics_of_all_its_examples():
    batches = [*mlp_batches(2, 8), *mlp_batches(1, 0), *mlp_batches(1, 7), *mlp_batches(1, 3)]
    trainer = jd.distribute(mlp, synced(SGD), plan_of(data=4))
    state, feed = trainer.init(mlp_params()), trainer.feed(batches)
    assert_close(trainer.evaluate(state, feed), {"loss": mlp(mlp_params(), joined(batches)).mean(), "weight": 26})
    with pytest.raises(ValueError, match="serves for one pass"):
        trainer.evaluate(state, feed)
    assert trainer.evaluate(state, itertools.islice(trainer.feed(batches), 3))["weight"] == 23
    assert [len(batch) for batch in trainer.feed(batches)] == [8, 8, 7, 3]


def test_a_pass_counts_beyond_32_bits():
    trainer = jd.distribute(lambda w, x: jd.Loss(w * x, metrics={"n": jd.Sum(x.sum())}), synced(SGD), plan_of())
    assert trainer.evaluate(trainer.init(1.0), trainer.feed([np.array([2**30 + 1])] * 5))["n"] == 5 * (2**30 + 1)


def test_a_scalar_loss_takes_a_short_batch_unless_its_microbatches_are_independent():
    trainer = jd.distribute(lambda w, x: jnp.log(w * x).mean(), synced(SGD), plan_of(data=4))
    _, whole, in_part = trainer.feed(np.arange(1.0, n + 1) for n in (8, 6, 5))
    state, metrics = trainer.step(trainer.init(1.0), in_part)
    assert_close((metrics["loss"], metrics["weight"], state.params), (np.log(120) / 5, 5, 0.9))

    trainer = dataclasses.replace(trainer, independent_microbatches=True)
    state, metrics = trainer.step(trainer.init(1.0), whole)
    assert_close((metrics["loss"], metrics["weight"], state.params), (np.log(720) / 6, 6, 0.9))
    with pytest.raises(ValueError, match=r"5 examples does not fill data=4.*scalar 'loss'.*per token"):
        trainer.step(state, in_part)
    assert not state.params.is_deleted()


def test_nothing_is_read_ahead_and_a_buffer_may_be_refilled():
    buffer, position = np.zeros(3, np.float32), [0]

    def loader():
        for position[0] in range(1, 4):
            buffer[:] = position[0]
            yield buffer

    trainer = jd.distribute(lambda w, x: w * x, synced(SGD), plan_of(data=3))
    fed = [(batch, position[0]) for batch in trainer.feed(loader())]
    assert [(trainer.evaluate(trainer.init(1.0), batch)["loss"], at) for batch, at in fed] == [(1, 1), (2, 2), (3, 3)]


def test_a_batch_may_be_a_list_of_another_librarys_tensors():
    class Tensor:
        shape = (4,)

        def __array__(self, dtype=None, copy=None):
            return np.arange(4, dtype=np.int64)

    trainer = jd.distribute(lambda w, batch: w * batch[0] * batch[1], synced(SGD), plan_of(data=2))
    assert trainer.evaluate(trainer.init(1.0), trainer.feed([[Tensor(), Tensor()]]))["loss"] == 3.5


def test_a_loaders_error_reaches_the_caller_and_ends_the_feed():
    feed = jd.distribute(mlp, synced(SGD), plan_of()).feed(np.ones(4 // n) for n in (1, 0, 1))
    assert len(next(feed)) == 4
    with pytest.raises(ZeroDivisionError):
        next(feed)
    assert list(feed) == []


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ({"x": np.ones(4)}, TypeError, r"got a dict. For one batch, pass \[batch\]"),
        (np.ones((4, 4)), TypeError, "got a ndarray"),
        (lambda: [], TypeError, "got a function"),
        ([{"x": np.ones(2), "name": np.array(["a", "b"])}], TypeError, "batch/name has dtype <U1"),
    ],
)
def test_what_cannot_be_fed_is_named(batches, error, message):
    with pytest.raises(error, match=message):
        list(jd.distribute(mlp, synced(SGD), plan_of()).feed(batches))


def test_a_step_refuses_a_whole_feed():
    trainer = jd.distribute(mlp, synced(SGD), plan_of())
    with pytest.raises(TypeError, match="takes one batch"):
        trainer.step(None, trainer.feed([]))
