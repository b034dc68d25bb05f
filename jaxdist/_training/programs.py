"""Compiling a step once, and calling it cheaply."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxdist._plans.batches import put
from jaxdist._training import step as pure
from jaxdist._training.inputs import Call, fill
from jaxdist._training.layout import Layout, Layouts
from jaxdist._training.state import TrainState, merged, widened
from jaxdist._training.step import Metrics, Recipe
from jaxdist._trees import PyTree, shapes_of

IN_FLIGHT = 16  # host devices deadlock once about 64 programs are queued
_in_flight: collections.deque[jax.Array] = collections.deque()


class Program(NamedTuple):
    run: Any  # a jitted function of the state and the call's arrays
    inputs: list[NamedSharding]

    def __call__(self, state: TrainState, call: Call) -> Any:
        return self.run(state, [_deliver(x, sharding) for x, sharding in zip(call.arrays, self.inputs, strict=True)])


class Programs:
    """The compiled programs of one recipe."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.layouts = recipe, Layouts(recipe)
        self._steps: dict[Any, tuple[Program, Layout]] = {}
        self._evaluations: dict[Any, Program] = {}
        self._latest: tuple[Callable[[], Any], Any, Any] = lambda: None, None, None

    def step(self, state: TrainState, call: Call) -> tuple[TrainState, Metrics]:
        latest, signature, program = self._latest
        # What the last step returned needs none of the checks, whose cost grows with the leaves.
        if latest() is state and signature == call.signature:
            new, metrics = program(state, call)
        else:
            program, layout = self.prepare_step(state, call)
            settled = self._settle(state, layout.shardings)
            new, metrics = program(settled, call)
            # The original of a state that was moved is donated too, but only now that nothing can fail.
            for leaf in jax.tree.leaves(state) if settled is not state else ():
                if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                    leaf.delete()
        self._latest = weakref.ref(new), call.signature, program
        return new, _throttled(metrics)

    def lower(self, state: TrainState, call: Call) -> jax.stages.Lowered:
        program, layout = self.prepare_step(state, call)
        return program.run.lower(self._widened_shapes(state, layout), shapes_of(call.arrays))

    def evaluate(self, state: TrainState, call: Call) -> Metrics:
        if call.signature not in self._evaluations:
            self._evaluations[call.signature] = self._compile(functools.partial(pure.evaluate, self.recipe), call)
        return _throttled(self._evaluations[call.signature](state, call))

    def prepare_step(self, state: TrainState, call: Call) -> tuple[Program, Layout]:
        if (key := _key(state, call)) not in self._steps:
            layout = self.layouts(shapes_of(state), call)
            step = functools.partial(pure.step, self.recipe, layout.grad_specs)
            made = self._compile(step, call, layout.shardings), layout
            self._steps[key] = self._steps.setdefault(_key(self._widened_shapes(state, layout), call), made)
        return self._steps[key]

    def _compile(self, fn: Callable[..., Any], call: Call, shardings: TrainState | None = None) -> Program:
        """With `shardings`, `fn` is a step: it gets the state donated, and returns the next one."""
        mesh, signature = self.recipe.plan.mesh, call.signature
        inputs, whole = call.shardings(mesh), NamedSharding(mesh, jax.P())

        def program(state: TrainState, arrays: list[jax.Array]) -> Any:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return fn(state, fill(signature, arrays))

        outputs, donated = (whole, ()) if shardings is None else ((shardings, whole), (0,))
        run = jax.jit(program, in_shardings=(shardings, inputs), out_shardings=outputs, donate_argnums=donated)
        return Program(run, inputs)

    def _widened_shapes(self, state: TrainState, layout: Layout) -> TrainState:
        replicas = self.recipe.plan.mesh.shape["data"]
        return jax.eval_shape(lambda state: widened(state, layout.shardings.per_replica, replicas), shapes_of(state))

    def _settle(self, state: TrainState, shardings: TrainState) -> TrainState:
        """`state` in the step's layout, from which it is apart only if its own was provisional or it was edited."""
        if state.per_replica != shardings.per_replica:
            replicas = self.recipe.plan.mesh.shape["data"]
            return jax.jit(lambda s: widened(s, shardings.per_replica, replicas), out_shardings=shardings)(state)
        leaves, wanted = jax.tree.leaves(state), jax.tree.leaves(shardings)
        if isinstance(leaves[0], jax.core.Tracer) or [getattr(x, "sharding", None) for x in leaves] == wanted:
            return state
        return jax.tree.map(put, state, shardings)


@functools.partial(jax.jit, static_argnums=1)
def one_model(state: TrainState, field: str) -> PyTree:
    """A copy, so that it outlives the donation of `state`."""
    return jax.tree.map(jnp.copy, getattr(merged(state), field))


def _key(state: TrainState, call: Call) -> Any:
    if not isinstance(state, TrainState):
        raise TypeError(f"state is a {type(state).__name__}, but must be what trainer.init(params) or a step returned.")
    leaves, treedef = jax.tree.flatten(state)
    return treedef, tuple([getattr(x, "shape", ()) for x in leaves]), call.signature


def _deliver(x: Any, sharding: NamedSharding) -> Any:
    return x if getattr(x, "sharding", None) == sharding else put(x, sharding)


def _throttled(metrics: Metrics) -> Metrics:
    if not isinstance(metrics["loss"], jax.core.Tracer):
        _in_flight.append(metrics["loss"])
    if len(_in_flight) >= IN_FLIGHT and not (oldest := _in_flight.popleft()).is_deleted():
        oldest.block_until_ready()
    return metrics
