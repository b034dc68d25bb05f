"""The `Runner` protocol, the types that runners share, and the runner for a loss without pipeline stages.

A runner takes one replica through a stack of microbatches, forward only or with the gradient. The other implementation
is `Pipeline`, in `_pipeline/run.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import lax

from jaxdist._analysis.jaxprs import as_function
from jaxdist._analysis.trace import LossInputs, LossOutputs, Trace
from jaxdist._analysis.variables import Merge
from jaxdist._collectives.axes import compiler_axes
from jaxdist._collectives.mean import safe_divide, scaled
from jaxdist._common.flax_support import is_overwritten
from jaxdist._common.loss import (
    PREDICTIONS,
    Max,
    PerExample,
    PlacedRows,
    Predictions,
    is_wrapped,
    kinds_of,
    with_changes,
)
from jaxdist._common.trees import (
    PyTree,
    floats,
    is_inexact,
    lowest,
    named_leaves,
    row,
    shapes_of,
    upcast,
    with_floats,
    with_leaves,
)
from jaxdist._execution.batch_layout import Microbatch
from jaxdist._execution.early_mean import Mean, mean_of_gradients
from jaxdist._passes.options import PassOptions
from jaxdist._passes.order import apply_passes
from jaxdist._plans.mesh import DATA

# The name under which the new statistics of Flax's float8 layers travel among the totals, since they are maxima.
STATISTICS = "jaxdist_float8_statistics"


class Totals(NamedTuple):
    """The loss and its metrics, in a form that can be added up over microbatches and replicas."""

    weight: Any
    sums: dict[str, Any]  # each mean times the weight, and each other metric as it is

    @classmethod
    def of(cls, results: dict[str, Any]) -> "Totals":
        """The totals of one call of a loss."""
        weight = jnp.asarray(results["weight"])
        others = {name: x for name, x in results.items() if name != "weight" and not isinstance(x, Predictions)}
        return cls(
            weight, jax.tree.map(lambda x: x if is_wrapped(x) else scaled(x, weight), others, is_leaf=is_wrapped)
        )

    def metrics(self) -> dict[str, Any]:
        """The means, sums and maxima. A `PerExample` stays wrapped, as a process may want only some of its rows."""

        def metric(x: Any) -> Any:
            if isinstance(x, PerExample):
                return x
            return x.value if is_wrapped(x) else safe_divide(x, self.weight)

        return jax.tree.map(metric, self.sums, is_leaf=is_wrapped) | {"weight": self.weight}

    def map(
        self,
        on_sum: Callable[..., Any],
        on_max: Callable[..., Any],
        *others: "Totals",
        on_rows: Callable[..., Any] = lambda rows, *others: rows,
    ) -> "Totals":
        """Applies `on_sum` to the weight and the sums, `on_max` to the maxima, and `on_rows` to any `PerExample`."""

        def apply(*leaves: Any) -> Any:
            return jax.tree.map({Max: on_max, PerExample: on_rows}.get(type(leaves[0]), on_sum), *leaves)

        return jax.tree.map(apply, self, *others, is_leaf=is_wrapped)

    def with_rows_joined(self, in_order: Callable[[jax.Array], jax.Array]) -> "Totals":
        """The replicas' stacked totals, with all `PlacedRows` as a `PerExample`, whose rows are put `in_order`."""

        def joined(x: Any) -> Any:
            is_rows = isinstance(x, PlacedRows)
            return PerExample(in_order(lax.collapse(x.value, 0, 3).astype(x.dtype))) if is_rows else x

        return jax.tree.map(joined, self, is_leaf=is_wrapped)

    def of_nothing(self) -> "Totals":
        """The totals of no examples, in these shapes."""
        return self.map(jnp.zeros_like, lambda x: jnp.full(x.shape, lowest(x.dtype), x.dtype))

    def add(self, other: "Totals") -> "Totals":
        return self.map(jnp.add, jnp.maximum, other)

    def summed(self) -> "Totals":
        """The sum of totals that are stacked on a first dim."""
        return self.map(lambda x: x.sum(0), lambda x: _keeping_nan(functools.partial(jnp.max, axis=0), x))

    def summed_over(self, axis: str) -> "Totals":
        return self.map(
            lambda x: lax.psum(x, axis), lambda x: _keeping_nan(functools.partial(lax.pmax, axis_name=axis), x)
        )

    def only(self, is_kept: jax.Array) -> "Totals":
        """Stacked totals, with each entry that is not kept replaced by the totals of no examples."""

        def kept(x: jax.Array, none: jax.Array) -> jax.Array:
            return jnp.where(_along_first(is_kept, x), x, none)

        return self.map(kept, kept, self.of_nothing())


def metrics_of_a_pass(batches: Iterable[Totals]) -> dict[str, Any]:
    """The metrics of many batches, added up on the host in 64 bits, since their tokens may overflow 32."""

    def widened(x: np.ndarray) -> np.ndarray:
        return x.astype(np.promote_types(x.dtype, np.int64))

    def add(so_far: Totals | None, new: Totals) -> Totals:
        wide = jax.device_get(new).map(widened, widened)
        if so_far is None:
            return wide
        _require_same_shapes(so_far.metrics(), wide.metrics())
        return so_far.map(np.add, np.maximum, wide, on_rows=lambda *x: np.concatenate(x))

    so_far = latest = None
    for totals in batches:  # Each is read only once the next is under way, so the devices do not wait.
        if latest is not None:
            so_far = add(so_far, latest)
        latest = totals
    if latest is None:
        raise ValueError("The feed has no examples to evaluate. It serves for one pass: call trainer.feed for each.")
    return add(so_far, latest).metrics()


def _require_same_shapes(these: dict[str, Any], those: dict[str, Any]) -> None:
    """Raises for metrics that NumPy would broadcast against each other, or could not join."""
    kinds, shapes = kinds_of(these), {name: np.shape(x) for name, x in named_leaves(those)}
    for name, x in named_leaves(these):
        has_rows, other = kinds[name] is PerExample, shapes.get(name)
        if other is None or np.shape(x)[has_rows:] != other[has_rows:]:
            fix = "Pad or reduce its rows to one shape" if has_rows else "Reduce it to one shape"
            example = "PerExample(values.sum(1))" if has_rows else "Sum(values.sum(0))"
            raise ValueError(
                f"The metric {name!r} has shape {np.shape(x)} in one batch and {other} in another, so they "
                f"cannot be combined. {fix} in the loss, as in jaxdist.{example}."
            )


def _keeping_nan(maximum: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`maximum(x)`, or NaN if any entry is NaN. A maximum across devices would ignore it."""
    if not is_inexact(x):
        return maximum(x)
    return jnp.where(maximum(jnp.isnan(x).astype(jnp.int32)) > 0, jnp.nan, maximum(x))


def _along_first(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(1, like.ndim))


@dataclasses.dataclass(frozen=True)
class Backward:
    """How the backward pass of one microbatch starts.

    Attributes:
        scale: The loss scale, if there is one.
        parts: The number of microbatches in the global batch.
        is_coupled: Whether one replica's loss depends on the others' through a collective.
        unit: The mean weight of the microbatches, if they are the parts of a split loss and their shares differ.
        has_one_factor: Whether `start` gives all microbatches of a replica the same factor.
        is_present, weight: For a coupled replica, the caller's `participating` and `batch_weight`.
        averaging: If given, the runner returns the mean gradient of all replicas. It takes the factor from `start` and
            the loss's weight, and gives the function that averages a list of this replica's gradients.
    """

    scale: jax.Array | None
    parts: int
    is_coupled: bool
    unit: jax.Array | None = None
    has_one_factor: bool = False
    is_present: jax.Array | bool = True
    weight: jax.Array | None = None
    averaging: Callable[[jax.Array, jax.Array], Mean] | None = None

    def start(self, loss: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The cotangent of `loss`, and the factor for the gradient that comes back.

        The backward pass is linear in its cotangent, so `factor * cotangent = scale * weight` gives the gradient of
        `scale * weight * loss`. That leaves a choice, which is made by

            cotangent = scale / parts * weight / unit        factor = parts * unit

        With `unit = weight`, an example's cotangent is as large as on one device, so float16 overflows no sooner than
        there. But coupled replicas add up their cotangents within the pass, where their weights must already be in
        proportion. They share one `unit`, the mean weight.
        """
        if self.is_coupled:
            weight = jnp.where(self.is_present, weight if self.weight is None else self.weight, 0)
            unit = lax.pmean(weight, DATA)
        else:
            unit = weight if self.unit is None else self.unit
        scale, parts = (1, 1) if self.scale is None else (self.scale, self.parts)
        cotangent = scale / parts * safe_divide(weight, unit)
        return cotangent.astype(loss.dtype), parts * unit


def add_scaled(total: ArrayTree, grads: ArrayTree, factor: jax.Array | None) -> PyTree:
    """`total + factor * grads`, in at least float32. Without a factor, XLA can fuse the sum into what makes `grads`."""
    return jax.tree.map(lambda x, g: x + (upcast(g) if factor is None else scaled(g, factor)), total, grads)


class SharedAndLayers(NamedTuple):
    """One of `params`, `variables` and `frozen`, with the layers of a pipeline set apart."""

    shared: PyTree  # all that is outside those layers: without a pipeline, the whole tree
    layers: PyTree  # the layers, stacked on a first dim that is sharded over the stages, or None


class Model(NamedTuple):
    params: SharedAndLayers
    variables: SharedAndLayers
    frozen: SharedAndLayers

    @property
    def layers(self) -> tuple[PyTree, ...]:
        return tuple(parts.layers for parts in self)


class StoredModel(NamedTuple):
    """The model as the state has it. Each field is `(params, variables, frozen)`."""

    arrays: tuple[ArrayTree, ArrayTree, ArrayTree]
    is_per_replica: tuple[PyTree, PyTree, PyTree]  # for each leaf, whether it has a first dim of replicas

    @property
    def params_of_a_replica(self) -> PyTree:
        """The shapes of one replica's parameters."""
        shapes, flags = shapes_of(self.arrays[0]), self.is_per_replica[0]
        return jax.tree.map(lambda x, is_stacked: x.update(shape=x.shape[is_stacked:]), shapes, flags)

    def of_a_replica(self) -> Model:
        """The first replica's arrays."""
        return Model(*jax.tree.map(lambda x, is_stacked: x[0] if is_stacked else x, self.arrays, self.is_per_replica))


class Gradients(NamedTuple):
    """The result of a backward pass. `factor * grads` is the gradient of the summed `scale * weight * loss`."""

    grads: SharedAndLayers  # a list for the floats of each part of the parameters
    factor: Any
    totals: Totals
    variables: SharedAndLayers


def zero_grads(model: Model) -> SharedAndLayers:
    """Zeros to accumulate gradients into, in at least float32."""
    return SharedAndLayers(*([jnp.zeros_like(upcast(weight)) for weight in floats(part)] for part in model.params))


class Runner(Protocol):
    """Runs a loss for one replica. The microbatches that it gets together are stacked on a first dim."""

    @property
    def runs_stages(self) -> bool:
        """Whether this runner is a pipeline over the `stage` axis."""

    @property
    def needs_compiler(self) -> bool:
        """Whether the compiler should shard this runner, even where a fully manual `shard_map` could run it."""

    def arrange(self, tree: ArrayTree, field: str) -> SharedAndLayers:
        """Rearranges the state's `params`, `variables` or `frozen`, as `field` says, into the runner's shapes."""

    def specs(self, field: str) -> SharedAndLayers:
        """The `shard_map` specs of the arranged tree within a replica, as a prefix of that tree."""

    def grad_specs(self) -> SharedAndLayers:
        """The `shard_map` specs of the results of `reduce`."""

    def gather(self, model: Model) -> Model:
        """Moves weights to where they are used. It is called once, before all the microbatches."""

    def reduce(self, grads: SharedAndLayers) -> SharedAndLayers:
        """The reverse of `gather`: sends the summed gradients to where their weights are stored."""

    def constrain(self, grads: SharedAndLayers, specs: list[jax.P]) -> SharedAndLayers:
        """`grads`, sharded while they are summed. `specs` are for the floats of the parameters as they are stored."""

    def as_stored(self, grads: SharedAndLayers, params: ArrayTree) -> list[jax.Array]:
        """The gradients for the floats of `params`. `params` is one replica's shapes, and `grads` every replica's."""

    def evaluate(self, model: Model, microbatches: Microbatch, context: PyTree) -> Totals: ...

    def predict(self, model: Model, microbatches: Microbatch, context: PyTree) -> PyTree:
        """The `Predictions` that the loss carries, stacked as the microbatches are."""

    def differentiate(
        self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward
    ) -> Gradients: ...


class SingleStageRunner(NamedTuple):
    """Runs a loss without pipeline stages, on a stack that holds one microbatch.

    Attributes:
        trace: The trace of the loss on a microbatch.
        passes: None to call the function as it was written. That is the last resort once all optional passes have
            failed, and the only way to differentiate a custom derivative that closes over one of the loss's arrays.
        merges: For each variable that the loss updates, how its new values are combined.
    """

    trace: Trace
    passes: PassOptions | None
    merges: Mapping[str, Merge]
    runs_stages: bool = False
    needs_compiler: bool = False

    def arrange(self, tree: ArrayTree, field: str) -> SharedAndLayers:
        return SharedAndLayers(tree, None)

    def specs(self, field: str) -> SharedAndLayers:
        return SharedAndLayers(jax.P(), jax.P())

    def grad_specs(self) -> SharedAndLayers:
        return self.specs("params")

    def gather(self, model: Model) -> Model:
        return model

    def reduce(self, grads: SharedAndLayers) -> SharedAndLayers:
        return grads

    def constrain(self, grads: SharedAndLayers, specs: list[jax.P]) -> SharedAndLayers:
        # Left alone, the compiler would keep unsharded gradients on every device.
        return SharedAndLayers(lax.with_sharding_constraint(grads.shared, specs), []) if compiler_axes() else grads

    def as_stored(self, grads: SharedAndLayers, params: ArrayTree) -> list[jax.Array]:
        return grads.shared

    def evaluate(self, model: Model, microbatches: Microbatch, context: PyTree) -> Totals:
        return Totals.of(self._call(model.params.shared, model, microbatches, context).results)

    def predict(self, model: Model, microbatches: Microbatch, context: PyTree) -> PyTree:
        results, _ = self._call(model.params.shared, model, microbatches, context)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], results[PREDICTIONS].value)

    def differentiate(self, model: Model, microbatches: Microbatch, context: PyTree, backward: Backward) -> Gradients:
        params, variables = model.params.shared, model.variables.shared

        def forward(weights: list[jax.Array]) -> tuple[jax.Array, Any]:
            results, changes = self._call(
                with_floats(params, weights), model, microbatches, context, differentiated=True
            )
            return results["loss"], (Totals.of(results), changes)

        loss, pullback, (totals, changes) = jax.vjp(forward, floats(params), has_aux=True)
        cotangent, factor = backward.start(loss, totals.weight)
        if backward.averaging:
            grads = mean_of_gradients(lambda: pullback(cotangent)[0], backward.averaging(factor, totals.weight))
        else:
            (grads,) = pullback(cotangent)
        names = [name for name, x in named_leaves(params) if is_inexact(x)]
        if statistics := {i: grads[i] for i, name in enumerate(names) if is_overwritten(name)}:
            totals = totals._replace(sums=totals.sums | {STATISTICS: Max(statistics)})
        # A mean is undefined where the weight is 0.
        old, new = dict(named_leaves(variables)), dict(named_leaves(with_changes(variables, changes)))
        means = [name for name in changes if self.merges[name] is Merge.WEIGHTED_MEAN]
        changes |= {name: jnp.where(totals.weight != 0, new[name], old[name]) for name in means}
        return Gradients(
            SharedAndLayers(grads, []), factor, totals, SharedAndLayers(with_changes(variables, changes), None)
        )

    def _call(
        self,
        params: ArrayTree,
        model: Model,
        microbatches: Microbatch,
        context: PyTree,
        *,
        differentiated: bool = False,
    ) -> LossOutputs:
        batch, meta = row(microbatches, 0)
        trace = self.trace
        inputs = LossInputs(params, model.frozen.shared, model.variables.shared, meta, batch, context)
        if self.passes is None:
            return trace.fn(inputs)
        goals = [trace.position("loss")] if differentiated else []
        options = self.passes._replace(differentiated=goals, weights=trace.weight_count)
        return with_leaves(trace.outputs, as_function(apply_passes(trace.jaxpr, options))(*inputs.arrays))
