"""Moves a module's weights between PyTorch, NumPy and their files, and makes the tensors that no file has."""

import collections
import difflib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import ArrayLike
from torchax.ops.mappings import t2j_dtype

from jaxdist._pretrained.pretrained import Pretrained
from jaxdist._torch import hugging_face

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def named_once(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and the buffers. A tied tensor has only the first of its names."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def all_names(module: torch.nn.Module) -> dict[str, list[str]]:
    """For each name of `named_once`, all the names of that tensor."""
    names = collections.defaultdict(list)
    every = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    for name, x in itertools.chain(*every):
        names[id(x)].append(name)
    return {own[0]: own for own in names.values()}


def as_array(x: torch.Tensor) -> Any:
    """`x` in NumPy, without a copy if it is on the CPU, or its shape if it is on the meta device."""
    dtype = t2j_dtype(x.dtype)
    if x.is_meta:
        return jax.ShapeDtypeStruct(tuple(x.shape), jax.dtypes.canonicalize_dtype(dtype))
    # PyTorch gives NumPy no bfloat16, so floats cross as their bits.
    x = x.detach().cpu()
    return x.view(_INTEGERS[x.element_size()]).numpy().view(dtype) if x.is_floating_point() else x.numpy()


def sources_of(module: torch.nn.Module, named: Mapping[str, torch.Tensor], weights: Pretrained | None) -> Any:
    """What `trainer.init` takes for these tensors: their arrays, or with `weights` the way to read those they lack."""
    arrays = {name: as_array(x) for name, x in named.items()}
    if weights is None:
        return arrays
    lacking = {name: x for name, x in arrays.items() if named[name].is_meta}

    def convert(stored: dict[str, jax.Array]) -> dict[str, Any]:
        found, names = hugging_face.by_modules_names(module, stored), all_names(module)
        read = {name: _stored_as(names[name], like, found, weights) for name, like in lacking.items()}
        return arrays | read

    return weights.map(convert)


def _stored_as(names: list[str], like: Any, found: Mapping[str, jax.Array], weights: Pretrained) -> jax.Array:
    x = next((found[name] for name in names if name in found), None)
    if x is None:
        raise LookupError(
            f"The module's {names[0]} is on the meta device, but {weights} has no such tensor. The nearest are "
            f"{difflib.get_close_matches(names[0], found, cutoff=0)}. Use the files of this model. If it is a new "
            "layer, such as a classifier's head, make that layer off the meta device."
        )
    if x.shape != like.shape:
        raise LookupError(
            f"The module's {names[0]} has the shape {like.shape}, but in {weights} it has {x.shape}. Make the module "
            "from the settings of those files."
        )
    return x.astype(like.dtype)


def write(module: torch.nn.Module, arrays: Mapping[str, ArrayLike]) -> None:
    named, names = named_once(module), all_names(module)
    for name, x in arrays.items():  # Nothing is written unless all of it fits.
        if name not in named or np.shape(x) != named[name].shape:
            own = f"it has the shape {tuple(named[name].shape)}" if name in named else "it has no such tensor"
            raise ValueError(
                f"{name} has the shape {np.shape(x)}, but in the module {own}. Give a dict like model.params, as from "
                "trainer.params(state, host=True)."
            )
    for name, x in arrays.items():
        old, array = named[name], np.array(x)
        is_narrow_float = jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4
        new = torch.from_numpy(array.astype(np.float32) if is_narrow_float else array).to(old.dtype)
        if old.is_meta:
            _replace(module, names[name], new)
        else:
            with torch.no_grad():
                old.copy_(new)


def _replace(module: torch.nn.Module, names: list[str], new: torch.Tensor) -> None:
    """Puts `new` in the place of a tensor, under all its names."""
    places = [(module.get_submodule(path), attribute) for path, _, attribute in (x.rpartition(".") for x in names)]
    if isinstance(old := getattr(*places[0]), torch.nn.Parameter):
        new = torch.nn.Parameter(new, old.requires_grad)
    for owner, attribute in places:
        setattr(owner, attribute, new)


def fill_what_files_lack(module: torch.nn.Module) -> None:
    """Gives values to the tensors on the meta device that are never stored: some buffers, and new adapters."""
    stored, names = set(module.state_dict(keep_vars=True)), all_names(module)
    meta = {name: x for name, x in named_once(module).items() if x.is_meta}
    lacking = {name: x for name, x in meta.items() if name not in stored or hugging_face.is_of_adapter(name)}
    paths = dict.fromkeys(name.rpartition(".")[0] for name in lacking)

    def initialized(filler: int) -> dict[str, torch.Tensor]:
        for name, x in lacking.items():
            _replace(module, names[name], torch.full(x.shape, filler, dtype=x.dtype, device="cpu"))
        with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # All processes must make the same adapters.
            for path in paths:
                _initialize(list(_with_ancestors(module, path)))
        return {name: x.clone() for name, x in named_once(module).items() if name in lacking}

    # What the module's own code has not written keeps the filler, and so differs between two tries.
    first, second = initialized(0), initialized(1)
    if unset := [name for name in lacking if not torch.equal(first[name], second[name])]:
        for name, x in lacking.items():
            _replace(module, names[name], x)
        raise ValueError(
            f"{unset[0]} is on the meta device and in no file, and neither _init_weights nor reset_parameters gives it "
            "a value. Set it to a real tensor before you make the TorchModel."
        )


def _with_ancestors(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    """The submodule at `path`, and then those around it, each with its own name."""
    parts = path.split(".")
    for length in range(len(parts), -1, -1):
        yield ".".join(parts[length - 1 : length]), module.get_submodule(".".join(parts[:length]))


def _initialize(lineage: list[tuple[str, torch.nn.Module]]) -> None:
    """Runs the code that initializes the first of these modules, unless that would overwrite real weights."""
    (_, module), *_ = lineage
    if hugging_face.initialize_adapter(lineage) or not all(x.is_meta for x in module.parameters()):
        return
    if model := next((x for _, x in lineage if hasattr(type(x), "_init_weights")), None):
        model._init_weights(module)
    elif hasattr(module, "reset_parameters"):
        module.reset_parameters()
