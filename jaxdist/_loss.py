"""The user's loss function: what it is given, and what it may return."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from chex import ArrayTree

from jaxdist import _flax
from jaxdist._trees import PyTree, dtype_of, named_leaves, with_leaves

RESERVED = ("loss", "weight", "loss_scale", "skipped")


class Loss(NamedTuple):
    """What a loss function returns when a bare number is not enough.

    `value`, `weight` and each metric are scalars, or have one entry per example. If all are per example, a batch of
    any size works.

    Attributes:
        value: The mean loss.
        weight: The count that `value` is a mean over, such as the unmasked tokens. By default, the examples.
            If it is negative or NaN, so that no mean exists, the loss and the gradient are NaN.
        metrics: A dict of other means, weighted like `value`.
        variables: The new values of those `variables` that the model has updated.

    Example:
        >>> def loss_fn(w, batch):
        ...     errors = (w * batch["x"] - batch["y"]) ** 2
        ...     return jd.Loss(errors.mean(where=batch["mask"]), weight=batch["mask"].sum())
    """

    value: Any
    weight: Any = None
    metrics: Mapping[str, Any] | None = None
    variables: PyTree = None


class LossFn(Protocol):
    """A loss on one device. It returns the mean loss, one loss per example, or a `Loss`."""

    def __call__(self, params: Any, batch: Any, /, *args: Any, **keywords: Any) -> "jax.typing.ArrayLike | Loss": ...


class Keywords(NamedTuple):
    """What a user's function gets if it declares it by name."""

    key: jax.Array | None = None
    variables: PyTree = None
    frozen: PyTree = None
    context: Any = None


def call(fn: Callable[..., Any], params: ArrayTree, *args: Any, keywords: Keywords) -> tuple[Any, dict[str, Any]]:
    """Calls a user's function with those of `keywords` that it declares.

    Returns:
        Its result, and by name the variables that it has changed: those that it returns in a `Loss`, or else those
        that it has mutated, as NNX does.
    """
    params, variables, frozen = _flax.for_model((params, keywords.variables, keywords.frozen), keywords.key)
    offered = keywords._replace(variables=variables, frozen=frozen)._asdict()
    # A keyword for which there is nothing keeps its own default, if it has one.
    wanted = [p.name for p in declared(fn, 1 + len(args)) if offered[p.name] is not None or p.default is p.empty]
    before = dict(named_leaves(variables))
    out = fn(params, *args, **{name: offered[name] for name in wanted})

    returns_variables = isinstance(out, Loss) and out.variables is not None
    after = dict(named_leaves(out.variables if returns_variables else variables))
    for name, new in after.items():
        if name not in before or jnp.shape(new) != jnp.shape(before[name]):
            had = f"shape {jnp.shape(before[name])}" if name in before else f"only {list(before)[:8]}"
            raise ValueError(
                f"The loss returns the variable {name!r} of shape {jnp.shape(new)}, but was given {had}. "
                "Return variables in the structure that you pass to trainer.init(params, variables=...)."
            )
    streams = _flax.held_in("RngState", variables)  # These need not advance, as every call has a fresh key.
    return out, {name: x for name, x in after.items() if x is not before[name] and name not in streams}


def declared(fn: Callable[..., Any], positional: int) -> list[inspect.Parameter]:
    """Those of the `Keywords` that `fn` takes after its positional arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # A builtin has no signature.
        return []
    bound = fn.keywords if isinstance(fn, functools.partial) else {}
    named = [p for i, p in enumerate(parameters) if i >= positional or p.kind is p.KEYWORD_ONLY]
    return [p for p in named if p.name in Keywords._fields and p.name not in bound]


def with_changes(variables: ArrayTree, changes: Mapping[str, Any]) -> PyTree:
    """`variables`, with new values for the leaves that `changes` names. Each keeps its dtype."""
    leaves = (jnp.asarray(changes[n], dtype_of(x)) if n in changes else x for n, x in named_leaves(variables))
    return with_leaves(variables, leaves)


def named_results(out: Any, rows: int) -> dict[str, Any]:
    """The numbers in what a loss function returned for `rows` examples, by name."""
    loss = out if isinstance(out, Loss) else Loss(out)
    if not isinstance(loss.metrics, Mapping | None) or any(name in RESERVED for name in loss.metrics or ()):
        raise ValueError(f"metrics={loss.metrics!r} must be a dict, without the trainer's own names {RESERVED}.")
    results = {"loss": loss.value, "weight": loss.weight, **(loss.metrics or {})}
    if not jax.tree_util.all_leaves([loss.value]):
        raise TypeError(
            f"The loss function returned a {type(loss.value).__name__} as its loss, which must be an array. "
            "To return more, use jaxdist.Loss(value, metrics={...}, variables=...)."
        )
    for name, x in named_leaves(results):
        if jnp.shape(x) not in ((), (rows,)):
            raise ValueError(
                f"The loss function's {name!r} has shape {jnp.shape(x)}, but must be a scalar or have one entry for "
                f"each of its {rows} examples. Take the mean over the other dims."
            )
    return results
