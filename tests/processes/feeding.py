"""What three processes run to feed a trainer: `jaxdist launch -m tests.processes.feeding DIRECTORY`."""

import collections
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

RATE = 0.01
# For each process, the rows of each of its batches. An example is a number that tells whose it is.
ROWS = [[4, 4, 0, 3], [4, 1], []]
Pair = collections.namedtuple("Pair", "x y")


def examples(rank):
    return [100 * rank + 10 * step + np.arange(1.0, rows + 1) for step, rows in enumerate(ROWS[rank])]


def loader(rank):
    return ({"x": x[:, None]} for x in examples(rank))


def loss_fn(w, batch):
    x = batch["x"][:, 0]
    return jd.Loss((w - jnp.log(x)) ** 2, metrics={"sum": jd.Sum(x.sum()), "top": jd.Max(x.max())})


def doubled(w, batch):
    return 2 * batch["x"][:, 0]


def with_rows(w, batch):
    return jd.Loss((w - batch["x"][:, 0]) ** 2, metrics={"x": jd.PerExample(batch["x"][:, 0])})


def many_clients(rank):
    """Each process feeds four clients, each of which takes a step to its own number."""
    plan, tx = jd.data_parallel(replicas=12), optax.chain(optax.sgd(0.5), jd.average_parameters(jd.averaging.median()))
    trainer = jd.distribute(with_rows, tx, plan)
    state, metrics = trainer.step(trainer.init(0.0), next(trainer.feed([{"x": 4.0 * rank + np.arange(4)[:, None]}])))
    own = trainer.evaluate(state, trainer.feed(loader(rank)))["x"]
    return float(trainer.params(state)), metrics["x"].tolist(), own.tolist()


def error_of(run):
    try:
        run()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def main(rank):
    tx = optax.chain(jd.all_reduce(), optax.sgd(RATE))
    trainer, one_model = jd.distribute(loss_fn, tx), jd.distribute(loss_fn, tx, jd.model_parallel())
    state, whole = trainer.init(0.0), {"x": np.arange(1.0, 8)[:, None]}
    results = {
        "pass": jax.tree.map(float, trainer.evaluate(state, trainer.feed(loader(rank)))),
        "own predictions": [trainer.predict(doubled, state, batch).tolist() for batch in trainer.feed(loader(rank))],
        "all predictions": trainer.predict(doubled, state, whole).tolist(),
        "shared rows": float(one_model.evaluate(one_model.init(0.0), one_model.feed(loader(0)))["sum"]),
        "many clients": many_clients(rank),
    }
    uneven = jd.distribute(lambda w, batch: w + batch[0].mean() + batch[1].sum(), tx)
    results["uneven"] = float(uneven.step(uneven.init(0.0), (np.arange(12.0), np.arange(5.0)))[1]["loss"])
    for batch in trainer.feed(loader(rank)):
        state, _ = trainer.step(state, batch)

    def own_rows_after_a_warm_up():
        warm, _ = trainer.step(trainer.init(0.0), {"x": np.ones((6, 1))})
        trainer.step(warm, {"x": np.full((6, 1), 1.0 + rank)})

    attempts = {
        "own rows": own_rows_after_a_warm_up,
        "own lengths": lambda: trainer.evaluate(state, {"x": np.ones((7 - rank, 1))}),
        "unequal shards": lambda: trainer.plan.shard_batch(np.ones(2 + 2 * (rank == 1)), local=True),
        "broken loader": lambda: list(trainer.feed(np.ones(2 // n) for n in (1, rank != 1))),
        "other widths": lambda: list(trainer.feed([np.ones((2, 1 + rank))])),
        "not shared": lambda: list(one_model.feed([np.full(2, rank)])),
        "uneven": lambda: list(trainer.feed([(np.ones(2), np.ones(4))])),
        "unequal clients": lambda: jd.distribute(loss_fn, tx, jd.data_parallel(replicas=7)).feed([]),
        "unknown structure": lambda: list(trainer.feed([Pair(np.ones(2), np.ones(2))][:rank])),
    }
    results["errors"] = {name: error_of(attempt) for name, attempt in attempts.items()}
    lengthening = [Pair(np.ones((2, n)), np.ones(2)) for n in range(1, rank + 2)]
    results["lengthening"] = [[len(batch), *batch.arrays.x.shape] for batch in trainer.feed(lengthening)]
    return results | {"weight": float(state.params)}


if __name__ == "__main__":
    jd.initialize()
    (Path(sys.argv[1]) / f"{jax.process_index()}.json").write_text(json.dumps(main(jax.process_index())))
