"""Calling a chain under the trainer, with the keywords that it can take and the loss if it asks for that.

`optax.chain` hands every keyword to every link, and some links, such as `optax.contrib.sam`, reject those that they do
not know. Leaving out `batch_weight` for the whole chain would make `all_reduce` take a mean of means. So the per-worker
keywords also reach this library's links through a context variable, whatever lies in between.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import Axes, psum
from jaxdist._collectives.mean import safe_divide, scaled, worker_weight
from jaxdist._common.trees import holds

WORKER_KEYWORDS = "batch_weight", "compute_time", "participating"
_WRAP = (
    "Wrap the link that rejects it as optax.GradientTransformation(link.init, link.update), "
    "to which a chain passes no keywords."
)


class KeywordError(TypeError, ValueError):
    """A chain cannot be called. To Python that is a `TypeError`; to the user, a chain that the trainer refuses."""


@dataclasses.dataclass
class Findings:
    """What the trace of a chain has shown so far."""

    has_synced: bool = False
    asks_for_value: bool = False


@dataclasses.dataclass(frozen=True)
class Offer:
    """What the trainer has for the chain that is being traced.

    Attributes:
        axes: The replicas' axes.
        is_local: Whether the replicas train models of their own.
        loss: This worker's unscaled loss, which goes with its gradient and its `batch_weight`.
        keywords: This worker's `WORKER_KEYWORDS`.
        is_multi_step: Whether the chain holds an `optax.MultiSteps`.
        gave_value: Whether the `value` among the chain's keywords is the trainer's, and not the user's.
        findings: Shared by all the links, however they are nested.
    """

    axes: Axes
    is_local: bool
    loss: Any
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_multi_step: bool = False
    gave_value: bool = False
    findings: Findings = dataclasses.field(default_factory=Findings)


_OFFER: contextvars.ContextVar[Offer | None] = contextvars.ContextVar("offer", default=None)
# JAX caches traces by function. One from an earlier offer, such as that of a jitted link, would hold a stale weight.
_CACHE_KEY = jax.make_user_context(None)


def current_offer() -> Offer | None:
    """None outside the trainer."""
    return _OFFER.get()


@contextlib.contextmanager
def offering(offer: Offer | None) -> Iterator[None]:
    token = _OFFER.set(offer)
    try:
        with _CACHE_KEY(object()) if offer else contextlib.nullcontext():
            yield
    finally:
        _OFFER.reset(token)


def with_worker_keywords(extra: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a link's `update`, with those that did not get through to it."""
    offer = current_offer()
    offered = dict(offer.keywords if offer else {})
    if offer and offer.is_multi_step:  # Its links get the mean of several gradients, but this is the weight of one.
        offered.pop("batch_weight", None)
    return offered | dict(extra)


def note_sync(axes: Axes) -> None:
    """Says that the links from here on have the mean gradient over `axes`, and so need the mean loss."""
    offer = current_offer()
    if offer and set(offer.axes) <= set(axes):
        offer.findings.has_synced = True


def call_update(
    update: Callable[..., Any], grads: ArrayTree, state: optax.OptState, params: ArrayTree, extra: Mapping[str, Any]
) -> tuple[Any, optax.OptState]:
    """`update(grads, state, params, **extra)`. Under the trainer, it is tried again with the keywords that it wants.

    Signatures cannot tell what it wants, since a chain's links are hidden in closures or made during the update.
    """
    offer, keywords = current_offer(), dict(extra)
    if offer is None:
        return update(grads, state, params, **keywords)
    if offer.gave_value:  # An outer link asked for it. Within a window, the loss is another.
        keywords.pop("value", None)
    own = {name: keywords[name] for name in WORKER_KEYWORDS if name in keywords}
    offer = dataclasses.replace(
        offer, keywords=own, is_multi_step=holds(state, optax.MultiStepsState), gave_value=False
    )

    while True:
        try:
            with offering(offer):  # Under `jit`, an attempt that fails leaves nothing in the program.
                return jax.jit(lambda: update(grads, state, params, **keywords), inline=True)()
        except KeywordError:
            raise
        except (TypeError, KeyError) as error:
            if rejected := [name for name in WORKER_KEYWORDS if name in keywords and _rejects(error, name)]:
                _require_no_other_reader(update, rejected[0], error)
                del keywords[rejected[0]]
                # A sync outside `MultiSteps` now depends on the context variable too.
                offer = dataclasses.replace(offer, is_multi_step=offer.is_multi_step and "batch_weight" in keywords)
            elif "value" not in keywords and _lacks_value(error):
                keywords["value"] = _value(offer)
                offer = dataclasses.replace(offer, gave_value=True)
            elif _lacks_value(error):
                raise KeywordError(
                    f"A link needs the loss as `value`, but a wrapper around it passes on no keywords: {error}. "
                    "Move the link out of the wrapper. In place of optax.MultiSteps, use jaxdist.accumulate."
                ) from error
            elif offer.gave_value and _rejects(error, "value"):
                raise KeywordError(
                    f"One link of the chain needs the loss as `value`, but another rejects it: {error}. {_WRAP}"
                ) from error
            else:
                raise


def _rejects(error: Exception, name: str) -> bool:
    return "unexpected keyword argument" in str(error).lower() and repr(name) in str(error)


def _lacks_value(error: Exception) -> bool:
    if isinstance(error, KeyError):
        return error.args == ("value",)
    return re.search(r"missing \d+ required .*'value'", str(error)) is not None


def _value(offer: Offer) -> jax.Array:
    """The loss of which the optimizer has the gradient: the global one, unless each replica follows its own."""
    offer.findings.asks_for_value = True
    if offer.loss is None:
        raise KeywordError(
            "The chain inside jaxdist.accumulate asks for the loss as `value`, but this state keeps no loss for its "
            "window. Make the state with trainer.init, given the step's tx_args, or pass tx_args={'value': ...}."
        )
    weight = worker_weight(offer.keywords.get("batch_weight"), offer.keywords.get("participating"))
    mean = safe_divide(psum(scaled(offer.loss, weight), offer.axes), psum(weight, offer.axes))
    if not offer.is_local or offer.findings.has_synced:
        return mean
    # A replica without examples has no loss, and a 0 would pass for the best that it has ever seen.
    return jnp.where(weight != 0, offer.loss, mean)


def _require_no_other_reader(update: Callable[..., Any], name: str, error: Exception) -> None:
    """A link of the user's own cannot see the context variable, and would fall back on its default in silence."""
    for function in _functions_in(update, set()):
        code = function.__code__
        is_known = (function.__module__ or "").partition(".")[0] in ("optax", "jaxdist", "jax")
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if not is_known and (name in parameters or name in code.co_consts):
            raise KeywordError(
                f"In the chain, {function.__qualname__} reads {name}, but another link rejects it: {error}. {_WRAP}"
            ) from error


def _functions_in(x: Any, seen: set[int]) -> Iterator[Any]:
    """The functions that `x` holds in closures and containers, at any depth."""
    if id(x) in seen:
        return
    seen.add(id(x))
    parts: list[Any] = []
    if inspect.isfunction(x):
        yield x
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell may be empty.
                parts.append(cell.cell_contents)
    elif inspect.ismethod(x):
        parts = [x.__func__, x.__self__]
    elif isinstance(x, functools.partial):
        parts = [x.func]
    elif isinstance(x, tuple | list | dict):
        parts = list(x.values() if isinstance(x, dict) else x)
    elif type(x).__module__.partition(".")[0] in ("optax", "jaxdist"):
        parts = list(getattr(x, "__dict__", {}).values())
    for part in parts:
        yield from _functions_in(part, seen)
