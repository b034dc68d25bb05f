"""Every stock layer of Linen, NNX and Equinox. `tests/zoo` has those of Haiku and Keras."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from tests.sweeps.arithmetic import assert_like_jit_with_nf4_weights, assert_near_bfloat16_in_float8
from tests.sweeps.layers import BY_RANK, IMAGE, LINE, WIDTH, Layer, between_matrices, classes_in, covered, ids_of
from tests.sweeps.settings import assert_drawn_clients_like_real_devices, assert_like_jit, cases

KEY = jax.random.key(0)


def plain(layer, x):
    return layer(x)


def causal(layer, x, **options):
    return layer(x, mask=nn.make_causal_mask(x[..., 0]), **options)


def entry(make, shape=LINE, call=plain):
    return make, shape, call


def for_a_cell(dtype):
    """The carry has the type of the weights, and those cannot be made orthogonal in a half type."""
    return {"dtype": dtype, "param_dtype": dtype, "recurrent_kernel_init": nn.initializers.lecun_normal()}


def linen_rnn(cell):
    return entry(lambda t: nn.RNN(cell(WIDTH, **for_a_cell(t))))


def float8(op):
    return entry(lambda t: nn.Dense(WIDTH, dtype=t, dot_general_cls=getattr(nn, op)))


LINEN = {
    "BatchNorm": entry(lambda t: nn.BatchNorm(False, dtype=t)),
    "Bidirectional": entry(lambda t: nn.Bidirectional(*(nn.RNN(nn.GRUCell(WIDTH, **for_a_cell(t))) for _ in range(2)))),
    "Conv": entry(lambda t: nn.Conv(6, (3, 3), dtype=t), IMAGE),
    "Conv: strided and dilated": entry(lambda t: nn.Conv(6, 2, 2, kernel_dilation=2, dtype=t)),
    "Conv: circular": entry(lambda t: nn.Conv(6, 3, padding="CIRCULAR", dtype=t)),
    "Conv: grouped": entry(lambda t: nn.Conv(8, (3, 3), feature_group_count=2, dtype=t), IMAGE),
    "Conv: causal depthwise": entry(lambda t: nn.Conv(WIDTH, 3, padding="CAUSAL", feature_group_count=WIDTH, dtype=t)),
    "ConvLSTMCell": entry(lambda t: nn.RNN(nn.ConvLSTMCell(WIDTH, (3,), dtype=t, param_dtype=t)), IMAGE),
    "ConvLocal": entry(lambda t: nn.ConvLocal(6, (3,), dtype=t)),
    "ConvTranspose": entry(lambda t: nn.ConvTranspose(6, (3, 3), (2, 2), dtype=t), IMAGE),
    "Dense Sequential": entry(lambda t: nn.Sequential([nn.Dense(8, dtype=t), nn.gelu, nn.Dense(WIDTH, dtype=t)])),
    "DenseGeneral": entry(lambda t: nn.DenseGeneral((2, 4), (-2, -1), dtype=t), IMAGE),
    "Dropout": entry(lambda t: nn.Dropout(0.3, deterministic=False)),
    "Dropout: by example": entry(lambda t: nn.Dropout(0.3, (1, 2), deterministic=False)),
    "Einsum": entry(lambda t: nn.Einsum((WIDTH, 2, 4), "btf,fhd->bthd", dtype=t)),
    "Embed": entry(lambda t: nn.Embed(8, WIDTH, dtype=t), call=lambda layer, x: layer.attend(x + layer(ids_of(x)))),
    "Fp8DirectDotGeneralOp": float8("Fp8DirectDotGeneralOp"),
    "Fp8DotGeneralOp": float8("Fp8DotGeneralOp"),
    "NANOOFp8DotGeneralOp": float8("NANOOFp8DotGeneralOp"),
    "Fp8Einsum": entry(lambda t: nn.Fp8Einsum(), call=lambda layer, x: layer("btf,bsf->bts", x, x)),
    "GRUCell RNN": linen_rnn(nn.GRUCell),
    "GroupNorm": entry(lambda t: nn.GroupNorm(2, dtype=t), IMAGE),
    "InstanceNorm": entry(lambda t: nn.InstanceNorm(dtype=t), IMAGE),
    "LSTMCell": linen_rnn(nn.LSTMCell),
    "LayerNorm": entry(lambda t: nn.LayerNorm(dtype=t)),
    "MGUCell": linen_rnn(nn.MGUCell),
    "MultiHeadAttention": entry(lambda t: nn.MultiHeadAttention(2, dtype=t), (18, WIDTH), causal),
    "MultiHeadDotProductAttention: with dropout": entry(
        lambda t: nn.MultiHeadDotProductAttention(
            2, qkv_features=16, dtype=t, dropout_rate=0.2, deterministic=False, normalize_qk=True
        )
    ),
    "OptimizedLSTMCell": linen_rnn(nn.OptimizedLSTMCell),
    "PReLU": entry(lambda t: nn.PReLU()),
    "RMSNorm": entry(lambda t: nn.RMSNorm(dtype=t)),
    "SelfAttention": entry(lambda t: nn.SelfAttention(2, dtype=t), (16, WIDTH)),
    "SimpleCell": linen_rnn(nn.SimpleCell),
    "SpectralNorm": entry(
        lambda t: nn.SpectralNorm(nn.Dense(6, dtype=t)), call=lambda layer, x: layer(x, update_stats=True)
    ),
    "WeightNorm": entry(lambda t: nn.WeightNorm(nn.Dense(6, dtype=t))),
    ": pooling": entry(
        lambda t: nn.Sequential(
            [lambda x: nn.max_pool(x, (2, 2), padding="SAME") + nn.avg_pool(x, (3, 1), None, "SAME")]
        ),
        IMAGE,
    ),
}


def in_linen(make, call):
    def layer(dtype, x):
        module = make(dtype)
        variables = jax.jit(lambda x: module.init(KEY, x, method=call))(x)
        statistics = {name: variables.pop(name) for name in {"batch_stats"} & variables.keys()}

        def apply(params, statistics, x, key):
            return module.apply(params | statistics, x, method=call, rngs={"dropout": key}, mutable=["batch_stats"])

        return Layer(apply, variables, statistics)

    return layer


def nnx_rnn(cell, t, rngs):
    return nnx.RNN(cell(WIDTH, WIDTH, **for_a_cell(t), rngs=rngs), rngs=False)


def with_rngs(layer, x, rngs):
    return layer(x, rngs=rngs)


def nnx_entry(make, shape=LINE, call=lambda layer, x, rngs: layer(x)):
    return make, shape, call


def nnx_attention(t, rngs, **options):
    return nnx.MultiHeadAttention(2, WIDTH, 8, decode=False, dtype=t, rngs=rngs, keep_rngs=False, **options)


NNX = {
    "BatchNorm": nnx_entry(lambda t, r: nnx.BatchNorm(WIDTH, dtype=t, rngs=r)),
    "Bidirectional RNN": nnx_entry(
        lambda t, r: nnx.Bidirectional(*(nnx_rnn(nnx.GRUCell, t, r) for _ in range(2)), rngs=False), call=with_rngs
    ),
    "Conv": nnx_entry(lambda t, r: nnx.Conv(WIDTH, 6, (3, 3), 2, dtype=t, rngs=r), IMAGE),
    "Conv: depthwise": nnx_entry(
        lambda t, r: nnx.Conv(WIDTH, WIDTH, (3, 3), feature_group_count=WIDTH, dtype=t, rngs=r), IMAGE
    ),
    "Conv: grouped": nnx_entry(lambda t, r: nnx.Conv(WIDTH, 6, 3, feature_group_count=2, dtype=t, rngs=r)),
    "ConvTranspose": nnx_entry(lambda t, r: nnx.ConvTranspose(WIDTH, 6, 3, 2, dtype=t, rngs=r)),
    "Dropout": nnx_entry(lambda t, r: nnx.Dropout(0.3), call=with_rngs),
    "Einsum": nnx_entry(lambda t, r: nnx.Einsum("btf,fhd->bthd", (WIDTH, 2, 4), (2, 4), dtype=t, rngs=r)),
    "Embed": nnx_entry(
        lambda t, r: nnx.Embed(8, WIDTH, dtype=t, rngs=r), call=lambda layer, x, _: layer.attend(x + layer(ids_of(x)))
    ),
    **{
        name: nnx_entry(lambda t, r, name=name: nnx_rnn(getattr(nnx, name), t, r), call=with_rngs)
        for name in ("GRUCell", "LSTMCell", "OptimizedLSTMCell", "SimpleCell")
    },
    "GroupNorm": nnx_entry(lambda t, r: nnx.GroupNorm(WIDTH, 2, dtype=t, rngs=r), IMAGE),
    **{
        name: nnx_entry(lambda t, r, name=name: getattr(nnx, name)(WIDTH, dtype=t, rngs=r))
        for name in ("InstanceNorm", "LayerNorm", "RMSNorm")
    },
    "Linear Sequential": nnx_entry(
        lambda t, r: nnx.Sequential(nnx.Linear(WIDTH, 8, dtype=t, rngs=r), nnx.silu, nnx.Linear(8, 3, dtype=t, rngs=r))
    ),
    "LinearGeneral": nnx_entry(
        lambda t, r: nnx.LinearGeneral(IMAGE[1:], (2, 4), axis=(-2, -1), dtype=t, rngs=r), IMAGE
    ),
    "LoRA": nnx_entry(lambda t, r: nnx.LoRA(WIDTH, 2, 6, dtype=t, rngs=r)),
    "LoRALinear": nnx_entry(lambda t, r: nnx.LoRALinear(WIDTH, 6, lora_rank=2, dtype=t, lora_dtype=t, rngs=r)),
    "MultiHeadAttention": nnx_entry(nnx_attention, (16, WIDTH)),
    "MultiHeadAttention: causal": nnx_entry(nnx_attention, (18, WIDTH), lambda layer, x, _: causal(layer, x)),
    "MultiHeadAttention: with dropout": nnx_entry(
        lambda t, r: nnx_attention(t, r, dropout_rate=0.2, deterministic=False), call=with_rngs
    ),
    "PReLU": nnx_entry(lambda t, r: nnx.PReLU(dtype=t)),
    "SpectralNorm": nnx_entry(lambda t, r: nnx.SpectralNorm(nnx.Linear(WIDTH, 6, dtype=t, rngs=r), rngs=r)),
    "WeightNorm": nnx_entry(lambda t, r: nnx.WeightNorm(nnx.Linear(WIDTH, 6, dtype=t, rngs=r), rngs=r)),
}
if hasattr(nnx, "RoPE"):
    NNX["RoPE"] = nnx_entry(lambda t, r: nnx.RoPE(embedding_size=WIDTH, max_seq_len=8))


def in_nnx(make, call):
    def layer(dtype, x):
        graph, params, statistics = nnx.split(make(dtype, nnx.Rngs(0)), nnx.Param, ...)

        def apply(params, statistics, x, key):
            module = nnx.merge(graph, params, statistics, copy=True)
            return call(module, x, nnx.Rngs(key)), nnx.state(module, nnx.Not(nnx.Param))

        return Layer(apply, params, statistics)

    return layer


def on_each(layer, x, key):
    return jax.vmap(layer)(x)


def on_channels(layer, x, key):
    return layer(jnp.moveaxis(x, -1, 0), key=key)


def over_time(start):
    return lambda cell, x, key: jax.lax.scan(lambda state, x: (cell(x, state),) * 2, start(0 * x[0]), x)[1]


def eqx_entry(make, shape=LINE, call=on_each):
    """`call(layer, example, key)` takes one example, and is mapped."""
    return make, shape, call


def of_each_rank(name, *arguments, has_weights=False, **options):
    def make(rank, dtype):
        for_weights = {"dtype": dtype, "key": KEY} if has_weights else {}
        return getattr(eqx.nn, f"{name}{rank}d")(*arguments, **options, **for_weights)

    return {f"{name}{n}d": eqx_entry(functools.partial(make, n), BY_RANK[n], on_channels) for n in (1, 2, 3)}


def linear(t):
    return eqx.nn.Linear(WIDTH, WIDTH, dtype=t, key=KEY)


EQUINOX = {
    **of_each_rank("AdaptiveAvgPool", 2),
    **of_each_rank("AdaptiveMaxPool", 2),
    **of_each_rank("AvgPool", 2),
    **of_each_rank("MaxPool", 2),
    **of_each_rank("Conv", WIDTH, WIDTH, 2, groups=2, has_weights=True),
    **of_each_rank("ConvTranspose", WIDTH, 6, 2, stride=2, has_weights=True),
    "BatchNorm": eqx_entry(lambda t: eqx.nn.BatchNorm(WIDTH, "examples", dtype=t, mode="batch"), call=None),
    "Dropout": eqx_entry(lambda t: eqx.nn.Dropout(0.3), call=on_channels),
    "Embedding": eqx_entry(
        lambda t: eqx.nn.Embedding(8, WIDTH, dtype=t, key=KEY), call=lambda f, x, key: x * jax.vmap(f)(ids_of(x))
    ),
    "GRUCell": eqx_entry(lambda t: eqx.nn.GRUCell(WIDTH, WIDTH, dtype=t, key=KEY), call=over_time(lambda h: h)),
    "GroupNorm": eqx_entry(lambda t: eqx.nn.GroupNorm(2, WIDTH, dtype=t), IMAGE, on_channels),
    "Identity Lambda Linear Sequential": eqx_entry(
        lambda t: eqx.nn.Sequential([linear(t), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Identity()])
    ),
    "LSTMCell": eqx_entry(lambda t: eqx.nn.LSTMCell(WIDTH, WIDTH, dtype=t, key=KEY), call=over_time(lambda h: (h, h))),
    "LayerNorm": eqx_entry(lambda t: eqx.nn.LayerNorm(WIDTH, dtype=t)),
    "MLP": eqx_entry(lambda t: eqx.nn.MLP(WIDTH, 3, 8, 2, jnp.tanh, dtype=t, key=KEY)),
    "MultiheadAttention": eqx_entry(
        lambda t: eqx.nn.MultiheadAttention(2, WIDTH, dtype=t, key=KEY),
        (18, WIDTH),
        lambda f, x, key: f(x, x, x, jnp.tri(len(x), dtype=bool)),
    ),
    "PReLU": eqx_entry(lambda t: eqx.nn.PReLU()),
    "RMSNorm": eqx_entry(lambda t: eqx.nn.RMSNorm(WIDTH, dtype=t)),
    "RotaryPositionalEmbedding": eqx_entry(
        lambda t: eqx.nn.RotaryPositionalEmbedding(WIDTH, dtype=t), call=lambda f, x, key: f(x)
    ),
    "Shared": eqx_entry(
        lambda t: eqx.nn.Shared((linear(t), linear(t)), lambda pair: pair[1].weight, lambda pair: pair[0].weight),
        call=lambda f, x, key: jax.vmap(eqx.nn.Sequential(f()))(x),
    ),
    "SpectralNorm": eqx_entry(lambda t: eqx.nn.SpectralNorm(linear(t), "weight", key=KEY), call=None),
    "WeightNorm": eqx_entry(lambda t: eqx.nn.WeightNorm(linear(t))),
}


def in_equinox(make, call):
    """Without a `call`, the layer has a state."""

    def layer(dtype, x):
        module, state = eqx.nn.make_with_state(make)(dtype)
        (params, rest), (statistics, structure) = eqx.partition(module, eqx.is_inexact_array), jax.tree.flatten(state)

        def apply(params, statistics, x, key):
            module = eqx.combine(params, rest)
            if call:
                return jax.vmap(lambda x, key: call(module, x, key))(x, jax.random.split(key, len(x))), None
            examples = x.mT if isinstance(module, eqx.nn.BatchNorm) else x.mean(1)
            y, state = jax.vmap(module, (0, None), (0, None), "examples")(examples, structure.unflatten(statistics))
            return y, jax.tree.leaves(state)

        return Layer(apply, params, None if call else statistics)

    return layer


LIBRARIES = {"linen": (LINEN, in_linen), "nnx": (NNX, in_nnx), "equinox": (EQUINOX, in_equinox)}
NAMES = [f"{library}/{name}" for library, (table, _) in LIBRARIES.items() for name in table]
MIX_EXAMPLES = "BatchNorm", "Fp8"


@pytest.fixture(autouse=True)
def no_tables_of_other_meshes():
    """Equinox keeps its rotary tables for the whole process, with the mesh under which they were first made."""
    eqx.nn._embedding.internal_rope_embedding_cache.clear()


def test_no_layer_is_missing():
    assert classes_in(nn, nn.Module) - covered(LINEN) <= {"Module", "RNNCellBase"}
    assert classes_in(nnx, nnx.Module) - covered(NNX) <= {"Module", "RNNCellBase", "Dict", "List"}
    bases = {"AdaptivePool", "Conv", "ConvTranspose", "Pool", "StateIndex", "StatefulLayer"}
    assert classes_in(eqx.nn, eqx.Module) - covered(EQUINOX) <= bases


@pytest.mark.sweep(every=15)
@cases(NAMES)
@pytest.mark.exhaustive
def test_a_layer(name, dtype, setting):
    if name.startswith("nnx/MultiHeadAttention") and dtype == "float16" and jax.__version_info__ < (0, 11):
        pytest.skip("Under jax 0.10, plain jit cannot run it on a CPU.")
    library, _, name = name.partition("/")
    table, adapter = LIBRARIES[library]
    make, shape, call = table[name]
    build = between_matrices(adapter(make, call), shape)
    assert_like_jit(build, dtype, setting, may_be_refused=any(word in name for word in MIX_EXAMPLES))


@pytest.mark.filterwarnings("ignore:precision=.float8. asks for")
@pytest.mark.sweep(every=40)
@cases([name for name in NAMES if "Fp8" not in name], ["float8", "nf4"])
@pytest.mark.exhaustive
def test_a_layer_in_cheaper_arithmetic(name, dtype, setting):
    library, _, name = name.partition("/")
    table, adapter = LIBRARIES[library]
    make, shape, call = table[name]
    check = assert_near_bfloat16_in_float8 if dtype == "float8" else assert_like_jit_with_nf4_weights
    check(between_matrices(adapter(make, call), shape), setting, may_be_refused=any(x in name for x in MIX_EXAMPLES))


@pytest.mark.sweep(every=25)
@pytest.mark.parametrize("name", [name for name in NAMES if "Rotary" not in name])  # Its table stays with one mesh.
@pytest.mark.exhaustive
def test_a_layer_on_drawn_clients(name):
    library, _, name = name.partition("/")
    table, adapter = LIBRARIES[library]
    make, shape, call = table[name]
    assert_drawn_clients_like_real_devices(*between_matrices(adapter(make, call), shape)(jnp.dtype("float32"), 16))
