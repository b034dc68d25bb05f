import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._report.work import read_work
from tests.kernels.cases import plain_cross_entropy as plain
from tests.models import assert_close, plan_of, random_like


def inputs(tokens, words, features=8):
    floats = {"hidden": np.empty((*tokens, features)), "table": np.empty((words, features)), "bias": np.empty(words)}
    labels = np.random.default_rng(0).integers(words, size=tokens)
    labels.flat[0], labels.flat[-1] = 0, words - 1
    return random_like(floats), labels


def with_gradients(fn, floats, labels):
    def both(floats):
        losses, pullback = jax.vjp(lambda floats: fn(labels=labels, **floats), floats)
        return losses, pullback(jnp.cos(jnp.arange(losses.size)).reshape(losses.shape))

    return jax.jit(both)(floats)


@pytest.mark.parametrize(("tokens", "words"), [((), 5), ((3, 4), 1), ((4, 64), 1031), ((8,), 50257)], ids=str)
def test_it_computes_what_optax_does(tokens, words):
    assert_close(*(with_gradients(fn, *inputs(tokens, words)) for fn in (jd.cross_entropy, plain)))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("words", "features"), [(4096, 8), (4099, 8), (4099, 6), (5, 8)])
def test_any_vocabulary_is_split_exactly(words, features):
    floats, labels = inputs((4, 160), words, features)
    expected = with_gradients(plain, floats, labels)
    with jax.set_mesh(plan_of(data=2, model=4).mesh):
        assert_close(with_gradients(jd.cross_entropy, floats, labels), expected)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_soft_cap_smoothing_and_a_z_loss_leave_out_the_words_that_pad(devices):
    (floats, labels), options = inputs((4, 160), 4099), {"soft_cap": 3.0, "label_smoothing": 0.2, "z_loss": 0.1}
    labels[1] = -100
    expected = with_gradients(functools.partial(plain, **options), floats, labels)
    with jax.set_mesh(plan_of(model=devices).mesh):
        assert_close(with_gradients(functools.partial(jd.cross_entropy, **options), floats, labels), expected)


def test_half_operands_give_float32_losses_of_unrounded_logits():
    floats, labels = inputs((256,), 2000)
    halves = optax.tree.cast(jax.tree.map(jnp.asarray, floats), jnp.bfloat16)
    losses, (gradients,) = with_gradients(jd.cross_entropy, halves, labels)
    expected, (expected_gradients,) = with_gradients(plain, optax.tree.cast(halves, jnp.float32), labels)
    assert losses.dtype == jnp.float32
    assert_close(losses, expected)
    assert_close(optax.tree.cast(gradients, jnp.float32), expected_gradients, tolerance=2**-5)


def test_large_logits_and_banned_words():
    floats, labels = inputs((256,), 2000)
    floats["hidden"] *= 100
    floats["bias"][500:1000], labels = -np.inf, labels % 500
    assert_close(*(with_gradients(fn, floats, labels) for fn in (jd.cross_entropy, plain)), tolerance=1e-3)


def test_all_of_one_devices_words_may_be_banned():
    floats, labels = inputs((4,), 16)
    floats["bias"][8:], labels = -np.inf, labels % 8
    expected = with_gradients(plain, floats, labels)
    with jax.set_mesh(plan_of(model=2).mesh):
        assert_close(with_gradients(jd.cross_entropy, floats, labels), expected)


def test_a_label_that_is_negative_is_ignored_and_one_beyond_the_words_gives_nan():
    floats, _ = inputs((3,), 7)
    labels = np.array([-100, 2, 7])
    ignored, _, beyond = jd.cross_entropy(labels=labels, **floats)
    assert ignored == 0 and np.isnan(beyond)
    masked = jax.grad(lambda floats: jnp.where(labels == 2, jd.cross_entropy(labels=labels, **floats), 0).sum())
    assert_close(masked(floats), jax.grad(lambda floats: plain(labels=labels % 7, **floats)[1])(floats))


def test_second_derivatives():
    floats, labels = inputs((256,), 2000)

    def curvature(fn):
        gradient = jax.grad(lambda floats: fn(labels=labels, **floats).mean())
        return jax.jit(lambda floats: jax.jvp(gradient, [floats], [floats]))(floats)

    assert_close(curvature(jd.cross_entropy), curvature(plain))


def test_it_runs_in_a_checked_shard_map_and_an_explicit_mesh():
    floats, labels = inputs((2, 256), 2000)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=plan_of(data=2).mesh.devices.ravel())
    loss = lambda fn: jax.jit(jax.grad(lambda table, *rest: fn(rest[0], table, rest[1]).mean()))  # noqa: E731
    expected = loss(plain)(floats["table"], floats["hidden"], labels)
    mapped = jax.shard_map(jd.cross_entropy, in_specs=(jax.P("x"), jax.P(), jax.P("x")), out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        split = jax.device_put((floats["hidden"], labels), jax.P("x"))
        assert_close([loss(fn)(floats["table"], *split) for fn in (jd.cross_entropy, mapped)], [expected] * 2)


def compiled(fn, tokens, words, dtype="float32", trained=(0, 1)):
    shapes = ((*tokens, 32), dtype), ((words, 32), dtype), (tokens, "int32")
    both = jax.jit(jax.value_and_grad(lambda *x: fn(*x).mean(), trained))
    return both.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("fn", "words", "dtype"),
    [
        (jd.cross_entropy, 50257, "float32"),
        (jd.cross_entropy, 4096, "bfloat16"),
        (jax.vmap(jd.cross_entropy, (0, None, 0)), 8192, "float32"),
    ],
)
def test_temporaries_are_at_most_a_quarter_of_the_logits(fn, words, dtype):
    assert compiled(fn, (8, 256), words, dtype).memory_analysis().temp_size_in_bytes <= 8 * 256 * words * 4 / 4


@pytest.mark.optimized
@pytest.mark.parametrize(("trained", "products"), [((0, 1), 4), ((0,), 3)])
def test_the_logits_are_computed_twice_and_a_frozen_table_gets_no_gradient(trained, products):
    program = compiled(jd.cross_entropy, (256,), 4096, trained=trained).as_text()
    assert read_work(program).flops == products * 2 * 256 * 32 * 4096


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"table": np.zeros((8, 7))}, r"table has shape \(8, 7\).*kernel\.T"),
        ({"labels": np.zeros(4, int)}, r"must be integers of shape \(3,\)"),
        ({"labels": np.zeros(3)}, "labels is float32"),
        ({"bias": np.zeros(8)}, "each of the table's 7 rows"),
        ({"soft_cap": 0}, "soft_cap=0 must be above 0"),
        ({"label_smoothing": 10}, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    floats, labels = inputs((3,), 7)
    with pytest.raises(ValueError, match=message):
        jd.cross_entropy(**floats | {"labels": labels} | keywords)
