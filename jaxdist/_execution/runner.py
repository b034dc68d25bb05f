"""What a loss in one piece and a pipeline have in common: each takes a replica through some microbatches."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from chex import ArrayTree

from jaxdist._common.trees import PyTree, floats, shapes_of, upcast
from jaxdist._execution.batch_cut import Microbatch
from jaxdist._execution.totals import Totals
from jaxdist._execution.weighting import Backward


class Parts(NamedTuple):
    """One of `params`, `variables` and `frozen`, as a runner wants it."""

    shared: PyTree  # what every stage has
    layers: PyTree  # what is dealt out to the stages along its first dim, or None


class Model(NamedTuple):
    params: Parts
    variables: Parts
    frozen: Parts

    @property
    def layers(self) -> tuple[PyTree, ...]:
        return tuple(parts.layers for parts in self)


class StoredModel(NamedTuple):
    """The model as the state has it. Each field is `(params, variables, frozen)`."""

    arrays: tuple[ArrayTree, ArrayTree, ArrayTree]
    is_per_replica: tuple[PyTree, PyTree, PyTree]  # for each leaf, whether it has a first dim of replicas

    @property
    def params_of_a_replica(self) -> PyTree:
        """Their shapes."""
        shapes, flags = shapes_of(self.arrays[0]), self.is_per_replica[0]
        return jax.tree.map(lambda x, is_stacked: x.update(shape=x.shape[is_stacked:]), shapes, flags)

    def of_a_replica(self) -> Model:
        """The first replica's arrays."""
        return Model(*jax.tree.map(lambda x, is_stacked: x[0] if is_stacked else x, self.arrays, self.is_per_replica))


class Gradients(NamedTuple):
    """What some microbatches give. `factor * grads` is the gradient of the sum of their `scale * weight * loss`."""

    grads: Parts  # a list for the floats of each part of the parameters
    factor: Any
    totals: Totals
    variables: Parts


def zero_grads(model: Model) -> Parts:
    """Where a sum of gradients starts, in at least float32."""
    return Parts(*([jnp.zeros_like(upcast(weight)) for weight in floats(part)] for part in model.params))


class Runner(Protocol):
    """Runs a loss for one replica. The microbatches that it gets together are stacked on a first dim."""

    @property
    def runs_stages(self) -> bool:
        """Whether it makes use of the `stage` axis itself."""

    @property
    def needs_compiler(self) -> bool:
        """Whether it wants the compiler to split it, even where each device could run its own part."""

    def arrange(self, tree: ArrayTree, field: str) -> Parts:
        """The tree that is this field of a `Model`, from the state's shapes into the runner's."""

    def specs(self, field: str) -> Parts:
        """Which part of that tree each device of a replica gets, if the axes are manual. They are a prefix of it."""

    def grad_specs(self) -> Parts:
        """Likewise for the results of `reduce`."""

    def gather(self, model: Model) -> Model:
        """Moves weights to where they are used. It is called once, before all the microbatches."""

    def reduce(self, grads: Parts) -> Parts:
        """Takes the sum of all the microbatches' gradients back the way that their weights came."""

    def constrain(self, grads: Parts, specs: list[jax.P]) -> Parts:
        """`grads`, sharded while they are summed. `specs` are for the floats of the parameters as they are stored."""

    def as_stored(self, grads: Parts, params: ArrayTree) -> list[jax.Array]:
        """The gradients for the floats of `params`. `params` is one replica's shapes, and `grads` every replica's."""

    def evaluate(self, model: Model, microbatches: Microbatch, context: PyTree) -> Totals: ...

    def predict(self, model: Model, microbatches: Microbatch, context: PyTree) -> PyTree:
        """The `Rows` that the loss carries, stacked as the microbatches are."""

    def differentiate(
        self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward
    ) -> Gradients: ...
