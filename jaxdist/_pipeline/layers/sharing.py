"""What the parts share, such as masks and rotary tables: whether it travels, and whether it has a gradient."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.jaxprs import equations
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._pipeline.layers.graph import Call, Node, Value, needed_for

_COSTLY = Kind.UNKNOWN, Kind.COND, Kind.WHILE, Kind.SCAN, Kind.SHARD_MAP, Kind.PALLAS, Kind.SORT


def is_cheap(node: Node) -> bool:
    """Whether an operation may as well be run again wherever its results are needed."""
    if isinstance(node.operation, Call):
        return True
    inner = (eqn for jaxpr in core.jaxprs_in_params(node.operation.params) for eqn in equations(jaxpr))
    primitives = map(describe, [node.operation, *inner])
    return not node.has_effects and not any(it.is_product or it.kind in _COSTLY or it.collective for it in primitives)


def what_must_travel(shared: Sequence[Value]) -> list[Value]:
    """The values from which each layer can compute `shared`, with few bytes and little work.

    For a mask of all pairs of tokens, those are the segment ids that it is made from. A layer has the key, the context
    and the weights that do not train. Those that do must travel like the batch, so that their gradients find the way
    back.
    """
    sources: dict[Value, list[Value]] = {}

    def sources_of(value: Value) -> list[Value]:
        if value.node is None:
            return [] if value.fields.isdisjoint(["batch", "params"]) else [value]
        return sources[value]

    for node in needed_for(shared):
        further_back = list(dict.fromkeys(source for operand in node.operands for source in sources_of(operand)))
        for result in node.results:
            is_no_larger = sum(source.nbytes for source in further_back) <= result.nbytes
            sources[result] = further_back if is_no_larger and is_cheap(node) else [result]
    return list(dict.fromkeys(source for value in shared for source in sources_of(value)))


def too_costly_to_repeat(first: Sequence[Node], wanted: Sequence[Value], given: set[Value]) -> list[Value]:
    """What the last part needs of the first and should be sent, such as an encoder's output. It repeats the rest."""
    costly: set[Value] = set()
    for node in first:
        if not is_cheap(node) or not costly.isdisjoint(node.operands):
            costly.update(node.results)
    used = [*wanted, *(operand for node in needed_for(wanted, given | costly) for operand in node.operands)]
    return [value for value in dict.fromkeys(used) if value in costly and value not in given]


def differentiated(loss: Value) -> set[Value]:
    """The values that may lie on a path of gradients from `loss` to the parameters.

    A pipeline gives every float that travels a cotangent. For a metric it would be zero, and zero times an infinite
    derivative is NaN, where the uncut loss takes no derivative at all.
    """
    found: set[Value] = set()
    pending = [loss]
    while pending:
        value = pending.pop()
        if value not in found and "params" in value.fields and jnp.issubdtype(value.dtype, jnp.inexact):
            found.add(value)
            if value.node and not value.node.is_primitive("stop_gradient"):
                pending += value.node.operands
    return found
