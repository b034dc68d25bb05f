"""Quantized frozen weights give the numbers of one device, are sharded as floats are, and travel in their own type."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix

import jaxdist as jd
from tests import mixture
from tests.accelerated import as_on_accelerators
from tests.models import assert_close, plan_of, random_like, synced, train
from tests.sweeps.settings import KEEP_GRADIENT

WIDTH, HIDDEN, LAYERS = 32, 64, 2
BATCH = random_like(np.empty((8, 4, WIDTH)), seed=1)


def in_blocks(qtype):
    return lambda w: qwix.quantize(
        w, qtype, channelwise_axes=[*range(w.ndim - 2), w.ndim - 1], tiled_axes={w.ndim - 2: 8}
    )


def by_hand(w):
    scale = jnp.abs(w).max(-2, keepdims=True) / 127
    return {"qvalue": jnp.round(w / scale).astype("int8"), "scale": scale}


FORMATS = {"int8": in_blocks("int8"), "int4": in_blocks("int4"), "nf4": in_blocks("nf4"), "by hand": by_hand}


def widened(layer):
    return {name: w["qvalue"] * w["scale"] if isinstance(w, dict) else qwix.dequantize(w) for name, w in layer.items()}


def block(x, w, lora):
    return x + jnp.tanh(x @ w["up"] + x @ lora["a"] @ lora["b"]) @ w["down"]


def listed(params, x, frozen):
    for lora, layer in zip(params, frozen, strict=True):
        x = block(x, widened(layer), lora)
    return (x**2).mean()


def checkpointed(params, x, frozen):
    for lora, layer in zip(params, map(widened, frozen), strict=True):
        x = jax.checkpoint(jax.jit(block))(x, layer, lora)
    return (x**2).mean()


def merged(params, x, frozen):
    for lora, w in zip(params, map(widened, frozen), strict=True):
        x += jnp.tanh(x @ (w["up"] + lora["a"] @ lora["b"])) @ w["down"]
    return (x**2).mean()


def scanned(params, x, frozen):
    x, _ = jax.lax.scan(lambda x, own: (block(x, widened(own[0]), own[1]), None), x, (frozen, params))
    return (x**2).mean()


def widened_before_a_scan(params, x, frozen):
    x, _ = jax.lax.scan(lambda x, own: (block(x, *own), None), x, (jax.vmap(widened)(frozen), params))
    return (x**2).mean()


LOSSES = [listed, checkpointed, merged, scanned, widened_before_a_scan]


def model(loss_fn, form):
    def layers(**shapes):
        tree = random_like({name: np.empty((LAYERS, *shape)) for name, shape in shapes.items()}, scale=0.2)
        return tree if "scan" in loss_fn.__name__ else [{name: x[i] for name, x in tree.items()} for i in range(LAYERS)]

    base = layers(up=(WIDTH, HIDDEN), down=(HIDDEN, WIDTH))
    return layers(a=(WIDTH, 2), b=(2, HIDDEN)), jax.jit(lambda w: jax.tree.map(FORMATS[form], w))(base)


def checked_report(trainer, params, frozen, batch=BATCH):
    """The report, once the gradient has been compared with that of one device."""
    state, _ = trainer.step(trainer.init(params, frozen=frozen, batch=batch), batch)
    assert_close(state.opt_state[1], jax.jit(jax.grad(trainer.loss_fn))(params, batch, frozen))
    return trainer.report(state, batch)


@pytest.mark.sweep(every=10)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("loss_fn", LOSSES)
def test_they_are_split_as_floats_are_and_gathered_in_their_own_type(loss_fn, form):
    params, frozen = model(loss_fn, form)
    report = checked_report(jd.distribute(loss_fn, KEEP_GRADIENT, plan_of(fsdp=2, model=2)), params, frozen)
    codes = {name: leaf for name, leaf in report.leaves.items() if name.endswith("qvalue")}
    assert {(name.split("/")[-2], leaf.reason) for name, leaf in codes.items()} == {("up", "column"), ("down", "row")}
    gathers = [x for x in report.collectives if x.kind == "all-gather" and x.dtype == "float32"]
    assert max(x.bytes for x in gathers) < 4 * WIDTH * HIDDEN / 4 / 2  # half of a widened shard


@pytest.mark.sweep(every=12)
@pytest.mark.parametrize("loss_fn", LOSSES)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"data": 2}, {"accumulate": 2}),
        ({"data": 2, "fsdp": 2, "model": 2}, {}),
        ({"fsdp": 3}, {}),
        ({"fsdp": 2, "shard": "optimizer"}, {"accumulate": 2}),
        ({"fsdp": 2, "sequence": 2, "token_dim": 1}, {}),
        ({"stage": 2, "fsdp": 2}, {}),
    ],
    ids=str,
)
def test_under_every_axis(sizes, options, loss_fn):
    with as_on_accelerators():
        checked_report(jd.distribute(loss_fn, KEEP_GRADIENT, plan_of(**sizes), **options), *model(loss_fn, "nf4"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("sizes", [{"fsdp": 2}, {"fsdp": 2, "expert": 2}], ids=str)
def test_quantized_experts(sizes):
    def loss_fn(params, x, frozen):
        layers = [layer | {"experts": widened(own)} for layer, own in zip(params["layers"], frozen, strict=True)]
        return mixture.loss_with()({"layers": layers}, x)

    params = mixture.params(hidden=16)
    frozen = [jax.tree.map(FORMATS["nf4"], layer.pop("experts")) for layer in params["layers"]]
    checked_report(jd.distribute(loss_fn, KEEP_GRADIENT, plan_of(**sizes)), params, frozen, mixture.batches()[0])


BLOCKS = {
    "along the last dim": lambda shape: (*shape[:-1], shape[-1] // 8, 8),
    "of the flattened weight": lambda shape: (np.prod(shape) // 8, 8),
}


@pytest.mark.parametrize("blocks", BLOCKS)
def test_blockwise_optimizer_state_is_split_as_its_weight_is(blocks):
    def quantized(x):
        x = x.reshape(BLOCKS[blocks](x.shape))
        scales = jnp.abs(x).max(-1, keepdims=True) / 127 + 1e-20
        return {"codes": jnp.round(x / scales).astype("int8"), "scales": scales}

    def update(grads, state, params=None):
        momentum = jax.tree.map(lambda g, old: g + 0.9 * (old["codes"] * old["scales"]).reshape(g.shape), grads, state)
        return optax.tree.scale(-0.01, momentum), jax.tree.map(quantized, momentum)

    def loss_fn(w, x):
        return ((jnp.tanh(x @ w["up"]) @ w["down"]) ** 2).mean()

    optimizer = optax.GradientTransformation(lambda w: jax.tree.map(lambda x: quantized(0 * x), w), update)
    params = random_like({"up": np.empty((WIDTH, HIDDEN)), "down": np.empty((HIDDEN, WIDTH))}, scale=0.2)
    trainers = [jd.distribute(loss_fn, synced(optimizer), plan) for plan in (plan_of(fsdp=2, model=2), plan_of(data=1))]
    state, expected = (train(trainer, params, [BATCH] * 2, batch=BATCH)[0] for trainer in trainers)
    assert_close(state.params, expected.params, 1e-4)
    report = trainers[0].report(state, BATCH)
    assert report.memory["opt_state"] == sum(x.nbytes for x in jax.tree.leaves(state.opt_state)) / 4
    in_chain = {x.kind for x in report.collectives if "jaxdist_chain" in x.source}
    assert in_chain <= (set() if blocks == "along the last dim" else {"all-to-all", "collective-permute"})
