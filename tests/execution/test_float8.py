"""`precision="float8"`: which matmuls it takes, its numbers against NumPy, and what its rounding must not harm."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._analysis import float8
from tests import mixture
from tests.accelerated import as_on_accelerators
from tests.models import optimized, plan_of, random_like, synced, train
from tests.sweeps.settings import KEEP_GRADIENT

pytestmark = pytest.mark.filterwarnings("ignore:precision=.float8. asks for")
WIDTH, WORDS = 32, 48


@pytest.fixture(autouse=True)
def narrow_layers(monkeypatch):
    monkeypatch.setattr(float8, "SMALLEST_SIDE", 16)


def weights(*, stacked=False):
    shapes = {"q": (WIDTH, 2, 16), "k": (WIDTH, 2, 16), "o": (2, 16, WIDTH), "up": (64, WIDTH), "down": (64, WIDTH)}
    layer = {name: np.empty((2, *shape) if stacked else shape) for name, shape in shapes.items()}
    tree = {"table": np.empty((WORDS, WIDTH)), "layers": layer if stacked else [layer] * 2}
    return random_like(tree, scale=0.15)


def layer(x, w):
    h = jax.nn.standardize(x, -1)
    q, k = (jnp.einsum("btd,dhf->bthf", h, w[name]) for name in "qk")
    x += jnp.einsum("bthf,hfd->btd", jax.nn.dot_product_attention(q, k, k, is_causal=True), w["o"])
    return x + jax.nn.gelu(jnp.einsum("nd,btd->btn", w["up"], jax.nn.standardize(x, -1))) @ w["down"], None


def language_model(params, tokens):
    x = params["table"][tokens[:, :-1]]
    if isinstance(params["layers"], dict):
        x, _ = jax.lax.scan(layer, x, params["layers"])
    for w in params["layers"] if isinstance(params["layers"], list) else ():
        x, _ = layer(x, w)
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["table"].T, tokens[:, 1:]).mean()


TOKENS = np.random.default_rng(0).integers(WORDS, size=(8, 9))


def gradient(loss_fn, params, batch, plan, precision="float8", **options):
    """The gradient, the loss, and how many float8 matmuls the step has."""
    trainer = jd.distribute(loss_fn, KEEP_GRADIENT, plan, precision=precision, **options)
    state = trainer.init(params, batch=batch)
    count = len(re.findall(r"dot_general.*f8E4M3FN>, tensor<\w+f8E4M3FN>", trainer.lower(state, batch).as_text()))
    state, metrics = trainer.step(state, batch)
    return jax.device_get(state.opt_state[1]), float(metrics["loss"]), count


def worst_error(found, expected):
    errors = jax.tree.map(lambda x, y: np.linalg.norm(x - y) / np.linalg.norm(y), found, expected)
    return np.max(jax.tree.leaves(errors))


def sandwich(params, batch):
    """One layer between a gain and a head. The gain's gradient has that of the layer's input."""
    y = (batch["x"] * params["gain"][batch["row"]]) @ params["w"]
    return (y * batch["cotangent"]).sum() + 0 * (y[:, :16] @ params["head"]).sum(where=False)


def one_matmul(rows=32, **changes):
    arrays = {"x": np.empty((rows, WIDTH)), "w": np.empty((WIDTH, 64)), "cotangent": np.empty((rows, 64))}
    arrays = random_like(arrays)
    for name, (index, factor) in changes.items():
        arrays[name][index] *= factor
    arrays = {name: x.astype(ml_dtypes.bfloat16).astype("float32") for name, x in arrays.items()}
    params = {"gain": np.ones((rows, WIDTH), "f"), "w": arrays.pop("w"), "head": np.ones((16, 2), "f")}
    return params, arrays | {"row": np.arange(rows)}


def rounded(x, summed):
    """The oracle: to float8 and back, with the power of two that puts each row's largest entry between 224 and 448."""
    scale = 2.0 ** np.floor(np.log2(np.abs(x).max(summed, keepdims=True) / 224))
    return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(float), scale


@pytest.mark.parametrize("sizes", [optimized({"data": 1}), {"fsdp": 2, "model": 2}], ids=str)
def test_both_passes_are_those_of_numpy(sizes):
    params, batch = one_matmul(x=(0, 1e-6 * np.arange(WIDTH)), cotangent=(1, 2.0**12))
    grads, loss, count = gradient(sandwich, params, batch, plan_of(**sizes))
    (x, x_scale), (w, w_scale), dy = rounded(batch["x"], 1), rounded(params["w"], 0), batch["cotangent"]
    dx, dw = np.multiply(*rounded(dy * w_scale, 1)) @ w.T, x.T @ np.multiply(*rounded(dy * x_scale, 0))
    assert count == 3
    assert loss == pytest.approx((x @ w * x_scale * w_scale * dy).sum(), rel=2**-7)
    assert worst_error([grads["gain"], grads["w"]], [dx * batch["x"], dw]) < 2**-8  # the results' rounding to bfloat16
    assert 0.01 < worst_error(grads["w"], batch["x"].T @ dy) < 0.05


HARD_CASES = {
    "a row of zeros beside tiny ones": {"x": (slice(None), 1e-12 * np.arange(32)[:, None])},
    "an outlier in a padded row": {"x": (3, 1e30), "cotangent": (3, 0)},
    "an outlier row": {"x": (3, 1e9)},
    "an outlier feature": {"x": ((slice(None), 3), 1e3), "w": (3, 1e-3)},
    "an outlier among the cotangents": {"cotangent": ((3, 5), 1e9)},
    "a weight of zeros": {"w": (slice(None), 0)},
    "inputs of zeros": {"x": (slice(None), 0)},
    "a NaN in an input": {"x": ((3, 5), np.nan)},
    "a NaN in a weight": {"w": ((3, 5), np.nan)},
    "an infinite cotangent": {"cotangent": ((3, 5), np.inf)},
}


def test_zeros_outliers_and_nan_do_no_harm_that_they_would_not_do_in_bfloat16():
    trainers = [jd.distribute(sandwich, KEEP_GRADIENT, plan_of(fsdp=2), precision=x) for x in ("float8", "bfloat16")]
    for case, changes in HARD_CASES.items():
        params, batch = one_matmul(**changes)
        found, expected = (jax.device_get(train(x, params, [batch])[0].opt_state[1]) for x in trainers)
        # Each entry is judged by the size of its own terms, whatever the size of the other entries.
        x, w, dy = (
            np.nan_to_num(z, posinf=0).astype(float) ** 2 for z in (batch["x"], params["w"], batch["cotangent"])
        )
        for name, size in {"gain": np.sqrt(dy @ w.T * x), "w": np.sqrt(x.T @ dy)}.items():
            is_finite = np.isfinite(expected[name])
            assert (np.isfinite(found[name]) == is_finite).all(), case
            assert (np.abs(found[name][is_finite] - expected[name][is_finite]) <= 0.2 * size[is_finite]).all(), case


@pytest.mark.filterwarnings("ignore:The sequence is gathered")
@pytest.mark.sweep(every=8)
@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        optimized({"data": 4}, {}),
        ({"data": 3}, {"accumulate": 2}),
        ({"data": 2, "fsdp": 2, "model": 2}, {}),
        ({"fsdp": 2, "sequence": 2}, {}),
        ({"data": 2, "stage": 2}, {}),
        ({"stage": 2, "fsdp": 2, "recompute": False}, {}),
        ({"stage": 2, "schedule": "zero-bubble"}, {}),
        ({"fsdp": 2}, {"skip_passes": ("fuse", "split", "recompute", "constrain")}),
    ],
    ids=str,
)
def test_under_every_axis_it_is_near_one_device(sizes, options, stacked):
    params = weights(stacked=stacked)
    with as_on_accelerators():
        grads, loss, count = gradient(language_model, params, TOKENS, plan_of(**sizes), **options)
    exact_loss, exact = jax.jit(jax.value_and_grad(language_model))(params, TOKENS)
    assert count >= 9 and loss == pytest.approx(float(exact_loss), rel=0.01)
    assert 0.03 < worst_error(grads, exact) < 0.25


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("mix", [jd.experts, mixture.ragged], ids=["experts", "ragged"])
@pytest.mark.parametrize("sizes", [{"data": 1}, {"data": 2, "expert": 2}], ids=str)
def test_experts_are_taken_and_their_router_is_not(sizes, mix):
    def loss_fn(params, x):
        (own,) = params["layers"]
        gates, choices = jax.lax.top_k(jax.nn.softmax(x @ own["router"]), 2)
        return ((mix(mixture.gated, own["experts"], x, choices, gates) @ own["mix"]) ** 2).mean()

    params, (batch, _) = mixture.params(1, count=16, width=16, hidden=32), mixture.batches(width=16)
    grads, _, count = gradient(loss_fn, params, batch, plan_of(**sizes))
    assert (
        count >= 9
        and 0.02 < worst_error(grads, gradient(loss_fn, params, batch, plan_of(**sizes), "bfloat16")[0]) < 0.2
    )
    trainer = jd.distribute(loss_fn, KEEP_GRADIENT, plan_of(**sizes), precision="float8")
    assert {x.reason for x in trainer.report(trainer.init(params, batch=batch), batch).matmuls} == {
        "a router",
        "",
        "the head",
    }


def test_the_report_says_which_went_which_way():
    def loss_fn(w, x):
        x = jnp.tanh(x @ w["in"])
        x = jax.checkpoint(lambda x: x @ w["layer"])(x) + x @ w["a"] @ w["b"] + (x @ w["odd"])[:, :WIDTH]
        x += jnp.matmul(x, w["layer"], precision="highest") + (x @ x.T) @ x
        return (x @ w["head"]).mean()

    shapes = {"in": (16, WIDTH), "layer": (WIDTH, WIDTH), "a": (WIDTH, 4), "b": (4, WIDTH), "odd": (WIDTH, 40)}
    params = {name: np.zeros(shape, "f") for name, shape in (shapes | {"head": (WIDTH, 64)}).items()}
    trainer, batch = jd.distribute(loss_fn, KEEP_GRADIENT, plan_of(data=1), precision="float8"), np.zeros((8, 16), "f")
    report = trainer.report(trainer.init(params), batch)
    assert [(x.shapes[1], x.dtype, x.reason) for x in report.matmuls] == [
        ((16, WIDTH), "bfloat16", "the embedding"),
        ((WIDTH, WIDTH), "float8", ""),
        ((WIDTH, 4), "bfloat16", "a side below 16"),
        ((4, WIDTH), "bfloat16", "a side below 16"),
        ((WIDTH, 40), "bfloat16", "a side that does not divide by 16"),
        ((WIDTH, WIDTH), "float32", "its own type or precision"),
        ((WIDTH, 8), "bfloat16", "no weights, as in attention"),
        ((8, WIDTH), "bfloat16", "no weights, as in attention"),
        ((WIDTH, 64), "bfloat16", "the head"),
    ]
    assert "the embedding" in repr(report) and "test_float8.py" in report.matmuls[0].source


def test_a_device_without_float8_units_gets_a_warning():
    with pytest.warns(UserWarning, match="has no units for them"):
        jd.distribute(language_model, KEEP_GRADIENT, plan_of(data=1), precision="float8")


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_it_works_with_the_memory_limit_verify_auto_plan_and_checkpoints(tmp_path):
    params, tx, tokens = weights(), synced(optax.adam(1e-2)), np.tile(TOKENS, (1, 8))
    plan = jd.auto_plan(language_model, tx, params, tokens, precision="float8", devices=jax.devices()[:2], shortlist=2)
    trainer = jd.distribute(language_model, tx, plan, precision="float8")
    jd.verify(trainer, params, tokens)

    limit = 0.75 * trainer.report(trainer.init(params, batch=tokens), tokens).memory_bytes
    fitted = jd.distribute(language_model, tx, plan, precision="float8", memory_limit=limit, accumulate=1)
    state, history = train(fitted, params, [tokens] * 3, batch=tokens)
    assert fitted.report(state, tokens).fit.recomputes and history[-1]["loss"] < history[0]["loss"]

    # There is no state of float8's own, so a run may change its precision.
    with jd.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        in_bfloat16 = jd.distribute(language_model, tx, plan, precision="bfloat16")
        restored = checkpoints.restore(in_bfloat16.init(params, batch=tokens))
    expected = float(in_bfloat16.evaluate(restored, tokens)["loss"])
    assert float(fitted.evaluate(state, tokens)["loss"]) == pytest.approx(expected, rel=0.01)
