"""What a layer keeps between its two passes: only its input, or all that its backward pass needs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, as_function
from jaxdist._common.trees import PyTree, floats, with_floats, with_leaves
from jaxdist._pipeline.cut_loss import BoundLoss

Arrays = list[jax.Array]


class Layer(NamedTuple):
    """What a layer is given apart from the microbatch."""

    arrays: tuple[PyTree, ...]  # its own part of the parameters, the variables and the frozen weights
    position: jax.Array  # in the model


class Recomputing:
    """Keeps a layer's input, and runs the layer again in the backward pass."""

    def __init__(self, loss: BoundLoss, vjp: Callable[..., Any]) -> None:
        self._loss, self._vjp = loss, vjp

    def forward(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """The layer's output, and what is to be kept."""
        return self._loss.block(*layer, x, meta), x

    def backward(self, layer: Layer, meta: PyTree, kept: PyTree, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        """The gradients of the layer's parameters, and the cotangents of its input."""
        _, pullback = self._linearize(layer, meta, kept)
        return pullback(cotangents)

    def _linearize(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, Callable[[Arrays], Any]]:
        params, *untrained = layer.arrays

        def block(weights: Arrays, activations: Arrays) -> tuple[Arrays, PyTree]:
            own = with_floats(params, weights), *untrained
            y = self._loss.block(own, layer.position, with_floats(x, activations), meta)
            return floats(y), y

        _, pullback, y = self._vjp(block, floats(params), floats(x), has_aux=True)
        return y, pullback


class _Trace(NamedTuple):
    jaxpr: Jaxpr  # from the layer, the microbatch's meta and the input to the output and the residuals
    results: tuple[PyTree, PyTree]  # the shapes of the output, and of the pullback, whose leaves are the residuals
    is_kept: list[bool]  # for each residual


class Keeping(Recomputing):
    """Keeps a layer's residuals, so that it runs only once.

    Among the residuals are the weights, and casts or transposes of them. These are the same for every microbatch, so
    they are left out, and the backward pass makes them again.
    """

    # All passes share one trace, so that the residuals of one fit the pullback of another.
    _trace: _Trace | None = None

    def forward(self, layer: Layer, meta: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        if self._trace is None:
            jaxpr, results = jax.make_jaxpr(self._linearize, return_shape=True)(layer, meta, x)
            known = jax.eval_shape(lambda layer: _residuals_of_weights(jaxpr, results, layer), layer)
            self._trace = _Trace(jaxpr, results, [residual is None for residual in known])
        jaxpr, results, is_kept = self._trace
        y, pullback = with_leaves(results, as_function(jaxpr)(*jax.tree.leaves((layer, meta, x))))
        return y, list(itertools.compress(jax.tree.leaves(pullback), is_kept))

    def backward(self, layer: Layer, meta: PyTree, kept: PyTree, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        assert self._trace is not None
        jaxpr, results, _ = self._trace
        supply = iter(kept)
        residuals = [next(supply) if x is None else x for x in _residuals_of_weights(jaxpr, results, layer)]
        return with_leaves(results[1], residuals)(cotangents)


def _residuals_of_weights(jaxpr: Jaxpr, results: tuple[PyTree, PyTree], layer: Layer) -> list[jax.Array | None]:
    """The residuals that follow from the layer alone, and None for each of the others."""
    given = jax.tree.leaves(layer)
    found = _evaluate_in_part(jaxpr, given + [None] * (len(jaxpr.in_avals) - len(given)))
    return found[len(jax.tree.leaves(results[0])) :]


def _evaluate_in_part(closed: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    """Runs the equations that need no argument that is None, and have no effect. The other results are None."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if not eqn.effects and all(x is not None for x in operands):
            with eqn.ctx.manager:
                results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            known.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
        elif eqn.primitive.name == "jit":
            known.update(zip(eqn.outvars, _evaluate_in_part(eqn.params["jaxpr"], operands), strict=True))
    return list(map(read, jaxpr.outvars))
