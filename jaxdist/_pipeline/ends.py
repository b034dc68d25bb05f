"""Moves the weights outside the layers to the ends of the pipeline, and their gradients back.

The *ends* are what the loss computes before its layers and after them: usually the embedding, and the output head with
the loss. Each stage stores a shard of their weights, since JAX cannot place one leaf of a program's arguments on one
stage alone.

- If each device runs its own stage, the shards go to the first or the last, whichever reads them, once in a step.
- If the compiler shards the stages, all of them run both ends together. The embedding table and the output head then
  stay sharded by vocabulary, so they do not move, and the stages share the work of the head.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxdist._analysis.dim_rules import Dim, Dims, groups_of
from jaxdist._analysis.flat import Piece
from jaxdist._analysis.follow_dims import follow_dims
from jaxdist._common.trees import PyTree, is_inexact, is_key, nbytes, shapes_of, with_leaves
from jaxdist._pipeline.layers.graph import Value
from jaxdist._pipeline.partitioned_loss import PartitionedLoss
from jaxdist._pipeline.stages import Stages
from jaxdist._plans.mesh import MODEL, STAGE, devices_on, shards_of_a_replica
from jaxdist._plans.specs import dim_sharded_by_stage


class EndWeight(NamedTuple):
    """What the ends do with one weight.

    Attributes:
        in_first, in_layers, in_last: Whether that part of the loss reads it.
        vocabulary_dim: The dim of its vocabulary, if it is an embedding table, or an output head's matrix or bias.
    """

    shape: jax.ShapeDtypeStruct
    in_first: bool
    in_layers: bool
    in_last: bool
    vocabulary_dim: int | None


class EndWeights(NamedTuple):
    shared: dict[str, PyTree]  # the shapes of the weights outside the layers, for "params" and "frozen"
    uses: dict[str, list[EndWeight]]  # for each of their leaves
    activation_bytes: int  # of one microbatch


def find_end_weights(loss: PartitionedLoss) -> EndWeights:
    partition = loss.partition
    weights = {field: loss.outside_layers(field) for field in ("params", "frozen")}
    in_first, in_last = (
        _vocabulary_dims(end, {*weights["params"], *weights["frozen"]}) for end in (partition.first, partition.last)
    )
    # A weight that trains reaches the layers among the activations, so that its gradient finds the way back.
    in_layers = set(partition.block.takes).difference(activation.into_block for activation in partition.activations)

    def use(weight: Value) -> EndWeight:
        dims = {end[weight] for end in (in_first, in_last) if weight in end}
        dim = dims.pop() if len(dims) == 1 else None
        return EndWeight(shapes_of(weight.aval), weight in in_first, weight in in_layers, weight in in_last, dim)

    def outside_layers(field: str) -> PyTree:
        return shapes_of(jax.eval_shape(lambda tree: loss.split(tree, field).shared, getattr(loss.trace.inputs, field)))

    shared = {field: outside_layers(field) for field in weights}
    uses = {field: list(map(use, weights[field])) for field in weights}
    return EndWeights(shared, uses, sum(map(nbytes, loss.activation_shapes)))


def _vocabulary_dims(end: Piece, weights: set[Value]) -> dict[Value, int | None]:
    """For each weight that `end` reads, the dim of its vocabulary, if it has one.

    That is a table's longer dim, provided that a lookup indexes it or a matmul produces it, and no matmul contracts it.
    """
    arguments = {var: Dims.of(var.aval) for var in end.takes}
    read = {var: x._replace(weights=frozenset([i])) for i, (var, x) in enumerate(arguments.items()) if var in weights}
    groups = follow_dims(end.jaxpr, list((arguments | read).values()), devices=1)
    candidates = {group for use in groups.lookups for group in groups_of(use.reads)}
    candidates |= {group for use in groups.matmuls for group in groups_of(use.writes)}
    candidates -= {group for use in groups.matmuls for group in groups_of(use.reads)}
    candidates -= {dim.group for dim, _ in groups.obstacles}

    def longer_dim(weight: Dims) -> Dim:
        return max(weight.dims, key=lambda dim: dim.size)

    def vocabulary_dim(weight: Dims) -> int | None:
        has_vocabulary = len(weight.dims) in (1, 2) and longer_dim(weight).group in vocabularies
        return weight.dims.index(longer_dim(weight)) if has_vocabulary else None

    vocabularies = candidates & {longer_dim(weight).group for weight in read.values() if len(weight.dims) == 2}
    return {var: vocabulary_dim(weight) for var, weight in read.items()}


# Sending a weight only to the ends takes a message from each stage. That is worth it for at most this many weights.
_MOST_SENT_ALONE = 64
_FEW_ELEMENTS = 2**10
_MANY_ELEMENTS = 2**22  # too many to replicate, under a plan that also shards the layers


@dataclasses.dataclass(frozen=True)
class Ends:
    """Moves the weights of the two ends. A `field` is `"params"`, `"variables"` or `"frozen"`."""

    found: EndWeights
    stages: Stages
    mesh: Mesh
    fused_tables: Collection[tuple[int, ...]]  # the shapes of the output heads that go to `cross_entropy`

    @property
    def trained(self) -> list[EndWeight]:
        """The uses of the weights that have a gradient."""
        return [use for use in self.found.uses["params"] if is_inexact(use.shape)]

    def sharding_sends_less(self, microbatches: int) -> bool:
        """Whether the busiest device sends fewer bytes for this many microbatches if the vocabulary stays sharded.

        Sharding takes four all-reduces of each microbatch's activations: after the lookup, before the head, and both
        again in the backward pass. Otherwise an end sends the gradients of its tables, and its own shard of the other
        end's tables.
        """
        tables = [use for uses in self.found.uses.values() for use in uses if STAGE in self._vocabulary_axes(use)]
        share = (self.stages.total - 1) / self.stages.total
        at_first = sum(nbytes(use.shape) for use in tables if use.in_first)
        at_last = sum(nbytes(use.shape) for use in tables if use.in_last)
        moved = share * max(at_first, at_last) + (1 - share) * min(at_first, at_last)
        return 4 * 2 * share * microbatches * self.found.activation_bytes < moved

    def specs(self, field: str) -> PyTree:
        """The `shard_map` specs of the weights outside the layers."""
        if field not in self.found.uses:
            return jax.P()
        return with_leaves(self.found.shared[field], map(self._spec, self.found.uses[field]))

    def grad_specs(self) -> list[jax.P]:
        return list(map(self._spec, self.trained))

    def gather(self, tree: PyTree, field: str) -> PyTree:
        """The weights, moved to where the ends need them."""
        if field not in self.found.uses:
            return tree
        move = self._gather if self.stages.is_manual else self._constrain
        return with_leaves(tree, map(move, jax.tree.leaves(tree), self.found.uses[field]))

    def reduce(self, grads: Sequence[jax.Array]) -> list[jax.Array]:
        """Takes the gradients that the ends have summed to the stages that store their weights."""
        return list(map(self._scatter, grads, self.trained)) if self.stages.is_manual else self.constrain(grads)

    def constrain(self, grads: Sequence[jax.Array]) -> list[jax.Array]:
        """The gradients, sharded as their weights are while the schedule runs."""
        return list(grads) if self.stages.is_manual else list(map(self._constrain, grads, self.trained))

    def _sharded_dim(self, use: EndWeight) -> int | None:
        """The dim along which each stage holds a shard. If None, the compiler replicates the weight on all stages."""
        total = sum(use.shape.size for uses in self.found.uses.values() for use in uses)
        if use.shape.size < max(_FEW_ELEMENTS, total / _MOST_SENT_ALONE) or is_key(use.shape) or use.in_layers:
            return None
        return dim_sharded_by_stage(use.shape.shape, self.stages.total)

    def _spec(self, use: EndWeight) -> jax.P:
        dim = self._sharded_dim(use)
        return jax.P() if dim is None else jax.P(*[None] * dim, STAGE)

    def _readers(self, use: EndWeight) -> list[int]:
        """The stages that read this weight."""
        return [stage for stage, reads in ((0, use.in_first), (self.stages.total - 1, use.in_last)) if reads]

    def _gather(self, shard: jax.Array, use: EndWeight) -> jax.Array:
        """The whole weight on the stages that read it. What the others get is never used."""
        if (dim := self._sharded_dim(use)) is None:
            return shard
        stages, whole = self.stages.total, jnp.zeros(use.shape.shape, shard.dtype)
        for distance in range(stages) if self._readers(use) else ():
            pairs = [((reader + distance) % stages, reader) for reader in self._readers(use)]
            received = lax.ppermute(shard, STAGE, pairs) if distance else shard
            sender = (lax.axis_index(STAGE) + distance) % stages
            whole = lax.dynamic_update_slice_in_dim(whole, received, sender * shard.shape[dim], dim)
        return whole

    def _scatter(self, grad: jax.Array, use: EndWeight) -> jax.Array:
        """Each stage's shard of the summed gradients. Stages that do not read the weight have a gradient of zero."""
        if (dim := self._sharded_dim(use)) is None:
            return lax.psum(grad, STAGE)
        stages, length = self.stages.total, grad.shape[dim] // self.stages.total

        def shard(distance: int) -> jax.Array:
            owner = (lax.axis_index(STAGE) + distance) % stages
            return lax.dynamic_slice_in_dim(grad, owner * length, length, dim)

        total = shard(0)
        for distance in range(1, stages) if self._readers(use) else ():
            pairs = [(reader, (reader + distance) % stages) for reader in self._readers(use)]
            total += lax.ppermute(shard(distance), STAGE, pairs)
        return total

    def _vocabulary_axes(self, use: EndWeight) -> tuple[str, ...]:
        """The mesh axes whose size divides the vocabulary of this weight."""
        if use.vocabulary_dim is None:
            return ()
        options = (MODEL, STAGE), (STAGE,), (MODEL,), ()
        return next(
            axes for axes in options if use.shape.shape[use.vocabulary_dim] % devices_on(axes, self.mesh.shape) == 0
        )

    def _constrain(self, x: jax.Array, use: EndWeight) -> jax.Array:
        """Shards a table by vocabulary. Other weights are gathered before the schedule, and not in each time slot."""
        by_fsdp, by_model = shards_of_a_replica(self.mesh.shape) > self.stages.pipelines, self.mesh.shape[MODEL] > 1
        is_fused = x.shape in self.fused_tables or x.shape[::-1] in self.fused_tables
        # `cross_entropy` pads a vocabulary that does not divide, and shards it itself.
        if use.vocabulary_dim is not None and (self._vocabulary_axes(use) == (MODEL, STAGE) or not is_fused):
            return lax.with_sharding_constraint(x, jax.P(*[None] * use.vocabulary_dim, self._vocabulary_axes(use)))
        stays_sharded = (by_fsdp or by_model) and x.size >= _MANY_ELEMENTS
        return x if stays_sharded else lax.with_sharding_constraint(x, jax.P())
