"""The loss and the metrics of some examples, in a form that adds up."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._collectives.mean import safe_divide, scaled
from jaxdist._common.loss import Max, Rows, is_wrapped
from jaxdist._common.trees import lowest


class Totals(NamedTuple):
    weight: Any
    sums: dict[str, Any]  # each mean times the weight, and each `Sum` and `Max` as it is

    @classmethod
    def of(cls, results: dict[str, Any]) -> "Totals":
        """From the results of one call of a loss."""
        weight = jnp.asarray(results["weight"])
        others = {name: x for name, x in results.items() if name != "weight" and not isinstance(x, Rows)}
        return cls(
            weight, jax.tree.map(lambda x: x if is_wrapped(x) else scaled(x, weight), others, is_leaf=is_wrapped)
        )

    def metrics(self) -> dict[str, Any]:
        def metric(x: Any) -> Any:
            return x.value if is_wrapped(x) else safe_divide(x, self.weight)

        return jax.tree.map(metric, self.sums, is_leaf=is_wrapped) | {"weight": self.weight}

    def map(self, on_sum: Callable[..., Any], on_max: Callable[..., Any], *others: "Totals") -> "Totals":
        """Applies one function to all that adds up, and another to the maxima."""

        def apply(*nodes: Any) -> Any:
            return jax.tree.map(on_max if isinstance(nodes[0], Max) else on_sum, *nodes)

        return jax.tree.map(apply, self, *others, is_leaf=is_wrapped)

    def of_nothing(self) -> "Totals":
        """The totals of no examples, in these shapes."""
        return self.map(jnp.zeros_like, lambda x: jnp.full(x.shape, lowest(x.dtype), x.dtype))

    def add(self, other: "Totals") -> "Totals":
        return self.map(jnp.add, jnp.maximum, other)

    def summed(self) -> "Totals":
        """The sum of totals that are stacked on a first dim."""
        return self.map(lambda x: x.sum(0), lambda x: x.max(0))

    def summed_over(self, axis: str) -> "Totals":
        return self.map(lambda x: lax.psum(x, axis), lambda x: lax.pmax(x, axis))

    def only(self, is_kept: jax.Array) -> "Totals":
        """Totals that are stacked on a first dim, with nothing for the entries that are not kept."""
        return jax.tree.map(lambda x, none: jnp.where(_along_first(is_kept, x), x, none), self, self.of_nothing())


def metrics_of_a_pass(batches: Iterable[Totals]) -> dict[str, Any]:
    """They are added up on the host in 64 bits, since a pass may have more tokens than 32 can count."""

    def add(so_far: Totals | None, new: Totals) -> Totals:
        wide = jax.tree.map(lambda x: x.astype(np.promote_types(x.dtype, np.int64)), jax.device_get(new))
        return wide if so_far is None else so_far.map(np.add, np.maximum, wide)

    so_far = latest = None
    for totals in batches:  # Each is read only once the next is under way, so the devices do not wait.
        so_far, latest = so_far if latest is None else add(so_far, latest), totals
    if latest is None:
        raise ValueError("The feed has no examples to evaluate. It serves for one pass: call trainer.feed for each.")
    return add(so_far, latest).metrics()


def _along_first(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(1, like.ndim))
