"""Wraps the vendors' attention kernels, cuDNN and splash attention, in primitives that work under every transformation.

JAX's own wrappers have no forward-mode or second derivative. Their rules for `vmap` and for the partitioner either
raise, or give the kernel operands that do not match. So the forward and the backward pass are primitives of our own:

- A `vmap` is folded into their dim of examples.
- Any derivative other than the first gradient falls back to attention in plain JAX.
- The back end is chosen during lowering, when the final shapes and the devices are known.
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

from jaxdist._common.compiler import CompilerOptions, options_of_program
from jaxdist._kernels import blockwise, tiles
from jaxdist._kernels.operands import (
    MASKED_SCORE,
    AttentionOperands,
    AttentionOptions,
    PartialAttention,
    fully_masked_queries,
    mask_hides_keys,
    on_shards,
    wide_type,
)
from jaxdist._kernels.residuals import Arrays

_NO_WEIGHT = 1e30  # a logsumexp under which every weight is 0


class Kernel(Protocol):
    """The interface of `cudnn.py` and `splash.py`. Neither is given a bias, dropout or a matmul precision."""

    NAME: str
    PLATFORM: str  # as the compiler calls it

    def unsupported(self, x: AttentionOperands, options: AttentionOptions) -> str | None: ...

    def refusal(
        self, x: AttentionOperands, options: AttentionOptions, compiler_options: CompilerOptions, *, is_backward: bool
    ) -> str | None: ...

    def attend_partly(self, x: AttentionOperands, options: AttentionOptions) -> PartialAttention: ...

    def gradients(
        self, x: AttentionOperands, options: AttentionOptions, final: PartialAttention, cotangent: jax.Array
    ) -> Arrays: ...


def named(description: str) -> Any:
    """A named scope from which the report reads how attention runs."""
    return jax.named_scope(f"attention<{description}>")


def in_blocks_for(kernel: Kernel, reason: str) -> Any:
    """The named scope for a call that runs in blocks, because `kernel` does not support it for this `reason`."""
    return named(f"in blocks, as {kernel.NAME} is not for {reason}")


def attend(kernel: Kernel | None, x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    """Attention over all the keys. If `kernel` is None, `tiles.py` runs both passes."""
    if x.sinks is not None:  # Under `vmap`, every operand and gradient needs a real dim of examples.
        x = x._replace(sinks=jnp.broadcast_to(x.sinks, (len(x.query), x.sinks.shape[1])))
    leaves, structure = jax.tree.flatten(x)
    return _forward_p.bind(*leaves, call=_AttentionCall(kernel, structure, options, has_all_keys=True))[0]


def attend_partly(kernel: Kernel, x: AttentionOperands, options: AttentionOptions) -> PartialAttention:
    """The forward pass over some of the keys, for ring attention."""
    leaves, structure = jax.tree.flatten(x)
    call = _AttentionCall(kernel, structure, options, has_all_keys=False)
    return PartialAttention(*_forward_p.bind(*leaves, call=call))


def gradients(
    kernel: Kernel, x: AttentionOperands, options: AttentionOptions, final: PartialAttention, cotangent: jax.Array
) -> Arrays:
    """The backward pass over some of the keys. `final` is the attention over all of them."""
    leaves, structure = jax.tree.flatten(x)
    call = _AttentionCall(kernel, structure, options, has_all_keys=False)
    return tuple(_backward_p.bind(*leaves, *final, cotangent, call=call))


@dataclasses.dataclass(frozen=True)
class _AttentionCall:
    """The static parameters of the primitives below.

    A primitive's operands are the leaves of an `AttentionOperands`, followed by any that only this primitive takes.
    """

    kernel: Kernel | None
    structure: Any
    options: AttentionOptions
    has_all_keys: bool  # or only some, as in a ring
    compiler_options: CompilerOptions = dataclasses.field(default_factory=lambda: options_of_program.value)

    def unflatten(self, arrays: Sequence[Any]) -> tuple[AttentionOperands, Sequence[Any]]:
        """Divides a primitive's operands into the `AttentionOperands` and the rest."""
        count = self.structure.num_leaves
        return self.structure.unflatten(arrays[:count]), arrays[count:]

    def in_blocks(self, x: AttentionOperands) -> Callable[..., jax.Array]:
        """Attention as a function of `_differentiable(x)`."""
        names = "query", "key", "value", "sinks"
        return lambda *arrays: blockwise.attend(x._replace(**dict(zip(names, arrays, strict=False))), self.options)

    def fully_masked(self, x: AttentionOperands) -> jax.Array | None:
        """The queries that see no key, as `[examples, queries, heads]`, or None if there can be none.

        The back ends do not handle such queries, so both passes correct their results afterwards.
        """
        is_banded = (self.options.before, self.options.after) != (None, None)
        is_possible = x.mask is not None or (is_banded and x.query.shape[1] != x.key.shape[1])
        return fully_masked_queries(x, self.options) if is_possible and self.has_all_keys else None


def _differentiable(x: AttentionOperands) -> tuple[Any, ...]:
    """The operands that have a gradient: the query, the key, the value and any sinks."""
    return x[:3] if x.sinks is None else (*x[:3], x.sinks)


def _unless_fill_leaks(
    by_back_end: Callable[..., Sequence[jax.Array]],
    in_blocks: Callable[..., Sequence[jax.Array]],
    back_end: Any,
    call: _AttentionCall,
    x: AttentionOperands,
    *others: jax.Array,
) -> Sequence[jax.Array]:
    """Runs a pass on the back end, or in blocks if the model's finite mask might leave a masked key some weight.

    A back end always gives masked keys a weight of zero. Each device decides for its own arrays, and comes to the same
    decision in both passes. That cannot deadlock, since neither branch communicates.
    """
    if (fill := call.options.fill) is None:
        return by_back_end(back_end, call, x, *others)
    hides = mask_hides_keys(fill.value, x, call.options)
    if fill.is_added and (is_fully_masked := call.fully_masked(x)) is not None:
        # Adding the same value to all of a query's scores changes nothing, so its keys keep their weights.
        hides &= ~is_fully_masked.any()
    without_fill = dataclasses.replace(call, options=call.options._replace(fill=None))
    return lax.cond(
        hides,
        lambda: list(by_back_end(back_end, without_fill, x, *others)),
        lambda: list(in_blocks(call, x, *others)),
    )


def _forward_in_blocks(call: _AttentionCall, x: AttentionOperands) -> Sequence[jax.Array]:
    """The forward pass in blocks. Its logsumexp is a placeholder, since `_backward_by_jax` does not read it."""
    return blockwise.attend(x, call.options), jnp.zeros_like(x.query[..., 0], wide_type(x.query))


def _forward(back_end: Any, call: _AttentionCall, x: AttentionOperands) -> Sequence[jax.Array]:
    """The back end's forward pass, corrected for fully masked queries and for sinks."""
    partial, is_fully_masked = back_end.attend_partly(x, call.options), call.fully_masked(x)
    if is_fully_masked is not None:
        mean_value = jnp.repeat(x.value.mean(1, keepdims=True), x.query.shape[2] // x.value.shape[2], axis=2)
        output = jnp.where(is_fully_masked[..., None], mean_value, partial.output)
        partial = PartialAttention(output, jnp.where(is_fully_masked, MASKED_SCORE, partial.logsumexp))
    if x.sinks is not None:
        partial = partial.merged(PartialAttention.of_no_keys(x))
    return partial.output.astype(x.query.dtype), partial.logsumexp


def _backward(back_end: Any, call: _AttentionCall, x: AttentionOperands, *others: jax.Array) -> Sequence[jax.Array]:
    """The back end's backward pass, with the same corrections. `others` are the output, logsumexp and cotangent."""
    (output, logsumexp, cotangent), is_fully_masked = others, call.fully_masked(x)
    d_sinks = [] if x.sinks is None else [PartialAttention(output, logsumexp).sink_gradient(x.sinks, cotangent)]
    if is_fully_masked is not None:
        logsumexp = jnp.where(is_fully_masked, _NO_WEIGHT, logsumexp)
    d_query, d_key, d_value = back_end.gradients(x, call.options, PartialAttention(output, logsumexp), cotangent)
    if is_fully_masked is not None and x.sinks is None:
        examples, keys, key_heads, features = x.value.shape
        d_mean_value = jnp.where(is_fully_masked[..., None], cotangent, 0).sum(1, wide_type(cotangent)) / keys
        d_value += d_mean_value.reshape(examples, 1, key_heads, -1, features).sum(3).astype(d_value.dtype)
    return [gradient.astype(x.query.dtype) for gradient in (d_query, d_key, d_value)] + d_sinks


def _backward_by_jax(call: _AttentionCall, x: AttentionOperands, *others: jax.Array) -> Sequence[jax.Array]:
    """The backward pass in a form that JAX can differentiate again.

    With all the keys, it must not use the saved logsumexp, because `_differentiate_forward` gives that no tangent.
    """
    if not call.has_all_keys:
        return _backward(tiles, call, x, *others)
    _, pullback = jax.vjp(call.in_blocks(x), *_differentiable(x))
    return pullback(others[-1])


def _tangent_in_blocks(call: _AttentionCall, x: AttentionOperands, *others: jax.Array) -> Sequence[jax.Array]:
    _, _, *tangents = others
    return [jax.jvp(call.in_blocks(x), _differentiable(x), tuple(tangents))[1]]


def _run(fn: Callable[..., Sequence[jax.Array]], call: _AttentionCall, *arrays: jax.Array) -> list[jax.Array]:
    x, others = call.unflatten(arrays)
    return list(fn(call, x, *others))


def _jvp_in_plain_jax(
    in_blocks: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], *, call: _AttentionCall
) -> Any:
    """A primitive's JVP rule, which differentiates the same pass written in plain JAX."""
    return jax.jvp(functools.partial(_run, in_blocks, call), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _primitive(
    name: str,
    result_types: Callable[[AttentionOperands], Sequence[Any]],
    by_jax: Callable[..., Sequence[jax.Array]],
    by_back_end: Callable[..., Sequence[jax.Array]] | None = None,
) -> core.Primitive:
    """Defines the primitive for one pass.

    Args:
        result_types: Gives the abstract results for the abstract operands.
        by_jax: The pass in a form that JAX can differentiate.
        by_back_end: The pass as a function of a back end, which is a vendor's kernel or `tiles`.
    """
    primitive = core.Primitive(f"jaxdist_attention_{name}")
    primitive.multiple_results = True

    def lower(context: Any, *arrays: Any, call: _AttentionCall) -> Any:
        run = functools.partial(_run, functools.partial(by_back_end, tiles) if by_back_end else by_jax, call)
        if call.kernel is None:
            return mlir.lower_fun(run, multiple_results=True)(context, *arrays)
        if by_back_end is None:
            run = in_blocks_for(call.kernel, "a forward derivative")(run)
        elif reason := _why_no_kernel(context, call.kernel, call):
            run = in_blocks_for(call.kernel, reason)(run)
        elif refusal := _refusal_of(call.kernel, call, context.avals_in, is_backward=name == "backward"):
            run = named(f"in blocks, as {refusal}")(run)
        else:
            on_device = functools.partial(_run, functools.partial(by_back_end, call.kernel), call)
            run = named(f"with {call.kernel.NAME}")(_with_all_axes_manual(on_device))
        return mlir.lower_fun(run, multiple_results=True)(context, *arrays)

    def batching_rule(arrays: Sequence[Any], dims: Sequence[int | None], *, call: _AttentionCall) -> Any:
        size = next(x.shape[dim] for x, dim in zip(arrays, dims, strict=True) if dim is not None)
        stacks = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(arrays, dims, strict=True)]
        x, others = call.unflatten(stacks)

        def folded(stack: jax.Array) -> jax.Array:
            return lax.collapse(jnp.broadcast_to(stack, (size, x.query.shape[1], *stack.shape[2:])), 0, 2)

        operands = jax.tree.map(folded, x)
        if x.mask is not None and x.mask.shape[:2] == (1, 1):  # A mask that all examples share stays one mask.
            operands = operands._replace(mask=x.mask[0])
        results = primitive.bind(*jax.tree.leaves(operands), *map(folded, others), call=call)
        return [x.reshape(size, -1, *x.shape[1:]) for x in results], [0] * len(results)

    primitive.def_abstract_eval(lambda *types, call: result_types(call.unflatten(types)[0]))
    primitive.def_impl(lambda *arrays, call: jax.jit(functools.partial(primitive.bind, call=call))(*arrays))
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batching_rule
    ad.primitive_jvps[primitive] = functools.partial(_jvp_in_plain_jax, by_jax)
    return primitive


def _with_all_axes_manual(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with all mesh axes manual, since only then does JAX's wrapper bypass the partitioner.

    Any axis that is not manual yet has a single device.
    """

    def run(*arrays: jax.Array) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.are_all_axes_manual:
            return fn(*arrays)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("device",)) if mesh.empty else mesh):
            return on_shards(fn, (jax.P(),) * len(arrays), jax.P())(*arrays)

    return run


def _why_no_kernel(context: Any, kernel: Kernel, call: _AttentionCall) -> str | None:
    """Why the kernel cannot run the call that is being lowered, or None if it can."""
    axes = context.module_context.axis_context
    sizes = getattr(getattr(axes, "mesh", None), "shape", {})
    may_be_sharded = getattr(axes, "num_devices", 1) > 1 or any(
        sizes[axis] > 1 for axis in sizes if axis not in axes.manual_axes
    )
    if tuple(context.platforms or context.module_context.platforms) != (kernel.PLATFORM,):
        return "arrays on the host"
    if may_be_sharded:
        return "arrays that the compiler splits"
    return kernel.unsupported(call.unflatten(context.avals_in)[0], call.options)


def _refusal_of(kernel: Kernel, call: _AttentionCall, types: Sequence[Any], *, is_backward: bool) -> str | None:
    """The kernel's own reason not to build a pass that it should support, or None."""
    x, _ = call.unflatten([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types])
    return kernel.refusal(x, call.options._replace(fill=None), call.compiler_options, is_backward=is_backward)


def _result_types(x: Any) -> list[Any]:
    rows, unsharded = x.query.shape[:3], x.query.sharding.update(spec=jax.P())
    logsumexp = x.query.update(shape=rows, dtype=wide_type(x.query), sharding=unsharded)
    return [x.query.update(shape=(*rows, x.value.shape[-1])), logsumexp]


_forward_p = _primitive(
    "forward",
    _result_types,
    functools.partial(_forward, tiles),
    functools.partial(_unless_fill_leaks, _forward, _forward_in_blocks),
)
_backward_p = _primitive(
    "backward",
    lambda x: list(_differentiable(x)),
    _backward_by_jax,
    functools.partial(_unless_fill_leaks, _backward, _backward_by_jax),
)
# The JVP of the forward pass. It is linear in the input tangents, and its transpose is the backward pass.
_tangent_p = _primitive("tangent", lambda x: _result_types(x)[:1], _tangent_in_blocks)


def _differentiate_forward(primals: Sequence[Any], tangents: Sequence[Any], *, call: _AttentionCall) -> Any:
    if not call.has_all_keys:  # Only a second derivative comes here, and it needs the logsumexp's tangent too.
        return _jvp_in_plain_jax(functools.partial(_forward, tiles), primals, tangents, call=call)
    output, logsumexp = _forward_p.bind(*primals, call=call)
    input_tangents = map(ad.instantiate_zeros, _differentiable(call.unflatten(tangents)[0]))
    (tangent,) = _tangent_p.bind(*primals, output, logsumexp, *input_tangents, call=call)
    return [output, logsumexp], [tangent, ad.Zero(jax.typeof(logsumexp))]


def _transpose_tangent(cotangents: Sequence[Any], *arrays: Any, call: _AttentionCall) -> list[Any]:
    count = call.structure.num_leaves + 2  # with the output and the logsumexp
    fixed, tangents = arrays[:count], arrays[count:]
    results = _backward_p.bind(*fixed, ad.instantiate_zeros(cotangents[0]), call=call)
    return [None] * len(fixed) + [
        d if ad.is_undefined_primal(x) else None for d, x in zip(results, tangents, strict=True)
    ]


ad.primitive_jvps[_forward_p] = _differentiate_forward
ad.primitive_transposes[_tangent_p] = _transpose_tangent
