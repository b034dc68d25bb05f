"""Timing contenders in turns, so that a busy moment hits all of them alike."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Timer = Callable[[int], float]  # takes that many steps, and returns the seconds for each


class Loop:
    """A `step(state, batch) -> (state, loss)` as a `Timer`. Its first step includes tracing and compiling."""

    def __init__(self, step: Callable[[Any, Any], tuple[Any, Any]], state: Any, batch: Any) -> None:
        self.step, self.state, self.batch = step, state, batch
        self.first_step = self(1)

    def __call__(self, steps: int) -> float:
        import jax

        start = time.perf_counter()
        for _ in range(steps):
            self.state, self.out = self.step(self.state, self.batch)
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) / steps

    @property
    def loss(self) -> float:
        return float(np.mean(self.out["loss"] if isinstance(self.out, dict) else self.out))


def alternate(timers: Mapping[str, Timer], rounds: int, steps: int) -> dict[str, np.ndarray]:
    """Each timer's seconds per step in each round, after one round of warm-up."""
    times = np.array([[timer(steps) for timer in timers.values()] for _ in range(rounds + 1)])
    return dict(zip(timers, times[1:].T, strict=True))


def spread(seconds: np.ndarray) -> str:
    """The median in milliseconds, and half the distance between the quartiles."""
    low, median, high = np.percentile(1000 * seconds, [25, 50, 75])
    return f"{median:.1f} ± {(high - low) / 2:.1f}"


def ratio(seconds: np.ndarray, reference: np.ndarray) -> str:
    return f"{np.median(seconds / reference):.2f}"


def require_agreement(losses: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    if not np.allclose(list(losses.values()), next(iter(losses.values())), rtol=tolerance):
        raise SystemExit(f"The contenders do not train the same model; their losses are {losses}.")


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    lines = [list(header), *map(list, rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
