"""Runs a vendor's attention kernel only where its wrapper is sound, and in blocks everywhere else.

JAX's wrappers have no forward or second derivative, and their rules for `vmap` and for the partitioner raise, or hand
the kernel operands that do not agree. So the two passes are primitives of our own. A `vmap` only adds to their
examples, any derivative but the first gradient is that of the blocks, and the kernel is chosen as they are lowered,
when the true sizes and the devices are known.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxdist._kernels import blockwise
from jaxdist._kernels.operands import Operands, Options, Partial, on_shards, visible
from jaxdist._kernels.residuals import Arrays

_NO_WEIGHT = 1e30  # a normalizer under which every weight is 0


class Kernel(Protocol):
    """A module with a back end. None of them gets a bias, dropout, or a precision of its own."""

    NAME: str
    PLATFORM: str  # as the compiler calls it

    def lacks(self, x: Operands, options: Options) -> str | None: ...

    def attend_partly(self, x: Operands, options: Options) -> Partial: ...

    def gradients(self, x: Operands, options: Options, whole: Partial, cotangent: jax.Array) -> Arrays: ...


def named(words: str) -> Any:
    """The scope from which the report reads how attention runs."""
    return jax.named_scope(f"attention<{words}>")


def in_blocks_for(kernel: Kernel, missing: str) -> Any:
    return named(f"in blocks, as {kernel.NAME} is not for {missing}")


def attend(kernel: Kernel, x: Operands, options: Options) -> jax.Array:
    leaves, structure = jax.tree.flatten(x)
    return _forward_p.bind(*leaves, call=_Call(kernel, structure, options, has_all_keys=True))[0]


def attend_partly(kernel: Kernel, x: Operands, options: Options) -> Partial:
    leaves, structure = jax.tree.flatten(x)
    return Partial(*_forward_p.bind(*leaves, call=_Call(kernel, structure, options, has_all_keys=False)))


def gradients(kernel: Kernel, x: Operands, options: Options, whole: Partial, cotangent: jax.Array) -> Arrays:
    leaves, structure = jax.tree.flatten(x)
    return tuple(
        _backward_p.bind(*leaves, *whole, cotangent, call=_Call(kernel, structure, options, has_all_keys=False))
    )


@dataclasses.dataclass(frozen=True)
class _Call:
    """The constants of a call. A primitive's operands are the leaves of its `Operands`, and then its own."""

    kernel: Kernel
    structure: Any
    options: Options
    has_all_keys: bool  # or only some, as in a ring

    def parted(self, arrays: Sequence[Any]) -> tuple[Operands, Sequence[Any]]:
        count = self.structure.num_leaves
        return self.structure.unflatten(arrays[:count]), arrays[count:]

    def in_blocks(self, x: Operands) -> Callable[..., jax.Array]:
        return lambda query, key, value: blockwise.attend(x._replace(query=query, key=key, value=value), self.options)

    def blind(self, x: Operands) -> jax.Array | None:
        """`[examples, queries, heads]`: the queries that see no key, if there can be any. No kernel takes those."""
        queries, keys = x.lengths
        may_be = self.has_all_keys and (x.mask is not None or queries != keys)
        seen = visible(x, self.options, jnp.arange(queries), jnp.arange(keys)) if may_be else None
        return None if seen is None else ~seen.any(-1).swapaxes(1, 2)


def _forward_in_blocks(call: _Call, x: Operands) -> Sequence[jax.Array]:
    if call.has_all_keys:  # Its backward pass is then in blocks too, and needs no normalizer.
        return blockwise.attend(x, call.options), jnp.zeros_like(x.query[..., 0], jnp.float32)
    mixed, normalizer = blockwise.attend_partly(x, call.options)
    return mixed.astype(x.query.dtype), normalizer


def _forward_by_kernel(call: _Call, x: Operands) -> Sequence[jax.Array]:
    mixed, normalizer = call.kernel.attend_partly(x, call.options)
    if (is_blind := call.blind(x)) is None:
        return mixed, normalizer
    mean_value = jnp.repeat(x.value.mean(1, keepdims=True), x.query.shape[2] // x.value.shape[2], axis=2)
    return jnp.where(is_blind[..., None], mean_value, mixed), jnp.where(is_blind, _NO_WEIGHT, normalizer)


def _backward_in_blocks(call: _Call, x: Operands, *others: jax.Array) -> Sequence[jax.Array]:
    mixed, normalizer, cotangent = others
    if call.has_all_keys:
        return jax.vjp(call.in_blocks(x), *x[:3])[1](cotangent)
    return [
        d.astype(x.query.dtype) for d in blockwise.gradients(x, call.options, Partial(mixed, normalizer), cotangent)
    ]


def _backward_by_kernel(call: _Call, x: Operands, *others: jax.Array) -> Sequence[jax.Array]:
    mixed, normalizer, cotangent = others
    d_query, d_key, d_value = call.kernel.gradients(x, call.options, Partial(mixed, normalizer), cotangent)
    if (is_blind := call.blind(x)) is not None:
        examples, keys, key_heads, features = x.value.shape
        of_mean = jnp.where(is_blind[..., None], cotangent, 0).reshape(
            examples, len(cotangent[0]), key_heads, -1, features
        )
        d_value += (of_mean.sum((1, 3), jnp.float32)[:, None] / keys).astype(d_value.dtype)
    return d_query, d_key, d_value


def _tangent_in_blocks(call: _Call, x: Operands, *others: jax.Array) -> Sequence[jax.Array]:
    _, _, *tangents = others
    return [jax.jvp(call.in_blocks(x), x[:3], tuple(tangents))[1]]


def _run(fn: Callable[..., Sequence[jax.Array]], call: _Call, *arrays: jax.Array) -> list[jax.Array]:
    x, others = call.parted(arrays)
    return list(fn(call, x, *others))


def _by_blocks(in_blocks: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    """A primitive's derivative, as that of the same pass in blocks."""
    return jax.jvp(functools.partial(_run, in_blocks, call), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _primitive(
    name: str,
    result_types: Callable[[Operands], Sequence[Any]],
    in_blocks: Callable[..., Sequence[jax.Array]],
    by_kernel: Callable[..., Sequence[jax.Array]] | None = None,
) -> core.Primitive:
    primitive = core.Primitive(f"jaxdist_attention_{name}")
    primitive.multiple_results = True

    def lower(context: Any, *arrays: Any, call: _Call) -> Any:
        missing = _obstacle(context, call) if by_kernel else "a forward derivative"
        scope = in_blocks_for(call.kernel, missing) if missing else named(f"with {call.kernel.NAME}")
        chosen = functools.partial(_run, in_blocks if missing or not by_kernel else by_kernel, call)
        return mlir.lower_fun(scope(chosen if missing else _with_all_axes_manual(chosen)), multiple_results=True)(
            context, *arrays
        )

    def as_more_examples(arrays: Sequence[Any], dims: Sequence[int | None], *, call: _Call) -> Any:
        size = next(x.shape[dim] for x, dim in zip(arrays, dims, strict=True) if dim is not None)
        stacks = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims, strict=True)]
        whole = (jnp.broadcast_to(x, (size, stacks[0].shape[1], *x.shape[2:])) for x in stacks)
        results = primitive.bind(*(lax.collapse(x, 0, 2) for x in whole), call=call)
        return [x.reshape(size, -1, *x.shape[1:]) for x in results], [0] * len(results)

    primitive.def_abstract_eval(lambda *types, call: result_types(call.parted(types)[0]))
    primitive.def_impl(lambda *arrays, call: jax.jit(functools.partial(primitive.bind, call=call))(*arrays))
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = as_more_examples
    ad.primitive_jvps[primitive] = functools.partial(_by_blocks, in_blocks)
    return primitive


def _with_all_axes_manual(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Only then does JAX's wrapper leave the partitioner out. Any axis that is not manual yet has one device."""

    def run(*arrays: jax.Array) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.are_all_axes_manual:
            return fn(*arrays)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("device",)) if mesh.empty else mesh):
            return on_shards(fn, (jax.P(),) * len(arrays), jax.P())(*arrays)

    return run


def _obstacle(context: Any, call: _Call) -> str | None:
    """Why the kernel cannot take the call that is being lowered."""
    axes = context.module_context.axis_context
    sizes = getattr(getattr(axes, "mesh", None), "shape", {})
    may_be_split = getattr(axes, "num_devices", 1) > 1 or any(
        sizes[axis] > 1 for axis in sizes if axis not in axes.manual_axes
    )
    if tuple(context.platforms or context.module_context.platforms) != (call.kernel.PLATFORM,):
        return "arrays on the host"
    return (
        "arrays that the compiler splits"
        if may_be_split
        else call.kernel.lacks(call.parted(context.avals_in)[0], call.options)
    )


def _result_types(x: Any) -> list[Any]:
    rows, unsharded = x.query.shape[:3], x.query.sharding.update(spec=jax.P())
    normalizer = x.query.update(shape=rows, dtype=jnp.dtype(jnp.float32), sharding=unsharded)
    return [x.query.update(shape=(*rows, x.value.shape[-1])), normalizer]


_forward_p = _primitive("forward", _result_types, _forward_in_blocks, _forward_by_kernel)
_backward_p = _primitive("backward", lambda x: list(x[:3]), _backward_in_blocks, _backward_by_kernel)
# It is linear in the tangents of the query, the key and the value, and its transpose is the backward pass.
_tangent_p = _primitive("tangent", lambda x: _result_types(x)[:1], _tangent_in_blocks)


def _differentiate_forward(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    if not call.has_all_keys:  # Only a second derivative comes here, and it needs that of the normalizer too.
        return _by_blocks(_forward_in_blocks, primals, tangents, call=call)
    mixed, normalizer = _forward_p.bind(*primals, call=call)
    (tangent,) = _tangent_p.bind(*primals, mixed, normalizer, *map(ad.instantiate_zeros, tangents[:3]), call=call)
    return [mixed, normalizer], [tangent, ad.Zero(jax.typeof(normalizer))]


def _transpose_tangent(cotangents: Sequence[Any], *arrays: Any, call: _Call) -> list[Any]:
    fixed, tangents = arrays[:-3], arrays[-3:]
    results = _backward_p.bind(*fixed, ad.instantiate_zeros(cotangents[0]), call=call)
    return [None] * len(fixed) + [
        d if ad.is_undefined_primal(x) else None for d, x in zip(results, tangents, strict=True)
    ]


ad.primitive_jvps[_forward_p] = _differentiate_forward
ad.primitive_transposes[_tangent_p] = _transpose_tangent
