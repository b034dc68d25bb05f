"""Finds a model's safetensors files, and reads parts of their tensors."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

Box = tuple[slice, ...]  # a rectangular part of an array: a start and a stop for each dim

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SIDE_FILES = "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*"  # settings, tokenizers and templates
_MOST_MAPPED_BYTES = 2**24  # Rows that have been read stay in memory until their file is closed, so it is reopened.
_PICKLES = "*.bin", "*.pt", "*.pth", "*.ckpt"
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


class ModelFiles(NamedTuple):
    """The files of one model.

    Attributes:
        entry: The file that a reader opens first: the index, or the only file of weights.
        tensors: Where each tensor is, by name.
        side_files: The settings and the tokenizer in its folder. There are none if the source was a single file.
    """

    entry: Path
    tensors: dict[str, StoredTensor]
    side_files: list[Path]


def find_files(source: str | os.PathLike[str], revision: str | None) -> ModelFiles:
    path = Path(source).expanduser()
    if not path.exists():
        path = _downloaded(source, revision)
    elif revision is not None:
        raise ValueError(f"revision={revision!r} is for a Hugging Face name, but {path} is on disk. Leave it out.")
    entry = _entry_of(path) if path.is_dir() else path
    if any(map(entry.match, _PICKLES)):
        raise _pickle_error(entry)
    tensors = _indexed(entry) if entry.suffix == ".json" else _tensors_in(entry)
    found = {file for pattern in SIDE_FILES for file in path.glob(pattern)} if path.is_dir() else ()
    side_files = sorted(file for file in found if file.is_file() and not file.match("*.index.json"))
    return ModelFiles(entry, tensors, side_files)


def _downloaded(source: str | os.PathLike[str], revision: str | None) -> Path:
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) or ".safetensors" in source:
        raise FileNotFoundError(f"{source} does not exist. Give a .safetensors file, a folder, or a Hugging Face name.")
    import huggingface_hub  # It takes a while to import, and only a name needs it.

    def download(*patterns: str) -> Path:
        try:
            found = huggingface_hub.snapshot_download(
                source, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
            )
        except (OSError, ValueError) as error:
            raise FileNotFoundError(
                f"{source!r} is no file or folder here, and Hugging Face does not give it"
                f" at the revision {revision or 'main'}: {error} Check the name, and log in if it is gated."
            ) from error
        return Path(found)

    # Some repositories also hold the same weights in another layout or precision.
    folder = download(SINGLE, "model-*-of-*.safetensors", *SIDE_FILES)
    return folder if any(folder.glob("*.safetensors")) else download("*.safetensors", *SIDE_FILES)


def _entry_of(folder: Path) -> Path:
    """The index or the single file of weights in a folder."""
    for pattern in SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors":
        found = sorted(folder.glob(pattern))
        if len(found) == 1 and not re.search(r"-\d+-of-\d+\.", found[0].name):
            return found[0]
        if found:
            names = [file.name for file in found[:3]]
            raise ValueError(
                f"{folder} holds {names}, but no {INDEX} that says which to read. Add it, or give one file."
            )
    if pickle := next((file for pattern in _PICKLES for file in folder.glob(pattern)), None):
        raise _pickle_error(pickle)
    raise FileNotFoundError(f"{folder} has no .safetensors file. If its weights are a pickle, {_HOW_TO_CONVERT}")


_HOW_TO_CONVERT = "load them with the library that wrote them, and save them with safetensors, as save_pretrained does."


def _pickle_error(file: Path) -> ValueError:
    return ValueError(
        f"{file} is a pickle, which can run any code, so it is not read. If you trust its weights, {_HOW_TO_CONVERT}"
    )


def _indexed(index: Path) -> dict[str, StoredTensor]:
    try:
        places = dict(json.loads(index.read_bytes())["weight_map"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index} is no index with a weight_map: {error!r}. Download or copy it again.") from None
    in_files = {}
    for place in dict.fromkeys(map(str, places.values())):
        # This does not resolve links, since Hugging Face's own cache is made of them.
        if Path(place).is_absolute() or ".." in Path(place).parts:
            raise ValueError(f"{index} points to {place}, which is outside its folder. Put that file beside the index.")
        in_files[place] = _tensors_in(index.parent / place)
    if missing := [name for name, place in places.items() if name not in in_files[place]]:
        raise ValueError(
            f"{index} puts {missing[0]} in {places[missing[0]]}, which lacks it. Use the files of one revision."
        )
    return {name: in_files[place][name] for name, place in places.items()}


def _tensors_in(path: Path) -> dict[str, StoredTensor]:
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
