"""Runs more replicas than there are devices, and spares those that the next round leaves out.

No replica moves. Each device has an equal run of them, the last filled up with zeros, and picks from its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._common.trees import PyTree, is_key
from jaxdist._execution.replicas import map_per_replica
from jaxdist._plans.mesh import DATA

# The busiest device has more drawn replicas than the average one, and all wait for it. Several short passes then waste
# less than two long ones.
_PASSES = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Drawn:
    """For each replica, whether it is to run, and about what `share` of them is."""

    flags: jax.Array
    share: float = dataclasses.field(metadata={"static": True})

    def only(self, stacks: PyTree) -> PyTree:
        """`stacks`, with zeros for the other replicas."""

        def kept(x: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(self.flags, range(1, x.ndim)), x, jnp.zeros_like(x))

        return jax.tree.map(kept, stacks)


def over_shared_devices(
    mapped: Callable[..., Any], in_specs: tuple[PyTree, ...], replicas: int, devices: int, drawn: Drawn | None
) -> Callable[..., Any]:
    """`mapped`, which takes any multiple of `devices` replicas, for this many. All its results are per replica."""
    each = math.ceil(replicas / devices)

    def run(*args: PyTree) -> PyTree:
        args = map_per_replica(functools.partial(_filled_up, length=each * devices), in_specs, args)
        if drawn is None:
            results = mapped(*args)
        else:
            flags = _filled_up(drawn.flags, each * devices).reshape(devices, each)
            results = _in_passes(mapped, in_specs, args, flags, math.ceil(drawn.share * each / _PASSES))
        return jax.tree.map(lambda x: x[:replicas], results)

    return run


def _in_passes(
    mapped: Callable[..., Any], in_specs: tuple[PyTree, ...], args: PyTree, flags: jax.Array, at_once: int
) -> PyTree:
    """Runs the replicas whose `flags` are set, `at_once` of them on each device, until every device is done."""
    devices, each = flags.shape
    # Each device's drawn replicas, and after them an index that is out of range.
    queue = jnp.sort(jnp.where(flags, jnp.arange(each), each), 1)
    queue = jnp.pad(queue, [(0, 0), (0, -each % at_once)], constant_values=each)

    def by_device(x: jax.Array) -> jax.Array:
        return _sharded(x.reshape(devices, len(x) // devices, *x.shape[1:]))

    stacks = map_per_replica(by_device, in_specs, args)

    @jax.jit  # It is needed first for its shapes, and is thus traced only once.
    def one_pass(chosen: jax.Array) -> PyTree:
        take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
        own = map_per_replica(lambda x: _sharded(lax.collapse(take(x, chosen), 0, 2)), in_specs, stacks)
        return jax.tree.map(by_device, mapped(*own))

    def add_pass(index: jax.Array, results: PyTree) -> PyTree:
        chosen = lax.dynamic_slice_in_dim(queue, index * at_once, at_once, 1)
        put = jax.vmap(lambda rows, stack, new: stack.at[rows].set(new, mode="drop"))
        return jax.tree.map(functools.partial(put, chosen), results, one_pass(chosen))

    shapes = jax.eval_shape(one_pass, queue[:, :at_once])
    zeros = jax.tree.map(lambda x: _sharded(jnp.zeros_like(x, shape=(devices, each, *x.shape[2:]))), shapes)
    passes = -(-flags.sum(1).max() // at_once)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), lax.fori_loop(0, passes, add_pass, zeros))


def _filled_up(stack: jax.Array, length: int) -> jax.Array:
    if len(stack) == length:
        return stack
    if is_key(stack):
        return jax.random.wrap_key_data(_filled_up(jax.random.key_data(stack), length), impl=jax.random.key_impl(stack))
    return _sharded(jnp.pad(stack, [(0, length - len(stack))] + [(0, 0)] * (stack.ndim - 1)))


def _sharded(x: jax.Array) -> jax.Array:
    return x if is_key(x) else lax.with_sharding_constraint(x, jax.P(DATA, *[jax.P.UNCONSTRAINED] * (x.ndim - 1)))
