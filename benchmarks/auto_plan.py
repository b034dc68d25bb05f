"""Times every plan that `auto_plan` could choose, on three differently shaped models, beside the one that it chose.

    python benchmarks/auto_plan.py [--devices 8] [--rounds 5] [model ...]

Each model is judged twice: with no memory limit, and with one that only half of the plans meet.
"""

import argparse
import os
import statistics
import time
import warnings

import jax
import numpy as np
import optax

import jaxdist as jd
from jaxdist._search.search import describe, every_plan
from jaxdist._training.inputs import checked_call
from jaxdist._training.programs import compile_and_report

TX = optax.chain(jd.all_reduce(), optax.adamw(1e-3))
RNG = np.random.default_rng(0)


def weights(*shape):
    return RNG.normal(size=shape, scale=0.03).astype(np.float32)


def norm(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def wide_mlp():
    """Large weights and few examples."""

    def loss(params, x):
        for up, down in params:
            x = x + jax.nn.relu(x @ up) @ down
        return (x**2).mean()

    return loss, [(weights(512, 2048), weights(2048, 512)) for _ in range(2)], weights(32, 512), 1


def cnn():
    """Small weights and large activations."""

    def loss(params, x):
        for kernel in params:
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            )
        return (x**2).mean()

    return loss, [weights(3, 3, 16, 16) for _ in range(4)], weights(64, 24, 24, 16), 1


def transformer(layers=4, width=128, vocabulary=512):
    """In between, and the only one that can be pipelined."""

    def block(p, x):
        q, k, v = ((norm(x) @ p[name]).reshape(*x.shape[:2], 8, -1) for name in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["o"]
        return x + jax.nn.gelu(norm(x) @ p["up"]) @ p["down"]

    def head(p, x, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(norm(x) @ p["embed"].T, tokens[:, 1:]).mean()

    blocks = {name: weights(layers, width, width) for name in "qkvo"}
    blocks |= {"up": weights(layers, width, 4 * width), "down": weights(layers, 4 * width, width)}
    loss = jd.staged_loss(lambda p, tokens: p["embed"][tokens[:, :-1]], block, head)
    tokens = RNG.integers(vocabulary, size=(16, 33), dtype=np.int32)
    return loss, {"embed": weights(vocabulary, width), "blocks": blocks}, tokens, layers


MODELS = {model.__name__: model for model in (wide_mlp, cnn, transformer)}


def time_plans(loss, params, batch, layers, rounds):
    """Seconds per step and bytes per device, by plan. The plans take turns, so that all meet the same noise."""
    runs, memory = {}, {}
    for plan in every_plan(jax.devices(), layers, {}):
        trainer = jd.distribute(loss, TX, plan)
        state = trainer.init(params, batch=batch)
        step, report = compile_and_report(trainer._programs, state, checked_call(trainer, batch))
        memory[describe(plan)] = report.memory_bytes
        runs[describe(plan)] = step, state, [plan.shard_batch(batch)]
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (step, state, inputs) in runs.items():
            state, _ = jax.block_until_ready(step(state, inputs))  # warms the caches
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, inputs))
            times[name].append(time.perf_counter() - start)
            runs[name] = step, state, inputs
    return {name: statistics.median(seconds) for name, seconds in times.items()}, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="model", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    jd.simulate_devices(args.devices)
    warnings.filterwarnings("ignore", ".*stays whole")
    print(f"jax {jax.__version__}, {args.devices} host devices on {os.cpu_count()} cores")

    summary = []
    for name in args.models:
        loss, params, batch, layers = MODELS[name]()
        times, memory = time_plans(loss, params, batch, layers, args.rounds)
        print(f"\n{name}")
        for plan in sorted(times, key=times.get):
            print(f"  {plan:<44} {times[plan] * 1e3:7.1f} ms {memory[plan] / 2**20:7.1f} MiB")
        for limit in None, statistics.median(memory.values()):
            jax.clear_caches()
            start = time.perf_counter()
            chosen = describe(jd.auto_plan(loss, TX, params, batch, memory_limit=limit, progress=False))
            search = time.perf_counter() - start
            best = min((plan for plan in times if limit is None or memory[plan] <= limit), key=times.get)
            cells = name, f"{limit / 2**20:.1f} MiB" if limit else "none", len(times), chosen, best
            summary.append((*cells, f"{times[chosen] / times[best]:.2f}", f"{search:.0f} s"))

    print("\n| Model | Limit | Plans | Chosen | Fastest that fits | Chosen / fastest | Search |\n" + "|---" * 7 + "|")
    for row in summary:
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
