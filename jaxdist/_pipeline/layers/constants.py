"""Takes the numbers out of branches and loops, so that layers which differ only in those are seen to be alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, bind_primitive, scan_operands, without_constants
from jaxdist._analysis.kernel_calls import KERNEL_CALLS

_Place = tuple[int, int]  # the id of an equation, and the position of its operand


def with_numbers_outside(eqn: Any) -> tuple[Jaxpr, list[core.Literal]] | None:
    """A program that takes the operands of a branch or a scan, and then these numbers. None if it holds none."""
    numbers = dict(_numbers_in(eqn))

    def run(operands: list[jax.Array], given: list[jax.Array]) -> Sequence[jax.Array]:
        return _apply(eqn, operands, dict(zip(numbers, given, strict=True)))

    types = ([x.aval for x in atoms] for atoms in (eqn.invars, numbers.values()))
    return (jax.make_jaxpr(run)(*types), list(numbers.values())) if numbers else None


def _bodies(eqn: Any) -> Sequence[Jaxpr]:
    name = eqn.primitive.name
    if name == "cond" and not eqn.params.get("branches_platforms"):
        return eqn.params["branches"]
    is_open = name == "scan" or (name == "jit" and eqn.params["name"] not in KERNEL_CALLS)
    return [eqn.params["jaxpr"]] if is_open else ()


def _numbers_in(outer: Any) -> Iterator[tuple[_Place, core.Literal]]:
    for eqn in (eqn for body in _bodies(outer) for eqn in body.eqns):
        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, core.Literal) and jnp.issubdtype(atom.aval.dtype, jnp.number):  # type: ignore[attr-defined]
                yield (id(eqn), position), atom
        yield from _numbers_in(eqn)


def _apply(eqn: Any, operands: list[Any], numbers: Mapping[_Place, jax.Array]) -> Sequence[jax.Array]:
    def run(body: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, constants = without_constants(body)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Any:
            return known[atom] if isinstance(atom, core.Var) else atom.val

        for inner in jaxpr.eqns:
            given = [numbers.get((id(inner), position), read(atom)) for position, atom in enumerate(inner.invars)]
            known.update(zip(inner.outvars, _apply(inner, given, numbers), strict=True))
        return list(map(read, jaxpr.outvars))

    bodies, params = _bodies(eqn), eqn.params
    if not bodies:
        results = bind_primitive(eqn.primitive, *operands, **params)
        return results if eqn.primitive.multiple_results else [results]
    if eqn.primitive.name == "jit":
        return run(bodies[0], operands)
    if eqn.primitive.name == "cond":
        return lax.switch(operands[0], [lambda xs, body=body: run(body, xs) for body in bodies], operands[1:])
    constants, start, scanned = scan_operands(eqn, operands)

    def turn(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(bodies[0], [*constants, *carry, *slices])
        return results[: len(carry)], results[len(carry) :]

    carry, stacked = lax.scan(turn, start, scanned, params["length"], params["reverse"], params["unroll"])
    return carry + stacked
