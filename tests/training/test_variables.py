"""State that the loss carries beside its parameters: merged as its kind needs, or named."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdist as jd
from tests.models import assert_close, plan_of, synced, train

SGD = optax.sgd(1.0)
# The first of four replicas has no weight.
BATCH = {
    "x": np.arange(16, dtype=np.float32) % 7,
    "weight": np.float32([0] * 4 + [1] * 4 + [2] * 4 + [5] * 4),
    "expert": np.repeat([0, 1, 2], [2, 4, 10]),
}
UPDATES = {
    "tokens": (np.zeros(3, np.int32), lambda old, b: old + jnp.bincount(b["expert"], length=3)),
    "scattered": (np.ones(3, np.float32), lambda old, b: old.at[b["expert"]].add(b["x"])),
    "seen": (np.int32(2**24 + 1), lambda old, b: old + len(b["x"])),
    "decaying sum": (np.float32(1), lambda old, b: 0.9 * old + b["x"].sum()),
    "spread": (np.float32(1), lambda old, b: b["x"].std()),
    "latest": (np.float32(1), lambda old, b: b["x"][-1]),
    "seen by all": (np.int32(1), lambda old, b: old + len(b["x"]) * jax.lax.axis_size("data")),
    "summed by the loss": (np.float32(1), lambda old, b: old + jax.lax.psum(b["x"].sum(), "data")),
    "largest": (np.float32(-np.inf), lambda old, b: jnp.maximum(old, b["x"].max())),
    "smallest": (np.int32(5), lambda old, b: jnp.minimum(old, b["expert"].min())),
    "mean": (np.float32(1), lambda old, b: 0.5 * old + b["x"].mean()),
    "weighted mean": (np.float32(1), lambda old, b: 0.5 * old + jnp.average(b["x"], weights=b["weight"])),
    "steps": (np.int32(0), lambda old, b: old + 1),
}
NAMING_THE_AXIS = "seen by all", "summed by the loss"
START = {name: start for name, (start, _) in UPDATES.items()}


def loss_fn(w, batch, variables):
    new = {name: UPDATES[name][1](old, batch) for name, old in variables.items()}
    return jd.Loss(w * batch["x"], batch["weight"], variables=new)


def on_one_device(variables, batch):
    run = jax.vmap(lambda: loss_fn(0.0, batch, jax.tree.map(jnp.asarray, variables)), axis_name="data", axis_size=1)
    return jax.tree.map(lambda x: x[0], jax.jit(run)().variables)


def only(*names):
    return {name: START[name] for name in names}


def assert_same(actual, expected):
    assert_close(actual, expected, 1e-6)
    assert all((actual[name] == x).all() for name, x in expected.items() if x.dtype == np.int32)


@pytest.mark.parametrize(
    ("sizes", "accumulate", "rows"),
    [({"data": 8}, 1, 16), ({"data": 2, "fsdp": 2}, 2, 13), ({"fsdp": 4}, 1, 16)],
    ids=str,
)
def test_any_update_has_the_value_of_one_device(sizes, accumulate, rows):
    start, batch = only(*START.keys() - NAMING_THE_AXIS), jax.tree.map(lambda x: x[:rows], BATCH)
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**sizes), accumulate=accumulate)
    state, _ = train(trainer, 0.0, [batch] * 2, variables=start)
    assert_same(state.variables, on_one_device(on_one_device(start, batch), batch))
    assert state.variables["tokens"].tolist() == [4, 8, 2 * rows - 12]


def test_where_the_loss_names_the_axis_sums_extremes_and_means_are_merged():
    start = only(*START.keys() - {"seen", "decaying sum", "spread", "latest"})
    state, _ = train(jd.distribute(loss_fn, synced(SGD), plan_of(data=4, fsdp=2)), 0.0, [BATCH] * 2, variables=start)
    assert_same(state.variables, on_one_device(on_one_device(start, BATCH), BATCH))


@pytest.mark.parametrize("keyword", ["participating", "batch_weight"])
def test_a_replica_that_sits_out_has_no_part_in_them(keyword):
    trainer, start = (
        jd.distribute(loss_fn, synced(SGD), plan_of(data=4)),
        only("tokens", "largest", "smallest", "weighted mean"),
    )
    batch = BATCH | {"x": np.where(np.arange(16) < 4, np.nan, BATCH["x"])}
    state, _ = trainer.step(trainer.init(0.0, variables=start), batch, per_replica={keyword: [False, True, True, True]})
    assert_same(state.variables, on_one_device(start, jax.tree.map(lambda x: x[4:], batch)))


def like_the_parameter(w, x, variables):
    """Under SGD with a rate of 1, the variable moves just as the parameter does."""
    return jd.Loss(-w * x, variables=variables + x.mean())


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("tx", "options", "expected"),
    [
        (jd.average_parameters(every=2), {}, 2 * (1 + 2 + 6) / 3),
        (jd.average_parameters(jd.averaging.weighted_by_time(), every=2), {"fsdp": 2}, 2 * (4 + 2 * 3 + 6) / 8),
        (jd.average_parameters(jd.averaging.weighted_by_time()), {}, 2 * (4 + 2 * 3 + 6) / 8),
        (jd.average_parameters(jd.averaging.weighted_by_data([1, 1, 9, 2]), every=2), {}, 2 * (1 + 2 + 12) / 4),
        (jd.average_parameters(jd.averaging.federated(fraction=0.5), every=2), {}, None),
    ],
)
def test_a_round_has_the_same_weights_and_participants_for_variables_as_for_parameters(tx, options, expected):
    trainer = jd.distribute(like_the_parameter, optax.chain(SGD, tx), plan_of(data=4, **options))
    keywords = {"compute_time": [4, 3, 9, 1], "participating": [True, True, False, True]}
    state = trainer.init(0.0, variables=0.0)
    for _ in range(2):
        state, _ = trainer.step(state, np.float32([1, 2, 3, 6]).repeat(2), per_replica=keywords)
    assert_close(state.variables, state.params)
    assert_close(trainer.variables(state), expected or np.ravel(state.params)[0])


def test_variables_meet_only_at_rounds_and_skip_the_outer_step():
    def loss_fn(w, x, variables):
        return jd.Loss(-w * x, variables={"mean": variables["mean"] + x.mean(), "steps": variables["steps"] + 1})

    tx = jd.accumulate(optax.chain(SGD, jd.average_parameters(jd.averaging.diloco(), every=2, fragments=2)), 2)
    trainer, x = jd.distribute(loss_fn, tx, plan_of(data=2)), np.float32([1, 3])
    state, history = trainer.init(0.0, variables={"mean": 0.0, "steps": 0}), []
    for _ in range(5):
        state, _ = trainer.step(state, x)
        history.append(state.variables["mean"].tolist())
    assert history == [[1, 3], [2, 6], [3, 9], [8, 8], [9, 11]]
    assert state.variables["steps"].tolist() == [5, 5]


def norm_loss(wrap=lambda fn: fn, *, copy=False, train=True):
    norm = nnx.BatchNorm(2, axis_name="data", use_running_average=not train, rngs=nnx.Rngs(0))
    graphdef, params, rest = nnx.split(norm, nnx.Param, ...)

    @wrap
    def loss_fn(params, x, variables):
        return nnx.merge(graphdef, params, variables, copy=copy)(x).mean()

    return loss_fn, params, rest


def linen_norm_loss():
    norm = nn.BatchNorm(False, axis_name="data")
    variables = norm.init(jax.random.key(0), np.ones((1, 2)))

    def loss_fn(params, x, variables):
        return norm.apply({"params": params, **variables}, x, mutable="batch_stats")[0].mean()

    return loss_fn, variables.pop("params"), variables


def lower(loss_fn, params, variables, plan=None):
    plan = plan or plan_of(data=4)
    trainer = jd.distribute(loss_fn, synced(SGD), plan)
    return trainer.lower(trainer.init(params, variables=variables), np.ones((8, 2)))


@pytest.mark.parametrize(
    "make",
    [lambda: norm_loss(jax.checkpoint), lambda: norm_loss(jax.jit), lambda: norm_loss(copy=True), linen_norm_loss],
    ids=["checkpoint", "jit", "copy", "linen"],
)
def test_statistics_that_the_loss_drops_are_named(make):
    with pytest.warns(UserWarning, match=r"new value for '.*mean' and '.*var', but drops it.*variables="):
        lower(*make(), plan_of(data=1))


def test_statistics_that_are_only_read_raise_no_alarm(recwarn):
    lower(*norm_loss(jax.jit, train=False))
    assert [str(warning.message) for warning in recwarn if warning.category is UserWarning] == []


def test_a_loss_for_one_size_may_count_steps_but_is_refused_where_that_leaves_a_doubt():
    def trainer_for(added, metrics=None):
        def loss_fn(w, x, variables):
            return jd.Loss(w * x.reshape(2, 2).mean(), metrics=metrics, variables=variables + added)

        return jd.distribute(loss_fn, optax.chain(jd.no_sync(), optax.sgd(1.0)), plan_of(data=2))

    def count_after_a_step(trainer):
        return trainer.variables(trainer.step(trainer.init(1.0, variables=0), np.arange(8.0))[0])

    assert count_after_a_step(trainer_for(1)) == 1
    odd = dataclasses.replace(
        trainer_for(1), loss_fn=lambda w, x, variables: jd.Loss(w * x, variables=variables + (x % 2 > 0).sum())
    )
    assert count_after_a_step(odd) == 4  # Variables that are one array have no name, but are counts all the same.
    with pytest.raises(ValueError, match="whether that counts the 4 examples or the steps"):
        count_after_a_step(trainer_for(4))
    with pytest.raises(ValueError, match="'ones' is as long as the batch, 4"):
        count_after_a_step(trainer_for(1, {"ones": jd.Sum(np.ones(4))}))
