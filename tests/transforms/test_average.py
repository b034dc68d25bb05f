import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist import averaging
from tests.models import assert_close, random_like
from tests.transforms.contexts import checked, every_context, once, trajectory, vmapped


def heavy_ball(rate, momentum, nesterov):
    def step(change, memory):
        memory["v"] = momentum * memory.get("v", 0) + change
        return rate * (change + momentum * memory["v"] if nesterov else memory["v"])

    return step


def adam(change, memory):
    t = memory["t"] = memory.get("t", 0) + 1
    m = memory["m"] = 0.9 * memory.get("m", 0) + 0.1 * change
    v = memory["v"] = 0.99 * memory.get("v", 0) + 0.01 * change**2
    return 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-2)


PLAIN = heavy_ball(1, 0, False)
STRATEGIES = {  # the strategy for n workers, and in NumPy its weights and its outer step
    "arithmetic": (lambda n: averaging.arithmetic(), lambda data, time: 1, PLAIN),
    "by data": (lambda n: averaging.weighted_by_data(), lambda data, time: data, PLAIN),
    "by sizes": (lambda n: averaging.weighted_by_data(range(n)), lambda data, time: np.arange(len(data)), PLAIN),
    "by time": (lambda n: averaging.weighted_by_time(), lambda data, time: time, PLAIN),
    "federated": (lambda n: averaging.federated(), lambda data, time: data, PLAIN),
    "momentum": (lambda n: averaging.momentum(0.5), lambda data, time: 1, heavy_ball(1, 0.5, False)),
    "ema": (lambda n: averaging.ema(0.75), lambda data, time: 1, heavy_ball(0.25, 0, False)),
    "diloco": (lambda n: averaging.diloco(), lambda data, time: 1, heavy_ball(0.7, 0.9, True)),
    "outer": (
        lambda n: averaging.outer(optax.adam(0.1, b2=0.99, eps=1e-2), weights=averaging.weighted_by_time()),
        lambda data, time: time,
        adam,
    ),
    "a ninth": (lambda n: averaging.Strategy(lambda this: this.data**2), lambda data, time: data**2, PLAIN),
}


def simulate(weigh, outer_step, every, start, updates, batch_weight, compute_time, participating):
    """Each worker's parameters after each step."""
    workers, steps, size = updates.shape
    model, own, data, time, memory, path = np.ones(size), np.ones((workers, size)), 0, 0, {}, []
    for t in range(steps):
        own, data, time = own + updates[:, t], data + batch_weight[:, t], time + compute_time[:, t]
        if t < start or (t + 1 - start) % every == 0:
            weights = weigh(data, time) * (data > 0) * participating[:, t]
            if weights.any():
                model = model - outer_step(model - np.average(own, 0, weights), memory)
            own, data, time = np.tile(model, (workers, 1)), 0, 0
        path.append(own)
    return np.stack(path, 1)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", STRATEGIES)
def test_against_a_numpy_simulation(name, seed):
    rng, (strategy, *oracle) = np.random.default_rng([seed, *name.encode()]), STRATEGIES[name]
    workers, every, start = (int(rng.integers(*bounds)) for bounds in ((2, 9), (1, 5), (0, 4)))
    updates = random_like(np.empty((workers, 10, 3)), seed=seed)
    keywords = {
        "batch_weight": rng.integers(0, 4, (workers, 10)),
        "compute_time": rng.uniform(0.1, 2, (workers, 10)),
        "participating": rng.random((workers, 10)) < 0.7,
    }
    tx = jd.average_parameters(strategy(workers), every=every, start=start)
    path, _ = (checked if seed else vmapped)(trajectory(tx, np.ones(3, np.float32)), workers)(updates, keywords)
    assert_close(path, simulate(*oracle, every, start, updates, **keywords))


@every_context
def test_workers_without_weight_add_nothing(mapped):
    run = mapped(trajectory(jd.average_parameters(averaging.weighted_by_data()), 1.0), 2)
    for updates, weights, expected in ([1, 5], [1, 3], 5), ([1, 5], [0, 0], 1), ([np.nan, 5], [0, 3], 6):
        path, _ = run(np.float32(updates)[:, None], {"batch_weight": np.array(weights)[:, None]})
        np.testing.assert_array_equal(path, expected)


def test_diloco_by_hand():
    path, _ = checked(trajectory(jd.average_parameters(averaging.diloco()), 1.0), 2)(
        np.float32([[-0.2, -0.3], [-0.4, -0.3]])
    )
    assert_close(path, np.array([[0.601, 0.0319]] * 2))


def test_the_global_model_is_a_copy_that_survives_donation():
    tx, params = jd.average_parameters(averaging.diloco(), every=5, axis_name=None), jnp.array([1.0, 2.0])
    _, state = jax.jit(lambda p, s: tx.update(p, s, p), donate_argnums=(0, 1))(params, tx.init(params))
    assert state.global_params.tolist() == [1, 2]


def test_small_outer_steps_are_not_lost_in_bfloat16():
    tx = jd.average_parameters(averaging.ema(0.999))
    _, state = vmapped(trajectory(tx, jnp.bfloat16(1)))(np.ones((4, 10), jnp.bfloat16))
    np.testing.assert_allclose(state.global_params, 1.01, atol=1e-4)


def test_fragments_take_turns_with_equal_shares_of_stacked_layers():
    params = {"bias": np.zeros(8, np.float32), "layers": np.zeros((32, 5), np.float32)}
    updates = random_like({"bias": np.empty((2, 8, 8)), "layers": np.empty((2, 8, 32, 5))})
    path, _ = checked(trajectory(jd.average_parameters(every=4, fragments=4), params), 2)(updates)
    flat, steps = (np.concatenate([np.reshape(x, (2, 8, -1)) for x in tree.values()], -1) for tree in (path, updates))
    agreed = np.isclose(flat[0], flat[1], atol=1e-6, rtol=0)
    assert (abs(agreed.sum(1) - 168 / 4) <= 5).all()
    assert (agreed[:4].sum(0) == 1).all()
    np.testing.assert_array_equal(agreed[:4], agreed[4:])
    assert_close(flat[0][agreed], steps.mean(0).cumsum(0)[agreed])


def test_two_levels_of_averaging():
    tx = optax.chain(
        jd.average_parameters(every=2, axis_name="near"), jd.average_parameters(every=4, axis_name=("data", "near"))
    )
    updates = random_like(np.empty((2, 3, 4)))
    path, _ = checked(jax.vmap(trajectory(tx, 0.0), axis_name="near"), 2)(updates)
    assert_close(path[..., 0], updates[..., 0])
    assert_close(path[..., 1], np.tile(updates[..., :2].sum(-1).mean(1, keepdims=True), 3))
    assert_close(path[..., 3], np.full((2, 3), updates.sum(-1).mean()))


@pytest.mark.parametrize(("fraction", "drawn"), [(0.25, 3), (0.01, 1)])
def test_twelve_clients_on_four_devices_agree_on_a_seeded_draw(fraction, drawn):
    def draws(seed):
        tx = jd.average_parameters(averaging.federated(fraction=fraction, seed=seed), axis_name=("data", "client"))
        updates = np.tile(np.eye(12, dtype=np.float32).reshape(4, 3, 1, 12), (1, 1, 5, 1))
        path, _ = checked(jax.vmap(trajectory(tx, np.zeros(12, np.float32)), axis_name="client"))(updates)
        assert_close(path, np.broadcast_to(path[0, 0], path.shape))
        return np.diff(path[0, 0], axis=0, prepend=0)

    shares = draws(0)
    assert_close(np.sort(shares), np.tile([0] * (12 - drawn) + [1 / drawn] * drawn, (5, 1)))
    assert len(np.unique(shares > 0.1, axis=0)) > 1
    assert not np.allclose(shares, draws(1))


def test_an_outer_schedule_counts_rounds():
    tx = jd.average_parameters(averaging.diloco(optax.linear_schedule(1.0, 0.0, 2), 0.0), every=2)
    assert_close(vmapped(trajectory(tx, 0.0))(np.ones((4, 4), np.float32))[0][0], np.array([1, 2, 3, 3]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: jd.average_parameters(every=0), "every=0"),
        (lambda: jd.average_parameters(every=1.5), "every=1.5"),
        (lambda: jd.average_parameters(start=-1), "start=-1"),
        (lambda: jd.average_parameters(fragments=0), "fragments=0"),
        (lambda: averaging.ema(1.0), "decay=1.0"),
        (lambda: averaging.momentum(-0.1), "momentum=-0.1"),
        (lambda: averaging.diloco(momentum=2), "momentum=2"),
        (lambda: averaging.federated(fraction=0), "fraction=0"),
        (lambda: averaging.weighted_by_data([1, -1]), r"sizes=\[1, -1\]"),
        (lambda: vmapped(once(jd.average_parameters(averaging.federated([1, 2])), 0.0))(np.ones(4)), "sizes has 2"),
        (lambda: vmapped(once(jd.average_parameters(averaging.weighted_by_time()), 0.0))(np.ones(4)), "compute_time"),
        (lambda: vmapped(once(jd.average_parameters()))(np.ones(4)), "needs params"),
    ],
)
def test_errors(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_clients_under_vmap_with_states_of_their_own_are_weighted_by_their_sizes():
    sizes = np.float32([[1, 2, 3], [4, 5, 6]])
    tx = jd.average_parameters(averaging.federated(sizes.ravel()), every=2, axis_name=("data", "client"))

    def step(w, state, update):
        update, state = tx.update(update, state, w)
        return w + update, state

    step = checked(jax.vmap(step, axis_name="client"), 2)
    w, updates = np.zeros((2, 3), np.float32), random_like(np.empty((2, 3)))
    w, state = step(w, jax.vmap(jax.vmap(tx.init))(w), updates)
    assert_close(w, updates)
    assert_close(step(w, state, updates)[0], np.full((2, 3), np.average(2 * updates, weights=sizes)))
