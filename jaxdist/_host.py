"""Settings of a Linux process that make host devices faster. Each yields to one that the user has made."""

import contextlib
import ctypes
import os
import platform
import sys

import jax

_HEAP = 2**26  # bytes in one heap of a thread's arena; a larger block is mapped whatever the settings
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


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


def keep_freed_memory() -> None:
    """Lets a step reuse the memory of the one before, as it does on an accelerator.

    XLA asks `malloc` for all of a step's temporaries at once. From 32 MiB on, glibc maps such a block afresh each time,
    and every page of it faults.
    """
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _HEAP):  # an old glibc refuses
            mallopt(_M_TRIM_THRESHOLD, 2 * _HEAP)
            mallopt(_M_TOP_PAD, _HEAP)  # else an emptied heap is unmapped
