"""The FLOPs and the memory writes of one device, read from a compiled program.

XLA's own cost analysis would not do, since it counts a loop's body only once. Note that a TPU's compiler writes every
matmul as a convolution.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdist._report.hlo import Computation, Instruction, count_trips, parse

Shape = tuple[int, ...]

_CONTRACTED = r'lhs_contracting_(?:dims=|dimensions":)([{[].*?[]}])'  # as XLA writes them, or a call of cuBLAS


def dot_flops(op: Instruction, left: Shape) -> int:
    contracted = re.findall(r"\d+", op.find(_CONTRACTED) or "")
    return 2 * math.prod(left[int(dim)] for dim in contracted) * math.prod(op.buffers[0].shape)


def convolution_flops(op: Instruction, left: Shape, right: Shape) -> int:
    """The FLOPs of a convolution, without multiplications by padding or by the holes of a dilation.

    A TPU writes the batch dims of a matmul as a window that is nearly all holes or padding. Counting the whole window
    would overstate the FLOPs by the size of those dims.
    """
    labels = re.split("_|->", op.find(r"dim_labels=(\w+->\w+)") or "")
    image, filters, result = (
        dict(zip(letters, shape, strict=True))
        for letters, shape in zip(labels, (left, right, op.buffers[0].shape), strict=True)
    )
    window = dict(re.findall(r"(\w+)=(\S+)", op.find(r"window=\{(.*?)\}") or ""))

    def setting(name: str, dim: str, default: int) -> int:
        """The window's setting for one dim, from text such as `2x1`. Of padding, `1_2x0_0`, it is the part in front."""
        return int(window[name].split("x")[int(dim)].partition("_")[0]) if name in window else default

    multiplications = result["b"] * result["f"] * filters["i"]
    for dim in filter(str.isdigit, result):
        spacing = setting("lhs_dilate", dim, 1)
        last = (image[dim] - 1) * spacing
        window_starts = np.arange(result[dim]) * setting("stride", dim, 1) - setting("pad", dim, 0)
        offsets = np.arange(filters[dim]) * setting("rhs_dilate", dim, 1)
        reads = (window_starts + offset for offset in offsets)
        multiplications *= sum(int(np.sum((read >= 0) & (read <= last) & (read % spacing == 0))) for read in reads)
    return 2 * multiplications


_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "send", "recv"}
# Custom calls that are the TPU compiler's own bookkeeping. The first set writes nothing, and neither has matmuls.
_FREE_TARGETS = {"AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound", "AsyncCollectiveStart"}
_PLAIN_TARGETS = _FREE_TARGETS | {"AsyncCollectiveDone", "GatherScatterIndicesBitpacked"}
_MATMUL_TARGETS = {"__cublas$gemm", "__cublas$lt$matmul"}


class DeviceWork(NamedTuple):
    flops: float  # of matmuls and convolutions
    written: float  # bytes that operations write to memory
    unread: tuple[str, ...] = ()  # a sentence for each part that is left out or guessed


def read_work(text: str) -> DeviceWork:
    """The work of one device per step, on average, from the text of the compiled program."""
    reader = _WorkReader(text)
    flops, written = reader.total(reader.program.entry, period=1)
    return DeviceWork(flops, written, tuple(dict.fromkeys(reader.unread)))


class _WorkReader:
    def __init__(self, text: str) -> None:
        self.program = parse(text)
        self.unread = list(self.program.unread)

    def total(self, name: str, period: int) -> tuple[float, float]:
        """The FLOPs and the bytes written by a computation that runs on one step in `period`."""
        parts = list(self._visit(name, period))
        return sum(flops for flops, _ in parts), sum(written for _, written in parts)

    def _visit(self, name: str, period: int) -> Iterator[tuple[float, float]]:
        scope = self.program.computations[name]
        for op in scope.values():
            if op.opcode in ("while", "call"):
                trips = count_trips(self.program, name, op) if op.opcode == "while" else 1
                if trips is None:
                    self.unread.append(f"The length of {op.label} is known only at run time. It is counted once.")
                    trips = 1
                for flops, written in (self.total(callee, period) for callee in op.callees):
                    yield trips * flops, trips * written
            elif op.opcode == "conditional":
                branch_period = max(period, op.period)
                flops, written = max(self.total(callee, branch_period) for callee in op.callees)
                yield flops * period / branch_period, written * period / branch_period
            else:  # of what a fusion or an asynchronous call computes, only the results reach memory
                inner_flops = sum(self.total(callee, period)[0] for callee in op.callees)
                yield inner_flops + self._flops(op, scope), self._written(op, scope)

    def _flops(self, op: Instruction, scope: Computation) -> float:
        is_dot = op.opcode == "dot" or op.target in _MATMUL_TARGETS
        if is_dot or op.opcode == "convolution" or op.target == "__cudnn$convForward":
            shapes = [buffer.shape for name in op.operands[:2] if name in scope for buffer in scope[name].buffers]
            if len(shapes) == 2:
                return dot_flops(op, shapes[0]) if is_dot else convolution_flops(op, *shapes)
        elif op.opcode == "custom-call" and op.target not in _PLAIN_TARGETS:
            # The author of a Pallas kernel can declare its cost.
            if declared := op.find(r'"cost_estimate":\{[^}]*"flops":"?(\d+)'):
                return int(declared)
        elif not op.opcode.endswith("-dot"):  # such as ragged-dot
            return 0
        self.unread.append(f"The operations of {op.label} cannot be read from the program.")
        return 0

    def _written(self, op: Instruction, scope: Computation) -> int:
        # The start of an asynchronous operation lists its operands among its results, so its end is what counts.
        is_unfinished = op.opcode.endswith(("-start", "-update")) or op.chain is not None
        if op.opcode in ("fusion", "fusion-start"):  # Its body tells what is written in place.
            body = op.callees[0]
            return self._written_as_result(self.program.roots.get(body, ""), self.program.computations[body])
        if is_unfinished or op.opcode in (*_FREE, "fusion-done") or op.target in _FREE_TARGETS:
            return 0
        if op.opcode == "dynamic-update-slice":  # in place, as when a scan stacks its outputs
            op = scope.get(op.operands[1], op)
        return sum(buffer.bytes for buffer in op.buffers)

    def _written_as_result(self, name: str, body: Computation) -> int:
        """The bytes that a fusion writes for one of its results, which may be a view of what it computes."""
        if name not in body:  # the line could not be parsed, and has its note
            return 0
        op = body[name]
        if op.opcode in ("tuple", "bitcast"):
            return sum(self._written_as_result(operand, body) for operand in op.operands)
        if op.opcode == "get-tuple-element" and self._written_as_result(op.operands[0], body):
            return sum(buffer.bytes for buffer in op.buffers)
        return self._written(op, body)
