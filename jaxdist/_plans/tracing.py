"""Tensor parallelism without rules: read from a model's jaxpr which dim of each weight to split.

A split thread of dims costs an all-reduce wherever it is summed over, and no array can have two split dims. So the
threads are taken cheapest first, each unless it shares an array with one already taken. In a transformer that takes
the heads and the hidden features, which are summed once each, and leaves the residual stream whole: the column and
row splits of Megatron-LM (Shoeybi et al., 2019, https://arxiv.org/abs/1909.08053).
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxdist._plans.threads import Dim, Product, Threads, Value, threads_of
from jaxdist._plans.walk import fresh, walk


class Reading(NamedTuple):
    """How a weight is used: the dim to split (None to stay whole), the dims that count layers, and why."""

    dim: int | None
    scanned: frozenset[int]
    reason: str


def read_splits(
    forward: Callable[[list[jax.Array]], Any],
    weights: Sequence[jax.ShapeDtypeStruct],
    size: int,
    pinned: Mapping[int, int | None],
) -> list[Reading]:
    """Read how to split each of `weights` over `size` devices from a trace of `forward(weights)`.

    `pinned` maps the index of a weight that is already placed to its split dim, or to None. The rest pair with those.
    """
    jaxpr = jax.make_jaxpr(forward, axis_env=[("data", 1)])(list(weights))
    leaves = [fresh(weight)._replace(weights=frozenset([i])) for i, weight in enumerate(weights)]
    threads = Threads(size, values=list(leaves))
    walk(threads, jaxpr, leaves)

    uses = collections.defaultdict(list)
    for use in threads.products + threads.lookups:
        for i in use.weights:
            uses[i].append(use)
    wanted = [leaves[i].dims[dim].thread for i, dim in pinned.items() if dim is not None]
    for i in pinned.keys() & uses.keys():  # a pinned bias does not decide for its kernel
        threads.forbid(set(threads_of(leaves[i].dims)) - set(wanted), "pairs with a weight that a rule keeps whole")
    obstacles = _obstacles(threads, wanted)
    split = _choose(threads, [thread for thread in _cheapest_first(threads, wanted) if thread not in obstacles])
    scanned, fused = {dim.thread for dim in threads.scanned}, set(threads_of(threads.fused))

    def read(i: int, leaf: Value) -> Reading:
        layers = frozenset(d for d, dim in enumerate(leaf.dims) if dim.thread in scanned)
        if i in pinned:
            return Reading(pinned[i], layers, "by rule")
        for d, dim in enumerate(leaf.dims):
            if dim.thread in split:
                role = _role(dim.thread, uses[i])
                return Reading(d, layers, f"{role}, fused" if dim.thread in fused and role == "column" else role)
        return Reading(None, layers, _why_whole(uses[i], obstacles))

    return [read(i, leaf) for i, leaf in enumerate(leaves)]


def _obstacles(threads: Threads, wanted: list[Dim]) -> dict[Dim, str]:
    """Why each thread that cannot be split cannot. What a rule asks for is refused only where it is impossible."""
    reasons = {dim.thread: reason for dim, reason in threads.obstacles if dim.thread not in wanted}
    for value in threads.values:
        own = threads_of(value.dims)
        for dim in value.dims:
            if own.count(dim.thread) > 1:
                reasons[dim.thread] = "its rows and columns would have to be split alike"
            elif dim.size % threads.devices and (value.weights or dim.thread not in wanted):
                reasons[dim.thread] = f"{dim.size} does not divide by {threads.devices}"
    return reasons


def _cheapest_first(threads: Threads, wanted: list[Dim]) -> list[Dim]:
    """The threads worth splitting. Ties go in program order, so a chain of layers alternates column and row."""
    sums, waists = collections.Counter(threads_of(threads.summed)), _waists(threads.products)
    reads = collections.Counter(thread for product in threads.products for thread in threads_of(product.reads))
    for thread in wanted:  # a rule's thread yields only if it is a residual stream, which many products read
        sums[thread] = reads[thread]
    columns = [thread for product in threads.products for thread in threads_of(product.writes)]
    rows = [thread for lookup in threads.lookups for thread in threads_of(lookup.reads)]
    ranked = sorted(dict.fromkeys(wanted + columns), key=lambda thread: (thread in waists, max(sums[thread], 1)))
    return ranked + rows


def _waists(products: list[Product]) -> set[Dim]:
    """Narrow threads between two different wide ones, such as LoRA's rank, which must not displace those."""
    across, wide = collections.defaultdict(set), set()
    for product in products:
        for side, other in ((product.reads, product.writes), (product.writes, product.reads)):
            for thread in threads_of(side):
                across[thread].add(frozenset(threads_of(other)))
                if math.prod(dim.size for dim in side) >= math.prod(dim.size for dim in other):
                    wide.add(thread)
    return {thread for thread, others in across.items() if len(others) > 1} - wide


def _choose(threads: Threads, candidates: list[Dim]) -> set[Dim]:
    rivals = collections.defaultdict(set)
    for value in threads.values:
        own = threads_of(value.dims)
        for thread in own:
            rivals[thread].update(own)
    chosen: set[Dim] = set()
    for thread in candidates:
        if chosen.isdisjoint(rivals[thread]):
            chosen.add(thread)
    return chosen


def _role(thread: Dim, uses: list[Product]) -> str:
    if any(thread in threads_of(use.writes) for use in uses):
        return "column"
    if any(thread in threads_of(use.reads) for use in uses):
        return "row"
    return "follows a split activation"


def _why_whole(uses: list[Product], obstacles: dict[Dim, str]) -> str:
    if not uses:
        return "not in any product"
    own = threads_of([dim for use in uses for dim in use.writes] + [dim for use in uses for dim in use.reads])
    return next((obstacles[thread] for thread in own if thread in obstacles), "between activations that stay whole")
