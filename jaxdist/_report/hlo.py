"""Just enough of a parser for the text of a compiled XLA program."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_DTYPES = {"pred": "bool", "s": "int", "u": "uint", "f": "float", "bf": "bfloat", "c": "complex"}


class Buffer(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class Instruction(NamedTuple):
    opcode: str
    result: str
    operands: list[str]
    attributes: str

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match and match[1]

    @property
    def source(self) -> str:
        """The path of the JAX operation behind it, with the named scopes around that."""
        return self.find(r'op_name="(.*?)"') or ""

    @property
    def trips(self) -> int | None:
        """The length of a loop, if the compiler knows it."""
        length = self.find(r'"known_trip_count":\{"n":"(\d+)"')
        return int(length) if length else None

    @property
    def period(self) -> int:
        """A branch that `once_every` made is taken on one step in this many."""
        return math.prod(map(int, re.findall(r"\bonce_every_(\d+)", self.source)))

    @property
    def callees(self) -> list[str]:
        keys = "calls|to_apply|body|condition|true_computation|false_computation|branch_computations"
        return _names(" ".join(re.findall(rf"\b(?:{keys})=(\{{.*?\}}|%\S+)", self.attributes)))

    @property
    def buffers(self) -> list[Buffer]:
        """The arrays of the result, as one device holds them."""
        buffers = []
        for family, bits, variant, dims in re.findall(r"\b(pred|bf|[sufc])(\d*)(\w*)\[(.*?)\]", self.result):
            dtype, shape = _DTYPES[family] + bits + (variant and f"_{variant}"), tuple(_numbers(dims))
            buffers.append(Buffer(dtype, shape, math.ceil(math.prod(shape) * int(bits or 8) / 8)))
        return buffers

    def groups(self, devices: int) -> list[list[int]]:
        """The sets of devices that talk, as positions in the flattened mesh. A permutation gives its pairs."""
        if listed := self.find(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}"):
            return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed)]
        if match := re.search(r"replica_groups=\[(\d+),\d+\]<=(\S+)", self.attributes):
            return _device_order(match[2]).reshape(int(match[1]), -1).tolist()
        if match := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", self.attributes):
            return _mesh_groups(*match.groups())
        if self.find(r"replica_groups=(?!\{\})(\S+)"):
            raise NotImplementedError(f"jaxdist cannot read the device groups of this XLA release: {self.attributes}")
        return [list(range(devices))]


Computation = dict[str, Instruction]


def parse(text: str) -> tuple[dict[str, Computation], str]:
    """Each computation by name, and the name of the entry."""
    computations: dict[str, Computation] = {}
    entry = name = ""
    for line in text.splitlines():
        if match := _COMPUTATION.match(line):
            name, entry = match[2], match[2] if match[1] else entry
            computations[name] = {}
        elif match := _INSTRUCTION.match(line):
            computations[name][match[1]] = Instruction(match[3], match[2], _names(match[4]), match[5] or "")
    return computations, entry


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
