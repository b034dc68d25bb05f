"""Held-out loss against bytes sent, for the demo's model on equal tokens: `python benchmarks/learning.py [steps]`."""

import sys

import jax
import optax

import jaxdist as jd
from jaxdist import averaging, compression
from jaxdist._demo import model, text

from timing import print_table

REPLICAS, ROWS = 4, 32


def chains(steps: int) -> dict[str, optax.GradientTransformation]:
    rate = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 10, steps, 1e-4)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))

    def synced(compress: compression.Compressor | None = None) -> optax.GradientTransformation:
        return optax.chain(jd.all_reduce(compress=compress), adamw)

    def local(
        strategy: averaging.Strategy, every: int, compress: compression.Compressor | None = None
    ) -> optax.GradientTransformation:
        return optax.chain(adamw, jd.average_parameters(strategy, every=every, compress=compress))

    return {
        "all-reduce": synced(),
        "all-reduce, `bfloat16()`": synced(compression.bfloat16()),
        "all-reduce, `int8()`": synced(compression.int8()),
        "all-reduce, `top_k(0.01)`": synced(compression.top_k(0.01)),
        "all-reduce, `power_sgd(4)`": synced(compression.power_sgd(4)),
        "local SGD, every 32": local(averaging.arithmetic(), 32),
        "`diloco()`, every 32": local(averaging.diloco(), 32),
        "`diloco(1.0, 0.5)`, every 32": local(averaging.diloco(1.0, 0.5), 32),
        "`diloco(0.8, 0.7)`, every 8, `int8()`": local(averaging.diloco(0.8, 0.7), 8, compression.int8()),
    }


if __name__ == "__main__":
    jd.simulate_devices(REPLICAS)
    steps, (corpus, held_out), results = int(sys.argv[1]) if sys.argv[1:] else 1600, text.load(None), {}
    for name, tx in chains(steps).items():
        trainer = jd.distribute(model.loss_fn, tx)
        state = trainer.init(model.init_params)
        for step in range(steps):
            state, _ = trainer.step(state, text.draw(corpus, ROWS, seed=step))
        loss = trainer.evaluate(state, text.draw(held_out, 1024, seed=0))["loss"]
        results[name] = float(loss), trainer.report(state, text.draw(corpus, ROWS, seed=0)).bytes_per_step
        print(name, *results[name], file=sys.stderr)
    base_loss, base_sent = results["all-reduce"]
    rows = [
        (name, f"{loss:.3f}", f"{loss / base_loss - 1:+.1%}", f"{sent / 1e3:,.0f}", f"{base_sent / sent:.1f}")
        for name, (loss, sent) in results.items()
    ]
    header = ["", "held-out loss", "against all-reduce", "kB sent per step", "times less"]
    print_table(f"{steps} steps on {REPLICAS} replicas, jax {jax.__version__}", header, rows)
