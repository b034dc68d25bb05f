import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, synced
from tests.transforms.contexts import checked, every_context, trajectory


@every_context
def test_all_skip_together_and_no_schedule_advances(mapped):
    tx = jd.loss_scaled(synced(optax.sgd(optax.linear_schedule(1.0, 0.0, 2))), initial_scale=1024)
    grads = np.float32([[1024, 512], [np.inf, 512], [1024, 512], [1024, 512]])
    path, state = mapped(trajectory(tx, 0.0))(grads)
    assert_close((path, jd.loss_scale(state)), (np.array([[0, -1]] * 4), np.full(4, 512)))


def test_a_worker_without_weight_stops_nobody():
    tx = jd.loss_scaled(synced(optax.sgd(1.0)), initial_scale=2)
    path, _ = checked(trajectory(tx, 0.0), 2)(np.float32([[np.nan], [2]]), {"batch_weight": np.array([[0], [1]])})
    np.testing.assert_array_equal(path, -1)


def test_unscales_before_clipping_by_the_scale_of_that_step():
    tx = jd.loss_scaled(optax.clip(0.75), initial_scale=8, growth_interval=2, axis_name=None)
    path, state = trajectory(tx, 0.0)(0.5 * jnp.array([8.0, 8, 16, 16, 32]))
    assert_close((path, jd.loss_scale(state)), (0.5 * np.arange(1, 6), 32))


def test_float16_gradients_are_unscaled_in_float32():
    path, _ = trajectory(jd.loss_scaled(optax.sgd(1.0), initial_scale=2**20, axis_name=None), 0.0)(
        jnp.float16([2**-10])
    )
    assert path[0] == -(2**-30)


@pytest.mark.parametrize(("start", "grad", "end"), [(2, np.inf, 1), (2**23, 0, 2**24)])
def test_floor_and_ceiling(start, grad, end):
    tx = optax.chain(
        optax.identity(), jd.loss_scaled(optax.sgd(1.0), initial_scale=start, growth_interval=1, axis_name=None)
    )
    assert jd.loss_scale(trajectory(tx, 0.0)(jnp.full(4, grad, float))[1]) == end


def test_errors():
    with pytest.raises(ValueError, match="holds 0 loss scales"):
        jd.loss_scale(optax.adam(0.1).init(0.0))
    with pytest.raises(ValueError, match=r"initial_scale=0\.5"):
        jd.loss_scaled(optax.sgd(1.0), initial_scale=0.5)
    with pytest.raises(ValueError, match="growth_interval=0"):
        jd.loss_scaled(optax.sgd(1.0), growth_interval=0)
