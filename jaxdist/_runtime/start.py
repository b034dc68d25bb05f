"""Starting JAX: host devices, back ends, and joining the other processes of a job.

Two settings make a job on host devices faster. Neither overrides one that the user has made.
"""

import contextlib
import importlib.util
import inspect
import operator
import os
import sys
from typing import Any, Protocol

import jax

from jaxdist._common.checks import warn
from jaxdist._runtime import ending
from jaxdist._runtime.schedulers import IF_ALONE, LAUNCHER, Job, current_job

_HEAP = 2**26  # bytes in one heap of a thread's arena; a larger block is mapped whatever the settings
_MALLOC = {
    "mmap_threshold": _HEAP,
    "trim_threshold": 2 * _HEAP,
    "top_pad": _HEAP,  # else an emptied heap is unmapped
    # Aligning a block splits small pieces off it. While those sit in glibc's caches, the freed block is too short to be
    # reused, and about ten copies pile up.
    "tcache_count": 0,
    "mxfast": 0,
}


def use_batch_scheduling() -> None:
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


BACKENDS = {"auto": None, "threaded": "cpu", "gloo": "cpu", "mpi": "cpu", "nccl": "gpu", "tpu": "tpu"}
_INITIALIZE_FIRST = "Call jaxdist.initialize() right after the imports, before any array is made."
_KEYWORDS_OF_JAX = tuple(inspect.signature(jax.distributed.initialize).parameters)


class RuntimeSettings(Protocol):
    """The part of a `DistributedTrainingConfig` that concerns the runtime."""

    @property
    def backend(self) -> str: ...
    @property
    def num_workers(self) -> int | None: ...
    def check_rank(self) -> None: ...


def simulate_devices(n: int) -> None:
    """Makes JAX run on `n` host devices. Call it before any array exists.

    In a job, `n` counts this process's devices, and `jaxdist launch --devices-per-process` overrides it.

    Args:
        n: The number of host (CPU) devices.
    """
    if isinstance(n, bool) or not hasattr(n, "__index__") or n < 1:
        raise ValueError(f"simulate_devices needs a whole number of devices, at least 1, but got {n!r}.")
    job = current_job()
    n = (job and job.devices_per_process) or operator.index(n)
    if not _started():
        jax.config.update("jax_num_cpu_devices", n)
        jax.config.update("jax_platforms", "cpu")
    elif (jax.default_backend(), jax.local_device_count()) != ("cpu", n):
        raise RuntimeError(
            f"simulate_devices({n}) came too late: JAX has already started with {jax.local_device_count()} "
            f"{jax.default_backend()} device(s). Call it right after the imports, before any array is made; "
            "in a notebook, restart the kernel first."
        )


def initialize(config: RuntimeSettings | None = None, **keywords: Any) -> None:
    """Joins the job that `jaxdist launch` or a cluster's scheduler has started. Call it before any array exists.

    In a lone process it contacts no one, and a second call only checks that `config` fits the running job.

    Args:
        config: a `DistributedTrainingConfig`. A back end that it names is started, or reported as not available.
            On host devices, its `num_workers` are made unless their number has been set already.
        keywords: for `jax.distributed.initialize`, in place of what the environment says. Use them for TLS
            (`mtls_cert_file` and its like), for time-outs, or to describe a job in full.
    """
    backend = "auto" if config is None else config.backend
    job = _with_keywords(current_job(), keywords)
    _require_available(backend, job)
    if config is not None and BACKENDS[backend] == "cpu" and not _started():
        _use_host_devices(config, (job and job.size) or 1)
    if not jax.distributed.is_initialized():
        if job is not None:
            _join(job)
        elif (backend == "tpu" or _may_be_in_a_tpu_pod()) and not _started():
            _join(Job(0, None, keywords, started_by="a TPU pod"))  # Only the metadata server knows the pod.
    _require_running(backend)
    if config is not None:
        config.check_rank()


def process_rank() -> int:
    """This process's index. Asking JAX before the job is joined would start it alone, and every answer would be 0."""
    if jax.distributed.is_initialized():
        return jax.process_index()
    job = current_job()
    return job.rank if job else 0


def require_joined() -> None:
    """Raises or warns if this process is one of a job but has not called `initialize`, and so would train alone."""
    if jax.distributed.is_initialized() or (job := current_job()) is None or job.size == 1:
        return
    problem = f"This process is in {job}, but has not joined the others, so each would train alone."
    if job.started_by == LAUNCHER:
        raise RuntimeError(f"{problem} {_INITIALIZE_FIRST}")
    if jax.process_count() == 1:  # Schedulers also start sweeps, whose runs have nothing to do with each other.
        warn(f"{problem} {_INITIALIZE_FIRST} {IF_ALONE}")


def require_coordinator(who: str) -> None:
    """Raises unless the processes have a coordinator, which `who` needs.

    Without `initialize`, TPUs find their pod by themselves and train, but there is no coordinator.
    """
    require_joined()
    if not jax.distributed.is_initialized() and jax.process_count() > 1:
        raise RuntimeError(
            f"{who} needs the {jax.process_count()} processes to have joined a job, but their devices have only found "
            f"each other. {_INITIALIZE_FIRST}"
        )


def _with_keywords(job: Job | None, keywords: dict[str, Any]) -> Job | None:
    """`job` with the user's keywords for `jax.distributed.initialize` in place of what the environment says."""
    if unknown := [name for name in keywords if name not in _KEYWORDS_OF_JAX]:
        raise TypeError(
            f"jax {jax.__version__} takes no {unknown[0]}=. Upgrade it, or choose from: {', '.join(_KEYWORDS_OF_JAX)}."
        )
    names_coordinator = "coordinator_address" in keywords
    if job is None and names_coordinator:
        job = Job(0, None, {"cluster_detection_method": "deactivate"}, started_by="hand")
    if job is None:
        return None
    merged: dict[str, Any] = job.keywords | ({"coordinator_bind_address": None} if names_coordinator else {}) | keywords
    rank, size = merged.get("process_id", job.rank), merged.get("num_processes", job.size)
    obstacle = None if names_coordinator else job.obstacle
    return Job(rank, size, merged, job.devices_per_process, job.started_by, obstacle)


def _join(job: Job) -> None:
    if _started():
        raise RuntimeError(
            f"This process is in {job}, but JAX has already started without the others. {_INITIALIZE_FIRST}"
            + f" {IF_ALONE}" * (job.started_by != LAUNCHER)
        )
    if job.obstacle:
        raise RuntimeError(f"This process is in {job}, but {job.obstacle}. {IF_ALONE}")
    asked_for_tls = [name for name in os.environ if name.startswith("JAX_MTLS_")]
    if asked_for_tls and "mtls_cert_file" not in _KEYWORDS_OF_JAX:
        raise RuntimeError(
            f"{asked_for_tls[0]} is set, but jax {jax.__version__} has no TLS for its coordinator, and would talk in "
            "the clear. Upgrade it, or unset the variable."
        )
    use_batch_scheduling()
    jax.distributed.initialize(**job.keywords)
    if jax.distributed.is_initialized() and job.size != 1:
        has_rank = job.size is not None or job.started_by != "a TPU pod"  # There only JAX has asked the server.
        ending.watch_peers(job.rank if has_rank else jax.process_index(), _started)


def _may_be_in_a_tpu_pod() -> bool:
    """On a TPU VM, importing JAX sets TPU_ML_PLATFORM. The other variables say that no server need be asked."""
    env = os.environ
    hosts_are_listed = any(name.startswith(("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES")) for name in env)
    is_alone = env.get("TPU_PROCESS_BOUNDS", env.get("TPU_HOST_BOUNDS")) == "1,1,1" or env.get("JAXDIST_ALONE") == "1"
    uses_tpus = "TPU_ML_PLATFORM" in env and "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    return uses_tpus and not (hosts_are_listed or is_alone or "TPU_SKIP_MDS_QUERY" in env)


def _started() -> bool:
    """Whether JAX has made its devices. It has no public way to ask, but it refuses this change from then on."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _use_host_devices(config: RuntimeSettings, processes: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "mpi" if config.backend == "mpi" else "gloo")
    if config.num_workers is not None and jax.config.values["jax_num_cpu_devices"] < 0:
        if config.num_workers % processes:
            raise ValueError(
                f"num_workers={config.num_workers} cannot be spread evenly over {processes} processes. "
                f"Make it a multiple of {processes}."
            )
        simulate_devices(config.num_workers // processes)


def _require_available(backend: str, job: Job | None) -> None:
    """Refuses what would otherwise abort the process, wait for a server, or train unconnected copies."""
    if backend == "threaded" and job is not None and (job.size or 1) > 1:
        raise ValueError(
            f"backend='threaded' runs in one process, but this job has {job.size}. Use backend='gloo' or 'auto'."
        )
    is_launched = job is not None and job.started_by == LAUNCHER
    if backend == "mpi" and (is_launched or "MPITRAMPOLINE_LIB" not in os.environ):
        raise ValueError(
            "backend='mpi' is not available: it needs a job started by mpirun or srun, with MPITRAMPOLINE_LIB set "
            "to an MPIwrapper library. Use backend='gloo', which needs neither."
        )
    if backend == "tpu" and "TPU_LIBRARY_PATH" not in os.environ and importlib.util.find_spec("libtpu") is None:
        raise ValueError("backend='tpu' is not available: libtpu is not installed. Install jax[tpu], or use 'auto'.")


def _require_running(backend: str) -> None:
    platform = BACKENDS[backend]
    if platform is not None and jax.default_backend() != platform:
        fix = {
            "cpu": "Call jaxdist.initialize(config) before any array is made",
            "gpu": "Install jax[cuda] and check that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES hide no GPU",
            "tpu": "Run on a TPU VM and check that JAX_PLATFORMS hides no TPU",
        }[platform]
        raise ValueError(
            f"backend={backend!r} is not available: it needs {platform} devices, but JAX started on "
            f"{jax.default_backend()}. {fix}, or use backend='auto'."
        )
    running = jax.config.values["jax_cpu_collectives_implementation"]
    if backend in ("gloo", "mpi") and jax.process_count() > 1 and running != backend:
        raise ValueError(
            f"backend={backend!r} is not available: the job has already started on {running}. "
            "Pass the config to the first call of jaxdist.initialize."
        )
