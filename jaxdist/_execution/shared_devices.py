"""Runs more replicas than there are devices, and spares those that the next round leaves out.

No replica moves. Each device has an equal run of them, the last filled up with zeros, and picks from its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxdist._collectives.axes import mapped_axes
from jaxdist._common.trees import PyTree, is_key
from jaxdist._execution.replicas import PER_REPLICA, map_per_replica, over_replicas, vmap_axes
from jaxdist._plans.mesh import DATA

# How many passes a device needs on average. Its last is seldom full, so several short ones waste less than a long one.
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


class SharedDevices(NamedTuple):
    """Maps a function of one replica, whose arguments have `in_specs`. All its results are per replica."""

    mesh: Mesh
    replicas: int
    in_specs: tuple[PyTree, ...]
    can_be_manual: bool  # whether the function can run in a `shard_map`

    def run(self, fn: Callable[..., Any], args: PyTree, drawn: Drawn | None) -> PyTree:
        devices = self.mesh.shape[DATA]
        each = math.ceil(self.replicas / devices)
        args = map_per_replica(functools.partial(_filled_up, length=each * devices), self.in_specs, args)
        if drawn is None:
            results = self._by_compiler(fn)(*args)
        else:
            flags = _filled_up(drawn.flags, each * devices).reshape(devices, each)
            results = self._only_drawn(fn, math.ceil(drawn.share * each / _PASSES))(flags, args)
        return jax.tree.map(lambda x: x[: self.replicas], results)

    def _by_compiler(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return over_replicas(fn, self.mesh, set(), self.in_specs, PER_REPLICA)

    def _only_drawn(self, fn: Callable[..., Any], at_once: int) -> Callable[[jax.Array, PyTree], PyTree]:
        """In a `shard_map`, each device stops after its own last pass. Otherwise all take as many as the busiest."""
        if not self.can_be_manual or self.mesh.shape[DATA] < self.mesh.size:
            return functools.partial(_in_passes, self._by_compiler(fn), self.in_specs, at_once)
        on_one_device = jax.vmap(fn, vmap_axes(self.in_specs))
        return jax.shard_map(
            functools.partial(_in_passes, on_one_device, self.in_specs, at_once),
            mesh=self.mesh,
            in_specs=(PER_REPLICA, self.in_specs),
            out_specs=PER_REPLICA,
            check_vma=False,
        )


def _in_passes(
    mapped: Callable[..., Any], in_specs: tuple[PyTree, ...], at_once: int, flags: jax.Array, args: PyTree
) -> PyTree:
    """Runs the replicas whose `flags` are set, `at_once` at a time. `flags` has a row for each device in view."""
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
    if is_key(x) or DATA in mapped_axes():
        return x
    return lax.with_sharding_constraint(x, jax.P(DATA, *[jax.P.UNCONSTRAINED] * (x.ndim - 1)))
