import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdist as jd
from tests.kernels.cases import assert_like_unfused, operands, random_mask, segments, unfused, with_gradients
from tests.models import assert_close, plan_of, random_like

CASES = {
    "one token": (operands(1, 7), {}),
    "one block": (operands(33), {"is_causal": True, "scale": 0.7}),
    "causal": (operands(650, key_heads=1), {"is_causal": True}),
    "unequal lengths": (operands(150, 70, key_heads=4), {"is_causal": True}),
    "packed": (operands(200), {"is_causal": True, "segment_ids": segments(200)}),
    "window": (operands(400), {"local_window_size": (30, 9), "segment_ids": segments(400)}),
    "causal window": (operands(300), {"local_window_size": 40, "is_causal": True}),
    "window past the keys": (operands(150, 20), {"local_window_size": 3}),
    "blind rows": (operands(150), {"mask": random_mask(2, 1, 150, 150), "is_causal": True}),
    "padded keys": (operands(150), {"mask": np.arange(150) < np.array([0, 70])[:, None, None, None]}),
    "bias": ([*operands(150), random_like(np.empty((1, 4, 150, 150)))], {"is_causal": True}),
    "bias of keys": ([*operands(300), random_like(np.empty((4, 1, 300)))], {"local_window_size": (5, 0)}),
    "no examples dim": ([x[0] for x in operands(20)], {"mask": random_mask(20, 20)}),
}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_jax_does(case):
    assert_like_unfused(jd.attention, *CASES[case])


def test_several_leading_dims_and_values_of_another_size():
    query, key, value = (x.reshape(2, 3, *x.shape[1:]) for x in operands(5, examples=6, key_heads=4))
    mask = random_mask(2, 1, 1, 5, 5)
    weights = jax.nn.softmax(jnp.where(mask, jnp.einsum("...qhf,...khf->...hqk", query, key) / 8**0.5, -1e30))
    expected = jnp.einsum("...hqk,...khf->...qhf", weights, value[..., :3])
    assert_close(jd.attention(query, key, value[..., :3], mask=mask), expected)


def test_a_learnt_scale_and_second_derivatives():
    def curvature(attend, scale):
        loss = lambda scale: (attend(*operands(130), scale=scale, is_causal=True) ** 2).mean()  # noqa: E731
        return jax.jvp(jax.grad(loss), [scale], [1.0])

    assert_close(*(jax.jit(functools.partial(curvature, attend))(0.3) for attend in (jd.attention, unfused)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_operands_keep_their_type(dtype):
    arrays = [jnp.asarray(x, dtype) for x in operands(140)]
    assert jax.eval_shape(jd.attention, *arrays).dtype == dtype
    assert_like_unfused(jd.attention, arrays, {"is_causal": True}, tolerance=8 * float(jnp.finfo(dtype).eps))


def test_the_gradient_of_a_half_value_does_not_stall():
    query, ones = jnp.zeros((1, 300 * 128, 1, 1), jnp.bfloat16), jnp.ones((1, 1, 1, 1), jnp.bfloat16)
    gradient = jax.grad(lambda value: jd.attention(query, ones, value).astype(float).sum())(ones)
    assert gradient.item() == 300 * 128


@pytest.mark.optimized
def test_memory_is_linear_in_the_length():
    def temporaries(length):
        x, ids = jax.ShapeDtypeStruct((1, length, 2, 8), "float32"), jax.ShapeDtypeStruct((1, length), "int32")
        loss = lambda qkv, ids: jd.attention(*qkv, is_causal=True, segment_ids=ids).sum()  # noqa: E731
        return jax.jit(jax.value_and_grad(loss)).lower([x] * 3, ids).compile().memory_analysis().temp_size_in_bytes

    short, long = temporaries(4096), temporaries(16384)
    assert long < 4.1 * short and long < 2 * 16384**2 * 4 / 16


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_it_is_flaxs_attention_fn(framework):
    x = random_like(np.empty((2, 6, 16)))
    mask = nn.make_causal_mask(x[..., 0])  # floats

    def layer(**keywords):
        if framework == "linen":
            module = nn.MultiHeadDotProductAttention(4, **keywords)
            variables = nn.MultiHeadDotProductAttention(4).init(jax.random.key(0), x)
            return functools.partial(module.apply, variables, x, mask=mask, rngs={"dropout": jax.random.key(1)})
        module = nnx.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0), **keywords)
        return functools.partial(module, x, mask=mask, rngs=nnx.Rngs(1))

    ours, expected = layer(attention_fn=jd.attention, dropout_rate=0.5), layer()()
    assert_close(ours(deterministic=True), expected)
    assert np.abs(ours(deterministic=False) - expected).max() > 0.1
    with pytest.raises(ValueError, match="neither sow them"):
        ours(deterministic=True, sow_weights=True)


@pytest.mark.parametrize("is_shared", [True, False])
def test_dropout_drops_its_share_and_the_same_weights_in_both_passes(is_shared):
    zeros, identity = np.zeros((2, 256, 2, 1), np.float32), np.tile(np.eye(256)[:, None], (2, 1, 2, 1))
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "broadcast_dropout": is_shared}
    weights, pullback = jax.vjp(lambda value: jd.attention(zeros, zeros, value, **dropout), jnp.asarray(identity))
    assert_close(np.unique(weights), np.array([0, 1 / 256 / 0.75]))
    assert abs((weights == 0).mean() - 0.25) < 0.01 and (weights[:, :128] != weights[:, 128:]).any()
    assert (weights[0] == weights[1]).all() == (weights[:, :, 0] == weights[:, :, 1]).all() == is_shared
    assert_close(pullback(jnp.ones_like(weights))[0][..., 0], weights.sum(1).swapaxes(1, 2))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("setting", ["plan", "arrays alone", "other names", "explicit", "checked shard_map"])
def test_it_runs_in_a_users_own_mesh(setting):
    arrays, attend = operands(130, examples=4), functools.partial(jd.attention, is_causal=True)
    kind = jax.sharding.AxisType.Explicit if setting == "explicit" else jax.sharding.AxisType.Auto
    mesh = plan_of(data=2, model=2).mesh
    if setting not in ("plan", "arrays alone"):
        mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=list(mesh.devices.flat))
    spec = jax.P("data", None, "model") if "data" in mesh.shape else jax.P("x", None, "y")
    if setting == "checked shard_map":
        attend = jax.shard_map(attend, in_specs=spec, out_specs=spec)
    loss = lambda attend: jax.jit(jax.grad(lambda x: (attend(*x) ** 2).sum()))  # noqa: E731
    with jax.set_mesh(None if setting == "arrays alone" else mesh):
        actual = loss(attend)(jax.device_put(arrays, jax.NamedSharding(mesh, spec)))
    assert_close(actual, loss(functools.partial(unfused, is_causal=True))(arrays))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("heads", "key_heads", "examples"), [(8, 4, 2), (12, 3, 2), (4, 1, 2), (9, 3, 8), (9, 3, 2), (2, 2, 1)], ids=str
)
def test_any_number_of_heads_is_split_exactly(heads, key_heads, examples):
    arrays = [*operands(6, heads=heads, key_heads=key_heads, examples=examples), random_like(np.empty((heads, 6, 6)))]
    keywords = {"segment_ids": segments(6, examples), "mask": random_mask(examples, 1, 6, 6)}
    expected = with_gradients(lambda *x: unfused(*x, **keywords), arrays)
    with jax.set_mesh(plan_of(fsdp=2, model=4).mesh):
        assert_close(with_gradients(lambda *x: jd.attention(*x, **keywords), arrays), expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"key": np.zeros((2, 5, 2, 4))}, r"key \(2, 5, 2, 4\).*do not go together"),
        ({"key": np.zeros((2, 5, 3, 8)), "value": np.zeros((2, 5, 3, 8))}, "4 heads.*no multiple of the key's 3"),
        ({"mask": np.ones((2, 5), bool)}, r"mask has shape \(2, 5\).*\[:, None, None, :\]"),
        ({"bias": np.ones((3, 5, 5))}, r"bias has shape \(3, 5, 5\)"),
        ({"segment_ids": np.ones((2, 5))}, "segment_ids is float32"),
        ({"segment_ids": np.ones(5, int)}, r"of shape \(2, 5\)"),
        ({"local_window_size": (3, -1)}, "local_window_size=-1"),
        ({"local_window_size": (1, 2, 3)}, "a pair"),
        ({"scale": np.ones(2)}, "a scalar"),
        ({"dropout_rate": 0.1}, "needs a key"),
        ({"dropout_rate": 1.0}, "below 1"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        jd.attention(**dict(zip(("query", "key", "value"), operands(5), strict=True)) | keywords)


@pytest.mark.parametrize("tokens", [9, 300])
def test_a_soft_cap_and_sinks_with_their_first_and_second_derivatives(tokens):
    keywords = {"soft_cap": 1.5, "is_causal": True, "mask": random_mask(tokens, tokens)}

    def derivatives(attend):
        def loss(*arrays):
            return jnp.sin(attend(*arrays[:3], sinks=arrays[3], **keywords)).sum()

        arrays = *operands(tokens, examples=1), np.linspace(-1, 2, 4, dtype=np.float32)
        return jax.jit(lambda *x: jax.jvp(jax.value_and_grad(loss, range(4)), x, x))(*arrays)

    assert_close(derivatives(jd.attention), derivatives(unfused), 1e-4)
