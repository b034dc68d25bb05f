"""Any loss gives the numbers of one device, or is refused where a setting forces a cut that it cannot take."""

import dataclasses
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._training.inputs import checked_call
from tests.blocks import CNN
from tests.losses import BATCH, KEY, NAMED, ONE_PASS, TWO_PASSES, WHOLE, UNet, ViT, W, hidden
from tests.models import plan_of, synced

TX = synced(optax.sgd(1.0))


def on_one_device(loss_fn, params, batch, **keywords):
    """The metrics and the gradient, from plain JAX."""
    keywords |= {"key": KEY} if "key" in inspect.signature(loss_fn).parameters else {}

    def mean(params, batch):
        out = loss_fn(params, batch, **keywords)
        out = out if isinstance(out, jd.Loss) else jd.Loss(out)
        weights = jax.lax.stop_gradient(out.weight) if getattr(out.weight, "ndim", 0) else None
        loss = jnp.average(out.value, weights=weights)
        return loss, {"loss": loss} | {name: getattr(x, "value", x) for name, x in (out.metrics or {}).items()}

    grads, metrics = jax.jit(jax.grad(mean, has_aux=True))(params, batch)
    return metrics, grads


def assert_exact(trainer, params, batch, expected=None, tolerance=2e-5):
    metrics, grads = expected or on_one_device(trainer.loss_fn, params, batch)
    state, found = trainer.step(trainer.init(params), batch)
    for name, x in metrics.items():
        np.testing.assert_allclose(found[name], np.asarray(x, float), rtol=tolerance, atol=tolerance / 10, err_msg=name)
    for old, new, grad in zip(*map(jax.tree.leaves, (params, trainer.params(state), grads)), strict=True):
        np.testing.assert_allclose(old - new, grad, atol=tolerance * max(np.abs(grad).max(), 0.1))


def way_of(trainer, params=W, batch=BATCH, **keywords):
    state = trainer.init(jax.eval_shape(lambda: params))
    return trainer._programs.step_for(state, checked_call(trainer, batch, **keywords)).execution.way


def rows(count):
    return jax.tree.map(lambda x: x[:count], BATCH)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", ONE_PASS)
def test_sums_over_the_examples_take_one_pass(name):
    trainer = jd.distribute(ONE_PASS[name], TX, plan_of(data=2), accumulate=2)
    assert "4 parts of the examples in one pass" in way_of(trainer, batch=rows(13))
    assert_exact(trainer, W, rows(13))


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", TWO_PASSES)
def test_examples_that_meet_late_take_two_passes(name):
    trainer = jd.distribute(TWO_PASSES[name], TX, plan_of(data=2), accumulate=2)
    assert "two passes, as its examples meet at" in way_of(trainer, batch=rows(13))
    assert_exact(trainer, W, rows(13))
    assert "the whole batch at once" in way_of(jd.distribute(TWO_PASSES[name], TX, plan_of(data=2)))


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_loss_gets_the_whole_batch_or_is_refused(name):
    assert_exact(jd.distribute(WHOLE[name], TX, plan_of(data=4)), W, BATCH)
    with pytest.raises(ValueError, match=r"accumulate=2.*losses.py:\d+.*independent_microbatches=True"):
        way_of(jd.distribute(WHOLE[name], TX, plan_of(data=4), accumulate=2))


@pytest.mark.parametrize("count", [16, 13])
@pytest.mark.parametrize("name", NAMED)
def test_a_loss_that_names_the_axis_runs_as_written(name, count):
    def alone(w, b):
        return jax.vmap(lambda: NAMED[name](w, b), axis_name="data", axis_size=1)()[0]

    expected = on_one_device(alone, W, rows(count))
    assert_exact(jd.distribute(NAMED[name], TX, plan_of(data=4)), W, rows(count), expected)


def test_keys_from_the_context_and_the_variables_give_the_draws_of_one_device():
    def loss_fn(w, b, variables, context):
        masks = [jax.random.bernoulli(key, 0.5, b["x"].shape) for key in (variables["seed"], context)]
        return jd.Loss((hidden(w, b) * masks[0] * masks[1]).mean(), variables={"seed": variables["seed"] + 1})

    given = {"variables": {"seed": jax.random.PRNGKey(5)}, "context": jax.random.key(6)}
    trainer = jd.distribute(loss_fn, TX, plan_of(data=4), accumulate=2)
    state, _ = trainer.step(trainer.init(W, variables=given["variables"]), BATCH, context=given["context"])
    np.testing.assert_allclose(W - state.params, on_one_device(loss_fn, W, BATCH, **given)[1], atol=1e-6)
    assert state.variables["seed"].tolist() == [1, 6]


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (optax.chain(optax.sgd(1.0), jd.average_parameters(every=2)), {"accumulate": 2}),
        (TX, {"accumulate": 2, "independent_microbatches": True}),
    ],
    ids=["local", "independent"],
)
def test_batches_of_their_own_draw_their_own_masks_but_share_a_projection(tx, options):
    def loss_fn(w, x, variables):
        projection = jax.random.uniform(jax.random.key(1), (3,))
        noise = jax.jit(lambda key: jax.random.uniform(key, x.shape[:1]))(variables["seed"])
        return (w["rows"][x] * noise).sum() + w["shared"] @ projection

    trainer = jd.distribute(loss_fn, tx, plan_of(data=2), **options)
    start = trainer.init({"rows": np.zeros(8), "shared": np.zeros(3)}, variables={"seed": jax.random.PRNGKey(0)})
    params = trainer.params(trainer.step(start, np.arange(8))[0])
    assert len(np.unique(params["rows"])) == 8
    np.testing.assert_allclose(-params["shared"], jax.random.uniform(jax.random.key(1), (3,)), rtol=1e-6)


def test_float8_layers_keep_their_largest_input():
    model, x = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp), 10 * BATCH["x"][:, 0]
    params = jax.jit(model.init)(jax.random.key(0), x)
    trainer = jd.distribute(lambda p, x: (model.apply(p, x) ** 2).mean(), TX, plan_of(data=8))
    assert_exact(trainer, params, x)
    with pytest.raises(ValueError, match="accumulate=2"):
        way_of(dataclasses.replace(trainer, accumulate=2), params, x)


@pytest.mark.parametrize("model", [CNN(), ViT(), UNet()], ids=lambda model: type(model).__name__)
def test_ordinary_image_models_are_followed_to_the_end(model):
    batch = {"images": np.ones((16, 8, 8, 3), np.float32), "labels": np.zeros(16, int)}
    params = jax.eval_shape(model.init, jax.random.key(0), batch["images"])

    def loss_fn(params, batch, key):
        logits = model.apply(params, batch["images"], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    assert "one pass" in way_of(jd.distribute(loss_fn, TX, plan_of(data=4)), params, batch)


def towers(params, x):
    z, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, params)
    return optax.softmax_cross_entropy_with_integer_labels(z.mean(1) @ z[:, 0].T / 100, jnp.arange(len(x))).mean()


@pytest.mark.optimized
def test_two_passes_hold_the_activations_of_one_microbatch():
    def temporaries(accumulate):
        trainer = jd.distribute(towers, TX, plan_of(), accumulate=accumulate)
        params, x = jax.ShapeDtypeStruct((12, 64, 64), "float32"), jax.ShapeDtypeStruct((64, 32, 64), "float32")
        return trainer.report(trainer.init(params), x).memory["temporaries"]

    assert temporaries(8) < 0.35 * temporaries(1)


@pytest.mark.parametrize(
    ("tx", "sizes", "tolerance"),
    [
        (TX, {"data": 2, "stage": 2, "microbatches": 2}, 2e-5),
        (optax.chain(jd.all_reduce(compress=jd.compression.bfloat16()), optax.sgd(1.0)), {"data": 4}, 1e-2),
    ],
    ids=["stages", "compression"],
)
def test_two_passes_where_stages_or_a_compressor_force_the_cut(tx, sizes, tolerance):
    trainer, params = jd.distribute(towers, tx, plan_of(**sizes)), np.stack([W, W.T]) / 2
    assert "two passes" in trainer.report(trainer.init(params), BATCH["x"]).way
    assert_exact(trainer, params, BATCH["x"], tolerance=tolerance)


def test_a_masked_mean_without_a_replica_is_that_of_the_others():
    trainer = jd.distribute(ONE_PASS["no weight"], TX, plan_of(data=4))
    state, metrics = trainer.step(trainer.init(W), BATCH, per_replica={"participating": [True, True, True, False]})
    expected, grad = on_one_device(trainer.loss_fn, W, rows(12))
    np.testing.assert_allclose(metrics["loss"], expected["loss"], rtol=1e-5)
    np.testing.assert_allclose(W - state.params, grad, atol=1e-5)


@pytest.mark.optimized
def test_the_whole_batch_is_reduced_once_and_the_chain_knows_its_workers():
    loss_fn, tx = WHOLE["batch norm between layers"], optax.chain(TX, jd.scale_by_workers("linear"))
    trainer = jd.distribute(loss_fn, tx, plan_of(data=4, fsdp=2))
    state, _ = trainer.step(trainer.init(W), BATCH)
    np.testing.assert_allclose(W - trainer.params(state), 4 * on_one_device(loss_fn, W, BATCH)[1], atol=1e-4)
    assert not [c for c in trainer.report(state, BATCH).collectives if "_collectives" in c.source]


def test_the_loss_is_traced_once_for_each_shape():
    calls = []
    trainer = jd.distribute(lambda w, b: calls.append(len(b["y"])) or hidden(w, b).mean(), TX, plan_of(data=2, model=2))
    state = trainer.init(W, batch=BATCH)
    trainer.lower(state, BATCH)
    trainer.lower(state, BATCH, tx_args={"value": 1.0})
    assert calls == [16]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_jaxs_own_attention_in_a_half_type(dtype):
    if dtype == "float16" and jax.__version_info__ < (0, 11):
        pytest.skip("plain jit cannot run it on a CPU")

    def loss_fn(w, x):
        heads = (x @ w).astype(dtype).reshape(len(x), -1, 2, 3)
        return (jax.nn.dot_product_attention(heads, heads, heads).astype("float32") ** 2).mean()

    trainer, x = jd.distribute(loss_fn, TX, plan_of(data=2)), BATCH["x"].reshape(4, -1, 6)
    assert [fusion.how for fusion in trainer.report(trainer.init(W), x).fusions] == ["kernel"]
    assert_exact(trainer, W / 4, x, tolerance=4 * float(jnp.finfo(dtype).eps))
