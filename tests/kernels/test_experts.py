"""`experts` equals every expert run on every token, on its own and under every plan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from jaxdist._kernels import dispatch, expert_exchange
from jaxdist._report.work import read_work
from tests import mixture
from tests.mixture import dense, gated, loss_with, ragged
from tests.models import assert_close, assert_matches_one_device, plan_of, random_like, synced, train

SGD = optax.sgd(0.1)
ROUTERS = {
    "even": lambda rng, shape, count: np.arange(np.prod(shape)).reshape(shape) % count,
    "random": lambda rng, shape, count: rng.integers(count, size=shape),
    "all to the last": lambda rng, shape, count: np.full(shape, count - 1),
    "skewed": lambda rng, shape, count: np.minimum(rng.geometric(0.4, shape), count) - 1,
    "some ignored": lambda rng, shape, count: rng.integers(-2, min(count, 2), size=shape),
}


def with_gradients(mix, choices, weights, tokens, gates, shared):
    def run(weights, tokens, gates, shared):
        def fn(own, rows):  # It has no derivative at zeros, gives another width, and closes over a weight.
            return gated(own, rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)) @ shared

        return mix(fn, weights, tokens, choices, gates)

    result, pullback = jax.vjp(run, weights, tokens, gates, shared)
    return result, pullback(jnp.cos(jnp.arange(result.size, dtype="float32")).reshape(result.shape))


@pytest.mark.parametrize(
    ("count", "shape", "sizes"),
    [
        (5, (37, 3), {}),
        (8, (3, 21, 2), {"expert": 4}),
        pytest.param(1, (1,), {}, marks=pytest.mark.exhaustive),
        pytest.param(4, (2, 13, 2), {"expert": 2, "sequence": 2, "model": 2}, marks=pytest.mark.exhaustive),
        pytest.param(3, (4, 9, 1), {"fsdp": 2, "model": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_values_and_gradients_under_any_router(count, shape, sizes):
    arrays = mixture.expert_shapes(count, 6, 10), np.empty((*shape[:-1], 6)), np.empty(shape), np.empty((6, 3))
    arrays, rng = random_like(arrays), np.random.default_rng(0)
    ours, oracle = (jax.jit(functools.partial(with_gradients, mix)) for mix in (jd.experts, dense))
    for router in ROUTERS.values():
        choices = router(rng, shape, count)
        with jax.set_mesh(plan_of(**sizes).mesh if sizes else None):
            found = ours(choices, *arrays)
        assert_close(found, oracle(choices, *arrays), 1e-4)


def ragged_all_to_all_on_the_host(rows, room, read_at, sent, write_at, received, *, axis_name):
    """What JAX documents for one slice per device. Rows that are not written, or not expected, become NaN."""
    here, positions, arrived = lax.axis_index(axis_name), jnp.arange(len(room)), jnp.full_like(room, jnp.nan)
    everyones = lax.all_gather((rows, read_at, sent, write_at), axis_name)
    for rows, read_at, sent, write_at, expected in zip(*everyones, received, strict=True):
        ranks = positions - write_at[here]
        is_written = (ranks >= 0) & (ranks < sent[here]) & (sent[here] == expected)
        arrived = jnp.where(is_written[:, None], rows[read_at[here] + ranks], arrived)
    return arrived


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in dispatch, expert_exchange:
        monkeypatch.setattr(module, "platform", lambda: "gpu")
    monkeypatch.setattr(lax, "ragged_all_to_all", ragged_all_to_all_on_the_host)


def test_a_gpus_batched_blocks_and_ragged_exchange_give_the_same(as_on_a_gpu):
    test_values_and_gradients_under_any_router(16, (4, 17, 2), {"expert": 2})  # No other test has traced this shape.


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_no_arithmetic_goes_to_the_experts_that_a_router_leaves_out(monkeypatch, platform):
    monkeypatch.setattr(dispatch, "platform", lambda: platform)
    seen = []

    def run(weights, row):
        jax.debug.callback(lambda expert, _: seen.append(int(expert)), weights.own[0], row)
        return row * weights.own[0]

    expert = dispatch.Expert(run, jax.ShapeDtypeStruct((1,), "float32"))
    weights, ones = dispatch.ExpertWeights([jnp.arange(8.0)], []), jnp.ones((32, 1))
    choices = jnp.where(jnp.arange(32) < 20, 2, 5)[:, None]
    results = jax.jit(functools.partial(dispatch.dispatch_and_combine, expert))(weights, ones, choices, ones)
    assert (results == choices).all()
    jax.effects_barrier()
    assert set(seen) == {2, 5} and len(seen) <= 32 + 2 * 3  # The last block of each may be partly padding.


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.exhaustive)])
def test_it_works_eagerly_under_vmap_and_in_a_shard_map(monkeypatch, platform):
    monkeypatch.setattr(dispatch, "platform", lambda: platform)
    shapes = mixture.expert_shapes(3, 6, 4 if platform == "cpu" else 5)  # JAX would reuse the other's trace.
    weights, tokens, gates = random_like((shapes, np.empty((2, 7, 6)), np.empty((2, 7, 2))))
    by_token = tokens, np.random.default_rng(0).integers(3, size=gates.shape), gates

    def gradient(run):
        return jax.jit(jax.grad(lambda weights: (run(weights, *by_token) ** 2).sum()))(weights)

    mix, spec = functools.partial(jd.experts, gated), jax.P("x")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "x")
    assert_close(mix(weights, *by_token), dense(gated, weights, *by_token), 1e-4)
    for run in (
        jax.vmap(mix, (None, 0, 0, 0)),
        jax.shard_map(mix, mesh=mesh, in_specs=(jax.P(), *[spec] * 3), out_specs=spec),
    ):
        assert_close(gradient(run), gradient(functools.partial(dense, gated)), 1e-3)


def with_cotangent(change):
    """The identity, with a backward pass of its own."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (change(cotangent),))
    return identity


@pytest.mark.exhaustive
def test_an_expert_keeps_its_custom_derivatives():
    weights, tokens, gates = random_like((np.empty((4, 6, 6)), np.empty((8, 6)), np.empty((8, 1))))
    choices, tokens = np.arange(8)[:, None] % 3, tokens * (np.arange(8) > 0)[:, None]  # `relu` has a rule for 0.
    for change in jnp.negative, functools.partial(jnp.clip, min=-0.1, max=0.1):

        def fn(own, rows, change=change):
            return with_cotangent(change)(jax.nn.relu(rows @ own))

        def gradients(mix):
            return jax.jit(jax.grad(lambda w, x: mix(fn, w, x, choices, gates).sum(), (0, 1)))(weights, tokens)

        with jax.set_mesh(plan_of(expert=2).mesh):
            found = gradients(jd.experts)
        assert_close(found, gradients(dense), 1e-5)


def test_ignored_tokens_leave_no_nan_even_on_a_device_that_has_no_others():
    def fn(own, rows):
        return rows @ own / jnp.linalg.norm(rows @ own, axis=-1, keepdims=True)

    def gradient(mix, *by_token):
        return jax.jit(jax.grad(lambda weights: mix(fn, weights, *by_token).sum()))(weights)

    weights, tokens = random_like((np.empty((2, 6, 6)), np.empty((5, 6))))
    is_real = (np.arange(5) < 3)[:, None]
    by_token = tokens * is_real, np.where(is_real, 1, -1), np.where(is_real, 1.0, np.nan)
    with jax.set_mesh(plan_of(fsdp=2, expert=2).mesh):
        found = gradient(jd.experts, *by_token)
    assert_close(found, gradient(dense, *(x[:3] for x in by_token)), 1e-5)


def test_bad_input_is_named():
    weights, tokens, choices, gates = np.ones((3, 4, 4)), np.ones((5, 4)), np.zeros((5, 2), int), np.ones((5, 2))

    def mix(fn=lambda own, rows: rows @ own, weights=weights, tokens=tokens, choices=choices, gates=gates):
        return jd.experts(fn, weights, tokens, choices, gates)

    for message, given in {
        r"first dims are \{'a': \(3,\), 'b': \(2,\)\}": {"weights": {"a": weights, "b": weights[:2]}},
        "tokens is int32": {"tokens": choices},
        r"choices is float32\[5, 2\].*top_k": {"choices": gates},
        r"gates float32\[5\]": {"gates": gates[:, 0]},
        r"fn gives float32\[\]": {"fn": lambda own, rows: rows.sum()},
        "reduces over its rows at .*test_experts.py": {"fn": lambda own, rows: rows / jnp.std(rows)},
        "draws random numbers at .*test_experts.py": {
            "fn": lambda own, x: x * jax.random.normal(jax.random.key(0), x.shape)
        },
    }.items():
        with pytest.raises(ValueError, match=message):
            mix(**given)
    assert np.isnan(mix(choices=choices + 3 * (np.arange(5) == 1)[:, None])).any(1).tolist() == [0, 1, 0, 0, 0]
    assert mix(tokens=tokens[:0], choices=choices[:0], gates=gates[:0]).shape == (0, 4)


PLANS = [
    ({"expert": 4}, {}),
    ({"data": 2}, {}),
    ({"fsdp": 2, "model": 2}, {}),
    ({"data": 2, "fsdp": 2, "expert": 2}, {"accumulate": 2}),
    ({"expert": 2, "sequence": 2, "model": 2}, {}),
    ({"expert": 2, "shard": "optimizer"}, {"offload": True}),
    ({"stage": 2, "expert": 2, "data": 2}, {}),
    ({"stage": 2}, {}),
    ({"stage": 2, "expert": 2, "model": 2, "recompute": True}, {}),
]


@pytest.mark.exhaustive
@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(("sizes", "options"), PLANS, ids=str)
def test_training_with_a_balance_term_equals_one_device(sizes, options):
    trainer = jd.distribute(loss_with(balance=3.0), synced(SGD), plan_of(**sizes), **options)
    assert_matches_one_device(
        trainer, SGD, mixture.params(), mixture.batches(), loss_fn=loss_with(dense, 3.0), tolerance=1e-4
    )


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("sizes", [{"expert": 2, "data": 2}, {"fsdp": 2, "model": 2}, {"data": 1}], ids=str)
def test_ragged_products_become_one_call(sizes):
    adam, (batch, _) = optax.adam(0.01), mixture.batches()
    trainer = jd.distribute(loss_with(ragged), synced(adam), plan_of(**sizes))
    state = assert_matches_one_device(
        trainer, adam, mixture.params(), [batch], loss_fn=loss_with(dense), tolerance=1e-4
    )
    report = trainer.report(state, batch)
    assert [x.how for x in report.fusions if x.kind == "experts"] == ["kernel"] and "by jaxdist.experts" in repr(report)
    assert "ragged" not in trainer.lower(state, batch).as_text().replace("test_ragged", "")
    if "expert" in sizes:
        assert report.leaves["params/layers/0/experts/up"].shard_shape == (4, 8, 12)


BETWEEN = {
    "a bias": lambda hidden, bias: jnp.tanh(hidden + bias),
    "a custom derivative": lambda hidden, _: with_cotangent(jnp.negative)(hidden),
    "a sum over the rows": lambda hidden, _: jnp.cumsum(hidden, 0),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("between", BETWEEN)
def test_ragged_products_with_rows_to_spare_and_more_between_them(between):
    def loss_fn(p, x):
        sizes, owners = jnp.array([3, 0, 2, 1]), np.array([0, 0, 0, 2, 2, 3, 3, 3])
        hidden = BETWEEN[between](lax.ragged_dot(x, p["up"], sizes), p["bias"][owners])
        return ((1 + lax.ragged_dot(hidden, p["down"], sizes)) ** 2).mean()

    params = random_like({"up": np.empty((4, 8, 6)), "bias": np.empty((4, 6)), "down": np.empty((4, 6, 8))})
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(expert=2))
    assert_matches_one_device(trainer, SGD, params, [mixture.batches()[0][:, 0]], tolerance=1e-4)


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_32_experts_take_their_useful_operations_and_only_tokens_travel():
    count, width, hidden, tokens, devices = 32, 64, 128, 4096, 4

    def loss_fn(weights, batch):
        return (
            jd.experts(gated, weights["experts"], weights["scale"] * batch["x"], batch["choices"], batch["gates"]) ** 2
        ).mean()

    params = {"experts": mixture.expert_shapes(count, width, hidden), "scale": jax.ShapeDtypeStruct((), "float32")}
    batch = {
        "x": np.ones((tokens, width), "float32"),
        "choices": np.ones((tokens, 2), "int32"),
        "gates": np.ones((tokens, 2), "float32"),
    }
    trainer = jd.distribute(loss_fn, synced(optax.adam(0.1)), plan_of(expert=devices))
    state = trainer.init(params, batch=batch)
    report, compiled = trainer.report(state, batch), trainer.lower(state, batch).compile()

    useful = 6 * 3 * width * hidden * 2 * tokens
    assert report.model_flops == useful
    assert useful / devices <= read_work(compiled.as_text()).flops <= 1.3 * useful / devices
    there_and_back = 2 * 2 * (2 * tokens / devices) * 4 * width * (devices - 1) / devices  # in both passes
    assert there_and_back <= report.bytes_per_step <= 1.3 * there_and_back
    assert {c.kind for c in report.collectives if c.bytes > 64} == {"all-to-all"}
    held = 4 * 3 * count * width * hidden / devices
    assert (report.memory["params"], report.memory["opt_state"]) == pytest.approx((held, 2 * held), abs=16)


@pytest.mark.exhaustive
def test_under_a_half_precision_the_tokens_travel_in_it():
    def run(mix, plan):
        def loss_fn(weights, batch):
            return (mix(gated, weights, *batch) ** 2).mean()

        trainer = jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan, precision="bfloat16")
        state, _ = train(trainer, weights, [batch])
        return jax.tree.map(jnp.subtract, weights, trainer.params(state, host=True)), trainer.lower(
            state, batch
        ).as_text()

    weights, tokens = random_like((mixture.expert_shapes(4, 8, 12), np.empty((512, 8))), scale=0.5)
    batch = tokens, np.zeros((512, 1), int), np.ones((512, 1), "float32")  # One expert sums over many turns.
    (found, text), (expected, _) = run(jd.experts, plan_of(expert=2)), run(dense, plan_of(data=1))
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(x - y) < 0.01 * np.linalg.norm(y)
    sent = [line for line in text.splitlines() if "all_to_all" in line or "dot_general" in line]
    assert sent and not any("xf32>" in line for line in sent)


@pytest.mark.exhaustive
def test_a_checkpoint_resumes_with_other_expert_devices_or_none(tmp_path):
    tx, (first, second) = synced(optax.sgd(0.1, 0.9)), mixture.batches()
    trainer = jd.distribute(loss_with(), tx, plan_of(expert=4))
    state, _ = train(trainer, mixture.params(1), [first])
    with jd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(state)
    expected = trainer.params(trainer.step(state, second)[0], host=True)
    for plan in plan_of(expert=2, fsdp=2), plan_of(data=2):
        trainer = jd.distribute(loss_with(), tx, plan)
        state = jd.Checkpointer(tmp_path).restore(trainer.init(jax.eval_shape(lambda: mixture.params(1)), batch=first))
        assert_close(trainer.params(trainer.step(state, second)[0], host=True), expected)


def test_an_axis_that_does_not_suit_the_model_is_refused():
    def init(loss_fn, count, **sizes):
        jd.distribute(loss_fn, synced(SGD), plan_of(**sizes)).init(mixture.params(1, count), batch=mixture.batches()[0])

    with pytest.raises(ValueError, match=r"down has 6 experts, which do not divide by expert=4. Use expert=2"):
        init(loss_with(), 6, expert=4)
    with pytest.raises(ValueError, match=r"do not divide by expert=4 x model=2. Use expert=2"):
        init(loss_with(), 4, expert=4, model=2)
    with pytest.raises(ValueError, match=r"no weight of the loss goes into jaxdist.experts.*for fsdp"):
        init(loss_with(dense), 4, expert=2)


@pytest.mark.exhaustive
def test_the_config_verify_and_compression_know_the_axis():
    config = jd.DistributedTrainingConfig(
        strategy="hybrid", mesh={"data": 2, "expert": 2}, num_workers=4, compression="bfloat16"
    )
    trainer, (batch, _) = config.build(loss_with(balance=3.0), SGD), mixture.batches()
    assert repr(trainer.plan) == "Plan(data=2, expert=2)"
    assert jd.verify(trainer, mixture.params(1), batch).errors["the loss and its gradients match one device"] < 1e-4
    assert "expert=2" in trainer.report(trainer.init(mixture.params(1)), batch).to_html()


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_auto_plan_splits_experts_that_outweigh_their_tokens():
    """`model=4` sends seven times as much, which decides on links as fast as gloo's. In one process, it is a tie."""
    params = jax.eval_shape(lambda: mixture.params(1, count=16, width=128, hidden=512))
    batch = jax.ShapeDtypeStruct((8, 64, 128), "float32")
    rates = {"flops": 1.2e11, "memory_bandwidth": 1.5e10, "bandwidth": 1e9}
    tx, devices = synced(optax.adam(0.1)), jax.devices()[:4]
    plan = jd.auto_plan(loss_with(), tx, params, batch, devices=devices, shortlist=3, **rates)
    assert plan.mesh.shape.get("expert", 1) > 1
