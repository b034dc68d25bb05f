"""The tensor-parallel split of Flax's standard layers, for when there is no loss to read it from."""

import re
from collections.abc import Mapping

_HEADS = {"query/kernel": -2, "key/kernel": -2, "value/kernel": -2, "out/kernel": -3}


def guess_splits(shapes: Mapping[str, tuple[int, ...]], size: int) -> dict[str, int]:
    """By leaf name, the dim to split: attention's heads, an embedding's rows, and dense layers by column, then row."""
    splits: dict[str, int] = {}
    wide: dict[str, int] = {}  # by module, the width of activations that a column split has left split
    for name in sorted(shapes, key=lambda name: (_narrows(shapes[name]), _layer_order(name))):
        shape, (layer, _, leaf) = shapes[name], name.rpartition("/")
        module, _, role = layer.rpartition("/")
        sibling = f"{module}/query/kernel".lstrip("/")
        if leaf == "embedding" and len(shape) > 1:
            dim = -2
        elif f"{role}/{leaf}" in _HEADS and len(shape) > 2 and sibling in shapes:
            dim = _HEADS[f"{role}/{leaf}"]
        elif leaf == "kernel" and len(shape) > 1:
            dim = -2 if wide.pop(module, None) == shape[-2] else -1
        else:
            continue
        if shape[dim] % size:
            continue
        splits[name] = len(shape) + dim
        if dim == -1:
            wide[module] = shape[-1]
        bias = name.removesuffix("kernel") + "bias"
        if bias in shapes and (dim == -1 or role in ("query", "key", "value")):
            splits[bias] = len(shapes[bias]) + dim
    return splits


def _narrows(shape: tuple[int, ...]) -> bool:
    """An MLP widens first, whatever its layers are called."""
    return len(shape) > 1 and shape[-2] > shape[-1]


def _layer_order(name: str) -> list[str]:
    """Dense_2 before Dense_10, and the usual names of an MLP's second layer after those of its first."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", re.sub("down|out", "~", name))]
