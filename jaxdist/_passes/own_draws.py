"""Makes random draws differ between independent batches, even if the loss draws from a key that is the same for all.

The replicas' batches under local SGD are an example. Each folds its index into the key.
"""

from collections.abc import Container, Sequence
from typing import Any

import jax

from jaxdist._analysis.dim_rules import Dims
from jaxdist._analysis.divergence import draws_apart_from
from jaxdist._analysis.follow_dims import follow_dims
from jaxdist._analysis.jaxprs import Jaxpr, equations, users_line, with_inner
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import RowEquation
from jaxdist._analysis.row_rules import SHARED
from jaxdist._analysis.trace import LossInputs
from jaxdist._passes.replay import Arrays, Replay, bind


def run_with_own_draws(jaxpr: Jaxpr, inputs: LossInputs, index: jax.Array, axis: str) -> Arrays:
    """Runs `jaxpr` with `index` folded into the keys of the draws that are not the replica's own already.

    Only draws for the examples change. Any other, such as a fixed random projection, must stay the same for all.
    """
    fields = [field for field, _ in inputs.arguments]
    arguments = [Dims.of(aval) for aval in jaxpr.in_avals]
    operations = follow_dims(jaxpr, arguments, 1).operations
    examples = {x.dims[0].group for x, field in zip(arguments, fields, strict=True) if field == "batch"}
    others = {dim.group for x in arguments for dim in x.dims} - examples

    def is_for_examples(drawn: Dims) -> bool:
        """Whether a draw has a dim of examples. A GAN's noise never meets the batch, so its length has to tell."""
        is_as_long = any(dim.size == inputs.rows and dim.group not in others for dim in drawn.dims[:1])
        return is_as_long or any(dim.group in examples for dim in drawn.dims)

    shared = set(map(id, draws_apart_from(jaxpr, [field == "meta" for field in fields], axis)))
    draws = {id(op.eqn) for op in operations if id(op.eqn) in shared and is_for_examples(op.results[0])}
    for call in (eqn for eqn in equations(jaxpr) if describe(eqn).has_custom_derivative):
        if any(id(eqn) in draws for eqn in with_inner(call)):
            raise ValueError(
                f"The custom derivative at {users_line(call)} draws random numbers for its examples from a key that is "
                "the same everywhere, so all replicas or microbatches would draw the same. Declare key in the loss, "
                "and draw from that."
            )
    row_jaxpr = RowAnalysis(inputs.rows, is_differentiated=False).read(jaxpr, [SHARED] * len(fields))
    return _Folding(index, draws).run(row_jaxpr, inputs.arrays)


class _Folding(Replay):
    """A replay that folds an index into the keys of some `draws`.

    The index is stored as the `part`, since `Replay` passes that into the bodies that cannot capture it.
    """

    def __init__(self, index: Any, draws: Container[int]) -> None:
        super().__init__(None)
        self.part, self._draws = index, draws

    def equation(self, row_eqn: RowEquation, operands: Arrays, whole: int) -> Sequence[jax.Array]:
        if id(row_eqn.eqn) in self._draws:
            key, *others = operands
            folded = jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), self.part).reshape(key.shape)
            return bind(row_eqn.eqn, [folded, *others])
        if describe(row_eqn.eqn).has_custom_derivative or describe(row_eqn.eqn).kind is Kind.SHARD_MAP:
            return bind(row_eqn.eqn, operands)
        return super().equation(row_eqn, operands, whole)

    def for_part(self, part: Any) -> Replay:
        return _Folding(part, self._draws)
