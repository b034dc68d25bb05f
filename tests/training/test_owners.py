"""Each matrix of an optimizer has one owner. The numbers are optax's own, and the FLOPs are read from the program."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import jaxdist as jd
from jaxdist import compression
from jaxdist._collectives.deal import Deal
from jaxdist._passes import owned_tasks
from tests import mixture
from tests.models import assert_close, assert_matches_one_device, optimized, plan_of, random_like, synced, train

WIDTH = 8
BATCHES = [random_like(np.empty((48, 4, WIDTH)), seed=seed) for seed in (1, 2, 3)]
MUON = optax.contrib.muon(0.02)


def on_last_dims(params):
    return jax.tree.map(lambda x: MuonDimensionNumbers(-2, -1), params)


STACKED_MUON = optax.contrib.muon(0.02, muon_weight_dimension_numbers=on_last_dims)


@pytest.fixture(autouse=True)
def any_size(request, monkeypatch):
    if "real_size" not in request.node.name:
        monkeypatch.setattr(owned_tasks, "SMALLEST_TASK", 1)
        monkeypatch.setattr(owned_tasks, "FLOPS_PER_BYTE", 1)


def weights(layers, *, stacked=False, width=WIDTH):
    layer = {"up": (width, 2 * width), "down": (2 * width, width)}
    stack = {name: np.empty((layers, *shape)) for name, shape in layer.items()}
    return random_like(stack if stacked else [jax.tree.map(lambda x: x[0], stack)] * layers, scale=0.3)


def loss_fn(params, x):
    def layer(x, w):
        return x + jnp.tanh(x @ w["up"]) @ w["down"], None

    if isinstance(params, dict):
        return (jax.lax.scan(layer, x, params)[0] ** 2).mean()
    for w in params:
        x, _ = layer(x, w)
    return (x**2).mean()


def shampoo(decomposition, every=2):
    """Preconditions both sides of each matrix. Its two stages meet in a global norm."""

    def basis_of(statistics, old):
        if decomposition == "qr":  # one step of orthogonal iteration, as in SOAP
            q, r = jnp.linalg.qr(statistics @ old)
            return q * jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))[..., None, :]
        values, vectors = jnp.linalg.eigh(statistics)
        return (vectors * (values / values.max(-1, keepdims=True))[..., None, :] ** -0.25) @ vectors.mT

    def init(params):
        def sides(x):
            return [jnp.broadcast_to(jnp.eye(n), (*x.shape[:-2], n, n)) for n in x.shape[-2:]] * 2

        return jnp.zeros((), int), list(map(sides, jax.tree.leaves(params)))

    def update(grads, state, params=None):
        count, old = state
        updates, new = [], []
        for g, (left, right, *bases) in zip(jax.tree.leaves(grads), old, strict=True):
            sides = [left + g @ g.mT, right + g.mT @ g]
            bases = jax.lax.cond(count % every == 0, lambda *x: list(map(basis_of, *x)), lambda _, x: x, sides, bases)
            updates.append(bases[0].mT @ g @ bases[1])
            new.append(sides + bases)
        return jax.tree.unflatten(jax.tree.structure(grads), updates), (count + 1, new)

    precondition = optax.GradientTransformation(init, update)
    return optax.chain(precondition, optax.clip_by_global_norm(0.5), precondition, optax.scale(-0.05))


def flops_of(tx, plan, params, batch=BATCHES[0], loss=loss_fn, **options):
    trainer = jd.distribute(loss, tx, plan, **options)
    return trainer.report(trainer.init(params, batch=batch), batch).optimizer_flops


def muon_flops(params):
    """Five iterations of three matmuls."""
    sides = [(np.prod(x.shape[:-2]), *sorted(x.shape[-2:])) for x in jax.tree.leaves(params)]
    return sum(count * 5 * 2 * (2 * m * m * n + m**3) for count, m, n in sides)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
@pytest.mark.parametrize(
    ("sizes", "layers", "busiest"),
    [
        optimized({"data": 4}, 4, 2),
        ({"data": 8}, 3, 1),
        ({"fsdp": 4}, 6, 3),
        ({"fsdp": 4, "shard": "optimizer"}, 2, 1),
        optimized({"data": 2, "fsdp": 2, "model": 2}, 4, 1),
        ({"data": 3, "fsdp": 2}, 3, 1),
        ({"fsdp": 2, "sequence": 2, "token_dim": 1}, 2, 1),
        ({"data": 2, "stage": 2}, 4, 2),
        ({"data": 2, "stage": 2, "pad_layers": True}, 3, 2),
    ],
    ids=str,
)
def test_muon_is_done_once(sizes, layers, busiest, stacked):
    params, optimizer = weights(layers, stacked=stacked), STACKED_MUON if stacked else MUON
    trainer = jd.distribute(loss_fn, synced(optimizer), plan_of(**sizes))
    state = assert_matches_one_device(trainer, optimizer, params, BATCHES, tolerance=1e-4)
    assert trainer.report(state, BATCHES[0]).optimizer_flops == busiest * muon_flops(params) / (2 * layers)


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
@pytest.mark.parametrize("decomposition", ["eigh", "qr"])
@pytest.mark.parametrize("sizes", [{"data": 4}, {"fsdp": 4}, {"data": 2, "model": 2}], ids=str)
def test_shampoo_is_done_once(sizes, decomposition, stacked):
    params, optimizer = weights(2, stacked=stacked), shampoo(decomposition)
    trainer = jd.distribute(loss_fn, synced(optimizer), plan_of(**sizes))
    state = assert_matches_one_device(trainer, optimizer, params, BATCHES, tolerance=1e-4)
    on_one_device = flops_of(synced(optimizer), plan_of(data=1), params)
    assert 0 < trainer.report(state, BATCHES[0]).optimizer_flops <= 1.15 * on_one_device / 4


@pytest.mark.sweep(every=2)
@pytest.mark.exhaustive
@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
def test_experts_stay_with_their_devices(stacked):
    params, batches = mixture.params(count=4, hidden=16), mixture.batches()
    loss = mixture.loss_with()
    if stacked:
        params, listed = jax.tree.map(lambda *xs: np.stack(xs), *params["layers"]), loss
        loss = lambda params, x: listed({"layers": [jax.tree.map(lambda w, i=i: w[i], params) for i in (0, 1)]}, x)  # noqa: E731
    trainer = jd.distribute(loss, synced(STACKED_MUON), plan_of(data=2, expert=2))
    state = assert_matches_one_device(trainer, STACKED_MUON, params, batches, tolerance=1e-3)
    report = trainer.report(state, batches[0])
    assert report.optimizer_flops <= 1.15 * muon_flops(params) / 4
    in_chain = [x for x in report.collectives if "jaxdist_chain" in x.source and "expert" in x.axes]
    assert sum(x.bytes for x in in_chain) < params_of_experts(params) / 2


def params_of_experts(params):
    return sum(x.nbytes for path, x in jax.tree.leaves_with_path(params) if "experts" in str(path))


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("tx", "options", "share"),
    [
        (synced(optax.apply_if_finite(MUON, 3)), {}, 1 / 4),
        (jd.accumulate(synced(MUON), 2), {}, 1 / 8),
        (synced(MUON), {"precision": "float16"}, 1 / 4),
        (synced(optax.contrib.muon(0.02, preconditioning="spectral", ns_coeffs="dion", adaptive=True)), {}, 1 / 4),
        # Replicas that differ, and those behind a slow link, share the work only along the other axes.
        (optax.chain(MUON, jd.average_parameters(every=2)), {}, 1 / 2),
        (optax.chain(jd.no_sync(), MUON), {}, 1 / 2),
        (optax.chain(jd.reduce_to_root(), MUON, jd.broadcast()), {}, 1 / 2),
        (optax.chain(jd.all_reduce(compress=compression.int8()), MUON), {}, 1 / 2),
    ],
    ids=["if finite", "accumulate", "float16", "spectral", "rounds", "no sync", "root", "compressed"],
)
def test_under_any_strategy_the_state_is_as_without_owners(tx, options, share):
    params, plan = weights(2), plan_of(data=2, fsdp=2)
    owned, plain = (jd.distribute(loss_fn, tx, plan, skip_passes=skipped, **options) for skipped in ((), "owners"))
    state, expected = (train(trainer, params, BATCHES, batch=BATCHES[0])[0] for trainer in (owned, plain))
    assert_close((state.params, state.opt_state), (expected.params, expected.opt_state), 1e-2 if options else 1e-4)
    assert owned.report(state, BATCHES[0]).optimizer_flops == share * muon_flops(params)


@pytest.mark.sweep(every=3)
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        synced(optax.contrib.galore(0.01, rank=8, update_proj_gap=2)),
        synced(optax.lbfgs(0.1, linesearch=None)),
        synced(optax.contrib.muon(0.02, preconditioning="aol", nesterov=False, mu_dtype="bfloat16")),
        synced(optax.inject_hyperparams(optax.contrib.muon, static_args=["ns_steps"])(0.02)),
        synced(optax.add_noise(0.1, 0.5, 0), MUON, optax.ema(0.5), optax.contrib.muon(1.0)),
        optax.chain(jd.all_reduce(compress=compression.power_sgd(2)), MUON),
    ],
    ids=["galore", "lbfgs", "aol", "injected", "twice", "power sgd"],
)
def test_any_chain_of_optax_with_matmuls_keeps_its_numbers(tx):
    trainers = (jd.distribute(loss_fn, tx, plan_of(data=2, model=2), skip_passes=x) for x in ((), "owners"))
    assert_close(*(train(trainer, weights(3), BATCHES, batch=BATCHES[0])[0].params for trainer in trainers), 1e-3)


def test_a_loss_on_the_whole_batch_shares_the_work_too_and_passes_verify():
    def coupled(params, x):
        return loss_fn(params, jax.nn.standardize(x, 0))

    trainer = jd.distribute(coupled, synced(MUON), plan_of(data=4))
    jd.verify(trainer, weights(2), BATCHES[0])
    assert flops_of(synced(MUON), plan_of(data=4), weights(2), loss=coupled) == muon_flops(weights(2)) / 4


def test_at_real_size_only_large_matrices_get_owners():
    def flops(optimizer, width):
        batch = jax.ShapeDtypeStruct((2, width), "float32")
        return flops_of(synced(optimizer), plan_of(data=2), weights(1, width=width), batch)

    assert flops(MUON, 32) == muon_flops(weights(1, width=32))
    assert flops(MUON, 128) == muon_flops(weights(1, width=128)) / 2
    assert flops(optax.adamw(0.1), 128) == 0


@pytest.mark.parametrize("entries", [1, 4, 12, 13])
def test_a_deal_gives_each_entry_to_one_device_and_brings_it_back(entries):
    sizes = {"data": 3, "fsdp": 2}
    deal, dims = Deal.choices(entries, sizes)[-1], [("fsdp",)]
    stack, counts = np.arange(1.0, entries * 4 + 1).reshape(entries, 4), deal.counts(list(sizes))

    def on_device(shards):
        positions = {axis: jax.lax.axis_index(axis) for axis in sizes}
        hand = deal.hand_out(shards, dims, positions)
        return hand[None, None], deal.collect(-hand, dims, positions)

    specs = {"in_specs": jax.P(None, "fsdp"), "out_specs": (jax.P("data", "fsdp"), jax.P(None, "fsdp"))}
    hands, back = jax.jit(jax.shard_map(on_device, mesh=plan_of(**sizes).mesh, check_vma=False, **specs))(stack)
    dealt = [row.tolist() for at in np.ndindex(3, 2) for row in np.asarray(hands)[at][: counts[at]]]
    assert sorted(dealt) == stack.tolist()
    np.testing.assert_array_equal(back, -stack)
