"""These tests need the libraries of the `zoo` extra. They download nothing."""

import os

os.environ.update(KERAS_BACKEND="jax", HF_HUB_OFFLINE="1", USE_TORCH="0", TRANSFORMERS_VERBOSITY="error")
