"""These tests build cuDNN's real attention kernels for absent cards, and run nothing. .ci/run lists what they need."""

import jax
import pytest

from tests.cudnn.absent_cards import load_cudnn

load_cudnn()  # before JAX starts


@pytest.fixture(autouse=True, scope="session")
def optimizations():
    """Takes the place of the suite's fixture: here every program is compiled as a user's is."""
    jax.config.update("jax_disable_most_optimizations", False)
