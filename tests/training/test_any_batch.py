"""Batches whose leaves differ in length, or that are None, give the numbers of one device or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, assert_matches_one_device, plan_of, random_like, synced

SGD = optax.sgd(0.1, momentum=0.9)
PARAMS = random_like({"in": np.empty((2, 8)), "layers": np.empty((2, 8, 8)), "out": np.empty(8)}, 0.5)


def net(params, x):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x @ params["in"], params["layers"])[0] @ params["out"]


def physics(params, batch):
    slopes = jax.vmap(jax.grad(net, 1), (None, 0))(params, batch["interior"])
    errors = (net(params, batch["border"]) - batch["values"]) ** 2
    return jd.Loss(((slopes.sum(1) - 1) ** 2).mean() + errors.mean(), metrics={"border": errors})


def points(interior=32, border=6, seed=0):
    shapes = {"interior": (interior, 2), "border": (border, 2), "values": (border,)}
    return random_like({name: np.empty(shape) for name, shape in shapes.items()}, seed=seed)


def graph_losses(params, batch):
    nodes = batch["nodes"] @ params["in"]
    for weight in params["layers"]:
        nodes += jax.ops.segment_sum(jnp.tanh(nodes[batch["senders"]] @ weight), batch["receivers"], len(nodes))
    return (jax.ops.segment_sum(nodes, batch["graph"], len(batch["labels"])) @ params["out"] / 8 - batch["labels"]) ** 2


def graph_loss(params, batch):
    return jd.Loss(graph_losses(params, batch), weight=np.arange(5) < 4)


def graphs(seed=0):
    rng = np.random.default_rng(seed)
    senders, receivers = rng.integers(24, size=(2, 40))
    arrays = random_like({"nodes": np.empty((24, 2)), "labels": np.empty(5)}, 0.3, seed)
    return arrays | {"senders": senders, "receivers": receivers, "graph": np.sort(rng.integers(5, size=24))}


def without_a_batch(params, batch):
    assert batch is None
    return (net(params, jnp.linspace(0, 1, 12).reshape(6, 2)) - 1) ** 2


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("sizes", [{"data": 8}, {"fsdp": 4}, {"data": 2, "fsdp": 2, "model": 2}], ids=str)
@pytest.mark.parametrize(
    ("loss_fn", "batches"),
    [(physics, [points(), points(13, 16, 1)]), (graph_loss, [graphs(), graphs(1)]), (without_a_batch, [None] * 2)],
)
def test_the_numbers_are_those_of_one_device(sizes, loss_fn, batches):
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**sizes))
    assert_matches_one_device(trainer, SGD, PARAMS, batches)
    assert not jd.verify(trainer, PARAMS, batches[0]).notes


def test_what_divides_is_split_and_the_report_says_so():
    def flops_and_way(devices):
        trainer, batch = (
            jd.distribute(physics, synced(SGD), plan_of(data=devices)),
            points(512, 256) | {"odd": np.ones(3)},
        )
        state = trainer.init(PARAMS)
        return trainer.lower(state, batch).compile().cost_analysis()["flops"], trainer.report(state, batch).way

    (alone, _), (shared, way) = flops_and_way(1), flops_and_way(4)
    assert shared < 0.3 * alone
    assert "split over 4 devices: batch/border (256), batch/interior (512)" in way
    assert "whole on each device: batch/odd (3)" in way


@pytest.mark.parametrize(("loss_fn", "batch"), [(physics, points(30)), (without_a_batch, None)])
def test_a_forced_split_is_exact(loss_fn, batch):
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2), accumulate=2)
    state = assert_matches_one_device(trainer, SGD, PARAMS, [batch] * 2)
    assert batch is None or "each part gets all of batch/border, batch/values" in trainer.report(state, batch).way


def test_a_pipeline_takes_a_table_beside_its_rows():
    def loss_fn(params, batch):
        return (net(params, batch["interior"]) - batch["values"].sum()) ** 2

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=2, stage=2))
    assert_matches_one_device(trainer, SGD, PARAMS, [points()] * 2)


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (synced(SGD), {"accumulate": 2}, "must be cut for accumulate=2"),
        (
            optax.chain(jd.all_reduce(compress=jd.compression.int8()), SGD),
            {},
            "must be cut for the chain's compression",
        ),
        (synced(SGD), {"independent_microbatches": True}, "batch/nodes has 24.*Stack 2 such batches"),
        (optax.chain(SGD, jd.average_parameters(every=2)), {}, "models of their own.*Stack 2 such batches"),
    ],
)
def test_a_graph_is_never_cut(tx, options, message):
    trainer = jd.distribute(graph_loss, tx, plan_of(data=2), **options)
    state = trainer.init(PARAMS)
    with pytest.raises(ValueError, match=message):
        trainer.step(state, graphs())
    expected = graph_losses(PARAMS, graphs())[:4].mean()
    np.testing.assert_allclose(trainer.evaluate(state, graphs())["loss"], expected, 1e-5)


def test_replicas_that_differ_draw_their_own_data_without_a_batch():
    def loss_fn(w, _, key):
        return w * jax.random.normal(key, (3,))

    trainer = jd.distribute(loss_fn, optax.chain(optax.sgd(1.0), jd.no_sync()), plan_of(data=4))
    state, metrics = jax.lax.scan(trainer.step, trainer.init(0.0), length=2)
    assert len(set(state.params.tolist())) == 4 and metrics["weight"].tolist() == [12, 12]


def test_a_feed_evaluation_and_prediction():
    def loss_fn(params, batch):
        losses = graph_losses(params, batch)
        return jd.Loss(losses, metrics={"total": jd.Sum(losses), "each": jd.PerExample(losses)})

    trainer, batches = jd.distribute(loss_fn, synced(SGD), plan_of(data=4)), [graphs(), graphs(1)]
    state, expected = trainer.init(PARAMS), np.concatenate([graph_losses(PARAMS, batch) for batch in batches])
    metrics = trainer.evaluate(state, trainer.feed(batches))
    assert_close(metrics, {"loss": expected.mean(), "weight": 10, "total": expected.sum(), "each": expected})
    for batch in batches[0], trainer.plan.shard_batch(batches[0]), next(trainer.feed(batches)):
        assert_close(trainer.predict(graph_losses, state, batch), expected[:5])
    assert_close(trainer.predict(without_a_batch, state, None), without_a_batch(PARAMS, None))
    assert_close(trainer.step(state, next(trainer.feed(batches)))[1]["each"], expected[:5])


@pytest.mark.parametrize("lengths", [(13, 0), (13, 1), (1, 1)])
def test_totals_over_an_array_of_one_row_or_none(lengths):
    def loss_fn(w, batch):
        values = (batch[1] @ w).sum(1)
        return jd.Loss((batch[0] @ w).mean(), metrics={"sum": jd.Sum(values), "max": jd.Max(values)})

    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(data=1))
    batches = [[np.ones((rows, 2)) for rows in pair] for pair in ((16, 8), lengths)]
    metrics = trainer.evaluate(trainer.init(np.ones((2, 3))), trainer.feed(batches))
    assert (metrics["sum"].tolist(), metrics["max"].tolist()) == (6 * (8 + lengths[1]), 6)


def test_a_pipeline_without_a_batch_needs_its_layers_named():
    trainer = jd.distribute(lambda params, _: net(params, jnp.ones((4, 2))).mean(), synced(SGD), plan_of(stage=2))
    with pytest.raises(ValueError, match=r"(?s)found by following the batch.*staged_loss"):
        trainer.step(trainer.init(PARAMS), None)


def test_a_sum_over_a_short_array_is_refused_where_a_replica_may_sit_out():
    def loss_fn(w, batch):
        return jd.Loss(w * (batch["inner"].mean() + batch["border"].mean()), metrics={"n": jd.Sum(batch["border"])})

    trainer, batch = jd.distribute(loss_fn, synced(SGD), plan_of(data=2)), {"inner": np.ones(8), "border": np.ones(3)}
    with pytest.raises(ValueError, match=r"'n' is a Sum that does not add up the longest arrays.*without jaxdist\.Sum"):
        trainer.step(trainer.init(1.0), batch, per_replica={"participating": [False, True]})
    assert trainer.step(trainer.init(1.0), batch, per_replica={"batch_weight": [1.0, 3.0]})[1]["n"] == 3


def test_metrics_of_other_shapes_are_not_broadcast_over_a_feed():
    trainer = jd.distribute(lambda w, x: jd.Loss(w * x.sum(), metrics={"n": jd.Sum(x.sum(0))}), synced(SGD))
    with pytest.raises(ValueError, match=r"'n' has shape \(3,\) in one batch and \(1,\) in another"):
        trainer.evaluate(trainer.init(1.0), trainer.feed([np.ones((8, 3)), np.ones((8, 1))]))


def test_a_loss_that_names_the_replicas_gets_the_whole_batch():
    def loss_fn(w, batch):
        return (w * (batch["interior"] - jax.lax.pmean(batch["border"].mean(0), "data")) ** 2).mean()

    trainer, batch = jd.distribute(loss_fn, synced(SGD), plan_of(data=2)), points()
    expected = ((batch["interior"] - batch["border"].mean(0)) ** 2).mean()
    np.testing.assert_allclose(trainer.step(trainer.init(1.0), batch)[1]["loss"], expected, 1e-5)


def test_lengths_that_differ_by_mistake_are_named_in_the_losss_own_error():
    trainer = jd.distribute(lambda w, batch: ((w * batch["x"] - batch["y"]) ** 2).mean(), synced(SGD))
    with pytest.raises(TypeError, match=r"(?s)incompatible shapes.*batch/x has 16, batch/y has 8"):
        trainer.step(trainer.init(1.0), {"x": np.ones(16), "y": np.ones(8)})
