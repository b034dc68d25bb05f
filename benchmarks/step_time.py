"""Compares `report.seconds` with steps that were timed: `python benchmarks/step_time.py h200`, or `cpu --devices 2`.

`h200` compiles programs for an absent H200 whose times on a real one are recorded here. It needs `jax[cuda12]`.
`cpu` times steps on host devices, and estimates them at the usual rates and at those that `jaxdist check` measures.
It gives `malloc` the settings that `jaxdist launch` does.
"""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import auto_plan
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdist as jd
from jaxdist._check.rates import measured_rates
from jaxdist._report.rates import rates_for
from jaxdist._report.timeline import read_timeline
from jaxdist._runtime.start import malloc_environment

import data
import gpt2
import models
from absent_gpu import h200s
from data import Tree
from timing import Loop, print_table

SIZE = gpt2.SIZES["full"]
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
# By the implementation of attention: the milliseconds of a step on one H200 under jax 0.11.2, and its program's GiB.
ON_AN_H200 = {"cudnn": (33.0, 11.9), "xla": (64.5, 25.4)}


def gpt2_weights() -> Tree:
    """The shapes of GPT-2 small, with the heads as a dim of their own, as in the programs that were timed."""
    width, heads = SIZE.width, SIZE.width // gpt2.HEAD_WIDTH
    block = {"qkv": (width, heads, 3, gpt2.HEAD_WIDTH), "out": (heads, gpt2.HEAD_WIDTH, width)}
    block |= {"up": (width, 4 * width), "down": (4 * width, width), "norm1": (width,), "norm2": (width,)}
    shapes = {"words": (SIZE.words, width), "positions": (SIZE.length, width), "norm": (width,)}
    shapes |= {"blocks": [block] * SIZE.layers}
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x, jnp.float32), shapes, is_leaf=lambda x: type(x) is tuple)


def gpt2_loss(attention: Any, params: Tree, batch: Tree) -> jax.Array:
    def norm(gain: jax.Array, x: jax.Array) -> jax.Array:
        return (jax.nn.standardize(x.astype(jnp.float32)) * gain).astype(x.dtype)

    x = (params["words"][batch["tokens"]] + params["positions"]).astype(jnp.bfloat16)
    for layer in optax.tree.cast(params["blocks"], jnp.bfloat16):
        qkv = jnp.einsum("btd,dhcf->bthcf", norm(layer["norm1"], x), layer["qkv"])
        heads = jax.nn.dot_product_attention(
            *(qkv[..., i, :] for i in range(3)), is_causal=True, implementation=attention
        )
        x += jnp.einsum("bthf,hfd->btd", heads, layer["out"])
        x += jax.nn.gelu(norm(layer["norm2"], x) @ layer["up"]) @ layer["down"]
    logits = norm(params["norm"], x) @ params["words"].astype(jnp.bfloat16).T
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), batch["labels"]).mean()


def gpt2_step(attention: str, state: Any, batch: Tree) -> Any:
    params, opt_state = state
    loss, grads = jax.value_and_grad(gpt2_loss, 1)(attention, params, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), loss


def against_an_h200() -> None:
    mesh = jax.sharding.Mesh(h200s()[:1], "device")
    state, rows = (gpt2_weights(), jax.eval_shape(OPTIMIZER.init, gpt2_weights())), []
    for attention, (measured, gibibytes) in ON_AN_H200.items():
        step = functools.partial(gpt2_step, attention)
        jitted = jax.jit(step, in_shardings=jax.NamedSharding(mesh, jax.P()), donate_argnums=0)
        compiled = jitted.lower(state, gpt2.batch(SIZE)).compile()
        stats = compiled.memory_analysis()
        memory = (stats.argument_size_in_bytes + stats.temp_size_in_bytes) / 2**30  # shows that it is the same program
        estimate = 1e3 * read_timeline(compiled.as_text(), mesh, rates_for(h200s()))[0].seconds
        rows.append((attention, measured, f"{estimate:.1f}", f"{estimate / measured:.2f}", gibibytes, f"{memory:.1f}"))
    header = "attention", "measured, ms", "estimated, ms", "ratio", "GiB when measured", "GiB now"
    print_table("GPT-2 small under plain jit, with casts by hand, on one H200", header, rows)


def host_cases(devices: int) -> Iterator[tuple[str, Any, Tree, Any, dict[str, int]]]:
    """A name, a loss, its weights, a batch and a mesh. Every device is on one axis."""
    cases = [
        ("MLP", models.mlp, *data.mlp(), ["data"]),
        ("GPT", models.gpt, *data.gpt(), ["data", "fsdp", "model"]),
        ("long GPT", models.gpt, *data.gpt(length=512, vocab=4096), ["data"]),
        ("mixture", models.mixture, *data.mixture(), ["expert"]),
        ("wide MLP", *auto_plan.wide_mlp()[:3], ["data", "fsdp", "model"]),
        ("CNN", *auto_plan.cnn()[:3], ["data"]),
        ("transformer", *auto_plan.transformer(layers=8)[:3], ["data", "stage"]),
    ]
    for *case, axes in cases:
        for axis in axes if devices > 1 else ["data"]:
            yield *case, {axis: devices}


def against_the_host(devices: int, rounds: int) -> None:
    if settings := malloc_environment():  # Without them, much of a step's time goes to page faults.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)
    jd.simulate_devices(devices)
    warnings.filterwarnings("ignore", ".*stays whole")
    rates, rows = measured_rates(), []
    for name, loss, params, batch, sizes in host_cases(devices):
        trainer = jd.distribute(loss, auto_plan.TX, jd.hybrid_parallel(**sizes))
        state = trainer.init(params, batch=batch)
        estimates = [trainer.report(state, batch, rates=given).seconds for given in (None, rates)]
        loop = Loop(trainer.step, state, trainer.plan.shard_batch(batch))
        measured = np.median([loop(2) for _ in range(rounds)])
        rows.append((name, trainer.plan, f"{1e3 * measured:.1f}", *(f"{x / measured:.2f}" for x in estimates)))
    header = "model", "plan", "measured, ms", "estimate / measured, usual rates", "the same, measured rates"
    print_table(f"{devices} host devices on {os.cpu_count()} cores, with rates={rates}", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hardware", choices=["h200", "cpu"])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    against_an_h200() if args.hardware == "h200" else against_the_host(args.devices, args.rounds)
