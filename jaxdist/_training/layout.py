"""Where the whole state lives."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxdist import _flax
from jaxdist._loss import declared
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._pipeline.stages import assign_layers
from jaxdist._plans.batches import batch_size
from jaxdist._plans.specs import Placement, place, state_specs, warn_of_unused_rules, warn_of_whole_leaves
from jaxdist._training.chain import chain_for, what_differs
from jaxdist._training.cutting import cut_batch
from jaxdist._training.inputs import Call
from jaxdist._training.state import TrainState, one_replica, restack
from jaxdist._training.step import Recipe
from jaxdist._training.survey import on_blank_batch
from jaxdist._trees import PyTree, is_inexact, shapes_of, with_leaves, zeros_like

# Assumed for every chain, so that passing one of them later does not change the state's shapes.
_USUAL = {"batch_weight": jnp.float32, "compute_time": jnp.float32, "participating": jnp.bool_}


class Layout(NamedTuple):
    shardings: TrainState
    params: list[Placement]
    frozen: list[Placement]
    grad_specs: list[jax.P]


class Layouts:
    """Finds a recipe's layouts. It remembers what took a trace, and warns once for each model."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._logical_rules: _flax.LogicalRules = recipe.plan.logical_rules
        self._placements: dict[Any, list[list[Placement]]] = {}
        self._differences: dict[Any, frozenset[str]] = {}

    def __call__(self, state: TrainState, call: Call, *, may_wait: bool = False) -> Layout:
        """The layout of `state` for `call`. With `may_wait`, whatever needs inputs that it lacks is provisional."""
        mesh, model = self.recipe.plan.mesh, one_replica(state)
        params, frozen = self._place(model, call, may_wait)
        specs = [
            jax.P(),
            *(leaf.spec for leaf in params),
            *state_specs(model.opt_state, params, mesh.shape),
            *(jax.P() for _ in jax.tree.leaves(model.variables)),
            *(leaf.spec for leaf in frozen),
            jax.P(),
        ]
        per_replica = self._what_differs(state, model, call, may_wait)
        stacked = restack(with_leaves(model, specs), per_replica, lambda spec: jax.P("data", *spec))
        grads = [p.state_spec for p, x in zip(params, jax.tree.leaves(model.params), strict=True) if is_inexact(x)]
        return Layout(jax.tree.map(functools.partial(NamedSharding, mesh), stacked), params, frozen, grads)

    def _place(self, model: TrainState, call: Call, may_wait: bool) -> list[list[Placement]]:
        trees = [model.params, model.frozen]
        if _signature(trees) in self._placements:
            return self._placements[_signature(trees)]
        # Flax's context may have ended by the first step.
        self._logical_rules = self.recipe.plan.logical_rules or _flax.ambient_logical_rules() or self._logical_rules
        loss_fn, plan = self.recipe.loss_fn, dataclasses.replace(self.recipe.plan, logical_rules=self._logical_rules)
        sizes, blocks = plan.mesh.shape, None
        if isinstance(loss_fn, StagedLoss):
            blocks, depth = loss_fn.blocks, loss_fn.depth(model.params, model.variables, model.frozen)
            if sizes["stage"] > 1:
                assign_layers(depth, sizes["stage"], plan.chunks)

        def forward(params: PyTree, frozen: PyTree) -> Any:
            inputs, (variables, key) = call.blank(), zeros_like((model.variables, model.key))
            cut = cut_batch(batch_size(inputs.batch), plan, self.recipe.accumulate, pipelined=False, training=True)
            own = dataclasses.replace(model, params=params, frozen=frozen, variables=variables, key=key)
            return on_blank_batch(loss_fn, own, inputs.batch, cut.rows, inputs.context)[0]

        # `init` is never given a context, and need not be given a batch.
        can_trace = not may_wait or (call.has_batch and not _takes_context(loss_fn))
        with jax.sharding.use_abstract_mesh(plan.mesh.abstract_mesh):
            params, frozen = place(plan, trees, forward if can_trace else None, blocks)
        if may_wait:
            warn_of_unused_rules(plan, params + frozen)
        if can_trace or sizes["model"] == 1:
            warn_of_whole_leaves(plan, params + frozen)
        if can_trace:
            self._placements[_signature(trees)] = [params, frozen]
        return [params, frozen]

    def _what_differs(self, state: TrainState, model: TrainState, call: Call, may_wait: bool) -> frozenset[str]:
        options = Call.of(call.inputs._replace(batch=None, context=None))
        key = _signature(model), options.signature
        if (key, state.per_replica) in self._differences:
            return self._differences[key, state.per_replica]
        tx = chain_for(self.recipe.tx, self.recipe.precision, model.params)
        found = state.per_replica

        def trace() -> None:
            nonlocal found
            _, _, shared, each = options.blank()
            usual = {name: jnp.ones((), dtype) for name, dtype in _USUAL.items() if name not in shared}
            each = usual | jax.tree.map(lambda x: x[0], each)
            found = what_differs(tx, zeros_like(state), self.recipe.plan.mesh.shape["data"], shared, each)

        try:
            jax.eval_shape(trace)
        except (TypeError, KeyError):
            if not may_wait:  # else the chain may need a keyword that only the first step will bring
                raise
        else:
            self._differences[key, state.per_replica] = self._differences[key, found] = found
        return found


def _takes_context(fn: Any) -> bool:
    parts = [(fn.first, 2), (fn.block, 2), (fn.last, 3)] if isinstance(fn, StagedLoss) else [(fn, 2)]
    return any(p.name == "context" and p.default is p.empty for part in parts for p in declared(*part))


def _signature(tree: PyTree) -> Any:
    leaves, treedef = jax.tree.flatten(shapes_of(tree))
    return treedef, tuple(leaves)
