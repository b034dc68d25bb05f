"""A small parser for HLO, the text of a compiled XLA program, which also finds how often each loop runs.

The compilers for CPUs and GPUs write a loop's trip count on the loop. The TPU's does not, so there it is worked out
from the counter: where it starts, what the body adds to it, and what the condition compares it with.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdist._analysis.kernel_calls import OVERFLOW, USUAL_TRIPS

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_END = re.compile(r'\}(, execution_thread=".*")?$')
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_CALLS = "calls|called_computations|to_apply|body|condition|true_computation|false_computation|branch_computations"
_DTYPES = {"pred": "bool", "s": "int", "u": "uint", "f": "float", "bf": "bfloat", "c": "complex"}


class Buffer(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class Instruction(NamedTuple):
    """One line of HLO. `result` is the text of its type, and `attributes` is all that follows its operands."""

    opcode: str
    result: str
    operands: list[str]
    attributes: str
    literal: str = ""  # the text in its parentheses, such as a constant's value or a parameter's number

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in the attributes, or None."""
        match = re.search(pattern, self.attributes)
        return match and match[1]

    @property
    def source(self) -> str:
        """The path of the JAX operation that it came from, including the named scopes."""
        return self.find(r'op_name="(.*?)"') or ""

    @property
    def target(self) -> str:
        """The function that a custom call calls."""
        return self.find(r'custom_call_target="(.*?)"') or ""

    @property
    def label(self) -> str:
        """A description of the instruction, for notes to the user."""
        name = f"{self.opcode} {self.target}".strip()
        return f"{name} at {self.source}" if self.source else name

    @property
    def chain(self) -> str | None:
        """The id shared by the copies of one collective, or None.

        A TPU overlaps a collective with several fusions, and writes a copy of it into each.
        """
        return self.find(r'\bchain_id="(\d+)"')

    @property
    def period(self) -> int:
        """For a conditional that `once_every` made, the number of steps per run of its branch. Otherwise 1."""
        return math.prod(map(int, re.findall(r"\bonce_every_(\d+)", self.source)))

    @property
    def callees(self) -> list[str]:
        """The computations that it calls. An asynchronous operation calls its computation at its start."""
        if self.opcode.endswith(("-update", "-done")):
            return []
        return _names(" ".join(re.findall(rf"\b(?:{_CALLS})=(\{{.*?\}}|%\S+)", self.attributes)))

    @property
    def buffers(self) -> list[Buffer]:
        """The arrays of the result, as one device holds them."""
        buffers = []
        for family, bits, variant, dims in re.findall(r"\b(pred|bf|[sufc])(\d*)(\w*)\[(.*?)\]", self.result):
            dtype, shape = _DTYPES[family] + bits + (variant and f"_{variant}"), tuple(_numbers(dims))
            buffers.append(Buffer(dtype, shape, math.ceil(math.prod(shape) * int(bits or 8) / 8)))
        return buffers

    def groups(self, devices: int) -> list[list[int]]:
        """The groups of devices that talk, as positions among the program's devices. A permute gives its pairs."""
        if listed := self.find(r'(?:replica_groups|source_target_pairs)="?\{(\{.*?\})\}'):
            return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed)]
        if match := re.search(r"replica_groups=\[(\d+),\d+\]<=(\S+)", self.attributes):
            return _device_order(match[2]).reshape(int(match[1]), -1).tolist()
        if match := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", self.attributes):
            return _mesh_groups(*match.groups())
        if notation := self.find(r"replica_groups=(?!\{\})(\S+)"):
            raise NotImplementedError(f"its device groups are written in an unknown way, {notation.rstrip(',')}")
        return [list(range(devices))]


Computation = dict[str, Instruction]


class HloModule(NamedTuple):
    computations: dict[str, Computation]
    roots: dict[str, str]  # for each computation, the instruction that gives its result
    entry: str
    partitions: int | None  # how many devices run it; in a job of several TPU slices, those of one slice
    unread: list[str]  # a sentence for each line that could not be parsed


def parse(text: str) -> HloModule:
    computations: dict[str, Computation] = {}
    roots, unread, entry = {}, [], ""
    for header, lines in _computations_in(text):
        name = header[2]
        computations[name], entry = {}, name if header[1] else entry
        for line in lines:
            if match := _INSTRUCTION.match(line):
                is_root, key, result, opcode, inside, attributes = match.groups()
                computations[name][key] = Instruction(opcode, result, _names(inside), attributes or "", inside)
                if is_root:
                    roots[name] = key
            else:
                unread.append(f"This line of the program could not be parsed, and is left out: {line.strip()[:120]}")
    if not entry:
        unread.append("The program's text has no entry computation that could be parsed, so all of it is left out.")
        computations[entry] = {}
    partitions = re.search(r"^HloModule .*\bnum_partitions=(\d+)", text, re.MULTILINE)
    return HloModule(computations, roots, entry, int(partitions[1]) if partitions else None, unread)


def _computations_in(text: str) -> Iterator[tuple[re.Match[str], list[str]]]:
    """The header of each computation, and its instructions, each on one line."""
    header, lines = None, list[str]()
    for line in text.splitlines():
        if header is None:
            header, lines = _COMPUTATION.match(line), []
        elif _END.match(line):
            yield header, lines
            header = None
        elif lines and not line.startswith(" "):  # the metadata of a Pallas kernel has line breaks in it
            lines[-1] += line
        elif line.strip():
            lines.append(line)


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _device_order(text: str) -> np.ndarray:
    """A list of devices, or `[4,2]T(1,0)`: a range in that shape, transposed."""
    if not text.startswith("["):
        return np.array(_numbers(text))
    shape, _, permutation = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(permutation or range(len(shape))).ravel()


def _mesh_groups(mesh: str, order: str | None, along: str) -> list[list[int]]:
    """Groups written as `mesh['a'=2,'b'=4] {'b'}`. `'b':(2)2` is a factor of an axis: 2 long, after a factor of 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh)}
    devices = math.prod(sizes.values())
    before = dict(zip(sizes, itertools.accumulate(sizes.values(), int.__mul__, initial=1), strict=False))
    position = first = np.arange(devices)
    for name, skipped, length in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", along):
        length = int(length or sizes[name])
        stride = devices // (before[name] * int(skipped or 1) * length)
        first = first - position // stride % length * stride
    ids = _device_order(order) if order else position
    return [ids[first == start].tolist() for start in np.unique(first)]


_COPIES = {"copy", "bitcast", "opt-barrier"}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


class _HloValue(NamedTuple):
    """The result of an instruction, or the element of a nested tuple result at the indices `path`."""

    computation: str
    name: str
    path: tuple[int, ...] = ()


def count_trips(program: HloModule, computation: str, loop: Instruction) -> int | None:
    """How often a `while` in `computation` runs, or None if that is known only at run time.

    The loops of `experts` count as under an even router, which leaves no rows for the overflow loops.
    """
    if loop.find(rf'op_name="[^"]*({OVERFLOW})'):
        return 0
    if usual := loop.find(rf'op_name="[^"]*{USUAL_TRIPS}(\d+)\)*/while"'):
        return int(usual)
    if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    condition = _loop_computation(loop, "condition")
    result = _origin(program, _HloValue(condition, program.roots.get(condition, "")))
    comparison = _instruction(program, result)
    direction = comparison.find(r"direction=(\w+)")
    if comparison.opcode != "compare" or direction not in _MIRRORED:
        return None

    left, right = (_origin(program, _HloValue(condition, name)) for name in comparison.operands)
    for counter, bound, relation in (left, right, direction), (right, left, _MIRRORED[direction]):
        if _instruction(program, counter).opcode != "parameter":
            continue
        start = _constant(program, _HloValue(computation, loop.operands[0], counter.path))
        stop, step = _constant(program, bound), _increment(program, loop, counter.path)
        if start is None or stop is None or not step:
            continue
        counts_towards_bound = (step > 0) == (relation in ("LT", "LE"))
        if counts_towards_bound:
            return len(range(start, stop + {"LE": 1, "GE": -1}.get(relation, 0), step))
    return None


def _increment(program: HloModule, loop: Instruction, path: tuple[int, ...]) -> int | None:
    """What each trip adds to an element of the loop's state, if that is a constant."""
    updated = _after_one_iteration(program, loop, path)
    op = _instruction(program, updated)
    if op.opcode not in ("add", "subtract"):
        return None
    left, right = (_origin(program, _HloValue(updated.computation, name)) for name in op.operands)
    if _is_state(program, left, path):
        amount = _constant(program, right)
        return -amount if amount and op.opcode == "subtract" else amount
    return _constant(program, left) if op.opcode == "add" and _is_state(program, right, path) else None


def _constant(program: HloModule, value: _HloValue) -> int | None:
    """The integer that a value always has. The compiler often makes constants outside a loop, and passes them in."""
    value = _origin(program, value)
    op = _instruction(program, value)
    if op.opcode == "constant":
        is_integer = re.match(r"[su]\d+\[\]", op.result) and re.fullmatch(r"-?\d+", op.literal)
        return int(op.literal) if is_integer else None
    if op.opcode != "parameter":
        return None

    callers = [
        (name, caller)
        for name, scope in program.computations.items()
        for caller in scope.values()
        if caller.opcode in ("while", "conditional", "call") and value.computation in caller.callees
    ]
    if len(callers) != 1:
        return None
    outer, caller = callers[0]
    if caller.opcode == "while":
        updated = _after_one_iteration(program, caller, value.path)
        if not _is_state(program, updated, value.path):  # The loop changes it.
            return None
    # A conditional takes the choice of branch first, and then one operand for each branch.
    index = 1 + caller.callees.index(value.computation) if caller.opcode == "conditional" else int(op.literal)
    return _constant(program, _HloValue(outer, caller.operands[index], value.path))


def _origin(program: HloModule, value: _HloValue) -> _HloValue:
    """Follows a value back through copies and tuples, within its computation."""
    op, path = _instruction(program, value), value.path
    if op.opcode in _COPIES:
        name = op.operands[0]
    elif op.opcode == "get-tuple-element":
        name, path = op.operands[0], (int(op.find(r"index=(\d+)") or 0), *path)
    elif op.opcode == "tuple" and path:
        name, path = op.operands[path[0]], path[1:]
    else:
        return value
    return _origin(program, _HloValue(value.computation, name, path))


def _after_one_iteration(program: HloModule, loop: Instruction, path: tuple[int, ...]) -> _HloValue:
    """The element of the loop's state at `path`, as the body returns it."""
    body = _loop_computation(loop, "body")
    return _origin(program, _HloValue(body, program.roots.get(body, ""), path))


def _is_state(program: HloModule, value: _HloValue, path: tuple[int, ...]) -> bool:
    """Whether a value in a loop's body is the unchanged element of the loop's state at `path`."""
    return _instruction(program, value).opcode == "parameter" and value.path == path


def _loop_computation(loop: Instruction, key: str) -> str:
    """The name of a loop's `"body"` or `"condition"`."""
    return loop.find(rf"\b{key}=%([\w.-]+)") or ""


def _instruction(program: HloModule, value: _HloValue) -> Instruction:
    return program.computations[value.computation].get(value.name, Instruction("unparsed", "", [], ""))
