"""What crosses between the devices of a pipeline, apart from its layers' weights, and that the numbers stay right."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._training.inputs import checked_call
from jaxdist._training.programs import compile_and_report
from tests.models import assert_close, one_device, plan_of, random_like, synced
from tests.pipeline.layered import exhaustive

SGD = optax.sgd(0.1)
WORDS, WIDTH, LAYERS = 1024, 32, 4
TABLE, STACK = 4 * WORDS * WIDTH, 4 * LAYERS * WIDTH * 8 * WIDTH  # bytes


def embed(params, batch):
    return params["table"][batch["tokens"]]


def block(layer, x):
    return x + jnp.tanh(x @ layer["up"]) @ layer["down"]


def head(params, x, batch):
    logits = (x * params["gain"]) @ params.get("head", params["table"]).T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean(-1)


def fused_head(params, x, batch):
    return jd.cross_entropy(x * params["gain"], params["table"], batch["labels"]).mean(-1)


def whole(params, batch):
    x, _ = jax.lax.scan(lambda x, layer: (block(layer, x), None), embed(params, batch), params["blocks"])
    return head(params, x, batch)


def model(words=WORDS, *others):
    blocks = {"up": np.empty((LAYERS, WIDTH, 4 * WIDTH)), "down": np.empty((LAYERS, 4 * WIDTH, WIDTH))}
    tables = dict.fromkeys(["table", *others], np.empty((words, WIDTH)))
    return random_like(tables | {"gain": np.empty(WIDTH), "blocks": blocks}, 0.1)


def text(rows, length):
    tokens, labels = np.random.default_rng(0).integers(WORDS, size=(2, rows, length), dtype=np.int32)
    return {"tokens": tokens, "labels": labels}


def checked_report(params, batch, last=head, accumulate=1, **options):
    """The report on a step that has been compared with one device."""
    trainer = jd.distribute(jd.staged_loss(embed, block, last), synced(SGD), plan_of(**options), accumulate=accumulate)
    state, call = trainer.init(params, batch=batch), checked_call(trainer, batch)
    step, report = compile_and_report(trainer._programs, state, call)
    state, metrics = step(state, call.arrays)
    expected, (expected_metrics,) = one_device(whole, SGD, params, [batch])
    assert_close((state.params, metrics["loss"]), (expected, expected_metrics["loss"]))
    return report


def sent(report, axis):
    return sum(c.bytes_per_step for c in report.collectives if axis in c.axes)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("last", "options"), [(head, {}), (fused_head, {"fsdp": 2, "recompute": False})], ids=["plain", "fused"]
)
def test_a_large_table_stays_split_over_the_stages(last, options, capfd):
    report = checked_report(model(), text(8, 1), last, stage=4, microbatches=4, **options)
    assert sent(report, "stage") < 0.15 * TABLE
    assert "nvoluntary" not in capfd.readouterr().err


@pytest.mark.parametrize(("words", "others"), [(WORDS, []), exhaustive(WORDS + 1, ["head"])], ids=["tied", "untied"])
def test_otherwise_a_table_goes_only_to_the_ends_and_once_in_a_step(words, others):
    batch = text(32, 16)
    report = checked_report(model(words, *others), batch, accumulate=2, stage=4, microbatches=2)
    activations = 2 * 2 * (2 + 3) * batch["tokens"].size / 4 * 4 * WIDTH  # groups, directions, slots, bytes
    assert report.bytes_per_step < 1.01 * TABLE + activations


@pytest.mark.parametrize("options", [{}, exhaustive({"model": 2})], ids=str)
def test_fsdp_gathers_and_reduces_once_in_a_step(options, capfd):
    report = checked_report(model(), text(32, 16), accumulate=2, stage=2, fsdp=2, microbatches=2, **options)
    # Gathering a stage's weights sends half of them, and an all-reduce all of their gradients.
    assert sent(report, "fsdp") < 2 * (TABLE + STACK) / 2 / options.get("model", 1)
    assert "nvoluntary" not in capfd.readouterr().err


def pipelines_of(last):
    trainer = jd.distribute(jd.staged_loss(embed, block, last), SGD, plan_of(stage=2, fsdp=2, microbatches=2))
    call = checked_call(trainer, text(8, 2))
    return trainer._programs.step_for(trainer.init(jax.eval_shape(model)), call).execution.batch_layout.pipelines


def test_devices_share_a_microbatch_if_a_stage_would_not_fit(monkeypatch):
    assert pipelines_of(head) == 2
    monkeypatch.setattr("jaxdist._training.planning.rounded_memory", lambda recipe: 2 * (TABLE + STACK))
    assert pipelines_of(head) == 1


def test_pipelines_side_by_side_give_predictions_in_order():
    def logits(params, x, batch):
        return x @ params["table"].T

    predict, batch = jd.staged_loss(embed, block, logits), text(7, 2)
    trainer = jd.distribute(jd.staged_loss(embed, block, head), SGD, plan_of(stage=2, fsdp=2, microbatches=2))
    assert_close(trainer.predict(predict, trainer.init(model()), batch), jax.jit(predict)(model(), batch))


def temporaries(width, **options):
    """For two layers on each stage, which cast and transpose their weights inside a `jit`."""

    @jax.jit
    def layer(w, x):
        return jax.nn.gelu(x @ w.astype(jnp.bfloat16).astype(x.dtype).T)

    loss_fn = jd.staged_loss(lambda p, x: x, layer, lambda p, y, x: y.mean(-1), blocks="")
    trainer = jd.distribute(loss_fn, SGD, plan_of(stage=4, microbatches=8, **options), precision="bfloat16")
    state = trainer.init(jax.ShapeDtypeStruct((8, width, width), jnp.float32))
    return trainer.report(state, jax.ShapeDtypeStruct((8, width), jnp.float32)).memory["temporaries"]


def test_the_residuals_that_are_kept_hold_no_weights():
    assert temporaries(256, recompute=False) < 1.1 * temporaries(256)


def test_residuals_in_half_precision_give_the_gradients_of_one_device():
    precision, tx = "float16", jd.loss_scaled(SGD, initial_scale=64.0)

    def moved(plan, accumulate):
        trainer = jd.distribute(
            jd.staged_loss(embed, block, head), tx, plan, precision=precision, accumulate=accumulate
        )
        state, _ = trainer.step(trainer.init(model()), text(4, 8))
        return jax.tree.map(np.subtract, trainer.params(state, host=True), model())

    found, expected = moved(plan_of(stage=2, microbatches=2, recompute=False), 1), moved(plan_of(data=1), 2)
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(x - y) < 2 * jnp.finfo(precision).eps * np.linalg.norm(y)


def test_all_stages_get_a_frozen_weight_that_all_layers_read():
    def loss_fn(params, x, frozen):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w @ frozen), None), x, params)[0].var(-1).mean()

    layers, frozen, x = np.split(
        np.random.default_rng(0).normal(0, 0.2, (5 * 32 + 8, 32)).astype("float32"), [128, 160]
    )
    layers = layers.reshape(4, 32, 32)
    trainer = jd.distribute(loss_fn, optax.sgd(1.0), plan_of(stage=4))
    state, _ = trainer.step(trainer.init(layers, frozen=frozen), x)
    np.testing.assert_allclose(trainer.params(state), layers - jax.grad(loss_fn)(layers, x, frozen), atol=1e-6)
