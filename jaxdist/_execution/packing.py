"""A `shard_map` over the replicas that compiles quickly with thousands of arrays.

Whenever the partitioner looks up the sharding of one operand of a `shard_map`, it builds those of all the others, so
its time grows with the square of their number. Here the arrays that all replicas share cross the boundary
concatenated, and are sliced apart on the other side. XLA inlines the `shard_map` after partitioning, and then cancels
each slice against its concatenation, so the compiled program copies nothing.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxdist._common.trees import PyTree, is_inexact, is_offloaded
from jaxdist._plans.mesh import DATA

MANY_ARRAYS = 1000  # With fewer, the added equations cost more time than they save.
_ARRAYS_IN_A_PACK = 32


class _Packed(NamedTuple):
    shared: list[jax.Array]
    per_replica: list[jax.Array]


class _Packing:
    """Concatenates the replicated leaves of a pytree that have the same shape and dtype, and slices them apart."""

    def __init__(self, tree: PyTree, specs: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._per_replica: list[int] = []
        alike = collections.defaultdict(list)
        for i, (x, spec) in enumerate(zip(leaves, jax.tree.leaves(jax.tree.broadcast(specs, tree)), strict=True)):
            if spec == jax.P(DATA):
                self._per_replica.append(i)
            else:
                can_pack = is_inexact(x) and jnp.ndim(x) > 0 and not is_offloaded(x)
                alike[(x.shape, x.dtype) if can_pack else i].append(i)
        step = _ARRAYS_IN_A_PACK
        self._packs = [same[i : i + step] for same in alike.values() for i in range(0, len(same), step)]

    def pack(self, tree: PyTree) -> _Packed:
        leaves = jax.tree.leaves(tree)
        packs = [lax.concatenate([leaves[i] for i in pack], 0) if pack[1:] else leaves[pack[0]] for pack in self._packs]
        return _Packed(packs, [leaves[i] for i in self._per_replica])

    def unpack(self, packed: _Packed) -> PyTree:
        leaves = dict(zip(self._per_replica, packed.per_replica, strict=True))
        for pack, x in zip(self._packs, packed.shared, strict=True):
            leaves.update(zip(pack, jnp.split(x, len(pack)) if pack[1:] else [x], strict=True))
        return jax.tree.unflatten(self._structure, [leaves[i] for i in range(len(leaves))])


def shard_map_over_replicas(
    fn: Callable[..., Any], mesh: Mesh, in_specs: tuple[PyTree, ...], out_specs: PyTree
) -> Callable[..., Any]:
    """An unchecked `shard_map` on a mesh that has only replicas. Each spec is `P()` or `P("data")`."""

    def run(*args: PyTree) -> PyTree:
        if len(jax.tree.leaves(args)) < MANY_ARRAYS:
            return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*args)
        inputs, outputs = _Packing(args, in_specs), []

        def on_device(packed: _Packed) -> _Packed:
            results = fn(*inputs.unpack(packed))
            outputs.append(_Packing(results, out_specs))
            return outputs[0].pack(results)

        specs = _Packed(jax.P(), jax.P(DATA))  # type: ignore[arg-type]
        mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False)
        packed_results = mapped(inputs.pack(args))
        return outputs[0].unpack(packed_results)

    return run
