"""A Linen `TrainState` loop under `pmap`. One link in its chain keeps the replicas in agreement."""

import flax.linen as nn
import jax
import numpy as np
import optax
from digits import load
from flax.training.train_state import TrainState

import jaxdist as jd


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.relu(nn.Dense(64)(images)))


def train_step(state: TrainState, images: jax.Array, labels: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: optax.Params) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn(params, images), labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main(steps: int = 200, batch: int = 128) -> None:
    (images, labels), (test_images, test_labels) = load()
    model, workers = Classifier(), jax.local_device_count()

    tx = optax.chain(jd.all_reduce(), optax.sgd(0.1, momentum=0.9))  # The only change: jd.all_reduce().
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), images[:1]), tx=tx)
    state = jax.pmap(lambda _: state)(np.arange(workers))  # a copy for each worker
    parallel_step = jax.pmap(train_step, axis_name="data")

    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        rows = rng.integers(len(images), size=batch).reshape(workers, -1)
        state, losses = parallel_step(state, images[rows], labels[rows])
        if step % 50 == 0:
            print(f"step {step}: loss {np.mean(np.asarray(losses)):.6f}")

    params = jax.tree.map(lambda x: x[0], jax.device_get(state.params))
    print(f"test accuracy: {(model.apply(params, test_images).argmax(-1) == test_labels).mean():.3f}")


if __name__ == "__main__":
    jd.simulate_devices(8)  # Remove this line to use your accelerators.
    main()
