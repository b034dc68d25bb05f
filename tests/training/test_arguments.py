"""A call uses its arguments as they were when it was made."""

import collections
import dataclasses
import functools
import logging
import types

import flax.linen as nn
import flax.struct
import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._common.signatures import Signature
from tests.models import plan_of, synced

TX = synced(optax.sgd(1.0))


def aligned(shape, value):
    """An array that host devices would take without a copy."""
    size = np.prod(shape)
    buffer = np.empty(size + 16, np.float32)
    x = buffer[-buffer.ctypes.data % 64 // 4 :][:size].reshape(shape)
    x[...] = value
    return x


@pytest.mark.parametrize("data", [1, 2])
def test_arrays_may_be_reused_as_soon_as_a_call_returns(data):
    plan = plan_of(data=data)
    trainer = jd.distribute(lambda w, x, context: (w * x).mean() * context.mean(), TX, plan)
    params, batch, context = aligned([16], 0), aligned([2**14, 16], 0), aligned([16], 0)
    state = trainer.init(params)
    params[...] = np.nan
    for step in range(1, 13):
        batch[...] = context[...] = step
        state, _ = trainer.step(state, batch, context=context)
    batch[...] = np.nan
    np.testing.assert_allclose(state.params, -sum(step**2 for step in range(1, 13)) / 16, rtol=1e-4)


def test_what_a_plan_has_placed_does_not_follow_its_source():
    plan, source = plan_of(data=1), aligned([16], 1)
    placed = plan.shard(source), plan.shard_batch(source)
    source[...] = 2
    assert [x.tolist() for x in placed] == [[1] * 16] * 2


class Settings:
    def __init__(self):
        self.nested = {"scales": np.ones(1), "owner": self}

    def scale(self):
        return float(self.nested["scales"][0])


@dataclasses.dataclass(eq=False, slots=True)
class Slotted:
    settings: Settings

    def __call__(self):
        return self.settings.scale()


@pytest.mark.parametrize("wrap", [lambda s: s.scale, Slotted, lambda s: functools.partial(Settings.scale, s)])
def test_a_constant_that_was_changed_is_read_again(wrap):
    traces = []

    def loss_fn(w, x, context):
        traces.append(None)
        return context() * w * x

    settings, trainer, x = Settings(), jd.distribute(loss_fn, TX, plan_of(data=1)), np.ones(2)
    context = wrap(settings)
    state, _ = trainer.step(trainer.init(0.0), x, context=context)
    settings.nested["scales"][0] = 10
    state, _ = trainer.step(state, x, context=context)
    assert (state.params, trainer.evaluate(state, x, context=context)["loss"]) == (-11, -110)
    count = len(traces)
    trainer.step(state, x, context=context)
    assert len(traces) == count


class Holder:
    settings: object = flax.struct.field(pytree_node=False)


class Plain:
    rate = 1


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (slice(1), lambda x: setattr(x, "part", slice(2))),
        (np.dtype("int8"), lambda x: setattr(x, "part", np.dtype("int16"))),
        (lambda: 1, lambda x: setattr(x, "part", lambda: 2)),
        (collections.deque([1]), lambda x: x.part.append(2)),
        (types.SimpleNamespace(rate=1), lambda x: setattr(x.part, "rate", 2)),
        (type("Config", (), {"rate": 1}), lambda x: setattr(x.part, "rate", 2)),
    ],
)
def test_any_change_to_a_constant_shows(before, change):
    constant = Plain()
    constant.part = before
    signature = Signature.of(constant)
    change(constant)
    assert Signature.of(constant) != signature


def test_a_change_to_a_static_field_shows():
    constant = Plain()
    context = {"fn": jax.tree_util.Partial(print), "state": flax.struct.dataclass(Holder)(constant)}
    signature = Signature.of(context)
    assert Signature.of(context) == signature
    constant.rate = 2
    assert Signature.of(context) != signature


def test_what_has_not_changed_needs_no_new_program():
    assert Signature.of(nn.Dense(3)) == Signature.of(nn.Dense(3))
    constant = last = Plain()
    for _ in range(1000):
        last.next = last = Plain()
    constant.logger = logging.getLogger("first")
    signature = Signature.of(constant)
    logging.getLogger("second")
    assert Signature.of(constant) == signature


@pytest.mark.parametrize("where", ["batch", "context", "variables"])
def test_an_integer_that_would_wrap_around_is_named(where):
    given = {"batch": np.ones(2), "context": None, "variables": None} | {where: np.array([1, 3 * 10**9])}
    trainer = jd.distribute(lambda w, x: w * x, TX, plan_of(data=2))
    with pytest.warns(UserWarning, match=r"int64 input of shape \(2,\) holds a number of 32 bits.*jax_enable_x64"):
        trainer.step(trainer.init(0.0, variables=given["variables"]), given["batch"], context=given["context"])
