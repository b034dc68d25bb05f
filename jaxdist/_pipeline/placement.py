"""Which stage runs which layers, and how their weights get there."""

import dataclasses
import functools
import itertools
import math

import jax
import numpy as np
from jax import lax

from jaxdist._analysis.flat import Piece
from jaxdist._analysis.matmuls import training_flops
from jaxdist._analysis.trace import LossInputs
from jaxdist._collectives.mean import SMALL_LEAF
from jaxdist._common.trees import PyTree, is_inexact, nbytes
from jaxdist._execution.runner import SharedAndLayers
from jaxdist._pipeline.partitioned_loss import PartitionedLoss
from jaxdist._pipeline.stages import assign_layers, first_dim, on_stages
from jaxdist._plans.layers import resized
from jaxdist._plans.schedule import DEFAULT_SCHEDULE

# What an accelerator computes while one byte crosses the network between machines.
FLOPS_PER_BYTE = 10_000
_LEAST_GAIN = 0.05  # of a tick, for which it is worth holding a second copy of a stage's weights

# Users silence the warning by these words, so they must not change.
WEIGHTS_MOVE = "The layers' weights move in every step"


@dataclasses.dataclass(frozen=True)
class LayerPlacement:
    """The layers of a loss, in `chunks` chunks on each of `stages` stages.

    A stage stores its own layers only if they are one contiguous block of a stack's first dim. Otherwise it stores a
    slice of every layer, and the layers move to their stages in each step.

    Attributes:
        extra: How many more layers the fullest stages run than an even share, so that the ends get fewer.
        lead: How many fewer layers the first stage runs than the fullest.
    """

    loss: PartitionedLoss
    stages: int
    chunks: int
    pad_layers: bool
    extra: int = 0
    lead: int = 0

    @functools.cached_property
    def table(self) -> np.ndarray:
        """`[stages, chunks, length]`: the index of the layer at each place, or -1 where the place is empty."""
        return assign_layers(self.depth, self.stages, self.chunks, self.extra, self.lead)

    def balanced(self, microbatches: int) -> "LayerPlacement":
        """The placement that counts the work of the first and the last part, for stages that each run only their own.

        The stages store equal blocks of a stack, so the layers that cross a border then travel in every step.
        """
        partition = self.loss.partition
        first, layer, last = map(_flops_of, (partition.first, partition.block, partition.last))
        layer_bytes = sum(nbytes(weight.aval) for weight in partition.weights)

        def flops_of_a_tick(placement: LayerPlacement) -> float:
            loads = (placement.table >= 0).sum((1, 2)) * float(layer)
            moved = placement.extra * (self.stages - 1) + placement.lead
            travel = 2 * moved * layer_bytes * FLOPS_PER_BYTE / microbatches  # the weights, and their gradients
            return max(loads[0] + first, loads.max(), loads[-1] + last) + travel

        even = self.table.shape[-1]
        options = itertools.product(range(even + 1), range(even + 1))
        fitting = [(extra, lead) for extra, lead in options if lead + self.depth <= self.stages * (even + extra)]
        best = min((dataclasses.replace(self, extra=extra, lead=lead) for extra, lead in fitting), key=flops_of_a_tick)
        return best if flops_of_a_tick(best) < (1 - _LEAST_GAIN) * flops_of_a_tick(self) else self

    @property
    def depth(self) -> int:
        return self.loss.depth

    @property
    def is_even(self) -> bool:
        """Whether a stack is stored in equal blocks, one for each stage."""
        return self.pad_layers or self.depth % self.stages == 0

    def arrange(self, tree: PyTree, field: str) -> SharedAndLayers:
        """`tree`, with its layers stacked by stage and then in the order in which the stage runs them."""
        shared, layers = self.loss.split(tree, field)
        stored = set(map(id, jax.tree.leaves(tree)))
        return SharedAndLayers(shared, on_stages(jax.tree.map(lambda x: self._by_stage(x, id(x) in stored), layers)))

    def warning(self, inputs: LossInputs, devices: int) -> str | None:
        """A warning if layers move between stages in every step. They are stored sharded over `devices`."""
        moving, has_lists = 0, False
        for field in "params", "frozen":
            for stack, is_stacked in self._stacks(getattr(inputs, field), field):
                has_lists |= not is_stacked
                if not self._stays(is_stacked):
                    has_gradient = field == "params" and is_inexact(stack)
                    moving += nbytes(stack) * (2 if has_gradient else 1)
        if not moving:
            return None

        obstacles = []
        if has_lists:
            obstacles.append(("the layers are not stacked", "stack them on a first dim (nn.scan, nnx.vmap)"))
        if self.chunks > 1:
            obstacles.append(("an interleaved stage's layers are not neighbours", f'use schedule="{DEFAULT_SCHEDULE}"'))
        if not self.is_even:
            obstacles.append((f"{self.stages} stages do not divide {self.depth} layers", "set pad_layers=True"))
        causes, remedies = (" and ".join(column) for column in zip(*obstacles, strict=True))
        held = moving * self._padded_depth / self.depth / devices
        return (
            f"{WEIGHTS_MOVE}, since {causes}. For them and their gradients, each device sends about "
            f"{held * (self.stages - 1) / self.stages:,.0f} bytes. The results are right. To keep each layer on the "
            f"stage that runs it, {remedies}."
        )

    @property
    def _padded_depth(self) -> int:
        return self.table.size

    def _stays(self, is_stacked: bool) -> bool:
        """Whether each stage already stores the layers that it runs."""
        return is_stacked and self.is_even and self.chunks == 1

    def _by_stage(self, x: jax.Array, is_stacked: bool) -> jax.Array:
        """A stack as `[stages, layers of a stage, ...]`. If the state holds it (`is_stacked`), it may be padded."""
        layer, length = x.shape[1:], self._padded_depth // (self.chunks * self.stages)
        by_chunk = resized(x, self._padded_depth, lead=self.lead).reshape(self.chunks, self.stages, length, *layer)
        x = by_chunk.swapaxes(0, 1).reshape(self._padded_depth, *layer)
        if not self._stays(is_stacked):
            # Each stage reorders its slices before the all-to-all, or XLA may all-gather all the layers. XLA has no
            # all-to-all for a dim that two axes shard, as a vector's may be, so small weights are all-gathered.
            is_small = len(layer) < 2 and math.prod(layer) < SMALL_LEAF
            x = on_stages(lax.with_sharding_constraint(x, jax.P() if is_small else first_dim(None, x)))
        return x.reshape(self.stages, self.chunks * length, *layer)

    def _stacks(self, tree: PyTree, field: str) -> list[tuple[jax.ShapeDtypeStruct, bool]]:
        """The shape of each stack of layers, and whether it is a leaf of `tree` as it is."""
        jaxpr = jax.make_jaxpr(lambda tree: self.loss.split(tree, field).layers)(tree).jaxpr
        return [(var.aval, var in jaxpr.invars) for var in jaxpr.outvars]  # type: ignore[misc]


def _flops_of(program: Piece) -> int:
    return training_flops(program.jaxpr, [is_inexact(var.aval) for var in program.takes])
