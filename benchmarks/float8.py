"""Held-out loss in float8 and in bfloat16, on equal tokens: `python benchmarks/float8.py [--plot FILE]`.

It also trains with one scale for each tensor, which the library does not offer, to show what the scales of each row
are worth. With `--compiled`, it estimates their speed on H200s instead, which needs `jax[cuda12]`.
"""

import argparse
import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxdist as jd
from jaxdist._kernels import float8

import corpus
import learning
import llama
from timing import print_table

WIDTH, RATE, SEEDS = 128, 0.004, (0, 1, 2)  # The narrowest layers that float8 takes.
STEPS_PER_POINT = corpus.STEPS // 12
BASELINE, BY_ROW, BY_TENSOR = KINDS = "bfloat16", "float8", "float8, one scale for each tensor"


@contextlib.contextmanager
def precision_for(kind: str) -> Iterator[str]:
    by_row = float8.quantize
    quantize = (lambda x, summed: by_row(x, range(x.ndim))) if kind == BY_TENSOR else by_row
    with mock.patch.object(float8, "quantize", quantize), warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'precision="float8" asks for')
        yield BASELINE if kind == BASELINE else "float8"
    jax.clear_caches()


def curve(kind: str, seed: int) -> list[float]:
    """The held-out loss in the course of training, in the precision of the training."""
    with precision_for(kind) as precision:
        trainer = jd.distribute(learning.loss_fn, learning.inner_optimizer("adamw", RATE), precision=precision)
        state, losses = trainer.init(corpus.first_weights(seed, WIDTH)), []
        for step, batch in enumerate(corpus.batches(seed), 1):
            state, _ = trainer.step(state, batch)
            if step % STEPS_PER_POINT == 0:
                losses.append(float(trainer.evaluate(state, corpus.held_out("test"))["loss"]))
    return losses


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, (of_losses, of_gaps) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for index, (kind, losses) in enumerate(curves.items()):
        steps, gaps = STEPS_PER_POINT * np.arange(1, losses.shape[1] + 1), 100 * (losses / curves[BASELINE] - 1)
        of_losses.plot(steps, losses.mean(0), f"C{index}", label=kind)
        of_gaps.plot(steps, gaps.mean(0), f"C{index}")
        of_gaps.fill_between(steps, gaps.min(0), gaps.max(0), color=f"C{index}", alpha=0.15, linewidth=0)
    of_losses.set(xlabel="step", ylabel="held-out loss", title="The mean of three seeds")
    of_gaps.set(xlabel="step", ylabel="% above bfloat16", title="The gap, with its range over the seeds")
    of_losses.legend(frameon=False)
    figure.savefig(path, dpi=100)


def compare_losses(picture: Path | None) -> None:
    curves = {kind: np.array([curve(kind, seed) for seed in SEEDS]) for kind in KINDS}
    rows = []
    for kind, losses in curves.items():
        gaps = losses[:, -1] / curves[BASELINE][:, -1] - 1
        rows.append(
            (kind, f"{losses[:, -1].mean():.3f}", f"{gaps.mean():+.2%} ({gaps.min():+.2%} to {gaps.max():+.2%})")
        )
    print_table(f"Width {WIDTH}, jax {jax.__version__}", ["Precision", "Test loss", "Against bfloat16"], rows)
    if picture:
        plot(curves, picture)


def compare_programs() -> None:
    from absent_gpu import h200s

    plan, batch, rows = jd.fully_sharded(devices=h200s()), llama.batch(llama.NODE), []
    for kind in KINDS:
        with precision_for(kind) as precision:
            trainer = jd.distribute(llama.loss, llama.TX, plan, precision=precision)
            report = trainer.report(trainer.init(llama.weights(8, 32_768), batch=batch), batch)
        figures = 1e3 * report.seconds, report.memory_bytes / 2**30, report.bytes_per_step / 1e9
        rows.append((kind, *(f"{x:.1f}" for x in figures)))
    print_table("A quarter of Llama 3 8B on 8 H200s", ["Precision", "Estimated ms", "GiB per GPU", "GB sent"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="a file for a picture of the curves")
    parser.add_argument("--compiled", action="store_true", help="estimate the speed on H200s, and train nothing")
    arguments = parser.parse_args()
    compare_programs() if arguments.compiled else compare_losses(arguments.plot)
