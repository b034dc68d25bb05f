"""Constant folding: works out on the host what an equation gives for operands that are known while tracing."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdist._common.trees import is_inexact

# What models do to masks and scales, and all that `jax.numpy` does to an index before it uses it.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne", "add", "sub", "mul", "neg")},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient", "stage", "name"), lambda x: x),
    "div": lambda x, y: x / y if is_inexact(x) else np.trunc(x / y),
    "and": operator.and_,
    "or": operator.or_,
    "not": np.invert,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "select_n": lambda which, *cases: np.choose(which, cases),
}


def _reshape(x: np.ndarray, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> np.ndarray:
    return (x.transpose(dimensions) if dimensions else x).reshape(new_sizes)


def _broadcast(x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    new_dims = [dim for dim in range(len(shape)) if dim not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_dims), shape)


def _slice(x: np.ndarray, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# These also take the equation's parameters.
_SHAPING: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "slice": _slice,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "cumsum": lambda x, axis, reverse: np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis),
}


def folds_elementwise(eqn: Any) -> bool:
    """Whether `fold` can run the equation on single entries of its operands."""
    return eqn.primitive.name in _ARITHMETIC


def can_fold(eqn: Any) -> bool:
    return folds_elementwise(eqn) or eqn.primitive.name in _SHAPING


def fold(eqn: Any, operands: Sequence[Any]) -> np.ndarray:
    """The result of an equation that `can_fold`, for operands on the host."""
    name = eqn.primitive.name
    with np.errstate(all="ignore"):
        result = _SHAPING[name](*operands, **eqn.params) if name in _SHAPING else _ARITHMETIC[name](*operands)
        return np.asarray(result).astype(eqn.outvars[0].aval.dtype)
