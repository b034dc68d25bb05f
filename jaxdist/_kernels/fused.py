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

from jaxdist._kernels import blockwise, tiles
from jaxdist._kernels.operands import (
    UNSEEN,
    Operands,
    Options,
    Partial,
    is_hidden_by,
    on_shards,
    sees_nothing,
    wide_type,
)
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


def attend(kernel: Kernel | None, x: Operands, options: Options) -> jax.Array:
    """Without a `kernel`, by the two passes in tiles."""
    if x.sinks is not None:  # A `vmap` adds to the examples of every operand, and so of every gradient.
        x = x._replace(sinks=jnp.broadcast_to(x.sinks, (len(x.query), x.sinks.shape[1])))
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

    kernel: Kernel | None
    structure: Any
    options: Options
    has_all_keys: bool  # or only some, as in a ring

    def parted(self, arrays: Sequence[Any]) -> tuple[Operands, Sequence[Any]]:
        count = self.structure.num_leaves
        return self.structure.unflatten(arrays[:count]), arrays[count:]

    def in_blocks(self, x: Operands) -> Callable[..., jax.Array]:
        """Attention as a function of `_differentiable(x)`."""
        names = "query", "key", "value", "sinks"
        return lambda *arrays: blockwise.attend(x._replace(**dict(zip(names, arrays, strict=False))), self.options)

    def blind(self, x: Operands) -> jax.Array | None:
        """`[examples, queries, heads]`: the queries that see no key, if there can be any. No kernel takes those."""
        is_banded = (self.options.before, self.options.after) != (None, None)
        may_be = x.mask is not None or (is_banded and x.query.shape[1] != x.key.shape[1])
        return sees_nothing(x, self.options) if may_be and self.has_all_keys else None


def _differentiable(x: Operands) -> tuple[Any, ...]:
    return x[:3] if x.sinks is None else (*x[:3], x.sinks)


def _unless_fill_shows(
    by_back_end: Callable[..., Sequence[jax.Array]],
    in_blocks: Callable[..., Sequence[jax.Array]],
    back_end: Any,
    call: _Call,
    x: Operands,
    *others: jax.Array,
) -> Sequence[jax.Array]:
    """One of the passes. A back end gives hidden keys no weight, so it runs only where the model's mask gives none.

    Each device decides for its own arrays, and alike in both passes. Neither branch communicates.
    """
    if (fill := call.options.fill) is None:
        return by_back_end(back_end, call, x, *others)
    hides = is_hidden_by(fill.value, x, call.options)
    if fill.is_added and (is_blind := call.blind(x)) is not None:  # Such a query still weighs its keys by their scores.
        hides &= ~is_blind.any()
    without_fill = dataclasses.replace(call, options=call.options._replace(fill=None))
    return lax.cond(
        hides,
        lambda: list(by_back_end(back_end, without_fill, x, *others)),
        lambda: list(in_blocks(call, x, *others)),
    )


def _forward_in_blocks(call: _Call, x: Operands) -> Sequence[jax.Array]:
    """Its backward pass is `_backward_by_jax`, which needs no normalizer."""
    return blockwise.attend(x, call.options), jnp.zeros_like(x.query[..., 0], wide_type(x.query))


def _forward(back_end: Any, call: _Call, x: Operands) -> Sequence[jax.Array]:
    found, is_blind = back_end.attend_partly(x, call.options), call.blind(x)
    if is_blind is not None:
        mean_value = jnp.repeat(x.value.mean(1, keepdims=True), x.query.shape[2] // x.value.shape[2], axis=2)
        mixed = jnp.where(is_blind[..., None], mean_value, found.mixed)
        found = Partial(mixed, jnp.where(is_blind, UNSEEN, found.normalizer))
    if x.sinks is not None:
        found = found.merged(Partial.of_no_keys(x))
    return found.mixed.astype(x.query.dtype), found.normalizer


def _backward(back_end: Any, call: _Call, x: Operands, *others: jax.Array) -> Sequence[jax.Array]:
    (mixed, normalizer, cotangent), is_blind = others, call.blind(x)
    d_sinks = [] if x.sinks is None else [Partial(mixed, normalizer).gradient_of(x.sinks, cotangent)]
    if is_blind is not None:
        normalizer = jnp.where(is_blind, _NO_WEIGHT, normalizer)
    d_query, d_key, d_value = back_end.gradients(x, call.options, Partial(mixed, normalizer), cotangent)
    if is_blind is not None and x.sinks is None:
        examples, keys, key_heads, features = x.value.shape
        of_mean = jnp.where(is_blind[..., None], cotangent, 0).sum(1, wide_type(cotangent)) / keys
        d_value += of_mean.reshape(examples, 1, key_heads, -1, features).sum(3).astype(d_value.dtype)
    return [gradient.astype(x.query.dtype) for gradient in (d_query, d_key, d_value)] + d_sinks


def _backward_by_jax(call: _Call, x: Operands, *others: jax.Array) -> Sequence[jax.Array]:
    """To be differentiated again. With all the keys, it does not lean on a normalizer that has no tangent."""
    return (
        jax.vjp(call.in_blocks(x), *_differentiable(x))[1](others[-1])
        if call.has_all_keys
        else _backward(tiles, call, x, *others)
    )


def _tangent_in_blocks(call: _Call, x: Operands, *others: jax.Array) -> Sequence[jax.Array]:
    _, _, *tangents = others
    return [jax.jvp(call.in_blocks(x), _differentiable(x), tuple(tangents))[1]]


def _run(fn: Callable[..., Sequence[jax.Array]], call: _Call, *arrays: jax.Array) -> list[jax.Array]:
    x, others = call.parted(arrays)
    return list(fn(call, x, *others))


def _by_blocks(in_blocks: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    """A primitive's derivative, as that of the same pass in blocks."""
    return jax.jvp(functools.partial(_run, in_blocks, call), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _primitive(
    name: str,
    result_types: Callable[[Operands], Sequence[Any]],
    by_jax: Callable[..., Sequence[jax.Array]],
    by_back_end: Callable[..., Sequence[jax.Array]] | None = None,
) -> core.Primitive:
    """`by_jax` is the same pass in a form that JAX can differentiate."""
    primitive = core.Primitive(f"jaxdist_attention_{name}")
    primitive.multiple_results = True

    def lower(context: Any, *arrays: Any, call: _Call) -> Any:
        run = functools.partial(_run, functools.partial(by_back_end, tiles) if by_back_end else by_jax, call)
        if call.kernel and by_back_end and not _obstacle(context, call.kernel, call):
            on_device = functools.partial(_run, functools.partial(by_back_end, call.kernel), call)
            run = named(f"with {call.kernel.NAME}")(_with_all_axes_manual(on_device))
        elif call.kernel:
            missing = _obstacle(context, call.kernel, call) if by_back_end else None
            run = in_blocks_for(call.kernel, missing or "a forward derivative")(run)
        return mlir.lower_fun(run, multiple_results=True)(context, *arrays)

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
    ad.primitive_jvps[primitive] = functools.partial(_by_blocks, by_jax)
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


def _obstacle(context: Any, kernel: Kernel, call: _Call) -> str | None:
    """Why the kernel cannot take the call that is being lowered."""
    axes = context.module_context.axis_context
    sizes = getattr(getattr(axes, "mesh", None), "shape", {})
    may_be_split = getattr(axes, "num_devices", 1) > 1 or any(
        sizes[axis] > 1 for axis in sizes if axis not in axes.manual_axes
    )
    if tuple(context.platforms or context.module_context.platforms) != (kernel.PLATFORM,):
        return "arrays on the host"
    if may_be_split:
        return "arrays that the compiler splits"
    return kernel.lacks(call.parted(context.avals_in)[0], call.options)


def _result_types(x: Any) -> list[Any]:
    rows, unsharded = x.query.shape[:3], x.query.sharding.update(spec=jax.P())
    normalizer = x.query.update(shape=rows, dtype=wide_type(x.query), sharding=unsharded)
    return [x.query.update(shape=(*rows, x.value.shape[-1])), normalizer]


_forward_p = _primitive(
    "forward",
    _result_types,
    functools.partial(_forward, tiles),
    functools.partial(_unless_fill_shows, _forward, _forward_in_blocks),
)
_backward_p = _primitive(
    "backward",
    lambda x: list(_differentiable(x)),
    _backward_by_jax,
    functools.partial(_unless_fill_shows, _backward, _backward_by_jax),
)
# It is linear in the tangents of what is `_differentiable`, and its transpose is the backward pass.
_tangent_p = _primitive("tangent", lambda x: _result_types(x)[:1], _tangent_in_blocks)


def _differentiate_forward(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    if not call.has_all_keys:  # Only a second derivative comes here, and it needs that of the normalizer too.
        return _by_blocks(functools.partial(_forward, tiles), primals, tangents, call=call)
    mixed, normalizer = _forward_p.bind(*primals, call=call)
    changes = map(ad.instantiate_zeros, _differentiable(call.parted(tangents)[0]))
    (tangent,) = _tangent_p.bind(*primals, mixed, normalizer, *changes, call=call)
    return [mixed, normalizer], [tangent, ad.Zero(jax.typeof(normalizer))]


def _transpose_tangent(cotangents: Sequence[Any], *arrays: Any, call: _Call) -> list[Any]:
    count = call.structure.num_leaves + 2  # with the result and the normalizer
    fixed, tangents = arrays[:count], arrays[count:]
    results = _backward_p.bind(*fixed, ad.instantiate_zeros(cotangents[0]), call=call)
    return [None] * len(fixed) + [
        d if ad.is_undefined_primal(x) else None for d, x in zip(results, tangents, strict=True)
    ]


ad.primitive_jvps[_forward_p] = _differentiate_forward
ad.primitive_transposes[_tangent_p] = _transpose_tangent
