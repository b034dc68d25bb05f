"""The forward and the backward pass of one layer in a pipeline, and what waits in a ring buffer between them.

That is the layer's input (`Recomputing`), or its residuals (`Keeping`).
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.divergence import results_that_depend
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Jaxpr, as_function
from jaxdist._common.trees import PyTree, floats, shapes_of, with_floats, with_leaves
from jaxdist._pipeline.partitioned_loss import BoundLoss
from jaxdist._pipeline.split_backward import SplitBackward

Arrays = list[jax.Array]


class Layer(NamedTuple):
    """What a layer is given apart from the microbatch."""

    arrays: tuple[PyTree, ...]  # this layer's slice of the parameters, the variables and the frozen weights
    position: jax.Array  # its index in the model


class Recomputing:
    """Keeps a layer's input, and runs the layer again in the backward pass."""

    _buffers_residuals = False

    def __init__(self, loss: BoundLoss) -> None:
        self._loss = loss

    def forward(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """The layer's output, and what to keep for the backward pass."""
        return self._loss.block(*layer, x, meta), x

    def backward(self, layer: Layer, meta: PyTree, kept: PyTree, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        """The gradients of the layer's parameters, and the cotangents of its input."""
        _, pullback = self._linearize(layer, meta, kept)
        return pullback(cotangents)

    def _linearize(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, Callable[[Arrays], Any]]:
        (params, *untrained), loss = layer.arrays, self._loss.for_gradient(in_loop=self._buffers_residuals)

        def block(weights: Arrays, activations: Arrays) -> tuple[Arrays, PyTree]:
            own = with_floats(params, weights), *untrained
            y = loss.block(own, layer.position, with_floats(x, activations), meta)
            return floats(y), y

        _, pullback, y = jax.vjp(block, floats(params), floats(x), has_aux=True)
        return y, pullback


class _LinearizedLayer(NamedTuple):
    jaxpr: Jaxpr  # from the layer, the microbatch's meta and the input to the output and the residuals
    results: tuple[PyTree, PyTree]  # the shapes of the output, and of the pullback, whose leaves are the residuals
    is_kept: list[bool]  # for each residual
    from_weights: Jaxpr  # from the same arguments to the other residuals, which follow from the layer alone


class Keeping(Recomputing):
    """Keeps a layer's residuals, so that it runs only once.

    Among the residuals are the weights, and casts or transposes of them. These are the same for every microbatch, so
    they are left out, and the backward pass recomputes them.
    """

    _buffers_residuals = True
    # All passes share one trace, so that the residuals of one fit the pullback of another.
    _trace: _LinearizedLayer | None = None

    def forward(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        self._trace = self._trace or self._new_trace(layer, meta, x)
        jaxpr, results, is_kept, _ = self._trace
        y, pullback = with_leaves(results, as_function(jaxpr)(*jax.tree.leaves((layer, meta, x))))
        return y, list(itertools.compress(jax.tree.leaves(pullback), is_kept))

    def backward(self, layer: Layer, meta: PyTree, kept: PyTree, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        assert self._trace is not None
        _, (_, pullback), is_kept, from_weights = self._trace
        weights = jax.tree.leaves(layer)
        unread = [jnp.zeros(x.shape, x.dtype) for x in from_weights.in_avals[len(weights) :]]
        saved, recomputed = iter(kept), iter(as_function(from_weights)(*weights, *unread))
        return with_leaves(pullback, [next(saved if flag else recomputed) for flag in is_kept])(cotangents)

    def _new_trace(self, layer: Layer, meta: PyTree, x: PyTree) -> _LinearizedLayer:
        jaxpr, (y, pullback) = jax.make_jaxpr(self._linearize, return_shape=True)(layer, meta, x)
        flat = Flat.of(jaxpr)
        weight_count, output_count = len(jax.tree.leaves(layer)), len(jax.tree.leaves(y))
        of_microbatch = set(flat.arguments[weight_count:])
        for eqn in flat.eqns:
            marked = [isinstance(var, core.Var) and var in of_microbatch for var in eqn.invars]
            of_microbatch.update(itertools.compress(eqn.outvars, results_that_depend(eqn, marked)))
        is_kept = [isinstance(var, core.Var) and var in of_microbatch for var in flat.results[output_count:]]
        flat.results = [var for var, flag in zip(flat.results[output_count:], is_kept, strict=True) if not flag]
        flat.eqns = flat.equations_for(flat.results)
        return _LinearizedLayer(jaxpr, (y, pullback), is_kept, Flat.of(flat.closed()).closed())


class LayerPasses:
    """One layer's passes, and the shapes of what waits in a ring between them.

    Attributes:
        kept: The shapes of what the forward pass keeps for the backward pass.
        split: The two halves of the backward pass, if the schedule has them apart.
        put_off: The shapes of what the first of those keeps for the second.
    """

    def __init__(
        self, layer: Recomputing, weights: Layer, meta: PyTree, x: PyTree, factor: PyTree, *, is_split: bool
    ) -> None:
        """The other arguments are the shapes of what one stage has."""
        self.layer, example = layer, (weights, meta)
        self.kept = shapes_of(jax.eval_shape(layer.forward, *example, x)[1])
        arguments = (*example, self.kept), floats(x)
        self.split = SplitBackward(layer.backward, *arguments) if is_split else None
        self.put_off = self.split and shapes_of((jax.eval_shape(self.split.first, *arguments)[2], factor))
