"""Dealing the layers out to the stages, and the warning for those that are not stored where they run.

A stage can store its own layers only as one block of a stack's first dim. Otherwise it stores a slice of every layer.
"""

import dataclasses
import math

import jax
from jax import lax

from jaxdist._analysis.trace import LossInputs
from jaxdist._collectives.mean import SMALL_LEAF
from jaxdist._common.trees import PyTree, is_inexact, nbytes
from jaxdist._execution.runner import Parts
from jaxdist._pipeline.cut_loss import CutLoss
from jaxdist._pipeline.stages import first_dim, on_stages
from jaxdist._plans.layers import resized, slots_for

# Users silence the warning by these words, so they must not change.
WEIGHTS_MOVE = "The layers' weights move in every step"


@dataclasses.dataclass(frozen=True)
class Deal:
    """The layers of a loss, in `chunks` chunks on each of `stages` stages."""

    loss: CutLoss
    stages: int
    chunks: int
    pad_layers: bool

    @property
    def depth(self) -> int:
        return self.loss.depth

    @property
    def is_even(self) -> bool:
        """Whether a stack is stored in equal blocks, one for each stage."""
        return self.pad_layers or self.depth % self.stages == 0

    def arrange(self, tree: PyTree, field: str) -> Parts:
        """`tree`, with its layers stacked by stage and then in the order in which the stage runs them."""
        shared, layers = self.loss.split(tree, field)
        stored = set(map(id, jax.tree.leaves(tree)))
        return Parts(shared, on_stages(jax.tree.map(lambda x: self._by_stage(x, id(x) in stored), layers)))

    def warning(self, inputs: LossInputs, devices: int) -> str | None:
        """What the user should hear, if layers must go to another stage. So many `devices` split them until then."""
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
            obstacles.append(("an interleaved stage's layers are not neighbours", 'use schedule="1f1b"'))
        if not self.is_even:
            obstacles.append((f"{self.stages} stages do not divide {self.depth} layers", "set pad_layers=True"))
        causes, remedies = (" and ".join(column) for column in zip(*obstacles, strict=True))
        held = moving * self._slots / self.depth / devices
        return (
            f"{WEIGHTS_MOVE}, since {causes}. For them and their gradients, each device sends about "
            f"{held * (self.stages - 1) / self.stages:,.0f} bytes. The results are right. To keep each layer on the "
            f"stage that runs it, {remedies}."
        )

    @property
    def _slots(self) -> int:
        return slots_for(self.depth, self.stages * self.chunks)

    def _stays(self, is_stacked: bool) -> bool:
        return is_stacked and self.is_even and self.chunks == 1

    def _by_stage(self, x: jax.Array, is_stacked: bool) -> jax.Array:
        """`is_stacked` says whether the state holds this stack as it is. If so, it may be padded already."""
        layer, length = x.shape[1:], self._slots // (self.chunks * self.stages)
        by_chunk = resized(x, self._slots).reshape(self.chunks, self.stages, length, *layer)
        x = by_chunk.swapaxes(0, 1).reshape(self._slots, *layer)
        if not self._stays(is_stacked):
            # Each stage sorts its slices before they trade them, or XLA may gather all the layers. It cannot trade a
            # dim that two axes split, as a vector's may be, so small weights are gathered.
            is_small = len(layer) < 2 and math.prod(layer) < SMALL_LEAF
            x = on_stages(lax.with_sharding_constraint(x, jax.P() if is_small else first_dim(None, x)))
        return x.reshape(self.stages, self.chunks * length, *layer)

    def _stacks(self, tree: PyTree, field: str) -> list[tuple[jax.ShapeDtypeStruct, bool]]:
        """The shape of each stack of layers, and whether it is a leaf of `tree` as it is."""
        jaxpr = jax.make_jaxpr(lambda tree: self.loss.split(tree, field).layers)(tree).jaxpr
        return [(var.aval, var in jaxpr.invars) for var in jaxpr.outvars]  # type: ignore[misc]
