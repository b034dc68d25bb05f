"""Writes a model's folder, for `Pretrained.save`.

Only process 0 touches the folder. All files are staged first. The file that readers open first is then replaced in one
rename, so wherever a save is interrupted, they find all the earlier weights or all the new ones.
"""

import json
import math
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist._pretrained.files import DTYPES, StoredTensor, metadata_of
from jaxdist._pretrained.folders import ModelFiles, rivals_of
from jaxdist._runtime.exchange import from_first

_STAGING, _SPARE = ".saving", "saving-spare-"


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
        if (folder.exists() and folder.samefile(source_folder)) or any(
            target(file).parent.resolve() / file.name == file.resolve() for file in files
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

    def target(file: Path) -> Path:
        return folder / file.relative_to(source_folder)

    def commit() -> None:
        for file in files:
            target(file).parent.mkdir(exist_ok=True, parents=True)
        for file in source.side_files:
            staged(file).replace(target(file))
        is_over_an_index = source.entry not in shards and target(source.entry).exists()
        if is_over_an_index:
            _switch_to_spares(staged(source.entry), target(source.entry), {x: staged(x) for x in shards}, source_folder)
        for file in files[len(source.side_files) :]:
            staged(file).replace(target(file))
        # An adapter's file has another name, so saving one leaves the model in the same folder alone.
        for old in [*(folder / name for name in rivals_of(source.entry)), *folder.glob(f"{_SPARE}*")]:
            old.unlink(missing_ok=True)

    try:
        from_first(begin)
        for file, own in shards.items():
            _write_tensors(staged(file), own, metadata_of(file), values)
        from_first(commit)
    finally:
        if jax.process_index() == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _switch_to_spares(new_index: Path, index: Path, new_shards: dict[Path, Path], source_folder: Path) -> None:
    """Points `index` to second names of the new shards, so that the earlier shards can be replaced one by one."""
    spares = {}
    for shard, staged in new_shards.items():
        spare = index.with_name(f"{_SPARE}{uuid.uuid4().hex}.safetensors")
        try:
            spare.hardlink_to(staged)
        except OSError:  # A mounted bucket has no links.
            shutil.copyfile(staged, spare)
        spares[shard] = spare.name

    def with_spares(contents: dict[str, Any]) -> dict[str, Any]:
        return {"weight_map": {name: spares[source_folder / place] for name, place in contents["weight_map"].items()}}

    interim = Path(shutil.copyfile(new_index, new_index.with_suffix(".interim")))
    _update_json(interim, with_spares)
    interim.replace(index)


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
