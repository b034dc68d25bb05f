"""These tests compile for H200s with XLA's real compiler, and run nothing. They need `jax[cuda12]`, but no card."""

import jax
import pytest

from benchmarks.absent_gpu import h200s

h200s()  # before JAX starts


@pytest.fixture(autouse=True, scope="session")
def optimizations():
    """Takes the place of the suite's fixture: here every program is compiled as a user's is."""
    jax.config.update("jax_disable_most_optimizations", False)
