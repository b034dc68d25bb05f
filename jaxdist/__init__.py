"""Distributed training for JAX: strategies are optax transformations, parallelism is a sharding plan."""

from jaxdist import averaging, compression
from jaxdist._checkpoints import Checkpointer
from jaxdist._common.loss import Loss, Max, PerExample, Sum
from jaxdist._common.traits import Traits
from jaxdist._config import DistributedStrategy, DistributedTrainingConfig, GradientStrategy, LearningRateScaling
from jaxdist._kernels.attention import attention
from jaxdist._kernels.cross_entropy import cross_entropy
from jaxdist._passes.experts import experts
from jaxdist._pipeline.staged import staged_loss
from jaxdist._plans.plan import Plan, data_parallel, fully_sharded, hybrid_parallel, model_parallel, pipeline_parallel
from jaxdist._plans.schedule import Schedule
from jaxdist._pretrained.pretrained import Pretrained
from jaxdist._runtime import initialize, simulate_devices
from jaxdist._runtime.stopping import stop_requested
from jaxdist._search.auto import auto_plan
from jaxdist._torch.model import TorchModel
from jaxdist._training.state import TrainState
from jaxdist._training.trainer import Trainer, distribute
from jaxdist._transforms.accumulate import accumulate
from jaxdist._transforms.average import average_parameters
from jaxdist._transforms.loss_scaling import loss_scale, loss_scaled
from jaxdist._transforms.scaling import scale_by_workers, scale_learning_rate
from jaxdist._transforms.sync import all_reduce, broadcast, no_sync, reduce_to_root, value_and_grad
from jaxdist._verify.verification import verify

__all__ = [
    "Checkpointer",
    "DistributedStrategy",
    "DistributedTrainingConfig",
    "GradientStrategy",
    "LearningRateScaling",
    "Loss",
    "Max",
    "PerExample",
    "Plan",
    "Pretrained",
    "Schedule",
    "Sum",
    "TorchModel",
    "TrainState",
    "Trainer",
    "Traits",
    "accumulate",
    "all_reduce",
    "attention",
    "auto_plan",
    "average_parameters",
    "averaging",
    "broadcast",
    "compression",
    "cross_entropy",
    "data_parallel",
    "distribute",
    "experts",
    "fully_sharded",
    "hybrid_parallel",
    "initialize",
    "loss_scale",
    "loss_scaled",
    "model_parallel",
    "no_sync",
    "pipeline_parallel",
    "reduce_to_root",
    "scale_by_workers",
    "scale_learning_rate",
    "simulate_devices",
    "staged_loss",
    "stop_requested",
    "value_and_grad",
    "verify",
]
