"""The last pass, which adds sharding constraints and workarounds for the compiler to a replica's program.

It runs on the whole program, after differentiation, since the backward pass has matmuls and activations of its own.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend import core
from jax.sharding import Mesh

from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._analysis.kernel_calls import is_sharded_by_features
from jaxdist._analysis.token_dims import Tokens
from jaxdist._passes.activation_sharding import lookups_by_features, shard_by_examples, shard_by_tokens
from jaxdist._passes.dense_scatters import dense_scatters
from jaxdist._passes.precision import RemainingMatmuls
from jaxdist._passes.rewrite import Rule, rewrite
from jaxdist._passes.shard_maps import shard_map_rule
from jaxdist._passes.transposed_convolutions import crop_afterwards, swap_filter_gradients
from jaxdist._passes.wide_results import MANY_DEVICES, wide_sums_over_examples
from jaxdist._passes.workarounds import vmap_workarounds, workarounds
from jaxdist._plans.mesh import MODEL, SEQUENCE, devices_on


class Constraints(NamedTuple):
    """The settings of the pass.

    Attributes:
        is_manual: Whether the program runs in a `shard_map`, where the compiler has nothing to partition.
        is_vmapped: Whether a `vmap` over replicas runs it. That may itself be in a `shard_map`.
        replicas: How many replicas run it.
        row_axes: The mesh axes over which the rows of a microbatch are sharded.
        head_table_shapes: The `(vocabulary, features)` of each fused output head.
        shard_maps: The `shard_map` equations in the loss as it was written.
        half: The rule for mixed precision, if the trainer has one.
        gives_hints: Whether to say how the activations are sharded. The compiler may otherwise choose a slower way.
        is_for_accelerator: Whether to add the rewrites that gain only on an accelerator.
    """

    mesh: Mesh
    is_manual: bool
    is_vmapped: bool
    replicas: int
    row_axes: tuple[str, ...]
    tokens: Tokens
    head_table_shapes: Collection[tuple[int, ...]]
    shard_maps: Sequence[core.JaxprEqn]
    half: RemainingMatmuls | None
    gives_hints: bool
    is_for_accelerator: bool

    def apply(self, jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int, axis_env: Sequence[tuple[str, int]]) -> Jaxpr:
        """`batch` has the indices of the batch's leaves among the arguments, and `rows_dim` is their dim of rows."""
        rules = self._hints(jaxpr, batch, rows_dim) if self.gives_hints else []
        if self.is_for_accelerator:
            rules.append(dense_scatters(jaxpr))
        if self.half:
            rules.append(self.half)
        summing = devices_on((*self.row_axes, SEQUENCE), self.mesh.shape)
        # A CPU's collectives add in float32 anyway.
        if summing >= MANY_DEVICES and not self.is_manual and self.mesh.devices.flat[0].platform != "cpu":
            rules.append(wide_sums_over_examples(jaxpr, batch, rows_dim, summing))
        if not self.is_manual:
            rules += [
                shard_map_rule(jaxpr, self.shard_maps, self.mesh.shape, self.replicas),
                *workarounds(jaxpr, self.mesh, self.replicas),
            ]
        if self.is_vmapped:
            rules += vmap_workarounds()
        return rewrite(jaxpr, rules, axis_env)

    def _hints(self, jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int) -> list[Rule]:
        sizes, rules = self.mesh.shape, list[Rule]()
        by_features = [shape for shape in self.head_table_shapes if is_sharded_by_features(shape, sizes[MODEL])]
        if self.tokens.length:
            rules += [swap_filter_gradients, crop_afterwards]
            rules.append(shard_by_tokens(jaxpr, batch, rows_dim, self.tokens.dims, sizes[SEQUENCE]))
        if (devices := devices_on(self.row_axes, sizes)) > 1:
            rules.append(shard_by_examples(jaxpr, batch, rows_dim, self.row_axes, devices, by_features))
        if by_features:
            rules.append(lookups_by_features(by_features))
        return rules
