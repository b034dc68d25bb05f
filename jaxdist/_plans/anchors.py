"""Keeping a model's activations split by example, where the compiler would otherwise move them."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxdist._jaxprs import Substitute, rewritten
from jaxdist._plans.threads import Threads, Value
from jaxdist._plans.walk import fresh, walk
from jaxdist._trees import PyTree

_ANY = jax.P.UNCONSTRAINED
_WHOLE_ROWS = jax.P(_ANY, None)


def keep_batch_split(
    fn: Callable[..., PyTree], fsdp: int, batch_of: Callable[..., PyTree], dim: int
) -> Callable[..., PyTree]:
    """`fn`, with each product and lookup split over `fsdp` along the dim that stems from `dim` of `batch_of(*args)`.

    `fsdp` splits both the batch and the weights, and in a product one must give way. Left alone, the compiler often
    splits the activations by feature, and then all-reduces every product instead of gathering its weight.
    """

    def choose(jaxpr: Any, args: PyTree) -> Substitute:
        arguments, threads = [fresh(aval) for aval in jaxpr.in_avals], Threads(fsdp)
        walk(threads, jaxpr, arguments)
        positions = jax.tree.unflatten(jax.tree.structure(args), range(len(arguments)))
        examples = {arguments[i].dims[dim].thread for i in jax.tree.leaves(batch_of(*positions))}

        def by_example(x: Value) -> jax.P | None:
            at = next((d for d in x.dims if d.thread in examples and d.size % fsdp == 0), None)
            return None if at is None else jax.P(*("fsdp" if d is at else _ANY for d in x.dims))

        # Layers share equations, and all their uses must agree.
        found: dict[int, set[Any]] = collections.defaultdict(set)
        for eqn, operands, results in threads.equations:
            if eqn.primitive.name in ("dot_general", "conv_general_dilated", "gather", "scatter-add"):
                is_lookup = _takes_rows(eqn) and by_example(operands[0]) is None
                table = _WHOLE_ROWS if is_lookup else None
                result = table if eqn.primitive.name == "scatter-add" else by_example(results[0])
                found[id(eqn)].add((table, result))
        specs = {eqn: first for eqn, (first, *others) in found.items() if first[1] is not None and not others}
        return lambda eqn: functools.partial(_constrained, eqn, *specs[id(eqn)]) if id(eqn) in specs else None

    return fn if fsdp == 1 else rewritten(fn, choose)


def _takes_rows(eqn: Any) -> bool:
    """Whether it is a lookup in an embedding table, or the gradient of one."""
    numbers = eqn.params["dimension_numbers"]
    indexed = getattr(numbers, "collapsed_slice_dims", None) or getattr(numbers, "inserted_window_dims", None)
    return indexed == (0,) and eqn.invars[0].aval.ndim == 2


def _constrained(eqn: core.JaxprEqn, first: jax.P | None, result: jax.P, x: jax.Array, *rest: jax.Array) -> jax.Array:
    x = x if first is None else lax.with_sharding_constraint(x, first)
    return lax.with_sharding_constraint(eqn.primitive.bind(x, *rest, **eqn.params), result)
