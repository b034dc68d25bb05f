"""How the trainer calls an optax chain, and how this library's wrappers call the chain inside them.

The contract is optax's own: a link that takes keywords must ignore those that it does not know. So the trainer passes
every chain `batch_weight`, the loss as `value`, and the user's keywords. `optax.contrib.sam` is the one exception: it
takes no keywords, so a chain that shows its state is called without the trainer's.

Some wrappers pass no keywords on, and without `batch_weight`, `all_reduce` would take a mean of means. So this
library's links also find the keywords in a context variable, whatever lies between them and the trainer.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import Axes, mapped_axes, psum, tracked_axes, worker_count
from jaxdist._collectives.mean import safe_divide, scaled, worker_weight
from jaxdist._common.checks import check_instance
from jaxdist._common.trees import cast_like, dtype_of, is_inexact, shapes_of

WORKER_KEYWORDS = "batch_weight", "compute_time", "participating"

# What a chain raises when a link lacks a keyword, or gets one that it does not take.
KEYWORD_ERRORS = TypeError, KeyError, ValueError


@dataclasses.dataclass(frozen=True)
class StepContext:
    """What the trainer knows about the step whose chain is being traced.

    Attributes:
        axes: The replicas' axes.
        loss: This worker's unscaled loss, which goes with its gradient and its `batch_weight`.
        replicas_differ: Whether the replicas train models of their own.
        syncs_gradients: Whether the chain has `all_reduce` or `reduce_to_root`.
        keywords: This worker's `WORKER_KEYWORDS` and `value`.
        user_gave_value: Whether `value` is the user's keyword, and not the loss.
        given: The `mean_operands` with which the trainer has called the chain.
        is_averaged: Whether those gradients are the replicas' mean already.
    """

    axes: Axes
    loss: Any
    replicas_differ: bool = False
    syncs_gradients: bool = True
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    user_gave_value: bool = False
    given: Sequence[Any] = ()
    is_averaged: bool = False

    def has_given(self, grads: ArrayTree, keywords: Mapping[str, Any]) -> bool:
        """Whether these are the trainer's own gradients and weights, which no link has changed."""
        return list(map(id, mean_operands(grads, keywords))) == list(map(id, self.given))


def mean_operands(grads: ArrayTree, keywords: Mapping[str, Any]) -> list[Any]:
    """All that the mean of the gradients depends on."""
    return [*jax.tree.leaves(grads), keywords.get("batch_weight"), keywords.get("participating")]


_CONTEXT: contextvars.ContextVar[StepContext | None] = contextvars.ContextVar("context", default=None)
# JAX caches traces by function, so a jitted link would keep the weight of an earlier context. This keeps them apart.
_CACHE_KEY = jax.make_user_context(None)


def step_context() -> StepContext | None:
    """The context of the step that is being traced, or None outside the trainer."""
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
    """The keywords of a link's `update`, with those of the trainer that a wrapper did not pass on."""
    context = step_context()
    return dict(context.keywords if context else {}) | dict(extra)


def with_loss_as_value(context: StepContext, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords` with `value` set to the loss that goes with the gradient, unless the user has given a `value`.

    That is the global loss, or each replica's own if the replicas follow their own gradients.
    """
    if context.user_gave_value:
        return dict(keywords)
    if context.loss is None:
        return {name: x for name, x in keywords.items() if name != "value"}
    weight = worker_weight(keywords.get("batch_weight"), keywords.get("participating"))
    value = safe_divide(psum(scaled(context.loss, weight), context.axes), psum(weight, context.axes))
    if context.replicas_differ and not context.syncs_gradients:
        # A replica without examples has no loss, and a 0 would pass for the best that it has ever seen.
        value = jnp.where(weight != 0, context.loss, value)
    return {**keywords, "value": value}


def call_update(
    update: Callable[..., Any], grads: ArrayTree, state: optax.OptState, params: ArrayTree, extra: Mapping[str, Any]
) -> tuple[Any, optax.OptState]:
    """`update(grads, state, params, **extra)`. Under the trainer, it also puts the keywords into the context."""
    context = step_context()
    if context is None:
        return update(grads, state, params, **extra)
    trainers = WORKER_KEYWORDS if context.user_gave_value else (*WORKER_KEYWORDS, "value")
    context = dataclasses.replace(context, keywords={name: x for name, x in extra.items() if name in trainers})
    if _has_bare_sam(state, context):
        extra = {name: x for name, x in extra.items() if name not in trainers}
    with in_step_context(context):
        return update(grads, state, params, **extra)


def _has_bare_sam(state: optax.OptState, context: StepContext) -> bool:
    """Whether the chain holds `contrib.sam`, and nothing that may need the keywords which `sam` rejects.

    A link of the user's own cannot read the context, and would fall back on its default in silence. So beside such a
    link the keywords are passed as usual, and `sam` must be wrapped.
    """
    links = [type(link) for link in _link_states(state)]
    if optax.contrib.SAMState not in links:
        return False
    has_own_link = any(not link.__module__.startswith(("optax.", "jaxdist.")) for link in links)
    has_own_sync = not (context.syncs_gradients or context.replicas_differ) and worker_count(context.axes) > 1
    return not (has_own_link or has_own_sync or optax.contrib.ReduceLROnPlateauState in links)


def _link_states(state: optax.OptState) -> list[optax.OptState]:
    """The state of each link of a chain, also within nested chains and the optax wrappers that pass keywords on."""
    if isinstance(state, dict) or type(state) is tuple:
        links = state.values() if isinstance(state, dict) else state
        return [inner for link in links for inner in _link_states(link)] or [state]
    for field in "inner_state", "inner_states", "inner_opt_state", "base_optimizer_state":
        if hasattr(state, field):
            return _link_states(getattr(state, field))
    return [state]


class InitContext(NamedTuple):
    """What the trainer knows about the later steps while it calls a chain's `init`."""

    axis: str
    workers: int
    tx_args: Mapping[str, Any]


_INIT_CONTEXT: contextvars.ContextVar[InitContext | None] = contextvars.ContextVar("init_context", default=None)


@contextlib.contextmanager
def in_init_context(context: InitContext) -> Iterator[None]:
    token = _INIT_CONTEXT.set(context)
    try:
        yield
    finally:
        _INIT_CONTEXT.reset(token)


def is_initialized_by_trainer() -> bool:
    return _INIT_CONTEXT.get() is not None


def with_measurements(update: Callable[..., Any], state: optax.OptState, params: ArrayTree) -> optax.OptState:
    """Under the trainer, `state` with zeros for everything that `optax.monitor` and `optax.snapshot` will measure.

    `monitor` starts without its measurements, but a compiled step needs one structure. `snapshot` starts with a
    measurement of the parameters, which would pass for one of the gradients until the first update.
    """
    if (context := _INIT_CONTEXT.get()) is None:
        return state
    nodes, structure = jax.tree.flatten(state, is_leaf=_is_measuring)
    updated_nodes = nodes
    if any(isinstance(node, optax.MonitorState) and not node.measurements for node in nodes):
        updated_nodes = jax.tree.leaves(_dry_run(update, state, params, context).state, is_leaf=_is_measuring)

    def zeroed(node: Any, updated: Any) -> Any:
        if isinstance(node, optax.MonitorState):
            return node._replace(measurements=_zeros(updated.measurements))
        return _zeros(node) if isinstance(node, optax.SnapshotState) else node

    return jax.tree.unflatten(structure, map(zeroed, nodes, updated_nodes))


def _is_measuring(node: Any) -> bool:
    return isinstance(node, optax.MonitorState | optax.SnapshotState)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes_of(tree))


class _DryRun(NamedTuple):
    state: optax.OptState  # the shapes after an update
    uses_loss: bool


def _dry_run(update: Callable[..., Any], state: optax.OptState, params: ArrayTree, init: InitContext) -> _DryRun:
    """Traces one update on shapes, with the keywords that a step will pass."""

    def run(loss: jax.Array, state: optax.OptState, params: ArrayTree) -> tuple[Any, optax.OptState]:
        keywords = {"batch_weight": 1.0, "compute_time": 1.0, "value": loss, **init.tx_args}
        with in_step_context(StepContext((init.axis,), loss, user_gave_value="value" in init.tx_args)):
            return call_update(update, params, state, params, keywords)

    trace = jax.make_jaxpr(run, axis_env=[(init.axis, init.workers)], return_shape=True)
    try:
        jaxpr, (_, new_state) = trace(*shapes_of((0.0, state, params)))
    except KEYWORD_ERRORS:  # It may need a keyword that only the step has. Any other fault is raised again there.
        return _DryRun(state, uses_loss=True)
    operands = [*jaxpr.jaxpr.outvars, *(operand for eqn in jaxpr.eqns for operand in eqn.invars)]
    return _DryRun(new_state, uses_loss=any(operand is jaxpr.jaxpr.invars[0] for operand in operands))


class InnerChain:
    """The transformation inside `accumulate` or `loss_scaled`."""

    def __init__(self, inner: optax.GradientTransformation) -> None:
        check_instance("inner", inner, optax.GradientTransformation, "optax.chain(jd.all_reduce(), optax.adam(1e-3))")
        self._init, self._update = optax.with_extra_args_support(inner)

    def init(self, params: ArrayTree) -> optax.OptState:
        return with_measurements(self._update, self._init(params), params)

    def uses_loss(self, state: optax.OptState, params: ArrayTree) -> bool:
        """Whether an update computes with the loss that the trainer passes as `value`. Outside the trainer, False."""
        context = _INIT_CONTEXT.get()
        return context is not None and _dry_run(self._update, state, params, context).uses_loss

    def refuse_reduced(self, grads: ArrayTree, state: optax.OptState, params: ArrayTree, extra: dict[str, Any]) -> None:
        """Traces an update on the raw gradients, so that a sync inside can refuse them if they are already reduced.

        Once the wrapper has mixed them with its own state, their type no longer shows that.
        """
        if tracked_axes(mapped_axes()):
            jax.eval_shape(lambda: call_update(self._update, grads, state, params, extra))

    def update(
        self, grads: ArrayTree, state: optax.OptState, params: ArrayTree, extra: dict[str, Any], *, like: ArrayTree
    ) -> tuple[ArrayTree, optax.OptState]:
        """The update for float32 `grads`. The state keeps its dtypes, and the updates get those of `like`."""

        def cast_back(update: Any, grad: Any, param: Any) -> Any:
            # Float16 gradients of float32 parameters need float32 updates.
            param_dtype = dtype_of(param)
            return update.astype(jnp.promote_types(dtype_of(grad), param_dtype) if is_inexact(grad) else param_dtype)

        updates, new_state = call_update(self._update, grads, state, params, extra)
        return jax.tree.map(cast_back, updates, like, like if params is None else params), cast_like(new_state, state)
