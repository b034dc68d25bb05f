import os

import jax

if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# The suite's time goes into compiling tiny programs, not into running them.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # Its older code generator compiles in half the time; later versions have only one.
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"
