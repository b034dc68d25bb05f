"""Trains a small mixture of experts on the bytes of a text, and plots how much of it each expert gets.

The default text is Python's language reference, which comes with the interpreter.
"""

import argparse
from pathlib import Path
from pydoc_data import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from finetuning import count, read_text, say, text_file
from matplotlib.figure import Figure

import jaxdist as jd

LAYERS, WIDTH, EXPERTS, CHOICES, ROWS, LENGTH = 2, 64, 8, 2, 16, 64


class Mixture(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Its output, each expert's share of the choices, and the balance term of Fedus et al. (2021)."""
        init = nn.initializers.lecun_normal(batch_axis=0)
        weights = (
            self.param("up", init, (EXPERTS, WIDTH, 2 * WIDTH)),
            self.param("down", init, (EXPERTS, 2 * WIDTH, WIDTH)),
        )
        probabilities = nn.softmax(nn.Dense(EXPERTS, name="router")(x))
        gates, choices = jax.lax.top_k(probabilities, CHOICES)
        mixed = jd.experts(lambda own, rows: nn.gelu(rows @ own[0]) @ own[1], weights, x, choices, gates)
        load = jax.nn.one_hot(choices, EXPERTS).mean((0, 1, 2))
        return mixed, load, EXPERTS * load @ probabilities.mean((0, 1))


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = nn.Embed(256, WIDTH)(tokens) + self.param("positions", nn.initializers.normal(0.1), (LENGTH, WIDTH))
        loads, imbalances = [], []
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            mixed, load, imbalance = Mixture()(nn.LayerNorm()(x))
            x, loads, imbalances = x + mixed, [*loads, load], [*imbalances, imbalance]
        return nn.Dense(256)(nn.LayerNorm()(x)), jnp.stack(loads), sum(imbalances) / LAYERS


def loss_fn(params: ArrayTree, rows: jax.Array, context: float) -> jd.Loss:
    logits, loads, imbalance = Model().apply(params, rows[:, :-1])
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()
    return jd.Loss(nats + context * imbalance, metrics={"nats": nats, "loads": jd.Sum(loads)})


def plot(loads: np.ndarray, path: Path) -> None:
    """`loads` is `[steps, layers, experts]`."""
    figure = Figure(figsize=(4 * LAYERS, 3), layout="constrained")
    for layer, axes in enumerate(figure.subplots(1, LAYERS, sharey=True)):
        axes.stackplot(range(1, len(loads) + 1), *loads[:, layer].T, alpha=0.7)
        axes.set(title=f"layer {layer}", xlabel="step", ylabel="each expert's share", ylim=(0, 1))
        axes.margins(x=0)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=text_file, help="a UTF-8 file")
    parser.add_argument("--devices", type=count, help="simulate this many; by default, use those that JAX finds")
    parser.add_argument("--steps", type=count, default=300)
    parser.add_argument("--balance", type=float, default=0.02, help="the weight of the balance term")
    parser.add_argument("--plot", type=Path, default=Path("loads.png"), help="where to save the picture")
    args = parser.parse_args()
    text = np.frombuffer((read_text(args.text) if args.text else "\n".join(topics.topics.values())).encode(), np.uint8)
    if len(text) <= LENGTH:
        parser.error(f"{args.text} has {len(text)} bytes, but a row needs {LENGTH + 1}. Give a longer text.")
    if args.devices:
        jd.simulate_devices(args.devices)
    jd.initialize()

    def batch_of(step: int) -> np.ndarray:
        starts = np.random.default_rng(step).integers(len(text) - LENGTH, size=(ROWS, 1))
        return text[starts + np.arange(LENGTH + 1)].astype(np.int32)

    plan = jd.hybrid_parallel(expert=np.gcd(jax.device_count(), EXPERTS))
    trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), optax.adamw(3e-3)), plan)
    state, loads = trainer.init(lambda: Model().init(jax.random.key(0), batch_of(0)[:, :-1])), []
    say(plan)
    for step in range(1, args.steps + 1):
        state, metrics = trainer.step(state, batch_of(step), context=args.balance)
        loads.append(np.asarray(metrics["loads"]))
        if step % 10 == 0 or step == args.steps:
            say(f"step {step}: loss {metrics['nats']:.4f}, busiest {EXPERTS * loads[-1].max():.2f} of an even share")
    if jax.process_index() == 0:
        plot(np.stack(loads), args.plot)


if __name__ == "__main__":
    main()
