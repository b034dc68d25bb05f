"""Splits read from a jaxpr, held to Megatron's layout."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdist._analysis.jaxprs import trace_for_analysis
from jaxdist._analysis.tensor_splits import read_splits
from jaxdist._common.trees import named_leaves
from tests.blocks import (
    CNN,
    HEADS,
    HIDDEN,
    PLAIN,
    PLAIN_SPLITS,
    VOCAB,
    B,
    D,
    LinenBlock,
    T,
    X,
    fused,
    language_model,
    plain_block,
    weight,
)


def read(loss, params, size=2, pinned=None):
    names = [name for name, _ in named_leaves(params)]
    pinned = {names.index(name): dim for name, dim in (pinned or {}).items()}
    jaxpr = trace_for_analysis(loss, params, jax.sharding.AbstractMesh((size,), ("model",)), axis="data")
    found = read_splits(jaxpr, len(names), "model", size, pinned)
    return dict(zip(names, found, strict=True))


def splits(loss, params, **options):
    return {name: r.dim for name, r in read(loss, params, **options).items() if r.dim is not None}


@pytest.mark.parametrize(
    "unpack",
    [lambda x: jnp.split(x, 3, -1), lambda x: jnp.unstack(x.reshape(B, T, 3, HEADS, -1), axis=2)],
    ids=["split", "reshape"],
)
def test_a_fused_projection_is_split(unpack):
    loss, params = fused(unpack)
    assert splits(loss, params) == {"qkv": 1, "bias": 0, "out": 0, "up": 1, "down": 0}
    assert read(loss, params)["qkv"].reason == "column, fused"


@pytest.mark.parametrize("tables", [["embed"], ["embed", "head"]], ids=["tied", "untied"])
def test_the_vocabulary_is_split(tables):
    params = {**PLAIN, "position": weight(8, D), **dict.fromkeys(tables, weight(VOCAB, D))}
    assert splits(language_model, params) == PLAIN_SPLITS | dict.fromkeys(tables, 0)


def test_a_vocabulary_that_divides_by_nothing_stays_whole_and_says_so():
    params = {**PLAIN, "position": weight(8, D), "embed": weight(50257, D)}
    assert splits(language_model, params) == PLAIN_SPLITS
    readings = read(language_model, params)
    assert readings["embed"].reason == "50257 does not divide by 2"
    assert [readings[name].reason for name in "adhi"] == [
        "column", "row", "follows a split activation", "not in any matmul",
    ]  # fmt: skip


def test_heads_that_do_not_divide_stay_whole_while_the_mlp_is_split():
    def loss(p):
        return plain_block(X, p).sum()

    assert splits(loss, PLAIN, size=8) == {"e": 0, "f": 1, "g": 1, "h": 0}
    assert read(loss, PLAIN, size=8)["a"].reason == "4 does not divide by 8"


def test_grouped_queries_follow_their_key_heads():
    params = PLAIN | {"b": weight(D, D // 2), "c": weight(D // 2, D)}
    assert splits(lambda p: plain_block(X, p).sum(), params) == PLAIN_SPLITS


def test_an_input_projection_does_not_split_the_residual_stream():
    params = PLAIN | {"patches": weight(D, D)}
    assert splits(lambda p: plain_block(X @ p["patches"], p).sum(), params) == PLAIN_SPLITS


@jax.custom_vjp
def custom_block(x, p):
    return plain_block(x, p)


custom_block.defvjp(lambda x, p: jax.vjp(plain_block, x, p), lambda pullback, g: pullback(g))


@pytest.mark.parametrize(
    "apply",
    [
        jax.jit(plain_block),
        jax.checkpoint(plain_block),
        custom_block,
        lambda x, p: lax.cond(x.sum() > 0, plain_block, lambda x, p: x, x, p),
        lambda x, p: lax.while_loop(lambda x: x.sum() < 9, lambda x: plain_block(x, p), x),
        lambda x, p: lax.pmean(plain_block(x, jax.tree.map(lambda w: w.astype("bfloat16") * 2, p)), "data"),
        lambda x, p: plain_block(x, jax.tree.map(lambda w: w * np.ones(w.shape, np.float32), p)),
        lambda x, p: plain_block(*lax.optimization_barrier((x, p))),
    ],
    ids=["jit", "remat", "custom_vjp", "cond", "while", "cast", "masked", "barrier"],
)
def test_dims_are_followed_through(apply):
    assert splits(lambda p: apply(jnp.asarray(X), p).sum(), PLAIN) == PLAIN_SPLITS


def layer(params, i):
    return jax.tree.map(lambda w: w[i], params)


def scanned(params):
    return lax.scan(lambda x, p: (plain_block(x, p), x.sum()), X, params)[0].sum()


@pytest.mark.parametrize(
    "loss",
    [
        scanned,
        lambda params: lax.fori_loop(0, 2, lambda i, x: plain_block(x, layer(params, i)), X).sum(),
        lambda params: plain_block(plain_block(X, layer(params, 0)), layer(params, 1)).sum(),
    ],
    ids=["scan", "fori_loop", "indexed"],
)
def test_stacked_layers_keep_their_layer_dim(loss):
    params = jax.tree.map(lambda w: weight(2, *w.shape), PLAIN)
    assert splits(loss, params) == {name: dim + 1 for name, dim in PLAIN_SPLITS.items()}
    assert {r.scanned for r in read(loss, params, size=1).values()} == {frozenset([0])}


def test_a_list_of_layers_that_is_stacked_and_scanned():
    def loss(layers):
        return scanned(jax.tree.map(lambda *ws: jnp.stack(ws), *layers))

    assert splits(loss, [PLAIN] * 2) == {f"{i}/{name}": dim for i in range(2) for name, dim in PLAIN_SPLITS.items()}
    assert not any(r.scanned for r in read(loss, [PLAIN] * 2).values())


def test_linen_scan():
    model = nn.scan(nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    params = jax.eval_shape(model.init, jax.random.key(0), X, None)["params"]
    projections = {f"attention/{name}/{leaf}": dim for name in ("query", "key", "value")
                   for leaf, dim in (("kernel", 2), ("bias", 1))}  # fmt: skip
    assert splits(lambda p: model.apply({"params": p}, X, None)[0].sum(), params) == projections | {
        "attention/out/kernel": 1, "up/kernel": 2, "up/bias": 1, "down/kernel": 1,
    }  # fmt: skip


@pytest.mark.parametrize(
    "dense", [lambda x, w, a, b: x @ a @ b + x @ w, lambda x, w, a, b: x @ (w + a @ b)], ids=["beside", "merged"]
)
def test_lora_factors_follow_their_base(dense):
    def loss(p):
        return jnp.sum(X + dense(jax.nn.relu(dense(X, *p["up"])), *p["down"]))

    params = {"up": [weight(D, HIDDEN), weight(D, 4), weight(4, HIDDEN)]}
    params["down"] = [weight(HIDDEN, D), weight(HIDDEN, 4), weight(4, D)]
    assert splits(loss, params) == {"up/0": 1, "up/2": 1, "down/0": 0, "down/1": 0}


def chain(params):
    x = X
    for w in params:
        x = jnp.tanh(x @ w)
    return x.sum()


CHAIN = [weight(D, 32), weight(32, 64), weight(64, 32), weight(32, 8)]


@pytest.mark.parametrize(
    ("pinned", "expected"),
    [
        ({}, {"0": 1, "1": 0, "2": 1, "3": 0}),
        ({"1": 1}, {"1": 1, "2": 0, "3": 1}),
        ({"2": 0}, {"1": 1, "2": 0, "3": 1}),
        ({"0": None}, {"1": 1, "2": 0, "3": 1}),
        ({"0": 0}, {"0": 0, "1": 1, "2": 0, "3": 1}),
    ],
)
def test_a_chain_alternates_around_what_is_pinned(pinned, expected):
    assert splits(chain, CHAIN, pinned=pinned) == expected


def test_a_pinned_bias_or_embedding_leaves_the_blocks_as_they_were():
    params = {**PLAIN, "position": weight(8, D), "embed": weight(VOCAB, D)}
    expected = {name: dim for name, dim in PLAIN_SPLITS.items() if name != "h"} | {"embed": 1}
    assert splits(language_model, params, pinned={"h": None, "embed": 1}) == expected


def test_a_rule_for_one_expert_matrix_splits_the_experts_of_the_other():
    def loss(p):
        hidden = jax.nn.relu(jnp.einsum("btd,edf->btef", X, p["up"]))
        outputs = jnp.einsum("btef,efd->bted", hidden, p["down"])
        return jnp.einsum("bted,bte->btd", outputs, jax.nn.softmax(X @ p["router"])).sum()

    params = {"up": weight(4, D, HIDDEN), "down": weight(4, HIDDEN, D), "router": weight(D, 4)}
    assert splits(loss, params) == {"up": 2, "down": 1}
    assert splits(loss, params, pinned={"up": 0}) == {"up": 0, "down": 0, "router": 1}


def test_a_cnn_is_split_by_channels():
    images = np.ones((B, 8, 8, 3), np.float32)
    params = jax.eval_shape(CNN().init, jax.random.key(0), images)["params"]

    def loss(p):
        return jnp.sum(CNN().apply({"params": p}, images) ** 2)

    assert splits(loss, params) == {
        "Conv_0/kernel": 3, "Conv_0/bias": 0, "GroupNorm_0/scale": 0, "GroupNorm_0/bias": 0,
        "Conv_1/kernel": 3, "Conv_1/bias": 0, "Conv_2/kernel": 2,
        "Dense_0/kernel": 1, "Dense_0/bias": 0, "Dense_1/kernel": 0,
    }  # fmt: skip
    assert "reshape" in read(loss, params)["Conv_3/kernel"].reason


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda w: jnp.sum(X + X @ w), "its rows and columns would have to be split alike"),
        (lambda w: jnp.sum(X @ w[:, :8]), "cut up before it is used"),
        (lambda w: jax.pure_callback(np.ravel, weight(B * T * D), X @ w), "cannot be followed through pure_callback"),
        (lambda w: jax.pure_callback(np.flip, weight(B, T, D), X @ w), "cannot be followed through pure_callback"),
        (lambda w: jnp.sum(w), "not in any matmul"),
    ],
)
def test_what_cannot_be_told_stays_whole_with_a_reason(loss, reason):
    assert read(loss, weight(D, D))[""] == (None, frozenset(), reason, None)
