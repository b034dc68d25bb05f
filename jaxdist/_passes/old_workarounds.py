"""Workarounds for faults of XLA's partitioner that only jax 0.10 has. This file can go when that version does."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import Mesh

from jaxdist._analysis import dim_rules
from jaxdist._analysis.jaxprs import shape_of
from jaxdist._analysis.primitives import describe
from jaxdist._common.trees import upcast
from jaxdist._passes.rewrite import Bind, Rule, Wrapper
from jaxdist._plans.mesh import DATA, SEQUENCE, devices_on, shard_axes, shards_of_a_replica
from jaxdist._plans.specs import gathered_along


def workarounds(mesh: Mesh, replicas: int) -> list[Rule]:
    rules = sum_batch_groups_by_hand, gather_windows, pad_lookups, scatter_at_int32, scatter_at_two_indices
    return [functools.partial(rule, mesh, replicas) for rule in rules]


def has_batch_groups(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> bool:
    """Whether it is the filter's gradient of a grouped convolution, in a replica of several devices."""
    return eqn.primitive.name == "conv_general_dilated" and eqn.params["batch_group_count"] > 1 and mesh.size > replicas


def sum_batch_groups_by_hand(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA gives a grouped convolution a wrong gradient if only some devices shard the examples.

    That gradient is a convolution with batch groups, whose features are the examples. Here each device convolves its
    own examples, and the results are added up.
    """
    if not has_batch_groups(mesh, replicas, eqn):
        return None
    numbers = eqn.params["dimension_numbers"]
    example_dims = numbers.lhs_spec[1], numbers.rhs_spec[1]
    axes = (*([DATA] if replicas == 1 else []), *shard_axes(mesh.shape))
    axes = axes if shape_of(eqn.invars[0])[example_dims[0]] % devices_on(axes, mesh.shape) == 0 else ()

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> jax.Array:
        def on_device(*shards: jax.Array) -> jax.Array:
            term = bind(*shards, **params | {"out_sharding": None})
            return lax.psum(upcast(term), axes).astype(term.dtype)

        in_specs = tuple(jax.P(*[None] * dim, axes or None) for dim in example_dims)
        return jax.shard_map(on_device, in_specs=in_specs, out_specs=jax.P(), check_vma=False)(*operands)

    return wrapper


def scatter_at_int32(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA aborts if it has to pad indices of another type, as for tokens that do not divide."""

    def wrapper(bind: Bind, target: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any) -> jax.Array:
        own, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
        indices = jnp.clip(indices, max(own.min, wanted.min), min(own.max, wanted.max)).astype(jnp.int32)
        return bind(target, indices, updates, **params)

    if mesh.size == 1 or describe(eqn).dim_rule is not dim_rules.scatter:
        return None
    target, indices, _ = eqn.invars
    is_int32 = getattr(indices.aval, "dtype", None) == jnp.int32
    return None if is_int32 or max(shape_of(target), default=0) >= 2**31 else wrapper


def pad_lookups(mesh: Mesh, replicas: int, eqn: Any) -> Wrapper | None:
    """XLA pads indices that do not divide with 0, and adds what pads the updates to a table's row 0."""
    if eqn.primitive.name != "scatter-add":
        return None
    numbers, (_, indices, updates) = eqn.params["dimension_numbers"], map(shape_of, eqn.invars)
    tokens = mesh.shape.get(SEQUENCE, 1)
    rows = shards_of_a_replica(mesh.shape) * (mesh.shape[DATA] if replicas == 1 else 1)

    def missing(dim: int, size: int) -> int:
        if size == 1 or dim in numbers.scatter_indices_batching_dims:
            return 0
        if dim > 0:
            return -size % tokens
        return -size % math.lcm(tokens, rows) if len(indices) == 2 or size % rows else 0

    widths = [(0, missing(dim, size)) for dim, size in enumerate(indices[:-1])]

    def wrapper(bind: Bind, target: jax.Array, at: jax.Array, added: jax.Array, **params: Any) -> jax.Array:
        supply = iter(widths)
        own = [(0, 0) if dim in numbers.update_window_dims else next(supply) for dim in range(len(updates))]
        promises = {"unique_indices": False, "indices_are_sorted": False}
        return bind(target, jnp.pad(at, [*widths, (0, 0)]), jnp.pad(added, own), **params | promises)

    return wrapper if any(after for _, after in widths) else None


def gather_windows(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA gives a convolution a wrong result if its window is sharded along one axis and replicated along another.

    That happens in the gradient of a filter, whose window is a whole example, when `sequence` shards the tokens. It
    also goes wrong if a window is longer than a shard of the input, so such a dim of the input is gathered too.
    """

    def wrapper(bind: Bind, x: jax.Array, window: jax.Array, **params: Any) -> jax.Array:
        numbers = params["dimension_numbers"]
        spatial = zip(numbers.lhs_spec[2:], numbers.rhs_spec[2:], params["rhs_dilation"], strict=True)
        short = [dim for dim, own, dilation in spatial if window.shape[own] * dilation * mesh.size > x.shape[dim]]
        result = bind(gathered_along(x, short), gathered_along(window, numbers.rhs_spec[2:]), **params)
        pairs = zip(numbers.lhs_spec[2:], numbers.out_spec[2:], strict=True)
        return gathered_along(result, [result_dim for dim, result_dim in pairs if dim in short])

    is_at_risk = eqn.primitive.name == "conv_general_dilated" and mesh.size > replicas
    return wrapper if is_at_risk and not has_batch_groups(mesh, replicas, eqn) else None


def scatter_at_two_indices(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """On a CPU, XLA gets `x.at[i].add(y)` and its like wrong if there is one index and its dim is sharded unevenly.

    So the scatter gets a second index, which is out of range and is dropped.
    """

    def wrapper(bind: Bind, target: jax.Array, index: jax.Array, update: jax.Array, **params: Any) -> jax.Array:
        numbers = params["dimension_numbers"]
        if params["mode"] is lax.GatherScatterMode.CLIP:
            windows, one_entry = (
                iter(numbers.update_window_dims),
                numbers.inserted_window_dims + numbers.operand_batching_dims,
            )
            sizes = [1 if dim in one_entry else update.shape[next(windows)] for dim in range(target.ndim)]
            last = [target.shape[dim] - sizes[dim] for dim in numbers.scatter_dims_to_operand_dims]
            index = jnp.clip(index, 0, jnp.broadcast_to(jnp.array(last, index.dtype), index.shape))
        numbers = numbers._replace(
            update_window_dims=tuple(dim + 1 for dim in numbers.update_window_dims),
            scatter_indices_batching_dims=tuple(dim + 1 for dim in numbers.scatter_indices_batching_dims),
        )
        indices = jnp.stack([index, jnp.full_like(index, max(target.shape))])
        changes = {"dimension_numbers": numbers, "mode": lax.GatherScatterMode.FILL_OR_DROP}
        return bind(target, indices, jnp.stack([update, update]), **params | changes)

    if (
        mesh.size == replicas
        or describe(eqn).dim_rule is not dim_rules.scatter
        or mesh.devices.flat[0].platform != "cpu"
    ):
        return None
    *positions, indexed_dims = shape_of(eqn.invars[1])
    return wrapper if math.prod(positions) == 1 and indexed_dims else None
