"""Undoes a `convert`. It only moves numbers, so its inverse is its transpose."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.jaxprs import bind_primitive, users_line, variables_in
from jaxdist._passes.flat import Flat
from jaxdist._pretrained.boxes import Boxes, Reader, without_calls
from jaxdist._pretrained.files import Box, Tensor, whole

_MOVES = "broadcast_in_dim concatenate copy pad reshape rev slice split squeeze stack transpose unstack".split()  # noqa: SIM905
_PICKS = "dynamic_slice", "gather"  # from their first operand


class Inverse:
    """The tensors that `convert` would turn into these leaves. What it does not read stays as in the source."""

    def __init__(self, convert: Flat, tensors: Sequence[Tensor], by_name: Mapping[str, Any]) -> None:
        self._tensors, origins = tensors, _origins(convert, tensors)
        _require_nothing_lost(convert, origins, by_name)
        needed = convert.needed_for(convert.results)
        self._is_read = [var in needed for var in convert.arguments]
        is_moved = [isinstance(x, core.Var) and x in origins for x in convert.results]

        def transposed(results: list[jax.Array]) -> list[jax.Array]:
            def moved(arguments: list[jax.Array]) -> list[jax.Array]:
                return list(itertools.compress(_without_casts(convert, origins, arguments), is_moved))

            return jax.vjp(moved, [jnp.zeros(tensor.shape) for tensor in tensors])[1](results)[0]

        leaves = list(itertools.compress(by_name.values(), is_moved))
        program = without_calls(
            jax.make_jaxpr(transposed)([jax.ShapeDtypeStruct(np.shape(x), "float32") for x in leaves])
        )
        self._sums = Boxes(program, [functools.partial(_on_host, x) for x in leaves])
        self._counts = Boxes(program, [_filled(1)] * len(leaves))
        self._squares = Boxes(program, [lambda box, x=x: _on_host(x, box).astype(float) ** 2 for x in leaves])  # type: ignore[misc]

    def tensor(self, position: int) -> np.ndarray:
        """All processes must ask for the same tensors in the same order, as their parts may be anywhere."""
        tensor = self._tensors[position]
        if not self._is_read[position]:
            twin = self._twin_of(tensor)
            return tensor.read() if twin is None else self.tensor(twin)
        box = whole(tensor.shape)
        counts, values = self._counts.result(position, box), self._sums.result(position, box)
        if counts.max(initial=0) > 1:
            values = values.astype(float) / np.maximum(counts, 1)
            if not np.allclose(
                self._squares.result(position, box), counts * values**2, rtol=1e-6, atol=0, equal_nan=True
            ):
                raise ValueError(
                    f"convert uses {tensor.name} twice, and the two copies now differ, so it cannot be undone. "
                    "Let convert read it once, and the model use it twice."
                )
        if not np.can_cast(
            tensor.dtype, np.float32
        ):  # What went through 32 bits and is still the same keeps its digits.
            counts = counts * (values != tensor.read().astype(np.float32))
        return values if counts.all() else np.where(counts > 0, values, tensor.read())

    def _twin_of(self, tensor: Tensor) -> int | None:
        """A tied table may be stored twice. The copy that `convert` has not read must follow the other."""
        for position, other in itertools.compress(enumerate(self._tensors), self._is_read):
            if _may_be_tied(tensor, other):
                first_row = slice(0, 1), slice(0, tensor.shape[1])
                if np.array_equal(other.read(first_row), tensor.read(first_row)):
                    values = tensor.read()
                    if (values != values.flat[0]).any() and np.array_equal(other.read(), values):
                        return position
        return None


def _may_be_tied(first: Tensor, second: Tensor) -> bool:
    """Equal weights may also be those of a teacher or an average. There the same layer has the same name."""
    names = first.name.split("."), second.name.split(".")
    is_table = (
        bool(re.search("embed|wte|head", first.name + second.name)) and len(first.shape) == 2 and all(first.shape)
    )
    return is_table and names[0][-2:] != names[1][-2:] and (first.shape, first.dtype) == (second.shape, second.dtype)


def _require_nothing_lost(convert: Flat, origins: dict[core.Var, str], leaves: Mapping[str, Any]) -> None:
    """`convert` may add numbers of its own, as for a new head or more words. The files have no place for those."""
    only_moved = set(convert.arguments)
    for eqn in convert.eqns:
        sources = eqn.invars[:1] if eqn.primitive.name in _PICKS else eqn.invars
        if eqn.outvars[0] in origins and all(isinstance(x, core.Var) and x in only_moved for x in sources):
            only_moved.update(eqn.outvars)
    from_zeros, from_ones = (Boxes(convert, [_filled(value)] * len(convert.arguments)) for value in (0, 1))
    for position, (name, leaf) in enumerate(leaves.items()):
        if isinstance(atom := convert.results[position], core.Var) and atom in only_moved:
            continue
        box = whole(np.shape(leaf))
        made = from_zeros.result(position, box)
        is_added = made == from_ones.result(position, box)
        if changed := np.count_nonzero(is_added & (_on_host(leaf, box).astype(made.dtype) != made)):
            raise ValueError(
                f"{name} has {changed} trained numbers that convert has added, and the files have no place for them. "
                "Keep them with a Checkpointer. To save the rest, cut them off, and use a Pretrained whose convert "
                "adds none."
            )


def _origins(convert: Flat, tensors: Sequence[Tensor]) -> dict[core.Var, str]:
    """For each array that holds numbers of the tensors, the name of one of those."""
    origins = {var: tensor.name for var, tensor in zip(convert.arguments, tensors, strict=True)}
    for eqn in convert.eqns:
        if names := [origins[var] for var in variables_in(eqn.invars) if var in origins]:
            name = eqn.primitive.name
            is_pick = name in _PICKS and origins.keys().isdisjoint(variables_in(eqn.invars[1:]))
            kinds = [jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in (eqn.invars[0], eqn.outvars[0])]
            if not (name in _MOVES or is_pick or (name == "convert_element_type" and kinds != [True, False])):
                raise ValueError(
                    f"convert cannot be undone, as it computes a {name} of {names[0]}, at {users_line(eqn)}. To be "
                    "saved, it may only transpose, reshape, stack, split and cast. Move the arithmetic into the model."
                )
            origins |= dict.fromkeys(eqn.outvars, names[0])
    return origins


def _without_casts(convert: Flat, origins: dict[core.Var, str], arguments: Sequence[jax.Array]) -> list[Any]:
    """Runs `convert` with all the tensors in one type, so that integers have a transpose too, and nothing rounds."""
    known = convert.constants | dict(zip(convert.arguments, arguments, strict=True))

    def read(atom: Any) -> Any:
        return known[atom] if isinstance(atom, core.Var) else atom.val

    for eqn in convert.eqns:
        operands, name = list(map(read, eqn.invars)), eqn.primitive.name
        if name in _MOVES and eqn.outvars[0] in origins:
            operands = [jnp.asarray(x, float) for x in operands]
        is_cast = name == "convert_element_type" and eqn.outvars[0] in origins
        results = operands[0] if is_cast else bind_primitive(eqn.primitive, *operands, **eqn.params)
        known.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return list(map(read, convert.results))


def _filled(value: int) -> Reader:
    return lambda box: np.broadcast_to(np.uint8(value), [part.stop - part.start for part in box])


def _on_host(x: Any, box: Box) -> np.ndarray:
    if not isinstance(x, jax.Array):
        return np.asarray(np.asarray(x)[box])
    # An array that has been read keeps its copy on the host, so only a slice of it is.
    everywhere = None if x.is_fully_addressable else jax.NamedSharding(x.sharding.mesh, jax.P())  # type: ignore[attr-defined]
    with jax.set_mesh(None):
        return np.asarray(
            _slicer(everywhere)(x, *(tuple(getattr(part, end) for part in box) for end in ("start", "stop")))
        )


@functools.cache
def _slicer(sharding: jax.NamedSharding | None) -> Any:
    return jax.jit(
        lambda x, starts, stops: jnp.copy(lax.slice(x, starts, stops)), static_argnums=(1, 2), out_shardings=sharding
    )
