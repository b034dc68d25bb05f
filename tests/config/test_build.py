"""Each setting's effect on training, against numbers worked by hand.

The loss is mean(w x), SGD has rate 1, and w starts at 0. Four workers hold x = 1, 2, 3, 4, which are their gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxdist as jd
from jaxdist import DistributedTrainingConfig as Config
from tests.models import on_8_devices

X = np.float32([1, 2, 3, 4])


def loss(w, x):
    return (w * x).mean()


def train(steps=1, optimizer=optax.sgd(1.0), x=X, **settings):
    trainer = Config(num_workers=4, **settings).build(loss, optimizer)
    state = trainer.init(jnp.zeros(()))
    for _ in range(steps):
        state, _ = trainer.step(state, x)
    return np.broadcast_to(state.params, 4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, -2.5),
        ({"gradient_strategy": "reduce_to_root"}, -2.5),
        ({"gradient_strategy": "no_sync"}, -X),
        ({"sync_interval": 2, "steps": 3}, -5 - X),
        ({"averaging": {"name": "ema", "decay": 0.75}}, -0.625),
        ({"averaging": {"name": "weighted_by_data", "sizes": [1, 0, 0, 3]}}, -3.25),
        ({"averaging": {"name": "outer", "optimizer": optax.sgd(2.0)}}, -5),
        ({"lr_scaling": "sqrt"}, -5),
        ({"lr_scaling": "linear", "strategy": "hybrid", "mesh": {"data": 2, "fsdp": 2}}, -10),
        ({"lr_scaling": "linear", "strategy": "hybrid", "mesh": {"model": 2}}, -5),
        # The mean is clipped, not each gradient; the factor comes after the clipping and before the averaging.
        ({"lr_scaling": 3, "optimizer": optax.chain(optax.clip(2.25), optax.sgd(1.0))}, -6.75),
        ({"lr_scaling": 3, "sync_interval": 2, "steps": 2}, -15),
        ({"compression": "bfloat16", "x": np.full(4, 1001, np.float32)}, -1000),
        ({"compression": "bfloat16", "x": np.full(4, 500.5, np.float32), "sync_interval": 2, "steps": 2}, -1000),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_the_chain(settings, expected):
    np.testing.assert_allclose(train(**settings), expected, rtol=1e-6)


def test_only_the_root_of_a_parameter_server_steps_its_optimizer():
    trainer = Config(num_workers=4, gradient_strategy="reduce_to_root").build(loss, optax.sgd(1.0, momentum=0.5))
    state, _ = trainer.step(trainer.init(jnp.zeros(())), X)
    assert optax.tree.get(state.opt_state, "trace").tolist() == [2.5, 0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        on_8_devices({}, (8, 1, 1, 1)),
        ({"strategy": "model", "num_workers": 2}, (1, 1, 1, 2)),
        on_8_devices({"strategy": "fsdp"}, (1, 1, 8, 1)),
        ({"strategy": "pipeline", "num_workers": 4}, (1, 4, 1, 1)),
        ({"strategy": "hybrid", "mesh": {"model": 2, "stage": 2}}, (2, 2, 1, 2)),
        ({"strategy": "hybrid", "mesh": {"model": 2, "fsdp": -1}}, (1, 1, 4, 2)),
    ],
)
def test_the_mesh(settings, sizes):
    staged = jd.staged_loss(lambda params, x: x, lambda w, h: w * h, lambda params, h, x: h.mean())
    assert Config(**settings).build(staged, optax.sgd(1.0)).plan.mesh.devices.shape == sizes


def test_the_options_of_the_plan_reach_it():
    options = {"shard": "optimizer", "microbatches": 6, "schedule": "interleaved", "chunks": 3}
    options["rules"] = [("kernel", P(None, "model"))]
    mesh = {"stage": 2, "fsdp": 2, "model": 2}
    staged = jd.staged_loss(lambda params, x: x, lambda w, h: w * h, lambda params, h, x: h.mean())
    plan = Config(strategy="hybrid", mesh=mesh, **options).build(staged, optax.sgd(1.0)).plan
    assert plan == jd.hybrid_parallel(**mesh, **options) != jd.hybrid_parallel(**mesh)


@pytest.mark.parametrize(("given", "product"), [(False, 2049), (True, 2048), ("float16", 2048)])
def test_mixed_precision_rounds_products(given, product):
    trainer = Config(num_workers=1, mixed_precision=given).build(lambda w, x: (x @ w).mean(), optax.sgd(1.0))
    state = trainer.init(jnp.ones((2, 2)))
    assert trainer.evaluate(state, np.float32([[2049, 0]]))["loss"] == product
    assert trainer.evaluate(state, np.float32([[1001, 0]]))["loss"] == (1000 if given is True else 1001)


def test_accumulation_cuts_the_batch_and_eval_fn_evaluates():
    config = Config(num_workers=1, gradient_accumulation_steps=2, independent_microbatches=True, fuse=False)
    trainer = config.build(lambda w, x: w * x.max(), optax.sgd(1.0), eval_fn=lambda w, x: w * 0 + 7)
    state, _ = trainer.step(trainer.init(jnp.zeros(())), np.float32([0, 0, 0, 4]))
    assert (state.params, trainer.evaluate(state, X)["loss"]) == (-2, 7)


@pytest.mark.devices(2)
def test_auto_chooses_a_plan_from_examples():
    config = Config(strategy="auto", num_workers=2)
    with pytest.raises(ValueError, match=r"params=params, batch=batch"):
        config.build(loss, optax.sgd(1.0))
    trainer = config.build(loss, optax.sgd(1.0), params=jnp.zeros(()), batch=X)
    state, _ = trainer.step(trainer.init(jnp.zeros(())), X)
    assert (trainer.plan.mesh.size, trainer.params(state)) == (2, -2.5)


@pytest.mark.devices(8)
def test_what_only_the_devices_can_tell_is_refused_by_build():
    with pytest.raises(ValueError, match=f"num_workers=64 needs 64 devices, but JAX sees {jax.device_count()}"):
        Config(num_workers=64).build(loss, optax.sgd(1.0))
    with pytest.raises(ValueError, match="sync_interval=2 acts between replicas"):
        Config(strategy="hybrid", mesh={"model": 8}, sync_interval=2).build(loss, optax.sgd(1.0))
    with pytest.raises(TypeError, match="must be a GradientTransformation"):
        Config().build(loss, optax.sgd)


@pytest.mark.parametrize(("shard", "zero_stage"), [("none", 0), (" None", 0), ("null", 3), (None, 3)])
def test_shard_none_is_a_choice_and_not_a_missing_value(shard, zero_stage):
    config = jd.DistributedTrainingConfig.from_dict({"strategy": "fsdp", "shard": shard})
    assert jd.DistributedTrainingConfig.from_dict(config.to_dict()) == config
    assert config.build(lambda w, x: w * x, optax.sgd(1.0)).plan.zero_stage == zero_stage
