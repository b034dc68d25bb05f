"""`compiler_options` reach every program of a trainer, and a wrong one is refused at once."""

import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import plan_of, synced

TX, WEIGHTS, BATCH = synced(optax.sgd(0.1)), np.ones((4, 64), "float32"), np.ones((64, 4), "float32")


def loss_fn(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w.T).mean(1)


def programs_in(folder):
    return len(list(folder.glob("*jit_program*before_optimizations.txt")))


def test_the_compiler_gets_them_for_each_program(tmp_path):
    trainer = jd.distribute(loss_fn, TX, plan_of(data=1), compiler_options={"xla_dump_to": str(tmp_path)})
    state = trainer.init(WEIGHTS)
    calls = [
        lambda: trainer.evaluate(state, BATCH),
        lambda: trainer.predict(loss_fn, state, BATCH),
        lambda: trainer.lower(state, BATCH[:2]).compile(),
        lambda: trainer.report(state, BATCH[:3]),
        lambda: trainer.step(state, BATCH),
    ]
    for count, call in enumerate(calls, 1):
        call()
        assert programs_in(tmp_path) == count


@pytest.mark.exhaustive
def test_the_search_under_a_memory_limit_has_them(tmp_path, capsys):
    options = {"xla_dump_to": str(tmp_path)}
    trainer = jd.distribute(loss_fn, TX, plan_of(data=1), memory_limit=2**14, compiler_options=options)
    assert trainer.report(trainer.init(WEIGHTS), BATCH).fit
    assert programs_in(tmp_path) == 1 + capsys.readouterr().err.count("fitting the step")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"xla_dump_too": "x"}, ValueError, "has 'xla_dump_too', which XLA does not know"),
        ({"--xla_gpu_deterministic_ops": True}, ValueError, "without the dashes"),
        ({"xla_gpu_deterministic_ops": "maybe"}, ValueError, "'maybe', but XLA refuses that value.*not a valid bool"),
        ({"optimization_level": "O9"}, ValueError, "'O9', but XLA refuses that value"),
        ({"xla_dump_to": None}, TypeError, "a truth value, a number or a text"),
        ("--xla_dump_to=x", TypeError, "must be a dict of XLA's options"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_traced(options, error, message):
    with pytest.raises(error, match=message):
        jd.distribute(loss_fn, TX, plan_of(data=1), compiler_options=options)


def test_the_trainer_keeps_a_copy_and_stays_hashable():
    options = {"xla_gpu_autotune_level": np.int32(2)}
    trainer = jd.distribute(loss_fn, TX, plan_of(data=1), compiler_options=options)
    options.clear()
    assert trainer.compiler_options == {"xla_gpu_autotune_level": 2} and trainer in {trainer}


def test_the_config_reads_them_from_text():
    given = {"xla_gpu_deterministic_ops": "true", "xla_gpu_autotune_level": "2", "xla_gpu_enable_command_buffer": ""}
    config = jd.DistributedTrainingConfig.from_dict({"Compiler-Options": given, "num_workers": 1})
    assert jd.DistributedTrainingConfig.from_dict(config.to_dict()) in {config}
    assert config.build(loss_fn, optax.sgd(0.1)).compiler_options == dict(zip(given, (True, 2, ""), strict=True))
    with pytest.raises(ValueError, match=re.escape("compiler_options: Expected a table of XLA's options")):
        jd.DistributedTrainingConfig(compiler_options="--xla_dump_to=x")
    with pytest.raises(ValueError, match="'fast', which XLA does not know"):
        jd.DistributedTrainingConfig(strategy="auto", compiler_options={"fast": True}).build(loss_fn, optax.sgd(0.1))
