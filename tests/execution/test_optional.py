"""No optional pass fails a program that `jit` runs. It steps aside, and the report says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdist as jd
from tests.execution.test_exact import TX, assert_exact, way_of
from tests.losses import BATCH, W
from tests.models import plan_of

X = BATCH["x"].reshape(4, -1, 6)


def attends(w, x):
    heads = jnp.tanh(x @ w).reshape(len(x), -1, 2, 3)
    return (jax.nn.dot_product_attention(heads, heads, heads) ** 2).mean()


# For each pass, a function that it calls.
WITHIN = {
    "fuse": "jaxdist._passes.fuse.find_region",
    "split": "jaxdist._execution.ways.split_trace",
    "recompute": "jaxdist._passes.recomputation._groups",
    "constrain": "jaxdist._passes.constrain.split_by_examples",
}


@pytest.mark.parametrize("names", [*([name] for name in WITHIN), ["fuse", "constrain"]], ids=" and ".join)
def test_a_pass_that_raises_steps_aside(names, monkeypatch):
    for name in names:
        monkeypatch.setattr(WITHIN[name], lambda *_, **__: [][0])
    options = {"plan": plan_of(data=2, fsdp=2), "precision": "bfloat16"}
    trainer = jd.distribute(attends, TX, **options)
    with pytest.warns(UserWarning, match="IndexError.*fault of jaxdist.*skip_passes=") as warned:
        assert_exact(trainer, W, X, tolerance=3e-2)
    report = trainer.report(trainer.init(W), X)
    assert list(report.skipped) == names and len(warned) == len(names)
    assert f"without the pass '{names[0]}', as it raised IndexError" in " ".join(str(report).split())
    assert way_of(jd.distribute(attends, TX, **options, skip_passes=names), batch=X)


def test_the_programs_own_error_is_raised_as_it_is():
    with pytest.raises(TypeError, match="contracting dimensions"):
        way_of(jd.distribute(lambda w, b: b["x"] @ w[1:], TX, plan_of(data=2)))
    with pytest.raises(ValueError, match="skip_passes='fusion' must be one of 'fuse', 'split'"):
        jd.distribute(attends, TX, skip_passes=["fusion"])


def reversed_by(strength, x):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, cotangent: (-strength * cotangent,))
    return reverse(x)


@jax.custom_gradient
def squared(x):
    return x**2, lambda cotangent: 3 * x * cotangent


def quantized(x):
    step = lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True)) / 7
    straight_through = jax.custom_jvp(lambda x: jnp.round(x / step) * step)
    straight_through.defjvp(lambda x, tangent: (straight_through(*x), tangent[0] * (jnp.abs(x[0]) < 5 * step)))
    return straight_through(x)


CLOSURES = {
    "gradient reversal": lambda w, x: attends(w, reversed_by(jax.nn.sigmoid(x.mean()), x @ w)),
    "custom_gradient": lambda w, x: attends(w, squared(x @ w / 4)),
    "a quantizer": lambda w, x: attends(w, quantized(x @ w)),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_a_custom_rule_may_close_over_an_array(name):
    assert_exact(jd.distribute(CLOSURES[name], TX, plan_of(data=4)), W, X, tolerance=1e-4)
    trainer = jd.distribute(CLOSURES[name], TX, plan_of(data=2, fsdp=2), precision="bfloat16")
    assert np.isfinite(trainer.step(trainer.init(W), X)[0].params).all()
    try:
        assert_exact(jd.distribute(CLOSURES[name], TX, plan_of(data=2), accumulate=2), W, X, tolerance=1e-4)
    except ValueError as error:
        assert "test_optional.py" in str(error) and "closes over an array" in str(error)


def test_jaxs_coming_defaults_are_fused_and_staged(request):
    for name in {"jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"} & jax.config.values.keys():
        request.addfinalizer(lambda name=name, old=jax.config.values[name]: jax.config.update(name, old))
        jax.config.update(name, True)

    @jax.checkpoint
    def layer(h, w):
        heads = jax.nn.relu(h @ w).reshape(len(h), -1, 2, 3)
        return h + jax.nn.dot_product_attention(heads, heads, heads).reshape(h.shape), None

    layers = np.stack([W, W.T]) / 4
    trainer = jd.distribute(lambda w, x: lax.scan(layer, x, w)[0].var(-1).mean(), TX, plan_of(stage=2, microbatches=2))
    assert [fusion.how for fusion in trainer.report(trainer.init(layers), X).fusions] == ["kernel"]
    assert_exact(trainer, layers, X)
    assert jax.config.jax_remat3
