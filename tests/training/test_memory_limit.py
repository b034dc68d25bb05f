"""A step is fitted into its limit at the least cost, by the compiler's count, and its numbers stay."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from jaxdist._passes.options import Recompute, Repeats
from jaxdist._passes.workarounds import options_for_checkpoints
from jaxdist._report.work import read_work
from jaxdist._training.inputs import MemorySettings
from tests import mixture
from tests.models import (
    assert_close,
    assert_matches_one_device,
    plan_of,
    random_like,
    synced,
    token_batches,
    train,
    transformer,
    transformer_params,
)

SGD, ADAM = optax.sgd(0.1), optax.adam(0.01)
ONE_EXAMPLE, EXAMPLES = (jax.ShapeDtypeStruct((rows, 2048 // rows, 32), "float32") for rows in (1, 16))


def layer(x, w):
    return x + jax.nn.gelu(jax.nn.standardize(x, -1) @ w["up"]) @ w["down"]


def mlp(params, x, layer=layer):
    if isinstance(params, list):
        return (functools.reduce(layer, params, x) ** 2).mean()
    return (lax.scan(lambda x, w: (layer(x, w), None), x, params)[0] ** 2).mean()


def shapes(*hidden, stack=()):
    def one(size):
        return {"up": np.empty((*stack, 32, size), "float32"), "down": np.empty((*stack, size, 32), "float32")}

    return one(*hidden) if stack else list(map(one, hidden))


MODELS = {"listed": shapes(*[128] * 12), "scanned": shapes(128, stack=[12]), "unlike": shapes(*range(64, 256, 24))}


def cost(params, batch, loss_fn=mlp, plan=None, **options):
    """The report, and the operations."""
    trainer = jd.distribute(loss_fn, synced(ADAM), plan or plan_of(data=1), **options)
    state = trainer.init(jax.eval_shape(lambda: params), batch=batch)
    report = trainer.report(state, batch)
    return report, read_work(trainer.lower(state, batch).compile().as_text()).flops


@functools.cache
def plain(name):
    report, flops = cost(MODELS[name], ONE_EXAMPLE)
    return report.memory_bytes, flops


@pytest.mark.optimized
@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", ["scanned", "listed"])
@pytest.mark.exhaustive
def test_many_examples_fit_for_no_more_operations(name, capsys):
    memory, flops = plain(name)
    report, found = cost(MODELS[name], EXAMPLES, memory_limit=0.15 * memory)
    assert report.memory_bytes <= 0.15 * memory and found == pytest.approx(flops, rel=0.02)
    assert report.fit.accumulate > 1 and (report.fit.products, report.fit.operations) == (0, 1)
    assert f"accumulates over {report.fit.accumulate} microbatches" in repr(report)
    assert 1 <= capsys.readouterr().err.count("jaxdist: fitting the step into") <= 3


@pytest.mark.exhaustive
@pytest.mark.optimized
@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["scanned", "listed", "unlike"])
def test_one_example_takes_no_more_operations_than_checkpoints_by_hand(name):
    memory, flops = plain(name)
    by_hand = jax.jit(jax.grad(functools.partial(mlp, layer=jax.checkpoint(layer))))
    by_hand = by_hand.lower(MODELS[name], ONE_EXAMPLE).compile(options_for_checkpoints(plan_of(data=1).mesh))
    weights = sum(x.nbytes for x in jax.tree.leaves(MODELS[name]))
    limit = by_hand.memory_analysis().temp_size_in_bytes + 4 * weights + 4 * ONE_EXAMPLE.size + 64
    report, found = cost(MODELS[name], ONE_EXAMPLE, memory_limit=limit)
    assert report.memory_bytes <= limit <= 0.45 * memory
    assert found <= read_work(by_hand.as_text()).flops <= 1.35 * flops
    assert report.fit.operations == pytest.approx(found / flops, abs=0.02)

    # With more room, fewer layers are repeated.
    roomier, fewer = cost(MODELS[name], ONE_EXAMPLE, memory_limit=1.4 * limit)
    assert roomier.memory_bytes <= 1.4 * limit and fewer < found


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_what_fits_is_left_alone_and_what_the_user_wrote_is_respected():
    params, (memory, _) = MODELS["scanned"], plain("scanned")
    assert cost(params, ONE_EXAMPLE, memory_limit=memory)[0].fit is None
    for options in {"accumulate": 1}, {"independent_microbatches": True}:
        fit = cost(params, EXAMPLES, memory_limit=0.2 * memory, **options)[0].fit
        assert fit.accumulate == 1 and fit.products > 0
    saving = functools.partial(mlp, layer=jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable))
    assert cost(params, ONE_EXAMPLE, saving, memory_limit=1e5)[1] == cost(params, ONE_EXAMPLE, saving)[1]


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_a_loss_that_cannot_be_cut_recomputes():
    loss_fn = functools.partial(mlp, layer=lambda x, w: layer(x - x.mean(0), w))
    limit = 0.2 * cost(MODELS["scanned"], EXAMPLES, loss_fn)[0].memory_bytes
    report, _ = cost(MODELS["scanned"], EXAMPLES, loss_fn, memory_limit=limit)
    assert report.memory_bytes <= limit and report.fit.accumulate == 1


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_a_pipeline_recomputes_only_if_memory_asks_for_it():
    plan, batch = plan_of(stage=2, microbatches=2), jax.ShapeDtypeStruct((2, 1024, 32), "float32")
    (keeping, least), (asked, most) = (
        cost(MODELS["scanned"], batch, plan=x) for x in (plan, plan_of(stage=2, microbatches=2, recompute=True))
    )
    report, flops = cost(MODELS["scanned"], batch, plan=plan, memory_limit=1.1 * asked.memory_bytes)
    assert keeping.fit is None and least < flops == most and report.fit.products == 1


def with_dropout(params, x, key):
    """Backward, with outputs, so that a scan in two parts must keep their order."""

    @jax.jit
    def turn(x, scanned):
        w, key = scanned
        x = layer(x, w) * jax.random.bernoulli(key, 0.8, x.shape)
        return x, x.mean((1, 2))

    x, means = lax.scan(turn, x, (params, jax.random.split(key, 6)), reverse=True)
    return (x**2).mean((1, 2)) + (means * jnp.arange(6)[:, None]).sum(0)


SMALL = random_like(shapes(48, stack=[6]), scale=0.1), [random_like(np.empty((8, 4, 32)))]
CASES = {
    "dropout": (with_dropout, *SMALL),
    "transformer": (transformer, transformer_params(), token_batches(1)),
    "mixture": (mixture.loss_with(balance=1.0), mixture.params(), mixture.batches(1)),
}


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(
    ("name", "sizes", "precision", "means"),
    [
        ("dropout", {"data": 2}, None, MemorySettings(2, Recompute(Repeats.CHEAP, 0.5))),
        ("transformer", {"fsdp": 2, "model": 2}, None, MemorySettings(1, Recompute(Repeats.CHEAP, 1.0))),
        ("transformer", {"data": 2, "stage": 2}, None, MemorySettings(2, Recompute(Repeats.CHEAP))),
        ("mixture", {"expert": 2}, None, MemorySettings(1, Recompute(Repeats.CHEAP, 1.0))),
        ("mixture", {"fsdp": 2}, "bfloat16", MemorySettings(1, Recompute(Repeats.GATHERS))),
        ("mixture", {"sequence": 2}, "float16", MemorySettings(1, Recompute(Repeats.CHEAP, 1.0))),
    ],
    ids=str,
)
def test_no_means_changes_the_numbers(name, sizes, precision, means):
    loss_fn, params, batches = CASES[name]
    trainers = [jd.distribute(loss_fn, synced(SGD), plan_of(**sizes), precision=precision) for _ in range(2)]
    trainers[1]._programs.pinned = means
    expected, found = ((state.params, history) for state, history in (train(x, params, batches) for x in trainers))
    assert_close(jax.device_get(found), jax.device_get(expected), 2e-3 if precision else 1e-5)


@pytest.mark.exhaustive
@pytest.mark.optimized
def test_a_fitted_step_equals_one_device_and_is_compiled_once(caplog):
    params, batch = SMALL[0], random_like(np.empty((8, 64, 32)))
    limit = 0.3 * cost(params, batch, plan=plan_of(data=2))[0].memory_bytes
    trainer = jd.distribute(mlp, synced(SGD), plan_of(data=2), memory_limit=limit)
    assert trainer.report(trainer.init(jax.eval_shape(lambda: params)), batch).fit.accumulate > 1
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        state = assert_matches_one_device(trainer, SGD, params, [batch] * 2)
    compiled = [text for text in caplog.messages if text.startswith("Finished XLA compilation")]
    assert compiled and not any("jit(program)" in text for text in compiled)
    assert_close(trainer.evaluate(state, batch)["loss"], mlp(trainer.params(state, host=True), batch))
    assert not jd.verify(trainer, params, batch).notes


@pytest.mark.optimized
@pytest.mark.exhaustive
def test_it_fits_within_a_jit_of_the_users_and_resumes_under_another_limit(tmp_path):
    params, batch = SMALL[0], random_like(np.empty((8, 64, 32)))
    roomy = jd.distribute(mlp, synced(ADAM), plan_of(data=2))
    tight = jd.distribute(
        mlp, synced(ADAM), plan_of(data=2), memory_limit=0.4 * cost(params, batch, plan=roomy.plan)[0].memory_bytes
    )
    with jd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(train(roomy, params, [batch])[0])
    state, _ = jax.jit(tight.step)(jd.Checkpointer(tmp_path).restore(tight.init(params)), batch)
    assert tight.report(state, batch).fit
    assert_close(state.params, train(roomy, params, [batch] * 2)[0].params, 1e-4)


@pytest.mark.optimized
def test_what_cannot_fit_is_refused_with_settings_that_would():
    params, batch = random_like(shapes(512, stack=[2])), np.ones((4, 1, 32), "float32")
    weights = sum(x.nbytes for x in jax.tree.leaves(params))

    def run(limit, plan, **options):
        return train(jd.distribute(mlp, synced(ADAM), plan, memory_limit=limit, **options), params, [batch])

    with pytest.raises(
        ValueError, match=r"state alone needs 768 KiB .* is 512 KiB.*opt_state 512 KiB.*fit with .*fsdp=4"
    ):
        run(2 * weights, plan_of(data=4))
    with pytest.raises(ValueError, match=r"step needs .* is 896 KiB, even if it .*with offload=True, or with fsdp=4"):
        run(3.5 * weights, plan_of(data=4))
    run(3.5 * weights, plan_of(fsdp=4))
    with pytest.raises(ValueError, match="memory_limit='1 GB' must be a positive number of bytes"):
        run("1 GB", None)


def give_devices_memory(monkeypatch, capacity):
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: {"bytes_limit": capacity})


@pytest.mark.optimized
def test_by_default_it_aims_below_a_devices_memory_and_refuses_only_above(monkeypatch, capsys):
    def fit_with(capacity):
        give_devices_memory(monkeypatch, capacity)
        trainer = jd.distribute(lambda w, x: (x @ w).mean(), synced(SGD), plan_of(data=1))
        state, _ = train(trainer, np.ones((64, 64), "float32"), [batch])
        return trainer.report(state, batch)

    batch = np.ones((1, 64), "float32")
    needed = fit_with(1e9).memory_bytes
    assert fit_with(1.06 * needed).fit is None and not capsys.readouterr().err
    assert fit_with(1.01 * needed).fit is None and "fitting the step" in capsys.readouterr().err  # Nothing helps here.
    with pytest.raises(ValueError, match="but a device has"):
        fit_with(0.99 * needed)


@pytest.mark.optimized
@pytest.mark.exhaustive
def test_auto_plan_counts_the_means_and_its_plan_carries_the_limit(capsys):
    limit, devices = 0.08 * plain("scanned")[0], jax.devices()[:2]
    plan = jd.auto_plan(
        mlp, synced(ADAM), MODELS["scanned"], EXAMPLES, memory_limit=limit, devices=devices, shortlist=2, explain=True
    )
    assert "chosen, and fits if it" in " ".join(capsys.readouterr().out.split())
    assert cost(MODELS["scanned"], EXAMPLES, plan=plan)[0].memory_bytes <= limit


def test_a_state_that_the_first_step_splits_is_held_to_the_limit_only_then(monkeypatch):
    def loss_fn(params, x):
        return ((jnp.tanh(x @ params[0]) @ params[1]) ** 2).mean()

    params, batch = random_like([np.empty((64, 256)), np.empty((256, 64))]), np.ones((2, 64), np.float32)
    whole = 3 * sum(x.nbytes for x in params)  # with Adam's moments

    def trainer_for(limit):
        return jd.distribute(loss_fn, synced(ADAM), plan_of(model=8), memory_limit=limit)

    trainer = trainer_for(whole / 2)
    state, _ = trainer.step(trainer.init(params), batch)
    assert [x.addressable_shards[0].data.shape for x in state.params] == [(64, 32), (32, 64)]

    trainer = trainer_for(whole / 16)
    state = trainer.init(params)
    with pytest.raises(ValueError, match="The step needs"):
        trainer.step(state, batch)

    give_devices_memory(monkeypatch, whole / 2)
    with pytest.raises(ValueError, match=r"a device has 192 KiB.*batch=batch"):
        trainer_for(None).init(params)
