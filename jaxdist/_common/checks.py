"""Argument checks. Traced values pass, because `optax.inject_hyperparams` turns every number into one."""

import itertools
import numbers
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def warn(message: str) -> None:
    """A warning that points at the user's line, however many of our frames and JAX's lie between."""
    frames = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    ours = itertools.takewhile(lambda package: package in ("jaxdist", "jax", "contextlib"), packages)
    warnings.warn(message, stacklevel=1 + len(list(ours)))


def concrete(value: Any) -> Any:
    """A scalar array as a Python number, a traced value as None, anything else as it is."""
    if isinstance(value, jax.core.Tracer):
        return None
    return value.item() if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0 else value


def check_number(name: str, value: Any, holds: Callable[[Any], bool], rule: str) -> None:
    """Raises unless `value` is a real number for which `holds` is true. `rule` says that condition in words."""
    if isinstance(value, jax.core.Tracer):
        return
    number = concrete(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not holds(number):
        raise ValueError(f"{name}={number!r} must be {rule}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    check_number(name, value, lambda n: isinstance(n, int) and n >= least, f"an integer of at least {least}")


def check_positive(name: str, value: Any) -> None:
    check_number(name, value, lambda x: 0 < x < np.inf, "a positive, finite number")


def check_fraction(name: str, value: Any) -> None:
    check_number(name, value, lambda x: 0 < x <= 1, "above 0 and at most 1")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}.")


def check_instance(name: str, value: Any, kind: Any, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name}={value!r} must be a {kind.__name__}, such as {example}.")


def check_memory_limit(memory_limit: Any) -> None:
    if memory_limit is not None:
        check_number("memory_limit", memory_limit, lambda x: x > 0, "a positive number of bytes, such as 16 * 2**30")
