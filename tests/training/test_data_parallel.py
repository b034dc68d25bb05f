"""The user's one-device loss, unchanged, on eight devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdist as jd
from tests.models import (
    assert_close,
    assert_matches_one_device,
    mlp,
    mlp_batches,
    mlp_params,
    one_device,
    optimized,
    plan_of,
    random_like,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)

SGD = optax.sgd(0.1, 0.9)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("optimizer", "by_loss"), [optimized(SGD, False), (optax.adamw(1e-2), True)], ids=["sgd", "adamw"]
)
def test_a_transformer_with_token_weights(optimizer, by_loss):
    trainer, batches = jd.distribute(transformer, synced(optimizer)), token_batches(4)
    state = assert_matches_one_device(trainer, optimizer, transformer_params(), batches, by_loss=by_loss)
    assert (state.step, state.per_replica) == (4, frozenset())


def test_evaluate_gives_the_metrics_of_the_global_batch():
    trainer, params, batch = jd.distribute(transformer, synced(SGD)), transformer_params(), token_batches(1)[0]
    expected = one_device(transformer, SGD, params, [batch])[1][0] | {"weight": batch["mask"].sum()}
    assert_close(trainer.evaluate(trainer.init(params), batch), expected)


@pytest.mark.devices(8)
def test_a_parameter_server():
    trainer = jd.distribute(mlp, optax.chain(jd.reduce_to_root(root=1), optax.adam(0.1), jd.broadcast(root=1)))
    state = assert_matches_one_device(trainer, optax.adam(0.1), mlp_params(), mlp_batches())
    assert (state.params["b1"].shape, state.opt_state[1][0].mu["b1"].shape) == ((16,), (8, 16))


def test_an_rnn_with_a_custom_vjp():
    @jax.custom_vjp
    def doubled(x):
        return x

    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def rnn(params, batch):
        def cell(h, x):
            return jnp.tanh(doubled(h) @ params["w2"] @ params["w1"] + x[:, None]), None

        return (jax.lax.scan(cell, jnp.zeros((len(batch["x"]), 16)), batch["x"].T)[0] ** 2).mean()

    assert_matches_one_device(jd.distribute(rnn, synced(SGD)), SGD, mlp_params(), mlp_batches())


def test_complex_integer_empty_and_missing_leaves():
    params = {"z": np.complex64(1 + 1j), "count": np.int32(100), "empty": np.zeros(0, np.float32), "none": None}
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9))
    trainer = jd.distribute(lambda p, x: (p["z"] * x).real.mean() * p["count"] / 100, synced(optimizer))
    state, _ = train(trainer, params, [np.arange(8.0)])
    assert_close(trainer.params(state), params | {"z": 1 + 1j - 0.1 * (3.5 + 0.5 + 0.5j)})


def test_lora_trains_beside_frozen_weights_that_are_stored_once():
    base, adapter = mlp_params(), random_like({"a": np.empty((8, 2)), "b": np.empty((2, 16))}, 0.1)

    def lora(params, batch, frozen):
        return mlp(frozen | {"w1": frozen["w1"] + params["a"] @ params["b"]}, batch)

    trainer = jd.distribute(lora, optax.chain(optax.sgd(0.1), jd.average_parameters()))
    state, _ = train(trainer, adapter, mlp_batches(), frozen=base)
    assert_close(
        trainer.params(state), one_device(lambda p, b: lora(p, b, base), optax.sgd(0.1), adapter, mlp_batches())[0]
    )
    assert_close(state.frozen, base, tolerance=0)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_keys_are_fresh_for_each_step_replica_and_microbatch_and_reproducible(fsdp):
    def draw(w, batch, key):
        return (w[batch[0]] * jax.random.uniform(key)).sum()

    trainer = jd.distribute(
        draw, synced(optax.sgd(-8.0)), plan_of(data=4, fsdp=fsdp), accumulate=2, independent_microbatches=True
    )
    batches = np.arange(16).repeat(2).reshape(2, 16)
    first, again, other = (
        train(trainer, np.zeros(16, np.float32), batches, key=key)[0].params
        for key in (jax.random.key(1), jax.random.PRNGKey(1), None)
    )
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 32


class Normalized(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5, axis_name=self.axis_name)(nn.Conv(4, (3,))(x[..., None]))
        return nn.Dense(8)(nn.relu(x).reshape(len(x), -1))


def normalized_loss(axis_name, train=True):
    def loss_fn(params, batch, variables):
        out, new = Normalized(axis_name).apply(
            {"params": params, **variables}, batch["x"], train, mutable="batch_stats"
        )
        return jd.Loss(((out - batch["y"]) ** 2).mean(-1), batch["weight"], variables=new)

    return loss_fn


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    "options",
    [
        {"data": 8},
        {"fsdp": 4},
        {"data": 2, "fsdp": 2, "shard": "optimizer"},
        {"model": 4},
        optimized({"data": 2, "fsdp": 2, "model": 2}),
    ],
    ids=str,
)
def test_batch_norm_over_data_is_exact_with_unequal_weights(options):
    plan = plan_of(**options)
    batches = [batch | {"weight": np.arange(1.0, 17.0)} for batch in mlp_batches(2)]
    variables = jax.jit(Normalized().init, static_argnums=2)(jax.random.key(0), batches[0]["x"], True)
    params = variables.pop("params")
    trainer = jd.distribute(normalized_loss("data"), synced(optax.sgd(0.1)), plan, eval_fn=normalized_loss(None, False))
    state, _ = train(trainer, params, batches, variables=variables)

    @jax.jit
    def step(params, variables, batch):
        def mean(params):
            out = normalized_loss(None)(params, batch, variables)
            return jnp.average(out.value, weights=out.weight), out.variables

        grads, variables = jax.grad(mean, has_aux=True)(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), variables

    for batch in batches:
        params, variables = step(params, variables, batch)
    assert_close((trainer.params(state), trainer.variables(state)), (params, variables))
    out = jax.jit(trainer.eval_fn)(params, batch, variables)
    assert_close(trainer.evaluate(state, batch)["loss"], np.average(out.value, weights=out.weight))


def test_a_contrastive_loss_over_the_global_batch():
    def contrastive(params, batch, gather=lambda x: x):
        scores = (batch["x"] @ params["w1"]) @ gather(batch["y"] @ params["w2"].T).T
        return jd.Loss(jax.nn.logsumexp(scores, 1), jnp.abs(batch["x"][:, 0]))

    trainer = jd.distribute(
        lambda p, b: contrastive(p, b, lambda x: jax.lax.all_gather(x, "data", tiled=True)), synced(SGD)
    )
    assert_matches_one_device(trainer, SGD, mlp_params(), mlp_batches(), loss_fn=contrastive)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, axis_name="data", rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.linear(self.norm(x)) + 1)


@pytest.mark.parametrize("returns_variables", [False, True])
@pytest.mark.devices(8)
def test_nnx_needs_only_split_and_merge(returns_variables):
    graphdef, params, rest = nnx.split(Net(nnx.Rngs(0)), nnx.Param, ...)

    def loss_fn(params, batch, variables):
        model = nnx.merge(graphdef, params, variables, copy=returns_variables)
        kept = model(batch["x"])[0] != 0
        metrics = {str(i): kept[i] for i in range(8)}
        return jd.Loss(
            model.linear.bias.sum(),
            metrics=metrics,
            variables=nnx.state(model, nnx.Not(nnx.Param)) if returns_variables else None,
        )

    trainer, batches = jd.distribute(loss_fn, synced(optax.sgd(0.1))), mlp_batches(2)
    state, history = train(trainer, params, batches, variables=rest)
    model = nnx.merge(graphdef, trainer.params(state), trainer.variables(state))
    assert_close(model.norm.mean[...], 0.25 * batches[0]["x"].mean(0) + 0.5 * batches[1]["x"].mean(0))
    assert_close(model.linear.bias[...], np.full(8, -0.2))
    first, second = ([float(metrics[str(i)]) for i in range(8)] for metrics in history)
    assert first != second
    assert sum(0 < share < 1 for share in first) >= 6  # all 0 or 1 if the replicas shared a mask
    assert not rest["norm"]["mean"][...].any()
    with pytest.raises(ValueError, match=r"holds norm/mean.*variables=rest"):
        trainer.init(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("sizes", [{"data": 8}, {"data": 2, "fsdp": 2}], ids=str)
@pytest.mark.parametrize("size", [1, 13])
def test_a_ragged_batch_is_exact_with_per_example_results(sizes, size):
    def loss_fn(params, batch):
        return jd.Loss(
            mlp(params, batch) / jnp.linalg.norm(batch["x"], axis=1), batch["y"][:, 0] ** 2, {"x": batch["x"][:, 0] > 0}
        )

    trainer, batches = jd.distribute(loss_fn, synced(SGD), plan_of(**sizes), accumulate=2), mlp_batches(2, size)
    state = assert_matches_one_device(trainer, SGD, mlp_params(), batches)
    expected = one_device(loss_fn, SGD, jax.device_get(state.params), batches[:1])[1][0]
    assert_close(trainer.evaluate(state, batches[0]), expected | {"weight": (batches[0]["y"][:, 0] ** 2).sum()})


def test_a_batch_without_weight_changes_nothing():
    trainer = jd.distribute(lambda w, m: jd.Loss((w * m).sum() / m.sum(), m.sum()), synced(optax.sgd(1.0)))
    state, metrics = trainer.step(trainer.init(1.0), np.zeros(8))
    assert (state.params, metrics) == (1, {"loss": 0, "weight": 0})


def test_a_model_that_places_its_own_activations():
    def loss_fn(params, batch):
        return mlp(params, jax.lax.with_sharding_constraint(batch, jax.P(("data", "fsdp"), "model")))

    assert_matches_one_device(jd.distribute(loss_fn, synced(SGD)), SGD, mlp_params(), mlp_batches(), loss_fn=mlp)


@pytest.mark.optimized
@pytest.mark.parametrize("optimizer", [SGD, optax.adam(0.01)], ids=["sgd", "adam"])
def test_many_leaves_give_the_same_program_as_few(optimizer, monkeypatch):
    def loss_fn(params, x):
        for weight, bias in params:
            x += jnp.tanh(x @ weight + bias)
        return (x**2).mean()

    params, batch = random_like([(np.empty((8, 8)), np.empty(8))] * 3, 0.3), random_like(np.empty((16, 8)), seed=1)

    def memory():
        trainer = jd.distribute(loss_fn, synced(optimizer))
        assert_matches_one_device(trainer, optimizer, params, [batch, batch])
        return trainer.report(trainer.init(params), batch).memory

    unpacked = memory()
    monkeypatch.setattr("jaxdist._execution.packing.MANY_ARRAYS", 0)
    assert memory() == unpacked
