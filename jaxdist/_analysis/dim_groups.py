"""Dim groups: the dims of a program's arrays that must be split together or not at all.

The columns of a kernel, its bias, the hidden activations and the rows of the next kernel are one group. Splitting a
group over devices is free, except where an operation sums along it.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from jax.extend import core


@dataclasses.dataclass(eq=False)
class Dim:
    """One dim of one array. It is a node in a union-find forest, whose roots stand for the groups."""

    size: int
    parent: "Dim | None" = None

    @property
    def group(self) -> "Dim":
        dim = self
        while dim.parent is not None:
            dim.parent = dim.parent.parent or dim.parent
            dim = dim.parent
        return dim

    def join(self, other: "Dim") -> None:
        # A dim of size 1 is broadcast, so it ties nothing together.
        if self.size > 1 and other.size > 1 and self.group is not other.group:
            other.group.parent = self.group


class Value(NamedTuple):
    """An array of the program: a view of some weights, an activation, or else a constant, such as the batch."""

    dims: tuple[Dim, ...]
    weights: frozenset[int] = frozenset()  # the indices of the weights that it is a view of
    is_activation: bool = False

    @classmethod
    def shaped_like(cls, aval: Any) -> Self:
        """A constant whose dims are in no group yet."""
        return cls(tuple(Dim(size) for size in getattr(aval, "shape", ())))

    def join(self, other: "Value") -> None:
        for mine, theirs in zip(self.dims, other.dims, strict=True):
            mine.join(theirs)


class Operation(NamedTuple):
    """One use of an equation. Layers that share a jaxpr share its equations, but have an operation each."""

    eqn: core.JaxprEqn
    operands: list[Value]
    results: list[Value]


class WeightUse(NamedTuple):
    """A use of weights as a matrix, from the dims that it sums over to the dims that it brings in."""

    weights: frozenset[int]
    reads: list[Dim]
    writes: list[Dim]


@dataclasses.dataclass
class DimGroups:
    """What following the dims through a program has shown, in program order.

    Attributes:
        devices: How many devices a group would be split over.
        operations: Every operation, with the dims of its operands and results.
        products: The products that use weights.
        lookups: The lookups in tables of weights.
        summed: Dims that an operation sums along. If such a dim is split, the sum needs an all-reduce.
        fused: Dims that hold several things end to end, such as queries, keys and values.
        scanned: Dims that count layers.
        scans: Each scan, with only the operands that it scans over and the results that it stacks.
        split_by_kernels: Dims that a `shard_map` in the program splits, with the mesh axis that splits each.
        obstacles: Dims that cannot be split, with the reason.
    """

    devices: int
    operations: list[Operation] = dataclasses.field(default_factory=list)
    products: list[WeightUse] = dataclasses.field(default_factory=list)
    lookups: list[WeightUse] = dataclasses.field(default_factory=list)
    summed: list[Dim] = dataclasses.field(default_factory=list)
    fused: list[Dim] = dataclasses.field(default_factory=list)
    scanned: list[Dim] = dataclasses.field(default_factory=list)
    scans: list[Operation] = dataclasses.field(default_factory=list)
    split_by_kernels: list[tuple[Dim, str]] = dataclasses.field(default_factory=list)
    obstacles: list[tuple[Dim, str]] = dataclasses.field(default_factory=list)

    def forbid(self, dims: Iterable[Dim], reason: str) -> None:
        self.obstacles += [(dim, reason) for dim in dims]


def groups_of(dims: Iterable[Dim]) -> list[Dim]:
    return [dim.group for dim in dims if dim.size > 1]
