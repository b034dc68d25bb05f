"""Puts parts of a forward pass under `jax.checkpoint`, for a step that would not fit otherwise."""

import collections
import enum
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import Jaxpr, as_function, scan_operands, variables_in
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.segments import Segment, Spans, Work, hides_products, is_heavy
from jaxdist._passes.flat import Flat
from jaxdist._passes.rewrite import equation_for, jaxpr_of, map_jaxprs


class Repeats(enum.IntEnum):
    """What the backward pass does again. Each includes those before it."""

    NOTHING = 0
    GATHERS = 1  # of the weights that `fsdp` splits
    CHEAP = 2  # all but the products


class Recompute(NamedTuple):
    """`products` is the share to free of the bytes that repeating products can."""

    repeats: Repeats = Repeats.NOTHING
    products: float = 0.0


def spans_of(closed: Jaxpr) -> tuple[Jaxpr, Spans]:
    """`closed` with the calls around its products opened, and its spans."""
    opened = _opened(closed)
    return opened, Spans(opened)


def _opened(closed: Jaxpr) -> Jaxpr:
    flat = Flat.of(closed)
    flat.open_all(hides_products)
    for position, eqn in enumerate(flat.eqns):
        if describe(eqn).kind is Kind.SCAN and is_heavy(eqn):
            flat.eqns[position] = eqn.replace(params=eqn.params | {"jaxpr": _opened(eqn.params["jaxpr"])})
    return flat.closed()


def with_checkpoints(closed: Jaxpr, recompute: Recompute, *, in_loop: bool) -> Jaxpr:
    opened, spans = spans_of(closed)
    if recompute.repeats is Repeats.GATHERS:
        return _with_equations(opened, _gathering_again(spans))
    segments = spans.choose(recompute.products) if recompute.products else ()
    return _with_equations(opened, _in_segments(spans, segments, in_loop=in_loop))


def _with_equations(closed: Jaxpr, eqns: list[Any]) -> Jaxpr:
    return map_jaxprs(closed, lambda jaxpr: jaxpr.replace(eqns=eqns))


def _gathering_again(spans: Spans) -> list[Any]:
    """Each product saves its weight as it is stored. A scan does so by itself."""
    makers = {var: (i, eqn) for i, eqn in enumerate(spans.jaxpr.eqns) for var in eqn.outvars if var in spans.views}

    def casts_for(eqn: Any) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for position, maker in (makers[var] for var in variables_in(eqn.invars) if var in makers):
            found |= casts_for(maker) | {position: maker}
        return found

    def wrapped(eqn: Any) -> Any:
        casts = [cast for _, cast in sorted(casts_for(eqn).items())]
        return _checkpoint([*casts, eqn], eqn.outvars, spans.jaxpr, in_loop=False)

    return [
        wrapped(eqn) if describe(eqn).is_product and not spans.views.isdisjoint(variables_in(eqn.invars)) else eqn
        for eqn in spans.jaxpr.eqns
    ]


def _in_segments(spans: Spans, segments: Sequence[Segment], *, in_loop: bool) -> list[Any]:
    """The equations, with a checkpoint around each segment and around each other span that has cheap operations."""
    stops = {segment.start: segment.stop for segment in segments}
    turns = collections.Counter(segment for segment in segments if segment.in_turn)
    ends = list(itertools.accumulate(len(span.eqns) for span in spans.spans))

    def checkpoint(eqns: Sequence[Any], stop: int) -> Any:
        return _checkpoint(eqns, spans.results_of(eqns, ends[stop - 1]), spans.jaxpr, in_loop=in_loop)

    def alone(index: int) -> list[Any]:
        eqns, work, _ = spans.spans[index]
        if work is Work.LOOP:
            in_turn, count = next(((x.in_turn, n) for x, n in turns.items() if x.start == index), ((), 0))
            return [_loop(eqns[0], spans.loops[index], in_turn, count)]
        return [checkpoint(eqns, index + 1)] if work in (Work.CHEAP, Work.PRODUCT) else eqns

    eqns, start = [], 0
    while start < len(spans.spans):
        stop = stops.get(start, start + 1)
        # Within a segment, the spans keep their checkpoints, or the insides of all would come back at once.
        earlier = [eqn for index in range(start, stop - 1) for eqn in alone(index)]
        eqns += [checkpoint(earlier + spans.spans[stop - 1].eqns, stop)] if earlier else alone(start)
        start = stop
    return eqns


def _checkpoint(eqns: Sequence[Any], results: Sequence[core.Var], like: core.Jaxpr, *, in_loop: bool) -> Any:
    """Without a barrier, XLA would merge the two passes again, unless a loop keeps them apart."""
    body = jaxpr_of(eqns, like, results)
    blank = equation_for(
        jax.checkpoint(jnp.negative, prevent_cse=not in_loop), [core.Literal(0.0, jax.typeof(0.0))], eqns[-1]
    )
    return blank.replace(
        invars=[*body.invars], outvars=list(results), params=blank.params | {"jaxpr": body}, effects=body.effects
    )


def _loop(scan: Any, body: Spans, segments: Sequence[Segment], turns: int) -> Any:
    """The scan, of which so many first `turns` have these segments. All turns of one scan save alike, so it is cut."""
    length, reverse = scan.params["length"], scan.params["reverse"]
    parts = [(segments, 0, turns), ((), turns, length)]

    def turn(segments: Sequence[Segment], constants: list[jax.Array], carry: Any, slices: Any) -> Any:
        eqns = _in_segments(body, segments, in_loop=True)
        results = as_function(_with_equations(scan.params["jaxpr"], eqns))(*constants, *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    @jax.jit
    def in_parts(*operands: jax.Array) -> list[jax.Array]:
        (constants, carry, scanned), stacks = scan_operands(scan, list(operands)), []
        for own, start, stop in (part for part in parts if part[1] < part[2] or not length):
            rows = slice(length - stop, length - start) if reverse else slice(start, stop)
            run, options = (
                functools.partial(turn, own, constants),
                {"reverse": reverse, "unroll": scan.params["unroll"]},
            )
            carry, stacked = lax.scan(run, carry, [x[rows] for x in scanned], stop - start, **options)
            stacks.append(stacked)
        return carry + [jnp.concatenate(ys[::-1] if reverse else ys) for ys in zip(*stacks, strict=True)]

    return equation_for(in_parts, scan.invars, scan).replace(outvars=scan.outvars)
