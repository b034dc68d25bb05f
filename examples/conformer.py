"""Stock NNX layers in bfloat16, with attention and a depthwise convolution, held to one device under three plans."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdist as jd

WIDTH, CLASSES, TOKENS = 32, 10, 16


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        options = {"dtype": jnp.bfloat16, "rngs": rngs}
        self.norm = nnx.LayerNorm(WIDTH, **options)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, keep_rngs=False, **options)
        self.convolution = nnx.Conv(WIDTH, WIDTH, 3, feature_group_count=WIDTH, padding="CAUSAL", **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm(x))
        return x + nnx.silu(self.convolution(x))


class Conformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.head = nnx.Linear(WIDTH, CLASSES, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.head(x.mean(1)).astype(jnp.float32)


def main() -> None:
    graph, params = nnx.split(nnx.jit(lambda: Conformer(nnx.Rngs(0)))())
    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(4, TOKENS, WIDTH)).astype(np.float32), "y": rng.integers(CLASSES, size=4)}

    def loss_fn(params: nnx.State, batch: dict[str, jax.Array]) -> jax.Array:
        logits = nnx.merge(graph, params)(batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    gradient = jax.device_get(jax.jit(jax.grad(loss_fn))(params, batch))
    plans = jd.data_parallel(), jd.fully_sharded(), jd.hybrid_parallel(data=2, stage=2, microbatches=2)
    for plan in plans:  # Each leaves a device one row at a time.
        trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), optax.sgd(1.0)), plan)
        state, _ = trainer.step(trainer.init(params, batch=batch), batch)
        step = optax.tree.sub(jax.device_get(params), trainer.params(state, host=True))
        error = float(optax.tree.norm(optax.tree.sub(step, gradient)) / optax.tree.norm(gradient))
        print(f"{plan}: the gradient is within {error:.1%} of one device's")
        if error > 4 * jnp.finfo(jnp.bfloat16).eps:
            raise SystemExit("That is more than bfloat16's rounding explains.")


if __name__ == "__main__":
    jd.simulate_devices(4)
    main()
