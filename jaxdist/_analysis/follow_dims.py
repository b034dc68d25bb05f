"""Runs the rules of `dim_rules.py` over a jaxpr, to find the groups of dims that must be sharded together."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxdist._analysis.dim_rules import Dim, DimGroups, Dims, Operation
from jaxdist._analysis.jaxprs import Interpreter, Jaxpr, ScanOperands
from jaxdist._analysis.kernel_calls import looks_up_experts
from jaxdist._analysis.primitives import describe


def follow_dims(jaxpr: Jaxpr, arguments: Sequence[Dims], devices: int) -> DimGroups:
    """The dim groups of `jaxpr`, for sharding over this many `devices`. The dims of `arguments` join them."""
    groups = DimGroups(devices)
    Follower(groups).run(jaxpr, arguments)
    return groups


def with_weights(jaxpr: Jaxpr, weights: int) -> list[Dims]:
    """New `Dims` for the arguments of `jaxpr`, with the first `weights` marked as the model's weights."""
    arguments = [Dims.of(aval) for aval in jaxpr.in_avals]
    return [x._replace(weights=frozenset([i])) if i < weights else x for i, x in enumerate(arguments)]


class Follower(Interpreter[Dims]):
    def __init__(self, groups: DimGroups) -> None:
        self.groups = groups
        self._within: tuple[core.JaxprEqn, ...] = ()  # the present equation, and then those around it

    def equation(self, eqn: core.JaxprEqn, operands: list[Dims]) -> list[Dims]:
        self._within = eqn, *self._within
        results = super().equation(eqn, operands)
        self._within = self._within[1:]
        return results

    def constant(self, aval: Any, value: Any) -> Dims:
        return Dims.of(aval)

    def apply(self, eqn: core.JaxprEqn, operands: list[Dims]) -> list[Dims]:
        operation = Operation(eqn, operands, [_result(eqn, operands, var.aval) for var in eqn.outvars])
        describe(eqn).dim_rule(self.groups, operation)
        self.groups.operations.append(operation)
        self.groups.enclosing.append(self._within[1:])
        return operation.results

    def join(self, first: Dims, second: Dims) -> Dims:
        first.join(second)
        return first

    def until_settled(self, body: Any, carry: list[Dims]) -> list[Dims]:
        """One pass settles the groups, and a second would count each matmul twice."""
        results = body(carry)
        return [*map(self.join, results, carry), *results[len(carry) :]]

    def scan(self, eqn: core.JaxprEqn, operands: ScanOperands[Dims]) -> list[Dims]:
        layers = [x.dims[0] for x in operands.scanned]
        self.groups.scanned += layers
        self.groups.forbid(layers, "scanned over")
        slices = [x._replace(dims=x.dims[1:]) for x in operands.scanned]
        results, carried = super().scan(eqn, operands._replace(scanned=slices)), len(operands.carry)
        stacked = [y._replace(dims=(Dim(eqn.params["length"]), *y.dims)) for y in results[carried:]]
        self.groups.scans.append(Operation(eqn, operands.scanned, stacked))
        return results[:carried] + stacked

    def shard_map(self, eqn: core.JaxprEqn, operands: list[Dims]) -> list[Dims]:
        """The body is not entered: it sees shards, whose dims are not those of the arrays outside."""
        return self.apply(eqn, operands)


def _result(eqn: core.JaxprEqn, operands: list[Dims], aval: Any) -> Dims:
    """New `Dims` for a result of `eqn`, marked as a view of weights, an activation or a constant.

    A weight remains a weight when it is cast, masked, sliced, stacked, multiplied out of low-rank factors, or looked up
    entry by entry in a table of codes.
    """
    result, views = Dims.of(aval), [x for x in operands if x.weights]
    if looks_up_experts(eqn):
        return operands[0]._replace(dims=result.dims)
    if any(x.is_activation for x in operands):
        return result._replace(is_activation=True)
    if not views:
        return result
    has_codes = eqn.primitive.name == "gather" and operands[1].weights
    if has_codes and _size(result) == _size(operands[1]) > _size(operands[0]):
        return result._replace(weights=operands[1].weights)
    if describe(eqn).is_matmul or eqn.primitive.name in ("gather", "shard_map"):
        is_view = len(views) == len(operands)
    else:
        is_view = eqn.primitive.name in ("broadcast_in_dim", "pad") or _size(result) <= sum(map(_size, views))
    if is_view:
        return result._replace(weights=frozenset().union(*(x.weights for x in views)))
    return result._replace(is_activation=True)


def _size(x: Dims) -> int:
    return math.prod(dim.size for dim in x.dims)
