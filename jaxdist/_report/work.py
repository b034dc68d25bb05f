"""The FLOPs and the memory traffic of one device, read from a compiled program.

XLA's own cost analysis would not do, since it counts a loop's body only once. Note that a TPU's compiler writes every
matmul as a convolution.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdist._report.hlo import Computation, HloModule, Instruction, count_trips, parse

Shape = tuple[int, ...]

_CONTRACTED = r'lhs_contracting_(?:dims=|dimensions":)([{[].*?[]}])'  # as XLA writes them, or a call of cuBLAS


def dot_flops(op: Instruction, left: Shape) -> int:
    contracted = re.findall(r"\d+", op.find(_CONTRACTED) or "")
    return 2 * math.prod(left[int(dim)] for dim in contracted) * math.prod(op.buffers[0].shape)


def convolution_flops(op: Instruction, left: Shape, right: Shape, output: Shape) -> int:
    """The FLOPs of a convolution, without multiplications by padding or by the holes of a dilation.

    A TPU writes the batch dims of a matmul as a window that is nearly all holes or padding. Counting the whole window
    would overstate the FLOPs by the size of those dims.
    """
    labels = re.split("_|->", op.find(r"dim_labels=(\w+->\w+)") or "")
    image, filters, result = (
        dict(zip(letters, shape, strict=True)) for letters, shape in zip(labels, (left, right, output), strict=True)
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


def attention_flops(op: Instruction, query: Shape) -> float:
    """The FLOPs of a call of cuDNN's attention, which skips the scores that a causal mask or a window hides."""
    scores = re.findall(r"\d+", op.find(r'"intermediate_tensor_shape":.*?"dimensions":\s*\[(.*?)\]') or "0,0,0,0")
    examples, heads, queries, keys = map(int, scores)
    seen = float(keys)  # by a query, on average
    if "CAUSAL" in (op.find(r'"mask_type":\s*"(\w+)"') or ""):
        window = min(int(op.find(r'"sliding_window_length":\s*(\d+)') or 0) or keys, keys)
        seen = window - window**2 / (2 * keys)
    # The backward pass computes the scores again, and four gradients.
    matmuls = 5 if op.find(r'"bmm1_grad_gemm1_dot_dimension_numbers":\s*(\{)') else 2
    return matmuls * 2 * examples * heads * queries * seen * query[-1]


_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "send", "recv"}
# Custom calls that are the TPU compiler's own bookkeeping. The first set writes nothing, and neither has matmuls.
_FREE_TARGETS = {"AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound", "AsyncCollectiveStart"}
_PLAIN_TARGETS = _FREE_TARGETS | {"AsyncCollectiveDone", "GatherScatterIndicesBitpacked"}
_MATMUL_TARGETS = {"__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8"}
# Where the forward pass's image, filters and output are among a call's first two operands and its result.
_CONVOLUTION_TARGETS = {
    "__cudnn$convForward": (0, 1, 2),
    "__cudnn$convForwardGraph": (0, 1, 2),
    "__cudnn$convBiasActivationForward": (0, 1, 2),
    "__cudnn$convBackwardInput": (2, 1, 0),
    "__cudnn$convBackwardFilter": (0, 2, 1),
}
_SLICES = {"slice", "dynamic-slice", "gather"}  # They read only as much of their first operand as they give.
# They change their first operand in place. The number is the position of the update among the operands.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
_LARGE = 2**21  # the bytes from which an array outgrows the cache of a CPU's core


class DeviceWork(NamedTuple):
    flops: float  # of matmuls and convolutions
    written: float  # bytes that operations write to memory
    unread: tuple[str, ...] = ()  # a sentence for each part that is left out or guessed


class OperationWork(NamedTuple):
    """What one instruction does, with all that is fused into it."""

    flops: dict[str, float]  # of its matmuls and convolutions, by the type in which they run
    attention_flops: float
    bytes: int  # read and written
    transposed: int  # the bytes of the large arrays that it gives another innermost dim


def read_work(text: str) -> DeviceWork:
    """The work of one device per step, on average, from the text of the compiled program."""
    reader = WorkReader(parse(text))
    flops, written = reader.total(reader.program.entry, period=1)
    return DeviceWork(flops, written, tuple(dict.fromkeys(reader.unread)))


def read_flops_within(text: str, scope: str) -> float:
    """The FLOPs per step of the matmuls that were traced in a named scope. Of a conditional, the most count."""
    program = parse(text)
    entry = program.computations[program.entry]
    is_within: dict[str, bool] = {}
    for name, op in entry.items():  # XLA drops the scopes of some matmuls that it rewrites, but not of their operands.
        is_within[name] = scope in op.source if op.source else any(is_within.get(x) for x in op.operands)
    # The others become parameters, which take no work.
    as_given = {
        name: op if is_within[name] else op._replace(opcode="parameter", attributes="") for name, op in entry.items()
    }
    only_within = program._replace(computations=program.computations | {program.entry: as_given})
    return WorkReader(only_within).total(program.entry, period=1)[0]


class WorkReader:
    def __init__(self, program: HloModule) -> None:
        self.program = program
        self.unread = list(program.unread)

    def total(self, name: str, period: int) -> tuple[float, float]:
        """The FLOPs and the bytes written by a computation that runs on one step in `period`."""
        parts = list(self._visit(name, period))
        return sum(flops for flops, _ in parts), sum(written for _, written in parts)

    def trips(self, op: Instruction, computation: str) -> int:
        """How often a `while` or a `call` runs its computations."""
        trips = count_trips(self.program, computation, op) if op.opcode == "while" else 1
        if trips is None:
            self.unread.append(f"The length of {op.label} is known only at run time. It is counted once.")
        return 1 if trips is None else trips

    def operation(self, op: Instruction, scope: Computation) -> OperationWork:
        """The work of an instruction that is not a loop, a call or a conditional."""
        flops, written = self._flops_by_type(op, scope), self._written(op, scope)
        attention = attention_flops(op, _shapes(op.operands[:1], scope)[0]) if _is_attention(op) else 0
        traffic = written + self._read(op, scope) if written else 0
        return OperationWork(flops, attention, traffic, self._transposed(op, scope))

    def _transposed(self, op: Instruction, scope: Computation) -> int:
        if op.opcode not in ("copy", "transpose"):
            bodies = (self.program.computations[callee] for callee in op.callees)
            return sum(self._transposed(inner, body) for body in bodies for inner in body.values())
        size = sum(buffer.bytes for buffer in op.buffers)
        if size < _LARGE or op.operands[0] not in scope:
            return 0
        before, after = _innermost_dim(scope[op.operands[0]]), _innermost_dim(op)
        if permutation := op.find(r"dimensions=\{(.*?)\}"):
            after = int(permutation.split(",")[after])
        return size if before != after else 0

    def _visit(self, name: str, period: int) -> Iterator[tuple[float, float]]:
        scope = self.program.computations[name]
        for op in scope.values():
            if op.opcode in ("while", "call"):
                trips = self.trips(op, name)
                for flops, written in (self.total(callee, period) for callee in op.callees):
                    yield trips * flops, trips * written
            elif op.opcode == "conditional":
                branch_period = max(period, op.period)
                flops, written = max(self.total(callee, branch_period) for callee in op.callees)
                yield flops * period / branch_period, written * period / branch_period
            else:  # of what a fusion or an asynchronous call computes, only the results reach memory
                yield sum(self._flops_by_type(op, scope).values()), self._written(op, scope)

    def _flops_by_type(self, op: Instruction, scope: Computation) -> dict[str, float]:
        flops: dict[str, float] = collections.defaultdict(float)
        if own := self._flops(op, scope):
            flops[_matmul_type(op, scope)] += own
        for body in (self.program.computations[callee] for callee in op.callees):
            for inner in body.values():
                for dtype, count in self._flops_by_type(inner, body).items():
                    flops[dtype] += count
        return flops

    def _flops(self, op: Instruction, scope: Computation) -> float:
        is_dot = op.opcode == "dot" or op.target in _MATMUL_TARGETS
        if is_dot or op.opcode == "convolution" or op.target in _CONVOLUTION_TARGETS:
            shapes = _shapes(op.operands[:2], scope)
            if len(shapes) == 2 and is_dot:
                return dot_flops(op, shapes[0])
            if len(shapes) == 2:
                shapes.append(op.buffers[0].shape)
                return convolution_flops(op, *(shapes[i] for i in _CONVOLUTION_TARGETS.get(op.target, range(3))))
        elif op.opcode == "custom-call" and op.target not in _PLAIN_TARGETS and not _is_attention(op):
            # The author of a Pallas kernel can declare its cost.
            if declared := op.find(r'"cost_estimate":\{[^}]*"flops":"?(\d+)'):
                return int(declared)
        elif not op.opcode.endswith("-dot"):  # such as ragged-dot
            return 0
        self.unread.append(f"The operations of {op.label} cannot be read from the program.")
        return 0

    def _read(self, op: Instruction, scope: Computation) -> int:
        if op.opcode not in ("fusion", "fusion-start"):
            return sum(_read_of_operand(op, position, scope) for position in range(len(op.operands)))
        # Go from the results to the parameters, and count how much of each value the later instructions need.
        body, needed = self.program.computations[op.callees[0]], collections.Counter[str]()
        for name, inner in reversed(body.items()):
            for position, operand in enumerate(inner.operands):
                read = _read_of_operand(inner, position, body)
                if inner.opcode in ("bitcast", "convert") and name in needed:
                    read = read * needed[name] // max(_bytes(name, body), 1)
                needed[operand] = min(needed[operand] + read, _bytes(operand, body))
        return sum(needed[name] for name, inner in body.items() if inner.opcode == "parameter")

    def _written(self, op: Instruction, scope: Computation) -> int:
        # The start of an asynchronous operation lists its operands among its results, so its end is what counts.
        is_unfinished = op.opcode.endswith(("-start", "-update")) or op.chain is not None
        if op.opcode in ("fusion", "fusion-start"):  # Its body tells what is written in place.
            body = op.callees[0]
            return self._written_as_result(self.program.roots.get(body, ""), self.program.computations[body])
        if is_unfinished or op.opcode in (*_FREE, "fusion-done") or op.target in _FREE_TARGETS:
            return 0
        if op.opcode in _UPDATES:  # in place, as when a scan stacks its outputs
            op = scope.get(op.operands[_UPDATES[op.opcode]], op)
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


def _is_attention(op: Instruction) -> bool:
    return op.opcode == "custom-call" and '"cudnn_fmha_backend_config"' in op.attributes


def _innermost_dim(op: Instruction) -> int:
    """The dim of the result whose neighbours are next to each other in memory, which its layout names first."""
    layout = re.search(r"\]\{(\d+)", op.result)
    return int(layout[1]) if layout else 0


def _shapes(names: list[str], scope: Computation) -> list[Shape]:
    return [buffer.shape for name in names if name in scope for buffer in scope[name].buffers]


def _bytes(name: str, scope: Computation) -> int:
    return sum(buffer.bytes for buffer in scope[name].buffers) if name in scope else 0


def _read_of_operand(op: Instruction, position: int, scope: Computation) -> int:
    if position == 0 and op.opcode in _SLICES:
        return sum(buffer.bytes for buffer in op.buffers)
    return 0 if position == 0 and op.opcode in _UPDATES else _bytes(op.operands[position], scope)


def _matmul_type(op: Instruction, scope: Computation) -> str:
    """The type that decides a matmul's speed, as a key of `Rates.speeds`."""
    operands = [buffer for name in op.operands[:2] if name in scope for buffer in scope[name].buffers]
    dtype = operands[0].dtype if operands else ""
    if op.find(r"(?i)(?:algorithm=|ALG_)(dot_bf16_bf16_f32)\b"):
        return "bfloat16"
    if dtype == "float64" or (dtype == "float32" and op.find(r"(?i)operand_precision\W+(highest)")):
        return "highest"
    if op.opcode == "convolution" and dtype == "float32":
        return "float32 convolution"
    return "float8" if dtype.startswith(("float8", "int8")) else dtype
