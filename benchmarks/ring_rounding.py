"""Emulates the sum of bfloat16 gradients around a ring of devices, to find the size from which float32 is needed.

    python benchmarks/ring_rounding.py

A small transformer first learns from Python's standard library for a while. Then each emulated device takes the
gradient of its own rows under `precision="bfloat16"`. A ring adds these one after another, and rounds after each. An
error is the distance from the float32 gradient of the layers' matrices, relative to its norm.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

import corpus
from data import Tree

SIZES, ROWS_EACH, STEPS = (8, 16, 32, 64, 128, 512), 4, (50, 500)


def loss(params: Tree, rows: jax.Array) -> jax.Array:
    x = params["bytes"][rows[:, :-1]] + params["positions"]
    for layer in params["blocks"]:
        heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3, 4, -1)
        x += jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return optax.softmax_cross_entropy_with_integer_labels(jax.nn.standardize(x) @ params["head"], rows[:, 1:]).mean()


def gradients(trainer: jd.Trainer, params: Tree, batches: np.ndarray) -> np.ndarray:
    """`[devices, entries]`, from a trainer whose optimizer keeps the gradient as its state."""
    state, rows = trainer.init(params), []
    for batch in batches:
        state, _ = trainer.step(state, batch)
        rows.append(np.concatenate([np.ravel(x) for x in jax.tree.leaves(state.opt_state["blocks"])]))
    return np.stack(rows)


def around_a_ring(terms: np.ndarray) -> np.ndarray:
    total = terms[0].astype(jnp.bfloat16)
    for term in terms[1:]:
        total = (total.astype(np.float32) + term).astype(jnp.bfloat16)
    return total.astype(np.float32)


def main() -> None:
    plan = jd.data_parallel(devices=jax.devices()[:1])
    keep = optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (optax.tree.zeros_like(grads), grads))
    exact, rounded = (jd.distribute(loss, keep, plan, precision=precision) for precision in (None, "bfloat16"))
    learner = jd.distribute(loss, optax.adam(3e-3), plan)
    state, batches = learner.init(corpus.first_weights(0)), corpus.batches(0)
    shares = corpus.held_out("test")[: max(SIZES) * ROWS_EACH].reshape(max(SIZES), ROWS_EACH, -1)
    print("steps  devices  summed in float32  in bfloat16  ratio")
    for steps in STEPS:
        for batch in itertools.islice(batches, steps - int(state.step)):
            state, _ = learner.step(state, batch)
        wide, half = (gradients(trainer, jax.device_get(state.params), shares) for trainer in (exact, rounded))
        for size in SIZES:
            true = wide[:size].sum(0, np.float64)
            sums = half[:size].sum(0).astype(jnp.bfloat16).astype(np.float32), around_a_ring(half[:size])
            own, ring = (np.linalg.norm(total - true) / np.linalg.norm(true) for total in sums)
            print(f"{steps:5}  {size:7}  {own:17.2%}  {ring:11.2%}  {ring / own:5.2f}")


if __name__ == "__main__":
    main()
