"""Reading each setting as people write it: in Python, or in a file, where any value may be text."""

import contextlib
import difflib
import enum
import inspect
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, Self, TypeVar

from jax.sharding import PartitionSpec

from jaxdist import averaging, compression
from jaxdist._analysis.precision import PRECISIONS
from jaxdist._common.compiler import checked_options
from jaxdist._plans.mesh import AXES
from jaxdist._plans.plan import ZERO_STAGES
from jaxdist._plans.schedule import SCHEDULES
from jaxdist._runtime import BACKENDS

T = TypeVar("T")


def normalized(name: str) -> str:
    """`name` without case or separators, so that `DataParallel` and `data-parallel` are the same."""
    return re.sub(r"[\s_-]", "", name).lower()


def choose(what: str, value: Any, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """The one of `names` that `value` spells. `what` names the kind of thing, for the error."""
    names = list(names)
    spellings = {normalized(alias): name for alias, name in (aliases or {}).items()}
    spellings |= {normalized(name): name for name in names}
    typed = normalized(value) if isinstance(value, str) else ""
    if typed in spellings:
        return spellings[typed]
    nearest = difflib.get_close_matches(typed, spellings, n=1)
    hint = f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    raise ValueError(f"Unknown {what} {reprlib.repr(value)}.{hint} Choose from: {', '.join(names) or 'nothing'}.")


class _AnySpellingEnum(enum.StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self:
        aliases = {name: member.value for name, member in cls.__members__.items()}
        aliases |= {f"{cls.__name__}.{name}": value for name, value in aliases.items()}
        return cls(choose(cls.__name__, value, (member.value for member in cls), aliases))


class DistributedStrategy(_AnySpellingEnum):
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


class GradientStrategy(_AnySpellingEnum):
    """How replicas agree on a gradient: all get the mean, the root steps and broadcasts, or each keeps its own."""

    ALL_REDUCE = "all_reduce"
    REDUCE_TO_ROOT = "reduce_to_root"
    NO_SYNC = "no_sync"


class LearningRateScaling(_AnySpellingEnum):
    """How the learning rate grows with the number of devices that split the batch."""

    LINEAR = "linear"
    SQUARE_ROOT = "sqrt"
    NONE = "none"


_TRUTH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS_FOR_NONE = ("", "~", "none", "null")
_AVERAGING = tuple(name for name in averaging.__all__ if name.islower())
_COMPRESSION = ("bfloat16", "int8", "quantized", "top_k", "power_sgd")


class FrozenTable(Mapping[str, Any]):
    """A mapping that cannot change, so that a config stays frozen and hashable."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def is_unset(name: str, value: Any) -> bool:
    """Whether a setting's value asks for the default. For `shard`, "none" is a choice of its own."""
    is_choice = name == "shard" and isinstance(value, str) and value.strip().lower() == "none"
    return literal(value) is None and not is_choice


def literal(value: Any) -> Any:
    """The number, truth value or None that a text spells; anything else as it is."""
    if not isinstance(value, str):
        return value
    if (word := value.strip().lower()) in _TRUTH_WORDS or word in _WORDS_FOR_NONE:
        return _TRUTH_WORDS.get(word)
    for kind in int, float:
        with contextlib.suppress(ValueError):
            return kind(word)
    return value


def with_canonical_keys(what: str, table: Mapping[Any, Any], names: Iterable[str]) -> dict[str, Any]:
    """`table` with each key in its proper spelling."""
    entries = {}
    for key, value in table.items():
        if (name := choose(what, key, names)) in entries:
            raise ValueError(f"The {what} {name!r} is given twice, the second time as {key!r}. Remove one.")
        entries[name] = value
    return entries


def make(module: ModuleType, recipe: Any) -> Any:
    """The averaging strategy or compressor that a name or a table describes; an object as it is."""
    if not isinstance(recipe, str | FrozenTable):
        return recipe
    options = {"name": recipe} if isinstance(recipe, str) else dict(recipe)
    options |= {"weights": make(module, options["weights"])} if "weights" in options else {}
    return getattr(module, options.pop("name"))(**options)


def _expected(rule: str, value: Any) -> ValueError:
    return ValueError(f"Expected {rule}, but got {reprlib.repr(value)}.")


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, numbers.Real) and type(value) is not bool and math.isfinite(value))


def _whole_number(value: Any, least: int = 1) -> int:
    if not _is_number(number := literal(value)) or number != int(number) or number < least:
        raise _expected(f"a whole number, at least {least}", value)
    return int(number)


def _bytes(value: Any) -> int:
    size, unit = value, 1
    if isinstance(value, str) and (match := re.fullmatch(r"(.+?)\s*([kmgt])(i?)b", value.strip().lower())):
        size, unit = match[1], (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2]))
    if not _is_number(number := literal(size)) or not 1 <= number * unit < 2**63:
        raise _expected("a positive number of bytes, or a size such as '40 GiB'", value)
    return int(number * unit)


def _flag(value: Any) -> bool:
    if literal(value) not in (True, False):
        raise _expected("true or false", value)
    return bool(literal(value))


def _precision(value: Any) -> bool | str:
    if not isinstance(value, type) and literal(value) in (True, False):
        return _flag(value)
    name = getattr(value, "__name__", getattr(value, "name", value))  # jnp.bfloat16, or a dtype
    return choose(
        "precision", name, ["true", "false", *PRECISIONS], {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8"}
    )


def _scaling(value: Any) -> LearningRateScaling | float:
    if _is_number(number := literal(value)) and number > 0:
        return float(number)
    try:
        return LearningRateScaling(value)
    except ValueError as error:
        raise ValueError(f"{error} A number above 0 works too.") from None


def _mesh(value: Any) -> FrozenTable | None:
    if not isinstance(value, Mapping):
        raise _expected("a table of axis sizes, such as {'data': 2, 'model': 4}", value)
    sizes = with_canonical_keys("axis", value, AXES)
    return (
        FrozenTable({axis: -1 if literal(size) == -1 else _whole_number(size) for axis, size in sizes.items()}) or None
    )


def _compiler_options(value: Any) -> FrozenTable | None:
    """The names are XLA's, so they are kept as they are spelled. So are "" and "none", which some options take."""
    if not isinstance(value, Mapping):
        raise _expected("a table of XLA's options, such as {'xla_gpu_deterministic_ops': True}", value)
    try:
        options = checked_options(value)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return FrozenTable({name: x if literal(x) is None else literal(x) for name, x in options.items()}) or None


def _rules(value: Any) -> tuple[tuple[str, PartitionSpec], ...] | None:
    def axes(dim: Any) -> Any:
        if isinstance(dim, list | tuple):
            return tuple(choose("axis", axis, AXES) for axis in dim)
        return None if literal(dim) is None else choose("axis", dim, AXES)

    def rule(pair: Any) -> tuple[str, PartitionSpec]:
        match pair:
            case [str(pattern) | re.Pattern(pattern=str(pattern)), list() | tuple() | PartitionSpec() as spec]:
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise _expected(f"a regular expression ({error})", pattern) from None
                return pattern, PartitionSpec(*map(axes, spec))
        raise _expected("a pattern and an axis for each dim, such as ['kernel', ['none', 'model']]", pair)

    if isinstance(value, Mapping):
        value = list(value.items())
    pairs = value if isinstance(value, list | tuple) else [value]
    return tuple(map(rule, pairs)) or None


def _factory_call(value: Any, module: ModuleType, kind: type, names: Iterable[str], aliases: Mapping[str, str]) -> Any:
    """Parses an averaging strategy or a compressor: the name of a factory in `module`, and its options."""
    if isinstance(value, kind):
        return value
    table = value if isinstance(value, Mapping) else {"name": value}
    given = next((table[key] for key in table if str(key).strip().lower() == "name"), None)
    if literal(given) is None:
        raise _expected(f"a table with a name, one of {', '.join(names)}", value)
    name = choose("name", given, names, aliases)
    options = with_canonical_keys(
        f"{name} option", table, ["name", *inspect.signature(getattr(module, name)).parameters]
    )
    options = {k: tuple(map(literal, v)) if type(v) in (list, tuple) else literal(v) for k, v in options.items()}
    if "weights" in options:  # another strategy
        options["weights"] = _factory_call(options["weights"], module, kind, names, aliases)
    recipe = FrozenTable({**options, "name": name}) if len(options) > 1 else name
    try:
        make(module, recipe)
    except TypeError as error:
        advice = "" if len(options) > 1 else f" Give its options in a table, such as {{name = {name!r}, ...}}."
        raise ValueError(f"{str(error).rstrip('.')}.{advice}") from None
    return recipe


PARSERS: dict[str, Callable[[Any], Any]] = {
    "strategy": DistributedStrategy,
    "num_workers": _whole_number,
    "rank": lambda value: _whole_number(value, least=0),
    "is_master": _flag,
    "sync_interval": _whole_number,
    "backend": lambda value: choose("back end", value, BACKENDS),
    "mixed_precision": _precision,
    "gradient_accumulation_steps": _whole_number,
    "gradient_strategy": GradientStrategy,
    "averaging": lambda value: _factory_call(value, averaging, averaging.Strategy, _AVERAGING, {"fedavg": "federated"}),
    "lr_scaling": _scaling,
    "mesh": _mesh,
    "rules": _rules,
    "shard": lambda value: choose("value", value, ZERO_STAGES),
    "microbatches": _whole_number,
    "schedule": lambda value: choose("schedule", value, list(SCHEDULES)),
    "chunks": _whole_number,
    "recompute": _flag,
    "pad_layers": _flag,
    "independent_microbatches": _flag,
    "fuse": _flag,
    "memory_limit": _bytes,
    "offload": _flag,
    "compiler_options": _compiler_options,
    "token_dim": _whole_number,
    "compression": lambda value: _factory_call(
        value, compression, compression.Compressor, _COMPRESSION, {"bf16": "bfloat16"}
    ),
}
