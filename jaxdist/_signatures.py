"""What a compiled program depends on in a pytree: its structure, its arrays' types, and its constants."""

import enum
import functools
import inspect
import numbers
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxdist._trees import PyTree, dtype_of


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool


class Constant(NamedTuple):
    """A leaf that is not traced. With its `contents`, a program is not reused once the object has been changed."""

    value: Hashable
    contents: Hashable


class Signature(NamedTuple):
    """Equal for pytrees that one program can serve.

    Numbers and arrays are traced. Anything else, such as a flag, a string or a function, is a constant.
    """

    treedef: Any
    leaves: tuple[ArrayType | Constant, ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        leaves, treedef = jax.tree.flatten(tree)
        return cls(treedef, tuple(_type_of(x) if is_array(x) else Constant(x, _contents(x, set())) for x in leaves))

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        types = (leaf for leaf in self.leaves if isinstance(leaf, ArrayType))
        return [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type) for shape, dtype, weak_type in types]

    def fill(self, arrays: Iterable[Any]) -> PyTree:
        """The pytree, with `arrays` in the places of its own."""
        supply = iter(arrays)
        return self.treedef.unflatten([next(supply) if isinstance(x, ArrayType) else x.value for x in self.leaves])


def is_array(x: Any) -> bool:
    return (hasattr(x, "shape") and not isinstance(x, type)) or (isinstance(x, numbers.Number) and type(x) is not bool)


def _type_of(x: Any) -> ArrayType:
    dtype = jax.dtypes.canonicalize_dtype(dtype_of(x), allow_extended_dtype=True)
    return ArrayType(getattr(x, "shape", ()), dtype, getattr(x, "weak_type", not hasattr(x, "dtype")))


def _contents(x: Any, seen: set[int]) -> Hashable:
    """What `x` holds now. Code and JAX's arrays are taken not to change, as `jax.jit` takes them."""
    if isinstance(x, str | bytes | numbers.Number | enum.Enum | None):
        return x
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype, hash(x.tobytes())
    if id(x) in seen:
        return None
    seen.add(id(x))
    if isinstance(x, Mapping):
        parts = [part for item in x.items() for part in item]
    elif isinstance(x, list | tuple | Set):
        parts = list(x)
    elif isinstance(x, functools.partial):
        parts = [x.func, x.args, x.keywords]
    elif inspect.ismethod(x):
        parts = [x.__self__]
    elif inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x) or isinstance(x, jax.Array):
        return id(x)
    else:
        parts = [getattr(x, "__dict__", None), *(getattr(x, slot, None) for slot in getattr(x, "__slots__", ()))]
    return tuple(_contents(part, seen) for part in parts)
