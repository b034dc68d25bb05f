"""Operations that `vmap` or XLA's partitioner get wrong, put in forms that they get right."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxdist._jaxprs import rewritten
from jaxdist._plans.rules import dims_of
from jaxdist._trees import PyTree


def fit_for_compiler(fn: Callable[..., PyTree], replicas: int, fsdp: int) -> Callable[..., PyTree]:
    """`fn`, for a `vmap` over `data` whose result the compiler splits."""

    def substitute(eqn: Any) -> Callable[..., jax.Array] | None:
        name = eqn.primitive.name
        if name == "conv_general_dilated":
            convolve = functools.partial(_convolve, eqn, fsdp)
            # vmap would merge the replicas into one grouped convolution, for which all their activations are gathered.
            apart = jax.shard_map(convolve, in_specs=jax.P(), out_specs=jax.P(), axis_names={"data"}, check_vma=False)
            return apart if replicas > 1 else convolve
        if name == "ragged_dot_general":
            return _with_all_batched(functools.partial(eqn.primitive.bind, **eqn.params))
        if name == "sharding_constraint" and "data" in jax.tree.leaves(tuple(spec := eqn.params["sharding"].spec)):
            return lambda x: lax.with_sharding_constraint(x, _without_data(spec))
        return None

    return rewritten(fn, lambda jaxpr, args: substitute)


def _convolve(eqn: Any, fsdp: int, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Some kernels' gradients have batch groups, for which jax 0.10 gives wrong sums if the examples are split."""
    numbers, groups = eqn.params["dimension_numbers"], eqn.params["batch_group_count"]
    convolve = functools.partial(eqn.primitive.bind, **eqn.params | {"out_sharding": None})
    if groups == 1 or fsdp == 1:
        return convolve(x, kernel)
    one_group = functools.partial(convolve, batch_group_count=1)
    dims = numbers.lhs_spec[0], numbers.rhs_spec[0]
    grouped = (a.reshape(*a.shape[:d], groups, -1, *a.shape[d + 1 :]) for a, d in zip((x, kernel), dims, strict=True))
    return jax.vmap(one_group, dims, numbers.out_spec[1])(*grouped).reshape(eqn.outvars[0].aval.shape)


def _with_all_batched(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For an operation that `vmap` can map only if every operand is batched, on its first dim."""
    wrapped = jax.custom_batching.custom_vmap(lambda *operands: fn(*operands))

    @wrapped.def_vmap
    def _(size: int, batched: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(operands, batched, strict=True)
        return jax.vmap(fn)(*(x if is_batched else lax.broadcast(x, [size]) for x, is_batched in pairs)), True

    return wrapped


def _without_data(spec: jax.P) -> jax.P:
    """A replica's own view of a spec that was written for the global batch."""
    kept = (tuple(axis for axis in axes if axis != "data") for axes in dims_of(spec, 0))
    return jax.P(
        *(entry if entry is jax.P.UNCONSTRAINED else axes or None for entry, axes in zip(spec, kept, strict=True))
    )
