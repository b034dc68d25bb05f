"""Finds the matrix work in an optimizer's update: the matmuls and decompositions that belong to one matrix.

A *task* is a connected set of such operations, with all that lies between them. Muon has one for each weight, its
Newton-Schulz loop. Where tasks meet, as in a global norm or a collective, they end, and what follows is in the next
*phase*. So the tasks of one phase do not depend on each other, and any device can do any of them.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist._analysis import dim_rules
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import is_array_var, operands_of, results_of, shape_of, variables_in, with_inner
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.trees import is_key, nbytes

_DECOMPOSITION = 100  # An `eigh` of n x n takes as long as about this many times n**3 FLOPs of matmuls.
_WHILE_TRIPS = 10  # a guess
_FLOPS_PER_ENTRY = 16  # With fewer, a matmul is only a pass over memory, as an inner product is.


class Cost(NamedTuple):
    """The FLOPs of matmuls, which the compiler can shard, and of decompositions, which it repeats on every device."""

    matmuls: float = 0
    decompositions: float = 0

    @property
    def total(self) -> float:
        return self.matmuls + self.decompositions


def cost_of(eqns: Sequence[Any], repeats: float = 1) -> Cost:
    costs = list(map(_cost_of_equation, eqns))
    return Cost(repeats * sum(x.matmuls for x in costs), repeats * sum(x.decompositions for x in costs))


def _cost_of_equation(eqn: Any) -> Cost:
    primitive = describe(eqn)
    if primitive.flops:
        flops = primitive.flops(eqn)
        return Cost(flops if flops >= _FLOPS_PER_ENTRY * max(var.aval.size for var in eqn.invars) else 0)
    if primitive.dim_rule is dim_rules.each_matrix:
        return Cost(0, _DECOMPOSITION * eqn.invars[0].aval.size * min(shape_of(eqn.invars[0])[-2:]))
    repeats = (
        eqn.params["length"] if primitive.kind is Kind.SCAN else _WHILE_TRIPS if primitive.kind is Kind.WHILE else 1
    )
    bodies = (cost_of(body.eqns, repeats) for body in core.jaxprs_in_params(eqn.params))
    return max(bodies, key=lambda cost: cost.total, default=Cost())


def is_movable(eqn: Any) -> bool:
    """Whether `eqn` gives the same on any one device, and its operands and results can be sent there and back."""
    is_local = not any(x.effects or describe(x).collective or describe(x).places_arrays for x in with_inner(eqn))
    return is_local and all(is_array_var(var) and not is_key(var.aval) for var in (*eqn.invars, *eqn.outvars))


class Phase(NamedTuple):
    """Equations to run as they are, and then tasks that may run anywhere. Each task is a list of equations."""

    eqns: list[Any]
    tasks: list[list[Any]]


def find_phases(flat: Flat, fixed: Collection[Any] = ()) -> list[Phase]:
    """All the equations of `flat`, in phases. Those that are `fixed` are in no task."""
    eqns = flat.eqns
    heavy = {eqn for eqn in eqns if _cost_of_equation(eqn).total}
    leads_to_heavy = heavy | set(flat.equations_for(operands_of(heavy)))
    phase_of: dict[Any, int] = {}
    task_of: dict[Any, list[Any]] = {}
    last_effect = 0

    for eqn in eqns:
        makers = {var: maker for var in variables_in(eqn.invars) if (maker := flat.maker(var))}
        phase = max((phase_of[maker] for maker in makers.values()), default=0)
        phase = max(phase, last_effect) if eqn.effects else phase
        links = {var: task_of[x] for var, x in makers.items() if x in task_of and phase_of[x] == phase}
        linked = list({id(task): task for task in links.values()}.values())
        may_be_in_task = eqn in leads_to_heavy and eqn not in fixed and is_movable(eqn)
        joins_by_scalars = len(linked) > 1 and any(var.aval.size == 1 for var in links)  # type: ignore[attr-defined]
        if linked and (joins_by_scalars or not may_be_in_task):
            phase, linked = phase + 1, []
        if may_be_in_task and (linked or eqn in heavy):
            task, *others = sorted(linked, key=len, reverse=True) or [[]]
            joining = [*itertools.chain(*others), eqn]
            task += joining
            task_of |= dict.fromkeys(joining, task)
        phase_of[eqn] = phase
        last_effect = phase if eqn.effects else last_effect

    tasks = []
    for task in {id(task): task for task in task_of.values()}.values():
        # What comes after its last matmul, such as its term of a global norm, is left to the next phase.
        needed = heavy.intersection(task)
        needed.update(flat.equations_for(operands_of(needed), given=set(operands_of(task)) - set(results_of(task))))
        phase_of |= {eqn: phase_of[eqn] + 1 for eqn in task if eqn not in needed}
        tasks.append(list(needed))

    phases = [Phase([], []) for _ in range(max(phase_of.values(), default=0) + 1)]
    free = set(eqns).difference(heavy, fixed, *tasks)
    for task in tasks:
        phases[phase_of[task[0]]].tasks.append(_grown(flat, flat.in_order(task), free))
    in_tasks = {eqn for phase in phases for task in phase.tasks for eqn in task}
    for eqn in eqns:
        if eqn not in in_tasks:
            phases[phase_of[eqn]].eqns.append(eqn)
    return phases


def _grown(flat: Flat, task: list[Any], free: set[Any]) -> list[Any]:
    """`task` with the cheap equations around it that only it needs, such as reshapes and norms. They leave `free`."""
    returned = set(variables_in(flat.results))
    after = []
    for var in flat.used_outside(task):
        while len(users := flat.users(var)) == 1 and var not in returned and _is_plain_move(users[0], free):
            after.append(users[0])
            (var,) = users[0].outvars
    added = [*_preparation(flat, task, free, returned), *after]
    free.difference_update(added)
    return flat.in_order([*task, *added])


def _is_plain_move(eqn: Any, free: set[Any]) -> bool:
    return eqn in free and describe(eqn).is_move and eqn.outvars[0].aval.size == eqn.invars[0].aval.size


def _preparation(flat: Flat, task: list[Any], free: set[Any], returned: set[core.Var]) -> list[Any]:
    """Equations before the task that nothing else needs: as many of the last ones as make its operands smallest."""
    inside, operands = set(task), set(operands_of(task)) - set(results_of(task))
    pending = set(map(flat.maker, operands))
    taken: list[Any] = []
    best = (_array_bytes(operands), 0)
    while candidates := [eqn for eqn in pending if eqn in free]:
        eqn = max(candidates, key=flat.position)
        pending.remove(eqn)
        is_private = all(var not in returned and inside.issuperset(flat.users(var)) for var in eqn.outvars)
        if is_private and is_movable(eqn):
            inside.add(eqn)
            taken.append(eqn)
            operands = operands.difference(eqn.outvars).union(variables_in(eqn.invars))
            pending.update(map(flat.maker, variables_in(eqn.invars)))
            best = min(best, (_array_bytes(operands), -len(taken)))
    return taken[: -best[1]]


def _array_bytes(arrays: Collection[core.Var]) -> int:
    return sum(nbytes(var.aval) for var in arrays if shape_of(var))
