"""`Sum` and `Max`, and the model's FLOPs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.kernels import decoder
from tests.models import assert_close, plan_of, synced

SGD, CLASSES = optax.sgd(0.0), 4


def counting_head(params, x, labels):
    guesses = labels * labels % CLASSES
    metrics = {
        "count": jd.Sum(len(labels)),
        "confusion": jd.Sum(jax.nn.one_hot(labels % CLASSES, CLASSES).T @ jax.nn.one_hot(guesses, CLASSES)),
        "by class": {"seen": jd.Sum(jnp.bincount(labels % CLASSES, length=CLASSES))},
        "each": jd.Sum(labels > 4),
        "top": jd.Max((-labels).max()),
        "top of each": jd.Max(jnp.stack([labels / 2, -1.0 - labels], axis=1)),
    }
    return jd.Loss(x, metrics=metrics)


COUNTING = jd.staged_loss(lambda params, labels: 1.0 * labels, jnp.multiply, counting_head)


def counted(labels):
    confusion = np.zeros((CLASSES, CLASSES))
    np.add.at(confusion, (labels % CLASSES, labels * labels % CLASSES), 1)
    return {
        "loss": labels.mean(),
        "weight": len(labels),
        "count": len(labels),
        "confusion": confusion,
        "by class": {"seen": confusion.sum(1)},
        "each": (labels > 4).sum(),
        "top": -labels.min(),
        "top of each": np.array([labels.max() / 2, -1 - labels.min()]),
    }


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("options", "accumulate"),
    [({"data": 4}, 1), ({"fsdp": 4}, 2), ({"data": 2, "stage": 2}, 1)],
    ids=str,
)
def test_sums_and_maxima_are_those_of_the_examples(options, accumulate):
    """Under `data=4`, a microbatch has as many rows as there are classes."""
    trainer = jd.distribute(COUNTING, synced(SGD), plan_of(**options), accumulate=accumulate)
    state, labels = trainer.init({"blocks": np.ones(2)}), np.arange(3, 22)
    state, metrics = trainer.step(state, labels[:16])
    assert_close(metrics, counted(labels[:16]), tolerance=0)
    assert metrics["count"].dtype == metrics["each"].dtype == jnp.int32
    assert_close(trainer.evaluate(state, trainer.feed([labels[:14], labels[14:]])), counted(labels), tolerance=1e-7)


def test_a_step_leaves_out_padding_and_replicas_that_sit_out():
    trainer = jd.distribute(COUNTING, synced(SGD), plan_of(data=4))
    state, labels = trainer.init({"blocks": np.ones(2)}), np.arange(3, 16)
    _, metrics = trainer.step(state, labels, per_replica={"participating": [False, True, True, True]})
    assert_close(metrics, counted(labels[4:]), tolerance=1e-7)


def test_a_metric_has_the_value_of_one_device_whatever_kind_it_says():
    def loss_fn(w, x):
        wrapped = {"mean": jd.Sum(x.mean()), "one": jd.Sum(1), "total": jd.Max(x.sum())}
        return jd.Loss(w * x, metrics=wrapped | {"sum": x.sum(), "top": x.max()})

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2))
    _, metrics = trainer.step(trainer.init(1.0), np.arange(5.0))
    assert_close(metrics, {"loss": 2, "weight": 5, "mean": 2, "one": 1, "total": 10, "sum": 10, "top": 4})


def test_a_sum_of_constants_and_an_infinite_one_on_a_padded_batch():
    def loss_fn(w, x):
        return jd.Loss(w * x, metrics={"rows": jd.Sum(jnp.ones_like(x)), "log": jd.Sum(jnp.log(x).sum())})

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2))
    metrics = trainer.evaluate(trainer.init(1.0), np.arange(5.0))
    assert (metrics["rows"], metrics["log"]) == (5, -np.inf)


@pytest.mark.parametrize("tx", [synced(SGD), optax.chain(SGD, jd.average_parameters(every=2))], ids=["synced", "local"])
def test_padding_has_no_part_in_a_sum_of_random_numbers(tx):
    def loss_fn(w, x, key):
        noisy = jax.random.uniform(key, x.shape) * x
        return jd.Loss(w * noisy, metrics={"noisy": jd.Sum(noisy.sum()), "all": jd.Sum(x.sum())})

    trainer = jd.distribute(loss_fn, tx, plan_of(data=2), accumulate=2)
    _, metrics = trainer.step(trainer.init(1.0), np.ones(7))
    assert_close((metrics["all"], metrics["noisy"]), (7, 7 * metrics["loss"]))


def test_verify_compares_sums_and_maxima():
    trainer = jd.distribute(COUNTING, synced(optax.sgd(0.1)), plan_of(data=4))
    assert "agree" in str(jd.verify(trainer, {"blocks": np.ones(2)}, np.arange(16))).lower()


@pytest.mark.parametrize(("options", "is_frozen"), [({}, True), ({"data": 2, "stage": 2}, False)], ids=str)
def test_the_models_flops_do_not_depend_on_how_it_is_run(options, is_frozen):
    def head(params, carried, batch):
        return decoder.with_kernels.last(jax.lax.stop_gradient(params) if is_frozen else params, carried, batch)

    loss_fn = jd.staged_loss(decoder.embed, jax.checkpoint(decoder.with_kernels.block), head)
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**options), accumulate=2)
    report = trainer.report(trainer.init(decoder.params()), decoder.batch(8, 6))
    # For each token, a weight takes one multiply-add forward and two backward, or one if it does not train.
    matrices, attention, table = 2 * 16 * (16 + 8 + 8 + 16), 2 * 2 * 6 * 16, 32 * 16
    assert report.model_flops == 8 * 6 * (6 * (matrices + attention) + (4 if is_frozen else 6) * table)
