"""Runs the forward and the backward pass of a fused attention kernel separately, as ring attention must.

Such a kernel saves its output and the logsumexp of its scores as residuals, and its backward pass recomputes the
weights from those. If we replace the two with the output and the logsumexp over all the keys, the backward pass gives
exactly this kernel call's share of the gradient. JAX has no function for that, but a pullback is a pytree whose leaves
are the residuals, so we can swap them there.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxdist._common.trees import with_leaves

Arrays: TypeAlias = tuple[jax.Array, ...]  # for the query, the key and the value


def forward(kernel: Callable[..., jax.Array], operands: Arrays) -> tuple[jax.Array, jax.Array]:
    """The kernel's result, and its logsumexp as `[examples, heads, queries]`."""
    result, pullback = jax.vjp(kernel, *operands)
    saved = jax.tree.leaves(pullback)
    _, logsumexp_at = _positions(saved, operands, result)
    return result, saved[logsumexp_at]


def backward(
    kernel: Callable[..., jax.Array], operands: Arrays, result: jax.Array, logsumexp: jax.Array, cotangent: jax.Array
) -> Arrays:
    """The gradients of `operands`. Nothing uses the forward pass that this traces, so it is never run."""
    own_result, pullback = jax.vjp(kernel, *operands)
    saved = jax.tree.leaves(pullback)
    result_at, logsumexp_at = _positions(saved, operands, own_result)
    saved[result_at], saved[logsumexp_at] = result, logsumexp
    return with_leaves(pullback, saved)(cotangent)


def _positions(saved: list[Any], operands: Arrays, result: jax.Array) -> tuple[int, int]:
    """Where the result and the logsumexp are among the `saved` arrays. A guess would give wrong gradients."""
    computed = {i: x for i, x in enumerate(saved) if not any(x is operand for operand in operands)}
    results = [i for i, x in computed.items() if (x.shape, x.dtype) == (result.shape, result.dtype)]
    if len(results) > 1:  # A mask can have the same shape.
        results = [i for i in results if saved[i] is result]
    rows = sorted(result.shape[:3])
    logsumexps = [i for i, x in computed.items() if x.dtype == jnp.float32 and sorted(x.shape) == rows]
    if len(results) != 1 or len(logsumexps) != 1:
        types = ", ".join(str(jax.typeof(x)) for x in saved)
        raise NotImplementedError(
            f"Under jax {jax.__version__}, the attention kernel saves {types}, among which the ring cannot tell its "
            "result and its logsumexp. Give jaxdist.attention float32 operands and precision='highest', with which it "
            "runs in blocks."
        )
    return results[0], logsumexps[0]
