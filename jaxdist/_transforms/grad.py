"""A worker's own gradient, whichever way the workers are mapped."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from chex import ArrayTree

from jaxdist._collectives.axes import AxisName, as_axes, checked, vary, worker_count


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
        worker_count(axes)
        tracked = checked(axes)

        def own_loss(params: ArrayTree) -> tuple[jax.Array, Any]:
            out = fn(params, *args, **kwargs)
            if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError(f"With has_aux=True the function must return (loss, aux), but it returned {out!r}.")
            # A loss that ends in a pmean would otherwise get 1/n of the gradient, and only where checking is on.
            return vary(out[0] if has_aux else out, tracked), out

        grads, out = jax.grad(own_loss, has_aux=True)(jax.tree.map(lambda x: vary(x, tracked), params))
        return out, grads

    return own_value_and_grad
