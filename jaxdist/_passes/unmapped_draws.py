"""Keeps the trainer's `vmap`, over replicas, stages or pipelines, from changing the random numbers of a loss.

JAX's default generator gives each key the same numbers with or without `vmap`. A mapped `rbg` draws for all from the
first key, so such operations run for one key after another. XLA does not partition that generator anyway.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, equations
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import is_threefry
from jaxdist._passes.options import PassOptions
from jaxdist._passes.rewrite import Bind, Wrapper, rewrite


def unmap_draws(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    return rewrite(jaxpr, [unmapped_draw]) if any(map(unmapped_draw, equations(jaxpr))) else jaxpr


def unmapped_draw(eqn: core.JaxprEqn) -> Wrapper | None:
    name = eqn.primitive.name
    generates = describe(eqn).kind is Kind.RANDOM or name in ("random_split", "random_fold_in")
    if not generates or any(is_threefry(var.aval) for var in eqn.invars):
        return None
    return _gamma_in_turn if name == "random_gamma" else _in_turn


def _in_turn(bind: Bind, *operands: jax.Array, **params: Any) -> Any:
    return sequential_vmap(lambda *operands: bind(*operands, **params))(*operands)


def _gamma_in_turn(bind: Bind, key: jax.Array, alpha: jax.Array, **params: Any) -> jax.Array:
    """`sequential_vmap` has no backward pass. Each draw depends on its own `alpha` alone, so its slope is enough."""

    @sequential_vmap
    def draws_and_slopes(key: jax.Array, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(functools.partial(bind, key, **params), (alpha,), (jnp.ones_like(alpha),))

    return _with_slopes(alpha, *draws_and_slopes(key, jax.lax.stop_gradient(alpha)))


@jax.custom_jvp
def _with_slopes(alpha: jax.Array, draws: jax.Array, slopes: jax.Array) -> jax.Array:
    return draws


_with_slopes.defjvps(lambda tangent, result, alpha, draws, slopes: tangent * slopes, None, None)
