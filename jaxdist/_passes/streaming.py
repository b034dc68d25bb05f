"""For offloading: runs an update of state in host memory, with only a few of its arrays on the device at a time.

Left alone, XLA fetches them all at once, and as early as it can, which saves nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat, jaxpr_of
from jaxdist._analysis.jaxprs import as_function, operands_of
from jaxdist._common.trees import PyTree, is_offloaded, nbytes, on_device, shapes_of, with_leaves

_LARGE_SHARE = 8  # A fetch of more than an eighth of the state, as of a stack of layers, overlaps with no other.


def streamed(update: Callable[..., PyTree], state: PyTree, grads: list[jax.Array], *others: PyTree) -> PyTree:
    """`update(state, grads, *others)`, whose first results are the new `state`. What was on the host goes back."""
    if not any(map(is_offloaded, jax.tree.leaves(state))):
        return update(state, grads, *others)
    jaxpr, shapes = jax.make_jaxpr(update, return_shape=True)(shapes_of(state), grads, *others)
    flat, count = Flat.of(jaxpr), len(jax.tree.leaves(state))
    flat.inline_calls(lambda eqn: eqn.primitive.name == "jit" and len(eqn.outvars) > 1)
    stream = _Stream(flat, jax.tree.leaves((state, grads, others)), flat.arguments[count : count + len(grads)])
    for position in range(len(flat.results)):
        stream.compute(position)
    stream.run(stream.needed_for(operands_of(flat.effects())) + flat.effects())
    return with_leaves(shapes, [stream.results[position] for position in range(len(flat.results))])


class _Stream:
    """Computes one result after another. A fetch waits for the gradients, or for the results before the last.

    So one weight's state travels while another's is updated. A barrier only ever waits for what has been computed, so
    any function works, but one that needs all its state at once has all of it on the device.
    """

    def __init__(self, flat: Flat, arguments: Sequence[Any], grads: Sequence[core.Var]) -> None:
        self._flat, self._grads = flat, grads
        self._known = flat.constants | dict(zip(flat.arguments, arguments, strict=True))
        self._goes_back = [position for position, x in enumerate(arguments) if is_offloaded(x)]
        self._offloaded = sum(nbytes(arguments[position]) for position in self._goes_back)
        self._fetches: list[list[int]] = []  # for each fetch, the positions of the results that have followed it
        self.results: dict[int, jax.Array] = {}

    def compute(self, position: int) -> None:
        atom = self._flat.results[position]
        if position in self.results:
            return
        self.run(self.needed_for([atom]))
        self._finish(position)
        for other in self._goes_back:
            var = self._flat.results[other]
            if other not in self.results and isinstance(var, core.Var) and var in self._known:
                self._finish(other)

    def needed_for(self, atoms: Sequence[Any]) -> list[Any]:
        return self._flat.equations_for(atoms, given=self._known)

    def run(self, eqns: Sequence[Any]) -> None:
        made = [var for eqn in eqns for var in eqn.outvars if not isinstance(var, core.DropVar)]
        piece = jaxpr_of(eqns, made)
        if on_host := [var for var in piece.invars if is_offloaded(self._known[var])]:
            self._fetch(on_host)
        self._known.update(zip(made, as_function(piece)(*map(self._known.get, piece.invars)), strict=True))

    def _fetch(self, on_host: list[core.Var]) -> None:
        """Moves these arrays to the device, behind a barrier that keeps XLA from starting the transfer early."""
        is_large = _LARGE_SHARE * sum(nbytes(var.aval) for var in on_host) > self._offloaded
        awaited = {var: self._known[var] for var in self._grads} if len(self._fetches) < 2 else {}
        earlier = [i for positions in self._fetches[-2 : None if is_large else -1] for i in positions]
        # The barrier's own results take the place of what it waits for, or XLA would drop those operands.
        operands = [self._known[var] for var in on_host], list(awaited.values()), [self.results[i] for i in earlier]
        arrays, grads, results = lax.optimization_barrier(operands)
        self._known.update(zip([*on_host, *awaited], [*map(on_device, arrays), *grads], strict=True))
        self.results.update(zip(earlier, results, strict=True))
        self._fetches.append([])

    def _finish(self, position: int) -> None:
        """Records the result at `position`, and sends it back to the host if it is offloaded state."""
        atom = self._flat.results[position]
        x = self._known[atom] if isinstance(atom, core.Var) else atom.val
        is_leaving = position in self._goes_back and not is_offloaded(x)
        self.results[position] = jax.device_put(x, jax.memory.Space.Host) if is_leaving else x
        if self._fetches:
            self._fetches[-1].append(position)
