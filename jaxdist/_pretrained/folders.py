"""Finds a model's files in a folder or on Hugging Face: its weights, and the others that an export needs too."""

import contextlib
import fnmatch
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdist._pretrained.files import StoredTensor, indexed_tensors, places_in, tensors_in

# Settings, tokenizers, chat templates and the model's own code, which is copied but never run.
_SIDE_FILES = "*.json *.txt *.model *.spm *.bpe *.codes *.tiktoken *.jinja *.py LICENSE* NOTICE*".split()  # noqa: SIM905
_OTHER_FORMATS = "onnx", "openvino", "coreml", "original", "runs", "checkpoint-*", ".*", "__pycache__"  # folders
_PICKLES = "*.bin", "*.pt", "*.pth", "*.ckpt"
_STEMS = "model", "diffusion_pytorch_model", "adapter_model"  # as Transformers, diffusers and PEFT name their files
_HOW_TO_CONVERT = "load them with the library that wrote them, and save them with safetensors, as save_pretrained does."


class ModelFiles(NamedTuple):
    """The files of one model.

    Attributes:
        entry: The file that a reader opens first: the index, or the only file of weights.
        tensors: Where each tensor is, by name.
        side_files: The others in its folder or below. There are none if the source was a single file.
    """

    entry: Path
    tensors: dict[str, StoredTensor]
    side_files: list[Path]


def find_files(
    source: str | os.PathLike[str], revision: str | None, subfolder: str | None, variant: str | None
) -> ModelFiles:
    path = Path(source).expanduser().absolute()  # The process may change its directory before it saves.
    if not path.exists():
        path = _downloaded(source, revision, subfolder, variant)
    elif revision is not None:
        raise ValueError(f"revision={revision!r} is for a Hugging Face name, but {path} is on disk. Leave it out.")
    if path.is_file():
        if subfolder or variant:
            raise ValueError(f"subfolder and variant choose among a folder's files, but {path} is one. Leave them out.")
        entry, side_files = path, []
    else:
        entry = _entry_of(path / (subfolder or ""), variant)
        side_files = sorted(_side_files(entry.parent, _module_folders(entry.parent)))
    if any(map(entry.match, _PICKLES)):
        raise _pickle_error(entry)
    return ModelFiles(entry, indexed_tensors(entry) if entry.suffix == ".json" else tensors_in(entry), side_files)


def entry_names(stem: str, variant: str | None) -> tuple[str, str]:
    """The names of a model's single file, and of its index. Readers look for them in this order."""
    suffix = f".{variant}" if variant else ""
    return f"{stem}{suffix}.safetensors", f"{stem}.safetensors.index{suffix}.json"


def rivals_of(entry: Path) -> list[str]:
    """The names under which a reader would find this model in its folder, other than the entry's own."""
    found = re.fullmatch(r"([^.]+)(?:\.(\w+))?\.safetensors(?:\.index(?:\.(\w+))?\.json)?", entry.name)
    return [name for name in entry_names(found[1], found[2] or found[3]) if name != entry.name] if found else []


def _entry_of(folder: Path, variant: str | None) -> Path:
    """The index or the single file of weights in a folder."""
    single, index = entry_names("*", variant and glob.escape(variant))
    for pattern in (*(name for stem in _STEMS for name in entry_names(stem, variant)), index, single):
        found = sorted(folder.glob(pattern))
        if len(found) == 1 and not re.search(r"-\d+-of-\d+\.", found[0].name):
            return found[0]
        if found:
            raise ValueError(
                f"{folder} holds {[file.name for file in found[:3]]}, but no {entry_names('model', variant)[1]} that "
                "says which to read. Add it, give one file, or choose with variant=."
            )
    if others := sorted(file.name for file in folder.glob("*.safetensors")):
        raise FileNotFoundError(f"{folder} has no weights of variant={variant!r}, but has {others[:3]}. Choose theirs.")
    in_subfolders = *folder.glob("*/*.safetensors"), *folder.glob("*/config.json")
    if parts := sorted({file.parent.name for file in in_subfolders}):
        raise FileNotFoundError(f"{folder} has no weights, but has the parts {parts}. Choose one with subfolder=.")
    if pickle := next((file for pattern in _PICKLES for file in folder.glob(pattern)), None):
        raise _pickle_error(pickle)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} does not exist. Correct the subfolder.")
    raise FileNotFoundError(f"{folder} has no .safetensors file. If its weights are a pickle, {_HOW_TO_CONVERT}")


def _pickle_error(file: Path) -> ValueError:
    return ValueError(
        f"{file} is a pickle, which can run any code, so it is not read. If you trust its weights, {_HOW_TO_CONVERT}"
    )


def _module_folders(folder: Path) -> list[Path]:
    """The folders of a sentence-transformers model's later modules, which may have weights of their own."""
    listing = folder / "modules.json"
    return [folder / x["path"] for x in json.loads(listing.read_bytes()) if x.get("path")] if listing.is_file() else []


def _side_files(folder: Path, module_folders: Sequence[Path]) -> Iterator[Path]:
    patterns = [*_SIDE_FILES, *["*.safetensors"] * (folder in module_folders)]
    for path in folder.iterdir():
        if path.is_file() and any(map(path.match, patterns)) and ".index." not in path.name:
            yield path
        elif path.is_dir() and not path.is_symlink() and (path in module_folders or not _is_another_model(path)):
            yield from _side_files(path, module_folders)


def _is_another_model(folder: Path) -> bool:
    """Whether a folder holds a checkpoint, an earlier export, or the same model in another format."""
    has_weights = any(any(folder.glob(pattern)) for pattern in ("*.safetensors", *_PICKLES))
    return has_weights or any(fnmatch.fnmatch(folder.name, name) for name in _OTHER_FORMATS)


def _downloaded(
    source: str | os.PathLike[str], revision: str | None, subfolder: str | None, variant: str | None
) -> Path:
    """The folder in Hugging Face's cache. Of the weights, which may be there in several forms, it fetches only one."""
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) or ".safetensors" in source:
        raise FileNotFoundError(f"{source} does not exist. Give a .safetensors file, a folder, or a Hugging Face name.")
    import huggingface_hub  # It takes a while to import, and only a name needs it.
    from huggingface_hub.errors import LocalEntryNotFoundError

    prefix = f"{glob.escape(subfolder.strip('/'))}/" if subfolder else ""

    def download(*patterns: str, ignored: Sequence[str] = ()) -> Path:
        allow, ignore = ([prefix + pattern for pattern in some] for some in (patterns, ignored))
        return Path(
            huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=allow, ignore_patterns=ignore)
        )

    try:
        root = download(*(name for stem in _STEMS for name in entry_names(stem, variant)))
        folder = root / (subfolder or "")
        if not any((folder / name).exists() for stem in _STEMS for name in entry_names(stem, variant)):
            download(*entry_names("*", variant), ignored=["*/*"])
        with contextlib.suppress(LocalEntryNotFoundError):  # Without a connection, those in the cache will do.
            download(*_SIDE_FILES, ignored=[f"{name}/*" for name in _OTHER_FORMATS])
            if module_folders := _module_folders(folder):
                download(*(f"{glob.escape(str(x.relative_to(folder)))}/*.safetensors" for x in module_folders))
    except (OSError, ValueError) as error:
        raise _download_error(source, revision, error) from error
    if (entry := _entry_of(folder, variant)).suffix == ".json":
        names = list(map(glob.escape, set(places_in(entry).values())))
        try:
            download(*names)
        except (OSError, ValueError) as error:
            raise _download_error(source, revision, error) from error
    return root


def _download_error(source: str, revision: str | None, error: Exception) -> FileNotFoundError:
    return FileNotFoundError(
        f"{source!r} is no file or folder here, and Hugging Face does not give it at the revision "
        f"{revision or 'main'}: {error} Check the name, and log in if it is gated."
    )
