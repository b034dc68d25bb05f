"""Train a small transformer on real text, on the accelerators that are here or else on 8 host devices."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

import jax

from jaxdist._common.checks import check_count
from jaxdist._config import DistributedStrategy, DistributedTrainingConfig
from jaxdist._runtime import initialize
from jaxdist._runtime.schedulers import current_job

HOST_DEVICES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=400, metavar="N", help="optimizer steps (default: %(default)s)")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--strategy", metavar="NAME", help=f"one of {', '.join(DistributedStrategy)} (default: data)")
    parser.add_argument("--config", type=Path, metavar="FILE", help="settings in TOML, JSON or YAML")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")


def run(args: argparse.Namespace) -> int:
    from jaxdist._demo.train import train  # Flax takes a second to import

    check_count("--steps", args.steps)
    config = DistributedTrainingConfig.from_file(args.config) if args.config else DistributedTrainingConfig()
    offer_host_devices(config.num_workers or HOST_DEVICES)
    initialize(config)
    strategy = DistributedStrategy(args.strategy or config.strategy)
    train(dataclasses.replace(config, **_settings(strategy, config)), args.steps, args.text, args.checkpoint)
    return 0


def offer_host_devices(count: int) -> None:
    """Sets the number of host devices, unless it is set already. Unlike `simulate_devices`, it hides no accelerator."""
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device" not in os.environ.get("XLA_FLAGS", ""):
        job = current_job()
        jax.config.update("jax_num_cpu_devices", max(1, count // ((job and job.size) or 1)))


def _settings(strategy: DistributedStrategy, config: DistributedTrainingConfig) -> dict[str, Any]:
    """The strategy, and what it needs that the config leaves open."""
    devices, settings = config.num_workers or jax.device_count(), dict[str, Any](strategy=strategy)
    if strategy == DistributedStrategy.HYBRID_PARALLEL and not config.mesh:
        settings["mesh"] = {"stage": 2 if devices % 8 == 0 else 1, "model": 2 if devices % 2 == 0 else 1}
    # The default of four microbatches per stage would leave this small batch with a single row in each.
    stages = devices if strategy == DistributedStrategy.PIPELINE_PARALLEL else settings.get("mesh", {}).get("stage", 1)
    if stages > 1 and not config.microbatches:
        settings["microbatches"] = max(stages, 4)
    return settings
