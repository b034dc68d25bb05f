import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._common.trees import named_leaves
from tests.models import (
    assert_close,
    assert_matches_one_device,
    mlp,
    mlp_batches,
    mlp_params,
    one_device,
    optimized,
    plan_of,
    staged_transformer,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)

SGD = optax.sgd(0.1)


def operand_types(trainer, params, batch):
    program = trainer.lower(trainer.init(params), batch).as_text()
    pattern = r"stablehlo\.(dot_general|convolution).*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\)"
    return set(re.findall(pattern, program))


@pytest.mark.exhaustive
@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("precision", "name", "options", "error"),
    [
        optimized("bfloat16", "bf16", {"data": 8}, 2**-4),
        ("float16", "f16", {"data": 2, "fsdp": 2, "model": 2}, 2**-7),
        ("bfloat16", "bf16", {"data": 2, "stage": 2}, 2**-4),
    ],
)
def test_every_product_of_a_default_flax_model_is_half(precision, name, options, error):
    trainer = jd.distribute(staged_transformer, synced(SGD), plan_of(**options), precision=precision)
    params, batches = transformer_params(), token_batches(1)
    assert operand_types(trainer, params, batches[0]) == {("dot_general", name, name)}
    actual = trainer.params(train(trainer, params, batches)[0])
    expected, _ = one_device(transformer, SGD, params, batches)
    assert {x.dtype.name for x in jax.tree.leaves(actual)} == {"float32"}
    # A few roundings of 8 or 11 bits each, relative to each leaf's own update.
    errors, updates = (dict(named_leaves(optax.tree.sub(x, expected))) for x in (actual, params))
    for path in updates:
        # Softmax ignores the key's bias, so its update is zero, and its error is judged by that of the query's.
        size = np.linalg.norm(updates[path.replace("key/bias", "query/bias")])
        assert 0 < np.linalg.norm(errors[path]) < error * size, path


def test_convolutions_and_custom_derivatives_are_half_too():
    @jax.custom_vjp
    def project(x, w):
        return x @ w

    project.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
    conv, batch = nn.Conv(1, (3,)), mlp_batches(1)[0]
    params = {"conv": conv.init(jax.random.key(0), batch["x"][..., None]), "w": mlp_params()["w1"]}

    def loss_fn(params, batch):
        return (
            jax.checkpoint(project)(conv.apply(params["conv"], batch["x"][..., None])[..., 0], params["w"]) ** 2
        ).mean()

    trainer = jd.distribute(loss_fn, synced(SGD), precision="bfloat16")
    assert operand_types(trainer, params, batch) == {("dot_general", "bf16", "bf16"), ("convolution", "bf16", "bf16")}
    assert_matches_one_device(trainer, SGD, params, [batch], tolerance=2**-6)


def test_the_batch_variables_weights_and_highest_products_are_not_rounded():
    def loss_fn(w, x, variables):
        exact = jnp.matmul(x, w, precision="highest")
        return jd.Loss(exact.mean(), x[:, 0] @ jnp.ones(len(x)), {"x": x.mean()}, variables + x.mean())

    trainer = jd.distribute(loss_fn, synced(optax.sgd(1.0)), precision="bfloat16")
    state, (metrics,) = train(trainer, np.ones((1, 2), np.float32), [np.full((16, 1), 1001.0)], variables=1001.0)
    assert_close((metrics, state.variables), ({"loss": 1001, "weight": 16016, "x": 1001}, 2002), tolerance=0)


@pytest.mark.parametrize("options", [{"data": 4}, {"fsdp": 4}, {"data": 2, "model": 2}], ids=str)
def test_an_overflow_on_one_device_skips_the_step_on_all(options):
    def loss_fn(params, batch, variables):
        return jd.Loss(mlp(params, batch), variables=variables + 1)

    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(1.0, 0.0, 2)))
    trainer = jd.distribute(
        loss_fn,
        jd.loss_scaled(synced(optimizer), initial_scale=1024),
        plan_of(**options),
        precision="float16",
        accumulate=2,
    )
    bad, good = mlp_batches(2)
    bad["y"][5, 0] = 1e6  # finite in float32
    state, history = train(trainer, mlp_params(), [bad, good], variables=0)
    assert [(m["skipped"], m["loss_scale"]) for m in history] == [(True, 512), (False, 512)]
    assert_close((state.params, state.variables), (one_device(mlp, optimizer, mlp_params(), [good])[0], 1), 1e-4)


def test_float16_brings_loss_scaling_that_saves_small_gradients():
    trainer = jd.distribute(lambda w, x: 2**-30 * (x @ w).mean(), synced(optax.sgd(2.0**30)), precision="float16")
    state, (metrics,) = train(trainer, np.zeros((2, 2), np.float32), [np.ones((16, 2))])
    assert_close(
        (state.params, metrics["loss_scale"], jd.loss_scale(state.opt_state)), (np.full((2, 2), -0.5), 2**15, 2**15)
    )


@pytest.mark.parametrize("ambient", [None, "highest"])
@pytest.mark.parametrize(
    ("product", "kind"),
    [
        (lambda x, w: jnp.matmul(x, w, precision="F32_F32_F32"), "f32"),
        (lambda x, w: jnp.matmul(x, w, precision="highest"), "f32"),
        (lambda x, w: jnp.matmul(x, w, precision="high"), "f32"),
        (jax.default_matmul_precision("highest")(jnp.matmul), "f32"),
        (
            lambda x, w: jax.lax.dot(
                x.astype("float8_e4m3fn"), w.astype("float8_e4m3fn"), preferred_element_type=float
            ),
            "f8E4M3FN",
        ),
    ],
)
def test_a_product_with_a_precision_of_its_own_is_left_alone(product, kind, ambient):
    trainer = jd.distribute(lambda w, x: product(x, w).mean(), synced(SGD), precision="bfloat16")
    with jax.default_matmul_precision(ambient):
        found = operand_types(trainer, np.ones((2, 2), np.float32), np.ones((16, 2)))
    assert ("dot_general", kind, kind) in found and not any("bf16" in types for types in found)


def test_products_that_stay_wide_keep_the_default_precision():
    def loss_fn(w, x):
        outer = x[:, :1] @ w[:1]
        return jax.shard_map(jnp.matmul, in_specs=jax.P(), out_specs=jax.P())(outer, w).mean()

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2), precision="bfloat16")
    with jax.default_matmul_precision("highest"):
        program = trainer.lower(trainer.init(np.ones((2, 2), np.float32)), np.ones((16, 2))).as_text()
    wide = re.findall(r"dot_general.*f32>, tensor.*", program)
    assert len(wide) >= 4 and all("HIGHEST" in line for line in wide)


def test_bfloat16_parameters_keep_their_dtype_under_a_hybrid_plan():
    trainer = jd.distribute(
        lambda w, x: (w * x).mean(), synced(optax.sgd(1.0, 0.0)), plan_of(data=2, fsdp=2), accumulate=512
    )
    state, _ = train(trainer, jnp.zeros(4, jnp.bfloat16), [np.full((2048, 4), 4, jnp.bfloat16)])
    np.testing.assert_array_equal(state.params, np.full(4, -1, jnp.bfloat16), strict=True)


def test_an_outer_product_stays_wide_and_a_default_precision_changes_nothing():
    trainer = jd.distribute(lambda w, x: (x @ w).mean(), synced(SGD), precision="bfloat16")
    assert trainer.evaluate(trainer.init(np.ones((1, 2), np.float32)), np.full((16, 1), 1001.0))["loss"] == 1001
    with jax.default_matmul_precision("highest"):
        assert operand_types(trainer, np.ones((2, 2), np.float32), np.ones((16, 2))) == {
            ("dot_general", "bf16", "bf16")
        }


def test_a_skip_is_reported_once_within_accumulate():
    trainer = jd.distribute(lambda w, x: w * x, jd.accumulate(jd.loss_scaled(synced(SGD)), 2))
    _, history = train(trainer, 1.0, [np.full(8, x) for x in (1, np.inf, 1, 1)])
    assert [bool(metrics["skipped"]) for metrics in history] == [False, True, False, False]
