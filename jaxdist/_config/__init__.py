"""Settings in, a trainer out."""

from jaxdist._config.choices import DistributedStrategy, GradientStrategy, LearningRateScaling
from jaxdist._config.config import DistributedTrainingConfig

__all__ = ["DistributedStrategy", "DistributedTrainingConfig", "GradientStrategy", "LearningRateScaling"]
