"""The pass that widens each quantized weight only where it is used, and again in the backward pass.

Left alone, the compiler would widen a weight's shard and all-gather the floats, and the backward pass would save
those for every layer. Here the weight is gathered in its small type, and no more than that is saved.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat, jaxpr_of
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    ScanOperands,
    as_function,
    body_of,
    has_effects,
    is_array_var,
    is_remat,
    scan_operands,
)
from jaxdist._analysis.kernel_calls import EXPERTS, called_kernel
from jaxdist._analysis.primitives import Kind, describe, describe_primitive
from jaxdist._analysis.quantized import Origin, Origins, origins_of_arguments
from jaxdist._analysis.segments import is_heavy
from jaxdist._collectives.axes import compiler_axes, gathered_over
from jaxdist._passes.entries import for_one_entry
from jaxdist._passes.options import PassOptions, Repeats
from jaxdist._passes.scans import scan_with_body
from jaxdist._plans.mesh import EXPERT, FSDP

Arrays = list[jax.Array]


class _Place(NamedTuple):
    """What surrounds a part of the program.

    Attributes:
        repeats: What the memory limit has the backward pass do again.
        is_saved: Whether the backward pass would save what this part computes.
    """

    repeats: Repeats
    is_saved: bool
    in_loop: bool = False


def widen_at_use(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    origins = origins_of_arguments(jaxpr.in_avals, options.weights)
    if Origin.STORED not in origins:
        return jaxpr
    place = _Place(options.recompute.repeats if options.recompute else Repeats.NOTHING, bool(options.differentiated))
    return _rebuilt(jaxpr, origins, place)


def _rebuilt(jaxpr: Jaxpr, arguments: Sequence[Origin], place: _Place) -> Jaxpr:
    """`jaxpr`, with the widening of its quantized weights repeated in each equation that multiplies by one."""
    flat = Flat.of(jaxpr)
    origins = _after_inlining(flat, arguments)
    eqns, bodies = [], {}
    for eqn in flat.eqns:
        is_user = is_heavy(eqn) and any(map(origins.is_quantized, eqn.invars))
        is_plain = not has_effects(eqn) and all(map(is_array_var, (*eqn.invars, *eqn.outvars)))
        if is_user and is_plain and all(origins.of(var) is Origin.BATCH for var in eqn.outvars):
            rewrite = _scan if describe(eqn).kind is Kind.SCAN else _remat if is_remat(eqn) else _operation
            operands, fn = rewrite(eqn, origins, place)
            eqn = eqn.replace(invars=operands)
            bodies[eqn] = jax.make_jaxpr(fn)(*(var.aval for var in operands))
        eqns.append(eqn)
    flat.eqns = eqns
    flat.inline(bodies)
    return Flat.of(flat.closed()).closed()


def _after_inlining(flat: Flat, arguments: Sequence[Origin]) -> Origins:
    """Inlines the calls that take quantized weights, and gives the origins of the arrays."""
    while True:
        origins = Origins(flat, arguments)
        calls = (eqn for eqn in flat.eqns if eqn.primitive.name in ("jit", "closed_call") and not called_kernel(eqn))
        if not (bodies := {eqn: body_of(eqn) for eqn in calls if any(map(origins.is_quantized, eqn.invars))}):
            return origins
        flat.inline(bodies)


def _with_its_widening(eqn: Any, origins: Origins) -> core.Jaxpr:
    """The program that widens the quantized operands of `eqn`, and then runs it."""
    return jaxpr_of([*origins.widening(eqn.invars), _unscoped(eqn)], eqn.outvars)


def _unscoped(eqn: Any) -> Any:
    """Inlining will put the scopes of `eqn` around all that replaces it."""
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=type(eqn.source_info.name_stack)()))


_Replacement = tuple[Sequence[Any], Callable[..., Arrays]]  # the operands, and the function to run on them


def _operation(eqn: Any, origins: Origins, place: _Place) -> _Replacement:
    """For a matmul or a kernel: gathers the stored weight, and widens it under `jax.checkpoint`."""
    piece, is_matmul = _with_its_widening(eqn, origins), describe(eqn).is_matmul
    of_weight = jaxpr_of(origins.widening(eqn.invars), list(filter(origins.is_quantized, eqn.invars))).invars
    # Experts stay on their own devices along `expert`.
    axes = ({FSDP} if called_kernel(eqn) == EXPERTS else {FSDP, EXPERT}).intersection(compiler_axes())
    tied = [i for i, var in enumerate(piece.invars) if origins.of(var) in (Origin.STORED, Origin.BATCH)]

    def gather(operands: Arrays) -> Arrays:
        pairs = zip(piece.invars, operands, strict=True)
        return [gathered_over(x, axes) if var in of_weight and jnp.ndim(x) else x for var, x in pairs]

    def in_turn(operands: Arrays) -> Arrays:
        """Has the weight wait for the activations. XLA would otherwise widen those of many layers at once."""
        waited = {} if place.in_loop else dict(zip(tied, _forward_barrier([operands[i] for i in tied]), strict=True))
        return [waited.get(i, x) for i, x in enumerate(operands)]

    def run(operands: Arrays) -> Arrays:
        return as_function(piece)(*operands)

    checkpoint = functools.partial(
        jax.checkpoint, prevent_cse=not place.in_loop, policy=None if is_matmul else _is_costly
    )

    def replacement(*arrays: jax.Array) -> Arrays:
        operands = list(arrays)
        if not place.is_saved or (is_matmul and place.repeats >= Repeats.CHEAP):  # `recompute_to_fit` sees to that.
            return run(in_turn(gather(operands)))
        if place.in_loop or place.repeats:  # A loop would stack the gathered weights of all its layers.
            return checkpoint(lambda stored: run(gather(stored)))(in_turn(operands))
        return checkpoint(run)(in_turn(gather(operands)))

    return piece.invars, replacement


@jax.custom_jvp
def _forward_barrier(arrays: Arrays) -> Arrays:
    """A barrier that the cotangents pass by, so that partial sums of them are still added before they are reduced."""
    return lax.optimization_barrier(arrays)


_forward_barrier.defjvp(lambda primals, tangents: (_forward_barrier(primals[0]), tangents[0]))


def _is_costly(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    """The policy with which a kernel's backward pass repeats the widening, but none of its matmuls."""
    return describe_primitive(primitive).is_costly


def _remat(eqn: Any, origins: Origins, place: _Place) -> _Replacement:
    """For the user's `jax.checkpoint`: moves the widening into it."""
    piece = _with_its_widening(eqn, origins)
    flat = Flat(piece.invars, {}, piece.eqns, piece.outvars)
    flat.inline({piece.eqns[-1]: body_of(eqn)})
    body = _rebuilt(flat.closed(), list(map(origins.of, piece.invars)), place._replace(is_saved=False))
    options = {"policy": eqn.params["policy"], "prevent_cse": bool(np.any(eqn.params["prevent_cse"]))}
    return piece.invars, jax.checkpoint(lambda *operands: as_function(body)(*operands), **options)


def _scan(scan: Any, origins: Origins, place: _Place) -> _Replacement:
    """For a scan: where it is given a whole widened stack, it scans over the stored one and widens each layer."""
    constants, carry, scanned = scan_operands(scan, scan.invars)
    layers, length = [_LayerOf(var, origins) for var in scanned], scan.params["length"]
    shared = [var for layer in layers for var in layer.shared]
    stacks = [var for layer in layers for var in layer.stacks]

    def divided(arrays: Sequence[Any]) -> list[list[Any]]:
        supply = iter(arrays)
        return [[next(supply) for _ in part] for part in (constants, shared, carry, stacks)]

    def widening_body(*arrays: jax.Array) -> Arrays:
        own, for_widening, carried, slices = map(iter, divided(arrays))
        widened = [layer.widen(for_widening, slices, index=arrays[-1]) for layer in layers]
        return as_function(scan.params["jaxpr"])(*own, *carried, *widened)

    def origin_inside(var: Any) -> Origin:
        """A weight that all iterations share stays widened."""
        return Origin.WEIGHTS if origins.of(var) is Origin.WIDENED else origins.of(var)

    def body(arrays: Sequence[jax.Array]) -> Arrays:
        inside = [*map(origin_inside, constants + shared), *[Origin.BATCH] * len(carry), *map(origin_inside, stacks)]
        jaxpr = jax.make_jaxpr(widening_body)(*arrays)
        return as_function(_rebuilt(jaxpr, [*inside, Origin.WEIGHTS], place._replace(in_loop=True)))(*arrays)

    def replacement(*arrays: jax.Array) -> Arrays:
        own, for_widening, start, stacked = divided(arrays)
        operands = ScanOperands(own + for_widening, start, [*stacked, jnp.arange(length, dtype=jnp.int32)])
        return scan_with_body(scan, body, operands, length)

    return [*constants, *shared, *carry, *stacks], replacement


class _LayerOf:
    """How a scan gets one layer of a stack: from the `stacks` that it scans over, and from `shared` arrays."""

    def __init__(self, stack: core.Var, origins: Origins) -> None:
        self.stacks, self.shared, self._entry = [stack], list[core.Var](), None
        if origins.of(stack) is not Origin.WIDENED:
            return
        piece = jaxpr_of(origins.widening([stack]), [stack])
        stored = [origins.of(var) for var in piece.invars].index(Origin.STORED)
        entry = for_one_entry(core.ClosedJaxpr(piece, ()), stored, 0)
        is_same_stack = piece.invars[stored].aval.shape[0] == stack.aval.shape[0]  # type: ignore[attr-defined]
        if entry and is_same_stack and entry.result_dims == [0] and set(entry.argument_dims) <= {0, None}:
            pairs = list(zip(piece.invars, entry.argument_dims, strict=True))
            self.stacks, self.shared = ([var for var, dim in pairs if dim == wanted] for wanted in (0, None))
            self._entry = entry

    def widen(self, shared: Iterator[jax.Array], slices: Iterator[jax.Array], index: jax.Array) -> jax.Array:
        """The layer. It takes its own arrays from the front of `shared` and of `slices`."""
        if self._entry is None:
            return next(slices)
        arguments = [next(shared if dim is None else slices) for dim in self._entry.argument_dims]
        return as_function(self._entry.jaxpr)(*arguments, index)[0]
