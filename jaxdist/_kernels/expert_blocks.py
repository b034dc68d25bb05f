"""Runs a mixture's experts on blocks of rows, and leaves out the blocks that are empty.

The blocks are `[blocks, rows, features]`. Each belongs to one expert, and each row has that expert's index as its
label. The label of a row that is only padding is the number of experts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxdist._analysis.kernel_calls import USUAL_TRIPS
from jaxdist._common.trees import cast_like, floats, is_inexact, upcast, with_floats, with_leaves

Arrays = list[jax.Array]


class ExpertWeights(NamedTuple):
    """The weights that an expert's function reads."""

    own: Arrays  # with a first dim of experts
    shared: Arrays  # the same for all experts


OnRows = Callable[[ExpertWeights, jax.Array], jax.Array]  # one expert's weights and its rows in, their results out


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def all_at_once(run: OnRows, weights: ExpertWeights, blocks: jax.Array, labels: jax.Array) -> jax.Array:
    """The results of one block for each expert, by batched matmuls, which are skipped if all blocks are empty.

    An accelerator is faster this way.
    """
    return _all_forward(run, weights, blocks, labels)[0]


def _batched(run: OnRows, weights: ExpertWeights, blocks: jax.Array) -> "_Passes":
    return _Passes(jax.vmap(run, (ExpertWeights(0, None), 0)), weights, blocks)  # type: ignore[arg-type]


def _all_forward(run: OnRows, weights: ExpertWeights, blocks: jax.Array, labels: jax.Array) -> Any:
    """Each pass has one branch. JAX's own derivative of a `cond` would pass all intermediates from one to another."""
    has_rows = largest_under_vmap((labels[:, 0] < len(weights.own[0])).any())
    results, *saved = _or_zeros(has_rows, _batched(run, weights, blocks).forward, weights, blocks)
    return results, (weights, blocks, has_rows, saved)


def _all_backward(run: OnRows, residuals: Any, cotangents: jax.Array) -> Any:
    weights, blocks, has_rows, saved = residuals

    def backward(*operands: Any) -> tuple[Arrays, jax.Array]:
        gradients, by_block = _batched(run, weights, blocks).backward(*operands)
        # The overflow loop will widen them. In the branch, that is fused with whatever makes them.
        return list(map(upcast, gradients)), by_block

    gradients, by_block = _or_zeros(has_rows, backward, weights, blocks, saved, cotangents)
    return as_cotangents(weights, gradients), by_block, None


all_at_once.defvjp(_all_forward, _all_backward)


def _or_zeros(
    is_needed: jax.Array, fn: Callable[..., Any], weights: ExpertWeights, blocks: jax.Array, *others: Any
) -> Any:
    """`fn(weights, blocks, *others)` if that is needed, and otherwise zeros of the same types."""
    fn = jax.jit(fn)  # so that it is traced once

    def zeros(*operands: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(blocks, x.dtype, x.shape), jax.eval_shape(fn, *operands))

    return lax.cond(is_needed, fn, zeros, weights, blocks, *others)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def in_turn(run: OnRows, weights: ExpertWeights, blocks: jax.Array, labels: jax.Array) -> jax.Array:
    """The results of blocks of any experts, by a loop that ends at the first empty block.

    A CPU is faster this way, as the hidden rows of one block stay in its cache.
    """
    return _each_forward(run, weights, blocks, labels)[0]


def _each_forward(run: OnRows, weights: ExpertWeights, blocks: jax.Array, labels: jax.Array) -> Any:
    """JAX cannot differentiate a loop whose length is not static, so this one stacks the blocks' residuals itself."""
    passes = _Passes(run, of_expert(weights, 0), blocks[0])

    def step(index: jax.Array, expert: jax.Array, stacks: Arrays) -> Arrays:
        outputs = passes.forward(of_expert(weights, expert), _entry(blocks, index))
        return [lax.dynamic_update_index_in_dim(x, new, index, 0) for x, new in zip(stacks, outputs, strict=True)]

    stacks = [jnp.zeros_like(blocks, x.dtype, (len(blocks), *x.shape)) for x in passes.output_types]
    results, *saved = _for_each_block(step, labels, len(weights.own[0]), stacks)
    return results, (weights, blocks, labels, saved)


def _each_backward(run: OnRows, residuals: Any, cotangents: jax.Array) -> Any:
    weights, blocks, labels, saved = residuals
    passes = _Passes(run, of_expert(weights, 0), blocks[0])

    def step(index: jax.Array, expert: jax.Array, carry: tuple[Arrays, jax.Array]) -> Any:
        totals, by_block = carry
        of_block = jax.tree.map(lambda x: _entry(x, index), (blocks, saved, cotangents))
        terms, by_row = passes.backward(of_expert(weights, expert), *of_block)
        totals = add_to_expert(weights, totals, terms, expert)
        return totals, lax.dynamic_update_index_in_dim(by_block, by_row, index, 0)

    zeros = [upcast(jnp.zeros_like(x)) for x in floats(weights)], jnp.zeros_like(blocks)
    totals, by_block = _for_each_block(step, labels, len(weights.own[0]), zeros)
    return as_cotangents(weights, totals), by_block, None


in_turn.defvjp(_each_forward, _each_backward)


def _for_each_block(step: Callable[..., Any], labels: jax.Array, experts: int, carry: Any) -> Any:
    """Loops `carry = step(index, expert, carry)` over the blocks that are not empty."""
    used, owners = largest_under_vmap((labels[:, 0] < experts).sum()), jnp.minimum(labels[:, 0], experts - 1)
    with jax.named_scope(f"{USUAL_TRIPS}{len(labels)}"):
        return lax.fori_loop(0, used, lambda index, carry: step(index, _entry(owners, index), carry), carry)


class _Passes:
    """The forward and the backward pass of `run`, for arguments like these, with only arrays between them."""

    def __init__(self, run: OnRows, weights: ExpertWeights, rows: jax.Array) -> None:
        # Save only the matmuls' results, and not the float32 intermediates of the activation function.
        checkpointed = jax.checkpoint(run, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)

        def linearized(weights: ExpertWeights, rows: jax.Array) -> Any:
            return jax.vjp(lambda trained, x: checkpointed(with_floats(weights, trained), x), floats(weights), rows)

        self._traced, (_, self._pullback) = jax.make_jaxpr(linearized, return_shape=True)(weights, rows)
        # The pullback is a pytree of residuals. Those that are arguments are not saved, which would copy the weights.
        positions = {id(var): position for position, var in enumerate(self._traced.jaxpr.invars)}
        self._positions = [positions.get(id(var)) for var in self._traced.jaxpr.outvars[1:]]
        self.output_types = self._without_arguments(self._traced.out_avals)

    def forward(self, weights: ExpertWeights, rows: jax.Array) -> Arrays:
        """The results, followed by the residuals that must be saved."""
        return self._without_arguments(core.jaxpr_as_fun(self._traced)(*jax.tree.leaves(weights), rows))

    def backward(self, weights: ExpertWeights, rows: jax.Array, saved: Arrays, cotangents: jax.Array) -> Any:
        """The gradients of the floating-point weights, and those of the rows."""
        arguments, supply = [*jax.tree.leaves(weights), rows], iter(saved)
        residuals = [next(supply) if position is None else arguments[position] for position in self._positions]
        return with_leaves(self._pullback, residuals)(cotangents)

    def _without_arguments(self, outputs: Any) -> list[Any]:
        results, *residuals = outputs
        return [results, *(x for x, position in zip(residuals, self._positions, strict=True) if position is None)]


def of_expert(weights: ExpertWeights, expert: Any) -> ExpertWeights:
    """One expert's weights, without the dim of experts."""
    return weights._replace(own=[_entry(x, expert) for x in weights.own])


def _entry(x: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def add_to_expert(weights: ExpertWeights, totals: Arrays, terms: Arrays, expert: jax.Array) -> Arrays:
    """Adds one expert's gradients to the `totals` of all. Both lists match the floating-point leaves of `weights`."""
    own_count = len(floats(weights.own))
    own = [
        lax.dynamic_update_index_in_dim(total, _entry(total, expert) + term, expert, 0)
        for total, term in zip(totals[:own_count], terms, strict=False)
    ]
    return own + list(map(jnp.add, totals[own_count:], terms[own_count:]))


def as_cotangents(weights: ExpertWeights, totals: Arrays) -> ExpertWeights:
    """The gradients of the floating-point weights as a tree like `weights`, with None for the other leaves."""
    gradients: Any = iter(cast_like(totals, floats(weights)))
    return jax.tree.map(lambda x: next(gradients) if is_inexact(x) else None, weights)


def largest_under_vmap(x: jax.Array) -> jax.Array:
    """`x`, or under `vmap` its maximum over the mapped dims.

    If `vmap` maps the condition of a loop or a branch, JAX selects between the old and the new values of all that it
    carries, which copies them in every iteration. A few more iterations on empty blocks cost much less.
    """
    return _largest.bind(x)


_largest = core.Primitive("jaxdist_largest_under_vmap")
_largest.def_abstract_eval(lambda x: x)
_largest.def_impl(lambda x: x)
mlir.register_lowering(_largest, lambda _, x: [x])
batching.primitive_batchers[_largest] = lambda xs, dims: (_largest.bind(xs[0].max(dims[0])), None)
