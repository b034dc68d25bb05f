"""Keeping a model's activations split by example under FSDP.

`fsdp` splits both the batch and the weights, and in a product one must give way. Left alone, the compiler often splits
the activations by feature to suit the weights, and then all-reduces every product instead of gathering its weight.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxdist._plans.threads import Threads
from jaxdist._plans.walk import fresh, walk
from jaxdist._trees import PyTree

_ANCHORED = ("dot_general", "conv_general_dilated", "gather")


def keep_batch_split(
    fn: Callable[..., PyTree], fsdp: int, batch_of: Callable[..., PyTree], dim: int
) -> Callable[..., PyTree]:
    """`fn`, with each product and lookup split over `fsdp` along the dim that stems from `dim` of `batch_of(*args)`."""

    def anchored(*args: PyTree) -> PyTree:
        jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*args)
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
        return jax.tree.structure(out).unflatten(core.jaxpr_as_fun(_rewrite(jaxpr, anchors))(*jax.tree.leaves(args)))

    return fn if fsdp == 1 else anchored


def _rewrite(x: Any, anchors: Mapping[int, int]) -> Any:
    """A jaxpr, or a parameter of an equation that may hold some, with a constraint after each equation in `anchors`."""
    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=[_rewrite_equation(eqn, anchors) for eqn in x.eqns])
    if isinstance(x, core.ClosedJaxpr):
        return x.replace(jaxpr=_rewrite(x.jaxpr, anchors))
    return tuple(_rewrite(branch, anchors) for branch in x) if type(x) is tuple else x


def _rewrite_equation(eqn: core.JaxprEqn, anchors: Mapping[int, int]) -> core.JaxprEqn:
    if eqn.primitive.name in ("pallas_call", "shard_map"):  # their arrays are already one device's
        return eqn
    if id(eqn) not in anchors:
        return eqn.replace(params={name: _rewrite(value, anchors) for name, value in eqn.params.items()})

    def split_by_example(*operands: jax.Array) -> jax.Array:
        result = eqn.primitive.bind(*operands, **eqn.params)
        spec = ("fsdp" if i == anchors[id(eqn)] else jax.P.UNCONSTRAINED for i in range(result.ndim))
        return lax.with_sharding_constraint(result, jax.P(*spec))

    (call,) = jax.make_jaxpr(jax.jit(split_by_example))(*(var.aval for var in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
