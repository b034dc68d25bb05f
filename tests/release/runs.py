"""Runs that a release interrupted. Its checkpoints of them are in the folder named after it.

To add a release, run `python -m tests.release.runs` with that release installed. Never write a folder again.
"""

import importlib.metadata
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

STEPS = 7


class Run(NamedTuple):
    tx: optax.GradientTransformation
    mesh: dict[str, int]
    saved_at: int
    precision: str | None = None
    pad_layers: bool = False
    replicas: int | None = None
    since: str = "0.1.0"

    def start(self):
        devices = jax.devices()[: np.prod(list(self.mesh.values()))]
        plan = jd.hybrid_parallel(**self.mesh, pad_layers=self.pad_layers, replicas=self.replicas, devices=devices)
        trainer = jd.distribute(LOSS, self.tx, plan, precision=self.precision)
        params = {"head": numbers(0, 8, 8) / 3, "blocks": numbers(1, 3, 8, 8) / 3}
        return trainer, trainer.init(params, variables={"gain": np.float32(0.5)}, key=jax.random.key(7))


def numbers(seed, *shape):
    """Unlike a random generator's, these cannot change with NumPy's version."""
    return np.sin((seed + 1) * np.arange(1, np.prod(shape) + 1) ** 2).reshape(shape).astype(np.float32)


def head(params, h, batch, variables):
    return jd.Loss(variables["gain"] * ((h @ params["head"] - batch["y"]) ** 2).mean(-1), batch["tokens"])


LOSS = jd.staged_loss(lambda params, batch: batch["x"], lambda w, h: h + jnp.tanh(h @ w), head)
SGD = optax.sgd(0.1, momentum=0.9)
DILOCO = jd.average_parameters(jd.averaging.diloco(), every=4, fragments=2, compress=jd.compression.int8())
FOUR_BITS = jd.average_parameters(jd.averaging.diloco(0.8, 0.7), every=4, compress=jd.compression.quantized(4))
OVERLAPPED_MEDIAN = jd.average_parameters(
    jd.averaging.outer(optax.sgd(0.7, 0.5), weights=jd.averaging.median()), every=3, overlap=True
)
RUNS = {
    "diloco_in_mid_period": Run(optax.chain(SGD, DILOCO), {"data": 2}, saved_at=5),
    "float16_in_a_window": Run(jd.accumulate(optax.chain(jd.all_reduce(), SGD), 3), {"data": 2}, 4, "float16"),
    "uneven_stages": Run(optax.chain(jd.all_reduce(), optax.adam(0.01)), {"data": 2, "stage": 2}, saved_at=2),
    "padded_stages": Run(optax.chain(jd.all_reduce(), SGD), {"stage": 2}, 2, pad_layers=True, since="0.2.0"),
    "four_bits_in_mid_period": Run(optax.chain(SGD, FOUR_BITS), {"data": 2}, saved_at=5, since="0.2.0"),
    "overlapped_median": Run(optax.chain(SGD, OVERLAPPED_MEDIAN), {"data": 2}, saved_at=5, replicas=4, since="0.4.0"),
}


def advance(trainer, state, until):
    for step in range(int(state.step), until):
        batch = {"x": numbers(2 + step, 8, 8), "y": numbers(20 + step, 8, 8), "tokens": 1 + (np.arange(8) + step) % 5}
        state, _ = trainer.step(state, batch)
    return state


def contents(state):
    """Every number in a state, by path, as JSON holds it."""

    def numbers_of(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): np.asarray(numbers_of(x)).tolist() for path, x in leaves}


if __name__ == "__main__":
    jd.simulate_devices(4)
    for name, run in RUNS.items():
        folder = Path(__file__).with_name(importlib.metadata.version("jaxdist")) / name
        trainer, state = run.start()
        state = advance(trainer, state, run.saved_at)
        with jd.Checkpointer(folder) as checkpointer:
            checkpointer.save(state)
        expected = {"saved": contents(state), "last": contents(trainer.params(advance(trainer, state, STEPS)))}
        (folder.parent / f"{name}.json").write_text(json.dumps(expected) + "\n")
        for marker in folder.rglob("commit_success.txt"):
            marker.write_text("")  # Orbax notes the absolute path there.
