"""The runner for a loss that is not pipelined."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import lax

from jaxdist._analysis.trace import LossInputs, LossOutputs, MicrobatchLoss
from jaxdist._analysis.variables import Merge
from jaxdist._collectives.axes import compiler_axes
from jaxdist._common.loss import PREDICTIONS, with_changes
from jaxdist._common.trees import PyTree, floats, named_leaves, row, with_floats
from jaxdist._execution.batch_cut import Microbatch
from jaxdist._execution.runner import Gradients, Model, Parts
from jaxdist._execution.totals import Totals
from jaxdist._execution.weighting import Backward


class WholeLoss(NamedTuple):
    """Calls the loss in one piece, on a stack of one microbatch.

    Attributes:
        merges: The kind of each variable that the loss updates.
    """

    loss: MicrobatchLoss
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
        return Totals.of(self._call(model.params.shared, model, microbatches, context).results)

    def predict(self, model: Model, microbatches: Microbatch, context: PyTree) -> PyTree:
        results, _ = self._call(model.params.shared, model, microbatches, context)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], results[PREDICTIONS].value)

    def differentiate(self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward) -> Gradients:
        params, variables = model.params.shared, model.variables.shared

        def forward(weights: list[jax.Array]) -> tuple[jax.Array, Any]:
            results, changes = self._call(with_floats(params, weights), model, microbatches, context)
            return results["loss"], (Totals.of(results), changes)

        loss, pullback, (totals, changes) = backward.vjp(forward, floats(params), has_aux=True)
        cotangent, factor = backward.start(loss, totals.weight)
        (grads,) = pullback(cotangent)
        # A mean is undefined where the weight is 0.
        old, new = dict(named_leaves(variables)), dict(named_leaves(with_changes(variables, changes)))
        means = [name for name in changes if self.merges[name] is Merge.WEIGHTED_MEAN]
        changes |= {name: jnp.where(totals.weight != 0, new[name], old[name]) for name in means}
        return Gradients(Parts(grads, []), factor, totals, Parts(with_changes(variables, changes), None))

    def _call(self, params: ArrayTree, model: Model, microbatches: Microbatch, context: PyTree) -> LossOutputs:
        batch, meta = row(microbatches, 0)
        return self.loss(LossInputs(params, model.frozen.shared, model.variables.shared, meta, batch, context))
