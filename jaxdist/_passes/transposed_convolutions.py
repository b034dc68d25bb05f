"""Rewrites of transposed convolutions, which let XLA shard their tokens along `sequence`.

JAX computes the filter's gradient as a convolution of the layer's input, with gaps between its entries, by the
cotangent. XLA cannot shard such a convolution, and all-gathers both arrays. With the two operands swapped, the gaps are
in the second. That is the form of a strided convolution's gradient, for which XLA only exchanges halos.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import shape_of
from jaxdist._passes.rewrite import Bind, Wrapper


def swap_filter_gradients(eqn: core.JaxprEqn) -> Wrapper | None:
    """The rule that swaps the operands of each such gradient. A convolution with groups has no swapped form."""
    if eqn.primitive.name != "conv_general_dilated" or max(eqn.params["lhs_dilation"], default=1) == 1:
        return None
    numbers, window, result = eqn.params["dimension_numbers"], shape_of(eqn.invars[1]), shape_of(eqn.outvars[0])
    # Only in a filter's gradient is the window larger than the result.
    window_size = math.prod(window[dim] for dim in numbers.rhs_spec[2:])
    is_filter_gradient = window_size > math.prod(result[dim] for dim in numbers.out_spec[2:]) > 0
    has_groups = eqn.params["feature_group_count"] > 1 or eqn.params["batch_group_count"] > 1
    has_gaps_in_both = max(eqn.params["rhs_dilation"]) > 1
    return _swapped if is_filter_gradient and not has_groups and not has_gaps_in_both else None


def _swapped(bind: Bind, left: jax.Array, right: jax.Array, **params: Any) -> jax.Array:
    """The same convolution, by sliding `left` over `right`. That visits the result's positions in reverse."""
    numbers, padding = params["dimension_numbers"], []
    for i, (low, high) in enumerate(params["padding"]):
        left_span = (left.shape[numbers.lhs_spec[2 + i]] - 1) * params["lhs_dilation"][i] + 1
        right_span = (right.shape[numbers.rhs_spec[2 + i]] - 1) * params["rhs_dilation"][i] + 1
        stride = params["window_strides"][i]
        last_start = (low + left_span + high - right_span) // stride * stride  # of `right`, within the padded `left`
        padding.append((last_start - low, low + left_span - right_span))

    first, second, *spatial = numbers.out_spec
    precision = params["precision"]
    swapped = {
        "dimension_numbers": lax.ConvDimensionNumbers(numbers.rhs_spec, numbers.lhs_spec, (second, first, *spatial)),
        "padding": tuple(padding),
        "lhs_dilation": params["rhs_dilation"],
        "rhs_dilation": params["lhs_dilation"],
        "precision": precision[::-1] if isinstance(precision, tuple) else precision,
    }
    return lax.rev(bind(right, left, **params | swapped), spatial)


def crop_afterwards(eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA aborts on a sharded dim that has gaps and negative padding at its start. This slices the result instead."""
    if eqn.primitive.name != "conv_general_dilated" or swap_filter_gradients(eqn):
        return None
    dims = zip(eqn.params["padding"], eqn.params["lhs_dilation"], strict=True)
    return _cropped if any(low < 0 and dilation > 1 for (low, _), dilation in dims) else None


def _cropped(bind: Bind, left: jax.Array, right: jax.Array, **params: Any) -> jax.Array:
    padding, crop = [], [(0, 0, 0)] * left.ndim
    dims = zip(params["padding"], params["window_strides"], params["dimension_numbers"].out_spec[2:], strict=True)
    for (low, high), stride, dim in dims:
        extra_windows = max(0, math.ceil(-low / stride))
        padding.append((low + extra_windows * stride, high))
        crop[dim] = -extra_windows, 0, 0
    result = bind(left, right, **params | {"padding": tuple(padding)})
    return lax.pad(result, jnp.zeros((), result.dtype), crop)
