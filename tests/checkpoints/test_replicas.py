"""Opening a checkpoint with another number of replicas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._checkpoints import replicas
from tests.checkpoints.states import bits, reopen, state_of

NAMES = [f"params/{name}" for name in ("w", "half", "same", "count", "key", "empty")]


def drifted(n):
    """Replica i holds w = i + 1."""
    params = {
        "w": np.arange(1, n + 1, dtype=np.float32)[:, None].repeat(2, 1),
        "half": np.array([60000, 40000, 60000, 40000][:n], np.float16),
        "same": np.full(n, 0.1, np.float32),
        "count": np.full(n, 2**24 + 1, np.int32),
        "key": jax.vmap(jax.random.key)(jnp.arange(7, 7 + n)),
        "empty": np.zeros((n, 0), np.float32),
    }
    return state_of(params, data=n, per_replica=NAMES, opt_state=jd.no_sync().init(params))


def alone(state, **keywords):
    return state_of(jax.tree.map(lambda x: x[0], state.params), **keywords)


def trainer_for(tx, data):
    return jd.distribute(lambda w, x: (w * x).mean(), tx, jd.data_parallel(devices=jax.devices()[:data]))


@pytest.mark.parametrize("now", [1, 2, 4])
def test_replicas_are_merged_with_a_warning(tmp_path, monkeypatch, now):
    monkeypatch.setattr(replicas, "_MERGED_AT_ONCE", 12)
    like = drifted(now) if now > 1 else alone(drifted(1))
    with pytest.warns(UserWarning, match=f"step 1 has 3 replicas.*the plan has {now}.*merged in params/"):
        restored = reopen(tmp_path, drifted(3), like)
    one = {
        "w": np.float32([2, 2]),
        "half": np.float16(160000 / 3),
        "same": np.float32(0.1),
        "count": np.int32(2**24 + 1),
        "key": jax.random.key(7),
        "empty": np.float32([]),
    }
    assert bits(restored.params) == bits(jax.tree.map(lambda x: jnp.stack([x] * now), one) if now > 1 else one)
    assert bits(jd.Checkpointer(tmp_path).restore_params()) == bits(one)
    assert restored.per_replica == like.per_replica
    assert restored.params["w"].sharding.is_equivalent_to(like.params["w"].sharding, like.params["w"].ndim)


def test_what_was_saved_per_replica_stays_so_though_like_has_it_once(tmp_path):
    state = drifted(2)
    restored = reopen(tmp_path, state, alone(state, data=2, opt_state=state.opt_state))
    assert (bits(restored), restored.per_replica) == (bits(state), state.per_replica)
    assert restored.params["w"].sharding.shard_shape((2, 2)) == (1, 2)


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_was_saved_once_is_copied_to_every_replica(tmp_path):
    restored = reopen(tmp_path, alone(drifted(1)), drifted(4))
    assert restored.params["w"].tolist() == [[1, 1]] * 4


def test_a_chain_that_keeps_replicas_equal_gets_equal_ones(tmp_path):
    ensemble, together = (trainer_for(optax.chain(sync, optax.sgd(1.0)), 2) for sync in (jd.no_sync(), jd.all_reduce()))
    state, _ = ensemble.step(ensemble.init(jnp.zeros(())), np.float32([1, 3]))
    with pytest.warns(UserWarning, match="this chain keeps its replicas equal"):
        assert reopen(tmp_path, state, together.init(jnp.zeros(()))).params.tolist() == -2


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_parameter_server_keeps_the_state_of_its_root(tmp_path):
    def server(root, data):
        tx = optax.chain(jd.reduce_to_root(root=root), optax.sgd(1.0, momentum=0.5), jd.broadcast(root=root))
        return trainer_for(tx, data)

    x, first = np.float32([1, 2, 3, 4]), server(2, 4)
    state, _ = first.step(first.init(jnp.zeros(())), x)
    for second in server(1, 2), server(0, 4):
        resumed, _ = second.step(reopen(tmp_path, state, second.init(jnp.zeros(()))), x)
        assert second.params(resumed) == -2.5 - (2.5 + 0.5 * 2.5)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 4), (1, 2)])
@pytest.mark.filterwarnings("ignore:The checkpoint of step 1 has 2 replicas")
def test_an_open_accumulation_window_keeps_its_weighted_mean(tmp_path, before, after):
    def loss(w, x):  # A zero is padding.
        return jd.Loss(w * x.sum() / jnp.maximum((x > 0).sum(), 1), weight=(x > 0).sum())

    tx = jd.accumulate(optax.chain(jd.all_reduce(), optax.sgd(1.0)), 2)
    first, second = (jd.distribute(loss, tx, jd.data_parallel(devices=jax.devices()[:n])) for n in (before, after))
    state, _ = first.step(first.init(jnp.zeros(())), np.float32([9, 0, 0, 0, 1, 1, 1, 0]))
    state, _ = second.step(reopen(tmp_path, state, second.init(jnp.zeros(()))), np.full(8, 6, np.float32))
    np.testing.assert_allclose(second.params(state), -(9 + 3 + 8 * 6) / 12, rtol=1e-6)


def test_what_a_compressor_still_owes_survives_a_merge(tmp_path):
    tx = optax.chain(jd.all_reduce(compress=jd.compression.top_k(0.5)), optax.sgd(2.0))
    first, second = trainer_for(tx, 2), trainer_for(tx, 4)
    state, _ = first.step(first.init(jnp.zeros(2)), np.float32([[8, 1], [8, 3]]))
    assert first.params(state).tolist() == [-8, 0]
    with pytest.warns(UserWarning, match="merged in opt_state/0/residual"):
        state = reopen(tmp_path, state, second.init(jnp.zeros(2)))
    state, _ = second.step(state, np.zeros((4, 2), np.float32))
    assert second.params(state).tolist() == [-8, -2]
