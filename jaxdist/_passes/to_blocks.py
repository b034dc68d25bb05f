"""The pass that runs attention and logits in blocks of queries or tokens, so that they are never materialized.

It takes the regions (see `_analysis/regions.py`) that no fused kernel has taken. It finds a dim along which their rows
are independent, and replays the model's own equations on one block of rows at a time. `blocks.py` has the loops.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.flat import Flat, Piece
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    as_function,
    has_effects,
    operands_of,
    results_of,
    shape_of,
    source_of,
    variables_in,
    with_inner,
)
from jaxdist._analysis.kernel_calls import has_table, is_sharded_by_features
from jaxdist._analysis.masks import Scope
from jaxdist._analysis.precision import Precision
from jaxdist._analysis.regions import Region, candidates, multiplies_matrices, region_of
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import RowJaxpr, facts_of, narrowed
from jaxdist._analysis.row_rules import SHARED, RowFact, RowRole
from jaxdist._collectives.axes import compiler_axes
from jaxdist._common.trees import is_inexact
from jaxdist._kernels.blockwise import BLOCK
from jaxdist._kernels.cross_entropy import FEW_LOGITS
from jaxdist._kernels.operands import can_use_shard_map, device_count, free_axes, pad_to, round_up
from jaxdist._passes import blocks
from jaxdist._passes.options import PassOptions
from jaxdist._passes.precision import round_matmuls
from jaxdist._passes.random_bits import draws_whole
from jaxdist._passes.region_pass import RegionPass, find_region, is_large
from jaxdist._passes.replay import Arrays, bind
from jaxdist._passes.rewrite import call_for, equation_for
from jaxdist._plans.mesh import BATCH_AXES, MODEL, SEQUENCE, STAGE

_HEAD_BLOCKS = 16  # A pass holds about three arrays of a block's size, which keeps it under a quarter of the logits.


class BlockRegion(NamedTuple):
    """Equations that can run in blocks, along one dim of an operand of their first matmul.

    Attributes:
        piece: The equations as a jaxpr, together with those that make their masks and other large operands.
        operand, dim: The position of that operand among the piece's arguments, and its dim of queries or tokens.
        tokens: How many rows the matmul has in all.
        others: The like operands of other models' heads, which are divided along the same dim.
    """

    eqns: list[Any]
    results: list[core.Var]
    piece: Piece
    operand: int
    dim: int
    tokens: int
    is_attention: bool
    others: list[int]

    def along(self, dim: int) -> RowJaxpr | None:
        """The piece, analysed for running on some of the rows along `dim`. None if it mixes them."""
        row_jaxpr = _analysed(self.piece, [self.operand, *self.others], dim)
        if row_jaxpr is None or row_jaxpr.cause:
            return None
        return narrowed(row_jaxpr, row_jaxpr.results, [True] * len(self.piece.takes))


def to_blocks(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    return _Blocker(options).run(jaxpr, options.differentiated) if options.has_blocks else jaxpr


class _Blocker(RegionPass):
    def __init__(self, options: PassOptions) -> None:
        super().__init__()
        self._options = options

    def should_inline(self, eqn: Any) -> bool:
        is_kernel = kernel_calls.called_kernel(eqn) or kernel_calls.is_placeholder(eqn)
        return self._is_cheaper_in_blocks(eqn) if is_kernel else super().should_inline(eqn)

    def _is_cheaper_in_blocks(self, kernel: Any) -> bool:
        """Whether a call of `cross_entropy` should be inlined, so that its formula runs in blocks.

        That takes three matmuls in a step, where the kernel takes four. But only the kernel can shard the vocabulary by
        hand, and get float32 logits from a model's own half types.
        """
        if not self._options.differentiated or free_axes(MODEL, STAGE):
            return False
        matmul: Any = next(filter(kernel_calls.makes_logits, with_inner(kernel)), None)
        if matmul is None or (logits := matmul.outvars[0].aval).size <= FEW_LOGITS:
            return False
        precision = self._options.precision
        is_rounded_anyway = precision is not None and precision.is_met_by(matmul) and not matmul.params["precision"]
        return is_rounded_anyway or logits.dtype.itemsize >= 4

    def rewrite_regions(self, flat: Flat, scope: Scope, differentiated: Sequence[Any]) -> bool:
        has_changed = False
        for matmul in candidates(flat.eqns):
            program, region = find_region(flat, matmul)
            if not (region and is_large(region) and program.can_replace(region.core)):
                continue
            is_private = region.wide.isdisjoint(program.used_outside(region.core))
            if is_private and isinstance(found := find_blocks(program, region, shares=1), BlockRegion):
                # A sum from which the blocks themselves compute the loss needs no gradient of its own.
                needed = program.needed_for(differentiated, set(found.results))
                with_gradient = [i for i, var in enumerate(found.results) if var in needed and is_inexact(var.aval)]
                run = functools.partial(_run_in_blocks, found, self._options._replace(differentiated=with_gradient))
                program.replace(found.eqns, call_for(run, found.piece.takes, found.results, region.matmul))
                flat.eqns, has_changed = program.eqns, True
        return has_changed


def _analysed(piece: Piece, operands: Sequence[int], dim: int) -> RowJaxpr | None:
    rows = shape_of(piece.takes[operands[0]])[dim]
    facts = [RowFact(RowRole.ROWS, dim) if i in operands else SHARED for i in range(len(piece.takes))]
    return RowAnalysis(rows, is_differentiated=True).read(piece.jaxpr, facts) if rows > 1 else None


def find_blocks(flat: Flat, region: Region, shares: int) -> BlockRegion | str:
    """How the region can run in blocks, or why it cannot, once its examples are divided into so many `shares`."""
    if draw := next(filter(draws_whole, region.core), None):
        return f"the random draws at {source_of(draw)} cannot be made in blocks"
    matmul = region.matmul
    contracted, batch = matmul.params["dimension_numbers"]
    free = [
        (i, d) for i in (0, 1) for d in range(len(shape_of(matmul.invars[i]))) if d not in (*contracted[i], *batch[i])
    ]
    widest = sorted(shape_of(matmul.invars[i])[d] for i, d in free)[-2:]
    cheap = (eqn for eqn in flat.eqns if eqn.outvars and _spans(eqn, widest) and not has_effects(eqn))
    made_here = set(results_of(eqn for eqn in cheap if not (multiplies_matrices(eqn) or draws_whole(eqn))))
    others = _other_heads(flat, region)
    made_here.update(results_of(eqn for other in others for eqn in other.core if not draws_whole(eqn)))

    def piece_of(eqns: list[Any]) -> tuple[list[core.Var], Piece]:
        results = flat.used_outside(eqns)
        given = set(results_of(flat.eqns)) - set(results_of(eqns)) - made_here
        return results, flat.piece(results, given | set(variables_in(matmul.invars)))

    def others_in(piece: Piece, side: int) -> list[int]:
        operands = [other.matmul.invars[side] for other in others]
        return [i for i, var in enumerate(piece.takes) if var in operands]

    cause = matmul
    results, piece = piece_of(region.core)
    for side, dim in sorted(free, key=lambda pair: -shape_of(matmul.invars[pair[0]])[pair[1]]):
        var = matmul.invars[side]
        if dim == 0 and len(shape_of(var)) > 2 and shape_of(var)[0] <= shares:
            continue  # A share has one example, so a block of examples would be all of it.
        operands = [piece.takes.index(var), *others_in(piece, side)] if var in piece.takes else []
        row_jaxpr = _analysed(piece, operands, dim) if operands else None
        if (
            row_jaxpr is None
            or row_jaxpr.cause
            or (region.is_attention and {x.role for x in row_jaxpr.results} != {RowRole.ROWS})
        ):
            cause = row_jaxpr.cause if row_jaxpr and row_jaxpr.cause else cause
            continue
        eqns = region.core
        if not region.is_attention:
            eqns = _up_to_the_loss(region, dict(zip(results, row_jaxpr.results, strict=True)), row_jaxpr.rows)
        eqns = eqns if flat.can_replace(eqns) else region.core
        results, piece = piece_of(eqns)
        tokens = math.prod(shape_of(var)) // math.prod(shape_of(var)[d] for d in contracted[side])
        operand = piece.takes.index(var)
        return BlockRegion(eqns, results, piece, operand, dim, tokens, region.is_attention, others_in(piece, side))
    return f"its {'queries' if region.is_attention else 'tokens'} meet at {source_of(cause)}"


def _other_heads(flat: Flat, region: Region) -> list[Region]:
    """The regions of any other logits that meet these, as a teacher's do. They can be made in the same blocks."""

    def form(matmul: Any) -> tuple[Any, ...]:
        return shape_of(matmul.outvars[0]), matmul.params["dimension_numbers"]

    matmuls = () if region.is_attention else candidates(flat.eqns)
    others = (region_of(flat, x) for x in matmuls if x is not region.matmul and form(x) == form(region.matmul))
    return [x for x in others if x and not x.is_attention and not set(x.core).isdisjoint(region.core)]


def _spans(eqn: Any, widest: Sequence[int]) -> bool:
    """Whether the result of `eqn` has both of the matmul's long dims, as a mask or one-hot labels do."""
    return not collections.Counter(widest) - collections.Counter(shape_of(eqn.outvars[0]))


def _up_to_the_loss(region: Region, facts: dict[core.Var, RowFact], rows: int) -> list[Any]:
    """The region's equations, and those that follow them token by token, up to the sums over the tokens."""
    examples, eqns = RowAnalysis(rows, is_differentiated=True), list(region.core)
    outside: set[core.Var] = set()
    for eqn in region.later:
        row_eqn = examples.read_equation(eqn, facts_of(eqn.invars, facts))
        is_apart = all(fact.role in (RowRole.ROWS, RowRole.SUM) for fact in row_eqn.results) and not has_effects(eqn)
        if (
            is_apart
            and outside.isdisjoint(variables_in(eqn.invars))
            and not facts.keys().isdisjoint(variables_in(eqn.invars))
        ):
            eqns.append(eqn)
            facts.update(zip(eqn.outvars, row_eqn.results, strict=True))
        else:
            outside.update(eqn.outvars)
    return eqns


def _head_blocks(rows: int, tokens: int) -> int:
    """The number of blocks for an output head: a divisor of `rows` if one is near. Under 128 tokens is slow."""
    most = max(2, min(_HEAD_BLOCKS, rows, tokens // 128))
    return next((count for count in range(most, max(most // 2, 1), -1) if rows % count == 0), most)


def _run_in_blocks(found: BlockRegion, options: PassOptions, *operands: Any) -> Arrays:
    """The results of `found`. The `options` say which of them are differentiated."""
    precision, with_gradient = options.precision, list(options.differentiated)
    # Devices must not share a loop over a dim that they shard, so each first gets its own rows.
    for axis in free_axes(*BATCH_AXES, SEQUENCE):
        row_jaxpr = found.along(found.dim if axis == SEQUENCE else 0)
        if row_jaxpr and (row_jaxpr.rows % compiler_axes()[axis] == 0 or axis == SEQUENCE):
            shards = blocks.Blocks(row_jaxpr, compiler_axes()[axis])
            return blocks.side_by_side(shards, functools.partial(_in_blocks, options, shards.run), axis, *operands)

    if not found.is_attention:
        found, operands = _with_table_ready(found, list(operands), precision)
    # The pass that rounds the matmuls comes later, and does not reach into a custom derivative.
    found = found._replace(piece=found.piece._replace(jaxpr=round_matmuls(found.piece.jaxpr, options)))
    row_jaxpr = found.along(found.dim)
    assert row_jaxpr is not None
    count = math.ceil(row_jaxpr.rows / BLOCK) if found.is_attention else _head_blocks(row_jaxpr.rows, found.tokens)
    is_one_loss = [(row_jaxpr.results[i].role, shape_of(found.results[i])) for i in with_gradient] == [
        (RowRole.SUM, ())
    ]
    # In float16, a gradient that is taken before the loss scale is known would underflow.
    dtypes = {getattr(var.aval, "dtype", None) for eqn in found.piece.jaxpr.eqns for var in eqn.outvars}
    if is_one_loss and jnp.dtype(jnp.float16) not in dtypes:
        return blocks.with_gradient_at_once(blocks.Blocks(row_jaxpr, count), with_gradient[0], *operands)
    return blocks.one_after_another(blocks.Blocks(row_jaxpr, count), *operands)


def _in_blocks(options: PassOptions, fn: Callable[..., Arrays], *arguments: Any) -> Arrays:
    """Runs this pass again, on one device's share of the region."""
    return as_function(to_blocks(jax.make_jaxpr(fn)(*arguments), options))(*jax.tree.leaves(arguments))


def _with_table_ready(found: BlockRegion, operands: Any, precision: Precision | None) -> tuple[BlockRegion, Any]:
    """Casts, gathers and shards the output head's table once, where each block would do so again.

    A vocabulary that the devices do not divide is padded for the matmul alone, so the model never sees the padding.
    """
    jaxpr, piece = found.piece.jaxpr, found.piece
    hidden = jaxpr.invars[found.operand]
    matmul = next(
        (x for x in jaxpr.eqns if x.primitive.name == "dot_general" and hidden in variables_in(x.invars)), None
    )
    if matmul is None or not has_table(matmul, side := int(matmul.invars[0] is hidden)):
        return found, operands
    var, used = matmul.invars[side], [*variables_in(jaxpr.outvars), *operands_of(jaxpr.eqns)]
    if not isinstance(var, core.Var) or var not in jaxpr.invars or used.count(var) > 1:
        return found, operands

    at = jaxpr.invars.index(var)
    contracted, batch = matmul.params["dimension_numbers"]
    half = precision if precision and precision.takes(matmul) else None
    # With the vocabulary first, a block's gradient comes out of its matmul as it is added up.
    table = operands[at] if contracted[side] == (1,) else operands[at].T
    numbers = tuple((1,) if i == side else dims for i, dims in enumerate(contracted)), batch
    vocabulary = len(table)
    axes = free_axes(MODEL, STAGE) if can_use_shard_map() else ()
    table = _shard_vocabulary(table.astype(half.dtype) if half else table, axes)

    @jax.jit
    def logits(*arrays: jax.Array) -> jax.Array:
        operands, params = ([x.astype(half.dtype) for x in arrays], half.matmul_params) if half else (arrays, {})
        (result,) = bind(matmul, operands, **params, dimension_numbers=numbers)
        along = result.ndim - 1 if side else 0
        if axes:
            spec = jax.P(*(axes if d == along else jax.P.UNCONSTRAINED for d in range(result.ndim)))
            result = lax.slice_in_dim(lax.with_sharding_constraint(result, spec), 0, vocabulary, axis=along)
        return result.astype(matmul.outvars[0].aval.dtype)

    ready = core.Var(jax.typeof(table))
    new = equation_for(logits, [ready if x is var else x for x in matmul.invars], matmul)
    eqns = [new.replace(outvars=matmul.outvars) if eqn is matmul else eqn for eqn in jaxpr.eqns]
    jaxpr = jaxpr.replace(invars=[ready if x is var else x for x in jaxpr.invars], eqns=eqns)
    return found._replace(piece=piece._replace(jaxpr=jaxpr)), [*operands[:at], table, *operands[at + 1 :]]


def _shard_vocabulary(table: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    if not (compiler_axes() and can_use_shard_map()):
        return table
    padded = round_up(len(table), device_count(axes))
    if is_sharded_by_features(table.shape, device_count(axes)):
        # The table is stored like this. Without the constraints, XLA would all-gather it where an all-to-all suffices.
        table = pad_to(lax.with_sharding_constraint(table, jax.P(None, axes)), 0, padded)
        table = lax.with_sharding_constraint(table, jax.P(None, axes))
    return _gathered(pad_to(table, 0, padded), axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _gathered(table: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """`table`, with its vocabulary sharded over `axes` and otherwise replicated.

    Its gradient is left unconstrained on the other axes, so that it can be reduce-scattered.
    """
    return lax.with_sharding_constraint(table, jax.P(axes))


@_gathered.defjvp
def _(axes: tuple[str, ...], primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    by_vocabulary = jax.P(axes or jax.P.UNCONSTRAINED, jax.P.UNCONSTRAINED)
    return _gathered(primals[0], axes), lax.with_sharding_constraint(tangents[0], by_vocabulary)
