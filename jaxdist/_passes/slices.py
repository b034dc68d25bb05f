"""Moves a slice of the logits' tokens, such as `logits[:, :-1]`, to before the output head's matmul.

A slice shifts the tokens, which would keep the logits from running in blocks of tokens. Slicing the hidden states
instead gives the same numbers, provided that the tokens are independent on the way from the matmul to the slice.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import has_effects, results_of, shape_of, variables_in
from jaxdist._analysis.kernel_calls import has_table, table_side
from jaxdist._analysis.regions import multiplies_matrices
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import RowJaxpr, facts_of, narrowed
from jaxdist._analysis.row_rules import RowFact, RowRole
from jaxdist._passes.random_bits import draws_whole
from jaxdist._passes.replay import Part, Replay
from jaxdist._passes.rewrite import call_for, equation_for


class _Sliced(NamedTuple):
    """A matmul of whose result only some tokens are used.

    Attributes:
        tokens: The tokens that are used, along `dim` of the hidden states.
        between: The equations on the way from the matmul to the `slices`.
        facts: Where the arrays on that way have their tokens.
    """

    dim: int
    tokens: range
    between: list[Any]
    slices: list[Any]
    facts: dict[core.Var, RowFact]


def slice_first(flat: Flat, matmul: Any) -> tuple[Flat, Any] | None:
    """A copy of the program in which `matmul` computes only the tokens that are used, and that new matmul."""
    if not has_table(matmul, table_side(matmul)):
        return None
    side = 1 - table_side(matmul)
    hidden, (logits,) = matmul.invars[side], matmul.outvars
    contracted, _ = matmul.params["dimension_numbers"]
    dims = [dim for dim, size in enumerate(shape_of(hidden)) if size > 1 and dim not in contracted[side]]
    found = next(filter(None, (_find_slices(flat, matmul, side, dim) for dim in dims)), None)
    if found is None:
        return None

    take = functools.partial(_entries_of, entries=found.tokens, dim=found.dim)
    early_slice = equation_for(take, [hidden], found.slices[0])
    shape = [len(found.tokens) if dim == found.facts[logits].dim else size for dim, size in enumerate(shape_of(logits))]
    fewer_logits = core.Var(logits.aval.update(shape=tuple(shape)))
    operands = [early_slice.outvars[0] if i == side else x for i, x in enumerate(matmul.invars)]
    new_matmul = matmul.replace(invars=operands, outvars=[fewer_logits])

    new = flat.copy()
    rest = _rest(flat, found, logits, fewer_logits)
    new.replace([matmul, *found.between, *found.slices], early_slice, new_matmul, rest)
    return new, new_matmul


def _find_slices(flat: Flat, matmul: Any, side: int, dim: int) -> _Sliced | None:
    """The slices in which all uses of the logits end. None unless they take the same tokens along `dim`."""
    length, (logits,) = shape_of(matmul.invars[side])[dim], matmul.outvars
    examples = RowAnalysis(length, is_differentiated=True)
    operands = facts_of(matmul.invars, {matmul.invars[side]: RowFact(RowRole.ROWS, dim)})
    facts = {logits: examples.read_equation(matmul, operands).results[0]}
    between, slices, taken = [], [], set[range]()
    for eqn in flat.eqns:
        if facts.keys().isdisjoint(variables_in(eqn.invars)):
            continue
        row_eqn = examples.read_equation(eqn, facts_of(eqn.invars, facts))
        if all(fact.role is RowRole.ROWS for fact in row_eqn.results):
            if multiplies_matrices(eqn) or has_effects(eqn) or draws_whole(eqn):
                return None
            between.append(eqn)
            facts.update(zip(eqn.outvars, row_eqn.results, strict=True))
        elif eqn.primitive.name == "slice" and facts[eqn.invars[0]].size(length) == length:
            slices.append(eqn)
            taken.add(_ranges(eqn)[facts[eqn.invars[0]].dim])
        else:
            return None
    # A slice of the tokens' losses comes after the blocks, and is not in their way.
    slices_logits = any(2 * eqn.invars[0].aval.size > logits.aval.size for eqn in slices)
    is_closed = facts.keys().isdisjoint(variables_in(flat.results)) and flat.can_replace([matmul, *between, *slices])
    if len(taken) != 1 or not slices_logits or not is_closed or not all(taken):
        return None
    return _Sliced(dim, taken.pop(), between, slices, facts)


def _rest(flat: Flat, found: _Sliced, logits: core.Var, fewer_logits: core.Var) -> Any:
    """One equation that computes the results of the slices from the logits of their tokens alone."""
    # A bias that is broadcast to all the tokens must not be made for all of them first.
    own = [*found.between, *(eqn for eqn in flat.eqns if eqn.primitive.name == "broadcast_in_dim")]
    given = set(results_of(flat.eqns)) - set(results_of(own))
    piece = flat.piece([eqn.invars[0] for eqn in found.slices], given)
    examples = RowAnalysis(shape_of(logits)[found.facts[logits].dim], is_differentiated=True)
    row_jaxpr = examples.read(piece.jaxpr, facts_of(piece.takes, found.facts))
    row_jaxpr = narrowed(row_jaxpr, row_jaxpr.results, [False] * len(piece.takes))
    operands = [fewer_logits if var is logits else var for var in piece.takes]
    results = [eqn.outvars[0] for eqn in found.slices]
    return call_for(functools.partial(_run, row_jaxpr, found.tokens, found.slices), operands, results, found.slices[0])


def _run(row_jaxpr: RowJaxpr, tokens: range, slices: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
    results = Replay(Part(tokens.start + tokens.step * jnp.arange(len(tokens)))).run(row_jaxpr, operands)
    for i, (eqn, fact) in enumerate(zip(slices, row_jaxpr.results, strict=True)):
        for dim, entries in enumerate(_ranges(eqn)):  # A slice may shorten other dims too, such as a padded vocabulary.
            if dim != fact.dim and len(entries) < results[i].shape[dim]:
                results[i] = _entries_of(results[i], entries, dim)
    return results


def _entries_of(x: jax.Array, entries: range, dim: int) -> jax.Array:
    return lax.slice_in_dim(x, entries.start, entries.stop, entries.step, dim)


def _ranges(eqn: Any) -> list[range]:
    """The entries that a slice takes along each dim."""
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    return list(map(range, starts, limits, eqn.params["strides"] or [1] * len(starts)))
