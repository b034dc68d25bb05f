"""The runner for a loss that is not pipelined."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import lax

from jaxdist._collectives.axes import compiler_axes
from jaxdist._common.loss import PREDICTIONS, Keywords, LossFn, call, with_changes
from jaxdist._common.trees import PyTree, floats, named_leaves, row, with_floats
from jaxdist._execution.runner import Gradients, Model, Parts
from jaxdist._execution.totals import Totals
from jaxdist._execution.weighting import Backward, Microbatch, loss_and_totals
from jaxdist._tracing.plan_dependence import Merge


class WholeLoss(NamedTuple):
    """Calls the loss in one piece, on a stack of one microbatch.

    Attributes:
        merges: The kind of each variable that the loss updates.
    """

    loss: LossFn
    merges: Mapping[str, Merge]
    runs_stages: bool = False
    needs_compiler: bool = False

    def arrange(self, tree: ArrayTree, field: str) -> Parts:
        return Parts(tree, None)

    def specs(self, field: str) -> Parts:
        return Parts(jax.P(), jax.P())

    def grad_specs(self) -> Parts:
        return self.specs("params")

    def gather(self, model: Model) -> Model:
        return model

    def reduce(self, grads: Parts) -> Parts:
        return grads

    def constrain(self, grads: Parts, specs: list[jax.P]) -> Parts:
        # Left alone, the compiler would keep whole gradients on every device.
        return Parts(lax.with_sharding_constraint(grads.shared, specs), []) if compiler_axes() else grads

    def as_stored(self, grads: Parts, params: ArrayTree) -> list[jax.Array]:
        return grads.shared

    def evaluate(self, model: Model, microbatches: Microbatch, context: PyTree) -> Totals:
        _, (totals, _) = self._forward(model.params.shared, model, row(microbatches, 0), context)
        return totals

    def predict(self, model: Model, microbatches: Microbatch, context: PyTree) -> PyTree:
        out, _ = self._call(model.params.shared, model, row(microbatches, 0), context)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], out.metrics[PREDICTIONS].value)

    def differentiate(self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward) -> Gradients:
        params, microbatch = model.params.shared, row(microbatches, 0)

        def forward(weights: list[jax.Array]) -> tuple[jax.Array, Any]:
            return self._forward(with_floats(params, weights), model, microbatch, context)

        loss, pullback, (totals, changes) = backward.vjp(forward, floats(params), has_aux=True)
        cotangent, factor = backward.start(loss, totals.weight)
        (grads,) = pullback(cotangent)
        variables = self._updated(model.variables.shared, changes, totals.weight, microbatch.mask)
        return Gradients(Parts(grads, []), factor, totals, Parts(variables, None))

    def _forward(
        self, params: ArrayTree, model: Model, microbatch: Microbatch, context: PyTree
    ) -> tuple[jax.Array, Any]:
        out, changes = self._call(params, model, microbatch, context)
        loss, totals = loss_and_totals(out, microbatch)
        return loss, (totals, changes)

    def _call(self, params: ArrayTree, model: Model, microbatch: Microbatch, context: PyTree) -> tuple[Any, Any]:
        keywords = Keywords(microbatch.key, model.variables.shared, model.frozen.shared, context)
        return call(self.loss, params, microbatch.batch, keywords=keywords)

    def _updated(self, variables: ArrayTree, changes: Mapping[str, Any], weight: jax.Array, mask: Any) -> PyTree:
        """Nothing is learnt from padding alone, and a mean by the weight is undefined where that is 0."""
        has_examples = True if mask is None else mask.any()
        old, new = dict(named_leaves(variables)), dict(named_leaves(with_changes(variables, changes)))
        counts = {name: weight != 0 if self.merges[name] is Merge.WEIGHTED_MEAN else has_examples for name in changes}
        return with_changes(variables, {name: jnp.where(counts[name], new[name], old[name]) for name in changes})
