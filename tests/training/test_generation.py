"""A loop in `predict` has its weights gathered once, or runs under another plan."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, optimized, plan_of, random_like, synced, train

WIDTH, HIDDEN, LAYERS, TOKENS = 16, 64, 2, 5
PARAMS = random_like({"up": np.empty((LAYERS, WIDTH, HIDDEN)), "down": np.empty((LAYERS, HIDDEN, WIDTH))}, scale=0.2)
PARAMS["gain"] = 1 + random_like(np.empty(WIDTH), scale=0.01)
BATCH, BYTES = random_like(np.empty((4, WIDTH)), seed=1), 2 * LAYERS * WIDTH * HIDDEN * 4


def model(params, x):
    layers = params["up"], params["down"]
    return params["gain"] * jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None), x, layers)[0]


def loss_fn(params, x):
    return (model(params, x) ** 2).mean()


def by_scan(params, x):
    return jax.lax.scan(lambda x, _: (jnp.tanh(model(params, x)), None), x, length=TOKENS)[0]


@jax.jit
def by_while(params, x):
    return jax.lax.while_loop(lambda c: c[0] < TOKENS, lambda c: (c[0] + 1, jnp.tanh(model(params, c[1]))), (0, x))[1]


def gathers_in_loops(report):
    return [x for x in report.collectives if x.kind == "all-gather" and x.trips != 1 and x.bytes > BYTES / 64]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("fn", [by_scan, by_while])
@pytest.mark.parametrize("sizes", [optimized({"fsdp": 4}), {"data": 2, "fsdp": 2, "model": 2}, {"stage": 2}], ids=str)
def test_a_loop_s_weights_are_gathered_once(sizes, fn):
    trainer = jd.distribute(loss_fn, synced(optax.sgd(0.1)), plan_of(**sizes))
    state = trainer.init(PARAMS, batch=BATCH)
    assert_close(trainer.predict(fn, state, BATCH), fn(PARAMS, BATCH))
    report = trainer.report(state, BATCH, fn=fn)
    assert not gathers_in_loops(report) and report.bytes_per_step < 1.2 * BYTES


@pytest.mark.parametrize("fn", [by_scan, by_while])
def test_they_travel_in_the_trainer_s_precision_if_the_loop_only_rounds_them(fn):
    def rounded(x):
        return np.asarray(x).astype(jnp.bfloat16).astype(np.float32)

    x = np.asarray(BATCH)
    for _ in range(TOKENS):
        for up, down in zip(rounded(PARAMS["up"]), rounded(PARAMS["down"]), strict=True):
            x = x + rounded(rounded(np.tanh(rounded(rounded(x) @ up))) @ down)
        x = np.tanh(PARAMS["gain"] * x)

    sharded = jd.distribute(loss_fn, synced(optax.sgd(0.1)), plan_of(fsdp=2), precision="bfloat16")
    state = sharded.init(PARAMS, batch=BATCH)
    assert_close(sharded.predict(fn, state, BATCH), x)
    gathered = re.findall(r"optimization_barrier .*tensor<(\w+)>", sharded.lower(state, BATCH, fn=fn).as_text())
    assert sorted(gathered) == ["16xf32", "2x16x64xbf16", "2x64x16xbf16"]


def test_weights_that_do_not_fit_get_a_warning_with_the_bytes_and_the_remedy():
    trainer = jd.distribute(loss_fn, synced(optax.sgd(0.1)), plan_of(fsdp=4), memory_limit=BYTES)
    state = trainer.init(PARAMS, batch=BATCH)
    with pytest.warns(UserWarning, match=r"all-gathers about 16.1 KiB of weights in every iteration.*model_parallel"):
        assert_close(trainer.predict(by_scan, state, BATCH), by_scan(PARAMS, BATCH))
    assert gathers_in_loops(trainer.report(state, BATCH, fn=by_scan))


@pytest.mark.parametrize(
    ("tx", "sizes"),
    [
        (synced(optax.adam(0.1)), {"fsdp": 4}),
        (optax.chain(optax.sgd(0.1), jd.average_parameters(every=9)), {"data": 4}),
    ],
    ids=["sharded", "replicas that differ"],
)
def test_under_another_plan_later_rounds_compile_nothing(tx, sizes, caplog):
    trainer = jd.distribute(loss_fn, tx, plan_of(**sizes))
    state, _ = train(trainer, PARAMS, [BATCH] * 2, batch=BATCH)
    trainer.predict(by_scan, state, BATCH, plan=plan_of(model=4))
    with jax.log_compiles():
        state, _ = trainer.step(state, BATCH)
        found = trainer.predict(by_scan, state, BATCH, plan=plan_of(model=4))
    assert "Compiling" not in caplog.text
    assert_close(found, by_scan(trainer.params(state, host=True), BATCH))

    report = trainer.report(state, BATCH, fn=by_scan, plan=plan_of(model=4))
    assert {x.kind for x in report.collectives} == {"all-reduce"} and report.memory["params"] < 1.1 * BYTES / 4
    with pytest.raises(ValueError, match="has other devices"):
        trainer.predict(by_scan, state, BATCH, plan=plan_of(model=2))
    with pytest.raises(ValueError, match="needs fn too"):
        trainer.report(state, BATCH, plan=plan_of(model=4))
