"""A model's own attention and logits are fused by what they mean, and a near miss keeps its numbers."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from jaxdist._kernels import blockwise
from jaxdist._report.work import read_work
from tests.execution.test_exact import TX, assert_exact, way_of
from tests.kernels.cases import plain_cross_entropy
from tests.kernels.real_wrapper import cudnn_here
from tests.models import plan_of, random_like

TOKENS, WIDTH, HEADS, WORDS = 136, 16, 2, 600
LOWEST = np.finfo(np.float32).min
PARAMS = random_like({"qkv": np.empty((3, WIDTH, WIDTH)), "table": np.empty((WORDS, WIDTH))}, 0.4)
IDS = np.random.default_rng(0).integers(WORDS, size=(4, TOKENS + 1))
BATCH = {"ids": IDS, "real": np.arange(TOKENS) >= np.arange(4)[:, None] * 9, "segments": np.cumsum(IDS[:, 1:] < 20, 1)}
CAUSAL = np.tri(TOKENS, dtype=bool)
EXP = jax.jit(lambda x: jnp.exp(x))


def by_hand(change=lambda s, b: s, normalise=jax.nn.softmax):
    def attend(q, k, v, b):
        q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
        return (normalise(change(q @ k.swapaxes(-1, -2) / jnp.sqrt(q.shape[-1]), b)) @ v).transpose(0, 2, 1, 3)

    return attend


def distance():
    return jnp.arange(TOKENS)[:, None] - jnp.arange(TOKENS)


def row_0():
    return jnp.asarray(np.stack([np.arange(200), -np.arange(200)]))[0, :TOKENS]


def keys_of(b):
    return b["real"][:, None, None]


def own_softmax(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def flax_mask(b):
    return nn.combine_masks(
        nn.make_causal_mask(b["real"]), nn.make_attention_mask(b["segments"], b["segments"], jnp.equal)
    )


def like_equinox(q, k, v, b):
    one_head = lambda *x: eqx.nn._attention.dot_product_attention(*x, mask=CAUSAL)  # noqa: E731
    return jax.vmap(jax.vmap(one_head, 1, 1))(q, k, v)


def with_sink(s):
    return jax.nn.softmax(jnp.concatenate([s, jnp.ones_like(s[..., :1])], -1))[..., :-1]


def by_bmm(change=lambda s, b: s):
    """As in PyTorch, whose batched matmul has the examples and the heads in one dim."""

    def attend(q, k, v, b):
        rows = len(q)
        q, k, v = (x.transpose(0, 2, 1, 3).reshape(rows * HEADS, TOKENS, -1) for x in (q, k, v))
        weights = jax.nn.softmax(change(q @ k.mT / 8**0.5, b))
        return (weights @ v).reshape(rows, HEADS, TOKENS, -1).transpose(0, 2, 1, 3)

    return attend


def masked_apart(s, b):
    return jnp.where(keys_of(b) & CAUSAL, s.reshape(-1, HEADS, TOKENS, TOKENS), LOWEST).reshape(s.shape)


def masked_merged(s, b):
    bias = jnp.broadcast_to(jnp.where(keys_of(b), 0, -jnp.inf), (len(b["real"]), HEADS, 1, TOKENS))
    return s + bias.reshape(-1, 1, TOKENS)


def by_packed_positions(step=1, keys=lambda positions: positions):
    """As in Transformers, the mask compares the tokens' own positions, and a document ends where they jump."""

    def masked(s, b):
        positions = step * jnp.arange(TOKENS) - 50 * b["segments"]
        ids = jnp.cumsum(jnp.diff(positions, prepend=positions[:, :1] - 1) != step, 1)
        distances = positions[:, None, :, None] - keys(positions)[:, None, None]
        is_near = (distances >= 0) & (distances < 6) & (positions[:, None, :, None] >= -60)
        return jnp.where(is_near & (ids[:, None, :, None] == ids[:, None, None]), s, LOWEST)

    return by_hand(masked)


def with_precisions(first, second):
    def attend(q, k, v, b):
        weights = jax.nn.softmax(jnp.einsum("bqhf,bkhf->bhqk", q, k, precision=first))
        return jnp.einsum("bhqk,bkhf->bqhf", weights, v, precision=second)

    return attend


KERNEL = {
    "jax": lambda q, k, v, b: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "jax, grouped, window": lambda q, k, v, b: jax.nn.dot_product_attention(
        q, k[:, :, :1], v[:, :, :1], local_window_size=(7, 2)
    ),
    "flax": lambda q, k, v, b: nn.dot_product_attention(q, k, v, mask=flax_mask(b)),
    "equinox": like_equinox,
    "no mask, fewer keys": lambda q, k, v, b: by_hand(normalise=own_softmax)(q, k[:, :40], v[:, :40], b),
    "tril": by_hand(lambda s, b: jnp.where(jnp.tril(jnp.ones((TOKENS, TOKENS))) == 0, -jnp.inf, s)),
    "table": by_hand(lambda s, b: jnp.where(jnp.asarray(np.tri(200, dtype=bool))[:TOKENS, :TOKENS], s, -1e9)),
    "row 0 of a table of positions": by_hand(lambda s, b: jnp.where(row_0()[:, None] >= row_0(), s, LOWEST)),
    "first of a table of masks": by_hand(
        lambda s, b: jnp.where(jnp.asarray(np.stack([CAUSAL, CAUSAL.T]))[0], s, LOWEST)
    ),
    "additive": by_hand(lambda s, b: s + (1.0 - (distance() >= 0)) * -1e9),
    "left padding": by_hand(lambda s, b: jnp.where(keys_of(b) & (distance() >= 0), s, LOWEST)),
    "additive padding": by_hand(lambda s, b: s + jnp.where(keys_of(b) & CAUSAL, 0, LOWEST)),
    "zeros after the softmax": lambda q, k, v, b: by_hand(
        lambda s, b: jnp.where(keys_of(b) & CAUSAL, s, -1e9),
        lambda s: jnp.where(keys_of(b) & CAUSAL, jax.nn.softmax(s), 0),
    )(q, k, v, b),
    "padding by -inf": by_hand(lambda s, b: jnp.where(keys_of(b), s, -jnp.inf)),
    "a scale in bfloat16": by_hand(lambda s, b: s * (1 / jnp.sqrt(3).astype(jnp.bfloat16)).astype(s.dtype)),
    "half positions": by_hand(
        lambda s, b: jnp.where(jnp.asarray(np.arange(TOKENS) + 0.5)[:, None] + 1 > jnp.arange(TOKENS), s, -1e30)
    ),
    "bmm, masked with the heads apart": by_bmm(masked_apart),
    "bmm, with a merged mask": by_bmm(masked_merged),
    "bmm, causal": by_bmm(lambda s, b: jnp.where(CAUSAL, s, -jnp.inf)),
    "only the values differ by example": lambda q, k, v, b: by_hand()(
        *[jnp.sin(jnp.cumsum(jnp.ones_like(q), 1))] * 2, v, b
    ),
    "packed positions": by_packed_positions(),
    "packed positions in steps of 2": by_packed_positions(step=2),
    "packed positions against those in the row": by_packed_positions(keys=lambda x: jnp.arange(TOKENS)[None]),
    "soft cap": by_hand(lambda s, b: jnp.where(CAUSAL, 2 * jnp.tanh(s / 3), -1e9)),
}
BLOCKS = {
    "added twice": by_hand(lambda s, b: s + jnp.where(keys_of(b), 0, LOWEST / 4) + jnp.where(CAUSAL, 0, LOWEST / 4)),
    "two finite masks": by_hand(lambda s, b: jnp.where(CAUSAL, s, -1e4) + jnp.where(keys_of(b), 0, -1e4)),
    "weak mask": by_hand(lambda s, b: jnp.where(CAUSAL, s, -3.0)),
    "strictly earlier": by_hand(lambda s, b: jnp.where(distance() > 0, s, -1e9)),
    "alibi": by_hand(lambda s, b: s - 0.1 * jnp.abs(distance())),
    "cap after the mask": by_hand(lambda s, b: 2 * jnp.tanh(jnp.where(CAUSAL, s, -1e9) / 2)),
    "sink": by_hand(normalise=with_sink),
    "dropout": by_hand(normalise=lambda s: jax.nn.softmax(s) * jax.random.bernoulli(jax.random.key(0), 0.5, s.shape)),
    "dropout by rbg": by_hand(
        normalise=lambda s: jax.nn.softmax(s) * jax.random.bernoulli(jax.random.key(0, impl="rbg"), 0.5, s.shape)
    ),
    "another total": by_hand(normalise=lambda s: EXP(jnp.where(CAUSAL, s, -1e30)) / EXP(s).sum(-1, keepdims=True)),
    "stopped gradient": by_hand(lambda s, b: lax.stop_gradient(s)),
    "plus one": by_hand(normalise=lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1, keepdims=True))),
}
WHOLE = {"both ways": by_hand(normalise=lambda s: jax.nn.softmax(s, -1) * jax.nn.softmax(s, -2))}


def optax_loss(logits, labels, b):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def with_accuracy(logits, labels, b):
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    return jd.Loss(
        losses.mean(where=b["real"]), metrics={"accuracy": (logits.argmax(-1) == labels).mean(), "mean": logits.mean()}
    )


def smoothed(logits, labels, b):
    logits = 3 * jnp.tanh(logits / 3)
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, WORDS), 0.1))
    return losses.mean() + 0.1 * (jax.nn.logsumexp(logits, -1) ** 2).mean()


def like_pytorch(logits, labels, b):
    return -jax.nn.log_softmax(logits.reshape(-1, logits.shape[-1]))[jnp.arange(labels.size), labels.ravel()].mean()


HEADS_BY_NAME = {
    "optax": optax_loss,
    "accuracy": with_accuracy,
    "cap, smoothing and z-loss": smoothed,
    "flattened": lambda logits, labels, b: optax_loss(logits.reshape(-1, WORDS), labels.ravel(), b),
    "indexed by arange": lambda z, y, b: (
        -jax.nn.log_softmax(z)[jnp.arange(len(y))[:, None], jnp.arange(TOKENS), y].mean()
    ),
    "like PyTorch": like_pytorch,
    "preference": lambda z, y, b: jnp.tanh(optax.softmax_cross_entropy_with_integer_labels(z, y).mean(1) - 7).prod(),
}


def model(attend=KERNEL["jax"], head=lambda logits, labels, b: logits[..., 0].mean(), wrap=lambda layer: layer):
    def loss_fn(params, b):
        def layer(x, qkv):
            return x + attend(*((x @ w).reshape(*x.shape[:2], HEADS, -1) for w in qkv), b).reshape(x.shape)

        x = wrap(layer)(params["table"][b["ids"][:, :-1]], params["qkv"])
        return head(jnp.sin(x) @ params["table"].T, b["ids"][:, 1:], b)

    return loss_fn


def fusions(trainer, params=PARAMS, batch=BATCH):
    call = jd._training.inputs.checked_call(trainer, batch)
    trace = trainer._programs.step_for(trainer.init(jax.eval_shape(lambda: params)), call).execution.trace
    return [(x.kind, x.how) for x in trace.fusions]


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(
    ("name", "how"),
    [(name, how) for how, table in {"kernel": KERNEL, "blocks": BLOCKS, "whole": WHOLE}.items() for name in table],
)
def test_attention(name, how):
    # Each part of a batch has draws of its own from that generator.
    trainer = jd.distribute(model((KERNEL | BLOCKS | WHOLE)[name]), TX, plan_of(data=1 if "rbg" in name else 2))
    assert fusions(trainer) == [("attention", how)]
    assert_exact(trainer, PARAMS, BATCH, tolerance=1e-4)


def exact_scores(mask, size, normalise=jax.nn.softmax, dtype=jnp.float32):
    """Attention whose scores are `size` for the last key and `-size` for the others. Powers of 4 are not rounded."""

    def attend(q, k, v, b):
        q = jnp.zeros_like(q).at[..., 0].set(size**0.5)
        k = (-q).at[:, -1].multiply(-1)
        scores = jnp.einsum("bqhf,bkhf->bhqk", q.astype(dtype), k.astype(dtype))
        return jnp.einsum("bhqk,bkhf->bqhf", normalise(mask(scores, b)), v.astype(dtype)).astype(v.dtype)

    return attend


FINITE_MASKS = {
    "selected": lambda fill: lambda s, b: jnp.where(CAUSAL, s, fill),
    "added": lambda fill: lambda s, b: s + jnp.where(CAUSAL, 0, fill).astype(s.dtype),
    "selected, with padding": lambda fill: lambda s, b: jnp.where(keys_of(b), jnp.where(CAUSAL, s, fill), fill),
    "added, with padding": lambda fill: lambda s, b: s + jnp.where(keys_of(b) & CAUSAL, 0, fill).astype(s.dtype),
}


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(("fill", "size"), [(-1e4, 2.0**14), (-1e4, 1.0), (-1e9, 2.0**30), (-(2.0**100), 2.0**102)])
@pytest.mark.parametrize("name", FINITE_MASKS)
def test_a_finite_mask_hides_only_what_it_hides_in_the_model(name, fill, size):
    trainer = jd.distribute(model(exact_scores(FINITE_MASKS[name](fill), size)), TX, plan_of(data=2))
    assert fusions(trainer) == [("attention", "kernel")]
    assert_exact(trainer, PARAMS, BATCH, tolerance=1e-4)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("sizes", [{"sequence": 4}, {"data": 2, "fsdp": 2}, {"data": 2, "model": 2}], ids=str)
def test_a_finite_mask_has_the_models_gradient_under_any_plan(sizes):
    # The first example's scores are around the fill, so its hidden keys share the weight with the others.
    def attend(q, k, v, b):
        offset = jnp.where(b["real"][:, :1, None], -1e3, 0)
        q, k = q.at[..., 0].set(offset), k.at[..., 0].set(8**0.5)
        return by_hand(lambda s, b: jnp.where(CAUSAL, s, -1e3))(q, k, v, b)

    trainer = jd.distribute(model(attend), TX, plan_of(**sizes))
    assert fusions(trainer) == [("attention", "kernel")]
    assert_exact(trainer, PARAMS, BATCH, tolerance=1e-3)


@pytest.mark.parametrize("name", ["additive", "table"])
def test_a_finite_mask_over_ordinary_scores_needs_no_blocks(name, monkeypatch):
    monkeypatch.setattr(blockwise, "attend", lambda x, options: jnp.nan * x.query)
    assert_exact(jd.distribute(model(KERNEL[name]), TX, plan_of()), PARAMS, BATCH, tolerance=1e-4)


def test_weights_that_are_zeroed_after_a_finite_mask_have_still_taken_their_share():
    zeroed = lambda s: jnp.where(CAUSAL, jax.nn.softmax(s), 0)  # noqa: E731
    attend = exact_scores(FINITE_MASKS["selected"](-1e4), 2.0**14, normalise=zeroed)
    trainer = jd.distribute(model(attend), TX, plan_of())
    assert fusions(trainer) == [("attention", "kernel")]
    assert_exact(trainer, PARAMS, BATCH, tolerance=1e-4)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("dtype", "name", "fill", "size"),
    [
        ("float16", "selected, with padding", -np.inf, 2.0**14),
        ("bfloat16", "added, with padding", -1e4, 1.0),
        ("float16", "added", -65504, 1.0),
        ("bfloat16", "added", -1e4, 2.0**14),
    ],
)
def test_cudnn_runs_only_where_it_hides_what_the_model_hides(dtype, name, fill, size):
    batch = BATCH | {"real": np.ones_like(BATCH["real"])}
    with cudnn_here() as calls:
        trainer = jd.distribute(model(exact_scores(FINITE_MASKS[name](fill), size, dtype=dtype)), TX, plan_of())
        assert_exact(trainer, PARAMS, batch, tolerance=2**-5)
    assert calls


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", HEADS_BY_NAME)
def test_logits(name):
    trainer = jd.distribute(model(lambda q, k, v, b: q, HEADS_BY_NAME[name]), TX, plan_of())
    assert fusions(trainer) == [("logits", "blocks")]
    assert_exact(trainer, PARAMS, BATCH, tolerance=1e-4)
    assert f"[4,{TOKENS},{WORDS}]" not in trainer.lower(trainer.init(PARAMS), BATCH).as_text("hlo")


def shifted(head):
    return lambda logits, labels, b: head(logits[:, :-1], labels[:, 1:], b)


def shifted_twice(logits, labels, b):
    logits = 3 * jnp.tanh((logits + jnp.broadcast_to(jnp.sin(jnp.arange(WORDS)), logits.shape)) / 3)
    accuracy = (logits[:, :-1].argmax(-1) == labels[:, 1:]).mean()
    return jd.Loss(optax_loss(logits[:, :-1], labels[:, 1:], b), metrics={"accuracy": accuracy})


SLICED = {
    "shifted": shifted(optax_loss),
    "shifted and flattened": shifted(like_pytorch),
    "under jit": jax.jit(shifted(like_pytorch)),
    "twice, after a bias and a cap": shifted_twice,
    "after the softmax": lambda z, y, b: -jnp.take_along_axis(jax.nn.log_softmax(z)[:, 3:], y[:, 3:, None], -1).mean(),
    "with some words": lambda z, y, b: optax_loss(z[:, 1:, :-8], y[:, 1:] % 500, b),
    "after a scale by position": lambda z, y, b: optax_loss(
        (z * jnp.cos(jnp.arange(TOKENS))[:, None])[:, 5:], y[:, 5:], b
    ),
}


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", SLICED)
def test_logits_whose_tokens_are_sliced(name):
    trainer = jd.distribute(model(lambda q, k, v, b: q, SLICED[name]), TX, plan_of())
    assert fusions(trainer) == [("logits", "blocks")]
    assert_exact(trainer, PARAMS, BATCH, tolerance=1e-4)
    assert f",{TOKENS},{WORDS}]" not in trainer.lower(trainer.init(PARAMS), BATCH).as_text("hlo")


@pytest.mark.sweep(every=3)
@pytest.mark.optimized
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("head", [shifted(optax_loss), like_pytorch], ids=["shifted", "like PyTorch"])
def test_a_head_as_people_write_it_holds_a_fraction_of_its_logits(head, rows):
    tokens, words = 2048, 8192
    params = {"qkv": PARAMS["qkv"], "table": jax.ShapeDtypeStruct((words, WIDTH), "float32")}
    trainer = jd.distribute(model(lambda q, k, v, b: q, head), TX, plan_of())
    report = trainer.report(trainer.init(params), {"ids": np.zeros((rows, tokens + 1), int)})
    assert [x.how for x in report.fusions] == ["blocks"]
    assert report.memory["temporaries"] < 0.25 * rows * tokens * words * 4


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("sizes", [{"data": 1}, {"fsdp": 2, "model": 2}, {"sequence": 2}], ids=str)
@pytest.mark.parametrize("order", [1, -1], ids=["teacher first", "student first"])
def test_neither_of_two_models_logits_is_whole_in_distillation(order, sizes):
    def loss_fn(params, b):
        x = params["table"][b["ids"][:, 1:]]
        teacher, student = [jnp.sin(x @ w) @ params["table"].T for w in params["qkv"][:2][::order]][::order]
        return optax.softmax_cross_entropy(student, jax.nn.softmax(teacher)).mean()

    params = PARAMS | {"table": np.tile(PARAMS["table"], (4, 1))}
    trainer = jd.distribute(loss_fn, TX, plan_of(**sizes))
    assert_exact(trainer, params, BATCH, tolerance=1e-4)
    assert f"[4,{TOKENS},{4 * WORDS}]" not in trainer.lower(trainer.init(params), BATCH).as_text("hlo")


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("sizes", [{"data": 2}, {"fsdp": 2, "model": 2}], ids=str)
def test_pytorchs_loss_takes_one_pass(sizes):
    params = PARAMS | {"table": np.tile(PARAMS["table"], (8, 1))}
    trainer = jd.distribute(model(by_bmm(masked_apart), shifted(like_pytorch)), TX, plan_of(**sizes), accumulate=2)
    assert "in one pass" in way_of(trainer, params, BATCH)
    assert fusions(trainer, params) == [("attention", "kernel"), ("logits", "blocks")]
    assert_exact(trainer, params, BATCH, tolerance=1e-4)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("sizes", [{"sequence": 2, "model": 2}, {"data": 2, "fsdp": 2}, {"stage": 2}], ids=str)
def test_a_shifted_head_under_plans(sizes):
    def loss_fn(params, b):
        x = params["table"][b["ids"]]
        for qkv in params["qkv"]:
            x += KERNEL["jax"](*((x @ w).reshape(*x.shape[:2], HEADS, -1) for w in qkv), b).reshape(x.shape)
        return optax_loss((jnp.sin(x) @ params["table"].T)[:, :-1], b["ids"][:, 1:], b)

    params = {"table": np.tile(PARAMS["table"], (4, 1)), "qkv": np.stack([PARAMS["qkv"], -PARAMS["qkv"]])}
    trainer, batch = jd.distribute(loss_fn, TX, plan_of(**sizes)), {"ids": np.tile(IDS, (2, 1))}
    assert fusions(trainer, params, batch)[-1] == ("logits", "blocks")
    assert_exact(trainer, params, batch, tolerance=1e-4)
    assert f",{TOKENS + 1},{4 * WORDS}]" not in trainer.lower(trainer.init(params), batch).as_text("hlo")


@pytest.mark.parametrize(("replicas", "how"), [(2, "blocks"), (4, "whole")])
def test_logits_whose_tokens_meet_are_whole_on_a_device_with_one_example(replicas, how):
    head = lambda z, y, b: optax_loss(z[:, :-1] + z[:, 1:], y[:, 1:], b)  # noqa: E731
    trainer = jd.distribute(model(lambda q, k, v, b: q, head), TX, plan_of(data=replicas))
    assert fusions(trainer) == [("logits", how)]


def test_a_slice_of_the_examples_logits_can_still_be_accumulated():
    head = lambda z, y, b: optax_loss(z[:-1], y[:-1], b)  # noqa: E731
    params = PARAMS | {"table": np.tile(PARAMS["table"], (2, 1))}
    assert_exact(
        jd.distribute(model(lambda q, k, v, b: q, head), TX, plan_of(), accumulate=2), params, BATCH, tolerance=1e-4
    )


@pytest.mark.parametrize(("first", "second"), [("highest", None), (None, "highest"), ("highest", "highest")])
def test_each_matmul_of_attention_keeps_its_precision(first, second):
    with jax.default_matmul_precision(None):
        trainer = jd.distribute(model(with_precisions(first, second)), TX, plan_of())
        assert fusions(trainer) == [("attention", "kernel" if first == second else "blocks")]
        program = trainer.lower(trainer.init(PARAMS), BATCH).as_text()
    # Only attention's matmuls have batch dims.
    are_precise = {
        "HIGHEST" in line for line in program.splitlines() if "dot_general" in line and "batching_dims" in line
    }
    assert are_precise == {first == "highest", second == "highest"}


def by_experts(params, b):
    x = params["table"][b["ids"]]
    gates, choices = lax.top_k(jax.nn.softmax(x[..., :3]), 2)
    return jnp.sin(jd.experts(lambda own, rows: jnp.tanh(rows @ own), params["qkv"], x, choices, gates)).mean()


def by_ragged_dot(params, b):
    return jnp.sin(
        lax.ragged_dot(params["table"][b["ids"].ravel()], params["qkv"], jnp.array([300, 48, 200], "int32"))
    ).mean()


def by_cross_entropy(params, b):
    return jd.cross_entropy(params["table"][b["ids"][:, :-1]], params["table"], b["ids"][:, 1:]).mean()


IN_FLOAT64 = {
    "head": model(lambda q, k, v, b: q, shifted(optax_loss)),  # in three blocks, whose shares would be rounded
    "attention": model(KERNEL["additive padding"]),
    "attention in blocks": model(BLOCKS["alibi"]),
    "finite mask": model(KERNEL["table"]),
    "cross_entropy": by_cross_entropy,
    "experts": by_experts,
    "ragged_dot": by_ragged_dot,
}


@pytest.mark.sweep(every=15)
@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "model": 3}], ids=str)
@pytest.mark.parametrize("name", IN_FLOAT64)
def test_float64_stays_float64(name, sizes):
    with jax.enable_x64(True):
        params = jax.tree.map(lambda x: np.asarray(x, float) / 3, PARAMS | {"table": np.tile(PARAMS["table"], (2, 1))})
        assert_exact(jd.distribute(IN_FLOAT64[name], TX, plan_of(**sizes)), params, BATCH, tolerance=1e-11)


def scanned(layer):
    return lambda x, qkv: lax.scan(lambda x, scale: (jax.checkpoint(layer)(x, scale * qkv), None), x, jnp.ones(2))[0]


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("sizes", "attend", "wrap"),
    [
        ({"fsdp": 2, "model": 2}, KERNEL["flax"], scanned),
        ({"data": 2, "fsdp": 2}, BLOCKS["alibi"], jax.jit),
        ({"sequence": 2, "model": 2}, KERNEL["tril"], jax.checkpoint),
    ],
    ids=["fsdp and model", "data and fsdp", "sequence"],
)
def test_under_plans_and_inside_transformations(sizes, attend, wrap):
    trainer, batch = (
        jd.distribute(model(attend, with_accuracy, wrap), TX, plan_of(**sizes)),
        jax.tree.map(lambda x: np.tile(x, (4, 1)), BATCH),
    )
    assert "whole" not in dict(fusions(trainer, batch=batch)).values()
    assert_exact(trainer, PARAMS, batch, tolerance=1e-4)


def with_settings(x, qkv, window, scale, is_real):
    q, k, v = ((x @ w).reshape(*x.shape[:2], HEADS, -1) for w in qkv)
    seen = (distance() >= 0) & (distance() < window) & is_real[:, None, None]
    return x + by_hand(lambda s, b: jnp.where(seen, scale * s, LOWEST))(q, k, v, None).reshape(x.shape)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    "wrap", [lambda layer: jax.checkpoint(jax.jit(layer)), jax.jit], ids=["checkpoint around jit", "jit"]
)
def test_layers_that_share_a_body_keep_their_own_windows_scales_and_masks(wrap):
    layer = wrap(with_settings)

    def loss_fn(params, b):
        x, everyone = params["table"][b["ids"][:, :-1]], jnp.ones((4, TOKENS), bool)
        for settings in (4, 1.0, everyone), (40, 1.0, everyone), (4, 0.5, everyone), (4, 1.0, b["real"]):
            x = layer(x, 0.5 * params["qkv"], *settings)
        return (x**2).mean()

    trainer = jd.distribute(loss_fn, TX, plan_of(data=2))
    assert fusions(trainer) == [("attention", "kernel")]
    assert_exact(trainer, PARAMS, BATCH, tolerance=1e-4)


def test_queries_that_are_the_rows_of_the_batch_keep_their_positions():
    def loss_fn(params, x):
        scores = jnp.where(jnp.tri(16, dtype=bool), x @ params["keys"].T, -1e30)
        return ((jax.nn.softmax(scores) @ params["values"]) ** 2).mean()

    params, x = random_like(({"keys": np.empty((16, 6)), "values": np.empty((16, 6))}, np.empty((16, 6))))
    assert_exact(jd.distribute(loss_fn, TX, plan_of(data=2), accumulate=2), params, x)


@pytest.mark.exhaustive
def test_layers_with_windows_of_their_own_still_make_a_pipeline():
    def loss_fn(layers, b):
        x = jnp.asarray(PARAMS["table"])[b["ids"][:, :-1]]
        for window, qkv in enumerate(layers, 3):
            x = with_settings(x, qkv, window, 1.0, b["real"])
        return (x**2).mean()

    layers = [scale * PARAMS["qkv"] for scale in (0.5, -0.5, 0.3, 0.4)]
    assert_exact(jd.distribute(loss_fn, TX, plan_of(stage=2, microbatches=2)), layers, BATCH, tolerance=1e-4)


def test_in_a_pipeline():
    def loss_fn(params, b):
        def layer(x, qkv):
            return x + KERNEL["jax"](*((x @ w).reshape(*x.shape[:2], HEADS, -1) for w in qkv), b).reshape(x.shape), None

        x, _ = lax.scan(layer, params["table"][b["ids"][:, :-1]], params["qkv"])
        return optax_loss(jnp.sin(x) @ params["table"].T, b["ids"][:, 1:], b)

    params, batch = PARAMS | {"qkv": np.stack([PARAMS["qkv"], -PARAMS["qkv"]])}, {"ids": np.tile(IDS, (2, 1))}
    trainer = jd.distribute(loss_fn, TX, plan_of(stage=2, microbatches=2))
    assert fusions(trainer, params, batch) == [("attention", "kernel"), ("logits", "blocks")]
    assert_exact(trainer, params, batch, tolerance=1e-4)


def test_a_models_own_attention_gets_cudnn_and_the_report_says_so():
    with cudnn_here():
        trainer = jd.distribute(model(head=optax_loss), TX, plan_of(), precision="bfloat16")
        report = trainer.report(trainer.init(PARAMS), BATCH)
        assert_exact(trainer, PARAMS, BATCH, tolerance=2**-4)
    assert (report.attention, report.unfused_attention) == (("with cuDNN",), ())
    assert "replaced by jaxdist.attention" in repr(report) and "test_fuse.py" in report.fusions[1].source


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_memory_is_linear_in_the_length_and_a_fraction_of_the_logits():
    def temporaries(tokens, words, **options):
        params = {"qkv": PARAMS["qkv"], "table": jax.ShapeDtypeStruct((words, WIDTH), "float32")}
        trainer = jd.distribute(model(head=optax_loss), TX, plan_of(), **options)
        return trainer.report(trainer.init(params), {"ids": np.zeros((2, tokens + 1), int)}).memory["temporaries"]

    assert temporaries(4096, 64) < 4.5 * temporaries(1024, 64) < temporaries(1024, 64, fuse=False) * 4.5 / 2
    assert temporaries(1024, 16384) < 0.3 * 2 * 1024 * 16384 * 4


def flops_of(trainer, params, batch):
    return read_work(trainer.lower(trainer.init(params, batch=batch), batch).compile().as_text()).flops


@pytest.mark.optimized
@pytest.mark.parametrize("is_own", [True, False])
def test_the_head_takes_three_products(is_own):
    def loss_fn(table, b):
        x, labels = table[b["ids"][:, :-1]], b["ids"][:, 1:]
        losses = (plain_cross_entropy if is_own else jd.cross_entropy)(x, table, labels)
        return losses.mean(where=b["real"])

    trainer = jd.distribute(loss_fn, TX, plan_of(data=2), accumulate=is_own + 1)
    table, batch = np.tile(PARAMS["table"], (4, 1)), BATCH
    assert flops_of(trainer, table, batch) == 3 * 2 * 2 * TOKENS * table.size
    assert_exact(trainer, table, batch, tolerance=1e-4)


@pytest.mark.sweep(every=2)
@pytest.mark.optimized
@pytest.mark.parametrize("words", [4096, 4099])
def test_a_models_own_head_splits_any_vocabulary(words):
    loss_fn, params = (
        model(lambda q, k, v, b: q, with_accuracy),
        PARAMS | {"table": random_like(np.empty((words, WIDTH)))},
    )
    trainer = jd.distribute(loss_fn, TX, plan_of(data=2, model=4))
    report = trainer.report(trainer.init(params, batch=BATCH), BATCH)
    assert report.leaves["params/table"].bytes == params["table"].nbytes / 4
    assert flops_of(trainer, params, BATCH) < 1.1 * report.model_flops / 8
    assert sum(c.bytes_per_step for c in report.collectives if "model" in c.axes) < params["table"].nbytes
    assert_exact(trainer, params, BATCH, tolerance=1e-4)
