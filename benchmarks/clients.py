"""A round of FedAvg over many clients on 8 host devices, against a hand-written `vmap`: `python benchmarks/clients.py`.

The hand-written round is one program, a `vmap` in a `shard_map`. It starts every client from the global model,
takes the local steps, and then the mean. jaxdist's round is one call of `trainer.step` for each local step.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxdist as jd
from jaxdist._runtime.start import malloc_environment

from data import Tree
from timing import Loop, alternate, print_table, ratio, require_agreement, spread

DEVICES, LOCAL_STEPS, ROWS, RATE = 8, 5, 16, 0.1
MODELS = {
    "MLP": nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(64), nn.relu, nn.Dense(10)]),
    "CNN": nn.Sequential([nn.Conv(8, (3, 3)), nn.relu, lambda x: x.reshape(len(x), -1), nn.Dense(10)]),
}
Loss = Callable[[Tree, Any], jax.Array]


def loss_of(model: nn.Module, params: Tree, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, batch[0]), batch[1]).mean()


def by_hand(loss_fn: Loss, params: Tree, batches: Any) -> Loop:
    def local_step(params: Tree, batch: Any) -> tuple[Tree, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        return optax.tree.add_scale(params, -RATE, grads), loss

    # JAX stores no array in unequal shards, so it takes as many devices as divide the clients.
    devices = max(count for count in range(1, DEVICES + 1) if len(batches[0]) % count == 0)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "clients")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("clients")), out_specs=jax.P(), check_vma=False)
    def one_round(params: Tree, batches: Any) -> tuple[Tree, jax.Array]:
        trained, losses = jax.vmap(functools.partial(jax.lax.scan, local_step, params, unroll=True))(batches)
        return jax.lax.pmean(jax.tree.map(lambda x: x.mean(0), (trained, losses[:, -1])), "clients")

    placed = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    return Loop(one_round, placed, jax.device_put(batches, jax.NamedSharding(mesh, jax.P("clients"))))


def with_jaxdist(loss_fn: Loss, params: Tree, batches: Any, fraction: float) -> tuple[Loop, int]:
    """The round, and the bytes that a device holds."""
    fedavg = jd.average_parameters(jd.averaging.federated(fraction=fraction), every=LOCAL_STEPS)
    trainer = jd.distribute(loss_fn, optax.chain(optax.sgd(RATE), fedavg), jd.data_parallel(replicas=len(batches[0])))
    steps = [tuple(x[:, step].reshape(-1, *x.shape[3:]) for x in batches) for step in range(LOCAL_STEPS)]

    def one_round(state: jd.TrainState, steps: list[Any]) -> Any:
        for batch in steps:
            state, metrics = trainer.step(state, batch)
        return state, metrics

    state = trainer.init(params)
    memory = trainer.report(state, steps[0]).memory_bytes
    return Loop(one_round, state, list(map(trainer.plan.shard_batch, steps))), memory


def compare(name: str, clients: int, rounds: int) -> list[Any]:
    rng, shape = np.random.default_rng(0), (clients, LOCAL_STEPS, ROWS)
    batches = rng.random((*shape, 8, 8, 1), np.float32), rng.integers(10, size=shape, dtype=np.int32)
    arguments = (
        functools.partial(loss_of, MODELS[name]),
        MODELS[name].init(jax.random.key(0), batches[0][0, 0]),
        batches,
    )
    (everyone, memory), (a_tenth, _) = (with_jaxdist(*arguments, fraction) for fraction in (1.0, 0.1))
    loops = {"vmap": by_hand(*arguments), "all": everyone, "a tenth": a_tenth}
    times = alternate(loops, rounds, 2)
    require_agreement({kind: loops[kind].loss for kind in ("vmap", "all")})
    ratios = (ratio(times[kind], times["vmap"]) for kind in ("all", "a tenth"))
    return [name, clients, spread(times["vmap"]), spread(times["all"]), *ratios, f"{memory / 2**20:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[100, 200, 1000])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if settings := malloc_environment():  # Without them, much of both contenders' time goes to page faults.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)
    jd.simulate_devices(DEVICES)
    rows = [compare(name, clients, args.rounds) for name in args.models for clients in args.clients]
    header = "model", "clients", "vmap, ms", "jaxdist, ms", "ratio", "with a tenth drawn", "MiB per device"
    print_table(f"A round of {LOCAL_STEPS} steps of {ROWS} images of 8 x 8", header, rows)
