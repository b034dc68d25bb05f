"""`Pretrained`: weights that stay in their files until each device is given its own shard."""

import collections
import difflib
import functools
import gc
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxdist._analysis.flat import Flat
from jaxdist._common import flax_support
from jaxdist._common.signatures import hide_statics, show_statics
from jaxdist._common.trees import PyTree, named_leaves
from jaxdist._pretrained.boxes import Reader, inline_jits
from jaxdist._pretrained.folders import find_files
from jaxdist._pretrained.inverse import Inverse
from jaxdist._pretrained.loading import Loader
from jaxdist._pretrained.writing import write_folder

Convert = Callable[[dict[str, jax.Array]], PyTree]


class Pretrained:
    """Weights in safetensors, for `trainer.init` to take as `params` or `frozen`, or as a part of either.

    Each process reads only what its devices hold, a shard at a time. A tensor on which `convert` does more than
    moves and arithmetic entry by entry, as when it quantizes, is read whole, once in each process.

    Args:
        source: A file, a folder with one file or with an index of several, or a name on Hugging Face.
        convert: Takes a dict of the tensors by name, and gives the model's tree. It is traced, so it must use
            `jax.numpy` and the arrays' methods. By default the tree is that dict.
        revision: For a name on Hugging Face: a branch, a tag or a commit.
        subfolder: The part of the source to read, such as `"unet"`. `save` writes that part alone.
        variant: Chooses among the files of weights, as `"fp16"` does `model.fp16.safetensors`.

    Attributes:
        folder: Where the files are, and so the model's settings and its tokenizer.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        convert: Convert | None = None,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        variant: str | None = None,
    ) -> None:
        self._files, self._convert = find_files(source, revision, subfolder, variant), convert or dict
        self.folder = self._files.entry.parent

    def __repr__(self) -> str:
        return f"Pretrained({str(self._files.entry)!r})"

    @property
    def shapes(self) -> PyTree:
        """The model's tree as `ShapeDtypeStruct`s, for `auto_plan` and `trainer.report`."""
        return show_statics(self._traced[1])

    def map(self, fn: Callable[[PyTree], PyTree]) -> "Pretrained":
        """The same weights, with one more conversion, such as quantizing them.

        Args:
            fn: Takes the tree that `convert` gives, and is traced as that is.

        Returns:
            A new `Pretrained` on the same files. Nothing is read yet.
        """
        new = object.__new__(Pretrained)
        new._files, new.folder, new._convert = self._files, self.folder, lambda tensors: fn(self._convert(tensors))
        return new

    def save(self, params: PyTree, folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None) -> None:
        """Undoes `convert`, and writes a folder like the source, a tensor at a time. Call it in every process.

        The files have the source's names and types, and its settings, tokenizer and code are copied. So are the tensors
        that `convert` does not read, except that every stored copy of a tied weight follows the one that it reads. To
        be undone, `convert` may only move numbers: transpose, reshape, stack, split and cast them. Numbers that it adds
        have no place in the files, so they must still be as it made them.

        Args:
            params: A tree like that of `convert`, as from `trainer.params(state)`.
            folder: It may exist, but may not be the source's. Process 0 writes it. An interrupted save leaves the
                earlier model there, or the new one.
            dtype: The type of all floats. A half type would round away much of a short fine-tuning.
        """
        program, shapes = self._traced
        expected, given = dict(named_leaves(shapes)), dict(named_leaves(hide_statics(params)))
        for name in [*expected, *given]:
            found, wanted = (
                f"shape {np.shape(tree[name])}" if name in tree else "nothing" for tree in (given, expected)
            )
            if found != wanted:
                raise ValueError(
                    f"At {name}, params has {found}, but convert gives {wanted}. Save a tree like that of convert, as "
                    "from trainer.params(state)."
                )
        if dtype is not None and jnp.dtype(dtype).name not in ("float32", "bfloat16", "float16"):
            raise ValueError(f"dtype={dtype!r} must be float32, bfloat16 or float16.")
        tensors = self._files.tensors
        inverse = Inverse(program, list(tensors.values()), {name: given[name] for name in expected})
        positions = {name: position for position, name in enumerate(tensors)}
        write_folder(
            self._files,
            lambda name: inverse.tensor(positions[name]),
            Path(folder).expanduser(),
            dtype and jnp.dtype(dtype),
        )

    @functools.cached_property
    def _traced(self) -> tuple[Flat, PyTree]:
        """`convert` as a flat program, and the shapes of the model's tree."""
        tensors = self._files.tensors

        def convert(arrays: list[jax.Array]) -> PyTree:
            with flax_support.deferred_sharding():
                return hide_statics(self._convert(dict(zip(tensors, arrays, strict=True))))

        shapes = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in tensors.values()]
        try:
            with jax.set_mesh(None):
                jaxpr, tree = jax.make_jaxpr(convert, return_shape=True)(shapes)
        except KeyError as error:
            nearest = difflib.get_close_matches(str(error.args[0]), tensors, cutoff=0)
            raise ValueError(
                f"convert asks for {error.args[0]!r}, but {self._files.entry} has no such tensor. The nearest are "
                f"{nearest}. Correct the name, or use the files of the model that convert is for."
            ) from error
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError("convert is traced, so it cannot call NumPy. Use jnp.stack and the like.") from error
        except (TypeError, ValueError) as error:
            if not (suspects := self._tensors_mentioned_in(str(error))):
                raise
            raise ValueError(
                f"convert does not fit the shapes in {self._files.entry}, where {suspects}: {error} "
                "Correct convert, or use the files of the model that it is for."
            ) from error
        return inline_jits(jaxpr), tree

    def _tensors_mentioned_in(self, message: str) -> str:
        """Describes the tensors whose shapes, perhaps transposed, are in an error message. Rare shapes come first."""
        tensors, text = self._files.tensors.values(), message.replace(" ", "")
        counts = collections.Counter(x.shape for x in tensors)

        def is_mentioned(shape: tuple[int, ...]) -> bool:
            spellings = (",".join(map(str, dims)) for dims in (shape, shape[::-1]) if dims)
            patterns = itertools.product(("(", "[", "(1,"), spellings, (")", "]", ",)"))
            return any("".join(pattern) in text for pattern in patterns)

        named = [x for x in tensors if is_mentioned(x.shape)]
        return " and ".join(f"{x.name} is {x.shape}" for x in sorted(named, key=lambda x: counts[x.shape])[:3])


def with_shapes(tree: PyTree) -> tuple[PyTree, dict[int, Reader]]:
    """`tree` with shapes in place of any `Pretrained`, and a reader for each of those shapes, keyed by its `id`."""
    readers: dict[int, Reader] = {}

    def shapes_of(node: Any) -> PyTree:
        if not isinstance(node, Pretrained):
            return node
        program, shapes = node._traced
        boxes = Loader(program, [tensor.load for tensor in node._files.tensors.values()])
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        readers.update({id(x): functools.partial(boxes.result, i) for i, x in enumerate(jax.tree.leaves(shapes))})
        return shapes

    return jax.tree.map(shapes_of, tree), readers


def read_to_devices(read: Reader, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Reads an array with the shape, dtype and sharding of `like`. The host holds one shard of it at a time."""
    holders = collections.defaultdict(list)
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        holders[tuple(part.indices(size)[:2] for part, size in zip(index, like.shape, strict=True))].append(device)
    shards = []
    for bounds, devices in holders.items():
        shard = np.asarray(read(tuple(slice(*pair) for pair in bounds)), like.dtype, order="C")
        # Host devices must not share one array's memory, because the state's buffers will be donated.
        shards += jax.block_until_ready([jax.device_put(shard, device, may_alias=False) for device in devices])
        del shard
        gc.collect(0)  # JAX lets go of an array that it has copied only when the collector runs.
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
