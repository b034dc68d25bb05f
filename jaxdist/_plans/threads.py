"""Threads: the dims of a program's arrays that must be split together or not at all.

The columns of a kernel, its bias, the hidden activations and the rows of the next kernel are one thread. To split
a thread over devices is free except where an operation sums along it.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple


@dataclasses.dataclass(eq=False)
class Dim:
    """One dim of one array, and a node of a union-find forest whose roots stand for the threads."""

    size: int
    parent: "Dim | None" = None

    @property
    def thread(self) -> "Dim":
        dim = self
        while dim.parent is not None:
            dim.parent = dim.parent.parent or dim.parent
            dim = dim.parent
        return dim

    def join(self, other: "Dim") -> None:
        # A dim of size 1 is broadcast, so it ties nothing together.
        if self.size > 1 and other.size > 1 and self.thread is not other.thread:
            other.thread.parent = self.thread


class Value(NamedTuple):
    """An array of the program: a constant (the batch is one), a view of some weights, or an activation."""

    dims: tuple[Dim, ...]
    weights: frozenset[int] = frozenset()
    is_activation: bool = False

    def join(self, other: "Value") -> None:
        for mine, theirs in zip(self.dims, other.dims, strict=True):
            mine.join(theirs)


class Product(NamedTuple):
    """A use of weights as a matrix, from the dims that it sums over to the dims that it brings in."""

    weights: frozenset[int]
    reads: list[Dim]
    writes: list[Dim]


@dataclasses.dataclass
class Threads:
    """What a walk through a program has learnt about its dims, in program order."""

    devices: int
    values: list[Value] = dataclasses.field(default_factory=list)
    equations: list[tuple[Any, list[Value], list[Value]]] = dataclasses.field(default_factory=list)  # with in and out
    products: list[Product] = dataclasses.field(default_factory=list)
    lookups: list[Product] = dataclasses.field(default_factory=list)
    summed: list[Dim] = dataclasses.field(default_factory=list)
    fused: list[Dim] = dataclasses.field(default_factory=list)
    scanned: list[Dim] = dataclasses.field(default_factory=list)
    obstacles: list[tuple[Dim, str]] = dataclasses.field(default_factory=list)

    def forbid(self, dims: Iterable[Dim], reason: str) -> None:
        self.obstacles += [(dim, reason) for dim in dims]


def threads_of(dims: Iterable[Dim]) -> list[Dim]:
    return [dim.thread for dim in dims if dim.size > 1]
