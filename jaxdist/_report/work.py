"""What one device computes in a compiled program. XLA's own cost analysis counts a loop's body only once."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxdist._report.hlo import Computation, Instruction, parse

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Work(NamedTuple):
    flops: float  # of matrix products and convolutions
    written: float  # bytes that operations write to memory


def read_work(text: str) -> Work:
    """The work of a mean step, from the text of its compiled program."""
    computations, entry = parse(text)

    def total(name: str, period: int) -> Work:
        parts = list(visit(computations[name], period))
        return Work(sum(part.flops for part in parts), sum(part.written for part in parts))

    def visit(scope: Computation, period: int) -> Iterator[Work]:
        for op in scope.values():
            if op.opcode in ("while", "call"):
                for callee in op.callees:
                    yield Work(*(x * (op.trips or 1) for x in total(callee, period)))
            elif op.opcode == "conditional":
                rounds = max(period, op.period)
                yield Work(*(x * period / rounds for x in max(total(callee, rounds) for callee in op.callees)))
            elif op.opcode == "fusion":  # only its last result reaches memory
                body = computations[op.callees[0]]
                yield Work(total(op.callees[0], period).flops, _written(list(body.values())[-1], body))
            elif op.opcode not in _FREE:
                yield Work(_flops(op, scope), _written(op, scope))

    return total(entry, 1)


def _written(op: Instruction, scope: Computation) -> int:
    if op.opcode == "dynamic-update-slice":  # in place, as when a scan stacks its outputs
        op = scope[op.operands[1]]
    return sum(buffer.bytes for buffer in op.buffers)


def _flops(op: Instruction, scope: Computation) -> int:
    if op.opcode not in ("dot", "convolution"):
        return 0
    left, right = (scope[name].buffers[0].shape for name in op.operands[:2])
    if op.opcode == "dot":
        summed = [left[int(dim)] for dim in re.findall(r"\d", op.find(r"lhs_contracting_dims=(\{.*?\})") or "")]
    else:
        summed = [
            size for size, label in zip(right, op.find(r"dim_labels=\w+_(\w+)") or "", strict=True) if label != "o"
        ]
    return 2 * math.prod(summed) * math.prod(op.buffers[0].shape)
