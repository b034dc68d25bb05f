"""Reads the matmuls of a loss: counts their FLOPs, and finds attention that materializes all its scores."""

import enum
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxdist._analysis.derivatives import passes_gradient
from jaxdist._analysis.dim_rules import Dim, Dims
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Interpreter, Jaxpr, ScanOperands, shape_of, source_of, users_line
from jaxdist._analysis.kernel_calls import kernel_of
from jaxdist._analysis.primitives import describe


def training_flops(jaxpr: Jaxpr, is_trained: Sequence[bool]) -> int:
    """The FLOPs of the forward and the backward pass, without any recomputation.

    Each matmul counts once, and once more for each operand that needs a gradient.
    """
    counter = _Counter()
    counter.run(jaxpr, is_trained)
    return counter.flops


class _Counter(Interpreter[bool]):
    """The fact about an array is whether it needs a gradient."""

    flops = 0

    def constant(self, aval: Any, value: Any) -> bool:
        return False

    def join(self, first: bool, second: bool) -> bool:
        return first or second

    def apply(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        if count := describe(eqn).flops:
            self.flops += count(eqn) * (1 + sum(operands[:2]))
        elif eqn.primitive.name == "dot_product_attention_fwd_wrapper":  # cuDNN's, which holds two matmuls
            keys = shape_of(eqn.invars[1])[2 if eqn.params["layout"] else 1]
            self.flops += 4 * math.prod(shape_of(eqn.invars[0])) * keys * (3 if any(operands) else 1)
        return [any(operands) and passes_gradient(eqn, var) for var in eqn.outvars]

    def until_settled(self, body: Callable[[list[bool]], list[bool]], carry: list[bool]) -> list[bool]:
        before = self.flops

        def counted_once(carry: list[bool]) -> list[bool]:
            self.flops = before
            return body(carry)

        return super().until_settled(counted_once, carry)

    def scan(self, eqn: core.JaxprEqn, operands: ScanOperands[bool]) -> list[bool]:
        before, results = self.flops, super().scan(eqn, operands)
        self.flops = before + (self.flops - before) * eqn.params["length"]
        return results

    def cond(self, eqn: core.JaxprEqn, predicate: bool, operands: list[bool]) -> list[bool]:
        before, results = self.flops, super().cond(eqn, predicate, operands)
        self.flops = before + max(training_flops(branch, operands) for branch in eqn.params["branches"])
        return results

    def shard_map(self, eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        before, results = self.flops, super().shard_map(eqn, operands)
        splitting = set(jax.tree.leaves([tuple(spec) for spec in eqn.params["in_specs"]]))
        self.flops = before + (self.flops - before) * math.prod(eqn.params["mesh"].shape[axis] for axis in splitting)
        return results


class UnfusedAttention(NamedTuple):
    source: str  # the user's line that multiplies the attention weights by the values
    scores: tuple[int, ...]  # their shape, for one microbatch


class _Role(enum.IntEnum):
    OTHER = 0
    SCORES = 1
    WEIGHTS = 2


def find_unfused_attention(jaxpr: Jaxpr, weights: int, in_blocks: Collection[str]) -> list[UnfusedAttention]:
    """The places in `jaxpr` where attention materializes its scores, each listed once.

    The first `weights` arguments are the model's. `in_blocks` has the source lines whose attention runs in blocks.
    """
    roles: dict[tuple[Dim, ...], _Role] = {}  # Every array has dims of its own, by which it is known.
    found = []

    def role(x: Dims) -> _Role:
        return roles.get(x.dims, _Role.OTHER) if x.dims else _Role.OTHER

    for eqn, operands, results in follow_dims(jaxpr, with_weights(jaxpr, weights), devices=1).operations:
        new = max(map(role, operands), default=_Role.OTHER)
        if describe(eqn).is_matmul:
            has_no_weights = not any(x.weights for x in operands) and kernel_of(eqn) is None
            if has_no_weights and new is _Role.WEIGHTS:
                index = list(map(role, operands)).index(new)
                found.append(UnfusedAttention(source_of(eqn) or "an unknown line", shape_of(eqn.invars[index])))
            makes_scores = has_no_weights and new is not _Role.WEIGHTS and users_line(eqn) not in in_blocks
            new = _Role.SCORES if makes_scores else _Role.OTHER
        elif eqn.primitive.name == "exp" and new is _Role.SCORES:
            new = _Role.WEIGHTS
        roles.update((x.dims, new) for x in results)
    return list(dict.fromkeys(found))


class Fusion(NamedTuple):
    """What the fuse pass has done with one attention, output head or mixture of experts in the loss.

    Attributes:
        kind: `"attention"`, `"logits"` or `"experts"`.
        how: `"kernel"` if a fused kernel runs it, `"blocks"` if it runs in blocks, or `"whole"` if it is unchanged.
        reason: What prevented a better way, if anything did.
    """

    source: str
    kind: str
    how: str
    reason: str = ""
