"""A small model with a place for a kernel, and some kernels for it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning

import jaxdist as jd
from tests.models import random_like

PARAMS = random_like({"blocks": {"in": np.empty((2, 8, 8)), "out": np.empty((2, 8, 8))}}, 0.4)


def batch_of(rows=16):
    return random_like(np.empty((rows, 4, 8)), seed=1)


def attention(h):
    """On `[examples, tokens, heads, features]`."""
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", h, h)), h)


def model_with(kernel):
    def block(layer, x):
        return x + kernel(jnp.tanh(x @ layer["in"]).reshape(len(x), 4, 4, 2)).reshape(x.shape) @ layer["out"]

    return jd.staged_loss(lambda params, x: x, block, lambda params, h, x: (h**2).mean())


def with_derivative(square):
    wrapped = jax.custom_vjp(lambda x: square(x))
    wrapped.defvjp(lambda x: (square(x), x), lambda x, g: (2 * x * g,))
    return model_with(wrapped)


def partitioned_square():
    square = custom_partitioning(lambda x: x * x)

    def partition(mesh, operands, result):
        return mesh, jnp.square, result.sharding, (operands[0].sharding,)

    square.def_partition(partition=partition, sharding_rule="... -> ...")
    return square


def pallas_square(x, interpret=True):
    def kernel(x, out):
        out[...] = x[...] * x[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=interpret)(x)
