"""Distributed training for JAX: strategies are optax transformations, parallelism is a sharding plan."""

import importlib

_LAZY = {
    "simulate_devices": "_runtime", "initialize": "_runtime", "Checkpointer": "_checkpoints",
    "DistributedTrainingConfig": "_config", "DistributedStrategy": "_config", "GradientStrategy": "_config",
    "LearningRateScaling": "_config", "verify": "_inspect", "auto_plan": "_inspect",
}


def __getattr__(name):
    if name not in _LAZY:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"jaxdist.{_LAZY[name]}"), name)
