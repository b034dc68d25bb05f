"""The default memory limit leaves room for a GPU's libraries, and for the program's other arrays."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._training.memory_limit import Limit
from tests.models import plan_of, synced

GIB = 2**30


@pytest.mark.parametrize(
    ("version", "environment", "devices", "pool", "free"),
    [
        ((0, 12, 1), {}, 1, 80, 79),
        ((0, 12, 1), {}, 8, 80, 77),
        ((0, 10, 2), {}, 8, 60, 60),
        ((0, 12, 1), {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 8, 60, 60),
        ((0, 12, 1), {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}, 8, 60, 60),
        ((0, 12, 1), {"XLA_CLIENT_MEM_FRACTION": ".9"}, 8, 72, 72),
        ((0, 10, 2), {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.99"}, 8, 79.2, 77),
        ((0, 12, 1), {"XLA_CLIENT_MEM_FRACTION": "4"}, 1, 320, 320),
    ],
)
def test_what_is_free_on_a_card_of_80_gib(monkeypatch, version, environment, devices, pool, free):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr("os.environ", environment)
    card = types.SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: {"bytes_limit": pool * GIB})
    assert Limit.by_default([card] * devices) == pytest.approx((0.95 * free * GIB, free * GIB, pool * GIB))


@pytest.mark.cpu_only
@pytest.mark.optimized
@pytest.mark.exhaustive
def test_other_arrays_make_the_step_save_memory_but_its_own_do_not(monkeypatch):
    def loss_fn(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T).mean()

    def new_trainer():
        return jd.distribute(loss_fn, synced(optax.adam(0.1)), plan_of(data=1))

    def hold(others):
        stats = {"bytes_limit": 1.06 * needed, "bytes_in_use": own + others}
        monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: stats)

    batch, trainer = np.ones((1024, 16), "float32"), new_trainer()
    state = trainer.init(np.ones((16, 256), "float32"))
    needed, own = trainer.report(state, batch).memory_bytes, sum(x.nbytes for x in jax.tree.leaves(state))

    hold(others=0)
    trainer = new_trainer()
    assert trainer.report(state, batch).fit is None
    hold(others=0.3 * needed)  # A second model has been loaded since that report.
    state, _ = trainer.step(state, batch)
    assert trainer.report(state, batch).memory_bytes <= 0.95 * (1.06 - 0.3) * needed

    hold(others=1.05 * needed)
    with pytest.warns(UserWarning, match="The step may run out of memory.*your other arrays"):
        new_trainer().step(state, batch)
