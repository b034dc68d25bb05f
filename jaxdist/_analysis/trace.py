"""`Trace`, the jaxpr of the user's loss, with all that the trainer reads from it before anything is compiled.

The loss is traced once. The analyses and the passes then work on that jaxpr, without calling the loss again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jax.sharding import AbstractMesh

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.derivatives import rule_with_closure
from jaxdist._analysis.divergence import depends_on, depends_on_collective, draws_apart_from, find_divergence
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.float8 import Matmul
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    classic_rules,
    equations,
    shape_of,
    users_line,
    variables_in,
    with_axes,
)
from jaxdist._analysis.matmuls import Fusion, UnfusedAttention, find_unfused_attention, training_flops
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._analysis.variables import Merge, lost_updates, merges_of
from jaxdist._common import flax_support
from jaxdist._common.loss import kinds_of
from jaxdist._common.signatures import Signature, is_array
from jaxdist._common.trees import PyTree, floats, named_leaves, shapes_of, with_floats

T = TypeVar("T")


class LossInputs(NamedTuple):
    """All that a loss is called with. The weights come first, so they are the first arguments of its jaxpr.

    Attributes:
        meta: What a microbatch is told besides its rows, such as its random key.
    """

    params: ArrayTree
    frozen: ArrayTree
    variables: ArrayTree
    meta: Any
    batch: ArrayTree
    context: PyTree

    @property
    def rows(self) -> int:
        return len(jax.tree.leaves(self.batch)[0])

    @property
    def arrays(self) -> list[Any]:
        """The arguments of the loss's jaxpr. Leaves that are not arrays, as the context may have, are left out."""
        return list(filter(is_array, jax.tree.leaves(self)))

    @property
    def arguments(self) -> list[tuple[str, str]]:
        """For each of the `arrays`, the name of its field and its path within that field."""
        return [
            (field, name) for field, tree in self._asdict().items() for name, x in named_leaves(tree) if is_array(x)
        ]

    def with_rows(self, rows: int) -> "LossInputs":
        """These inputs, with the batch replaced by the shapes of one that has this many `rows`."""
        batch = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), shapes_of(self.batch))
        return self._replace(batch=batch)


class LossOutputs(NamedTuple):
    results: dict[str, Any]  # "loss", "weight" and the metrics
    changes: dict[str, Any]  # the new values of variables, by name

    def by_name(self, facts: Sequence[T]) -> "LossOutputs":
        """`facts`, one for each leaf, under the names of the leaves."""
        supply = iter(facts)
        return LossOutputs(*({name: next(supply) for name, _ in named_leaves(part)} for part in self))


# A loss in the form that the trainer runs. Its loss, its weight and its means are scalars.
MicrobatchLoss: TypeAlias = Callable[[LossInputs], LossOutputs]


class TraceContext(NamedTuple):
    """What a loss finds around it when it is traced.

    Attributes:
        axis: The name of the replicas' axis, and `replicas` its size if it is bound.
        precision: Enters the trainer's precision.
    """

    mesh: AbstractMesh
    axis: str
    replicas: int | None
    precision: Callable[[], contextlib.AbstractContextManager[Any]]

    def run(self, fn: Callable[[], T]) -> T:
        """`fn()`, which may trace the loss or any part of it."""
        with jax.sharding.use_abstract_mesh(self.mesh), self.precision(), kernel_calls.placeholders(), classic_rules():
            return with_axes([(self.axis, self.replicas)] if self.replicas else [], fn)


def traced(fn: MicrobatchLoss, inputs: LossInputs) -> tuple[Jaxpr, LossOutputs]:
    """The jaxpr of `fn`, whose arguments are the arrays of `inputs`, and the shapes of its outputs."""
    signature = Signature.of(inputs)
    return jax.make_jaxpr(lambda *arrays: fn(signature.fill(arrays)), return_shape=True)(*signature.shapes())


class Captured(NamedTuple):
    """An array that a loss has closed over, and the line that first uses it."""

    value: Any
    source: str


class Trace:
    """The trace of one loss on inputs of one shape. Each property is computed when it is first asked for.

    Attributes:
        inputs, outputs: The shapes of the loss's inputs and outputs.
        jaxpr: The forward pass.
        as_written: The forward pass before the fuse pass made its `fusions`.
        matmuls: Under float8, the type in which each matmul runs.
        kinds: For each of its results by name, whether it is a `Sum`, a `Max` or `Rows`. None is a mean.
    """

    def __init__(self, fn: MicrobatchLoss, inputs: LossInputs, setting: TraceContext) -> None:
        signature = Signature.of(inputs)
        self.fn, self.inputs, self.setting = fn, signature.fill(signature.shapes()), setting
        self.jaxpr, self.outputs = setting.run(lambda: traced(fn, self.inputs))
        self.kinds, self.arguments = kinds_of(self.outputs.results), self.inputs.arguments
        self.as_written, self.fusions = self.jaxpr, tuple[Fusion, ...]()
        self.matmuls = tuple[Matmul, ...]()

    def rewritten(self, jaxpr: Jaxpr, **findings: Any) -> "Trace":
        """A copy of the trace with this `jaxpr`, and new `fusions` or `matmuls`. Cached properties are not copied."""
        new = object.__new__(Trace)
        vars(new).update({name: x for name, x in vars(self).items() if name not in vars(Trace)})
        vars(new).update(jaxpr=jaxpr, **findings)
        return new

    def are(self, *fields: str) -> list[bool]:
        """For each argument of the jaxpr, whether it is in one of these fields of the inputs."""
        return [field in fields for field, _ in self.arguments]

    @property
    def weight_count(self) -> int:
        """How many of the jaxpr's first arguments are the model's weights, trained or frozen."""
        return sum(self.are("params", "frozen"))

    def position(self, result: str) -> int:
        return list(self.kinds).index(result)

    @functools.cached_property
    def constant_weight(self) -> float | None:
        """The loss's weight, if that is the same for every batch."""
        weight = self.jaxpr.jaxpr.outvars[self.position("weight")]
        return float(weight.val) if isinstance(weight, core.Literal) else None

    @functools.cached_property
    def equations(self) -> list[core.JaxprEqn]:
        return list(equations(self.jaxpr))

    @functools.cached_property
    def captured(self) -> list[Captured]:
        inner = (x for eqn in self.equations for x in eqn.params.values() if hasattr(x, "consts"))
        found: dict[int, tuple[Any, core.JaxprEqn]] = {}
        for closed in self.jaxpr, *inner:
            values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
            for eqn in reversed(closed.eqns) if values else ():
                found |= {id(values[var]): (values[var], eqn) for var in variables_in(eqn.invars) if var in values}
        return [Captured(value, users_line(eqn)) for value, eqn in found.values()]

    @functools.cached_property
    def shard_maps(self) -> list[core.JaxprEqn]:
        return [eqn for eqn in self.equations if describe(eqn).kind is Kind.SHARD_MAP]

    @functools.cached_property
    def head_table_shapes(self) -> set[tuple[int, ...]]:
        """The `(vocabulary, features)` of each output head that never materializes all its logits."""
        heads = filter(kernel_calls.makes_logits, self.equations)
        return {kernel_calls.vocabulary_and_features(eqn, list(map(shape_of, eqn.invars))) for eqn in heads}

    @functools.cached_property
    def is_random(self) -> bool:
        return any(describe(eqn).kind is Kind.RANDOM for eqn in self.equations)

    @functools.cached_property
    def draws_without_its_key(self) -> bool:
        """Whether the loss draws numbers that would be the same wherever it runs, as from a fixed key."""
        return self.is_random and bool(draws_apart_from(self.jaxpr, self.are("meta"), self.setting.axis))

    @functools.cached_property
    def uses_collectives(self) -> frozenset[str]:
        """The names of the results and variables that depend on a collective over the replicas."""
        if not self.setting.replicas:
            return frozenset()
        flags = self.outputs.by_name(depends_on_collective(self.jaxpr, self.setting.axis))
        return frozenset(name for part in flags for name, flag in part.items() if flag)

    @functools.cached_property
    def merges(self) -> dict[str, Merge]:
        """How the variables that the loss updates are merged, where replicas each have a loss of their own."""
        if not self.outputs.changes:
            return {}
        variables = [name if field == "variables" else None for field, name in self.arguments]
        updates = self.outputs.by_name(merges_of(self.jaxpr, variables)).changes
        divergence = find_divergence(self.jaxpr, self.are("batch"), self.setting.axis)
        differs = self.outputs.by_name(divergence.differs).changes
        # If the weight counts the tokens in `batch["mask"]`, a mean that also reads that mask is weighted by the
        # loss's weight. A mean that does not, such as a plain batch norm's, is weighted by the number of examples.
        leaves = ([x == leaf for x in self.arguments] for leaf in self.arguments if leaf[0] == "batch")
        readers = (self.outputs.by_name(depends_on(self.jaxpr, marked)) for marked in leaves)
        of_weight = [found.changes for found in readers if found.results["weight"]]

        def merge(name: str) -> Merge:
            own, kind = updates[name]
            if own == name and kind and not kind.is_mean and (differs[name] or self._counts_own_rows(name)):
                return kind
            return Merge.WEIGHTED_MEAN if of_weight and all(reads[name] for reads in of_weight) else Merge.MEAN

        return {name: merge(name) for name in updates}

    def _counts_own_rows(self, variable: str) -> bool:
        """Whether a constant in the update of `variable` follows from a replica's batch size, as in `seen += len(x)`.

        A trace does not say where a constant came from, so the loss is traced for other sizes and the updates compared.
        """

        def update(rows: int, replicas: int) -> str:
            inputs = self.inputs.with_rows(rows)._replace(meta=self.inputs.meta._replace(is_real=None))
            setting = self.setting._replace(replicas=replicas)
            jaxpr, _ = setting.run(lambda: traced(lambda x: self.fn(x).changes[variable], inputs))
            return str(dce_jaxpr_consts(jaxpr.jaxpr, [True])[0])

        rows, replicas = self.inputs.rows, self.setting.replicas
        counts_draws = variable in flax_support.held_in("RngState", self.inputs.variables)
        if replicas is None or counts_draws or variable in self.uses_collectives or self._counts_steps(variable):
            return False
        own = update(rows, replicas)
        try:
            return update(2 * rows, replicas) != own and update(rows, 2 * replicas) == own
        except Exception as error:
            raise ValueError(
                f"The loss updates the variable {variable!r} by a constant. Only another size of batch could tell "
                f"whether that counts the {rows} examples or the steps, but the loss fails on that. Let it take "
                "its sizes from the batch. To count steps, pass state.step as context= in place of the variable."
            ) from error

    def _counts_steps(self, variable: str) -> bool:
        """Whether its update adds 1, which cannot be the length of a batch of several rows."""
        flat = Flat.of(self.jaxpr)
        update = flat.maker(self.outputs.by_name(flat.results).changes[variable])
        is_addition = update is not None and describe(update).kind is Kind.ADD
        return is_addition and self.inputs.rows > 1 and any(np.all(flat.constant(x) == 1) for x in update.invars)

    @functools.cached_property
    def lost_updates(self) -> list[str]:
        """The variables for which the loss computes a new value that it neither returns nor leaves in `variables`."""
        names = {i: name for i, (field, name) in enumerate(self.arguments) if field == "variables"}
        lost = lost_updates(self.as_written, names) if names else set()
        return sorted(lost - self.outputs.changes.keys() - flax_support.held_in("RngState", self.inputs.variables))

    @functools.cached_property
    def unfused_attention(self) -> list[UnfusedAttention]:
        in_blocks = {x.source for x in self.fusions if x.how == "blocks"}
        return find_unfused_attention(self.jaxpr, self.weight_count, in_blocks)

    @functools.cached_property
    def flops(self) -> int:
        """The FLOPs of the forward and the backward pass."""
        return training_flops(self.jaxpr, self.are("params"))

    def all_equations(self, *, differentiated: bool) -> Iterable[core.JaxprEqn]:
        """The forward pass's equations, and the backward pass's too if a `custom_vjp` may add others there."""
        has_own_backward = any(eqn.primitive.name == "custom_vjp_call" for eqn in self.equations)
        return equations(self._both_passes) if differentiated and has_own_backward else self.equations

    def places_arrays(self, *, differentiated: bool) -> bool:
        """Whether the loss says where arrays live."""
        return any(describe(eqn).places_arrays for eqn in self.all_equations(differentiated=differentiated))

    @functools.cached_property
    def rule_with_closure(self) -> core.JaxprEqn | None:
        return self.setting.run(lambda: rule_with_closure(self.as_written))

    @functools.cached_property
    def sees_cotangents(self) -> bool:
        """Whether scaling the cotangents can matter: to a custom backward rule, or to a dtype with a narrow range."""
        dtypes = {getattr(var.aval, "dtype", np.bool) for eqn in self.equations for var in eqn.outvars}
        is_narrow = any(jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).nexp < 8 for dtype in dtypes)
        return is_narrow or any(x.primitive.name in ("custom_vjp_call", "custom_linear_solve") for x in self.equations)

    @functools.cached_property
    def _both_passes(self) -> Jaxpr:
        def both_passes(inputs: LossInputs) -> Any:
            def forward(weights: list[jax.Array]) -> tuple[jax.Array, LossOutputs]:
                outputs = self.fn(inputs._replace(params=with_floats(inputs.params, weights)))
                return outputs.results["loss"], outputs

            loss, pullback, outputs = jax.vjp(forward, floats(inputs.params), has_aux=True)
            return pullback(loss), outputs

        return self.setting.run(lambda: traced(both_passes, self.inputs)[0])
