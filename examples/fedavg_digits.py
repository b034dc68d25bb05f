"""FedAvg (McMahan et al., 2017) over 32 clients, each with only a few kinds of digit. Eight take part in a round."""

import flax.linen as nn
import jax
import numpy as np
import optax
from digits import Examples, load

import jaxdist as jd

CLIENTS, FRACTION, LOCAL_STEPS, BATCH = 32, 0.25, 5, 16

model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])


def loss_fn(params: optax.Params, batch: Examples) -> jd.Loss:
    images, labels = batch
    logits = model.apply(params, images)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jd.Loss(losses, metrics={"accuracy": logits.argmax(-1) == labels})


def deal(labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Each client's rows: two runs, of uneven length, from the rows sorted by label."""
    cuts = np.sort(rng.choice(np.arange(1, len(labels)), 2 * CLIENTS - 1, replace=False))
    runs = np.split(np.argsort(labels, kind="stable"), cuts)
    return [np.concatenate([runs[a], runs[b]]) for a, b in rng.permutation(len(runs)).reshape(CLIENTS, 2)]


def main(rounds: int = 60) -> None:
    (images, labels), test = load()
    rng = np.random.default_rng(0)
    clients = deal(labels, rng)
    sizes, kinds = [len(rows) for rows in clients], [len(set(labels[rows])) for rows in clients]
    print(f"{CLIENTS} clients with {min(sizes)} to {max(sizes)} images of {min(kinds)} to {max(kinds)} digits")

    fedavg = jd.average_parameters(jd.averaging.federated(sizes, fraction=FRACTION), every=LOCAL_STEPS)
    trainer = jd.distribute(loss_fn, optax.chain(optax.sgd(0.2), fedavg))
    state = trainer.init(model.init(jax.random.key(0), images[:1]))

    for done in range(1, rounds + 1):
        for _ in range(LOCAL_STEPS):
            # Replica i gets the i-th slice of a batch, so each client sees its own images alone.
            rows = np.concatenate([rng.choice(own, BATCH) for own in clients])
            state, _ = trainer.step(state, (images[rows], labels[rows]))
        if done % 10 == 0:
            metrics = trainer.evaluate(state, test)
            print(f"round {done}: loss {metrics['loss']:.6f}, test accuracy: {metrics['accuracy']:.3f}")


if __name__ == "__main__":
    jd.simulate_devices(CLIENTS)
    main()
