"""Folders as libraries really write them, on disk and on a mock of Hugging Face, and saves that are killed."""

import fnmatch
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import save_file

import jaxdist as jd
from jaxdist._pretrained.files import StoredTensor

INDEX = "model.safetensors.index.json"


def folder_of(path, files):
    """A dict of arrays becomes safetensors, and anything else JSON."""
    for name, contents in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({key: np.full(2, x, "float32") for key, x in contents.items()}, path / name)
        else:
            (path / name).write_text(json.dumps(contents))
    return path


def values(pretrained):
    return {name: float(StoredTensor.read(x)[0]) for name, x in pretrained._files.tensors.items()}


def names_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def ones(**factors):
    return {name: np.full(2, x, "float32") for name, x in factors.items()}


SHARDED = {
    INDEX: {"weight_map": {"a": "model-00001-of-00001.safetensors", "b": "mtp.safetensors"}},
    "model-00001-of-00001.safetensors": {"a": 1},
    "mtp.safetensors": {"b": 2},
}
NEEDED = SHARDED | {
    **dict.fromkeys(["LICENSE", "modeling_own.py", "source.spm", "1_Pooling/config.json"], ""),
    "additional_chat_templates/tools.jinja": "",
    "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
    "2_Dense/model.safetensors": {"dense": 3},
}
UNNEEDED = {"onnx/config.json": "", "checkpoint-5/model.safetensors": {"a": 0}, "consolidated.safetensors": {"c": 0}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `remote` under any name. Offline, it fails as the real client does if a file is not cached."""

    def snapshot_download(name, revision, allow_patterns, ignore_patterns):
        state["revisions"].add(revision)
        for file in names_in(tmp_path / "remote"):
            is_allowed, is_ignored = (
                any(fnmatch.fnmatch(file, x) for x in some) for some in (allow_patterns, ignore_patterns)
            )
            if is_allowed and not is_ignored and not (tmp_path / "cache" / file).exists():
                if state["is_offline"]:
                    raise LocalEntryNotFoundError(file)
                (tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(tmp_path / "remote" / file, tmp_path / "cache" / file)
        return tmp_path / "cache"

    state = {"is_offline": False, "revisions": set()}
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return state


def test_a_download_and_an_export_have_all_that_the_model_needs_and_no_more(tmp_path, hub):
    remote = folder_of(tmp_path / "remote", NEEDED | UNNEEDED)
    for source, options in ("someone/model", {"revision": "v2"}), (remote, {}):
        jd.Pretrained(source, **options).save(ones(a=5, b=6), tmp_path / "out")
        assert names_in(tmp_path / "out") == names_in(tmp_path / "cache") == NEEDED.keys()
    assert hub["revisions"] == {"v2"}

    hub["is_offline"] = True
    (tmp_path / "cache/LICENSE").unlink()
    assert values(jd.Pretrained("someone/model")) == {"a": 1, "b": 2}
    (tmp_path / "cache/mtp.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="Hugging Face does not give it"):
        jd.Pretrained("someone/model")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jd.Pretrained("./no/such/folder")


@pytest.mark.parametrize("is_local", [True, False])
def test_a_subfolder_and_a_variant_are_chosen(tmp_path, hub, is_local):
    weights = {f"unet/diffusion_pytorch_model{x}.safetensors": {"w": len(x)} for x in ("", ".fp16")}
    remote = folder_of(tmp_path / "remote", weights | {"unet/config.json": {}, "vae/config.json": {}})
    source = remote if is_local else "someone/model"
    with pytest.raises(FileNotFoundError, match=r"has the parts \['unet', 'vae'\]. Choose one with subfolder="):
        jd.Pretrained(source)
    assert values(jd.Pretrained(source, subfolder="unet")) == {"w": 0}
    half = jd.Pretrained(source, subfolder="unet", variant="fp16")
    half.save(ones(w=7), tmp_path / "out")
    assert values(half) == {"w": 5} and names_in(tmp_path / "out") == {
        "config.json",
        "diffusion_pytorch_model.fp16.safetensors",
    }
    with pytest.raises(FileNotFoundError, match="no weights of variant='bf16'"):
        jd.Pretrained(source, subfolder="unet", variant="bf16")


def test_a_relative_source_is_still_found_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path / "source", SHARDED).parent)
    pretrained = jd.Pretrained("source")
    monkeypatch.chdir("source")
    pretrained.save(ones(a=5, b=6), tmp_path / "out")
    assert values(jd.Pretrained(tmp_path / "out")) == {"a": 5, "b": 6}


LAYOUTS = {"sharded": SHARDED, "single": {"model.safetensors": {"a": 1, "b": 2}}}


@pytest.mark.parametrize("old", LAYOUTS)
@pytest.mark.parametrize("new", LAYOUTS)
def test_wherever_a_save_over_an_export_is_killed_one_whole_model_is_there(tmp_path, monkeypatch, old, new):
    out, seen = folder_of(tmp_path / "out", LAYOUTS[old]), []
    pretrained = jd.Pretrained(folder_of(tmp_path / "source", LAYOUTS[new]))

    def looking_first(change):
        return lambda *args, **options: seen.append(values(jd.Pretrained(out))) or change(*args, **options)

    for name in "replace", "unlink":
        monkeypatch.setattr(Path, name, looking_first(getattr(Path, name)))
    pretrained.save(ones(a=5, b=6), out)
    assert seen and all(x in ({"a": 1, "b": 2}, {"a": 5, "b": 6}) for x in seen)
    assert values(jd.Pretrained(out)) == {"a": 5, "b": 6} and not list(out.glob("*saving*"))
