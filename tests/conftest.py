import os

import jax

if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# The suite's time goes into compiling tiny programs, not into running them.
jax.config.update("jax_disable_most_optimizations", True)
