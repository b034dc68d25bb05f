"""How each JAX primitive ties the dims of its results to those of its operands."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxdist._plans.threads import Dim, Product, Threads, Value

Values = Sequence[Value]
Params = dict[str, Any]


def tie(threads: Threads, name: str, operands: Values, results: Values, params: Params) -> None:
    """Record in `threads` what the primitive `name` does to dims."""
    ranks = {len(x.dims) for x in (*operands, *results) if x.dims}
    if name in _RULES:
        _RULES[name](threads, operands, results, params)
    elif len(ranks) == 1:
        _dim_by_dim(threads, operands, results, params)
    else:
        threads.forbid((dim for x in operands for dim in x.dims), f"cannot be followed through {name}")


def _at(x: Value, positions: Iterable[int]) -> list[Dim]:
    return [x.dims[i] for i in positions]


def _without(x: Value, positions: Sequence[int]) -> list[Dim]:
    return [dim for i, dim in enumerate(x.dims) if i not in positions]


def _join(these: Iterable[Dim], those: Iterable[Dim]) -> None:
    for this, that in zip(these, those, strict=True):
        this.join(that)


def _carry_over(threads: Threads, x: Value, before: Dim, after: Dim) -> None:
    """Tie a dim of `x` to what becomes of it, which may be longer or shorter."""
    if before.size not in (1, after.size):
        if after.size == 1:
            (threads.scanned if x.weights else threads.summed).append(before)
            threads.forbid([before], "indexed entry by entry")
        elif x.weights:
            threads.forbid([before], "cut up before it is used")
        else:
            threads.fused.append(before)
    before.join(after)


def _dim_by_dim(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    """Elementwise operations, and all that keep the rank: slices, pads, concatenations, windows, sorts."""
    for x in operands:
        for result in results:
            for before, after in zip(x.dims, result.dims, strict=False):
                _carry_over(threads, x, before, after)


def _in_parallel(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    for x, result in zip(operands, results, strict=True):
        x.join(result)


def _transpose(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    _join(_at(operands[0], params["permutation"]), results[0].dims)


def _broadcast(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    _join(operands[0].dims, _at(results[0], params["broadcast_dimensions"]))


def _stack(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    for x in operands:
        _join(x.dims, _without(results[0], [params["axis"]]))


def _unstack(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    _carry_over(threads, operands[0], operands[0].dims[params["axis"]], Dim(1))
    _stack(threads, results, operands, params)


def _reduce(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    threads.summed += _at(operands[0], params["axes"])
    _join(_without(operands[0], params["axes"]), results[0].dims)


def _regroupings(before: Sequence[Dim], after: Sequence[Dim]) -> Iterator[tuple[list[Dim], list[Dim]]]:
    """The shortest runs of dims that hold the same elements before and after a reshape."""
    olds, news = ([dim for dim in dims if dim.size > 1] for dims in (before, after))
    while olds and news:
        old, new = [olds.pop(0)], [news.pop(0)]
        while (excess := math.prod(d.size for d in old) - math.prod(d.size for d in new)) != 0:
            if excess > 0:
                new.append(news.pop(0))
            else:
                old.append(olds.pop(0))
        yield old, new


def _reshape(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    """Only the outermost dim of a run stays in contiguous pieces."""
    (x,), (result,) = operands, results
    if any(dim.size == 0 for dim in x.dims):
        return
    for old, new in _regroupings(x.dims, result.dims):
        if x.is_activation and len(old) == 1 and len(new) > 2 and new[0].size == 3:  # (q k v, heads, features)
            threads.fused.append(old[0])
            new = [new[1], new[0], *new[2:]]
        old[0].join(new[0])
        threads.forbid(old[1:] + new[1:], "interleaved with another dim by a reshape")


def _dot(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    contracting, batch = params["dimension_numbers"]
    summed = [_at(x, positions) for x, positions in zip(operands, contracting, strict=True)]
    shared = [_at(x, positions) for x, positions in zip(operands, batch, strict=True)]
    free = [_without(x, (*c, *b)) for x, c, b in zip(operands, contracting, batch, strict=True)]
    _join(*summed)
    _join(*shared)
    _join(shared[0] + free[0] + free[1], results[0].dims)
    threads.summed += summed[0]
    threads.products += [Product(x.weights, summed[i], free[i]) for i, x in enumerate(operands) if x.weights]
    if all(x.is_activation for x in operands):  # attention scores are too large to all-reduce
        threads.forbid(summed[0], "summed in a product of activations")


def _convolution(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    (x, kernel), numbers, groups = operands, params["dimension_numbers"], params["feature_group_count"]
    examples, channels = _at(x, numbers.lhs_spec[:2])
    writes, reads = _at(kernel, numbers.rhs_spec[:2])
    _join([examples, writes], _at(results[0], numbers.out_spec[:2]))
    if groups > 1:
        _join([channels, channels], [writes, Dim(groups)])
        if groups % threads.devices:
            threads.forbid([channels], f"{groups} groups do not divide by {threads.devices}")
        return
    channels.join(reads)
    threads.summed.append(reads)
    if kernel.weights:
        threads.products.append(Product(kernel.weights, [reads], [writes]))


def _gather(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    (table, indices), (result,), numbers = operands, results, params["dimension_numbers"]
    kept = _without(table, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    for before, after in zip(kept, _at(result, numbers.offset_dims), strict=True):
        _carry_over(threads, table, before, after)
    _join(indices.dims[:-1], _without(result, numbers.offset_dims))
    _join(_at(table, numbers.operand_batching_dims), _at(indices, numbers.start_indices_batching_dims))
    rows = _at(table, numbers.collapsed_slice_dims)
    threads.summed += rows  # each device looks up the rows that it has, and zeros for the rest
    if table.weights and kept:
        threads.lookups.append(Product(table.weights, rows, kept))


def _scatter(threads: Threads, operands: Values, results: Values, params: Params) -> None:
    (target, _, updates), numbers = operands, params["dimension_numbers"]
    target.join(results[0])
    kept = _without(target, (*numbers.inserted_window_dims, *numbers.operand_batching_dims))
    for before, after in zip(_at(updates, numbers.update_window_dims), kept, strict=True):
        _carry_over(threads, updates, before, after)


_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin")
_RULES: dict[str, Callable[[Threads, Values, Values, Params], None]] = {
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "gather": _gather,
    "optimization_barrier": _in_parallel,
    "reshape": _reshape,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _unstack,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
