"""A jaxpr as a list of equations that can be opened up, and from which smaller programs can be taken."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters.partial_eval import dce_jaxpr

from jaxdist._analysis.examples import body_of
from jaxdist._analysis.jaxprs import (
    Jaxpr,
    as_function,
    has_effects,
    scan_operands,
    shape_of,
    source_of,
    users_frame,
    variables_in,
    without_constants,
)
from jaxdist._passes.rewrite import equation_for


class Piece(NamedTuple):
    """A jaxpr whose arguments stand for these variables of the program that it was taken from."""

    jaxpr: Jaxpr
    takes: list[core.Var]

    def __call__(self, values: Mapping[core.Var, Any]) -> list[jax.Array]:
        return as_function(self.jaxpr)(*(values[var] for var in self.takes))


@dataclasses.dataclass
class Flat:
    """A program.

    Attributes:
        constants: The values of the arrays that it has captured.
        checkpoints: For a variable that was under a `jax.checkpoint` before that was opened, its equation.
    """

    arguments: list[core.Var]
    constants: dict[core.Var, Any]
    eqns: list[Any]
    results: list[Any]
    debug_info: Any
    checkpoints: dict[core.Var, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, closed: Jaxpr) -> "Flat":
        """`closed` without the equations that nothing needs."""
        jaxpr, constants = without_constants(closed)
        debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        flat = cls(list(jaxpr.invars), dict(zip(jaxpr.constvars, constants, strict=True)), [], [], debug_info)
        whole = flat._jaxpr([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
        live, _ = dce_jaxpr(whole, [True] * len(jaxpr.outvars), instantiate=True)
        return dataclasses.replace(flat, eqns=list(live.eqns), results=list(live.outvars))

    def open(self, bodies: Mapping[int, Jaxpr]) -> None:
        """Puts the equations of `bodies[id(eqn)]` in the place of each equation that has one."""
        eqns: list[Any] = []
        outside: dict[core.Var, Any] = {}
        for eqn in self.eqns:
            operands = _renamed(eqn.invars, outside)
            if id(eqn) not in bodies:
                eqns.append(eqn if all(map(operator.is_, operands, eqn.invars)) else eqn.replace(invars=operands))
                continue
            body, constants = without_constants(bodies[id(eqn)])
            made = [var for inner in body.eqns for var in inner.outvars]
            inside = {var: core.Var(var.aval) for var in (*body.constvars, *made)}
            inside |= zip(body.invars, operands, strict=True)
            self.constants |= zip(_renamed(body.constvars, inside), constants, strict=True)
            has_own_lines = any(map(users_frame, body.eqns[:1] + body.eqns[-1:])) or not users_frame(eqn)
            for inner in body.eqns:
                scopes = eqn.source_info.name_stack + inner.source_info.name_stack
                source = (inner if has_own_lines and source_of(inner) else eqn).source_info.replace(name_stack=scopes)
                atoms = {"invars": _renamed(inner.invars, inside), "outvars": _renamed(inner.outvars, inside)}
                eqns.append(inner.replace(**atoms, source_info=source))
            checkpoint = eqn if "prevent_cse" in eqn.params else self._checkpoint_of(eqn)
            self.checkpoints |= dict.fromkeys(_renamed(made, inside), checkpoint)
            outside |= zip(eqn.outvars, _renamed(body.outvars, inside), strict=True)
        self.eqns, self.results = eqns, _renamed(self.results, outside)

    def open_all(self, is_wanted: Callable[[Any], bool]) -> None:
        """Opens these calls, and such calls as they hold."""
        while calls := list(filter(is_wanted, self.eqns)):
            self.open({id(eqn): body_of(eqn) for eqn in calls})

    def needed_for(self, atoms: Sequence[Any], given: Container[core.Var] = ()) -> set[core.Var]:
        """The variables from which `atoms` are computed, and these themselves, back to those that are `given`."""
        needed = set(variables_in(atoms))
        for eqn in reversed(self.eqns):
            if any(var in needed and var not in given for var in eqn.outvars):
                needed.update(variables_in(eqn.invars))
        return needed

    def piece(self, results: Sequence[Any], given: Container[core.Var] = (), effects: Sequence[Any] = ()) -> Piece:
        """The program that computes `results` from the arguments and from what is `given`, and runs the `effects`."""
        needed = self.needed_for([*results, *(atom for eqn in effects for atom in eqn.invars)], given)
        eqns = [
            eqn.replace(outvars=[core.Var(var.aval) if var in given else var for var in eqn.outvars])
            for eqn in self.eqns
            if any(var in needed and var not in given for var in eqn.outvars) or any(eqn is x for x in effects)
        ]
        eqns = self._with_checkpoints(eqns, results)
        takes = _free_variables(eqns, results)
        jaxpr, is_taken = dce_jaxpr(self._jaxpr(takes, eqns, results), [True] * len(results))
        return Piece(jaxpr, list(itertools.compress(takes, is_taken)))

    def closed(self) -> Jaxpr:
        jaxpr = self._jaxpr(self.arguments, self.eqns, self.results)
        with_constants = core.Jaxpr(
            list(self.constants), jaxpr.invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, self.debug_info
        )
        return core.ClosedJaxpr(with_constants, list(self.constants.values()))

    def results_of(self, eqns: Sequence[Any]) -> list[core.Var]:
        """What these equations give to all the others."""
        own = set(map(id, eqns))
        used = set(variables_in([*self.results, *(x for eqn in self.eqns if id(eqn) not in own for x in eqn.invars)]))
        return [var for eqn in eqns for var in eqn.outvars if var in used]

    def can_replace(self, eqns: Sequence[Any]) -> bool:
        """Whether they are all here, and can run as one: no other equation comes both after and before them."""
        before, after = self._around(eqns)
        made_after = {var for eqn in after for var in eqn.outvars}
        is_whole = len(before) + len(after) + len(eqns) == len(self.eqns)
        return is_whole and made_after.isdisjoint(variables_in([x for eqn in eqns for x in eqn.invars]))

    def replace(self, eqns: Sequence[Any], *new: Any) -> None:
        before, after = self._around(eqns)
        self.eqns = [*before, *new, *after]

    def _around(self, eqns: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The other equations, as those that can run before these and those that cannot. Few change their order."""
        own, follows = set(map(id, eqns)), {var for eqn in eqns for var in eqn.outvars}
        last = max((i for i, eqn in enumerate(self.eqns) if id(eqn) in own), default=0)
        before, after = list[Any](), list[Any]()
        for eqn in (eqn for eqn in self.eqns[:last] if id(eqn) not in own):
            is_after = not follows.isdisjoint(variables_in(eqn.invars))
            (after if is_after else before).append(eqn)
            follows.update(eqn.outvars if is_after else ())
        return before, after + self.eqns[last + 1 :]

    def effects(self) -> list[Any]:
        """The equations that are there for what they do, as a print is, and not for their results."""
        used = set(variables_in([*self.results, *(atom for eqn in self.eqns for atom in eqn.invars)]))
        return [eqn for eqn in self.eqns if has_effects(eqn) and used.isdisjoint(eqn.outvars)]

    def _checkpoint_of(self, eqn: Any) -> Any:
        return next((self.checkpoints[var] for var in eqn.outvars if var in self.checkpoints), None)

    def _with_checkpoints(self, eqns: list[Any], results: Sequence[Any]) -> list[Any]:
        """Puts what is left of each checkpoint under one again, so that it saves no more than the user meant it to."""
        regrouped: list[Any] = []
        used = set(variables_in(results))
        for checkpoint, group in itertools.groupby(reversed(eqns), self._checkpoint_of):
            inside = list(group)[::-1]
            if checkpoint is not None:
                gives = [var for eqn in inside for var in eqn.outvars if var in used]
                body = self._jaxpr(_free_variables(inside, gives), inside, gives)
                params = checkpoint.params | {
                    "jaxpr": body,
                    "prevent_cse": bool(np.any(checkpoint.params["prevent_cse"])),
                }
                inside = [checkpoint.replace(invars=body.invars, outvars=gives, params=params, effects=body.effects)]
            regrouped += reversed(inside)
            used.update(variables_in([atom for eqn in inside for atom in eqn.invars]))
        return regrouped[::-1]

    def _jaxpr(self, arguments: Sequence[core.Var], eqns: Sequence[Any], results: Sequence[Any]) -> core.Jaxpr:
        effects = frozenset().union(*(eqn.effects for eqn in eqns))
        return core.Jaxpr((), list(arguments), list(results), list(eqns), effects, self.debug_info)


def _renamed(atoms: Sequence[Any], names: Mapping[core.Var, Any]) -> list[Any]:
    return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def _free_variables(eqns: Sequence[Any], results: Sequence[Any]) -> list[core.Var]:
    made = {var for eqn in eqns for var in eqn.outvars}
    used = variables_in([*(atom for eqn in eqns for atom in eqn.invars), *results])
    return [var for var in dict.fromkeys(used) if var not in made]


def call_for(fn: Callable[..., Any], operands: Sequence[Any], results: Sequence[core.Var], beside: Any) -> Any:
    """One equation that calls `fn`, and gives these variables. It has the source line of the equation `beside`."""

    def fused(*arrays: jax.Array) -> Any:
        return [lax.convert_element_type(x, var.aval.dtype) for x, var in zip(fn(*arrays), results, strict=True)]  # type: ignore[attr-defined]

    with source_info_util.user_context(beside.source_info.traceback):  # Errors then name the user's line.
        return equation_for(jax.jit(fused), operands, beside).replace(outvars=list(results))


def unrolled(scan: Any) -> Jaxpr:
    """A scan with its turns written out."""
    length, turn = scan.params["length"], as_function(scan.params["jaxpr"])

    def run(*operands: jax.Array) -> list[jax.Array]:
        constants, carry, scanned = scan_operands(scan, list(operands))
        slices, collected = [jnp.unstack(x) for x in scanned], {}
        for index in range(length)[:: -1 if scan.params["reverse"] else 1]:
            results = turn(*constants, *carry, *(x[index] for x in slices))
            carry, collected[index] = results[: len(carry)], results[len(carry) :]
        return carry + [jnp.stack(ys) for ys in zip(*(collected[index] for index in range(length)), strict=True)]

    return jax.make_jaxpr(run)(*(var.aval for var in scan.invars))


# All that `jax.numpy` does to a constant index before it gathers with it.
_ON_INDICES: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "lt": lambda x, y: x < y,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": lambda x, new_dtype, **_: x.astype(new_dtype),
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(new_sizes),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [dim for dim in range(len(shape)) if dim not in broadcast_dimensions]), shape
    ),
}


def gather_by_row(flat: Flat, gather: Any) -> Jaxpr | None:
    """`logits[arange(n), labels]` as the batched gather that it is, in which no index names a row.

    Returns None if none of the indices merely counts along a dim.
    """
    numbers, makers = gather.params["dimension_numbers"], {var: eqn for eqn in flat.eqns for var in eqn.outvars}

    def constant(atom: Any) -> np.ndarray | None:
        if isinstance(atom, core.Literal) or atom in flat.constants:
            value = atom.val if isinstance(atom, core.Literal) else flat.constants[atom]
            return None if isinstance(value, jax.core.Tracer) else np.asarray(value)
        if atom not in makers or makers[atom].primitive.name not in _ON_INDICES:
            return None
        eqn, operands = makers[atom], list(map(constant, makers[atom].invars))
        return None if any(x is None for x in operands) else _ON_INDICES[eqn.primitive.name](*operands, **eqn.params)

    operand_shape, (*index_shape, columns) = map(shape_of, gather.invars)
    joined = makers.get(next(iter(variables_in(gather.invars[1:])), None))
    has_columns = joined and joined.primitive.name == "concatenate" and joined.params["dimension"] == len(index_shape)
    if not joined or not has_columns or len(joined.invars) != columns:
        return None

    paired: dict[int, int] = {}  # for a dim of the operand, the dim of the indices along which its index counts
    for column, dim in zip(joined.invars, numbers.start_index_map, strict=True):
        values = constant(column) if dim in numbers.collapsed_slice_dims else None
        if values is None or len(paired) == columns - 1:  # A gather needs at least one index.
            continue
        for index_dim, positions in enumerate(np.indices((*index_shape, 1))[:-1]):
            is_free = index_dim not in (*paired.values(), *numbers.start_indices_batching_dims)
            if is_free and index_shape[index_dim] == operand_shape[dim] and np.array_equal(values, positions):
                paired[dim] = index_dim
    if not paired:
        return None

    batching = sorted(
        [*zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True), *paired.items()]
    )
    batched = numbers._replace(
        collapsed_slice_dims=tuple(dim for dim in numbers.collapsed_slice_dims if dim not in paired),
        start_index_map=tuple(dim for dim in numbers.start_index_map if dim not in paired),
        operand_batching_dims=tuple(dim for dim, _ in batching),
        start_indices_batching_dims=tuple(index_dim for _, index_dim in batching),
    )

    def run(operand: jax.Array, indices: jax.Array) -> jax.Array:
        kept = [indices[..., i : i + 1] for i, dim in enumerate(numbers.start_index_map) if dim not in paired]
        options = {name: gather.params[name] for name in ("slice_sizes", "mode", "fill_value")}
        return lax.gather(operand, jnp.concatenate(kept, -1), batched, **options)

    with source_info_util.user_context(gather.source_info.traceback):
        return jax.make_jaxpr(run)(*(var.aval for var in gather.invars))
