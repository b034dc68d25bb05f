"""Computes a rectangular part, or "box", of a program's result, from only the parts of the arguments that it needs.

This is how a device's shard of a weight is loaded without reading the whole tensor. It works through operations that
only move numbers, such as transposes, slices and reshapes. Any other operation reads its operands in full.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._analysis.dim_rules import Dims, matching_runs
from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Jaxpr, bind_primitive, shape_of
from jaxdist._common.trees import is_key
from jaxdist._pretrained.files import Box, full_box

Reader = Callable[[Box], np.ndarray]


def inline_jits(jaxpr: Jaxpr) -> Flat:
    """The jaxpr as a flat program, with all its `jit` calls inlined."""
    flat = Flat.of(jaxpr)
    flat.inline_calls(lambda eqn: eqn.primitive.name == "jit")
    return flat


class BoxEvaluator:
    """Evaluates boxes of a program's results, given a reader for each argument.

    NumPy moves the numbers. JAX does everything that changes them, so the results are JAX's own.
    """

    def __init__(self, program: Flat, arguments: Sequence[Reader]) -> None:
        self._program, self._readers = program, dict(zip(program.arguments, arguments, strict=True))
        self._producers = {var: eqn for eqn in program.eqns for var in eqn.outvars}

    def result(self, position: int, box: Box) -> np.ndarray:
        return self._read(self._program.results[position], box)

    def _read(self, atom: Any, box: Box) -> np.ndarray:
        if any(part.start >= part.stop for part in box):
            return np.zeros(_shape(box), atom.aval.dtype)
        if isinstance(atom, core.Literal) or atom in self._program.constants:
            value = atom.val if isinstance(atom, core.Literal) else self._program.constants[atom]
            return value[box] if is_key(atom.aval) else np.asarray(np.asarray(value, atom.aval.dtype)[box])
        if atom in self._readers:
            return self._readers[atom](box)
        eqn = self._producers[atom]
        first, params, position = next(iter(eqn.invars), None), eqn.params, eqn.outvars.index(atom)
        if eqn.primitive.name == "convert_element_type":
            return _cast(self._read(first, box), atom.aval.dtype)
        match eqn.primitive.name if only_moves(eqn) else None:
            case "transpose":
                order = params["permutation"]
                return self._read(first, tuple(box[dim] for dim in np.argsort(order))).transpose(order)
            case "slice":
                return self._read(first, tuple(map(_shifted, box, params["start_indices"])))
            case "split":
                dim = params["axis"]
                return self._read(first, _replace_dim(box, dim, _shifted(box[dim], sum(params["sizes"][:position]))))
            case "unstack":
                dim = params["axis"]
                return self._read(first, (*box[:dim], slice(position, position + 1), *box[dim:])).squeeze(dim)
            case "concatenate" | "stack":
                return self._read_concatenated(eqn, box)
            case "reshape" | "squeeze" | "broadcast_in_dim" | "copy":
                return self._read_reshaped(first, shape_of(atom), box)
        with jax.set_mesh(None):
            operands = [self._read(x, full_box(shape_of(x))) for x in eqn.invars]
            results = bind_primitive(eqn.primitive, *operands, **params)  # type: ignore[arg-type]
            result = results[position] if eqn.primitive.multiple_results else results
            return result[box] if is_key(result) else np.asarray(np.asarray(result)[box])

    def _read_concatenated(self, eqn: Any, box: Box) -> np.ndarray:
        is_stack = eqn.primitive.name == "stack"
        dim = eqn.params["axis" if is_stack else "dimension"]
        bounds = itertools.pairwise(
            itertools.accumulate((1 if is_stack else shape_of(x)[dim] for x in eqn.invars), initial=0)
        )
        joined = np.empty(_shape(box), eqn.outvars[0].aval.dtype)
        for operand, (start, stop) in zip(eqn.invars, bounds, strict=True):
            shared = slice(max(start, box[dim].start), min(stop, box[dim].stop))
            if shared.start < shared.stop:
                own = box[:dim] + box[dim + 1 :] if is_stack else _replace_dim(box, dim, _shifted(shared, -start))
                part = np.expand_dims(self._read(operand, own), dim if is_stack else ())
                joined[_replace_dim(full_box(joined.shape), dim, _shifted(shared, -box[dim].start))] = part
        return joined

    def _read_reshaped(self, operand: Any, shape: tuple[int, ...], box: Box) -> np.ndarray:
        """A box of a reshaped array.

        Where the reshape merges or splits a run of dims, only a range of the outermost one is contiguous. So the inner
        dims are read in full, and trimmed afterwards.
        """
        before, after = Dims.of(operand.aval).dims, Dims.of(jax.ShapeDtypeStruct(shape, bool)).dims
        source, kept, lengths, trims = full_box(shape_of(operand)), full_box(shape), [], []
        for old, new in matching_runs(before, after):
            old_row, new_row = (math.prod(dim.size for dim in run[1:]) for run in (old, new))
            wanted = box[after.index(new[0])]
            rows = slice(wanted.start * new_row // old_row, -(-wanted.stop * new_row // old_row))
            source = _replace_dim(source, before.index(old[0]), rows)
            kept = _replace_dim(kept, after.index(new[0]), wanted)
            lengths.append((rows.stop - rows.start) * old_row)
            trims.append(_shifted(slice(wanted.start * new_row, wanted.stop * new_row), -rows.start * old_row))
        found = np.reshape(self._read(operand, source).reshape(lengths)[tuple(trims)], _shape(kept))
        return np.asarray(found[tuple(_shifted(part, -read.start) for part, read in zip(box, kept, strict=True))])


def only_moves(eqn: Any) -> bool:
    """Whether `eqn` moves numbers in a way that takes a box of its result from boxes of its operands."""
    match eqn.primitive.name:
        case "slice":
            return all(stride == 1 for stride in eqn.params["strides"] or ())
        case "reshape" | "squeeze" | "broadcast_in_dim" | "copy":
            return _is_reshape(eqn)
    return eqn.primitive.name in ("transpose", "split", "unstack", "concatenate", "stack")


def constant_reader(value: int, dtype: Any) -> Reader:
    """A reader for an array that holds `value` everywhere."""
    return lambda box: np.broadcast_to(np.asarray(value, dtype), _shape(box))


def _cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts as JAX does. NumPy is used only to widen a half type, since it would wrap around where JAX clips."""
    if x.dtype == dtype or (x.dtype.name in ("bfloat16", "float16") and dtype == np.float32):
        return x.astype(dtype, copy=False)
    with jax.set_mesh(None):
        return np.asarray(jax.lax.convert_element_type(jnp.asarray(x), dtype))


def _is_reshape(eqn: Any) -> bool:
    """Whether the equation only changes the shape, without repeating or reordering any entry."""
    order = list(eqn.params.get("broadcast_dimensions", ()))
    is_reordered = order != sorted(order) or (eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None)
    return eqn.invars[0].aval.size == eqn.outvars[0].aval.size and not is_reordered


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def _shifted(part: slice, by: int) -> slice:
    return slice(int(part.start + by), int(part.stop + by))


def _replace_dim(box: Box, dim: int, part: slice) -> Box:
    return (*box[:dim], part, *box[dim + 1 :])
