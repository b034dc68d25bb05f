"""Turns a program on stacks, such as those of all the layers, into the program for one entry of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdist._analysis.dim_rules import Dims
from jaxdist._analysis.follow_dims import follow_dims
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import narrowed
from jaxdist._analysis.row_rules import ROWS, SHARED
from jaxdist._passes.replay import Part, Replay


class OneEntry(NamedTuple):
    """The program for one entry. It takes the entry of each stack and the other arguments, and then its index.

    Attributes:
        argument_dims: The dim along which each argument of the original program is a stack, if it is one.
        result_dims: The dim along which each of its results stacks those of this program.
    """

    jaxpr: Jaxpr
    argument_dims: list[int | None]
    result_dims: list[int]


def for_one_entry(jaxpr: Jaxpr, argument: int, dim: int, *, is_differentiated: bool = False) -> OneEntry | None:
    """`jaxpr` for one entry along this dim of this argument. None unless it treats each entry on its own."""
    arguments = [Dims.of(aval) for aval in jaxpr.in_avals]
    follow_dims(jaxpr, arguments, devices=1)
    stacked = arguments[argument].dims[dim]

    def dim_of_stack(x: Dims) -> int | None:
        return next(
            (i for i, own in enumerate(x.dims) if own.group is stacked.group and own.size == stacked.size), None
        )

    dims = list(map(dim_of_stack, arguments))
    facts = [SHARED if dim is None else ROWS._replace(dim=dim) for dim in dims]
    row_jaxpr = RowAnalysis(stacked.size, is_differentiated=is_differentiated).read(jaxpr, facts)
    if row_jaxpr.cause or any(fact != ROWS._replace(dim=fact.dim) for fact in row_jaxpr.results):
        return None
    row_jaxpr = narrowed(row_jaxpr, row_jaxpr.results, [False] * len(facts))
    result_dims = [fact.dim for fact in row_jaxpr.results]

    def run(entries: list[jax.Array], index: jax.Array) -> list[jax.Array]:
        stacks = [x if dim is None else jnp.expand_dims(x, dim) for x, dim in zip(entries, dims, strict=True)]
        return list(map(jnp.squeeze, Replay(Part(index[None])).run(row_jaxpr, stacks), result_dims))

    def entry(aval: jax.core.ShapedArray, dim: int | None) -> jax.ShapeDtypeStruct:
        shape = [size for i, size in enumerate(aval.shape) if i != dim]
        return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)

    index = jax.ShapeDtypeStruct((), jnp.int32)
    return OneEntry(jax.make_jaxpr(run)(list(map(entry, jaxpr.in_avals, dims)), index), dims, result_dims)
