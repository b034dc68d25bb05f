"""An effect happens as under `jit`: once, in its own branch, and on whole arrays."""

import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxdist as jd
from tests.execution.test_exact import TX, assert_exact, on_one_device, way_of
from tests.losses import BATCH, W, by_token, hidden, pooled, with_backward
from tests.models import plan_of

pytestmark = pytest.mark.cpu_only


def with_result(note, x, **options):
    return io_callback(lambda x: note(x) or np.float32(2), jnp.float32(0), lax.stop_gradient(x), **options)


def in_order(note, w, b):
    for x in b["y"], by_token(w, b).mean(), pooled(w, b):
        jax.debug.callback(note, x, ordered=True)
    return by_token(w, b).mean()


def in_each_layer(note, w, b):
    def layer(h, _):
        jax.debug.callback(note, h.mean(), ordered=True)
        return jnp.tanh(h @ w), None

    return lax.scan(layer, b["x"], length=3)[0].mean()


def in_a_branch(note, w, b):
    lax.cond(b["x"].mean() > 9, lambda: jax.debug.callback(note, 1), lambda: jax.debug.callback(note, 2))
    return by_token(w, b).mean()


EFFECTS = {
    "with a result": lambda note, w, b: by_token(w, b).mean() * with_result(note, w[0, 0]),
    "without operands": lambda note, w, b: jax.debug.callback(lambda: note(0)) or by_token(w, b).mean(),
    "on rows": lambda note, w, b: jax.debug.callback(note, z := by_token(w, b)) or z.mean(),
    "on the loss": lambda note, w, b: jax.debug.callback(note, loss := jnp.sqrt(by_token(w, b).mean())) or loss,
    "on cotangents": lambda note, w, b: with_backward(lambda g: jax.debug.callback(note, g) or g)(
        by_token(w, b)
    ).mean(),
    "ordered, with a result": lambda note, w, b: by_token(w, b).mean() * with_result(note, b["y"], ordered=True),
    "in order": in_order,
    "in each layer": in_each_layer,
    "in a branch": in_a_branch,
}


def calls_of(run, effect):
    calls = []
    result = jax.block_until_ready(run(lambda w, b: effect(lambda x: calls.append(np.array(x)), w, b)))
    jax.effects_barrier()
    return calls, result


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("sizes", "accumulate"), [({"data": 4}, 1), ({"data": 2, "fsdp": 2}, 1), ({"data": 2}, 2)], ids=str
)
@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_as_under_jit(name, sizes, accumulate):
    def step(loss_fn):
        trainer = jd.distribute(loss_fn, TX, plan_of(**sizes), accumulate=accumulate)
        return W - trainer.step(trainer.init(W), BATCH)[0].params

    expected, grad = calls_of(lambda loss_fn: on_one_device(loss_fn, W, BATCH)[1], EFFECTS[name])
    calls, change = calls_of(step, EFFECTS[name])
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5, strict=True), calls, expected)
    np.testing.assert_allclose(change, grad, atol=1e-5)


def test_a_prediction_has_its_effects():
    def predict(fn):
        trainer = jd.distribute(lambda w, b: by_token(w, b).mean(), TX, plan_of(data=4))
        return trainer.predict(fn, trainer.init(W), BATCH)

    calls, _ = calls_of(predict, lambda note, w, b: jax.debug.callback(note, b["y"].sum()) or pooled(w, b))
    assert calls == [BATCH["y"].sum()]


def test_a_print_repeats_only_where_the_cut_is_forced(capfd):
    def loss_fn(w, b):
        jax.debug.print("rows {}", b["y"])
        return by_token(w, b).mean()

    for accumulate, prints in (1, 1), (2, 4):
        trainer = jd.distribute(loss_fn, TX, plan_of(data=2), accumulate=accumulate)
        jax.block_until_ready(trainer.step(trainer.init(W), BATCH))
        jax.effects_barrier()
        assert capfd.readouterr().out.count("rows") == prints


def test_an_effect_between_layers_is_refused_where_the_cut_is_forced():
    def loss_fn(w, b):
        return by_token(w, {"x": hidden(w, b) * with_result(print, hidden(w, b))}).mean()

    with pytest.raises(ValueError, match=r"accumulate=2.*has an effect at .*test_effects.py:\d+"):
        way_of(jd.distribute(loss_fn, TX, plan_of(data=2), accumulate=2))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_check_of_the_whole_batch_passes_valid_data(accumulate):
    def loss_fn(w, b):
        return by_token(w, {"x": eqx.error_if(b["x"], jnp.isnan(b["x"]).any(), "NaN in the batch")}).mean()

    assert_exact(jd.distribute(loss_fn, TX, plan_of(data=2, fsdp=2), accumulate=accumulate), W, BATCH)


def test_replicas_of_their_own_take_their_own_branches():
    def effect(note, w, b):
        first = b["y"][0]
        lax.cond(first > 0, lambda: jax.debug.callback(note, first), lambda: None)
        return by_token(w, b).mean()

    def step(loss_fn):
        tx = optax.chain(optax.sgd(1.0), jd.average_parameters(every=2))
        trainer = jd.distribute(loss_fn, tx, plan_of(data=2, fsdp=2))
        return trainer.step(trainer.init(W), BATCH)

    assert calls_of(step, effect)[0] == [BATCH["y"][8]]
    with pytest.raises(ValueError, match=r"ordered effect.*test_effects.py:\d+.*each of 2 replicas"):
        calls_of(step, in_order)


def test_a_ref_from_outside_is_written_once():
    seen = jax.new_ref(0.0)

    def loss_fn(w, b):
        seen[...] += b["mask"].sum()
        return by_token(w, b).mean()

    trainer = jd.distribute(loss_fn, TX, plan_of(data=4))
    state, _ = trainer.step(trainer.init(W), BATCH)
    assert seen[...] == BATCH["mask"].sum()
    np.testing.assert_allclose(W - state.params, jax.grad(lambda w: by_token(w, BATCH).mean())(W), atol=1e-5)
    with pytest.raises(ValueError, match=r"accumulate=2.*jax.Ref from outside at .*test_effects.py:\d+"):
        way_of(jd.distribute(loss_fn, TX, plan_of(data=4), accumulate=2))


@pytest.mark.parametrize("sizes", [{"data": 4}, {"data": 2, "fsdp": 2}], ids=str)
def test_debug_nans_names_the_users_line(sizes):
    def loss_fn(w, b):
        return jnp.log(hidden(w, b)).mean()

    trainer = jd.distribute(loss_fn, TX, plan_of(**sizes))
    state = trainer.init(W)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log") as caught:
        trainer.step(state, BATCH)
    assert "jnp.log(hidden(w, b))" in "".join(traceback.format_exception(caught.value))
