"""The first half of a step: each replica's gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._loss import Backward, Feed, Keywords, Tally, add, call, tally, updated, weighted
from jaxdist._pipeline.run import Gradient, Pipeline
from jaxdist._pipeline.schedule import Schedule
from jaxdist._pipeline.staged import Model, Parts, StagedLoss
from jaxdist._pipeline.stages import row
from jaxdist._plans.anchors import keep_batch_split
from jaxdist._plans.batches import batch_size
from jaxdist._plans.plan import Plan
from jaxdist._training.cutting import cut_batch
from jaxdist._training.precision import in_precision
from jaxdist._training.quirks import fit_for_compiler
from jaxdist._training.replicas import EACH, manual_axes_for_model, over_replicas
from jaxdist._training.state import TrainState, differs, one_replica
from jaxdist._training.survey import survey
from jaxdist._trees import PyTree, cast_like, floats, select, widen, with_floats, zeros_like


class Whole(NamedTuple):
    """Runs a loss in one piece. It stands in for a `Pipeline` where there are no stages."""

    loss: Callable[..., Any]

    def arrange(self, tree: PyTree) -> Parts:
        return Parts(tree, None)

    def evaluate(self, model: Model, feeds: Feed, context: Any) -> Tally:
        return self._run(model.params.shared, model, row(feeds, 0), context)[1][0]

    def differentiate(self, model: Model, feeds: Feed, context: Any, backward: Backward) -> Gradient:
        params, variables = model.params.shared, model.variables.shared
        value, pull, (seen, changes) = jax.vjp(
            lambda weights: self._run(with_floats(params, weights), model, row(feeds, 0), context),
            floats(params),
            has_aux=True,
        )
        cotangent, factor = backward.start(value, seen.weight)
        variables = select(seen.weight > 0, updated(variables, changes), variables)
        return Gradient(Parts(pull(cotangent)[0], []), factor, seen, Parts(variables, None))

    def _run(self, params: PyTree, model: Model, feed: Feed, context: Any) -> Any:
        keywords = Keywords(feed.key, model.variables.shared, model.frozen.shared, context)
        out, changes = call(self.loss, params, feed.batch, keywords=keywords)
        value, seen = tally(out, feed)
        return value, (seen, changes)


@dataclasses.dataclass
class Pass:
    """One pass of a loss over a global batch. Its results have a first dim of replicas."""

    loss: Callable[..., Any]
    plan: Plan
    accumulate: int
    precision: str | None
    state: TrainState
    batch: PyTree
    context: Any
    training: bool

    def __post_init__(self) -> None:
        plan, self.shapes = self.plan, one_replica(self.state)
        stages, shapes = plan.mesh.shape["stage"], self.shapes
        pipelined = stages > 1 and isinstance(self.loss, StagedLoss)
        self.cut = cut_batch(batch_size(self.batch), plan, self.accumulate, pipelined=pipelined, training=self.training)
        self.survey = survey(self.loss, shapes, self.batch, self.context, self.cut)
        self.manual = manual_axes_for_model(plan.mesh, self.survey.uses_mesh or (stages > 1 and not pipelined))
        self.runner: Whole | Pipeline = Whole(self.loss)
        if pipelined and isinstance(self.loss, StagedLoss):
            schedule = Schedule(plan.schedule, stages, self.cut.microbatches, plan.chunks)
            self.runner = Pipeline(self.loss, schedule, self.loss.depth(shapes.params, shapes.variables, shapes.frozen))

    def evaluate(self) -> Tally:
        def replica(model: Model, feeds: Feed) -> Tally:
            tallies = lax.map(lambda feeds: self.runner.evaluate(model, feeds, self.context), feeds)
            return jax.tree.map(lambda x: x.sum(0), tallies)

        return self._map(replica, EACH)

    def differentiate(self, scale: jax.Array | None, specs: list[jax.P]) -> tuple[list[jax.Array], Tally, PyTree]:
        """The gradients of `scale * loss` for `floats(params)`, sharded by `specs`; the tallies; the new variables."""

        def shard(grads: Parts) -> Parts:
            # Left alone, the compiler would keep whole gradients on every device.
            if self.manual or isinstance(self.runner, Pipeline):
                return grads
            return Parts(lax.with_sharding_constraint(grads.shared, specs), [])

        def replica(model: Model, feeds: Feed, scale: jax.Array | None) -> tuple[Parts, Tally, PyTree]:
            backward = Backward(scale, self.cut.pieces, self.survey.mixes)

            def one_round(carry: tuple[Parts, Parts], feeds: Feed) -> Any:
                new = self.runner.differentiate(model._replace(variables=carry[1]), feeds, self.context, backward)
                return (shard(add(carry[0], weighted(new.grads, new.factor))), new.variables), new.tally

            if self.cut.rounds == 1:
                grads, factor, seen, variables = self.runner.differentiate(model, row(feeds, 0), self.context, backward)
            else:
                zeros = Parts(*([jnp.zeros_like(widen(w)) for w in floats(part)] for part in model.params))
                (grads, variables), seen = lax.scan(one_round, (shard(zeros), model.variables), feeds)
                factor, seen = 1.0, jax.tree.map(lambda x: x.sum(0), seen)
            # In the plain case this factor is a constant 1, and the compiler drops the pass.
            grads = shard(weighted(grads, factor / jnp.where(seen.weight > 0, seen.weight, 1)))
            grads = cast_like(grads, Parts(*map(floats, model.params)))
            return grads, seen, variables.shared if self.survey.changes and isinstance(self.runner, Whole) else None

        grads, seen, variables = self._map(replica, (Parts(EACH, jax.P("data", "stage")), EACH, EACH), scale)
        grads = self._in_users_shapes(grads)
        return lax.with_sharding_constraint(grads, [jax.P("data", *spec) for spec in specs]), seen, variables

    def _map(self, replica: Callable[..., Any], out_specs: PyTree, *more: jax.Array | None) -> Any:
        state, flags = self.state, differs(self.state)
        parts, specs = zip(*(self._arrange(getattr(state, n), getattr(flags, n)) for n in Model._fields), strict=True)
        in_specs = Model(*specs), EACH, *(EACH for _ in more)
        replica = keep_batch_split(replica, self.cut.fsdp, lambda model, feeds, *_: feeds.batch, dim=2)
        replica = in_precision(replica, self.precision, self.plan.mesh.devices.flat[0].platform)
        if not self.manual:
            replica = fit_for_compiler(replica, self.cut.replicas, self.cut.fsdp)
        mapped = over_replicas(replica, self.plan.mesh, self.manual, in_specs, out_specs)
        return mapped(Model(*parts), self.cut.feeds(self.batch, jax.random.fold_in(state.key, state.step)), *more)

    def _arrange(self, tree: PyTree, flags: PyTree) -> tuple[Parts, Parts]:
        """`tree` as the runner wants it, and the specs of its parts."""
        if not any(jax.tree.leaves(flags)):
            return self.runner.arrange(tree), Parts(jax.P(), jax.P("stage"))
        stack = functools.partial(lax.broadcast, sizes=[self.cut.replicas])
        tree = jax.tree.map(lambda x, flag: x if flag else stack(x), tree, flags)
        return jax.vmap(self.runner.arrange, spmd_axis_name="data")(tree), Parts(EACH, jax.P("data", "stage"))

    def _in_users_shapes(self, grads: Parts) -> list[jax.Array]:
        params = self.shapes.params

        def arrange(weights: list[jax.Array]) -> Parts:
            return Parts(*map(floats, self.runner.arrange(with_floats(zeros_like(params), weights))))

        if isinstance(self.runner, Whole):
            return grads.shared
        return jax.vmap(jax.linear_transpose(arrange, floats(params)), spmd_axis_name="data")(grads)[0]
