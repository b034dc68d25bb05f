"""Distributed training for JAX: strategies are optax transformations, parallelism is a sharding plan."""

import importlib

from jaxdist import averaging, compression
from jaxdist._loss import Loss
from jaxdist._pipeline.schedule import Schedule
from jaxdist._pipeline.staged import staged_loss
from jaxdist._plans.plan import Plan, data_parallel, fully_sharded, hybrid_parallel, model_parallel, pipeline_parallel
from jaxdist._runtime import initialize, simulate_devices
from jaxdist._training.state import TrainState
from jaxdist._training.trainer import Trainer, distribute
from jaxdist._transforms.accumulate import accumulate
from jaxdist._transforms.average import average_parameters
from jaxdist._transforms.grad import value_and_grad
from jaxdist._transforms.loss_scaling import loss_scale, loss_scaled
from jaxdist._transforms.scaling import scale_by_workers, scale_learning_rate
from jaxdist._transforms.sync import all_reduce, broadcast, no_sync, reduce_to_root

_LAZY = {
    "Checkpointer": "_checkpoints",
    "DistributedTrainingConfig": "_config",
    "DistributedStrategy": "_config",
    "GradientStrategy": "_config",
    "LearningRateScaling": "_config",
    "verify": "_inspect",
    "auto_plan": "_inspect",
}


def __getattr__(name):
    if name not in _LAZY:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"jaxdist.{_LAZY[name]}"), name)
