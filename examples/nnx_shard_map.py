"""An NNX loop under `shard_map`. One link in its chain keeps the replicas in agreement."""

import jax
import numpy as np
import optax
from digits import load
from flax import nnx

import jaxdist as jd


def train_step(model: nnx.Module, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> jax.Array:
    graph, params = nnx.split(model)

    def loss_fn(params: nnx.State) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(images), labels).mean()

    # Under shard_map, nnx.value_and_grad would give the sum of all workers' gradients, not this worker's own.
    loss, grads = jd.value_and_grad(loss_fn)(params)
    optimizer.update(model, grads)
    return jax.lax.pmean(loss, "data")


def main(steps: int = 200, batch: int = 128) -> None:
    (images, labels), (test_images, test_labels) = load()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))

    tx = optax.chain(jd.all_reduce(), optax.sgd(0.1, momentum=0.9))  # The new link: jd.all_reduce().
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    mesh, whole, split = jax.sharding.Mesh(jax.devices(), ("data",)), jax.P(), jax.P("data")
    parallel_step = nnx.jit(
        nnx.shard_map(train_step, mesh=mesh, in_specs=(whole, whole, split, split), out_specs=whole)
    )

    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        rows = rng.integers(len(images), size=batch)
        loss = parallel_step(model, optimizer, images[rows], labels[rows])
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.6f}")

    print(f"test accuracy: {(model(test_images).argmax(-1) == test_labels).mean():.3f}")


if __name__ == "__main__":
    jd.simulate_devices(8)  # Remove this line to use your accelerators.
    main()
