"""An ordinary loss under plans with stages, held to one device."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, assert_matches_one_device, plan_of, synced
from tests.pipeline import layered
from tests.pipeline.layered import batch_of, embed, layer, listed, listed_params, scanned, stacked_params

SGD, ADAM = optax.sgd(0.1, 0.9), optax.adam(1e-2)
BATCH = batch_of(8)


def stepped(case, plan, **options):
    trainer = jd.distribute(case.loss_fn, synced(SGD), plan, **options)
    state = trainer.init(case.params, variables=case.variables, frozen=case.frozen)
    state, metrics = trainer.step(state, BATCH, context=case.context)
    return trainer.params(state, host=True), metrics


@pytest.mark.exhaustive
def test_all_that_layers_share_with_the_masks_of_the_same_microbatches():
    case = layered.Case(layered.with_all_that_layers_share, listed_params(2), context={"frequency": 0.3})
    assert_close(stepped(case, plan_of(stage=2, microbatches=2)), stepped(case, plan_of(), accumulate=2))


@pytest.mark.exhaustive
def test_lora_in_half_precision_without_recomputation():
    case, plan = layered.lora_case(), plan_of(stage=2, microbatches=2, recompute=False)
    trainer = jd.distribute(case.loss_fn, synced(SGD), plan, precision="bfloat16")
    verification = jd.verify(trainer, case.params, BATCH, frozen=case.frozen)
    assert "the loss and its gradients match one device" in verification.errors and not verification.notes


@pytest.mark.exhaustive
def test_an_auxiliary_loss_with_fsdp_and_adam():
    case = layered.experts_case()
    trainer = jd.distribute(case.loss_fn, synced(ADAM), plan_of(stage=2, fsdp=2, microbatches=2))
    assert_matches_one_device(trainer, ADAM, case.params, [BATCH, batch_of(8, seed=1)], by_loss=True)


@pytest.mark.exhaustive
def test_padded_layers_from_training_to_generation():
    trainer = jd.distribute(scanned, synced(SGD), plan_of(data=2, stage=2, microbatches=2, pad_layers=True))
    state = assert_matches_one_device(trainer, SGD, stacked_params(3), [BATCH])
    assert state.params["blocks"]["up"].sharding.shard_shape((4, 8, 16)) == (2, 8, 16)
    params = trainer.params(state, host=True)
    assert_close(trainer.evaluate(state, BATCH)["loss"], jax.jit(scanned)(params, BATCH).mean())

    def generate(params, batch):
        """It passes through the layers again and again, so no pipeline can run it."""

        def again(x, _):
            return jax.lax.scan(lambda x, own: (layer(own, x), None), x, params["blocks"])[0], x.mean((1, 2))

        return jax.lax.scan(again, embed(params, batch), length=5)[1].T

    for fn in generate, scanned:
        assert_close(trainer.predict(fn, state, BATCH), jax.jit(fn)(params, BATCH))
    assert [trainer.report(state, BATCH, fn=fn).schedule is None for fn in (generate, scanned)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("batch", [BATCH, None], ids=["traced", "guessed"])
def test_stacks_are_born_on_their_stages(batch):
    trainer = jd.distribute(scanned, synced(ADAM), plan_of(stage=2))
    state = trainer.init(jax.eval_shape(stacked_params), batch=batch)
    assert {
        x.sharding.spec[0] for x in jax.tree.leaves((state.params["blocks"], state.opt_state[1][0].mu["blocks"]))
    } == {"stage"}


def test_auto_plan_tries_stages_and_the_report_shows_the_cut():
    def loss_fn(matrices, x):
        return functools.reduce(jnp.dot, matrices, x).mean(-1)

    params, batch = [jax.ShapeDtypeStruct((4, 4), jnp.float32)] * 3, jax.ShapeDtypeStruct((8, 4), jnp.float32)
    options = {"devices": jax.devices()[:2], "mesh": {"stage": 2}, "progress": False}
    trainer = jd.distribute(loss_fn, synced(SGD), jd.auto_plan(loss_fn, synced(SGD), params, batch, **options))
    report = trainer.report(trainer.init(params), batch)
    assert (report.cut.stages, report.cut.activations) == (((0, 1), (2,)), (("float32[1, 4]", "the layer before", 16),))
    assert "all before the layers, params/0 to params/1" in str(report)
    with pytest.raises(ValueError, match="As for this loss, no repeated layers"):
        jd.auto_plan(loss_fn, synced(SGD), params[:1], batch, **options)


def test_without_a_cut_the_error_says_why_and_shows_staged_loss():
    def counting(params, batch, variables):
        return jd.Loss(listed(params, batch), variables={"calls": variables["calls"] + 1})

    plan = plan_of(stage=4)
    with pytest.raises(ValueError, match=r"(?s)stage=4.*3 like layers.*fewer than the stages.*jaxdist\.staged_loss\("):
        jd.distribute(listed, synced(SGD), plan).init(listed_params(3), batch=BATCH)
    with pytest.raises(ValueError, match=r"updates the variables \['calls'\]"):
        trainer = jd.distribute(counting, synced(SGD), plan, independent_microbatches=True)
        trainer.init(listed_params(), variables={"calls": 0}, batch=BATCH)
    trainer = jd.distribute(counting, synced(SGD), plan)
    assert trainer.step(trainer.init(listed_params(), variables={"calls": 0}), BATCH)[0].variables == {"calls": 1}
