"""Deals the entries of a stack out to the devices of several mesh axes, like cards, and brings results back.

It runs in a `shard_map`, one axis after another. Along an axis that shards the entries, that is an all-to-all. Along
any other, each device keeps its own entries, and the results are all-gathered.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._common.trees import is_inexact, upcast

AxesByDim = Sequence[tuple[str, ...]]  # for each dim of an entry, the axes that shard it, with those dealt first last

_SENDING = 1 / 16  # the cost of sending an entry or its padding, beside that of the work on it


class Round(NamedTuple):
    """Dealing `entries` entries along one axis: in turn to `players` positions, from `start` on and wrapping around."""

    axis: str
    size: int
    entries: int
    start: int
    players: int

    @classmethod
    def choices(cls, axis: str, size: int, entries: int) -> list["Round"]:
        """The rounds to all the positions, or to as few as need hands of the same length, or of one entry more."""
        shortest = math.ceil(entries / size)
        counts = dict.fromkeys([min(size, entries), math.ceil(entries / shortest), math.ceil(entries / (shortest + 1))])
        rounds = (cls(axis, size, entries, start, players) for players in counts for start in range(size))
        return [x for x in rounds if not x.start or x.players < size or entries % size]


class Deal(NamedTuple):
    """Which device gets which entry. Each round deals out the hand of the one before."""

    entries: int
    rounds: Sequence[Round]

    @classmethod
    def choices(cls, entries: int, sizes: Mapping[str, int]) -> list["Deal"]:
        """The ways to deal along these axes, in their order."""
        deals = [cls(entries, ())]
        for axis, size in sizes.items():
            deals = [cls(entries, (*x.rounds, last)) for x in deals for last in Round.choices(axis, size, x.hand)]
        return deals

    @property
    def hand(self) -> int:
        """How many entries each device is sent, with the padding."""
        return math.ceil(self.rounds[-1].entries / self.rounds[-1].players) if self.rounds else self.entries

    def counts(self, axes: Sequence[str]) -> np.ndarray:
        """How many entries each device gets, with a dim for each of `axes`. They are the first ones of its hand."""
        counts = np.full([1] * len(axes), self.entries)
        for axis, size, _, start, players in self.rounds:
            turns = ((np.arange(size) - start) % size).reshape([-1 if other == axis else 1 for other in axes])
            counts = np.where(turns < players, -((turns - counts) // players), 0)
        return counts

    def hand_out(self, stack: jax.Array, dims: AxesByDim, positions: Mapping[str, jax.Array]) -> jax.Array:
        """This device's entries, whole, from its shards of them all. `positions` has its index along each axis."""
        for axis, size, entries, start, players in self.rounds:
            hands = pad_first_dim(stack, entries + -entries % players).reshape(-1, players, *stack.shape[1:])
            hands = pad_first_dim(hands.swapaxes(0, 1), size)
            if (dim := _dim_sharded_by(axis, dims)) is None:
                stack = lax.dynamic_index_in_dim(hands, (positions[axis] - start) % size, keepdims=False)
            else:
                stack = lax.all_to_all(jnp.roll(hands, start, 0), axis, 0, dim + 2, tiled=True)[0]
        return stack

    def collect(self, hand: jax.Array, dims: AxesByDim, positions: Mapping[str, jax.Array]) -> jax.Array:
        """The reverse of `hand_out`: this device's shards of all the entries."""
        for axis, size, entries, start, players in reversed(self.rounds):
            if (dim := _dim_sharded_by(axis, dims)) is not None:
                hands = lax.all_to_all(hand[None], axis, dim + 2, 0, tiled=True)
            elif 2 * entries < size * len(hand) and is_inexact(hand):  # An all-gather would send mostly padding.
                is_own = jnp.arange(entries) % players == (positions[axis] - start) % size
                own = jnp.repeat(upcast(hand), players, 0)[:entries]
                own = jnp.where(jnp.expand_dims(is_own, range(1, hand.ndim)), own, 0)
                hand = lax.psum(own, axis).astype(hand.dtype)
                continue
            else:
                hands = lax.all_gather(hand, axis)
            hand = lax.collapse(jnp.roll(hands, -start, 0)[:players].swapaxes(0, 1), 0, 2)[:entries]
        return hand


def even_out(choices: Sequence[Sequence[Deal]], costs: Sequence[float], axes: Sequence[str]) -> list[Deal]:
    """One of the `choices` for each stack, such that the busiest device has little to do.

    The stacks take their best choice in turn, from the costliest entries down, and then each gets to choose again.
    """
    loads = [[cost * deal.counts(axes) for deal in deals] for deals, cost in zip(choices, costs, strict=True)]
    chosen: dict[int, int] = {}
    for stack in 2 * sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        others = sum(loads[other][choice] for other, choice in chosen.items() if other != stack)
        sending = (_SENDING * costs[stack] * deal.hand for deal in choices[stack])
        totals = (others + own + extra for own, extra in zip(loads[stack], sending, strict=True))
        unevenness = [(np.max(total), np.mean(np.square(total))) for total in totals]
        chosen[stack] = unevenness.index(min(unevenness))
    return [deals[chosen[stack]] for stack, deals in enumerate(choices)]


def pad_first_dim(x: jax.Array, length: int) -> jax.Array:
    return x if len(x) == length else jnp.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1))


def _dim_sharded_by(axis: str, dims: AxesByDim) -> int | None:
    return next((dim for dim, axes in enumerate(dims) if axis in axes), None)
