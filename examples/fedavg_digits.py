"""FedAvg (McMahan et al., 2017) over 100 clients on 4 devices. Each client has only a few kinds of digit.

Then a fifth of the clients send garbage. The mean learns nothing any more, while the median goes on.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from digits import Examples, load

import jaxdist as jd

CLIENTS, FRACTION, LOCAL_STEPS, BATCH = 100, 0.3, 5, 16

model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])


def loss_fn(params: optax.Params, batch: Examples) -> jd.Loss:
    images, labels = batch
    logits = model.apply(params, images)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jd.Loss(losses, metrics={"accuracy": logits.argmax(-1) == labels})


def deal(labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Each client's rows: four runs, of uneven length, from the rows sorted by label."""
    cuts = np.sort(rng.choice(np.arange(1, len(labels)), 4 * CLIENTS - 1, replace=False))
    runs = np.split(np.argsort(labels, kind="stable"), cuts)
    return [np.concatenate([runs[i] for i in own]) for own in rng.permutation(len(runs)).reshape(CLIENTS, 4)]


def garbage_from(share: float) -> optax.GradientTransformation:
    """Has this share of the clients take large steps in the wrong direction."""

    def update(updates: optax.Updates, _: optax.Params | None) -> optax.Updates:
        is_faulty = jax.lax.axis_index("data") < share * CLIENTS
        return optax.tree.scale(jnp.where(is_faulty, -10.0, 1.0), updates)

    return optax.stateless(update)


def train(name: str, strategy: jd.averaging.Strategy, faulty: float, clients: list[np.ndarray], rounds: int) -> None:
    (images, labels), test = load()
    tx = optax.chain(optax.sgd(0.2), garbage_from(faulty), jd.average_parameters(strategy, every=LOCAL_STEPS))
    trainer = jd.distribute(loss_fn, tx, jd.data_parallel(replicas=CLIENTS))
    state, rng = trainer.init(model.init(jax.random.key(0), images[:1])), np.random.default_rng(1)

    print(name)
    for done in range(1, rounds + 1):
        for _ in range(LOCAL_STEPS):
            # Replica i gets the i-th slice of a batch, so each client sees its own images alone.
            rows = np.concatenate([rng.choice(own, BATCH) for own in clients])
            state, _ = trainer.step(state, (images[rows], labels[rows]))
        if done % 20 == 0:
            print(f"  round {done}, test accuracy: {trainer.evaluate(state, test)['accuracy']:.3f}")


def main(rounds: int = 60) -> None:
    (_, labels), _ = load()
    clients = deal(labels, np.random.default_rng(0))
    sizes, kinds = [len(rows) for rows in clients], [len(set(labels[rows])) for rows in clients]
    print(f"{CLIENTS} clients with {min(sizes)} to {max(sizes)} images of {min(kinds)} to {max(kinds)} digits")

    fedavg = jd.averaging.federated(sizes, fraction=FRACTION)
    train("The mean", fedavg, 0.0, clients, rounds)
    train("The mean, with garbage from a fifth of the clients", fedavg, 0.2, clients, rounds)
    train("The median, with the same garbage", jd.averaging.median(weights=fedavg), 0.2, clients, rounds)


if __name__ == "__main__":
    jd.simulate_devices(4)
    main()
