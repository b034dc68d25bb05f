"""The settings of a config: which of them contradict each other, and the plan and the chain that they make.

`DistributedTrainingConfig` documents and parses them.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.sharding import PartitionSpec

from jaxdist import averaging, compression
from jaxdist._common.compiler import require_known_options
from jaxdist._common.trees import PyTree
from jaxdist._config.values import DistributedStrategy, GradientStrategy, LearningRateScaling, make
from jaxdist._plans.mesh import BATCH_AXES, DATA, EXPERT, FSDP, MODEL, SEQUENCE, STAGE, devices_on
from jaxdist._plans.plan import hybrid_parallel
from jaxdist._plans.schedule import DEFAULT_SCHEDULE
from jaxdist._search.auto import auto_plan
from jaxdist._training.trainer import Trainer, distribute
from jaxdist._transforms.average import average_parameters
from jaxdist._transforms.scaling import scale_by_workers
from jaxdist._transforms.sync import all_reduce, broadcast, no_sync, reduce_to_root
from jaxdist.averaging import Strategy
from jaxdist.compression import Compressor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The fields of `DistributedTrainingConfig` that describe the run, with their defaults."""

    strategy: DistributedStrategy | str = DistributedStrategy.DATA_PARALLEL
    num_workers: int | None = None
    sync_interval: int = 1
    backend: str = "auto"
    mixed_precision: bool | str = False
    gradient_accumulation_steps: int = 1
    independent_microbatches: bool = False
    fuse: bool = True
    memory_limit: float | str | None = None
    offload: bool = False
    compiler_options: Mapping[str, bool | int | float | str] | None = None
    gradient_strategy: GradientStrategy | str = GradientStrategy.ALL_REDUCE
    averaging: Strategy | str | Mapping[str, Any] | None = None
    lr_scaling: LearningRateScaling | str | float = LearningRateScaling.NONE
    mesh: Mapping[str, int] | None = None
    rules: Sequence[tuple[str, PartitionSpec]] | None = None
    shard: str = "all"
    microbatches: int | None = None
    schedule: str = DEFAULT_SCHEDULE
    chunks: int | None = None
    recompute: bool | None = None
    pad_layers: bool = False
    token_dim: int | None = None
    compression: Compressor | str | Mapping[str, Any] | None = None


_AXIS_OF_STRATEGY: dict[str, str] = {
    DistributedStrategy.DATA_PARALLEL: DATA,
    DistributedStrategy.MODEL_PARALLEL: MODEL,
    DistributedStrategy.PIPELINE_PARALLEL: STAGE,
    DistributedStrategy.FULLY_SHARDED: FSDP,
}
_AXIS_NEEDED_BY = {"shard": FSDP, "token_dim": SEQUENCE} | dict.fromkeys(
    ("microbatches", "schedule", "chunks", "recompute", "pad_layers"), STAGE
)


def axis_sizes(config: Settings) -> dict[str, int]:
    """The mesh as keywords of `hybrid_parallel`, with -1 for the rest."""
    sizes = dict(config.mesh or {})
    if axis := _AXIS_OF_STRATEGY.get(config.strategy):
        sizes.setdefault(axis, -1)
    sizes.setdefault(DATA, 1 if -1 in sizes.values() else -1)
    return sizes


def check(config: Settings) -> None:
    """Refuses settings that contradict each other. It does not ask JAX for its devices."""
    _check_communication(config)
    if config.strategy == DistributedStrategy.AUTO:
        if given := _first_non_default(config, "mesh", "rules", *_AXIS_NEEDED_BY):
            raise ValueError(f"strategy='auto' chooses the plan, but {given} fixes it. Use strategy='hybrid'.")
    else:
        _check_mesh(config)


def check_replicas(config: Settings, replicas: int) -> None:
    if replicas == 1 and (given := _first_non_default(config, "averaging", "sync_interval", "compression")):
        raise ValueError(
            f"{given} acts between replicas, but strategy='{config.strategy}' has only one replica here. Remove it, "
            "or give the data axis at least 2 devices, as in strategy='hybrid', mesh={'data': 2, 'fsdp': -1}."
        )


def _check_communication(config: Settings) -> None:
    gradients = config.gradient_strategy
    if gradients == GradientStrategy.REDUCE_TO_ROOT and (
        given := _first_non_default(config, "sync_interval", "averaging")
    ):
        raise ValueError(
            f"gradient_strategy='reduce_to_root' keeps the replicas equal, but {given} averages replicas that "
            "differ. Remove one of the two."
        )
    if gradients != GradientStrategy.ALL_REDUCE and config.compression and not averages(config):
        raise ValueError(
            f"compression applies to an all-reduce or to averaging, but gradient_strategy='{gradients}' has neither. "
            "Remove one of the two."
        )


def _check_mesh(config: Settings) -> None:
    sizes = axis_sizes(config)
    split = {axis for axis, size in sizes.items() if size != 1}
    if config.strategy == DistributedStrategy.HYBRID_PARALLEL and not config.mesh:
        raise ValueError("strategy='hybrid' needs the sizes of its axes, such as mesh={'model': 2}.")
    if (axis := _AXIS_OF_STRATEGY.get(config.strategy)) and split - {axis}:
        raise ValueError(
            f"strategy='{config.strategy}' puts every device on the {axis} axis, but mesh={config.mesh} splits "
            "another. Use strategy='hybrid'."
        )
    for name, axis in _AXIS_NEEDED_BY.items():
        if axis not in split and not (axis == FSDP and EXPERT in split) and (given := _first_non_default(config, name)):
            raise ValueError(
                f"{given} acts on the {axis} axis, which strategy='{config.strategy}' does not split here. "
                f"Remove it, or use strategy='hybrid' with {axis} in the mesh."
            )
    if list(sizes.values()).count(-1) > 1:
        raise ValueError(f"mesh={config.mesh} leaves the rest (-1) to more than one axis. Give the others a size.")
    if config.num_workers is not None:
        fixed = abs(math.prod(sizes.values()))
        if config.num_workers % fixed or (-1 not in sizes.values() and config.num_workers != fixed):
            raise ValueError(
                f"mesh={config.mesh} takes {fixed} devices and does not fit num_workers={config.num_workers}. "
                "Change one of the two."
            )
        sizes = {axis: config.num_workers // fixed if size == -1 else size for axis, size in sizes.items()}
    check_replicas(config, sizes[DATA])


def averages(config: Settings) -> bool:
    """Whether the replicas average their parameters, in place of their gradients."""
    return config.averaging is not None or config.sync_interval > 1


def _first_non_default(config: Settings, *names: str) -> str | None:
    """`name=value` for the first of `names` that is not at its default."""
    changed = (name for name in names if getattr(config, name) != getattr(type(config), name))
    return next((f"{name}={getattr(config, name)!r}" for name in changed), None)


def build(
    config: Settings,
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    eval_fn: Callable[..., Any] | None,
    params: PyTree,
    batch: PyTree,
) -> Trainer:
    devices = _devices(config.num_workers)
    require_known_options(config.compiler_options or {}, devices)  # before the search for a plan, which is slow
    precision = "bfloat16" if config.mixed_precision is True else config.mixed_precision or None
    accumulate = None if config.gradient_accumulation_steps == 1 else config.gradient_accumulation_steps
    step: dict[str, Any] = {"accumulate": accumulate, "precision": precision}
    step |= {"memory_limit": config.memory_limit, "offload": config.offload}
    if config.strategy == DistributedStrategy.AUTO:
        if params is None or batch is None:
            raise ValueError(
                "strategy='auto' compiles your step to choose a plan, so it needs examples; their shapes will do. "
                "Call config.build(loss_fn, optimizer, params=params, batch=batch)."
            )
        plan = auto_plan(loss_fn, _chain(config, optimizer, len(devices)), params, batch, devices=devices, **step)
    else:
        names = "rules", "shard", "microbatches", "schedule", "chunks", "recompute", "pad_layers", "token_dim"
        options: dict[str, Any] = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
        options |= axis_sizes(config)
        plan = hybrid_parallel(**options, devices=devices)
    sizes = plan.mesh.shape
    check_replicas(config, sizes[DATA])
    step |= {"independent_microbatches": config.independent_microbatches, "fuse": config.fuse}
    step |= {"compiler_options": config.compiler_options}
    return distribute(loss_fn, _chain(config, optimizer, devices_on(BATCH_AXES, sizes)), plan, eval_fn=eval_fn, **step)


def _chain(config: Settings, optimizer: optax.GradientTransformation, workers: int) -> optax.GradientTransformation:
    """The user's optimizer with the communication around it.

    Gradients are synced before the optimizer, so that it clips their mean. Parameters are averaged after all else.
    """
    compress, local = make(compression, config.compression), [optimizer]
    if config.lr_scaling != LearningRateScaling.NONE:
        local.append(scale_by_workers(config.lr_scaling, num_workers=workers))
    if averages(config):
        strategy = make(averaging, config.averaging or "arithmetic")
        return optax.chain(*local, average_parameters(strategy, every=config.sync_interval, compress=compress))
    if config.gradient_strategy == GradientStrategy.REDUCE_TO_ROOT:
        return optax.chain(reduce_to_root(), *local, broadcast())
    if config.gradient_strategy == GradientStrategy.NO_SYNC:
        return optax.chain(no_sync(), *local)
    return optax.chain(all_reduce(compress=compress), *local)


def _devices(count: int | None) -> list[jax.Device]:
    """`count` devices, equally many of each process: one that had none could not take part in a step."""
    devices, processes = jax.devices(), jax.process_count()
    if count is None or count == len(devices):
        return devices
    if count > len(devices):
        raise ValueError(
            f"num_workers={count} needs {count} devices, but JAX sees {len(devices)}. Lower it or leave it out; to try "
            f"it on host devices, call jaxdist.simulate_devices({count}) before any array is made."
        )
    if count % processes:
        raise ValueError(
            f"num_workers={count} cannot be spread evenly over {processes} processes. "
            f"Make it a multiple of {processes}."
        )
    return [device for rank in range(processes) for device in jax.local_devices(rank)[: count // processes]]
