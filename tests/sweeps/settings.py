"""Holds a program that someone else wrote to plain `jit`, under each axis and with rows that fit it badly."""

import itertools
import os
import random
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.accelerated import as_on_accelerators
from tests.losses import KEY
from tests.models import plan_of

AXES = "data", "fsdp", "model", "sequence", "accumulate"
FITS = "one row each", "fewer rows than devices", "uneven rows"
FLOATS = "float32", "bfloat16", "float16"
ROWS = dict(zip(FITS, (4, 3, 6), strict=True))  # for the four devices that share them, where a test may choose

# How many settings each program gets. With 15 it gets them all, which takes hours.
SETTINGS_EACH = int(os.environ.get("JAXDIST_SETTINGS", 1))
# Draws those settings. Unlike the seed that samples the cases, it stays, so a commit is judged on known ground.
SETTINGS_SEED = int(os.environ.get("JAXDIST_SETTINGS_SEED", 1))

# Gives the state the gradient itself, where a step would round it into the weights.
KEEP_GRADIENT = optax.chain(
    jd.all_reduce(), optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))
)


class Setting(NamedTuple):
    axis: str
    fit: str

    def __str__(self):
        return f"{self.axis}, {self.fit}"

    def trainer(self, loss_fn, rows, rules=None):
        """The rows are shared by as many devices as give this fit, or as come nearest to it."""
        most = 4 if self.axis in ("model", "sequence") else 8
        uneven = next((count for count in (4, 3, 2) if rows % count and count < rows), 5)
        devices = max(2, min(most, dict(zip(FITS, (rows, rows + 1, uneven), strict=True))[self.fit]))
        sizes = {
            "data": {"data": devices},
            "fsdp": {"fsdp": devices},
            "model": {"fsdp" if devices % 2 else "data": devices, "model": 2},
            "sequence": {"data" if devices % 2 else "fsdp": devices, "sequence": 2, "token_dim": 1},
            "accumulate": {"data": devices // 2},
        }
        plan = plan_of(**sizes[self.axis], rules=rules if self.axis == "model" else None)
        return jd.distribute(loss_fn, KEEP_GRADIENT, plan, accumulate=2 if self.axis == "accumulate" else 1)


def settings_for(name, axes=AXES):
    """Drawn by the seed. Each axis comes once before any comes again."""
    rng = random.Random(f"{SETTINGS_SEED} {name}")
    axes, fits = rng.sample(axes, len(axes)), rng.sample(FITS, len(FITS))
    turns = itertools.product(range(len(FITS)), enumerate(axes))
    return [Setting(axis, fits[(turn + i) % len(FITS)]) for turn, (i, axis) in turns][:SETTINGS_EACH]


def cases(names, dtypes=FLOATS):
    """Each program in each type, with its settings."""
    pairs = itertools.product(names, dtypes)
    found = [(name, dtype, setting) for name, dtype in pairs for setting in settings_for(f"{name} {dtype}")]
    return pytest.mark.parametrize(("name", "dtype", "setting"), found, ids=str)


def under_jit(loss_fn, params, batch, variables=None):
    """The loss, its metrics, the gradient and the new variables."""

    def loss(params, batch, variables):
        out = loss_fn(params, batch, variables=variables, key=KEY)
        return out.value, {"metrics": {"loss": out.value, **(out.metrics or {})}, "variables": out.variables}

    grads, results = jax.jit(jax.grad(loss, has_aux=True))(params, batch, variables)
    return jax.device_get(results | {"grads": grads})


def under(trainer, params, batch, variables=None, frozen=None):
    """The same from one step, or None if a forced cut is refused with its line. It has all the rewrites."""
    with warnings.catch_warnings(), as_on_accelerators():
        warnings.filterwarnings("ignore", "The sequence is gathered")
        try:
            state, metrics = trainer.step(trainer.init(params, variables=variables, frozen=frozen, batch=batch), batch)
        except ValueError as error:
            if trainer.accumulate == 1 or "must be cut for accumulate=2" not in str(error):
                raise
            return None
    del metrics["weight"]
    return jax.device_get({"metrics": metrics, "variables": state.variables, "grads": state.opt_state[1]})


def errors(found, expected):
    """For each leaf, its largest error as a share of the size of its kind. Infinities under `jit` are left out."""
    by_name = {}
    for kind in expected:
        pairs = zip(jax.tree.leaves_with_path(found[kind]), jax.tree.leaves(expected[kind]), strict=True)
        pairs = [(path, np.asarray(x, complex), np.asarray(y, complex)) for (path, x), y in pairs]
        size = max((np.abs(y[np.isfinite(y)]).max(initial=0) for _, _, y in pairs), default=0)
        for path, x, y in pairs:
            error = np.nan_to_num(np.abs(x - y)[np.isfinite(y)], nan=np.inf).max(initial=0)
            by_name[kind + jax.tree_util.keystr(path)] = error / max(size, 1.0 if kind == "metrics" else 1e-2)
    return by_name


def assert_like_jit(build, dtype, setting, *, may_be_refused=False):
    """`build(dtype, rows)` gives a loss, its parameters, its batch and its variables.

    On a CPU, `jit` itself adds up some gradients in a half type. So where the two differ by more than a few roundings,
    both are judged against float32, and the step must be about as near to it as `jit` is.
    """
    rows = ROWS[setting.fit]
    loss_fn, *arguments = build(jnp.dtype(dtype), rows)
    expected, found = under_jit(loss_fn, *arguments), under(setting.trainer(loss_fn, rows), *arguments)
    if found is None:
        assert may_be_refused
        return
    tolerance = max(1e-4, 2 * float(jnp.finfo(dtype).eps))
    wrong = {name: error for name, error in errors(found, expected).items() if error > tolerance}
    if wrong and dtype != "float32":
        wide_fn, *wide_arguments = build(jnp.dtype("float32"), rows)
        same_numbers = jax.tree.map(lambda x, wide: np.asarray(x, wide.dtype), arguments, wide_arguments)
        exact = under_jit(wide_fn, *same_numbers)
        allowed = tolerance + 2 * max(errors(expected, exact).values())
        wrong = {name: error for name, error in errors(found, exact).items() if name in wrong and error > allowed}
    assert not wrong, wrong


def assert_drawn_clients_like_real_devices(loss_fn, params, batch, variables=None, **options):
    """Six of eight clients are drawn. On two devices, each takes its own through a `vmap` in a loop."""
    tx = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.federated(fraction=0.8), every=2))

    def change(plan):
        trainer = jd.distribute(loss_fn, tx, plan, **options)
        with as_on_accelerators():
            state, metrics = trainer.step(trainer.init(params, variables=variables, batch=batch), batch)
        return {"metrics": metrics, "changes": optax.tree.sub(jax.device_get(state.params), params)}

    found = errors(change(plan_of(data=2, replicas=8)), change(plan_of(data=8)))
    assert max(found.values()) < 1e-4, found


def weighed(y, seed=0):
    """A sum in which each entry counts differently, so that a misplaced one shows."""
    weights = np.random.default_rng(seed).normal(size=y.shape).astype(np.float32)
    return (y.astype("float32") * weights).sum() / np.sqrt(max(y.size, 1))
