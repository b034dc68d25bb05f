"""What the trainer costs before and around a step, in CPU time against plain `jit`.

`python benchmarks/overhead.py [layers] [leaves] [call]`. Each start is timed in a fresh process.
"""

import subprocess
import sys
import time
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd

from host_devices import plain_step
from models import ADAMW
from timing import print_table

TURNS = 3
WIDTH, TOKENS, VOCABULARY = 64, 32, 256
TX = optax.chain(jd.all_reduce(), ADAMW)


class Transformer(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = nn.Embed(VOCABULARY, WIDTH)(tokens), nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def cpu_seconds(fn: Callable[[], object]) -> float:
    start = time.process_time()
    fn()
    return time.process_time() - start


def by_hand(loss_fn: Callable, params: dict, batch: np.ndarray, plan: jd.Plan) -> jax.stages.Lowered:
    """The state with the plan's shardings, and the step under `jit`."""
    params = plan.shard(params)
    state = params, plan.shard_state(ADAMW.init(params), params)
    shardings = jax.tree.map(lambda x: x.sharding, state)
    step = jax.jit(plain_step(loss_fn), donate_argnums=0, out_shardings=(shardings, None))
    return step.lower(state, plan.shard_batch(batch))


def with_jaxdist(
    loss_fn: Callable, params: dict, batch: np.ndarray, plan: jd.Plan, **options: str
) -> jax.stages.Lowered:
    trainer = jd.distribute(loss_fn, TX, plan, **options)
    return trainer.lower(trainer.init(params), batch)


def layers(contender: str, count: int) -> float:
    """Making the state and lowering the step, for a Linen transformer under `fsdp=4`. Ours runs in bfloat16."""
    model, batch = Transformer(count), np.zeros((8, TOKENS), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    job = (
        lambda params, x: optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), x).mean(),
        jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes),
        batch,
        jd.fully_sharded(),
    )
    return cpu_seconds(lambda: by_hand(*job) if contender == "jit" else with_jaxdist(*job, precision="bfloat16"))


def leaves(contender: str, count: int) -> float:
    """Compiling the step, for an MLP with this many weights and biases under `data=4`."""

    def loss_fn(params: list, x: jax.Array) -> jax.Array:
        for weight, bias in params:
            x += jnp.tanh(x @ weight + bias)
        return (x**2).mean()

    params = [(np.zeros((8, 8), np.float32), np.zeros(8, np.float32)) for _ in range(count // 2)]
    job = loss_fn, params, np.ones((8, 8), np.float32), jd.data_parallel()
    return cpu_seconds((by_hand if contender == "jit" else with_jaxdist)(*job).compile)


def call(contender: str, count: int) -> float:
    """So many calls of a tiny step on one device."""

    def loss_fn(params: dict, x: jax.Array) -> jax.Array:
        return (jnp.tanh(x @ params["weight"] + params["bias"]) ** 2).mean()

    params, plan = {"weight": jnp.eye(8), "bias": jnp.zeros(8)}, jd.data_parallel(devices=jax.devices()[:1])
    batch = plan.shard_batch(np.ones((8, 8), np.float32))
    if contender == "jit":
        step, state = jax.jit(plain_step(loss_fn), donate_argnums=0), (params, ADAMW.init(params))
    else:
        trainer = jd.distribute(loss_fn, TX, plan)
        step, state = trainer.step, trainer.init(params)

    def run(steps: int) -> None:
        nonlocal state
        for _ in range(steps):
            state, _ = step(state, batch)
        jax.block_until_ready(state)

    run(10)
    return cpu_seconds(lambda: run(count))


CASES = {"layers": (layers, (16, 64, 160)), "leaves": (leaves, (500, 2000)), "call": (call, (20_000,))}


def in_a_fresh_process(case: str, contender: str, count: int) -> float:
    return float(subprocess.check_output([sys.executable, __file__, "--one", case, contender, str(count)]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        jd.simulate_devices(4)
        jnp.zeros(()).block_until_ready()  # Starting the back end is no part of either.
        print(CASES[sys.argv[2]][0](sys.argv[3], int(sys.argv[4])))
        sys.exit()
    rows = []
    for case in sys.argv[1:] or CASES:
        for count in CASES[case][1]:
            turns = [[in_a_fresh_process(case, who, count) for who in ("jit", "jaxdist")] for _ in range(TURNS)]
            theirs, ours = np.median(turns, axis=0)
            rows.append((f"{case}: {count:,}", f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"))
    print_table(f"overhead, jax {jax.__version__}", ["", "jit, s", "jaxdist, s", "ratio"], rows)
