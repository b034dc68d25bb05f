"""Settings in, a trainer out."""

from jaxdist._config.config import DistributedTrainingConfig
from jaxdist._config.values import DistributedStrategy, GradientStrategy, LearningRateScaling

__all__ = ["DistributedStrategy", "DistributedTrainingConfig", "GradientStrategy", "LearningRateScaling"]
