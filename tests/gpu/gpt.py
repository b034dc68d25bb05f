"""A float32 GPT as people write it, which calls nothing of the library's, and the report on its step."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import optax

import jaxdist as jd
from benchmarks.absent_gpu import h200s

ADAMW = optax.chain(jd.all_reduce(), optax.adamw(3e-4))


def weight(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@dataclasses.dataclass(frozen=True)
class GPT:
    layers: int = 12
    width: int = 768
    words: int = 50304
    rows: int = 16
    length: int = 1024
    is_scanned: bool = True

    @property
    def params(self):
        w = self.width
        shapes = {"qkv": (w, 3, w // 64, 64), "out": (w, w), "up": (w, 4 * w), "down": (4 * w, w)}
        stacks = {name: weight(self.layers, *shape) for name, shape in shapes.items()}
        listed = [{name: weight(*shape) for name, shape in shapes.items()}] * self.layers
        return {"words": weight(self.words, w), "blocks": stacks if self.is_scanned else listed}

    @property
    def batch(self):
        return dict.fromkeys(("tokens", "labels"), jax.ShapeDtypeStruct((self.rows, self.length), jnp.int32))

    def loss(self, params, batch, attention=jax.nn.dot_product_attention):
        def layer(x, w):
            qkv = jnp.einsum("btd,dchf->cbthf", norm(x), w["qkv"])
            x += attention(*qkv, is_causal=True).reshape(x.shape) @ w["out"]
            return x + jax.nn.gelu(norm(x) @ w["up"]) @ w["down"]

        x = params["words"][batch["tokens"]]
        if self.is_scanned:
            x, _ = jax.lax.scan(lambda x, w: (layer(x, w), None), x, params["blocks"])
        else:
            x = functools.reduce(layer, params["blocks"], x)
        logits = (norm(x) @ params["words"].T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    def trainer(self, sizes=None, **options):
        sizes = sizes or {"data": 1}
        devices = math.prod(n for axis, n in sizes.items() if axis != "microbatches")
        plan = jd.hybrid_parallel(**sizes, devices=h200s()[:devices])
        return jd.distribute(self.loss, ADAMW, plan, precision="bfloat16", **options)

    def report(self, sizes=None, **options):
        trainer = self.trainer(sizes, **options)
        return trainer.report(trainer.init(self.params, batch=self.batch), self.batch)


def norm(x):
    return jax.nn.standardize(x.astype(jnp.float32), -1).astype(x.dtype)
