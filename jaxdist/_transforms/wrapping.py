"""What `accumulate` and `loss_scaled` share: they hand float32 gradients to an inner transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import checked, mapped_axes
from jaxdist._common.checks import check_instance
from jaxdist._common.trees import cast_like, dtype_of, is_inexact
from jaxdist._transforms.keywords import call_update
from jaxdist._transforms.rehearsal import asks_for_value, with_measurements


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
