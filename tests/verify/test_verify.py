"""`verify` on planted faults, and on sound trainers that could raise a false alarm."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from tests.models import mlp, mlp_batches, mlp_params, plan_of, random_like, synced

PARAMS, (BATCH,) = mlp_params(), mlp_batches(1)
SGD, ADAM, CLIP = optax.sgd(0.1), optax.adam(0.1), optax.clip_by_global_norm(0.1)
GRADIENTS = "the loss and its gradients match one device"
UPDATES = "the updates and the optimizer state match one device"
AGREE, ROUND = "the replicas' updates agree", "the replicas agree after a round"
OWN_DRAWS = "the replicas draw random numbers of their own"
SAME_REPLICAS = "the updates match the same replicas on one device"


def verify(tx, loss=mlp, params=PARAMS, batch=BATCH, *, distribute=None, **keywords):
    return jd.verify(jd.distribute(loss, tx, plan_of(data=2), **(distribute or {})), params, batch, **keywords)


# A loss can differ from one device's only where each replica has a batch of its own.
verify_independent = functools.partial(verify, distribute={"independent_microbatches": True})


def each_leaf(fn):
    return optax.stateless(lambda updates, _: jax.tree.map(fn, updates))


def masked_mean(params, batch):
    return mlp(params, batch).mean(where=batch["mask"])


def counted(params, batch):
    return jd.Loss(masked_mean(params, batch), batch["mask"].sum())


UNEQUAL = BATCH | {"mask": np.arange(16) >= 5}
COUNTER = itertools.count()


def host_noise(x):
    return x + jax.pure_callback(lambda _: np.float32(next(COUNTER)), jax.ShapeDtypeStruct((), x.dtype), x)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("tx", "loss", "leaf", "cause"),
    [
        (synced(ADAM), lambda p, b: mlp(p, b).sum(), "grads/w1", "Every gradient is 0.5 times"),
        (synced(ADAM), masked_mean, "grads/w1", r"unequal counts.*Loss\(mean, weight=count\)"),
        (optax.chain(each_leaf(lambda g: lax.psum(g, "data")), SGD), mlp, "updates/w1", "constant factor of 2\\."),
        (optax.chain(each_leaf(lambda g: lax.psum(g, "data")), ADAM), mlp, "nu/w1", "constant factor of 2\\."),
        (optax.chain(CLIP, jd.all_reduce(), ADAM), mlp, "mu/w1|nu/w1", "clipping before the sync"),
        (optax.chain(each_leaf(lambda g: lax.pmean(g, "data")), SGD), counted, "updates/w1", "ignores batch_weight"),
        (synced(each_leaf(host_noise)), mlp, "updates/w1", "drift apart"),
        (optax.chain(jd.average_parameters(every=3), SGD), mlp, "params/w1", "drift apart.*Put it last"),
    ],
    ids=["summed loss", "uncounted tokens", "psum", "psum under adam", "clip", "pmean", "callback", "averaging first"],
)
def test_a_planted_fault_is_named_with_its_cause(tx, loss, leaf, cause):
    with pytest.raises(AssertionError, match=f"(?s)({leaf}): off by .*Likely cause: .*{cause}"):
        verify_independent(tx, loss, batch=UNEQUAL)


def test_only_the_leaves_that_are_wrong_are_named():
    with pytest.raises(AssertionError, match="grads/b1: off") as caught:
        verify_independent(synced(SGD), lambda p, b: mlp(p, b).mean() + len(b["x"]) * p["b1"].sum())
    assert "w1" not in str(caught.value)


def test_a_replica_without_tokens():
    batch = BATCH | {"mask": np.arange(16) >= 8}
    with pytest.raises(AssertionError, match="mean over no tokens"):
        verify_independent(synced(SGD), masked_mean, batch=batch)
    assert not verify(synced(SGD), masked_mean, batch=batch).notes
    assert not verify(synced(SGD), counted, batch=batch).notes


def batch_norm(axis_name, verify=verify_independent):
    # The bias before the norm has a gradient of zero, as the sum of the replicas' large ones.
    model = nn.Sequential([nn.Dense(8), nn.BatchNorm(False, axis_name=axis_name), nn.tanh])
    start = jax.jit(model.init)(jax.random.key(0), BATCH["x"])

    def loss(params, batch, variables):
        y, new = model.apply({"params": params, **variables}, batch["x"], mutable="batch_stats")
        return jd.Loss(((y - batch["y"]) ** 2).mean(), variables=new)

    return verify(synced(ADAM), loss, start["params"], variables={"batch_stats": start["batch_stats"]})


@pytest.mark.exhaustive
def test_local_batch_norm_is_a_fault_and_a_shared_one_is_not():
    with pytest.raises(AssertionError, match=r"mixes examples.*axis_name='data'"):
        batch_norm(None)
    assert list(batch_norm("data").errors) == list(batch_norm(None, verify).errors) == [GRADIENTS, AGREE, UPDATES]


def test_a_metric_that_is_no_mean_is_a_fault():
    with pytest.raises(AssertionError, match=r"(?s)metrics/top: off.*a count or a maximum"):
        verify_independent(
            synced(SGD), lambda p, b: jd.Loss(mlp(p, b), metrics={"top": b["x"].max(), "mean": b["x"].mean()})
        )


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("start", "sound", "faulty"),
    [
        (np.float32(100), lambda old, x: 0.999 * old + 0.001 * x.mean(), lambda old, x: 0.999 * old + 0.001 * x.sum()),
        (np.int32(0), lambda old, x: old + (x > 0).sum(), lambda old, x: old + (x > 0).sum() ** 2),
    ],
    ids=["slow mean", "count"],
)
def test_variables_are_compared_by_their_change(start, sound, faulty):
    def check(update):
        def loss(params, batch, variables):
            return jd.Loss(mlp(params, batch), variables={"v": update(variables["v"], batch["y"])})

        return verify_independent(synced(SGD), loss, variables={"v": start})

    assert check(sound).notes == ()
    with pytest.raises(AssertionError, match=r"(?s)variables/v: off.*statistics of one replica"):
        check(faulty)


def test_a_replica_that_sits_out_is_no_fault():
    assert GRADIENTS in verify(synced(SGD), per_replica={"participating": [True, False]}).errors


def test_a_float16_loss_may_opt_out_with_the_highest_precision():
    trainer = jd.distribute(lambda w, x: jnp.matmul(x, w, precision="highest").mean(), synced(SGD), precision="float16")
    assert GRADIENTS in jd.verify(trainer, np.ones((2, 2), np.float32), np.full((16, 2), 1e5)).errors


def test_a_chain_that_averages_only_a_part_gets_a_note():
    tx = optax.chain(SGD, optax.masked(jd.average_parameters(every=2), {"w1": True, "b1": False, "w2": False}))
    assert "No round over the whole model" in str(verify(tx))


def attention(p, x):
    """Softmax ignores the key bias, so its gradient is rounding noise."""
    return x + jax.nn.softmax(x @ (x @ p["key"] + p["bias"][None, None]).mT) @ x


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("mesh", "precision"),
    [({"data": 2, "fsdp": 2, "model": 2}, None), ({"stage": 2, "microbatches": 2}, "bfloat16")],
    ids=str,
)
def test_no_false_alarm_over_the_key_bias_of_attention_under_adam(mesh, precision):
    loss = jd.staged_loss(lambda p, x: x, attention, lambda p, h, x: (h**2).mean())
    params, x = random_like(({"key": np.empty((2, 8, 8)), "bias": np.empty((2, 8))}, np.empty((8, 5, 8))), scale=0.5)
    result = jd.verify(jd.distribute(loss, synced(ADAM), plan_of(**mesh), precision=precision), {"blocks": params}, x)
    assert (list(result.errors), result.notes) == ([GRADIENTS, AGREE, UPDATES], ())


def test_no_false_alarm_where_the_replicas_gradients_cancel_under_adam():
    trainer = jd.distribute(lambda w, x: x @ w, synced(ADAM), plan_of(data=8))
    assert UPDATES in jd.verify(trainer, np.ones(8), BATCH["x"] - BATCH["x"].mean(0)).errors


def test_a_step_that_overflows_is_taken_again():
    result = verify(synced(SGD), lambda p, b: 1000 * mlp(p, b), distribute={"precision": "float16", "accumulate": 2})
    assert list(result.errors) == [GRADIENTS, AGREE, UPDATES]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("tx", "checks", "note"),
    [
        (optax.chain(jd.reduce_to_root(root=1), ADAM, jd.broadcast(root=1)), [AGREE, UPDATES], ""),
        (synced(SGD, jd.scale_by_workers("linear")), [AGREE, UPDATES], "scale_by_workers"),
        (optax.chain(jd.all_reduce(compress=jd.compression.bfloat16()), SGD), [AGREE], "compressor"),
        (optax.chain(jd.no_sync(), ADAM), [SAME_REPLICAS], "meant to differ"),
        (
            optax.chain(ADAM, jd.average_parameters(jd.averaging.diloco(), every=6, fragments=2)),
            [SAME_REPLICAS, ROUND],
            "meant to differ",
        ),
    ],
    ids=["parameter server", "scaled", "compressed", "no sync", "streaming diloco"],
)
def test_each_strategy_is_held_to_what_must_hold_for_it(tx, checks, note):
    result = verify(tx)
    assert list(result.errors) == [GRADIENTS, *checks]
    assert len(result.notes) == bool(note) and note in str(result)


def with_dropout(params, batch, key):
    return mlp(params, batch | {"x": batch["x"] * jax.random.bernoulli(key, 0.5, batch["x"].shape)})


@pytest.mark.exhaustive
def test_dropout_is_compared_unless_each_replica_has_a_batch_of_its_own():
    assert list(verify(synced(ADAM), with_dropout).errors) == [GRADIENTS, AGREE, UPDATES]
    result = verify_independent(synced(ADAM), with_dropout)
    assert list(result.errors) == [OWN_DRAWS, AGREE, UPDATES] and "eval_fn without dropout" in str(result)


@pytest.mark.exhaustive
def test_masks_that_the_replicas_share_are_caught():
    local = optax.chain(SGD, jd.average_parameters(every=2))
    assert OWN_DRAWS in verify(local, lambda p, b: with_dropout(p, b, jax.random.key(0))).errors

    @jax.custom_jvp
    def hidden_dropout(x):
        return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)

    hidden_dropout.defjvp(lambda x, tangents: (hidden_dropout(*x), hidden_dropout(*tangents)))
    with pytest.raises(ValueError, match=r"custom derivative at .*test_verify.py.*Declare key"):
        verify(local, lambda p, b: mlp(p, b | {"x": hidden_dropout(b["x"])}))

    hidden_dropout = jax.shard_map(hidden_dropout.fun, in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(AssertionError, match="all replicas draw the same ones"):
        verify(local, lambda p, b: mlp(p, b | {"x": hidden_dropout(b["x"])}))


@pytest.mark.exhaustive
def test_eval_fn_stands_in_for_a_loss_with_dropout():
    with pytest.raises(AssertionError, match=r"0\.5 times"):
        verify(
            synced(SGD),
            with_dropout,
            distribute={"independent_microbatches": True, "eval_fn": lambda p, b: mlp(p, b).sum()},
        )


def test_every_input_reaches_both_sides_and_stays_valid():
    def loss(params, batch, frozen, context):
        return context * mlp(params | frozen, batch)

    params, frozen, batch = jax.tree.map(jnp.array, ({"w1": PARAMS["w1"], "ids": np.arange(3)}, dict(PARAMS), BATCH))
    del frozen["w1"]
    tx = optax.chain(optax.polyak_sgd(), jd.average_parameters(jd.averaging.weighted_by_time()))
    keywords = {"context": 2.0, "tx_args": {"value": 1.0}, "per_replica": {"compute_time": [1.0, 3.0]}}
    assert ROUND in verify(tx, loss, params, batch, frozen=frozen, **keywords).errors
    np.testing.assert_array_equal(params["w1"], PARAMS["w1"])
    assert not any(x.is_deleted() for x in jax.tree.leaves((params, frozen, batch)))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"params": jax.eval_shape(lambda: PARAMS)}, TypeError, "params/b1 is only a shape"),
        ({"rtol": 0}, ValueError, "rtol=0 must be"),
        ({"loss": counted, "batch": BATCH | {"mask": np.zeros(16, bool)}}, ValueError, "weight of 0"),
        ({"loss": lambda p, b: mlp(p, b) * np.nan}, AssertionError, "not finite even on one device"),
    ],
)
def test_bad_input(keywords, error, message):
    with pytest.raises(error, match=message):
        verify(synced(SGD), **keywords)


def test_a_model_with_its_own_name_for_the_replicas():
    def loss_fn(w, x):
        hidden = x @ w
        return jnp.tanh(hidden - lax.pmean(hidden.mean(0), "batch")).sum(-1)

    trainer = jd.distribute(loss_fn, synced(optax.sgd(0.1)), plan_of(data=4, logical_rules=[("batch", "data")]))
    w, x = random_like([np.empty((3, 2)), np.empty((8, 3))])
    assert "the loss and its gradients match one device" in jd.verify(trainer, w, x).errors


def with_wrong_hints(*_):
    return lambda eqn: (lambda bind, *xs, **params: 2 * bind(*xs, **params)) if eqn.primitive.name == "tanh" else None


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("target", "fault", "cause"),
    [
        (
            "constrain.shard_by_examples",
            with_wrong_hints,
            r"pass 'constrain'.*fault of jaxdist.*skip_passes=\('constrain',\)",
        ),
        ("replay.Replay._term", lambda self, eqn, xs: [2 * xs[0].sum(eqn.params["axes"])], "pass 'split'"),
        ("workarounds.pool_whole", lambda mesh, eqn: mesh.size > 1 and with_wrong_hints()(eqn), "neither rounding nor"),
    ],
    ids=["constrain", "split", "a workaround"],
)
def test_a_fault_of_the_librarys_own_is_named_and_not_blamed_on_rounding(target, fault, cause, monkeypatch):
    monkeypatch.setattr(f"jaxdist._passes.{target}", fault)
    trainer = jd.distribute(lambda p, b: mlp(p, b).sum(), synced(SGD), plan_of(data=2, fsdp=2))
    with pytest.raises(AssertionError, match=f"Likely cause: .*{cause}") as caught:
        jd.verify(trainer, PARAMS, BATCH)
    assert "Raise rtol" not in str(caught.value)


def test_rounding_is_blamed_where_the_loss_magnifies_it():
    with pytest.raises(AssertionError, match=r"Likely cause: rounding.*Raise rtol"):
        verify(synced(SGD), lambda p, b: jnp.sin(1e7 * jnp.tanh(b["x"] @ p["w1"]).mean(0)).sum())
