"""Keeping a model's activations split by example under FSDP.

`fsdp` splits both the batch and the weights, and in a product one must give way. Left alone, the compiler often splits
the activations by feature to suit the weights, and then all-reduces every product instead of gathering its weight.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxdist._jaxprs import Substitute, rewritten
from jaxdist._plans.threads import Threads
from jaxdist._plans.walk import fresh, walk
from jaxdist._trees import PyTree

_ANCHORED = ("dot_general", "conv_general_dilated", "gather")


def keep_batch_split(
    fn: Callable[..., PyTree], fsdp: int, batch_of: Callable[..., PyTree], dim: int
) -> Callable[..., PyTree]:
    """`fn`, with each product and lookup split over `fsdp` along the dim that stems from `dim` of `batch_of(*args)`."""

    def choose(jaxpr: Any, args: PyTree) -> Substitute:
        arguments, threads = [fresh(aval) for aval in jaxpr.in_avals], Threads(fsdp)
        walk(threads, jaxpr, arguments)
        positions = jax.tree.structure(args).unflatten(range(len(arguments)))
        examples = {arguments[i].dims[dim].thread for i in jax.tree.leaves(batch_of(*positions))}

        found = collections.defaultdict(set)  # layers share equations, and all their uses must agree
        for eqn, results in threads.results:
            if eqn.primitive.name in _ANCHORED:
                dims = enumerate(results[0].dims)
                found[id(eqn)].add(next((i for i, d in dims if d.thread in examples and d.size % fsdp == 0), None))
        anchors = {eqn: at for eqn, (at, *others) in found.items() if at is not None and not others}
        return lambda eqn: functools.partial(_split_by_example, eqn, anchors[id(eqn)]) if id(eqn) in anchors else None

    return fn if fsdp == 1 else rewritten(fn, choose)


def _split_by_example(eqn: core.JaxprEqn, dim: int, *operands: jax.Array) -> jax.Array:
    result = eqn.primitive.bind(*operands, **eqn.params)
    spec = ("fsdp" if i == dim else jax.P.UNCONSTRAINED for i in range(result.ndim))
    return lax.with_sharding_constraint(result, jax.P(*spec))
