"""Models as others write them: with axis names of their own, captured weights, and today's kinds of layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxdist as jd
from tests.execution.test_exact import TX, assert_exact, on_one_device
from tests.models import plan_of, random_like

X = random_like(np.empty((8, 16, 32)))
RULES = [("batch", "data"), ("tp", "model")]


def weights(**shapes):
    return random_like({name: np.empty(shape) for name, shape in shapes.items()}, 0.2)


MLP = weights(up=(32, 64), down=(64, 32))


def mlp(how=None):
    def loss_fn(p, x):
        spec = P("fsdp", None, "tp")
        hidden = jnp.einsum("btd,df->btf", x, p["up"], out_sharding=spec if how == "explicit" else None)
        hidden = lax.with_sharding_constraint(hidden, spec) if how == "constraint" else hidden
        if how in ("collective", "norm"):
            norm = nn.BatchNorm(False, axis_name="batch" if how == "collective" else None)
            given = {"params": weights(scale=64, bias=64), "batch_stats": weights(mean=64, var=64)}
            hidden, _ = norm.apply(given, hidden, mutable="batch_stats")
        out = jnp.einsum(
            "btf,fd->btd", nn.relu(hidden), p["down"], out_sharding=P("fsdp") if how == "explicit" else None
        )
        # Under explicit types, JAX could not tell how the result of this lookup is split.
        return (out**2).mean() + jnp.take_along_axis(hidden, x.argmax(-1, keepdims=True), -1).mean()

    return loss_fn


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("sizes", [{"data": 2, "fsdp": 2, "model": 2}, {"data": 2}], ids=str)
@pytest.mark.parametrize("how", ["collective", "constraint", "explicit"])
def test_a_models_own_axis_names(how, sizes):
    trainer = jd.distribute(mlp(how), TX, plan_of(**sizes, logical_rules=RULES))
    assert_exact(trainer, MLP, X, on_one_device(mlp("norm" if how == "collective" else None), MLP, X))
    if how != "collective" and "model" in sizes:
        assert '{"model"}]> : tensor<2x4x16x64xf32>' in trainer.lower(trainer.init(MLP), X).as_text()

    with pytest.raises(ValueError, match=f"(?s): {'batch' if how == 'collective' else 'tp'}.*logical_rules="):
        assert_exact(jd.distribute(mlp(how), TX, plan_of(**sizes)), MLP, X, ({}, None))


@pytest.mark.parametrize("axis", ["batch", "data"])
@pytest.mark.parametrize("how", ["constraint", "explicit"])
def test_a_sum_over_the_replicas_counts_beside_a_models_own_shardings(how, axis):
    def loss_with(how, total):
        return lambda p, x: mlp(how)(p, x) + total((x @ p["up"]).sum() / 100) ** 2

    trainer = jd.distribute(loss_with(how, lambda x: lax.psum(x, axis)), TX, plan_of(data=2, logical_rules=RULES))
    assert_exact(trainer, MLP, X, on_one_device(loss_with(None, lambda x: x), MLP, X))


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_a_large_array_that_the_loss_closes_over_is_named(kind):
    teacher = {"kernel": kind(np.ones((32, 2**15), np.float32))}
    trainer = jd.distribute(lambda w, x: (w * x @ teacher["kernel"]).mean(), TX, plan_of(fsdp=2))
    with pytest.warns(UserWarning, match=r"closes over teacher/kernel, float32\[32, 32768\] of 4 MiB.*frozen="):
        memory = trainer.report(trainer.init(1.0), X).memory
    assert (memory["constants"], memory["padding"]) == (2**22, 0)


def grouped_attention(repeats):
    def loss_fn(p, x):
        query, key, value = ((x @ p[name]).reshape(8, 16, -1, 8) for name in "qkv")
        key, value = (jnp.repeat(y, 4, 2) if repeats else y for y in (key, value))
        return ((x + jax.nn.dot_product_attention(query, key, value).reshape(8, 16, -1) @ p["o"]) ** 2).mean()

    return loss_fn, weights(q=(32, 64), k=(32, 16), v=(32, 16), o=(64, 32)), ["q"], ["o"]


def state_space(p, x):
    """One projection gives the gate, the input, the two maps of the state, and the step of each head."""
    gate, u, into, out_of, step = jnp.split(x @ p["in"], [64, 128, 136, 144], -1)
    decay = jnp.cumsum(-jax.nn.softplus(step) * jnp.exp(p["rates"]), 1)
    kept = jnp.tril(jnp.exp(jnp.minimum(decay.mT[..., None] - decay.mT[:, :, None], 0)))
    y = jnp.einsum("bts,bhts,bshf->bthf", jnp.einsum("btn,bsn->bts", out_of, into), kept, u.reshape(8, 16, 4, 16))
    return ((x + (y.reshape(gate.shape) * jax.nn.silu(gate)) @ p["out"]) ** 2).mean()


def ragged(p, x):
    sizes = jnp.array([28, 0, 100])
    return (lax.ragged_dot(jnp.tanh(lax.ragged_dot(x.reshape(128, 32), p["up"], sizes)), p["down"], sizes) ** 2).mean()


def fused_heads(p, x):
    query, key, value = (y.reshape(8, 16, -1, 8) for y in jnp.split(x @ p["qkv"], [64, 80], -1))
    return ((x + jax.nn.dot_product_attention(query, key, value).reshape(8, 16, -1) @ p["o"]) ** 2).mean()


LAYERS = {
    "fewer key heads than devices": grouped_attention(repeats=False),
    "repeated key heads": grouped_attention(repeats=True),
    "fused projection": (fused_heads, weights(qkv=(32, 96), o=(64, 32)), ["qkv"], ["o"]),
    "state space": (state_space, weights(**{"in": (32, 148)}, rates=4, out=(64, 32)), ["in"], ["out"]),
    "ragged_dot": (ragged, weights(up=(3, 32, 64), down=(3, 64, 32)), ["up"], ["down"]),
}


@pytest.mark.exhaustive
@pytest.mark.sweep(every=3)
@pytest.mark.optimized
@pytest.mark.parametrize("name", LAYERS)
def test_tensor_splits_hold_and_send_what_rules_by_hand_do(name):
    loss_fn, params, columns, rows = LAYERS[name]
    entries = {**dict.fromkeys(columns, (None, "model")), **dict.fromkeys(rows, ("model", None))}
    rules = [(f"^{name}$", P(*[None] * (params[name].ndim - 2), *spec)) for name, spec in entries.items()]
    trainers = [jd.distribute(loss_fn, TX, plan_of(model=4, rules=given)) for given in (None, [*rules, (".", P())])]
    ours, by_hand = (trainer.report(trainer.init(params, batch=X), X) for trainer in trainers)
    assert ours.memory["params"] <= 1.1 * by_hand.memory["params"]
    assert ours.bytes_per_step <= 1.1 * by_hand.bytes_per_step
    assert_exact(trainers[0], params, X, tolerance=1e-4)


def test_the_warning_of_a_whole_weight_gives_a_rule_that_splits_it():
    params = {"layers": [{"w": np.ones((512, 512), np.float32)}] * 2}

    def init(**options):
        loss_fn = lambda p, x: sum((own["w"] * x).mean() for own in p["layers"])  # noqa: E731
        return jd.distribute(loss_fn, TX, plan_of(model=2, **options)).init(params, batch=np.ones((2, 1, 1)))

    with pytest.warns(UserWarning, match="stays whole") as caught:
        init()
    rules = eval(str(caught[0].message).partition("rules=")[2].rstrip("."), {"jax": jax})
    assert [x.sharding.spec for x in jax.tree.leaves(init(rules=rules).params)] == [P(None, "model")] * 2


@pytest.mark.exhaustive
def test_attention_with_a_scale_of_its_own_in_each_layer_is_pipelined():
    def loss_fn(layers, x):
        for index, w in enumerate(layers):
            heads = (x @ w).reshape(8, 16, 4, 8)
            x += jax.nn.dot_product_attention(heads, heads, heads, scale=1 / (index + 1)).reshape(x.shape)
            x = jd.attention(*[x[:, :, None]] * 3, scale=0.1 * (index + 1))[:, :, 0]
        return (x**2).mean()

    assert_exact(
        jd.distribute(loss_fn, TX, plan_of(stage=4)), list(random_like(np.empty((4, 32, 32)), 0.1)), X, tolerance=1e-4
    )
