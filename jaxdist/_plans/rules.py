"""Placement by name: path rules, Flax's annotations, and the usual split of the usual layers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax

from jaxdist._plans.mesh import AXES, DATA, SEQUENCE, WEIGHT_AXES, devices_on

Rules: TypeAlias = Sequence[tuple[str, jax.P]]
Dims: TypeAlias = list[tuple[str, ...]]  # for each dim of an array, the axes that split it


def check_rules(rules: Any) -> Rules:
    pairs = tuple(rules.items() if isinstance(rules, Mapping) else rules or ())
    for rule in pairs:
        is_pair = isinstance(rule, tuple | list) and len(rule) == 2
        if not (is_pair and isinstance(rule[0], str | re.Pattern) and isinstance(rule[1], jax.P)):
            raise TypeError(
                f'The rule {rule!r} must be a regex and a spec, as in rules=[("kernel", P(None, "model"))].'
            )
        try:
            re.compile(rule[0])
        except re.error as error:
            raise ValueError(
                f"The rule {rule!r} does not start with a regex: {error}. Write .* for any text."
            ) from None
    return tuple(map(tuple, pairs))


def dims_of(spec: jax.P, ndim: int) -> Dims:
    return [tuple(jax.tree.leaves(entry)) for entry in spec] + [()] * (ndim - len(spec))


def spec_of(dims: Dims) -> jax.P:
    return jax.P(*(axes[0] if len(axes) == 1 else axes or None for axes in dims)) if any(dims) else jax.P()


def without_data(spec: jax.P) -> jax.P:
    """A replica's own view of a spec that was written for the global batch."""
    kept = (tuple(axis for axis in axes if axis != DATA) or None for axes in dims_of(spec, 0))
    return jax.P(*(entry if entry is jax.P.UNCONSTRAINED else axes for entry, axes in zip(spec, kept, strict=True)))


def stated_split(
    name: str, shape: tuple[int, ...], rules: Rules, annotation: jax.P | None, sizes: Mapping[str, int]
) -> tuple[Dims, str] | None:
    """The split that the first matching rule, or else the annotation, gives a leaf, and which of them it was."""
    for pattern, spec in rules:
        if re.search(pattern, name):
            source = f"rule {pattern!r}"
            return _fit(name, shape, spec, source, sizes), source
    return None if annotation is None else (_fit(name, shape, annotation, "annotation", sizes), "annotation")


def _fit(name: str, shape: tuple[int, ...], spec: jax.P, source: str, sizes: Mapping[str, int]) -> Dims:
    def refuse(problem: str) -> ValueError:
        return ValueError(f"{name} has shape {shape}, and its {source} gives {spec}: {problem}")

    dims = dims_of(spec, len(shape))
    axes = [axis for entry in dims for axis in entry]
    for axis in axes:
        if axis == DATA:
            raise refuse("every replica on 'data' holds the whole model. Shard over 'fsdp' instead.")
        if axis == SEQUENCE:
            raise refuse("'sequence' splits tokens, not weights. Shard over 'fsdp' instead.")
        if axis not in AXES:
            logical = ", or map the name with logical_rules=" if source == "annotation" else ""
            raise refuse(f"the mesh has no axis {axis!r}. Use one of {WEIGHT_AXES}{logical}.")
        if axes.count(axis) > 1:
            raise refuse(f"an axis can split one dim only. Name {axis!r} once.")
    if len(dims) > len(shape):
        raise refuse(f"that is {len(dims)} entries for {len(shape)} dims. Shorten the spec, or match fewer leaves.")
    for length, entry in zip(shape, dims, strict=True):
        if length % devices_on(entry, sizes):
            split = " x ".join(f"{axis}={sizes[axis]}" for axis in entry)
            raise refuse(f"{length} does not divide by {split}. Split another dim, or pad this one.")
    return dims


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
