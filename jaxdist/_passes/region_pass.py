"""The base of the passes on attention and logits, which visits every inner jaxpr of a program.

A region is a matmul with a large result, and the softmax that follows it. See `_analysis/regions.py`.
"""

import abc
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Jaxpr, body_of, equations, is_remat, scan_operands, with_inner, without_constants
from jaxdist._analysis.kernel_calls import called_kernel
from jaxdist._analysis.masks import Lookup, Scope
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.regions import Region, multiplies_matrices, region_of
from jaxdist._kernels.blockwise import BLOCK
from jaxdist._kernels.cross_entropy import FEW_LOGITS
from jaxdist._passes.gathers import gather_as_broadcast, gather_by_row
from jaxdist._passes.rewrite import with_inner_jaxprs
from jaxdist._passes.slices import slice_first


class _RewrittenBody(NamedTuple):
    """Layers may share a body but give it other masks or scales. The new body holds only where its `lookups` do."""

    lookups: list[Lookup]
    body: Jaxpr


class RegionPass(abc.ABC):
    """One run of a pass. A subclass says what becomes of the regions of one body."""

    def __init__(self) -> None:
        self._bodies: dict[Jaxpr, list[_RewrittenBody]] = {}

    @abc.abstractmethod
    def rewrite_regions(self, flat: Flat, scope: Scope, differentiated: Sequence[Any]) -> bool:
        """Edits `flat`, and says whether it has changed. `differentiated` has the results that get a gradient."""

    def should_inline(self, eqn: Any) -> bool:
        """Whether `eqn` is a call that would hide where a region starts or ends."""
        return _wraps_a_matmul(eqn) or _slices_logits(eqn)

    def run(self, closed: Jaxpr, differentiated: Collection[int] | None = None, outer: Scope | None = None) -> Jaxpr:
        """The new jaxpr, or the same object if nothing changes. By default all its results may be differentiated."""
        if not any(eqn.primitive.name in ("exp", "ragged_dot_general") for eqn in equations(closed)):
            return closed
        flat, outer = Flat.of(closed), outer or Scope(closed)
        flat.inline_calls(self.should_inline)
        has_changed = _batch_gathers(flat)
        scope, old_eqns = Scope(flat.closed(), outer.outside), flat.eqns
        scope.lookups = outer.lookups
        new_eqns = [self._with_bodies_rewritten(eqn, scope) for eqn in old_eqns]
        if new_eqns != old_eqns:
            flat.eqns, has_changed = new_eqns, True
        goals = [x for i, x in enumerate(flat.results) if differentiated is None or i in differentiated]
        if not (self.rewrite_regions(flat, scope, goals) or has_changed):
            return closed
        new = Flat.of(flat.closed()).closed()
        return new if hasattr(closed, "consts") or flat.constants else new.jaxpr

    def _with_bodies_rewritten(self, eqn: Any, scope: Scope) -> Any:
        """`eqn` with the pass applied to its inner jaxprs. `scope` lets them recognize masks that are passed in."""
        if not _may_hold_regions(eqn):
            return eqn
        kind = describe(eqn).kind
        if kind is Kind.SCAN:
            operands = scan_operands(eqn, eqn.invars).constants
        else:
            operands = eqn.invars[1:] if kind is Kind.COND else eqn.invars

        def rewritten(body: Jaxpr) -> Jaxpr:
            known, inside = self._bodies.setdefault(body, []), scope.inside(body, operands)
            if earlier := next((x for x in known if inside.agrees_with(x.lookups)), None):
                return earlier.body
            inside.lookups.clear()
            new = self.run(body, None, inside)
            # The body of a `jax.checkpoint` cannot capture arrays, but after inlining it may have some.
            new = body if is_remat(eqn) and without_constants(new)[1] else new
            known.append(_RewrittenBody(inside.lookups, new))
            return new

        return with_inner_jaxprs(eqn, rewritten)


def is_large(region: Region) -> bool:
    """Whether the region's scores or logits are worth running in blocks."""
    _, (batch, _) = region.matmul.params["dimension_numbers"]
    result = region.matmul.outvars[0].aval
    return sorted(result.shape[len(batch) :])[-2] > BLOCK if region.is_attention else result.size > FEW_LOGITS


def find_region(flat: Flat, matmul: Any) -> tuple[Flat, Region | None]:
    """The region that begins with `matmul`, and the program that it is in.

    If only a slice of the logits is used, that program is a copy of `flat` in which the slice comes before the matmul.
    """
    if matmul.outvars[0].aval.size > FEW_LOGITS and (sliced := slice_first(flat, matmul)):
        region = region_of(*sliced)
        if region and is_large(region):
            return sliced[0], region
    return flat, region_of(flat, matmul)


def _may_hold_regions(eqn: Any) -> bool:
    primitive = describe(eqn)
    is_call = primitive.is_plain_call and not called_kernel(eqn) and eqn.primitive.name != "custom_partitioning"
    return is_call or primitive.kind in (Kind.SCAN, Kind.COND)


def _is_users_jit(eqn: Any) -> bool:
    return eqn.primitive.name == "jit" and not called_kernel(eqn)


def _wraps_a_matmul(eqn: Any) -> bool:
    """Whether `eqn` is a small `jit` around a matmul, as a library's `einsum` is."""
    inner = body_of(eqn).eqns if _is_users_jit(eqn) else ()
    return len(inner) <= 8 and any(describe(x).is_matmul for x in inner)


def _slices_logits(eqn: Any) -> bool:
    """Whether `eqn` is a loss under a `jit` of its own that shifts the logits."""
    if not _is_users_jit(eqn):
        return False
    has_slice = any(x.primitive.name == "slice" and x.invars[0].aval.size > FEW_LOGITS for x in body_of(eqn).eqns)
    return has_slice and not multiplies_matrices(eqn) and any(x.primitive.name == "exp" for x in with_inner(eqn))


def _batch_gathers(flat: Flat) -> bool:
    """Rewrites gathers in which tokens only seem to meet, as in `logp[arange(n), labels]`. Says if there was any."""
    bodies = {}
    for gather in (eqn for eqn in flat.eqns if eqn.primitive.name == "gather"):
        is_large = gather.invars[0].aval.size > FEW_LOGITS
        if body := gather_as_broadcast(flat, gather) or (is_large and gather_by_row(flat, gather)):
            bodies[gather] = body
    flat.inline(bodies)
    return bool(bodies)
