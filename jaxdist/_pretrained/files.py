"""Reads safetensors files and their index, and parts of their tensors."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

Box = tuple[slice, ...]  # a rectangular part of an array: a start and a stop for each dim

_MOST_MAPPED_BYTES = 2**24  # Rows that have been read stay in memory until their file is closed, so it is reopened.
DTYPES = {"BOOL": jnp.dtype(bool), "BF16": jnp.dtype(jnp.bfloat16)}
DTYPES |= {f"F{bits}": jnp.dtype(f"float{bits}") for bits in (16, 32, 64)}
DTYPES |= {
    f"{kind[0].upper()}{bits}": jnp.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


class StoredTensor(NamedTuple):
    """One tensor in a safetensors file."""

    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: Any

    def read(self, box: Box | None = None) -> np.ndarray:
        """A box of the tensor, or all of it, in its stored dtype."""
        if not self.shape or not all(self.shape):
            with _opened(self.file) as file:
                return file.get_tensor(self.name)
        rows, *others = box or full_box(self.shape)
        found = np.empty([part.stop - part.start for part in (rows, *others)], self.dtype)
        step = max(1, _MOST_MAPPED_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize))
        for start in range(0, len(found), step):
            with _opened(self.file) as file:
                some_rows = slice(rows.start + start, min(rows.start + start + step, rows.stop))
                found[start : start + step] = file.get_slice(self.name)[some_rows, *others]
        return found

    def load(self, box: Box) -> np.ndarray:
        """As `read`, but in the dtype that JAX gives the tensor. Raises if a 64-bit integer would wrap around."""
        found, narrow = self.read(box), jax.dtypes.canonicalize_dtype(self.dtype)
        if narrow != self.dtype and jnp.issubdtype(narrow, jnp.integer) and (found.astype(narrow) != found).any():
            raise ValueError(
                f"{self.name} holds integers that do not fit {narrow}. Leave it out in convert, or set jax_enable_x64."
            )
        return found.astype(narrow, copy=False)


def full_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def places_in(index: Path) -> dict[str, str]:
    """For each tensor, the file that an index puts it in."""
    try:
        places = {name: str(place) for name, place in dict(json.loads(index.read_bytes())["weight_map"]).items()}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index} is no index with a weight_map: {error!r}. Download or copy it again.") from None
    for place in places.values():
        # This does not resolve links, since Hugging Face's own cache is made of them.
        if Path(place).is_absolute() or ".." in Path(place).parts:
            raise ValueError(f"{index} points to {place}, which is outside its folder. Put that file beside the index.")
    return places


def indexed_tensors(index: Path) -> dict[str, StoredTensor]:
    places = places_in(index)
    in_files = {place: tensors_in(index.parent / place) for place in dict.fromkeys(places.values())}
    if missing := [name for name, place in places.items() if name not in in_files[place]]:
        raise ValueError(
            f"{index} puts {missing[0]} in {places[missing[0]]}, which lacks it. Use the files of one revision."
        )
    return {name: in_files[place][name] for name, place in places.items()}


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        tensors = {}
        for name, stored in slices.items():
            if (code := stored.get_dtype()) not in DTYPES:
                raise ValueError(f"{name} in {path} is of type {code}. Use weights that are not quantized.")
            tensors[name] = StoredTensor(name, path, tuple(stored.get_shape()), DTYPES[code])
        return tensors


def metadata_of(path: Path) -> dict[str, str] | None:
    with _opened(path) as file:
        return file.metadata()


def _opened(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Download or copy the model again.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or no safetensors file: {error}. Download or copy it again; in a git clone, run "
            "git lfs pull."
        ) from None
