"""What a checkpoint says about itself, and how a pytree is described in it.

A change to this file's fields needs a new `FORMAT`.
"""

import base64
import collections
import dataclasses
import json
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxdist._common.traits import traits_of, walk
from jaxdist._common.trees import PyTree, dtype_of, path_name
from jaxdist._plans.mesh import DATA
from jaxdist._training.state import TrainState

FORMAT = 4
_TAG = "__jaxdist__"  # marks what JSON has no form for
_MAX_METADATA_BYTES = 1_000_000


@dataclasses.dataclass(frozen=True)
class SavedLeaf:
    """One array of the state."""

    name: str
    path: list[Any]  # keys and attribute names; `[i]` is the i-th item of a sequence
    shape: list[int]  # as the user sees it, without the replica dim
    dtype: str
    per_replica: bool = False
    key_impl: str | None = None  # of a random key, whose data is what is stored
    checksum: int | None = None  # None if the array is empty, and so not stored
    left_out: bool = False  # a frozen weight, of which only the checksum is stored
    # How replicas merge. Without any of these it is by their mean.
    root: int | None = None  # only this replica's value counts
    weighted_by: str | None = None  # the leaf that holds each replica's weight
    additive: bool = False  # the sum over replicas is kept
    by_median: bool = False  # some replicas may hold garbage

    def opens_as(self, wanted: "SavedLeaf") -> bool:
        """Whether this leaf can be restored as `wanted`: it has the same shape, and the same dtype or an older one.

        Earlier releases kept master weights and their moments in half types, and sums of weights in float32.
        """
        is_master = self.path[0] in ("params", "opt_state") and self.dtype in ("bfloat16", "float16")
        is_sum = (self.path[0], self.shape, self.dtype) == ("opt_state", [], "float32")
        wider = "float32" if is_master else "float64" if is_sum else None
        return self.shape == wanted.shape and wanted.dtype in (self.dtype, wider)

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


@dataclasses.dataclass(frozen=True)
class StateManifest:
    """The description of one state in a checkpoint."""

    step: int  # of the checkpoint; the state's own count is one of its leaves
    replicas: int
    leaves: list[SavedLeaf]
    name: str | None = None  # its key, if a dict of states was saved
    first: int = 0  # the number on disk of its first leaf

    def match(self, wanted: Sequence[SavedLeaf], part: str | None = None) -> list[int]:
        """The index of each wanted leaf. They must be all the leaves of the state, or of its field `part`."""
        index = {leaf.name: i for i, leaf in enumerate(self.leaves) if part in (None, leaf.path[0])}
        names = {leaf.name for leaf in wanted}
        faults = [f"{name} is saved but not wanted" for name in index if name not in names]
        for leaf in wanted:
            if leaf.name not in index:
                faults.append(f"{leaf.name} is wanted but not saved")
            elif not (saved := self.leaves[index[leaf.name]]).opens_as(leaf):
                faults.append(f"{leaf.name} is saved as {saved} but wanted as {leaf}")
        if faults:
            faults.sort(key=lambda fault: not fault.startswith("params"))  # They are the cause of the others.
            more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
            which = "" if self.name is None else f" for {self.name!r}"
            raise ValueError(
                f"The checkpoint of step {self.step} is of a different model or optimizer{which}: "
                f"{'; '.join(faults[:5])}{more}. Build the same one, or load the parameters alone with "
                "restore_params()."
            )
        return [index[leaf.name] for leaf in wanted]


@dataclasses.dataclass(frozen=True)
class StepManifest:
    """All that a checkpoint holds beside its arrays."""

    step: int
    states: list[StateManifest]
    metadata: Any = None
    local_metadata: list[Any] | None = None  # by process
    data_shards: list[int] | None = None  # beside local metadata: which one each process read
    is_finite: bool = True  # whether training can go on from it; formats 1 and 2 do not say

    def to_json(self) -> dict[str, Any]:
        contents = dataclasses.asdict(self)
        return {"format": FORMAT, "checksum": _checksum(contents), "contents": contents}

    @classmethod
    def from_json(cls, data: dict[str, Any], step: int) -> Self:
        contents = data["contents"]
        if data["checksum"] != _checksum(contents):
            raise ValueError("its manifest does not match its checksum")
        if contents["step"] != step:
            raise ValueError(f"its folder holds step {contents['step']}")
        if data["format"] == 1:  # It holds one state, and no local metadata.
            state = {field: contents[field] for field in ("step", "replicas", "leaves")}
            contents = contents | {"states": [state], "local_metadata": None}
        states = [
            StateManifest(**state | {"leaves": [SavedLeaf(**leaf) for leaf in state["leaves"]]})
            for state in contents["states"]
        ]
        return cls(
            step,
            states,
            contents["metadata"],
            contents["local_metadata"],
            contents.get("data_shards"),
            contents.get("is_finite", True),
        )

    def select(self, names: Collection[str | None]) -> dict[str | None, StateManifest]:
        """The states with these names. None names a state that was saved alone."""
        saved = {manifest.name: manifest for manifest in self.states}
        if all(name in saved for name in names):
            return {name: saved[name] for name in names}
        if None in saved:
            raise ValueError(f"The checkpoint of step {self.step} holds one state, so `like` must not be a dict.")
        given = "is not a dict" if None in names else f"has the keys {list(names)}"
        raise ValueError(
            f"The checkpoint of step {self.step} holds the states {list(saved)}, but `like` {given}. "
            "Pass a dict with some or all of those keys."
        )


def check_names(leaves: Sequence[SavedLeaf]) -> None:
    for name, count in collections.Counter(leaf.name for leaf in leaves).items():
        if count > 1:
            raise ValueError(f"{count} leaves have the path {name!r}, so a checkpoint could mix them up. Rename one.")


def as_json(metadata: Any, argument: str = "metadata") -> Any:
    """`metadata` as JSON data that `from_json` turns back into it. Being a copy, it is safe from later changes."""

    def plain(x: Any) -> Any:
        match x:
            case np.generic() if x.dtype.kind not in "mM":
                return plain(x.item())
            case None | bool() | int() | float() | str():
                return x
            case list():
                return list(map(plain, x))
            case Mapping() if all(isinstance(key, str) and key != _TAG for key in x):
                return {key: plain(value) for key, value in x.items()}
            case Mapping():
                return {_TAG: ["dict", plain(list(x.items()))]}
            case tuple() if type(x) is tuple:
                return {_TAG: ["tuple", plain(list(x))]}
            case bytes():
                return {_TAG: ["bytes", base64.b64encode(x).decode()]}
            case np.ndarray() | jax.Array() if any(
                jnp.issubdtype(x.dtype, kind) for kind in (bool, jnp.integer, jnp.floating)
            ):
                return {_TAG: ["array", [x.tolist(), x.dtype.name, list(x.shape)]]}
        kind = f"value of type {x.dtype}" if hasattr(x, "dtype") else type(x).__name__
        raise TypeError(f"{argument} is stored as JSON, which cannot hold a {kind}. Convert it first.")

    text = json.dumps(plain(metadata))
    if len(text) > _MAX_METADATA_BYTES:
        raise ValueError(f"{argument} takes {len(text)} bytes, but at most 1 MB is stored. Keep arrays in `variables`.")
    return json.loads(text)


def from_json(data: Any) -> Any:
    def typed(node: dict[str, Any]) -> Any:
        match node.get(_TAG):
            case ["dict", items]:
                return dict(items)
            case ["tuple", items]:
                return tuple(items)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["array", [numbers, dtype, shape]]:
                return np.array(numbers, dtype).reshape(shape) if shape else numbers
        return node

    return json.loads(json.dumps(data), object_hook=typed)


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def describe(tree: PyTree, per_replica: frozenset[str] = frozenset()) -> list[SavedLeaf]:
    """The leaves of `tree`, in order, each with the way in which its replicas merge, as the chain's traits declare."""
    leaves, root = [], None
    weighted_by: dict[str, str] = {}  # both by the path of a field
    additive: set[str] = set()
    for path, node in walk(tree):
        name = path_name(path)
        if traits := traits_of(node):
            if traits.root is not None or traits.ends_root:
                root = _index(traits.root)
            weighted_by |= {f"{name}/{field}": f"{name}/{weight}" for field, weight in traits.weighted_by.items()}
            additive |= {f"{name}/{field}" for field in traits.additive}
            continue

        enclosing = [path_name(path[:length]) for length in range(len(path), 0, -1)]
        own_root = root if enclosing[-1] == "opt_state" else None
        shape = list(jnp.shape(node))
        leaf = SavedLeaf(
            name,
            _parts(path),
            shape=shape[1:] if name in per_replica else shape,
            dtype=str(_dtype(node)),
            per_replica=name in per_replica,
            root=own_root,
            weighted_by=next((weighted_by[field] for field in enclosing if field in weighted_by), None),
            additive=own_root is None and not additive.isdisjoint(enclosing),
            by_median=name in per_replica and isinstance(tree, TrainState) and tree.is_robust,
        )
        leaves.append(leaf)
    check_names(leaves)
    return leaves


def replica_count(state: TrainState) -> int:
    for path, x in jax.tree.leaves_with_path(state):
        if path_name(path) in state.per_replica:
            return x.shape[0]
    sharding = getattr(state.step, "sharding", None)
    if state.replicas:
        return state.replicas
    return sharding.mesh.shape.get(DATA, 1) if isinstance(sharding, jax.NamedSharding) else 1


def nest(leaves: Sequence[SavedLeaf], arrays: Iterable[jax.Array]) -> PyTree:
    """Dicts and lists with each array at its leaf's path, less the path's first key."""

    def build(entries: list[tuple[list[Any], jax.Array]]) -> PyTree:
        if not entries or not entries[0][0]:
            return entries[0][1] if entries else None
        is_sequence = isinstance(entries[0][0][0], list)
        groups: dict[Any, list[tuple[list[Any], jax.Array]]] = {}
        for (key, *rest), array in entries:
            groups.setdefault(key[0] if is_sequence else key, []).append((rest, array))
        if is_sequence:
            return [build(groups.get(index, [])) for index in range(max(groups) + 1)]
        return {key: build(group) for key, group in groups.items()}

    return build([(leaf.path[1:], array) for leaf, array in zip(leaves, arrays, strict=True)])


def _index(root: Any) -> int | None:
    """A state's root as a number. For a mere shape or a donated array it is None, and the saved root decides."""
    if isinstance(root, jax.Array):
        return None if root.is_deleted() else int(root.addressable_data(0).ravel()[0])
    return None if isinstance(root, jax.ShapeDtypeStruct) else root


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype_of(x), allow_extended_dtype=True)


def _parts(path: KeyPath) -> list[Any]:
    """A key path as JSON data, in the form that `SavedLeaf.path` describes."""

    def part(key: Any) -> Any:
        if isinstance(key, jax.tree_util.SequenceKey):
            return [key.idx]
        return key.key if type(getattr(key, "key", None)) is int else jax.tree_util.keystr((key,), simple=True)

    boxed = path[-1] == jax.tree_util.GetAttrKey("value")
    return [part(key) for key in (path[:-1] if boxed else path)]
