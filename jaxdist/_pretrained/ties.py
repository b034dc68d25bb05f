"""Finds tied weights that the files store more than once, such as an embedding table and the output head.

The files do not record ties. A tied tensor equals another one, its "twin". But so may a tensor of a teacher or of a
moving average, which must stay as it is when the model is saved. Such a second model is recognised by its name, or by
the other tensors in its module being copies too.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jaxdist._pretrained.files import StoredTensor, full_box

_WORDS_FOR_A_COPY = {"teacher", "ema", "avg", "average", "averaged", "swa", "shadow", "ref", "reference"}


class Ties:
    """Finds the ties between the tensors that `convert` reads, whose names are `read`, and the other tensors."""

    def __init__(self, tensors: Sequence[StoredTensor], read: Collection[str]) -> None:
        self._tensors, self._read = {tensor.name: tensor for tensor in tensors}, read
        self._first_row = functools.cache(_first_row)

    def twins_of(self, tensor: StoredTensor) -> list[StoredTensor]:
        """The tensors that are read, and to which `tensor` may be tied. Of several, those with the closest names."""
        if not tensor.shape or not all(tensor.shape):
            return []
        candidates = [
            other
            for other in self._tensors.values()
            if other.name in self._read
            and _may_be_tied(tensor.name, other.name)
            and self._start_alike(tensor, other)
            and not any(map(self._is_a_copy, self._counterparts(tensor, other)))
        ]
        if not candidates:
            return []
        values = tensor.read()
        if (values == values.flat[0]).all():  # Zeros and ones are equal because they were initialised so.
            return []
        twins = [other for other in candidates if np.array_equal(other.read(), values)]
        nearest = max((_shared_depth(tensor.name, other.name) for other in twins), default=0)
        return [other for other in twins if _shared_depth(tensor.name, other.name) == nearest]

    def is_in_doubt(self, tensor: StoredTensor, twin: StoredTensor) -> bool:
        """Whether `tensor` is in a second model that has the same layers as its twin's, but other weights in them.

        That may be a second tower that shares the embedding table, which is a tie. Or it may be a moving average from a
        run in which the table was frozen, which is not.
        """
        return any(len(pairs) > 1 and None not in pairs.values() for pairs in self._counterparts(tensor, twin))

    def _counterparts(
        self, tensor: StoredTensor, twin: StoredTensor
    ) -> Iterator[dict[StoredTensor, StoredTensor | None]]:
        """Pairs up the tensors of each unread module around `tensor` with those of a module around `twin`.

        A tensor that has no counterpart of the same name is paired with None.
        """
        for own, other in itertools.product(_modules_around(tensor.name), _modules_around(twin.name)):
            if own + twin.name.removeprefix(other) not in self._tensors:
                continue
            members = [x for name, x in self._tensors.items() if name.startswith(own)]
            if not any(x.name in self._read for x in members):
                yield {x: self._tensors.get(other + x.name.removeprefix(own)) for x in members}

    def _is_a_copy(self, pairs: dict[StoredTensor, StoredTensor | None]) -> bool:
        matched = [(x, match) for x, match in pairs.items() if match is not None]
        return len(matched) > 1 and all(itertools.starmap(self._start_alike, matched))

    def _start_alike(self, first: StoredTensor, second: StoredTensor) -> bool:
        is_same_type = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_same_type and self._first_row(first) == self._first_row(second)


def _first_row(tensor: StoredTensor) -> bytes:
    """The bytes of the first row, or of a whole vector. They tell most tensors apart, and are cheap to read."""
    box = (slice(0, 1), *full_box(tensor.shape[1:])) if len(tensor.shape) > 1 else None
    return tensor.read(box).tobytes()


def _may_be_tied(first: str, second: str) -> bool:
    """False if the names differ only in their numbers, as in two layers, or if only one has a word such as "ema"."""
    words, other_words = (re.findall("[a-z]+", name.lower()) for name in (first, second))
    return words != other_words and _WORDS_FOR_A_COPY.isdisjoint(set(words) ^ set(other_words))


def _modules_around(name: str) -> list[str]:
    """For `"a.b.weight"`, these are `""`, `"a."` and `"a.b."`."""
    return ["", *(name[: separator.end()] for separator in re.finditer("[./]", name))]


def _shared_depth(first: str, second: str) -> int:
    """How many enclosing modules two names have in common."""
    return len(set(_modules_around(first)) & set(_modules_around(second)))
