"""`DistributedTrainingConfig`: the settings of a run, from Python or from a file."""

import dataclasses
import enum
import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import optax
from jax.sharding import PartitionSpec

from jaxdist._common.checks import check_instance
from jaxdist._common.trees import PyTree
from jaxdist._config import settings
from jaxdist._config.files import check_size, read_settings
from jaxdist._config.settings import Settings
from jaxdist._config.values import PARSERS, is_unset, with_canonical_keys
from jaxdist._runtime import initialize, process_rank
from jaxdist._training.trainer import Trainer
from jaxdist.averaging import Strategy
from jaxdist.compression import Compressor


class _RuntimeRank(int):
    """A rank that came from the runtime. `dataclasses.replace` hands it back, and it must not then count as given."""


class _FromRuntime:
    """The descriptor of `rank` and `is_master`: it stores what the user gave, but reads as what the runtime says."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, config: "DistributedTrainingConfig", value: Any) -> None:
        vars(config)[self.name] = None if value is self else value

    def __get__(self, config: "DistributedTrainingConfig | None", owner: type) -> Any:
        if config is None:
            return self
        config.check_rank()
        return _RuntimeRank(process_rank()) if self.name == "rank" else process_rank() == 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistributedTrainingConfig(Settings):
    """The settings of a distributed run. `build` turns them into a trainer.

    Names may be spelled in any case and with any separators, and numbers may be text. None means the default.

    >>> config = jd.DistributedTrainingConfig(strategy="Hybrid", mesh={"model": 2}, sync_interval="8")
    >>> config.to_dict()["sync_interval"], config.is_master
    (8, True)

    Attributes:
        strategy: how the devices share the work.
        num_workers: the number of devices in the mesh; all of them by default.
        rank: this process's index, from the runtime. A given value must agree with it.
        is_master: whether the rank is 0, likewise.
        sync_interval: steps between averagings of the parameters. Above 1, gradients stay local.
        backend: "auto", "threaded" (host devices in one process), "gloo", "mpi", "nccl" or "tpu".
        mixed_precision: False, "bfloat16" (or True), "float16" or "float8".
        gradient_accumulation_steps: microbatches in each step. At 1, memory may ask for more.
        independent_microbatches, fuse, offload, compiler_options: as for `distribute`.
        memory_limit: bytes per device, as a number or as text such as "40 GiB".
        gradient_strategy: how replicas agree on gradients, unless they average their parameters.
        averaging: one of `jaxdist.averaging`: the strategy, its name, or a table of its name and options.
        lr_scaling: a rule that counts the devices that split the batch, or a factor.
        mesh: the size of each axis, for the hybrid strategy. `data` takes the rest.
        rules, shard, microbatches, schedule, chunks, recompute, pad_layers, token_dim: as in `hybrid_parallel`.
        compression: one of `jaxdist.compression`, given as `averaging` is.
    """

    rank: Any = dataclasses.field(default=_FromRuntime(), repr=False, compare=False)
    is_master: Any = dataclasses.field(default=_FromRuntime(), repr=False, compare=False)

    def __post_init__(self) -> None:
        given = vars(self)
        if isinstance(given["rank"], _RuntimeRank):
            if given["is_master"] == (given["rank"] == 0):
                given["is_master"] = None
            given["rank"] = None
        for field in dataclasses.fields(self):
            value = given[field.name]
            try:
                parsed = field.default if is_unset(field.name, value) else PARSERS[field.name](value)
            except ValueError as error:
                raise ValueError(f"{field.name}: {error}") from None
            object.__setattr__(self, field.name, parsed)
        if None not in (given["rank"], given["is_master"]) and given["is_master"] != (given["rank"] == 0):
            raise ValueError(f"rank={given['rank']} contradicts is_master={given['is_master']}: the master is rank 0.")
        settings.check(self)

    def build(
        self,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        *,
        eval_fn: Callable[..., Any] | None = None,
        params: PyTree = None,
        batch: PyTree = None,
    ) -> Trainer:
        """The trainer for these settings. It calls `initialize` first.

        Args:
            loss_fn, eval_fn: as in `distribute`.
            optimizer: what you would use on one device, clipping included. The communication is put around it.
            params, batch: examples (shapes will do), which the "auto" strategy needs to choose a plan.

        Returns:
            What `distribute` returns.
        """
        check_instance("optimizer", optimizer, optax.GradientTransformation, "optax.adamw(3e-4)")
        initialize(self)
        return settings.build(self, loss_fn, optimizer, eval_fn, params, batch)

    def check_rank(self) -> None:
        """Raises if a given `rank` or `is_master` is not this process's. Reading either and `initialize` call it."""
        rank = process_rank()
        for name, actual in ("rank", rank), ("is_master", rank == 0):
            if vars(self)[name] not in (None, actual):
                raise ValueError(
                    f"The config says {name}={vars(self)[name]}, but this process has rank {rank}. "
                    f"The launcher or scheduler assigns ranks, so leave {name} out."
                )

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Reads settings from a mapping.

        Args:
            settings: By name. The names may be spelled in any case and with any separators.

        Returns:
            The config.
        """
        if not isinstance(settings, Mapping):
            raise ValueError(f"A config must be a table of settings, but got {reprlib.repr(settings)}.")
        check_size(settings)
        return cls(**with_canonical_keys("setting", settings, PARSERS))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads settings from a file.

        Args:
            path: A `.toml`, `.json`, `.yaml` or `.yml` file of at most 1 MB.

        Returns:
            The config.
        """
        try:
            return cls.from_dict(read_settings(Path(path).expanduser()))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain data, for `from_dict` or a file.

        Returns:
            All that are set and not looked up. An averaging strategy or a compressor that was given as an object stays
            that object.
        """
        return {name: _plain(vars(self)[name]) for name in PARSERS if vars(self)[name] is not None}


def _plain(value: Any) -> Any:
    """A parsed setting as data that a file can hold."""
    if isinstance(value, Strategy | Compressor):
        return value
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, tuple | PartitionSpec):
        return [_plain(entry) for entry in value]
    return "none" if value is None else value  # TOML has no null.
