"""Gradient synchronisation, and the gradient of each worker's own loss that it needs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import (
    Axes,
    AxisName,
    as_axes,
    refuse_reduced,
    tracked_axes,
    vary,
    vary_like,
    worker_count,
    worker_index,
)
from jaxdist._collectives.mean import Compressor, MeanState, init_mean, sum_leaves, weighted_mean, worker_weight
from jaxdist._common.checks import check_count, check_instance, check_number
from jaxdist._common.traits import Traits
from jaxdist._common.trees import dtype_of, is_inexact, upcast
from jaxdist._transforms.unsafe_wrappers import refuse_unsafe_wrapper
from jaxdist._transforms.wrapping import step_context, with_worker_keywords

EXACT_MEAN = "exact_mean"  # the named scope by which the trainer finds the sync in a chain
FIRST_MEAN = f"first_{EXACT_MEAN}"  # the same, for a sync of the trainer's own gradients and weights


def value_and_grad(
    fn: Callable[..., Any], axis_name: AxisName = "data", *, has_aux: bool = False
) -> Callable[..., tuple[Any, ArrayTree]]:
    """Like `jax.value_and_grad`, but the gradient is this worker's own under `pmap`, `shard_map` and `vmap` alike.

    Inside `shard_map`, `jax.grad` sums the gradients of replicated parameters over the workers, so that a mean taken
    afterwards is too large by their number. Adam hides the factor; SGD does not.

    Args:
        fn: A function whose first argument is the parameters, and which returns a scalar.
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.
        has_aux: Whether `fn` returns a pair of the scalar and anything else.

    Returns:
        A function with the arguments of `fn`, which returns its result and the gradient for the parameters.

    Example:
        >>> own = jd.value_and_grad(lambda w, x: (w * x).mean())
        >>> @jax.shard_map(mesh=jd.data_parallel().mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
        ... def gradients(w, x):
        ...     return own(w, x)[1][None]
        >>> gradients(0.0, jnp.arange(8.0)).tolist()
        [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
    """
    axes = as_axes(axis_name)

    @functools.wraps(fn)
    def own_value_and_grad(params: ArrayTree, *args: Any, **kwargs: Any) -> tuple[Any, ArrayTree]:
        worker_count(axes)  # It raises if an axis is not bound.
        tracked = tracked_axes(axes)

        def own_loss(params: ArrayTree) -> tuple[jax.Array, Any]:
            out = fn(params, *args, **kwargs)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError(f"With has_aux=True the function must return (loss, aux), but it returned {out!r}.")
            # A loss that ends in a pmean would otherwise get 1/n of the gradient, and only where checking is on.
            return vary(out[0] if has_aux else out, tracked), out

        grads, out = jax.grad(own_loss, has_aux=True)(jax.tree.map(lambda x: vary(x, tracked), params))
        return out, grads

    return own_value_and_grad


def all_reduce(
    axis_name: AxisName = "data", *, compress: Compressor | None = None
) -> optax.GradientTransformationExtraArgs:
    """Gives every worker the mean gradient, `sum(w * g) / sum(w)`. Put it first in the chain.

    `w` is the `batch_weight` keyword of `update`: the examples or tokens behind this worker's gradient, 1 if not
    given, and 0 if `participating=False`. A worker of weight 0 adds nothing, not even its NaN. A weight that is
    negative or NaN makes the mean NaN.

    Args:
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.
        compress: A compressor from `jaxdist.compression`.

    Returns:
        A transformation whose state holds what a compressor has yet to send.

    Example:
        >>> tx = jd.all_reduce()
        >>> def update(grad, tokens):
        ...     return tx.update(grad, tx.init(grad), batch_weight=tokens)[0]
        >>> jax.vmap(update, axis_name="data")(jnp.array([4.0, 0.0]), jnp.array([1, 3])).tolist()
        [1.0, 1.0]
    """
    axes = as_axes(axis_name)
    check_compressor(compress)

    def update(
        updates: ArrayTree, state: MeanState, params: ArrayTree = None, **extra: Any
    ) -> tuple[ArrayTree, MeanState]:
        extra = with_worker_keywords(extra)
        weight = worker_weight(extra.get("batch_weight"), extra.get("participating"))
        refuse_unsafe_wrapper("all_reduce", axes, is_weighted=isinstance(weight, jax.core.Tracer))
        refuse_reduced(updates, axes)
        context = step_context()
        is_first = not compress and context and context.axes == axes and context.has_given(updates, extra)
        if context and is_first and context.is_averaged:
            return updates, state
        # The trainer's lone replica needs no collective for each leaf. Elsewhere, even a sum of one changes a type.
        is_lone_replica = context is not None and worker_count(axes) == 1
        with jax.named_scope("compressed_mean" if compress else FIRST_MEAN if is_first else EXACT_MEAN):
            return weighted_mean(updates, weight, () if is_lone_replica else axes, compress, state)

    return optax.GradientTransformationExtraArgs(lambda params: init_mean(params, compress), update)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RootState:
    """The state of `reduce_to_root`. It has no arrays, and tells checkpoints and metrics which worker is the root."""

    root: int

    def distributed_traits(self) -> Traits:
        return Traits(root=self.root)  # Up to the broadcast, the other workers step their optimizer on zeros.


class TracedRootState(NamedTuple):
    """`RootState` for a root that is an array, as under `optax.inject_hyperparams`."""

    root: jax.Array

    def distributed_traits(self) -> Traits:
        return Traits(root=self.root)


class BroadcastState(NamedTuple):
    def distributed_traits(self) -> Traits:
        return Traits(ends_root=True)


def reduce_to_root(axis_name: AxisName = "data", *, root: int = 0) -> optax.GradientTransformationExtraArgs:
    """Gives worker `root` the mean gradient of `all_reduce`, and the others zeros.

    `optax.chain(reduce_to_root(), optimizer, broadcast())` is a parameter server, and equals all-reduce training.

    Args:
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.
        root: The index of the worker that gets the mean.

    Returns:
        A transformation whose state holds only the root.

    Example:
        >>> tx = jd.reduce_to_root(root=1)
        >>> jax.vmap(lambda g: tx.update(g, tx.init(g))[0], axis_name="data")(jnp.array([4.0, 0.0])).tolist()
        [0.0, 2.0]
    """
    axes, mean = as_axes(axis_name), all_reduce(axis_name)
    check_count("root", root, least=0)

    def init(params: ArrayTree) -> RootState | TracedRootState:
        return TracedRootState(jnp.array(root, jnp.int32)) if isinstance(root, jax.Array) else RootState(int(root))

    def update(updates: ArrayTree, state: Any, params: ArrayTree = None, **extra: Any) -> tuple[ArrayTree, Any]:
        if isinstance(state, TracedRootState):
            state = vary_like(init(params), state)
        is_root = _is_root(root, axes)
        updates, _ = mean.update(updates, MeanState(), params, **extra)
        return jax.tree.map(lambda x: jnp.where(is_root, x, 0) if is_inexact(x) else x, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def broadcast(axis_name: AxisName = "data", *, root: int = 0) -> optax.GradientTransformationExtraArgs:
    """Gives every worker the update of worker `root`.

    Args:
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.
        root: The index of the worker whose update counts.

    Returns:
        A transformation without arrays in its state.

    Example:
        >>> tx = jd.broadcast()
        >>> jax.vmap(lambda u: tx.update(u, tx.init(u))[0], axis_name="data")(jnp.array([4.0, 0.0])).tolist()
        [4.0, 4.0]
    """
    axes = as_axes(axis_name)
    check_count("root", root, least=0)

    def update(updates: ArrayTree, state: Any, params: ArrayTree = None, **extra: Any) -> tuple[ArrayTree, Any]:
        refuse_unsafe_wrapper("broadcast", axes)
        is_root = _is_root(root, axes)
        leaves, treedef = jax.tree.flatten(updates)
        numbers = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(dtype_of(x), jnp.number)}
        own = [jnp.where(is_root, upcast(x) if is_inexact(x) else x, 0) for x in numbers.values()]
        for i, x in zip(numbers, sum_leaves(own, axes), strict=True):
            leaves[i] = x.astype(dtype_of(leaves[i]))
        return jax.tree.unflatten(treedef, leaves), state

    return optax.GradientTransformationExtraArgs(lambda params: BroadcastState(), update)


class NoSyncState(NamedTuple):
    def distributed_traits(self) -> Traits:
        return Traits(replicas_differ=True)


def no_sync() -> optax.GradientTransformationExtraArgs:
    """Passes updates through. It tells the trainer that replicas are meant to differ, as in an ensemble.

    Returns:
        A transformation without arrays in its state.

    Example:
        >>> trainer = jd.distribute(lambda w, x: w * x, optax.chain(jd.no_sync(), optax.sgd(1.0)))
        >>> trainer.step(trainer.init(0.0), jnp.arange(1.0, 9.0))[0].params.tolist()
        [-1.0, -2.0, -3.0, -4.0, -5.0, -6.0, -7.0, -8.0]
    """

    def update(
        updates: ArrayTree, state: NoSyncState, params: ArrayTree = None, **extra: Any
    ) -> tuple[ArrayTree, NoSyncState]:
        return updates, state

    return optax.GradientTransformationExtraArgs(lambda params: NoSyncState(), update)


def check_compressor(compress: Compressor | None) -> None:
    if compress is not None:
        check_instance("compress", compress, Compressor, "jaxdist.compression.int8()")


def _is_root(root: int, axes: Axes) -> jax.Array:
    workers = worker_count(axes)
    check_number("root", root, lambda r: r < workers, f"the index of one of the {workers} workers: 0 to {workers - 1}")
    return worker_index(axes) == root
