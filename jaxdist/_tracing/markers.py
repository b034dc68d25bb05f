"""Marks all that counts examples in the trace of a loss.

The loss is traced on a batch whose length is a multiple of a prime that occurs nowhere else in it. Every dim that
counts examples is then a multiple of that prime, however it was merged or split, and even after an unknown operation.
In the same way, the number of rows stands out among the constants, which is what tells `x.mean()` from `x.sum()`.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdist._common.trees import is_key
from jaxdist._tracing.jaxprs import Jaxpr, equations, shape_of


@dataclasses.dataclass(frozen=True)
class Markers:
    """The primes that mark the sizes in a second trace of a loss.

    Attributes:
        rows: The factor by which that trace has more rows than the first.
        replicas: The size that it is told the replicas' axis has.
        real_replicas: The size that this axis had in the first.
        numbers: The constants of the first trace, by which those of the second are known.
    """

    rows: int
    replicas: int
    real_replicas: int
    numbers: frozenset[float]

    def counts_examples(self, size: int) -> bool:
        return size > 0 and size % self.rows == 0

    def powers(self, number: float) -> tuple[int, int] | None:
        """By which powers of the rows and of the replicas a constant has grown since the first trace, if it is so."""
        if number in self.numbers or number == self.replicas:
            return 0, 0
        for replicas, rows in itertools.product((0, 1, -1), (1, -1, 2, -2, 0)):
            before = number / self.rows**rows * (self.real_replicas / self.replicas) ** replicas
            if any(math.isclose(before, known, rel_tol=1e-5) for known in self.numbers):
                return rows, replicas
        return None


def choose_markers(jaxpr: Jaxpr, sizes: Sequence[int], replicas: int) -> Markers:
    """Primes that divide none of `sizes`, and no size or constant in `jaxpr`."""
    atoms = [var for eqn in equations(jaxpr) for var in (*eqn.invars, *eqn.outvars)] + jaxpr.jaxpr.outvars
    scalars = [var.val for var in atoms if isinstance(var, core.Literal)] + list(jaxpr.consts)
    numbers = {magnitude for x in scalars if (magnitude := magnitude_of(x))}
    taken = {*sizes, *(size for var in atoms for size in shape_of(var))}
    taken |= {round(x) for number in numbers for x in (number, 1 / number) if 1 < x < 2**40}
    free = (prime for prime in _primes() if all(size % prime for size in taken if size))
    return Markers(next(free), next(free), replicas, frozenset(numbers))


def magnitude_of(value: Any) -> float | None:
    """The absolute value of a finite number, or None for anything else."""
    is_number = isinstance(value, int | float) or (
        hasattr(value, "dtype") and value.dtype != jax.float0 and not is_key(value)
    )
    if not is_number or np.ndim(value) or isinstance(value, jax.core.Tracer):
        return None
    magnitude = abs(complex(np.asarray(value)))
    return magnitude if math.isfinite(magnitude) else None


def _primes() -> Iterator[int]:
    """From 7 on: the smaller ones are in too many models to be worth a try."""
    return (n for n in itertools.count(7) if all(n % factor for factor in range(2, n)))
