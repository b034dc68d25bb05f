"""Finds a model's own attention and experts, and calls the library's fused kernels in their place.

A region (the equations around attention scores or logits, see `_analysis/regions.py`) is replaced only if it is proved
to compute what the kernel does. This runs on the trace of the whole batch. It also notes which other regions can run in
blocks. `to_blocks.py` builds those loops once the batch has been split, since a loop would hide where the examples are.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend import core

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Jaxpr, users_line
from jaxdist._analysis.masks import Scope
from jaxdist._analysis.matmuls import Fusion
from jaxdist._analysis.regions import SHORTEST, Region, candidates
from jaxdist._analysis.softmax import NoKernelError, read_attention
from jaxdist._kernels.operands import free_axes, platform
from jaxdist._passes import to_attention, to_blocks, to_experts
from jaxdist._passes.region_pass import RegionPass, find_region, is_large
from jaxdist._passes.rewrite import call_for, in_scope
from jaxdist._plans.mesh import EXPERT


def fuse(jaxpr: Jaxpr, shares: int) -> tuple[Jaxpr, tuple[Fusion, ...]]:
    """The new jaxpr, and what has become of each region.

    Args:
        shares: Among how many microbatches and devices the examples will be divided.
    """
    fuser = _Fuser(shares)
    return fuser.run(jaxpr), tuple(dict.fromkeys(fuser.fusions))


class _Fuser(RegionPass):
    def __init__(self, shares: int) -> None:
        super().__init__()
        self._shares = shares
        self.fusions: list[Fusion] = []

    def rewrite_regions(self, flat: Flat, scope: Scope, differentiated: Sequence[Any]) -> bool:
        has_changed = self._fuse_experts(flat)
        for matmul in candidates(flat.eqns):
            program, region = find_region(flat, matmul)
            if region is None or not program.can_replace(region.core):
                continue
            results = program.used_outside(region.core)
            kind = "attention" if region.is_attention else "logits"
            how, reason = "whole", ""
            if not region.wide.isdisjoint(results):
                reason = f"its {'scores' if region.is_attention else 'logits'} are used elsewhere too"
            elif region.is_attention and program is flat and not (reason := _by_kernel(flat, region, results, scope)):
                how, has_changed = "kernel", True
            elif is_large(region):
                found = to_blocks.find_blocks(program, region, self._shares)
                if isinstance(found, str):
                    reason = found
                else:
                    how = "blocks"
                    if not region.is_attention and _has_table(region.matmul, found):
                        _mark_head(flat, matmul)
                        has_changed = True
            if how != "whole" or is_large(region):
                self.fusions.append(Fusion(users_line(matmul), kind, how, reason))
        return has_changed

    def _fuse_experts(self, flat: Flat) -> bool:
        """Replaces ragged matmuls by calls of `experts`, and says whether there were any."""
        if platform() == "tpu" and not free_axes(EXPERT):  # A TPU's own ragged matmul lacks only expert parallelism.
            return False
        has_changed = False
        for first in filter(to_experts.is_ragged, flat.eqns):
            region = to_experts.ragged_region(flat, first) if first in flat else None
            if region and (found := to_experts.ragged_as_experts(region)):
                flat.replace(region, call_for(*found, region[-1].outvars, first))
                self.fusions.append(Fusion(users_line(first), "experts", "kernel"))
                has_changed = True
        return has_changed


def _by_kernel(flat: Flat, region: Region, results: Sequence[core.Var], scope: Scope) -> str:
    """Replaces the region by a call of `attention` and returns "", or returns the reason why it cannot."""
    try:
        if list(results) != region.core[-1].outvars:
            raise NoKernelError("more than its result is used")
        found = read_attention(scope, region.core)
        if min(found.queries.size, found.keys.size) < SHORTEST:
            raise NoKernelError(f"it has fewer than {SHORTEST} tokens")
        precision = _precision_of([region.matmul, region.core[-1]])
    except NoKernelError as error:
        return str(error)
    found, eqns = to_attention.with_heads_apart(found, flat, region.core)
    call = functools.partial(to_attention.attend, found, to_attention.examples_of(found, scope), precision, eqns[-1])
    flat.replace(eqns, call_for(call, to_attention.kernel_operands(found), eqns[-1].outvars, region.core[-1]))
    return ""


def _precision_of(matmuls: Sequence[Any]) -> Any:
    """The one precision that attention's matmuls ask for, in the form that the kernel takes."""
    # JAX's own attention names the default algorithm for half types.
    defaults = {"bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32, "float16": lax.DotAlgorithmPreset.F16_F16_F32}
    asked = []
    for matmul in matmuls:
        precision = matmul.params["precision"]
        for var, own in zip(matmul.invars, precision if type(precision) is tuple else [precision] * 2, strict=True):
            is_default = own in (None, lax.Precision.DEFAULT, defaults.get(var.aval.dtype.name))
            asked.append(None if is_default else own)
    # Matmuls of half operands are as precise as they can be, whatever they ask for.
    are_half = all(var.aval.dtype.name in defaults for matmul in matmuls for var in matmul.invars)
    if len(set(asked)) > 1 and not are_half:
        raise NoKernelError("its matmuls ask for different precisions")
    return next((precision for precision in asked if precision is not None), None)


def _mark_head(flat: Flat, matmul: Any) -> None:
    """Marks `matmul` as an output head, so that its table is sharded and looked up like that of `cross_entropy`."""
    flat.replace([matmul], in_scope(matmul, kernel_calls.CROSS_ENTROPY))


def _has_table(matmul: Any, found: to_blocks.BlockRegion) -> bool:
    """Whether the operand that is not divided into blocks is a table with a row or a column for each token id."""
    side = int(matmul.invars[0] is found.piece.takes[found.operand])
    return kernel_calls.has_table(matmul, side) and kernel_calls.table_side(matmul) == side
