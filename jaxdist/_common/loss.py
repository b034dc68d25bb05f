"""The user's loss function: what it is given, and what it may return."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from chex import ArrayTree

from jaxdist._common import flax_support
from jaxdist._common.signatures import hide_statics, show_statics
from jaxdist._common.trees import PyTree, dtype_of, is_key, named_leaves, with_leaves


class Sum(NamedTuple):
    """A metric that is added up over microbatches, replicas and a pass, where others are averaged.

    Padding does not count, and the loss's weight plays no part.

    Attributes:
        value: A sum over the examples that the loss was given, of any shape: a count, or a confusion matrix. If it has
            an entry for each example, these are added up too.

    Example:
        >>> def loss_fn(w, x):
        ...     return jd.Loss(w * x, metrics={"odd": jd.Sum((x % 2).sum()), "top": jd.Max(x.max())})
        >>> trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), optax.sgd(1.0)))
        >>> metrics = trainer.evaluate(trainer.init(0.0), jnp.arange(13))
        >>> int(metrics["odd"]), int(metrics["top"])
        (6, 12)
    """

    value: Any


class Max(NamedTuple):
    """A metric of which the largest over microbatches, replicas and a pass is kept, entry by entry.

    Attributes:
        value: The maximum over the examples that the loss was given, of any shape. If it has an entry for each
            example, the largest of these is taken too.
    """

    value: Any


class PerExample(NamedTuple):
    """A metric that comes back as it is, with a row for each example, in the batch's order and without padding.

    For a batch from `feed`, each process gets the rows that it gave, as NumPy arrays.

    Attributes:
        value: An array, or a pytree of arrays, whose first dim counts the examples.

    Example:
        >>> def loss_fn(w, x):
        ...     return jd.Loss((w - x) ** 2, metrics={"error": jd.PerExample(w - x)})
        >>> trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), optax.sgd(1.0)))
        >>> trainer.step(trainer.init(1.0), jnp.arange(3.0))[1]["error"].tolist()
        [1.0, 0.0, -1.0]
    """

    value: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlacedRows:
    """An array of a `PerExample`, in a form that a replica adds up as it does a `Sum`.

    Attributes:
        value: `[calls of the loss on one replica, rows, ...]`, which is zero except for this call.
        dtype: The type that it had before it was widened for the sum.
    """

    value: Any
    dtype: Any = dataclasses.field(metadata={"static": True})


class Predictions(NamedTuple):
    """What `predict` collects: a pytree with a row for each example."""

    value: Any


def is_wrapped(node: Any) -> bool:
    """Whether `node` is a result that says how it is combined, in place of the default mean."""
    return isinstance(node, Sum | Max | PerExample | PlacedRows | Predictions)


def kinds_of(results: PyTree) -> dict[str, type | None]:
    """For each leaf by name, the class that wraps it, such as `Sum`, or None for a mean."""
    nodes = jax.tree.leaves(results, is_leaf=is_wrapped)
    kinds = (type(node) if is_wrapped(node) else None for node in nodes for _ in jax.tree.leaves(node))
    return {name: kind for (name, _), kind in zip(named_leaves(results), kinds, strict=True)}


RESERVED = ("loss", "weight", "loss_scale", "skipped")
PREDICTIONS = "result"  # the name under which `predict` carries what its function returns


class Loss(NamedTuple):
    """What a loss function returns when a bare number is not enough.

    `value`, `weight` and each metric are scalars, or have one entry per example or per token: `[examples, ...]`.

    Attributes:
        value: The mean loss, or the losses to take the mean of.
        weight: The count that `value` is a mean over, such as the unmasked tokens, or the weight of each of its
            entries, such as their mask. By default, the examples. If it is negative or NaN, so that no mean exists,
            the loss and the gradient are NaN.
        metrics: A dict of other means, weighted like `value`, and of any `Sum`, `Max` or `PerExample`.
        variables: The new values of those `variables` that the model has updated.

    Example:
        >>> def loss_fn(w, batch):
        ...     errors = (w * batch["x"] - batch["y"]) ** 2
        ...     return jd.Loss(errors, weight=batch["mask"])
    """

    value: Any
    weight: Any = None
    metrics: Mapping[str, Any] | None = None
    variables: PyTree = None


class LossFn(Protocol):
    """A loss on one device. It returns the loss, one loss per example, or a `Loss`."""

    def __call__(self, params: Any, batch: Any, /, *args: Any, **keywords: Any) -> "jax.typing.ArrayLike | Loss": ...


class Keywords(NamedTuple):
    """What a user's function gets if it declares it by name."""

    key: jax.Array | None = None
    variables: PyTree = None
    frozen: PyTree = None
    context: Any = None


def call_with_keywords(
    fn: Callable[..., Any], params: ArrayTree, *args: Any, keywords: Keywords
) -> tuple[Any, dict[str, Any]]:
    """Calls a user's function with the `keywords` that it declares.

    Returns:
        Its result, and by name the variables that it has changed: those that it returns in a `Loss`, or else those
        that it has mutated, as NNX does.
    """
    params, variables, frozen = flax_support.for_model((params, keywords.variables, keywords.frozen), keywords.key)
    # Showing the statics copies the tree, so it comes before the variables are watched for changes.
    params, variables, frozen = show_statics((params, variables, frozen))
    offered = keywords._replace(variables=variables, frozen=frozen)._asdict()
    # A keyword for which there is nothing keeps its own default, if it has one.
    wanted = [
        p.name for p in declared_keywords(fn, 1 + len(args)) if offered[p.name] is not None or p.default is p.empty
    ]
    before = dict(named_leaves(hide_statics(variables)))
    out = fn(params, *args, **{name: offered[name] for name in wanted})

    returns_variables = isinstance(out, Loss) and out.variables is not None
    after = dict(named_leaves(hide_statics(out.variables if returns_variables else variables)))
    for name, new in after.items():
        if name not in before or jnp.shape(new) != jnp.shape(before[name]):
            had = f"shape {jnp.shape(before[name])}" if name in before else f"only {list(before)[:8]}"
            raise ValueError(
                f"The loss returns the variable {name!r} of shape {jnp.shape(new)}, but was given {had}. "
                "Return variables in the structure that you pass to trainer.init(params, variables=...)."
            )
    streams = flax_support.held_in("RngState", variables)  # These need not advance, as every call has a fresh key.
    return out, {name: x for name, x in after.items() if x is not before[name] and name not in streams}


def declared_keywords(fn: Callable[..., Any], positional: int) -> list[inspect.Parameter]:
    """The parameters of `fn`, after its `positional` ones, that are named after a field of `Keywords`."""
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


def named_results(out: Any, rows: int | None) -> dict[str, Any]:
    """The numbers in what a loss function returned for `rows` examples, by name. An uneven batch has no `rows`."""
    loss = out if isinstance(out, Loss) else Loss(out)
    if not isinstance(loss.metrics, Mapping | None) or any(name in RESERVED for name in loss.metrics or ()):
        raise ValueError(f"metrics={loss.metrics!r} must be a dict, without the trainer's own names {RESERVED}.")
    results = {"loss": loss.value, "weight": loss.weight, **(loss.metrics or {})}
    if not jax.tree_util.all_leaves([loss.value]):
        raise TypeError(
            f"The loss function returned a {type(loss.value).__name__} as its loss, which must be an array. "
            "To return more, use jaxdist.Loss(value, metrics={...}, variables=...)."
        )
    _check_shapes(results, rows, may_be_per_token=isinstance(out, Loss))
    return results


def _check_shapes(results: dict[str, Any], rows: int | None, *, may_be_per_token: bool) -> None:
    """Checks that each mean is a scalar, or has an entry for each example or each token.

    The tokens' shape is that of the loss or of its weight, whichever has more dims. Without `rows`, any first dim may
    count examples, except that what is weighted entry by entry must be as long as the weight.
    """
    longest = max((jnp.shape(x) for x in jax.tree.leaves([results["loss"], results["weight"]])), key=len)
    weights = () if results["weight"] is None else jnp.shape(results["weight"])
    kinds = kinds_of(results)
    for name, x in named_leaves(results):
        shape = jnp.shape(x)
        examples = next(iter(weights * (kinds[name] is None) + shape), 1) if rows is None else rows
        tokens = (examples, *longest[1:]) if may_be_per_token else (examples,)
        if kinds[name] is Predictions and rows is not None and shape[:1] != (rows,):
            raise ValueError(
                f"predict's function returns {name!r} of shape {shape} for {rows} examples, but every array must have "
                "one row for each. Broadcast what all share, such as a cache's position, or pass it as context=."
            )
        if kinds[name] is PerExample and shape[:1] != (examples,):
            raise ValueError(
                f"The metric {name.removesuffix('/value')!r} has shape {shape}, but a PerExample must have one row for "
                f"each of the {examples} examples. Put the examples first, or return a mean without PerExample."
            )
        if kinds[name] is PerExample and is_key(x):
            raise ValueError(
                f"The metric {name.removesuffix('/value')!r} holds random keys, but a metric must hold numbers. "
                "Return jax.random.key_data of them."
            )
        if kinds[name] is None and shape != tokens[: len(shape)]:
            per_token = f", or one for each of its tokens {tokens}" * (len(tokens) > 1)
            raise ValueError(
                f"The loss function's {name!r} has shape {shape}, but must be a scalar or have one entry for each of "
                f"its {examples} examples{per_token}. Take the mean over the other dims. For a loss of each token, "
                "return jaxdist.Loss(losses, weight=mask); for a metric that is no mean, jaxdist.Sum or jaxdist.Max."
            )
