"""The arithmetic by which the parts of a batch add up to the whole: each counts by the weight that its loss gives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.mean import checked_weight, safe_divide, scaled
from jaxdist._common.loss import Rows, is_wrapped, named_results
from jaxdist._common.trees import PyTree, is_inexact, upcast, weight_dtype
from jaxdist._execution.half_residuals import vjp_in_half
from jaxdist._execution.totals import Totals
from jaxdist._plans.mesh import DATA


class Microbatch(NamedTuple):
    """The examples for one call of the loss, or a stack of such."""

    batch: PyTree
    mask: jax.Array | None  # which rows are real, if any are padding
    key: jax.Array


def loss_and_totals(out: Any, microbatch: Microbatch) -> tuple[jax.Array, Totals]:
    """The mean loss to differentiate, and the totals, from what the loss function returned for `microbatch`."""
    rows = len(jax.tree.leaves(microbatch.batch)[0])
    results = {name: x for name, x in named_results(out, rows).items() if not isinstance(x, Rows)}
    weight = _weight(results.pop("weight"), rows, microbatch.mask, weight_dtype(results["loss"]))
    total, entry_weights = weight.sum(), weight if weight.ndim else jnp.full(rows, weight / rows)

    def mean(x: Any) -> jax.Array:
        x = upcast(x) if is_inexact(x) else jnp.asarray(x, total.dtype)
        if not x.ndim:
            return x
        # An example weighs what its tokens do, and tokens without weights of their own share their example's.
        shared_dims = min(x.ndim, entry_weights.ndim)
        weights = entry_weights.sum(range(shared_dims, entry_weights.ndim))
        x = x.mean(range(shared_dims, x.ndim)) if x.ndim > shared_dims else x
        return safe_divide(scaled(x, weights).sum(), total)

    def summable(x: Any) -> jax.Array:
        return upcast(x) if is_inexact(x) else jnp.asarray(x, jnp.asarray(x).sum().dtype)

    means = jax.tree.map(lambda x: x if is_wrapped(x) else mean(x), results, is_leaf=is_wrapped)
    sums = jax.tree.map(
        lambda x: jax.tree.map(summable, x) if is_wrapped(x) else scaled(x, total), means, is_leaf=is_wrapped
    )
    return means["loss"], Totals(total, sums)


def _weight(declared: Any, rows: int, mask: jax.Array | None, dtype: Any) -> jax.Array:
    """A microbatch's weight, or those of its examples or tokens, with 0 for padding."""
    if declared is None:
        declared = rows if mask is None else jnp.ones(rows)
    weight = checked_weight(lax.stop_gradient(jnp.asarray(declared, dtype)))
    if mask is None:
        return weight
    # A scalar is allowed only where a microbatch is all examples or all padding.
    return jnp.where(jnp.expand_dims(mask, range(1, weight.ndim)) if weight.ndim else mask.any(), weight, 0)


@dataclasses.dataclass(frozen=True)
class Backward:
    """How the backward pass of one microbatch starts.

    Attributes:
        scale: The loss scale, if there is one.
        parts: The number of microbatches in the global batch.
        is_coupled: Whether one replica's loss depends on the others' through a collective.
        precision: The trainer's.
    """

    scale: jax.Array | None
    parts: int
    is_coupled: bool
    precision: str | None

    @property
    def vjp(self) -> Callable[..., Any]:
        """`jax.vjp`, with the precision policy if there is one."""
        return functools.partial(vjp_in_half, self.precision) if self.precision else jax.vjp

    @property
    def lean_vjp(self) -> Callable[..., Any]:
        """For residuals that wait in a buffer. In any precision, it saves no insides of norms and activations."""
        return functools.partial(vjp_in_half, self.precision, in_loop=True)

    def start(self, loss: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The cotangent of `loss`, and the factor for the gradient that comes back.

        The backward pass is linear in its cotangent, so `factor * cotangent = scale * weight` gives the gradient of
        `scale * weight * loss`. That leaves a choice, which is made by

            cotangent = scale / parts * weight / unit        factor = parts * unit

        With `unit = weight`, an example's cotangent is as large as on one device, so float16 overflows no sooner than
        there. But coupled replicas add up their cotangents within the pass, where their weights must already be in
        proportion. They share one `unit`, the mean weight.
        """
        unit = lax.pmean(weight, DATA) if self.is_coupled else weight
        scale, parts = (1, 1) if self.scale is None else (self.scale, self.parts)
        cotangent = scale / parts * safe_divide(weight, unit)
        return cotangent.astype(loss.dtype), parts * unit


def add_scaled(total: ArrayTree, grads: ArrayTree, factor: jax.Array) -> PyTree:
    """`total + factor * grads`, in at least float32."""
    return jax.tree.map(lambda x, g: x + scaled(g, factor), total, grads)
