"""Chooses where to apply activation checkpointing, so that a step saves fewer residuals for the fewest extra FLOPs.

The forward pass is divided after each matmul, into **spans**. With each span under `jax.checkpoint`, only the arrays
that pass between spans are saved, and no matmul is repeated. Joining spans into a **segment** frees the arrays between
them, and repeats their matmuls (Chen et al., 2016, https://arxiv.org/abs/1604.06174). Nothing here looks for layers: a
good boundary is just one that few bytes cross.
"""

import collections
import enum
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis.jaxprs import (
    Jaxpr,
    counted_equations,
    has_effects,
    is_array_var,
    is_remat,
    scan_operands,
    shape_of,
    variables_in,
    with_inner,
    without_constants,
)
from jaxdist._analysis.kernel_calls import called_kernel
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import nbytes

_MOST_SPANS = 64  # in a segment
_GROWTH = 1.25  # from one bound on a segment's bytes to the next


class SpanKind(enum.Enum):
    """What a span does."""

    CHEAP = enum.auto()
    MATMUL = enum.auto()  # cheap operations, one matmul, and only linear ones after that
    KERNEL = enum.auto()  # one equation with matmuls inside, which says itself what it saves
    FIXED = enum.auto()  # one equation that is never repeated: the user's `jax.checkpoint`, or one with an effect
    LOOP = enum.auto()  # a scan, which has segments inside


class Span(NamedTuple):
    eqns: list[Any]
    work: SpanKind
    flops: int


class Segment(NamedTuple):
    """The spans from `start` up to `stop`, which are recomputed together. That `frees` bytes and costs `flops`.

    If the span at `start` is a scan, the segment stands for one iteration, whose body has the segments `in_iteration`.
    """

    start: int
    stop: int
    frees: int
    flops: int
    in_iteration: tuple["Segment", ...] = ()

    @property
    def holds(self) -> int:
        """The bytes that are live again during the segment's backward pass."""
        return max((inner.frees for inner in self.in_iteration), default=self.frees)


class RematChoice(NamedTuple):
    """A choice to recompute the first `taken` of the `segments`. It repeats `flops`, and leaves `saved` bytes."""

    flops: int
    saved: int
    segments: Sequence[Segment] = ()
    taken: int = 0


def is_heavy(eqn: Any) -> bool:
    """Whether `eqn` is or contains a matmul, or a fused kernel whose matmuls cannot be seen."""
    return any(describe(x).is_matmul or _is_kernel(x) for x in with_inner(eqn))


def _is_kernel(eqn: Any) -> bool:
    is_opaque = describe(eqn).kind is Kind.PALLAS or eqn.primitive.name == "dot_product_attention_fwd_wrapper"
    return is_opaque or called_kernel(eqn) is not None


def hides_matmuls(eqn: Any) -> bool:
    """Whether `eqn` is a plain call that should be inlined, so that segments can start within it."""
    return eqn.primitive.name in ("jit", "closed_call") and not _is_kernel(eqn) and is_heavy(eqn)


def views_of(jaxpr: core.Jaxpr, held: Sequence[Any]) -> set[core.Var]:
    """The arrays that are `held` anyway, as weights are, and their casts, slices and transposes."""
    views = set(held)
    for eqn in jaxpr.eqns:
        operands = [var for var in variables_in(eqn.invars) if shape_of(var)]
        is_move = describe(eqn).kind in (Kind.COPY, Kind.LINEAR) or eqn.primitive.name == "custom_jvp_call"
        if is_move and operands and views.issuperset(operands) and _size(eqn.outvars) <= _size(operands):
            views.update(eqn.outvars)
    return views


def _size(arrays: Sequence[Any]) -> int:
    return sum(var.aval.size for var in arrays if is_array_var(var))


class Spans:
    """A forward pass, divided into spans. The calls that `hides_matmuls` names must have been inlined.

    Attributes:
        loops: By the index of its span, each scan's body. Scans within those count as kernels.
        saved: The bytes that pass between spans.
    """

    def __init__(self, closed: Jaxpr, carried: Sequence[Any] | None = None) -> None:
        """`carried` is given for the body of a scan: those of its arguments that are new in each iteration."""
        jaxpr, _ = without_constants(closed)
        self.jaxpr, self._carried = jaxpr, carried
        self.views = views_of(jaxpr, [x for x in (*jaxpr.constvars, *jaxpr.invars) if x not in (carried or ())])
        self._last_use = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in variables_in(eqn.invars)}
        self._last_use |= dict.fromkeys(variables_in(jaxpr.outvars), len(jaxpr.eqns))
        self.spans = list(self._divide())
        self.loops = {i: _body(span.eqns[0]) for i, span in enumerate(self.spans) if span.work is SpanKind.LOOP}

        span_of = [i for i, span in enumerate(self.spans) for _ in span.eqns] + [len(self.spans)]
        # By the span of their last use, the arrays that pass between spans: the span that makes each, and its bytes.
        self._ending = collections.defaultdict(list)
        for position, var in self._activations():
            if span_of[position] < (last := span_of[self._last_use[var]]):
                self._ending[last].append((span_of[position], nbytes(var.aval)))
        self.saved: int = sum(size for ending in self._ending.values() for _, size in ending)
        self.saved += sum(self._iterations(i) * body.saved for i, body in self.loops.items())

    @functools.cached_property
    def choices(self) -> list[RematChoice]:
        """The choices worth considering, starting with no segments. Each saves fewer bytes and costs more FLOPs."""
        bodies = (self, *self.loops.values())
        sizes = [segment.frees for body in bodies for ending in body._candidates for segment in ending]
        largest = max((size for body in bodies for ending in body._ending.values() for _, size in ending), default=0)
        found, bound = [RematChoice(0, self.saved)], float(min(sizes, default=1))
        while sizes and bound <= _GROWTH * max(sizes):
            # Among equals the earliest go first: the last to run forward is the first to be needed again.
            segments = sorted(self._segments(bound), key=lambda x: (x.flops / x.frees, x.start))
            flops = frees = holds = 0
            for taken, segment in enumerate(segments, 1):
                flops, frees = flops + segment.flops, frees + segment.frees
                holds = max(holds, segment.holds)
                # Any backward pass holds one large array. Recomputed bytes beyond that count twice, for cotangents.
                found.append(RematChoice(flops, self.saved - frees + 2 * max(0, holds - largest), segments, taken))
            bound *= _GROWTH
        best: list[RematChoice] = []
        for choice in sorted(found, key=lambda choice: (choice.flops, choice.saved)):
            if not best or choice.saved < best[-1].saved:
                best.append(choice)
        return best

    def share_of(self, choice: RematChoice) -> float:
        """The share that `choice` frees of all that can be freed. Unlike bytes, it is the same for any batch size."""
        most = self.choices[0].saved - self.choices[-1].saved
        return (self.choices[0].saved - choice.saved) / most if most else 0.0

    def choose(self, share: float) -> Sequence[Segment]:
        """The cheapest segments that free this share."""
        choice = next((x for x in self.choices if self.share_of(x) >= share - 1e-3), self.choices[-1])
        return choice.segments[: choice.taken]

    def results_of(self, eqns: Sequence[Any], end: int) -> list[core.Var]:
        """The results of `eqns` that are still used at the position `end` or later."""
        return [var for eqn in eqns for var in eqn.outvars if self._last_use.get(var, -1) >= end]

    def _activations(self) -> Iterator[tuple[int, Any]]:
        for position, eqn in enumerate(self.jaxpr.eqns):
            used = (var for var in eqn.outvars if var in self._last_use and is_array_var(var))
            yield from ((position, var) for var in used if var not in self.views)

    def _divide(self) -> Iterator[Span]:
        """Yields the spans. A matmul's ends at the linear equation after it where the fewest bytes are live."""
        eqns = self.jaxpr.eqns
        changes = [0] * (len(eqns) + 2)
        carried = [(-1, var) for var in self._carried or () if var in self._last_use]
        for position, var in (*carried, *self._activations()):
            changes[position + 1] += nbytes(var.aval)
            changes[self._last_use[var] + 1] -= nbytes(var.aval)
        alive = list(itertools.accumulate(changes))  # the live bytes before each equation

        kinds, start = list(map(self._kind_of, eqns)), 0
        heavy = [i for i, work in enumerate(kinds) if work is not SpanKind.CHEAP]
        for position, following in itertools.pairwise([*heavy, len(eqns)]):
            stop = position + 1
            if kinds[position] is SpanKind.MATMUL:
                stop = min(range(stop, stop + _linear_after(eqns[position:following]) + 1), key=alive.__getitem__)
            elif start < position:
                yield Span(eqns[start:position], SpanKind.CHEAP, 0)
                start = position
            yield Span(eqns[start:stop], kinds[position], _flops(eqns[position]))
            start = stop
        if eqns[start:]:
            yield Span(eqns[start:], SpanKind.CHEAP, 0)

    def _kind_of(self, eqn: Any) -> SpanKind:
        if has_effects(eqn) or not all(map(is_array_var, (*eqn.invars, *eqn.outvars))):
            return SpanKind.FIXED
        if is_remat(eqn):
            return SpanKind.FIXED if is_heavy(eqn) else SpanKind.CHEAP
        if describe(eqn).is_matmul:
            return SpanKind.MATMUL
        if not is_heavy(eqn):
            return SpanKind.CHEAP
        return SpanKind.LOOP if describe(eqn).kind is Kind.SCAN and self._carried is None else SpanKind.KERNEL

    def _iterations(self, loop: int) -> int:
        return self.spans[loop].eqns[0].params["length"]

    @functools.cached_property
    def _candidates(self) -> list[list[Segment]]:
        """All the segments that free anything, indexed by their `stop`."""
        found: list[list[Segment]] = [[] for _ in range(len(self.spans) + 1)]
        for start in range(len(self.spans)):
            frees = flops = 0
            for index, span in enumerate(self.spans[start : start + _MOST_SPANS], start):
                is_the_loss = index == len(self.spans) - 1 and self._carried is None  # Its operands are needed at once.
                if span.work in (SpanKind.FIXED, SpanKind.LOOP) or (is_the_loss and span.work is not SpanKind.MATMUL):
                    break
                frees += sum(size for maker, size in self._ending[index] if maker >= start)
                flops += span.flops
                if frees:  # No backward pass needs the result of a matmul that ends the segment.
                    repeated = flops - span.flops if span.work is SpanKind.MATMUL else flops
                    found[index + 1].append(Segment(start, index + 1, frees, repeated))
        return found

    def _segments(self, bound: float) -> list[Segment]:
        """The disjoint segments that free the most bytes together, if none may hold more than `bound`."""
        best: list[tuple[int, int, list[Segment]]] = [(0, 0, [])]  # by the spans so far: bytes, flops and segments
        for ending in self._candidates[1:]:
            frees, flops, segments = best[-1]
            for segment in (segment for segment in ending if segment.frees <= bound):
                earlier_frees, earlier_flops, earlier = best[segment.start]
                if (earlier_frees + segment.frees, -earlier_flops - segment.flops) > (frees, -flops):
                    frees, flops = earlier_frees + segment.frees, earlier_flops + segment.flops
                    segments = [*earlier, segment]
            best.append((frees, flops, segments))
        found = list(best[-1][2])
        for index, body in self.loops.items():
            if inner := tuple(body._segments(bound)):
                frees, flops = sum(x.frees for x in inner), sum(x.flops for x in inner)
                found += [Segment(index, index + 1, frees, flops, inner)] * self._iterations(index)
        return found


def _body(scan: Any) -> Spans:
    body = scan.params["jaxpr"]
    return Spans(body, scan_operands(scan, body.jaxpr.invars).carry)


def _flops(eqn: Any) -> int:
    alone = types.SimpleNamespace(eqns=[eqn])
    return sum(runs * count(x) for x, runs in counted_equations(alone) if (count := describe(x).flops))


def _linear_after(eqns: Sequence[Any]) -> int:
    """How many of the equations after the first can be differentiated without its result."""
    follows = set(eqns[0].outvars)
    for count, eqn in enumerate(eqns[1:]):
        if not follows.isdisjoint(variables_in(eqn.invars)):
            if not _is_linear(eqn):
                return count
            follows.update(eqn.outvars)
    return len(eqns) - 1


def _is_linear(eqn: Any) -> bool:
    kind = describe(eqn).kind
    if eqn.primitive.name == "jit":
        return all(map(_is_linear, eqn.params["jaxpr"].eqns))
    is_scaling = kind in (Kind.MULTIPLY, Kind.DIVIDE) and isinstance(eqn.invars[1], core.Literal)
    is_scaling |= kind is Kind.MULTIPLY and isinstance(eqn.invars[0], core.Literal)
    return is_scaling or describe(eqn).is_linear or kind is Kind.SELECT
