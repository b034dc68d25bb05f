"""What every transformation promises. A new one joins by getting a line in `FACTORIES`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist import averaging, compression
from tests.models import assert_close, random_like, synced
from tests.transforms.contexts import CONTEXTS, WORKERS, trajectory, vmapped

# Each factory takes one number, for `inject_hyperparams` to turn into an array.
FACTORIES = {
    "all_reduce": lambda n=2: jd.all_reduce(),
    "reduce_to_root": lambda n=2: jd.reduce_to_root(root=n),
    "broadcast": lambda n=2: jd.broadcast(root=n),
    "no_sync": lambda n=2: jd.no_sync(),
    "scale_by_workers": lambda n=2: jd.scale_by_workers("sqrt", warmup_steps=n),
    "accumulate": lambda n=2: jd.accumulate(synced(optax.sgd(0.1, 0.9)), n),
    "loss_scaled": lambda n=2: jd.loss_scaled(synced(optax.sgd(0.1, 0.9)), initial_scale=4, growth_interval=n),
    "arithmetic": lambda n=2: jd.average_parameters(every=n, start=n - 1),
    "weighted_by_data": lambda n=2: jd.average_parameters(averaging.weighted_by_data(), every=n),
    "weighted_by_time": lambda n=2: jd.average_parameters(averaging.weighted_by_time(), every=n),
    "federated": lambda n=2: jd.average_parameters(averaging.federated(fraction=1 / n)),
    "momentum": lambda n=2: jd.average_parameters(averaging.momentum(1 / n)),
    "ema": lambda n=2: jd.average_parameters(averaging.ema(1 / n)),
    "outer": lambda n=2: jd.average_parameters(averaging.outer(optax.adam(0.1)), every=n),
    "diloco_fragments": lambda n=2: jd.average_parameters(averaging.diloco(), every=n, fragments=2),
    "median": lambda n=2: jd.average_parameters(averaging.median(), every=n),
    "trimmed_mean": lambda n=2: jd.average_parameters(averaging.trimmed_mean(0.3), every=n, fragments=2),
    "overlap": lambda n=2: jd.average_parameters(averaging.diloco(0.7, 1 / n), every=2, overlap=True),
    "bfloat16": lambda n=2: jd.all_reduce(compress=compression.bfloat16()),
    "int8": lambda n=2: jd.average_parameters(every=n, compress=compression.int8()),
    "quantized": lambda n=2: jd.average_parameters(averaging.diloco(), every=n, compress=compression.quantized(2)),
    "top_k": lambda n=2: jd.all_reduce(compress=compression.top_k(0.25)),
    "power_sgd": lambda n=2: jd.all_reduce(compress=compression.power_sgd(1)),
}
pytestmark = pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)

PARAMS = {
    "matrix": np.ones((6, 8), np.float32),
    "half": np.ones(3, jnp.bfloat16),
    "complex": np.ones(2, np.complex64),
    "integer": np.arange(2, dtype=np.int32),
    "empty": np.ones((0, 3), np.float32),
    "none": None,
}
STEPS = 3
KEYWORDS = {
    "batch_weight": np.tile(np.arange(WORKERS)[:, None], STEPS),
    "compute_time": np.full((WORKERS, STEPS), 0.5, np.float32),
    "participating": np.ones((WORKERS, STEPS), bool),
    "unknown": np.ones((WORKERS, STEPS), np.float32),
}


def gradients(params):
    noise = random_like(jax.tree.map(lambda x: np.empty((WORKERS, STEPS, *x.shape)), params))
    return jax.tree.map(lambda g, x: (g * (x.dtype != np.int32)).astype(x.dtype), noise, params)


@pytest.mark.sweep(every=12)
def test_is_a_scan_carry_with_the_same_results_in_every_context(make):
    run = trajectory(make(), PARAMS)
    first, *others = (mapped(run)(gradients(PARAMS), KEYWORDS)[0] for mapped in CONTEXTS.values())
    # Without the transformation, each worker would add up its own gradients.
    untransformed = 1 + gradients(PARAMS)["matrix"].cumsum(1)
    assert np.allclose(first["matrix"], untransformed, atol=1e-5) == (make is FACTORIES["no_sync"])
    assert (first["matrix"][:, -1] != 1).any()
    np.testing.assert_array_equal(first["integer"][:, -1], [[0, 1]] * WORKERS)
    for path in others:
        assert_close(*(jax.tree.map(lambda x: np.asarray(x, np.complex64), p) for p in (path, first)))


def test_keeps_structure_and_dtypes(make):
    tx = make()
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    state, grads = tx.init(PARAMS), jax.tree.map(lambda x: x[:, 0], gradients(PARAMS))
    update = jax.vmap(lambda g: tx.update(g, state, PARAMS, compute_time=1.0, unknown="text"), axis_name="data")
    updates, new_state = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], update(grads)))
    chex.assert_trees_all_equal_shapes_and_dtypes((updates, new_state), (PARAMS, state))


@pytest.mark.sweep(every=2)
def test_is_the_same_inside_chain_masked_and_inject_hyperparams(make):
    params = {"in": np.ones((6, 8), np.float32), "out": np.ones(2, np.float32)}
    nested = optax.chain(
        optax.identity(), optax.masked(optax.inject_hyperparams(make)(n=2), {"in": True, "out": False})
    )
    grads = gradients(params)

    def both(grads, keywords):
        bare = trajectory(make(), params["in"])(grads["in"], keywords)[0]
        return trajectory(nested, params)(grads, keywords)[0], bare

    path, bare = vmapped(both)(grads, KEYWORDS)
    assert_close(path, {"in": bare, "out": 1 + grads["out"].cumsum(1)})


def test_tree_map_params_reaches_what_is_shaped_like_the_parameters(make):
    tx, params = make(), {"w": jnp.ones((6, 8))}
    state = tx.init(params)

    def mark(x):
        return ~x if x.dtype == bool else x + 7

    marked = optax.tree_map_params(tx, mark, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(marked, state)
    for (path, before), after in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(marked), strict=True):
        belongs_to_a_parameter = path[-1] == jax.tree_util.DictKey("w")
        np.testing.assert_array_equal(after, mark(before) if belongs_to_a_parameter else before, err_msg=str(path))


def test_state_can_be_donated_and_compiles_once(make):
    tx, traces = make(), []

    def step(params, state, grads):
        traces.append(None)
        updates, state = tx.update(grads, state, params, compute_time=1.0)
        return optax.apply_updates(params, updates), state

    # One worker, so that the state is donated exactly as `init` made it.
    def alone(*args):
        return jax.tree.map(lambda x: x[0], jax.vmap(lambda: step(*args), axis_name="data", axis_size=WORKERS)())

    params = jnp.ones((6, 8))
    state, run = tx.init(params), jax.jit(alone, donate_argnums=(0, 1), keep_unused=True)
    for _ in range(3):
        donated, (params, state) = state, run(params, state, jnp.ones((6, 8)))
        assert all(x.is_deleted() for x in jax.tree.leaves(donated))
    assert len(traces) == 1

    # A buffer that the state shared with the parameters would have changed under it.
    undonated = jax.jit(alone)
    expected = jnp.ones((6, 8)), tx.init(jnp.ones((6, 8)))
    for _ in range(3):
        expected = undonated(*expected, jnp.ones((6, 8)))
    chex.assert_trees_all_equal((params, state), expected)
