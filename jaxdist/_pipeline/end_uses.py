"""How the two ends of a pipeline, `first` and `last`, use the weights that are in no layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdist._analysis.dim_groups import Dim, Value, groups_of
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._common.signatures import Signature
from jaxdist._common.trees import PyTree, named_leaves, nbytes, shapes_of
from jaxdist._execution.runner import Model, Parts
from jaxdist._pipeline.cut_loss import BoundLoss, CutLoss


class Use(NamedTuple):
    """What the ends do with one weight.

    Attributes:
        in_first, in_last: Whether that end reads it.
        words: The dim of its vocabulary, if it is an embedding or an output layer's kernel or bias.
    """

    shape: jax.ShapeDtypeStruct
    in_first: bool
    in_last: bool
    words: int | None


class EndUses(NamedTuple):
    shared: dict[str, PyTree]  # the shapes of the weights outside the layers, for "params" and "frozen"
    uses: dict[str, list[Use]]  # for each of their leaves
    activation_bytes: int  # of one microbatch

    def confirm(self, end: str, run: Callable[[BoundLoss], PyTree], loss: BoundLoss) -> PyTree:
        """The shapes that `run` gives, which calls `"first"` or `"last"` as the step will.

        A stage does not get the weights that its end was not seen to read, so the end must not read others now.
        """

        def on_weights(params: PyTree, frozen: PyTree) -> PyTree:
            return run(loss._replace(model=loss.model._replace(params=Parts(params, None), frozen=Parts(frozen, None))))

        jaxpr, shapes = jax.make_jaxpr(on_weights, return_shape=True)(*self.shared.values())
        expected = [use.in_first if end == "first" else use.in_last for uses in self.uses.values() for use in uses]
        for (name, _), is_read, was_read in zip(self._named_weights(), _reads(jaxpr), expected, strict=True):
            if is_read and not was_read:
                raise ValueError(
                    f"The {end} part of the loss reads {name} in one trace but not in another. "
                    "Make the loss a pure function of its arguments."
                )
        return shapes

    def _named_weights(self) -> list[tuple[str, Any]]:
        return [pair for field, tree in self.shared.items() for pair in named_leaves({field: tree})]


def read_end_uses(loss: CutLoss) -> EndUses:
    """From one trace of each end."""
    inputs = loss.trace.inputs
    trees = inputs.params, inputs.variables, inputs.frozen
    model = jax.eval_shape(lambda trees: Model(*map(loss.split, trees, Model._fields)), trees)
    params, variables, frozen = (parts._replace(layers=None) for parts in shapes_of(model))
    signature = Signature.of(inputs._replace(params=params, variables=variables, frozen=frozen))

    def end(arrays: list[jax.Array], x: list[PyTree]) -> PyTree:
        """`first`, or `last` if `x` holds its activations."""
        given = signature.fill(arrays)
        bound = BoundLoss(loss, Model(given.params, given.variables, given.frozen), given.context)
        if not x:
            return bound.first(given.batch, given.meta)
        return jax.tree.leaves(bound.last(x[0], given.batch, given.meta))

    trace = jax.make_jaxpr(end, return_shape=True)
    first, x = loss.trace.setting.run(lambda: trace(signature.shapes(), []))
    last, _ = loss.trace.setting.run(lambda: trace(signature.shapes(), [x]))

    # The weights are the first arguments of both traces.
    weights = jax.tree.leaves((params, frozen))
    in_first, in_last = _reads(first), _reads(last)
    first_allows, last_allows = (_vocabulary_dims(jaxpr, len(weights)) for jaxpr in (first, last))

    def use(i: int, weight: jax.ShapeDtypeStruct) -> Use:
        dims = {allows[i] for allows, reads in [(first_allows, in_first), (last_allows, in_last)] if reads[i]}
        return Use(weight, in_first[i], in_last[i], dims.pop() if len(dims) == 1 else None)

    uses, count = [use(*pair) for pair in enumerate(weights)], len(jax.tree.leaves(params))
    return EndUses(
        {"params": params.shared, "frozen": frozen.shared},
        {"params": uses[:count], "frozen": uses[count:]},
        sum(map(nbytes, jax.tree.leaves(x))),
    )


def _reads(jaxpr: Jaxpr) -> list[bool]:
    """For each argument, whether anything may read it. A `jit` is often given the whole model, so it is looked into."""
    read: set[Any] = set()
    for eqn in jaxpr.eqns:
        flags = _reads(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else [True] * len(eqn.invars)
        read.update(var for var, flag in zip(eqn.invars, flags, strict=True) if flag and isinstance(var, core.Var))
    read.update(var for var in jaxpr.jaxpr.outvars if isinstance(var, core.Var))
    return [var in read for var in jaxpr.jaxpr.invars]


def _vocabulary_dims(jaxpr: Jaxpr, weights: int) -> list[int | None]:
    """For each weight, its dim of words: a table's longer dim, if lookups index it or products only bring it in."""
    arguments = with_weights(jaxpr, weights)
    groups = follow_dims(jaxpr, arguments, devices=1)
    words = {group for use in groups.lookups for group in groups_of(use.reads)}
    words |= {group for use in groups.products for group in groups_of(use.writes)}
    words -= {group for use in groups.products for group in groups_of(use.reads)}
    words -= {dim.group for dim, _ in groups.obstacles}

    def longer_dim(weight: Value) -> Dim:
        return max(weight.dims, key=lambda dim: dim.size)

    vocabularies = words & {longer_dim(weight).group for weight in arguments[:weights] if len(weight.dims) == 2}
    return [
        weight.dims.index(longer_dim(weight))
        if len(weight.dims) in (1, 2) and longer_dim(weight).group in vocabularies
        else None
        for weight in arguments[:weights]
    ]
