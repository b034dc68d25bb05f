import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, random_like, synced
from tests.transforms.contexts import checked, every_context, trajectory


def path_of(tx, params, grads, **keywords):
    return trajectory(tx, params)(jnp.asarray(grads), {name: jnp.asarray(x) for name, x in keywords.items()})[0]


def test_token_weights_and_a_masked_microbatch():
    assert_close(
        path_of(jd.accumulate(optax.sgd(1.0), 3), 0.0, [4, jnp.nan, 0], batch_weight=[1, 0, 3]), np.array([0, 0, -1])
    )


def test_bfloat16_gradients_add_up_in_float32():
    assert path_of(jd.accumulate(optax.sgd(1.0), 512), jnp.bfloat16(0), jnp.ones(512, jnp.bfloat16))[-1] == -1


def test_bfloat16_parameters_with_float32_gradients():
    path = path_of(jd.accumulate(optax.sgd(1.0), 2), jnp.bfloat16(1), [0.25, 0.75])
    assert (path.tolist(), path.dtype) == ([1, 0.5], jnp.bfloat16)


def test_weight_decay_moves_once_per_window():
    path = path_of(jd.accumulate(optax.adamw(0.1, weight_decay=0.1), 4), 1.0, jnp.zeros(4))
    assert_close(path, np.array([1, 1, 1, 0.99]))


def test_a_nan_does_not_outlive_its_window():
    tx = jd.accumulate(optax.chain(optax.zero_nans(), optax.sgd(1.0)), 2)
    assert_close(path_of(tx, 0.0, [jnp.nan, 1, 2, 4]), np.array([0, 0, 0, -3]))


@every_context
@pytest.mark.parametrize("make", [optax.sgd, optax.adamw])
def test_equals_the_big_batch(mapped, make):
    optimizer, params = make(optax.linear_schedule(0.1, 0.01, 3)), np.ones(5, np.float32)
    grads, weights = random_like(np.empty((4, 6, 5))), np.random.default_rng(0).integers(0, 5, (4, 6))
    path, _ = mapped(trajectory(jd.accumulate(synced(optimizer), 2), params))(grads, {"batch_weight": weights})
    big = (grads * weights[..., None]).reshape(4, 3, 2, 5).sum((0, 2)) / weights.reshape(4, 3, 2, 1).sum((0, 2))
    assert_close(path[3, 1::2], path_of(optimizer, params, big))


def test_local_sgd_inside_gets_the_windows_time():
    tx = jd.accumulate(jd.average_parameters(jd.averaging.weighted_by_time()), 2)
    path, _ = checked(trajectory(tx, 0.0), 2)(
        np.float32([[4, 4], [0, 0]]), {"compute_time": np.float32([[0, 1], [2, 1]])}
    )
    assert_close(path, np.array([[0, 1], [0, 1]]))


def test_errors():
    with pytest.raises(ValueError, match="steps=0"):
        jd.accumulate(optax.sgd(1.0), 0)
    with pytest.raises(TypeError, match="inner=4"):
        jd.accumulate(4, optax.sgd(1.0))
