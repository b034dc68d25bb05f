"""Settings of a Linux process that make a job on host devices faster. Each yields to one that the user has made."""

import contextlib
import importlib.util
import os
import sys

import jax

_HEAP = 2**26  # bytes in one heap of a thread's arena; a larger block is mapped whatever the settings
_MALLOC = {
    "mmap_threshold": _HEAP,
    "trim_threshold": 2 * _HEAP,
    "top_pad": _HEAP,  # else an emptied heap is unmapped
    # Aligning a block cuts slivers off it. Cached, they keep it too short to be reused, and some ten copies pile up.
    "tcache_count": 0,
    "mxfast": 0,
}


def calm_scheduler() -> None:
    """Keeps the threads of a job on host devices from preempting each other when they wake.

    Where they share a core, gloo's network thread otherwise interrupts the holder of a lock that it needs, and each
    message waits out a time slice of some 4 ms. Threads inherit the policy, so it is set before JAX starts any.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    if jax.config.values["jax_platforms"] == "cpu" or len(os.sched_getaffinity(0)) == 1:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def malloc_environment() -> dict[str, str]:
    """Variables that let a new process reuse the memory of one step in the next, as it does on an accelerator.

    XLA asks `malloc` for all of a step's temporaries at once. From 32 MiB on, glibc maps such a block afresh each time,
    and every page of it faults. `mallopt` cannot turn off the thread caches, so a running process is left as it is.
    """
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if sys.platform != "linux" or is_tuned or _may_use_accelerators():
        return {}
    return {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}


def _may_use_accelerators() -> bool:
    """Judged from what is installed, since starting JAX to ask would claim them."""
    return os.environ.get("JAX_PLATFORMS") != "cpu" and any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
