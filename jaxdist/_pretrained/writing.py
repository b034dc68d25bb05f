"""Writes a model's folder. Only process 0 touches it, and the file that readers open first comes last."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._pretrained.files import DTYPES, INDEX, SINGLE, Files, Tensor, metadata_of
from jaxdist._runtime.exchange import from_first

_STAGING = ".saving"


def write_folder(source: Files, values: Callable[[str], np.ndarray], folder: Path, dtype: Any) -> None:
    """Writes files like the `source`'s, with the `values` of each tensor by name, and floats in `dtype` if given."""
    home, staging = source.entry.parent, folder / _STAGING
    tensors = [
        x._replace(dtype=dtype) if dtype and jnp.issubdtype(x.dtype, jnp.floating) else x
        for x in source.tensors.values()
    ]
    shards = {file: [x for x in tensors if x.file == file] for file in dict.fromkeys(x.file for x in tensors)}
    files = list(dict.fromkeys([*source.side_files, *shards, source.entry]))

    def staged(file: Path) -> Path:
        return staging / f"{files.index(file)}.part"

    def begin() -> None:
        if folder.is_file():
            raise ValueError(f"{folder} is a file, but the model is saved as a folder. Give another path.")
        if (folder.exists() and folder.samefile(home)) or any(
            (folder / x.relative_to(home)).parent.resolve() / x.name == x.resolve() for x in files
        ):
            raise ValueError(f"Saving to {folder} would write over the pretrained model. Give another folder.")
        staging.mkdir(parents=True, exist_ok=True)
        for file in source.side_files:
            shutil.copyfile(file, staged(file))
            if dtype and file.name == "config.json":  # Transformers has read the type under both names.
                _update_json(staged(file), lambda config: dict.fromkeys(("dtype", "torch_dtype"), dtype.name))
        if source.entry not in shards:
            shutil.copyfile(source.entry, staged(source.entry))
            size = {"total_size": sum(map(_nbytes, tensors))}
            _update_json(staged(source.entry), lambda index: {"metadata": (index.get("metadata") or {}) | size})

    def commit() -> None:
        # Between these lines, the files of an earlier save must not pass for a model together with the new ones.
        # An adapter has a name of its own, and leaves the model beside it alone.
        for name in (SINGLE, INDEX) if source.entry.name in (SINGLE, INDEX) else (source.entry.name,):
            (folder / name).unlink(missing_ok=True)
        for file in files:
            (folder / file.relative_to(home)).parent.mkdir(exist_ok=True, parents=True)
            staged(file).replace(folder / file.relative_to(home))

    try:
        from_first(begin)
        for file, own in shards.items():
            _write_tensors(staged(file), own, metadata_of(file), values)
        from_first(commit)
    finally:
        if jax.process_index() == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _write_tensors(path: Path, tensors: Sequence[Tensor], metadata: Any, values: Callable[[str], np.ndarray]) -> None:
    """The library's own writer wants all the tensors of a file at once, which may be the whole model."""
    tensors = sorted(tensors, key=lambda x: -x.dtype.itemsize)  # so that each is aligned
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header, end = {"__metadata__": metadata or {"format": "pt"}}, 0
    for tensor in tensors:
        start, end = end, end + _nbytes(tensor)
        header[tensor.name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def append(data: Any, mode: str = "ab") -> None:
        def write() -> None:
            with path.open(mode) as file:
                file.write(data)

        from_first(write)

    append(len(text).to_bytes(8, "little") + text, "wb")
    for tensor in tensors:
        append(_in_its_type(tensor, values(tensor.name)).reshape(-1).view(np.uint8))


def _in_its_type(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(values, tensor.dtype)
    except FloatingPointError:
        largest = np.abs(values).max()
        raise ValueError(
            f"{tensor.name} holds {largest:g}, too much for {tensor.dtype}. Pass dtype='float32'."
        ) from None


def _nbytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _update_json(path: Path, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    contents = json.loads(path.read_bytes())
    path.write_text(json.dumps(contents | changes(contents), indent=2), encoding="utf-8")
