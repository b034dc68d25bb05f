"""The code around the fused kernels. Splash attention is interpreted, and cuDNN's innermost call is a formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._kernels import attention, cudnn, splash
from tests.kernels.cases import assert_like_unfused, operands, random_mask, segments, unfused
from tests.kernels.real_wrapper import cudnn_here
from tests.models import assert_close, plan_of, random_like, synced


@pytest.fixture
def cudnn_calls():
    with cudnn_here() as calls:
        yield calls


def halves(arrays):
    return [jnp.asarray(x, jnp.bfloat16) for x in arrays]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("lengths", "keywords"),
    [
        ((33, 20), {"scale": 0.2}),
        ((33, 33), {}),
        ((33, 33), {"is_causal": True}),
        ((33, 33), {"local_window_size": (5, 0)}),
        ((33, 33), {"local_window_size": (5, 2)}),
        ((33, 33), {"is_causal": True, "segment_ids": segments(33)}),
        ((33, 17), {"is_causal": True}),
        ((32, 32), {"is_causal": True, "mask": random_mask(2, 1, 32, 32)}),
    ],
)
def test_what_cudnn_is_given(cudnn_calls, lengths, keywords):
    assert_like_unfused(jd.attention, halves(operands(*lengths)), keywords, tolerance=2**-4)
    assert cudnn_calls or jax.default_backend() == "gpu"


@pytest.mark.parametrize(
    ("arrays", "keywords", "reason"),
    [
        (operands(32), {}, "float32 operands"),
        (halves(operands(32, features=12)), {}, "heads of size 12"),
        (halves(operands(1, 32)), {}, "fewer than 16 tokens"),
        (halves(operands(32)), {"bias": random_like(np.empty((32, 32)))}, "a bias"),
        (halves(operands(32)), {"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)}, "dropout"),
        (halves(operands(32)), {"soft_cap": 30}, "a soft cap"),
        ([jax.ShapeDtypeStruct((1, 16, 2**16, 8), "bfloat16")] * 3, {}, "more than 65,535 heads"),
        (operands(32), {"precision": "highest"}, "a precision of its own"),
        (halves(operands(2**15)), {"local_window_size": 3}, "a mask, segments or a window of this size"),
    ],
)
def test_what_cudnn_lacks_runs_in_blocks_and_says_why(cudnn_calls, arrays, keywords, reason):
    with jax.default_matmul_precision(None):
        program = jax.jit(functools.partial(jd.attention, **keywords)).lower(*arrays).as_text(debug_info=True)
    assert attention.kernels_named_in(program) == (f"in blocks, as cuDNN is not for {reason}",)
    assert not cudnn_calls


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("lengths", "keywords"),
    [
        ((200, 200), {"is_causal": True, "scale": 0.2, "soft_cap": 1.0, "sinks": np.arange(4.0)}),
        ((200, 200), {"local_window_size": (20, 3), "segment_ids": segments(200)}),
        ((130, 140), {}),
    ],
)
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="A GPU rounds float32 products at the default precision.")
def test_splash_attention_gives_the_same(monkeypatch, lengths, keywords):
    use_splash(monkeypatch)
    arrays = operands(*lengths)
    assert back_ends(lambda *x: jd.attention(*x, **keywords), *arrays) == ("with splash attention",)
    assert_like_unfused(jd.attention, arrays, keywords)
    attention.run_attention.clear_cache()


def use_splash(monkeypatch):
    interpret, platform = jax.default_backend() != "tpu", jax.default_backend()
    for name in "attend_partly", "gradients":
        monkeypatch.setattr(splash, name, functools.partial(getattr(splash, name), interpret=interpret))
    monkeypatch.setattr(splash, "PLATFORM", platform)
    monkeypatch.setitem(attention._FUSED, platform, splash)
    attention.run_attention.clear_cache()


def back_ends(fn, *arrays):
    return attention.kernels_named_in(jax.jit(fn).lower(*arrays).as_text(debug_info=True))


def of_halves(attend, **keywords):
    return lambda *x: attend(*halves(x), **keywords).astype(float)


def summed(fn):
    return lambda *x: jnp.sin(fn(*x)).sum()


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: jax.grad(summed(jax.vmap(fn, (0, None, None))), (0, 1, 2)),
        lambda fn: lambda *x: jax.jvp(jax.vmap(fn, (0, None, None)), x, x),
        lambda fn: jax.grad(summed(jax.grad(summed(jax.vmap(fn, (0, None, None))))), 1),
        lambda fn: jax.vmap(jax.grad(summed(jax.checkpoint(fn)), 2), (0, None, None)),
    ],
    ids=["vmap with shared keys", "jvp", "second derivative", "gradient of each"],
)
def test_cudnn_under_any_transformation(cudnn_calls, transform):
    query, key, value = operands(17, key_heads=1)
    found, expected = (
        jax.jit(transform(of_halves(attend, mask=random_mask(17, 17))))(np.stack([query, -query]), key, value)
        for attend in (jd.attention, lambda *x, mask: unfused(*(y.astype(float) for y in x), mask=mask))
    )
    assert_close(found, expected, 2**-3)
    assert cudnn_calls == [(4, 18, 4, 8)] * len(cudnn_calls) != []


def test_the_limit_on_a_mask_holds_under_vmap(cudnn_calls):
    x, ids = jax.ShapeDtypeStruct((64, 4096, 16, 64), "bfloat16"), jax.ShapeDtypeStruct((64, 4096), "int32")
    (words,) = back_ends(jax.vmap(lambda x, ids: jd.attention(x, x, x, segment_ids=ids)), x, ids)
    assert words.endswith("a mask, segments or a window of this size")
    shared = jax.vmap(lambda x, mask: jd.attention(x, x, x, mask=mask), (0, None))
    assert back_ends(shared, x, jax.ShapeDtypeStruct((4096, 4096), bool)) == ("with cuDNN",)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("lengths", "keywords"),
    [
        ((20, 64), {}),
        ((63, 63), {}),
        ((20, 192), {"mask": random_mask(2, 1, 1, 192)}),
        ((64, 64), {"is_causal": True, "segment_ids": segments(64)}),
    ],
)
def test_keys_that_fill_half_a_tile_under_very_low_scores(cudnn_calls, lengths, keywords):
    query, key, value = map(np.array, operands(*lengths))
    query[..., 0], key[..., 0] = 16, -20  # Every score is about -320 / sqrt(8), which is -113.

    def gradients(attend, *arrays):
        return jax.jit(jax.grad(summed(lambda *x: attend(*x, **keywords).astype(float)), (0, 1, 2)))(*arrays)

    arrays = halves([query, key, value])
    found, expected = gradients(jd.attention, *arrays), gradients(unfused, *(x.astype(float) for x in arrays))
    assert all(np.isfinite(x.astype(float)).all() for x in found)
    # The first feature's gradient is 20 times a sum that cancels, so it is mostly rounding.
    assert_close([x[..., 1:].astype(float) for x in found], [x[..., 1:] for x in expected], 2**-4)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("mask", [random_mask(1, 1, 16, 16), random_mask(5, 1, 1, 16)], ids=["shared", "by example"])
def test_more_examples_than_one_call_takes(cudnn_calls, monkeypatch, mask):
    monkeypatch.setattr(cudnn, "_MOST_EXAMPLES", 2)
    assert_like_unfused(jd.attention, halves(operands(16, examples=5)), {"mask": mask}, tolerance=2**-4)
    assert {shape[0] for shape in cudnn_calls} == {2, 1} or jax.default_backend() == "gpu"


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("refused", ["forward", "backward"])
def test_one_pass_in_blocks_goes_with_the_other_in_cudnn(cudnn_calls, monkeypatch, refused):
    monkeypatch.setattr(
        cudnn, "refusal", lambda *_, is_backward: "no" if is_backward == (refused == "backward") else None
    )
    arrays, keywords = halves(operands(33)), {"mask": random_mask(2, 1, 33, 33), "is_causal": True}
    gradient = jax.grad(summed(of_halves(jd.attention, **keywords)))
    assert back_ends(gradient, *arrays) == ("in blocks, as no", "with cuDNN")
    assert_like_unfused(jd.attention, arrays, keywords, tolerance=2**-4)


@pytest.mark.parametrize(
    ("spec", "examples", "expected"),
    [(jax.P("x", None, "y"), 4, "with cuDNN"), (jax.P(None, "x"), 2, "arrays that the compiler splits")],
    ids=["heads", "tokens"],
)
def test_cudnn_on_a_mesh_of_ones_own(cudnn_calls, spec, examples, expected):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices()[:4])
    query, key, value = halves(operands(18, 17, key_heads=1, examples=examples))
    arrays = jax.device_put(query, jax.NamedSharding(mesh, spec)), key, value
    assert_like_unfused(jd.attention, arrays, {}, tolerance=2**-4)
    assert back_ends(jd.attention, *arrays)[0].endswith(expected)


def test_a_vmapped_model_with_one_key_head_under_a_plan(cudnn_calls):
    def loss_fn(w, x, attend=jd.attention):
        def one(x):
            heads = (x @ w).reshape(17, 6, 8)
            return attend(heads[:, :4], heads[:, 4:5], heads[:, 5:])

        return jnp.sin(jax.vmap(one)(x)).mean()

    w, x = random_like((np.empty((8, 48)), np.empty((4, 17, 8))), 0.5)
    trainer = jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(fsdp=2, model=2), precision="bfloat16")
    state, _ = trainer.step(trainer.init(w), x)
    assert_close(w - state.params, jax.grad(loss_fn)(w, x, jax.nn.dot_product_attention), 2e-3)


def test_what_would_be_misread_is_refused():
    query, key, value = operands(4)
    additive = np.where(np.tri(4), 0, -1e9)
    with pytest.raises(ValueError, match=r"mask holds -1000000000.0.*bias="):
        jd.attention(query, key, value, mask=additive)
    assert np.isnan(jax.jit(jd.attention)(query, key, value, mask=additive)).all()
    assert_close(jax.jit(jd.attention)(query, key, value, mask=np.tri(4)), unfused(query, key, value, is_causal=True))
    with pytest.raises(ValueError, match=r"1 queries stand among the 4 keys.*mask="):
        jd.attention(query[:, :1], key, value, is_causal=True)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_a_bias_that_hides_the_first_keys(hidden):
    bias = np.where(np.arange(256) >= 140, 0, hidden).astype(np.float32)[None, None, None]
    assert_like_unfused(jd.attention, operands(256), {"bias": bias, "is_causal": True})
