"""The median and the trimmed mean agree with NumPy and SciPy, and a client's garbage stays its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxdist as jd
from jaxdist import averaging
from tests.models import assert_close, plan_of, random_like
from tests.transforms.contexts import checked, trajectory, vmapped


def trimmed(fraction):
    return lambda values: stats.trim_mean(values, fraction)


STRATEGIES = {
    "median": (averaging.median(), np.median, 1),
    "nothing trimmed": (averaging.trimmed_mean(0), np.mean, 1),
    "a fifth": (averaging.trimmed_mean(0.2, weights=averaging.weighted_by_data()), trimmed(0.2), 1),
    "an outer step": (averaging.outer(optax.sgd(0.5), weights=averaging.trimmed_mean(0.4)), trimmed(0.4), 0.5),
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("mapped", "workers", "every"), [(checked, 8, 2), (checked, 5, 1), (vmapped, 30, 3)])
@pytest.mark.parametrize("name", STRATEGIES)
def test_against_numpy_with_clients_that_sit_out_or_send_nan(name, mapped, workers, every):
    (strategy, combine, rate), rng = STRATEGIES[name], np.random.default_rng(workers)
    updates = random_like(np.empty((workers, 6, 7)))
    updates[rng.random(updates.shape) < 0.1] = updates[:, 0, 0] = np.nan
    keywords = {"batch_weight": rng.integers(1, 9, (workers, 6)), "participating": rng.random((workers, 6)) < 0.8}
    tx = jd.average_parameters(strategy, every=every)
    path, _ = mapped(trajectory(tx, np.ones(7, np.float32)), workers)(updates, keywords)

    model = np.ones(7)
    for end in range(every, 7, every):
        sent = (model + updates[:, end - every : end].sum(1))[keywords["participating"][:, end - 1]]
        numbers = [column[~np.isnan(column)] for column in sent.T]
        model += rate * np.array([combine(x) - old if len(x) else 0 for x, old in zip(numbers, model, strict=True)])
        assert_close(path[:, end - 1], np.tile(model, (workers, 1)))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e30])
def test_garbage_reaches_neither_the_one_model_nor_a_checkpoints(garbage, overlap, tmp_path):
    def loss_fn(w, x, variables):
        return jd.Loss(((w - x) ** 2).sum(1) / 2, variables=(variables + x.mean(0)) / 2)

    tx = optax.chain(optax.sgd(0.5), jd.average_parameters(averaging.median(), every=2, overlap=overlap))
    trainer, good = jd.distribute(loss_fn, tx, plan_of(data=4, fsdp=2)), np.ones((8, 4), np.float32)
    bad = np.where(np.arange(8)[:, None] < 2, np.float32(garbage), good)
    state = trainer.init(jnp.zeros(4), variables=jnp.zeros(4))
    for done in range(1, 6):
        state, _ = trainer.step(state, bad)
        expected = np.full(4, 1 - 0.5**done)
        assert_close(
            [trainer.params(state), trainer.params(state, host=True), trainer.variables(state)], [expected] * 3
        )
    assert_close(trainer.evaluate(state, good)["loss"], 2 * 0.5**10)
    with jd.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        checkpoints.wait()
        assert_close(checkpoints.restore_params(), expected)
    for _ in range(120):  # Once its data is good, the client finds its way back.
        state, _ = trainer.step(state, good)
    assert_close(state.params, np.ones((4, 4)), 1e-3)


def test_the_first_clients_nan_is_not_handed_to_all_when_their_number_changes(tmp_path):
    tx = optax.chain(optax.sgd(1.0), jd.average_parameters(averaging.median(), every=2))
    four, two = (jd.distribute(lambda w, x: w * x, tx, plan_of(data=size)) for size in (4, 2))
    with jd.Checkpointer(tmp_path) as checkpoints, pytest.warns(UserWarning, match="by their median"):
        checkpoints.save(four.step(four.init(0.0), np.float32([np.nan, -1, -1, -1]))[0])
        state = checkpoints.restore(two.init(0.0))
    assert two.step(state, np.float32([-1, -1]))[0].params.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("made_for", "used"),
    [
        ({}, {"strategy": averaging.median()}),
        ({}, {"overlap": True}),
        ({"overlap": True, "every": 2}, {"overlap": True}),
    ],
)
def test_the_state_of_another_kind_of_round_is_refused(made_for, used):
    x = jnp.ones(4)
    with pytest.raises(ValueError, match=r"its state was made for overlap=.*trainer\.init"):
        jd.average_parameters(axis_name=None, **used).update(x, jd.average_parameters(**made_for).init(x), x)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: averaging.trimmed_mean(0.5), r"fraction=0.5.*median\(\)"),
        (lambda: averaging.Strategy(trim=-0.1), "trim=-0.1"),
        (lambda: jd.average_parameters(averaging.median(), compress=jd.compression.int8()), "Leave compress out"),
    ],
)
def test_errors(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.optimized
def test_the_traffic_is_that_of_a_mean():
    def sent(strategy):
        tx = optax.chain(optax.sgd(1.0), jd.average_parameters(strategy))
        trainer = jd.distribute(lambda w, x: x @ w, tx, plan_of(data=8))
        return trainer.report(
            trainer.init(jnp.zeros(2**14)), jax.ShapeDtypeStruct((8, 2**14), "float32")
        ).bytes_per_step

    assert sent(averaging.median()) == pytest.approx(sent(averaging.arithmetic()), 0.01)
