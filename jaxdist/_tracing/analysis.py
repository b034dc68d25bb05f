"""All that the trainer needs to know about a loss, read from its trace before anything is mapped or compiled."""

import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from chex import ArrayTree
from jax.extend import core
from jax.sharding import AbstractMesh

from jaxdist._common import flax_support
from jaxdist._common.loss import Keywords, LossFn, Max, Sum, call, kinds_of, named_results
from jaxdist._common.signatures import Signature
from jaxdist._common.trees import PyTree, floats, is_key, named_leaves, shapes_of, with_floats
from jaxdist._tracing import formulas
from jaxdist._tracing.dependence import CONSTANT, UNKNOWN, Dependence, Term
from jaxdist._tracing.divergence import depends_on, depends_on_collective, find_divergence
from jaxdist._tracing.flops import training_flops
from jaxdist._tracing.follow_examples import follow_examples
from jaxdist._tracing.jaxprs import Jaxpr, equations, shape_of
from jaxdist._tracing.lost_updates import lost_updates
from jaxdist._tracing.markers import Markers, choose_markers
from jaxdist._tracing.plan_dependence import (
    Fault,
    Finding,
    Merge,
    check_obstacle,
    check_result,
    check_wrapped,
    merge_of,
)
from jaxdist._tracing.primitives import Kind, describe
from jaxdist._tracing.rewrite import as_function
from jaxdist._tracing.unfused import UnfusedAttention, find_unfused_attention


class LossInputs(NamedTuple):
    """All that a loss is called with. The weights come first, so they are the first arguments of its jaxpr."""

    params: ArrayTree
    frozen: ArrayTree
    variables: ArrayTree
    key: Any
    batch: ArrayTree
    context: PyTree

    def with_rows(self, rows: int) -> "LossInputs":
        """The same, with the shapes of a batch of this length."""
        batch = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), shapes_of(self.batch))
        return self._replace(batch=batch)


class CutEffects(NamedTuple):
    """What cutting the batch into parts does to a loss."""

    findings: list[Finding]  # the results that it changes
    merges: dict[str, Merge]  # for each variable that the loss updates


class _Outputs(NamedTuple):
    results: dict[str, Any]  # "loss", "weight" and the metrics
    changes: dict[str, Any]  # the new values of variables


class _Trace(NamedTuple):
    jaxpr: Jaxpr
    outputs: _Outputs  # their shapes
    constant_weight: float | None

    def by_name(self, facts: list[Any]) -> _Outputs:
        """`facts`, one for each result of the jaxpr, under the names of those results."""
        supply = iter(facts)
        return _Outputs(*({name: next(supply) for name, _ in named_leaves(part)} for part in self.outputs))


class LossAnalysis:
    """One loss on microbatches of one shape. Each fact is worked out when it is first asked for.

    Attributes:
        inputs: The shapes that it is called with.
        jaxpr: Its forward pass, whose arguments are the arrays among the `LossInputs`.
        constant_weight: Its weight, if that is the same for every microbatch.
        kinds: For each of its results by name, whether it is a `Sum`, a `Max` or `Rows`. None is a mean.
        scalars: The names of those of its means that are not per example.
        changed_variables: The names of the variables that it updates.
    """

    def __init__(self, fn: LossFn, inputs: Signature, mesh: AbstractMesh, axis: str) -> None:
        """`inputs` describes the `LossInputs`, and `axis` is the axis of `mesh` that holds the replicas."""
        self._fn, self._mesh, self._axis = fn, mesh, axis
        self._signature, self.inputs = inputs, inputs.fill(inputs.shapes())
        self._rows = len(jax.tree.leaves(self.inputs.batch)[0])
        self._trace = self._traced(self._rows, mesh.shape[axis])
        self.jaxpr, self.constant_weight = self._trace.jaxpr, self._trace.constant_weight
        self._shapes = {name: x.shape for name, x in named_leaves(self._trace.outputs.results)}
        self.kinds = kinds_of(self._trace.outputs.results)
        self.scalars = [name for name, kind in self.kinds.items() if kind is None and not self._shapes[name]]
        self.changed_variables = frozenset(self._trace.outputs.changes)
        self._effects: dict[bool, CutEffects] = {}

    @functools.cached_property
    def equations(self) -> list[core.JaxprEqn]:
        return list(equations(self.jaxpr))

    @functools.cached_property
    def arguments(self) -> list[tuple[str, str]]:
        """For each argument of the jaxpr, its field of the `LossInputs` and its name within that."""
        return self._for_arguments(lambda field, name, index: (field, name))

    @functools.cached_property
    def shard_maps(self) -> list[core.JaxprEqn]:
        return [eqn for eqn in self.equations if describe(eqn).kind is Kind.SHARD_MAP]

    @functools.cached_property
    def output_tables(self) -> set[tuple[int, ...]]:
        """The shapes of the tables that it gives to `cross_entropy`."""
        return {shape_of(eqn.invars[1]) for eqn in self.equations if formulas.makes_logits(eqn)}

    @functools.cached_property
    def is_random(self) -> bool:
        return any(describe(eqn).kind is Kind.RANDOM for eqn in self.equations)

    @functools.cached_property
    def uses_collectives(self) -> frozenset[str]:
        """The names of the results and variables that a collective over the replicas has a part in."""
        flags = self._trace.by_name(depends_on_collective(self.jaxpr, self._axis))
        return frozenset(name for part in flags for name, flag in part.items() if flag)

    @functools.cached_property
    def lost_updates(self) -> list[str]:
        """The variables for which the loss computes a new value that it neither returns nor leaves in `variables`."""
        first = len(jax.tree.leaves((self.inputs.params, self.inputs.frozen)))
        names = {first + i: name for i, (name, _) in enumerate(named_leaves(self.inputs.variables))}
        lost = lost_updates(self.jaxpr, names) if names else set()
        return sorted(lost - self.changed_variables - flax_support.held_in("RngState", self.inputs.variables))

    @functools.cached_property
    def unfused_attention(self) -> list[UnfusedAttention]:
        return find_unfused_attention(self.jaxpr, len(jax.tree.leaves((self.inputs.params, self.inputs.frozen))))

    @functools.cached_property
    def flops(self) -> int:
        """Of one microbatch, forward and backward."""
        return training_flops(self.jaxpr, self._for_arguments(lambda field, name, index: field == "params"))

    @functools.cached_property
    def sums(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind is Sum]

    @functools.cached_property
    def random_sums(self) -> list[str]:
        is_random = self._trace.by_name(depends_on(self.jaxpr, list(map(is_key, self.jaxpr.in_avals)))).results
        return [name for name in self.sums if is_random[name]]

    @functools.cached_property
    def totals_by_example(self) -> frozenset[str]:
        """The sums and maxima whose first dim counts examples, and is not just as long by chance."""
        names = [name for name, kind in self.kinds.items() if kind in (Sum, Max)]
        suspects = [name for name in names if self._shapes[name][:1] == (self._rows,)]
        longer = self._marked_trace[1] if suspects else None
        shapes = {name: x.shape for name, x in named_leaves(longer.outputs.results)} if longer else self._shapes
        return frozenset(name for name in suspects if shapes[name][:1] != (self._rows,))

    def places_arrays(self, *, differentiated: bool) -> bool:
        """Whether the loss says where arrays live. A custom derivative may do so where the forward pass does not."""
        if any(describe(eqn).places_arrays for eqn in self.equations):
            return True
        if differentiated and any(eqn.primitive.name == "custom_vjp_call" for eqn in self.equations):
            return any(describe(eqn).places_arrays for eqn in equations(self._backward_pass))
        return False

    def cut_effects(self, *, only_replicas: bool) -> CutEffects:
        """What cutting the batch does. With `only_replicas`, each replica runs its part as a single microbatch."""
        if only_replicas not in self._effects:
            self._effects[only_replicas] = self._cut_effects(only_replicas)
        return self._effects[only_replicas]

    def _cut_effects(self, only_replicas: bool) -> CutEffects:
        results, changes = self._follow_examples(only_replicas)
        weight = results.pop("weight", CONSTANT)
        weighs_rows = bool(self._shapes.get("weight"))
        findings = [
            check_wrapped(name, x, kind, is_by_example=name in self.totals_by_example)
            if (kind := self.kinds[name])
            else check_result(name, x, weight, is_scalar=name in self.scalars, weighs_rows=weighs_rows)
            for name, x in sorted(results.items(), key=lambda item: item[0] != "loss")
        ]
        findings.append(check_obstacle("weight", weight))

        own = self._for_arguments(lambda field, name, index: field == "batch")
        differs = self._trace.by_name(find_divergence(self.jaxpr, own, self._axis).differs).changes
        merges = {}
        for name, new in changes.items():
            merge = merge_of(name, new, weight, differs=differs[name])
            merges[name] = merge or Merge.WEIGHTED_MEAN
            if merge is None:
                findings.append(check_obstacle(name, new) or Finding(name, Fault.NO_MERGE))
        return CutEffects([finding for finding in findings if finding], merges)

    def _follow_examples(self, only_replicas: bool) -> _Outputs:
        """How each output depends on the examples."""

        def argument(field: str, name: str, index: int) -> Dependence:
            if field == "batch":
                return Dependence(frozenset([Term(per_example=True)]), leaves=frozenset([index]), formula=index)
            return Dependence(frozenset([Term(variable=name)])) if field == "variables" else CONSTANT

        unknown = self._trace.by_name([UNKNOWN] * len(self.jaxpr.out_avals))
        markers, longer = self._marked_trace
        if longer is None:
            return unknown
        arguments = self._for_arguments(argument)
        found = longer.by_name(
            follow_examples(longer.jaxpr, arguments, markers, self._axis, axis_spans_batch=only_replicas)
        )
        return _Outputs(
            *({name: new.get(name, UNKNOWN) for name in old} for old, new in zip(unknown, found, strict=True))
        )

    @functools.cached_property
    def _marked_trace(self) -> tuple[Markers, _Trace | None]:
        """The loss on a prime multiple of the rows, which tells the dims and constants that count examples."""
        markers = choose_markers(self.jaxpr, [self._rows, *self._mesh.shape.values()], self._mesh.shape[self._axis])
        try:
            return markers, self._traced(self._rows * markers.rows, markers.replicas)
        except Exception:  # A loss that is written for one size of batch may fail on another in any way.
            return markers, None

    def _for_arguments(self, fact: Callable[[str, str, int], Any]) -> list[Any]:
        """`fact(field, leaf name, index in the field)` for each argument of the jaxpr."""

        def facts() -> Iterator[Any]:
            for field, tree in self.inputs._asdict().items():
                arrays = (name for name, x in named_leaves(tree) if isinstance(x, jax.ShapeDtypeStruct))
                yield from (fact(field, name, index) for index, name in enumerate(arrays))

        return list(facts())

    def _traced(self, rows: int, replicas: int) -> _Trace:
        signature, weights = Signature.of(self.inputs.with_rows(rows)), []

        def forward(*arrays: jax.Array) -> _Outputs:
            given = signature.fill(arrays)
            keywords = Keywords(given.key, given.variables, given.frozen, given.context)
            out, changes = call(self._fn, given.params, given.batch, keywords=keywords)
            results = named_results(out, rows)
            weights.append(rows if results["weight"] is None else results["weight"])
            return _Outputs(results, changes)

        with jax.sharding.use_abstract_mesh(self._mesh), formulas.reading():
            trace = jax.make_jaxpr(forward, axis_env=[(self._axis, replicas)], return_shape=True)
            jaxpr, outputs = trace(*signature.shapes())
        return _Trace(jaxpr, outputs, float(weights[0]) if isinstance(weights[0], numbers.Real) else None)

    @functools.cached_property
    def _backward_pass(self) -> Jaxpr:
        count = len(jax.tree.leaves(self.inputs.params))

        def backward(params: list[jax.Array], others: list[jax.Array]) -> Any:
            def loss(weights: list[jax.Array]) -> jax.Array:
                return self._trace.by_name(as_function(self.jaxpr)(*with_floats(params, weights), *others)).results[
                    "loss"
                ]

            value, pullback = jax.vjp(loss, floats(params))
            return pullback(value)

        shapes = self._signature.shapes()
        with jax.sharding.use_abstract_mesh(self._mesh):
            trace = jax.make_jaxpr(backward, axis_env=[(self._axis, self._mesh.shape[self._axis])])
            return trace(shapes[:count], shapes[count:])


class Analyses:
    """The analyses of one trainer's losses, each made once for a shape of its inputs."""

    def __init__(self, mesh: AbstractMesh, axis: str) -> None:
        self._mesh, self._axis = mesh, axis
        # A loss need not be hashable, so it is known by its id, which stays its own while its analysis holds it.
        self._known: dict[tuple[int, Signature], LossAnalysis] = {}

    def __call__(self, fn: LossFn, inputs: LossInputs) -> LossAnalysis:
        key = id(fn), Signature.of(inputs)
        if key not in self._known:
            self._known[key] = LossAnalysis(fn, key[1], self._mesh, self._axis)
        return self._known[key]
