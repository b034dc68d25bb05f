"""Any loss gives the numbers of one device, or is refused where a setting forces a cut that it cannot take."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._training.inputs import checked_call
from tests.losses import BATCH, NAMED, ONE_PASS, TWO_PASSES, WHOLE, W
from tests.models import plan_of, synced

TX = synced(optax.sgd(1.0))
# That which the trainer gives the loss in its first step.
KEY = jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 0), 0)


def on_one_device(loss_fn, params, batch, **keywords):
    """The metrics and the gradient, from plain JAX."""
    keywords |= {"key": KEY} if "key" in inspect.signature(loss_fn).parameters else {}

    def mean(params, batch):
        out = loss_fn(params, batch, **keywords)
        out = out if isinstance(out, jd.Loss) else jd.Loss(out)
        weights = jax.lax.stop_gradient(out.weight) if getattr(out.weight, "ndim", 0) else None
        loss = jnp.average(out.value, weights=weights)
        return loss, {"loss": loss} | {name: getattr(x, "value", x) for name, x in (out.metrics or {}).items()}

    grads, metrics = jax.jit(jax.grad(mean, has_aux=True))(params, batch)
    return metrics, grads


def assert_exact(trainer, params, batch, expected=None, tolerance=2e-5):
    metrics, grads = expected or on_one_device(trainer.loss_fn, params, batch)
    state, found = trainer.step(trainer.init(params), batch)
    for name, x in metrics.items():
        np.testing.assert_allclose(found[name], np.asarray(x, float), rtol=tolerance, atol=tolerance / 10, err_msg=name)
    for old, new, grad in zip(*map(jax.tree.leaves, (params, trainer.params(state), grads)), strict=True):
        np.testing.assert_allclose(old - new, grad, atol=tolerance * max(np.abs(grad).max(), 0.1))


def way_of(trainer, params=W, batch=BATCH, **keywords):
    state = trainer.init(jax.eval_shape(lambda: params))
    return trainer._programs.step_for(state, checked_call(trainer.plan.mesh, batch, **keywords)).execution.way


def rows(count):
    return jax.tree.map(lambda x: x[:count], BATCH)


@pytest.mark.parametrize("name", ONE_PASS)
def test_sums_over_the_examples_take_one_pass(name):
    trainer = jd.distribute(ONE_PASS[name], TX, plan_of(data=2), accumulate=2)
    assert "4 parts of the examples in one pass" in way_of(trainer, batch=rows(13))
    assert_exact(trainer, W, rows(13))


@pytest.mark.parametrize("name", TWO_PASSES)
def test_examples_that_meet_late_take_two_passes(name):
    trainer = jd.distribute(TWO_PASSES[name], TX, plan_of(data=2), accumulate=2)
    assert "two passes, as its examples meet at" in way_of(trainer, batch=rows(13))
    assert_exact(trainer, W, rows(13))
    assert "the whole batch at once" in way_of(jd.distribute(TWO_PASSES[name], TX, plan_of(data=2)))


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_loss_gets_the_whole_batch_or_is_refused(name):
    assert_exact(jd.distribute(WHOLE[name], TX, plan_of(data=4)), W, BATCH)
    with pytest.raises(ValueError, match=r"accumulate=2.*losses.py:\d+.*independent_microbatches=True"):
        way_of(jd.distribute(WHOLE[name], TX, plan_of(data=4), accumulate=2))


@pytest.mark.parametrize("count", [16, 13])
@pytest.mark.parametrize("name", NAMED)
def test_a_loss_that_names_the_axis_runs_as_written(name, count):
    def alone(w, b):
        return jax.vmap(lambda: NAMED[name](w, b), axis_name="data", axis_size=1)()[0]

    expected = on_one_device(alone, W, rows(count))
    assert_exact(jd.distribute(NAMED[name], TX, plan_of(data=4)), W, rows(count), expected)
