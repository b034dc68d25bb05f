"""The passes in their order: fuse, precision, recompute, differentiate, constrain.

The first three change the forward pass. The last changes the whole program, since the backward pass has products and
activations of its own.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import Mesh

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.jaxprs import Jaxpr, as_function
from jaxdist._analysis.kernel_calls import is_split_by_features
from jaxdist._analysis.token_dims import Tokens
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._passes.activation_sharding import lookups_by_features, split_by_examples, split_by_tokens
from jaxdist._passes.checkpoints import Recompute, Repeats, with_checkpoints
from jaxdist._passes.fuse import Fuser
from jaxdist._passes.precision import HalfPrecision, round_products
from jaxdist._passes.recomputation import recompute_cheap_operations
from jaxdist._passes.rewrite import Rule, map_jaxprs, rewrite
from jaxdist._passes.shard_maps import shard_map_rule
from jaxdist._passes.workarounds import workarounds
from jaxdist._plans.mesh import MODEL, SEQUENCE, devices_on

Pass = Callable[[Jaxpr], Jaxpr]


def _on_open(fn: Callable[[core.Jaxpr], core.Jaxpr]) -> Pass:
    return lambda jaxpr: map_jaxprs(jaxpr, fn)


class Forward(NamedTuple):
    """The settings of the passes that come before differentiation.

    Attributes:
        fuses: Whether the loss has attention or logits of its own to fuse.
        opens_heads: Whether `cross_entropy` is to give the pass its formula, which then takes a product less.
        precision: The trainer's.
        waits: Whether the residuals wait in a pipeline's buffer, so that even in float32 few should be saved.
        recompute: What the memory limit asks for.
        saves_less: Whether to change what the backward pass saves at all. If not, the last pass rounds the products.
    """

    precision: str | None
    fuses: bool = False
    opens_heads: bool = False
    waits: bool = False
    recompute: Recompute = Recompute()
    saves_less: bool = True

    def passes(self, differentiated: Collection[int] = ()) -> list[Pass]:
        """`differentiated` has the positions of those results that are."""
        passes = self.before_recompute(differentiated)
        if not self.saves_less:
            return passes
        if self.recompute.repeats:
            passes.append(functools.partial(with_checkpoints, recompute=self.recompute, in_loop=self.waits))
        if (self.precision or self.waits) and self.recompute.repeats < Repeats.CHEAP:
            passes.append(_on_open(functools.partial(recompute_cheap_operations, in_loop=self.waits)))
        return passes

    def before_recompute(self, differentiated: Collection[int]) -> list[Pass]:
        passes: list[Pass] = []
        if self.fuses or self.opens_heads:
            passes.append(functools.partial(Fuser(True, self.precision), differentiated=differentiated))
        if self.precision and self.saves_less:
            passes.append(_on_open(functools.partial(round_products, dtype=jnp.dtype(self.precision))))
        return passes

    def fused(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` for a pass that is not differentiated, which needs only the first."""

        def run(*args: PyTree) -> PyTree:
            jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*args)
            return with_leaves(out, as_function(self.passes()[0](jaxpr))(*jax.tree.leaves(args)))

        return run if self.fuses else fn

    def vjp(self, fn: Callable[..., Any], *primals: PyTree, **options: Any) -> Any:
        """`jax.vjp` of `fn` as those passes leave it."""
        if not self.passes():
            return jax.vjp(fn, *primals, **options)
        with kernel_calls.fusing(is_on=self.opens_heads):
            jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*primals)
        for one_pass in self.passes(range(len(jax.tree.leaves(out[0] if options.get("has_aux") else out)))):
            jaxpr = one_pass(jaxpr)
        run = as_function(jaxpr)
        return jax.vjp(lambda *args: with_leaves(out, run(*jax.tree.leaves(args))), *primals, **options)


class Constraints(NamedTuple):
    """The settings of the last pass, which tells the compiler where the arrays of a replica's program live.

    Attributes:
        is_manual: Whether each device runs the program itself, which leaves nothing to tell.
        replicas: How many replicas run it.
        row_axes: The axes that share out the rows of a microbatch.
        output_tables, shard_maps: Those in the loss as it was written.
        gives_hints: Whether to say how the activations are split. The compiler may otherwise choose a slower way.
    """

    mesh: Mesh
    is_manual: bool
    replicas: int
    row_axes: tuple[str, ...]
    tokens: Tokens
    output_tables: Collection[tuple[int, ...]]
    shard_maps: Sequence[core.JaxprEqn]
    half: HalfPrecision | None
    gives_hints: bool

    def apply(self, jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int, axis_env: Sequence[tuple[str, int]]) -> Jaxpr:
        """`batch` has the indices of the batch's leaves among the arguments, and `rows_dim` is their dim of rows."""
        rules = self._hints(jaxpr, batch, rows_dim) if self.gives_hints else []
        if self.half:
            rules.append(self.half)
        if not self.is_manual:
            rules += [
                shard_map_rule(jaxpr, self.shard_maps, self.mesh.shape, self.replicas),
                *workarounds(jaxpr, self.mesh, self.replicas),
            ]
        return rewrite(jaxpr, rules, axis_env)

    def _hints(self, jaxpr: Jaxpr, batch: Sequence[int], rows_dim: int) -> list[Rule]:
        sizes, rules = self.mesh.shape, list[Rule]()
        by_features = [shape for shape in self.output_tables if is_split_by_features(shape, sizes[MODEL])]
        if self.tokens.length:
            rules.append(split_by_tokens(jaxpr, batch, rows_dim, self.tokens.dims, sizes[SEQUENCE]))
        if (devices := devices_on(self.row_axes, sizes)) > 1:
            rules.append(split_by_examples(jaxpr, batch, rows_dim, self.row_axes, devices, by_features))
        if by_features:
            rules.append(lookups_by_features(by_features))
        return rules
