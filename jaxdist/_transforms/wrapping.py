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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import Axes, checked, mapped_axes, psum
from jaxdist._collectives.mean import safe_divide, scaled, worker_weight
from jaxdist._common.checks import check_instance
from jaxdist._common.trees import cast_like, dtype_of, is_inexact, shapes_of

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
class StepContext:
    """What the trainer has for the chain that is being traced.

    Attributes:
        axes: The replicas' axes.
        is_local: Whether the replicas train models of their own.
        loss: This worker's unscaled loss, which goes with its gradient and its `batch_weight`.
        keywords: This worker's `WORKER_KEYWORDS`.
        gave_value: Whether the `value` among the chain's keywords is the trainer's, and not the user's.
        findings: Shared by all the links, however they are nested.
    """

    axes: Axes
    is_local: bool
    loss: Any
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    gave_value: bool = False
    findings: Findings = dataclasses.field(default_factory=Findings)


_CONTEXT: contextvars.ContextVar[StepContext | None] = contextvars.ContextVar("context", default=None)
# JAX caches traces by function. One from an earlier context, such as that of a jitted link, would hold a stale weight.
_CACHE_KEY = jax.make_user_context(None)


def step_context() -> StepContext | None:
    """None outside the trainer."""
    return _CONTEXT.get()


@contextlib.contextmanager
def in_step_context(context: StepContext | None) -> Iterator[None]:
    token = _CONTEXT.set(context)
    try:
        with _CACHE_KEY(object()) if context else contextlib.nullcontext():
            yield
    finally:
        _CONTEXT.reset(token)


def with_worker_keywords(extra: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a link's `update`, with those that did not get through to it."""
    context = step_context()
    return dict(context.keywords if context else {}) | dict(extra)


def note_sync(axes: Axes) -> None:
    """Says that the links from here on have the mean gradient over `axes`, and so need the mean loss."""
    context = step_context()
    if context and set(context.axes) <= set(axes):
        context.findings.has_synced = True


def call_update(
    update: Callable[..., Any], grads: ArrayTree, state: optax.OptState, params: ArrayTree, extra: Mapping[str, Any]
) -> tuple[Any, optax.OptState]:
    """`update(grads, state, params, **extra)`. Under the trainer, it is tried again with the keywords that it wants.

    Signatures cannot tell what it wants, since a chain's links are hidden in closures or made during the update.
    """
    context, keywords = step_context(), dict(extra)
    if context is None:
        return update(grads, state, params, **keywords)
    if context.gave_value:  # An outer link asked for it. Within a window, the loss is another.
        keywords.pop("value", None)
    own = {name: keywords[name] for name in WORKER_KEYWORDS if name in keywords}
    context = dataclasses.replace(context, keywords=own, gave_value=False)

    while True:
        try:
            with in_step_context(context):  # Under `jit`, an attempt that fails leaves nothing in the program.
                return jax.jit(lambda: update(grads, state, params, **keywords), inline=True)()
        except KeywordError:
            raise
        except (TypeError, KeyError) as error:
            if rejected := [name for name in WORKER_KEYWORDS if name in keywords and _rejects(error, name)]:
                _require_no_other_reader(update, rejected[0], error)
                del keywords[rejected[0]]
            elif "value" not in keywords and _lacks_value(error):
                keywords["value"] = _value(context)
                context = dataclasses.replace(context, gave_value=True)
            elif _lacks_value(error):
                raise KeywordError(
                    f"A link needs the loss as `value`, but a wrapper around it passes on no keywords: {error}. "
                    "Move the link out of the wrapper. In place of optax.MultiSteps, use jaxdist.accumulate."
                ) from error
            elif context.gave_value and _rejects(error, "value"):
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


def _value(context: StepContext) -> jax.Array:
    """The loss of which the optimizer has the gradient: the global one, unless each replica follows its own."""
    context.findings.asks_for_value = True
    if context.loss is None:
        raise KeywordError(
            "The chain inside jaxdist.accumulate asks for the loss as `value`, but this state keeps no loss for its "
            "window. Make the state with trainer.init, given the step's tx_args, or pass tx_args={'value': ...}."
        )
    weight = worker_weight(context.keywords.get("batch_weight"), context.keywords.get("participating"))
    mean = safe_divide(psum(scaled(context.loss, weight), context.axes), psum(weight, context.axes))
    if not context.is_local or context.findings.has_synced:
        return mean
    # A replica without examples has no loss, and a 0 would pass for the best that it has ever seen.
    return jnp.where(weight != 0, context.loss, mean)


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


class ChainSetting(NamedTuple):
    """How the chain will be run."""

    axis: str
    workers: int
    keywords: Mapping[str, Any]  # the user's own


class DryRun(NamedTuple):
    state: optax.OptState  # the shapes after an update
    asks_for_value: bool


_SETTING: contextvars.ContextVar[ChainSetting | None] = contextvars.ContextVar("setting", default=None)


@contextlib.contextmanager
def initializing(setting: ChainSetting) -> Iterator[None]:
    token = _SETTING.set(setting)
    try:
        yield
    finally:
        _SETTING.reset(token)


def asks_for_value(update: Callable[..., Any], state: optax.OptState, params: ArrayTree) -> bool:
    """Whether the trainer will have to give `update` the loss. Outside the trainer, False."""
    dry_run = _dry_run(update, state, params)
    return dry_run is not None and dry_run.asks_for_value


def with_measurements(update: Callable[..., Any], state: optax.OptState, params: ArrayTree) -> optax.OptState:
    """Under the trainer, `state` with zeros for all that it has yet to measure.

    `optax.monitor` starts without its measurements, but a compiled step needs one structure. `optax.snapshot` starts
    with a measurement of the parameters, which would pass for one of the gradients until the first update.
    """
    if _SETTING.get() is None:
        return state
    nodes, structure = jax.tree.flatten(state, is_leaf=_measures)
    later = nodes
    if any(isinstance(node, optax.MonitorState) and not node.measurements for node in nodes):
        dry_run = _dry_run(update, state, params)
        later = nodes if dry_run is None else jax.tree.leaves(dry_run.state, is_leaf=_measures)

    def started(node: Any, after: Any) -> Any:
        if isinstance(node, optax.MonitorState):
            return node._replace(measurements=_zeros(after.measurements))
        return _zeros(node) if isinstance(node, optax.SnapshotState) else node

    return jax.tree.unflatten(structure, map(started, nodes, later))


def _measures(node: Any) -> bool:
    return isinstance(node, optax.MonitorState | optax.SnapshotState)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes_of(tree))


def _dry_run(update: Callable[..., Any], state: optax.OptState, params: ArrayTree) -> DryRun | None:
    setting, findings = _SETTING.get(), Findings()
    if setting is None:
        return None

    def run(state: optax.OptState, params: ArrayTree) -> optax.OptState:
        keywords = {"batch_weight": 1.0, "compute_time": 1.0, **setting.keywords}
        with in_step_context(StepContext((setting.axis,), is_local=False, loss=jnp.zeros(()), findings=findings)):
            return call_update(update, params, state, params, keywords)[1]

    trace = jax.make_jaxpr(run, axis_env=[(setting.axis, setting.workers)], return_shape=True)
    # The update may need a keyword that only the step has. Any other fault is raised again when the step is traced.
    with contextlib.suppress(Exception):
        _, state = trace(*shapes_of((state, params)))
    return DryRun(state, findings.asks_for_value)


class Inner:
    """A wrapped transformation."""

    def __init__(self, inner: optax.GradientTransformation) -> None:
        check_instance("inner", inner, optax.GradientTransformation, "optax.chain(jd.all_reduce(), optax.adam(1e-3))")
        self._init, self._update = optax.with_extra_args_support(inner)

    def init(self, params: ArrayTree) -> optax.OptState:
        return with_measurements(self._update, self._init(params), params)

    def asks_for_value(self, state: optax.OptState, params: ArrayTree) -> bool:
        return asks_for_value(self._update, state, params)

    def inspect(self, grads: ArrayTree, state: optax.OptState, params: ArrayTree, extra: dict[str, Any]) -> None:
        """Lets it refuse already-reduced gradients, which look like a worker's own once mixed with its state."""
        if checked(mapped_axes()):
            jax.eval_shape(lambda: call_update(self._update, grads, state, params, extra))

    def update(
        self, wide: ArrayTree, state: optax.OptState, params: ArrayTree, extra: dict[str, Any], *, like: ArrayTree
    ) -> tuple[ArrayTree, optax.OptState]:
        """Its update on `wide`. The state keeps its dtypes, and updates get those of the gradients `like`."""

        def narrow(update: Any, grad: Any, param: Any) -> Any:
            # Float16 gradients of float32 parameters need float32 updates.
            own = dtype_of(param)
            return update.astype(jnp.promote_types(dtype_of(grad), own) if is_inexact(grad) else own)

        updates, new_state = call_update(self._update, wide, state, params, extra)
        return jax.tree.map(narrow, updates, like, like if params is None else params), cast_like(new_state, state)
