"""Analyses a chain's trace: which leaves it lets differ between replicas, and which work a step can then save."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import optax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jax.tree_util import GetAttrKey

from jaxdist._analysis.derivatives import nonlinear_before_sum
from jaxdist._analysis.divergence import find_divergence
from jaxdist._analysis.jaxprs import Jaxpr, communicates_over, equations, source_of, variables_in, with_inner
from jaxdist._common.signatures import Signature, is_array
from jaxdist._common.traits import replicas_may_differ, traits_of, walk
from jaxdist._common.trees import (
    PyTree,
    floats,
    is_inexact,
    named_leaves,
    path_name,
)
from jaxdist._plans.mesh import DATA
from jaxdist._training.chain import APPLY, apply_update
from jaxdist._training.inputs import UpdateKeywords
from jaxdist._training.state import TrainState, replica_shapes
from jaxdist._training.wrapped_chain import Chain
from jaxdist._transforms.average import ROUNDS, ROUNDS_AS_DRAWN
from jaxdist._transforms.sync import EXACT_MEAN, FIRST_MEAN


class ChainFacts(NamedTuple):
    """What the layout of the state and the step need to know about the chain.

    Attributes:
        per_replica: The names of the state's leaves that can come to differ between replicas.
        before_sync: An operation that is not linear in a replica's own gradient and comes before an exact sync, if any.
        has_constraints: Whether the chain has sharding constraints, for which the step must leave axes automatic.
        starts_with_mean: Whether nothing but an exact mean reads a replica's own gradient. The step may then take that
            mean itself.
        needs_only_drawn: Whether the gradients of the replicas that the next round leaves out change nothing after it.
    """

    per_replica: frozenset[str]
    before_sync: core.JaxprEqn | None = None
    has_constraints: bool = False
    starts_with_mean: bool = False
    needs_only_drawn: bool = False


def analyze_chain(
    tx: Chain, state: TrainState, replicas: int, shared: UpdateKeywords, own: UpdateKeywords
) -> ChainFacts:
    """Traces and analyses the chain. Call it under the plan's mesh, whose axes the chain's constraints may name.

    The step cannot reuse this trace. The trace decides the shapes of the state and how the step maps the chain, and
    it takes every weight to be unknown, where the step may have a constant.

    Args:
        state: The state, or its shapes.
        shared: The keywords of `tx.update` that are the same for all replicas.
        own: The other keywords, as one replica has them.

    Raises:
        ValueError: If the chain could deadlock, lets the replicas drift apart without saying so, or shards an array
            over them.
    """
    if replicas == 1:  # Nothing can differ or deadlock, and the chain runs under `vmap`, where constraints work.
        return ChainFacts(state.per_replica)
    model = replica_shapes(state)
    trained = {"params": model.params, "opt_state": model.opt_state}
    keywords = Signature.of((shared, own))

    def update(trained: dict[str, PyTree], grads: list[jax.Array], arrays: list[jax.Array]) -> dict[str, PyTree]:
        shared, own = keywords.fill(arrays)
        params, opt_state = apply_update(tx, trained["params"], trained["opt_state"], grads, shared | own)
        return {"params": params, "opt_state": opt_state}

    grads = floats(model.params)
    jaxpr = jax.make_jaxpr(update, axis_env=[(DATA, replicas)])(trained, grads, keywords.shapes())
    constraints = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "sharding_constraint"]
    for eqn in constraints:
        _refuse_data_axis(eqn)

    names = [name for name, _ in named_leaves(trained)]
    keyword_differs = [part is own for part in (shared, own) for x in jax.tree.leaves(part) if is_array(x)]
    per_replica = state.per_replica
    while True:  # What differs after one step may make more differ after the next.
        input_differs = [name in per_replica for name in names] + [True] * len(grads) + keyword_differs
        output_differs, deadlock = find_divergence(jaxpr, input_differs, DATA)
        if deadlock:
            raise ValueError(
                f"In the chain, {deadlock} Communicate before the condition, as in optax.chain(jaxdist.all_reduce(), "
                "optax.apply_if_finite(optimizer, 5)), or skip steps with jaxdist.loss_scaled, on which all agree."
            )
        reached = {name for name, differs in zip(names, output_differs, strict=True) if differs}
        if reached <= per_replica:
            break
        per_replica |= reached

    if drifting := sorted(name for name in per_replica if name.startswith("params")):
        _refuse_undeclared_drift(model.opt_state, drifting[0], replicas)
        per_replica |= {name for name, _ in named_leaves({"variables": model.variables})}
    is_gradient = [False] * len(names) + [True] * len(grads) + [False] * len(keyword_differs)
    before_sync = nonlinear_before_sum(jaxpr, is_gradient, DATA, EXACT_MEAN)
    new_params = [var for name, var in zip(names, jaxpr.jaxpr.outvars, strict=True) if name.startswith("params")]
    needs_only_drawn = _needs_only_drawn(jaxpr, model.opt_state, per_replica) and _round_overwrites(jaxpr, new_params)
    starts_with_mean = _starts_with_mean(jaxpr, is_gradient)
    return ChainFacts(per_replica, before_sync, bool(constraints), starts_with_mean, needs_only_drawn)


def _needs_only_drawn(jaxpr: Jaxpr, opt_state: optax.OptState, per_replica: Collection[str]) -> bool:
    """It is so if one link draws replicas, and no other keeps anything for each replica or communicates."""
    states = [
        (path, traits) for path, node in walk(opt_state, (GetAttrKey("opt_state"),)) if (traits := traits_of(node))
    ]
    drawing = [f"{path_name(path)}/" for path, traits in states if traits.drawn]
    if len(drawing) != 1 or sum(traits.replicas_differ for _, traits in states) > 1:
        return False
    keeps_more = any(name.startswith("opt_state") and not name.startswith(drawing[0]) for name in per_replica)
    needed = dce_jaxpr_consts(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))[0].eqns
    others = (inner for eqn in needed if ROUNDS not in str(eqn.source_info.name_stack) for inner in with_inner(eqn))
    return not keeps_more and not any(communicates_over(eqn, DATA) for eqn in others)


def _round_overwrites(jaxpr: Jaxpr, new_params: list[Any]) -> bool:
    """Whether every weight's update comes straight from a link that draws the replicas which its state announces."""
    from_round: set[core.Var] = set()
    for eqn in jaxpr.eqns:
        scope = str(eqn.source_info.name_stack)
        if ROUNDS_AS_DRAWN in scope or (APPLY in scope and not from_round.isdisjoint(variables_in(eqn.invars))):
            from_round.update(eqn.outvars)
    return from_round.issuperset(var for var in variables_in(new_params) if is_inexact(var.aval))


def _starts_with_mean(jaxpr: Jaxpr, is_gradient: list[bool]) -> bool:
    grads = set(itertools.compress(jaxpr.jaxpr.invars, is_gradient))
    readers = [eqn for eqn in jaxpr.eqns if not grads.isdisjoint(variables_in(eqn.invars))]
    is_kept = not grads.isdisjoint(variables_in(jaxpr.jaxpr.outvars))
    return bool(readers) and not is_kept and all(FIRST_MEAN in str(eqn.source_info.name_stack) for eqn in readers)


def _refuse_data_axis(constraint: core.JaxprEqn) -> None:
    spec = getattr(constraint.params["sharding"], "spec", ())
    if DATA in jax.tree.leaves(tuple(spec)):
        raise ValueError(
            f"The chain's sharding constraint {spec} at {source_of(constraint)} names the axis {DATA!r}, but each "
            "replica runs the chain on whole gradients of its own. Name 'fsdp' in its place. To split the optimizer's "
            "state over the devices that split the batch, use jaxdist.fully_sharded(shard='optimizer')."
        )


def _refuse_undeclared_drift(opt_state: optax.OptState, leaf: str, replicas: int) -> None:
    if not replicas_may_differ(opt_state):
        raise ValueError(
            f"The {replicas} replicas would drift apart: the update of {leaf} can differ between them. "
            "Synchronise with optax.chain(jaxdist.all_reduce(), optimizer). If they are meant to differ, "
            "put jaxdist.average_parameters() or jaxdist.no_sync() in the chain."
        )
