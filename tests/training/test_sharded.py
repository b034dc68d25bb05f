"""Sharded plans give the numbers of one device, and really shard."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxdist as jd
from tests.models import (
    assert_close,
    assert_matches_one_device,
    mlp,
    mlp_batches,
    mlp_params,
    optimized,
    plan_of,
    random_like,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)

HYBRID, ZERO_1 = {"data": 2, "fsdp": 2, "model": 2}, {"fsdp": 8, "shard": "optimizer"}
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, 0.9))
OPTIMIZERS = {
    "clipped": CLIPPED,
    "adamw": optax.adamw(1e-2),
    "lamb": optax.lamb(1e-2),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8, eps=1e-6),
    "muon": optax.contrib.muon(1e-2, eps=1e-3),
}


@pytest.mark.sweep(every=8)
@pytest.mark.parametrize(
    ("options", "name", "accumulate"),
    [
        ({"fsdp": 8}, "clipped", 2),
        ({"fsdp": 8}, "muon", 1),
        optimized(ZERO_1, "adamw", 1),
        (ZERO_1, "adafactor", 1),
        ({"model": 4}, "clipped", 1),
        ({"model": 4}, "lamb", 1),
        optimized(HYBRID, "clipped", 4),
        (HYBRID, "muon", 1),
        (HYBRID, "adafactor", 1),
    ],
    ids=str,
)
def test_a_transformer_matches_one_device(options, name, accumulate):
    trainer = jd.distribute(transformer, synced(OPTIMIZERS[name]), plan_of(**options), accumulate=accumulate)
    assert_matches_one_device(
        trainer, OPTIMIZERS[name], transformer_params(), token_batches(3), by_loss=name in ("adamw", "lamb")
    )


def test_clipping_counts_split_and_whole_leaves_once():
    params = {"split": np.zeros(4, np.float32), "whole": np.zeros(1, np.float32)}
    tx = synced(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    trainer = jd.distribute(lambda p, x: 3 * p["split"][0] + 4 * p["whole"][0] + x, tx, plan_of(data=2, fsdp=4))
    state, _ = train(trainer, params, [np.zeros(8)])
    assert_close(state.params, {"split": np.array([-0.6, 0, 0, 0]), "whole": np.array([-0.8])})


def test_rules_on_the_expert_dim_give_expert_parallelism():
    def mixture(params, batch):
        gates = jax.nn.softmax(batch["x"] @ params["router"])
        gates *= gates >= jax.lax.top_k(gates, 2)[0][:, -1:]
        hidden = jax.nn.relu(jnp.einsum("bd,edh->beh", batch["x"], params["experts_in"]))
        return ((jnp.einsum("be,beh,ehd->bd", gates, hidden, params["experts_out"]) - batch["y"]) ** 2).mean()

    params = random_like(
        {"router": np.empty((8, 4)), "experts_in": np.empty((4, 8, 64)), "experts_out": np.empty((4, 64, 8))}, 0.3
    )
    trainer = jd.distribute(
        mixture, synced(CLIPPED), plan_of(data=2, model=4, rules=[("experts", P("model")), ("router", P())])
    )
    state = assert_matches_one_device(trainer, CLIPPED, params, mlp_batches())
    assert state.params["experts_in"].addressable_shards[0].data.shape == (1, 8, 64)
    assert trainer.report(state, mlp_batches()[0]).bytes_per_step < 2 * params["experts_in"].nbytes / 4 * 2


def share_held(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.filterwarnings("ignore:Compression and parameter averaging save")
@pytest.mark.parametrize("shard", ["all", "optimizer"])
def test_zero_holds_its_share_after_init_and_after_a_step(shard):
    tx = optax.chain(optax.adam(0.1), jd.average_parameters(jd.averaging.diloco(), every=2, fragments=2))
    trainer = jd.distribute(mlp, tx, jd.fully_sharded(shard=shard, devices=jax.devices()[:4]))
    state = trainer.init(mlp_params())
    for batch in mlp_batches(2):
        assert share_held(state.opt_state) <= 1.1 / 4
        assert share_held(state.params) == (1 / 4 if shard == "all" else 1)
        state, _ = trainer.step(state, batch)


def test_shard_none_splits_only_the_batch():
    trainer = jd.distribute(mlp, synced(optax.adam(0.1)), plan_of(data=2, fsdp=4, shard="none"))
    state = assert_matches_one_device(trainer, optax.adam(0.1), mlp_params(), mlp_batches())
    assert share_held((state.params, state.opt_state)) == 1
    assert {collective.kind for collective in trainer.report(state, mlp_batches()[0]).collectives} == {"all-reduce"}
    assert temporaries(deep, (16, 8, 8), (4096, 8), plan_of(fsdp=4, shard="none")) < 1.1 / 4 * temporaries(
        deep, (16, 8, 8), (4096, 8), plan_of(data=1)
    )


@pytest.mark.optimized
@pytest.mark.devices(8)
def test_a_model_from_a_function_is_born_sharded():
    """The model is a gigabyte; it is only compiled."""

    def make():
        return [jax.random.normal(key, (8192, 8192)) for key in jax.random.split(jax.random.key(0), 4)]

    trainer = jd.distribute(lambda p, x: sum(p)[0, x], optax.adam(0.1), jd.fully_sharded())
    memory = jax.jit(lambda: trainer.init(make)).lower().compile().memory_analysis()
    assert memory.output_size_in_bytes <= 1.1 * 3 * 2**30 / 8
    assert memory.temp_size_in_bytes < 2**30 / 2


def deep(layers, batch):
    return (jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), batch, layers)[0] ** 2).mean()


def temporaries(loss_fn, params, batch, plan, **options):
    trainer = jd.distribute(loss_fn, synced(optax.sgd(0.1)), plan, **options)
    params, batch = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, np.float32), (params, batch), is_leaf=lambda x: isinstance(x[0], int)
    )
    return trainer.report(trainer.init(params), batch).memory["temporaries"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.optimized
def test_scanned_layers_are_gathered_one_by_one_and_gradients_are_sharded(accumulate):
    model = 256 * 128 * 128 * 4  # the layers are the largest dim, and must not be the one that is split
    for fsdp in 2, 8:
        held = temporaries(deep, (256, 128, 128), (16, 128), plan_of(fsdp=fsdp), accumulate=accumulate)
        assert held < (accumulate + 0.5) * model / fsdp


@pytest.mark.optimized
def test_accumulation_holds_the_activations_of_one_microbatch():
    whole, cut = (temporaries(deep, (16, 8, 8), (4096, 8), plan_of(data=2), accumulate=k) for k in (1, 8))
    assert cut < 1.25 * whole / 8


@pytest.mark.parametrize(("options", "groups"), [(HYBRID, 3), ({"stage": 2, "fsdp": 2, "model": 2}, 1)], ids=str)
def test_grouped_and_pipelined_convolutions(options, groups):
    def block(kernel, x):
        numbers = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": groups}
        return jnp.tanh(jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", **numbers))

    loss_fn = jd.staged_loss(lambda p, x: x, block, lambda p, h, x: ((h - x) ** 2).mean())
    params, batch = random_like(({"blocks": np.empty((2, 3, 6 // groups, 6))}, np.empty((16, 4, 6))), 0.5)
    assert_matches_one_device(jd.distribute(loss_fn, synced(CLIPPED), plan_of(**options)), CLIPPED, params, [batch])


@pytest.mark.optimized
def test_small_vectors_are_gathered_together():
    def loss_fn(gains, x):
        for gain in gains:
            x = jnp.tanh(gain * x)
        return x.mean()

    gains, batches = random_like([np.empty(8)] * 6), [random_like(np.empty((16, 8)), seed=1)]
    trainer = jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(data=2, fsdp=4))
    state = assert_matches_one_device(trainer, optax.sgd(1.0), gains, batches)
    gathers = [c for c in trainer.report(state, batches[0]).collectives if c.kind == "all-gather"]
    assert [c.bytes for c in gathers] == [6 * 8 * 4 / 4]


def with_constraint(spec):
    def constrained(tree):
        return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, spec), tree)

    def update(grads, momentum, params):
        momentum = constrained(optax.tree.add(grads, momentum))
        return momentum, momentum

    return optax.GradientTransformation(lambda params: constrained(optax.tree.zeros_like(params)), update)


@pytest.mark.parametrize(
    ("sizes", "precision"), [({"data": 4}, None), ({"data": 2, "fsdp": 2}, None), ({"fsdp": 2}, "float16")], ids=str
)
def test_a_chain_may_have_sharding_constraints(sizes, precision):
    tx = synced(with_constraint(P("fsdp")), optax.sgd(1.0))
    trainer = jd.distribute(lambda w, x: (w * x).sum(-1), tx, plan_of(**sizes), precision=precision)
    weights, batch = np.zeros(4, np.float32), np.arange(16, dtype=np.float32).reshape(4, 4)
    state = trainer.init(weights)
    for _ in range(2):
        state, _ = trainer.step(state, batch)
    np.testing.assert_array_equal(trainer.params(state), -(1 + 2) * batch.mean(0))
    assert "the updates and the optimizer state match one device" in jd.verify(trainer, weights, batch).errors


def test_a_constraint_in_the_chain_that_names_the_replicas_is_refused():
    tx = synced(with_constraint(P("data")), optax.sgd(1.0))
    trainer = jd.distribute(lambda w, x: (w * x).sum(-1), tx, plan_of(data=2, fsdp=2))
    with pytest.raises(ValueError, match=r"names the axis 'data'.*Name 'fsdp' in its place"):
        trainer.init(np.zeros(4))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    "sizes", [{"fsdp": 4, "shard": "optimizer"}, {"data": 2, "fsdp": 2, "model": 2, "shard": "none"}], ids=str
)
@pytest.mark.exhaustive
def test_replicated_weights_have_their_accumulated_gradient_reduced_once(sizes):
    optimizer, batches = optax.sgd(0.1, 0.9), token_batches(2)
    trainer = jd.distribute(transformer, synced(optimizer), plan_of(**sizes), accumulate=2)
    state = assert_matches_one_device(trainer, optimizer, transformer_params(), batches)
    assert {x.trips for x in trainer.report(state, batches[0]).collectives if "fsdp" in x.axes} == {1}
