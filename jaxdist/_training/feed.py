"""`trainer.feed`: each process's own batches, joined into global ones.

It takes a batch from the loader only when one is asked for, so the loader's position is always that of the batches
handed out. Loading and sending still overlap a step, because `step` does not wait for the devices.
"""

import ast
import contextlib
import dataclasses
import enum
import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist._common.trees import PyTree, is_key, named_leaves
from jaxdist._common.uneven import is_uneven
from jaxdist._plans.batches import (
    batch_shards,
    batch_size,
    batch_spec,
    checksum,
    from_own_rows,
    require_even,
    sent_to,
    shards_by_process,
)
from jaxdist._plans.mesh import axis_of_replicas, shards_of_a_replica
from jaxdist._plans.plan import Plan
from jaxdist._runtime.exchange import exchange, exchange_text


class RowTypes(NamedTuple):
    """The structure of a batch, and the shapes and dtypes of one row. Padding can be built from these."""

    treedef: Any
    leaves: list[tuple[str, list[int], str]]  # for each: its name, the shape of one row, and its dtype

    @classmethod
    def of(cls, batch: PyTree) -> Self:
        leaves = [(name, list(x.shape[1:]), str(x.dtype)) for name, x in named_leaves(batch)]
        return cls(jax.tree.structure(batch), leaves)

    @property
    def checksum(self) -> int:
        """A checksum of the names, shapes and dtypes. It is never 0, which stands for "none yet"."""
        return zlib.crc32(json.dumps(self.leaves).encode()) or 1

    def zeros(self, rows: int) -> PyTree:
        return self.treedef.unflatten([np.zeros((rows, *shape), jnp.dtype(dtype)) for _, shape, dtype in self.leaves])

    def to_text(self) -> str:
        """These types as JSON, with the structure only if it is of dicts, lists and tuples. A pickle could run code."""
        literal, skeleton = None, repr(self.treedef.unflatten([0] * len(self.leaves)))
        with contextlib.suppress(ValueError, SyntaxError):
            literal = skeleton if jax.tree.structure(ast.literal_eval(skeleton)) == self.treedef else None
        return json.dumps([literal, self.leaves])

    @classmethod
    def from_text(cls, text: str, own: Self | None, *, needs_structure: bool) -> Self:
        """Reads what `to_text` wrote. If that has no structure, this process's `own` types supply it.

        `needs_structure` says that some process has no types of its own. All processes then raise the same error.
        """
        literal, leaves = json.loads(text)
        if literal is not None:
            return cls(jax.tree.structure(ast.literal_eval(literal)), leaves)
        if needs_structure or own is None:
            raise TypeError(
                "A process has no batches at all, and cannot learn their structure, which is not made of dicts, lists "
                "and tuples. Use those, or give that process one batch with no rows."
            )
        return cls(own.treedef, leaves)

    def __str__(self) -> str:
        return ", ".join(f"{name or 'rows'}: {dtype}{shape}" for name, shape, dtype in self.leaves)


@dataclasses.dataclass(frozen=True, eq=False)
class FedBatch:
    """What a feed yields, for `step`, `evaluate` and `predict`. Its `len` is the number of examples of all processes.

    Attributes:
        arrays: The global batch, with any padding.
        is_real: For each of its rows, whether it is an example. None if all are.
        own_rows: Which of them this process gave. None for an uneven batch, all of which is every process's.
    """

    arrays: PyTree
    is_real: np.ndarray | None
    own_rows: np.ndarray | None

    def __len__(self) -> int:
        return batch_size(self.arrays) if self.is_real is None else int(self.is_real.sum())


class _Status(enum.IntEnum):
    LOADED = 0
    ENDED = 1
    FAILED = 2


class _Announcement(NamedTuple):
    """What a process tells the others about each batch that it loads."""

    status: int
    rows: int
    types: int  # a checksum of the types of its latest rows, or 0 if it has had none
    contents: int  # a checksum, where several processes must give the same rows


def feed(plan: Plan, batches: Iterable[PyTree]) -> Iterator[FedBatch]:
    if isinstance(batches, Mapping) or hasattr(batches, "shape") or not _is_iterable(batches):
        raise TypeError(
            f"feed takes an iterable of batches, such as a data loader or a list, but got a {type(batches).__name__}. "
            "For one batch, pass [batch]."
        )
    return _Feed(plan, batches)


def _is_iterable(x: Any) -> bool:
    return isinstance(x, Iterable) or hasattr(x, "__getitem__")


class _Feed(Iterator[FedBatch]):
    def __init__(self, plan: Plan, batches: Iterable[PyTree]) -> None:
        self._mesh, self._shards = plan.mesh, shards_by_process(plan.mesh)
        self._readers = len(set(self._shards.values()))  # Processes that must feed the same rows count as one.
        # A process's rows need no padding if they are a multiple of this.
        self._multiple = plan.replicas * shards_of_a_replica(plan.mesh.shape) // self._readers
        # A replica that spans several readers gets all the rows of each.
        self._slices = 1 if plan.replicas % self._readers else plan.replicas // self._readers
        if self._readers > 1 and not axis_of_replicas(plan.mesh.shape, plan.replicas):
            raise ValueError(
                f"A process feeds the replicas of its own devices, but under {plan} these do not have equally many. "
                "Use a multiple of data, or give trainer.step the same global batch in every process."
            )
        # `chain` delays the call of `iter`, which may fail too, until the other processes can be told.
        self._source = itertools.chain(batches)
        self._types: RowTypes | None = None
        self._longest = 0  # Ragged batches are all padded to the most rows so far, so that they share one program.
        self._has_ended = False

    def __next__(self) -> FedBatch:
        while not self._has_ended:
            self._has_ended = True  # It stays so if anything fails.
            batch, sent, announced = self._load_and_agree()
            self._has_ended = all(one.status == _Status.ENDED for one in announced.values())
            if any(one.rows for one in announced.values()):
                return self._joined(batch, sent, announced)
        raise StopIteration

    def _load_and_agree(self) -> tuple[PyTree, PyTree, dict[int, _Announcement]]:
        """This process's next batch on the host, the same on the devices or None, and each process's announcement."""
        batch = sent = None
        try:
            own = _Announcement(_Status.ENDED, 0, self._types.checksum if self._types else 0, 0)
            for loaded in self._source:
                batch = self._checked(loaded)
                self._types, rows = RowTypes.of(batch), max(map(len, jax.tree.leaves(batch)), default=1)
                contents = checksum(batch) if self._readers < len(self._shards) else 0
                own = _Announcement(_Status.LOADED, rows, self._types.checksum, contents)
                # The others most likely have as many rows, so these can travel while the last step still runs.
                sent = self._send(batch, rows) if rows and (rows % self._multiple == 0 or is_uneven(batch)) else None
                break
        except Exception:
            exchange(self._mesh, _Announcement(_Status.FAILED, 0, 0, 0))
            raise
        announced = {process: _Announcement(*numbers) for process, numbers in exchange(self._mesh, own).items()}
        self._require_agreement(announced)
        return batch, sent, announced

    def _checked(self, batch: PyTree) -> PyTree:
        """Checks `batch`, and converts it to NumPy arrays, except for JAX arrays that can stay on the devices."""

        def as_array(x: Any) -> Any:
            may_stay = isinstance(x, jax.Array) and self._readers == 1
            return np.asarray(x) if hasattr(x, "shape") and not may_stay else x

        batch = jax.tree.map(as_array, batch)
        if {getattr(x, "shape", ())[:1] for x in jax.tree.leaves(batch)} != {(0,)}:
            batch_size(batch)
        if self._readers > 1:
            require_even(batch)
        for name, x in named_leaves({"batch": batch}):
            if isinstance(x, np.ndarray) and x.dtype.kind in "OSUMm":
                raise TypeError(
                    f"{name} has dtype {x.dtype}, but devices take only numbers. Leave it out of the batch."
                )
        return batch

    def _require_agreement(self, announced: dict[int, _Announcement]) -> None:
        if failed := [process for process, one in announced.items() if one.status == _Status.FAILED]:
            raise RuntimeError(f"The loader of process {failed[0]} has failed, so all stop. Its own error says why.")
        if len({one.types for one in announced.values() if one.rows}) > 1:
            raise ValueError(
                f"The processes feed rows of different shapes or types. Process {jax.process_index()} has "
                f"{self._types}. Only the number of rows may differ, so pad all examples to one length."
            )
        first_with: dict[tuple[int, ...], int] = {}
        for process, one in announced.items():
            twin = first_with.setdefault(self._shards[process], process)
            if (one.rows, one.contents) != (announced[twin].rows, announced[twin].contents):
                raise ValueError(
                    f"Processes {twin} and {process} hold parts of one model, so they must feed the same rows, but "
                    "theirs differ. Split the data by plan.data_shard(), not by the process's index."
                )

    def _joined(self, batch: PyTree, sent: PyTree, announced: dict[int, _Announcement]) -> FedBatch:
        """The global batch, padded if the processes' rows differ in number or do not divide over the devices."""
        counts, process = {process: one.rows for process, one in announced.items()}, jax.process_index()
        own_rows = counts[process]
        if own_rows and is_uneven(batch):
            return FedBatch(sent, None, None)
        self._longest = max(self._longest, *counts.values())
        if len(set(counts.values())) == 1 and own_rows % self._multiple == 0:
            return FedBatch(sent, None, self._positions(process, own_rows, own_rows))

        rows = self._longest + -self._longest % self._multiple
        is_real = np.zeros(rows * self._readers, bool)
        for other, count in counts.items():
            is_real[self._positions(other, count, rows)] = True
        # The step puts a real example in the place of these zeros, which could give NaN.
        padded = self._types_for_all(announced).zeros(rows)
        if own_rows:
            for whole, own in zip(jax.tree.leaves(padded), jax.tree.leaves(batch), strict=True):
                whole[self._among_own(own_rows, rows)] = own
        return FedBatch(self._send(padded, rows), is_real, self._positions(process, own_rows, rows))

    def _among_own(self, count: int, rows: int) -> np.ndarray:
        """Where a process's `count` examples stand among its padded `rows`. Its replicas get equal slices."""
        replica, rank = np.divmod(np.arange(count), max(1, math.ceil(count / self._slices)))
        return replica * (rows // self._slices) + rank

    def _positions(self, process: int, count: int, rows: int) -> np.ndarray:
        """Where those examples stand in the global batch."""
        if self._readers == 1:
            return self._among_own(count, rows)
        by_shard = np.arange(rows * self._readers).reshape(batch_shards(self._mesh), -1)
        return by_shard[list(self._shards[process])].ravel()[self._among_own(count, rows)]

    def _types_for_all(self, announced: dict[int, _Announcement]) -> RowTypes:
        """The types of this batch's rows. A process that has no rows learns them from one that has."""
        sender = next(process for process, one in announced.items() if one.rows)
        if any(one.types != announced[sender].types for one in announced.values()):
            text = exchange_text(self._mesh, self._types.to_text() if self._types else "")[sender]
            needs_structure = not all(one.types for one in announced.values())
            self._types = RowTypes.from_text(text, self._types, needs_structure=needs_structure)
        assert self._types is not None
        return self._types

    def _send(self, batch: PyTree, rows: int) -> PyTree:
        if self._readers == 1:
            return sent_to(self._mesh, batch)
        sharding = NamedSharding(self._mesh, batch_spec(self._mesh))
        return jax.tree.map(lambda x: from_own_rows(x, sharding, rows * self._readers), batch)


def own_rows_of(results: PyTree, batch: FedBatch) -> PyTree:
    """The rows of `results` for the examples that this process gave, on the host."""

    def own(x: jax.Array) -> Any:
        if is_key(x):  # NumPy has no type for it.
            return jax.random.wrap_key_data(own(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        if x.is_fully_replicated:
            return np.array(x) if batch.own_rows is None else np.asarray(x)[batch.own_rows]
        by_first_row = dict(sorted({shard.index[0].start or 0: shard.data for shard in x.addressable_shards}.items()))
        held = np.concatenate([first + np.arange(len(rows)) for first, rows in by_first_row.items()])
        return np.concatenate(list(by_first_row.values()))[np.isin(held, np.asarray(batch.own_rows))]

    return jax.tree.map(own, results)
