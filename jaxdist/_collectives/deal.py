"""Deals the entries of a stack out to the devices of several mesh axes, like cards, and brings results back.

It runs in a `shard_map`, one axis after another. Along an axis that shards the entries, that is an all-to-all. Along
any other, each device keeps its own entries, and the results are all-gathered.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._common.trees import is_inexact, upcast

AxesByDim = Sequence[tuple[str, ...]]  # for each dim of an entry, the axes that shard it, with those dealt first last


class Deal(NamedTuple):
    """Which device gets which of `entries` entries.

    Attributes:
        sizes: The axes, in the order in which they are dealt along, with their sizes.
        starts: For each axis, the position that gets the first entry. The last ones get fewer if it does not divide.
    """

    entries: int
    sizes: Mapping[str, int]
    starts: tuple[int, ...]

    @classmethod
    def evenest(
        cls, entries: int, sizes: Mapping[str, int], cost: float, loads: np.ndarray, axes: Sequence[str]
    ) -> "Deal":
        """The deal of entries of this `cost` that best evens out the `loads`, which have a dim for each of `axes`."""
        is_even = entries % math.prod(sizes.values()) == 0
        deals = (
            cls(entries, sizes, x) for x in itertools.product(*(range(1 if is_even else n) for n in sizes.values()))
        )

        def unevenness(deal: Deal) -> tuple[float, float]:
            totals = loads + cost * deal.counts(axes)
            return totals.max(), np.square(totals).sum()

        return min(deals, key=unevenness)

    def counts(self, axes: Sequence[str]) -> np.ndarray:
        """How many entries each device gets, with a dim for each of `axes`. They are the first ones of its hand."""
        counts = np.full([1] * len(axes), self.entries)
        for (axis, size), start in zip(self.sizes.items(), self.starts, strict=True):
            turns = ((np.arange(size) - start) % size).reshape([-1 if other == axis else 1 for other in axes])
            counts = -((turns - counts) // size)
        return counts

    def hand_out(self, stack: jax.Array, dims: AxesByDim, positions: Mapping[str, jax.Array]) -> jax.Array:
        """This device's entries, whole, from its shards of them all. `positions` has its index along each axis."""
        for (axis, size), start in zip(self.sizes.items(), self.starts, strict=True):
            padded = pad_first_dim(stack, len(stack) + -len(stack) % size)
            hands = padded.reshape(-1, size, *stack.shape[1:]).swapaxes(0, 1)
            if (dim := _dim_sharded_by(axis, dims)) is None:
                stack = lax.dynamic_index_in_dim(hands, (positions[axis] - start) % size, keepdims=False)
            else:
                stack = lax.all_to_all(jnp.roll(hands, start, 0), axis, 0, dim + 2, tiled=True)[0]
        return stack

    def collect(self, hand: jax.Array, dims: AxesByDim, positions: Mapping[str, jax.Array]) -> jax.Array:
        """The reverse of `hand_out`: this device's shards of all the entries."""
        lengths = itertools.accumulate(self.sizes.values(), lambda n, size: -(-n // size), initial=self.entries)
        for (axis, size), start, length in reversed(list(zip(self.sizes.items(), self.starts, lengths, strict=False))):
            if (dim := _dim_sharded_by(axis, dims)) is not None:
                hands = lax.all_to_all(hand[None], axis, dim + 2, 0, tiled=True)
            elif 2 * length < size and is_inexact(hand):  # An all-gather would send mostly padding.
                is_own = jnp.arange(length) == (positions[axis] - start) % size
                own = jnp.where(jnp.expand_dims(is_own, range(1, hand.ndim)), upcast(hand), 0)
                hand = lax.psum(own, axis).astype(hand.dtype)
                continue
            else:
                hands = lax.all_gather(hand, axis)
            hand = lax.collapse(jnp.roll(hands, -start, 0).swapaxes(0, 1), 0, 2)[:length]
        return hand


def pad_first_dim(x: jax.Array, length: int) -> jax.Array:
    return x if len(x) == length else jnp.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1))


def _dim_sharded_by(axis: str, dims: AxesByDim) -> int | None:
    return next((dim for dim, axes in enumerate(dims) if axis in axes), None)
