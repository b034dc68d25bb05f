"""What the processes of a test job run: `jaxdist launch -m tests.processes.training TASK DIRECTORY`."""

import json
import os
import signal
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import PartitionSpec as P

import jaxdist as jd

STEPS, OPTIMIZER = 3, optax.sgd(0.1, momentum=0.9)
SPLIT = [("embed", P(None, "model"))]
POSITIONS = [{"next": 76}, {"next": 73, "file": "größer"}]
CONFIGS = {
    "data": {},
    "model": {"strategy": "model", "rules": SPLIT},
    "pipeline": {"strategy": "pipeline", "microbatches": 4},
    "hybrid": {"strategy": "hybrid", "mesh": {"data": 2, "model": 2}, "rules": SPLIT},
    "fsdp": {"strategy": "fsdp"},
    "local": {"sync_interval": 2},
}


def first(params, x):
    return x @ params["embed"]


def block(w, h):
    return jnp.tanh(h @ w)


def last(params, h, x):
    return ((h - x) ** 2).mean()


def parameters(seed=0):
    rng = np.random.default_rng(seed)
    return {"embed": rng.standard_normal((8, 8), np.float32), "blocks": rng.standard_normal((4, 8, 8), np.float32) / 3}


def batch(step):
    return np.random.default_rng([1, step]).standard_normal((16, 8), np.float32)


def own_batch(plan, step):
    index, count = plan.data_shard()
    return plan.shard_batch(np.split(batch(step), count)[index], local=True)


def trainer_for(name, **settings):
    return jd.DistributedTrainingConfig(**CONFIGS[name], **settings).build(
        jd.staged_loss(first, block, last), OPTIMIZER
    )


def train(name):
    trainer = trainer_for(name, backend="gloo")
    state = trainer.init(parameters())
    for step in range(STEPS):
        state, _ = trainer.step(state, own_batch(trainer.plan, step))
    params = jax.tree.map(np.ndarray.tolist, process_allgather(trainer.params(state), tiled=True))
    on_host = jax.tree.map(np.ndarray.tolist, trainer.params(state, host=True))
    return state, {"params": params, "on_host": on_host, "shard": trainer.plan.data_shard()}


def strategies(directory):
    """Two processes of two devices each."""
    results = {}
    for name in "data", "model", "pipeline", "fsdp", "local":
        state, results[name] = train(name)
    with jd.Checkpointer(directory / "local") as checkpointer:
        try:
            checkpointer.save(state, local_metadata={"not JSON"} if jax.process_index() == 1 else None)
        except (TypeError, ValueError) as error:
            results["unstorable"] = str(error)
        checkpointer.save(state, metadata=jax.process_index(), local_metadata=POSITIONS[jax.process_index()])
    with jd.Checkpointer(directory / "local") as checkpointer:
        results["position"] = checkpointer.local_metadata()
        if jax.process_index() == 1:  # Reading needs no other process.
            results["alone"] = jax.tree.map(lambda x: x.tolist(), checkpointer.restore_params())
        halved = trainer_for("local", num_workers=2)
        merged = halved.params(checkpointer.restore(halved.init(parameters())))
    results["merged"] = jax.tree.map(np.ndarray.tolist, process_allgather(merged, tiled=True))
    try:
        trainer_for("data").init(parameters(seed=jax.process_index()))
    except ValueError as error:
        results["seeded"] = str(error)
    results["frozen"] = without_frozen_weights(directory / "several", state)
    jd.Checkpointer(directory / "last").save(state)  # and the program ends without waiting
    return results


def without_frozen_weights(directory, other):
    """Saves two states, and local metadata of process 1 alone."""
    trainer = jd.distribute(lambda w, x: w * x, optax.chain(jd.all_reduce(), OPTIMIZER), jd.fully_sharded())
    states = {"adapter": trainer.init(0.0, frozen=parameters()), "other": other}
    with jd.Checkpointer(directory) as checkpointer:
        checkpointer.save(states, frozen=False, local_metadata=jax.process_index() or None)
        frozen = process_allgather(checkpointer.restore(states)["adapter"].frozen, tiled=True)
        return {"weights": jax.tree.map(np.ndarray.tolist, frozen), "local": checkpointer.local_metadata()}


def nodes(directory):
    """Four processes of one device each."""
    return {"hybrid": train("hybrid")[1]}


def sequence(directory):
    """Two processes of two devices each, with a ring across them, which a feed gives the same rows."""
    from tests.sequence import long_model

    tx, plan = optax.chain(jd.all_reduce(), OPTIMIZER), jd.hybrid_parallel(sequence=4)
    trainer = jd.distribute(long_model.with_kernels, tx, plan)
    state = trainer.init(long_model.params())
    for fed in trainer.feed([{"tokens": long_model.batch()["tokens"]}]):
        state, _ = trainer.step(state, fed)
    return {"table": trainer.params(state, host=True)["table"].tolist(), "shard": plan.data_shard()}


def fitted(directory):
    """Two processes with experts and offloading, of which only the second lacks memory."""
    from jaxdist._training import memory_limit
    from tests import mixture

    def trainer_with(memory):
        memory_limit.memory_of_a_device = lambda devices: memory
        tx, plan = optax.chain(jd.all_reduce(), OPTIMIZER), jd.hybrid_parallel(expert=2)
        return jd.distribute(mixture.loss_with(balance=1.0), tx, plan, offload=True)

    params, batches, roomy = mixture.params(layers=1), mixture.batches(), trainer_with(1e9)
    needed = roomy.report(roomy.init(params, batch=batches[0]), batches[0]).memory_bytes
    trainer = trainer_with(0.8 * needed if jax.process_index() else 1e9)
    state = trainer.init(params, batch=batches[0])
    state, _ = trainer.step(state, batches[0])
    with jd.Checkpointer(directory / "run") as checkpointer:
        checkpointer.save(state)
        state, _ = trainer.step(checkpointer.restore(state), batches[1])
    results = {
        "fit": trainer.report(state, batches[0]).fit[1:],
        "up": trainer.params(state, host=True)["layers"][0]["experts"]["up"].tolist(),
    }
    try:
        trainer_with(0.2 * needed if jax.process_index() else 1e9).step(state, batches[0])
    except ValueError as error:
        results["refusal"] = str(error)
    return results


def crash(directory):
    """Local SGD with dropout that saves every third step, and loses a process in each of its first three attempts."""
    import orbax.checkpoint as ocp

    moment = int(os.environ["JAXDIST_RESTART"]), jax.process_index()

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def loss(params, x, key):
        return last(params, first(params, x * jax.random.bernoulli(key, 0.8, x.shape)), x)

    def digest(state):
        leaves = jax.tree.leaves((state.params, state.opt_state))
        return [zlib.crc32(x.addressable_data(0).tobytes()) for x in leaves]

    trainer = jd.DistributedTrainingConfig(sync_interval=4, averaging="diloco").build(loss, optax.adam(0.1))
    state, position = trainer.init(parameters()), 0
    with jd.Checkpointer(directory / "run", keep=2) as checkpointer:
        if checkpointer.latest_step() is not None:
            state, position = checkpointer.restore(state), checkpointer.metadata()
        print("starts at", position, "beside", sorted(path.name for path in directory.glob("run/*tmp*")))
        while position < 15:
            state, _ = trainer.step(state, own_batch(trainer.plan, position))
            position += 1
            if position % 3 == 0:
                checkpointer.wait()
                if (moment, position) == ((1, 0), 9):  # All is written, but nothing committed.
                    ocp.CompositeCheckpointHandler.finalize = lambda *args: die()
                if (moment, position) == ((0, 1), 6):  # Between a step and its save.
                    die()
                checkpointer.save(state, metadata=position)
                if (moment, position) == ((2, 1), 12):  # The write has just begun.
                    die()

    unbroken = trainer.init(parameters())
    for position in range(15):
        unbroken, _ = trainer.step(unbroken, own_batch(trainer.plan, position))
    return {"resumed": digest(state), "unbroken": digest(unbroken)}


if __name__ == "__main__":
    jd.initialize()
    config, directory = jd.DistributedTrainingConfig(), Path(sys.argv[2])
    results = {"is_master": config.is_master, **globals()[sys.argv[1]](directory)}
    (directory / f"{config.rank}.json").write_text(json.dumps(results))
