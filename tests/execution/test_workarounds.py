"""Each test shows a fault of JAX or XLA, and that the library avoids it. When the first half fails, drop the remedy."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxdist as jd
from jaxdist._collectives import mean
from jaxdist._passes import constrain, old_workarounds, workarounds
from jaxdist._training import chain
from tests.execution.kernels import PARAMS, batch_of, pallas_square, partitioned_square, with_derivative
from tests.models import assert_matches_one_device, one_device, plan_of, random_like, synced
from tests.processes.jobs import ENVIRONMENT, TIMEOUT, launcher, run_fresh
from tests.sweeps.settings import assert_drawn_clients_like_real_devices, weighed

SGD = optax.sgd(1.0)
on_jax_0_10 = pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="The fault is in the oldest supported JAX.")
until_jax_0_12_1 = pytest.mark.skipif(jax.__version_info__ >= (0, 12, 2), reason="The fault went with jax 0.12.2.")


@pytest.fixture
def without(monkeypatch):
    def switch_off(rule):
        monkeypatch.setattr(workarounds if hasattr(workarounds, rule) else old_workarounds, rule, lambda *_: None)

    return switch_off


def trainer_and_state(loss_fn, params, batch, **options):
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**options), independent_microbatches=True)
    return trainer, trainer.init(params, batch=batch)


def lowered(loss_fn, params, batch, **options):
    trainer, state = trainer_and_state(loss_fn, params, batch, **options)
    return trainer.lower(state, batch)


def convolution(groups):
    def loss_fn(kernel, x):
        numbers = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": groups}
        return (lax.conv_general_dilated(x, kernel, (1,), "SAME", **numbers) ** 2).mean()

    return loss_fn, *random_like((np.empty((3, 6 // groups, 6)), np.empty((16, 32, 6))))


def test_vmap_gathers_the_replicas_for_a_convolution(without):
    def sent_between_replicas():
        loss_fn, kernel, x = convolution(1)
        trainer, state = trainer_and_state(loss_fn, kernel, x, data=2, fsdp=2)
        return sum(c.bytes_per_step for c in trainer.report(state, x).collectives if "data" in c.axes) / kernel.nbytes

    assert sent_between_replicas() < 1
    without("convolve_within_replicas")
    assert sent_between_replicas() > 2


def train_a_spaced_convolution(tokens, width, stride, padding, dilations=(1, 1), **sizes):
    def loss_fn(weights, x):
        spacing, numbers = [(n,) for n in dilations], ("NWC", "WIO", "NWC")
        return weighed(lax.conv_general_dilated(x @ weights[0], weights[1], (stride,), [padding], *spacing, numbers))

    weights, x = random_like(((np.empty((4, 4)), np.empty((width, 4, 4))), np.empty((2, tokens, 4))))
    assert_matches_one_device(jd.distribute(loss_fn, synced(SGD), plan_of(**sizes)), SGD, weights, [x], tolerance=1e-4)


def test_a_strided_filter_that_is_longer_than_a_shard_gives_a_wrong_gradient(without):
    train_a_spaced_convolution(12, 5, 2, (0, 0), sequence=4)
    without("convolve_short_dims_whole")
    without("gather_windows")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        train_a_spaced_convolution(12, 5, 2, (0, 0), sequence=4)


@pytest.mark.exhaustive
@pytest.mark.sweep(every=8)
@pytest.mark.filterwarnings("ignore:The sequence is gathered")
@pytest.mark.parametrize("sizes", [{"sequence": 4}, {"data": 2, "sequence": 4}, {"fsdp": 2, "sequence": 2}], ids=str)
@pytest.mark.parametrize(("stride", "dilations"), [(2, (1, 1)), (3, (1, 2)), (1, (2, 1)), (2, (2, 1))], ids=str)
@pytest.mark.parametrize(
    ("tokens", "width", "padding"),
    [(4, 7, (6, 6)), (4, 4, (2, 2)), (8, 5, (4, 0)), (20, 9, (0, 0)), (20, 5, (0, 0)), (24, 5, (2, 2))],
    ids=str,
)
def test_strided_and_dilated_filters_about_as_long_as_a_shard(tokens, width, padding, stride, dilations, sizes):
    train_a_spaced_convolution(tokens, width, stride, padding, dilations, **sizes)


@pytest.mark.filterwarnings("ignore:The sequence is gathered")
def test_max_pooling_along_split_tokens_gets_a_wrong_gradient(without):
    def loss_fn(weights, x):
        return (lax.reduce_window(x @ weights, -np.inf, lax.max, (1, 2, 1), (1, 1, 1), "VALID") ** 2).mean()

    def error():
        trainer, state = trainer_and_state(loss_fn, weights, x, sequence=4)
        return np.abs(trainer.step(state, x)[0].params - one_device(loss_fn, SGD, weights, [x])[0]).max()

    weights, x = random_like((np.empty((4, 4)), np.empty((2, 16, 4))))
    assert error() < 1e-5
    without("pool_whole")
    assert error() > 1e-2 if jax.__version_info__ < (0, 12, 2) else error() < 1e-5


@pytest.mark.filterwarnings("ignore:The sequence is gathered")
def test_pooling_by_a_window_that_is_longer_than_a_shard_gets_a_wrong_gradient(without):
    def loss_fn(weights, x):
        padding, dilation = [(0, 0)] * 3, (1, 2, 1)
        return weighed(lax.reduce_window(x @ weights, 0.0, lax.add, (1, 9, 1), (1, 2, 1), padding, dilation))

    def error():
        trainer, state = trainer_and_state(loss_fn, weights, x, sequence=4)
        return np.abs(trainer.step(state, x)[0].params - one_device(loss_fn, SGD, weights, [x])[0]).max()

    weights, x = random_like((np.empty((4, 4)), np.empty((2, 8, 4))))
    assert error() < 1e-5
    without("pool_short_dims_whole")
    assert error() > 1e-2


def train_with_a_fourier_transform(**sizes):
    def loss_fn(weights, x):
        return jnp.sin(jnp.fft.irfft(jnp.fft.rfft(x @ weights, axis=1), axis=1) @ weights).mean()

    weights, x = random_like((np.empty((4, 4)), np.empty((4, 16, 4))))
    with pytest.warns(UserWarning, match="fft along the tokens"):
        trainer, state = trainer_and_state(loss_fn, weights, x, **sizes)
        trained = np.asarray(trainer.step(state, x)[0].params)
    np.testing.assert_allclose(trained, one_device(loss_fn, SGD, weights, [x])[0], atol=1e-5)


@pytest.mark.optimized
@pytest.mark.parametrize("sizes", [{"data": 2, "sequence": 4}, {"data": 2, "fsdp": 2, "sequence": 2}], ids=str)
def test_a_fourier_transform_along_split_tokens(sizes):
    train_with_a_fourier_transform(**sizes)


@until_jax_0_12_1
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="The fault came with jax 0.12.")
@pytest.mark.cpu_only
@pytest.mark.optimized
def test_a_fourier_transform_along_split_tokens_does_not_run(without):
    without("transform_whole")
    with pytest.raises(jax.errors.JaxRuntimeError, match="layout"):
        train_with_a_fourier_transform(data=2, sequence=4)


def train_on_short_tokens():
    def loss_fn(table, tokens):
        return jnp.sin(jnp.take(table, tokens, axis=0)).mean()

    table, tokens = random_like(np.empty((7, 4))), np.arange(18, dtype=np.uint16).reshape(2, 9) % 7
    assert_matches_one_device(jd.distribute(loss_fn, synced(SGD), plan_of(sequence=2)), SGD, table, [tokens])


def test_tokens_of_16_bits_that_do_not_divide():
    train_on_short_tokens()


@on_jax_0_10
@pytest.mark.cpu_only
def test_xla_aborts_if_it_pads_such_tokens_itself():
    code = (
        "import jaxdist as jd; jd.simulate_devices(2); from tests.execution import test_workarounds as tests; "
        "tests.old_workarounds.scatter_at_int32 = tests.old_workarounds.pad_lookups = lambda *_: None; "
        "tests.train_on_short_tokens()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=ENVIRONMENT, timeout=TIMEOUT, capture_output=True, text=True
    )
    assert "IsScalarWithElementType" in done.stderr


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("rows", [1, 3, 4])
@pytest.mark.parametrize("groups", [6, 2])
@pytest.mark.parametrize(
    "sizes", [{"fsdp": 4}, {"data": 2, "fsdp": 2}, {"fsdp": 2, "model": 2}, {"data": 2, "fsdp": 2, "model": 2}], ids=str
)
def test_grouped_kernels_with_few_rows_on_a_device(sizes, groups, rows):
    loss_fn, kernel, x = convolution(groups)
    assert_matches_one_device(jd.distribute(loss_fn, synced(SGD), plan_of(**sizes)), SGD, kernel, [x[:rows]])


@on_jax_0_10
def test_grouped_kernels_get_wrong_gradients(without):
    loss_fn, kernel, x = convolution(3)

    def error():
        trainer, state = trainer_and_state(loss_fn, kernel, x, fsdp=2, model=2)
        return np.abs(trainer.step(state, x)[0].params - one_device(loss_fn, SGD, kernel, [x])[0]).max()

    assert error() < 1e-5
    without("sum_batch_groups_by_hand")
    assert error() > 1e-2


def routed(experts, x):
    """Each token goes to one of three experts, by its first feature."""
    chosen = (x[:, 0] > -0.5).astype(int) + (x[:, 0] > 0.5)
    return (lax.ragged_dot(x[jnp.argsort(chosen)], experts, jnp.bincount(chosen, length=3)) ** 2).mean()


def densely_routed(experts, x):
    chosen = (x[:, 0] > -0.5).astype(int) + (x[:, 0] > 0.5)
    return (jnp.einsum("bd,bde->be", x, experts[chosen]) ** 2).mean()


EXPERTS, TOKENS = random_like((np.empty((3, 8, 8)), np.empty((16, 8))))


@pytest.mark.parametrize("options", [{"fsdp": 2}, {"data": 2, "model": 2}], ids=str)
def test_ragged_products_reach_every_expert(options):
    trainer = jd.distribute(routed, synced(SGD), plan_of(**options))
    state = assert_matches_one_device(trainer, SGD, EXPERTS, [TOKENS], loss_fn=densely_routed)
    assert (np.abs(state.params - EXPERTS).max((1, 2)) > 0.01).all()


def constrained(w, x):
    return (lax.with_sharding_constraint(x, P(("data", "fsdp"))) @ w[0]).mean()


@pytest.mark.parametrize(
    ("rule", "job", "error"),
    [
        ("batch_ragged_matmuls", (routed, EXPERTS, TOKENS), NotImplementedError),
        (
            "inline_custom_partitioning",
            (with_derivative(partitioned_square()), PARAMS, batch_of()),
            NotImplementedError,
        ),
        ("constrain_within_replicas", (constrained, EXPERTS, TOKENS), ValueError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_vmap_refuses_an_operation(rule, job, error, without, monkeypatch):
    monkeypatch.setattr("jaxdist._passes.to_experts.is_ragged", lambda eqn: False)  # as under fuse=False
    assert "stablehlo" in lowered(*job, data=2, model=2).as_text()
    without(rule)
    with pytest.raises(error):
        lowered(*job, data=2, model=2)


def test_a_tpu_refuses_a_bare_pallas_kernel(without):
    without("keep_pallas_whole")
    loss_fn = with_derivative(lambda x: pallas_square(x, interpret=False))
    trainer, state = trainer_and_state(loss_fn, PARAMS, batch_of(), fsdp=2)
    with pytest.raises(NotImplementedError, match="cannot be automatically partitioned"):
        jax.jit(trainer.step).trace(state, batch_of()).lower(lowering_platforms=("tpu",))


def test_the_compiler_would_move_activations_in_place_of_weights(monkeypatch):
    def deep(layers, x):
        return (lax.scan(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None), x, layers)[0] ** 2).mean()

    def sent():
        layers, x = (np.ones((2, 16, 64), np.float32), np.ones((2, 64, 16), np.float32)), np.ones((8, 512, 16))
        trainer, state = trainer_and_state(deep, layers, x, data=2, fsdp=2, model=2)
        return sum(c.bytes_per_step for c in trainer.report(state, x).collectives if "fsdp" in c.axes)

    with_rule = sent()
    monkeypatch.setattr(constrain, "shard_by_examples", lambda *args: lambda eqn: None)
    assert sent() > 4 * with_rule


@pytest.mark.parametrize(
    ("sizes", "body", "message"),
    [
        ((1, 2), "jax.lax.psum(x, 'data')", "Cross-partition allreduce must be in"),
        pytest.param(
            (2, 2),
            "jax.lax.psum(x.astype('bfloat16'), 'data')",
            "Invalid binary instruction opcode copy",
            marks=until_jax_0_12_1,
        ),
    ],
    ids=["an axis of size 1", "a bfloat16 sum"],
)
def test_a_partly_manual_shard_map_fails(sizes, body, message):
    """That is why the model is never mapped so, and the chain only with several replicas and float32 sums."""
    script = f"""if True:
        import jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 4)
        mesh = jax.make_mesh({sizes}, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
        specs = dict(in_specs=jax.P("data"), out_specs=jax.P())
        mapped = jax.shard_map(lambda x: {body}, mesh=mesh, axis_names={{"data"}}, **specs)
        jax.jit(mapped)(jax.device_put(np.ones((2, 2), "float32"), jax.NamedSharding(mesh, jax.P("data", "model"))))
    """
    run = subprocess.run(
        [sys.executable, "-c", script], env=ENVIRONMENT, timeout=TIMEOUT, capture_output=True, text=True
    )
    assert run.returncode and message in run.stderr


@pytest.mark.optimized
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="The fault came with a later JAX.")
def test_a_fused_update_of_a_per_replica_state_is_not_in_place(monkeypatch):
    def temporaries():
        tx = optax.chain(jd.no_sync(), optax.adam(0.1))
        trainer, x = jd.distribute(lambda w, x: ((x @ w) ** 2).mean(), tx, plan_of(data=2)), np.ones((2, 256))
        return trainer.report(trainer.init(np.ones((256, 256), np.float32)), x).memory["temporaries"]

    with_barriers = temporaries()
    monkeypatch.setattr(chain.lax, "optimization_barrier", lambda tree: tree)
    assert temporaries() > with_barriers


def test_the_offsets_into_a_bucket_are_hidden_from_the_cpu_compiler_alone():
    leaves = [jnp.ones(3)] * 2
    traced = jax.jit(lambda flat: mean.unpack(flat, leaves)).trace(jnp.ones(6))
    hidden = {
        name: "optimization_barrier" in traced.lower(lowering_platforms=(name,)).as_text()
        for name in ("cpu", "cuda", "tpu")
    }
    assert hidden == {"cpu": True, "cuda": False, "tpu": False}


SWEEP = """
    import jax, jax.numpy as jnp, numpy as np, optax
    import jaxdist as jd
    from jaxdist._training import programs

    jd.simulate_devices(8)
    {change}
    tx = optax.chain(jd.all_reduce(), optax.sgd(0.1))
    trainers = [jd.distribute(lambda w, x: jnp.tanh(w @ w).mean() * x, tx) for _ in range(6)]
    states = [trainer.init(np.ones((256, 256), "float32")) for trainer in trainers]
    for _ in range(40):
        states = [trainer.step(state, np.ones(8))[0] for trainer, state in zip(trainers, states)]
    print(sum(int(state.step) for state in states))
"""


@on_jax_0_10
def test_host_devices_deadlock_unless_all_trainers_share_one_queue():
    assert run_fresh(SWEEP.format(change="")) == ["240"]
    unthrottled = "if True:" + SWEEP.format(change="programs.throttle = lambda *args: None")
    with pytest.raises(subprocess.TimeoutExpired):
        subprocess.run([sys.executable, "-c", unthrottled], env=ENVIRONMENT, timeout=20, capture_output=True)


def embedding_error(shape, **sizes):
    def loss_fn(params, ids):
        return jnp.sin(params["table"][ids] @ params["w"]).mean()

    params = random_like({"table": np.empty((32, 16)), "w": np.empty((16, 32))}, 0.3)
    ids = np.random.default_rng(0).integers(32, size=shape)
    trainer, state = trainer_and_state(loss_fn, params, ids, **sizes)
    gradient = params["table"] - trainer.step(state, ids)[0].params["table"]
    return np.abs(gradient - jax.grad(loss_fn)(params, ids)["table"]).max()


def test_an_embedding_of_tokens_or_rows_that_do_not_divide():
    assert embedding_error((8, 63), sequence=2, model=2) < 1e-6
    assert embedding_error((1, 63), fsdp=2, sequence=2, model=2) < 1e-6


@on_jax_0_10
def test_xla_adds_its_padding_to_row_0_of_an_embedding(without):
    without("pad_lookups")
    assert embedding_error((8, 63), sequence=2, model=2) > 1e-4


@pytest.mark.optimized
def test_xla_gathers_the_rows_of_a_top_k(without):
    scores = np.array([[1, 3, 3, 0], [-np.inf, -np.inf, 2, -np.inf], [0, np.nan, 5, 5], [4, 3, 2, 1]] * 16, np.float32)

    def top(w, x):
        return lax.top_k(w * x, 3)

    def run():
        trainer = jd.distribute(lambda w, x: top(w, x)[0].mean(), synced(SGD), plan_of(fsdp=2))
        state = trainer.init(1.0)
        return trainer.predict(top, state, scores), trainer.report(state, scores).bytes_per_step

    found, sent = run()
    jax.tree.map(np.testing.assert_array_equal, found, top(1.0, scores))
    without("top_by_maxima")
    assert sent < 64 < scores.nbytes / 2 <= run()[1]


def test_xla_drops_an_update_that_sticks_out_of_a_split_dim(without):
    def updated():
        trainer = jd.distribute(lambda w, x: w * x, synced(SGD), plan_of(fsdp=2))
        return trainer.predict(lambda w, x: lax.dynamic_update_slice(x, w[None], [99]), trainer.init(2.0), np.ones(4))

    assert updated().tolist() == [1, 1, 1, 2]
    without("clamp_updates")
    assert updated().tolist() == [1, 1, 1, 1]


def test_a_maximum_over_devices_passes_over_a_nan(without):
    def largest():
        trainer = jd.distribute(lambda w, x: w * x.max(), synced(SGD), plan_of(fsdp=4))
        return [trainer.evaluate(trainer.init(1.0), np.roll([np.nan, 1, 2, 3], i))["loss"] for i in range(4)]

    assert np.isnan(largest()).all()
    without("keep_nan_in_extremes")
    assert not np.isnan(largest()).all()


def pooled_over(*window):
    return lambda h: lax.reduce_window(h, -np.inf, lax.max, window, (1, 1, 1), "SAME")


def convolved(groups):
    kernel, numbers = random_like(np.empty((3, 6 // groups, 6))), ("NWC", "WIO", "NWC")
    return lambda h: lax.conv_general_dilated(
        h, kernel * h.mean(), (1,), "SAME", dimension_numbers=numbers, feature_group_count=groups
    )


def by_expert(h):
    tokens = h.reshape(-1, 6)
    return lax.ragged_dot(tokens, jnp.stack([h[0, :1].T * h[0, :1]] * 2), jnp.array([1, len(tokens) - 1]))


# For each workaround that rewrites an operation, programs that have it. They take `[rows, tokens, 6]`.
REWRITTEN = {
    "convolution": convolved(1),
    "grouped convolution": convolved(2),
    "depthwise convolution": convolved(6),
    "a kernel for each example": jax.vmap(lambda h: jax.vmap(lambda x: jnp.convolve(x, x[:2], "same"), 1, 1)(h)),
    "pooling of tokens": pooled_over(1, 2, 1),
    "sums in long windows": lambda h: lax.reduce_window(h, 0.0, lax.add, (2, 9, 1), (1, 2, 1), "SAME"),
    "pooling of rows": pooled_over(3, 1, 1),
    "pooling of features": pooled_over(1, 1, 3),
    "fourier transform of tokens": lambda h: jnp.fft.fft(h, axis=1).real,
    "fourier transform of rows": lambda h: jnp.fft.fft(h, axis=0).real,
    "lookup": lambda h: h[0, 0][:, None][np.arange(h[..., 0].size, dtype=np.uint16).reshape(h.shape[:2]) % 6] * h,
    "top of features": lambda h: lax.top_k(h, 2)[0],
    "top of rows": lambda h: lax.top_k(h.T, 1)[0],
    "update": lambda h: lax.dynamic_update_slice(h, h[:1, :1, :2] ** 2, (99, 1, 5)),
    "one row added to": lambda h: h.at[-1].add(h[0]).at[0, :, 5].multiply(2.0, unique_indices=True),
    "one token set": lambda h: h.at[:, jnp.array(99)].set(1.0, mode="clip") + h[:, jnp.array([1])],
    "slice": lambda h: lax.dynamic_slice(h, (99, -99, 5), (1, 1, 2)),
    "extremes": lambda h: h.max(0) * h.min(1)[:1] + h.max(),
    "ragged matmul": by_expert,
}
AT_THE_EDGES = [{"fsdp": 4}, {"data": 2, "fsdp": 2}, {"data": 2, "fsdp": 2, "model": 2}, {"fsdp": 2, "sequence": 3}]


@pytest.mark.sweep(every=36)
@pytest.mark.filterwarnings("ignore:The sequence is gathered")
@pytest.mark.parametrize(("rows", "tokens"), [(1, 4), (3, 3), (4, 7), (6, 6)])
@pytest.mark.parametrize("sizes", AT_THE_EDGES, ids=str)
@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewritten_operation_at_the_edges(name, sizes, rows, tokens):
    def loss_fn(w, x):
        return weighed(REWRITTEN[name](jnp.tanh(x @ w[0]) @ w[1]))

    weights, x = random_like(((np.empty((6, 8)), np.empty((8, 6))), np.empty((rows, tokens, 6))), 0.5)
    plan = plan_of(**sizes, token_dim=1 if "sequence" in sizes else None)
    assert_matches_one_device(jd.distribute(loss_fn, synced(SGD), plan), SGD, weights, [x], tolerance=1e-4)


@pytest.mark.sweep(every=10)
@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewritten_operation_on_drawn_clients(name):
    def loss_fn(w, x):
        return weighed(REWRITTEN[name](jnp.tanh(x @ w[0]) @ w[1]))

    weights, x = random_like(((np.empty((6, 8)), np.empty((8, 6))), np.empty((24, 4, 6))), 0.5)
    assert_drawn_clients_like_real_devices(loss_fn, weights, x, fuse=False)


def test_vmap_refuses_the_gradient_of_a_grouped_convolution(without):
    without("batch_convolutions")
    with pytest.raises(NotImplementedError):
        test_a_rewritten_operation_on_drawn_clients("grouped convolution")


@on_jax_0_10
@pytest.mark.filterwarnings("ignore:The sequence is gathered")
def test_a_window_that_is_sharded_and_replicated_gives_a_wrong_gradient(without):
    case = "convolution", {"fsdp": 2, "sequence": 3}, 1, 4
    test_a_rewritten_operation_at_the_edges(*case)
    without("gather_windows")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        test_a_rewritten_operation_at_the_edges(*case)


@on_jax_0_10
@pytest.mark.cpu_only
def test_a_scatter_at_one_index_changes_other_rows(without):
    def error():
        trainer = jd.distribute(loss_fn, synced(SGD), plan_of(fsdp=4))
        return abs(trainer.step(trainer.init(1.0), x)[1]["loss"] - weighed(jnp.asarray(x).at[3].add(100.0)))

    def loss_fn(w, x):
        def sharded(x):
            return lax.with_sharding_constraint(x, P(None, "fsdp"))

        return w * weighed(lax.with_sharding_constraint(sharded(sharded(x.T).at[:, 3].add(100.0)) * w, P()).T)

    x = random_like(np.empty((6, 2)))
    assert error() < 1e-4
    without("scatter_at_two_indices")
    assert error() > 1e-2


FROM_OTHER_LINES = """
import faulthandler, sys, jax, numpy as np, optax, jaxdist as jd
from jaxdist._training import programs

jd.initialize()
if sys.argv[1] == "without":
    programs.drop_source_lines = lambda mesh: None
trainer = jd.distribute(lambda w, x: (w * x).mean(), optax.chain(jd.all_reduce(), optax.sgd(1.0)))
state, x = trainer.init(0.0), np.arange(4.0)
if jax.process_index() == 0:
    trainer.report(state, x)
faulthandler.dump_traceback_later(20, exit=True)
print("w =", trainer.step(state, x)[0].params, flush=True)
"""


@pytest.mark.exhaustive
@pytest.mark.cpu_only
def test_processes_hang_if_they_trace_from_other_lines(tmp_path):
    def finished(how):
        with launcher("-n", 2, "--devices-per-process", 1, "--grace", 1, tmp_path / "job.py", how) as process:
            return process.communicate(timeout=TIMEOUT)[0].count("w = -1.5")

    (tmp_path / "job.py").write_text(FROM_OTHER_LINES)
    assert finished("with") == 2
    assert finished("without") == (0 if jax.__version_info__ >= (0, 11) else 2)
