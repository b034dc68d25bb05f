"""Puts a stock layer between two matrices, so that every axis has something to split."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdist as jd
from tests.models import random_like
from tests.sweeps.settings import weighed

WIDTH = 4
# The shapes of one example. Its first dim is the one that `sequence` splits.
LINE, IMAGE, VOLUME, FILM = (6, WIDTH), (6, 4, WIDTH), (4, 3, 2, WIDTH), (2, 2, 3, 2, WIDTH)
BY_RANK = {1: LINE, 2: IMAGE, 3: VOLUME, 4: FILM}


class Layer(NamedTuple):
    """One layer of any library.

    Attributes:
        apply: From `(params, variables, x, key)` to its results and the new variables.
    """

    apply: Any
    params: Any
    variables: Any = None


def ids_of(x):
    """Integers for a layer that takes those. No rounding changes them."""
    return np.arange(x[..., 0].size).reshape(x.shape[:-1]) ** 2 % 7


def between_matrices(make, shape):
    """What `assert_like_jit` takes. `make(dtype, x)` gives the `Layer`, for inputs like `x`."""

    def build(dtype, rows):
        x = random_like(np.empty((rows, *shape)), seed=1)
        layer = make(dtype, jnp.asarray(x, dtype))

        def loss_fn(params, x, variables, key):
            h = jnp.tanh(x @ params["up"]) @ params["down"]
            results, variables = layer.apply(params["layer"], variables, h.astype(dtype), key)
            terms = (weighed(jnp.arcsinh(y.astype("float32")), seed) for seed, y in enumerate(jax.tree.leaves(results)))
            return jd.Loss(sum(terms) + weighed(h) / 8, variables=variables)

        def perturbed(x, seed):  # Zeros and ones would hide a fault.
            is_float = jnp.issubdtype(x.dtype, jnp.floating)
            return (np.asarray(x) + random_like(x, 0.1, seed)).astype(x.dtype) if is_float else x

        leaves, structure = jax.tree.flatten(layer.params)
        params = random_like({"up": np.empty((WIDTH, 8)), "down": np.empty((8, WIDTH))}, 0.4)
        own = structure.unflatten(map(perturbed, leaves, range(len(leaves))))
        return loss_fn, params | {"layer": own}, x, layer.variables

    return build


def classes_in(module, base):
    found = (getattr(module, name) for name in dir(module))
    return {x.__name__ for x in found if inspect.isclass(x) and issubclass(x, base)}


def covered(table):
    """An entry is named after its classes, with any variant after a colon."""
    return {name for entry in table for name in entry.partition(":")[0].split()}
