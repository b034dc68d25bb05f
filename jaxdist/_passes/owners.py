"""The pass that has an optimizer's matrix work done once, and not by every device that needs its results.

Left alone, each replica repeats all of Muon's matmuls, and under `fsdp` the compiler shards each one and waits for an
all-reduce. Here each matrix gets an owner among the devices that share its gradient. The owner runs the optimizer's
own equations, so the numbers stay the same, and so does the state.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from jaxdist._analysis.dim_rules import Dim, DimGroups, Dims
from jaxdist._analysis.divergence import arrays_that_differ
from jaxdist._analysis.fingerprints import Fingerprints
from jaxdist._analysis.flat import Flat, jaxpr_of
from jaxdist._analysis.follow_dims import Follower
from jaxdist._analysis.jaxprs import Jaxpr, as_function, results_of, shape_of, variables_in
from jaxdist._analysis.matrix_work import cost_of, find_phases, is_movable
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import PyTree, with_leaves
from jaxdist._passes import owned_tasks
from jaxdist._passes.owned_tasks import DEALING_ORDER, Assignment, TaskKind
from jaxdist._plans.mesh import DATA
from jaxdist._plans.specs import AxesByDim, dims_of, spec_of


class Setting(NamedTuple):
    """What the pass needs to know about the arguments and the results of a program, in their order.

    Attributes:
        sizes: The axes whose devices may share the work, with their sizes.
        differs: For each argument, whether it can differ between the replicas.
        specs: How the arguments and then the results are sharded, or None where that is unknown. A wrong one costs
            traffic, but changes no number.
    """

    sizes: Mapping[str, int]
    differs: Sequence[bool]
    specs: Sequence[jax.P | None]


def with_owners(fn: Callable[..., PyTree], setting: Setting) -> Callable[..., PyTree]:
    """`fn`, with an owner for each of its large matrices. Tracers that it closes over must be alike on all replicas."""

    def run(*args: PyTree) -> PyTree:
        # Under `jit`, a chain without matrix work is put into the step as one equation.
        jaxpr, shapes = jax.make_jaxpr(jax.jit(fn), return_shape=True)(*args)
        has_work = cost_of(jaxpr.eqns).total >= owned_tasks.SMALLEST_TASK
        program = functools.partial(_run, jaxpr, setting) if has_work else as_function(jaxpr)
        return with_leaves(shapes, program(*jax.tree.leaves(args)))

    return run if setting.sizes else fn


def _run(jaxpr: Jaxpr, setting: Setting, *arguments: jax.Array) -> list[jax.Array]:
    return _Program(jaxpr, setting).run(arguments)


def _flattened(jaxpr: Jaxpr) -> Flat:
    flat = Flat.of(jaxpr)
    flat.inline_calls(lambda eqn: describe(eqn).is_plain_call and cost_of([eqn]).total)
    return flat


def _wraps_the_optimizer(eqn: Any) -> bool:
    """Whether `eqn` is a branch around many tasks, as for accumulation. One around a matrix's two sides is a task."""
    if describe(eqn).kind is not Kind.COND or eqn.params.get("branches_platforms") or not cost_of([eqn]).total:
        return False

    def has_many_tasks(branch: Jaxpr) -> bool:
        flat = _flattened(branch)
        return any(map(_wraps_the_optimizer, flat.eqns)) or sum(len(x.tasks) for x in find_phases(flat)) > 2

    return not is_movable(eqn) or any(map(has_many_tasks, eqn.params["branches"]))


class _Program:
    """Runs one jaxpr, a phase at a time."""

    def __init__(self, jaxpr: Jaxpr, setting: Setting) -> None:
        self._flat = flat = _flattened(jaxpr)
        self._sizes, self._wrappers = setting.sizes, set(filter(_wraps_the_optimizer, flat.eqns))
        self._phases = find_phases(flat, self._wrappers)
        self._differs = arrays_that_differ(flat.closed(), setting.differs, DATA)
        opaque = self._wrappers.union(*(task for phase in self._phases for task in phase.tasks))
        self._layouts = _Layouts(flat, opaque, setting)
        self._values: dict[core.Var, Any] = dict(flat.constants)
        self._fingerprints = Fingerprints()

    def run(self, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        self._values |= zip(self._flat.arguments, arguments, strict=True)
        for eqns, tasks in self._phases:
            for is_wrapper, group in itertools.groupby(eqns, self._wrappers.__contains__):
                (self._run_branches if is_wrapper else self._run_as_written)(list(group))
            for differs in False, True:
                self._run_tasks([task for task in tasks if self._any_differs(results_of(task)) == differs], differs)
        return list(map(self._read, self._flat.results))

    def _read(self, atom: Any) -> Any:
        return self._values[atom] if isinstance(atom, core.Var) else jnp.asarray(atom.val, atom.aval.dtype)

    def _any_differs(self, atoms: Sequence[Any]) -> bool:
        return not self._differs.isdisjoint(variables_in(atoms))

    def _sharing(self, differs: bool) -> dict[str, int]:
        """The axes that share work. Replicas that differ each need results of their own."""
        return {axis: size for axis, size in self._sizes.items() if not (differs and axis == DATA)}

    def _run_as_written(self, eqns: Sequence[Any]) -> None:
        piece = jaxpr_of(eqns, self._flat.used_outside(eqns))
        self._values |= zip(piece.outvars, as_function(piece)(*map(self._read, piece.invars)), strict=True)  # type: ignore[arg-type]

    def _run_branches(self, conds: Sequence[Any]) -> None:
        for cond in conds:
            index, *operands = cond.invars
            specs = [spec_of(self._layouts.of(atom)) for atom in (*operands, *cond.outvars)]
            differs = [self._any_differs([atom]) for atom in operands]
            setting = Setting(self._sharing(self._any_differs([index])), differs, specs)
            branches = [functools.partial(_run, branch, setting) for branch in cond.params["branches"]]
            scopes = source_info_util.current_name_stack() + cond.source_info.name_stack
            with source_info_util.user_context(cond.source_info.traceback, name_stack=scopes):
                results = lax.switch(self._read(index), branches, *map(self._read, operands))
            self._values |= zip(cond.outvars, results, strict=True)

    def _run_tasks(self, tasks: Sequence[Sequence[Any]], differs: bool) -> None:
        alike: dict[Hashable, list[core.Jaxpr]] = collections.defaultdict(list)
        for task in tasks:
            piece = jaxpr_of(task, self._flat.used_outside(task))
            layouts = tuple(tuple(self._layouts.of(var)) for var in (*piece.invars, *piece.outvars))
            alike[self._fingerprints.of_jaxpr(piece, derive=False), layouts].append(piece)
        groups = [(self._kind_of(pieces[0]), pieces) for pieces in alike.values() if pieces[0].invars]
        owned = [(kind, pieces) for kind, pieces in groups if kind.is_worth_sending]

        assignment = Assignment([(kind, len(pieces)) for kind, pieces in owned], self._sharing(differs))
        if assignment.is_faster:
            operands = [[list(map(self._read, piece.invars)) for piece in pieces] for _, pieces in owned]
            for (_, pieces), by_task in zip(owned, assignment.run(operands), strict=True):
                for piece, results in zip(pieces, by_task, strict=True):
                    self._values |= zip(piece.outvars, results, strict=True)  # type: ignore[arg-type]
        for piece in itertools.chain(*alike.values()):
            if piece.outvars[0] not in self._values:
                self._run_as_written(piece.eqns)

    def _kind_of(self, piece: core.Jaxpr) -> TaskKind:
        operands, results = (list(map(self._layouts.of, arrays)) for arrays in (piece.invars, piece.outvars))
        return TaskKind(core.ClosedJaxpr(piece, ()), operands, results).for_one_matrix().with_even_shards(self._sizes)


class _Layouts(Follower):
    """Guesses how the arrays around the tasks are sharded, from the arguments and results that they are tied to."""

    def __init__(self, flat: Flat, opaque: Collection[Any], setting: Setting) -> None:
        super().__init__(DimGroups(devices=1))
        self._opaque, self._sizes = opaque, setting.sizes
        self._dims = self.facts(flat.closed(), [Dims.of(var.aval) for var in flat.arguments])
        self._axes: dict[Dim, tuple[str, ...]] = {}
        for atom, spec in zip((*flat.arguments, *flat.results), setting.specs, strict=True):
            if spec is not None and isinstance(atom, core.Var):
                for dim, axes in zip(self._dims[atom].dims, dims_of(spec, len(shape_of(atom))), strict=True):
                    self._axes[dim.group] = self._axes.get(dim.group) or axes

    def equation(self, eqn: core.JaxprEqn, operands: list[Dims]) -> list[Dims]:
        return [Dims.of(var.aval) for var in eqn.outvars] if eqn in self._opaque else super().equation(eqn, operands)

    def of(self, atom: Any) -> AxesByDim:
        free = [axis for axis in reversed(DEALING_ORDER) if axis in self._sizes]
        found = []
        for dim in self._dims[atom].dims if isinstance(atom, core.Var) else ():
            found.append(tuple(axis for axis in free if axis in self._axes.get(dim.group, ())))
            free = [axis for axis in free if axis not in found[-1]]
        return found
