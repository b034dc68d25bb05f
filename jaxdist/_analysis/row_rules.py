"""The operations that keep examples apart: where each takes the rows of its operands.

This is the whole proof that a batch may be split. Whatever it does not cover is taken to mix the examples.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis import dim_rules
from jaxdist._analysis.dim_rules import DimGroups, Dims, Operation
from jaxdist._analysis.jaxprs import shape_of
from jaxdist._analysis.primitives import Kind, describe


class RowRole(enum.Enum):
    """How an array depends on the examples, and so what a part of the batch can compute of it."""

    SHARED = enum.auto()  # Not at all. Every part computes all of it.
    ROWS = enum.auto()  # Each entry on one example. A part computes its own.
    SUM = enum.auto()  # A sum over the examples, or an affine function of such sums. A part computes its own term.
    MAX = enum.auto()
    MIN = enum.auto()
    MIXED = enum.auto()  # In any other way. It takes the whole batch.


class RowFact(NamedTuple):
    """What is known of one array.

    Attributes:
        dim, outer, inner: Where its rows are. That dim is `outer x rows x inner`, merged into one: flattened tokens
            are an `inner`, and two views of the batch end to end are an `outer`.
        is_local: In a `shard_map`, whether it differs between the devices over which the rows are sharded.
        cause: The operation that has mixed the examples.
    """

    role: RowRole
    dim: int = 0
    outer: int = 1
    inner: int = 1
    is_local: bool = False
    cause: core.JaxprEqn | None = None

    def size(self, rows: int) -> int:
        return self.outer * rows * self.inner


SHARED, ROWS, SUM = RowFact(RowRole.SHARED), RowFact(RowRole.ROWS), RowFact(RowRole.SUM)


def rows_through(eqn: Any, position: int, fact: RowFact, rows: int) -> list[RowFact] | None:
    """Where each operand and result of `eqn` has its rows, given where the one at `position` among them has its own.

    Those that have none are `SHARED`, as is the result of a sum over the rows. None means that `eqn` moves the rows,
    or that nothing is known of it.
    """
    primitive, name = describe(eqn), eqn.primitive.name
    shapes = [shape_of(var) for var in (*eqn.invars, *eqn.outvars)]
    if (
        primitive.kind is Kind.UNKNOWN
        or primitive.dim_rule in (dim_rules.unknown, dim_rules.ragged_dot)
        # An empty slice, as of the features that a rotary embedding leaves alone, still has its rows.
        or (any(0 in shape for shape in shapes) and name not in ("slice", "concatenate"))
    ):
        return None
    if primitive.dim_rule is dim_rules.reshape:
        return None if name == "reshape" and eqn.params["dimensions"] else _reshaped(shapes, position, fact)
    if name in ("concatenate", "split", "slice", "tile") and len({shape[fact.dim] for shape in shapes}) > 1:
        return _end_to_end(eqn, shapes, fact, rows)

    arrays = [Dims.of(var.aval) for var in (*eqn.invars, *eqn.outvars)]
    primitive.dim_rule(DimGroups(1), Operation(eqn, arrays[: len(eqn.invars)], arrays[len(eqn.invars) :]))
    group = arrays[position].dims[fact.dim].group
    tied = [[i for i, dim in enumerate(x.dims) if dim.group is group] for x in arrays]
    for dims, shape in zip(tied, shapes, strict=True):
        if len(dims) > 1 or any(shape[dim] != fact.size(rows) for dim in dims):
            return None

    reaches_results = any(tied[len(eqn.invars) :])
    # A dim of a single entry is tied to nothing, so a window that spans all the rows shows only in the other arrays.
    first_operand = [0] if eqn.invars else []
    checked = range(len(shapes)) if primitive.dim_rule is dim_rules.dim_by_dim else first_operand
    along_rows = (dim % len(shapes[i]) in tied[i] for i in checked if tied[i] for dim in primitive.along(eqn))
    if reaches_results and any(along_rows):
        return None
    if name == "conv_general_dilated" and not _is_plain_convolution(eqn, tied[0]):
        return None
    return [fact._replace(dim=dims[0]) if dims else SHARED for dims in tied]


def _reshaped(shapes: Sequence[tuple[int, ...]], position: int, fact: RowFact) -> list[RowFact] | None:
    """The facts across a reshape. It may merge the rows with other dims or separate them, but not divide them."""
    before = math.prod(shapes[position][: fact.dim]) * fact.outer
    after = fact.inner * math.prod(shapes[position][fact.dim + 1 :])
    shape = shapes[1 - position]
    for dim in range(len(shape)):
        outer, outer_rest = divmod(before, math.prod(shape[:dim]))
        inner, inner_rest = divmod(after, math.prod(shape[dim + 1 :]))
        if not outer_rest and not inner_rest:
            other = fact._replace(dim=dim, outer=outer, inner=inner)
            return [other, fact] if position else [fact, other]
    return None


def _end_to_end(eqn: Any, shapes: Sequence[tuple[int, ...]], fact: RowFact, rows: int) -> list[RowFact] | None:
    """Whole views of the batch may be joined along its dim, and taken apart again."""
    view = rows * fact.inner
    if eqn.primitive.name == "tile" and shapes[0][fact.dim] == 1:
        return [SHARED, fact]
    if any(shape[fact.dim] % view for shape in shapes):
        return None
    if eqn.primitive.name == "slice":
        strides = eqn.params["strides"]
        if eqn.params["start_indices"][fact.dim] % view or (strides and strides[fact.dim] > 1):
            return None
    return [fact._replace(outer=shape[fact.dim] // view) for shape in shapes]


def _is_plain_convolution(eqn: Any, dims: Sequence[int]) -> bool:
    """Whether the rows are the convolution's batch dim. `vmap` may also put them among its feature groups."""
    return list(dims) == [eqn.params["dimension_numbers"].lhs_spec[0]] and eqn.params["batch_group_count"] == 1
