"""Finds tied weights that the files store more than once, such as an embedding table and the head.

The files do not record ties. A tied tensor equals its twin, but so may that of a teacher or of a moving average, which
must stay as it is. Such a second model shows in its name, or in the other tensors beside it, which are copies too.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jaxdist._pretrained.files import Tensor, whole

_WORDS_FOR_A_COPY = {"teacher", "ema", "avg", "average", "averaged", "swa", "shadow", "ref", "reference"}


class Ties:
    """The ties between the tensors that `convert` reads, which `read` names, and the others."""

    def __init__(self, tensors: Sequence[Tensor], read: Collection[str]) -> None:
        self._tensors, self._read = {tensor.name: tensor for tensor in tensors}, read
        self._first_row = functools.cache(_first_row)

    def twins_of(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that are read, and to which this one may be tied. Of several, those whose names are nearest."""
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

    def is_in_doubt(self, tensor: Tensor, twin: Tensor) -> bool:
        """Whether `tensor` is in a second model with the layers of its twin's, but with other weights in them.

        That may be a tower which shares the table, or an average from a run in which the table was frozen.
        """
        return any(len(pairs) > 1 and None not in pairs.values() for pairs in self._counterparts(tensor, twin))

    def _counterparts(self, tensor: Tensor, twin: Tensor) -> Iterator[dict[Tensor, Tensor | None]]:
        """For each unread module around `tensor` that could mirror one around `twin`, its tensors and their matches."""
        for own, other in itertools.product(_modules_around(tensor.name), _modules_around(twin.name)):
            if own + twin.name.removeprefix(other) not in self._tensors:
                continue
            members = [x for name, x in self._tensors.items() if name.startswith(own)]
            if not any(x.name in self._read for x in members):
                yield {x: self._tensors.get(other + x.name.removeprefix(own)) for x in members}

    def _is_a_copy(self, pairs: dict[Tensor, Tensor | None]) -> bool:
        matched = [(x, match) for x, match in pairs.items() if match is not None]
        return len(matched) > 1 and all(itertools.starmap(self._start_alike, matched))

    def _start_alike(self, first: Tensor, second: Tensor) -> bool:
        is_same_type = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_same_type and self._first_row(first) == self._first_row(second)


def _first_row(tensor: Tensor) -> bytes:
    """All of a vector. It tells most tensors apart, at little cost."""
    box = (slice(0, 1), *whole(tensor.shape[1:])) if len(tensor.shape) > 1 else None
    return tensor.read(box).tobytes()


def _may_be_tied(first: str, second: str) -> bool:
    """False if the names are those of one weight in two layers, or if one of them says that it is in a copy."""
    words, other_words = (re.findall("[a-z]+", name.lower()) for name in (first, second))
    return words != other_words and _WORDS_FOR_A_COPY.isdisjoint(set(words) ^ set(other_words))


def _modules_around(name: str) -> list[str]:
    """For `"a.b.weight"`, these are `""`, `"a."` and `"a.b."`."""
    return ["", *(name[: separator.end()] for separator in re.finditer("[./]", name))]


def _shared_depth(first: str, second: str) -> int:
    return len(set(_modules_around(first)) & set(_modules_around(second)))
