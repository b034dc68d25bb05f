"""A second process finds all its programs in JAX's compilation cache. Run as a script, this is that process."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd


def logits_of(params, tokens):
    x = params["table"][tokens]
    for layer in params["layers"]:
        heads = (jax.nn.standardize(x) @ layer["in"]).reshape(*tokens.shape, 2, 8)
        x += (
            jax.nn.gelu(jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape))
            @ layer["out"]
        )
    return x @ params["table"].T


def loss_fn(params, tokens):
    losses, mask = optax.softmax_cross_entropy_with_integer_labels(logits_of(params, tokens), tokens), tokens > 0
    return jd.Loss(losses, weight=mask, metrics={"tokens": jd.Sum(mask.sum()), "worst": jd.Max(losses.max())})


def train():
    jd.simulate_devices(4)
    params = {"table": np.eye(4096, 16, dtype="float32"), "layers": [dict.fromkeys(["in", "out"], jnp.eye(16))] * 2}
    batch, tx = np.ones((8, 32), np.int32), optax.chain(jd.all_reduce(), optax.adamw(1e-3))
    for sizes in {"data": 4}, {"fsdp": 2, "model": 2}, {"data": 2, "stage": 2}:
        trainer = jd.distribute(loss_fn, tx, jd.hybrid_parallel(**sizes), precision="bfloat16")
        state, _ = trainer.step(trainer.init(params), batch)
        trainer.evaluate(state, batch)
        trainer.predict(logits_of, state, batch)
        trainer.params(state)


@pytest.mark.exhaustive
@pytest.mark.cpu_only
def test_a_restart_compiles_nothing(tmp_path):
    def cached_after_a_start(hash_seed):
        settings = {
            "PYTHONHASHSEED": hash_seed,
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        }
        subprocess.run([sys.executable, "-W", "ignore", __file__], env=os.environ | settings, check=True, timeout=600)
        return {path.name for path in tmp_path.glob("*-cache")}

    first = cached_after_a_start("1")
    assert len(first) >= 12
    assert cached_after_a_start("2") == first


if __name__ == "__main__":
    train()
