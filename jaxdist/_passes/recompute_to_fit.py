"""Activation checkpointing for a step that would not fit in memory otherwise.

`_analysis/segments.py` divides the forward pass into spans of one matmul each, and chooses the segments (runs of spans)
to recompute. This pass puts them under `jax.checkpoint`.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._analysis.flat import Flat, jaxpr_of
from jaxdist._analysis.jaxprs import Jaxpr, ScanOperands, as_function, scan_operands, variables_in
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.segments import Segment, SpanKind, Spans, hides_matmuls, is_heavy
from jaxdist._passes.options import PassOptions, Repeats
from jaxdist._passes.rewrite import equation_for, with_equations, with_inner_jaxprs
from jaxdist._passes.scans import scan_with_body


def spans_of(closed: Jaxpr) -> tuple[Jaxpr, Spans]:
    """`closed` with the calls around its matmuls inlined, and its spans."""
    inlined = _inlined(closed)
    return inlined, Spans(inlined)


def _inlined(closed: Jaxpr) -> Jaxpr:
    flat = Flat.of(closed)
    flat.inline_calls(hides_matmuls)
    loops = {eqn for eqn in flat.eqns if describe(eqn).kind is Kind.SCAN and is_heavy(eqn)}
    flat.eqns = [with_inner_jaxprs(eqn, _inlined) if eqn in loops else eqn for eqn in flat.eqns]
    return flat.closed()


def recompute_to_fit(closed: Jaxpr, options: PassOptions) -> Jaxpr:
    """The pass that recomputes as much as the memory limit asks for."""
    recompute = options.recompute
    if not (options.differentiated and recompute and recompute.repeats):
        return closed
    inlined, spans = spans_of(closed)
    if recompute.repeats is Repeats.GATHERS:
        return with_equations(inlined, _gathering_again(spans))
    segments = spans.choose(recompute.matmuls) if recompute.matmuls else ()
    return with_equations(inlined, _in_segments(spans, segments, in_loop=options.in_loop))


def _gathering_again(spans: Spans) -> list[Any]:
    """The equations, with each matmul of a weight under `jax.checkpoint`, together with that weight's casts.

    The residual is then the stored shard, and the backward pass all-gathers it again. A scan does so by itself.
    """
    makers = {var: (i, eqn) for i, eqn in enumerate(spans.jaxpr.eqns) for var in eqn.outvars if var in spans.views}

    def casts_for(eqn: Any) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for position, maker in (makers[var] for var in variables_in(eqn.invars) if var in makers):
            found |= casts_for(maker) | {position: maker}
        return found

    def wrapped(eqn: Any) -> Any:
        casts = [cast for _, cast in sorted(casts_for(eqn).items())]
        return _remat([*casts, eqn], eqn.outvars, in_loop=False)

    return [
        wrapped(eqn) if describe(eqn).is_matmul and not spans.views.isdisjoint(variables_in(eqn.invars)) else eqn
        for eqn in spans.jaxpr.eqns
    ]


def _in_segments(spans: Spans, segments: Sequence[Segment], *, in_loop: bool) -> list[Any]:
    """The equations, with `jax.checkpoint` around each segment and each other span that has cheap operations."""
    stops = {segment.start: segment.stop for segment in segments}
    iterations = collections.Counter(segment for segment in segments if segment.in_iteration)
    ends = list(itertools.accumulate(len(span.eqns) for span in spans.spans))

    def remat(eqns: Sequence[Any], stop: int) -> Any:
        return _remat(eqns, spans.results_of(eqns, ends[stop - 1]), in_loop=in_loop)

    def alone(index: int) -> list[Any]:
        eqns, work, _ = spans.spans[index]
        if work is SpanKind.LOOP:
            in_iteration, count = next(
                ((x.in_iteration, n) for x, n in iterations.items() if x.start == index), ((), 0)
            )
            return [_loop(eqns[0], spans.loops[index], in_iteration, count)]
        return [remat(eqns, index + 1)] if work in (SpanKind.CHEAP, SpanKind.MATMUL) else eqns

    eqns, start = [], 0
    while start < len(spans.spans):
        stop = stops.get(start, start + 1)
        # Within a segment, each span keeps its `jax.checkpoint`, or all their intermediates would be live at once.
        earlier = [eqn for index in range(start, stop - 1) for eqn in alone(index)]
        eqns += [remat(earlier + spans.spans[stop - 1].eqns, stop)] if earlier else alone(start)
        start = stop
    return eqns


def _remat(eqns: Sequence[Any], results: Sequence[core.Var], *, in_loop: bool) -> Any:
    """One equation that runs `eqns` under `jax.checkpoint`."""
    body = jaxpr_of(eqns, results)
    # Without a barrier, XLA would merge the recomputation with the forward pass, unless a loop keeps them apart.
    any_remat = jax.checkpoint(jnp.negative, prevent_cse=not in_loop)
    blank = equation_for(any_remat, [core.Literal(0.0, jax.typeof(0.0))], eqns[-1])
    return blank.replace(
        invars=[*body.invars], outvars=list(results), params=blank.params | {"jaxpr": body}, effects=body.effects
    )


def _loop(scan: Any, body: Spans, segments: Sequence[Segment], iterations: int) -> Any:
    """An equation for `scan` in which the first `iterations` recompute these `segments`.

    All iterations of one scan save the same residuals, so it becomes two scans.
    """
    length, reverse = scan.params["length"], scan.params["reverse"]
    parts = [(segments, 0, iterations), ((), iterations, length)]

    def run_body(segments: Sequence[Segment], arguments: Sequence[jax.Array]) -> list[jax.Array]:
        return as_function(with_equations(scan.params["jaxpr"], _in_segments(body, segments, in_loop=True)))(*arguments)

    @jax.jit
    def in_parts(*operands: jax.Array) -> list[jax.Array]:
        constants, carry, scanned = scan_operands(scan, list(operands))
        stacks = []
        for own, start, stop in (part for part in parts if part[1] < part[2] or not length):
            rows = slice(length - stop, length - start) if reverse else slice(start, stop)
            own_operands = ScanOperands(constants, carry, [x[rows] for x in scanned])
            results = scan_with_body(scan, functools.partial(run_body, own), own_operands, stop - start)
            carry = results[: len(carry)]
            stacks.append(results[len(carry) :])
        return carry + [jnp.concatenate(ys[::-1] if reverse else ys) for ys in zip(*stacks, strict=True)]

    return equation_for(in_parts, scan.invars, scan).replace(outvars=scan.outvars)
