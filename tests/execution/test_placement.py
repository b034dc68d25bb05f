"""What the compiler makes of a plan: which arrays really move in a trainer's step."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdist as jd
from jaxdist._common.trees import shapes_of
from tests.blocks import (
    CNN,
    HEADS,
    PLAIN,
    TOKENS,
    VOCAB,
    B,
    D,
    LinenBlock,
    NNXBlock,
    T,
    X,
    fused,
    language_model,
    plain_block,
    weight,
)
from tests.models import assert_matches_one_device, plan_of, random_like, synced

SGD = optax.sgd(0.1)


def collectives(loss, params, batch, **mesh):
    trainer = jd.distribute(loss, synced(SGD), plan_of(**mesh))
    return trainer.report(trainer.init(shapes_of(params), batch=batch), batch).collectives


def plain():
    return plain_block, PLAIN


def linen():
    return lambda x, p: LinenBlock().apply(p, x)[0], jax.eval_shape(LinenBlock().init, jax.random.key(0), X)


def flax_nnx():
    graph, state = nnx.split(nnx.eval_shape(lambda: NNXBlock(nnx.Rngs(0))))
    return lambda x, p: nnx.merge(graph, p, copy=True)(x), shapes_of(state)


@pytest.mark.parametrize("model", [plain, linen, flax_nnx])
def test_without_rules_a_block_takes_two_all_reduces_each_way_and_gathers_nothing(model):
    block, layer = model()

    def loss(params, x):
        scale, first, second = params
        return jnp.mean(block(block(x * scale, first), second) ** 2)

    trainer = jd.distribute(loss, SGD, plan_of(model=2))
    state = trainer.init((weight(D), layer, layer), batch=X)
    report = trainer.report(state, X)
    assert [(c.kind, c.axes) for c in report.collectives] == [("all-reduce", ("model",))] * 8
    assert sum("transpose(jvp" in c.source for c in report.collectives) == 4
    # On CPU one all-reduce carries the input gradients of parallel products (q, k, v) side by side, not their sum.
    assert {math.prod(shape) for c in report.collectives for shape in c.shapes} == {B * T * D}
    matrices = [leaf for name, leaf in report.leaves.items() if math.prod(leaf.shape) >= D * D]
    assert all(2 * math.prod(leaf.shard_shape) == math.prod(leaf.shape) for leaf in matrices)

    # Once without the report's parser.
    text = trainer.lower(state, X).compile().as_text()
    assert re.findall(r" (all-\w+|all-to-all|collective-\w+|reduce-scatter)\(", text) == ["all-reduce"] * 8


@pytest.mark.parametrize(
    "unpack",
    [lambda x: jnp.split(x, 3, -1), lambda x: jnp.unstack(x.reshape(B, T, 3, HEADS, -1), axis=2)],
    ids=["split", "reshape"],
)
def test_a_fused_projection_moves_only_activations(unpack):
    loss, params = fused(unpack)
    found = collectives(lambda p, _: loss(p), params, X, model=2)
    assert sum(c.kind == "all-reduce" for c in found) <= 4
    assert all(math.prod(shape) % (B * T) == 0 for c in found for shape in c.shapes)


@pytest.mark.parametrize("tables", [["embed"], ["embed", "head"]], ids=["tied", "untied"])
def test_the_vocabulary_is_never_gathered(tables):
    params = {**PLAIN, "position": weight(8, D), **dict.fromkeys(tables, weight(VOCAB, D))}
    found = collectives(lambda p, _: language_model(p), params, TOKENS, model=2)
    assert {c.kind for c in found} == {"all-reduce"}
    assert all(math.prod(shape) in (B * T, B * T * D) for c in found for shape in c.shapes)


def lookup_and_scan(params, tokens):
    def layer(x, weights):
        return x + jnp.tanh(x @ weights[0]) @ weights[1], None

    return (jax.lax.scan(layer, params["table"][tokens], params["layers"])[0] ** 2).mean()


@pytest.mark.parametrize("mesh", [{"fsdp": 4}, {"data": 2, "fsdp": 2, "model": 2}], ids=str)
def test_under_fsdp_weights_move_and_activations_stay(mesh):
    params = {"table": weight(8, 32), "layers": (weight(2, 32, 16), weight(2, 16, 32))}

    def sent(examples):
        found = collectives(lookup_and_scan, params, np.zeros((examples, 7), np.int32), **mesh)
        return sum(c.bytes_per_step for c in found if c.axes != ("model",))

    assert sent(16) == sent(160) > 0


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), feature_group_count=8)(nn.tanh(nn.Conv(8, (3, 3))(x)))
        return nn.Conv(4, (3, 3), strides=2)(nn.tanh(x))


def test_a_cnn_under_tensor_parallelism_gathers_nothing():
    images = np.ones((B, 8, 8, 3), np.float32)
    params = jax.eval_shape(CNN().init, jax.random.key(0), images)
    found = collectives(lambda p, x: jnp.mean(CNN().apply(p, x) ** 2), params, images, model=2)
    if jax.__version_info__ < (0, 11):  # The workaround for a depthwise filter's gradient gathers its channels.
        found = [c for c in found if not c.source.endswith("Conv_1/jit(rewritten)/shard_map")]
    assert {c.kind for c in found} == {"all-reduce"}


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("bfloat16", 1e-2)])
def test_only_gradients_cross_between_the_sharded_replicas_of_a_cnn(precision, tolerance):
    def loss(params, images):
        return jnp.mean(Convolutions().apply(params, images) ** 2)

    images = random_like(np.empty((8, 12, 12, 3)))
    params = random_like(jax.eval_shape(Convolutions().init, jax.random.key(0), images), scale=0.2)
    trainer = jd.distribute(loss, synced(SGD), plan_of(data=2, fsdp=2, model=2), precision=precision)
    state = assert_matches_one_device(trainer, SGD, params, [images], tolerance=tolerance)
    report = trainer.report(state, images)
    assert sum(c.bytes_per_step for c in report.collectives if "data" in c.axes) <= report.memory["params"] + 8
