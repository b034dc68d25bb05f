"""The settings that are one of a few names, and how a typed name is recognised."""

import difflib
import enum
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

T = TypeVar("T")


def bare(name: str) -> str:
    """`name` without case or separators, so that `DataParallel` and `data-parallel` are the same."""
    return re.sub(r"[\s_-]", "", name).lower()


def choose(what: str, value: Any, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """The one of `names` that `value` spells."""
    names = list(names)
    spellings = {bare(spelling): name for spelling, name in [*(aliases or {}).items(), *zip(names, names, strict=True)]}
    typed = bare(value) if isinstance(value, str) else ""
    if typed in spellings:
        return spellings[typed]
    nearest = difflib.get_close_matches(typed, spellings, n=1)
    hint = f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    raise ValueError(f"Unknown {what} {reprlib.repr(value)}.{hint} Choose from: {', '.join(names) or 'nothing'}.")


class _Choice(enum.StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self:
        aliases = {name: member.value for name, member in cls.__members__.items()}
        aliases |= {f"{cls.__name__}.{name}": value for name, value in aliases.items()}
        return cls(choose(cls.__name__, value, (member.value for member in cls), aliases))


class DistributedStrategy(_Choice):
    """How the devices share the work. Any spelling of a name or value is accepted.

    >>> jd.DistributedStrategy("data-parallel")
    <DistributedStrategy.DATA_PARALLEL: 'data'>
    """

    DATA_PARALLEL = "data"
    MODEL_PARALLEL = "model"
    HYBRID_PARALLEL = "hybrid"
    PIPELINE_PARALLEL = "pipeline"
    FULLY_SHARDED = "fsdp"
    AUTO = "auto"


class GradientStrategy(_Choice):
    """How replicas agree on a gradient: all get the mean, the root steps and broadcasts, or each keeps its own."""

    ALL_REDUCE = "all_reduce"
    REDUCE_TO_ROOT = "reduce_to_root"
    NO_SYNC = "no_sync"


class LearningRateScaling(_Choice):
    """How the learning rate grows with the number of devices that split the batch."""

    LINEAR = "linear"
    SQUARE_ROOT = "sqrt"
    NONE = "none"
