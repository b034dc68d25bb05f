"""No optional pass fails a program that `jit` runs. It steps aside, and the report says why."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from jaxdist._passes import order
from jaxdist._passes.rewrite import rewrite
from tests.execution.kernels import pallas_square
from tests.execution.test_exact import TX, assert_exact, way_of
from tests.losses import BATCH, W
from tests.models import assert_close, plan_of

X = BATCH["x"].reshape(4, -1, 6)


def attends(w, x):
    heads = jnp.tanh(x @ w).reshape(len(x), -1, 2, 3)
    return (jax.nn.dot_product_attention(heads, heads, heads) ** 2).mean()


# For each pass, a function that it calls.
WITHIN = {
    "fuse": "jaxdist._passes.fuse.find_region",
    "split": "jaxdist._execution.batching.split_trace",
    "recompute": "jaxdist._passes.recompute_cheap._groups",
    "constrain": "jaxdist._passes.constrain.shard_by_examples",
}


@pytest.mark.sweep(every=2)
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


@pytest.mark.sweep(every=3)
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

    def layer(h, w):
        heads = jax.nn.relu(h @ w).reshape(len(h), -1, 2, 3)
        return h + jax.nn.dot_product_attention(heads, heads, heads).reshape(h.shape), None

    layers = np.stack([W, W.T]) / 4
    # Under jax 0.10, the setting counts when a function is wrapped. Later it counts when the function is called.
    wrapped = jax.checkpoint(layer) if jax.__version_info__ >= (0, 11) else lambda *args: jax.checkpoint(layer)(*args)
    plan = plan_of(stage=2, microbatches=2)
    trainer = jd.distribute(lambda w, x: lax.scan(wrapped, x, w)[0].var(-1).mean(), TX, plan)
    assert [fusion.how for fusion in trainer.report(trainer.init(layers), X).fusions] == ["kernel"]
    assert_exact(trainer, layers, X)
    assert jax.config.jax_remat3


@jax.custom_vjp
def with_saved_pullback(x, unused):
    return jnp.tanh(x)


with_saved_pullback.defvjp(
    lambda x, unused: jax.vjp(lambda x: jnp.where(x > 0, jnp.tanh(x), jnp.tanh(x)), x),
    lambda pullback, cotangent: (*pullback(jnp.clip(cotangent, -0.01, 0.01)), None),
)


def with_own_vmap(x):
    sine = jax.custom_batching.custom_vmap(lambda x: jnp.sin(x))
    sine.def_vmap(lambda size, is_batched, x: (jnp.sin(x), *is_batched))
    return x * lax.stop_gradient(sine(lax.stop_gradient(x)))


def with_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] += x
    return jnp.sin(ref[...])


def square_in_pallas(x):
    square = jax.custom_vjp(lambda x: pallas_square(x))
    square.defvjp(lambda x: (pallas_square(x), x), lambda x, cotangent: (2 * x * cotangent,))
    return square(x)


def attention_in_a_rule(x):
    def attend(x):
        return jd.attention(*[x[..., None, :]] * 3)

    wrapped = jax.custom_vjp(attend)
    wrapped.defvjp(lambda x: (attend(x), x), lambda x, cotangent: jax.vjp(attend, x)[1](cotangent))
    return wrapped(x) ** 2


OPAQUE = {
    "a saved pullback": lambda x: with_saved_pullback(x, x),
    "a custom vmap": with_own_vmap,
    "a ref": with_a_ref,
    "a Pallas kernel": square_in_pallas,
    "a solve": lambda x: jnp.linalg.solve(jnp.eye(6) * 3 + jnp.tanh(x[0, :6]) / 4, x[0].T),
    "ldexp": lambda x: jnp.ldexp(x, 2) * x,
    "a kernel in a rule": attention_in_a_rule,
}


@pytest.mark.parametrize("name", OPAQUE)
def test_the_trace_of_a_replicas_own_batch_runs_inside_a_shard_map(name):
    def loss_fn(w, x):
        return OPAQUE[name](x @ w / 4).mean()

    trainer = jd.distribute(loss_fn, optax.chain(jd.no_sync(), optax.sgd(1.0)), plan_of(data=2))
    expected = [W - jax.jit(jax.grad(loss_fn))(W, half) for half in np.split(X, 2)]
    np.testing.assert_allclose(trainer.step(trainer.init(W), X)[0].params, expected, atol=1e-5)


def test_a_new_pass_reaches_every_way_to_run_a_loss(monkeypatch):
    def sine_for_tanh(jaxpr, options):
        return rewrite(jaxpr, [lambda eqn: (lambda bind, x, **_: jnp.sin(x)) if eqn.primitive.name == "tanh" else None])

    def loss_with(activation):
        def loss_fn(layers, x):
            return activation(lax.scan(lambda h, w: (activation(h @ w), None), activation(x), layers)[0]).mean((1, 2))

        return loss_fn

    monkeypatch.setattr(order, "PASSES", [*order.PASSES, order.Pass(sine_for_tanh)])
    layers, wanted = np.stack([W, W.T]) / 4, loss_with(jnp.sin)
    for plan in plan_of(data=2), plan_of(fsdp=2), plan_of(stage=2):
        trainer = jd.distribute(loss_with(jnp.tanh), optax.chain(jd.all_reduce(), optax.sgd(1.0)), plan)
        state = trainer.init(layers)
        assert_close(trainer.predict(trainer.loss_fn, state, X), wanted(layers, X))
        assert_close(trainer.evaluate(state, X)["loss"], wanted(layers, X).mean())
        assert_close(
            trainer.params(trainer.step(state, X)[0]), layers - jax.grad(lambda w: wanted(w, X).mean())(layers)
        )
