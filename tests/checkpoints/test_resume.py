"""A resumed run against one that was never interrupted."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jaxdist as jd
from tests.checkpoints.states import bits, reopen

W = np.random.default_rng(0).standard_normal((8, 4), np.float32)


def batch(step):
    return np.random.default_rng(step).standard_normal((16, 8), np.float32)


def run(trainer, state, until):
    for step in range(int(state.step), until):
        state, _ = trainer.step(state, batch(step))
    return state


def noisy_loss(params, x, key, variables, frozen):
    y = (x + jax.random.normal(key, x.shape)) @ (params["w"] + frozen["w"])
    return jd.Loss((y**2).mean(), variables={"mean": 0.9 * variables["mean"] + 0.1 * y.mean(0)})


def start(trainer, seed):
    extras = {"variables": {"mean": jnp.zeros(4)}, "frozen": {"w": W * seed}}
    return trainer.init({"w": W + seed}, key=jax.random.key(seed), **extras)


def test_resuming_between_rounds_is_bit_for_bit(tmp_path):
    meet = jd.average_parameters(jd.averaging.diloco(), start=4, every=3, compress=jd.compression.int8())
    trainer = jd.distribute(noisy_loss, optax.chain(optax.adam(0.1), meet), jd.hybrid_parallel(data=4, fsdp=2))
    state = run(trainer, start(trainer, 1), 5)
    resumed = reopen(tmp_path, state, start(trainer, 2))
    assert bits(resumed) == bits(state)
    inference = jd.Checkpointer(tmp_path)
    np.testing.assert_allclose(inference.restore_params()["w"], trainer.params(state)["w"], rtol=1e-6)
    np.testing.assert_allclose(inference.restore_variables()["mean"], trainer.variables(state)["mean"], rtol=1e-6)

    rounds = []
    for step in range(6, 11):
        resumed = run(trainer, resumed, step)
        rounds += [step] * bool(np.ptp(resumed.params["w"], axis=0).max() < 1e-5)
    assert rounds == [7, 10]
    assert bits(resumed) == bits(run(trainer, state, 10))


def test_resuming_within_a_window_keeps_the_window_and_the_loss_scale(tmp_path):
    tx = jd.accumulate(optax.chain(jd.all_reduce(compress=jd.compression.power_sgd(1)), optax.adam(0.1)), 3)
    plan = jd.data_parallel(devices=jax.devices()[:2])
    trainer = jd.distribute(
        noisy_loss, jd.loss_scaled(tx, initial_scale=4, growth_interval=3), plan, precision="float16"
    )
    state = run(trainer, start(trainer, 1), 7)
    like = start(trainer, 2)
    assert (jd.loss_scale(like.opt_state), jd.loss_scale(state.opt_state)) == (4, 16)
    assert optax.tree.get(state.opt_state, "position") == 1
    resumed = reopen(tmp_path, state, like)
    assert bits(run(trainer, resumed, 12)) == bits(run(trainer, state, 12))


def test_a_checkpoint_opens_under_any_plan_schedule_and_device_count(tmp_path):
    loss = jd.staged_loss(
        lambda params, x: x @ params["w"], lambda w, h: jnp.tanh(h @ w), lambda params, h, x: (h**2).mean()
    )
    params = {"w": W, "blocks": np.random.default_rng(1).standard_normal((4, 4, 4), np.float32)}
    tx = optax.chain(jd.all_reduce(), optax.adam(0.1))

    def under(devices, **plan):
        return jd.distribute(loss, tx, jd.hybrid_parallel(**plan, devices=jax.devices()[:devices]))

    first = under(4, fsdp=4)
    state = run(first, first.init(params, key=jax.random.key(3)), 2)
    for trainer in (
        under(1),
        under(2, model=2, rules=[("w", P(None, "model"))]),
        under(8, data=2, stage=2, fsdp=2, schedule="gpipe"),
        under(2, stage=2, schedule="interleaved", chunks=2),
    ):
        like = trainer.init(jax.eval_shape(lambda: params))
        restored = reopen(tmp_path, state, like)
        assert bits(restored) == bits(state)
        for x, y in zip(jax.tree.leaves(restored), jax.tree.leaves(like), strict=True):
            assert x.sharding.is_equivalent_to(y.sharding, y.ndim)
    moved, unbroken = trainer.params(run(trainer, restored, 3)), first.params(run(first, state, 3))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), moved, unbroken)
