"""Where the whole state lives: each leaf's spec, and whether it has a dim of replicas."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._common import flax_support
from jaxdist._common.loss import LossFn, declared
from jaxdist._common.signatures import Signature
from jaxdist._common.trees import is_inexact, named_leaves, shapes_of, with_leaves
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._pipeline.stages import assign_layers
from jaxdist._plans.layers import Padding
from jaxdist._plans.mesh import DATA, MODEL, STAGE
from jaxdist._plans.plan import tactics_of
from jaxdist._plans.specs import Placement, place, place_state, warn_of_unused_rules, warn_of_whole_leaves
from jaxdist._training.chain import chain_for, leaves_that_differ
from jaxdist._training.inputs import Inputs, Recipe
from jaxdist._training.optimizers import REPLICA_LOSS
from jaxdist._training.planning import Planner
from jaxdist._training.state import TrainState, replica_shapes, with_per_replica

# Every chain is taken to get these per replica, so that passing one of them later does not change the state's shapes.
_USUAL_KEYWORDS = {
    "batch_weight": jnp.float32,
    "compute_time": jnp.float32,
    "participating": jnp.bool_,
    REPLICA_LOSS: jnp.float32,
}


class Layout(NamedTuple):
    shardings: TrainState
    params: list[Placement]
    frozen: list[Placement]
    grad_specs: list[jax.P]


class Layouts:
    """Finds the layouts of one trainer. It remembers what took a trace, and so warns once for each model.

    `init` may lack what a layout needs: a batch, a context, or a keyword of the chain. Its layout is then provisional,
    and the first step moves the state if the final one differs.
    """

    def __init__(self, recipe: Recipe, planner: Planner) -> None:
        self._recipe, self._planner = recipe, planner
        self._tactics = tactics_of(recipe.plan)._replace(pad_layers=recipe.plan.pad_layers)
        self._placements: dict[Signature, list[list[Placement]]] = {}
        self._per_replica: dict[tuple[Signature, frozenset[str]], frozenset[str]] = {}

    def __call__(self, state: TrainState, inputs: Inputs, *, at_init: bool = False) -> Layout:
        model = replica_shapes(state)
        params, frozen = self._place(model, inputs, at_init)
        opt_state = place_state(self._tactics, model.opt_state, params)
        specs = [
            jax.P(),
            *(leaf.spec for leaf in params),
            *(leaf.spec for leaf in opt_state),
            *(jax.P() for _ in jax.tree.leaves(model.variables)),
            *(leaf.spec for leaf in frozen),
            jax.P(),
        ]
        per_replica = state.per_replica
        with contextlib.suppress(TypeError, KeyError) if at_init else contextlib.nullcontext():
            per_replica = self._leaves_that_differ(state, model, inputs)
        stacked = with_per_replica(with_leaves(model, specs), per_replica, lambda spec: jax.P(DATA, *spec))
        shardings = jax.tree.map(functools.partial(NamedSharding, self._recipe.plan.mesh), stacked)
        shardings = dataclasses.replace(shardings, padding=_padding(params=params, opt_state=opt_state, frozen=frozen))
        grads = [p.state_spec for p, x in zip(params, jax.tree.leaves(model.params), strict=True) if is_inexact(x)]
        return Layout(shardings, params, frozen, grads)

    def _place(self, model: TrainState, inputs: Inputs, at_init: bool) -> list[list[Placement]]:
        """The placements of the parameters and of the frozen weights."""
        trees, loss_fn = [model.params, model.frozen], self._recipe.loss_fn
        if (key := Signature.of(trees)) in self._placements:
            return self._placements[key]
        # Flax's context may have ended by the first step, so its rules are kept.
        logical_rules = (
            self._recipe.plan.logical_rules or flax_support.ambient_logical_rules() or self._tactics.logical_rules
        )
        tactics = self._tactics = self._tactics._replace(logical_rules=logical_rules)

        can_trace = not at_init or (inputs.batch is not None and not _needs_context(loss_fn))
        layers, stages = self._planner.layers(model, inputs if can_trace else None), tactics.sizes[STAGE]
        if layers and not layers.is_guess:
            assign_layers(layers.depth, stages, tactics.chunks if stages > 1 else 1)
        names = [name for field in ("params", "frozen") for name, _ in named_leaves({field: getattr(model, field)})]
        is_stack = [layers is not None and name in layers.stacks for name in names]

        def forward() -> Jaxpr:
            return self._planner.trace(model, inputs).jaxpr

        params, frozen = place(tactics, trees, forward if can_trace else None, is_stack)
        if at_init:
            warn_of_unused_rules(tactics, params + frozen)
        if can_trace or tactics.sizes[MODEL] == 1:
            warn_of_whole_leaves(tactics, params + frozen)
        if can_trace:
            self._placements[key] = [params, frozen]
        return [params, frozen]

    def _leaves_that_differ(self, state: TrainState, model: TrainState, inputs: Inputs) -> frozenset[str]:
        usual = {name: jax.ShapeDtypeStruct((), dtype) for name, dtype in _USUAL_KEYWORDS.items()}
        own = {name: x for name, x in usual.items() if name not in inputs.tx_args}
        own |= jax.tree.map(lambda x: x.update(shape=x.shape[1:]), shapes_of(inputs.per_replica))

        signature = Signature.of((model, inputs.tx_args, own))
        if (signature, state.per_replica) not in self._per_replica:
            tx = chain_for(self._recipe.tx, self._recipe.precision, model.params)
            found = leaves_that_differ(tx, state, self._tactics.sizes[DATA], inputs.tx_args, own)
            self._per_replica[signature, state.per_replica] = self._per_replica[signature, found] = found
        return self._per_replica[signature, state.per_replica]


def _padding(**fields: list[Placement]) -> Padding:
    padded = {f"{field}/{leaf.name}".rstrip("/"): leaf for field in fields for leaf in fields[field] if leaf.slots}
    return next((Padding(frozenset(padded), leaf.shape[0], leaf.slots or 0) for leaf in padded.values()), Padding())


def _needs_context(fn: LossFn) -> bool:
    parts = [(fn.first, 2), (fn.block, 2), (fn.last, 3)] if isinstance(fn, StagedLoss) else [(fn, 2)]
    return any(p.name == "context" and p.default is p.empty for part in parts for p in declared(*part))
