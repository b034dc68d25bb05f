"""A walk through a jaxpr, its calls and its loops, that carries dims in place of numbers."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxdist._plans.primitives import tie
from jaxdist._plans.threads import Dim, Threads, Value


def walk(threads: Threads, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    """The values that `jaxpr` returns. Each call gets dims of its own, though layers share one cached jaxpr."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Any) -> Value:
        if isinstance(var, core.Literal):
            return fresh(var.aval)
        return known[var] if var in known else known.setdefault(var, fresh(var.aval))

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        results = _apply(threads, eqn, operands)
        threads.values += results
        threads.equations.append((eqn, operands, results))
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def fresh(aval: Any) -> Value:
    return Value(tuple(Dim(size) for size in getattr(aval, "shape", ())))


def _apply(threads: Threads, eqn: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return _scan(threads, eqn, operands)
    if name == "while":
        arguments = operands[params["cond_nconsts"] :]
        return _tied(walk(threads, params["body_jaxpr"], arguments), arguments[params["body_nconsts"] :])
    if name == "cond":
        return _tied(*(walk(threads, branch, operands[1:]) for branch in params["branches"]))
    for inner in core.jaxprs_in_params(params):  # jit, remat, custom derivatives: whatever is a plain call
        if _shapes(inner.invars) == _shapes(eqn.invars) and _shapes(inner.outvars) == _shapes(eqn.outvars):
            return walk(threads, inner, operands)
    results = [_result(name, operands, var.aval) for var in eqn.outvars]
    tie(threads, name, operands, results, params)
    return results


def _shapes(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(var.aval, "shape", ()) for var in variables]


def _elements(x: Value) -> int:
    return math.prod(dim.size for dim in x.dims)


def _result(name: str, operands: list[Value], aval: Any) -> Value:
    """A weight stays one when cast, masked, sliced, stacked or multiplied out of low-rank factors."""
    result, views = fresh(aval), [x for x in operands if x.weights]
    if any(x.is_activation for x in operands):
        return result._replace(is_activation=True)
    if not views:
        return result
    if name in ("dot_general", "conv_general_dilated", "gather"):
        is_view = len(views) == len(operands)
    else:
        is_view = name in ("broadcast_in_dim", "pad") or _elements(result) <= sum(map(_elements, views))
    if is_view:
        return result._replace(weights=frozenset().union(*(x.weights for x in views)))
    return result._replace(is_activation=True)


def _tied(first: list[Value], *others: list[Value]) -> list[Value]:
    for other in others:
        for x, y in zip(first, other, strict=True):
            x.join(y)
    return first


def _scan(threads: Threads, eqn: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    # JAX's releases describe a scan's arguments differently, but in all of them only scanned ones lose a dim.
    body = eqn.params["jaxpr"]
    fixed = sum(outer == inner for outer, inner in zip(_shapes(eqn.invars), _shapes(body.jaxpr.invars), strict=True))
    carried = sum(a == b for a, b in zip(_shapes(eqn.outvars), _shapes(body.jaxpr.outvars), strict=True))
    layers = [x.dims[0] for x in operands[fixed:]]
    threads.scanned += layers
    threads.forbid(layers, "scanned over")
    results = walk(threads, body, operands[:fixed] + [x._replace(dims=x.dims[1:]) for x in operands[fixed:]])
    stacked = [y._replace(dims=(Dim(eqn.params["length"]), *y.dims)) for y in results[carried:]]
    return _tied(results[:carried], operands[fixed - carried : fixed]) + stacked
