"""These tests need the `torch` extra, and the libraries that .ci/run adds to it. They download nothing."""

import os

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
