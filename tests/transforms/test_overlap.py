"""Overlapped rounds: each step averages one stripe as it stood before the step, and keeps the step's own update."""

import chex
import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist import averaging, compression
from jaxdist._training import programs
from tests.models import assert_close, mlp, mlp_batches, mlp_params, plan_of, random_like, train
from tests.transforms.contexts import checked, trajectory, vmapped
from tests.transforms.test_average import STRATEGIES


def simulate(weigh, outer_step, every, updates, batch_weight, compute_time, participating):
    """Each worker's vector after each step. Entry i belongs to stripe `i % every`."""
    workers, steps, size = updates.shape
    model, own, path = np.ones(size), np.ones((workers, size)), []
    data, time, memories = np.zeros((every, workers)), np.zeros((every, workers)), [{} for _ in range(every)]
    for t in range(steps):
        turn, stripe = t % every, slice(t % every, None, every)
        weights = weigh(data[turn], time[turn]) * (data[turn] > 0) * participating[:, t]
        if weights.any():
            model[stripe] -= outer_step(model[stripe] - np.average(own[:, stripe], 0, weights), memories[turn])
        own[:, stripe], data[turn], time[turn] = model[stripe], 0, 0
        own, data, time = own + updates[:, t], data + batch_weight[:, t], time + compute_time[:, t]
        path.append(own.copy())
    return np.stack(path, 1)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("mapped", "every"), [(checked, 3), (vmapped, 1), (vmapped, 4)])
@pytest.mark.parametrize("name", STRATEGIES)
def test_against_a_numpy_simulation(name, mapped, every):
    rng, (strategy, *oracle) = np.random.default_rng([every, *name.encode()]), STRATEGIES[name]
    updates = random_like(np.empty((4, 10, 7)))
    keywords = {
        "batch_weight": rng.integers(0, 4, (4, 10)),
        "compute_time": rng.uniform(0.1, 2, (4, 10)),
        "participating": rng.random((4, 10)) < 0.7,
    }
    tx = jd.average_parameters(strategy(4), every=every, overlap=True)
    path, _ = mapped(trajectory(tx, np.ones(7, np.float32)))(updates, keywords)
    assert_close(path, simulate(*oracle, every, updates, **keywords), 1e-4)


@pytest.mark.parametrize("compress", [None, compression.int8(), compression.top_k(0.5), compression.power_sgd(1)])
def test_every_value_is_averaged_and_what_compression_loses_is_sent_later(compress):
    params = {"matrix": np.zeros((24, 10), "float32"), "odd": np.zeros((5, 3), "float32"), "scalar": np.float32(0)}
    first = random_like(jax.tree.map(lambda x: np.empty((4, 1, *x.shape)), params))
    updates = jax.tree.map(lambda x: np.concatenate([x, np.zeros((4, 200, *x.shape[2:]), "float32")], 1), first)
    path, _ = checked(trajectory(jd.average_parameters(every=4, overlap=True, compress=compress), params))(updates)
    means = jax.tree.map(lambda x: np.broadcast_to(x.mean((0, 1)), x[:, 0].shape), first)
    assert_close(jax.tree.map(lambda x: x[:, -1 if compress else 4], path), means, 1e-3)
    if compress is None:
        agree = sum(np.isclose(x, x[0], atol=1e-6).all(0).reshape(201, -1).sum(1) for x in jax.tree.leaves(path))
        assert np.abs(np.diff(agree[:5]) - 256 / 4).max() <= 3


def trainer_for(**sizes):
    link = jd.average_parameters(averaging.diloco(), every=3, overlap=True, compress=compression.int8())
    return jd.distribute(mlp, optax.chain(optax.adam(0.01), link), plan_of(**sizes))


def test_a_checkpoint_in_mid_round_resumes_bit_for_bit(tmp_path):
    trainer, batches = trainer_for(data=2, fsdp=2), mlp_batches(8)
    state, _ = train(trainer, mlp_params(), batches[:4])
    with jd.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        checkpoints.wait()
        resumed = checkpoints.restore(trainer.init(mlp_params()))
    for batch in batches[4:]:
        state, resumed = (trainer.step(x, batch)[0] for x in (state, resumed))
    chex.assert_trees_all_equal((resumed.params, resumed.opt_state), (state.params, state.opt_state))
    assert "no round was checked" in str(jd.verify(trainer, mlp_params(), batches[0]))


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize(
    "sizes", [{"data": 2, "fsdp": 2}, {"data": 4}, {"data": 2, "replicas": 4}, {"data": 2, "model": 2}], ids=str
)
@pytest.mark.parametrize(
    "options",
    [
        {"compress": compression.int8()},
        {"compress": compression.top_k(0.5)},
        {"compress": compression.power_sgd(1)},
        {"strategy": averaging.median()},
        {},
    ],
    ids=["int8", "top_k", "power_sgd", "median", "exact"],
)
def test_the_hints_for_a_gpu_change_no_number(monkeypatch, options, sizes):
    def trained():
        link = jd.average_parameters(every=2, overlap=True, **options)
        trainer = jd.distribute(mlp, optax.chain(optax.sgd(0.1), link), plan_of(**sizes))
        state, _ = train(trainer, mlp_params(), mlp_batches(5))
        return state.params, "force_delay_async" in trainer.lower(state, mlp_batches(1)[0]).as_text()

    with monkeypatch.context() as patch:
        patch.setattr(programs, "options_for_overlap", lambda mesh: {"xla_cpu_enable_fast_math": False})
        params, is_hinted = trained()
    monkeypatch.setattr(programs, "options_for_overlap", lambda mesh: {})
    assert is_hinted or "replicas" in sizes  # There, XLA writes the all-gathers itself.
    assert_close(params, trained()[0])


def test_nothing_is_lost_when_the_number_of_replicas_changes(tmp_path):
    link = jd.average_parameters(every=3, overlap=True, compress=compression.top_k(0.5))
    tx, x = optax.chain(optax.sgd(1.0), link), random_like(np.empty((4, 4, 12)))
    four, two = (jd.distribute(lambda w, x: x @ w, tx, plan_of(data=size)) for size in (4, 2))
    with jd.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(train(four, np.zeros(12, "float32"), x)[0])
        checkpoints.wait()
        with pytest.warns(UserWarning, match="They were merged"):
            state = checkpoints.restore(two.init(np.zeros(12, "float32")))
    for _ in range(12):
        state, _ = two.step(state, np.zeros((4, 12), "float32"))
    assert_close(state.params, np.tile(-x.mean(1).sum(0), (2, 1)))


def test_an_integer_leaf_stays_although_the_optimizer_gives_it_a_float_update():
    tx = optax.chain(optax.sgd(1.0), jd.average_parameters(every=2, overlap=True))
    trainer = jd.distribute(lambda params, x: (x * params["w"][params["order"]]).sum(1), tx, plan_of(data=2))
    state, _ = train(trainer, {"w": np.zeros(2, "float32"), "order": np.array([1, 0])}, [np.float32([[1, 2]] * 2)] * 2)
    assert_close(trainer.params(state), {"w": np.array([-4, -2]), "order": np.array([1, 0])})


@pytest.mark.parametrize("options", [{"start": 2}, {"fragments": 2}])
def test_what_does_not_go_with_it_is_refused(options):
    with pytest.raises(ValueError, match=f"every=4.*cannot have {next(iter(options))}=2"):
        jd.average_parameters(every=4, overlap=True, **options)
