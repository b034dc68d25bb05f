"""Undoes a `convert`, which turns the files' tensors into a model's leaves, so that trained leaves can be saved.

`convert` may only move numbers. It is then a linear map whose transpose moves them back, and JAX can derive that.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import bind_primitive, users_line, variables_in
from jaxdist._common.trees import dtype_of
from jaxdist._pretrained.boxes import BoxEvaluator, constant_reader, inline_jits
from jaxdist._pretrained.files import Box, StoredTensor, full_box
from jaxdist._pretrained.ties import Ties
from jaxdist._pretrained.transpose import ExactTranspose

_MOVES = "broadcast_in_dim concatenate copy pad reshape rev slice split squeeze stack transpose unstack".split()  # noqa: SIM905
_LOOKUPS = "dynamic_slice", "gather"  # These move numbers out of their first operand.


class Inverse:
    """Computes the tensors that `convert` would turn into these leaves. What it does not read stays as it was."""

    def __init__(self, convert: Flat, tensors: Sequence[StoredTensor], by_name: Mapping[str, Any]) -> None:
        self._tensors, origins = tensors, _origins(convert, tensors)
        _require_nothing_lost(convert, origins, by_name)
        needed = convert.needed_for(convert.results)
        self._read = {tensor.name for tensor, var in zip(tensors, convert.arguments, strict=True) if var in needed}
        self._ties = Ties(tensors, self._read)
        is_moved = [isinstance(x, core.Var) and x in origins for x in convert.results]

        def transposed(results: list[jax.Array]) -> list[jax.Array]:
            def moved(arguments: list[jax.Array]) -> list[jax.Array]:
                return list(itertools.compress(_without_casts(convert, origins, arguments), is_moved))

            return jax.vjp(moved, [jnp.zeros(tensor.shape) for tensor in tensors])[1](results)[0]

        leaves = list(itertools.compress(by_name.values(), is_moved))
        program = inline_jits(
            jax.make_jaxpr(transposed)([jax.ShapeDtypeStruct(np.shape(x), "float32") for x in leaves])
        )
        readers = [functools.partial(_on_host, x) for x in leaves]
        self._transpose = ExactTranspose(program, readers, [np.dtype(dtype_of(x)) for x in leaves])

    def tensor(self, position: int) -> np.ndarray:
        """The new values of one tensor.

        This gathers sharded leaves, so all processes must ask for the same tensors in the same order.
        """
        tensor = self._tensors[position]
        if tensor.name not in self._read:
            return self._unread_tensor(tensor)
        is_new = self._transpose.is_reached(position)
        if not is_new.any():
            return tensor.read()
        values = self._transpose.values(position)
        if not self._transpose.do_copies_agree(position, values, is_new):
            raise ValueError(
                f"convert uses {tensor.name} twice, and the two copies now differ, so it cannot be undone. "
                "Let convert read it once, and the model use it twice."
            )
        if values.dtype == np.float32 and not np.can_cast(tensor.dtype, np.float32):
            # A number that was rounded to 32 bits, and has not changed since, keeps all its digits.
            is_new = is_new & (values != tensor.read().astype(np.float32))
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            values = _as_integers(tensor, values, is_new)
        elif not jnp.issubdtype(values.dtype, jnp.floating):
            values = values.astype(np.float64)
        return values if is_new.all() else np.where(is_new, values, tensor.read())

    def _unread_tensor(self, tensor: StoredTensor) -> np.ndarray:
        """A tensor that `convert` does not read. It follows the tensor that it is tied to, or else stays as it was."""
        twins = self._ties.twins_of(tensor)
        if not twins:
            return tensor.read()
        remedy = f"Let convert read {tensor.name} too, and give save the values that it should have."
        values = self.tensor(self._tensors.index(twins[0]))
        for other in twins[1:]:
            if not np.array_equal(self.tensor(self._tensors.index(other)), values, equal_nan=True):
                raise ValueError(
                    f"In the files, {tensor.name} equals both {twins[0].name} and {other.name}, as if they were tied. "
                    f"Those two now differ, so it cannot follow both. {remedy}"
                )
        if self._ties.is_in_doubt(tensor, twins[0]) and not np.array_equal(values, tensor.read()):
            raise ValueError(
                f"In the files, {tensor.name} equals {twins[0].name}, which has changed. They do not say whether the "
                f"two are tied, or belong to two models. {remedy}"
            )
        return values


def _as_integers(tensor: StoredTensor, values: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        integers = values.astype(tensor.dtype)
    if (is_lost := is_new & (integers != values)).any():
        raise ValueError(
            f"{tensor.name} now holds {values[is_lost][0]}, but the files store it as {tensor.dtype}, which cannot "
            "hold that. Round it and clip it before you save, or keep it with a Checkpointer."
        )
    return integers


def _require_nothing_lost(convert: Flat, origins: dict[core.Var, str], leaves: Mapping[str, Any]) -> None:
    """Raises if numbers that `convert` has added, as for a new output head or a larger vocabulary, have been trained.

    The files have no place for those. An added number is one that comes out the same whether the tensors are all zeros
    or all ones.
    """
    only_moved = set(convert.arguments)
    for eqn in convert.eqns:
        sources = eqn.invars[:1] if eqn.primitive.name in _LOOKUPS else eqn.invars
        if eqn.outvars[0] in origins and all(isinstance(x, core.Var) and x in only_moved for x in sources):
            only_moved.update(eqn.outvars)
    dtypes = [var.aval.dtype for var in convert.arguments]  # type: ignore[attr-defined]
    from_zeros = BoxEvaluator(convert, [constant_reader(0, dtype) for dtype in dtypes])
    from_ones = BoxEvaluator(convert, [constant_reader(1, dtype) for dtype in dtypes])
    for position, (name, leaf) in enumerate(leaves.items()):
        if isinstance(atom := convert.results[position], core.Var) and atom in only_moved:
            continue
        box = full_box(np.shape(leaf))
        constants = from_zeros.result(position, box)
        is_added = constants == from_ones.result(position, box)
        if changed := np.count_nonzero(is_added & (_on_host(leaf, box).astype(constants.dtype) != constants)):
            raise ValueError(
                f"{name} has {changed} trained numbers that convert has added, and the files have no place for them. "
                "Keep them with a Checkpointer. To save the rest, cut them off, and use a Pretrained whose convert "
                "adds none."
            )


def _origins(convert: Flat, tensors: Sequence[StoredTensor]) -> dict[core.Var, str]:
    """For each variable of `convert` that holds numbers from the tensors, the name of one of those tensors.

    Raises if `convert` does anything to them other than move or cast them.
    """
    origins = {var: tensor.name for var, tensor in zip(convert.arguments, tensors, strict=True)}
    for eqn in convert.eqns:
        if names := [origins[var] for var in variables_in(eqn.invars) if var in origins]:
            name = eqn.primitive.name
            is_lookup = name in _LOOKUPS and origins.keys().isdisjoint(variables_in(eqn.invars[1:]))
            is_float = [jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in (eqn.invars[0], eqn.outvars[0])]
            is_harmless_cast = name == "convert_element_type" and is_float != [True, False]  # not float to integer
            if not (name in _MOVES or is_lookup or is_harmless_cast):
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


def _on_host(x: Any, box: Box) -> np.ndarray:
    """A box of a leaf as a NumPy array, gathered from all processes if need be."""
    if not isinstance(x, jax.Array):
        return np.asarray(np.asarray(x)[box])
    # JAX caches the host copy of an array that has been read. So read a copy of the slice, which is freed afterwards.
    replicated = None if x.is_fully_addressable else jax.NamedSharding(x.sharding.mesh, jax.P())  # type: ignore[attr-defined]
    starts, stops = tuple(part.start for part in box), tuple(part.stop for part in box)
    with jax.set_mesh(None):
        return np.asarray(_slicer(replicated)(x, starts, stops))


@functools.cache
def _slicer(sharding: jax.NamedSharding | None) -> Any:
    return jax.jit(
        lambda x, starts, stops: jnp.copy(lax.slice(x, starts, stops)), static_argnums=(1, 2), out_shardings=sharding
    )
