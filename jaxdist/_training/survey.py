"""What a loss function does, read from one trace of it before anything is mapped or compiled."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdist._checks import warn
from jaxdist._loss import Keywords, call, parts_of
from jaxdist._training.cutting import Cut
from jaxdist._training.state import TrainState
from jaxdist._trees import PyTree, is_inexact, named_leaves, shapes_of


class Survey(NamedTuple):
    weight: float | None  # of every microbatch, if that is known now
    changes: frozenset[str]  # the variables that it updates
    mixes: bool  # whether it names the `data` axis
    uses_mesh: bool  # whether it places arrays itself


def on_blank_batch(fn: Callable[..., Any], model: TrainState, batch: PyTree, rows: int, context: Any) -> Any:
    """Calls `fn` on a microbatch of zeros, for a trace."""
    blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), shapes_of(batch))
    return call(fn, model.params, blank, keywords=Keywords(model.key, model.variables, model.frozen, context))


def survey(fn: Callable[..., Any], model: TrainState, batch: PyTree, context: Any, cut: Cut) -> Survey:
    parts, changes = {}, {}

    def look(model: TrainState) -> Any:
        out, changed = on_blank_batch(fn, model, batch, cut.rows, context)
        parts.update(parts_of(out, cut.rows))
        changes.update({name: is_inexact(x) for name, x in changed.items()})
        return parts, changed

    jaxpr = jax.make_jaxpr(look, axis_env=[("data", cut.replicas)])(model)
    mixes = any(getattr(effect, "name", None) == "data" for effect in jaxpr.effects)
    if cut.is_padded:
        affected = [name for name, is_float in changes.items() if is_float] + ["a loss that mixes examples"] * mixes
        _check_padding(cut, [name for name, x in named_leaves(parts) if not jnp.ndim(x)], affected)
    weight = cut.rows if parts["weight"] is None else parts["weight"]
    return Survey(
        weight=max(0.0, float(weight)) if isinstance(weight, numbers.Real) and not cut.is_padded else None,
        changes=frozenset(changes),
        mixes=mixes,
        uses_mesh=not {"sharding_constraint", "shard_map"}.isdisjoint(_primitives(jaxpr.jaxpr)),
    )


def _check_padding(cut: Cut, scalars: list[str], affected: list[str]) -> None:
    problem = f"A batch of {cut.size} examples does not divide by {cut.describe()}"
    if scalars:
        raise ValueError(
            f"{problem}, and padding cannot be masked out of the scalar {' and '.join(map(repr, scalars))}. "
            f"Return the loss, its weight and every metric per example, or use a batch of {cut.pieces * cut.rows}."
        )
    if affected:
        warn(f"{problem}, so some are repeated as padding, and count twice in {affected[0]}. Drop the last batch.")


def _primitives(jaxpr: core.Jaxpr) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _primitives(inner)
