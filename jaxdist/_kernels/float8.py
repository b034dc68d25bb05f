"""A matmul of activations and weights whose operands are rounded to float8, in the forward and the backward pass.

Each token has a scale of its own, and so has each output feature of the weight. The scales come from the current
values, so there is no state, and no token's result depends on another token. They are powers of two, so applying one
rounds nothing.

The backward pass reuses the float8 operands of the forward pass. There it sums along the dim that their scales vary
in, so it multiplies those scales into the cotangent before it rounds that:

    y[t, n]  = sx[t] * sw[n] * sum_k qx[t, k] * qw[k, n]
    dx[t, k] = sum_n (dy[t, n] * sw[n]) * qw[k, n]
    dw[k, n] = sum_t (dy[t, n] * sx[t]) * qx[t, k]

So a padded token, whose cotangent is zero, has no part in any scale of `dw`, however large its values are.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

FLOAT8 = jnp.dtype(jnp.float8_e4m3fn)  # With a scale for each row, gradients too need its precision more than range.

_EXPONENT_BITS = 0x7F800000  # of a float32
# The scale of a row of zeros. It must be tiny, or such a row's cotangent would set the scales of the others.
_SMALLEST_SCALE = 2.0**-100

Labels = tuple[int, ...]  # a label for each dim, as `jnp.einsum` takes them


class Scaled(NamedTuple):
    """The array `values * scales`. The values are float8, and the scales have length 1 in the dims that share one."""

    values: jax.Array
    scales: jax.Array


class Einsum(NamedTuple):
    """The dims of a matmul, and the type of its result."""

    left: Labels
    right: Labels
    result: Labels
    dtype: Any

    @classmethod
    def of(cls, dot: Any) -> "Einsum":
        """The form of a `dot_general` equation."""
        (left_summed, right_summed), (left_batch, right_batch) = dot.params["dimension_numbers"]
        left_rank, right_rank = (var.aval.ndim for var in dot.invars)
        paired = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
        left, right = tuple(range(left_rank)), tuple(paired.get(dim, left_rank + dim) for dim in range(right_rank))
        free = [label for label in left + right if label not in paired.values()]
        return cls(left, right, (*left_batch, *free), dot.outvars[0].aval.dtype)


def quantize(x: jax.Array, summed: Sequence[int]) -> Scaled:
    """`x` in float8, with one scale for each run of entries along the `summed` dims. It has no gradient."""
    x = lax.stop_gradient(x).astype(jnp.float32)
    # Magnitudes are in the order of their bits, and a maximum of integers needs no separate search for NaN.
    largest = lax.bitcast_convert_type(jnp.abs(x), jnp.int32).max(tuple(summed), keepdims=True, initial=0)
    scales = _scales_for(lax.bitcast_convert_type(largest, jnp.float32))
    return Scaled((x / scales).astype(FLOAT8), scales)


def _scales_for(largest: jax.Array) -> jax.Array:
    """The powers of two that bring these magnitudes into the top half of float8's range."""
    bits = lax.bitcast_convert_type(largest / (float(jnp.finfo(FLOAT8).max) / 2), jnp.int32)
    scales = lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32)
    # A NaN or an infinity becomes a NaN among the values. In a scale, the backward pass would spread it further.
    return jnp.where(jnp.isfinite(scales), jnp.maximum(scales, _SMALLEST_SCALE), 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def matmul(form: Einsum, left: jax.Array, right: jax.Array, rounded_left: Scaled, rounded_right: Scaled) -> jax.Array:
    """The product of the rounded operands. `left` and `right` are not read, but they get the gradients."""
    scales = [_aligned(rounded_left.scales, form.left, form.result)]
    scales.append(_aligned(rounded_right.scales, form.right, form.result))
    return _product(form, rounded_left.values, rounded_right.values, scales, lax.Precision.DEFAULT)


def _forward(form: Einsum, left: jax.Array, right: jax.Array, *rounded: Scaled) -> tuple[jax.Array, Any]:
    types = [jnp.zeros((), x.dtype) for x in (left, right)]
    return matmul(form, left, right, *rounded), (rounded, types)


def _backward(form: Einsum, saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    (left, right), (left_type, right_type) = saved
    of_left = _gradient(Einsum(form.result, form.right, form.left, left_type.dtype), cotangent, right)
    of_right = _gradient(Einsum(form.result, form.left, form.right, right_type.dtype), cotangent, left)
    return of_left, of_right, None, None


matmul.defvjp(_forward, _backward)


def _gradient(form: Einsum, cotangent: jax.Array, other: Scaled) -> jax.Array:
    """The gradient of one operand, from the cotangent and the `other` operand."""
    summed = [dim for dim, label in enumerate(form.left) if label not in form.result]
    rounded = quantize(cotangent.astype(jnp.float32) * _aligned(other.scales, form.right, form.left), summed)
    scales = _aligned(rounded.scales, form.left, form.result)
    # By default a GPU keeps fewer bits of a float8 matmul's sum, which is too few for a sum over all the tokens.
    return _product(form, rounded.values, other.values, [scales], lax.Precision.HIGHEST)


def _product(
    form: Einsum, left: jax.Array, right: jax.Array, scales: Sequence[jax.Array], precision: lax.Precision
) -> jax.Array:
    """The matmul of float8 values, times the scales. Its result is rounded first, so partial sums travel in 16 bits."""
    unscaled_type = jnp.bfloat16 if form.dtype == jnp.bfloat16 else jnp.float32
    operands = left, form.left, right, form.right
    unscaled = jnp.einsum(*operands, form.result, precision=precision, preferred_element_type=unscaled_type)
    return functools.reduce(jnp.multiply, scales, unscaled.astype(jnp.float32)).astype(form.dtype)


def _aligned(scales: jax.Array, labels: Labels, wanted: Labels) -> jax.Array:
    """`scales` with the `wanted` dims, to broadcast against an array that has those. Its other dims have length 1."""
    order = [labels.index(label) for label in wanted if label in labels]
    dropped = [dim for dim in range(len(labels)) if dim not in order]
    shape = [scales.shape[labels.index(label)] if label in labels else 1 for label in wanted]
    return scales.transpose(order + dropped).reshape(shape)
