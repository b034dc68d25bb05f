"""The optimizer's state stays on the host, and changes no number. `tests/gpu` shows what that saves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import (
    assert_close,
    mlp,
    mlp_batches,
    mlp_params,
    plan_of,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)

MOMENTUM = optax.sgd(0.1, 0.9)
MLP, TRANSFORMER = (mlp, mlp_params(), mlp_batches()), (transformer, transformer_params(3), token_batches())
WATCHED = optax.snapshot("bias", lambda updates: updates["b1"])
CASES = {
    "adam": (MLP, synced(optax.clip_by_global_norm(0.1), WATCHED, optax.adamw(0.01)), {"data": 2, "fsdp": 2}, None),
    "padded stages": (TRANSFORMER, synced(MOMENTUM), {"stage": 2, "pad_layers": True}, None),
    "rounds": (MLP, optax.chain(MOMENTUM, jd.average_parameters(jd.averaging.diloco(), every=2)), {"data": 2}, None),
    "a window in float16": (MLP, jd.accumulate(synced(MOMENTUM), 2), {"model": 2}, "float16"),
    "compressed": (MLP, optax.chain(jd.all_reduce(compress=jd.compression.power_sgd(2)), MOMENTUM), {"data": 2}, None),
    "the whole batch": (
        (lambda p, b: jnp.sqrt(mlp(p, b).mean()), *MLP[1:]),
        synced(optax.lamb(0.01)),
        {"data": 2},
        None,
    ),
}


def on_host(state):
    arrays = [x for x in jax.tree.leaves(state.opt_state) if x.size > 4 and x.dtype == jnp.float32]
    return {x.sharding.memory_kind for x in arrays} == {"pinned_host"}


@pytest.mark.sweep(every=8)
@pytest.mark.parametrize("name", CASES)
def test_it_trains_saves_and_resumes_as_without(name, tmp_path):
    (loss_fn, params, batches), tx, sizes, precision = CASES[name]
    plain, trainer = (
        jd.distribute(loss_fn, tx, plan_of(**sizes), precision=precision, offload=x) for x in (False, True)
    )
    expected, history = train(plain, params, batches)
    state, metrics = train(trainer, params, batches[:-1])
    assert on_host(state) and not on_host(expected)
    assert_close(metrics, history[:-1])
    with jd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(state)
    for resumed in trainer, plain:
        state = jd.Checkpointer(tmp_path).restore(resumed.init(jax.eval_shape(lambda: params), batch=batches[0]))
        assert on_host(state) == resumed.offload
        state, _ = resumed.step(state, batches[-1])
        assert_close(resumed.params(state, host=True), plain.params(expected, host=True))
    assert np.isfinite(trainer.evaluate(trainer.step(state, batches[0])[0], batches[0])["loss"])


def test_the_report_verify_and_the_config_know_of_it():
    config = jd.DistributedTrainingConfig(strategy="fsdp", num_workers=2, offload="yes", memory_limit="1.5 GiB")
    trainer, (_, params, (batch, *_)) = config.build(mlp, MOMENTUM), MLP
    report = trainer.report(trainer.init(params), batch)
    assert (report.offloaded, report.memory["opt_state"], report.memory["padding"]) == (report.memory["params"], 0, 0)
    assert trainer.memory_limit == 1.5 * 2**30 and not jd.verify(trainer, params, batch).notes
