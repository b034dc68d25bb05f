"""With `replicas=`, a device runs several replicas, and the numbers are those of as many real devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist import averaging, compression
from tests.execution import kernels
from tests.kernels import decoder
from tests.models import (
    assert_close,
    mlp,
    mlp_batches,
    mlp_params,
    plan_of,
    random_like,
    synced,
    token_batches,
    transformer,
    transformer_params,
)
from tests.sweeps.settings import assert_drawn_clients_like_real_devices

SGD, MOMENTUM = optax.sgd(0.1), optax.sgd(0.1, momentum=0.9)
REPLICAS = 6


def local(*arguments, inner=SGD, **options):
    return optax.chain(inner, jd.average_parameters(*arguments, every=2, **options))


CHAINS = {
    "all-reduce": synced(optax.adam(0.01)),
    "a parameter server": optax.chain(jd.reduce_to_root(root=4), MOMENTUM, jd.broadcast(root=4)),
    "scaled by workers": synced(SGD, jd.scale_by_workers("sqrt")),
    "accumulated": jd.accumulate(synced(MOMENTUM), 2),
    "top-k": optax.chain(jd.all_reduce(compress=compression.top_k(0.3)), SGD),
    "PowerSGD": optax.chain(jd.all_reduce(compress=compression.power_sgd(1)), SGD),
    "no sync": optax.chain(MOMENTUM, jd.no_sync()),
    "by time": local(averaging.weighted_by_time(), inner=optax.adam(0.01)),
    "DiLoCo in fragments": local(averaging.diloco(), fragments=2, compress=compression.top_k(0.5)),
    "a draw": local(averaging.federated(range(1, 7), fraction=0.5), start=1),
    "a draw in every step": optax.chain(SGD, jd.average_parameters(averaging.federated(fraction=0.5))),
    "a draw with momentum": local(averaging.federated(fraction=0.5), inner=MOMENTUM),
    "a median": local(averaging.median()),
    "overlap": local(averaging.diloco(), overlap=True),
    "loss scaling": jd.loss_scaled(local()),
}
PER_REPLICA = {"compute_time": np.arange(1.0, 7.0), "participating": np.arange(REPLICAS) != 1}


def run(trainer, params, batches, per_replica=None, **init):
    state, history = trainer.init(params, **init), []
    for batch in batches:
        state, metrics = trainer.step(state, batch, per_replica=per_replica)
        history.append(metrics)
    return jax.device_get((state.params, state.variables, history, trainer.evaluate(state, batches[0])))


def assert_as_on_real_devices(loss_fn, tx, sizes, *arguments, options=None, **init):
    plans = plan_of(data=REPLICAS), plan_of(**sizes, replicas=REPLICAS)
    real, shared = (run(jd.distribute(loss_fn, tx, plan, **options or {}), *arguments, **init) for plan in plans)
    assert_close(shared, real)


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("name", CHAINS)
def test_every_strategy(name, devices):
    assert_as_on_real_devices(mlp, CHAINS[name], {"data": devices}, mlp_params(), mlp_batches(4, 17), PER_REPLICA)


@pytest.mark.sweep(every=8)
@pytest.mark.filterwarnings("ignore:The sequence is gathered")
@pytest.mark.parametrize("name", ["a draw", "overlap"])
@pytest.mark.parametrize(
    "sizes",
    [{"data": 4, "fsdp": 2}, {"data": 2, "model": 2}, {"data": 4, "stage": 2}, {"data": 2, "sequence": 2}],
    ids=str,
)
def test_beside_the_other_axes(name, sizes):
    batches = token_batches(3, 24)
    assert_as_on_real_devices(transformer, CHAINS[name], sizes, transformer_params(), batches, batch=batches[0])


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(("name", "axis"), [("a draw", None), ("a draw", "data"), ("all-reduce", "data")])
def test_convolutions_statistics_and_dropout(name, axis, accumulate):
    norm = nn.BatchNorm(use_running_average=False, axis_name=axis, momentum=0.5)
    model = nn.Sequential([nn.Conv(4, (2,), use_bias=False), norm, nn.Dropout(0.3, deterministic=False), nn.Dense(1)])
    batches = list(random_like(np.empty((3, 24, 5, 3))))
    start = model.init(jax.random.key(0), batches[0])

    def loss_fn(params, x, variables, key):
        y, new = model.apply({"params": params, **variables}, x, mutable="batch_stats", rngs=key)
        return jd.Loss(((y - 1) ** 2).mean((1, 2)), variables=new)

    options = {"accumulate": accumulate, "independent_microbatches": accumulate > 1}
    arguments = {"data": 4}, start.pop("params"), batches
    assert_as_on_real_devices(loss_fn, CHAINS[name], *arguments, options=options, variables=start)


@pytest.mark.parametrize(("devices", "accumulate"), [(8, 1), (3, 2)])
def test_fedavg_over_a_hundred_clients_is_that_of_numpy(devices, accumulate):
    rng, clients, strategy = np.random.default_rng(0), 100, averaging.federated(range(100), fraction=0.1, seed=3)
    targets = rng.normal(size=(3, 2, clients, 2, 8)).astype(np.float32)  # rounds, steps, clients, rows, features
    plan = plan_of(data=devices, replicas=clients)
    trainer = jd.distribute(lambda w, x: ((w - x) ** 2).sum(1) / 2, local(strategy), plan, accumulate=accumulate)
    state, model = trainer.init(np.zeros(8, np.float32)), np.zeros(8)
    assert state.params.shape == (clients, 8)
    for done, steps in enumerate(targets, 1):
        weights = strategy.weight(averaging.Round(2 * done, np.arange(clients), clients, None, None))
        is_drawn, own = np.asarray(strategy.weight.members(2 * done, clients)), np.tile(model, (clients, 1))
        for x in steps:
            state, metrics = trainer.step(state, next(trainer.feed([x.reshape(-1, 8)])))
            np.testing.assert_allclose(metrics["loss"], ((own[:, None] - x)[is_drawn] ** 2).sum(2).mean() / 2, 1e-5)
            own -= 0.1 * (own - x.mean(1))
        model = np.average(own, 0, weights)
        assert_close(state.params, np.tile(model, (clients, 1)))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "accumulate", "rows"),
    [
        ({"data": 4, "fsdp": 2}, 1, 12),
        ({"data": 4, "fsdp": 2}, 1, 10),
        ({"data": 4}, 2, 12),
        ({"data": 3, "fsdp": 2, "replicas": 4}, 3, 20),
    ],
    ids=str,
)
def test_each_replica_gets_its_own_slice_however_that_is_divided_further(sizes, accumulate, rows, is_fed):
    def loss_fn(w, x):
        return jd.Loss(w * x if rows % 4 else (w * x).mean(), metrics={"x": jd.PerExample(x)})

    x = np.arange(1.0, rows + 1)
    slices = np.split(x, np.arange(1, 4) * -(-rows // 4))

    def step(tx, **keywords):
        trainer = jd.distribute(loss_fn, tx, plan_of(**sizes), accumulate=accumulate)
        state, batch = trainer.init(0.0), next(trainer.feed([x])) if is_fed else x
        assert_close(trainer.predict(lambda w, x: w + x, state, batch), x)
        state, metrics = trainer.step(state, batch, **keywords)
        assert_close(metrics["x"], x)
        return -state.params

    assert_close(step(optax.chain(optax.sgd(1.0), jd.no_sync())), np.array([own.mean() for own in slices]))
    assert_close(step(synced(optax.sgd(1.0)), per_replica={"participating": np.arange(4) == 1}), slices[1].mean())


@pytest.mark.parametrize(("inner", "clients"), [(SGD, 12), (MOMENTUM, 48)])
def test_clients_that_are_not_drawn_do_not_run_unless_their_optimizer_would_miss_it(inner, clients):
    rows = []

    def loss_fn(w, x):
        counted = jax.pure_callback(lambda x: rows.append(x) or x, jax.typeof(x), x, vmap_method="sequential")
        return (w - counted) ** 2

    tx = local(averaging.federated(fraction=0.25), inner=inner)
    trainer = jd.distribute(loss_fn, tx, plan_of(data=4, replicas=48))
    jax.block_until_ready(trainer.step(trainer.init(0.0), np.arange(48.0)))
    assert len(rows) == clients


def two_experts(h):
    tokens = h.reshape(-1, 8)
    weights, choices = jnp.stack([jnp.eye(8), jnp.tri(8)]) * h.mean(), (tokens[:, :1] > 0).astype(int)
    return jd.experts(lambda own, rows: rows @ own, weights, tokens, choices, tokens[:, 1:2]).reshape(h.shape)


@pytest.mark.sweep(every=8)
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", ["attention and cross-entropy", "experts", "Pallas", "custom partitioning"])
def test_kernels_on_drawn_clients(name, accumulate):
    small = kernels.PARAMS, kernels.batch_of()
    job = {
        "attention and cross-entropy": (decoder.with_kernels, decoder.params(), decoder.batch(16)),
        "experts": (kernels.model_with(two_experts), *small),
        "Pallas": (kernels.with_derivative(kernels.pallas_square), *small),
        "custom partitioning": (kernels.with_derivative(kernels.partitioned_square()), *small),
    }
    assert_drawn_clients_like_real_devices(*job[name], accumulate=accumulate, independent_microbatches=True)


def test_float8_statistics_are_the_maxima_over_all_clients():
    model, x = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp), random_like(np.empty((12, 4)))
    tx = optax.chain(SGD, jd.average_parameters(averaging.federated(fraction=0.4)))
    arguments = {"data": 4}, model.init(jax.random.key(0), x), [x, 2 * x]
    assert_as_on_real_devices(lambda params, x: (model.apply(params, x) ** 2).mean(1), tx, *arguments)


def with_a_key(params, x, variables):
    key, used = jax.random.split(variables)
    return jd.Loss((params["body"] + params["head"] - x * jax.random.uniform(used)) ** 2, variables=key)


def with_a_mean(params, x, variables):
    return jd.Loss((params["body"] + params["head"] - x / variables) ** 2, variables=(variables + x.mean()) / 2)


def of_the_body(link):
    def update(updates, state, params, **keywords):
        body, state = link.update(updates["body"], state, params["body"], **keywords)
        return updates | {"body": body}, state

    return optax.GradientTransformationExtraArgs(lambda params: link.init(params["body"]), update)


@pytest.mark.parametrize("case", ["key", "mean", "wrapper", "later link", "normalised", "other period", "other seed"])
def test_leaving_clients_out_changes_no_model_after_a_round(case):
    def link(every=2, seed=0):
        return jd.average_parameters(averaging.federated(fraction=0.25, seed=seed), every=every)

    loss_fn, variables = {"key": (with_a_key, jax.random.key(0)), "mean": (with_a_mean, 1.0)}.get(
        case, (lambda params, x: (params["body"] + params["head"] - x) ** 2, None)
    )
    used = {
        "wrapper": of_the_body(link()),
        "later link": optax.chain(link(), optax.scale(0.5)),
        "normalised": optax.chain(optax.normalize_by_update_norm(eps=0.0), link()),
    }.get(case, link())
    first = {"other period": link(every=4), "other seed": link(seed=1)}.get(case, used)
    is_absent_at_first = np.asarray(averaging.federated(fraction=0.25).weight.members(2, 4))

    def trained(inner):
        maker, trainer = (jd.distribute(loss_fn, optax.chain(inner, x), plan_of(data=4)) for x in (first, used))
        state = maker.init({"body": 0.0, "head": 0.0}, variables=variables)
        for step in range(1, 9):
            present = {"participating": ~is_absent_at_first | (step > 2)}
            state, _ = trainer.step(state, np.float32([1, 4, 2, 3]) * step, per_replica=present)
        return state.params

    expected = trained(optax.sgd(0.1, momentum=0.0))  # A state for each client makes all run.
    assert np.isfinite(expected["body"]).all()
    assert_close(trained(SGD), expected)


@pytest.mark.parametrize("name", ["all-reduce", "a draw", "a median"])
def test_verify(name):
    trainer = jd.distribute(mlp, CHAINS[name], plan_of(data=4, replicas=REPLICAS))
    verified = jd.verify(trainer, mlp_params(), mlp_batches(1, 12)[0])
    assert "the loss and its gradients match one device" in verified.errors


@pytest.mark.parametrize("name", ["by time", "accumulated"])
def test_a_checkpoint_moves_between_shared_and_real_devices(name, tmp_path):
    plans = plan_of(data=4, replicas=REPLICAS), plan_of(data=REPLICAS), plan_of(data=2, replicas=REPLICAS)
    trainers, batches = [jd.distribute(mlp, CHAINS[name], plan) for plan in plans], mlp_batches(4, 12)
    with jd.Checkpointer(tmp_path) as checkpoints:
        for done, (trainer, batch) in enumerate(zip([*trainers, trainers[0]], batches, strict=True)):
            state = trainer.init(mlp_params())
            state, _ = trainer.step(checkpoints.restore(state) if done else state, batch, per_replica=PER_REPLICA)
            checkpoints.save(state)
            checkpoints.wait()
    assert_close(state.params, run(trainers[1], mlp_params(), batches, PER_REPLICA)[0])


@pytest.mark.optimized
@pytest.mark.parametrize("clients", [100, 1000])
def test_each_device_holds_only_its_share_of_the_clients(clients):
    tx = local(averaging.federated(fraction=0.1))
    trainer = jd.distribute(lambda w, x: jnp.tanh(x @ w).sum(1), tx, plan_of(data=8, replicas=clients))
    report = trainer.report(trainer.init(np.ones((64, 64), "float32")), np.ones((4 * clients, 64), "float32"))
    share = clients / 8 * 64 * 64 * 4
    assert report.memory["params"] == share and report.memory_bytes < 7 * share
    assert clients % 8 or report.bytes_per_step < 3 * 64 * 64 * 4
    assert f"replicas={clients}" in str(report)


def test_too_few_replicas_are_refused():
    with pytest.raises(ValueError, match=r"replicas=1, but each of the 2 devices.*fewer devices="):
        plan_of(data=2, replicas=1)
