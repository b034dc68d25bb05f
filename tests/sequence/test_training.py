"""The `sequence` axis under the trainer, alone and where it meets other features."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests import models
from tests.models import assert_close, assert_matches_one_device, one_device, plan_of, random_like, synced, train
from tests.sequence import long_model

SGD = optax.sgd(0.5)
exhaustive = pytest.mark.exhaustive


def unpacked(rows, tokens):
    return {"tokens": long_model.batch(rows, tokens)["tokens"]}


@pytest.mark.exhaustive
def test_with_replicas_and_a_length_that_does_not_divide():
    trainer = jd.distribute(long_model.with_kernels, synced(SGD), plan_of(data=2, sequence=2))
    assert_matches_one_device(trainer, SGD, long_model.params(), [long_model.batch(2, 15)], loss_fn=long_model.plain)


@exhaustive
@pytest.mark.parametrize(
    ("sizes", "heads", "options"),
    [
        ({"fsdp": 2, "sequence": 2, "model": 2}, (4, 2), {"accumulate": 2}),
        ({"stage": 2, "fsdp": 2, "sequence": 2}, (2, 1), {}),
    ],
    ids=str,
)
def test_with_the_other_axes(sizes, heads, options):
    trainer = jd.distribute(long_model.with_kernels, synced(SGD), plan_of(**sizes), **options)
    assert_matches_one_device(trainer, SGD, long_model.params(*heads), [unpacked(4, 16)], loss_fn=long_model.plain)


@exhaustive
def test_in_half_precision_with_adam_and_averaging():
    """The oracle is NumPy's mean of two runs on one device."""
    adam, params, batch = optax.adam(1e-2, eps=0.1), long_model.params(), unpacked(2, 16)
    halves = ({"tokens": batch["tokens"][row : row + 1]} for row in range(2))
    alone = [one_device(long_model.plain, adam, params, [half] * 2)[0] for half in halves]
    tx = optax.chain(adam, jd.average_parameters(every=2))
    trainer = jd.distribute(long_model.with_kernels, tx, plan_of(data=2, sequence=2), precision="bfloat16")
    state, _ = train(trainer, params, [batch] * 2)
    assert_close(trainer.params(state), jax.tree.map(lambda *x: np.mean(x, 0), *alone), 1e-3)


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_a_long_example_stays_split_and_takes_its_share_of_the_memory():
    """With segments in a scan over layers, JAX would store the masks of the whole ring if it were let."""
    devices, tokens, params = 4, 2048, long_model.params()

    def report(**sizes):
        trainer = jd.distribute(long_model.with_kernels, synced(SGD), plan_of(**sizes))
        return trainer.report(trainer.init(params), long_model.batch(1, tokens))

    split = report(sequence=devices)
    assert split.memory["temporaries"] <= 2 / devices * report().memory["temporaries"]
    assert not split.gathers and not split.unread
    assert {c.kind for c in split.collectives if "f" in c.dtype} == {"collective-permute", "all-reduce"}

    # The zigzag moves four arrays and their gradients. Keys and values make n - 1 hops twice, and their gradients n.
    query, key = (4 * heads * long_model.FEATURES * tokens // devices for heads in (2, 1))
    per_layer = 2 * (2 * query + 2 * key) + (3 * devices - 2) * 2 * key
    sent = sum(c.bytes_per_step for c in split.collectives if c.kind == "collective-permute" and "f" in c.dtype)
    assert sent == pytest.approx(2 * per_layer, rel=0.01)
    assert "A device has 512 of an example's 2048 tokens" in repr(split)
    assert re.findall(r'"middle">(\d)<', split.to_html()) == list("0123" + "01233210")


@pytest.mark.exhaustive
def test_attention_of_the_models_own_is_exact_and_is_pointed_out():
    trainer = jd.distribute(models.transformer, synced(SGD), plan_of(sequence=4))
    with pytest.warns(UserWarning, match=r"The sequence is gathered(.|\n)*attention.py.*tokens with tokens"):
        assert_matches_one_device(trainer, SGD, models.transformer_params(), models.token_batches(1, 4))


def recurrent(params, batch):
    def cell(state, x):
        state = jnp.tanh(x + state @ params["recurrent"])
        return state, state

    x = jnp.tanh(batch["x"] @ params["in"])
    _, states = jax.lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))
    return ((states.swapaxes(0, 1) @ params["in"].T - batch["x"]) ** 2).mean()


def test_a_scan_over_time_is_exact_and_is_pointed_out():
    params = random_like({"in": np.empty((3, 8)), "recurrent": np.empty((8, 8))}, scale=0.3)
    batch = random_like({"x": np.empty((2, 10, 3))})
    trainer = jd.distribute(recurrent, synced(SGD), plan_of(sequence=4))
    with pytest.warns(UserWarning, match=r"test_training.py:\d+.*a scan over the tokens"):
        state = assert_matches_one_device(trainer, SGD, params, [batch])
    report = trainer.report(state, batch)
    assert re.search(r"gathered at .*\(recurrent\), for a scan(.|\n)*largest all-gather along sequence", repr(report))


@pytest.mark.filterwarnings("ignore:The sequence is gathered")
def test_checkpoints_move_between_plans_with_and_without_it(tmp_path):
    adam = optax.adam(1e-2)
    params = random_like({"in": np.empty((3, 8)), "recurrent": np.empty((8, 8))}, scale=0.3)
    batch = random_like({"x": np.empty((2, 8, 3))})
    split, other = (jd.distribute(recurrent, synced(adam), plan_of(**{axis: 2})) for axis in ("sequence", "fsdp"))
    with jd.Checkpointer(tmp_path) as checkpointer:
        for trainer in split, other, split:
            state, _ = trainer.step(checkpointer.resume(trainer.init(params)), batch)
            checkpointer.save(state)
    assert_close(split.params(state), one_device(recurrent, adam, params, [batch] * 3)[0])


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Conv(6, (3,), padding="CAUSAL")(x))
        x = nn.Conv(6, (3,), strides=2, feature_group_count=6)(x)
        return nn.Dense(1)(nn.max_pool(x, (2,), (1,)))


@exhaustive
@pytest.mark.filterwarnings("ignore:The sequence is gathered")
@pytest.mark.parametrize("sizes", [{"sequence": 4}, {"data": 2, "sequence": 2}], ids=str)
def test_convolutions_along_the_tokens(sizes):
    batch = random_like(np.empty((2, 37, 3)))
    params = random_like(jax.eval_shape(Convolutions().init, jax.random.key(0), batch), scale=0.3)
    trainer = jd.distribute(lambda p, x: (Convolutions().apply(p, x) ** 2).mean(), synced(SGD), plan_of(**sizes))
    assert_matches_one_device(trainer, SGD, params, [batch])


def per_token(weights, x):
    return jnp.tanh(jnp.tanh(x @ weights) @ weights.T).mean()


def test_auto_plan_splits_the_tokens_only_if_nothing_else_fits():
    weights, x = jax.ShapeDtypeStruct((3, 5), np.float32), jax.ShapeDtypeStruct((1, 4096, 3), np.float32)
    options = {"devices": jax.devices()[:2], "shortlist": 1, "progress": False, "mesh": {"model": 1}}
    roomy = jd.auto_plan(per_token, synced(SGD), weights, x, **options)
    trainer = jd.distribute(per_token, synced(SGD), roomy)
    limit = 0.9 * trainer.report(trainer.init(weights), x).memory_bytes
    assert "sequence" not in roomy.mesh.shape
    assert repr(jd.auto_plan(per_token, synced(SGD), weights, x, memory_limit=limit, **options)) == "Plan(sequence=2)"


@exhaustive
def test_evaluate_and_predict():
    params, batch = long_model.params(2, 2), unpacked(3, 15)
    trainer = jd.distribute(long_model.with_kernels, synced(SGD), plan_of(data=2, sequence=2))
    state, expected = trainer.init(params), jax.jit(long_model.plain)(params, batch)
    assert_close(trainer.predict(long_model.with_kernels, state, batch), expected)
    assert_close(trainer.evaluate(state, batch)["loss"], expected.mean())
