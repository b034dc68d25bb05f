"""Strategies for `average_parameters`.

All are one mechanism: a weighted or trimmed mean of the workers' parameters, then an optax step on `global - mean`.
Under every one, a worker that is not `participating`, or has seen no data since the last round, has no say.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist._collectives.trimmed import MEDIAN
from jaxdist._common.checks import check_count, check_fraction, check_instance, check_number, check_positive

__all__ = [
    "Round",
    "Strategy",
    "arithmetic",
    "diloco",
    "ema",
    "federated",
    "median",
    "momentum",
    "outer",
    "trimmed_mean",
    "weighted_by_data",
    "weighted_by_time",
]


class Round(NamedTuple):
    """What one worker knows at a round.

    Attributes:
        step: The number of `update` calls so far, the same on all workers.
        worker: This worker's index.
        workers: Their number.
        data: This worker's sum of `batch_weight` since the last round.
        time: Its sum of `compute_time`, or None if `update` was given none.
    """

    step: jax.Array
    worker: jax.Array
    workers: int
    data: jax.Array
    time: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Strategy:
    """How workers are weighted, and how the global model moves toward their mean.

    Attributes:
        weight: A worker's weight, from its `Round`.
        optimizer: Steps the global model, with `global - mean` as the gradient. The default lands on the mean.
        trim: If given, the mean leaves out this fraction of the workers at each end, as `trimmed_mean` does.

    Example:
        >>> tempered = jd.averaging.Strategy(weight=lambda this: jnp.sqrt(this.data))
        >>> tx = optax.chain(optax.sgd(0.1), jd.average_parameters(tempered, every=8))
    """

    weight: Callable[[Round], Any] = lambda this: 1.0
    optimizer: optax.GradientTransformation = dataclasses.field(default_factory=lambda: optax.sgd(1.0))
    trim: float | None = None

    def __post_init__(self) -> None:
        if self.trim is not None:
            check_number("trim", self.trim, lambda x: 0 <= x <= MEDIAN, "between 0 and 0.5")


@dataclasses.dataclass(frozen=True)
class Draw:
    """The weight of `federated`: that of `by_data` for a seeded draw of the workers, and 0 for the others."""

    fraction: float
    seed: int
    by_data: Any

    def members(self, step: jax.Array, workers: int) -> jax.Array:
        """For each worker, whether it is drawn for the round at this step."""
        order = jax.random.permutation(jax.random.fold_in(jax.random.key(self.seed), step), workers)
        return order < jnp.maximum(1, jnp.round(self.fraction * workers))

    def __call__(self, this: Round) -> jax.Array:
        return jnp.where(self.members(this.step, this.workers)[this.worker], self.by_data(this), 0)


def arithmetic() -> Strategy:
    """The plain mean: local SGD (Stich, 2019).

    Returns:
        A strategy for `average_parameters`.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.arithmetic()))
        >>> trainer = jd.distribute(lambda w, x: w * x, tx, jd.data_parallel(devices=jax.devices()[:2]))
        >>> float(trainer.params(trainer.step(trainer.init(0.0), jnp.array([-2.0, -6.0]))[0]))
        4.0
    """
    return Strategy()


def weighted_by_data(sizes: Sequence[float] | None = None) -> Strategy:
    """The mean in which each worker counts by its data.

    Args:
        sizes: One number for each worker. By default, its sum of `batch_weight` since the last round.

    Returns:
        A strategy for `average_parameters`.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.weighted_by_data([3, 1])))
        >>> trainer = jd.distribute(lambda w, x: w * x, tx, jd.data_parallel(devices=jax.devices()[:2]))
        >>> float(trainer.params(trainer.step(trainer.init(0.0), jnp.array([-2.0, -6.0]))[0]))
        3.0
    """
    if sizes is None:
        return Strategy(lambda this: this.data)
    table = np.asarray(sizes, float)
    if table.ndim != 1 or not (np.isfinite(table) & (table >= 0)).all():
        raise ValueError(f"sizes={sizes!r} must be a list with one finite, non-negative number per worker.")

    def weight(this: Round) -> jax.Array:
        if len(table) != this.workers:
            raise ValueError(f"sizes has {len(table)} entries, but must have one for each of {this.workers} workers.")
        return jnp.asarray(table)[this.worker]

    return Strategy(weight)


def weighted_by_time() -> Strategy:
    """The mean weighted by the sum of `compute_time` since the last round: who computed for longer counts for more.

    Returns:
        A strategy for `average_parameters`.
    """

    def weight(this: Round) -> jax.Array:
        if this.time is None:
            raise ValueError(
                "weighted_by_time needs each worker's compute_time, in seconds. Call tx.update(..., compute_time=t), "
                'or trainer.step(..., per_replica={"compute_time": times}).'
            )
        return this.time

    return Strategy(weight)


def federated(sizes: Sequence[float] | None = None, *, fraction: float = 1.0, seed: int = 0) -> Strategy:
    """FedAvg (McMahan et al., 2017): `weighted_by_data` among `round(fraction * workers)` workers, at least one.

    Each round has its own draw, on which all workers agree. The others add nothing and receive the new model. If the
    inner optimizer has no state of its own on each worker, the trainer does not compute their gradients.

    Args:
        sizes: As for `weighted_by_data`.
        fraction: The share of the workers that take part in a round.
        seed: Of the draws.

    Returns:
        A strategy for `average_parameters`.
    """
    check_fraction("fraction", fraction)
    check_count("seed", seed, least=0)
    return Strategy(Draw(fraction, seed, weighted_by_data(sizes).weight))


def median(*, weights: Strategy = arithmetic()) -> Strategy:
    """For each value, the median over the workers that take part (Yin et al., 2018). A NaN is left out.

    Args:
        weights: A strategy, such as `federated`, whose weights say who takes part. Their sizes do not matter.

    Returns:
        A strategy for `average_parameters`.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.median()))
        >>> trainer = jd.distribute(lambda w, x: w * x, tx, jd.data_parallel(devices=jax.devices()[:4]))
        >>> float(trainer.params(trainer.step(trainer.init(0.0), jnp.array([-2.0, -3.0, -1e9, jnp.nan]))[0]))
        3.0
    """
    check_instance("weights", weights, Strategy, "jaxdist.averaging.federated(fraction=0.1)")
    return dataclasses.replace(weights, trim=MEDIAN)


def trimmed_mean(fraction: float, *, weights: Strategy = arithmetic()) -> Strategy:
    """For each value, the mean without the largest and the smallest (Yin et al., 2018). A NaN is left out.

    Args:
        fraction: Of the n numbers that the workers send for a value, `int(fraction * n)` are left out at each end.
        weights: As for `median`.

    Returns:
        A strategy for `average_parameters`.
    """
    check_number("fraction", fraction, lambda x: 0 <= x < MEDIAN, "at least 0 and below 0.5. For half, use median()")
    return dataclasses.replace(median(weights=weights), trim=float(fraction))


def outer(optimizer: optax.GradientTransformation, *, weights: Strategy = arithmetic()) -> Strategy:
    """Any optimizer's step on `global - mean`: FedAdam, FedYogi (Reddi et al., 2021).

    Args:
        optimizer: Steps the global model, with `global - mean` as its gradient.
        weights: The strategy that makes the mean, such as `weighted_by_data()` or `median()`.

    Returns:
        A strategy for `average_parameters`.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.outer(optax.sgd(0.5))))
        >>> trainer = jd.distribute(lambda w, x: w * x, tx, jd.data_parallel(devices=jax.devices()[:2]))
        >>> float(trainer.params(trainer.step(trainer.init(0.0), jnp.array([-2.0, -6.0]))[0]))
        2.0
    """
    check_instance("optimizer", optimizer, optax.GradientTransformation, "optax.adam(1e-2)")
    check_instance("weights", weights, Strategy, "jaxdist.averaging.weighted_by_data()")
    return dataclasses.replace(weights, optimizer=optimizer)


def momentum(momentum: float = 0.9) -> Strategy:
    """`v = momentum * v + (global - mean)`, then `global - v`: FedAvgM (Hsu et al., 2019), SlowMo.

    Args:
        momentum: The share of `v` that is kept from one round to the next.

    Returns:
        A strategy for `average_parameters`.
    """
    _check_decay("momentum", momentum)
    return outer(optax.sgd(1.0, momentum))


def ema(decay: float = 0.9) -> Strategy:
    """`decay * global + (1 - decay) * mean`.

    Args:
        decay: The share of the old global model that a round keeps.

    Returns:
        A strategy for `average_parameters`.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.ema(0.75)))
        >>> trainer = jd.distribute(lambda w, x: w * x, tx, jd.data_parallel(devices=jax.devices()[:2]))
        >>> float(trainer.params(trainer.step(trainer.init(0.0), jnp.array([-2.0, -6.0]))[0]))
        1.0
    """
    _check_decay("decay", decay)
    return outer(optax.sgd(1 - decay))


def diloco(learning_rate: float = 0.7, momentum: float = 0.9) -> Strategy:
    """DiLoCo (Douillard et al., 2023): a step of SGD with Nesterov momentum on `global - mean`.

    Args:
        learning_rate: The outer rate, or a schedule over the rounds.
        momentum: The outer momentum.

    Returns:
        A strategy for `average_parameters`.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters(jd.averaging.diloco(0.5, 0.5)))
        >>> trainer = jd.distribute(lambda w, x: w * x, tx, jd.data_parallel(devices=jax.devices()[:2]))
        >>> float(trainer.params(trainer.step(trainer.init(0.0), jnp.array([-2.0, -6.0]))[0]))
        3.0
    """
    if not callable(learning_rate):
        check_positive("learning_rate", learning_rate)
    _check_decay("momentum", momentum)
    return outer(optax.sgd(learning_rate, momentum, nesterov=True))


def _check_decay(name: str, value: float) -> None:
    check_number(name, value, lambda x: 0 <= x < 1, "at least 0 and below 1")
