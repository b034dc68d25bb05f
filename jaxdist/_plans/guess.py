"""The tensor-parallel split of the usual layers, by their names, for when there is no loss to read it from."""

import re
from collections.abc import Mapping

_COLUMN, _ROW = -1, -2
# In Flax's attention, a kernel has a dim of heads.
_HEADS = {"query/kernel": -2, "key/kernel": -2, "value/kernel": -2, "out/kernel": -3}
# The first and the second layer of an attention or an MLP, as Llama, GPT-2, T5 and their kin call them.
_FIRST_LAYER = re.compile(r"(q|k|v|kv|qkv|query|key|value|gate|up|gate_up)(_proj)?|w[qkvi]|wi_\d|c_attn|c_fc")
_SECOND_LAYER = re.compile(r"(o|out|down|c)_proj|o|wo|down")


def guess_splits(shapes: Mapping[str, tuple[int, ...]], size: int) -> dict[str, int]:
    """By leaf name, the dim to split: attention's heads, an embedding's rows, and dense layers by column, then row."""
    splits: dict[str, int] = {}
    split_width: dict[str, int] = {}  # by module, the width of the activations that a column split has left split
    for name in sorted(shapes, key=lambda name: (_narrows(shapes[name]), _layer_order(name))):
        shape, (layer, _, leaf) = shapes[name], name.rpartition("/")
        module, _, role = layer.rpartition("/")
        is_flax_attention = len(shape) > 2 and f"{module}/query/kernel".lstrip("/") in shapes
        if len(shape) < 2 or leaf not in ("embedding", "kernel"):
            continue
        if leaf == "embedding":
            dim = _ROW
        elif is_flax_attention and f"{role}/{leaf}" in _HEADS:
            dim = _HEADS[f"{role}/{leaf}"]
        elif _SECOND_LAYER.fullmatch(role):
            dim = _ROW
        elif _FIRST_LAYER.fullmatch(role):
            dim = _COLUMN
        else:
            dim = _ROW if split_width.pop(module, None) == shape[_ROW] else _COLUMN
        if shape[dim] % size:
            continue

        splits[name] = len(shape) + dim
        if dim == _COLUMN:
            split_width[module] = shape[_COLUMN]
        bias = name.removesuffix("kernel") + "bias"
        if bias in shapes and (dim == _COLUMN or role in ("query", "key", "value")):
            splits[bias] = len(shapes[bias]) + dim
    return splits


def _narrows(shape: tuple[int, ...]) -> bool:
    """An MLP widens first, whatever its layers are called."""
    return len(shape) > 1 and shape[-2] > shape[-1]


def _layer_order(name: str) -> list[str]:
    """Dense_2 before Dense_10, and the usual names of an MLP's second layer after those of its first."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", re.sub("down|out", "~", name))]
