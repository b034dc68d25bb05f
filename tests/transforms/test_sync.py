import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxdist as jd
from tests.models import assert_close, mlp_batches, one_device, plan_of, random_like, synced
from tests.transforms.contexts import checked, every_context, once, trajectory, vmapped

X = np.array([1, 2, 3, 4], np.float32)


@every_context
@pytest.mark.parametrize("reduce", [lambda x: x, lambda x: jax.lax.pmean(x, "data")], ids=["own loss", "mean loss"])
def test_the_gradient_is_the_mean_not_the_sum(mapped, reduce):
    def worker(x):
        own = jd.value_and_grad(lambda w: reduce(w * x))(0.0)[1]
        return own, once(jd.all_reduce())(own)

    assert_close(mapped(worker)(X), (X, np.full(4, 2.5)))


def test_value_and_grad_passes_aux_and_arguments():
    (value, aux), grad = jd.value_and_grad(lambda w, x, *, k: (w * x, k), None, has_aux=True)(2.0, 3.0, k=5)
    assert (value, aux, grad) == (6, 5, 3)
    with pytest.raises(TypeError, match=r"\(loss, aux\)"):
        jd.value_and_grad(lambda w: w, None, has_aux=True)(2.0)


@pytest.mark.parametrize(
    "tx",
    [
        jd.all_reduce(),
        jd.reduce_to_root(),
        jd.average_parameters(),
        jd.accumulate(synced(), 2),
        jd.loss_scaled(synced()),
    ],
)
def test_gradients_that_autodiff_has_summed_are_refused(tx):
    with pytest.raises(ValueError, match=r"4 times too large.*jaxdist.value_and_grad"):
        checked(lambda x: once(tx, 0.0)(jax.grad(lambda w: w * x)(0.0)))(X)


@every_context
def test_weights(mapped):
    mean = mapped(once(jd.all_reduce()))
    grads, everyone = np.array([4, 0, np.nan, np.inf], np.float32), np.ones(4, bool)
    for weights, present, expected in [
        ([1, 3, 0, 0], everyone, 1),
        ([1, 3, 5, 5], np.array([True, True, False, False]), 1),
        ([0, 0, 0, 0], everyone, 0),
    ]:
        np.testing.assert_array_equal(
            mean(grads, {"batch_weight": np.array(weights), "participating": present}), expected
        )


@every_context
def test_half_precision_neither_overflows_nor_underflows(mapped):
    grads = {"large": np.full(4, 30000, np.float16), "tiny": np.full(4, 2**-24, np.float16)}
    means = mapped(once(jd.all_reduce()))(grads, {"batch_weight": np.full(4, 100_000)})
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), means, grads)


def test_leaves_of_every_size_and_kind_against_numpy():
    grads = random_like([np.empty((4, n)) for n in (1, 7, 40_000, 3, 70_000)])
    grads.append(grads[1] + 1j * grads[1][::-1])
    expected = [np.tile(np.average(g, 0, weights=X), (4, 1)) for g in grads]
    assert_close(checked(once(jd.all_reduce()))(grads, {"batch_weight": X}), expected)


def test_small_leaves_share_a_message_and_large_ones_go_as_they_are():
    grads = [np.ones((4, 10), np.float32)] * 20 + [np.ones((4, 1000, 1000), np.float32)]
    program = checked(once(jd.all_reduce())).lower(grads).as_text()
    assert program.count("stablehlo.all_reduce") == 2
    assert "(tensor<200xf32>) -> tensor<200xf32>" in program


@every_context
def test_root_and_broadcast(mapped):
    results = mapped(lambda x: [once(tx)(x) for tx in (jd.reduce_to_root(root=2), jd.broadcast(root=1), jd.no_sync())])(
        X
    )
    np.testing.assert_array_equal(results, [[0, 0, 2.5, 0], [2, 2, 2, 2], X])


def test_broadcast_ignores_the_nan_of_others():
    np.testing.assert_array_equal(checked(once(jd.broadcast()))(np.array([1, np.nan, np.inf, 2], np.float32)), 1)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1, 0.9), optax.adamw(0.1)], ids=["sgd", "adamw"])
def test_a_parameter_server_equals_one_device(optimizer):
    grads, params = random_like(np.empty((4, 3, 5))), np.ones(5, np.float32)
    path, _ = checked(trajectory(optax.chain(jd.reduce_to_root(root=3), optimizer, jd.broadcast(root=3)), params))(
        grads
    )
    expected, _ = trajectory(optimizer, params)(grads.mean(0))
    assert_close(path, np.tile(expected, (4, 1, 1)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_tuple_axes_count_workers_in_order(check_vma):
    mesh, axes = jd.hybrid_parallel(data=2, model=4).mesh, ("data", "model")
    links = jd.all_reduce(axes), jd.reduce_to_root(axes, root=6), jd.scale_by_workers("linear", axis_name=axes)

    @jax.shard_map(mesh=mesh, in_specs=jax.P(axes), out_specs=jax.P(axes), check_vma=check_vma)
    def run(x):
        return [once(tx)(jd.value_and_grad(lambda w: (w * x).sum(), axes)(jnp.zeros(1))[1]) for tx in links]

    x = jnp.arange(8.0)
    np.testing.assert_array_equal(jax.jit(run)(x), [np.full(8, 3.5), 3.5 * (x == 6), 8 * x])


def test_a_single_worker_needs_no_axis():
    tx = optax.chain(
        jd.all_reduce(None), jd.reduce_to_root(None), jd.broadcast(None), jd.scale_by_workers("linear", axis_name=None)
    )
    assert once(tx)(jnp.array(3.0)) == 3


@pytest.mark.devices(8)
def test_in_a_linen_train_state_under_pmap():
    model, batch = nn.Dense(8), mlp_batches(1)[0]
    params = model.init(jax.random.key(0), batch["x"])

    def loss_fn(params, batch):
        return ((model.apply(params, batch["x"]) - batch["y"]) ** 2).mean()

    def step(state, batch):
        return state.apply_gradients(grads=jax.grad(loss_fn)(state.params, batch)).params

    state = TrainState.create(apply_fn=model.apply, params=params, tx=synced(optax.sgd(0.1)))
    result = jax.pmap(step, "data", in_axes=(None, 0))(state, jax.tree.map(lambda x: x.reshape(8, 2, 8), batch))
    assert_close(jax.tree.map(lambda x: x[5], result), one_device(loss_fn, optax.sgd(0.1), params, [batch])[0])


def test_in_an_nnx_optimizer_under_shard_map():
    model, batch = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), mlp_batches(1)[0]
    optimizer = nnx.Optimizer(model, synced(optax.sgd(0.1, 0.9)), wrt=nnx.Param)
    graphdef, params = nnx.split(model)

    def loss_fn(params, batch):
        return ((nnx.merge(graphdef, params)(batch["x"]) - batch["y"]) ** 2).mean()

    @nnx.jit
    @nnx.shard_map(mesh=plan_of(data=4).mesh, in_specs=(jax.P(), jax.P(), jax.P("data")), out_specs=jax.P())
    def step(model, optimizer, batch):
        optimizer.update(model, jd.value_and_grad(loss_fn)(nnx.state(model), batch)[1], batch_weight=4)

    expected = one_device(loss_fn, optax.sgd(0.1, 0.9), params, [batch])[0]
    step(model, optimizer, batch)
    assert_close(nnx.state(model), expected)


def test_errors():
    with pytest.raises(NameError, match=r"'dta' is not bound.*\('data',\)"):
        checked(once(jd.all_reduce("dta")))(X)
    with pytest.raises(NameError, match=r"'data' is not bound.*axis_name=None"):
        once(jd.all_reduce())(X)
    for link in jd.reduce_to_root, jd.broadcast:
        with pytest.raises(ValueError, match=r"root=4.*0 to 3"):
            vmapped(once(link(root=4)))(X)
        with pytest.raises(ValueError, match="root=-1"):
            link(root=-1)
    with pytest.raises(ValueError, match=r"batch_weight has shape \(2,\)"):
        vmapped(once(jd.all_reduce()))(X, {"batch_weight": np.ones((4, 2))})
    with pytest.raises(ValueError, match="batch_weight=-1"):
        once(jd.all_reduce(None))(X, {"batch_weight": -1})
    with pytest.raises(TypeError, match="compress='int8'"):
        jd.all_reduce(compress="int8")


def step_with_a_split_leaf(tx, grads):
    """Each leaf's update on two replicas, in a checked `shard_map` that splits only one of them over `model`."""
    specs = {"split": jax.P("data", "model"), "whole": jax.P("data")}

    @jax.shard_map(mesh=plan_of(data=2, model=2).mesh, in_specs=(specs,), out_specs=specs)
    def step(grads):
        params = optax.tree.zeros_like(grads)
        return tx.update(grads, tx.init(params), params)[0]

    return jax.jit(step)(grads)


MEANS = {
    "all_reduce": jd.all_reduce(),
    "parameter server": optax.chain(jd.reduce_to_root(), jd.broadcast()),
    "round": jd.average_parameters(every=2, start=1),
    "compressed": jd.all_reduce(compress=jd.compression.bfloat16()),
    "compressed round": jd.average_parameters(every=2, start=1, compress=jd.compression.top_k(1.0)),
    "power_sgd": jd.all_reduce(compress=jd.compression.power_sgd(1)),
    "loss_scaled": jd.loss_scaled(jd.all_reduce(), initial_scale=1),
}


@pytest.mark.parametrize("tx", MEANS.values(), ids=MEANS)
def test_a_leaf_that_is_whole_along_another_axis_stays_so(tx):
    grads = {"split": np.float32([[1, 2, 3, 4], [3, 8, 5, 0]]), "whole": np.float32([[1, 2], [5, 0]])}
    assert_close(step_with_a_split_leaf(tx, grads), jax.tree.map(lambda x: np.tile(x.mean(0), (2, 1)), grads))


def test_an_overflow_in_one_part_of_a_split_leaf_skips_the_step_for_all():
    grads = {"split": np.float32([[1, 2, 3, np.inf], [3, 8, 5, 0]]), "whole": np.ones((2, 2), np.float32)}
    assert not any(x.any() for x in step_with_a_split_leaf(MEANS["loss_scaled"], grads).values())
