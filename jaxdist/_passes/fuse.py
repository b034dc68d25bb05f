"""Finds a model's own attention, its logits with their loss, and its experts, and runs them at less cost.

Where a region is proved to be a kernel of the library's, that is called. Otherwise its own equations run in blocks, if
each of its queries or tokens stands alone. Anything else is left as it is.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.examples import PLAIN_CALLS, body_of
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    equations,
    scan_operands,
    users_line,
)
from jaxdist._analysis.kernel_calls import KERNEL_CALLS
from jaxdist._analysis.masks import Lookup, Scope
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.products import Fusion
from jaxdist._analysis.regions import (
    SHORTEST,
    Region,
    Users,
    candidates,
    multiplies_matrices,
    region_of,
    users_of,
    with_inner,
)
from jaxdist._analysis.softmax import NoKernelError, read_attention
from jaxdist._common.trees import is_inexact
from jaxdist._kernels.blockwise import BLOCK
from jaxdist._kernels.cross_entropy import FEW_LOGITS
from jaxdist._kernels.operands import free_axes, platform
from jaxdist._passes import to_attention, to_blocks, to_experts
from jaxdist._passes.flat import Flat, call_for, gather_by_row
from jaxdist._passes.slices import slice_first
from jaxdist._plans.mesh import EXPERT


class _FusedBody(NamedTuple):
    """Layers may share a body and give it other masks or scales, so a result holds only where its `lookups` do."""

    original: Jaxpr
    lookups: list[Lookup]
    fused: Jaxpr


@dataclasses.dataclass
class Fuser:
    """One run of the pass.

    Attributes:
        builds_blocks: False for a trace that is yet to be cut. Loops would hide its examples, so they are only noted.
        precision: The trainer's.
        shares: For a trace that is yet to be cut, among how many microbatches and devices its examples will be shared.
    """

    builds_blocks: bool
    precision: str | None
    shares: int = 1
    fusions: list[Fusion] = dataclasses.field(default_factory=list)
    _bodies: dict[int, list[_FusedBody]] = dataclasses.field(default_factory=dict)  # by the id of the original

    def __call__(
        self, closed: Jaxpr, differentiated: Collection[int] | None = None, scope: Scope | None = None
    ) -> Jaxpr:
        """`closed`, of whose results only some may be `differentiated`. If nothing changes, it is the same object."""
        if not any(eqn.primitive.name in ("exp", "ragged_dot_general") for eqn in equations(closed)):
            return closed
        flat, given = Flat.of(closed), scope or Scope(closed)
        flat.open({id(eqn): body_of(eqn) for eqn in flat.eqns if _wraps_a_product(eqn) or _slices_logits(eqn)})
        has_changed = _batch_gathers(flat)
        scope, before = Scope(flat.closed(), given.outside), list(flat.eqns)
        scope.lookups = given.lookups
        flat.eqns = [self._within(eqn, scope) for eqn in flat.eqns]
        goals = [x for i, x in enumerate(flat.results) if differentiated is None or i in differentiated]
        has_changed |= any(new is not old for new, old in zip(flat.eqns, before, strict=True))
        has_changed |= self._fuse_experts(flat)
        users = users_of(flat.eqns)
        for product in candidates(flat.eqns):
            if self._fuse_from(flat, product, users, scope, goals):
                has_changed, users = True, users_of(flat.eqns)
        if not has_changed:
            return closed
        new = Flat.of(flat.closed()).closed()
        return new if hasattr(closed, "consts") or flat.constants else new.jaxpr

    def _within(self, eqn: Any, scope: Scope) -> Any:
        """`eqn`, with the pass run on what it holds. A mask that it is given is still seen for what it is."""
        if not _is_open(eqn):
            return eqn
        kind = describe(eqn).kind
        operands = scan_operands(eqn, eqn.invars).constants if kind is Kind.SCAN else eqn.invars[kind is Kind.COND :]

        def fused(body: Jaxpr) -> Jaxpr:
            known, inside = self._bodies.setdefault(id(body), []), scope.inside(body, operands)
            if earlier := next((x for x in known if inside.agrees_with(x.lookups)), None):
                return earlier.fused
            inside.lookups.clear()
            new = self(body, None, inside)
            # The body of a checkpoint cannot capture arrays, as one that has been opened up may have.
            new = body if eqn.primitive.name == "remat2" and getattr(new, "consts", ()) else new
            known.append(_FusedBody(body, inside.lookups, new))
            return new

        name = next(name for name in ("jaxpr", "call_jaxpr", "branches") if name in eqn.params)
        old = eqn.params[name]
        new = tuple(map(fused, old)) if name == "branches" else fused(old)
        is_same = all(x is y for x, y in zip(new, old, strict=True)) if name == "branches" else new is old
        return eqn if is_same else eqn.replace(params=eqn.params | {name: new})

    def _fuse_from(self, flat: Flat, product: Any, users: Users, scope: Scope, goals: Sequence[Any]) -> bool:
        """Fuses the region that begins with `product`, if any does, and says whether the program has changed."""
        sliced = slice_first(flat, product) if product.outvars[0].aval.size > FEW_LOGITS else None
        region = sliced and region_of(sliced[1], users_of(sliced[0].eqns))
        if not (sliced and region and _is_large(region)):
            region = region_of(product, users)
            return region is not None and self._fuse(flat, region, scope, goals)
        if not self._fuse(sliced[0], region, scope, goals):
            return False
        if self.builds_blocks:
            flat.eqns = sliced[0].eqns
        else:  # The slice may be one of examples, which must not meet any earlier in a trace that is yet to be cut.
            _mark_head(flat, product)
        return True

    def _fuse(self, flat: Flat, region: Region, scope: Scope, goals: Sequence[Any]) -> bool:
        """Whether the program has changed."""
        kind, how, reason = "attention" if region.is_attention else "logits", "whole", ""
        results = flat.results_of(region.core)
        if not flat.can_replace(region.core):
            return False
        if not region.wide.isdisjoint(results):
            reason = f"its {'scores' if region.is_attention else 'logits'} are used elsewhere too"
        elif region.is_attention and not (reason := _by_kernel(flat, region, results, scope)):
            how = "kernel"
        elif _is_large(region):
            found = to_blocks.find_cut(flat, region, self.shares)
            how, reason = ("whole", found) if isinstance(found, str) else ("blocks", reason)
            if self.builds_blocks and not isinstance(found, str):
                self._replace_by_blocks(flat, region, found, goals)
            elif not (isinstance(found, str) or region.is_attention) and _has_table(region.product, found):
                _mark_head(flat, region.product)
        if how != "whole" or _is_large(region):
            self.fusions.append(Fusion(users_line(region.product), kind, how, reason))
        return how == "kernel" or (how == "blocks" and (self.builds_blocks or not region.is_attention))

    def _fuse_experts(self, flat: Flat) -> bool:
        """A TPU has a ragged product of its own, which lacks only a way for the tokens to travel."""
        has_changed = False
        for first in filter(to_experts.is_ragged, list(flat.eqns)) if platform() != "tpu" or free_axes(EXPERT) else ():
            region = to_experts.ragged_region(flat, first) if any(eqn is first for eqn in flat.eqns) else None
            if region and (found := to_experts.ragged_as_experts(flat, region)):
                flat.replace(region, call_for(*found, region[-1].outvars, first))
                self.fusions.append(Fusion(users_line(first), "experts", "kernel"))
                has_changed = True
        return has_changed

    def _replace_by_blocks(self, flat: Flat, region: Region, found: to_blocks.Cuttable, goals: Sequence[Any]) -> None:
        # A sum from which the blocks themselves compute the loss needs no gradient of its own.
        needed = flat.needed_for(goals, set(found.results))
        with_gradient = [i for i, var in enumerate(found.results) if var in needed and is_inexact(var.aval)]
        again = functools.partial(Fuser(self.builds_blocks, self.precision), differentiated=with_gradient)
        run = functools.partial(to_blocks.run_in_blocks, found, with_gradient, self.precision, again)
        flat.replace(found.eqns, call_for(run, found.piece.takes, found.results, region.product))


def _is_open(eqn: Any) -> bool:
    is_call = eqn.primitive.name in PLAIN_CALLS[:-1] and eqn.params.get("name") not in KERNEL_CALLS
    return is_call or describe(eqn).kind in (Kind.SCAN, Kind.COND)


def _wraps_a_product(eqn: Any) -> bool:
    """A small `jit` around a product, as a library's `einsum` is, would hide where a region starts or ends."""
    inner = body_of(eqn).eqns if eqn.primitive.name == "jit" and _is_open(eqn) else ()
    return len(inner) <= 8 and any(describe(x).is_product for x in inner)


def _slices_logits(eqn: Any) -> bool:
    """A loss under a `jit` of its own would hide that it shifts the logits."""
    if eqn.primitive.name != "jit" or not _is_open(eqn) or multiplies_matrices(eqn):
        return False
    has_slice = any(x.primitive.name == "slice" and x.invars[0].aval.size > FEW_LOGITS for x in body_of(eqn).eqns)
    return has_slice and any(x.primitive.name == "exp" for x in with_inner(eqn))


def _is_large(region: Region) -> bool:
    _, (batch, _) = region.product.params["dimension_numbers"]
    result = region.product.outvars[0].aval
    return sorted(result.shape[len(batch) :])[-2] > BLOCK if region.is_attention else result.size > FEW_LOGITS


def _by_kernel(flat: Flat, region: Region, results: Sequence[core.Var], scope: Scope) -> str:
    """Replaces the region by a call of `attention`, or says why not."""
    try:
        if list(results) != region.core[-1].outvars:
            raise NoKernelError("more than its result is used")
        found = read_attention(scope, region.core)
        if min(found.queries.size, found.keys.size) < SHORTEST:
            raise NoKernelError(f"it has fewer than {SHORTEST} tokens")
        precision = _precision_of([region.product, region.core[-1]])
    except NoKernelError as error:
        return str(error)
    found, eqns = to_attention.with_heads_apart(found, flat, region.core)
    call = functools.partial(to_attention.attend, found, to_attention.examples_of(found, scope), precision, eqns[-1])
    flat.replace(eqns, call_for(call, to_attention.operands_of(found), eqns[-1].outvars, region.core[-1]))
    return ""


def _precision_of(products: Sequence[Any]) -> Any:
    """The one precision that attention's matmuls ask for, in the form that the kernel takes."""
    # JAX's own attention names the default algorithm for half types.
    defaults = {"bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32, "float16": lax.DotAlgorithmPreset.F16_F16_F32}
    asked = []
    for product in products:
        precision = product.params["precision"]
        for var, own in zip(product.invars, precision if type(precision) is tuple else [precision] * 2, strict=True):
            is_default = own in (None, lax.Precision.DEFAULT, defaults.get(var.aval.dtype.name))
            asked.append(None if is_default else own)
    # Matmuls of half operands are as precise as they can be, whatever they ask for.
    are_half = all(var.aval.dtype.name in defaults for product in products for var in product.invars)
    if len(set(asked)) > 1 and not are_half:
        raise NoKernelError("its matmuls ask for different precisions")
    return next((precision for precision in asked if precision is not None), None)


def _mark_head(flat: Flat, product: Any) -> None:
    """Its table is then stored and looked up as that of `cross_entropy` is."""
    scopes = product.source_info.name_stack.extend(kernel_calls.CROSS_ENTROPY)
    flat.replace([product], product.replace(source_info=product.source_info.replace(name_stack=scopes)))


def _has_table(product: Any, found: to_blocks.Cuttable) -> bool:
    """Whether the operand that is not cut into blocks is a table of words."""
    side = int(product.invars[0] is found.piece.takes[found.operand])
    return kernel_calls.has_table(product, side) and kernel_calls.table_side(product) == side


def _batch_gathers(flat: Flat) -> bool:
    """Whether there was a `logp[arange(n), labels]`, in which the tokens only seem to meet."""
    gathers = (eqn for eqn in flat.eqns if eqn.primitive.name == "gather" and eqn.invars[0].aval.size > FEW_LOGITS)
    bodies = {id(eqn): body for eqn in gathers if (body := gather_by_row(flat, eqn))}
    flat.open(bodies)
    return bool(bodies)


def finds_all_heads(jaxpr: Jaxpr) -> bool:
    """Whether a trace calls `cross_entropy` on logits worth a loop, and only where the pass would find its formula."""

    def heads(jaxpr: Jaxpr, *, is_open: bool) -> Iterator[bool]:
        for eqn in jaxpr.eqns:
            if kernel_calls.makes_logits(eqn):
                yield is_open and eqn.outvars[0].aval.size > FEW_LOGITS
            for inner in core.jaxprs_in_params(eqn.params):
                is_call = eqn.primitive.name in (*PLAIN_CALLS[:-1], "jaxdist_kernel")
                yield from heads(inner, is_open=is_open and (is_call or _is_open(eqn)))

    return set(heads(jaxpr, is_open=True)) == {True}
