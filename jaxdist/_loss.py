"""The user's loss function: what it is given, and what it may return."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist import _flax
from jaxdist._trees import PyTree, dtype_of, named_leaves, select, widen, with_leaves

RESERVED = ("loss", "weight", "loss_scale", "skipped")


class Loss(NamedTuple):
    """What a loss function returns when a bare number is not enough.

    `value`, `weight` and each metric are scalars, or have one entry per example. If all are per example, a batch of
    any size works.

    Attributes:
        value: The mean loss.
        weight: The count that `value` is a mean over, such as the unmasked tokens. By default, the examples.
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


class Keywords(NamedTuple):
    """What a user's function gets if it declares it by name."""

    key: jax.Array | None = None
    variables: PyTree = None
    frozen: PyTree = None
    context: Any = None


class Feed(NamedTuple):
    """A microbatch, or a stack of them."""

    batch: PyTree
    mask: jax.Array | None  # which rows are real, if any are padding
    key: jax.Array


class Tally(NamedTuple):
    """The loss and metrics of some examples, in a form that adds up."""

    weight: Any
    sums: dict[str, Any]

    def metrics(self) -> dict[str, Any]:
        means = jax.tree.map(lambda x: x / jnp.where(self.weight > 0, self.weight, 1), self.sums)
        return means | {"weight": self.weight}


def call(fn: Callable[..., Any], params: PyTree, *args: Any, keywords: Keywords) -> tuple[Any, dict[str, Any]]:
    """What `fn` returns, and by name the variables that it changed: those it returns, or else mutates, as NNX does."""
    params, variables, frozen = _flax.for_model((params, keywords.variables, keywords.frozen), keywords.key)
    offered = keywords._replace(variables=variables, frozen=frozen)._asdict()
    before = dict(named_leaves(variables))
    wanted = {p.name for p in declared(fn, 1 + len(args)) if offered[p.name] is not None or p.default is p.empty}
    out = fn(params, *args, **{name: offered[name] for name in wanted})

    after = dict(named_leaves(out.variables if isinstance(out, Loss) and out.variables is not None else variables))
    for name, new in after.items():
        if name not in before or jnp.shape(new) != jnp.shape(before[name]):
            had = f"shape {jnp.shape(before[name])}" if name in before else f"only {list(before)[:8]}"
            raise ValueError(
                f"The loss returns the variable {name!r} of shape {jnp.shape(new)}, but was given {had}. "
                "Return variables in the structure that you pass to trainer.init(params, variables=...)."
            )
    streams = _flax.held_in("RngState", variables)  # these need not advance, as every call has a fresh key
    return out, {name: x for name, x in after.items() if x is not before[name] and name not in streams}


def declared(fn: Callable[..., Any], positional: int) -> list[inspect.Parameter]:
    """Those of the `Keywords` that `fn` takes after its positional arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # a builtin
        return []
    bound = fn.keywords if isinstance(fn, functools.partial) else {}
    named = [p for i, p in enumerate(parameters) if i >= positional or p.kind is p.KEYWORD_ONLY]
    return [p for p in named if p.name in Keywords._fields and p.name not in bound]


def updated(variables: PyTree, changes: Mapping[str, Any]) -> PyTree:
    leaves = (jnp.asarray(changes[n], dtype_of(x)) if n in changes else x for n, x in named_leaves(variables))
    return with_leaves(variables, leaves)


def parts_of(out: Any, rows: int) -> dict[str, Any]:
    """The numbers in what a loss function returned for `rows` examples, by name."""
    loss = out if isinstance(out, Loss) else Loss(out)
    if not isinstance(loss.metrics, Mapping | None) or any(name in RESERVED for name in loss.metrics or ()):
        raise ValueError(f"metrics={loss.metrics!r} must be a dict, without the trainer's own names {RESERVED}.")
    parts = {"loss": loss.value, "weight": loss.weight, **(loss.metrics or {})}
    if not jax.tree_util.all_leaves([loss.value]):
        raise TypeError(
            f"The loss function returned a {type(loss.value).__name__} as its loss, which must be an array. "
            "To return more, use jaxdist.Loss(value, metrics={...}, variables=...)."
        )
    for name, x in named_leaves(parts):
        if jnp.shape(x) not in ((), (rows,)):
            raise ValueError(
                f"The loss function's {name!r} has shape {jnp.shape(x)}, but must be a scalar or have one entry for "
                f"each of its {rows} examples. Take the mean over the other dims."
            )
    return parts


def tally(out: Any, feed: Feed) -> tuple[jax.Array, Tally]:
    """The mean loss to differentiate, and the tally, of what a loss function returned for `feed`."""
    rows = len(jax.tree.leaves(feed.batch)[0])
    parts = parts_of(out, rows)
    weight = parts.pop("weight")
    weight = lax.stop_gradient(widen((rows if feed.mask is None else 1) if weight is None else weight))
    weight = select((weight > 0) & (True if feed.mask is None else feed.mask), weight, 0)
    each, total = weight if weight.ndim else jnp.full(rows, weight / rows), weight.sum()

    def mean(x: Any) -> jax.Array:
        return (
            (select(each > 0, widen(x), 0) * each).sum() / jnp.where(total > 0, total, 1) if jnp.ndim(x) else widen(x)
        )

    means = jax.tree.map(mean, parts)
    return means["loss"], Tally(total, jax.tree.map(lambda x: select(total > 0, x * total, 0), means))


@dataclasses.dataclass(frozen=True)
class Backward:
    """How the backward pass of one microbatch starts."""

    scale: jax.Array | None  # the loss scale
    pieces: int  # microbatches in the global batch
    mixes: bool  # whether replicas' losses depend on each other, and so must be weighted before they are differentiated

    def start(self, value: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The cotangent of `value`, and the factor that then gives the gradient of `scale * weight * value`."""
        unit = lax.pmean(weight, "data") if self.mixes else weight
        # A scaled cotangent has the size that it would have on one device, so float16 overflows no sooner than there.
        scale, pieces = (1, 1) if self.scale is None else (self.scale, self.pieces)
        cotangent = scale / pieces * weight / jnp.where(unit > 0, unit, 1)
        return cotangent.astype(value.dtype), select(weight > 0, pieces * unit, 0)


def weighted(grads: PyTree, factor: jax.Array) -> PyTree:
    """`factor * grads` in at least float32. A factor of 0 gives 0, also for a NaN."""
    return jax.tree.map(lambda g: select(factor > 0, widen(g) * factor, 0), grads)


def add(total: PyTree, more: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, total, more)
