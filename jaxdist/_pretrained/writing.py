"""Writes a model's folder, for `Pretrained.save`.

Only process 0 touches the folder. All files are staged first and then moved into place, and the one that readers open
first is moved last. So an interrupted save never looks complete.
"""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._pretrained.files import DTYPES, INDEX, SINGLE, ModelFiles, StoredTensor, metadata_of
from jaxdist._runtime.exchange import from_first

_STAGING = ".saving"


def write_folder(source: ModelFiles, values: Callable[[str], np.ndarray], folder: Path, dtype: Any) -> None:
    """Writes files like the `source`'s, with the `values` of each tensor by name, and floats in `dtype` if given."""
    source_folder, staging = source.entry.parent, folder / _STAGING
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
        targets = {file: folder / file.relative_to(source_folder) for file in files}
        if (folder.exists() and folder.samefile(source_folder)) or any(
            target.parent.resolve() / file.name == file.resolve() for file, target in targets.items()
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
        # Remove an earlier save's entry file first, so that a mix of old and new files never passes for a model. An
        # adapter's file has another name, so saving one leaves the model in the same folder alone.
        for name in (SINGLE, INDEX) if source.entry.name in (SINGLE, INDEX) else (source.entry.name,):
            (folder / name).unlink(missing_ok=True)
        for file in files:
            (folder / file.relative_to(source_folder)).parent.mkdir(exist_ok=True, parents=True)
            staged(file).replace(folder / file.relative_to(source_folder))

    try:
        from_first(begin)
        for file, own in shards.items():
            _write_tensors(staged(file), own, metadata_of(file), values)
        from_first(commit)
    finally:
        if jax.process_index() == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _write_tensors(
    path: Path, tensors: Sequence[StoredTensor], metadata: Any, values: Callable[[str], np.ndarray]
) -> None:
    """Writes a safetensors file a tensor at a time. The safetensors package would need them all in memory at once."""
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
        append(_to_stored_dtype(tensor, values(tensor.name)).reshape(-1).view(np.uint8))


def _to_stored_dtype(tensor: StoredTensor, values: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(values, tensor.dtype)
    except FloatingPointError:
        largest = np.abs(values).max()
        raise ValueError(
            f"{tensor.name} holds {largest:g}, too much for {tensor.dtype}. Pass dtype='float32'."
        ) from None


def _nbytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _update_json(path: Path, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    contents = json.loads(path.read_bytes())
    path.write_text(json.dumps(contents | changes(contents), indent=2), encoding="utf-8")
