"""What a compiled program depends on in a pytree: its structure, its arrays' types, and its constants.

A model may have functions and settings among its leaves, as Equinox's do. In a state, each such leaf is folded into the
tree's structure, so that the state holds only arrays. The user's own functions get the model as it was.
"""

import collections
import dataclasses
import enum
import functools
import inspect
import logging
import numbers
import sys
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxdist._common.trees import PyTree, dtype_of


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that is part of a pytree's structure, and not a leaf."""

    value: Any


def hide_statics(tree: PyTree) -> PyTree:
    """`tree` with each function among its leaves wrapped in `Static`.

    In an Equinox module, every leaf that is not an array is wrapped, even a number.
    """
    # No pytree can hold such a module unless the user has imported Equinox.
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def hide(node: Any) -> Any:
        if isinstance(node, module):
            return jax.tree.map(lambda x: x if _has_shape_and_dtype(x) else Static(x), node)
        return Static(node) if callable(node) and not _has_shape_and_dtype(node) else node

    return jax.tree.map(hide, tree, is_leaf=lambda node: isinstance(node, module))


def show_statics(tree: PyTree) -> PyTree:
    """The inverse of `hide_statics`."""
    return jax.tree.map(lambda x: x.value if _is_static(x) else x, tree, is_leaf=_is_static)


def only_arrays(tree: PyTree) -> PyTree:
    """`tree` with None for each of its statics, as `equinox.filter` leaves a module."""
    return jax.tree.map(lambda x: None if _is_static(x) else x, hide_statics(tree), is_leaf=_is_static)


def has_statics(tree: PyTree) -> bool:
    return any(map(_is_static, jax.tree.leaves(tree, is_leaf=_is_static)))


def _is_static(node: Any) -> bool:
    return isinstance(node, Static)


def _has_shape_and_dtype(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type)


_SNAPSHOT_DEPTH = 6  # levels of attributes and items; there must be a limit, since they may form a cycle


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool


class Constant(NamedTuple):
    """A leaf that is not traced, with a snapshot of its contents. A mutated object thus gets a new program."""

    value: Hashable
    contents: Hashable


class Signature(NamedTuple):
    """A cache key for a pytree of arguments. It is equal for pytrees that one compiled program can serve.

    Numbers and arrays are traced. Anything else, such as a flag, a string or a function, is a constant.
    """

    treedef: Any
    leaves: tuple[ArrayType | Constant, ...]
    static_contents: tuple[Hashable, ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        leaves, treedef = jax.tree.flatten(tree)
        described = tuple(_type_of(x) if is_array(x) else Constant(x, _snapshot(x)) for x in leaves)
        return cls(treedef, described, tuple(map(_snapshot, _static_objects(treedef))))

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        types = (leaf for leaf in self.leaves if isinstance(leaf, ArrayType))
        return [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type) for shape, dtype, weak_type in types]

    def fill(self, arrays: Iterable[Any]) -> PyTree:
        """The pytree, with `arrays` in the places of its own."""
        supply = iter(arrays)
        return self.treedef.unflatten([next(supply) if isinstance(x, ArrayType) else x.value for x in self.leaves])


def is_array(x: Any) -> bool:
    """Whether a leaf is traced: an array, the shape of one, or a number other than a Python bool."""
    is_number = isinstance(x, numbers.Number) and type(x) is not bool
    return is_number or _has_shape_and_dtype(x)


def _type_of(x: Any) -> ArrayType:
    dtype = jax.dtypes.canonicalize_dtype(dtype_of(x), allow_extended_dtype=True)
    return ArrayType(getattr(x, "shape", ()), dtype, getattr(x, "weak_type", not hasattr(x, "dtype")))


def _static_objects(treedef: Any) -> Iterator[Any]:
    """The objects in a pytree's static fields that are compared by identity, and so may change unnoticed."""
    if node := treedef.node_data():
        kind, static = node
        fields = static if isinstance(static, tuple) else (static,)
        if issubclass(kind, tuple):  # The static data of a named tuple is only its class.
            fields = ()
        yield from (x for x in fields if hasattr(x, "__dict__") and type(x).__eq__ is object.__eq__)
    for child in treedef.children():
        yield from _static_objects(child)


def _snapshot(x: Any, depth: int = _SNAPSHOT_DEPTH) -> Hashable:
    """A hashable record of what `x` holds now. Like `jax.jit`, it assumes that code and JAX's arrays do not change."""
    if isinstance(x, str | bytes | numbers.Number | enum.Enum | None):
        return x
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype, zlib.crc32(x.tobytes())
    if isinstance(x, jax.Array):
        return id(x)
    if depth == 0 or isinstance(x, logging.Logger):  # A logger leads to every other in the process.
        return None
    if (parts := _parts(x)) is None:
        return x if isinstance(x, Hashable) else repr(x)
    return tuple(_snapshot(part, depth - 1) for part in parts)


def _parts(x: Any) -> Iterable[Any] | None:
    """The items or attributes of `x`, or None if `x` is to be compared as it is."""
    if isinstance(x, Mapping):
        return [part for item in x.items() for part in item]
    if isinstance(x, list | tuple | Set | collections.deque):
        return x
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if inspect.ismethod(x):
        return x.__func__, x.__self__
    if inspect.isclass(x):
        return x.__qualname__, {name: value for name, value in vars(x).items() if not name.startswith("_")}
    if dataclasses.is_dataclass(x):
        return [getattr(x, field.name, None) for field in dataclasses.fields(x) if field.compare]
    if inspect.isroutine(x) or inspect.ismodule(x) or not (hasattr(x, "__dict__") or hasattr(x, "__slots__")):
        return None
    if isinstance(x, Hashable) and type(x).__eq__ is not object.__eq__:  # It defines its own equality.
        return [hash(x)]
    return getattr(x, "__dict__", None), *(getattr(x, slot, None) for slot in getattr(x, "__slots__", ()))
