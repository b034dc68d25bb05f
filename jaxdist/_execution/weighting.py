"""The arithmetic by which the parts of a batch add up to the whole: each counts by the weight that its loss gives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.mean import safe_divide, scaled
from jaxdist._common.trees import PyTree
from jaxdist._passes.half_residuals import vjp_in_half
from jaxdist._plans.mesh import DATA


@dataclasses.dataclass(frozen=True)
class Backward:
    """How the backward pass of one microbatch starts.

    Attributes:
        scale: The loss scale, if there is one.
        parts: The number of microbatches in the global batch.
        is_coupled: Whether one replica's loss depends on the others' through a collective.
        precision: The trainer's.
        unit: The mean weight of the microbatches, where each has divided its sums by a share of its own.
    """

    scale: jax.Array | None
    parts: int
    is_coupled: bool
    precision: str | None
    unit: jax.Array | None = None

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
        unit = lax.pmean(weight, DATA) if self.is_coupled else weight if self.unit is None else self.unit
        scale, parts = (1, 1) if self.scale is None else (self.scale, self.parts)
        cotangent = scale / parts * safe_divide(weight, unit)
        return cotangent.astype(loss.dtype), parts * unit


def add_scaled(total: ArrayTree, grads: ArrayTree, factor: jax.Array) -> PyTree:
    """`total + factor * grads`, in at least float32."""
    return jax.tree.map(lambda x, g: x + scaled(g, factor), total, grads)
