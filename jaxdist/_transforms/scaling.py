"""Raising the learning rate with the number of workers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import AxisName, as_axes, worker_count
from jaxdist._common.checks import check_choice, check_count, check_positive
from jaxdist._common.traits import Traits
from jaxdist._common.trees import dtype_of, is_inexact, upcast

_EXPONENTS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}


class ScaleByWorkersState(NamedTuple):
    calls: jax.Array

    def distributed_traits(self) -> Traits:
        return Traits(scales_with_workers=True)


def scale_by_workers(
    rule: str | float, *, axis_name: AxisName = "data", num_workers: int | None = None, warmup_steps: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by a factor that grows with the number of workers n (Goyal et al., 2017).

    Put it after the optimizer: before it, Adam would divide the factor out again.

    Args:
        rule: `"linear"` (n), `"sqrt"`, `"none"`, or the factor itself.
        axis_name: The axis whose size is n.
        num_workers: n itself. Give it to count `fsdp` too, which splits the batch but is no axis of the chain.
        warmup_steps: The factor rises linearly from 1 over this many steps.

    Returns:
        A transformation whose state counts its calls.

    Example:
        >>> tx = jd.scale_by_workers("sqrt", num_workers=16)
        >>> float(tx.update(0.5, tx.init(0.0))[0])
        2.0
    """
    axes = as_axes(axis_name)
    _check(rule, 1 if num_workers is None else num_workers, warmup_steps)

    def update(
        updates: ArrayTree, state: ScaleByWorkersState, params: ArrayTree = None, **extra: Any
    ) -> tuple[ArrayTree, ScaleByWorkersState]:
        workers = worker_count(axes) if num_workers is None else num_workers
        factor = _factor(rule, workers, warmup_steps, state.calls)
        updates = jax.tree.map(lambda x: (upcast(x) * factor).astype(dtype_of(x)) if is_inexact(x) else x, updates)
        return updates, ScaleByWorkersState(optax.safe_increment(state.calls))

    return optax.GradientTransformationExtraArgs(lambda params: ScaleByWorkersState(jnp.zeros((), jnp.int32)), update)


def scale_learning_rate(
    learning_rate: float | optax.Schedule, rule: str | float, num_workers: int, *, warmup_steps: int = 0
) -> optax.Schedule:
    """The rule of `scale_by_workers` as an optax schedule, on top of a rate or of another schedule.

    Args:
        learning_rate: The rate for one worker, or its schedule.
        rule, num_workers, warmup_steps: As for `scale_by_workers`.

    Returns:
        A function from the step to the rate.

    Example:
        >>> rate = jd.scale_learning_rate(0.1, "linear", 32, warmup_steps=10)
        >>> [round(float(rate(step)), 2) for step in (0, 5, 10, 20)]
        [0.1, 1.65, 3.2, 3.2]
    """
    _check(rule, num_workers, warmup_steps)
    base = learning_rate if callable(learning_rate) else optax.constant_schedule(learning_rate)
    return lambda step: base(step) * _factor(rule, num_workers, warmup_steps, step)


def _factor(rule: str | float, workers: int, warmup_steps: int, step: Any) -> jax.Array:
    full = workers ** _EXPONENTS[rule] if isinstance(rule, str) else rule
    progress = jnp.asarray(step, float) / jnp.maximum(warmup_steps, 1)
    return jnp.where(step < warmup_steps, 1 + (full - 1) * progress, full)


def _check(rule: str | float, num_workers: int, warmup_steps: int) -> None:
    if isinstance(rule, str):
        check_choice("rule", rule, tuple(_EXPONENTS))
    else:
        check_positive("rule", rule)
    check_count("num_workers", num_workers)
    check_count("warmup_steps", warmup_steps, least=0)
