"""`PerExample` metrics come back in the batch's order and without padding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, plan_of, random_like, synced

PARAMS = random_like({"in": np.empty((3, 8)), "layers": np.empty((2, 8, 8))}, 0.5)
SYNC, LOCAL = synced(optax.sgd(0.1)), optax.chain(optax.sgd(0.1), jd.average_parameters(every=2))


def rows_of(params, x):
    hidden = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x @ params["in"], params["layers"])[0]
    return {"hidden": hidden, "is_up": hidden.sum((1, 2)) > 0, "id": x[:, 0, 0].astype(jnp.int8)}


def loss_fn(params, x):
    rows = rows_of(params, x)
    return jd.Loss((rows["hidden"] ** 2).mean((1, 2)), metrics={"rows": jd.PerExample(rows)})


def batch_of(size):
    x = random_like(np.empty((size, 4, 3)), seed=size)
    x[:, 0, 0] = np.arange(size)
    return x


def assert_rows(metrics, x):
    expected = rows_of(PARAMS, x)
    assert_close(metrics["rows"], expected)
    assert jax.tree.map(jnp.result_type, metrics["rows"]) == jax.tree.map(jnp.result_type, expected)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("size", [16, 11])
@pytest.mark.parametrize(
    ("sizes", "tx", "options"),
    [
        ({"data": 4}, SYNC, {}),
        ({"data": 2, "fsdp": 2, "model": 2}, SYNC, {"accumulate": 2}),
        ({"data": 2, "sequence": 2, "token_dim": 1}, SYNC, {}),
        ({"data": 2, "stage": 2, "fsdp": 2}, SYNC, {}),
        ({"data": 2, "stage": 2, "microbatches": 2}, SYNC, {"independent_microbatches": True}),
        ({"data": 2}, SYNC, {"independent_microbatches": True, "accumulate": 3}),
        ({"data": 4}, LOCAL, {}),
        ({"data": 2}, LOCAL, {"accumulate": 2}),
        ({"data": 2, "replicas": 5}, LOCAL, {}),
    ],
    ids=lambda x: str(x) if isinstance(x, dict) else "",
)
def test_under_every_plan(sizes, tx, options, size):
    trainer, x = jd.distribute(loss_fn, tx, plan_of(**sizes), **options), batch_of(size)
    state = trainer.init(PARAMS, batch=x)
    assert_rows(trainer.evaluate(state, x), x)
    assert_rows(trainer.step(state, x)[1], x)


@pytest.mark.parametrize("tx", [SYNC, LOCAL])
def test_from_a_feed_and_from_replicas_that_sit_out(tx):
    trainer, batches = jd.distribute(loss_fn, tx, plan_of(data=4)), [batch_of(8), batch_of(5)]
    state = trainer.init(PARAMS)
    assert_rows(trainer.evaluate(state, trainer.feed(batches)), np.concatenate(batches))
    *_, short = trainer.feed(batches)
    assert_rows(trainer.step(state, short, per_replica={"participating": [False, True, True, True]})[1], batches[1])


def test_it_does_not_change_how_the_batch_is_split_or_spread_a_nan():
    trainer, x = jd.distribute(loss_fn, SYNC, plan_of(data=4)), batch_of(7)
    assert "4 parts of the examples in one pass" in trainer.report(trainer.init(PARAMS), x).way
    x[6, :, 1] = np.nan
    hidden = trainer.step(trainer.init(PARAMS), x)[1]["rows"]["hidden"]
    assert np.isnan(hidden).any((1, 2)).tolist() == [False] * 6 + [True]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda x: x.mean(), r"'m' has shape \(\), but a PerExample must have one row for each of the 8"),
        (lambda x: jax.random.split(jax.random.key(0), len(x)), "'m' holds random keys.*key_data"),
        (lambda x: x, r"'m' has shape \(8, 3\) in one batch and \(8, 5\) in another.*Pad"),
    ],
)
def test_what_cannot_be_joined_into_rows_is_refused(metric, message):
    trainer = jd.distribute(lambda w, x: jd.Loss((w * x).sum(1), metrics={"m": jd.PerExample(metric(x))}), SYNC)
    with pytest.raises(ValueError, match=message):
        trainer.evaluate(trainer.init(1.0), trainer.feed([np.ones((8, 3)), np.ones((8, 5))]))
