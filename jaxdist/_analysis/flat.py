"""`Flat`, the one form in which the library edits a program.

It is a jaxpr's list of equations with two indexes: which equation makes each variable, and which ones use it. Calls
can be inlined, equations replaced, and smaller programs taken out of it.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jaxdist._analysis.folding import can_fold, fold
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    as_function,
    body_of,
    has_effects,
    is_remat,
    operands_of,
    results_of,
    source_of,
    users_frame,
    variables_in,
    without_constants,
)


class Piece(NamedTuple):
    """A jaxpr taken out of a program. Its arguments stand for the variables of that program that it `takes`."""

    jaxpr: Jaxpr
    takes: list[core.Var]

    def __call__(self, values: Mapping[core.Var, Any]) -> list[jax.Array]:
        return as_function(self.jaxpr)(*(values[var] for var in self.takes))


class Flat:
    """An editable jaxpr.

    Attributes:
        constants: The values of the arrays that the jaxpr has captured.
        remats: For a variable that was computed under `jax.checkpoint` before that was inlined, the equations of those
            calls, from the outermost in. `piece` wraps the equations in them again.
    """

    def __init__(
        self,
        arguments: Sequence[core.Var],
        constants: Mapping[core.Var, Any],
        eqns: Sequence[Any],
        results: Sequence[Any],
    ) -> None:
        self.arguments, self.constants, self.results = list(arguments), dict(constants), list(results)
        self.remats: dict[core.Var, tuple[Any, ...]] = {}
        self.eqns = list(eqns)

    @classmethod
    def of(cls, closed: Jaxpr) -> Self:
        """The jaxpr without the equations that nothing needs."""
        jaxpr, constants = without_constants(closed)
        whole = new_jaxpr([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
        live, _ = dce_jaxpr(whole, [True] * len(jaxpr.outvars), instantiate=True)
        return cls(jaxpr.invars, dict(zip(jaxpr.constvars, constants, strict=True)), live.eqns, live.outvars)

    def copy(self) -> "Flat":
        new = Flat(self.arguments, self.constants, self.eqns, self.results)
        new.remats = dict(self.remats)
        return new

    def closed(self) -> Jaxpr:
        jaxpr = new_jaxpr(self.arguments, self.eqns, self.results, constants=list(self.constants))
        return core.ClosedJaxpr(jaxpr, list(self.constants.values()))

    # The equations and their indexes.

    @property
    def eqns(self) -> list[Any]:
        """The equations, in an order in which they can run."""
        return self.in_order(self._positions)

    @eqns.setter
    def eqns(self, eqns: Sequence[Any]) -> None:
        # Positions are tuples, so that an equation can go between two others without moving all those after it.
        self._positions: dict[Any, tuple[int, ...]] = {}
        self._makers: dict[core.Var, Any] = {}
        self._users: dict[core.Var, set[Any]] = collections.defaultdict(set)
        self._counter = itertools.count()
        for eqn in eqns:
            self.append(eqn)

    def append(self, eqn: Any, *, just_after: tuple[int, ...] = ()) -> None:
        """Adds an equation at the end, or just after a position and all that has been put there before."""
        self._positions[eqn] = *just_after, next(self._counter)
        self._makers.update(dict.fromkeys(eqn.outvars, eqn))
        for var in variables_in(eqn.invars):
            self._users[var].add(eqn)

    def __contains__(self, eqn: Any) -> bool:
        return eqn in self._positions

    def position(self, eqn: Any) -> tuple[int, ...]:
        return self._positions[eqn]

    def in_order(self, eqns: Iterable[Any]) -> list[Any]:
        return sorted(eqns, key=self._positions.__getitem__)

    def maker(self, atom: Any) -> Any:
        """The equation that computes `atom`, or None for an argument, a constant or a literal."""
        return self._makers.get(atom) if isinstance(atom, core.Var) else None

    def users(self, var: core.Var) -> list[Any]:
        return self.in_order(self._users.get(var, ()))

    # Questions.

    def equations_for(self, atoms: Iterable[Any], given: Container[core.Var] = ()) -> list[Any]:
        """The equations that compute `atoms`, in order. The search stops at the variables that are `given`."""
        found, pending = set[Any](), list(atoms)
        while pending:
            eqn = self.maker(atom := pending.pop())
            if eqn and atom not in given and eqn not in found:
                found.add(eqn)
                pending += eqn.invars
        return self.in_order(found)

    def needed_for(self, atoms: Sequence[Any], given: Container[core.Var] = ()) -> set[core.Var]:
        """The variables among `atoms`, and the operands of their `equations_for`."""
        return {*variables_in(atoms), *operands_of(self.equations_for(atoms, given))}

    def used_outside(self, eqns: Sequence[Any]) -> list[core.Var]:
        """The results of these equations that another equation takes, or that the program returns."""
        inside, returned = set(eqns), set(variables_in(self.results))
        return [var for var in results_of(eqns) if var in returned or not inside.issuperset(self._users.get(var, ()))]

    def effects(self) -> list[Any]:
        """The equations that are kept only for their effects, such as prints."""
        return [eqn for eqn in self.eqns if has_effects(eqn) and not self.used_outside([eqn])]

    def constant(self, atom: Any) -> np.ndarray | None:
        """The value of `atom`, if constant folding can find it."""
        if isinstance(atom, core.Literal) or atom in self.constants:
            value = atom.val if isinstance(atom, core.Literal) else self.constants[atom]
            return None if isinstance(value, jax.core.Tracer) else np.asarray(value)
        eqn = self.maker(atom)
        if eqn is None or not (can_fold(eqn) or eqn.primitive.name == "jit"):
            return None
        operands = []
        for operand in eqn.invars:
            if (value := self.constant(operand)) is None:
                return None
            operands.append(value)
        if can_fold(eqn):
            return fold(eqn, operands)
        body = Flat.of(body_of(eqn))
        body.constants |= zip(body.arguments, operands, strict=True)
        return body.constant(body.results[eqn.outvars.index(atom)])

    # Changes.

    def can_replace(self, eqns: Sequence[Any]) -> bool:
        """Whether `eqns` are all in the program, and no other equation has to run between two of them."""
        if not all(eqn in self for eqn in eqns):
            return False
        return set(results_of(self._caught_between(eqns))).isdisjoint(operands_of(eqns))

    def replace(self, eqns: Sequence[Any], *new: Any) -> None:
        """Puts the `new` equations where the last of the old ones was. Users of the old ones move after them."""
        last, moved = max(map(self.position, eqns)), self._caught_between(eqns)
        for eqn in eqns:
            del self._positions[eqn]
            for var in eqn.outvars:
                del self._makers[var]
            for var in variables_in(eqn.invars):
                self._users[var].discard(eqn)
        for eqn in *new, *moved:
            self.append(eqn, just_after=last)

    def _caught_between(self, eqns: Sequence[Any]) -> list[Any]:
        """The other equations that depend on these, but come before the last of them."""
        last, seen, pending = max(map(self.position, eqns)), set(eqns), results_of(eqns)
        while pending:
            for user in self._users.get(pending.pop(), ()):
                if user not in seen and self.position(user) < last:
                    seen.add(user)
                    pending += user.outvars
        return self.in_order(seen.difference(eqns))

    def inline(self, bodies: Mapping[Any, Jaxpr]) -> None:
        """Replaces each equation in `bodies` by the equations of its body."""
        if not bodies:
            return
        eqns: list[Any] = []
        new_names: dict[core.Var, Any] = {}
        for eqn in self.eqns:
            if eqn in bodies:
                inner, results = self._copy_of(bodies[eqn], eqn, renamed(eqn.invars, new_names))
                eqns += inner
                new_names |= zip(eqn.outvars, results, strict=True)
            else:
                eqns.append(with_operands_renamed(eqn, new_names))
        self.eqns, self.results = eqns, renamed(self.results, new_names)

    def inline_calls(self, is_wanted: Callable[[Any], Any]) -> None:
        """Inlines the calls that are wanted, including those that inlining brings to the top level."""
        while calls := list(filter(is_wanted, self.eqns)):
            self.inline({eqn: body_of(eqn) for eqn in calls})

    def _copy_of(self, closed: Jaxpr, call: Any, operands: list[Any]) -> tuple[list[Any], list[Any]]:
        """The equations and the results of a body with variables of their own, to stand for `call`."""
        body, constants = without_constants(closed)
        names = {var: core.Var(var.aval) for var in (*body.constvars, *results_of(body.eqns))}
        names |= zip(body.invars, operands, strict=True)
        self.constants |= zip(renamed(body.constvars, names), constants, strict=True)
        # A library's function is traced once for all its callers, so only the call knows the user's line.
        has_own_lines = any(map(users_frame, body.eqns[:1] + body.eqns[-1:])) or not users_frame(call)
        eqns = []
        for eqn in body.eqns:
            scopes = call.source_info.name_stack + eqn.source_info.name_stack
            source = (eqn if has_own_lines and source_of(eqn) else call).source_info.replace(name_stack=scopes)
            eqns.append(eqn.replace(renamed(eqn.invars, names), renamed(eqn.outvars, names), source_info=source))
        if remats := self.remats_around(call) + ((call,) if is_remat(call) else ()):
            self.remats |= dict.fromkeys(results_of(eqns), remats)
        return eqns, renamed(body.outvars, names)

    # Smaller programs.

    def piece(self, results: Sequence[Any], given: Container[core.Var] = (), effects: Collection[Any] = ()) -> Piece:
        """The program that computes `results` from the arguments and from what is `given`, and runs the `effects`."""
        needed = self.equations_for([*results, *operands_of(effects)], given)
        # An equation may be needed for one of its results although another is given.
        eqns = [
            eqn.replace(outvars=[core.Var(var.aval) if var in given else var for var in eqn.outvars])
            for eqn in self.in_order({*needed, *effects})
        ]
        return self.piece_of(eqns, results)

    def piece_of(self, eqns: Sequence[Any], results: Sequence[Any]) -> Piece:
        """These equations as a program. It takes only the variables that it reads."""
        whole = jaxpr_of(self._under_remats(eqns, results), results)
        jaxpr, is_read = dce_jaxpr(whole, [True] * len(results))
        return Piece(jaxpr, list(itertools.compress(whole.invars, is_read)))

    def remats_around(self, eqn: Any) -> tuple[Any, ...]:
        return next((self.remats[var] for var in eqn.outvars if var in self.remats), ())

    def _under_remats(self, eqns: Sequence[Any], results: Sequence[Any], depth: int = 0) -> list[Any]:
        """Wraps inlined equations in their `jax.checkpoint` again, so that no more residuals are saved than before."""
        regrouped: list[Any] = []
        used = set(variables_in(results))
        for remats, group in itertools.groupby(reversed(eqns), lambda eqn: self.remats_around(eqn)[depth : depth + 1]):
            inside = list(group)[::-1]
            for remat in remats:
                outputs = [var for var in results_of(inside) if var in used]
                body = jaxpr_of(self._under_remats(inside, outputs, depth + 1), outputs)
                params = remat.params | {"jaxpr": body, "prevent_cse": bool(np.any(remat.params["prevent_cse"]))}
                inside = [remat.replace(invars=body.invars, outvars=outputs, params=params, effects=body.effects)]
            regrouped += reversed(inside)
            used.update(operands_of(inside))
        return regrouped[::-1]


_DEBUG_INFO = core.DebugInfo("jaxdist", "the loss", None, None)


def new_jaxpr(
    arguments: Sequence[core.Var], eqns: Sequence[Any], results: Sequence[Any], constants: Sequence[core.Var] = ()
) -> core.Jaxpr:
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    return core.Jaxpr(list(constants), list(arguments), list(results), list(eqns), effects, _DEBUG_INFO)


def jaxpr_of(eqns: Sequence[Any], results: Sequence[Any]) -> core.Jaxpr:
    """The jaxpr of these equations. Its arguments are the variables that they take from elsewhere."""
    made = set(results_of(eqns))
    used = dict.fromkeys([*operands_of(eqns), *variables_in(results)])
    return new_jaxpr([var for var in used if var not in made], eqns, results)


def renamed(atoms: Sequence[Any], names: Mapping[core.Var, Any]) -> list[Any]:
    return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def with_operands_renamed(eqn: Any, names: Mapping[core.Var, Any]) -> Any:
    operands = renamed(eqn.invars, names)
    return eqn if all(map(operator.is_, operands, eqn.invars)) else eqn.replace(invars=operands)
